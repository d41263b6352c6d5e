"""The built-in recipe that `rlkit train ID` uses for each kind of task."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlkit.adapters.from_gymnasium.monitoring import is_atari_env
from rlkit.batched import BatchedEnv
from rlkit.registry import find_spec
from rlkit.runner.recipe.schema import EnvConfig
from rlkit.spaces import Space, Spaces, iter_subspaces


class RecipeChoice(NamedTuple):
    name: str
    overrides: Mapping[str, Any]
    # Completes the sentence "..., because".
    reason: str


_GENERAL_PPO = {"steps": 500_000, "agent.gamma": 0.99, "agent.normalize_observations": True}
_CONTINUOUS_PPO = _GENERAL_PPO | {"agent.learning_rate": 1e-3}
# The settings of the PPO paper for Atari.
_IMAGE_PPO = {
    **{"steps": 1_000_000, "agent.net_arch": [], "agent.num_envs": 8, "agent.n_steps": 128},
    **{"agent.n_epochs": 4, "agent.learning_rate": 2.5e-4, "agent.clip_range": 0.1},
    "agent.ent_coef": 0.01,
}
_TENSOR_PPO = _CONTINUOUS_PPO | {
    "agent.n_steps": 24,
    "agent.n_epochs": 5,
    "agent.activation": "elu",
}
# The sizes that rsl_rl's locomotion tasks use.
_GPU_SIZES = {"steps": 100_000_000, "agent.num_envs": 4096, "agent.net_arch": [512, 256, 128]}
_PLAIN_Q = {"agent.rule": "plain", "agent.learning_rate": 0.1, "agent.gamma": 0.99}

RECIPES_BY_KIND = {
    "bounded": RecipeChoice("control", {}, "its actions are a bounded Box"),
    # SAC cannot train on these.
    "unbounded": RecipeChoice(
        "pendulum-ppo", _CONTINUOUS_PPO, "its actions are an unbounded or integer Box"
    ),
    # `control` normalizes observations and uses n-step returns, which need a Box.
    "structured": RecipeChoice(
        "pendulum-ppo", _CONTINUOUS_PPO, "its actions are a Box, and its observations are not"
    ),
    "discrete": RecipeChoice("cartpole-ppo", _GENERAL_PPO, "its actions are discrete"),
    "tabular": RecipeChoice(
        "lake-q",
        _PLAIN_Q | {"agent.epsilon": 0.2},
        "its states and actions are Discrete, and fit a Q-table",
    ),
    "image": RecipeChoice("cartpole-ppo", _IMAGE_PPO, "its observations are images"),
    "CPU tensor": RecipeChoice(
        "pendulum-ppo",
        _TENSOR_PPO | {"steps": 2_000_000, "agent.num_envs": 256},
        "it is a tensor environment on the CPU",
    ),
    "GPU tensor": RecipeChoice(
        "pendulum-ppo",
        _TENSOR_PPO
        | _GPU_SIZES
        | {"agent.learning_rate": 5e-4, "agent.ent_coef": 0.005, "precision": "auto"},
        "it is a tensor environment on a GPU",
    ),
}
RECIPES_BY_ID = {
    "rlkit/GantryCrane-v0": "crane-fast",
    "rlkit/SlewingCrane-v0": "crane-slewing",
    "rlkit/ShipEncounter-v0": "ship-dqn",
    "rlkit/ShipHelm-v0": "ship-helm",
    "rlkit/Warehouse-v0": "warehouse-q",
}
_MAX_TABLE_VALUES, _STEPS_PER_TABLE_VALUE, _MIN_TABULAR_STEPS = 50_000, 100, 200_000
_TENSOR_MINIBATCHES = 4


def choose_recipe(config: EnvConfig, overrides: Mapping[str, Any]) -> RecipeChoice:
    """Construct a small instance of the environment, and choose by its spaces.

    `overrides` are the user's, by dotted key. They take precedence over the returned ones.
    """
    if name := RECIPES_BY_ID.get(find_spec(config.id).id):
        return RecipeChoice(name, {}, "that recipe is tuned for this task")
    is_tensor_env = config.is_tensor_env()
    with closing(config.make(2 if is_tensor_env else 1)) as env:
        if is_tensor_env:
            return _choose_tensor_recipe(env, overrides)
        choice = RECIPES_BY_KIND[kind := _classify_spaces(Spaces.from_env(env))]
        if (
            kind == "image"
            and not config.wrappers
            and env.map_gym_envs([0], is_atari_env) == [True]
        ):
            return choice._replace(overrides={**choice.overrides, **_get_atari_overrides(config)})
        if kind == "tabular":
            table_size = spaces.flatdim(env.observation_space) * spaces.flatdim(env.action_space)
            steps = max(_STEPS_PER_TABLE_VALUE * table_size, _MIN_TABULAR_STEPS)
            return choice._replace(overrides={"steps": steps, **choice.overrides})
        return choice


def _choose_tensor_recipe(env: BatchedEnv, overrides: Mapping[str, Any]) -> RecipeChoice:
    device = env.device  # type: ignore[attr-defined]
    choice = RECIPES_BY_KIND["CPU tensor" if device.type == "cpu" else "GPU tensor"]
    settings = dict(choice.overrides)
    num_envs, n_steps = (overrides.get(k, settings[k]) for k in ("agent.num_envs", "agent.n_steps"))
    # Validation reports any other type.
    if isinstance(num_envs, int) and isinstance(n_steps, int):
        settings["agent.batch_size"] = max(num_envs * n_steps // _TENSOR_MINIBATCHES, 2)
    return choice._replace(overrides=settings)


def _classify_spaces(env_spaces: Spaces) -> str:
    """Return a key of `RECIPES_BY_KIND`."""
    observation, action = env_spaces.raw_observation, env_spaces.action
    if any(_is_image(part) for _, part in iter_subspaces(observation)):
        return "image"
    if isinstance(action, spaces.Box):
        if not isinstance(observation, spaces.Box):
            return "structured"
        is_float = np.dtype(action.dtype).kind == "f"
        # Environments often use float32's maximum for infinity.
        is_bounded = max(np.abs(action.low).max(), np.abs(action.high).max()) < 1e9
        return "bounded" if is_float and is_bounded else "unbounded"
    if isinstance(observation, spaces.Discrete) and isinstance(action, spaces.Discrete):
        return "tabular" if int(observation.n) * int(action.n) <= _MAX_TABLE_VALUES else "discrete"
    return "discrete"


def _is_image(space: Space) -> bool:
    if len(space.shape or ()) < 2:
        return False
    # This imports torch, which a tabular run does not need.
    from rlkit.agents.autograd.observation_layout import is_image

    return is_image(space)


def _get_atari_overrides(config: EnvConfig) -> dict[str, object]:
    frame_skip = {**find_spec(config.id).kwargs, **(config.model_extra or {})}.get("frameskip")
    wrappers = [
        {
            "id": "stable_baselines3.common.atari_wrappers:AtariWrapper",
            "frame_skip": 4 if frame_skip == 1 else 1,
        },
        {"id": "gymnasium.wrappers:FrameStackObservation", "stack_size": 4},
    ]
    return {"steps": 10_000_000, "agent.normalize_rewards": False, "env.wrappers": wrappers}
