"""The dynamics of one ship: the Nomoto turning model, the autopilot and route following."""

import math

from rlkit.arrays import Floats
from rlkit.envs.ship import geometry
from rlkit.envs.ship.geometry import Area, Vector, compute_support, to_velocity, wrap_angle
from rlkit.envs.ship.records import Leg, Records, Rules, Ship
from rlkit.envs.ship.settings import MIN_MOVING_SPEED
from rlkit.jit.decorators import jit_no_alloc

# With a higher agility, a boat would turn faster than the rudder lag and the 1 s step can resolve.
_MIN_AGILITY, _MAX_AGILITY = 0.1, 4.0
_WATCHING_FACTOR = 5


@jit_no_alloc
def initialize_ship(
    ship: Ship, legs: Records[Leg], particulars: Floats, waypoints: Floats, rules: Rules
) -> None:
    """Fill `ship` and `legs` from the ship's rows of a `Scenario`."""
    course, speed, ship.length, ship.beam, hampered = particulars
    ship.hampered, ship.absent = hampered > 0, False
    ship.order_turn, ship.order_speed_fraction, ship.order_side = 0.0, 1.0, 0.0
    ship.port_room = ship.starboard_room = math.inf
    ship.x, ship.y = waypoints[0, 0], waypoints[0, 1]
    ship.yaw_rate = ship.rudder = ship.odometer = length_after = 0.0
    ship.leg_index, ship.leg_count = 0, len(waypoints) - 1
    set_ground_motion(ship, course, speed, rules)
    for index in range(len(waypoints) - 2, -1, -1):
        leg, start, end = legs[index], waypoints[index], waypoints[index + 1]
        east, north = end[0] - start[0], end[1] - start[1]
        leg.x, leg.y, leg.speed, leg.length_after = start[0], start[1], end[2], length_after
        leg.length, leg.course = math.hypot(east, north), math.atan2(east, north)
        leg.direction_x, leg.direction_y = east / leg.length, north / leg.length
        length_after += leg.length
    # The Nomoto gain is proportional to speed over length, and the lag to its inverse.
    agility = legs[0].speed / ship.length * rules.hull.length / rules.hull_speed
    ship.agility = min(max(agility, _MIN_AGILITY), _MAX_AGILITY)
    update_route_progress(ship, legs, rules)


@jit_no_alloc
def _set_heading(ship: Ship, heading: float) -> None:
    ship.heading = wrap_angle(heading)
    ship.heading_x, ship.heading_y = math.sin(heading), math.cos(heading)


@jit_no_alloc
def _compensate_current(course: float, speed: float, rules: Rules) -> tuple[float, float]:
    """Return the course and speed through the water that make `course` and `speed` good."""
    if not rules.has_current:
        return course, speed
    x, y = speed * math.sin(course) - rules.current_x, speed * math.cos(course) - rules.current_y
    return math.atan2(x, y), math.sqrt(x * x + y * y)


@jit_no_alloc
def compute_ground_velocity(course: float, speed: float, rules: Rules) -> Vector:
    """Add the current to a `course` and `speed` through the water."""
    return speed * math.sin(course) + rules.current_x, speed * math.cos(course) + rules.current_y


@jit_no_alloc
def set_ground_motion(ship: Ship, course: float, speed: float, rules: Rules) -> None:
    """Set the heading and velocity of `ship` from its `course` and `speed` over ground."""
    heading, ship.speed = course, speed
    if speed >= MIN_MOVING_SPEED:
        heading, ship.speed = _compensate_current(course, speed, rules)
    _set_heading(ship, heading)
    ship.course, ship.ground_speed = ship.heading, speed
    ship.vx, ship.vy = to_velocity(course, speed)


@jit_no_alloc
def apply_track_row(ship: Ship, row: Floats, rules: Rules) -> None:
    """Set the position and motion of `ship` from a row of `Tracks`."""
    ship.absent = math.isnan(row[0])
    if ship.absent:
        return
    ship.x, ship.y = row[0], row[1]
    set_ground_motion(ship, row[2], row[3], rules)
    _set_heading(ship, row[4])
    # At such low speeds, the reported course is mostly noise.
    if ship.speed < 2 * MIN_MOVING_SPEED:
        ship.course = ship.heading


