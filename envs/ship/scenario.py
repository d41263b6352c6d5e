"""The initial state of an encounter: its ships and their routes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlkit.arrays import Array, Floats
from rlkit.envs.ship.settings import NM, Hull

# The route length of a ship that has a course but no waypoints.
DEFAULT_ROUTE_LENGTH = 12 * NM
MAX_CASES_PER_FIGURE = 60
MIN_OWN_SPEED_KN, MAX_SPEED_KN = 0.5, 100.0
MAX_LENGTH = 1000.0
MAX_ROUTE_HOURS = 48


class AisSelection(NamedTuple):
    """The own ship's MMSI and the time range to read from an AIS file."""

    own: int | None = None
    start: object = None
    end: object = None


class Tracks(NamedTuple):
    times: Floats
    # (times, ships, 5), or (times, 5) for one ship. The columns are x, y, course and speed over
    # ground, and heading. They are NaN while a ship is out of sight.
    rows: Floats

    def extrapolate_rows(self, time: float) -> Floats:
        """Return every ship's row at `time`, by dead reckoning from the latest row until then."""
        index = int(np.searchsorted(self.times, time, "right")) - 1
        rows: Floats = self.rows[index].copy()
        distance = rows[:, 3] * (time - self.times[index])
        rows[:, 0] += distance * np.sin(rows[:, 2])
        rows[:, 1] += distance * np.cos(rows[:, 2])
        return rows


class Scenario(NamedTuple):
    """The ships of one encounter, in meters, seconds and radians. Ship 0 is the own ship."""

    name: str
    # (ships, 5): course, speed, length, beam, and 1 if the ship is hampered (Rule 18).
    particulars: Floats
    # (ships, max waypoints, 3): x, y, and the speed on the leg that ends there.
    waypoints: Floats
    waypoint_counts: Array
    # The latitude and longitude of (0, 0), if known.
    origin: tuple[float, float] | None = None
    # Recorded tracks, which the targets follow instead of their waypoints.
    replay: Tracks | None = None
    is_random: bool = False
    # The MMSI of each recorded ship.
    mmsis: tuple[int, ...] = ()

    @property
    def arrays(self) -> tuple[Floats, Floats, Array]:
        return self.particulars, self.waypoints, self.waypoint_counts

    @property
    def ship_count(self) -> int:
        return len(self.particulars)

    @property
    def own_route(self) -> Floats:
        return self.waypoints[0, : self.waypoint_counts[0], :2]


def make_straight_scenario(
    name: str, ships: Floats, hull: Hull, route_length: float = DEFAULT_ROUTE_LENGTH
) -> Scenario:
    """Build single-leg routes from `ships`, whose columns are x, y, course, speed and length."""
    x, y, course, speed, length = ships.T
    beam = length * hull.beam / hull.length
    particulars = np.array([course, speed, length, beam, np.zeros(len(ships))]).T.copy()
    ends = [x + route_length * np.sin(course), y + route_length * np.cos(course), speed]
    waypoints = np.array([[x, y, speed], ends]).transpose(2, 0, 1).copy()
    return Scenario(name, particulars, waypoints, np.full(len(ships), 2))


def make_routed_scenario(
    name: str, particulars: Sequence[Sequence[float]], routes: Sequence[Floats]
) -> Scenario:
    counts = np.array([len(route) for route in routes])
    waypoints = np.zeros((len(routes), counts.max(), 3))
    for padded, route in zip(waypoints, routes, strict=True):
        padded[: len(route)] = route
    return Scenario(name, np.array(particulars, float), waypoints, counts)
