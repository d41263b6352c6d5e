"""The Gymnasium spaces that agents accept, and their serialization as JSON."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from rlkit.arrays import Array, Bools, Floats
from rlkit.errors import InputError, NumericalError

Space = spaces.Space[Any]
_SUPPORTED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
STRUCTURED = (spaces.Dict, spaces.Tuple)
# The keys and indices that lead to one part of a structured observation.
Keys = tuple[str | int, ...]


@dataclass
class Spaces:
    """The spaces and masks that a policy needs from its environment.

    A Dict or Tuple observation is `structured`, and is passed as the flat Box `observation`.
    `masked` is true if the environment masks actions. If a Discrete observation determines
    the mask, `state_masks` has a row for each state.
    """

    observation: Space
    action: Space
    structured: Space | None = None
    masked: bool = False
    state_masks: Bools | None = None

    @classmethod
    def from_env(cls, env: Any) -> Self:
        """Read the spaces of a `BatchedEnv` or `VecEnv`. `masked` is set at the first mask."""
        env = getattr(env, "core", env)
        structured, by_state = (getattr(env, n, None) for n in ("structured_space", "state_masks"))
        return cls(env.observation_space, env.action_space, structured, state_masks=by_state)

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        names = "observation_space", "action_space", "structured_space"
        decoded: list[Any] = [data.get(name) and space_from_data(data[name]) for name in names]
        return cls(decoded[0], decoded[1], decoded[2], bool(data.get("masked")))

    def to_data(self) -> dict[str, Any]:
        named = {"observation_space": self.observation, "action_space": self.action}
        if self.structured is not None:
            named["structured_space"] = self.structured
        return {name: space_to_data(each) for name, each in named.items()} | {"masked": self.masked}

    @property
    def raw_observation(self) -> Space:
        """The observation space before flattening."""
        return self.observation if self.structured is None else self.structured

    def batch_observation(self, observation: Any) -> tuple[Array, bool]:
        """Return a batch of flat observations, and whether the input was a single one."""
        is_flat = np.ndim(observation) == 2 if isinstance(observation, np.ndarray) else False
        if self.structured is None or is_flat:
            return to_batch(observation, self.observation)
        columns = []
        for keys, space in iter_subspaces(self.structured):
            try:
                values, single = to_batch(reduce(getitem, keys, observation), space)
            except (LookupError, TypeError):
                raise InputError(f"The observation has no part {list(keys)}.") from None
            columns.append(np.array([spaces.flatten(space, value) for value in values]))
        return np.concatenate(columns, 1).astype(np.float32), single

    def unflatten(self, rows: Array) -> Any:
        """Convert flat rows to the structured form: a Dict of batches, for a Dict space."""
        if self.structured is None:
            return rows
        each = [spaces.unflatten(self.structured, row) for row in rows]
        empty: Any = create_empty_array(self.structured, len(rows))
        return concatenate(self.structured, each, empty)

    def check_compatible(self, name: str, other: "Spaces", other_name: str) -> None:
        """Raise `InputError` if shapes or types differ. A policy keeps its training bounds."""
        pairs = {
            "observation": (self.raw_observation, other.raw_observation),
            "action": (self.action, other.action),
        }
        for kind, pair in pairs.items():
            first, second = map(_describe_layout, pair)
            if first != second:
                raise InputError(
                    f"The {kind} space of {name}, {first}, does not match that of {other_name}, "
                    f"{second}. Check the env keys that were set."
                )


def _describe_layout(space: Space) -> str:
    if isinstance(space, STRUCTURED):
        return ", ".join(
            f"{list(keys)}: {_describe_layout(part)}" for keys, part in iter_subspaces(space)
        )
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return f"{type(space).__name__}{space.shape}"
    starts, sizes = get_discrete_ranges(space)
    start = f", start={starts.tolist()}" if starts.any() else ""
    return f"{type(space).__name__}({sizes.reshape(space.shape or ()).tolist()}{start})"


def check_supported(space: Space, owner: str) -> None:
    if not isinstance(space, _SUPPORTED):
        raise InputError(
            f"{owner} are a {type(space).__name__} space. Use Box, Discrete, MultiDiscrete or "
            "MultiBinary, or for observations a Dict or Tuple of those."
        )


def get_discrete_ranges(space: Any) -> tuple[Array, Array]:
    """Return the start and the size of each dimension of a discrete space."""
    if isinstance(space, spaces.MultiBinary):
        count = spaces.flatdim(space)
        return np.zeros(count, np.int64), np.full(count, 2)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(space.start).astype(np.int64), np.ravel(sizes).astype(np.int64)


def is_pixel_space(space: Space) -> bool:
    """Return whether `space` is a Box from 0 to 255 with dtype uint8 or at least two axes."""
    return (
        isinstance(space, spaces.Box)
        and (space.dtype == np.uint8 or len(space.shape) > 1)
        and bool((space.low == 0).all() and (space.high == 255).all())
    )


def iter_subspaces(space: Space, keys: Keys = ()) -> Iterator[tuple[Keys, Space]]:
    """Yield the leaf spaces of a Dict or Tuple, in Gymnasium's flattening order."""
    if not isinstance(space, STRUCTURED):
        yield keys, space
        return
    children: Any = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space)
    for key, part in children:
        yield from iter_subspaces(part, (*keys, key))


