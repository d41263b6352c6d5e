"""FrozenLake figures: an episode's path, and a policy's Q values."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import CenteredNorm, to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rlkit.arrays import Array, Floats
from rlkit.envs.lake.maps import DIRECTIONS, get_obstacle_grades

_CELL_COLORS = {b"H": "#3d3d3d", b"G": "#7fc97f", b"S": "#ffd966"}
_ICE_COLOR, _OBSTACLE_COLOR = np.array(to_rgb("#e8f4fa")), np.array(to_rgb("#a9743f"))
_MAX_SIDE_WITH_LETTERS = 32
# On larger maps, a move's triangle or arrow would be smaller than two pixels.
_MAX_SIDE_WITH_MOVES = 100


def plot_path(cells: Array, states: Array, title: str) -> Figure:
    figure = Figure((5.5, 5.5), layout="constrained")
    axes = figure.subplots()
    _plot_map(axes, cells, title)
    rows, columns = np.divmod(states, cells.shape[1])
    axes.plot(columns, rows, "o-", color="tab:red", markevery=[-1], markersize=10, alpha=0.8)
    return figure


def plot_q_values(cells: Array, q_values: Floats, title: str) -> Figure:
    """Plot `q_values`, of shape (cells, 4), as triangles, and the greedy moves as arrows."""
    figure = Figure((11.5, 5.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    value_axes, policy_axes = figure.subplots(1, 2)
    walkable = ~np.isin(cells, [b"H", b"G"])
    norm = CenteredNorm(halfrange=np.abs(q_values).max() or 1)
    if max(cells.shape) > _MAX_SIDE_WITH_MOVES:
        _plot_map(value_axes, cells, "Maximum Q value of each cell")
        _plot_map(policy_axes, cells, "Map")
        best = np.ma.masked_where(~walkable, q_values.max(1).reshape(cells.shape))
        figure.colorbar(value_axes.imshow(best, "RdBu", norm), shrink=0.8)
        return figure

    _plot_map(value_axes, cells, "Q value of each move")
    _plot_map(policy_axes, cells, "Greedy moves (none where all four tie)")
    q_values = q_values[walkable.ravel()]
    centers = np.argwhere(walkable)[:, ::-1]
    forward = DIRECTIONS[:, ::-1] / 2
    lateral = forward[:, ::-1]
    corners = np.stack([0 * forward, forward + lateral, forward - lateral], 1)
    triangles = (centers[:, np.newaxis, np.newaxis] + corners).reshape(-1, 3, 2)
    patches = PolyCollection(triangles, array=q_values.ravel(), cmap="RdBu", norm=norm)
    patches.set(edgecolor="silver", linewidth=0.3)
    figure.colorbar(value_axes.add_collection(patches), shrink=0.8)

    is_best = q_values == q_values.max(1, keepdims=True)
    cell, move = (is_best & ~is_best.all(1, keepdims=True)).nonzero()
    policy_axes.quiver(
        *centers[cell].T, *(0.9 * forward[move]).T, angles="xy", units="xy", scale=1, width=0.05
    )
    return figure


def _plot_map(axes: Axes, cells: Array, title: str) -> None:
    grades = get_obstacle_grades(cells)[..., np.newaxis] / 9
    image = _ICE_COLOR + grades * (_OBSTACLE_COLOR - _ICE_COLOR)
    for letter, color in _CELL_COLORS.items():
        image[cells == letter] = to_rgb(color)
    axes.imshow(image, interpolation="nearest")
    axes.set_title(title)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True))
    if max(cells.shape) <= _MAX_SIDE_WITH_LETTERS:
        for row, column in np.argwhere(cells != b"F"):
            letter = cells[row, column].decode()
            color = "white" if letter == "H" else "black"
            size = min(10, 130 / max(cells.shape))
            axes.text(column - 0.42, row - 0.42, letter, color=color, va="top", size=size)
