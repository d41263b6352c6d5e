"""Places random scenarios between the banks of a channel, or in the water of a land file."""

import math

import numpy as np

from rlkit.arrays import Array, Floats
from rlkit.envs.ship import shore
from rlkit.envs.ship.geometry import Vector
from rlkit.envs.ship.records import Grid, Records, Rules
from rlkit.envs.ship.scenario import Scenario
from rlkit.envs.ship.settings import KNOT, NM, SeaSettings
from rlkit.jit.decorators import jit_no_alloc
from rlkit.jit.rng import sample_range, sample_uniform

# The x of each bank, in channel widths. The own route is the center of the starboard half.
PORT_BANK, STARBOARD_BANK = -0.75, 0.25
# Targets stay within this fraction of the distance to each bank.
_FAIRWAY_FRACTION = 0.8
_ONCOMING, _SLOWER, _FASTER, _FERRY = range(4)
_MAX_ATTEMPTS = 200
_OFFING = 2 * shore.OFFING


class SamplingRanges:
    """The (low, high) range of each sampled quantity, in meters and seconds."""

    def __init__(self, settings: SeaSettings) -> None:
        self.distance = np.multiply(settings.start_range_nm, NM)
        self.speed = self.own_speed = np.multiply(settings.speeds_kn, KNOT)
        self.length = self.own_length = np.array(settings.lengths)
        if settings.is_hull_own_ship:
            self.own_speed = np.full(2, settings.hull.speed_kn * KNOT)
            self.own_length = np.full(2, settings.hull.length)
        self.tcpa = np.multiply(settings.minutes_to_meet, 60)
        self.dcpa = np.multiply((-settings.max_miss_nm, settings.max_miss_nm), NM)
        self.time_after = np.multiply(settings.minutes_after, 60)


@jit_no_alloc
def sample_channel_ships(
    ships: Floats, width: float, bounds: Records[SamplingRanges], rules: Records[Rules], rng: Array
) -> float:
    """Fill `ships` for `make_straight_scenario`, and return the own ship's route length.

    The four target types are equally likely. Targets that pass the own ship leave it at least half
    of the water to starboard of its route.
    """
    ranges, hull, own, max_tcpa = bounds[0], rules[0].hull, ships[0], 0.0
    own[3], own[4] = sample_range(ranges.own_speed, rng), sample_range(ranges.own_length, rng)
    port = _FAIRWAY_FRACTION * PORT_BANK * width
    starboard = _FAIRWAY_FRACTION * STARBOARD_BANK * width
    for target in ships[1:]:
        target_type, tcpa = int(4 * sample_uniform(rng, 0)), sample_range(ranges.tcpa, rng)
        speed, length = sample_range(ranges.speed, rng), sample_range(ranges.length, rng)
        course = math.pi * (target_type == _ONCOMING)
        if target_type == _FERRY:
            x, course = port, math.radians(sample_range((15.0, 60.0), rng))
            speed = -port / tcpa / math.sin(course)
        elif target_type == _SLOWER:
            x, speed = sample_range((0.0, starboard), rng), own[3] * sample_range((0.3, 0.7), rng)
        else:
            extents = hull.blocking_abeam * (own[4] + length) / hull.length
            dcpa = max(rules[0].safe_distance, extents)
            x = max(sample_range((0.0, STARBOARD_BANK * width / 2), rng) - dcpa, port)
            if target_type == _FASTER:
                speed = own[3] * sample_range((1.3, 1.8), rng)
        closing_speed = own[3] - speed * math.cos(course)
        # Increase the TCPA if the target would otherwise start alongside the own ship.
        if target_type != _FERRY:
            tcpa = max(tcpa, ranges.distance[0] / abs(closing_speed))
        target[0], target[1], target[2] = x, closing_speed * tcpa, course
        target[3], target[4], max_tcpa = speed, length, max(max_tcpa, tcpa)
    return float(own[3] * (max_tcpa + sample_range(ranges.time_after, rng)))


def add_ferry_turns(scenario: Scenario, width: float) -> Scenario:
    """Add a waypoint at which each ferry turns north, on the far side of the channel."""
    waypoints = np.zeros((scenario.ship_count, 3, 3))
    waypoints[:, :2] = scenario.waypoints
    counts, east = scenario.waypoint_counts.copy(), _FAIRWAY_FRACTION * STARBOARD_BANK * width
    for ship, (course, speed) in enumerate(scenario.particulars[:, :2].tolist()):
        if 0 < course < math.pi:
            north = waypoints[ship, 0, 1] + (east - waypoints[ship, 0, 0]) / math.tan(course)
            waypoints[ship, 1:], counts[ship] = [(east, north, speed), (east, north + NM, speed)], 3
    return scenario._replace(waypoints=waypoints, waypoint_counts=counts)


@jit_no_alloc
def _transform_point(point: Floats, pivot: Vector, angle: float, destination: Vector) -> Vector:
    x, y, sine, cosine = point[0] - pivot[0], point[1] - pivot[1], math.sin(angle), math.cos(angle)
    return destination[0] + x * cosine + y * sine, destination[1] + y * cosine - x * sine


@jit_no_alloc
def transform_route(
    particulars: Floats, route: Floats, pivot: Vector, angle: float, destination: Vector
) -> None:
    """Rotate a ship's `route` clockwise about `pivot`, and translate `pivot` to `destination`."""
    particulars[0] += angle
    for index in range(len(route)):
        route[index, 0], route[index, 1] = _transform_point(route[index], pivot, angle, destination)


@jit_no_alloc
def place_in_water(
    particulars: Floats, waypoints: Floats, grids: Records[Grid], cells: Floats, rng: Array
) -> bool:
    """Move a scenario so that no ship reaches land during it. Return whether that succeeded."""
    grid, duration = grids[0], waypoints[0, 1, 1] / particulars[0, 1]
    for _ in range(_MAX_ATTEMPTS):
        # Sample from the central half of the chart, so that the entire scenario stays on it.
        x = grid.x + (0.25 + sample_uniform(rng, 0) / 2) * grid.column_count * grid.cell_size
        y = grid.y + (0.25 + sample_uniform(rng, 0) / 2) * grid.row_count * grid.cell_size
        angle = math.tau * sample_uniform(rng, 0)
        if shore.get_land_distance(grid, cells, x, y) < _OFFING:
            continue
        for ship in range(len(waypoints)):
            start = _transform_point(waypoints[ship, 0], (0.0, 0.0), angle, (x, y))
            course, length = particulars[ship, 0] + angle, particulars[ship, 1] * duration
            ray = start[0], start[1], math.sin(course), math.cos(course), length
            distance = shore.get_land_distance(grid, cells, *start)
            if distance < _OFFING or shore.cast_ray(grid, cells, *ray, _OFFING) < math.inf:
                break
        else:
            for ship in range(len(waypoints)):
                transform_route(particulars[ship], waypoints[ship], (0.0, 0.0), angle, (x, y))
            return True
    return False
