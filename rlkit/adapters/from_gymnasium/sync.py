"""Adapt Gymnasium environments to `BatchedEnv`, by stepping them in a loop."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from rlkit.adapters.from_gymnasium.monitoring import get_recorded_return, iter_wrapper_chain
from rlkit.adapters.from_gymnasium.vector.factory import is_vector_only, make_single_env_spec
from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.batched import BatchedEnv, Evaluator, Step
from rlkit.batched.env import GymEnv, Info, ResetOptions, Seeds
from rlkit.checkpoint.environment import GymnasiumTracker
from rlkit.checkpoint.state_dict import RestoreResult, StateDict
from rlkit.errors import InputError, check_size
from rlkit.rng import PerEnvGlobalRng, fork_global_rng, seed_global_rng
from rlkit.spaces import (
    STRUCTURED,
    check_finite,
    check_supported,
    flatten_space,
    to_action_masks,
    to_batch,
)

# Each is a separate object of unknown size.
MAX_GYMNASIUM_ENVS = 1024
# Their environments and wrappers do not sample from their spaces.
_LIBRARY_PACKAGES = "gymnasium", "rlkit", "stable_baselines3"
_NORMALIZERS = {
    "agent.normalize_observations": "NormalizeObservation",
    "agent.normalize_rewards": "NormalizeReward",
}


class GymnasiumEvaluator(Evaluator[BatchedEnv]):
    batch_size = 32


class GymnasiumBatchedEnv(BatchedEnv):
    evaluator_type = GymnasiumEvaluator
    needs_32bit_seeds = needs_render_mode = True
    structured_space = None

    def __init__(
        self, name: str, make_env: Callable[[int], GymEnv], num_envs: int, exact: bool
    ) -> None:
        """
        Args:
            name: The name in messages.
            make_env: Constructs the environment with a given index.
            num_envs: The number of environments.
            exact: Whether each environment has seeded global generators until `close`.
        """
        BatchedEnv.__init__(self, None, num_envs)
        self.name = name
        check_size(f"Instances of {name}", num_envs, MAX_GYMNASIUM_ENVS, "Lower num_envs.")
        with ExitStack() as stack:
            if exact:
                stack.enter_context(fork_global_rng(0))
            self.envs: list[GymEnv] = []
            for index in range(num_envs):
                if exact:
                    # Whatever a constructor samples, such as a maze, is the same in each instance.
                    seed_global_rng(0)
                self.envs.append(make_env(index))
                stack.callback(self.envs[-1].close)
                if exact:
                    _copy_class_spaces(self.envs[-1])
            self._read_spaces()
            if exact:
                reject_normalization_wrappers(self.envs[0], self.name)
            self._exit_stack = stack.pop_all()
        self.defines_success = False
        # The latest of each environment.
        self.infos: list[Info] = [{} for _ in range(num_envs)]
        self._chains = [list(iter_wrapper_chain(env)) for env in self.envs]
        self._mask_methods = [
            next((e.action_masks for e in chain if hasattr(type(e), "action_masks")), None)
            for chain in self._chains
        ]
        self.global_rng = PerEnvGlobalRng(num_envs) if exact else None
        packages = {type(layer).__module__.partition(".")[0] for layer in self._chains[0]}
        self._seeds_spaces = exact and not packages.issubset(_LIBRARY_PACKAGES)

    def _read_spaces(self) -> None:
        first, name = self.envs[0], self.name
        self.observation_space, self.action_space = first.observation_space, first.action_space
        if isinstance(self.observation_space, STRUCTURED):
            self.structured_space = self.observation_space
            self.observation_space = flatten_space(self.structured_space, f"{name}'s observations")
        check_supported(self.observation_space, f"{name}'s observations")
        check_supported(self.action_space, f"{name}'s actions")
        self._is_box = isinstance(first.observation_space, spaces.Box)

    def _start(self, ids: Ids, options: ResetOptions) -> Array:
        return self._call_start(ids, [None] * len(ids), options)

    def _call_start(self, ids: Ids, seeds: Seeds, options: ResetOptions) -> Array:
        rows, rng = [], self.global_rng
        for index, seed in zip(ids.tolist(), seeds, strict=True):
            env, env_options = self.envs[index], dict(options) or None
            if self._seeds_spaces and seed is not None:
                env.action_space.seed(seed)
                env.observation_space.seed(seed)
            if rng:
                rng.start_episode(index, seed)
            if rng and rng.swapped:
                result = rng.call(index, True, env.reset, seed=seed, options=env_options)
            else:
                result = env.reset(seed=seed, options=env_options)
            observation, self.infos[index] = result
            rows.append(observation)
        observations = self._stack_observations(rows)
        check_finite(observations, np.zeros(0), self.name)
        return observations

    def _call_advance(self, actions: Array, ids: Ids) -> Step:
        return self._advance(actions, ids)

    def _advance(self, actions: Array, ids: Ids) -> Step:
        indices, rng = ids.tolist(), self.global_rng
        # An environment may modify its action in place.
        pairs = zip(indices, actions.copy(), strict=True)
        if rng and rng.swapped:
            steps = [rng.call(k, False, self.envs[k].step, action) for k, action in pairs]
        else:
            steps = [self.envs[index].step(action) for index, action in pairs]
        if rng:
            rng.count_steps(len(steps))
        observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
        if len(infos) == self.num_envs:
            self.infos[:] = infos
        else:
            for index, info in zip(indices, infos, strict=True):
                self.infos[index] = info
        success = np.zeros(len(infos), bool)
        if any(infos) and any("is_success" in info for info in infos):
            self.defines_success = True
            flags = [info.get("is_success", 0) for info in infos]
            success = self._stack_scalars(flags, bool, "is_success")
        return Step(
            self._stack_observations(observations),
            self._stack_scalars(rewards, float, "reward")[:, np.newaxis],
            self._stack_scalars(terminated, bool, "terminated flag"),
            self._stack_scalars(truncated, bool, "truncated flag"),
            success,
        )

    def _stack_scalars(self, values: Sequence[Any], dtype: type, name: str) -> Array:
        """Stack `values`, each of which is a scalar or an array of one element."""
        try:
            column: Array = np.array(values, dtype)
            return column if column.ndim == 1 else column.reshape(len(values))
        except (TypeError, ValueError):
            for value in values:
                if np.size(value) != 1:
                    raise InputError(
                        f"{self.name} returned a {name} of shape {np.shape(value)}; expected one "
                        "number."
                    ) from None
            return np.array([np.asarray(value).item() for value in values], dtype)

    def _stack_observations(self, observations: Sequence[object]) -> Array:
        space = self.observation_space
        try:
            if self._is_box:
                batch = np.array(observations, space.dtype)
                if batch.shape[1:] == space.shape:
                    return batch
            if self.structured_space is not None:
                observations = [spaces.flatten(self.structured_space, o) for o in observations]
            return to_batch(observations, space)[0]
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{self.name}'s observation does not fit its space. {error}") from None

    def get_info_columns(self, ids: Ids) -> Mapping[str, Array]:
        return stack_infos([self.infos[index] for index in ids.tolist()])

    def get_info_scalars(self, ids: Ids) -> list[dict[str, float]]:
        return [extract_scalars(self.infos[index]) for index in ids.tolist()]

    def get_info_rows(self, ids: Ids) -> list[Info]:
        return [dict(self.infos[index]) for index in ids.tolist()]

    def get_action_masks(self, ids: Ids) -> Bools | None:
        if not (self._mask_methods[0] or any(self.infos)):
            return None
        masks = [self._get_action_mask(index) for index in ids.tolist()]
        template = next((mask for mask in masks if mask is not None), None)
        if template is None or isinstance(self.action_space, spaces.Box):
            return None
        rows = [np.ones_like(template) if mask is None else mask for mask in masks]
        return to_action_masks(rows, len(rows), self.action_space)

    def _get_action_mask(self, index: int) -> Array | None:
        mask, method = self.infos[index].get("action_mask"), self._mask_methods[index]
        if mask is None and method:
            mask = method()
        # Gymnasium's mask for a MultiDiscrete space is a tuple with an array for each dimension.
        return np.hstack(mask) if isinstance(mask, tuple) else mask

    def get_episode_returns(self, ids: Ids, reward_sums: Floats) -> Floats:
        pairs = zip(ids.tolist(), reward_sums.tolist(), strict=True)
        return np.array(
            [get_recorded_return(self.envs[k], self.infos[k], sum_) for k, sum_ in pairs]
        )

    def map_gym_envs[Result](
        self, env_indices: Sequence[int], function: Callable[[GymEnv], Result]
    ) -> list[Result]:
        if self.state_tracker:
            self.state_tracker.mark_accessed()
        return [function(self.envs[index]) for index in env_indices]

    def track_state(self) -> None:
        self.state_tracker = self.state_tracker or GymnasiumTracker(self, self._chains)

    def state_dict(self) -> StateDict:
        """Return {"envs": [...]}, with one independent state for each environment."""
        states = BatchedEnv.state_dict(self)["envs"]
        for state, info in zip(states, self.infos, strict=True):
            state["action_mask"] = info.get("action_mask")
            state["defines_success"] = self.defines_success
        return {"envs": states}

    def load_state_dict(self, state: StateDict) -> RestoreResult:
        if "envs" not in state:
            return RestoreResult(False, (f"the VectorEnv of {self.name}, which is no longer used",))
        result = BatchedEnv.load_state_dict(self, state)
        for index, env_state in enumerate(state["envs"]):
            self.defines_success |= env_state.get("defines_success", False)
            if (mask := env_state.get("action_mask")) is not None:
                self.infos[index] = self.infos[index] | {"action_mask": mask}
        return result

    def frame(self, env_index: int) -> Array:
        return np.asarray(self.envs[env_index].render())

    def close(self) -> None:
        self._exit_stack.close()


def _copy_class_spaces(env: GymEnv) -> None:
    """Give `env` its own spaces if they are class attributes, since each has a generator."""
    base_env = env.unwrapped
    for name in "observation_space", "action_space":
        space = getattr(type(base_env), name, None)
        if isinstance(space, spaces.Space) and name not in vars(base_env):
            vars(base_env)[name] = copy.deepcopy(space)
            vars(base_env)[name].seed(0)


def make_gymnasium_env(
    spec: EnvSpec, step_limit: int | None, kwargs: Mapping[str, Any], env_index: int
) -> GymEnv:
    # The instances are identical, so Gymnasium needs to check only the first.
    checker_options = {"disable_env_checker": True} if env_index else {}
    if is_vector_only(spec):
        spec, kwargs = make_single_env_spec(spec, step_limit, kwargs), {}
    try:
        return gym.make(spec, step_limit, **{**checker_options, **kwargs})
    except (TypeError, ValueError, KeyError, ImportError, gym.error.Error) as error:
        raise InputError(f"Cannot make {spec.id} with {dict(kwargs)}: {error}") from error


def stack_infos(rows: Sequence[Mapping[str, object]]) -> dict[str, Array]:
    """Stack the keys that all `rows` have, except those whose shapes differ."""
    columns = {}
    for name in (name for name in rows[0] if all(name in row for row in rows)):
        with suppress(ValueError):
            columns[name] = np.array([row[name] for row in rows])
    return columns


def extract_scalars(info: Mapping[str, object], prefix: str = "") -> dict[str, float]:
    """Return the numeric scalars of a nested `info`, by dotted key."""
    scalars: dict[str, float] = {}
    for key, value in info.items():
        if isinstance(value, Mapping):
            # The episode's return and length are logged separately.
            scalars |= {} if key == "episode" else extract_scalars(value, f"{prefix}{key}.")
        elif isinstance(value, int | float | np.generic | np.ndarray):
            array = np.asarray(value)
            if array.size == 1 and array.dtype.kind in "biuf":
                scalars[f"{prefix}{key}"] = float(array.item())
    return scalars


def reject_normalization_wrappers(env: GymEnv, name: str) -> None:
    classes = (cls for layer in iter_wrapper_chain(env) for cls in type(layer).__mro__)
    class_names = {cls.__name__ for cls in classes if cls.__module__.startswith("gymnasium.")}
    if used := {key: wrapper for key, wrapper in _NORMALIZERS.items() if wrapper in class_names}:
        raise InputError(
            f"{name} is wrapped in {' and '.join(used.values())}, whose statistics differ between "
            f"environments and are not stored with the policy. Remove that, and set "
            f"{' and '.join(used)} to true."
        )
