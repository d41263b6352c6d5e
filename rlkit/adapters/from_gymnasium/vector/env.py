"""Adapt a Gymnasium `VectorEnv` to `BatchedEnv`, following its declared `autoreset_mode`."""

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode
from numpy.typing import ArrayLike

from rlkit.adapters.from_gymnasium.sync import (
    extract_scalars,
    make_gymnasium_env,
    reject_normalization_wrappers,
)
from rlkit.adapters.from_gymnasium.vector.factory import (
    VectorEnv,
    accepts_step_limit,
    get_info_row,
    is_vector_only,
    iter_vector_layers,
    make_vector_env,
)
from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.batched import BatchedEnv, Step
from rlkit.batched.env import GymEnv, Info, ResetOptions, Seeds
from rlkit.checkpoint.environment import EXCLUDED_ATTRIBUTES, describe_replay_mismatch
from rlkit.checkpoint.fallback import AttributeTracker
from rlkit.checkpoint.migration import load_legacy_attributes
from rlkit.checkpoint.state_dict import RestoreResult, StateDict, select_group, set_rng_state
from rlkit.errors import InputError
from rlkit.progress import log_message
from rlkit.rng import PerEnvGlobalRng, fork_global_rng
from rlkit.spaces import (
    STRUCTURED,
    check_finite,
    check_supported,
    get_discrete_ranges,
    to_action_masks,
)

# Below this `num_envs`, a loop over single environments is as fast.
MIN_VECTOR_ENVS = 8


