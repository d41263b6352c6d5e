"""Evaluate, render and control a wrapped task with the observations beneath its wrapper."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from rlkit.arrays import Array, Ids
from rlkit.batched import BatchedEnv, Evaluator, Renderer, Step
from rlkit.batched.action_selection import ActionSelector, RandomController, make_action_selector
from rlkit.batched.env import ResetOptions, Seeds
from rlkit.batched.rendering import Teleoperator, Video
from rlkit.episodes import Actor, Controller, Episode, EpisodeRecorder
from rlkit.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class StepInterceptor:
    """Forwards a wrapper's calls to `task`, and records them for evaluation and controllers."""

    def __init__(self, task: BatchedEnv) -> None:
        self.task = task
        # Recorded only after `track_observations`.
        self.observations: Array | None = None
        self.recorder: EpisodeRecorder | None = None
        # A controller's actions by environment index. They replace the wrapper's.
        self.action_overrides: dict[int, Array] = {}

    def track_observations(self) -> Array:
        """Return an array that holds the task's latest observations from now on."""
        if self.observations is None:
            space = self.task.observation_space
            self.observations = np.zeros((self.task.num_envs, *(space.shape or ())), space.dtype)
        return self.observations

    def reset(self, ids: Ids, seeds: Seeds | None, options: ResetOptions | None) -> Array:
        observations = self.task.reset(ids, seeds, options)
        if self.observations is not None:
            self.observations[ids] = observations
        if self.recorder:
            self.recorder.discard_rows(ids)
            self.recorder.add_rows(ids, observations=observations.copy(), **self.task.info(ids))
        return observations

    def step(self, actions: Array, ids: Ids) -> Step:
        if self.action_overrides:
            actions = np.array(list(map(self.action_overrides.get, ids.tolist(), actions)))
        step = self.task.step(actions, ids)
        if self.observations is not None:
            self.observations[ids] = step.observations
        if self.recorder:
            columns = {"observations": step.observations.copy(), "rewards": step.rewards}
            self.recorder.add_rows(ids, actions=actions, **columns, **self.task.info(ids))
        return step


class WrapperEvaluator(Evaluator[BatchedEnv]):
    def __init__(self, env: BatchedEnv, interceptor: StepInterceptor) -> None:
        super().__init__(env)
        self._inner, self._interceptor = interceptor.task.evaluator, interceptor
        self.records_episodes = self._inner.records_episodes

    def start_batch(self, record: bool) -> None:
        self._interceptor.recorder = EpisodeRecorder() if record else None
        self._inner.start_batch(record)

    def attach_episode_results(self, episodes: Sequence[Episode]) -> list[Episode]:
        recorder, self._interceptor.recorder = self._interceptor.recorder, None
        assert recorder
        flags = [(each.terminated, each.success) for each in episodes]
        unwrapped = self._inner.attach_episode_results(recorder.build_episodes(flags))
        pairs = zip(episodes, unwrapped, strict=True)
        return [replace(outer, verdict=inner.verdict, unwrapped=inner) for outer, inner in pairs]

    def summarize_results(self, results: Sequence[object]) -> dict[str, float]:
        return self._inner.summarize_results(results)

    def build_controller(self, factory: Callable[[BatchedEnv], Actor | Controller]) -> Controller:
        return _WrappedController(
            self.env, self._interceptor, self._inner.build_controller(factory)
        )


class WrapperRenderer(Renderer[BatchedEnv]):
    def __init__(self, env: BatchedEnv, task: BatchedEnv) -> None:
        super().__init__(env)
        self._inner = task.renderer
        self.grid_size = self._inner.grid_size

    def tabulate_episode(self, episode: Episode) -> dict[str, Array]:
        return self._inner.tabulate_episode(_get_unwrapped(episode))

    def plot_episode(self, episode: Episode) -> "Figure":
        return self._inner.plot_episode(_get_unwrapped(episode))

    def plot_episode_grid(self, episodes: Sequence[Episode]) -> "Figure":
        return self._inner.plot_episode_grid([_get_unwrapped(episode) for episode in episodes])

    def render_video(self, episode: Episode, seed: int) -> Video:
        return self._inner.render_video(_get_unwrapped(episode), seed)

    def open_teleoperation(self) -> AbstractContextManager[Teleoperator]:
        if self.env.action_space != self._inner.env.action_space:
            raise InputError("--human is not supported with wrappers that change the action space.")
        return self._inner.open_teleoperation()


def _get_unwrapped(episode: Episode) -> Episode:
    assert episode.unwrapped
    return episode.unwrapped


class _WrappedController:
    """Runs a task's controller. Its actions bypass the wrapper if the action spaces differ."""

    def __init__(
        self, wrapper: BatchedEnv, interceptor: StepInterceptor, actor: Actor | Controller
    ) -> None:
        self._wrapper, self._interceptor, self._actor = wrapper, interceptor, actor
        self._observations = interceptor.track_observations()
        self._select_actions: ActionSelector | None = None
        self._placeholder = RandomController(wrapper)

    def act(self, ids: Ids, deterministic: bool = True) -> Array:
        wrapper, task = self._wrapper, self._interceptor.task
        if self._select_actions is None or not wrapper.elapsed_steps[ids].any():
            self._select_actions = make_action_selector(task, self._actor, deterministic)
        actions = self._select_actions(ids, self._observations[ids])
        if wrapper.action_space == task.action_space:
            return actions
        if not deterministic:
            raise InputError(
                f"env.wrappers change the action space of {task.name}, so its controllers cannot "
                "record demonstrations. Record a trained run with `rlkit demos record --run RUN`."
            )
        self._interceptor.action_overrides = dict(zip(ids.tolist(), actions, strict=True))
        return self._placeholder.act(ids[:1]).repeat(len(ids), 0)
