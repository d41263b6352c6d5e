"""The directory of a study or a search, and the reuse of its earlier results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from rlkit.errors import InputError
from rlkit.files.atomic import (
    check_directory_empty,
    create_directory_atomically,
    is_partial,
    lock_directory,
    recover_partial_directory,
)
from rlkit.files.storage import FORMAT_VERSION, check_format, normalize_json, read_json, write_json
from rlkit.progress import log_message
from rlkit.runs.directory import RunDirectory
from rlkit.runs.fingerprint import describe_differences, get_arm_settings
from rlkit.runs.inputs.manifest import MANIFEST_FILE, Manifest, find_changed_inputs
from rlkit.runs.inputs.stored import format_list, read_manifest
from rlkit.runs.sources import hash_content
from rlkit.settings import collect_strings
from rlkit.workers.pool import Workers
from rlkit.workers.protocols import Job

MAX_RUNS = 10_000
_PLAN_FILE = "study.json"
# The job directories of a computation, an arm and a search, relative to its directory.
_JOB_PATTERNS = ".", "seed-*", "trials/*", "finalists/*/*", "untuned/*"


@dataclass
class Workspace:
    directory: Path
    workers: Workers
    progress: bool = True
    # The reason for each failure, by job label.
    failed: dict[str, str] = field(default_factory=dict)
    # Whether jobs have run since the last call of `find_or_create_directory`.
    _has_run_jobs: bool = field(default=False, init=False, repr=False)

    @classmethod
    @contextmanager
    def open(
        cls, directory: Path, name: str, workers: int | None, ray: str | None, **fields: Any
    ) -> Iterator[Self]:
        """Open a new directory, or one that a study with the same `name` created."""
        plan_path = directory / _PLAN_FILE
        recover_partial_directory(directory)
        if not plan_path.exists():
            check_directory_empty(directory)
        with closing(Workers(workers, ray)) as pool:
            if not plan_path.exists():
                with create_directory_atomically(directory) as partial:
                    plan = {"kind": "study", "format": FORMAT_VERSION, "name": name}
                    write_json(partial / _PLAN_FILE, plan)
            with lock_directory(directory):
                plan = read_json(plan_path)
                check_format(plan, "study", plan_path)
                if plan["name"] != name:
                    raise InputError(
                        f"{directory} contains the study '{plan['name']}'; expected '{name}'. Set "
                        "--out to a new directory."
                    )
                yield cls(directory, pool, **fields)

    def run_jobs(self, jobs: Sequence[Job], title: str) -> None:
        self._has_run_jobs = True
        reasons = self.workers.run(jobs, title, self.progress) if jobs else {}
        self.failed |= {
            self.get_job_label(j): reasons[j.directory] for j in jobs if j.directory in reasons
        }

    def get_job_label(self, job: Job) -> str:
        return job.directory.relative_to(self.directory).as_posix()

    def find_or_create_directory(
        self, name: str, identity: Mapping[str, object], default: Path
    ) -> Path:
        """Return the directory whose jobs match `identity` and the current input files.

        If there is none, allocate `default`, or a new directory next to it if that is in use.
        """
        if self._has_run_jobs:
            # The study's script may rewrite a file between two batches of jobs.
            self._has_run_jobs, self.workers.expected_digests = False, {}
        plan, identity = read_json(self.directory / _PLAN_FILE), normalize_json(identity)
        entries = plan.setdefault("places", {}).setdefault(name, [])
        reasons = ["its runs are of an earlier format, and have no fingerprint"]
        for entry in entries:
            directory = self.directory / str(entry["folder"])
            manifests = [read_manifest(path) for path in _find_job_files(directory, MANIFEST_FILE)]
            reasons = _describe_changes(entry["identity"], identity, manifests)
            # A run that was resumed with other settings or code no longer belongs to the study.
            runs = (RunDirectory(path.parent) for path in _find_job_files(directory, "run.json"))
            reasons = reasons or [
                f"{r.path} differs {line}" for r in runs for line in r.describe_history()
            ]
            if not reasons:
                inputs = (each for manifest in manifests for each in manifest.values())
                self.workers.expected_digests |= {each.path: each.digest for each in inputs}
                return directory
        directory = default
        if entries or any(default.glob("seed-*")) or (default / "optuna.db").exists():
            stem = default / "search" if default == self.directory else default
            directory = Path(f"{stem}-{compute_short_hash(repr((identity, len(entries))))}")
            log_message(f"{name}: {format_list(reasons)}. It runs again in {directory}.")
        relative_path = directory.relative_to(self.directory).as_posix()
        entries.append({"folder": relative_path, "identity": identity})
        write_json(self.directory / _PLAN_FILE, plan)
        return directory

    def describe_timing(self, seconds: float) -> str:
        return f"This took {seconds:,.0f} s on {self.workers.description}, excluding reused runs."


def _find_job_files(directory: Path, name: str) -> list[Path]:
    paths = (path for pattern in _JOB_PATTERNS for path in directory.glob(f"{pattern}/{name}"))
    return [path for path in paths if not is_partial(path)]


def _describe_changes(
    old: Mapping[str, object], new: Mapping[str, object], manifests: Sequence[Manifest]
) -> list[str]:
    """Describe how the identity `new` and the file system differ from `old` and `manifests`."""
    inputs = dict.fromkeys(item for manifest in manifests for item in manifest.items())
    # A named file is compared by content, so that a project directory can be moved.
    file_keys = {name for name, entry in inputs if name == entry.key}
    old_settings, new_settings = (
        {**identity, **get_arm_settings(identity, file_keys)} for identity in (old, new)
    )
    if differences := describe_differences(old_settings, new_settings):
        return differences
    strings = collect_strings(new)
    changes = (find_changed_inputs({name: entry}, strings) for name, entry in inputs)
    return list({f"{text} has changed": None for each in changes for text in each.values()})


def compute_short_hash(text: str) -> str:
    return hash_content(text)[:6]
