"""Custom `VectorEnv`s for each autoreset mode."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space


class Countdown(VectorEnv):
    """Observes the remaining steps, initially 2 to 5. The reward is 1.1 for action 1, else 1."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    single_observation_space = spaces.Box(-9, 9, (2,))
    single_action_space = spaces.Discrete(3)

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def sample_lengths(self, count):
        return self.np_random.integers(2, 6, count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining = self.sample_lengths(self.num_envs)
        return self.get_observations(), self.get_info()

    def get_observations(self):
        return np.float32([self.remaining, self.np_random.random(self.num_envs)]).T

    def get_info(self):
        """A terminal state has no valid action."""
        remaining = self.remaining[:, None]
        return {"action_mask": (np.arange(3) != 2 * (remaining % 2)) & (remaining > 0)}

    def step(self, actions):
        resets = self.remaining == 0
        self.remaining = self.remaining - 1
        self.remaining[resets] = self.sample_lengths(resets.sum())
        rewards, dones = (1 + (actions == 1) / 10) * ~resets, self.remaining == 0
        info = self.get_info() | {"is_success": actions == 1, "last_action": actions}
        return self.get_observations(), rewards, dones, np.zeros_like(dones), info


class UndeclaredMode(Countdown):
    metadata: ClassVar = {}


class GlobalRngCountdown(Countdown):
    def sample_lengths(self, count):
        return np.random.randint(2, 6, count)  # noqa: NPY002


class OpaqueCountdown(Countdown):
    """Keeps part of its state in a generator object, which cannot be serialized."""

    def reset(self, *, seed=None, options=None):
        self.lengths = (2 + index * 7 % 4 for index in range(10**9))
        return super().reset(seed=seed)

    def sample_lengths(self, count):
        return np.array([next(self.lengths) for _ in range(count)], int)


class IgnoresStepLimit(Countdown):
    def __init__(self, num_envs, max_episode_steps):
        super().__init__(num_envs)


class UndeclaredSameStep(SyncVectorEnv):
    def __init__(self, num_envs):
        super().__init__([SingleCountdown] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)
        self.metadata = {}


class SetVector(Countdown):
    """The reward is 1 once per episode. A set holds the indices that have been rewarded."""

    def reset(self, *, seed=None, options=None):
        self.rewarded = set()
        return super().reset(seed=seed)

    def step(self, actions):
        resets = set(np.flatnonzero(self.remaining == 0).tolist())
        observations, _, *flags_and_info = super().step(actions)
        rewards = [index not in self.rewarded for index in range(self.num_envs)]
        self.rewarded = set(range(self.num_envs)) - resets
        return observations, np.float64(rewards), *flags_and_info


class SingleCountdown(gym.Env):
    observation_space, action_space = Countdown.single_observation_space, spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining = self.np_random.integers(2, 6)
        return np.float32([self.remaining, 0]), {}

    def step(self, action):
        self.remaining -= 1
        reward, info = 1 + (action == 1) / 10, {"is_success": action == 1, "last_action": action}
        return np.float32([self.remaining, 0]), reward, self.remaining == 0, False, info


def make_sync_vector(num_envs, mode):
    return SyncVectorEnv([SingleCountdown] * num_envs, autoreset_mode=mode)


def make_async_vector(num_envs):
    return AsyncVectorEnv([SingleCountdown] * num_envs, context="fork")


def make_recorded_vector(num_envs, mode="NextStep", list_infos=False):
    """Record a reward of 1 per step, beneath a wrapper that changes it to 8."""
    env = gym.wrappers.vector.ClipReward(make_sync_vector(num_envs, mode), max_reward=1)
    env = gym.wrappers.vector.RecordEpisodeStatistics(env)
    env = gym.wrappers.vector.TransformReward(env, lambda rewards: rewards + 7)
    return gym.wrappers.vector.DictInfoToList(env) if list_infos else env


def make_normalized_vector(num_envs):
    return gym.wrappers.vector.NormalizeObservation(Countdown(num_envs))
