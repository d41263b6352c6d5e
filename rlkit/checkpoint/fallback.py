"""The fallback `state_dict` of objects that define none: what has changed since construction.

The tracker records each mutable object that is reachable at construction, under its attribute path.
A state holds the changes to those objects, and loading applies them in place. Objects created later
are rebuilt. So aliases, views and cycles survive, and an unchanged constant is not stored.
"""

import sys
import types
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from rlkit.arrays import Array
from rlkit.checkpoint import introspection
from rlkit.checkpoint.introspection import (
    MISSING,
    compute_digest,
    has_state_dict,
    read_generator_state,
)
from rlkit.checkpoint.serialization import (
    Decoder,
    Encoder,
    Node,
    UnsupportedValueError,
    get_base_array,
    get_rng_state,
    is_tensor,
    list_items,
)
from rlkit.errors import InputError

# Gymnasium manages these for every environment, so a custom `state_dict` need not hold them.
_GYMNASIUM_ATTRIBUTES = "_np_random", "_np_random_seed", "action_space", "observation_space"
# Larger arrays are compared by digest alone, so that a large constant is not held twice.
_MAX_COPIED_BYTES = 2**16
_BASE_MODULES = "builtins", "collections", "types"


class _Initial(NamedTuple):
    """An object that existed at construction, and a shallow copy of its state at that time."""

    value: Any
    attributes: dict[str, object]
    has_contents: bool = False
    # A container's items, a copy of a small array, or a generator's state.
    contents: Any = None
    digest: str | None = None

    def is_changed(self, name: str, value: object) -> bool:
        return not introspection.is_same(value, self.attributes.get(name, MISSING))

    def have_contents_changed(self) -> bool:
        if self.has_contents and introspection.is_container(self.value):
            return not introspection.are_same(introspection.read_items(self.value), self.contents)
        return self.has_contents and (not self.digest or compute_digest(self.value) != self.digest)


