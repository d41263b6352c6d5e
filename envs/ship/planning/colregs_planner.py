"""The COLREGs planner: one large alteration, held until a parallel course clears every target.

Velocities are through the water. A margin of 1 is just enough to pass safely.
"""

import math

import numpy as np

from rlkit.envs.ship import dynamics, shore
from rlkit.envs.ship.geometry import Vector, compute_cpa, rotate_vector, to_velocity, wrap_angle
from rlkit.envs.ship.maneuver_rules import APPARENT_SPEED_FRACTION
from rlkit.envs.ship.planning import nearest_planner
from rlkit.envs.ship.planning.nearest_planner import MAX_MARGIN, Plan
from rlkit.envs.ship.records import Ship
from rlkit.envs.ship.target_state import Obligations, Role, Situation, awaits_action, is_stand_on
from rlkit.jit.decorators import jit_no_alloc

# A margin of 1 is this multiple of the required DCPA.
_DCPA_ALLOWANCE = 1.06
# The margins required to issue a new order, and to ease an existing one.
_NEW_ORDER_MARGIN, _EASING_MARGIN = 1.3, 1.2
# An order is eased only if no new action is needed within this multiple of the horizon.
_EASING_HORIZON_FACTOR = 1.75
# The autopilot converges slowly, so an order must exceed the turn that has to be apparent.
_MIN_TURN, _TURN_TOLERANCE = math.radians(34.5), math.radians(3.5)
_TURNS = np.radians(np.arange(0, 121, 5))
_SINES, _COSINES = np.sin(_TURNS), np.cos(_TURNS)
_SPEED_FRACTIONS = 1.0, 0.4, 0.0
# Both are in units of velocity change divided by the route speed.
_SLOWING_COST, _SMALL_TURN_COST = 2.0, 6.0
# If no order clears, a new one must improve the margin by this much.
_MARGIN_HYSTERESIS = 0.15
# Land is considered if it would be reached within this time.
_LAND_HORIZON = 480.0
_BLOCKED_MARGIN = 0.5
# Targets within this many clearances are considered at any TCPA.
_NEAR_CLEARANCES = 3.0


@jit_no_alloc
def compute_margin(
    situation: Situation, first: Vector, switch_time: float, second: Vector, horizon: float
) -> tuple[float, float]:
    """Return the smallest margin to any target, and that target's TCPA.

    The own ship moves at velocity `first` until `switch_time`, and then at velocity `second`.
    """
    own, ships, targets, _, _, _, rules = situation
    # Model the response to the order as a delay, followed by an instantaneous change.
    change = own.speed * own.heading_x - first[0], own.speed * own.heading_y - first[1]
    along_squared = (change[0] * own.heading_x + change[1] * own.heading_y) ** 2
    is_slowing = (math.sqrt(first[0] ** 2 + first[1] ** 2) - own.speed) ** 2 > along_squared / 2
    lag = rules.hull.speed_lag if is_slowing else dynamics.compute_turn_lag(own, rules)
    near_clearances = _NEAR_CLEARANCES * (_EASING_HORIZON_FACTOR**2 if own.order_side else 1.0)
    min_margin, min_tcpa = MAX_MARGIN, 0.0
    for index in range(len(ships)):
        other, target = ships[index], targets[index]
        if not target.in_sight:
            continue
        delay = min(lag, target.tcpa)
        x, y, velocity = target.x - delay * change[0], target.y - delay * change[1], first
        other_vx, other_vy = other.vx - rules.current_x, other.vy - rules.current_y
        vx, vy = other_vx - first[0], other_vy - first[1]
        dcpa, tcpa = compute_cpa(x, y, vx, vy)
        if tcpa > switch_time or (not tcpa and switch_time < horizon):
            x, y, velocity = x + switch_time * vx, y + switch_time * vy, second
            vx, vy = other_vx - second[0], other_vy - second[1]
            dcpa, second_tcpa = compute_cpa(x, y, vx, vy)
            tcpa = switch_time + second_tcpa if tcpa or second_tcpa else 0.0
        # A slowly converging target is at close range long before its CPA.
        may_act = target.had_role and (target.released or not is_stand_on(target.role))
        is_near = may_act and target.range < near_clearances * target.clearance
        if not (0 < tcpa < horizon or (tcpa and is_near)):
            continue
        margin = MAX_MARGIN
        if dcpa < MAX_MARGIN * _DCPA_ALLOWANCE * target.clearance:
            required = dynamics.compute_required_dcpa(own, velocity, other, (x, y), (vx, vy), rules)
            margin = dcpa / min(_DCPA_ALLOWANCE * required, target.range)
        if target.role == Role.GIVE_WAY:
            margin = min(margin, nearest_planner.compute_bow_margin(other, x, y, vx, vy, rules))
        elif target.requires_port_passing and not target.lacks_sea_room and x * vy < y * vx:
            margin = min(margin, 0.1 / (1 + margin))
        if margin < min_margin:
            min_margin, min_tcpa = margin, tcpa
    return min_margin, min_tcpa


