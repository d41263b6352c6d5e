"""Distances to land from a precomputed grid, at a cost that is independent of the coastline."""

import math

from rlkit.arrays import Floats
from rlkit.envs.ship.records import Grid, Ship
from rlkit.envs.ship.settings import NM
from rlkit.jit.decorators import jit_no_alloc

# The distance that controllers keep from land.
OFFING = 0.08 * NM
# The maximum width of a narrow channel (Rule 9).
MAX_NARROW_WIDTH = 3 * NM


@jit_no_alloc
def get_land_distance(grid: Grid, cells: Floats, x: float, y: float) -> float:
    """Return the distance to land, underestimated by up to two cells. Outside `grid` is water."""
    column, row = (x - grid.x) / grid.cell_size, (y - grid.y) / grid.cell_size
    cells_outside = max(max(-column, column - grid.column_count), max(-row, row - grid.row_count))
    if cells_outside >= 0:
        return max(cells_outside * grid.cell_size, 2 * OFFING)
    return float(cells[grid.offset + int(row) * grid.column_count + int(column)])


@jit_no_alloc
def cast_ray(
    grid: Grid, cells: Floats, x: float, y: float, vx: float, vy: float, limit: float, offing: float
) -> float:
    """Return the distance along (vx, vy) until land is within `offing`, or inf beyond `limit`.

    `offing` is limited to half of the distance to land at (x, y).
    """
    speed = math.sqrt(vx * vx + vy * vy)
    if not (grid.column_count and speed):
        return math.inf
    length, distance = 0.0, get_land_distance(grid, cells, x, y)
    offing = min(offing, distance / 2)
    while distance > offing:
        length += max(distance - offing, grid.cell_size)
        if length > limit:
            return math.inf
        distance = get_land_distance(grid, cells, x + length * vx / speed, y + length * vy / speed)
    return length


@jit_no_alloc
def update_sea_room(ship: Ship, grid: Grid, cells: Floats) -> None:
    if grid.column_count:
        x, y = math.cos(ship.route_course), -math.sin(ship.route_course)
        ship.starboard_room = cast_ray(grid, cells, ship.x, ship.y, x, y, MAX_NARROW_WIDTH, 0.0)
        ship.port_room = cast_ray(grid, cells, ship.x, ship.y, -x, -y, MAX_NARROW_WIDTH, 0.0)