class AttributeTracker:
    """Implements `state_dict` and `load_state_dict` for objects that were just constructed.

    An owner or a nested object that defines both methods is saved through them.

    Args:
        owners: The objects to track. Their class names begin the attribute paths.
        exclude: Attributes to skip, by the name of a class. They apply to its subclasses too.
        ignore: Objects that are saved elsewhere. Only references to them are tracked.
        reflect_owners: Whether to save the owners' attributes even if they define `state_dict`.
    """

    def __init__(
        self,
        *owners: object,
        exclude: Mapping[str, Collection[str]] = {},
        ignore: Iterable[object] = (),
        reflect_owners: bool = False,
    ) -> None:
        self._exclude, self._reflected = exclude, set(map(id, owners if reflect_owners else ()))
        self.objects = {f"ignored {index}": value for index, value in enumerate(ignore)}
        self.paths = {id(value): path for path, value in self.objects.items()}
        self._initial: dict[str, _Initial] = {}
        # Loaded changes that equal the initial state, because an owner is being reused.
        self._pinned: set[tuple[str, str]] = set()
        modules = (cls.__module__ for owner in owners for cls in type(owner).__mro__)
        self._packages = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
        pending = deque((type(owner).__name__, owner) for owner in owners)
        while pending:
            pending += self._track(*pending.popleft())

    def _track(self, path: str, value: object) -> Iterable[tuple[str, object]]:
        """Record the initial state of `value`, and return the objects that it refers to."""
        if isinstance(value, introspection.IMMUTABLE_TYPES) or id(value) in self.paths:
            return ()
        if isinstance(value, tuple | frozenset):
            return introspection.iter_children(path, value)
        while path in self.objects:
            path += "'"
        initial = _Initial(value, self.read_attributes(value))
        contents: object
        if introspection.has_contents(value) and not self._has_custom_state(value):
            if introspection.is_container(value):
                contents, digest = introspection.read_items(value), None
            else:
                is_array = isinstance(value, np.ndarray)
                contents = _copy_if_compact(value) if is_array else read_generator_state(value)  # type: ignore[arg-type]
                digest = compute_digest(value)
            initial = _Initial(value, initial.attributes, True, contents, digest)
        self.objects[path], self.paths[id(value)], self._initial[path] = value, path, initial
        children = [(f"{path}.{name}", child) for name, child in initial.attributes.items()]
        if not self._has_custom_state(value):
            children += introspection.iter_children(path, value)
        return children

    def _has_custom_state(self, value: object) -> bool:
        return has_state_dict(value) and id(value) not in self._reflected

    def read_attributes(self, value: object) -> dict[str, object]:
        attributes = introspection.read_attributes(value)
        if self._has_custom_state(value):
            return {name: attributes[name] for name in _GYMNASIUM_ATTRIBUTES if name in attributes}
        for cls in type(value).__mro__ if attributes else ():
            for name in self._exclude.get(cls.__name__, ()):
                attributes.pop(name, None)
        return attributes

    def is_constructible(self, cls: object) -> bool:
        """Return whether loading may create instances of `cls`, without calling a constructor."""
        if not isinstance(cls, type) or cls is types.SimpleNamespace:
            return isinstance(cls, type)
        package = cls.__module__.partition(".")[0]
        is_known = package in self._packages or introspection.is_user_defined(cls)
        return is_known and introspection.is_python_class(cls) and not hasattr(cls, "__del__")

    def estimate_cost(self, state: Mapping[str, Array]) -> int:
        """Return a deterministic estimate of the microseconds that computing `state` took."""
        arrays = (value for value in self.objects.values() if isinstance(value, np.ndarray))
        byte_count = state["data"].nbytes + sum(array.nbytes for array in arrays)
        item_count = sum(
            len(i.contents) for i in self._initial.values() if type(i.contents) is list
        )
        return 20 * len(self.objects) + (len(state["tree"]) + item_count) // 8 + byte_count // 1024

    def state_dict(self) -> dict[str, Array]:
        """Return a copy of all changes, and a record of those that cannot be serialized."""
        encoder = _ChangeEncoder(self)
        for path, initial in self._initial.items():
            attributes = self.read_attributes(initial.value)
            for name in sorted(attributes.keys() | initial.attributes.keys()):
                value = attributes.get(name, MISSING)
                if initial.is_changed(name, value) or (path, name) in self._pinned:
                    encoder.add_attribute(path, name, value)
            if self._has_custom_state(initial.value):
                encoder.add_custom_state(path)
            elif initial.have_contents_changed() or (path, "") in self._pinned:
                encoder.add_contents(path)
        return encoder.finish(encoder.changes)

    def get_initial_state(self) -> dict[str, Array]:
        """Return the state at construction. Unlike `state_dict`, this is safe before a reset."""
        encoder = _ChangeEncoder(self)
        # An unseeded generator starts differently in each process.
        for path, initial in self._initial.items():
            if get_rng_state(initial.value) is not None:
                encoder.add_contents(path)
        return encoder.finish(encoder.changes)

    def find_unsaved(self) -> list[str]:
        """Return the paths that `state_dict` cannot serialize at present."""
        return list_unsaved(self.state_dict())

    def load_state_dict(
        self, state: Mapping[str, Array], replayed: bool = False, is_rebuilt: bool = False
    ) -> list[str]:
        """Apply a `state_dict`, and return the path of each attribute that was not restored.

        Args:
            state: The result of `state_dict` for objects that were constructed in the same way.
            replayed: Whether action replay has just rebuilt the state of native simulators.
            is_rebuilt: Whether it has rebuilt all other unsaved objects too.
        """
        decoder, self._pinned = _ChangeDecoder(self, state), set()
        # Replay usually restores everything. Keep its objects, which a simulator may refer to.
        unrestored = [] if replayed and self._is_current(state) else self._apply(decoder)
        for path, name, kind, node in decoder.root:
            if kind == "unsaved":
                class_name, digest, is_simulator, custom_state = node
                value = self.objects.get(path)
                value = introspection.read_attributes(value).get(name) if name else value
                is_assumed_current = is_rebuilt or (is_simulator and replayed)
                if custom_state and has_state_dict(value):
                    value.load_state_dict(decoder.decode(custom_state))  # type: ignore[attr-defined]
                elif not (compute_digest(value) == digest if digest else is_assumed_current):
                    unrestored.append(f"{_join(path, name)} ({class_name})")
        return unrestored

    def _is_current(self, state: Mapping[str, Array]) -> bool:
        if any(self._has_custom_state(initial.value) for initial in self._initial.values()):
            return False
        return all(np.array_equal(array, state[name]) for name, array in self.state_dict().items())

    def _apply(self, decoder: Decoder) -> list[str]:
        changed = {(path, name) for path, name, _, _ in decoder.root}
        unrestored = [path for path in self._initial if not self._revert(path, changed)]
        custom_states = []
        for path, name, kind, node in decoder.root:
            try:
                if kind == "attribute":
                    value = decoder.decode(node)
                    _load_attribute(self.objects[path], name, value)
                    if not self._initial[path].is_changed(name, value):
                        self._pinned.add((path, name))
                elif kind == "contents":
                    contents = decoder.decode(node)
                    introspection.write_contents(self.objects[path], contents)
                    if not self._initial[path].have_contents_changed():
                        self._pinned.add((path, name))
                elif kind == "state_dict":
                    custom_state = decoder.decode(node)
                    custom_states.append((self.objects[path].load_state_dict, custom_state))  # type: ignore[attr-defined]
            except (LookupError, ValueError, TypeError, AttributeError):
                # The code has changed since the checkpoint was saved.
                unrestored.append(_join(path, name))
        for load_state_dict, custom_state in custom_states:
            load_state_dict(custom_state)
        return unrestored

    def _revert(self, path: str, changed: set[tuple[str, str]]) -> bool:
        """Undo one object's changes that are not in `changed`. Return False if that fails."""
        initial = self._initial[path]
        attributes = self.read_attributes(initial.value)
        for name in attributes.keys() | initial.attributes.keys():
            value = initial.attributes.get(name, MISSING)
            if (path, name) not in changed and attributes.get(name, MISSING) is not value:
                introspection.write_attribute(initial.value, name, value)
        if (path, "") in changed or not initial.have_contents_changed():
            return True
        if initial.contents is not None:
            introspection.write_contents(initial.value, initial.contents)
        return initial.contents is not None


