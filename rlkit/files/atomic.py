"""Atomic creation of files and directories.

Content is written under a hidden name that ends in ".partial", and then renamed.
"""

import itertools
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from uuid import uuid4

import filelock

from rlkit.errors import InputError

DEFAULT_RUNS_DIRECTORY = Path("runs")
IMAGE_SUFFIXES = (".png", ".pdf", ".svg")
_PARTIAL_PATTERN = ".*.partial*"
# Holds complete content while it is moved into an existing directory.
_STAGING_NAME = ".arriving"


def _make_partial_path(directory: Path, path: Path) -> Path:
    """Return a hidden path with the same suffix, from which libraries infer the format."""
    return directory / f".{path.stem[:100]}.{uuid4().hex[:8]}.partial{path.suffix[:20]}"


def is_partial(path: Path) -> bool:
    return any(Path(part).match(_PARTIAL_PATTERN) for part in path.parts)


@contextmanager
def create_file_atomically(path: Path, backup_path: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` atomically when the context exits.

    With `backup_path`, the old file is moved there after the new one is flushed to disk.
    """
    partial = _make_partial_path(path.parent, path)
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if backup_path and path.exists():
            path.replace(backup_path)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, backup_path: Path | None = None) -> None:
    with create_file_atomically(path, backup_path) as partial:
        partial.write_bytes(content)


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose entries then move to `directory` without overwriting."""
    # An existing directory may be a mount or the working directory, so it is not replaced.
    exists = directory.is_dir()
    partial = _make_partial_path(directory if exists else directory.parent, directory)
    make_directory(partial, directory)
    try:
        yield partial
        if exists and any((directory / entry.name).exists() for entry in partial.iterdir()):
            raise _make_exists_error(directory)
        try:
            partial.rename(directory / _STAGING_NAME if exists else directory)
        except OSError:
            if directory.exists():
                raise _make_exists_error(directory) from None
            raise
        recover_partial_directory(directory)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def recover_partial_directory(directory: Path) -> None:
    """Complete a `create_directory_atomically` that was killed during its final renames."""
    if (staging_directory := directory / _STAGING_NAME).is_dir():
        for entry in list(staging_directory.iterdir()):
            entry.rename(directory / entry.name)
        staging_directory.rmdir()


def remove_partial_files(directory: Path) -> None:
    for path in list(directory.rglob(_PARTIAL_PATTERN)):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def check_directory_empty(directory: Path) -> None:
    recover_partial_directory(directory)
    if directory.exists() and not (
        directory.is_dir() and all(entry.match(_PARTIAL_PATTERN) for entry in directory.iterdir())
    ):
        raise _make_exists_error(directory)


def _make_exists_error(directory: Path) -> InputError:
    return InputError(
        f"{directory} already exists and is never overwritten. Give --out a new or empty directory."
    )


def check_path_unused(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} already exists, and is never overwritten. Choose another name.")


def make_directory(directory: Path, display_path: Path | None = None) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        name = display_path or directory
        raise InputError(f"Cannot create the directory {name}: {error.strerror}.") from None


def prepare_output(
    path: str | PathLike[str] | None, suffixes: tuple[str, ...] = IMAGE_SUFFIXES
) -> None:
    """Validate an output path and create its parent, before the work that produces the file."""
    if path is not None:
        if Path(path).suffix.lower() not in suffixes:
            raise InputError(f"{path}: the name should end in {' or '.join(suffixes)}.")
        make_directory(Path(path).parent)


def create_unique_directory(name: str) -> Path:
    """Create a directory under `runs` whose name is unique among concurrent processes."""
    make_directory(DEFAULT_RUNS_DIRECTORY)
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        directory = DEFAULT_RUNS_DIRECTORY / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            directory.mkdir()
        except FileExistsError:
            continue
        break
    return directory


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock, which the OS releases when the process ends."""
    try:
        lock = filelock.FileLock(directory / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise InputError(f"Another process is working in {directory}. Wait, or stop it.") from None
    with lock:
        yield
