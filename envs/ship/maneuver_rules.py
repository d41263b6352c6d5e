"""Checks that maneuvers are early, readily apparent and steady (Rules 8, 9, 14 and 16).

docs/ship-score.md defines each term. Updates may come at any interval up to 30 s.
"""

import math

from rlkit.envs.ship import shore
from rlkit.envs.ship.dynamics import compute_guidance_course
from rlkit.envs.ship.geometry import wrap_angle
from rlkit.envs.ship.records import Records, Rules, Ship
from rlkit.envs.ship.target_state import (
    ActionPhase,
    Movement,
    Obligations,
    Role,
    TargetState,
    Violation,
)
from rlkit.jit.decorators import jit_no_alloc

COURSE_TOLERANCE, SPEED_TOLERANCE = math.radians(5), 0.05
APPARENT_TURN, APPARENT_SPEED_FRACTION = math.radians(30), 0.5
MAX_SPARE_REVERSALS = 4
_LATE_TCPA = 360.0
# A movement continues while it gains half a tolerance per window: 5 degrees per minute. For a
# ship whose lags exceed the reference lags, the window is proportionally longer.
_WINDOW, _REFERENCE_TURN_LAG, _REFERENCE_SPEED_LAG = 30.0, 50.0, 60.0
_REVERSAL_ANGLE, _REVERSALS_PER_TARGET = math.radians(10), 2
# A shorter threat may be a transient of a turn, and a shorter interruption does not end a threat.
_THREAT_DEBOUNCE_TIME = 60.0
# Rule 9 is violated when less than this fraction of the channel lies to port for this long.
_MIN_PORT_FRACTION, _MAX_WRONG_SIDE_TIME = 0.4, 180.0
_EPSILON = 1e-4


@jit_no_alloc
def _compute_course_window(own: Ship, rules: Rules) -> float:
    return _WINDOW * max(rules.hull.nomoto_lag / own.agility / _REFERENCE_TURN_LAG, 1.0)


@jit_no_alloc
def update_movements(own: Ship, obligations: Obligations, rules: Rules) -> None:
    """Update the movements and the reversal count from the current course and speed of `own`."""
    time, course, speed = obligations.time, obligations.course_movement, obligations.speed_movement
    if time == 0:
        obligations.total_turn = obligations.swing_extreme = obligations.min_total_turn = 0.0
        obligations.swing_side = obligations.wrong_side_start_time = 0.0
        obligations.reversal_count = obligations.required_action_count = 0
        obligations.channel_violations = obligations.leg_index = 0
        obligations.previous_course = own.course
        course.sample_value, speed.sample_value = 0.0, own.speed
        for movement in course, speed:
            movement.slow_change = movement.direction = movement.magnitude = 0.0
            movement.id, movement.active_time, movement.sample_time = 0, -math.inf, 0.0
        return
    obligations.total_turn += wrap_angle(own.course - obligations.previous_course)
    obligations.previous_course = own.course
    window = _compute_course_window(own, rules)
    _update_movement(course, time, obligations.total_turn, COURSE_TOLERANCE / 2, window)
    window = _WINDOW * max(rules.hull.speed_lag / _REFERENCE_SPEED_LAG, 1.0)
    _update_movement(speed, time, own.speed, SPEED_TOLERANCE / 2 * own.route_speed, window)
    _count_reversals(obligations)
    # Turns that the route requires do not count as reversals.
    if own.leg_index > obligations.leg_index:
        obligations.leg_index, obligations.swing_side = own.leg_index, 0.0
        obligations.swing_extreme = obligations.min_total_turn = obligations.total_turn


@jit_no_alloc
def _update_movement(
    movement: Movement, time: float, value: float, threshold: float, window: float
) -> None:
    change, elapsed = value - movement.sample_value, time - movement.sample_time
    direction, was_active = math.copysign(1, change), _is_active(movement)
    is_fast = abs(change) * (1 + _EPSILON) >= threshold * max(elapsed / window, 1.0)
    if is_fast and not (was_active and direction == movement.direction):
        # A turn starts slowly, so the preceding slow change belongs to the new movement.
        movement.id, movement.direction = movement.id + 1, direction
        movement.sample_magnitude = max(direction * movement.slow_change, 0.0)
    if is_fast or was_active:
        movement.magnitude = movement.sample_magnitude + max(movement.direction * change, 0.0)
    if is_fast:
        movement.sample_magnitude, movement.active_time = movement.magnitude, time
    if is_fast or elapsed >= window:
        movement.slow_change = 0.0 if is_fast else change
        movement.sample_value, movement.sample_time = value, time