class VectorEnvAdapter(BatchedEnv):
    """A `VectorEnv` for training. Its environments step together and share one generator.

    With next-step autoreset, `reset(ids)` returns the final observations. The next `step` returns
    the initial ones, in the rows where `valid_mask` is False.
    """

    needs_32bit_seeds = True
    defines_success = False

    def __init__(self, name: str, make_vector: Callable[[], VectorEnv], num_envs: int) -> None:
        super().__init__(None, num_envs)
        self.name = name
        with ExitStack() as stack:
            stack.enter_context(fork_global_rng(0))
            self.vector = stack.enter_context(closing(make_vector()))
            self._declared_mode = self.vector.metadata.get("autoreset_mode")
            self.mode = AutoresetMode(self._declared_mode or AutoresetMode.NEXT_STEP)
            self._exit_stack = stack.pop_all()
        self.observation_space = self.vector.single_observation_space
        self.action_space = self.vector.single_action_space
        self.seed: int | None = None
        self._global_rng = PerEnvGlobalRng(1)
        self._all_rows = np.ones(num_envs, bool)
        # An environment's current info is in the first pair whose mask selects it.
        self._infos: list[tuple[Bools, Info]] = []
        # The observations and done flags that the vector returned last.
        self._observations, self._dones = np.zeros(0), ~self._all_rows
        self._attributes: AttributeTracker | None = None
        # Every action since the seeded reset. None if the vector's attributes hold all its state.
        self._action_log: list[Array] | None = None

    def _call[Result](
        self, method: Callable[..., Result], *args: object, **kwargs: object
    ) -> Result:
        """Call a method of the vector, with global generators that are seeded for this call."""
        rng = self._global_rng
        if rng.swapped:
            rng.start_episode(0, None)
            result = rng.call(0, True, method, *args, **kwargs)
        else:
            result = method(*args, **kwargs)
        rng.count_steps(self.num_envs)
        return result

    def reset(
        self, ids: Ids, seeds: Seeds | None = None, options: ResetOptions | None = None
    ) -> Array:
        """Reset the environments in `ids`, or the entire vector from `seeds[0]` if given."""
        self.elapsed_steps[ids] = 0
        if seeds is None and self.generators:
            observations = self._start(ids, {})
        else:
            self.seed = seeds[0] if seeds else None
            self._global_rng.start_episode(0, self.seed)
            outputs, info = self._call(self.vector.reset, seed=self.seed)
            self._observations = np.array(outputs, self.observation_space.dtype)
            observations = self._observations.copy()
            self._action_log = [] if self._attributes else None
            self.generators[0], self._infos = self.vector.np_random, [(self._all_rows, info)]
            self._dones, self.valid_mask = ~self._all_rows, None
        check_finite(observations, np.zeros(0), self.name)
        return observations

    def _start(self, ids: Ids, options: ResetOptions) -> Array:
        if self.mode is AutoresetMode.DISABLED:
            mask = np.isin(self.all_ids, ids)
            observations, info = self._call(self.vector.reset, options={"reset_mask": mask.copy()})
            self._infos.insert(0, (mask, info))
            self._observations[ids] = np.asarray(observations)[ids]
        elif np.count_nonzero(self._dones[ids]) == len(ids):
            del self._infos[:-1]
        else:
            raise InputError(
                f"The VectorEnv of {self.name} did not truncate an episode at "
                f"max_episode_steps={self.max_episode_steps}. Fix it, or set vectorized = false."
            )
        return self._observations.take(ids, 0)

    def step(self, actions: ArrayLike, ids: Ids) -> Step:
        step = super().step(actions, ids)
        if self.valid_mask is not None:
            self.elapsed_steps *= self.valid_mask
            step.truncated[:] &= self.valid_mask
        if self._action_log is not None:
            self._action_log.append(np.array(actions))
            if len(self._action_log) == 1 and not self._has_opaque_state():
                self._action_log = None
        return step

    def _advance(self, actions: Array, ids: Ids) -> Step:
        # The vector may modify `actions` in place, and reuse its output arrays.
        outputs, rewards, terminated, truncated, info = self._call(self.vector.step, actions.copy())
        self._observations = np.array(outputs, self.observation_space.dtype)
        observations, rewards = self._observations.copy(), np.array(rewards, float)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        resets, self._dones = self._dones, terminated | truncated
        self._infos, self.valid_mask = [(self._all_rows, info)], None
        # `count_nonzero` is several times faster than `any` on a small array.
        if self.mode is AutoresetMode.NEXT_STEP and np.count_nonzero(resets):
            if self._declared_mode is None and rewards[resets].any():
                raise InputError(
                    f"The VectorEnv of {self.name} returned a nonzero reward in the step after an "
                    "episode ended; expected 0, as in Gymnasium's default next-step autoreset. "
                    "Declare its mode in metadata['autoreset_mode']."
                )
            self.valid_mask, rewards[resets] = ~resets, 0
            terminated &= self.valid_mask
            truncated &= self.valid_mask
        elif self.mode is AutoresetMode.SAME_STEP and self._dones.any():
            if "final_obs" not in info:
                raise InputError(
                    f"The VectorEnv of {self.name} declares same-step autoreset, but ended an "
                    "episode without info['final_obs']."
                )
            for env_index in self._dones.nonzero()[0].tolist():
                observations[env_index] = info["final_obs"][env_index]
            # The vector `RecordEpisodeStatistics` writes outside `final_info`.
            statistics = {key: info[key] for key in ("episode", "_episode") if key in info}
            self._infos.insert(0, (self._dones, statistics | info.get("final_info", {})))
        success = self._get_info_column("is_success") if info else None
        self.defines_success |= success is not None
        success = np.zeros(len(ids), bool) if success is None else success.astype(bool)
        return Step(observations, rewards[:, None], terminated, truncated, success)

    def _get_info_column(self, key: str, default: int = 0) -> Array | None:
        """Return each environment's current `info[key]`, or None if no environment has it."""
        templates = [info[key] for _, info in self._infos if key in info]
        if not templates:
            return None
        column: Array = np.full_like(templates[0], default)
        for mask, info in reversed(self._infos):
            column[mask] = default
            if key in info:
                rows = mask & info.get(f"_{key}", True)
                column[rows] = np.asarray(info[key])[rows]
        return column

    def get_action_masks(self, ids: Ids) -> Bools | None:
        if isinstance(self.action_space, spaces.Box):
            return None
        masks = self._get_info_column("action_mask", 1)
        if masks is None and hasattr(self.vector, "action_masks"):
            masks = np.array(self.vector.action_masks())
        if masks is None:
            return None
        masks = to_action_masks(masks, self.num_envs, self.action_space)
        if self.mode is AutoresetMode.NEXT_STEP:
            # A reset step ignores its action, and a terminal state may have no valid one.
            masks = masks | (self._dones & (self.elapsed_steps == 0))[:, None]
        return masks[ids]

    def get_info_rows(self, ids: Ids) -> list[Info]:
        return [
            get_info_row(next(info for mask, info in self._infos if mask[index]), index)
            for index in ids.tolist()
        ]

    def get_info_scalars(self, ids: Ids) -> list[dict[str, float]]:
        if not any(info for _, info in self._infos):
            return [{}] * len(ids)
        return [extract_scalars(row) for row in self.get_info_rows(ids)]

    def get_episode_returns(self, ids: Ids, reward_sums: Floats) -> Floats:
        """Return `info["episode"]["r"]` where a wrapper recorded it, and else `reward_sums`."""
        if not any("episode" in info for _, info in self._infos):
            return reward_sums
        pairs = zip(self.get_info_rows(ids), reward_sums, strict=True)
        return np.array([info.get("episode", {}).get("r", total) for info, total in pairs], float)

    def track_state(self) -> None:
        if self._attributes is None:
            layers = iter_vector_layers(self.vector)
            self._attributes = AttributeTracker(*layers, exclude=EXCLUDED_ATTRIBUTES)

    def _has_opaque_state(self) -> bool:
        """Return whether the vector has state in a native object or in another process."""
        assert self._attributes
        has_pipe = any(isinstance(each, Connection) for each in self._attributes.objects.values())
        return has_pipe or bool(self._attributes.find_unsaved())

    def state_dict(self) -> StateDict:
        if self._attributes is None:
            raise InputError("state_dict() requires a call to track_state() before reset().")
        if self._action_log is not None:
            actions = np.array(self._action_log)
            if not isinstance(self.action_space, spaces.Box):
                starts, sizes = get_discrete_ranges(self.action_space)
                actions = actions.astype(np.min_scalar_type(-int((abs(starts) + sizes).max())))
            return {"seed": self.seed, "all_actions": actions, "observations": self._observations}
        return {
            "vector": self._attributes.state_dict(),
            "global_rng": self._global_rng.state_dicts(),
            "dones": self._dones,
            "elapsed_steps": self.elapsed_steps,
            "action_masks": self._get_info_column("action_mask", 1),
            "defines_success": self.defines_success,
        }

    def load_state_dict(self, state: StateDict) -> RestoreResult:
        self.track_state()
        assert self._attributes
        state = state.get("legacy", state)
        if "all_actions" in state:
            return self._replay_actions(state)
        unrestored = []
        if "vector" in state:
            unrestored = self._attributes.load_state_dict(state["vector"])
            self._global_rng.load_state_dicts(state["global_rng"])
            self._dones, self.defines_success = state["dones"], state["defines_success"]
            self.elapsed_steps[:], masks = state["elapsed_steps"], state["action_masks"]
        elif "vector.lengths" in state:
            masks = self._load_format_3(state)
        else:
            return RestoreResult(False, (f"the single environments of {self.name}",))
        self.generators[0], self._action_log = self.vector.np_random, None
        self._infos = [(self._all_rows, {} if masks is None else {"action_mask": masks})]
        return RestoreResult(not unrestored, tuple(unrestored))

    def _replay_actions(self, state: StateDict) -> RestoreResult:
        self.reset(self.all_ids, [int(state["seed"])])
        for actions in state["all_actions"]:
            step = self.step(actions.astype(self.action_space.dtype), self.all_ids)
            if len(done_ids := np.flatnonzero(step.terminated | step.truncated)):
                self.reset(done_ids)
        if np.array_equal(self._observations, state["observations"]):
            return RestoreResult()
        return describe_replay_mismatch(self)

    def _load_format_3(self, arrays: Mapping[str, Array]) -> Array | None:
        """Load a vector that format 3 stored as its arrays, and return its action masks."""
        self.reset(self.all_ids, [0])
        for name, array in select_group(arrays, "vector.arrays").items():
            current = getattr(self.vector, name, None)
            # Other arrays may be views of this one.
            if (
                isinstance(current, np.ndarray)
                and current.dtype == array.dtype
                and current.flags.writeable
            ):
                current[...] = array
            else:
                setattr(self.vector, name, array.copy())
        load_legacy_attributes(self.vector, json.loads(arrays["vector.attributes"].tobytes()))
        set_rng_state(self.vector.np_random, arrays["vector.stream"])
        self.elapsed_steps[:] = arrays["vector.lengths"]
        return arrays["vector.masks"] if arrays["vector.masks"].size else None

    def close(self) -> None:
        self._exit_stack.close()


