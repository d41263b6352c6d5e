"""`rlkit route`: shortest routes on a floor, extracted from a Q-table and then verified."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from rlkit.agents.tabular.prioritized_sweeping import RouteLearner
from rlkit.arrays import Array
from rlkit.envs.warehouse.files import FilePath, load_floor, read_picks, read_scenario
from rlkit.envs.warehouse.floor import Floor
from rlkit.envs.warehouse.picking import find_best_order
from rlkit.errors import InputError
from rlkit.files.atomic import prepare_output


@dataclass(frozen=True)
class Route:
    """`route` lists all visited locations. `stops` lists the start, vias, picks and goal."""

    route: list[str]
    cost: float
    stops: list[str]


def route(
    layout: FilePath,
    start: str,
    goal: str,
    *,
    via: Sequence[str] = (),
    picks: FilePath | None = None,
    diagonal: bool = False,
    aisles: FilePath | None = None,
    avoid: Sequence[str] = (),
    picture: FilePath | None = None,
) -> Route:
    """Find the cheapest route from `start`, through each `via` and then the picks, to `goal`.

    Args:
        layout: "zones12", or a file that describes the floor.
        start: The location to start from.
        goal: The location to end at.
        via: Locations to visit first, in this order.
        picks: A file of locations to visit in the cheapest order.
        diagonal: Whether a grid allows diagonal moves.
        aisles: A CSV file of aisle overrides.
        avoid: Locations that are closed.
        picture: A .png, .pdf or .svg file to plot the route in.
    """
    prepare_output(picture)
    router = Router(load_floor(layout, diagonal, aisles, avoid))
    floor = router.floor
    stops = [floor.find_location(start, "--from")]
    stops += [floor.find_location(name, "--via") for name in via]
    stops.append(floor.find_location(goal, "--to"))
    if picks is not None:
        groups = [stops[-2:-1], *read_picks(Path(picks), floor), stops[-1:]]
        stops[-2:] = router.order_stops(groups)
    legs = [router.find_leg(*endpoints) for endpoints in pairwise(stops)]
    path = [stops[0], *(location for leg, _ in legs for location in leg[1:].tolist())]
    cost = math.fsum(cost for _, cost in legs)
    if picture is not None:
        from rlkit.envs.warehouse.plots import plot_route
        from rlkit.rendering.figures import save_figure

        title = f"{start} to {goal}: {len(path) - 1:,} moves, cost {cost:,.6g}"
        save_figure(plot_route(floor, path, stops, title), Path(picture), dpi=150)
    get_name = floor.locations.get_name
    return Route([*map(get_name, path)], cost, [*map(get_name, stops)])


def compute_scenario_costs(
    layout: FilePath,
    scenario: FilePath,
    *,
    diagonal: bool = False,
    aisles: FilePath | None = None,
    avoid: Sequence[str] = (),
) -> list[float]:
    """Return the cost of each pair in a Moving AI scenario, learning one Q-table per goal."""
    router = Router(load_floor(layout, diagonal, aisles, avoid))
    lines, starts, goals = read_scenario(Path(scenario), router.floor)
    order = np.argsort(goals, kind="stable")
    costs = [0.0] * len(lines)
    for rows in np.split(order, np.flatnonzero(np.diff(goals[order])) + 1):
        router.learner.learn_goal(int(goals[rows[0]]), starts[rows])
        for row in rows:
            _, costs[row] = router.extract_route(starts[row], f"{scenario}, line {lines[row]}: ")
    return costs


class Router:
    def __init__(self, floor: Floor) -> None:
        self.floor = floor
        self.learner = RouteLearner(floor.to_mdp())

    def find_leg(self, start: int, goal: int) -> tuple[Array, float]:
        self.learner.learn_goal(goal, np.array([start]))
        return self.extract_route(start)

    def order_stops(self, groups: list[list[int]]) -> list[int]:
        """Return the cheapest order of all locations that visits `groups` in sequence."""
        stops = np.concatenate(groups)
        costs = np.stack([self.learner.learn_goal(int(goal), stops) for goal in stops], 1)
        indices = np.split(np.arange(len(stops)), np.cumsum([len(group) for group in groups[:-1]]))
        return [int(stops[k]) for k in find_best_order(costs, [part.tolist() for part in indices])]

    def extract_route(self, start: int, error_prefix: str = "") -> tuple[Array, float]:
        """Return the greedy route from `start` and its cost, verified against the floor."""
        goal, expected_cost = self.learner.goal, -self.learner.values[start]
        name = self.floor.locations.get_name
        if math.isinf(expected_cost):
            raise InputError(f"{error_prefix}{name(goal)} is unreachable from {name(start)}.")
        path = self.learner.get_route(start)
        moves = self.floor.find_moves(path)
        cost = float(self.floor.costs[moves].sum())
        if path[-1] != goal or (moves < 0).any() or not math.isclose(cost, expected_cost):
            raise RuntimeError(f"The route from {name(start)} to {name(goal)} failed verification.")
        return path, cost