@jit_no_alloc
def _is_active(movement: Movement) -> bool:
    return movement.active_time >= movement.sample_time


@jit_no_alloc
def _count_reversals(obligations: Obligations) -> None:
    turn, side, extreme = obligations.total_turn, obligations.swing_side, obligations.swing_extreme
    if not side:
        high, low = max(extreme, turn), min(obligations.min_total_turn, turn)
        obligations.swing_extreme, obligations.min_total_turn = high, low
        if high - low >= _REVERSAL_ANGLE - _EPSILON:
            obligations.swing_side, obligations.swing_extreme = 1.0 if turn == high else -1.0, turn
    elif side * (turn - extreme) > 0:
        obligations.swing_extreme = turn
    elif side * (extreme - turn) >= _REVERSAL_ANGLE - _EPSILON:
        obligations.reversal_count += 1
        obligations.swing_side, obligations.swing_extreme = -side, turn


@jit_no_alloc
def _count_spare_reversals(target: TargetState, obligations: Obligations) -> int:
    limit = _REVERSALS_PER_TARGET * max(obligations.required_action_count, 1)
    return limit - obligations.reversal_count + target.initial_reversal_count


@jit_no_alloc
def count_min_spare_reversals(targets: Records[TargetState], obligations: Obligations) -> int:
    """Return how many more reversals are allowed before a `DITHERED` violation for any target."""
    count = MAX_SPARE_REVERSALS
    for target in targets:
        if target.role:
            count = min(count, _count_spare_reversals(target, obligations))
    return count


@jit_no_alloc
def check_maneuver(
    own: Ship,
    target: TargetState,
    obligations: Obligations,
    is_new_role: bool,
    has_passed: bool,
    rules: Rules,
) -> int:
    """Update the grades of `target`, and return the violations toward it in this step."""
    time, role, was_threat, violations = obligations.time, target.role, target.is_threat, 0
    target.is_threat = role > 0 and target.tcpa > 0 and target.dcpa < target.safe_distance
    if target.is_threat:
        if not was_threat:
            _start_threat(own, target, time)
        target.last_threat_time = time
        is_persistent = time - target.threat_start_time >= _THREAT_DEBOUNCE_TIME
        target.requires_port_passing |= role == Role.HEAD_ON and (is_new_role or is_persistent)
        if role in (Role.HEAD_ON, Role.GIVE_WAY, Role.OVERTAKING):
            # A turn toward the target's stern reduces the TCPA temporarily.
            if not (was_threat and _is_active(obligations.course_movement)):
                target.cpa_time = time + target.tcpa
            remaining_time = max(target.tcpa, target.cpa_time - time)
            timing = remaining_time / min(_LATE_TCPA, target.initial_tcpa / 2)
            target.timing_grade = min(target.timing_grade, timing)
            violations |= Violation.ACTED_LATE * (timing < 1)

    if role in (Role.HEAD_ON, Role.GIVE_WAY) and not target.lacks_sea_room:
        if target.action_phase == ActionPhase.NOT_STARTED and (target.is_threat or was_threat):
            _detect_action(own, target, obligations, rules)
        if has_passed and target.requires_port_passing and target.lateral_offset > 1:
            violations |= Violation.WRONG_SIDE
    if target.action_phase == ActionPhase.IN_PROGRESS:
        _grade_action(own, target, obligations, rules)
        if target.action_phase == ActionPhase.GRADED and target.apparent_grade < 1:
            violations |= Violation.NOT_APPARENT
    if target.range <= target.min_range and _count_spare_reversals(target, obligations) < 0:
        violations |= Violation.DITHERED
    return violations


@jit_no_alloc
def _start_threat(own: Ship, target: TargetState, time: float) -> None:
    target.threat_start_time = time
    if time - target.last_threat_time <= _THREAT_DEBOUNCE_TIME:
        return
    target.initial_tcpa = target.tcpa
    if target.action_phase == ActionPhase.NOT_STARTED:
        target.reference_course, target.min_turn, target.max_turn = own.course, 0.0, 0.0
        target.min_speed = target.max_speed = own.speed
        offset = target.lateral_offset if target.role == Role.HEAD_ON else 0.0
        target.lacks_sea_room = own.starboard_room - shore.OFFING < target.safe_distance + offset


