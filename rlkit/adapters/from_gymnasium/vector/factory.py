"""Construct a task's `VectorEnv`, and present a vector of one as a single environment."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

type VectorEnv = gym.vector.VectorEnv[Any, Any, Any]


def is_vector_only(spec: EnvSpec) -> bool:
    return spec.entry_point in (None, spec.vector_entry_point)


def _load_vector_creator(spec: EnvSpec) -> Callable[..., Any]:
    entry_point = spec.vector_entry_point
    assert entry_point is not None
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def accepts_step_limit(spec: EnvSpec) -> bool:
    return "max_episode_steps" in inspect.signature(_load_vector_creator(spec)).parameters


def make_vector_env(
    spec: EnvSpec, step_limit: int | None, kwargs: Mapping[str, object], num_envs: int
) -> VectorEnv:
    """Call `spec.vector_entry_point`. With `step_limit=None`, its default limit applies."""
    creator, kwargs = _load_vector_creator(spec), {**spec.kwargs, **kwargs}
    parameter = inspect.signature(creator).parameters.get("max_episode_steps")
    if parameter and (step_limit or parameter.default is parameter.empty):
        kwargs["max_episode_steps"] = step_limit if step_limit and step_limit > 0 else 2**31 - 1
    vector: VectorEnv = creator(num_envs=num_envs, **kwargs)
    # This outermost wrapper only converts `info` from the layout that `VectorEnv` declares.
    return vector.env if isinstance(vector, gym.wrappers.vector.DictInfoToList) else vector


def iter_vector_layers(vector: VectorEnv) -> Iterator[VectorEnv]:
    """Yield each wrapper, outermost first, and then the unwrapped `VectorEnv`."""
    yield vector
    if isinstance(vector, gym.vector.VectorWrapper):
        yield from iter_vector_layers(vector.env)


def get_info_row(info: Mapping[str, Any], env_index: int) -> dict[str, Any]:
    """Extract one environment's info. `info["_key"]` is the row mask of `info["key"]`."""
    return {
        key: get_info_row(column, env_index) if isinstance(column, Mapping) else column[env_index]
        for key, column in info.items()
        if not key.startswith("_")
        and (isinstance(column, Mapping) or np.ndim(column))
        and (f"_{key}" not in info or info[f"_{key}"][env_index])
    }


class SingleEnvFromVector(gym.Env[object, object]):
    """A `VectorEnv` with `num_envs=1`, so that each episode can have its own seed."""

    def __init__(self, make_vector: Callable[[int], VectorEnv]) -> None:
        self.vector = vector = make_vector(1)
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self.metadata = {"render_modes": [], **vector.metadata}
        self.render_mode = getattr(vector, "render_mode", None)

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[object, dict[str, object]]:
        super().reset(seed=seed)
        # Always seed the vector, so that `self.np_random` alone determines the episode.
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        observations, info = self.vector.reset(seed=seed, options=options)
        return self._unbatch_observation(observations), get_info_row(info, 0)

    def step(self, action: object) -> tuple[object, float, bool, bool, dict[str, object]]:
        observations, rewards, terminated, truncated, infos = self.vector.step(np.array([action]))
        info = get_info_row(infos, 0)
        observation = info.pop("final_obs", self._unbatch_observation(observations))
        if "final_info" in info:
            # The vector `RecordEpisodeStatistics` writes outside `final_info`.
            info = {key: info[key] for key in info.keys() & {"episode"}} | info["final_info"]
        return observation, rewards[0], terminated[0], truncated[0], info

    def _unbatch_observation(self, observations: object) -> object:
        return next(gym.vector.utils.iterate(self.vector.observation_space, observations))

    def render(self) -> Any:
        frames = self.vector.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.vector.close()


def make_single_env_spec(
    spec: EnvSpec, step_limit: int | None, kwargs: Mapping[str, object]
) -> EnvSpec:
    """Return the spec of a single environment, for a task that has only a `VectorEnv`."""
    make_vector = partial(make_vector_env, spec, step_limit, kwargs)
    return EnvSpec(spec.id, partial(SingleEnvFromVector, make_vector))
