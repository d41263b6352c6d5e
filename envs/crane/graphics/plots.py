"""Plots of one episode: the top view, and distance, sway and commands over time."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from rlkit.arrays import Array
from rlkit.envs.crane.settings import CraneSettings
from rlkit.episodes import Episode
from rlkit.rendering.figures import describe_outcome

if TYPE_CHECKING:
    from matplotlib.typing import HashableList

Track = Mapping[str, Array]
_HOOK, _TROLLEY, _GOAL = "tab:orange", "tab:blue", "tab:green"


def plot_track(track: Track, config: CraneSettings, episode: Episode) -> Figure:
    figure = Figure((11, 5.2), layout="constrained")
    figure.suptitle(describe_outcome(episode))
    layout: list[HashableList[str]] = [["plan", name] for name in ("distance", "sway", "command")]
    top_view, distance, sway, command = figure.subplot_mosaic(layout).values()
    _plot_top_view(top_view, track, config)
    top_view.legend(title="dots: the start")
    payload = _get_payload_name(track)
    to_goal = np.linalg.norm(episode.info[payload] - episode.info["goal"], axis=1)
    _plot_with_tolerance(
        distance, command, track, to_goal, config.success_radius, f"{payload} to goal (m)"
    )
    _plot_with_tolerance(
        sway, command, track, track["sway_deg"], config.success_sway_deg, "sway (deg)"
    )
    _plot_commands(command, track)
    command.legend(ncols=2)
    return figure


def plot_video_panel(track: Track, config: CraneSettings) -> Figure:
    figure = Figure((4, 6), dpi=80, layout="constrained")
    top_view, sway, command = figure.subplots(3, height_ratios=[2, 1, 1])
    _plot_top_view(top_view, track, config)
    _plot_with_tolerance(
        sway, command, track, track["sway_deg"], config.success_sway_deg, "sway (deg)"
    )
    _plot_commands(command, track)
    for axes in top_view, command:
        axes.legend(
            ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False, borderpad=0
        )
    return figure


def _get_payload_name(track: Track) -> str:
    """Return the body that must settle: "load" with slings, else "hook"."""
    return "load" if "load_x_m" in track else "hook"


def _plot_top_view(axes: Axes, track: Track, config: CraneSettings) -> None:
    for name, color in ("trolley", _TROLLEY), (_get_payload_name(track), _HOOK):
        path = track[f"{name}_x_m"], track[f"{name}_y_m"]
        axes.plot(*path, "o-", markevery=[0], color=color, label=name)
    goal = track["goal_x_m"][0], track["goal_y_m"][0]
    axes.add_patch(Circle(goal, config.success_radius, color=_GOAL, alpha=0.4, label="goal"))
    axes.set_aspect("equal", adjustable="datalim")
    axes.set(xlabel="x (m)", ylabel="y (m)")


def _plot_with_tolerance(
    axes: Axes, shared_axes: Axes, track: Track, values: Array, limit: float, label: str
) -> None:
    axes.plot(track["time_s"], values, color=_HOOK)
    axes.axhspan(0, limit, color=_GOAL, alpha=0.25, linewidth=0)
    axes.set(ylabel=label, ylim=(0, None))
    axes.sharex(shared_axes)
    axes.tick_params(labelbottom=False)


def _plot_commands(axes: Axes, track: Track) -> None:
    drives = [name for name in track if name.startswith("command_")]
    for name, color in zip(drives, (_TROLLEY, "tab:purple"), strict=True):
        label = name.removeprefix("command_")
        axes.step(track["time_s"], track[name], where="pre", color=color, label=label)
    axes.set(xlabel="time (s)", ylabel="speed command", ylim=(-1.1, 1.1))
