"""Pick ordering: a traveling salesman path over a matrix of pairwise costs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlkit.arrays import Array, Floats
from rlkit.jit.decorators import jit

MAX_EXACT_STOPS = 15
_SEARCH_ITERATIONS = 2000
# PyVRP needs integer costs. The largest cost is scaled to this value.
_SEARCH_SCALE = 10**7


def find_best_order(costs: Floats, groups: Sequence[Sequence[int]]) -> list[int]:
    """Return the cheapest order of all stops that visits `groups` in sequence.

    `costs[a, b]` is infinite if b is unreachable from a. If no order is feasible, the result
    contains a leg of infinite cost.
    """
    stages = [stage for group in groups for stage in _split_into_components(costs, np.array(group))]
    # The possible last stops of the partial tour, with the cost and tour for each.
    ends, totals, tours = stages[0], np.zeros(1), [stages[0].tolist()]
    for index, stage in enumerate(stages[1:], 1):
        arrival_costs = totals[:, np.newaxis] + costs[np.ix_(ends, stage)]
        entry_costs, predecessors = arrival_costs.min(0), arrival_costs.argmin(0)
        if not np.isfinite(entry_costs).all():
            return [stop for stage in stages for stop in stage.tolist()]
        stage_costs = costs[np.ix_(stage, stage)]
        if len(stage) <= MAX_EXACT_STOPS:
            orders = _solve_held_karp(entry_costs, stage_costs)
        else:
            exit_costs = np.nan_to_num(costs[np.ix_(stage, stages[index + 1])].min(1), posinf=0)
            orders = _search_order(entry_costs, stage_costs, exit_costs)[np.newaxis]
        totals = entry_costs[orders[:, 0]] + stage_costs[orders[:, :-1], orders[:, 1:]].sum(1)
        tours = [tours[predecessors[order[0]]] + stage[order].tolist() for order in orders]
        ends = stage[orders[:, -1]]
    return list(tours[0])


def _split_into_components(costs: Floats, group: Array) -> list[Array]:
    """Split `group` into strongly connected components, in topological order."""
    reaches = np.isfinite(costs[np.ix_(group, group)])
    labels = (reaches & reaches.T).argmax(1)
    components = sorted(set(labels), key=lambda label: (-reaches[label].sum(), label))
    return [group[labels == label] for label in components]


@jit
def _solve_held_karp(entry_costs: Floats, costs: Floats) -> Array:
    """Return the cheapest order that ends at each stop, by the Held-Karp algorithm."""
    count = len(entry_costs)
    min_costs = np.full((1 << count, count), np.inf)
    previous = np.zeros((1 << count, count), np.int8)
    for stop in range(count):
        min_costs[1 << stop, stop] = entry_costs[stop]
    for visited in range(1 << count):
        for last in range(count):
            if visited >> last & 1:
                for stop in range(count):
                    total = min_costs[visited, last] + costs[last, stop]
                    if not visited >> stop & 1 and total < min_costs[visited | 1 << stop, stop]:
                        min_costs[visited | 1 << stop, stop] = total
                        previous[visited | 1 << stop, stop] = last
    orders = np.empty((count, count), np.int64)
    for end in range(count):
        visited, stop = (1 << count) - 1, end
        for position in range(count - 1, -1, -1):
            orders[end, position] = stop
            visited, stop = visited ^ 1 << stop, int(previous[visited, stop])
    return orders


def _search_order(entry_costs: Floats, costs: Floats, exit_costs: Floats) -> Array:
    """Run a seeded PyVRP search with one vehicle, whose depot represents the adjacent stages."""
    import pyvrp

    matrix = np.pad(costs, (1, 0))
    matrix[0, 1:], matrix[1:, 0] = entry_costs - entry_costs.min(), exit_costs - exit_costs.min()
    # PyVRP's stubs declare an invalid array shape type.
    distances: Any = np.rint(matrix * (_SEARCH_SCALE / (matrix.max() or 1))).astype(np.int64)
    problem = pyvrp.ProblemData(
        locations=[pyvrp.Location(0, 0) for _ in matrix],
        clients=[pyvrp.Client(location) for location in range(1, len(matrix))],
        depots=[pyvrp.Depot(0)],
        vehicle_types=[pyvrp.VehicleType()],
        distance_matrices=[distances],
        duration_matrices=[np.zeros_like(distances)],
    )
    # From a random order, the search can converge to two laps of a one-way loop.
    start = pyvrp.Solution(problem, [_order_by_nearest_neighbor(entry_costs, costs)])
    stop = pyvrp.stop.MaxIterations(_SEARCH_ITERATIONS)
    solution = pyvrp.solve(problem, stop, seed=0, initial_solution=start).best
    return np.array([visit.idx for visit in solution.routes()[0] if visit.is_client()])


def _order_by_nearest_neighbor(entry_costs: Floats, costs: Floats) -> list[int]:
    order: list[int] = []
    visited = np.zeros(len(entry_costs), bool)
    while not visited.all():
        next_costs = costs[order[-1]] if order else entry_costs
        order.append(int(np.where(visited, np.inf, next_costs).argmin()))
        visited[order[-1]] = True
    return order
