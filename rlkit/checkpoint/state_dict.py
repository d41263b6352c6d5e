"""Save and load state as named arrays. One `StateSpec` describes both directions."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rlkit.arrays import Array

# A nested state, of the types that `encode_state` accepts.
type StateDict = Mapping[str, Any]


class Accessor(NamedTuple):
    """A value that cannot be written in place, or whose size changes."""

    get: Callable[[], ArrayLike]
    put: Callable[[Array], object]


class GroupAccessor(NamedTuple):
    """A group of arrays whose names are known only at run time, such as an optimizer's."""

    get: Callable[[], Mapping[str, ArrayLike]]
    put: Callable[[dict[str, Array]], object]


type StateSpec = Mapping[str, StateSpec | Accessor | GroupAccessor | Array | np.random.Generator]


class RestoreResult(NamedTuple):
    """What loading a checkpoint achieved. The default is an exact restore."""

    # False if the episodes in progress could not be continued, and must restart.
    episodes_restored: bool = True
    # A description of each part of the state that was not restored.
    unrestored: tuple[str, ...] = ()

    @classmethod
    def merge(cls, results: Iterable["RestoreResult"]) -> "RestoreResult":
        restored, unrestored = zip(cls(), *results, strict=True)
        return cls(all(restored), tuple(dict.fromkeys(chain(*unrestored))))


def make_attribute_accessor(owner: object, name: str) -> Accessor:
    """Return the accessor of a scalar or array attribute that `owner` rebinds."""
    return Accessor(
        lambda: getattr(owner, name),
        lambda value: setattr(owner, name, value if value.ndim else value.item()),
    )


def make_json_accessor(get: Callable[[], object], put: Callable[[Any], object]) -> Accessor:
    """Return an accessor that stores JSON-serializable data as bytes."""

    def put_bytes(stored: Array) -> None:
        put(json.loads(stored.tobytes()))

    return Accessor(lambda: np.frombuffer(json.dumps(get()).encode(), np.uint8), put_bytes)


def capture_state(state: StateSpec) -> dict[str, Array]:
    """Return the arrays of `state` by dotted name. They may alias it, so save or copy them now."""
    arrays: dict[str, Array] = {}
    for name, accessor in _iter_accessors(state):
        if isinstance(accessor, GroupAccessor):
            arrays |= {f"{name}.{key}": np.asarray(value) for key, value in accessor.get().items()}
        else:
            arrays[name] = np.asarray(accessor.get())
    return arrays


def restore_state(state: StateSpec, arrays: Mapping[str, Array]) -> None:
    for name, accessor in _iter_accessors(state):
        if not (isinstance(accessor, GroupAccessor) or name in arrays):
            raise ValueError(f"it has no '{name}' array")
        try:
            if isinstance(accessor, GroupAccessor):
                accessor.put(select_group(arrays, name))
            else:
                accessor.put(arrays[name])
        except ValueError as error:
            raise ValueError(f"'{name}' {error}") from None


def select_group(arrays: Mapping[str, Array], name: str) -> dict[str, Array]:
    """Return the arrays whose keys start with "`name`.", without that prefix."""
    return {key[len(name) + 1 :]: arrays[key] for key in arrays if key.startswith(f"{name}.")}


def check_shape(stored: Array, shape: tuple[int, ...]) -> None:
    if stored.shape != shape:
        raise ValueError(f"has the shape {stored.shape}; expected {tuple(shape)}")


def encode_rng_state(state: Mapping[str, Any]) -> list[int]:
    """Encode a PCG64 state as six 64-bit integers."""
    halves = [half for name in ("state", "inc") for half in divmod(state["state"][name], 2**64)]
    return [*halves, state["has_uint32"], state["uinteger"]]


def set_rng_state(generator: np.random.Generator, stored: Array) -> None:
    words = stored.tolist()
    generator.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": words[0] << 64 | words[1], "inc": words[2] << 64 | words[3]},
        "has_uint32": words[4],
        "uinteger": words[5],
    }


def _iter_accessors(
    state: StateSpec, prefix: str = ""
) -> Iterator[tuple[str, Accessor | GroupAccessor]]:
    for name, part in state.items():
        if isinstance(part, Mapping):
            yield from _iter_accessors(part, f"{prefix}{name}.")
        elif isinstance(part, np.random.Generator):
            yield prefix + name, _make_rng_accessor(part)
        elif isinstance(part, Accessor | GroupAccessor):
            yield prefix + name, part
        elif part.dtype.names:
            yield from _iter_accessors(
                {field: part[field] for field in part.dtype.names}, f"{prefix}{name}."
            )
        else:
            yield prefix + name, _make_array_accessor(part)


def _make_rng_accessor(generator: np.random.Generator) -> Accessor:
    return Accessor(
        lambda: np.array(encode_rng_state(generator.bit_generator.state), np.uint64),
        lambda stored: set_rng_state(generator, stored),
    )


def _make_array_accessor(array: Array) -> Accessor:
    def put(stored: Array) -> None:
        check_shape(stored, array.shape)
        array[...] = stored

    return Accessor(lambda: array, put)
