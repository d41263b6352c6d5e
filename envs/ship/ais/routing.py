"""Finds the shortest route by water between two points on a chart."""

import math

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra

from rlkit.arrays import Array, Floats
from rlkit.envs.ship import shore
from rlkit.envs.ship.charts import Chart
from rlkit.errors import InputError

# The route keeps this distance from land where possible.
_OFFING = 3 * shore.OFFING
# The extra cost of a cell at the shore, relative to one in open water.
_SHORE_COST = 8


def find_water_route(chart: Chart, start: Floats, end: Floats) -> Floats:
    """Return waypoints from `start` to `end`: as few as are needed to clear the land."""
    if not chart.intersects_track(endpoints := np.array([start, end])):
        return endpoints
    (grid,), cells = chart.distance_field
    corner, distances = np.array([grid.x, grid.y]), cells.reshape(grid.row_count, grid.column_count)
    nodes = np.arange(distances.size).reshape(distances.shape)

    def to_cell_indices(points: Floats) -> tuple[Array, ...]:
        return tuple(((points - corner) // grid.cell_size).astype(int).T[::-1])

    costs = np.where(cells > 0, 1 + _SHORE_COST * np.maximum(1 - cells / _OFFING, 0), 1e6)
    sources = nodes[:, :-1], nodes[:-1], nodes[:-1, :-1], nodes[:-1, 1:]
    neighbors = nodes[:, 1:], nodes[1:], nodes[1:, 1:], nodes[1:, :-1]
    lengths = np.repeat([1, 1, math.sqrt(2), math.sqrt(2)], [each.size for each in sources])
    tails, heads = np.concatenate(sources, None), np.concatenate(neighbors, None)
    graph = coo_array((lengths * (costs[tails] + costs[heads]), (tails, heads)), (nodes.size,) * 2)
    first, last = nodes[to_cell_indices(endpoints)]
    predecessors, path = dijkstra(graph, False, first, return_predecessors=True)[1], [last]
    while path[-1] != first:
        path.append(predecessors[path[-1]])
    rows, columns = np.unravel_index(path[::-1], nodes.shape)
    centers = corner + (np.column_stack([columns, rows])[1:-1] + 0.5) * grid.cell_size
    if chart.intersects_track(points := np.vstack([start, centers, end])):
        raise InputError(
            "No route by water connects the own ship's first and last positions. Check that "
            "env.land covers neither."
        )

    def is_shortcut_clear(i: int, j: int) -> bool:
        # A shortcut must not be much closer to land than the path that it replaces.
        offing = 0.8 * min(_OFFING, distances[rows[i : j + 1], columns[i : j + 1]].min())  # type: ignore[operator]
        line = points[i] + np.linspace(0, 1, 2 * (j - i) + 1)[:, None] * (points[j] - points[i])
        is_offshore = distances[to_cell_indices(line)].min() >= offing
        return bool(is_offshore and not chart.intersects_track(line[[0, -1]]))

    waypoint_indices = [0]
    for index in range(2, len(points)):
        if not is_shortcut_clear(waypoint_indices[-1], index):
            waypoint_indices.append(index - 1)
    return points[[*waypoint_indices, len(points) - 1]]
