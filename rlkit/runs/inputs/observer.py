"""Observing the files that environments, wrappers and callbacks read, through an audit hook."""

# Paths stay strings for speed in the audit hook, and symbolic links stay unresolved.
# ruff: noqa: PTH100, PTH109, PTH110, PTH111, PTH112, PTH113, PTH118
import glob
import os
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Literal, NamedTuple
from urllib.parse import unquote, urlsplit

from rlkit.errors import InputError
from rlkit.runs.inputs.manifest import (
    MISSING,
    MODIFIED,
    FileSignature,
    Input,
    InputKind,
    Manifest,
    compute_digest,
    get_original_path,
    get_signature,
)
from rlkit.runs.sources import get_library_directories, get_rlkit_directories, is_user_module

# A named directory with no observed reads is hashed recursively, up to this many entries.
MAX_DIRECTORY_ENTRIES = 10_000
_SYSTEM_DIRECTORIES = "/proc", "/sys", "/etc", "/usr/lib", "/usr/local/lib", "/usr/share"
_IGNORED_COMPONENTS = re.compile(r"[/\\](site-packages|__pycache__|\.cache)([/\\]|$)")
# The innermost frame that matches one of these decides whether a read is an input. The frames of
# other libraries, and of rlkit's file readers, pass the decision to their caller.
_ENVIRONMENT_MODULES = re.compile(r"rlkit\.(adapters|batched|envs|mjcf|wrappers|registry)\b")
_INFRASTRUCTURE_MODULES = re.compile(
    r"(_frozen_importlib|importlib\.(_bootstrap|metadata)|linecache|numba|triton)\b"
    r"|matplotlib(?!\.(image|pyplot))"
    r"|rlkit\.(?!files|demos|runs\.(directory|inputs\.native)|runner\.policy_loading)"
)

# "update" may be a read or a write. The file is an input unless its content changes.
AccessKind = Literal["file", "model", "listing", "update", "write", "subprocess"]


class Access(NamedTuple):
    path: str
    kind: AccessKind


class _Read(NamedTuple):
    # The path that was opened, which may be a copy.
    path: str
    kind: InputKind
    signature: FileSignature | None
    # None until it is needed, for a read at import time.
    digest: str | None = None
    is_confirmed: bool = True


class _AccessLog:
    def __init__(self) -> None:
        # Both are keyed by original path.
        self.reads: dict[str, _Read] = {}
        self.outputs: set[str] = set()


class _ThreadState(threading.local):
    is_suspended = False


_thread_state = _ThreadState()
_observers: list["InputObserver"] = []
# Reads whose results may be cached beyond one run. The key is the file of a module, for reads at
# import time and in `functools.cache` functions, or else the string settings of an environment.
_retained_logs: defaultdict[str, _AccessLog] = defaultdict(_AccessLog)
# In a study's job: the digest that the study's other runs recorded, by path.
expected_digests: dict[str, str] = {}


@contextmanager
def suspend_observation() -> Iterator[None]:
    """Ignore the file accesses of this thread."""
    was_suspended, _thread_state.is_suspended = _thread_state.is_suspended, True
    try:
        yield
    finally:
        _thread_state.is_suspended = was_suspended


def _get_named_paths(text: str) -> list[str]:
    path = os.path.expanduser(text)
    return [os.path.abspath(path), os.path.realpath(path)] if text and "\0" not in text else []