@jit_no_alloc
def compute_turn_lag(ship: Ship, rules: Rules) -> float:
    """Return the seconds by which the heading lags an order under the autopilot."""
    lag = (rules.hull.yaw_damping + 1 / rules.hull.nomoto_gain) / rules.hull.heading_gain
    return lag / ship.agility + rules.max_rudder / rules.rudder_rate


@jit_no_alloc
def compute_blocking_area(ship: Ship, rules: Rules) -> Area:
    hull, scale = rules.hull, ship.length / rules.hull.length
    return scale * hull.blocking_fore, scale * hull.blocking_aft, scale * hull.blocking_abeam


@jit_no_alloc
def compute_watching_area(ship: Ship, rules: Rules) -> Area:
    fore, aft, abeam = compute_blocking_area(ship, rules)
    length, beam = ship.length, min(ship.beam, abeam)
    return (
        length + _WATCHING_FACTOR * (fore - length),
        length + _WATCHING_FACTOR * (aft - length),
        beam + _WATCHING_FACTOR * (abeam - beam),
    )


@jit_no_alloc
def compute_yaw_decay(ship: Ship, rules: Rules) -> float:
    """Return the fraction of the yaw rate that remains after 1 s with the rudder amidships."""
    return math.exp(-ship.agility / rules.hull.nomoto_lag)


@jit_no_alloc
def integrate_yaw(ship: Ship, rules: Rules, decay: float) -> float:
    """Solve the Nomoto model exactly over 1 s, and return the change of heading."""
    steady_rate = rules.hull.nomoto_gain * ship.agility * ship.rudder
    excess_rate = ship.yaw_rate - steady_rate
    ship.yaw_rate = steady_rate + excess_rate * decay
    return steady_rate + excess_rate * ((1 - decay) * rules.hull.nomoto_lag / ship.agility)


@jit_no_alloc
def run_autopilot(ship: Ship, course: float, speed: float, rules: Rules) -> None:
    """Steer `ship` toward `course` and `speed` for one environment step, in 1 s substeps."""
    decay = compute_yaw_decay(ship, rules)
    # The damping scales with the lag. Otherwise the rudder of a small, fast ship would oscillate.
    damping = rules.hull.yaw_damping / ship.agility
    error = wrap_angle(course - ship.heading)
    # Substeps are sequentially dependent, and a division would be a third of their latency.
    rudder_gain, speed_gain = 1 / rules.hull.rudder_lag, 1 / rules.hull.speed_lag
    for _ in range(rules.step_seconds):
        command = rules.hull.heading_gain * error - damping * ship.yaw_rate
        command = min(max(command, -rules.max_rudder), rules.max_rudder)
        rate = (command - ship.rudder) * rudder_gain
        ship.rudder += min(max(rate, -rules.rudder_rate), rules.rudder_rate)
        turn = integrate_yaw(ship, rules, decay)
        error -= turn
        ship.speed += (speed - ship.speed) * speed_gain
        ship.x += ship.speed * (ship.heading_x + ship.heading_y * turn / 2)
        ship.y += ship.speed * (ship.heading_y - ship.heading_x * turn / 2)
        ship.odometer += ship.speed
        _set_heading(ship, ship.heading + turn)
    ship.x += rules.current_x * rules.step_seconds
    ship.y += rules.current_y * rules.step_seconds
    ship.course = ship.heading
    ship.vx = ship.speed * ship.heading_x + rules.current_x
    ship.vy = ship.speed * ship.heading_y + rules.current_y


