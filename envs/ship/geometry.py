"""Plane geometry of ships. x is east, y is north, and angles are clockwise from north."""

import math

from rlkit.envs.ship.records import Ship
from rlkit.jit.decorators import jit_no_alloc

Vector = tuple[float, float]
# The extents fore, aft and abeam of an area: two half-ellipses of equal width.
Area = tuple[float, float, float]
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@jit_no_alloc
def wrap_angle(angle: float) -> float:
    """Wrap `angle` into [-pi, pi)."""
    return angle - math.tau * math.floor(angle / math.tau + 0.5)


@jit_no_alloc
def to_velocity(course: float, speed: float) -> Vector:
    return speed * math.sin(course), speed * math.cos(course)


@jit_no_alloc
def rotate_vector(x: float, y: float, sine: float, cosine: float) -> Vector:
    """Rotate (x, y) clockwise by the angle with this `sine` and `cosine`."""
    return x * cosine + y * sine, y * cosine - x * sine


@jit_no_alloc
def project_vector(x: float, y: float, axis_x: float, axis_y: float) -> Vector:
    """Return the components of (x, y) along the axis and to starboard of it."""
    return x * axis_x + y * axis_y, x * axis_y - y * axis_x


@jit_no_alloc
def to_ship_frame(ship: Ship, x: float, y: float) -> Vector:
    """Return the components of (x, y) ahead and to starboard of `ship`."""
    return project_vector(x, y, ship.heading_x, ship.heading_y)


@jit_no_alloc
def compute_cpa(x: float, y: float, vx: float, vy: float) -> tuple[float, float]:
    """Return the distance and time of closest approach for a relative position and velocity.

    If the range is not decreasing, return the current range and 0.
    """
    closing = -(x * vx + y * vy)
    if closing <= 0:
        return math.sqrt(x * x + y * y), 0.0
    speed_squared = vx * vx + vy * vy
    return abs(x * vy - y * vx) / math.sqrt(speed_squared), closing / speed_squared


@jit_no_alloc
def is_inside_area(ship: Ship, area: Area, x: float, y: float) -> bool:
    """Return whether (x, y), relative to `ship`, is inside its `area`."""
    ahead, abeam = to_ship_frame(ship, x, y)
    return (ahead / (area[0] if ahead > 0 else area[1])) ** 2 + (abeam / area[2]) ** 2 <= 1


@jit_no_alloc
def compute_support(area: Area, ahead: float, abeam: float) -> float:
    """Evaluate the support function of `area` for a direction in its ship's frame."""
    return math.sqrt((ahead * (area[0] if ahead > 0 else area[1])) ** 2 + (abeam * area[2]) ** 2)


@jit_no_alloc
def has_overlap(ship: Ship, area: Area, other: Ship, other_area: Area, x: float, y: float) -> bool:
    """Return whether two ships' areas overlap. (x, y) is `other` relative to `ship`.

    Convex areas are disjoint exactly if, in some direction, the sum of their supports is less than
    the distance. That sum is convex along a line of directions, so golden-section search finds it.
    """
    distance = math.sqrt(x * x + y * y)
    if distance > max(area) + max(other_area):
        return False
    if distance <= min(area) + min(other_area):
        return True

    def sum_supports(tilt: float) -> float:
        east, north = (x + tilt * y) / distance, (y - tilt * x) / distance
        support = compute_support(area, *to_ship_frame(ship, east, north))
        return support + compute_support(other_area, *to_ship_frame(other, -east, -north))

    # At larger tilts, the supports of the inscribed circles alone exceed the distance.
    high = distance / (min(area) + min(other_area))
    low = -high
    for _ in range(20):
        left, right = high - _GOLDEN_RATIO * (high - low), low + _GOLDEN_RATIO * (high - low)
        left_support, right_support = sum_supports(left), sum_supports(right)
        if min(left_support, right_support) < distance:
            return False
        low, high = (low, right) if left_support < right_support else (left, high)
    return True
