"""A run directory: its recipe, provenance record and checkpoints."""

import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import tomli_w

from rlkit.errors import InputError, check_size
from rlkit.files.atomic import (
    check_directory_empty,
    create_directory_atomically,
    lock_directory,
    recover_partial_directory,
    remove_partial_files,
    write_bytes,
)
from rlkit.files.storage import (
    FORMAT_VERSION,
    MAX_FILE_BYTES,
    POLICY_IN_ZIP,
    ArrayArchive,
    CorruptFileError,
    check_format,
    load_arrays,
    read_json,
    save_arrays,
    write_json,
)
from rlkit.files.toml import read_toml
from rlkit.runs.fingerprint import ARM_INDEPENDENT_KEYS, Fingerprint, get_arm_settings
from rlkit.runs.migrations import migrate_checkpoint, migrate_metrics, migrate_recipe
from rlkit.runs.sources import hash_content
from rlkit.settings import apply_overrides


def read_checkpoint(path: Path, prefix: str = "") -> ArrayArchive:
    """Read the arrays whose names start with `prefix`, and migrate them to the current format."""
    try:
        return migrate_checkpoint(load_arrays(path, "checkpoint", prefix))
    except InputError:
        raise
    except (KeyError, AttributeError) as error:
        raise CorruptFileError(f"{path} is corrupt: the key {error} is missing.") from None
    except (ValueError, TypeError) as error:
        raise CorruptFileError(f"{path} is corrupt: {error}.") from None


def read_policy(path: Path) -> ArrayArchive:
    """Read a policy from a checkpoint, or from a zip that an SB3 callback saved during a run."""
    if not zipfile.is_zipfile(path) or path.suffix == ".safetensors":
        return read_checkpoint(path, "policy.")
    with zipfile.ZipFile(path) as archive, TemporaryDirectory() as directory:
        if POLICY_IN_ZIP not in archive.namelist():
            raise InputError(
                f"{path} was not saved in an rlkit run, and loading it could run its code. If you "
                "trust it, load it with SB3, and use rlkit.evaluate(policy=model, env=...)."
            )
        size = archive.getinfo(POLICY_IN_ZIP).file_size
        check_size(f"The bytes in {path}", size, MAX_FILE_BYTES, "It is not an rlkit policy.")
        return read_checkpoint(Path(archive.extract(POLICY_IN_ZIP, directory)), "policy.")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe_path = path / "recipe.toml"
        self.evaluation_path = path / "evaluation.json"
        self.record_path = path / "run.json"
        self.last_path, self.previous_path, self.best_path = (
            path / "checkpoints" / f"{name}.safetensors" for name in ("last", "previous", "best")
        )
        self.before_checkpoint: Callable[[], None] = lambda: None

    @classmethod
    @contextmanager
    def create(
        cls, path: Path, recipe: Mapping[str, object], record: Mapping[str, object]
    ) -> Iterator[Self]:
        """Yield a new run in a temporary directory, which is renamed to `path` on exit."""
        check_directory_empty(path)
        with create_directory_atomically(path) as partial:
            run = cls(partial)
            run.last_path.parent.mkdir()
            run.write_recipe(recipe, record)
            yield run

    @classmethod
    def open(cls, path: Path) -> Self:
        run = cls(path)
        recover_partial_directory(path)
        run.read_record()
        return run

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        with lock_directory(self.path):
            remove_partial_files(self.path)
            yield

    def read_record(self) -> dict[str, Any]:
        if not self.record_path.is_file():
            reason = "it has no run.json" if self.path.is_dir() else "no such directory"
            raise InputError(f"{self.path} is not a run: {reason}.")
        record = read_json(self.record_path)
        check_format(record, "run", self.record_path)
        return record

    def write_record(self, record: Mapping[str, object]) -> None:
        write_json(self.record_path, {"kind": "run", **record, "format": FORMAT_VERSION})

    def read_latest_fingerprint(self) -> Fingerprint | None:
        """Return the fingerprint of the latest training session. Formats 1 and 2 have none."""
        record = self.read_record()
        for session in reversed([record, *record.get("resumed", [])]):
            if items := session.get("fingerprint", {}).items():
                # Format 3 also has digests of the recipe and of its files.
                return {k: v for k, v in items if k != "recipe" and not k.startswith("data.")}
        return None

    def describe_history(self) -> list[str]:
        """Describe each mid-run change that affects the result, with its step."""
        lines = []
        for entry in self.read_record().get("resumed", []):
            overrides = entry["changes"].items()
            changes = [f"{k} = {v}" for k, v in overrides if k not in ARM_INDEPENDENT_KEYS]
            changes += entry.get("edits", [])
            if changes and entry["steps"]:
                lines.append(f"from step {entry['steps']:,}: {', '.join(changes)}")
        return lines

    def read_recipe(self) -> dict[str, Any]:
        recipe = apply_overrides({}, read_toml(self.recipe_path))
        return migrate_recipe(recipe, self.read_record()["format"])

    def write_recipe(
        self, recipe: Mapping[str, object], record: Mapping[str, object] | None = None
    ) -> None:
        """Write `recipe`, and add its digest to `record`, by default the stored one."""
        write_bytes(self.recipe_path, tomli_w.dumps(recipe).encode())
        self.write_record({**(record or self.read_record()), "recipe_sha256": self._hash_recipe()})

    def _hash_recipe(self) -> str:
        settings = get_arm_settings(read_toml(self.recipe_path))
        return hash_content(json.dumps(settings, sort_keys=True, default=str))

    def is_recipe_edited(self) -> bool:
        return self.read_record().get("recipe_sha256") not in (None, self._hash_recipe())

    def read_evaluation(self) -> dict[str, Any] | None:
        """Return the final evaluation metrics, with the `steps` of the evaluated policy."""
        path = self.evaluation_path
        return migrate_metrics(read_json(path)) if path.exists() else None

    def has_ended_early_at(self, steps: int) -> bool:
        """Return whether a callback ended the run at `steps`."""
        return self.read_record().get("ended_early") == steps

    def save_checkpoint(self, checkpoint: ArrayArchive) -> None:
        self.before_checkpoint()
        is_first = not self.last_path.exists()
        save_arrays(self.last_path, "checkpoint", checkpoint, backup_path=self.previous_path)
        if is_first:
            # This distinguishes a run whose checkpoints were deleted from one that never had any.
            self.write_record(self.read_record() | {"has_checkpoint": True})

    def save_best(self, policy: ArrayArchive) -> None:
        save_arrays(self.best_path, "checkpoint", policy)

    def load_policy(self, best: bool = False) -> ArrayArchive:
        try:
            return read_checkpoint(self.best_path if best else self.last_path, "policy.")
        except InputError as error:
            if best or not self.previous_path.exists():
                raise
            raise InputError(
                f"{error} `rlkit resume {self.path}` continues from {self.previous_path}."
            ) from None

    def read_saved_steps(self) -> int:
        return int(self.load_policy().description["steps"])

    def strip_training_state(self) -> None:
        """Delete the checkpoint data that only an exact resume needs."""
        save_arrays(self.last_path, "checkpoint", self.load_policy())
        self.previous_path.unlink(missing_ok=True)