class InputObserver(_AccessLog):
    """A context manager that records inputs. `strings` holds a recipe's strings by dotted key."""

    was_entered = False

    def __init__(self, strings: Mapping[str, str]) -> None:
        super().__init__()
        self.strings = {
            key: text
            for key, text in strings.items()
            if key.rpartition(".")[2] not in ("id", "description")
        }
        self.named_paths = {p for text in self.strings.values() for p in _get_named_paths(text)}
        self.new_accesses: list[Access] = []
        self.ignored_threads = set(threading.enumerate()) - {threading.current_thread()}
        env_strings = [item for item in strings.items() if item[0].startswith("env.")]
        self._env_key = repr((os.getcwd(), env_strings)) if env_strings else ""
        self._start_time, self._has_subprocess = time.time_ns(), False

    def __enter__(self) -> "InputObserver":
        # Native code may read these unobserved. A bare word needs an observed read, because it is
        # more likely to be an option than a file name.
        with suspend_observation():
            for text in self.strings.values():
                if ("." in text or os.sep in text) and os.path.isfile(os.path.expanduser(text)):
                    self.record(Access(_get_named_paths(text)[0], "update"))
        _observers.append(self)
        InputObserver.was_entered = True
        return self

    def __exit__(self, *exception: object) -> None:
        _observers.remove(self)
        if self._env_key:
            reads = self.reads.items()
            _retained_logs[self._env_key].reads |= {p: r for p, r in reads if r.is_confirmed}

    def record(self, access: Access) -> None:
        """Record an access. Raise `InputError` if a read contradicts `expected_digests`."""
        path, original = access.path, get_original_path(access.path)
        if original in self.outputs:
            return
        if access.kind == "subprocess":
            self._has_subprocess = True
        if access.kind == "subprocess" or access.kind == "write":
            self.outputs.add(original)
            self.new_accesses.append(access)
            return
        previous, signature = self.reads.get(original), get_signature(path)
        is_confirmed = access.kind != "update" or bool(previous and previous.is_confirmed)
        kind: InputKind = "file" if access.kind == "update" else access.kind
        kind = "model" if previous and previous.kind == "model" else kind
        read = _Read(path, kind, signature, previous and previous.digest, is_confirmed)
        if read == previous:
            return
        self.new_accesses.append(access)
        digest = compute_digest(path, kind)
        if expected_digests.get(original, digest) != digest:
            raise InputError(f"The file {original} changed while the study ran.")
        if self._has_subprocess and signature and signature[0] > self._start_time:
            # The environment's subprocess wrote it.
            self.outputs.add(original)
        has_changed = previous and previous.digest != digest
        self.reads[original] = read._replace(digest=MODIFIED if has_changed else digest)

    def pop_new_accesses(self) -> list[Access]:
        """Return the accesses since the last call, for `report_access` in a parent process."""
        accesses, self.new_accesses = self.new_accesses, []
        return accesses

    def is_output(self, text: str) -> bool:
        """Return whether `text` names an output, a directory above one, or one's stem."""
        prefixes = tuple(path + end for path in _get_named_paths(text) for end in (os.sep, "."))
        return any((path + os.sep).startswith(prefixes) for path in list(self.outputs))

    def build_manifest(self, module_files: list[Path]) -> Manifest:
        """Return the inputs so far, including the cached reads of the modules in `module_files`."""
        with suspend_observation():
            self._record_unobserved_directories()
            keys = [*map(str, module_files), self._env_key]
            reads = {
                path: read
                for log in (_retained_logs[key] for key in keys if key in _retained_logs)
                for path, read in log.reads.items()
                if path not in log.outputs and (read.kind == "listing" or os.path.exists(path))
            }
            inputs = [
                Input(path, read.kind, digest)
                for path, read in sorted((reads | self.reads).items())
                if (digest := self._get_input_digest(path, read))
            ]
        return self._assign_names(inputs)

    def _record_unobserved_directories(self) -> None:
        for text in self.strings.values():
            if os.sep in text and os.path.isdir(path := os.path.abspath(text)):
                original = get_original_path(path)
                if self.is_output(original):
                    self.outputs.add(original)
                elif any(each.startswith(original + os.sep) for each in list(self.reads)):
                    self.reads.pop(original, None)
                elif not any(islice(Path(path).rglob("*"), MAX_DIRECTORY_ENTRIES, None)):
                    self.record(Access(path, "update"))

    def _get_input_digest(self, path: str, read: _Read) -> str | None:
        """Return the digest of a read, or None if the path is an output."""
        if read.kind == "listing":
            pattern = re.compile(glob.translate(path, recursive=True))
            if any(map(pattern.match, list(self.outputs))):
                return None
        elif path in self.outputs:
            return None
        if not read.is_confirmed:
            return read.digest if compute_digest(read.path, read.kind) == read.digest else None
        if read.digest is None and get_signature(read.path) != read.signature:
            return MODIFIED
        return read.digest or compute_digest(read.path, read.kind)

    def _assign_names(self, inputs: list[Input]) -> Manifest:
        by_path, manifest = {entry.path: entry for entry in inputs}, {}
        # Pairs of a key and a named path, for each named model and each named directory.
        models, directories = list[tuple[str, str]](), list[tuple[str, str]]()
        for key, text in self.strings.items():
            for path in _get_named_paths(text):
                entry = by_path.get(original := get_original_path(path))
                if entry and entry.digest != MISSING:
                    manifest[key] = entry._replace(key=key)
                    models += [(key, original)] * (entry.kind == "model")
                elif os.path.isdir(path):
                    directories.append((key, original))
        named = {entry.path for entry in manifest.values()}
        for entry in (entry for entry in inputs if entry.path not in named):
            owners = [each for each in directories if entry.path.startswith(each[1] + os.sep)]
            owners += models if entry.kind == "model" else []
            key, root = owners[0] if owners else ("", os.getcwd())
            name = os.path.join(key, os.path.relpath(entry.path, root))
            manifest[entry.path if name.startswith("..") else name] = entry._replace(key=key)
        return manifest


@cache
def _get_ignored_prefixes() -> tuple[str, ...]:
    directories = *_SYSTEM_DIRECTORIES, *get_library_directories(), *get_rlkit_directories()
    return tuple(f"{directory}{os.sep}" for directory in directories)


