"""Digests of objects that no file defines: a notebook's classes and functions, and callbacks.

A digest covers the bytecode and the values that it references. A pickle is unsuitable because it
contains cell numbers, which change each time a cell is executed.
"""

import dis
import os
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import partial
from numbers import Number
from types import CellType, CodeType, FunctionType, ModuleType

import gymnasium as gym
import numpy as np
import pydantic

from rlkit.runs.sources import hash_content, is_user_module

_MAX_DEPTH = 20
_SCALAR_TYPES = str, bytes, int, float, Enum, gym.Space, np.ufunc, type(None)
# Library modules whose instances are plain parameters, such as a schedule or a distribution.
_PARAMETER_MODULES = re.compile(
    r"(types|argparse|numpy|scipy|torch\.nn\.modules\.loss"
    r"|stable_baselines3\.common\.(noise|utils))\b"
)
# The attributes in which SB3's `BaseCallback` receives the training state.
_CALLBACK_STATE = {"n_calls", "num_timesteps", "locals", "globals", "parent", "model", "verbose"}


def _is_callback(value: object) -> bool:
    return hasattr(value, "on_training_start")


def is_defined_in_main(value: object) -> bool:
    if isinstance(value, partial):
        return is_defined_in_main(value.func)
    return getattr(value, "__module__", None) == "__main__"


class ObjectDigest:
    """The digest of `value`. Objects defined outside `__main__` contribute only their name."""

    def __init__(self, value: object) -> None:
        # The modules that `value` references, whose files must be hashed separately.
        self.modules: list[str] = []
        self._visited: set[int] = set()
        self.digest = hash_content(repr(self._describe(value, 0)))

    def _should_expand(self, value: object) -> bool:
        return is_defined_in_main(value)

    def _get_class_parts(self, cls: type) -> object:
        members = {
            name: value
            for name, value in sorted(vars(cls).items())
            if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
        }
        if issubclass(cls, pydantic.BaseModel):
            members["fields"] = {name: repr(field) for name, field in cls.model_fields.items()}
        return cls.__bases__, members

    def _describe(self, value: object, depth: int) -> object:
        describe = partial(self._describe, depth=depth + 1)
        if isinstance(value, _SCALAR_TYPES):
            return repr(value)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if type(value).__module__.startswith("torch") and hasattr(value, "tolist"):
            return hash_content(repr(value.tolist()))
        if type(value).__module__.startswith("pandas") and hasattr(value, "to_csv"):
            return hash_content(value.to_csv())
        if isinstance(value, np.ndarray | np.generic):
            is_raw = not value.dtype.hasobject
            return value.shape, hash_content(value.tobytes()) if is_raw else "objects"
        if isinstance(value, ModuleType):
            self.modules.append(value.__name__)
            return value.__name__
        if depth > _MAX_DEPTH:
            return None
        if isinstance(value, Mapping):
            return [(describe(key), describe(item)) for key, item in value.items()]
        if isinstance(value, list | tuple | deque | set | frozenset):
            items = [describe(item) for item in value]
            return sorted(map(repr, items)) if isinstance(value, set | frozenset) else items
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, describe(value.co_consts)
        if isinstance(value, partial):
            return describe((value.func, value.args, value.keywords))
        for attribute in "__func__", "fget", "func", "py_func":
            if isinstance(wrapped := getattr(value, attribute, None), FunctionType):
                # A callback's own attributes are described separately.
                owner = getattr(value, "__self__", None)
                return describe((wrapped, None if _is_callback(owner) else owner))
        should_expand = self._should_expand(value) and id(value) not in self._visited
        self._visited.add(id(value))
        if not isinstance(value, type | FunctionType):
            # A value type, such as a date or a dtype, has no attributes and no address in its repr.
            if not (hasattr(value, "__dict__") or should_expand or " at 0x" in repr(value)):
                return repr(value)
            return describe((type(value), object.__getstate__(value) if should_expand else None))
        if not is_defined_in_main(value):
            self.modules.append(value.__module__ or "")
        if not should_expand:
            return value.__name__
        if isinstance(value, type):
            return value.__name__, describe(self._get_class_parts(value))
        return value.__name__, describe(_get_function_parts(value))


