"""Animates an encounter, with each ship's blocking and watching areas."""

import numpy as np
from matplotlib.figure import Figure

from rlkit.arrays import Array, Floats
from rlkit.batched import Video
from rlkit.envs.ship.dynamics import compute_blocking_area, compute_watching_area
from rlkit.envs.ship.files.tracks import UNITS
from rlkit.envs.ship.graphics.plots import get_ship_color, get_view_points, plot_chart
from rlkit.envs.ship.records import Ship, build_rules, get_dtype
from rlkit.envs.ship.scenario import Scenario, Tracks
from rlkit.envs.ship.settings import NM, SeaSettings
from rlkit.rendering.figures import to_rgb

_FRAME_COUNT, _FPS = 90, 12.5


class EncounterAnimation:
    def __init__(self, scenario: Scenario, tracks: Tracks, settings: SeaSettings) -> None:
        self._times, self._rows = tracks.times, tracks.rows / UNITS
        self._figure = Figure((5.6, 5.6))
        self._axes = axes = self._figure.add_axes((0.12, 0.1, 0.82, 0.82))
        plot_chart(axes, scenario, get_view_points(scenario, tracks), settings)
        axes.set(xlabel="east (NM)", ylabel="north (NM)")
        ships, rules = np.zeros(scenario.ship_count, get_dtype(Ship)), build_rules(settings)[0]
        ships["length"], ships["beam"] = scenario.particulars[:, 2:4].T
        self._artists = []
        for index in range(len(ships)):
            color, areas = get_ship_color(index), []
            for compute_area, alpha in (compute_watching_area, 0.1), (compute_blocking_area, 0.7):
                [patch] = axes.fill(0, 0, color=color, alpha=alpha, linewidth=0)
                areas.append((_compute_outline(*compute_area(ships[index], rules)), patch))
            self._artists.append((axes.plot([], [], color=color, linewidth=1.2)[0], areas))

    def render_frame(self, step: int, time: float) -> Array:
        rows = self._rows[step]
        for index, (line, areas) in enumerate(self._artists):
            line.set_data(*self._rows[: step + 1, index, :2].T)
            sine, cosine = np.sin(np.radians(rows[index, 4])), np.cos(np.radians(rows[index, 4]))
            for outline, patch in areas:
                patch.set_xy(rows[index, :2] + outline @ [[cosine, -sine], [sine, cosine]])
        ranges = np.hypot(*(rows[1:, :2] - rows[0, :2]).T)
        ranges = ranges[~np.isnan(ranges)]
        nearest = f", nearest ship {ranges.min():.2f} NM" if len(ranges) else ""
        self._axes.set_title(f"{time / 60:.0f} min, {rows[0, 3]:.1f} kn{nearest}", loc="left")
        return to_rgb(self._figure)

    def to_video(self) -> Video:
        steps = np.unique(np.linspace(0, len(self._times) - 1, _FRAME_COUNT).astype(int)).tolist()
        return Video((self.render_frame(step, self._times[step]) for step in steps), _FPS)


def _compute_outline(fore: float, aft: float, abeam: float) -> Floats:
    """Return an area's outline as (starboard, ahead) points, in nautical miles."""
    angles = np.linspace(0, 2 * np.pi, 48)
    ahead = np.cos(angles) * np.where(np.cos(angles) > 0, fore, aft)
    return np.column_stack([abeam * np.sin(angles) / NM, ahead / NM])
