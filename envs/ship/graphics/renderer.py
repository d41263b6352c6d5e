"""The renderer of both ship environments. It imports Matplotlib only when it plots."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from rlkit.arrays import Array
from rlkit.batched import Renderer, Video
from rlkit.batched.rendering import RenderedEnv
from rlkit.envs.ship.files.tracks import build_tracks, tabulate_tracks
from rlkit.envs.ship.scenario import MAX_CASES_PER_FIGURE, Tracks
from rlkit.envs.ship.settings import SeaSettings
from rlkit.episodes import Episode

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class RenderedShipEnv(RenderedEnv, Protocol):
    settings: SeaSettings


class ShipRenderer(Renderer[RenderedShipEnv]):
    grid_size = MAX_CASES_PER_FIGURE

    def _build_tracks(self, episode: Episode) -> Tracks:
        return build_tracks(episode.info, episode.verdict.scenario, self.env.step_seconds)

    def tabulate_episode(self, episode: Episode) -> dict[str, Array]:
        tracks = self._build_tracks(episode)
        return tabulate_tracks(episode.verdict.scenario, tracks, self.env.settings)

    def plot_episode(self, episode: Episode) -> "Figure":
        return self.plot_episode_grid([episode])

    def plot_episode_grid(self, episodes: Sequence[Episode]) -> "Figure":
        from rlkit.envs.ship.graphics.plots import plot_case_grid

        cases = [(episode.verdict, self._build_tracks(episode)) for episode in episodes]
        return plot_case_grid(cases, self.env.settings)

    def render_video(self, episode: Episode, seed: int) -> Video:
        from rlkit.envs.ship.graphics.animation import EncounterAnimation

        tracks = self._build_tracks(episode)
        return EncounterAnimation(episode.verdict.scenario, tracks, self.env.settings).to_video()
