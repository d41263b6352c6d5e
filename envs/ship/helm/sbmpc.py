"""`sbmpc`: scenario-based model predictive control, after Johansen, Perez and Cristofaro (2016).

Each allowed order is simulated with a first-order model, and the one of lowest cost is selected.
"""

import math
from dataclasses import dataclass

import numpy as np

from rlkit.arrays import Array, Floats, Ids
from rlkit.envs.ship import dynamics, maneuver_rules, shore
from rlkit.envs.ship.base_env import BaseShipEnv
from rlkit.envs.ship.geometry import compute_cpa, to_ship_frame, to_velocity, wrap_angle
from rlkit.envs.ship.helm import orders
from rlkit.envs.ship.helm.orders import FOLLOW_ROUTE, PARALLEL, SPEED_FRACTIONS, TURNS
from rlkit.envs.ship.planning.nearest_planner import compute_hold_time
from rlkit.envs.ship.records import Records, Rules, Ship, to_record_array
from rlkit.envs.ship.simulation import BatchState, StateArrays, get_sensed_situation
from rlkit.envs.ship.target_state import Role, Situation, TargetState, awaits_action
from rlkit.jit.decorators import jit_no_alloc

_STEP_SECONDS = 30.0
_GROUNDING_COST = 100.0


@dataclass(frozen=True)
class Weights:
    """Cost parameters. The defaults come from `python -m benchmarks.ship_tuning`."""

    buffer: float = 0.18  # `proximity` applies up to this fraction above the required DCPA.
    proximity: float = 19.8
    violation: float = 8.9
    half_life_minutes: float = 31.3  # Of the discount on future hazards.
    horizon_minutes: float = 21.1
    easing_horizon_factor: float = 2.6  # Scales the horizon of an order that eases the last one.
    leaving_route: float = 0.302
    turn: float = 1.7
    slowing: float = 1.11
    port_turn: float = 0.284
    hold_time: float = 2.27
    change: float = 0.132
    reversal: float = 0.795
    small_action: float = 9.51


class ScenarioBasedMpc:
    def __init__(self, env: BaseShipEnv, generator: object, weights: Weights | None = None) -> None:
        weights = weights or Weights()
        self._env, self._weights = env, to_record_array(weights)
        minutes = weights.horizon_minutes * max(weights.easing_horizon_factor, 1)
        self._path = np.empty((int(60 * minutes / _STEP_SECONDS) + 1, 4))

    def act(self, ids: Ids, deterministic: bool = True) -> Array:
        actions = np.zeros(len(ids), np.int64)
        _select_orders(self._env.state_arrays, ids, self._weights, self._path, actions)
        return actions


@jit_no_alloc
def _select_orders(
    arrays: StateArrays, ids: Ids, all_weights: Records[Weights], buffer: Floats, actions: Array
) -> None:
    state, weights = BatchState(*arrays), all_weights[0]
    step_count = int(60 * weights.horizon_minutes / _STEP_SECONDS) + 1
    for row, env_index in enumerate(ids):
        situation, min_cost = get_sensed_situation(state, env_index), math.inf
        own, ships, targets, obligations, _, _, rules = situation
        previous = state.episodes[env_index].action
        for order in range(orders.ORDER_COUNT):
            if not orders.is_order_allowed(order, own, obligations):
                continue
            cost = _compute_order_cost(order, previous, situation, weights)
            eases = previous != FOLLOW_ROUTE and order <= PARALLEL and order != previous
            path = buffer if eases else buffer[:step_count]
            if cost >= min_cost:
                continue
            cost += _predict_path(order, situation, path)
            for index in range(1, len(ships)):
                if targets[index].in_sight and cost < min_cost:
                    cost += _compute_hazard(own, ships[index], targets[index], path, weights, rules)
            if cost < min_cost:
                actions[row], min_cost = order, cost


@jit_no_alloc
def _compute_order_cost(order: int, previous: int, situation: Situation, weights: Weights) -> float:
    own, _, targets, obligations, _, _, rules = situation
    turn, fraction = float(TURNS[order]), float(SPEED_FRACTIONS[order])
    course = obligations.base_course
    cost = weights.turn * abs(turn) + weights.slowing * (1 - fraction)
    if cost:
        velocity = to_velocity(course + turn, fraction * own.route_speed)
        hold_time = compute_hold_time(situation, velocity, to_velocity(course, own.route_speed))
        cost *= 1 + weights.hold_time * min(hold_time / 1800, 4.0)
    cost += weights.leaving_route * (order != FOLLOW_ROUTE) + weights.port_turn * (turn < 0)
    if order == previous:
        return cost
    swing = wrap_angle(course + turn - own.heading)
    if order == FOLLOW_ROUTE:
        swing -= dynamics.compute_intercept_angle(own.cross_track, rules)
    spare_count = maneuver_rules.count_min_spare_reversals(targets, obligations)
    if swing * obligations.swing_side < -0.15 and spare_count < maneuver_rules.MAX_SPARE_REVERSALS:
        cost += weights.reversal * (10 if spare_count < 1 else order > PARALLEL)
    is_large_turn = abs(swing) > 1.1 * maneuver_rules.APPARENT_TURN
    is_apparent, is_too_small = is_large_turn or fraction < SPEED_FRACTIONS[previous] == 1, False
    for target in targets:
        is_too_small |= target.role > 0 and awaits_action(target) and not is_apparent
    return cost + weights.change + weights.small_action * is_too_small * (order > PARALLEL)


