"""The replay buffer of DQN, SAC and TD3: n-step returns, observations on the training device."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from rlkit.agents.nn.array_ops import ArrayOrTensor, take_rows, to_device
from rlkit.agents.sb3.normalization import normalize_observations
from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.jit.decorators import jit
from rlkit.spaces import Space


class TransitionBatch(NamedTuple):
    """N-step transitions on the training device, one per row."""

    observations: ArrayOrTensor
    actions: ArrayOrTensor
    returns: ArrayOrTensor
    # The weight of the value of `next_observations`: 0 after termination, but not after truncation.
    discounts: ArrayOrTensor
    next_observations: ArrayOrTensor
    # The valid actions in `next_observations`, or None if the environment has no action masks.
    next_action_masks: ArrayOrTensor | None

    def encode_observations(self, encode: Callable[[ArrayOrTensor], ArrayOrTensor]) -> Self:
        return self._replace(
            observations=encode(self.observations), next_observations=encode(self.next_observations)
        )

    def select_rows(self, rows: slice) -> "TransitionBatch":
        return TransitionBatch(*[None if column is None else column[rows] for column in self])  # type: ignore[arg-type]


class ReplayBuffer(buffers.ReplayBuffer):
    """A ring buffer with SB3's attributes and layout: each column is `(buffer_size, n_envs, ...)`.

    The two observation columns, which are most of the memory, are on `device`. The others are NumPy
    arrays. A transition's flat index is `position * n_envs + env_index`.
    """

    observations: Any
    next_observations: Any

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space,
        action_space: Space,
        device: torch.device | str = "cpu",
        n_envs: int = 1,
    ) -> None:
        length = max(buffer_size // n_envs, 1)
        buffers.BaseBuffer.__init__(self, length, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage, self.handle_timeout_termination = False, True
        self.obs_shape = observation_space.shape or (1,)
        # `np.zeros` commits no memory until it is written.
        self.observations, self.next_observations = (
            to_device(
                np.zeros((length, n_envs, *self.obs_shape), observation_space.dtype), self.device
            )
            for _ in range(2)
        )
        action_dtype = np.float32 if isinstance(action_space, spaces.Box) else np.int64
        self.actions = np.zeros((length, n_envs, self.action_dim), action_dtype)
        self.rewards, self.dones, self.timeouts = np.zeros((3, length, n_envs), np.float32)
        # Boolean columns that are allocated when first set: "reset_steps" and "invalid_actions".
        self.flags: dict[str, Bools] = {}

    def add_step(
        self,
        observations: Array,
        next_observations: Array,
        actions: Array,
        rewards: Floats,
        dones: Bools,
        timeouts: Bools,
        valid_mask: Bools | None = None,
        next_action_masks: Bools | None = None,
    ) -> None:
        """Store one step of every environment.

        `valid_mask` is False for a step that was only an autoreset. Such a step is never sampled.
        It follows a done, so no n-step return reaches it.
        """
        # This also guarantees that every position holds a transition to sample.
        if valid_mask is not None and not valid_mask.any():
            return
        position, shape = self.pos, self.observations.shape[1:]
        self.observations[position] = to_device(observations.reshape(shape), self.device)
        self.next_observations[position] = to_device(next_observations.reshape(shape), self.device)
        self.actions[position] = actions.reshape(self.n_envs, -1)
        self.rewards[position], self.dones[position] = rewards, dones
        self.timeouts[position] = timeouts
        self._store_inverted_mask("reset_steps", valid_mask)
        self._store_inverted_mask("invalid_actions", next_action_masks)
        self.pos = (position + 1) % self.buffer_size
        self.full |= self.pos == 0

    def _store_inverted_mask(self, name: str, mask: Bools | None) -> None:
        if name not in self.flags:
            if mask is None:
                return
            self.flags[name] = np.zeros((self.buffer_size, *mask.shape), bool)
        self.flags[name][self.pos] = False if mask is None else ~mask

    def sample_indices(self, count: int, rng: np.random.Generator | None = None) -> Ids:
        """Return flat indices of uniformly sampled transitions.

        With `rng=None`, consume NumPy's global RNG exactly as SB3's buffer does.
        """
        if rng:
            indices = rng.integers(self.size() * self.n_envs, size=count)
        else:
            indices = np.random.randint(self.size(), size=count) * self.n_envs  # noqa: NPY002
            indices += np.random.randint(self.n_envs, size=count)  # noqa: NPY002
        if "reset_steps" in self.flags:
            (rejected,) = self.flags["reset_steps"].take(indices).nonzero()
            if len(rejected):
                indices[rejected] = self.sample_indices(len(rejected), rng)
        return indices

    def get_batch(
        self, indices: Ids, n_steps: int, gamma: float, normalizer: VecNormalize | None = None
    ) -> TransitionBatch:
        """Return the transitions that start at `indices`, normalized with current statistics."""
        reward_std, reward_clip = 1.0, math.inf
        if normalizer and normalizer.norm_reward:
            reward_std = math.sqrt(normalizer.ret_rms.var + normalizer.epsilon)
            reward_clip = float(normalizer.clip_reward)
        newest_position = (self.pos - 1) % self.buffer_size
        last_indices, returns, discounts = _compute_n_step_returns(
            *(indices, self.rewards, self.dones, self.timeouts, newest_position),
            *(n_steps, float(gamma), reward_std, reward_clip),
        )
        actions, masks = self._take_transitions(self.actions, indices), None
        if "invalid_actions" in self.flags:
            masks = ~self._take_transitions(self.flags["invalid_actions"], last_indices)
        observations = self._take_transitions(self.observations, indices)
        next_observations = self._take_transitions(self.next_observations, last_indices)
        if normalizer:
            observations = normalize_observations(observations, normalizer)
            next_observations = normalize_observations(next_observations, normalizer)
        return TransitionBatch(
            observations,
            actions,
            to_device(returns, self.device),
            to_device(discounts, self.device),
            next_observations,
            masks,
        )

    def _take_transitions(self, column: ArrayOrTensor, indices: Ids) -> ArrayOrTensor:
        """Return the rows of `column` at the flat `indices`, on the training device."""
        rows = column.reshape(-1, *column.shape[2:])
        if isinstance(rows, np.ndarray):
            return to_device(rows.take(indices, 0), self.device)
        return take_rows(rows, to_device(indices, self.device))

    def add(
        self,
        obs: Array,
        next_obs: Array,
        action: Array,
        reward: Floats,
        done: Bools,
        infos: Sequence[Mapping[str, object]],
    ) -> None:
        """Implement SB3's `add`, for callbacks."""
        timeouts = np.array([info.get("TimeLimit.truncated", False) for info in infos])
        self.add_step(np.array(obs), np.array(next_obs), np.array(action), reward, done, timeouts)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """Implement SB3's `sample` with one-step transitions, for callbacks."""
        batch = self.get_batch(self.sample_indices(batch_size), 1, 1.0, env)
        columns = batch.observations, batch.actions, batch.next_observations
        columns += 1 - batch.discounts[:, None], batch.returns[:, None]  # type: ignore[assignment]
        return ReplayBufferSamples(*map(torch.as_tensor, columns))


@jit
def _compute_n_step_returns(
    indices: Ids,
    rewards: Floats,
    dones: Floats,
    timeouts: Floats,
    newest_position: int,
    n_steps: int,
    gamma: float,
    reward_std: float,
    reward_clip: float,
) -> tuple[Ids, Floats, Floats]:
    """Return the flat index of each transition's last step, its return and its discount."""
    size, num_envs = rewards.size, rewards.shape[1]
    newest_start, last_indices = newest_position * num_envs, np.empty_like(indices)
    returns, discounts = np.empty(len(indices), np.float32), np.empty(len(indices), np.float32)
    for row, index in enumerate(indices):
        total, discount = 0.0, 1.0
        for step in range(1, n_steps + 1):
            reward = rewards.flat[index] / reward_std
            # Unlike `min` and `max`, this comparison propagates a NaN.
            if abs(reward) > reward_clip:
                reward = math.copysign(reward_clip, reward)
            total += discount * reward
            discount *= gamma
            if step == n_steps or dones.flat[index] or 0 <= index - newest_start < num_envs:
                break
            index = (index + num_envs) % size
        last_indices[row], returns[row] = index, total
        discounts[row] = 0 if dones.flat[index] and not timeouts.flat[index] else discount
    return last_indices, returns, discounts
