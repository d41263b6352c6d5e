"""Ordinary Gymnasium environments, each unusual in one way. The best return of a `Cue` is 5."""

import random
import sys

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rlkit.batched import BatchedEnv, Step
from rlkit.envs.crane.env import GantryCrane


class Cue(gym.Env):
    """Five steps, each with reward 1 if the action equals a random cue of 0 or 1."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def sample_cue(self):
        return int(self.np_random.integers(2))

    def get_observation(self):
        return np.array([self.cue], np.float32)

    def compute_reward(self, action):
        return float(action == self.cue)

    def get_info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.cue = 0, self.sample_cue()
        return self.get_observation(), self.get_info()

    def step(self, action):
        reward = self.compute_reward(action)
        self.steps, self.cue = self.steps + 1, self.sample_cue()
        return self.get_observation(), reward, self.steps == 5, False, self.get_info()


class ColorImage(Cue):
    observation_space = spaces.Box(0, 255, (6, 6, 3), np.uint8)

    def get_observation(self):
        return np.full((6, 6, 3), (0, 0, 255) if self.cue else (255, 0, 0), np.uint8)


class Thermostat(Cue):
    action_space = spaces.Box(18, 26, (1,))

    def compute_reward(self, action):
        return 1 - abs(float(action[0]) - 21 - 2 * self.cue) / 4


class IntegerActions(Cue):
    action_space = spaces.Box(-3, 3, (1,), np.int64)

    def compute_reward(self, action):
        return 1 - abs(float(action[0]) - (2 * self.cue - 1))


class Unbounded(Cue):
    action_space = spaces.Box(-np.inf, np.inf, (1,))

    def compute_reward(self, action):
        return 1 - abs(float(action[0]) - self.cue)


class GlobalRandom(Cue):
    def sample_cue(self):
        return int(np.random.randint(2))  # noqa: NPY002


class SeedsNumPy(GlobalRandom):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)  # noqa: NPY002
        return super().reset(seed=seed)


class MixedRewards(Cue):
    def compute_reward(self, action):
        return np.array([1.0]) if action == self.cue else 0.0


class SmallIntegers(Cue):
    action_space = spaces.Discrete(2, dtype=np.int32)


class Masked(Cue):
    """Action 2 has the highest reward and is always masked."""

    action_space = spaces.Discrete(3)

    def compute_reward(self, action):
        return 2.0 if action == 2 else super().compute_reward(action)

    def get_info(self):
        return {"action_mask": np.array([True, True, False])}


def make_normalized_pendulum():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("Pendulum-v1"))
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))


def make_wrapped_crane(**settings):
    return gym.Wrapper(gym.make("rlkit/GantryCrane-v0", **settings))


class CraneSubclass(GantryCrane):
    pass


class Gray(Cue):
    """An image with no channel axis, with a bright square on the left or on the right."""

    observation_space = spaces.Box(0, 255, (84, 84), np.uint8)

    def get_observation(self):
        image = np.full((84, 84), 120, np.uint8)
        image[20:60, 42 * self.cue :][:, :40] = 255
        return image


class Shifted(Cue):
    observation_space = spaces.Discrete(2, start=7)
    action_space = spaces.Discrete(3, start=-1)

    def get_observation(self):
        return 7 + self.cue

    def compute_reward(self, action):
        return float(action == 2 * self.cue - 1)


class Grid(Cue):
    action_space = spaces.MultiDiscrete([[2, 3], [2, 2]])

    def compute_reward(self, action):
        return float(action[1, 0] == self.cue)


class MaskedByMethod(Masked):
    def get_info(self):
        return {}

    def action_masks(self):
        return [True, True, False]


class MaskedStates(Masked):
    observation_space = spaces.Discrete(2)

    def get_observation(self):
        return self.cue


class AllGenerators(Cue):
    """Long episodes. Every step samples from each global generator and from a private one."""

    def __init__(self):
        self.private_rng = np.random.default_rng(np.random.randint(99))  # noqa: NPY002

    def sample_cue(self):
        import torch

        samples = (
            np.random.normal(),  # noqa: NPY002
            random.random(),
            torch.rand(()).item(),
            self.private_rng.random(),
        )
        return int(1000 * sum(samples)) % 2

    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        return observation, reward, random.random() < 0.02, False, info


class LateRandom(Cue):
    """Samples from Python's global generator only after 100 steps."""

    def __init__(self):
        self.sample_count = 0

    def sample_cue(self):
        self.sample_count += 1
        return random.randrange(2) if self.sample_count > 100 else super().sample_cue()


class Curriculum:
    def __init__(self):
        self.episodes, self.scores = 0, []


class Growing(Cue):
    """Its observations and rewards depend on all earlier episodes."""

    def __init__(self):
        self.curriculum, self.visits = Curriculum(), np.zeros(2)

    def reset(self, **kwargs):
        self.curriculum.episodes += 1
        self.curriculum.scores = [*self.curriculum.scores[-2:], float(self.visits.sum())]
        return super().reset(**kwargs)

    def get_observation(self):
        self.visits[self.cue] += 1
        return super().get_observation() * np.float32(0.5 + 0.5 / self.curriculum.episodes)

    def compute_reward(self, action):
        return super().compute_reward(action) * self.visits[0] / (1 + sum(self.curriculum.scores))


class GrowingBatch(BatchedEnv):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, settings, num_envs, threads=1):
        super().__init__(settings, num_envs, threads)
        self.total, self.cues = 0, np.zeros((num_envs, 1), np.float32)

    def _start(self, ids, options):
        self.cues[ids, 0] = [self.generators[index].integers(2) for index in ids]
        return self.cues[ids]

    def _advance(self, actions, ids):
        self.total += len(ids)
        rewards = (actions[:, None] == self.cues[ids]) * (1 + self.total / 1000)
        flags = np.zeros(len(ids), bool)
        return Step(self.cues[ids], rewards, self.elapsed_steps[ids] == 6, flags, flags.copy())


def make_scaled_reward_env():
    return gym.wrappers.TransformReward(
        gym.wrappers.RecordEpisodeStatistics(Cue()), lambda r: r / 8
    )


class Exiting(Cue):
    def step(self, action):
        sys.exit(0)


RECORDED_STEPS = []


class Recording(gym.Env):
    """Appends each observation, mask and action to `RECORDED_STEPS`."""

    spaces = masked = None

    def __init__(self):
        self.observation_space, self.action_space = Recording.spaces

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(10**6)))
        self.observation = self.observation_space.sample()
        if not Recording.masked:
            self.mask = None
            return self.observation, {}
        sizes = np.ravel(
            getattr(self.action_space, "nvec", None)
            if self.action_space.shape
            else self.action_space.n
        )
        self.mask = np.concatenate([np.arange(n) != self.np_random.integers(n) for n in sizes])
        return self.observation, {"action_mask": self.mask}

    def step(self, action):
        assert self.action_space.contains(action), action
        RECORDED_STEPS.append((self.observation, self.mask, action))
        observation, info = self.reset()
        return observation, 0.0, False, False, info
