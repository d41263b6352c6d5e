"""Action distributions. Unlike SB3's, they take a generator and create no object per call.

The generator is on the CPU for every device, so that a checkpoint can move between devices.
"""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3
from torch import Tensor, nn

from rlkit.agents.nn.array_ops import (
    ArrayOrTensor,
    cast,
    concatenate,
    convert_like,
    get_namespace,
    to_array,
)
from rlkit.arrays import Array
from rlkit.spaces import Space, get_discrete_ranges

HALF_LOG_TAU = math.log(math.tau) / 2
# A larger bound counts as infinite: environments often use float32's maximum for that.
_MAX_FINITE_BOUND = 1e9


class Likelihood(NamedTuple):
    log_probs: ArrayOrTensor
    mean_entropy: ArrayOrTensor
    # Maps the gradients of those two to the gradients of the means or logits, and of any `log_std`.
    backward: Callable[[ArrayOrTensor, float], list[ArrayOrTensor]]


class Distribution(nn.Module):
    """A sample is `compute_mode(parameters + sample_noise(...))`."""

    parameter_count: int

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.shape, self.dtype = space.shape or (), np.dtype(space.dtype).name

    def _register_constants(self, **arrays: Array) -> None:
        for name, values in arrays.items():
            self.register_buffer(name, torch.tensor(values.ravel()), persistent=False)

    def _unscale_actions(self, actions: ArrayOrTensor) -> ArrayOrTensor:
        raise NotImplementedError

    def to_env(self, actions: ArrayOrTensor) -> ArrayOrTensor:
        """Convert rows of network actions to the action space's scale, dtype and shape."""
        return cast(self._unscale_actions(actions), self.dtype).reshape(-1, *self.shape)


class Gaussian(Distribution):
    """If `scaled`, outputs of -1 and 1 map to the bounds, and integer actions are rounded."""

    low: Tensor
    high: Tensor
    center: Tensor
    scale: Tensor

    def __init__(self, space: spaces.Box, log_std_init: float, scaled: bool = True) -> None:
        super().__init__(space)
        self.is_integer = np.dtype(space.dtype).kind != "f"
        self.is_rounded = scaled and self.is_integer
        self._compute_dtype = "float64" if self.is_integer else self.dtype
        center, scale = _compute_center_and_scale(space) if scaled else (np.zeros(1), np.ones(1))
        self._is_rescaled = bool(center.any() or (scale != 1).any())
        constants = {"low": space.low, "high": space.high, "center": center, "scale": scale}
        self._register_constants(**{k: v.astype(self._compute_dtype) for k, v in constants.items()})
        self.parameter_count = math.prod(space.shape)
        self.log_std = nn.Parameter(torch.full((self.parameter_count,), log_std_init))

    def _unscale_actions(self, actions: ArrayOrTensor) -> ArrayOrTensor:
        actions = cast(actions, self._compute_dtype)
        if self._is_rescaled:
            center, scale = convert_like(actions, self.center), convert_like(actions, self.scale)
            actions = center + scale * actions
        if self.is_rounded:
            actions = actions.round()
        return actions.clip(convert_like(actions, self.low), convert_like(actions, self.high))  # type: ignore[arg-type]

    def from_env(self, actions: Array) -> Array:
        rows = actions.reshape(len(actions), -1)
        scaled: Array = (rows - to_array(self.center)) / to_array(self.scale)
        return scaled.astype(np.float32)

    def to_sb3(self, means: Tensor) -> sb3.Distribution:
        distribution = sb3.DiagGaussianDistribution(self.parameter_count)
        return distribution.proba_distribution(means, self.log_std)

    def compute_mode(self, means: ArrayOrTensor) -> ArrayOrTensor:
        return means

    def sample_noise(self, row_count: int, generator: torch.Generator) -> Array:
        standard = torch.randn((row_count, self.parameter_count), generator=generator)
        return (standard * self.log_std.detach().cpu().exp()).numpy()

    def compute_likelihood(self, means: ArrayOrTensor, actions: ArrayOrTensor) -> Likelihood:
        log_std = convert_like(means, self.log_std)
        precisions = get_namespace(means).exp(-2 * log_std)
        log_scale = log_std.sum() + self.parameter_count * HALF_LOG_TAU
        errors = actions - means
        squares = errors * errors

        def backward(grad_log_probs: ArrayOrTensor, grad_entropy: float) -> list[ArrayOrTensor]:
            grad_log_std = grad_log_probs @ squares * precisions - grad_log_probs.sum()
            return [grad_log_probs[:, None] * errors * precisions, grad_log_std + grad_entropy]

        log_probs = squares @ (-0.5 * precisions) - log_scale
        return Likelihood(log_probs, log_scale + self.parameter_count / 2, backward)


