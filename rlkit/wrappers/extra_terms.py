"""Add reward terms and observations to a task with vectorized user functions."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Annotated

import numpy as np
import pydantic
from gymnasium import spaces
from numpy.typing import ArrayLike

from rlkit.arrays import Array, Floats, Ids
from rlkit.batched import BatchedEnv, Step
from rlkit.batched.action_selection import RandomController
from rlkit.batched.env import ResetOptions, Seeds
from rlkit.checkpoint.fallback import AttributeTracker
from rlkit.checkpoint.state_dict import RestoreResult, StateDict
from rlkit.errors import InputError, NumericalError, format_suggestion
from rlkit.importing import Names, convert_to_input_error, import_object
from rlkit.rng import PerEnvGlobalRng
from rlkit.settings import Settings
from rlkit.spaces import flatten_space, is_pixel_space
from rlkit.wrappers.base import BatchedEnvWrapper

# Small, and unlikely to equal a column count, so that a transposed result is detected.
_TRIAL_NUM_ENVS = 5


class RewardTerm(Settings):
    function: str
    weight: float = 1.0


def _parse_term(value: object) -> object:
    return {"function": value} if isinstance(value, str) else value


def _serialize_term(term: RewardTerm, serialize: Callable[[RewardTerm], object]) -> object:
    return term.function if term.weight == 1 else serialize(term)


_Term = Annotated[
    RewardTerm, pydantic.BeforeValidator(_parse_term), pydantic.WrapSerializer(_serialize_term)
]


class ExtraTermsSettings(Settings):
    extra_rewards: dict[str, _Term] | None = None
    extra_observations: Names | None = None

    def build_env(
        self, make_task: Callable[[int], BatchedEnv], num_envs: int, exact: bool = False
    ) -> BatchedEnv:
        """Return the task with these terms. A trial step validates them and finds their widths."""
        if not (self.extra_rewards or self.extra_observations):
            return make_task(num_envs)
        with closing(make_task(_TRIAL_NUM_ENVS)) as task:
            trial = ExtraTermsWrapper(task, self, None, exact)
            trial.reset(trial.all_ids, range(_TRIAL_NUM_ENVS))
            trial.step(RandomController(task).act(trial.all_ids), trial.all_ids)
        return ExtraTermsWrapper(make_task(num_envs), self, trial.widths, exact)


class _LazyInfo(Mapping[str, Array]):
    """The `info` argument of the user's functions. The task's own is computed on first use."""

    def __init__(
        self, task: BatchedEnv, ids: Ids, extras: dict[str, Array], columns: Mapping[str, int]
    ) -> None:
        self._task, self._ids, self.extras, self._columns = task, ids, extras, columns

    @cached_property
    def _task_info(self) -> Mapping[str, Array]:
        return self._task.get_info_columns(self._ids)

    def __getitem__(self, name: str) -> Array:
        if name in self._columns:
            return self.extras["observation"][:, self._columns[name]]
        if name in self._task_info:
            return self._task_info[name]
        if name in self.extras:
            return self.extras[name]
        raise _UnknownKeyError(
            f"{self._task.name}'s info has no key '{name}'. {format_suggestion(name, self)}"
        )

    def __iter__(self) -> Iterator[str]:
        return iter({**self._task_info, **self.extras, **self._columns})

    def __len__(self) -> int:
        return len(list(iter(self)))


class _UnknownKeyError(InputError, KeyError):
    """Also a `KeyError`, so that `get` and `in` work."""

    def __str__(self) -> str:
        return str(self.args[0])


class _TermFunction:
    """A user's function, with the recipe key that errors name."""

    def __init__(self, key: str, name: str, weight: float = 1.0) -> None:
        self.key, self.function, self.weight = key, import_object(name, key), weight

    def compute(self, arguments: Sequence[object], row_count: int, width: int | None) -> Array:
        """Return the function's result as (`row_count`, `width`). None accepts any width."""
        try:
            result = self.function(*arguments)
        except TypeError:
            with convert_to_input_error(self.key):
                inspect.signature(self.function).bind(*arguments)
            raise
        values = np.asarray(result)
        if values.ndim == 1:
            values = values[:, np.newaxis]
        if (
            values.ndim != 2
            or values.shape != (row_count, width or values.shape[1])
            or values.dtype.kind not in "biuf"
        ):
            expected = f"({row_count},)" if width == 1 else f"({row_count}, {width or 'columns'})"
            actual = "None" if result is None else f"{values.dtype} of shape {np.shape(result)}"
            raise InputError(
                f"{self.key} should return numbers with a row for each environment, of shape "
                f"{expected}. It returned {actual}."
            )
        if not math.isfinite(values.sum()):
            raise NumericalError(f"{self.key} returned a NaN or infinite value.")
        return values


