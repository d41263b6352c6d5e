"""Read, compare and write the state of arbitrary objects, for the attribute fallback."""

import hashlib
import io
import logging
import operator
import pickle
import re
import socket
import sys
import threading
import types
import warnings
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from pathlib import PurePath
from typing import Any

import numpy as np

from rlkit.batched import BatchedEnv
from rlkit.checkpoint.serialization import (
    encode_state,
    fill_container,
    get_raw_bytes,
    get_rng_state,
    is_tensor,
    list_items,
    load_rng_state,
)

# The value of an attribute that does not exist.
MISSING = object()
IMMUTABLE_TYPES = (
    *(types.NoneType, int, float, complex, str, bytes, range, slice, np.generic, np.dtype),
    *(Enum, PurePath, re.Pattern),
)
_CONTAINERS = list, dict, set, deque, bytearray
_TRANSPARENT_BASES = object, types.SimpleNamespace, OrderedDict, defaultdict, *_CONTAINERS
_RESOURCES = (
    *(types.ModuleType, logging.Logger, logging.Handler, weakref.ref, threading.Thread),
    *(type(threading.Lock()), type(threading.RLock())),
)
# Their native objects hold the state of the current episode, which action replay rebuilds.
_SIMULATOR_MODULES = "mujoco.", "Box2D.", "ale_py._ale_py.", "pygame."
# The generators of shared spaces depend on whatever else ran in the process.
_SKIPPED_CLASS_ATTRIBUTES = "__", "_abc_", "observation_space", "action_space"
_HEAP_TYPE_FLAG, _IMMUTABLE_TYPE_FLAG = 1 << 9, 1 << 8


def has_state_dict(value: object) -> bool:
    """Return whether `value` defines both methods, other than by `BatchedEnv`'s default."""
    method = getattr(type(value), "state_dict", BatchedEnv.state_dict)
    return method is not BatchedEnv.state_dict and hasattr(type(value), "load_state_dict")


def is_user_defined(definition: object) -> bool:
    """Return whether a class or function comes from a module outside the installed libraries."""
    from rlkit.runs.sources import is_user_module

    return is_user_module(definition.__module__ or "builtins")


def _cache_by_class[Result](function: Callable[[type], Result]) -> Callable[[type], Result]:
    return cache(function)


@_cache_by_class
def _is_simulator_class(cls: type) -> bool:
    return any(f"{base.__module__}.".startswith(_SIMULATOR_MODULES) for base in cls.__mro__)


def is_simulator(value: object) -> bool:
    """Return whether `value` is a native simulator, or a socket or pipe that may lead to one."""
    is_pipe = isinstance(value, io.IOBase) and not (value.closed or value.seekable())
    return is_pipe or isinstance(value, socket.socket) or _is_simulator_class(type(value))


@_cache_by_class
def is_python_class(cls: type) -> bool:
    """Return whether attributes and container items are the entire state of an instance."""
    return not _is_simulator_class(cls) and all(
        base.__flags__ & (_HEAP_TYPE_FLAG | _IMMUTABLE_TYPE_FLAG) == _HEAP_TYPE_FLAG
        and not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in cls.__mro__
        if base not in _TRANSPARENT_BASES and base.__module__ != "typing"
    )


def is_resource(value: object) -> bool:
    """Return whether `value` belongs to the process, like a lock or an output file."""
    is_output = isinstance(value, io.IOBase) and (value.closed or not value.readable())
    return is_output or isinstance(value, _RESOURCES)


def is_container(value: object) -> bool:
    return (
        value.dtype == object if isinstance(value, np.ndarray) else isinstance(value, _CONTAINERS)
    )


def has_contents(value: object) -> bool:
    """Return whether `value` has mutable state other than its attributes."""
    if isinstance(value, np.ndarray):
        return value.flags.writeable
    if is_python_class(type(value)):
        return is_container(value)
    is_function = isinstance(value, partial) or (callable(value) and hasattr(value, "__name__"))
    return not (is_function or is_resource(value) or isinstance(value, types.CellType))


