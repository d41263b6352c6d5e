"""Warehouse input files: layouts, aisle overrides, pick lists and Moving AI scenarios."""

from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlkit.arrays import Array, Floats
from rlkit.envs.grid import parse_grid
from rlkit.envs.warehouse.floor import Floor, GridLocations, NamedLocations
from rlkit.errors import InputError
from rlkit.files.csv_tables import CsvTable, read_table
from rlkit.files.text import read_text

FilePath = str | PathLike[str]
ZONE_LAYOUT = "zones12"
MAX_PICKS = 2000
# Above any realistic cost, and low enough that route costs cannot overflow.
_MAX_COST = 1e15
_ZONE_AISLES = ("AB", "BC", "BF", "CG", "DH", "EI", "FJ", "GH", "HL", "IJ", "JK", "KL")
_PASSABLE, _BLOCKED = ".GS", "@OTW"
# The optional aisle columns, with header names that are rejected as probable misspellings.
_COLUMN_SYNONYMS = {
    "cost": ("distance", "length", "weight", "time", "costm", "costs", "distancem", "lengthm"),
    "one_way": ("directed", "direction", "twoway", "bidirectional"),
    "closed": ("blocked", "open"),
}


def load_floor(
    layout: FilePath,
    diagonal: bool = False,
    aisles: FilePath | None = None,
    avoid: Sequence[str] = (),
) -> Floor:
    """Load "zones12", a Moving AI `.map` or an edge list, closing the locations in `avoid`."""
    path, layout = Path(layout), fspath(layout)
    if path.suffix.lower() == ".map":
        cells = parse_grid(read_text(path).splitlines(), _PASSABLE + _BLOCKED, layout)
        floor = Floor.from_grid(np.isin(cells, list(np.array(list(_PASSABLE), "S1"))), diagonal)
    elif diagonal:
        raise InputError(f"Diagonal moves need a .map layout, but layout = '{layout}'.")
    else:
        floor = _build_zone_floor() if layout.lower() == ZONE_LAYOUT else _read_edge_list(path)
    if aisles:
        floor = _apply_aisle_overrides(floor, Path(aisles))
    closed = [floor.find_location(name, "avoid") for name in avoid]
    return _close_locations(floor, closed) if closed else floor


def _build_zone_floor() -> Floor:
    locations = NamedLocations("ABCDEFGHIJKL", np.indices((3, 4), float).reshape(2, -1).T[:, ::-1])
    origins = np.array([locations.find_location(zone) for zone in "".join(_ZONE_AISLES)])
    destinations = origins.reshape(-1, 2)[:, ::-1].ravel()
    return Floor.from_moves(locations, origins, destinations, np.ones(len(origins)))


def _read_aisles(path: Path) -> tuple[CsvTable, Floats]:
    """Return the CSV table and its costs, with NaN for empty cells."""
    table = read_table(path, ("from", "to"), tuple(_COLUMN_SYNONYMS), ("cost",), _COLUMN_SYNONYMS)
    costs = table.parse_numbers("cost", blank=np.nan)
    for row in np.flatnonzero(costs < 0):
        raise table.make_cell_error(row, "cost", "is negative; expected a cost of at least 0")
    for row in np.flatnonzero(costs > _MAX_COST):
        raise table.make_cell_error(row, "cost", f"exceeds the limit of {_MAX_COST:g}")
    return table, costs


def _read_edge_list(path: Path) -> Floor:
    table, costs = _read_aisles(path)
    is_open = ~table.parse_flags("closed")
    if not np.isnan(costs).all():
        for row in np.flatnonzero(np.isnan(costs) & is_open):
            raise InputError(
                f"{table.describe_location(row)}: cost is empty, but other rows have one."
            )
    costs = np.nan_to_num(costs, nan=1.0)

    endpoints = table.get_texts("from") + table.get_texts("to")
    # Sort the names, so that tie-breaking between routes does not depend on the row order.
    names = sorted(set(endpoints), key=lambda name: (name.casefold(), name))
    spellings: dict[str, str] = {}
    for name in names:
        if (first := spellings.setdefault(name.casefold().rstrip("."), name)) != name:
            source = table.describe_location(endpoints.index(name) % len(table))
            raise InputError(
                f"{source}: '{name}' and '{first}' differ "
                "only in letter case or a trailing period. Use one spelling, or distinct names."
            )
    indices = {name: index for index, name in enumerate(names)}
    origins, destinations = np.array([indices[name] for name in endpoints]).reshape(2, -1)
    is_two_way = is_open & ~table.parse_flags("one_way")
    return Floor.from_moves(
        NamedLocations(names),
        np.append(origins[is_open], destinations[is_two_way]),
        np.append(destinations[is_open], origins[is_two_way]),
        np.append(costs[is_open], costs[is_two_way]),
    )


