"""A ship's tracker: COLREGs roles, stages and violations, from positions and velocities only.

The environments update it after each step, and scoring updates it along finished tracks.
"""

import math

from rlkit.envs.ship import dynamics, geometry, maneuver_rules
from rlkit.envs.ship.dynamics import compute_blocking_area, compute_watching_area
from rlkit.envs.ship.geometry import compute_cpa, has_overlap, wrap_angle
from rlkit.envs.ship.maneuver_rules import COURSE_TOLERANCE, SPEED_TOLERANCE
from rlkit.envs.ship.records import Rules, Ship
from rlkit.envs.ship.settings import MIN_MOVING_SPEED
from rlkit.envs.ship.target_state import (
    ActionPhase,
    Obligations,
    Role,
    Situation,
    Stage,
    TargetState,
    Violation,
    forbids_port_turn,
    is_stand_on,
)
from rlkit.jit.decorators import jit_no_alloc

# A ship must stand on only if it is steady and within this distance of its route.
_MAX_STAND_ON_CROSS_TRACK = 50.0
# Prevents rounding errors from failing a case whose range increases from the start.
_RANGE_TOLERANCE = 0.01


@jit_no_alloc
def classify_role(own: Ship, other: Ship, rules: Rules) -> Role:
    x, y = other.x - own.x, other.y - own.y
    bearing = wrap_angle(math.atan2(x, y) - own.heading)
    aspect = wrap_angle(math.atan2(-x, -y) - other.heading)
    is_overtaking = abs(aspect) > rules.overtaking_angle and own.speed > other.speed
    is_overtaken = abs(bearing) > rules.overtaking_angle and other.speed > own.speed
    is_stationary = other.vx**2 + other.vy**2 < MIN_MOVING_SPEED**2
    if rules.mutual_roles and (is_stationary or (other.hampered and not is_overtaken)):
        return Role.KEEP_CLEAR
    if is_overtaking or is_overtaken:
        return Role.OVERTAKING if is_overtaking else Role.OVERTAKEN
    if max(abs(bearing), abs(aspect)) <= rules.head_on_angle:
        return Role.HEAD_ON
    if not rules.mutual_roles:
        return Role.GIVE_WAY if bearing >= 0 else Role.STAND_ON
    # This angle has the opposite sign for the other ship, so the two never both stand on.
    from_reciprocal = bearing - aspect
    if abs(from_reciprocal) <= rules.head_on_angle and abs(bearing + aspect) < math.pi:
        return Role.HEAD_ON
    return Role.GIVE_WAY if from_reciprocal >= 0 else Role.STAND_ON


@jit_no_alloc
def compute_stage(own: Ship, other: Ship, x: float, y: float, rules: Rules) -> Stage:
    """Return the stage with `other` at (x, y) relative to `own`."""
    area = compute_blocking_area(other, rules)
    if has_overlap(own, compute_blocking_area(own, rules), other, area, x, y):
        return Stage.COLLISION if geometry.is_inside_area(other, area, -x, -y) else Stage.BLOCKING
    own_area, area = compute_watching_area(own, rules), compute_watching_area(other, rules)
    return Stage.WATCHING if has_overlap(own, own_area, other, area, x, y) else Stage.CLEAR