class ExtraTermsWrapper(BatchedEnvWrapper):
    def __init__(
        self,
        task: BatchedEnv,
        settings: ExtraTermsSettings,
        widths: Sequence[int] | None,
        exact: bool,
    ) -> None:
        """
        Args:
            task: The wrapped batch.
            settings: The names of the functions.
            widths: Each observation function's column count. With None, `reset` sets it.
            exact: Whether the functions get private global generators.
        """
        super().__init__(task)
        self.global_rng = PerEnvGlobalRng(1) if exact else None
        self.widths, terms = widths, settings.extra_rewards or {}
        for name in terms.keys() & task.reward_names:
            raise InputError(f"env.extra_rewards.{name}: {task.name} has a term of that name.")
        self.reward_names = (*task.reward_names, *terms)
        self._rewards = [
            _TermFunction(f"env.extra_rewards.{name}", term.function, term.weight)
            for name, term in terms.items()
        ]
        self._observers = [
            _TermFunction(f"env.extra_observations: {name}", name)
            for name in settings.extra_observations or ()
        ]
        self._columns = {name: index for index, name in enumerate(task.observation_names)}
        shape = task.num_envs, *(task.action_space.shape or ())
        self._previous_actions = np.zeros(shape, task.action_space.dtype)
        # The sum of the extra terms in each current episode.
        self._extra_returns = np.zeros(task.num_envs)
        # A function may be a callable object or a closure, with state of its own.
        self._function_tracker: AttributeTracker | None = None
        if self._observers:
            self._extend_observation_space()

    def _extend_observation_space(self) -> None:
        task = self.task
        if task.structured_space is not None or is_pixel_space(task.observation_space):
            raise InputError(
                f"env.extra_observations needs a flat observation, but {task.name}'s is an image, "
                "a Dict or a Tuple. Use env.wrappers."
            )
        flat = flatten_space(task.observation_space, task.name)
        bounds = np.full(sum(self.widths or ()), np.inf, "f4")
        self.observation_space = spaces.Box(np.r_[flat.low, -bounds], np.r_[flat.high, bounds])
        self.observation_names, self.state_masks = (), None

    def reset(
        self, ids: Ids, seeds: Seeds | None = None, options: ResetOptions | None = None
    ) -> Array:
        observations = super().reset(ids, seeds, options)
        self._previous_actions[ids] = self._extra_returns[ids] = 0
        if self.global_rng and seeds and seeds[0] is not None:
            self.global_rng.start_episode(0, seeds[0])
            self.global_rng.call(0, True, lambda: None)
        return self._extend_observations(self._make_info(ids, observations), observations)

    def step(self, actions: ArrayLike, ids: Ids) -> Step:
        actions = np.asarray(actions)
        observations, terms, terminated, truncated, success = self._interceptor.step(actions, ids)
        actions = _make_read_only(actions)
        rows = slice(None) if len(ids) == len(self._extra_returns) else ids
        info = self._make_info(ids, observations, terminated=terminated, success=success)
        if self._rewards:
            task_terms, terms = terms, np.empty((len(ids), len(self.reward_names)))
            terms[:, : task_terms.shape[1]] = task_terms
            for column, reward in enumerate(self._rewards, task_terms.shape[1]):
                values = reward.weight * self._compute(reward, (actions, info), len(ids), 1)[:, 0]
                terms[:, column] = values
                self._extra_returns[rows] += values
        self._previous_actions[rows] = info.extras["previous_action"] = actions
        observations = self._extend_observations(info, observations)
        if self.global_rng:
            self.global_rng.count_steps(len(ids))
        return Step(observations, terms, terminated, truncated, success)

    def _compute(
        self, term: _TermFunction, arguments: Sequence[object], row_count: int, width: int | None
    ) -> Array:
        if self.global_rng and self.global_rng.swapped:
            return self.global_rng.call(0, False, term.compute, arguments, row_count, width)
        return term.compute(arguments, row_count, width)

    def _make_info(self, ids: Ids, observations: Array, **extras: Array) -> _LazyInfo:
        extras["observation"] = _make_read_only(observations)
        extras["previous_action"] = self._previous_actions.take(ids, 0)
        return _LazyInfo(self.task, ids, extras, self._columns)

    def _extend_observations(self, info: _LazyInfo, observations: Array) -> Array:
        if not self._observers:
            return observations
        space, count = self.task.observation_space, len(observations)
        if not isinstance(space, spaces.Box):
            observations = np.array([spaces.flatten(space, each) for each in observations])
        columns = [
            self._compute(observer, (info,), count, self.widths[index] if self.widths else None)
            for index, observer in enumerate(self._observers)
        ]
        self.widths = self.widths or [each.shape[1] for each in columns]
        return np.concatenate([observations.reshape(count, -1), *columns], 1, dtype=np.float32)

    def get_episode_returns(self, ids: Ids, reward_sums: Floats) -> Floats:
        """Add the extra terms to any return that was recorded beneath the task's wrappers."""
        defaults = reward_sums * np.nan
        if (recorded := self.task.get_episode_returns(ids, defaults)) is defaults:
            return reward_sums
        return np.where(np.isnan(recorded), reward_sums, recorded + self._extra_returns[ids])

    def describe_interface(self) -> dict[str, object]:
        return {} if self._observers else self.task.describe_interface()

    def track_state(self) -> None:
        super().track_state()
        functions = (each.function for each in (*self._rewards, *self._observers))
        self._function_tracker = self._function_tracker or AttributeTracker(*functions)

    def state_dict(self) -> StateDict:
        task_state = super().state_dict()
        assert self._function_tracker
        state = {
            "previous_actions": self._previous_actions.copy(),
            "returns": self._extra_returns.copy(),
            "functions": self._function_tracker.state_dict(),
            "global_rng": self.global_rng and self.global_rng.state_dicts(),
        }
        return {**task_state, "extra_terms": state}

    def load_state_dict(self, state: StateDict) -> RestoreResult:
        result = super().load_state_dict(state)
        # A migration's state has no such key. It replays the episodes through this wrapper.
        if "extra_terms" not in state:
            return result
        state = state["extra_terms"]
        self._previous_actions[:] = state["previous_actions"]
        self._extra_returns[:] = state["returns"]
        if self.global_rng:
            self.global_rng.load_state_dicts(state["global_rng"])
        assert self._function_tracker
        unrestored = self._function_tracker.load_state_dict(state["functions"])
        return result._replace(unrestored=(*result.unrestored, *unrestored))


def _make_read_only(array: Array) -> Array:
    """Return a view through which a user's function cannot modify the agent's training data."""
    view = array.view()
    view.flags.writeable = False
    return view
