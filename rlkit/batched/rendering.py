"""Optional output parts of a task: figures, videos, tables and teleoperation."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from rlkit.arrays import Array, Ids
from rlkit.episodes import Controller, Episode
from rlkit.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Slower videos are sped up to this frame rate.
_MIN_FPS = 4


class Video(NamedTuple):
    frames: Iterable[Array]
    fps: float


class Teleoperator(Controller, Protocol):
    """A controller that reads a person's input, and displays `status`."""

    status: str


class EpisodeDiscarded(Exception):
    """The operator discarded the current episode."""


class TeleoperationClosed(Exception):
    """The operator closed the window."""


class RenderedEnv(Protocol):
    name: str
    step_seconds: float
    all_ids: Ids

    def reset(self, ids: Ids, seeds: Sequence[int], /) -> Array: ...

    def step(self, actions: Array, ids: Ids, /) -> object: ...

    def frame(self, env_index: int, /) -> Array: ...


class Renderer[Env: RenderedEnv]:
    """Presents a task's recorded episodes. A task selects a subclass with `renderer_type`."""

    # The maximum number of episodes that `plot_episode_grid` shows.
    grid_size = 1

    def __init__(self, env: Env) -> None:
        self.env = env

    @property
    def fps(self) -> float:
        return max(round(1 / self.env.step_seconds), _MIN_FPS)

    def tabulate_episode(self, episode: Episode) -> dict[str, Array]:
        """Return the columns of the episode's CSV file."""
        columns = {"step": np.arange(len(episode.actions)), "reward": episode.rewards}
        for name, values in ("observation", episode.observations[:-1]), ("action", episode.actions):
            for index, column in enumerate(values.reshape(len(values), -1).T):
                columns[f"{name}_{index}"] = column
        return columns

    def plot_episode(self, episode: Episode) -> "Figure":
        from rlkit.rendering.figures import plot_episode

        return plot_episode(episode)

    def plot_episode_grid(self, episodes: Sequence[Episode]) -> "Figure":
        """Plot up to `grid_size` episodes in one figure."""
        return self.plot_episode(episodes[0])

    def render_video(self, episode: Episode, seed: int) -> Video:
        """Replay the episode's actions from `reset(seed)`, and render a frame after each."""

        def iter_frames() -> Iterator[Array]:
            ids = self.env.all_ids[:1]
            self.env.reset(ids, [seed])
            yield self.env.frame(0)
            for action in episode.actions:
                self.env.step(action[np.newaxis], ids)
                yield self.env.frame(0)

        return Video(iter_frames(), self.fps)

    def open_teleoperation(self) -> AbstractContextManager[Teleoperator]:
        """Open a window in which a person controls the first environment."""
        raise InputError(f"--human is not supported: {self.env.name} has no teleoperation window.")