def list_unsaved(state: Mapping[str, Array]) -> list[str]:
    """Return the paths that a tracker's `state` could not serialize."""
    changes = Decoder(state).root
    return [_join(path, name) for path, name, kind, _ in changes if kind == "unsaved"]


def has_persistent_unsaved(state: Mapping[str, Array]) -> bool:
    """Return whether `state` omits more than a simulator's episode, which any replay rebuilds."""
    nodes = (node for _, _, kind, node in Decoder(state).root if kind == "unsaved")
    return any(digest or not is_simulator for _, digest, is_simulator, _ in nodes)


def _copy_if_compact(array: Array) -> Array | None:
    """Return a copy of a small or uniform array, to which loading can revert."""
    if array.nbytes <= _MAX_COPIED_BYTES:
        return np.array(array)
    return np.broadcast_to(array.flat[0], array.shape) if (array == array.flat[0]).all() else None


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if name else path


def _load_attribute(owner: object, name: str, value: object) -> None:
    current = getattr(owner, "__dict__", {}).get(name)
    # A view of a simulator's memory must stay live.
    is_live = isinstance(current, np.ndarray) and get_base_array(current).base is not None
    if not (is_live and isinstance(value, np.ndarray) and np.array_equal(current, value)):  # type: ignore[arg-type]
        introspection.write_attribute(owner, name, value)