@jit_no_alloc
def _predict_path(order: int, situation: Situation, path: Floats) -> float:
    """Fill `path` with relative positions and velocities, and return the grounding cost.

    A turn toward land is assumed to end with a turn back to the base course.
    """
    own, _, _, obligations, grid, cells, rules = situation
    lag = dynamics.compute_turn_lag(own, rules)
    turn_gain = -math.expm1(-_STEP_SECONDS / lag)
    speed_gain = -math.expm1(-_STEP_SECONDS / rules.hull.speed_lag)
    heading, speed, turn, vx, vy = own.heading, own.speed, TURNS[order], own.vx, own.vy
    starboard_x, starboard_y = math.cos(own.route_course), -math.sin(own.route_course)
    x = y = cost = offing = 0.0
    if grid.column_count:
        offing = min(shore.OFFING, shore.get_land_distance(grid, cells, own.x, own.y))
    for step in range(len(path)):
        course, position = obligations.base_course + turn, (own.x + x, own.y + y)
        if order == FOLLOW_ROUTE:
            cross_track = own.cross_track + (x * starboard_x + y * starboard_y)
            course = own.route_course - dynamics.compute_intercept_angle(cross_track, rules)
        # Ignore land beyond the end of the leg.
        land_range = max(own.leg_distance_to_go, 4 * lag * speed)
        if grid.column_count and not cost and math.hypot(x, y) < land_range:
            if shore.get_land_distance(grid, cells, *position) < 0.9 * offing:
                cost = _GROUNDING_COST * (1 - step / len(path)) ** 4
            limit = 1.5 * lag * speed + _STEP_SECONDS * speed
            if turn and step * _STEP_SECONDS > 2 * lag:
                distance = shore.cast_ray(grid, cells, *position, vx, vy, limit, offing)
                turn = 0.0 if distance < math.inf else turn
        heading += turn_gain * wrap_angle(course - heading)
        speed += speed_gain * (SPEED_FRACTIONS[order] * own.route_speed - speed)
        next_vx, next_vy = dynamics.compute_ground_velocity(heading, speed, rules)
        path[step, 0], path[step, 1] = x, y
        path[step, 2], path[step, 3] = (vx + next_vx) / 2, (vy + next_vy) / 2
        x, y = x + _STEP_SECONDS * path[step, 2], y + _STEP_SECONDS * path[step, 3]
        vx, vy = next_vx, next_vy
    return cost


@jit_no_alloc
def _compute_hazard(
    own: Ship, other: Ship, target: TargetState, path: Floats, weights: Weights, rules: Rules
) -> float:
    """Return the cost of passing `other` too close, on the wrong side, or close ahead."""
    min_range, cpa_step, violation, previous_abeam = target.range, 0, 0.0, target.lateral_offset
    for step in range(len(path)):
        x = target.x + other.vx * step * _STEP_SECONDS - path[step, 0]
        y = target.y + other.vy * step * _STEP_SECONDS - path[step, 1]
        if x * x + y * y < min_range**2 and step:
            min_range, cpa_step = math.sqrt(x * x + y * y), step
        if target.role == Role.GIVE_WAY:
            ahead, abeam = to_ship_frame(other, -x, -y)
            if abeam * previous_abeam < 0 < ahead < 1.15 * rules.bow_crossing_distance:
                violation = 0.5 ** (step * _STEP_SECONDS / 60 / weights.half_life_minutes)
            previous_abeam = abeam
    own_x, own_y, own_vx, own_vy = path[cpa_step]
    x = target.x + other.vx * cpa_step * _STEP_SECONDS - own_x
    y = target.y + other.vy * cpa_step * _STEP_SECONDS - own_y
    vx, vy = other.vx - own_vx, other.vy - own_vy
    dcpa, tcpa = compute_cpa(x, y, vx, vy)
    if not (cpa_step or tcpa):
        return weights.violation * violation
    # If the target is still closing at the horizon, use its DCPA only if the CPA follows soon.
    if tcpa > 4 * _STEP_SECONDS:
        dcpa = min_range
    elif not tcpa:
        dcpa = abs(x * vy - y * vx) / (math.hypot(vx, vy) + 1e-9)
    own_velocity = own_vx - rules.current_x, own_vy - rules.current_y
    required = dynamics.compute_required_dcpa(own, own_velocity, other, (x, y), (vx, vy), rules)
    margin = dcpa / min(required, target.range)
    discount: float = 0.5 ** (cpa_step * _STEP_SECONDS / 60 / weights.half_life_minutes)
    is_wrong_side = target.requires_port_passing and to_ship_frame(other, -x, -y)[1] > 0
    if is_wrong_side and not target.lacks_sea_room:
        violation = discount
    violation += discount * (margin < 1.02) * (2.02 - margin)
    proximity = min(max(1 - (margin - 1) / weights.buffer, 0.0), 1.0)
    return weights.violation * violation + weights.proximity * discount * proximity**2
