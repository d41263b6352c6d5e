"""Registries of tasks, algorithms, recipes and export formats, and environment construction.

An entry is a "module:Name" string, which is imported on first use.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rlkit.adapters.mujoco_install import check_mujoco_install
from rlkit.errors import InputError, format_suggestion

if TYPE_CHECKING:
    from rlkit.adapters.from_gymnasium.monitoring import WrapperFactory
    from rlkit.batched import BatchedEnv
    from rlkit.batched.env import GymEnv

_SINGLE_ENTRY_POINT = "rlkit.adapters.to_gymnasium:SingleEnv"
# The fallback for an environment that sets no step limit, so that evaluation always ends. It counts
# the agent's steps, outside any wrappers.
DEFAULT_STEP_LIMIT = 10_000
# The fallback for Atari: the standard maximum of 30 minutes at 60 frames per second.
ATARI_STEP_LIMIT = 108_000
# The key in `ALGORITHMS` for every algorithm that a recipe names by its class.
ANY_CLASS = "module:Class"


class Algorithm(NamedTuple):
    settings: str
    learner: str
    tables: Mapping[str, str]


SHORT_NAMES: dict[str, str] = {}
ALGORITHMS: dict[str, Algorithm] = {}
# By file extension: the function that serializes a policy and its task's interface description.
EXPORTERS: dict[str, str] = {}
# The packages whose `recipes` directories contain the built-in recipes.
RECIPE_PACKAGES: list[str] = []


def register(env_id: str, task: str, max_episode_steps: int, short_name: str | None = None) -> None:
    """Register a batched task with rlkit, `gym.make` and `gym.make_vec`.

    Args:
        env_id: The Gymnasium id, such as "lab/Cart-v0".
        task: The `BatchedEnv` subclass, as "module:Class".
        max_episode_steps: The default step limit.
        short_name: An alias of `env_id` that recipes and commands accept.
    """
    gym.register(
        env_id,
        entry_point=_SINGLE_ENTRY_POINT,
        vector_entry_point="rlkit.adapters.to_gymnasium:BatchedVectorEnv",
        max_episode_steps=max_episode_steps,
        kwargs={"task": task},
    )
    if short_name:
        SHORT_NAMES[short_name] = env_id


def register_algorithm(
    name: str, settings: str, learner: str, tables: Mapping[str, str] | None = None
) -> None:
    """Register an algorithm as a value of `agent.algorithm`.

    Args:
        name: The value that selects it.
        settings: The `rlkit.learner.AgentSettings` subclass, as "module:Class".
        learner: The `rlkit.learner.Learner` subclass, as "module:Class".
        tables: Additional recipe sections, mapped to their `Settings` subclasses.
    """
    ALGORITHMS[name] = Algorithm(settings, learner, tables or {})


def find_algorithm(name: str) -> Algorithm:
    entry = ANY_CLASS if ":" in name else name
    if entry not in ALGORITHMS:
        raise InputError(f"agent.algorithm = '{name}'. {format_suggestion(name, ALGORITHMS)}")
    return ALGORITHMS[entry]


def find_spec(name: str) -> EnvSpec:
    """Resolve a short name, an id, "module:id" or "module:Class". The last two import `module`."""
    module, _, env_id = name.rpartition(":")
    if module:
        from rlkit.importing import import_user_module

        creator = getattr(import_user_module(module, f"env.id = '{name}'"), env_id, None)
        if callable(creator) and env_id not in gym.registry:
            return _make_spec(name, creator)
    env_id = SHORT_NAMES.get(env_id.lower(), env_id)
    if env_id not in gym.registry:
        hint = format_suggestion(env_id, [*SHORT_NAMES, *gym.registry])
        raise InputError(f"env.id = '{name}': no such environment. {hint}")
    return gym.registry[env_id]


def _make_spec(name: str, creator: Callable[..., object]) -> EnvSpec:
    """Return a spec for an environment class, or for a function that returns an environment."""
    from rlkit.batched import BatchedEnv

    env_id = name.rpartition(":")[2]
    if not isinstance(creator, type):
        is_vector = "num_envs" in _list_parameters(creator)
    elif issubclass(creator, BatchedEnv):
        limit = DEFAULT_STEP_LIMIT
        return EnvSpec(env_id, _SINGLE_ENTRY_POINT, max_episode_steps=limit, kwargs={"task": name})
    elif issubclass(creator, gym.Env | gym.vector.VectorEnv):
        is_vector = issubclass(creator, gym.vector.VectorEnv)
    elif "num_envs" in _list_parameters(creator):
        is_vector = True
    elif hasattr(creator, "get_observations"):
        raise InputError(
            f"env.id = '{name}': a tensor environment's constructor needs a num_envs parameter. "
            "Name a function that takes num_envs and constructs it."
        )
    else:
        raise InputError(
            f"env.id = '{name}': that class is not a gymnasium.Env, a VectorEnv or a BatchedEnv, "
            "and lacks a tensor environment's num_envs parameter."
        )
    return EnvSpec(env_id, name, vector_entry_point=name if is_vector else None)


def _list_parameters(creator: Callable[..., object]) -> list[str]:
    try:
        return list(inspect.signature(creator).parameters)
    except ValueError:
        # A built-in class may have no signature.
        return []


def get_task_class(spec: EnvSpec) -> "type[BatchedEnv] | None":
    """Return the spec's `BatchedEnv` subclass, or None for an ordinary Gymnasium environment."""
    if spec.entry_point != _SINGLE_ENTRY_POINT:
        return None
    return cast("type[BatchedEnv]", load_env_creator(spec.kwargs["task"]))


