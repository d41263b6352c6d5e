"""Decorators that compile a function with numba, and the records that such functions take."""

import time
from collections import namedtuple
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, cast

import numpy as np

from rlkit.arrays import Array

_IMPORTED_NS = time.time_ns()


def jit[Function: Callable[..., object]](
    function: Function, allocates: bool = True, **options: object
) -> Function:
    """Compile with numba, and cache the machine code on disk."""
    import numba

    from rlkit.jit.cache import make_function_cache

    dispatcher = numba.njit(error_model="numpy", _nrt=allocates, no_cfunc_wrapper=True, **options)(
        function
    )
    dispatcher._cache = make_function_cache(function, _IMPORTED_NS)
    return cast(Function, dispatcher)


def jit_no_alloc[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a function that allocates no array.

    This disables reference counting of its arguments, which dominates a short function's time.
    """
    return jit(function, allocates=False)


# Always the same object: numba compares an equal one field by field, in every call.
@cache
def make_record_dtype(floats: str = "", integers: str = "", flags: str = "") -> np.dtype[np.void]:
    """Return a structured dtype from space-separated field names."""
    kinds = (floats, "f8"), (integers, "i8"), (flags, "?")
    return np.dtype([(name, kind) for names, kind in kinds for name in names.split()], align=True)


def to_record(values: Mapping[str, float]) -> Array:
    """Pack `values` in a one-element record array, which numba unboxes faster than scalars."""
    return np.array([tuple(values.values())], make_record_dtype(" ".join(values)))


def make_index_names(names: str) -> Any:
    """Return a named tuple that maps each name to its index, for use in compiled code."""
    return namedtuple("Indices", names)(*range(len(names.split())))