@_cache_by_class
def _find_slots(cls: type) -> dict[str, types.MemberDescriptorType]:
    members = (
        item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return {name: each for name, each in members if isinstance(each, types.MemberDescriptorType)}


def read_attributes(value: object) -> dict[str, object]:
    """Return the data attributes of an instance, of a user's class or of a closure cell."""
    if isinstance(value, type):
        return {
            name: member
            for name, member in (vars(value).items() if is_user_defined(value) else ())
            if not (name.startswith(_SKIPPED_CLASS_ATTRIBUTES) or hasattr(member, "__get__"))
        }
    if isinstance(value, types.CellType):
        with suppress(ValueError):
            return {"cell_contents": value.cell_contents}
    if not is_python_class(type(value)) or is_resource(value):
        return {}
    attributes = dict(getattr(value, "__dict__", ()))
    for name, slot in _find_slots(type(value)).items():
        with suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    return attributes


def write_attribute(owner: object, name: str, value: object) -> None:
    """Set an attribute, or delete it if `value` is `MISSING`. Frozen dataclasses allow this too."""
    if isinstance(owner, type | types.CellType):
        setter, deleter = setattr, delattr
    elif name in _find_slots(type(owner)):
        setter, deleter = object.__setattr__, object.__delattr__
    else:
        owner, setter, deleter = vars(owner), operator.setitem, operator.delitem  # type: ignore[assignment]
    if value is not MISSING:
        setter(owner, name, value)
        return
    with suppress(AttributeError, KeyError):
        deleter(owner, name)


def read_items(container: Any) -> list[object]:
    return list(container.flat) if isinstance(container, np.ndarray) else list_items(container)


def read_generator_state(value: Any) -> object:
    """Return the state of a random generator or of an Atari emulator, or None for other objects."""
    # The emulator's generator of sticky actions outlives episodes, so replay cannot rebuild it.
    if type(value).__name__ == "ALEInterface":
        return value.cloneState(include_rng=True).__getstate__()
    return get_rng_state(value)


def write_contents(target: Any, contents: Any) -> None:
    """Overwrite a container, array, tensor or random generator in place."""
    if isinstance(target, np.ndarray) and target.dtype == object:
        target[...] = np.fromiter(contents, object).reshape(target.shape)
    elif is_container(target):
        fill_container(target, contents)
    elif isinstance(target, np.ndarray) or is_tensor(target):
        if target.shape != contents.shape:
            raise ValueError(f"has shape {contents.shape}; expected {target.shape}")
        (target.detach() if is_tensor(target) else target)[...] = contents
    elif type(target).__name__ == "ALEInterface":
        state_class: Any = type(target.cloneState())
        state = state_class.__new__(state_class)
        state.__setstate__(contents)
        target.restoreState(state)
    else:
        load_rng_state(target, contents)


def iter_children(path: str, value: object) -> Iterator[tuple[str, object]]:
    """Yield the objects that `value` refers to other than by attribute, with their paths."""
    if isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            is_literal = isinstance(key, str | int)
            if not isinstance(item, IMMUTABLE_TYPES):
                yield f"{path}[{key!r}]" if is_literal else f"{path}.values()[{index}]", item
            if not is_literal:
                yield f"{path}.keys()[{index}]", key
    elif is_container(value) or isinstance(value, tuple | frozenset):
        items = enumerate(read_items(value))
        yield from ((f"{path}[{i}]", v) for i, v in items if not isinstance(v, IMMUTABLE_TYPES))
    elif isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
        yield f"{path}.base", value.base
    elif isinstance(value, types.MethodType):
        yield f"{path}.__self__", value.__self__
    elif isinstance(value, partial):
        yield f"{path}.call", (value.func, value.args, value.keywords)
    elif isinstance(value, types.FunctionType) and is_user_defined(value):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((f"{path}.{name}", cell) for name, cell in cells)
    yield from ((f"class {cls.__name__}", cls) for cls in _find_user_bases(type(value)))


@_cache_by_class
def _find_user_bases(cls: type) -> list[type]:
    return list(filter(is_user_defined, cls.__mro__))


def is_same(first: object, second: object) -> bool:
    """Return whether two values are one object, or are immutable and indistinguishable."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple | frozenset):
        return are_same(read_items(first), read_items(second))
    # Unlike `==`, `repr` distinguishes 0.0 from -0.0.
    is_equal = isinstance(first, IMMUTABLE_TYPES) and bool(first == second)
    return is_equal and (isinstance(first, int) or repr(first) == repr(second))


def are_same(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and (
        all(map(operator.is_, first, second)) or all(map(is_same, first, second))
    )


def compute_digest(value: object) -> str | None:
    """Return a digest that changes with the state of `value`, or None if it cannot be read."""
    digest = hashlib.sha256()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(get_raw_bytes(value))
    elif (state := value if is_tensor(value) else read_generator_state(value)) is not None:
        for array in encode_state(state).values():
            digest.update(array.data)
    elif is_simulator(value) and type(value).__name__ != "MjModel":
        # They contain timers and scratch memory.
        return None
    else:
        # The pickle is only hashed. It is never stored or loaded.
        try:
            with warnings.catch_warnings(action="ignore"):
                pickle.dump(value, types.SimpleNamespace(write=digest.update))
        except Exception:
            return None
    return digest.hexdigest()


def get_global_name(definition: Any) -> str | None:
    """Return "module:name" of a class or function, or None if that name does not resolve to it."""
    name = f"{definition.__module__}:{definition.__qualname__}"
    with suppress(KeyError):
        return name if resolve_global_name(name) is definition else None
    return None


def resolve_global_name(name: str) -> Any:
    """Look up "module:name" among the loaded modules. Nothing is imported."""
    module, _, qualified_name = name.partition(":")
    definition: object = sys.modules[module]
    for part in qualified_name.split("."):
        definition = getattr(definition, "__dict__", {})[part]
    return definition
