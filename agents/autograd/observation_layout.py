"""Conversion of flat observations to SB3's form: one entry per subspace, with channels first."""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor

from rlkit.agents.nn.array_ops import ArrayOrTensor, cast, get_namespace
from rlkit.arrays import Array
from rlkit.spaces import Space, Spaces, get_discrete_ranges, is_pixel_space, iter_subspaces

type TensorObservations = Tensor | dict[str, Tensor]
# The smallest input that the three convolutions of the Nature CNN accept.
MIN_IMAGE_SIDE = 36


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    """Assume, as SB3 does, that the shortest axis holds the channels."""
    return len(shape) > 2 and np.argmin(shape[-3:]) != 0


def is_cnn_compatible(space: Space) -> bool:
    if not isinstance(space, spaces.Box) or not 2 <= len(space.shape) <= 4:
        return False
    sides = space.shape[-3:-1] if _has_channels_last(space.shape) else space.shape[-2:]
    return min(sides) >= MIN_IMAGE_SIDE


def is_image(space: Space) -> bool:
    """Return whether `space` is large enough for the CNN and has bounds [0, 255] or [0, 1]."""
    if not (isinstance(space, spaces.Box) and is_cnn_compatible(space)):
        return False
    return is_pixel_space(space) or (space.low.min(), space.high.max()) == (0, 1)


def make_zero_based_space(space: Space) -> Space:
    """Convert a discrete space to the form that SB3 accepts: one axis, and values from 0."""
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(spaces.flatdim(space))
    sizes = get_discrete_ranges(space)[1]
    is_scalar = isinstance(space, spaces.Discrete)
    return spaces.Discrete(sizes[0]) if is_scalar else spaces.MultiDiscrete(sizes)


class _Subspace(NamedTuple):
    space: Space
    columns: slice
    # Whether the channel axis moves to the front, and the resulting shape.
    is_transposed: bool
    shape: tuple[int, ...]

    @classmethod
    def from_space(cls, space: Space, columns: slice, for_cnn: bool) -> Self:
        if not isinstance(space, spaces.Box) or (for_cnn and not is_cnn_compatible(space)):
            return cls(space, columns, False, (spaces.flatdim(space),))
        shape = space.shape
        is_transposed = _has_channels_last(shape) and (for_cnn or is_image_space(space))
        if is_transposed:
            shape = (*shape[:-3], shape[-1], *shape[-3:-1])
        if for_cnn:
            shape = (math.prod(shape[:-2]), *shape[-2:])
        return cls(space, columns, is_transposed, shape)

    def reshape_rows[T: (Array, Tensor)](self, rows: T) -> T:
        if self.is_transposed:
            rows = get_namespace(rows).moveaxis(rows.reshape(-1, *self.space.shape or ()), -1, -3)
        return rows.reshape(-1, *self.shape)

    def to_sb3_space(self) -> Space:
        if not isinstance(self.space, spaces.Box):
            return make_zero_based_space(self.space)
        low, high = (self.reshape_rows(bound)[0] for bound in (self.space.low, self.space.high))
        return spaces.Box(low, high, dtype=self.space.dtype.type)

    def matches_sb3(self) -> bool:
        if not isinstance(self.space, spaces.Box):
            return self.to_sb3_space() == self.space
        has_same_scale = is_image_space(self.space) == is_pixel_space(self.space)
        return has_same_scale and self == self.from_space(self.space, self.columns, for_cnn=False)


class ObservationLayout:
    """With `for_cnn`, every image has three axes and every other subspace has one."""

    def __init__(self, env_spaces: Spaces, for_cnn: bool) -> None:
        self._is_dict, self._raw = env_spaces.structured is not None, env_spaces.raw_observation
        subspaces = list(iter_subspaces(self._raw))
        bounds = pairwise(accumulate((spaces.flatdim(space) for _, space in subspaces), initial=0))
        self._parts = {
            ".".join(map(str, keys)): _Subspace.from_space(space, slice(*columns), for_cnn)
            for (keys, space), columns in zip(subspaces, bounds, strict=True)
        }
        converted = {key: part.to_sb3_space() for key, part in self._parts.items()}
        self.space: Space = spaces.Dict(list(converted.items())) if self._is_dict else converted[""]

    def matches_sb3(self) -> bool:
        """Return whether SB3 would transpose and scale the raw observations in the same way."""
        if self._is_dict and list(getattr(self._raw, "keys", list)()) != list(self._parts):
            return False
        return all(part.matches_sb3() for part in self._parts.values())

    def split_rows(self, rows: Tensor) -> TensorObservations:
        """Reshape encoded rows for an extractor. Pixels stay scaled and discrete values one-hot."""
        if not self._is_dict:
            return self._parts[""].reshape_rows(rows)
        return {key: part.reshape_rows(rows[:, part.columns]) for key, part in self._parts.items()}

    def to_sb3[T: (Array, Tensor)](self, observations: T) -> T | dict[str, T]:
        """Convert a batch of flat observations to elements of `space`."""
        if self._is_dict:
            return {
                key: _decode_values(part.reshape_rows(observations[:, part.columns]), part.space)  # type: ignore[misc]
                for key, part in self._parts.items()
            }
        part = self._parts[""]
        if isinstance(part.space, spaces.Box):
            return part.reshape_rows(observations)
        starts: T = get_namespace(observations).asarray(get_discrete_ranges(part.space)[0])
        return (observations.reshape(-1, len(starts)) - starts).reshape(-1, *self.space.shape or ())


def _decode_values(values: ArrayOrTensor, space: Space) -> ArrayOrTensor:
    """Restore the dtype of `space`, and convert one-hot columns to indices."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return cast(values, np.dtype(space.dtype).name)
    bounds = pairwise(accumulate(get_discrete_ranges(space)[1].tolist(), initial=0))
    indices = [values[:, start:stop].argmax(1) for start, stop in bounds]
    is_scalar = isinstance(space, spaces.Discrete)
    return indices[0] if is_scalar else get_namespace(values).stack(indices, 1)
