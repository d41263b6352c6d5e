"""Encode a nested `state_dict` as two arrays, without pickle.

`tree` is JSON text. A node is a JSON scalar, or a list whose first item is a type tag. `data` holds
the raw bytes of all arrays. Shared objects, cycles and array views keep their identity.
"""

import itertools
import json
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from rlkit.arrays import Array
from rlkit.checkpoint.state_dict import GroupAccessor
from rlkit.errors import InputError

if TYPE_CHECKING:
    import torch

# A JSON value whose type depends on the tag that precedes it.
type Node = Any

_JSON_SCALARS = frozenset({type(None), bool, float, str})
_MUTABLE: dict[str, type] = {
    cls.__name__: cls for cls in (list, set, deque, dict, OrderedDict, Counter, defaultdict)
}
_IMMUTABLE = {cls.__name__: cls for cls in (tuple, frozenset)}
# The classes that may appear as values, such as the factory of a `defaultdict`.
_BUILTIN_CLASSES = _MUTABLE | {cls.__name__: cls for cls in (bool, int, float, str)}
_BUILTIN_CLASSES |= {f"numpy.{cls.__name__}": cls for cls in np.sctypeDict.values()}
_BUILTIN_CLASS_NAMES = {cls: name for name, cls in _BUILTIN_CLASSES.items()}
# Immutable classes, each with a function that returns the arguments to construct an equal value.
_CONSTRUCTOR_ARGUMENTS: dict[type, Callable[[Any], Iterable[object]]] = {
    **dict.fromkeys((range, slice), attrgetter("start", "stop", "step")),
    complex: attrgetter("real", "imag"),
    date: attrgetter("year", "month", "day"),
    datetime: lambda value: (*value.timetuple()[:6], value.microsecond),
    timedelta: attrgetter("days", "seconds", "microseconds"),
    Decimal: lambda value: [str(value)],
    Fraction: Fraction.as_integer_ratio,
}
_VALUE_CLASSES = {cls.__name__: cls for cls in _CONSTRUCTOR_ARGUMENTS}
_BIT_GENERATORS = "PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"
# `json` rejects integers of thousands of digits.
_MAX_JSON_INTEGER = 2**256


class UnsupportedValueError(InputError):
    """A state contains a `value` whose type a checkpoint cannot store."""

    value: object = None


def encode_state(state: object) -> dict[str, Array]:
    """Return a deterministic copy of `state` as named arrays, or raise `UnsupportedValueError`."""
    encoder = Encoder()
    return encoder.finish(encoder.encode(state))


def decode_state(arrays: Mapping[str, Array]) -> Any:
    """Return the state that `encode_state` encoded as `arrays`."""
    decoder = Decoder(arrays)
    return decoder.decode(decoder.root)


def make_state_accessor[State](
    get_state: Callable[[], State], load_state: Callable[[State], object]
) -> GroupAccessor:
    """Return the `StateSpec` entry of a nested state. If none is stored, nothing is loaded."""

    def load_arrays(arrays: Mapping[str, Array]) -> None:
        if arrays:
            load_state(decode_state(arrays))

    return GroupAccessor(lambda: encode_state(get_state()), load_arrays)


def is_tensor(value: object) -> TypeGuard["torch.Tensor"]:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def get_rng_state(rng: object) -> object:
    """Return the state of a NumPy, Python or torch generator, or None for any other object."""
    if isinstance(rng, np.random.Generator):
        seeds = rng.bit_generator.seed_seq
        return rng.bit_generator.state, getattr(seeds, "state", None)
    if isinstance(rng, np.random.RandomState):
        return rng.get_state(legacy=False)
    if type(rng) is random.Random:
        return rng.getstate()
    torch = sys.modules.get("torch")
    return rng.get_state() if torch and isinstance(rng, torch.Generator) else None


def load_rng_state(rng: Any, state: Node) -> None:
    """Load the result of `get_rng_state` in place."""
    if isinstance(rng, np.random.Generator):
        bit_state, seeds = state
        # `spawn` uses the seed sequence, which has no setter.
        rng.bit_generator.__setstate__((bit_state, seeds and np.random.SeedSequence(**seeds)))  # type: ignore[attr-defined]
    elif isinstance(rng, random.Random):
        rng.setstate(state)
    else:
        rng.set_state(state)


def fill_container(container: Any, items: list[Node]) -> None:
    """Replace the contents of a mutable container. A dict's `items` alternate keys and values."""
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def list_items(container: Iterable[object]) -> list[object]:
    """Return the `items` that `fill_container` takes, in a deterministic order."""
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    is_set = isinstance(container, set | frozenset)
    return sorted(container, key=repr) if is_set else list(container)


