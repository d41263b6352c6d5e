"""Figures of a route on a warehouse floor."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from scipy.sparse import coo_array, csgraph

from rlkit.arrays import Floats
from rlkit.envs.warehouse.floor import Floor, GridLocations
from rlkit.rendering.fonts import apply_fallback_fonts

_MAX_LABELS = 60
_MAX_ARROWS = 24
_PIVOT_COUNT = 40


def plot_route(floor: Floor, route: Sequence[int], stops: Sequence[int], title: str) -> Figure:
    """Plot `route`, marking `stops`: the start, the numbered intermediate stops, and the goal."""
    positions = floor.locations.positions
    if positions is None:
        positions = _compute_graph_layout(floor, route[0])
    width, height = np.nanmax(positions, 0) - np.nanmin(positions, 0) + 1
    figure = Figure((10, float(np.clip(10 * height / width, 3, 8)) + 0.8), layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, parse_math=False)
    if isinstance(floor.locations, GridLocations):
        colormap = ListedColormap(["#55606b", "white"])
        axes.imshow(floor.locations.is_open, cmap=colormap, vmin=0, vmax=1, interpolation="nearest")
        axes.set(xlabel="X", ylabel="Y")
    else:
        _plot_graph(axes, floor, positions)

    path = positions[list(route)]
    axes.plot(*path.T, color="tab:orange", linewidth=2)
    for step in range(0, len(path) - 1, len(path) // _MAX_ARROWS + 1):
        tail, head = path[step], (path[step] + path[step + 1]) / 2
        arrow = {"arrowstyle": "-|>", "color": "tab:orange", "shrinkA": 0, "shrinkB": 0}
        axes.annotate("", head, tail, arrowprops=arrow, size=16)
    for name, markers, color in [
        ("stop", stops[1:-1], "tab:blue"),
        ("start", stops[:1], "tab:green"),
        ("goal", stops[-1:], "tab:red"),
    ]:
        if len(markers):
            points = positions[list(markers)].T
            axes.plot(*points, "o", markersize=11, color=color, label=name, zorder=3)
    for number, stop in enumerate(stops[1:-1][:_MAX_LABELS], 1):
        axes.annotate(str(number), positions[stop], color="white", size=7, ha="center", va="center")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return apply_fallback_fonts(figure)


def _plot_graph(axes: Axes, floor: Floor, positions: Floats) -> None:
    aisles = np.stack([positions[floor.origins], positions[floor.destinations]], 1)
    axes.add_collection(LineCollection(list(aisles), color="silver", linewidth=1))
    if len(positions) <= _MAX_LABELS:
        axes.plot(*positions.T, "o", markersize=5, color="grey")
        for location, position in enumerate(positions):
            name = floor.locations.get_name(location)
            axes.annotate(name, position, (8, 8), textcoords="offset points", parse_math=False)
    axes.margins(0.08)
    axes.set_aspect("equal")
    axes.invert_yaxis()
    axes.set_axis_off()


def _compute_graph_layout(floor: Floor, start: int) -> Floats:
    """Compute 2-D positions by pivot multidimensional scaling of hop distances.

    Locations that are not connected to `start` get NaN.
    """
    size = len(floor.locations)
    moves = np.ones(len(floor.costs)), (floor.origins, floor.destinations)
    graph = coo_array(moves, shape=(size, size)).tocsr()
    hops = [csgraph.dijkstra(graph, directed=False, indices=start)]
    connected = np.flatnonzero(np.isfinite(hops[0]))
    for _ in range(min(_PIVOT_COUNT, len(connected)) - 1):
        farthest = connected[np.min(hops, 0)[connected].argmax()]
        hops.append(csgraph.dijkstra(graph, directed=False, indices=farthest))
    squared_hops = np.array(hops).T[connected] ** 2
    squared_hops -= squared_hops.mean(0)
    squared_hops -= squared_hops.mean(1, keepdims=True)
    vectors, singular_values, _ = np.linalg.svd(np.pad(squared_hops, (0, 1)), full_matrices=False)
    scale = np.sqrt(singular_values[:2] * np.sqrt(len(connected) / len(hops)) / 2)
    positions = np.full((size, 2), np.nan)
    # Jitter separates the leaves that have equal distances to all pivots.
    jitter = np.random.default_rng(0).normal(0, 0.1, (len(connected), 2))
    positions[connected] = vectors[:-1, :2] * scale + jitter
    return positions
