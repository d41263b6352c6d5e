"""Small runs of the algorithms whose networks are SB3's."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rlkit.runner.loop.setup import set_up_training
from rlkit.runner.recipe.loading import load_recipe
from tests.support import user_components
from tests.support.goal_env import GoalPoint
from tests.support.user_components import get_import_path


class DiscreteCountdown(VectorEnv):
    """A next-step vector that observes the steps left, from 2 to 5. Each step's reward is 1."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    single_observation_space, single_action_space = spaces.Box(0, 5, (1,)), spaces.Discrete(2)

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def get_observations(self):
        return np.float32(self.steps_left[:, None])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps_left = self.np_random.integers(2, 6, self.num_envs)
        return self.get_observations(), {}

    def step(self, actions):
        resets, lengths = self.steps_left == 0, self.np_random.integers(2, 6, self.num_envs)
        self.steps_left = np.where(resets, lengths, self.steps_left - 1)
        dones = self.steps_left == 0
        return self.get_observations(), 1.0 - resets, dones, np.zeros_like(dones), {}


class ContinuousCountdown(DiscreteCountdown):
    single_action_space = spaces.Box(-1, 1, (1,))


class EffortGoalPoint(GoalPoint):
    """`compute_reward` subtracts `info["effort"]`."""

    def compute_reward(self, achieved_goal, desired_goal, infos):
        efforts = 0 if isinstance(infos, dict) else np.array([info["effort"] for info in infos])
        return super().compute_reward(achieved_goal, desired_goal, infos) - efforts

    def step(self, action):
        observation, reward, *flags, _ = super().step(action)
        effort = float(action[0] ** 2)
        return observation, reward - effort, *flags, {"effort": effort}


def train_learner(recipe, steps, overrides=None, callbacks=None):
    """Train without a run directory, and return the learner."""
    with set_up_training(load_recipe(recipe, overrides or {}), callbacks) as setup:
        if steps:
            setup.learner.learn(steps)
    return setup.learner


SHORT = {"steps": 120, "eval_episodes": 2, "env.max_episode_steps": 25, "agent.net_arch": [8]}
REPLAY = SHORT | {"agent.learning_starts": 90, "agent.batch_size": 8, "agent.buffer_size": 94}
NORMALIZED = {"agent.normalize_observations": True, "agent.normalize_rewards": True}
SPOT = {"env.id": get_import_path(user_components.QuadrantEnv)}
HER = REPLAY | {
    "env.id": EffortGoalPoint,
    "agent.replay_buffer_class": "stable_baselines3:HerReplayBuffer",
    "agent.replay_buffer_kwargs": {"copy_info_dict": True},
}
RUNS = {
    "sac": ("pendulum-sac", REPLAY | NORMALIZED | {"agent.n_steps": 2}),
    "sac-sde": ("crane-sac", REPLAY | {"agent.num_envs": 2, "agent.use_sde": True}),
    "sac-her": ("pendulum-sac", HER),
    "sac-vector": (
        "pendulum-sac",
        REPLAY | NORMALIZED | {"env.id": ContinuousCountdown, "agent.num_envs": 2},
    ),
    "sac-optimize-memory": (
        "pendulum-sac",
        REPLAY
        | {"agent.optimize_memory_usage": True}
        | {"agent.replay_buffer_kwargs": {"handle_timeout_termination": False}},
    ),
    "td3": (
        "pendulum-sac",
        REPLAY
        | {"agent.algorithm": "td3", "agent.noise_type": "ornstein-uhlenbeck", "agent.num_envs": 2},
    ),
    "a2c": (
        "cartpole-ppo",
        SHORT | NORMALIZED | {"agent.algorithm": "a2c", "agent.schedule": "linear"},
    ),
    "tqc": (
        "pendulum-sac",
        REPLAY | {"agent.algorithm": "tqc", "agent.features": user_components.Encoder},
    ),
    "crossq": ("pendulum-sac", REPLAY | {"agent.algorithm": "crossq"}),
    "qrdqn": ("cartpole-ppo", REPLAY | SPOT | {"agent.algorithm": "qrdqn", "env.in_dict": True}),
    "ppo-sde": (
        "pendulum-ppo",
        SHORT
        | {"agent.use_sde": True, "agent.num_envs": 2, "agent.n_steps": 10, "agent.batch_size": 10}
        | {"agent.n_epochs": 2},
    ),
    "subclass": (
        "pendulum-sac",
        REPLAY
        | {"agent.algorithm": user_components.DampedWithCheckpointAttributes, "agent.damping": 0.9},
    ),
}