def flatten_space(space: Space, owner: str) -> spaces.Box:
    for keys, part in iter_subspaces(space):
        check_supported(part, f"{owner} at {list(keys)}")
    flat: Any = spaces.flatten_space(space)
    return spaces.Box(flat.low.astype(np.float32), flat.high.astype(np.float32))


def to_batch(observation: Any, space: Space) -> tuple[Array, bool]:
    """Return a batch of observations, and whether the input was a single one."""
    observations, shape = np.array(observation, space.dtype), space.shape or ()
    single = observations.shape == shape
    if not single and observations.shape[1:] != shape:
        raise InputError(
            f"Expected an observation of shape {shape} or a batch of them, "
            f"but got shape {observations.shape}."
        )
    observations = observations.reshape(-1, *shape)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        starts, sizes = get_discrete_ranges(space)
        offsets = observations.reshape(len(observations), -1) - starts
        if ((offsets < 0) | (offsets >= sizes)).any():
            raise InputError(f"An observation should be an integer within {space}.")
    return observations, single


def to_action_masks(masks: Any, rows: int, space: Space) -> Bools:
    """Return a row of flags for each environment, in sb3-contrib's layout."""
    width = int(get_discrete_ranges(space)[1].sum())
    flags = np.asarray(masks).astype(bool, copy=False)
    if flags.size != rows * width:
        raise InputError(
            f"An action mask for {space} should have {width} flags, "
            f"and got shape {flags.shape} for {rows} observation(s)."
        )
    return flags.reshape(rows, width)


def space_to_data(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[k, space_to_data(v)] for k, v in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [space_to_data(part) for part in space]}
    kind = next(kind.__name__ for kind in _SUPPORTED if isinstance(space, kind))
    data = {"type": kind, "shape": list(map(int, space.shape)), "dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        return data | {"low": _compact_bounds(space.low), "high": _compact_bounds(space.high)}
    if isinstance(space, spaces.MultiBinary):
        return data | {"n": np.asarray(space.n).tolist()}
    starts, sizes = (each.reshape(space.shape).tolist() for each in get_discrete_ranges(space))
    return data | {"n": sizes, "start": starts}


def _compact_bounds(bounds: Array) -> Any:
    """Return a scalar if all bounds are equal, as an image's are, and otherwise nested lists."""
    return bounds.flat[0].item() if (bounds == bounds.flat[0]).all() else bounds.tolist()


def space_from_data(data: Mapping[str, Any]) -> Space:
    kind = data["type"]
    if kind == "Dict":
        return spaces.Dict([(key, space_from_data(part)) for key, part in data["parts"]])
    if kind == "Tuple":
        return spaces.Tuple([space_from_data(part) for part in data["parts"]])
    if kind == "MultiBinary":
        return spaces.MultiBinary(data["n"])
    dtype = np.dtype(data.get("dtype", "int64")).type
    if kind == "Box":
        shape = data.get("shape", np.shape(data["low"]))
        low, high = (np.full(shape, data[name], dtype) for name in ("low", "high"))
        return spaces.Box(low, high, dtype=dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(data["n"], dtype, start=data.get("start"))
    return spaces.Discrete(data["n"], start=data.get("start", 0), dtype=dtype)


def check_finite(observations: Array, rewards: Floats, source: str) -> None:
    for name, values in ("observation", observations), ("reward", rewards):
        # A dot product is the fastest check, but may overflow.
        if values.dtype.kind != "f" or math.isfinite(np.vdot(values, values)):
            continue
        if not np.isfinite(values).all():
            raise NumericalError(f"{source} returned a NaN or infinite {name}.")