class _ChangeEncoder(Encoder):
    """Collects `changes`. Each is [object path, attribute name or "", kind, node]."""

    def __init__(self, tracker: AttributeTracker) -> None:
        super().__init__()
        self._tracker = tracker
        self.changes: list[Node] = []

    def add_attribute(self, path: str, name: str, value: object) -> None:
        if introspection.is_resource(value):
            self.changes.append([path, name, "resource", None])
        else:
            self._add_change(path, name, value, value)

    def add_contents(self, path: str) -> None:
        value = self._tracker.objects[path]
        if introspection.is_container(value):
            self._add_change(path, "", value, introspection.read_items(value))
        elif isinstance(value, np.ndarray):
            self._add_change(path, "", value, np.array(value))
        elif is_tensor(value):
            self._add_change(path, "", value, value.detach())
        elif (rng_state := read_generator_state(value)) is not None:
            self._add_change(path, "", value, rng_state)
        else:
            self._add_unsaved(path, "", value, value)

    def add_custom_state(self, path: str) -> None:
        state = self._tracker.objects[path].state_dict()  # type: ignore[attr-defined]
        try:
            self.changes.append([path, "", "state_dict", self.encode_part(state)])
        except UnsupportedValueError as error:
            raise InputError(f"Cannot save {path}: {error}") from None

    def _add_change(self, path: str, name: str, value: object, state: object) -> None:
        try:
            kind = "attribute" if name else "contents"
            self.changes.append([path, name, kind, self.encode_part(state)])
        except (UnsupportedValueError, RecursionError) as error:
            self._add_unsaved(path, name, value, getattr(error, "value", value))

    def _add_unsaved(self, path: str, name: str, value: object, cause: object) -> None:
        is_simulator = introspection.is_simulator(cause)
        digest = None if is_simulator and cause is not value else compute_digest(value)
        # Loading cannot create a torch module, but it can load one that its owner has created.
        custom_state = None
        if has_state_dict(value):
            with suppress(UnsupportedValueError):
                digest, custom_state = None, self.encode_part(value.state_dict())  # type: ignore[attr-defined]
        node = [type(cause).__name__, digest, is_simulator, custom_state]
        self.changes.append([path, name, "unsaved", node])

    def find_reference(self, value: object) -> Node:
        path = self._tracker.paths.get(id(value))
        return ["initial", path] if path else super().find_reference(value)

    def encode_object(self, value: Any) -> Node:
        cls = type(value)
        if value is MISSING:
            return ["missing"]
        if cls is types.MethodType:
            return ["method", self.encode(value.__func__), self.encode(value.__self__)]
        if isinstance(value, type | types.FunctionType):
            if introspection.is_user_defined(value) and (
                name := introspection.get_global_name(value)
            ):
                return ["global", name]
        elif class_name := introspection.get_global_name(cls):
            if isinstance(value, Enum):
                return ["enum", class_name, self.encode(value.value)]
            if isinstance(value, tuple) and hasattr(cls, "_fields"):
                return ["named_tuple", class_name, self.encode_items(list(value))]
            if self._tracker.is_constructible(cls) and not isinstance(value, deque | defaultdict):
                self.register(value)
                attributes = list_items(introspection.read_attributes(value))
                items = introspection.read_items(value) if introspection.is_container(value) else []
                return ["object", class_name, *map(self.encode_items, (attributes, items))]
        return super().encode_object(value)


class _ChangeDecoder(Decoder):
    def __init__(self, tracker: AttributeTracker, state: Mapping[str, Array]) -> None:
        super().__init__(state)
        self._tracker = tracker

    def decode_object(self, node: Node) -> object:
        match node:
            case ["missing"]:
                return MISSING
            case ["initial", path]:
                return self._tracker.objects[path]
            case ["method", function, owner]:
                return types.MethodType(self.decode(function), self.decode(owner))
        # The user's modules are trusted. Of a library, only data classes may be named.
        definition = introspection.resolve_global_name(node[1])
        match node:
            case ["global", _] if introspection.is_user_defined(definition):
                return definition
            case ["enum", _, value] if issubclass(definition, Enum):
                return definition(self.decode(value))
            case ["named_tuple", _, items] if issubclass(definition, tuple):
                return tuple.__new__(definition, self.decode(items))
            case ["object", _, attributes, items] if self._tracker.is_constructible(definition):
                base = next(cls for cls in definition.__mro__ if cls.__module__ in _BASE_MODULES)
                instance = self.register(base.__new__(definition))
                parts = self.decode(attributes)
                for name, value in zip(parts[::2], parts[1::2], strict=True):
                    introspection.write_attribute(instance, name, value)
                if introspection.is_container(instance):
                    introspection.write_contents(instance, self.decode(items))
                return instance
        raise ValueError(f"names {node[1]}, which a checkpoint may not create")