def _get_function_parts(function: FunctionType) -> object:
    code = function.__code__
    global_values = {name: function.__globals__.get(name) for name in sorted(_find_globals(code))}
    closure = _get_closure_values(function)
    return code, function.__defaults__, function.__kwdefaults__, closure, global_values


def _get_closure_values(function: FunctionType) -> list[object]:
    # Reading an empty cell raises, and only an empty cell compares equal to a new one.
    cells = (cell for cell in function.__closure__ or () if cell != CellType())
    return [cell.cell_contents for cell in cells]


def _find_globals(code: CodeType) -> set[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return names.union(*(_find_globals(c) for c in code.co_consts if isinstance(c, CodeType)))


class _ArgumentDigest(ObjectDigest):
    """The digest of a callback's class or attribute. It expands the objects of all user modules."""

    def _should_expand(self, value: object) -> bool:
        module = str(getattr(value, "__module__", type(value).__module__))
        is_instance = hasattr(value, "__dict__") and not isinstance(value, type | FunctionType)
        return is_user_module(module) or bool(is_instance and _PARAMETER_MODULES.match(module))

    def _get_class_parts(self, cls: type) -> object:
        """Omit mutable containers, in which a callback typically collects its results."""

        def get_constants(member: object) -> object:
            if isinstance(member, FunctionType):
                names = sorted(_find_globals(member.__code__))
                values = _get_closure_values(member)
                values += map(member.__globals__.get, names)
                return member.__code__, [v for v in values if isinstance(v, int | float)]
            return member if isinstance(member, (*_SCALAR_TYPES, Number, range, tuple)) else None

        names = (name for name in sorted(vars(cls)) if name != "__firstlineno__")
        return cls.__bases__, [get_constants(vars(cls)[name]) for name in names]


# Maps "INDEX.Class" and "INDEX.Class.attribute" to a string attribute, a number or a digest.
CallbackAttributes = dict[str, str | float]
# By callback id: its attributes before its first run, and after its latest run.
_reused_callbacks: dict[int, tuple[CallbackAttributes, CallbackAttributes]] = {}


def _describe_callback(
    callback: object, prefix: str = "", ancestor_ids: tuple[int, ...] = ()
) -> CallbackAttributes:
    definition = callback if isinstance(callback, FunctionType | partial) else type(callback)
    name = prefix + type(callback).__name__
    attributes: CallbackAttributes = {name: _ArgumentDigest(definition).digest}
    for attribute, value in getattr(callback, "__dict__", {}).items():
        key, children = f"{name}.{attribute}", value if isinstance(value, list) else [value]
        if attribute in _CALLBACK_STATE or id(callback) in ancestor_ids:
            continue
        if children and all(map(_is_callback, children)):
            for index, child in enumerate(children):
                attributes |= _describe_callback(
                    child, f"{key}.{index}.", (*ancestor_ids, id(callback))
                )
        elif isinstance(value, str | os.PathLike):
            attributes[key] = os.fspath(value)
        else:
            is_number = isinstance(value, int | float) and value == value
            attributes[key] = value if is_number else _ArgumentDigest(value).digest
    return attributes


@contextmanager
def capture_callback_attributes(callbacks: Sequence[object]) -> Iterator[CallbackAttributes]:
    """Yield the initial attributes of `callbacks`, around a run that uses them.

    If a callback is reused, an attribute that an earlier run modified counts with its old value.
    """
    initial: list[CallbackAttributes] = []
    for callback in callbacks:
        before, after = _reused_callbacks.get(id(callback), ({}, {}))
        current = _describe_callback(callback).items()
        modified = {key: value for key, value in current if after.get(key) != value}
        initial.append(before | modified)
    try:
        yield {f"{i}.{key}": value for i, each in enumerate(initial) for key, value in each.items()}
    finally:
        for callback, before in zip(callbacks, initial, strict=True):
            if hasattr(callback, "__weakref__"):
                _reused_callbacks[id(callback)] = before, _describe_callback(callback)
                weakref.finalize(callback, _reused_callbacks.pop, id(callback), None)


def serialize_callback_attributes(
    attributes: CallbackAttributes, is_output: Callable[[str], bool] = lambda _: False
) -> dict[str, str]:
    """Omit output paths, which differ between seeds, and hash strings, which may be secret."""
    return {
        key: hash_content(value)[:8] if isinstance(value, str) else repr(value)
        for key, value in attributes.items()
        if not (isinstance(value, str) and is_output(value))
    }
