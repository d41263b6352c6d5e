"""Custom environments, which tests name as `tests.support.custom_envs:Class`."""

import os
import random
import threading
import weakref
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text import FrozenLakeEnv

from tests.support.noise import Noise


class Signpost(gym.Env):
    """The rewarded action equals `sign`, inverted if `flag` is positive."""

    observation_space = spaces.Dict(
        sign=spaces.Discrete(2), flag=spaces.Box(-1, 1, (1,)), noise=spaces.Box(-9, 9, (2, 2))
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining = 4
        return self._sample_observation(), {}

    def _sample_observation(self):
        sign, inverted = self.np_random.integers(2, size=2)
        self.answer = sign ^ inverted
        noise = self.np_random.normal(0, 0.1, (2, 2)).astype(np.float32)
        return {"sign": sign, "flag": np.array([2 * inverted - 1], np.float32), "noise": noise}

    def step(self, action):
        self.remaining -= 1
        reward = float(action == self.answer)
        return self._sample_observation(), reward, self.remaining == 0, False, {}


class UnseedableEnv(Noise):
    """Samples from a generator that cannot be seeded."""

    def __init__(self):
        super().__init__(spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] + np.float32(random.SystemRandom().random()), {}


class NanEnv(Noise):
    """Returns NaN in element `broken` of its step result, after `after` steps."""

    def __init__(self, after=10**9, broken=0):
        super().__init__(spaces.Discrete(2))
        self.after, self.broken = after, broken

    def step(self, action):
        self.after -= 1
        step = list(super().step(action))
        if self.after < 0:
            step[self.broken] *= np.nan
        return tuple(step)


def make_multi_binary_env():
    return Noise(spaces.MultiBinary(3))


def make_multi_discrete_env():
    return Noise(spaces.MultiDiscrete([2, 3]))


class CrashingEnv(FrozenLakeEnv):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def step(self, action):
        return os._exit(9) if self.how == "dies" else 1 / 0


def count_threads():
    import torch

    np.ones((500, 500)) @ np.ones((500, 500))
    torch.ones(500, 500) @ torch.ones(500, 500)
    return {"native": len(list(Path("/proc/self/task").iterdir())) - threading.active_count()}


_uncollected_envs = weakref.WeakSet()


def create_reference_cycle():
    uncollected_count, env = len(_uncollected_envs), gym.Env()
    env.self_reference = env
    _uncollected_envs.add(env)
    return {"found": uncollected_count}


def make_text_env():
    return Noise(spaces.Text(5))
