"""A warehouse floor: a directed graph of named locations, with a cost per move."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from rlkit.arrays import Array, Bools, Floats
from rlkit.errors import InputError, format_suggestion
from rlkit.files.csv_tables import normalize_name
from rlkit.tabular.mdp import Mdp, build_mdp

_CELL_PATTERN = re.compile(r"\(? ?(-?\d{1,9}) ?[,;] ?(-?\d{1,9}) ?\)?")
_MAX_NAMES_SUGGESTED = 20_000


@dataclass(frozen=True)
class NamedLocations:
    names: Sequence[str]
    # Shape (locations, 2) with y pointing down, or None if the layout has no coordinates.
    positions: Floats | None = None

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name.casefold(): index for index, name in enumerate(self.names)}

    def get_name(self, location: int) -> str:
        return self.names[location]

    def find_location(self, name: str) -> int:
        location = self._indices.get(normalize_name(name).casefold())
        if location is None:
            can_suggest = len(self) <= _MAX_NAMES_SUGGESTED
            hint = format_suggestion(name, self.names) if can_suggest else ""
            raise InputError(f"the location '{name}' is unknown. {hint}".strip())
        return location

    def get_aisle(self, start: int, end: int) -> Array:
        """Return the locations on the aisle from `start` to `end`, inclusive."""
        return np.array([start, end])


@dataclass(frozen=True)
class GridLocations:
    """Open cells, indexed in row-major order and named "X,Y", with X the column."""

    is_open: Bools

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def positions(self) -> Array:
        return np.argwhere(self.is_open)[:, ::-1]

    @cached_property
    def cell_indices(self) -> Array:
        indices = np.full(self.is_open.shape, -1, np.int32)
        indices[self.is_open] = np.arange(len(self))
        return indices

    def get_name(self, location: int) -> str:
        return "{},{}".format(*self.positions[location])

    def find_location(self, name: str) -> int:
        cell = _CELL_PATTERN.fullmatch(normalize_name(name))
        if not cell:
            raise InputError(f"the location '{name}' is unknown. Expected a cell as X,Y.")
        x, y = int(cell[1]), int(cell[2])
        height, width = self.is_open.shape
        if not (0 <= x < width and 0 <= y < height):
            raise InputError(
                f"the cell {x},{y} is out of range; expected 0,0 to {width - 1},{height - 1}."
            )
        if not self.is_open[y, x]:
            raise InputError(f"the cell {x},{y} is blocked.")
        return int(self.cell_indices[y, x])

    def get_aisle(self, start: int, end: int) -> Array:
        span = self.positions[end] - self.positions[start]
        length = np.abs(span).max()
        if not length or (span % length).any():
            return np.array([start, end])
        cells = self.positions[start] + np.arange(length + 1)[:, np.newaxis] * (span // length)
        aisle: Array = self.cell_indices[cells[:, 1], cells[:, 0]]
        return aisle


@dataclass(frozen=True)
class Floor:
    """Moves are unique, and sorted by origin and then destination."""

    locations: NamedLocations | GridLocations
    origins: Array
    destinations: Array
    costs: Floats

    @classmethod
    def from_moves(
        cls, locations: NamedLocations, origins: Array, destinations: Array, costs: Floats
    ) -> Self:
        """Build a floor, keeping the cheapest of any parallel moves and dropping self-loops."""
        order = np.lexsort((costs, destinations, origins))
        order = order[origins[order] != destinations[order]]
        keys = origins[order].astype(np.int64) * len(locations) + destinations[order]
        order = order[np.diff(keys, prepend=-1) > 0]
        return cls(locations, origins[order], destinations[order], costs[order])

    @classmethod
    def from_grid(cls, is_open: Bools, diagonal: bool) -> Self:
        """Build a grid floor. A `diagonal` move costs sqrt(2) and needs both side cells open."""
        locations = GridLocations(is_open)
        padded = np.pad(locations.cell_indices, 1, constant_values=-1)
        height, width = is_open.shape

        def get_neighbors(dy: int, dx: int) -> Array:
            neighbors: Array = padded[1 + dy :, 1 + dx :][:height, :width][is_open]
            return neighbors

        def get_destinations(dy: int, dx: int) -> Array:
            is_blocked = (get_neighbors(dy, 0) | get_neighbors(0, dx)) < 0
            return np.where(is_blocked, -1, get_neighbors(dy, dx))

        offsets = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx]
        offsets = [offset for offset in offsets if diagonal or 0 in offset]
        destinations = np.stack([get_destinations(*offset) for offset in offsets], 1)
        origins, directions = (destinations >= 0).nonzero()
        costs = np.array([math.hypot(*offset) for offset in offsets])[directions]
        return cls(locations, origins.astype(np.int32), destinations[origins, directions], costs)

    def find_location(self, name: str, source: str) -> int:
        """Return the index of `name`. Errors are prefixed with `source`, a flag or file line."""
        try:
            return self.locations.find_location(name)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None

    def find_moves(self, path: ArrayLike) -> Array:
        """Return the move between each two consecutive locations of `path`, or -1 if none."""
        nodes = np.asarray(path, np.int64)
        keys = nodes[:-1] * len(self.locations) + nodes[1:]
        moves = np.searchsorted(self._move_keys, keys)
        return np.where((self._move_keys[moves] == keys) & (nodes[1:] >= 0), moves, -1)

    @cached_property
    def _move_keys(self) -> Array:
        keys = self.origins.astype(np.int64) * len(self.locations) + self.destinations
        return np.append(keys, np.iinfo(np.int64).max)

    def replace_costs(self, costs: Floats) -> Self:
        """Return a floor with these `costs`, without the moves whose cost is infinite."""
        is_open = np.isfinite(costs)
        origins, destinations = self.origins[is_open], self.destinations[is_open]
        return type(self)(self.locations, origins, destinations, costs[is_open])

    def to_mdp(self, starts: ArrayLike = (), goals: ArrayLike = ()) -> Mdp:
        moves = self.origins, self.destinations, -self.costs
        return build_mdp(len(self.locations), *moves, starts=starts, goals=goals)
