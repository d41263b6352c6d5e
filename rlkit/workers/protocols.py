"""The job and backend protocols, and the serialization and execution of a job."""

import pickle
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import cloudpickle

from rlkit.errors import InputError
from rlkit.runs.inputs import observer
from rlkit.runs.sources import find_module_file
from rlkit.workers.definitions import Definitions

ERROR_FILE = "error.txt"
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"
)


class Job(Protocol):
    """A unit of work that writes its result, and a manifest of its inputs, to its directory."""

    @property
    def directory(self) -> Path: ...

    def is_done(self) -> bool: ...

    def get_config(self) -> Mapping[str, object]:
        """Return the settings that reference the files and code that a worker needs."""
        ...

    def run(self, directory: Path, remote_paths: Mapping[str, str]) -> None:
        """Write the result to `directory`. `remote_paths` replaces paths on another machine."""


class Backend(Protocol):
    worker_count: int

    def execute(self, job: Job, expected_digests: Mapping[str, str]) -> str | None:
        """Run `job`, and return the reason if it fails or an input has an unexpected digest."""

    def interrupt(self, force: bool = False) -> None: ...

    def close(self) -> None: ...


def serialize_job(job: Job, expected_digests: Mapping[str, str], is_local: bool) -> bytes:
    """Serialize `job`. Objects of `__main__` are sent by value unless the worker imports it."""
    imports_main = is_local and find_module_file("__main__")
    try:
        definitions = cloudpickle.dumps(Definitions.from_config(job.get_config()))
    except (pickle.PicklingError, TypeError) as error:
        if not imports_main:
            raise InputError(
                f"Your code cannot be pickled for a worker ({error}). Move it to a module."
            ) from None
        # The worker imports the script, which probably defines the same objects.
        definitions = pickle.dumps(Definitions({}, [], {}, {}))
    serialized_job = (pickle if imports_main else cloudpickle).dumps(job)
    return pickle.dumps((definitions, serialized_job, expected_digests))


def execute_job(payload: bytes, directory: Path, remote_paths: Mapping[str, str]) -> str | None:
    """Run a serialized job, and return the reason if it fails."""
    try:
        definitions, job, observer.expected_digests = pickle.loads(payload)
        pickle.loads(definitions).install()
        with suppress(NotADirectoryError):
            (directory / ERROR_FILE).unlink(missing_ok=True)
        pickle.loads(job).run(directory, remote_paths)
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        with suppress(OSError):
            (directory / ERROR_FILE).write_text(traceback.format_exc(), encoding="utf-8")
        return f"{type(error).__name__}: {error}"
    finally:
        observer.expected_digests = {}
    return None