@jit_no_alloc
def move_along_route(ship: Ship, legs: Records[Leg], rules: Rules) -> None:
    """Move a non-reactive target exactly along `legs`, and straight ahead after the last."""
    leg, speed_gain = legs[ship.leg_index], 1 / rules.hull.speed_lag
    speed, odometer = ship.ground_speed, ship.odometer
    for _ in range(rules.step_seconds):
        speed += (leg.speed - speed) * speed_gain
        odometer += speed
    ship.odometer = odometer
    along = odometer - (legs[0].length + legs[0].length_after - leg.length - leg.length_after)
    while along > leg.length and ship.leg_index + 1 < ship.leg_count:
        along -= leg.length
        ship.leg_index += 1
        leg = legs[ship.leg_index]
    ship.x, ship.y = leg.x + along * leg.direction_x, leg.y + along * leg.direction_y
    if rules.has_current:
        set_ground_motion(ship, leg.course, speed, rules)
        return
    ship.heading, ship.heading_x, ship.heading_y = leg.course, leg.direction_x, leg.direction_y
    ship.speed = ship.ground_speed = speed
    ship.vx, ship.vy = speed * leg.direction_x, speed * leg.direction_y


@jit_no_alloc
def update_route_progress(ship: Ship, legs: Records[Leg], rules: Rules) -> None:
    """Update the route fields of `ship`. The next leg starts early enough to turn onto it."""
    while True:
        index, leg = ship.leg_index, legs[ship.leg_index]
        x, y = ship.x - leg.x, ship.y - leg.y
        along, ship.cross_track = geometry.project_vector(x, y, leg.direction_x, leg.direction_y)
        if index + 1 == ship.leg_count:
            break
        turn = wrap_angle(legs[index + 1].course - leg.course)
        slope = math.tan(min(max(turn, -2.0), 2.0) / 2)
        turn_time = rules.hull.nomoto_lag + 1 / (rules.hull.nomoto_gain * rules.max_rudder)
        turn_distance = turn_time * leg.speed / ship.agility
        # Switch at the bisector of the two legs, moved back by the distance that the turn takes.
        if along + ship.cross_track * slope + turn_distance * abs(slope) < leg.length:
            break
        ship.leg_index += 1
    ship.leg_distance_to_go = leg.length - along
    ship.distance_to_go = ship.leg_distance_to_go + leg.length_after
    ship.route_course, ship.route_speed = _compensate_current(leg.course, leg.speed, rules)
    ship.course_slack = ship.speed_slack = 0.0
    if index and along < 2 * rules.look_ahead:
        ship.course_slack = abs(wrap_angle(leg.course - legs[index - 1].course))
        ship.speed_slack = abs(leg.speed - legs[index - 1].speed)


@jit_no_alloc
def compute_guidance_course(ship: Ship, rules: Rules) -> float:
    """Return the line-of-sight course to the point `look_ahead` further along the route."""
    return ship.route_course - compute_intercept_angle(ship.cross_track, rules)


@jit_no_alloc
def compute_intercept_angle(cross_track: float, rules: Rules) -> float:
    angle = math.atan2(cross_track, rules.look_ahead)
    return min(max(angle, -rules.max_intercept), rules.max_intercept)


@jit_no_alloc
def compute_route_duration(ship: Ship, legs: Records[Leg]) -> float:
    duration = 0.0
    for index in range(ship.leg_count):
        duration += legs[index].length / legs[index].speed
    return duration


@jit_no_alloc
def compute_required_dcpa(
    own: Ship, own_velocity: Vector, other: Ship, position: Vector, velocity: Vector, rules: Rules
) -> float:
    """Return the smallest DCPA that keeps the safe distance and the blocking areas disjoint.

    `position` and `velocity` are those of `other`, relative to `own`.
    """
    side = math.copysign(1, position[0] * velocity[1] - position[1] * velocity[0])
    scale = side / (math.sqrt(velocity[0] ** 2 + velocity[1] ** 2) + 1e-9)
    # The unit vector from `own` to `other` at the CPA.
    x, y = velocity[1] * scale, -velocity[0] * scale
    (vx, vy), speed = own_velocity, math.sqrt(own_velocity[0] ** 2 + own_velocity[1] ** 2)
    heading = (vx / speed, vy / speed) if speed else (own.heading_x, own.heading_y)
    area, other_area = compute_blocking_area(own, rules), compute_blocking_area(other, rules)
    support = compute_support(area, *geometry.project_vector(x, y, *heading))
    other_support = compute_support(other_area, *geometry.to_ship_frame(other, -x, -y))
    return max(rules.safe_distance, support + other_support)
