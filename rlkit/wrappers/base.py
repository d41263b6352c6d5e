"""`BatchedEnvWrapper`: a `BatchedEnv` that delegates to another."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlkit.arrays import Array, Ids
from rlkit.batched import BatchedEnv, Evaluator, Renderer, Step
from rlkit.batched.env import ResetOptions, Seeds, StateTracker
from rlkit.checkpoint.environment import get_env_state, load_env_state
from rlkit.checkpoint.state_dict import RestoreResult, StateDict
from rlkit.rng import PerEnvGlobalRng
from rlkit.wrappers.evaluation import StepInterceptor, WrapperEvaluator, WrapperRenderer


class _Delegated:
    """A member of the wrapped task. An instance attribute or a subclass overrides it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: "BatchedEnvWrapper | None", cls: type) -> object:
        return getattr(wrapper.task if wrapper else BatchedEnv, self._name)


def _delegate_inherited_members[Class: type](cls: Class) -> Class:
    """Make the public members that `cls` inherits from `BatchedEnv` resolve to those of `task`."""
    for name in vars(BatchedEnv).keys() - vars(cls).keys():
        if not name.startswith("_"):
            setattr(cls, name, _Delegated(name))
    return cls


@_delegate_inherited_members
class BatchedEnvWrapper(BatchedEnv):
    """Every attribute and method is `task`'s, unless a subclass defines it.

    The task's controllers, metrics and figures use the observations beneath the wrapper.
    """

    # A tracker and private generators belong to one layer, and the infos use this layer's rows.
    state_tracker: StateTracker | None = None
    global_rng: PerEnvGlobalRng | None = None
    get_step_infos = BatchedEnv.get_step_infos

    def __init__(self, task: BatchedEnv) -> None:
        self.task, self._interceptor = task, StepInterceptor(task)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "task":
            raise AttributeError(name)
        return getattr(self.task, name)

    def reset(
        self, ids: Ids, seeds: Seeds | None = None, options: ResetOptions | None = None
    ) -> Array:
        return self._interceptor.reset(ids, seeds, options)

    def step(self, actions: ArrayLike, ids: Ids) -> Step:
        return self._interceptor.step(np.asarray(actions), ids)

    def _start(self, ids: Ids, options: ResetOptions) -> Array:
        return self.reset(ids, None, options)

    def _advance(self, actions: Array, ids: Ids) -> Step:
        return self.step(actions, ids)

    @property
    def evaluator(self) -> Evaluator[BatchedEnv]:
        return WrapperEvaluator(self, self._interceptor)

    @property
    def renderer(self) -> Renderer[BatchedEnv]:
        return WrapperRenderer(self, self.task)

    def track_state(self) -> None:
        self.task.checks_finite = True
        self.task.track_state()

    def state_dict(self) -> StateDict:
        return get_env_state(self.task)

    def load_state_dict(self, state: StateDict) -> RestoreResult:
        self.track_state()
        return load_env_state(self.task, state)