def is_ignored_path(path: str, kind: AccessKind) -> bool:
    """Return whether `path` is an unnamed file of a library, a cache or the operating system."""
    if any(path in observer.named_paths for observer in _observers):
        return False
    component = _IGNORED_COMPONENTS.search(path)
    # Model collections download their robots to a cache directory.
    if component and not (kind == "model" and component[1] == ".cache"):
        return True
    return path.startswith(_get_ignored_prefixes())


def _inspect_stack(frame: FrameType | None) -> tuple[bool, str | None]:
    """Return whether the access comes from an environment or from user code.

    The second value is the file of the user module that may cache the result, if there is one.
    """
    is_user_code = False
    while frame:
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if _ENVIRONMENT_MODULES.match(module):
            return True, None
        if _INFRASTRUCTURE_MODULES.match(module):
            break
        if is_user_module(module):
            is_user_code = True
            # After its first run, a script's top level typically reads results.
            is_import = function == "<module>" and not (
                module == "__main__" and InputObserver.was_entered
            )
            if is_import or hasattr(frame.f_globals.get(function), "cache_info"):
                file = frame.f_globals.get("__file__")
                return True, file and os.path.realpath(file)
        frame = frame.f_back
    # A thread pool may call a library's reader directly, with no frame of the submitting code.
    is_pool_thread = not frame and threading.current_thread() is not threading.main_thread()
    return is_user_code or is_pool_thread, None


def report_access(access: Access, frame: FrameType | None = None) -> None:
    """Pass an access to the active observers.

    With `frame`, it counts only if that call stack belongs to an environment or to user code.
    """
    path, kind = access
    if _thread_state.is_suspended:
        return
    with suspend_observation():
        # A model is ignored only as a whole, by the wrapper of its loader.
        if kind != "model" and is_ignored_path(path, kind):
            return
        is_special_file = os.path.exists(path) and not os.path.isfile(path)
        if is_special_file and kind in ("file", "update"):
            return
        is_relevant, module_file = _inspect_stack(frame) if frame else (True, None)
        if module_file and kind == "write":
            _retained_logs[module_file].outputs.add(path)
        elif module_file and kind != "write" and kind != "subprocess":
            read = _Read(path, "file" if kind == "update" else kind, get_signature(path))
            _retained_logs[module_file].reads[get_original_path(path)] = read
        for observer in _observers:
            should_record = is_relevant or kind == "write" or path in observer.named_paths
            if should_record and threading.current_thread() not in observer.ignored_threads:
                observer.record(access)


def _parse_event(event: str, args: tuple[object, ...], caller: object) -> Access | None:
    if event in ("subprocess.Popen", "os.system"):
        return Access("<subprocess>", "subprocess")
    target = args[1] if event == "os.rename" else "." if args[0] is None else args[0]
    if not isinstance(target, str | bytes | os.PathLike):
        return None
    path = name = os.fsdecode(target)
    # Most events come from imports, so reject those early.
    if path.endswith(".pyc"):
        return None
    if event == "glob.glob/2":
        root = args[2] if isinstance(args[2], str | os.PathLike) else ""
        return Access(os.path.abspath(os.path.join(root, path)), "listing")
    path = os.path.abspath(path)
    if event == "pathlib.Path.glob":
        return Access(os.path.join(glob.escape(path), str(args[1])), "listing")
    if event in ("os.listdir", "os.scandir"):
        # The glob module's scans are covered by its pattern. The importer's only search for code.
        is_internal = caller in ("glob", "importlib._bootstrap_external")
        return None if is_internal else Access(os.path.join(glob.escape(path), "*"), "listing")
    if event == "sqlite3.connect":
        path = os.path.abspath(unquote(urlsplit(name).path)) if name.startswith("file:") else path
        return Access(path, "update") if os.path.isfile(path) else None
    flags = args[2] if event == "open" and isinstance(args[2], int) else os.O_WRONLY
    if flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND):
        return Access(path, "write")
    # `os.open` passes no mode, and its path may be relative to a directory descriptor.
    if args[1] is None and not os.path.isfile(path):
        return None
    return Access(path, "update" if flags & os.O_RDWR else "file")


_EVENTS = frozenset(
    ("open", "os.rename", "os.mkdir", "os.listdir", "os.scandir", "glob.glob/2")
) | {"pathlib.Path.glob", "sqlite3.connect", "subprocess.Popen", "os.system"}


def handle_audit_event(event: str, args: tuple[object, ...]) -> None:
    if event in _EVENTS and not (_thread_state.is_suspended or sys.is_finalizing()):
        frame = sys._getframe().f_back
        try:
            access = frame and _parse_event(event, args, frame.f_globals.get("__name__"))
        except OSError:
            # The working directory was deleted. The audited call reports that itself.
            return
        if access:
            report_access(access, frame)