@jit_no_alloc
def _get_time_to_land(situation: Situation, start: Vector, velocity: Vector, limit: float) -> float:
    """Return the time to land at `velocity` from the relative `start`, or inf beyond `limit`."""
    own, _, _, _, grid, cells, rules = situation
    if not grid.column_count:
        return math.inf
    vx, vy = velocity[0] + rules.current_x, velocity[1] + rules.current_y
    x, y, speed = own.x + start[0], own.y + start[1], math.hypot(vx, vy)
    return shore.cast_ray(grid, cells, x, y, vx, vy, limit * speed, shore.OFFING) / speed


@jit_no_alloc
def compute_route_margin(situation: Situation, horizon: float) -> tuple[float, float]:
    """Return the margin and TCPA for rejoining the route and then following it."""
    own, _, targets, obligations, _, _, rules = situation
    speed = own.route_speed
    rejoining = to_velocity(dynamics.compute_guidance_course(own, rules), speed)
    following = to_velocity(own.route_course, speed)
    # Ignore land beyond the end of the leg.
    distance = max(own.leg_distance_to_go, rules.look_ahead * (own.distance_to_go < 0))
    limit = min(_LAND_HORIZON, distance / speed)
    is_blocked = _get_time_to_land(situation, (0.0, 0.0), rejoining, limit) < math.inf
    if is_blocked or obligations.holds_base_course:
        return _BLOCKED_MARGIN, limit
    if own.order_side:
        horizon *= _EASING_HORIZON_FACTOR
    # The actual path is a curve between the steep and the shallow straight approach.
    angle = dynamics.compute_intercept_angle(own.cross_track, rules)
    time = (own.cross_track / math.sin(angle) if angle else rules.look_ahead) / speed
    margin, tcpa = compute_margin(situation, rejoining, time, following, horizon)
    if abs(angle) > 0.02:
        shallow = to_velocity(own.route_course - angle * 2 / 3, speed)
        shallow_result = compute_margin(situation, shallow, 1.5 * time, following, horizon)
        if shallow_result[0] < margin:
            margin, tcpa = shallow_result
    if own.order_side:
        # Do not turn back toward a target that is still within the clearance.
        may_rejoin = is_order_complete(own, obligations)
        for target in targets:
            may_rejoin &= not (target.role and target.range < target.clearance)
        margin = margin / _EASING_MARGIN if may_rejoin else min(margin, _BLOCKED_MARGIN)
    return margin, tcpa


@jit_no_alloc
def is_order_complete(own: Ship, obligations: Obligations) -> bool:
    """Return whether the last order has been executed far enough to be readily apparent."""
    if not (own.order_turn or own.order_speed_fraction < 1):
        return True
    remaining_turn = wrap_angle(obligations.base_course + own.order_turn - own.heading)
    has_turned = remaining_turn * math.copysign(1, own.order_turn) < _TURN_TOLERANCE
    has_slowed = own.speed < 0.98 * APPARENT_SPEED_FRACTION * own.route_speed
    return has_turned and (own.order_speed_fraction == 1 or has_slowed)


