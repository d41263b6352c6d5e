"""Adapt a batched task to Gymnasium's `Env` and `VectorEnv`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from rlkit.adapters.task_factory import build_task
from rlkit.arrays import Array, Bools, Floats
from rlkit.batched import BatchedEnv
from rlkit.batched.env import Info, Seeds
from rlkit.errors import InputError
from rlkit.wrappers.evaluation import StepInterceptor

type StepResult = tuple[Array, float, bool, bool, Info]


def _get_render_metadata(core: BatchedEnv) -> Info:
    return {"render_modes": list(core.render_modes), "render_fps": core.renderer.fps}


class SingleEnvView(gym.Env[Array, ArrayLike]):
    """Environment `env_index` of `core`. Its `np_random` is that environment's generator."""

    def __init__(
        self,
        core: BatchedEnv,
        env_index: int,
        render_mode: str | None,
        interceptor: StepInterceptor | None = None,
    ) -> None:
        self.core, self._stepper = core, interceptor or core
        self._index, self._ids = env_index, core.all_ids[env_index : env_index + 1]
        self.observation_space, self.action_space = core.observation_space, core.action_space
        # The result of the next `step`, if the owner has already stepped the whole batch.
        self.pending_result: StepResult | None = None
        self.metadata, self.render_mode = _get_render_metadata(core), render_mode

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        super().reset(seed=seed)
        self.core.generators[self._index] = self.np_random
        observations = self._stepper.reset(self._ids, [seed], options)
        self.share_generator()
        return observations[0], self._get_info()

    def share_generator(self) -> None:
        self._np_random = self.core.generators[self._index]

    def step(self, action: ArrayLike) -> StepResult:
        if result := self.pending_result:
            self.pending_result = None
            return result
        step = self._stepper.step(np.asarray(action)[np.newaxis], self._ids)
        info, reward = self._get_info(), step.rewards.item()
        if self.core.defines_success:
            info["is_success"] = step.success.item()
        return step.observations[0], reward, step.terminated.item(), step.truncated.item(), info

    def _get_info(self) -> Info:
        return {name: column[0] for name, column in self.core.info(self._ids).items()}

    def __getattr__(self, name: str) -> Any:
        """Expose the task's public attributes, such as `settings`."""
        if name.startswith("_") or name == "core":
            raise AttributeError(name)
        return getattr(self.core, name)

    def render(self) -> Array | None:
        return self.core.frame(self._index) if self.render_mode else None


class SingleEnv(SingleEnvView):
    """The entry point of `gym.make`, which adds the step limit: a batch of one environment."""

    # `gym.make` reads this before it constructs the task.
    metadata: Info = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, task: str, render_mode: str | None = None, **settings: object) -> None:
        super().__init__(build_task(task, 1, settings, render_mode=render_mode), 0, render_mode)

    def close(self) -> None:
        self.core.close()


class BatchedVectorEnv(VectorEnv[Array, ArrayLike, Array]):
    """The entry point of `gym.make_vec`, with next-step autoreset."""

    def __init__(
        self,
        task: str,
        num_envs: int,
        max_episode_steps: int | None = None,
        threads: int = 1,
        render_mode: str | None = None,
        **settings: object,
    ) -> None:
        self.core = core = build_task(
            task, num_envs, settings, max_episode_steps, threads, render_mode
        )
        self.num_envs, self.render_mode = num_envs, render_mode
        self.single_observation_space = space = core.observation_space
        self.single_action_space = core.action_space
        self.observation_space = batch_space(space, num_envs)
        self.action_space = batch_space(core.action_space, num_envs)
        self.metadata = {**_get_render_metadata(core), "autoreset_mode": AutoresetMode.NEXT_STEP}
        self._dones, self._all_rows = np.zeros(num_envs, bool), np.ones(num_envs, bool)
        # For the rows that a `reset_mask` excludes. Wrappers overwrite the arrays they receive.
        self._observations = np.zeros((num_envs, *(space.shape or ())), space.dtype)

    def reset(
        self, *, seed: int | Seeds | None = None, options: Info | None = None
    ) -> tuple[Array, Info]:
        """Reset all environments, or those that the boolean `options["reset_mask"]` selects."""
        options = dict(options or {})
        mask = self._validate_mask(options.pop("reset_mask", self._all_rows))
        ids = mask.nonzero()[0]
        if isinstance(seed, int | np.integer):
            super().reset(seed=int(seed))
            seed = range(seed, seed + self.num_envs)
        if seed is not None:
            if len(seed) != self.num_envs:
                raise InputError(f"Got {len(seed)} seeds for {self.num_envs} environments.")
            seed = [seed[index] for index in ids.tolist()]
        self._observations[ids] = self.core.reset(ids, seed, options)
        self._dones[ids] = False
        return self._observations.copy(), self._get_info(mask)

    def _validate_mask(self, value: ArrayLike) -> Bools:
        mask = np.asarray(value)
        if mask.shape != (self.num_envs,) or mask.dtype != bool or not mask.any():
            raise InputError(
                f"reset_mask should be {self.num_envs} bools, at least one of them true; "
                f"got {value!r}."
            )
        if not (self.core.generators or mask.all()):
            raise InputError("Reset every environment once before using a reset_mask.")
        return mask

    def step(self, actions: ArrayLike) -> tuple[Array, Floats, Bools, Bools, Info]:
        step = self.core.step(actions, self.core.all_ids)
        reset_ids = self._dones.nonzero()[0]
        if len(reset_ids):
            step.observations[reset_ids] = self.core.reset(reset_ids)
            for values in step.reward_terms, step.terminated, step.truncated, step.success:
                values[reset_ids] = 0
        self._dones = step.terminated | step.truncated
        self._observations[...] = step.observations
        info = self._get_info(self._all_rows, is_success=step.success)
        return step.observations, step.rewards, step.terminated, step.truncated, info

    def _get_info(self, mask: Bools, **extra_columns: Array) -> Info:
        """Return the task's info, with Gymnasium's `_key` masks of the rows that are valid."""
        columns = {**self.core.info(self.core.all_ids), **extra_columns}
        return columns | {"_" + name: mask.copy() for name in columns}

    def render(self) -> tuple[Array, ...] | None:
        return tuple(map(self.core.frame, range(self.num_envs))) if self.render_mode else None

    def close_extras(self, **kwargs: object) -> None:
        self.core.close()
