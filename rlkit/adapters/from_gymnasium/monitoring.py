"""Apply and inspect wrappers, and record the returns of full Atari games beneath them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from rlkit.adapters.from_gymnasium.vector.factory import SingleEnvFromVector, iter_vector_layers
from rlkit.arrays import Bools, Ids
from rlkit.batched import BatchedEnv
from rlkit.batched.env import GymEnv, Info
from rlkit.errors import InputError

type WrapperFactory = Callable[[GymEnv], object]

# The `info` key of a step that lost a life. Learners treat that step as terminal.
LIFE_LOST_KEY = "life_lost"


class ReturnRecorder(gym.RewardWrapper[object, object]):
    """Sums the rewards since the last reset, before outer wrappers modify them."""

    episode_return = previous_return = 0.0
    reset_count = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[object, dict[str, object]]:
        self.previous_return, self.episode_return = self.episode_return, 0.0
        self.reset_count += 1
        return self.env.reset(seed=seed, options=options)

    def reward(self, reward: SupportsFloat) -> SupportsFloat:
        # A reward may be an array of one element. The batch rejects any other size.
        self.episode_return += reward if type(reward) is float else float(np.asarray(reward).sum())
        return reward


class FullGameWrapper(gym.Wrapper[object, object, object, object]):
    """Makes an episode one full Atari game, whose return is the unclipped score.

    SB3's `EpisodicLifeEnv` terminates at each lost life, with `was_real_done=False`. This wrapper
    then resets it, which continues the game, and sets `info["life_lost"]`.
    """

    def __init__(self, env: gym.Wrapper[object, object, object, object]) -> None:
        super().__init__(env)
        *wrappers, unwrapped = iter_wrapper_chain(env)
        wrappers[-1].env = self._recorder = ReturnRecorder(unwrapped)
        self.life_wrappers = [each for each in wrappers if "was_real_done" in vars(each)]
        self.episode_return = 0.0

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[object, dict[str, object]]:
        # Start a new game even if the previous one was truncated with lives remaining.
        for wrapper in self.life_wrappers:
            wrapper.was_real_done = True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, object]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        recorder = self._recorder
        self.episode_return = recorder.episode_return
        # A `Monitor` outside the Atari wrappers reports one life and clipped rewards.
        info.pop("episode", None)
        if terminated and not truncated and not all(w.was_real_done for w in self.life_wrappers):
            reset_count = recorder.reset_count
            next_observation, _ = self.env.reset()
            if recorder.reset_count == reset_count:
                return next_observation, reward, False, False, info | {LIFE_LOST_KEY: True}
            # The game ended during the no-op steps of that reset.
            self.episode_return = recorder.previous_return
        return observation, reward, terminated, truncated, info


def iter_wrapper_chain(env: GymEnv) -> Iterator[Any]:
    """Yield each wrapper, outermost first, and then the unwrapped environment."""
    yield env
    if isinstance(env, gym.Wrapper):
        yield from iter_wrapper_chain(env.env)
    elif isinstance(env, SingleEnvFromVector):
        yield from iter_vector_layers(env.vector)


def find_attribute_owner(env: GymEnv, name: str) -> object:
    """Return the outermost layer of `env` that defines `name`, or else the innermost layer."""
    layers = list(iter_wrapper_chain(env))
    return next((e for e in layers if name in vars(e) or hasattr(type(e), name)), layers[-1])


def has_episodic_lives(env: BatchedEnv) -> bool:
    results = env.map_gym_envs(
        [0], lambda e: isinstance(e, FullGameWrapper) and bool(e.life_wrappers)
    )
    return results == [True]


def find_lost_lives(env: BatchedEnv, ids: Ids) -> Bools:
    """Return which of `ids` lost a life in the last step, without ending the game."""
    return np.array([LIFE_LOST_KEY in info for info in env.get_info_rows(ids)], bool)


def is_atari_env(env: GymEnv) -> bool:
    return hasattr(env.unwrapped, "ale")


def apply_wrappers(env: GymEnv, wrappers: Sequence[WrapperFactory]) -> GymEnv:
    """Apply `wrappers`, innermost first. An Atari environment then reports full games."""
    for wrapper in wrappers:
        if not isinstance(wrapped := wrapper(env), gym.Env):
            raise InputError(
                f"An entry of env.wrappers returned {wrapped!r}; it should return a gymnasium.Env."
            )
        env = wrapped
    modules = {type(layer).__module__ for layer in iter_wrapper_chain(env)}
    is_atari = is_atari_env(env) or "stable_baselines3.common.atari_wrappers" in modules
    return FullGameWrapper(env) if isinstance(env, gym.Wrapper) and is_atari else env


def get_recorded_return(env: GymEnv, info: Info, default: float) -> float:
    """Return the outermost recorder's return for the episode that just ended, or `default`."""
    if isinstance(statistics := info.get("episode"), Mapping) and "r" in statistics:
        return float(np.asarray(statistics["r"]).item())
    # A recorder writes no `info` if an outer step limit ended the episode.
    for layer in iter_wrapper_chain(env):
        if isinstance(layer, FullGameWrapper):
            return layer.episode_return
        if isinstance(layer, gym.wrappers.RecordEpisodeStatistics):
            return float(np.sum(layer.episode_returns))
        if type(layer).__module__ == "stable_baselines3.common.monitor":
            return float(sum(layer.rewards))
    return default