def get_base_array(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def get_raw_bytes(array: Array) -> memoryview:
    """Return the data in C order. The padding of a structured dtype is zeroed."""
    if array.dtype.names:
        from numpy.lib.recfunctions import repack_fields

        packed, array = repack_fields(array, recurse=True), np.zeros(array.shape, array.dtype)
        array[...] = packed
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class Encoder:
    """Converts values to nodes. A subclass adds types by overriding `encode_object`."""

    def __init__(self) -> None:
        # By id, in order of appearance. Holding each object keeps its id unique.
        self.objects: dict[int, tuple[int, object]] = {}
        self._arrays: dict[int, tuple[int, Array]] = {}

    def encode(self, value: object) -> Node:
        cls = type(value)
        if cls in _JSON_SCALARS:
            return value
        if isinstance(value, int) and cls is int:
            return value if abs(value) < _MAX_JSON_INTEGER else ["int", hex(value)]
        return self.find_reference(value) or self._encode_new(value)

    def encode_part(self, value: object) -> Node:
        """Return a node that still decodes correctly if an earlier part fails to decode."""
        object_count = len(self.objects)
        try:
            return ["part", object_count, self.encode(value)]
        except (UnsupportedValueError, RecursionError):
            # The decoder will not see the objects that were registered before the error.
            while len(self.objects) > object_count:
                self.objects.popitem()
            raise

    def find_reference(self, value: object) -> Node:
        """Return a node that refers to `value` if the decoder will already have it, or None."""
        return ["ref", self.objects[id(value)][0]] if id(value) in self.objects else None

    def register(self, value: object) -> None:
        self.objects[id(value)] = len(self.objects), value

    def encode_items(self, items: list[Any]) -> Node:
        classes = set(map(type, items))
        if classes <= _JSON_SCALARS:
            return ["items", *items]
        if len(classes) == 1 and isinstance(items[0], np.number | np.bool_):
            return ["scalars", self.encode(np.array(items))]
        return ["items", *map(self.encode, items)]

    def _encode_new(self, value: Any) -> Node:
        cls, name = type(value), type(value).__name__
        if cls is np.ndarray and not value.dtype.hasobject:
            return ["array", self._arrays.setdefault(id(value), (len(self._arrays), value))[0]]
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            return ["scalar", self.encode(np.array(value))]
        if cls is _IMMUTABLE.get(name):
            return [name, self.encode_items(list_items(value))]
        if cls is _MUTABLE.get(name):
            option = self.encode(getattr(value, "maxlen", getattr(value, "default_factory", None)))
            self.register(value)
            return [name, option, self.encode_items(list_items(value))]
        if cls is np.ndarray and value.dtype == object:
            self.register(value)
            return ["object_array", value.shape, self.encode_items(list(value.flat))]
        if cls in (bytes, bytearray):
            return [name, self.encode(np.frombuffer(value, np.uint8).copy())]
        if cls in _CONSTRUCTOR_ARGUMENTS and not getattr(value, "tzinfo", None):
            return [name, *map(self.encode, _CONSTRUCTOR_ARGUMENTS[cls](value))]
        if isinstance(value, Path):
            return ["path", str(value)]
        if cls is type and value in _BUILTIN_CLASS_NAMES:
            return ["builtin_class", _BUILTIN_CLASS_NAMES[value]]
        if isinstance(value, np.dtype):
            return ["dtype", dtype_to_descr(value)]
        if is_tensor(value) and str(value.layout) == "torch.strided":
            flat = value.detach().cpu().contiguous().view(-1)
            data = self.encode(flat.view(sys.modules["torch"].uint8).numpy())
            node = ["tensor", data, str(value.dtype), value.shape, str(value.device)]
        elif (state := get_rng_state(value)) is not None:
            library = cls.__module__.partition(".")[0]
            # A batch has thousands of default generators, and their state is JSON already.
            bits = getattr(value, "bit_generator", None)
            is_json = (
                type(bits) is np.random.PCG64
                and type(getattr(bits.seed_seq, "entropy", None)) is int
            )
            state = ["json", state] if is_json else self.encode(state)
            node = ["rng", library, name, state, str(getattr(value, "device", ""))]
        else:
            return self.encode_object(value)
        self.register(value)
        return node

    def encode_object(self, value: object) -> Node:
        error = UnsupportedValueError(
            f"state_dict() returned a value of type {type(value).__qualname__}; expected "
            "containers, numbers, strings, arrays, tensors or random generators."
        )
        error.value = value
        raise error

    def finish(self, root: Node) -> dict[str, Array]:
        """Return the stored form of `root`, with a copy of each array that it refers to."""
        arrays = [array for _, array in self._arrays.values()]
        latest_views: dict[int, Array] = {}
        for array in arrays.copy():
            base = get_base_array(array)
            other = latest_views.get(id(base))
            latest_views[id(base)] = array
            # Overlapping views need their base, even if nothing else refers to it.
            if (
                other is not None
                and id(base) not in self._arrays
                and np.shares_memory(array, other)
            ):
                self._arrays[id(base)] = len(arrays), base
                arrays.append(base)
        data = bytearray()
        layouts = [self._store_array(array, data) for array in arrays]
        tree = json.dumps([root, layouts], separators=(",", ":")).encode()
        return {"tree": np.frombuffer(tree, np.uint8), "data": np.frombuffer(data, np.uint8)}

    def _store_array(self, array: Array, data: bytearray) -> Node:
        header, base = [dtype_to_descr(array.dtype), array.shape], get_base_array(array)
        is_stored = id(base) in self._arrays or self.find_reference(base)
        if base is not array and is_stored and base.flags.forc and array.size:
            offset = array.ctypes.data - base.ctypes.data
            return [*header, offset, array.strides, self.encode(base)]
        offset, is_fortran = len(data), array.flags.fnc
        data += get_raw_bytes(array.T if is_fortran else array)
        return [*header, offset, "F" if is_fortran else "C", None]


class Decoder:
    """The inverse of `Encoder`. It imports nothing but torch, and calls no stored name."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.root, self._layouts = json.loads(arrays["tree"].tobytes())
        self._data = arrays["data"]
        self._arrays: dict[int, Array] = {}
        self._objects: dict[int, object] = {}
        self._indices = itertools.count()

    def register[Value](self, value: Value) -> Value:
        self._objects[next(self._indices)] = value
        return value

    def decode(self, node: Node) -> Any:
        if not isinstance(node, list):
            return node
        match node:
            case ["items", *items]:
                return [self.decode(item) if type(item) is list else item for item in items]
            case ["part", first_index, part]:
                self._indices = itertools.count(first_index)
                return self.decode(part)
            case ["ref", index]:
                return self._objects[index]
            case ["array", index]:
                if index not in self._arrays:
                    self._arrays[index] = self._load_array(*self._layouts[index])
                return self._arrays[index]
            case ["scalar", array]:
                return self.decode(array)[()]
            case ["scalars", array]:
                return list(self.decode(array))
            case [name, items] if name in _IMMUTABLE:
                return _IMMUTABLE[name](self.decode(items))
            case [name, option, items] if name in _MUTABLE:
                option = self.decode(option)
                arguments = {"deque": ((), option), "defaultdict": (option,)}.get(name, ())
                container: object = self.register(_MUTABLE[name](*arguments))
                fill_container(container, self.decode(items))
                return container
            case ["object_array", shape, items]:
                array = self.register(np.empty(shape, object))
                array.flat = np.fromiter(self.decode(items), object)
                return array
            case ["json", value]:
                return value
            case ["int", digits]:
                return int(digits, 16)
            case ["bytes" | "bytearray" as name, array]:
                return (bytes if name == "bytes" else bytearray)(self.decode(array).data)
            case [name, *arguments] if name in _VALUE_CLASSES:
                return _VALUE_CLASSES[name](*map(self.decode, arguments))
            case ["path", text]:
                return Path(text)
            case ["builtin_class", name]:
                return _BUILTIN_CLASSES[name]
            case ["dtype", description]:
                return descr_to_dtype(description)
            case ["tensor", data, *layout]:
                return self.register(_build_tensor(self.decode(data), *layout))
            case ["rng", library, name, state, device]:
                return self.register(_build_rng(library, name, self.decode(state), device))
        return self.decode_object(node)

    def decode_object(self, node: Node) -> object:
        raise ValueError(f"has an unknown type tag {node[0]!r}")

    def _load_array(
        self, description: Node, shape: list[int], offset: int, layout: Node, base: Node
    ) -> Array:
        dtype = descr_to_dtype(description)
        buffer = self._data if base is None else self.decode(base)
        if dtype.hasobject or buffer.dtype.hasobject:
            raise ValueError("has an array of dtype object; expected raw data")
        if base is None:
            return np.ndarray(shape, dtype, buffer, offset, order=layout).copy("K")
        return np.ndarray(shape, dtype, buffer, offset, layout)


def _build_tensor(data: Array, dtype_name: str, shape: list[int], device: str) -> "torch.Tensor":
    import torch

    tensor = torch.empty(shape, dtype=vars(torch)[dtype_name.removeprefix("torch.")])
    tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(data))
    return tensor.to(device) if torch.accelerator.is_available() else tensor


def _build_rng(library: str, name: str, state: Node, device: str) -> object:
    rng: object
    if library == "torch":
        import torch

        rng = torch.Generator(device)
    elif library == "random":
        rng = random.Random()
    else:
        bits_name = (state[0] if name == "Generator" else state)["bit_generator"]
        bits = {each: getattr(np.random, each) for each in _BIT_GENERATORS}[bits_name](0)
        rng = np.random.Generator(bits) if name == "Generator" else np.random.RandomState(bits)
    load_rng_state(rng, state)
    return rng