@jit_no_alloc
def update_tracker(situation: Situation, own_index: int, time: float) -> None:
    """Update the targets and obligations of `situation`. A `time` of 0 resets them."""
    own, ships, targets, obligations, _, _, rules = situation
    obligations.time, obligations.step_violations, obligations.urgent_index = time, 0, -1
    maneuver_rules.update_movements(own, obligations, rules)
    # After a forbidden route turn, the ship stands on with its course from before that turn.
    was_holding = obligations.holds_base_course and time != 0
    is_steady = _is_steady(own, obligations.base_course if was_holding else own.route_course)
    release_stage = Stage.BLOCKING if rules.is_study else Stage.WATCHING

    may_act = False
    for index in range(len(ships)):
        target = targets[index]
        if time == 0:
            target.was_tracked = target.in_sight = False
            target.violations = target.worst_stage = 0
        if index == own_index or ships[index].absent:
            target.role, target.stage = Role.NONE, Stage.CLEAR
            target.in_sight = target.is_threat = target.forbids_route_turn = False
            continue
        had_role = target.in_sight and target.role > 0
        violations = _update_position(own, ships[index], target, rules)
        violations |= _update_role(own, ships[index], target, obligations, rules)
        if target.role and not had_role:
            target.released = not is_steady or abs(own.cross_track) > _MAX_STAND_ON_CROSS_TRACK
        if is_stand_on(target.role):
            target.released |= target.stage >= release_stage or 0 < target.tcpa < rules.release_time
        if target.role and (target.released or not is_stand_on(target.role)):
            may_act = True
        violations |= Violation.TURNED_TO_PORT * _check_port_turn(own, target, had_role, rules)
        target.violations |= violations
        obligations.step_violations |= violations
        urgent = obligations.urgent_index
        if urgent < 0 or _is_more_urgent(target, targets[urgent]):
            obligations.urgent_index = index

    obligations.stand_on = obligations.port_turn_forbidden = obligations.holds_base_course = False
    obligations.base_course, exemption_count = own.route_course, 0
    for index in range(len(ships)):
        target = targets[index]
        if target.in_sight and target.had_role and own.port_room < math.inf:
            exemption_count += maneuver_rules.is_channel_side_exempt(own, ships[index], target)
        if not target.role:
            continue
        if forbids_port_turn(target.role) and not target.lacks_sea_room:
            obligations.port_turn_forbidden = True
        if target.forbids_route_turn:
            obligations.holds_base_course, obligations.base_course = True, target.base_course
        # A ship that must act for one target cannot stand on for another.
        target.released |= may_act
        if not may_act:
            obligations.stand_on = True
            if not is_steady:
                target.violations |= Violation.DID_NOT_STAND_ON
                obligations.step_violations |= Violation.DID_NOT_STAND_ON
    maneuver_rules.check_channel_side(own, obligations, exemption_count > 0)


@jit_no_alloc
def _is_steady(own: Ship, course: float) -> bool:
    return (
        abs(wrap_angle(own.course - course)) < COURSE_TOLERANCE + own.course_slack
        and abs(own.speed - own.route_speed) < SPEED_TOLERANCE * own.route_speed + own.speed_slack
    )


@jit_no_alloc
def _check_port_turn(own: Ship, target: TargetState, had_role: bool, rules: Rules) -> bool:
    """Return whether `own` turned to port of its route, or with it while at risk (Rule 17c)."""
    if not forbids_port_turn(target.role) or target.lacks_sea_room:
        target.forbids_route_turn = False
        return False
    if rules.mutual_roles and had_role and target.requires_action:
        route_turns = wrap_angle(own.route_course - target.base_course) < -COURSE_TOLERANCE
        target.forbids_route_turn |= route_turns and 0 < target.tcpa < rules.risk_time
    if target.forbids_route_turn:
        return wrap_angle(own.course - target.base_course) < -COURSE_TOLERANCE
    target.base_course = own.route_course
    course_error = wrap_angle(own.course - own.route_course)
    return course_error < -COURSE_TOLERANCE - own.course_slack and own.cross_track < 0


@jit_no_alloc
def _is_more_urgent(target: TargetState, other: TargetState) -> bool:
    """Compare by stage, then by TCPA. Receding targets come last, in order of range."""
    if target.stage != other.stage:
        return target.stage > other.stage
    if target.tcpa > 0:
        return not 0 < other.tcpa <= target.tcpa
    return not other.tcpa > 0 and target.range < other.range


