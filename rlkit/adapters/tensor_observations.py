"""Select a tensor environment's observation groups, and copy them into one tensor."""

from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlkit.adapters.tensor_simulators import Simulator
from rlkit.errors import InputError, format_suggestion
from rlkit.spaces import Keys, Space, check_supported, flatten_space, iter_subspaces

# In rsl_rl's order of precedence.
_ACTOR_GROUPS = "actor", "policy"


class ObservationReader:
    """A single tensor keeps its shape. Several form a Dict, which is flattened to float32 rows."""

    def __init__(self, simulator: Simulator, sample: Any, groups: object) -> None:
        """`sample` is a batch of observations, and `groups` is `env.observation_groups`."""
        self._name, self._num_envs = simulator.name, simulator.num_envs
        declared = simulator.observation_space
        self._declared = (
            dict(iter_subspaces(declared)) if isinstance(declared, spaces.Space) else {}
        )
        if _is_mapping(sample):
            names = self._select_groups(list(sample.keys()), groups, simulator)
            leaves = [leaf for name in names for leaf in _iter_leaves(sample[name], (name,))]
        elif groups is None:
            leaves = [((), sample)]
        else:
            raise InputError(
                f"env.observation_groups = {groups!r}, but {self._name} returns a single tensor."
            )
        parts = [(keys, self._infer_space(keys, tensor)) for keys, tensor in leaves]
        self._shapes = {keys: tensor.shape for keys, tensor in leaves}
        self.device: torch.device = leaves[0][1].device
        self.structured_space: Space | None = None
        self.space = parts[0][1]
        if len(parts) > 1:
            self.structured_space = spaces.Dict([("/".join(map(str, k)), s) for k, s in parts])
            self.space = flatten_space(self.structured_space, f"{self._name}'s observations")
        check_supported(self.space, f"{self._name}'s observations")
        self._dtype = getattr(torch, np.dtype(self.space.dtype).name)

    def _select_groups(
        self, available: list[str], groups: object, simulator: Simulator
    ) -> list[str]:
        if groups is None:
            if actor_groups := [name for name in _ACTOR_GROUPS if name in available]:
                return actor_groups[:1]
            if len(available) == 1 or (available and not simulator.has_privileged_groups):
                return available
            raise InputError(
                f"{self._name} has the observation groups {available}; expected 'actor' or "
                "'policy'. List the policy's groups in env.observation_groups."
            )
        names = [groups] if isinstance(groups, str) else groups
        if not (names and isinstance(names, list | tuple)):
            raise InputError(f"env.observation_groups = {groups!r}: expected a list of names.")
        for name in names:
            if name not in available:
                raise InputError(
                    f"env.observation_groups: {self._name} has no group '{name}'. "
                    f"{format_suggestion(str(name), available)}"
                )
        return list(dict.fromkeys(names))

    def _infer_space(self, keys: Keys, tensor: object) -> Space:
        if not (isinstance(tensor, Tensor) and tensor.shape[:1] == (self._num_envs,)):
            raise self._make_shape_error(keys, tensor, f"with {self._num_envs} rows")
        shape, declared = tuple(tensor.shape[1:]), self._declared.get(keys)
        if declared is not None and declared.shape == shape:
            if keys and not isinstance(declared, spaces.Box):
                raise InputError(
                    f"{self._name}'s observation {list(keys)} is a {type(declared).__name__} "
                    "space; expected a Box in a tensor environment's Dict."
                )
            return declared
        if tensor.dtype == torch.uint8:
            return spaces.Box(0, 255, shape, np.uint8)
        return spaces.Box(-np.inf, np.inf, shape, np.float32)

    def _make_shape_error(self, keys: Keys, value: object, expected: str) -> InputError:
        actual = f"a {type(value).__name__}"
        actual = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else actual
        return InputError(
            f"{self._name} returned {actual} as its observations{list(keys) or ''}; "
            f"expected a tensor {expected}."
        )

    def copy_batch(self, observations: Any, device: torch.device) -> Tensor:
        """Return a new tensor, since a simulator may overwrite its output in the next step."""
        tensors = []
        for keys, shape in self._shapes.items():
            try:
                tensor = reduce(getitem, keys, observations)
            except (LookupError, TypeError):
                tensor = None
            if not (isinstance(tensor, Tensor) and tensor.shape == shape):
                raise self._make_shape_error(keys, tensor, f"of shape {tuple(shape)}")
            tensors.append(tensor)
        if len(tensors) == 1:
            layout = torch.contiguous_format
            return tensors[0].to(device, self._dtype, copy=True, memory_format=layout)
        return torch.cat([each.reshape(self._num_envs, -1).float() for each in tensors], 1).to(
            device
        )


def _is_mapping(value: object) -> bool:
    """A TensorDict is recognized without importing its package."""
    return hasattr(value, "keys")


def _iter_leaves(value: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    if not _is_mapping(value):
        yield keys, value
        return
    for key, part in value.items():
        yield from _iter_leaves(part, (*keys, key))
