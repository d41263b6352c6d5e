"""numba's disk cache, extended to track imports and to tolerate corrupt files.

numba checks only the file that defines a function, though the machine code also holds the
functions and constants that it takes from other files.
"""

import hashlib
import pickle
import re
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.core.serialize import dumps

# Parsing each file would take far longer than these.
_IMPORT = re.compile(r"\n *(?:from +([\w.]+) +)?import +(\([^)]*\)|.*)")
# Compiled code cannot see what is imported in a function, in a class or for type checkers.
_INVISIBLE_BLOCKS = re.compile(
    r"\n(?:def |class |if TYPE_CHECKING:).*(?:\n(?:[ )].*|\r?$))*", re.MULTILINE
)
_RLKIT = __name__.partition(".")[0]


class _Source(NamedTuple):
    digest: bytes
    # Each may be a module, or a name within one.
    imports: tuple[str, ...]


# By module name, with the spec that it had then. `importlib.reload` gives a module a new one.
_STAMPS: dict[str, tuple[object, bytes | None]] = {}


def make_function_cache(function: Callable[..., object], loaded_since_ns: int) -> object:
    """Return the cache for `function`, whose modules were imported after `loaded_since_ns`."""
    name, spec = function.__module__, function.__globals__.get("__spec__")
    if name not in _STAMPS or _STAMPS[name][0] is not spec:
        _STAMPS[name] = spec, _hash_module_tree(name, loaded_since_ns)
    if stamp := _STAMPS[name][1]:
        # numba raises this if it finds no writable directory.
        with suppress(RuntimeError):
            return _Cache(function, stamp)
    return NullCache()


def _hash_module_tree(module_name: str, loaded_since_ns: int) -> bytes | None:
    """Hash a module and its transitive imports from the same package or from rlkit.

    Return None if one was edited after `loaded_since_ns`: this process may have the old code.
    """
    packages, digest = (module_name.partition(".")[0], _RLKIT), hashlib.sha256()
    pending, seen = [module_name], {module_name}
    while pending:
        module = sys.modules.get(pending.pop())
        if not (module and (path := getattr(module, "__file__", None))):
            continue
        try:
            modified_ns = Path(path).stat().st_mtime_ns
            source = _read_source(path, modified_ns, module.__package__, packages)
        except OSError:
            return None
        if loaded_since_ns < modified_ns <= time.time_ns():
            return None
        digest.update(source.digest)
        pending += [name for name in source.imports if name not in seen]
        seen.update(source.imports)
    return digest.digest()


@cache
def _read_source(
    path: str, modified_ns: int, parent: str | None, packages: tuple[str, ...]
) -> _Source:
    content, names = Path(path).read_bytes(), []
    for origin, listed in _IMPORT.findall(
        _INVISIBLE_BLOCKS.sub("", "\n" + content.decode(errors="replace"))
    ):
        imported = re.findall(r"[\w.]+", listed)
        if origin:
            origin = resolve_name(origin, parent) if parent else origin
            imported = [origin, *(f"{origin}.{name}" for name in imported)]
        names += [name for name in imported if name.partition(".")[0] in packages]
    return _Source(hashlib.sha256(content).digest(), tuple(names))


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., object], sources: bytes) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp(), sources
        self._cache_file = _ChecksummedFiles(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: object, result: object) -> None:
        # On a full disk, the next process compiles again.
        with suppress(OSError):
            super().save_overload(signature, result)


class _ChecksummedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """Cache files that record their source hash and a checksum.

    numba writes its index first and reuses file names, so after a kill, or with concurrent
    processes, a new index can point to stale code.
    """

    def save(self, key: object, data: object) -> None:
        content = dumps((self._source_stamp, key, data))
        super().save(key, (zlib.crc32(content), content))

    def load(self, key: object) -> object:
        # A corrupt pickle can raise almost any exception.
        with suppress(Exception):
            checksum, content = super().load(key)
            if zlib.crc32(content) == checksum:
                stamp, stored_key, data = pickle.loads(content)
                if (stamp, stored_key) == (self._source_stamp, key):
                    return data
        return None

    def _load_index(self) -> object:
        with suppress(Exception):
            return super()._load_index()
        return {}
