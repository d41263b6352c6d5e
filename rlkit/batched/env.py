"""`BatchedEnv`: the stepping interface of every task."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.batched.evaluation import Evaluator, ScenarioSource
from rlkit.batched.rendering import Renderer
from rlkit.checkpoint.state_dict import RestoreResult, StateDict
from rlkit.episodes import Actor, Controller, Episode
from rlkit.errors import InputError
from rlkit.jit.reductions import are_indices_valid, count_steps, sum_rows
from rlkit.rng import PerEnvGlobalRng, fork_global_rng
from rlkit.settings import Settings
from rlkit.spaces import check_finite, to_action_masks

MAX_NUM_ENVS = 65_536
# Imported on first use, like a registry entry, so that stepping does not depend on checkpointing.
_TRACKER_FACTORY = "rlkit.checkpoint.environment:create_task_tracker"

type ControllerFactory = Callable[[Any, np.random.Generator], Actor | Controller]
type GymEnv = gym.Env[Any, Any]
type Info = dict[str, Any]
type ResetOptions = Mapping[str, Any]
type Seeds = Sequence[int | None]
type Space = spaces.Space[Any]


def make_system_exit_error(name: str) -> RuntimeError:
    """Return the error that replaces an environment's `SystemExit`, which may have status 0."""
    return RuntimeError(f"{name} called sys.exit.")


class Step(NamedTuple):
    """The result of a step, with a row for each stepped environment. The caller owns the arrays."""

    observations: Array
    reward_terms: Floats
    terminated: Bools
    truncated: Bools
    success: Bools

    @property
    def rewards(self) -> Floats:
        totals = np.empty(len(self.reward_terms))
        sum_rows(self.reward_terms, totals)
        return totals


class StateTracker(Protocol):
    """Observes a batch's resets and steps, to implement its `state_dict`."""

    def record_reset(self, ids: Ids, seeds: Seeds, options: ResetOptions) -> None: ...

    def record_start(self, ids: Ids, observations: Array) -> None: ...

    def record_step(self, actions: Array, ids: Ids, step: Step) -> None: ...

    def mark_accessed(self) -> None: ...

    def restart_log(self) -> None: ...

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> RestoreResult: ...


