"""The inputs that a run directory stores: its manifest, and copies of named files and models."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from rlkit.errors import InputError
from rlkit.files.atomic import create_file_atomically
from rlkit.files.storage import read_json, write_json
from rlkit.progress import log_message
from rlkit.runs.directory import RunDirectory
from rlkit.runs.fingerprint import compute_fingerprint, describe_differences, get_arm_settings
from rlkit.runs.inputs.manifest import (
    MANIFEST_FILE,
    MISSING,
    MODIFIED,
    Input,
    Manifest,
    Redirects,
    compute_digest,
    find_changed_inputs,
    get_mirror_path,
    get_redirected_path,
    list_locations,
    redirect_inputs,
)
from rlkit.runs.inputs.observer import suspend_observation
from rlkit.settings import collect_strings, flattened, map_strings

_DEMO_KEYS = "gail.demos", "cloning.demos"


def serialize_manifest(manifest: Manifest) -> dict[str, object]:
    return {"inputs": {name: entry._asdict() for name, entry in manifest.items()}}


def read_manifest(path: Path) -> Manifest:
    """Read the `inputs` of the JSON file `path`. A missing file has none."""
    try:
        entries = read_json(path).get("inputs", {}) if path.exists() else {}
        return {name: Input(**entry) for name, entry in entries.items()}
    except (TypeError, AttributeError) as error:
        raise InputError(f"{path} has invalid `inputs`: {error}.") from None


def make_model_redirects(manifest: Manifest, root: Path, strings: Mapping[str, str]) -> Redirects:
    """Redirect every location of the model files in `manifest` to the mirror under `root`."""
    return [(str(root), os.sep)] + [
        (str(get_mirror_path(root, entry.path)), location)
        for name, entry in manifest.items()
        if entry.kind == "model"
        for location in list_locations(name, entry, strings)
        if location != entry.path
    ]


class StoredInputs:
    """A run's inputs, compared with the file system. The keys in `overrides` get no copies."""

    def __init__(self, run: RunDirectory, overrides: Mapping[str, object] | None = None) -> None:
        self.run, self._path = run, run.path / MANIFEST_FILE
        self._recipe, self._mirror = run.read_recipe(), run.path / "data" / "model"
        self._strings = collect_strings(self._recipe)
        self._overridden_keys = flattened(overrides or {}).keys()
        self.manifest = read_manifest(self._path)
        # The serialized attributes of the callbacks that were passed in Python.
        self.callbacks: dict[str, str] = {}
        if self._path.exists():
            self.callbacks = read_json(self._path).get("callbacks", {})
        elif (record := run.read_record())["format"] < 4:
            # Format 3 lists the named files, and earlier formats have only demonstrations.
            for key in {*record.get("files", ()), *_DEMO_KEYS} & self._strings.keys():
                entry = Input(str(Path(self._strings[key]).absolute()), "file", "", key)
                digest = record.get("fingerprint", {}).get(f"data.{key}")
                if (copy := self._get_copy_path(key, entry)) and copy.exists():
                    digest = digest or compute_digest(str(copy), "file")
                    self.manifest[key] = entry._replace(digest=digest)
        # Descriptions of the inputs that changed on disk, by name. `activate` fills them.
        self._changes: dict[str, str] = {}
        self._copies: dict[str, Path] = {}

    def _get_copy_path(self, name: str, entry: Input) -> Path | None:
        if entry.kind == "model":
            return get_mirror_path(self._mirror, entry.path)
        if name in _DEMO_KEYS:
            return self.run.path / f"{name.replace('.', '-')}.safetensors"
        if name == entry.key:
            return self.run.path / "data" / quote(name, safe="") / Path(entry.path).name
        return None

    @contextmanager
    def activate(self) -> Iterator[dict[str, object]]:
        """Yield the recipe, and substitute the run's copies for inputs that changed on disk.

        An unchanged file is read in place, because it may reference files next to it.
        """
        manifest = {k: v for k, v in self.manifest.items() if v.key not in self._overridden_keys}
        with suspend_observation():
            self._changes = find_changed_inputs(manifest, self._strings)
        models = {name: entry for name, entry in manifest.items() if entry.kind == "model"}
        if not models.keys() & self._changes:
            models = {}
        paths = {n: self._get_copy_path(n, manifest[n]) for n in {*self._changes, *models}}
        self._copies = {n: path.resolve() for n, path in paths.items() if path and path.is_file()}
        redirects = [
            (str(copy), manifest[name].path)
            for name, copy in self._copies.items()
            if name not in models
        ]
        if models:
            redirects += make_model_redirects(models, self._mirror.resolve(), self._strings)
        with redirect_inputs(redirects):
            yield map_strings(self._recipe, lambda key, text: str(self._copies.get(key, text)))

    def restore_paths(self, recipe: Mapping[str, object]) -> dict[str, object]:
        """Return `recipe` with the original paths in place of the copies from `activate`."""
        originals = {str(copy): self._strings.get(name) for name, copy in self._copies.items()}
        return dict(map_strings(recipe, lambda _, text: originals.get(text) or text))

    def describe_changes(self, include_copied: bool = False) -> list[str]:
        """Describe how the code, libraries and inputs differ from those of the last training."""
        current = compute_fingerprint(self._recipe, as_loaded=True)
        if (stored := self.run.read_latest_fingerprint()) is None:
            versions = self.run.read_record().get("versions", {})
            stored = {f"library.{name}": version for name, version in versions.items()}
            current = {key: current[key] for key in stored.keys() & current}
        changes = describe_differences(stored, current)
        changes += ["the recipe has changed"] * self.run.is_recipe_edited()
        names = (name for name in self._changes if include_copied or name not in self._copies)
        return changes + [f"{self._changes[name]} has changed" for name in names]

    def log_changes(self) -> None:
        """Log the changes since training, and the inputs that were replaced by their copies."""
        if changes := self.describe_changes():
            log_message(f"Since {self.run.path} was trained, {format_list(changes)}.")
        self.log_copies()

    def log_copies(self) -> None:
        if replaced := [text for name, text in self._changes.items() if name in self._copies]:
            log_message(
                f"Since {self.run.path} was trained, {format_list(replaced)} changed on disk. "
                "Using the run's copy."
            )

    def save(
        self, manifest: Manifest, callbacks: dict[str, str], observed_paths: Iterable[str]
    ) -> None:
        """Replace the stored entries for `observed_paths` by `manifest`, and copy new files."""
        # The copy of a directory of demonstrations is a file, and so has a different digest.
        pinned = {
            name: entry
            for name, entry in self.manifest.items()
            if name in self._copies and (entry.kind == "model" or name in _DEMO_KEYS)
        }
        pinned_paths, observed = {entry.path for entry in pinned.values()}, set(observed_paths)
        merged = {
            name: entry for name, entry in self.manifest.items() if entry.path not in observed
        }
        merged |= {name: e for name, e in manifest.items() if e.path not in pinned_paths} | pinned
        if (merged, callbacks) == (self.manifest, self.callbacks) and (
            self._path.exists() or not merged
        ):
            return
        with suspend_observation():
            copies = {self._get_copy_path(name, entry): entry for name, entry in merged.items()}
            old_entries = set(self.manifest.values())
            for copy, entry in copies.items():
                is_new = entry not in old_entries and entry.digest not in (MISSING, MODIFIED)
                if copy and is_new:
                    _copy_input(entry, copy)
            write_json(self._path, serialize_manifest(merged) | {"callbacks": callbacks})
            for name, entry in self.manifest.items():
                if (copy := self._get_copy_path(name, entry)) and copy not in copies:
                    copy.unlink(missing_ok=True)
        self.manifest, self.callbacks = merged, callbacks


