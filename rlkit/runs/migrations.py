"""Migrations from earlier run formats. They set the defaults that a run was trained with."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium.spaces import flatdim

from rlkit.arrays import Array
from rlkit.files.storage import ArrayArchive
from rlkit.registry import find_registered_task_class
from rlkit.settings import apply_overrides
from rlkit.spaces import Spaces

_NETWORKS_BEFORE_FORMAT_3: dict[str, object] = {
    "action_masks": False,
    "pixels": "sb3",
    "features": "flat",
}
_AGENTS_BEFORE_FORMAT_3: dict[str, dict[str, object]] = {
    "ppo": _NETWORKS_BEFORE_FORMAT_3 | {"scale_actions": False},
    "dqn": _NETWORKS_BEFORE_FORMAT_3 | {"activation": "relu"},
    "q": {"action_masks": False},
}
_DQN_VECTORS = {
    "policy.weights": "policy.{}",
    "learner.target": "learner.target.{}",
    "learner.adam_means": "learner.adam.{}.exp_avg",
    "learner.adam_squares": "learner.adam.{}.exp_avg_sq",
}


def _migrate_agent(agent: Mapping[str, object]) -> dict[str, object]:
    return _AGENTS_BEFORE_FORMAT_3.get(str(agent.get("algorithm", "ppo")), {}) | dict(agent)


def migrate_recipe(recipe: Mapping[str, Any], stored_format: int) -> dict[str, Any]:
    config = {key: value for key, value in recipe.items() if key != "small_seeds"}
    if stored_format < 3:
        config = {"vectorized": False, **config}
        config |= {"agent": _migrate_agent(config.get("agent", {}))}
    training_env = apply_overrides(config.get("env", {}), config.get("training_env", {}))
    # An id with a module is not looked up, because that would import the module.
    if ":" not in (env_id := str(training_env.get("id", ":"))) and (
        task := find_registered_task_class(env_id)
    ):
        config["env"] = apply_overrides(
            task.get_legacy_settings(stored_format, training_env), config["env"]
        )
    return config


def migrate_metrics[T](metrics: dict[str, T]) -> dict[str, T]:
    """Rename a crane's `settling_steps` from before `held_rate`, when it meant the first touch."""
    if "held_rate" in metrics or "sway_left_deg" not in metrics:
        return metrics
    return {{"settling_steps": "first_touch_steps"}.get(k, k): v for k, v in metrics.items()}


def migrate_checkpoint(checkpoint: ArrayArchive) -> ArrayArchive:
    arrays, description = checkpoint
    if description["format"] >= 3:
        return checkpoint
    if "policy.weights" in arrays:
        arrays = _split_dqn_vectors(arrays, description)
    added: dict[str, Array] = {}
    if "log.recent" in arrays:
        added |= {"log.episodes_since_point": np.array(0), "log.best_score": np.array(-math.inf)}
        added |= {"log.stage": np.array(0), "log.stage_start": np.zeros(2, np.int64)}
        added["log.info"] = np.frombuffer(b"{}", np.uint8)
    if "episodes.starts" in arrays:
        added["episodes.state"] = np.frombuffer(b"null", np.uint8)
    if "learner.replay.added" in arrays:
        added |= {"learner.losses": np.zeros(2), "learner.replay.barred": np.zeros((0, 0), bool)}
    if "learner.stream" in arrays:
        added["learner.q_at_point"] = arrays["policy.q"]
    return ArrayArchive(
        added | arrays, description | {"agent": _migrate_agent(description["agent"])}
    )


def _split_dqn_vectors(
    arrays: dict[str, Array], description: Mapping[str, Any]
) -> dict[str, Array]:
    """Split DQN's flat vectors of weights, target weights and Adam moments into named layers."""
    spaces, migrated = Spaces.from_data(description), dict(arrays)
    widths = flatdim(spaces.observation), *description["agent"]["net_arch"], flatdim(spaces.action)
    shapes = {
        f"layers.{k}.{name}": shape
        for k, (inputs, outputs) in enumerate(pairwise(widths))
        for name, shape in (("weight", (outputs, inputs)), ("bias", (outputs,)))
    }
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    for old, new in _DQN_VECTORS.items():
        if old in migrated:
            pieces = zip(shapes.items(), np.split(migrated.pop(old), ends[:-1]), strict=True)
            migrated |= {new.format(name): piece.reshape(shape) for (name, shape), piece in pieces}
    if (steps := migrated.pop("learner.adam_steps", None)) is not None:
        migrated |= {f"learner.adam.{name}.step": steps for name in shapes}
    return migrated
