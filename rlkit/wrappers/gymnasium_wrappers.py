"""Apply Gymnasium wrappers to each environment of a batched task."""

from collections.abc import Callable, Mapping

import gymnasium as gym
import numpy as np

from rlkit.adapters.from_gymnasium.monitoring import iter_wrapper_chain
from rlkit.adapters.from_gymnasium.sync import GymnasiumBatchedEnv
from rlkit.adapters.to_gymnasium import SingleEnvView
from rlkit.arrays import Array, Ids
from rlkit.batched import BatchedEnv, Step
from rlkit.batched.env import GymEnv, ResetOptions, Seeds
from rlkit.checkpoint.environment import GymnasiumTracker
from rlkit.checkpoint.state_dict import RestoreResult, StateDict
from rlkit.wrappers.base import BatchedEnvWrapper

# The `step` implementations that call the inner `step` exactly once, with the same action.
_PASS_THROUGH_STEPS = {
    gym.Wrapper.step,
    gym.ObservationWrapper.step,
    gym.RewardWrapper.step,
    gym.wrappers.TimeLimit.step,
    gym.wrappers.RecordEpisodeStatistics.step,
    gym.wrappers.FrameStackObservation.step,
    gym.wrappers.TimeAwareObservation.step,
}


def _detach_action_transforms(envs: list[GymEnv]) -> list[list[Callable[[Array], Array]]]:
    """Disable and return each environment's action transforms, to apply before a batched step.

    Return an empty list if any wrapper may step the task in another way.
    """
    action_wrappers = []
    for *wrappers, base_env in map(iter_wrapper_chain, envs):
        others = [each for each in wrappers if type(each).step not in _PASS_THROUGH_STEPS]
        # A user's `action` may use a global generator, which only its environment's step swaps in.
        if not isinstance(base_env, SingleEnvView) or any(
            type(each).step is not gym.ActionWrapper.step
            or not type(each).__module__.startswith("gymnasium.")
            for each in others
        ):
            return []
        action_wrappers.append(others)
    transforms = [[each.action for each in wrappers] for wrappers in action_wrappers]
    for wrappers in action_wrappers:
        for wrapper in wrappers:
            wrapper.action = lambda action: action
    return transforms


class GymnasiumWrappedEnv(GymnasiumBatchedEnv, BatchedEnvWrapper):
    """Steps as a batch of Gymnasium environments, and delegates everything else to `task`."""

    reset, step = BatchedEnv.reset, BatchedEnv.step
    # The wrappers may change the observations and the reward.
    reward_names, observation_names = BatchedEnv.reward_names, BatchedEnv.observation_names
    state_masks, describe_interface = None, BatchedEnv.describe_interface

    def __init__(self, task: BatchedEnv, wrap: Callable[[GymEnv], GymEnv], exact: bool) -> None:
        BatchedEnvWrapper.__init__(self, task)
        render_mode = next(iter(task.render_modes), None)
        self._views = [
            SingleEnvView(task, index, render_mode, self._interceptor)
            for index in range(task.num_envs)
        ]
        super().__init__(task.name, lambda index: wrap(self._views[index]), task.num_envs, exact)
        self.settings = task.settings
        self.needs_render_mode = task.needs_render_mode  # type: ignore[misc]
        self.max_episode_steps, self.defines_success = task.max_episode_steps, task.defines_success
        self._action_transforms = _detach_action_transforms(self.envs)

    def _call_start(self, ids: Ids, seeds: Seeds, options: ResetOptions) -> Array:
        self._mark_task_accessed()
        observations = super()._call_start(ids, seeds, options)
        self._mark_task_accessed()
        return observations

    def _mark_task_accessed(self) -> None:
        """Wrappers sample from the task's generators, which its action log does not record."""
        if self.task.state_tracker:
            self.task.state_tracker.mark_accessed()

    def _advance(self, actions: Array, ids: Ids) -> Step:
        if self._action_transforms:
            self._step_task(actions, ids)
        return super()._advance(actions, ids)

    def _step_task(self, actions: Array, ids: Ids) -> None:
        """Step all of `ids` at once, and leave each result for its view's `step`."""
        indices, rows = ids.tolist(), list(actions)
        for row, index in enumerate(indices):
            for transform in self._action_transforms[index]:
                rows[row] = transform(rows[row])
        step = self._interceptor.step(np.array(rows), ids)
        columns = step.rewards.tolist(), step.terminated.tolist(), step.truncated.tolist()
        results = zip(step.observations, *columns, self.task.get_step_infos(step, ids), strict=True)
        for index, result in zip(indices, results, strict=True):
            self._views[index].pending_result = result

    def get_info_columns(self, ids: Ids) -> Mapping[str, Array]:
        return {**super().get_info_columns(ids), **self.task.info(ids)}

    def frame(self, env_index: int) -> Array:
        return self.task.frame(env_index)

    def track_state(self) -> None:
        self.task.track_state()
        self.state_tracker = self.state_tracker or GymnasiumTracker(self, self._chains, self.task)

    def state_dict(self) -> StateDict:
        return {**super().state_dict(), "task": BatchedEnvWrapper.state_dict(self)}

    def load_state_dict(self, state: StateDict) -> RestoreResult:
        results = [super().load_state_dict(state)]
        if "task" in state:
            results.append(BatchedEnvWrapper.load_state_dict(self, state["task"]))
            for view in self._views:
                view.share_generator()
        return RestoreResult.merge(results)

    def close(self) -> None:
        super().close()
        self.task.close()