def _copy_input(entry: Input, copy: Path) -> None:
    source = Path(get_redirected_path(entry.path))
    if source.is_file():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with create_file_atomically(copy) as partial:
            partial.touch(0o600)
            shutil.copyfile(source, partial)
        shutil.copymode(source, copy)
    elif entry.key in _DEMO_KEYS:
        from rlkit.demos import Demonstrations

        copy.unlink(missing_ok=True)
        Demonstrations.load(source).save(copy)


def format_list(phrases: Sequence[str], limit: int = 8) -> str:
    remainder = len(phrases) - limit
    return "; ".join(phrases[:limit]) + f"; and {remainder:,} more" * (remainder > 0)


def read_arm_settings(runs: Sequence[RunDirectory]) -> list[dict[str, object]]:
    """Return, for each run, the settings and provenance that must be equal within an arm."""
    all_inputs, all_settings = [StoredInputs(run) for run in runs], []
    digests = defaultdict(set)
    for run, inputs in zip(runs, all_inputs, strict=True):
        record = run.read_record()
        fingerprint = record.get("fingerprint", {})
        provenance = {
            key: value if key.startswith("library.") else value[:8]
            for key, value in fingerprint.items()
            if key != "recipe" and not key.startswith("data.")
        }
        named = {name: entry for name, entry in inputs.manifest.items() if name == entry.key}
        provenance |= {f"data.{name}": entry.digest[:8] for name, entry in named.items()}
        provenance |= {f"callbacks.{key}": value for key, value in inputs.callbacks.items()}
        provenance["history"] = "; ".join(run.describe_history()) or "unchanged"
        provenance["callbacks"] = ", ".join(record.get("callbacks", [])) or "none"
        provenance["fingerprint"] = "recorded" if fingerprint else "none"
        settings = get_arm_settings(run.read_recipe(), named)
        all_settings.append(settings | {f"run.{key}": value for key, value in provenance.items()})
        group = repr(sorted(all_settings[-1].items()))
        for name, entry in inputs.manifest.items():
            digests[group, name].add(entry.digest)
    # Seeds may sample different files, so only a file with conflicting digests separates arms.
    for settings, inputs in zip(all_settings, all_inputs, strict=True):
        group = repr(sorted(settings.items()))
        for name, entry in inputs.manifest.items():
            if len(digests[group, name]) > 1:
                settings[f"run.data.{name}"] = entry.digest[:8]
    return all_settings