def find_registered_task_class(env_id: str) -> "type[BatchedEnv] | None":
    """Return the `BatchedEnv` subclass of an already registered id, without importing user code."""
    spec = gym.registry.get(SHORT_NAMES.get(env_id.lower(), env_id))
    return get_task_class(spec) if spec else None


def _make_wrapped_env(
    spec: EnvSpec,
    step_limit: int | None,
    kwargs: Mapping[str, object],
    wrappers: Sequence["WrapperFactory"],
    env_index: int,
) -> "GymEnv":
    from rlkit.adapters.from_gymnasium.monitoring import apply_wrappers
    from rlkit.adapters.from_gymnasium.sync import make_gymnasium_env

    env = make_gymnasium_env(spec, step_limit, kwargs, env_index)
    if step_limit is None and env.unwrapped.spec:
        # The batch applies this limit. Wrappers such as `TimeAwareObservation` read it here.
        env.unwrapped.spec.max_episode_steps = DEFAULT_STEP_LIMIT
    return apply_wrappers(env, wrappers)


def make_batched(
    env_id: str,
    num_envs: int,
    *,
    max_episode_steps: int | None = None,
    threads: int = 1,
    render_mode: str | None = None,
    exact: bool = False,
    wrappers: Sequence["WrapperFactory"] = (),
    vectorized: bool = False,
    supports_reset_steps: bool = False,
    **settings: object,
) -> "BatchedEnv":
    """Construct `num_envs` instances of any environment as one `BatchedEnv`.

    Args:
        env_id: A short name, a Gymnasium id, "module:id" or "module:Class".
        num_envs: The number of environments.
        max_episode_steps: The step limit, or -1 for none. The default is the registered limit.
        threads: The number of threads for a batched task, or the maximum number of worker
            processes for a Gymnasium environment.
        render_mode: "rgb_array" enables `frame`.
        exact: Whether environments get seeded global generators until they are closed,
            so that episodes are reproducible even if they sample from those.
        wrappers: Gymnasium wrappers for each environment, innermost first.
        vectorized: Whether to use the task's `VectorEnv`, if it has one and there are no wrappers
            or extra terms. For training only: its environments step together and share one seed.
        supports_reset_steps: Whether the caller masks reset steps with `valid_mask`. A `VectorEnv`
            with next-step autoreset is used only if this is true.
        **settings: The task's settings, and any `extra_rewards` and `extra_observations`.
    """
    from rlkit.adapters.from_gymnasium.monitoring import apply_wrappers, is_atari_env
    from rlkit.adapters.task_factory import build_task, split_extra_terms, validate_step_limit
    from rlkit.adapters.tensor_factory import is_tensor_spec, open_tensor_env

    spec = find_spec(env_id)
    step_limit = max_episode_steps or spec.max_episode_steps
    add_extra_terms, kwargs = split_extra_terms(settings)
    is_modified = len(kwargs) != len(settings) or bool(wrappers)
    vectorized &= not is_modified
    if is_tensor_spec(spec, kwargs):
        if is_modified:
            raise InputError(
                f"{spec.id} is a tensor environment, which takes no env.wrappers, "
                "env.extra_rewards or env.extra_observations. Apply them in its constructor."
            )
        env = open_tensor_env(spec, num_envs, step_limit, kwargs, vectorized)
        env.max_episode_steps = validate_step_limit(step_limit or DEFAULT_STEP_LIMIT)
        return env

    def make_task(env_count: int) -> "BatchedEnv":
        from rlkit.wrappers.gymnasium_wrappers import GymnasiumWrappedEnv

        limit = step_limit or DEFAULT_STEP_LIMIT
        task = build_task(
            spec.kwargs["task"], env_count, kwargs, limit, threads, render_mode, exact
        )
        wrap = partial(apply_wrappers, wrappers=wrappers)
        return GymnasiumWrappedEnv(task, wrap, exact) if wrappers else task

    def make_gymnasium_batch(env_count: int) -> "BatchedEnv":
        from rlkit.adapters.from_gymnasium.subprocess_env import (
            open_gymnasium_batch,
            resolve_main_entry_points,
        )
        from rlkit.adapters.from_gymnasium.vector.env import open_vector_env

        limit = validate_step_limit(step_limit)
        if render_mode:
            kwargs["render_mode"] = render_mode
        env: BatchedEnv | None = None
        with check_mujoco_install():
            if vectorized:
                env = open_vector_env(spec, env_count, step_limit, kwargs, supports_reset_steps)
            if env is not None:
                # Only the vector can truncate one of its episodes, so the fallback does not apply.
                env.max_episode_steps = limit
                return env
            make_env = partial(
                _make_wrapped_env, resolve_main_entry_points(spec), step_limit, kwargs, wrappers
            )
            # `frame` needs the environments in this process.
            worker_count = 1 if render_mode else threads
            env = open_gymnasium_batch(spec.id, make_env, env_count, exact, worker_count)
        if step_limit is None and not {**spec.kwargs, **kwargs}.get("max_num_frames_per_episode"):
            is_atari = env.map_gym_envs([0], is_atari_env) == [True]
            limit = ATARI_STEP_LIMIT if is_atari else DEFAULT_STEP_LIMIT
        env.max_episode_steps = limit
        return env

    return add_extra_terms(
        make_task if get_task_class(spec) else make_gymnasium_batch, num_envs, exact
    )
