"""Load the environment state of checkpoint formats 2 and 3.

They stored each episode's initial generator state and actions, and changed attributes as JSON.
"""

import json
import random
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from rlkit.arrays import Array
from rlkit.batched import BatchedEnv
from rlkit.batched.env import GymEnv, Seeds
from rlkit.checkpoint.environment import describe_replay_mismatch, load_generators
from rlkit.checkpoint.serialization import Node, load_rng_state
from rlkit.checkpoint.state_dict import RestoreResult, set_rng_state
from rlkit.rng import get_previous_seed

_SEQUENCES = {cls.__name__: cls for cls in (list, tuple, set, deque)}
# Their wrappers and environments had no entry in the list of stored attributes.
_SKIPPED_PACKAGES = "gymnasium", "rlkit", "stable_baselines3"


def load_legacy_episodes(env: BatchedEnv, stored: dict[str, Array], seeds: Seeds) -> RestoreResult:
    """Replay the `episodes.*` arrays in `stored`, and add `reward_sums` if format 2 omitted it."""
    if "starts" not in stored:
        return env.load_state_dict({"legacy": stored})
    env.reset(env.all_ids, seeds)
    state = json.loads(stored["state"].tobytes()) if "state" in stored else None
    task, episode_seeds = env.unwrapped, None
    if env.map_gym_envs([0], id) is None:
        task_data = state or {}
        load_generators(env, stored["starts"])
    else:
        task_data = (state or {}).get("task") or {}
        episode_seeds = _load_gymnasium_starts(env, state, stored["starts"])
    load_legacy_attributes(task, task_data)
    if task.state_tracker:
        task.state_tracker.restart_log()
    observations = env.reset(env.all_ids, episode_seeds)
    reward_sums = np.zeros((env.num_envs, len(env.reward_names)))
    actions, lengths = stored["actions"], stored["lengths"]
    # The episodes are aligned at their latest step.
    for remaining in range(lengths.max(), 0, -1):
        ids = np.flatnonzero(lengths >= remaining)
        step, actions = env.step(actions[: len(ids)], ids), actions[len(ids) :]
        if (step.terminated | step.truncated).any():
            return describe_replay_mismatch(env)
        observations[ids] = step.observations
        reward_sums[ids] += step.reward_terms
    # A batched task's attributes are those at the checkpoint, and not at the episodes' starts.
    load_legacy_attributes(task, task_data)
    if task_data and task.state_tracker:
        task.state_tracker.mark_accessed()
    has_same_rewards = np.array_equal(reward_sums, stored.setdefault("reward_sums", reward_sums))
    if np.array_equal(observations, stored["observations"]) and (has_same_rewards or task_data):
        return RestoreResult()
    return describe_replay_mismatch(env)


def _load_gymnasium_starts(env: BatchedEnv, state: Node, rng_states: Array) -> Seeds | None:
    """Prepare each environment to repeat its stored reset, and return the seeds for that reset."""
    for index, words in enumerate(rng_states):
        layer_data = state["attributes"][index] if state else []
        env.map_gym_envs([index], partial(_load_layers, layer_data, words))
    arrays = state["arrays"] if state else {}
    names = zip(("numpy", "python", "torch"), arrays.get("streams.used", ()), strict=False)
    used = {name: None for name, is_used in names if is_used}
    step_count = arrays.get("streams.steps", 0) / env.num_envs
    env_states = [
        {"seed": get_previous_seed(seed), "step_count": step_count, "states": used}
        for seed in arrays.get("streams.seeds", [0] * env.num_envs)
    ]
    env.load_state_dict({"envs": [{"global_rng": s, "elapsed_steps": 0} for s in env_states]})
    return [None if seed < 0 else seed for seed in arrays["seeds"]] if arrays else None


def _load_layers(layer_data: Sequence[Node], rng_words: Array, env: GymEnv) -> None:
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper):
        layers.append(layers[-1].env)
    stateful = (e for e in layers if type(e).__module__.split(".")[0] not in _SKIPPED_PACKAGES)
    for layer, data in zip(stateful, layer_data, strict=False):
        load_legacy_attributes(layer, data)
    if isinstance(getattr(env.np_random, "bit_generator", None), np.random.PCG64):
        set_rng_state(env.np_random, rng_words)


def load_legacy_attributes(owner: object, data: Mapping[str, Node]) -> None:
    """Set the attributes of `owner` from their format 3 JSON."""
    for name, node in data.items():
        current = vars(owner).get(name)
        if not (isinstance(node, dict) and "object" in node):
            vars(owner)[name] = _decode(node, current)
        elif hasattr(current, "__dict__"):
            load_legacy_attributes(current, node["object"])


def _decode(node: Node, current: Any = None) -> Any:
    """Return the value of `node`. Arrays and generators in `current` are updated in place."""
    if not isinstance(node, dict):
        return node
    if "array" in node:
        array = np.array(node["array"], node["dtype"]).reshape(node["shape"])
        if not (isinstance(current, np.ndarray) and current.shape == array.shape):
            return array[()] if node["scalar"] else array
        # A read-only view is a simulator's output.
        if current.flags.writeable:
            current[...] = array
        return current
    ((kind, content),) = node.items()
    if kind == "generator":
        if isinstance(current, np.random.Generator):
            current.bit_generator.state = _decode(content)
        elif isinstance(current, np.random.RandomState | random.Random):
            load_rng_state(current, _decode(content))
        return current
    if kind == "dict":
        result = current if isinstance(current, dict) else {}
        items = {(key := _decode(k)): _decode(value, result.get(key)) for k, value in content}
        result.clear()
        result.update(items)
        return result
    is_matching = isinstance(current, list | tuple) and len(current) == len(content)
    values = map(_decode, content, current) if is_matching else map(_decode, content)
    return deque(values, current.maxlen) if type(current) is deque else _SEQUENCES[kind](values)