@jit_no_alloc
def _detect_action(own: Ship, target: TargetState, obligations: Obligations, rules: Rules) -> None:
    """Start grading if the course or speed has changed, other than to rejoin the route.

    The threshold is five times lower if the change has cleared `target`.
    """
    for course in own.route_course, compute_guidance_course(own, rules):
        turn = wrap_angle(course - target.reference_course)
        target.min_turn, target.max_turn = min(target.min_turn, turn), max(target.max_turn, turn)
    target.min_speed = min(target.min_speed, own.route_speed)
    target.max_speed = max(target.max_speed, own.route_speed)
    turn = wrap_angle(own.course - target.reference_course)
    course_change = max(turn - target.max_turn, target.min_turn - turn) / COURSE_TOLERANCE
    speed_change = max(own.speed - target.max_speed, target.min_speed - own.speed)
    change = max(course_change, speed_change / (SPEED_TOLERANCE * own.route_speed))
    if change > (1.0 if target.is_threat else 0.2):
        time, movement = obligations.time, obligations.course_movement
        target.action_phase = ActionPhase.IN_PROGRESS
        target.action_time, target.apparent_grade = time, 0.0
        # The last few degrees of a turn are slow, and are not a new movement.
        is_recent = time - movement.active_time <= 3 * _compute_course_window(own, rules)
        continues = _is_active(movement) or (is_recent and movement.direction * turn > 0)
        target.movement_id = movement.id + (not continues)


@jit_no_alloc
def _grade_action(own: Ship, target: TargetState, obligations: Obligations, rules: Rules) -> None:
    """Update `apparent_grade`, and end the action once that is 1 or its movement has ended."""
    course, speed = obligations.course_movement, obligations.speed_movement
    is_same_movement = course.id == target.movement_id
    turn_grade = course.magnitude / APPARENT_TURN * is_same_movement
    speed_grade = (1 - own.speed / target.max_speed) / (1 - APPARENT_SPEED_FRACTION)
    speed_grade *= own.speed < target.min_speed
    target.apparent_grade = max(max(target.apparent_grade, turn_grade), speed_grade)
    if target.apparent_grade >= 1 - _EPSILON:
        target.action_phase, target.apparent_grade = ActionPhase.GRADED, 1.0
        return
    elapsed = obligations.time - target.action_time
    may_start = course.id < target.movement_id and elapsed < _compute_course_window(own, rules)
    is_slowing = _is_active(speed) and speed.direction < 0
    if not (may_start or is_slowing or (is_same_movement and _is_active(course))):
        target.action_phase = ActionPhase.GRADED


@jit_no_alloc
def is_channel_side_exempt(own: Ship, other: Ship, target: TargetState) -> bool:
    """Return whether `own` has yet to pass a target that it may pass on the channel's port side."""
    if target.lacks_sea_room or target.role in (Role.OVERTAKING, Role.KEEP_CLEAR):
        target.exempts_channel_side = True
    east, north = math.sin(own.route_course), math.cos(own.route_course)
    is_ahead = target.x * east + target.y * north > 0
    is_slower = other.vx * east + other.vy * north < own.route_speed
    is_near = target.range < 1.5 * target.clearance
    return target.exempts_channel_side and (target.role > 0 or is_near or (is_ahead and is_slower))


@jit_no_alloc
def check_channel_side(own: Ship, obligations: Obligations, is_exempt: bool) -> None:
    """Record a violation of Rule 9, unless `is_exempt` or `own` is returning to its side."""
    width = own.port_room + own.starboard_room
    is_wrong_side = width <= shore.MAX_NARROW_WIDTH and own.port_room < _MIN_PORT_FRACTION * width
    is_returning = wrap_angle(own.course - own.route_course) > COURSE_TOLERANCE
    if is_exempt or is_returning or not is_wrong_side:
        obligations.wrong_side_start_time = obligations.time
    if obligations.time - obligations.wrong_side_start_time >= _MAX_WRONG_SIDE_TIME:
        obligations.step_violations |= Violation.WRONG_CHANNEL_SIDE
        obligations.channel_violations |= Violation.WRONG_CHANNEL_SIDE
