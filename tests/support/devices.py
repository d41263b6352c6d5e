"""Short runs of each algorithm, on any device."""

from functools import cache

import numpy as np

import rlkit
from rlkit.runner.loop.setup import build_learner
from rlkit.runner.recipe.loading import load_recipe
from tests.support.runs import TINY
from tests.support.sb3_runs import NORMALIZED, SPOT
from tests.support.tensor_envs import Counter, VectorCounter

# Each run updates at least once every 64 steps.
COMMON = {"agent.num_envs": 8, "agent.batch_size": 32, "agent.net_arch": [16], "eval_episodes": 2}
PPO = COMMON | {"agent.n_steps": 8, "agent.n_epochs": 1, "precision": "float32"}
REPLAY = COMMON | {"agent.buffer_size": 104, "agent.learning_starts": 32, "agent.train_freq": 4}
REPLAY |= {"agent.gradient_steps": 2}
SHORT_RUNS = {
    "ppo": ("cartpole-ppo", PPO | {"agent.normalize_observations": True}),
    "gail": ("crane-gail", TINY | PPO | {"gail.batch_size": 32}),
    "cloning": ("crane-bc-ppo", TINY | PPO | {"cloning.epochs": 1}),
    "sac": ("pendulum-sac", REPLAY | NORMALIZED),
    "td3": ("pendulum-sac", REPLAY | {"agent.algorithm": "td3", "agent.n_steps": 2}),
    "dqn": ("ship-dqn", REPLAY),
    "ppo-cnn": ("cartpole-ppo", SPOT | PPO | {"agent.batch_size": 64}),
    "dqn-cnn": ("cartpole-dqn", SPOT | REPLAY | {"agent.train_freq": 8, "agent.batch_size": 8}),
}
TENSOR_RUNS = {
    "rsl_rl": {"env.id": Counter, "agent.normalize_observations": True},
    "final-obs": {"env.id": Counter, "env.reports_final": True, "agent.normalize_rewards": True},
    "same-step": {"env.id": VectorCounter, "agent.clip_range_vf": 0.2},
    "next-step": {"env.id": VectorCounter, "env.mode": "NextStep"},
    "recurrent": {"env.id": VectorCounter, "env.mode": "NextStep", "agent.recurrent": True},
}


@cache
def record_short_demos():
    return rlkit.record_demos(episodes=2, overrides={"env.max_episode_steps": 50}, progress=False)


def build_learner_on_device(device, name):
    recipe = load_recipe(*SHORT_RUNS[name]).model_copy(update={"device": device})
    demos = {section: record_short_demos() for section in recipe.get_demo_sources()}
    return build_learner(
        recipe, recipe.get_training_env_config().make(recipe.agent.num_envs), demos
    )


def build_tensor_learner(device, name, overrides=()):
    """Build PPO on `device`, with an environment whose tensors are on the same device."""
    config = PPO | TENSOR_RUNS[name] | {"env.device": device} | dict(overrides)
    recipe = load_recipe(config).model_copy(update={"device": device})
    return build_learner(recipe, recipe.make_training_env(), {})


def assert_policies_close(first, second):
    expected = second.make_policy_checkpoint().arrays
    for name, weights in first.make_policy_checkpoint().arrays.items():
        np.testing.assert_allclose(weights, expected[name], atol=2e-4, rtol=1e-3, err_msg=name)