def open_vector_env(
    spec: EnvSpec,
    num_envs: int,
    step_limit: int | None,
    kwargs: Mapping[str, object],
    supports_reset_steps: bool,
) -> VectorEnvAdapter | None:
    """Return the adapter for `spec.vector_entry_point`, or None to step single environments.

    `step_limit` is None if neither the user nor the spec sets one, and -1 for no limit.
    """
    min_envs = 2 if is_vector_only(spec) else MIN_VECTOR_ENVS
    if not spec.vector_entry_point or num_envs < min_envs or spec.additional_wrappers:
        return None
    with fork_global_rng(0), closing(make_gymnasium_env(spec, step_limit, kwargs, 0)) as single_env:
        reject_normalization_wrappers(single_env, spec.id)
    with ExitStack() as stack:
        try:
            env = VectorEnvAdapter(
                spec.id, lambda: make_vector_env(spec, step_limit, kwargs, num_envs), num_envs
            )
        except (TypeError, ImportError) as error:
            reason: str | None = f"cannot be constructed with these settings ({error})"
        else:
            stack.callback(env.close)
            needs_limit = (step_limit or 0) > 0 and not accepts_step_limit(spec)
            reason = _find_incompatibility(env, single_env, needs_limit, supports_reset_steps)
        if reason is None:
            check_supported(env.observation_space, f"{spec.id}'s observations")
            check_supported(env.action_space, f"{spec.id}'s actions")
            stack.pop_all()
            return env
    replacement = "vectors of one environment" if is_vector_only(spec) else "single environments"
    log_message(f"The VectorEnv of {spec.id} {reason}, so training uses {replacement}.")
    return None


def _find_incompatibility(
    env: VectorEnvAdapter, single_env: GymEnv, needs_limit: bool, can_mask: bool
) -> str | None:
    """Return the reason that training on `env` would be incorrect, if there is one."""
    single_spaces = single_env.observation_space, single_env.action_space
    if isinstance(single_env.observation_space, STRUCTURED):
        return "has Dict or Tuple observations"
    if (env.observation_space, env.action_space) != single_spaces:
        return "has different spaces from its single environment"
    if env.mode is AutoresetMode.DISABLED:
        # The vector pops `reset_mask` before this wrapper reads it, which then clears every row.
        recorder = gym.wrappers.vector.RecordEpisodeStatistics
        is_recorded = any(isinstance(layer, recorder) for layer in iter_vector_layers(env.vector))
        return "has RecordEpisodeStatistics, which ignores reset_mask" if is_recorded else None
    if needs_limit:
        return "has no max_episode_steps parameter with which to apply env.max_episode_steps"
    if env.mode is AutoresetMode.NEXT_STEP and not can_mask:
        return "uses next-step autoreset, and this algorithm cannot mask the reset step"
    return None