def _apply_aisle_overrides(floor: Floor, path: Path) -> Floor:
    table, new_costs = _read_aisles(path)
    costs, is_closed = floor.costs.copy(), np.zeros(len(floor.costs), bool)
    starts, ends = table.get_texts("from"), table.get_texts("to")
    rows = zip(starts, ends, table.parse_flags("one_way"), table.parse_flags("closed"), strict=True)
    for row, (start, end, one_way, closed) in enumerate(rows):
        source = table.describe_location(row)
        aisle = floor.locations.get_aisle(*(floor.find_location(x, source) for x in (start, end)))
        forward, backward = floor.find_moves(aisle), floor.find_moves(aisle[::-1])
        if (forward < 0).any():
            raise InputError(f"{source}: the layout has no straight aisle from {start} to {end}.")
        backward = backward[backward >= 0]
        if not np.isnan(new_costs[row]):
            costs[np.append(forward, backward)] = new_costs[row] / len(forward)
        is_closed[forward] |= closed
        is_closed[backward] |= closed or one_way
    return floor.replace_costs(np.where(is_closed, np.inf, costs))


def _close_locations(floor: Floor, locations: list[int]) -> Floor:
    touched = [floor.origins, floor.destinations]
    if isinstance(floor.locations, GridLocations):
        # A diagonal move also requires the two cells on either side of it.
        (x, y), (to_x, to_y) = (floor.locations.positions[endpoints].T for endpoints in touched)
        touched += [floor.locations.cell_indices[y, to_x], floor.locations.cell_indices[to_y, x]]
    return floor.replace_costs(np.where(np.isin(touched, locations).any(0), np.inf, floor.costs))


def read_picks(path: Path, floor: Floor) -> list[list[int]]:
    """Return the locations grouped by ascending priority, with empty priorities last."""
    synonyms = {"priority": ("prio", "rank")}
    table = read_table(path, ("location",), ("priority",), ("priority",), synonyms)
    priorities = table.parse_numbers("priority", blank=np.inf)
    min_priority: dict[int, float] = {}
    for row, name in enumerate(table.get_texts("location")):
        location = floor.find_location(name, table.describe_location(row))
        min_priority[location] = min(priorities[row], min_priority.get(location, np.inf))
    if len(min_priority) > MAX_PICKS:
        raise InputError(f"{path} has {len(min_priority):,} locations; the limit is {MAX_PICKS:,}.")
    groups: dict[float, list[int]] = {}
    for location in sorted(min_priority):
        groups.setdefault(min_priority[location], []).append(location)
    return [groups[priority] for priority in sorted(groups)]


class Scenario(NamedTuple):
    lines: list[int]
    starts: Array
    goals: Array


def read_scenario(path: Path, floor: Floor) -> Scenario:
    if not isinstance(floor.locations, GridLocations):
        raise InputError(f"{path}: a scenario needs a .map layout.")
    height, width = floor.locations.is_open.shape
    pairs = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        fields, source = line.split(), f"{path}, line {line_number}"
        if not fields or fields[0].lower() == "version":
            continue
        # Index from the right, because the map name may contain spaces.
        if len(fields) < 9 or not all(field.lstrip("-").isdecimal() for field in fields[-7:-1]):
            raise InputError(
                f"{source}: expected bucket, map, width, height, start x and y, goal x and y, "
                "and length, separated by tabs."
            )
        if [int(field) for field in fields[-7:-5]] != [width, height]:
            raise InputError(
                f"{source}: the map size is {fields[-7]}x{fields[-6]}; expected {width}x{height}."
            )
        start, goal = (floor.find_location(",".join(fields[k : k + 2]), source) for k in (-5, -3))
        pairs.append((line_number, start, goal))
    if not pairs:
        raise InputError(f"{path} contains no start-goal pairs.")
    lines, starts, goals = zip(*pairs, strict=True)
    return Scenario(list(lines), np.array(starts), np.array(goals))
