"""Figures that compare arms."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter
from numpy.typing import ArrayLike

from rlkit.reports.tables import format_cell
from rlkit.runs.results import Run
from rlkit.statistics import CensoredSample, estimate_metric

Arms = Mapping[str, Sequence[Run]]
# The Okabe-Ito palette, which is safe for color-blind readers.
COLORS = "#555555", "#0072b2", "#009e73", "#e69f00", "#d55e00", "#cc79a7", "#56b4e9", "#f0e442"
_LINE_STYLES = "-", "--", ":", "-."
_CURVE_POINT_COUNT = 96


def escape_label(label: str) -> str:
    """Escape dollar signs, which Matplotlib parses as math delimiters."""
    return label.replace("$", r"\$")


def create_subplots(
    row_count: int, column_count: int, size: tuple[float, float]
) -> tuple[Figure, list[Axes]]:
    figure = Figure(size, layout="constrained")
    grid = list(figure.subplots(row_count, column_count, squeeze=False).flat)
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
        axes.set_axisbelow(True)
    return figure, grid


def _add_legend(figure: Figure, handles: Sequence[Artist], names: Sequence[str]) -> None:
    column_count = max(min(len(names), 110 // (max(map(len, names)) + 8)), 1)
    labels = [escape_label(name) for name in names]
    figure.legend(handles, labels, loc="outside upper center", ncols=column_count, frameon=False)


def plot_learning_curves(arms: Arms, columns: Sequence[str]) -> Figure:
    """Plot the IQM over seeds and its interval, with a panel per episode table column."""
    figure, grid = create_subplots(1, len(columns), (11, 3.8 + 0.1 * len(arms)))
    for axes, column in zip(grid, columns, strict=True):
        lines = []
        for index, runs in enumerate(arms.values()):
            total_steps = min(run.steps for run in runs)
            window = total_steps / 20
            steps = np.linspace(window, total_steps, _CURVE_POINT_COUNT)
            curves = np.array([run.compute_moving_average(column, steps, window) for run in runs])
            value, low, high = estimate_metric(column, curves.T)
            color = COLORS[index % 8]
            lines += axes.plot(steps, value, _LINE_STYLES[index // 8 % 4], color=color)
            axes.fill_between(steps, low, high, color=color, alpha=0.15, linewidth=0)
        axes.set(xlabel="steps", ylabel=f"{column} in training", xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _add_legend(figure, lines, list(arms))
    return figure


def plot_box_summaries(arms: Arms, columns: Sequence[str], period_count: int = 6) -> Figure:
    """Plot a box per arm and training period, pooling the episodes of all seeds."""
    figure, grid = create_subplots(len(columns), 1, (11, 3.2 * len(columns)))
    total_steps = max(run.steps for runs in arms.values() for run in runs)
    edges, width = np.linspace(0, total_steps, period_count + 1), 0.8 / len(arms)
    labels = [EngFormatter(sep="")(float(f"{edge:.2g}")) for edge in edges]
    for axes, column in zip(grid, columns, strict=True):
        for index, runs in enumerate(arms.values()):
            color = COLORS[index % 8]
            axes.boxplot(
                [np.concatenate([r.between(column, *p) for r in runs]) for p in pairwise(edges)],
                positions=np.arange(period_count) + (index + 0.5) * width - 0.4,
                widths=0.8 * width,
                whis=(5, 95),
                showfliers=False,
                patch_artist=True,
                manage_ticks=False,
                boxprops={"facecolor": color, "edgecolor": color},
                whiskerprops={"color": color},
                capprops={"color": color},
                medianprops={"color": "black"},
            )
        axes.set_xticks(range(period_count), [" to ".join(pair) for pair in pairwise(labels)])
        axes.set_ylabel(f"episode {column}")
    axes.set_xlabel("steps")
    _add_legend(figure, [Patch(color=COLORS[k % 8]) for k in range(len(arms))], list(arms))
    return figure


def plot_seed_metrics(
    arms: Mapping[str, Mapping[str, ArrayLike]], metrics: Sequence[str]
) -> Figure:
    """Plot each seed's value as a dot, with the IQM and interval of its arm.

    A censored metric gets a text label instead of an IQM, and dots only for uncensored seeds.
    """
    figure, grid = create_subplots(1, len(metrics), (11, 1.1 + 0.4 * len(arms)))
    for axes, metric in zip(grid, metrics, strict=True):
        for row, values in enumerate(arm.get(metric) for arm in arms.values()):
            if values is None:
                continue
            result, color = estimate_metric(metric, values), COLORS[row % 8]
            if isinstance(values, CensoredSample):
                transform, label = axes.get_yaxis_transform(), format_cell(result)
                axes.text(1, row - 0.12, label, transform=transform, ha="right", size=8)
            else:
                interval = [result.low, result.high]
                axes.plot(interval, [row, row], color=color, lw=9, alpha=0.3, solid_capstyle="butt")
                axes.plot(result.value, row, "|", color="black", markersize=14, zorder=3)
            dots = np.asarray(values)
            axes.plot(dots, np.full(len(dots), row), "o", color=color, markersize=4)
        if not np.isfinite(axes.dataLim.x0):
            axes.set_xticks([])
        names = [escape_label(name) if axes is grid[0] else "" for name in arms]
        axes.set_yticks(range(len(arms)), names)
        axes.set(xlabel=metric.replace("_", " "), ylim=(len(arms) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(
            lambda x, _: EngFormatter(sep="")(x) if abs(x) > 999 else f"{x:g}"
        )
    return figure
