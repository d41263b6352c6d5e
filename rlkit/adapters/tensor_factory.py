"""Recognize and construct a tensor environment. This module does not import torch."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rlkit.adapters.from_gymnasium.vector.factory import accepts_step_limit, make_vector_env
from rlkit.errors import InputError
from rlkit.rng import fork_global_rng

if TYPE_CHECKING:
    from rlkit.batched import BatchedEnv

_GROUPS_KEY = "observation_groups"
# The vector entry points in these packages return NumPy arrays.
_NUMPY_PACKAGES = "gymnasium.", "ale_py.", "rlkit."
_CONSTRUCTION_ERRORS = TypeError, ValueError, KeyError, ImportError, gym.error.Error
# Some simulators select a CPU backend for one environment, and cannot leave it afterwards.
_PROBE_NUM_ENVS = 2
_probe_results: dict[tuple[object, str], bool] = {}


def is_tensor_spec(spec: EnvSpec, kwargs: Mapping[str, object]) -> bool:
    """Return whether the vector entry point builds a tensor environment.

    Unless its class declares that, a small instance is constructed, once per process.
    """
    entry_point = spec.vector_entry_point
    if not entry_point or (
        isinstance(entry_point, str) and entry_point.startswith(_NUMPY_PACKAGES)
    ):
        return False
    kwargs = {key: value for key, value in kwargs.items() if key != _GROUPS_KEY}
    try:
        creator = _load_creator(spec)
        if isinstance(creator, type) and not issubclass(creator, gym.vector.VectorEnv):
            return True
        if (key := (creator, repr((spec.kwargs, kwargs)))) not in _probe_results:
            _probe_results[key] = _probe_instance(spec, kwargs)
    except _CONSTRUCTION_ERRORS:
        # The Gymnasium adapters report the error, or fall back to single environments.
        return False
    return _probe_results[key]


def _load_creator(spec: EnvSpec) -> Callable[..., Any]:
    entry_point = spec.vector_entry_point
    assert entry_point is not None
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _takes_seed(spec: EnvSpec, kwargs: Mapping[str, object]) -> bool:
    """Return whether the constructor has a `seed` parameter that the user has not set."""
    parameters = inspect.signature(_load_creator(spec)).parameters
    return "seed" in parameters and "seed" not in {**spec.kwargs, **kwargs}


def _build_source(
    spec: EnvSpec, step_limit: int | None, kwargs: Mapping[str, object], num_envs: int, seed: int
) -> object:
    seed_kwargs = {"seed": seed} if _takes_seed(spec, kwargs) else {}
    return make_vector_env(spec, step_limit, {**kwargs, **seed_kwargs}, num_envs)


def _probe_instance(spec: EnvSpec, kwargs: Mapping[str, object]) -> bool:
    with fork_global_rng(0), ExitStack() as stack:
        source = _build_source(spec, None, kwargs, _PROBE_NUM_ENVS, 0)
        stack.callback(getattr(source, "close", lambda: None))
        # `TensorEnv` names the members that any other object lacks.
        if not isinstance(source, gym.vector.VectorEnv):
            return True
        return "torch" in sys.modules and _contains_tensor(source.reset(seed=0)[0])


def _contains_tensor(observations: Any) -> bool:
    if isinstance(observations, dict | tuple):
        parts = observations.values() if isinstance(observations, dict) else observations
        return any(map(_contains_tensor, parts))
    # A TensorDict is not a tensor, but implements this protocol too.
    return hasattr(observations, "__torch_function__")


def open_tensor_env(
    spec: EnvSpec,
    num_envs: int,
    step_limit: int | None,
    kwargs: Mapping[str, object],
    for_training: bool,
) -> "BatchedEnv":
    """Construct one simulator. `step_limit` is None if it is not set, and -1 for no limit."""
    from rlkit.adapters.tensor_env import TensorEnv

    kwargs = dict(kwargs)
    groups = kwargs.pop(_GROUPS_KEY, None)

    def build_source(seed: int) -> object:
        try:
            return _build_source(spec, step_limit, kwargs, num_envs, seed)
        except _CONSTRUCTION_ERRORS as error:
            raise InputError(f"Cannot make {spec.id} with {kwargs}: {error}") from error

    env = TensorEnv(spec.id, build_source, num_envs, groups, _takes_seed(spec, kwargs))
    env.starts_full_episodes = not for_training
    declared_limits = None, spec.max_episode_steps, env.simulator.episode_limit
    if for_training and step_limit not in declared_limits and not accepts_step_limit(spec):
        env.close()
        raise InputError(
            f"env.max_episode_steps = {step_limit}: the tensor environment {spec.id} truncates "
            "its episodes itself, and its constructor has no max_episode_steps parameter."
        )
    return env
