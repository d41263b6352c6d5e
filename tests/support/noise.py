"""An environment with random transitions, for testing a learner's computations."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from rlkit.adapters.from_gymnasium.sync import GymnasiumBatchedEnv
from rlkit.adapters.to_sb3 import BatchedVecEnv

NUM_ENVS, STEPS = 8, 32
BOX = spaces.Box(-1, 1, (3,))


class Noise(gym.Env):
    """Random observations and rewards. Episodes terminate or truncate at random steps."""

    observation_space = spaces.Box(-9, 9, (5,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=5).astype(np.float32), {}

    def step(self, action):
        assert action in self.action_space
        sample = self.np_random.random()
        return self.reset()[0], self.np_random.normal(), sample < 0.08, sample > 0.92, {}


def make_noise_env(action_space):
    return BatchedVecEnv(
        GymnasiumBatchedEnv("Noise", lambda _: Noise(action_space), NUM_ENVS, exact=False)
    )


def make_sb3_noise_env(action_space):
    return DummyVecEnv([lambda: Noise(action_space)] * NUM_ENVS)


def collect_rollout(model):
    _, callback = model._setup_learn(10**6)
    model.collect_rollouts(model.env, callback, model.rollout_buffer, STEPS)