@jit_no_alloc
def _evaluate_order(situation: Situation, velocity: Vector, turn: float, fraction: float) -> float:
    """Return an order's margin, assuming a turn to the base course before land is reached."""
    own, rules, is_parallel = situation.own, situation.rules, not turn and fraction == 1
    horizon = rules.risk_time * (_EASING_HORIZON_FACTOR if is_parallel else 1.2)
    time_to_land = _get_time_to_land(situation, (0.0, 0.0), velocity, _LAND_HORIZON)
    if time_to_land == math.inf:
        return compute_margin(situation, velocity, math.inf, velocity, horizon)[0]
    time = time_to_land - 2 * dynamics.compute_turn_lag(own, rules)
    if is_parallel or time <= 0:
        return time_to_land / _LAND_HORIZON - 2
    parallel = to_velocity(situation.obligations.base_course, own.route_speed)
    position = time * (velocity[0] + rules.current_x), time * (velocity[1] + rules.current_y)
    if _get_time_to_land(situation, position, parallel, _LAND_HORIZON) < math.inf:
        return time_to_land / _LAND_HORIZON - 1
    return compute_margin(situation, velocity, time, parallel, horizon)[0]


@jit_no_alloc
def plan_order(situation: Situation, side: float) -> Plan:
    """Return the order for `side`: the current one, the parallel course, or a new one."""
    own, obligations = situation.own, situation.obligations
    base_velocity = to_velocity(obligations.base_course, own.route_speed)
    parallel = Plan(0.0, 1.0, _evaluate_order(situation, base_velocity, 0.0, 1.0))
    may_hold = obligations.stand_on or (parallel.margin >= 1 and not own.order_side)
    if obligations.holds_base_course and may_hold:
        return Plan(0.0, 1.0, max(parallel.margin, 1.0))
    current, may_ease = Plan(0.0, 1.0, -math.inf), parallel.margin >= _EASING_MARGIN
    if own.order_side == side:
        turn, fraction = own.order_turn, own.order_speed_fraction
        velocity = to_velocity(obligations.base_course + turn, fraction * own.route_speed)
        current = Plan(turn, fraction, _evaluate_order(situation, velocity, turn, fraction))
        if may_ease and (is_order_complete(own, obligations) or current.margin < 0):
            return parallel
        if current.margin >= 1:
            return current
    elif may_ease and abs(own.cross_track) > shore.OFFING:
        return parallel
    best = _search_orders(situation, side, base_velocity)
    if current.margin < 0 <= parallel.margin and best.margin < min(parallel.margin, 1.0):
        return parallel
    is_better = best.margin >= min(current.margin + _MARGIN_HYSTERESIS, _NEW_ORDER_MARGIN)
    return best if is_better else current


@jit_no_alloc
def _search_orders(situation: Situation, side: float, base_velocity: Vector) -> Plan:
    """Return the lowest-cost order that clears, or else the one with the largest margin."""
    own, _, targets, obligations, _, _, rules = situation
    (base_vx, base_vy), must_be_apparent = base_velocity, False
    for target in targets:
        must_be_apparent |= awaits_action(target) and not target.lacks_sea_room
    current_turn = side * wrap_angle(own.heading - obligations.base_course)
    is_in_progress = own.order_side == side and not is_order_complete(own, obligations)
    best, best_cost = Plan(0.0, 1.0, -math.inf), math.inf
    for fraction in _SPEED_FRACTIONS:
        if fraction < rules.min_speed_fraction:
            break
        for index, turn in enumerate(_TURNS):
            cost = deviation = turn + _SLOWING_COST * (1 - fraction)
            if cost >= best_cost:
                break
            continues = is_in_progress and turn >= abs(own.order_turn) > 0
            slows = fraction < 1 and own.speed > 0.9 * own.route_speed
            change = abs(turn - current_turn)
            if not (change >= _MIN_TURN or continues or (slows and change < _TURN_TOLERANCE)):
                if must_be_apparent and not slows:
                    continue
                cost += _SMALL_TURN_COST
            if cost >= best_cost:
                continue
            vx, vy = rotate_vector(base_vx, base_vy, side * _SINES[index], _COSINES[index])
            velocity = fraction * vx, fraction * vy
            margin = _evaluate_order(situation, velocity, turn, fraction)
            if margin >= _NEW_ORDER_MARGIN:
                hold_time = nearest_planner.compute_hold_time(situation, velocity, base_velocity)
                cost += deviation * hold_time / rules.hold_time_scale
                if cost < best_cost:
                    best, best_cost = Plan(side * turn, fraction, margin), cost
            elif margin > best.margin:
                best = Plan(side * turn, fraction, margin)
    return best
