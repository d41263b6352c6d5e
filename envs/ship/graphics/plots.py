"""Plots encounters: tracks, time markers and closest points of approach."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from rlkit.arrays import Floats
from rlkit.envs.ship.scenario import Scenario, Tracks
from rlkit.envs.ship.scoring import Case
from rlkit.envs.ship.settings import NM, SeaSettings
from rlkit.rendering.fonts import apply_fallback_fonts

_TARGET_COLORS = "tab:orange", "tab:green", "tab:purple", "tab:brown", "tab:pink", "tab:olive"
_LAND_COLOR, _COAST_COLOR = "#efe3bd", "#8c7b4f"
_MARKER_MINUTES = 10
# Further recorded targets are plotted in gray, without labels.
_MAX_LABELED_TARGETS = 6
_MAX_REASONS = 4


def get_ship_color(index: int) -> str:
    return _TARGET_COLORS[(index - 1) % len(_TARGET_COLORS)] if index else "tab:blue"


def plot_chart(axes: Axes, scenario: Scenario, points: Floats, settings: SeaSettings) -> None:
    """Plot the route and the land, in a square view that contains the route and `points`."""
    route = scenario.own_route / NM
    axes.plot(*route.T, "--", color="gray", linewidth=0.8)
    points = np.vstack([route, points])
    center, radius = (points.min(0) + points.max(0)) / 2, np.ptp(points, axis=0).max() * 0.55 + 0.3
    west, south, east, north = view = np.append(center - radius, center + radius)
    if settings.has_shore:
        from rlkit.envs.ship.charts import get_chart

        for rings in get_chart(scenario, settings).clip_outlines(view * NM):
            path = Path.make_compound_path(*(Path(ring / NM, closed=True) for ring in rings))
            axes.add_artist(PathPatch(path, fc=_LAND_COLOR, ec=_COAST_COLOR, linewidth=0.5))
    axes.set(xlim=(west, east), ylim=(south, north), aspect="equal")


def get_view_points(scenario: Scenario, tracks: Tracks) -> Floats:
    """Return the own ship's track and the initial positions of the labeled targets."""
    positions = tracks.rows[..., :2] / NM
    starts = positions[0, : 1 + _MAX_LABELED_TARGETS if scenario.replay else None]
    return np.vstack([positions[:, 0], starts[~np.isnan(starts[:, 0])]])


def plot_case_grid(
    cases: Sequence[tuple[Case, Tracks]], settings: SeaSettings, same_view: bool = False
) -> Figure:
    columns = len(cases) if len(cases) < 4 else math.ceil(math.sqrt(1.4 * len(cases)))
    rows = math.ceil(len(cases) / columns)
    inches = 3.3 if len(cases) > 4 else 6.5 if columns < 3 else 5
    figure = Figure((inches * columns, inches * rows + 1), layout="constrained")
    points = [get_view_points(case.scenario, tracks) for case, tracks in cases]
    for index, (case, tracks) in enumerate(cases):
        axes = figure.add_subplot(rows, columns, index + 1)
        plot_chart(axes, case.scenario, np.vstack(points) if same_view else points[index], settings)
        _plot_tracks(axes, case, tracks)
        _annotate_result(axes, case)
    legend = {
        "own ship": Line2D([], [], color=get_ship_color(0)),
        "target": Line2D([], [], color=get_ship_color(1)),
        f"every {_MARKER_MINUTES} min": Line2D([], [], color="gray", marker="o", ms=3, ls=""),
        "closest point": Line2D([], [], color="red"),
    }
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel("east (NM)")
    figure.supylabel("north (NM)")
    return apply_fallback_fonts(figure)


def _plot_tracks(axes: Axes, case: Case, tracks: Tracks) -> None:
    times, positions = tracks.times, tracks.rows[..., :2] / NM
    markers = np.searchsorted(times, np.arange(0, times[-1], _MARKER_MINUTES * 60)).tolist()
    for index, track in enumerate(positions.transpose(1, 0, 2)):
        if (is_absent := np.isnan(track[:, 0])).all():
            continue
        color, first = get_ship_color(index), is_absent.argmin()
        if case.scenario.replay and index > _MAX_LABELED_TARGETS:
            axes.plot(*track.T, ".-", color="gray", linewidth=0.5, markersize=2, markevery=[first])
            continue
        axes.plot(*track.T, "o-", color=color, linewidth=1.2, markersize=3, markevery=markers)
        heading = np.degrees(tracks.rows[first, index, 4])
        axes.plot(*track[first], marker=(3, 0, -heading), color=color, markersize=9)
        if index:
            label, point = f"{index} {case.roles[index - 1]}", track[first]
            axes.annotate(
                label, point, (0, -13), textcoords="offset points", ha="center", size=7, color=color
            )
            cpa_step = np.nanargmin(np.hypot(*(track - positions[:, 0]).T))
            axes.plot(*positions[cpa_step, [0, index]].T, color="red", linewidth=1.2, zorder=3)
    for step in markers[1 :: len(markers) // 9 + 1]:
        label, point, color = f"{times[step] / 60:.0f}", positions[step, 0], get_ship_color(0)
        axes.annotate(label, point, (4, 0), textcoords="offset points", size=6, color=color)
    axes.tick_params(labelsize=7)


def _annotate_result(axes: Axes, case: Case) -> None:
    if case.reasons:
        omitted_count = len(case.reasons) - _MAX_REASONS
        lines = case.reasons[:_MAX_REASONS] + [f"and {omitted_count} more"] * (omitted_count > 0)
        text, box = "\n".join(lines), {"fc": "white", "ec": "none", "alpha": 0.8, "pad": 1.5}
        axes.text(0.02, 0.98, text, transform=axes.transAxes, va="top", size=7, c="red", bbox=box)
    result = "passed" if case.passed else "collided" if case.collided else "failed"
    closest = "" if case.min_distance_nm is None else f", closest {case.min_distance_nm:.2f} NM"
    title = f"{case.name[:24]}: {result}{closest}"
    axes.set_title(title, size=9, color="black" if case.passed else "red", parse_math=False)