@jit_no_alloc
def _initialize_target(own: Ship, other: Ship, target: TargetState, rules: Rules) -> None:
    target.was_tracked, target.last_threat_time = True, -math.inf
    target.initial_range = target.min_range = target.range
    target.safe_distance = min(rules.safe_distance, target.range) - _RANGE_TOLERANCE
    fore_extents = compute_blocking_area(own, rules)[0] + compute_blocking_area(other, rules)[0]
    target.clearance = max(rules.clearance, fore_extents)
    target.role, target.action_phase = Role.NONE, ActionPhase.NOT_STARTED
    target.timing_grade = target.apparent_grade = 1.0
    target.had_role = target.is_threat = target.requires_action = target.lacks_sea_room = False
    target.requires_port_passing = target.forbids_route_turn = target.exempts_channel_side = False


@jit_no_alloc
def _update_position(own: Ship, other: Ship, target: TargetState, rules: Rules) -> int:
    """Update the range and stage of `target`. Return `CROSSED_AHEAD` if that occurred, or 0."""
    x, y = other.x - own.x, other.y - own.y
    ahead, abeam = geometry.to_ship_frame(other, -x, -y)
    target.range, target.stage = math.sqrt(x * x + y * y), compute_stage(own, other, x, y, rules)
    if not target.was_tracked:
        _initialize_target(own, other, target, rules)
    crossed = False
    if target.in_sight:
        # The CPA may lie between two updates.
        dx, dy = x - target.x, y - target.y
        distance, fraction = compute_cpa(target.x, target.y, dx, dy)
        if 0 < fraction < 1:
            target.min_range = min(target.min_range, distance)
            cpa_x, cpa_y = target.x + fraction * dx, target.y + fraction * dy
            stage = compute_stage(own, other, cpa_x, cpa_y, rules)
            target.worst_stage = max(target.worst_stage, stage.value)
        crossed = target.role == Role.GIVE_WAY and (abeam > 0) != (target.lateral_offset > 0)
    else:
        # The TCPA from before a gap in the track must not count as a passing.
        target.tcpa = 0.0
    target.x, target.y, target.lateral_offset, target.in_sight = x, y, abeam, True
    target.min_range = min(target.min_range, target.range)
    target.worst_stage = max(target.worst_stage, target.stage)
    return Violation.CROSSED_AHEAD * (crossed and 0 < ahead < rules.bow_crossing_distance)


@jit_no_alloc
def _update_role(
    own: Ship, other: Ship, target: TargetState, obligations: Obligations, rules: Rules
) -> int:
    """Update the CPA and role of `target`, and return the maneuver violations of this step."""
    vx, vy, was_closing = other.vx - own.vx, other.vy - own.vy, target.tcpa > 0
    target.dcpa, target.tcpa = compute_cpa(target.x, target.y, vx, vy)
    is_imminent = target.tcpa < rules.risk_time or obligations.time == 0
    is_new = not target.role and target.tcpa > 0 and target.dcpa < target.clearance and is_imminent
    if is_new:
        target.role = classify_role(own, other, rules)
        if not target.had_role:
            target.had_role, target.initial_reversal_count = True, obligations.reversal_count
    if not target.had_role:
        return 0
    if target.role and not target.requires_action:
        own_vx, own_vy = dynamics.compute_ground_velocity(own.route_course, own.route_speed, rules)
        route_dcpa = compute_cpa(target.x, target.y, other.vx - own_vx, other.vy - own_vy)[0]
        target.requires_action = min(route_dcpa, target.dcpa) < target.safe_distance
        obligations.required_action_count += target.requires_action
    has_passed = was_closing and not target.tcpa
    violations = maneuver_rules.check_maneuver(own, target, obligations, is_new, has_passed, rules)
    if target.x * vx + target.y * vy > 0 and target.range > target.clearance:
        target.role, target.lacks_sea_room, target.requires_port_passing = Role.NONE, False, False
    return violations
