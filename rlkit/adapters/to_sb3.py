"""Adapt a `BatchedEnv` to Stable-Baselines3's `VecEnv`."""

import time
from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from rlkit.adapters.from_gymnasium.monitoring import (
    find_attribute_owner,
)
from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.batched import BatchedEnv
from rlkit.batched.env import Info
from rlkit.registry import make_batched
from rlkit.wrappers.autoreset import AutoresetWrapper, TerminalTransitions

_VECTOR_HINT = "For a Gymnasium VectorEnv, set vectorized = false."


def make_sb3_env(
    env_id: str, num_envs: int = 1, *, seed: int | None = None, info: bool = True, **settings: Any
) -> "BatchedVecEnv":
    """Construct an environment as a `VecEnv` for Stable-Baselines3.

    Args:
        env_id: A short name, a Gymnasium id, or "module:Class".
        num_envs: The number of environments.
        seed: Environment `i` is seeded with `seed + i`.
        info: Whether each step's `info` includes the task's keys. False is faster for a large
            `num_envs`. The keys that SB3 reads at the end of an episode are always included.
        **settings: The task's settings, and `max_episode_steps`, `threads` or `render_mode`.
    """
    core = make_batched(env_id, num_envs, **settings)
    vec_env = BatchedVecEnv(core, settings.get("render_mode"), info)
    if seed is not None:
        vec_env.seed(seed)
    return vec_env


class BatchedVecEnv(VecEnv):
    """An `AutoresetWrapper` as a `VecEnv`, with the `info` keys that SB3's `Monitor` adds."""

    def __init__(
        self, core: BatchedEnv, render_mode: str | None = None, info: bool = False
    ) -> None:
        self.core, self.render_mode, self.gives_info = core, render_mode, info
        super().__init__(core.num_envs, core.observation_space, core.action_space)
        self.ended: TerminalTransitions | None = None
        # False for each environment whose last step was only its next-step autoreset: the action
        # was ignored, the reward is 0 and the observation starts a new episode. None if all True.
        self.valid_mask: Bools | None = None
        self._start_time = time.monotonic()

    @property
    def core(self) -> BatchedEnv:
        return self._autoreset.task

    @core.setter
    def core(self, env: BatchedEnv) -> None:
        self._autoreset = AutoresetWrapper(env)

    @property
    def term_sums(self) -> Floats:
        return self._autoreset.term_sums

    @term_sums.setter
    def term_sums(self, sums: Floats) -> None:
        self._autoreset.term_sums = sums

    def reset(self) -> Array:
        core = self._autoreset
        if any(self._options):
            pairs = enumerate(zip(self._seeds, self._options, strict=True))
            observations = np.concatenate(
                [core.reset(core.all_ids[[k]], [seed], options) for k, (seed, options) in pairs]
            )
        else:
            observations = core.reset(core.all_ids, self._seeds)
        self._reset_seeds()
        self._reset_options()
        self.valid_mask = None
        self._store_reset_infos(core.all_ids)
        return observations

    def step_async(self, actions: Array) -> None:
        self._actions = actions

    def advance(self, actions: Array) -> tuple[Array, Floats, Bools]:
        """Return the observations, rewards and dones of a step. Sets `ended` and `valid_mask`."""
        env, core = self._autoreset, self._autoreset.task
        step = env.step(actions, core.all_ids, self.gives_info)
        self.ended, self.valid_mask = env.terminal, core.valid_mask
        if self.gives_info and self.ended:
            self._store_reset_infos(self.ended.episode_ids)
        return step.observations, step.rewards.astype(np.float32), env.dones

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones = self.advance(self._actions)
        infos = self._autoreset.step_infos if self.gives_info else [{} for _ in dones]
        if self.valid_mask is not None:
            for env_index in (~self.valid_mask).nonzero()[0].tolist():
                self.reset_infos[env_index] = infos[env_index]
                infos[env_index] = infos[env_index] | {"is_reset_step": True}
        if self.ended:
            self._add_terminal_infos(infos, self.ended)
        return observations, rewards, dones, infos

    def _store_reset_infos(self, ids: Ids) -> None:
        if self.gives_info:
            for env_index, info in zip(ids.tolist(), self.core.get_info_rows(ids), strict=True):
                self.reset_infos[env_index] = info

    def _add_terminal_infos(self, infos: list[Info], ended: TerminalTransitions) -> None:
        for row, env_index in enumerate(ended.ids.tolist()):
            info = infos[env_index]
            info["terminal_observation"] = ended.observations[row]
            info["TimeLimit.truncated"] = not ended.terminated[row]
            if ended.masks is not None:
                info["terminal_action_mask"] = ended.masks[row]
        elapsed_time = time.monotonic() - self._start_time
        for env_index, values in zip(ended.episode_ids, ended.episodes.rows.tolist(), strict=True):
            _, length, episode_return, _, success, *terms = values
            info = infos[env_index]
            info["episode"] = {"r": episode_return, "l": int(length), "t": elapsed_time}
            info["reward_terms"] = dict(zip(self.core.reward_names, terms, strict=True))
            if self.core.defines_success:
                info["is_success"] = success == 1

    def action_masks(self) -> Bools | None:
        """Return each environment's valid actions, or None if the task has no action masks."""
        return self.core.get_action_masks(self.core.all_ids)

    def get_images(self) -> list[Array]:
        return [self.core.frame(env_index) for env_index in range(self.num_envs)]

    def close(self) -> None:
        self.core.close()

    def _map_owners(
        self, indices: VecEnvIndices, name: str, function: Callable[[object], object]
    ) -> list[object] | None:
        """Apply `function` to each environment's layer with attribute `name`. None if batched."""
        return self.core.map_gym_envs(
            list(self._get_indices(indices)), lambda env: function(find_attribute_owner(env, name))
        )

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[object]:
        owner: object = self
        if attr_name not in ("render_mode", "action_masks"):
            values = self._map_owners(indices, attr_name, attrgetter(attr_name))
            if values is not None:
                return values
            owner = self.core
        return [getattr(owner, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        if self._map_owners(indices, attr_name, lambda o: setattr(o, attr_name, value)) is None:
            raise NotImplementedError(
                f"set_attr('{attr_name}') is not supported: a batched task has frozen settings. "
                f"Use a [[curriculum]]. {_VECTOR_HINT}"
            )

    def env_method(
        self, method_name: str, *args: object, indices: VecEnvIndices = None, **kwargs: object
    ) -> list[object]:
        # sb3-contrib's MaskablePPO requests the masks this way.
        if method_name == "action_masks" and (masks := self.action_masks()) is not None:
            return [masks[env_index] for env_index in self._get_indices(indices)]
        results = self._map_owners(indices, method_name, methodcaller(method_name, *args, **kwargs))
        if results is None:
            raise NotImplementedError(
                f"env_method('{method_name}') is not supported: a batched task is one object. "
                f"Call the method on the VecEnv's `core`. {_VECTOR_HINT}"
            )
        return results

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]