def _compute_center_and_scale(space: spaces.Box) -> tuple[Array, Array]:
    """For an unbounded axis, use scale 1 and the center nearest 0 that is 1 inside any bound."""
    low, high = (bound.astype(np.float64) for bound in (space.low, space.high))
    low = np.where(low > -_MAX_FINITE_BOUND, low, -np.inf)
    high = np.where(high < _MAX_FINITE_BOUND, high, np.inf)
    is_bounded = np.isfinite(low) & np.isfinite(high)
    start, stop = np.where(is_bounded, low, 0), np.where(is_bounded, high, 0)
    center = np.where(is_bounded, (start + stop) / 2, np.clip(0, low + 1, high - 1))
    return center, np.where(stop > start, (stop - start) / 2, 1)


class MultiCategorical(Distribution):
    """Independent categorical variables, for Discrete, MultiDiscrete and MultiBinary actions."""

    categories: Tensor
    starts: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        starts, sizes = get_discrete_ranges(space)
        self.parameter_count, self._has_offset = int(sizes.sum()), bool(starts.any())
        self._slices = [slice(*ends) for ends in pairwise(accumulate(sizes.tolist(), initial=0))]
        self._register_constants(categories=np.arange(sizes.max()), starts=starts)

    def _unscale_actions(self, actions: ArrayOrTensor) -> ArrayOrTensor:
        return actions + convert_like(actions, self.starts) if self._has_offset else actions

    def from_env(self, actions: Array) -> Array:
        rows: Array = actions.reshape(len(actions), -1).astype(np.int64) - to_array(self.starts)
        return rows

    def to_sb3(self, logits: Tensor) -> sb3.Distribution:
        sizes = [part.stop - part.start for part in self._slices]
        if self.shape:
            return sb3.MultiCategoricalDistribution(sizes).proba_distribution(logits)
        return sb3.CategoricalDistribution(*sizes).proba_distribution(logits)

    def compute_mode(self, logits: ArrayOrTensor) -> ArrayOrTensor:
        if len(self._slices) == 1:
            return logits.argmax(1)[:, None]
        return concatenate([logits[:, part].argmax(1)[:, None] for part in self._slices], 1)

    def sample_noise(self, row_count: int, generator: torch.Generator) -> Array:
        """Sample Gumbel noise."""
        samples = torch.empty(row_count, self.parameter_count).exponential_(generator=generator)
        return -samples.log().numpy()

    def compute_likelihood(self, logits: ArrayOrTensor, actions: ArrayOrTensor) -> Likelihood:
        xp, categories = get_namespace(logits), convert_like(logits, self.categories)[:, None]
        # One column per sample, because NumPy reduces short rows slowly.
        columns = logits.T.copy() if isinstance(logits, np.ndarray) else logits.T
        variables = []
        for index, part in enumerate(self._slices):
            shifted = columns[part] - xp.amax(columns[part], 0)
            log_p = shifted - xp.log(xp.exp(shifted).sum(0))
            probs, one_hot = xp.exp(log_p), categories[: len(log_p)] == actions[:, index]
            variables.append((log_p, probs, cast(one_hot, "float32"), -(probs * log_p).sum(0)))  # type: ignore[arg-type]

        def backward(grad_log_probs: ArrayOrTensor, grad_entropy: float) -> list[ArrayOrTensor]:
            grad_columns = [
                grad_log_probs * (one_hot - probs)
                - grad_entropy / len(logits) * probs * (log_p + entropy)
                for log_p, probs, one_hot, entropy in variables
            ]
            return [concatenate(grad_columns).T]

        log_probs = sum((log_p * one_hot).sum(0) for log_p, _, one_hot, _ in variables)
        total_entropy = sum(entropy.sum() for *_, entropy in variables)
        return Likelihood(log_probs, total_entropy / len(logits), backward)  # type: ignore[arg-type]
