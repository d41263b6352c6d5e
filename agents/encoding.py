"""Encoding of observations as float32 rows, shared by training, inference and export."""

from typing import Self

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiDiscrete, flatdim
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from torch import Tensor, nn

from rlkit.agents.nn.array_ops import ArrayOrTensor, cast, convert_like, get_namespace
from rlkit.arrays import Array
from rlkit.spaces import Space, Spaces, get_discrete_ranges, is_pixel_space, iter_subspaces


class Encoder(nn.Module):
    """One-hot encode discrete values, and divide pixels by 255 according to `pixels`."""

    divisors: Tensor
    # For each one-hot column: the index of its discrete variable, and the value that sets it.
    variable_indices: Tensor
    column_values: Tensor

    def __init__(self, spaces: Spaces, pixels: str) -> None:
        super().__init__()
        space = spaces.observation
        self.size = flatdim(space)
        is_sb3_image = pixels == "sb3" and is_image_space(space)
        self.channels_first = is_sb3_image and not is_image_space_channels_first(space)  # type: ignore[arg-type]
        parts = [part for _, part in iter_subspaces(spaces.raw_observation)]
        is_scaled = [is_sb3_image or (pixels == "scaled" and is_pixel_space(p)) for p in parts]
        divisors = np.where(is_scaled, 255, 1).repeat([flatdim(part) for part in parts])
        buffers: dict[str, Array] = {"divisors": divisors.astype(np.float32)}
        self._is_scaled = any(is_scaled)
        self._is_one_hot = isinstance(space, Discrete | MultiDiscrete)
        if self._is_one_hot:
            starts, sizes = get_discrete_ranges(space)
            buffers["variable_indices"] = indices = np.arange(len(sizes)).repeat(sizes)
            offsets = starts - sizes.cumsum() + sizes
            buffers["column_values"] = np.arange(self.size) + offsets[indices]
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(values), persistent=False)

    @classmethod
    def from_space(cls, space: Space) -> Self:
        """Build an encoder that matches `gymnasium.spaces.flatten`."""
        return cls(Spaces(space, space), "raw")

    def encode_batch(self, batch: ArrayOrTensor) -> ArrayOrTensor:
        if self.channels_first:
            batch = get_namespace(batch).moveaxis(batch, 3, 1)
        rows = batch.reshape(batch.shape[0], -1)
        if self._is_one_hot:
            rows = cast(rows, "int64")
            if rows.shape[1] > 1:
                rows = rows[:, convert_like(rows, self.variable_indices)]
            one_hot = rows == convert_like(rows, self.column_values)
            return cast(one_hot, "float32")  # type: ignore[arg-type]
        rows = cast(rows, "float32")
        return rows / convert_like(rows, self.divisors) if self._is_scaled else rows
