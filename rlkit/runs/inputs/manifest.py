"""Input records and their digests. A directory's manifest is its `inputs.json`."""

# Paths stay strings for speed in the audit hook, and symbolic links stay unresolved.
# ruff: noqa: PTH100, PTH110, PTH111, PTH113, PTH116, PTH118, PTH120, PTH207
import glob
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from rlkit.runs.sources import hash_content, hash_file

MANIFEST_FILE = "inputs.json"
# Digests of a file that does not exist, and of one whose content changed while it was in use.
MISSING, MODIFIED = "missing", "modified"
# Smaller files are always rehashed, because two writes within a clock tick share a timestamp.
_MIN_CACHED_BYTES = 2**20

# "model" is a file that MuJoCo reads, and "listing" is the result of a glob pattern.
InputKind = Literal["file", "model", "listing"]
FileSignature = tuple[int, int, int]


class Input(NamedTuple):
    # An absolute path, or the glob pattern of a listing.
    path: str
    kind: InputKind
    digest: str
    # The recipe key that names this file, its directory or its model. Empty if there is none.
    key: str = ""


# Maps a location-independent name to an input. The name is `key` followed by any relative path,
# or else the path relative to the working directory, or else the absolute path.
Manifest = dict[str, Input]
# Pairs of (copy, original) paths. A pair of directories applies to every file under them.
Redirects = list[tuple[str, str]]

active_redirects: Redirects = []


@contextmanager
def redirect_inputs(redirects: Redirects) -> Iterator[None]:
    """Make MuJoCo load the copies, and record a read of a copy under its original path."""
    active_redirects[:0] = redirects
    try:
        yield
    finally:
        del active_redirects[: len(redirects)]


def _replace_prefix(path: str, old: str, new: str) -> str | None:
    if path == old or path.startswith(old.rstrip(os.sep) + os.sep):
        return os.path.normpath(os.path.join(new, os.path.relpath(path, old)))
    return None


def get_original_path(path: str) -> str:
    """Return the path that `path` is a copy of, or `path` if it is not an active copy."""
    for copy, original in active_redirects:
        path = _replace_prefix(path, copy, original) or path
    return path


def get_redirected_path(path: str) -> str:
    """Return the active copy of `path`, or `path` if it has none."""
    original_path = get_original_path(path)
    copies = (_replace_prefix(original_path, original, copy) for copy, original in active_redirects)
    return next((copy for copy in copies if copy and os.path.exists(copy)), path)


def get_mirror_path(root: Path, path: str | Path) -> Path:
    """Return the location of the absolute `path` in a mirror of the file system under `root`."""
    return root.joinpath(*Path(os.path.abspath(path)).parts[1:])


def get_signature(path: str) -> FileSignature | None:
    """Return the change time, size and inode of `path`, or None if it does not exist."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino


def compute_digest(path: str, kind: InputKind) -> str:
    """Hash the content of a file or directory, or the names that match a listing's pattern."""
    if kind == "listing":
        matches = [each for each in glob.glob(path, recursive=True) if "__pycache__" not in each]
        root = os.path.dirname(path.partition("*")[0])
        return hash_content(repr(sorted(os.path.relpath(each, root) for each in matches)))
    signature = get_signature(path)
    try:
        if signature and signature[1] >= _MIN_CACHED_BYTES and os.path.isfile(path):
            return _hash_large_file(path, signature)
        return hash_file(Path(path))
    except (OSError, ValueError):
        return MISSING


@lru_cache(maxsize=4096)
def _hash_large_file(path: str, signature: FileSignature) -> str:
    return hash_file(Path(path))


def list_locations(name: str, entry: Input, strings: Mapping[str, str]) -> list[str]:
    """Return the paths at which an input may now be read, most likely first.

    `strings` holds the recipe's string values by dotted key.
    """
    if entry.key in strings:
        named = os.path.expanduser(strings[entry.key])
        location = os.path.abspath(named + name.removeprefix(entry.key))
        return [location] if name == entry.key else [location, entry.path]
    return [os.path.abspath(name), entry.path]


def find_changed_inputs(manifest: Manifest, strings: Mapping[str, str]) -> dict[str, str]:
    """Return a description of each input whose digest differs from the manifest's, by name."""
    changes = {}
    for name, entry in manifest.items():
        paths = list_locations(name, entry, strings)
        is_present = glob.glob if entry.kind == "listing" else os.path.exists
        path = get_redirected_path(next(filter(is_present, paths), paths[-1]))
        if compute_digest(path, entry.kind) != entry.digest:
            changes[name] = describe_input(name, entry)
    return changes


def describe_input(name: str, entry: Input) -> str:
    if entry.kind == "listing":
        return f"the directory listing {entry.path}"
    return f"the file of {name}" if name == entry.key else f"the file {entry.path}"