class BatchedEnv(ABC):
    """A batch of environments that never reset automatically.

    `ids` always lists environment indices in increasing order. Each environment has its own
    generator, so its episodes depend only on its seed and actions.
    """

    settings_type: ClassVar[type[Settings]] = Settings
    evaluator_type: ClassVar[type[Evaluator[Any]]] = Evaluator
    renderer_type: ClassVar[type[Renderer[Any]]] = Renderer
    # Each factory takes the environment and a random generator.
    controllers: ClassVar[Mapping[str, ControllerFactory]] = {}
    # The name of the controller that records the default demonstrations.
    demonstrator: ClassVar[str | None] = None
    # The typical magnitude of one step's reward. Auxiliary rewards are scaled to it.
    step_reward_scale: ClassVar[float | None] = None
    render_modes: ClassVar[tuple[str, ...]] = ()
    # Whether `frame` works only if the environment was constructed with a `render_mode`.
    needs_render_mode: ClassVar[bool] = False
    # The settings that a trained policy depends on. A run initialized from it inherits them.
    policy_settings: ClassVar[tuple[str, ...]] = ()
    # Whether a built-in task's `info` may contain scalars to log.
    logs_info: ClassVar[bool] = True

    observation_space: Space
    action_space: Space
    # The Dict or Tuple space that `observation_space` flattens, if there is one.
    structured_space: Space | None = None
    # The name of each element of a flat observation, if the task defines them.
    observation_names: tuple[str, ...] = ()
    reward_names: tuple[str, ...] = ("task",)
    step_seconds = 1.0
    defines_success = True
    # Whether training seeds must fit in 32 bits, as some libraries require.
    needs_32bit_seeds = False
    # The valid actions of each state, if a Discrete observation determines them.
    state_masks: Bools | None = None
    # False for each environment whose latest step was only an autoreset. None if there is none.
    valid_mask: Bools | None = None

    # Whether `step` rejects NaN and infinite outputs, before a learner can store them.
    checks_finite = False
    # The private global generators of an environment that must be reproducible.
    global_rng: PerEnvGlobalRng | None = None
    state_tracker: StateTracker | None = None

    def __init__(self, settings: Any, num_envs: int, threads: int = 1) -> None:
        """
        Args:
            settings: A validated instance of `settings_type`.
            num_envs: The number of environments.
            threads: The number of threads on which the task may step them.
        """
        if not 1 <= num_envs <= MAX_NUM_ENVS:
            raise InputError(f"num_envs = {num_envs}: should be from 1 to {MAX_NUM_ENVS:,}.")
        self.settings = settings
        self.num_envs = num_envs
        self.threads = threads
        self.all_ids: Ids = np.arange(num_envs)
        self.max_episode_steps: int | None = None
        self.elapsed_steps = np.zeros(num_envs, np.int64)
        self.generators: dict[int, np.random.Generator] = {}
        self.name = type(self).__name__
        self._has_masks: bool | None = None

    def reset(
        self, ids: Ids, seeds: Seeds | None = None, options: ResetOptions | None = None
    ) -> Array:
        """Start new episodes. An environment with no seed continues with its generator."""
        if seeds is None:
            seeds = [None] * len(ids)
        elif len(seeds) != len(ids):
            raise InputError(f"Got {len(seeds)} seeds for {len(ids)} environments.")
        for index, seed in zip(ids.tolist(), seeds, strict=True):
            if seed is not None or index not in self.generators:
                self.generators[index] = np.random.default_rng(seed)
        self.elapsed_steps[ids] = 0
        if tracker := self.state_tracker:
            tracker.record_reset(ids, seeds, options or {})
        try:
            observations = self._call_start(ids, seeds, options or {})
        except SystemExit as error:
            raise make_system_exit_error(self.name) from error
        if tracker:
            tracker.record_start(ids, observations)
        return observations

    def step(self, actions: ArrayLike, ids: Ids) -> Step:
        """Step the environments in `ids`. `actions` has shape (len(ids), *action_space.shape)."""
        actions = np.asarray(actions)
        if actions.shape != (len(ids), *(self.action_space.shape or ())):
            raise InputError(
                f"Expected {len(ids)} action(s) of shape {self.action_space.shape}, "
                f"but got an array of shape {actions.shape}."
            )
        if not self.generators:
            raise InputError("Call reset() before step().")
        try:
            step = self._call_advance(actions, ids)
        except SystemExit as error:
            raise make_system_exit_error(self.name) from error
        count_steps(self.elapsed_steps, ids, self.max_episode_steps or sys.maxsize, step.truncated)
        if self.checks_finite:
            check_finite(step.observations, step.reward_terms, self.name)
        if self.state_tracker:
            self.state_tracker.record_step(actions, ids, step)
        return step

    def _call_start(self, ids: Ids, seeds: Seeds, options: ResetOptions) -> Array:
        """Call `_start`, with the global generators seeded for this reset if they are private."""
        if (rng := self.global_rng) and len(ids):
            rng.start_episode(0, seeds[0])
            if rng.swapped:
                return rng.call(0, True, self._start, ids, options)
        return self._start(ids, options)

    def _call_advance(self, actions: Array, ids: Ids) -> Step:
        if not (rng := self.global_rng):
            return self._advance(actions, ids)
        # A user's task may modify the actions in place, and the tracker logs them afterwards.
        actions = actions.copy()
        step = (
            rng.call(0, False, self._advance, actions, ids)
            if rng.swapped
            else self._advance(actions, ids)
        )
        rng.count_steps(len(ids))
        return step

    @abstractmethod
    def _start(self, ids: Ids, options: ResetOptions) -> Array:
        """Sample each initial state from `self.generators[index]`, and return the observations."""

    @abstractmethod
    def _advance(self, actions: Array, ids: Ids) -> Step:
        """Take one step in each environment of `ids`. The caller applies the step limit."""

    def _validate_discrete_actions(self, actions: Array) -> Array:
        """Return `actions` as int64 indices. Compiled kernels do not check bounds."""
        count = self.action_space.n  # type: ignore[attr-defined]
        if actions.dtype.kind in "iu" and are_indices_valid(
            indices := actions.astype(np.int64), count
        ):
            return indices
        raise InputError(
            f"Invalid actions {actions}; expected integers with 0 <= action < {count}."
        )

    def get_action_masks(self, ids: Ids) -> Bools | None:
        """Return `info["action_mask"]`, or None if the task has no such key."""
        if self._has_masks is None:
            self._has_masks = "action_mask" in self.info(ids)
        if not self._has_masks:
            return None
        return to_action_masks(self.info(ids)["action_mask"], len(ids), self.action_space)

    def info(self, ids: Ids) -> dict[str, Array]:
        """Return diagnostics of the current state, with a row for each environment in `ids`."""
        return {}

    def get_info_columns(self, ids: Ids) -> Mapping[str, Array]:
        """Return `info`, with any keys that a Gymnasium environment or wrapper adds."""
        return self.info(ids)

    def get_info_scalars(self, ids: Ids) -> list[dict[str, float]]:
        """Return the scalar entries of `info` for each environment."""
        if not ((self.logs_info or not is_builtin_task(type(self))) and (info := self.info(ids))):
            return [{}] * len(ids)
        arrays = ((name, np.asarray(column)) for name, column in info.items())
        columns = [(key, c.tolist()) for key, c in arrays if c.ndim == 1 and c.dtype.kind in "biuf"]
        return [{name: column[row] for name, column in columns} for row in range(len(ids))]

    def get_info_rows(self, ids: Ids) -> list[Info]:
        """Return `info` as a new dict for each environment."""
        rows: list[Info] = [{} for _ in range(len(ids))]
        for name, column in self.info(ids).items():
            for row, value in zip(rows, column, strict=True):
                row[name] = value
        return rows

    def get_step_infos(self, step: Step, ids: Ids) -> list[Info]:
        """Return `get_info_rows(ids)`, with `is_success` if the task defines success."""
        rows = self.get_info_rows(ids)
        if self.defines_success:
            for row, success in zip(rows, step.success.tolist(), strict=True):
                row["is_success"] = success
        return rows

    def map_gym_envs[Result](
        self, env_indices: Sequence[int], function: Callable[[GymEnv], Result]
    ) -> list[Result] | None:
        """Apply `function` to each Gymnasium environment. Return None if the batch has none."""
        return None

    def get_episode_returns(self, ids: Ids, reward_sums: Floats) -> Floats:
        """Return the returns to report for the episodes that just ended with `reward_sums`."""
        return reward_sums

    def judge(self, env_index: int, episode: Episode, /) -> object:
        """Return the task's result for the episode that this environment just finished."""
        return None

    def measure(
        self, ids: Ids, success: Bools, step_on: Callable[[Ids], Step]
    ) -> dict[str, Floats]:
        """Return metrics of the episodes that just ended, for evaluation to average.

        NaN excludes an episode. The environments are reset afterwards, so this may continue them:
        `step_on(ids)` takes one more step with the evaluated actor.
        """
        return {}

    def frame(self, env_index: int, /) -> Array:
        """Return an RGB image. Tasks that list `rgb_array` in `render_modes` override this."""
        raise InputError(f"{self.name} does not render frames. Write a .png figure instead.")

    def describe_interface(self) -> dict[str, object]:
        """Return the description of observations and actions that an exported policy includes."""
        names = [{"name": name} for name in self.observation_names]
        return {"step_seconds": self.step_seconds, "inputs": names} if names else {}

    @property
    def evaluator(self) -> Evaluator[Any]:
        return self.evaluator_type(self)

    @property
    def renderer(self) -> Renderer[Any]:
        return self.renderer_type(self)

    @property
    def scenario_source(self) -> ScenarioSource[Any] | None:
        return None

    @property
    def unwrapped(self) -> "BatchedEnv":
        return self

    @classmethod
    def get_legacy_settings(
        cls, stored_format: int, trained_on: Mapping[str, Any]
    ) -> dict[str, object]:
        """Return the values that newer settings implicitly had in a run of `stored_format`."""
        return {}

    def track_state(self) -> None:
        """Start recording what `state_dict` needs. Call this before the first reset."""
        self.state_tracker = self.state_tracker or resolve_name(_TRACKER_FACTORY)(self)

    def state_dict(self) -> StateDict:
        """Return the state of all environments. By default, it is attributes and logged actions."""
        if not self.state_tracker:
            raise InputError("state_dict() requires a call to track_state() before reset().")
        return self.state_tracker.state_dict()

    def load_state_dict(self, state: StateDict) -> RestoreResult:
        """Load the result of `state_dict` into a newly constructed environment."""
        self.track_state()
        assert self.state_tracker
        return self.state_tracker.load_state_dict(state)

    def close(self) -> None:  # noqa: B027 (most tasks hold no resources)
        pass


def is_builtin_task(cls: type[BatchedEnv]) -> bool:
    return cls.__module__.startswith("rlkit.")


def build_with_isolated_rng(build: Callable[[], BatchedEnv]) -> BatchedEnv:
    """Call `build`. A user's task then has seeded global generators until it is closed."""
    with ExitStack() as stack:
        stack.enter_context(fork_global_rng(0))
        env = build()
        if not is_builtin_task(type(env)):
            env.global_rng = PerEnvGlobalRng(1)
            stack.callback(env.close)
            # A subclass's `close` need not call the base class's.
            env.close = stack.pop_all().close  # type: ignore[method-assign]
    return env
