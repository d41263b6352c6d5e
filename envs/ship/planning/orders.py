"""Converts an action to a helm order with the configured planner, and selects `vo`'s action."""

import math

from rlkit.envs.ship.dynamics import compute_guidance_course
from rlkit.envs.ship.geometry import Vector, to_velocity
from rlkit.envs.ship.planning import colregs_planner, nearest_planner
from rlkit.envs.ship.planning.nearest_planner import Plan
from rlkit.envs.ship.records import Ship
from rlkit.envs.ship.target_state import Situation
from rlkit.jit.decorators import jit_no_alloc

FOLLOW_ROUTE, AVOID_TO_STARBOARD, AVOID_TO_PORT = range(3)
SIDES = 0.0, 1.0, -1.0


@jit_no_alloc
def plan_order(situation: Situation, side: float) -> Plan:
    if situation.rules.colregs_planner:
        return colregs_planner.plan_order(situation, side)
    return nearest_planner.plan_order(situation, side)


@jit_no_alloc
def compute_route_margin(situation: Situation, horizon: float) -> tuple[float, float]:
    own, rules = situation.own, situation.rules
    if rules.colregs_planner:
        return colregs_planner.compute_route_margin(situation, horizon)
    velocity = to_velocity(compute_guidance_course(own, rules), own.route_speed)
    return nearest_planner.compute_margin(situation, velocity, horizon)


@jit_no_alloc
def compute_margin(situation: Situation, velocity: Vector) -> tuple[float, float]:
    if situation.rules.colregs_planner:
        return colregs_planner.compute_margin(situation, velocity, math.inf, velocity, math.inf)
    return nearest_planner.compute_margin(situation, velocity, math.inf)


@jit_no_alloc
def set_order(ship: Ship, action: int, turn: float, speed_fraction: float) -> None:
    is_avoiding = action != FOLLOW_ROUTE
    ship.order_side, ship.order_turn = SIDES[action], turn * is_avoiding
    ship.order_speed_fraction = speed_fraction if is_avoiding else 1.0


@jit_no_alloc
def select_colregs_action(situation: Situation) -> int:
    """Avoid if the route is unsafe and the own ship may act.

    Select starboard, unless only port clears and the rules allow a turn to port.
    """
    own, _, _, obligations, _, _, rules = situation
    if must_follow_route(situation) or compute_route_margin(situation, rules.risk_time)[0] >= 1:
        return FOLLOW_ROUTE
    if obligations.stand_on or not rules.colregs_planner:
        return AVOID_TO_STARBOARD
    port, is_avoiding_to_port = plan_order(situation, -1.0), own.order_side < 0
    if obligations.port_turn_forbidden and port.turn:
        return AVOID_TO_STARBOARD
    if is_avoiding_to_port and port.margin >= 1:
        return AVOID_TO_PORT
    starboard = plan_order(situation, 1.0)
    may_switch = is_avoiding_to_port or port.margin >= 1 or starboard.margin < 0
    is_port_better = may_switch and starboard.margin < min(port.margin, 1.0)
    return AVOID_TO_PORT if is_port_better else AVOID_TO_STARBOARD


@jit_no_alloc
def must_follow_route(situation: Situation) -> bool:
    """Return whether to stand on by `FOLLOW_ROUTE`. At a forbidden turn, the planner stands on."""
    obligations, rules = situation.obligations, situation.rules
    return obligations.stand_on and not (obligations.holds_base_course and rules.colregs_planner)


@jit_no_alloc
def steer_target(situation: Situation) -> None:
    """Give a target ship the order that `vo` selects in its `situation`."""
    action = select_colregs_action(situation)
    plan = plan_order(situation, SIDES[action]) if action != FOLLOW_ROUTE else Plan(0.0, 1.0, 0.0)
    set_order(situation.own, action, plan.turn, plan.speed_fraction)
