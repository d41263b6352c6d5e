"""The helm orders that form the action space, and the action mask."""

import math

import numpy as np

from rlkit.arrays import Bools, Ids
from rlkit.envs.ship import dynamics, shore
from rlkit.envs.ship.planning.colregs_planner import is_order_complete
from rlkit.envs.ship.records import Ship
from rlkit.envs.ship.simulation import BatchState, StateArrays, get_sensed_situation
from rlkit.envs.ship.target_state import Obligations, Situation
from rlkit.jit.decorators import jit_no_alloc

# Each order is a turn to starboard from the base course in degrees, and a fraction of the route
# speed. Turns are 35 degrees apart, so that every alteration is readily apparent.
ORDERS = {
    "follow_route": (0, 1),
    "parallel": (0, 1),
    **{f"starboard_{turn}": (turn, 1) for turn in (35, 70, 105)},
    **{f"port_{turn}": (-turn, 1) for turn in (35, 70)},
    "slow": (0, 0.4),
    "slow_starboard_35": (35, 0.4),
    "stop": (0, 0),
}
FOLLOW_ROUTE, PARALLEL, ORDER_COUNT = 0, 1, len(ORDERS)
TURNS = np.radians([turn for turn, _ in ORDERS.values()])
SPEED_FRACTIONS = np.array([fraction for _, fraction in ORDERS.values()], float)


@jit_no_alloc
def set_order(own: Ship, order: int) -> None:
    own.order_side = 0.0 if order == FOLLOW_ROUTE else math.copysign(1, TURNS[order])
    own.order_turn, own.order_speed_fraction = TURNS[order], SPEED_FRACTIONS[order]


@jit_no_alloc
def is_order_allowed(order: int, own: Ship, obligations: Obligations) -> bool:
    """Enforce standing on, the ban on port turns, and completing an order before easing it."""
    if obligations.stand_on:
        return order == (PARALLEL if obligations.holds_base_course else FOLLOW_ROUTE)
    if TURNS[order] < 0 and obligations.port_turn_forbidden:
        return False
    if order == FOLLOW_ROUTE and obligations.holds_base_course:
        return False
    turn, fraction = own.order_turn, own.order_speed_fraction
    if is_order_complete(own, obligations) or (turn < 0 and obligations.port_turn_forbidden):
        return True
    return bool(TURNS[order] * turn >= turn * turn and SPEED_FRACTIONS[order] <= fraction)


@jit_no_alloc
def _causes_grounding(order: int, situation: Situation) -> bool:
    """Return whether, after `order`, the next order would come too late to avoid land."""
    own, _, _, obligations, grid, cells, rules = situation
    lag, fraction = dynamics.compute_turn_lag(own, rules), SPEED_FRACTIONS[order]
    course = obligations.base_course + TURNS[order]
    if order == FOLLOW_ROUTE:
        course = dynamics.compute_guidance_course(own, rules)
    vx, vy = dynamics.compute_ground_velocity(course, fraction * own.route_speed, rules)
    # After slowing down, the ship must accelerate again before it can steer away.
    reaction_time = lag + rules.step_seconds + 3 * rules.hull.speed_lag * (1 - fraction)
    x, y, limit = own.x + lag * own.vx, own.y + lag * own.vy, reaction_time * math.hypot(vx, vy)
    # If the predicted position is already at the shore, check that the order leads away from it.
    if shore.get_land_distance(grid, cells, x, y) < grid.cell_size:
        x, y = own.x, own.y
    return shore.cast_ray(grid, cells, x, y, vx, vy, limit, shore.OFFING / 2) < math.inf


@jit_no_alloc
def write_action_masks(arrays: StateArrays, ids: Ids, masks: Bools) -> None:
    """Fill `masks`. Avoiding land has priority over the COLREGs, unless every order grounds."""
    state = BatchState(*arrays)
    for row, env_index in enumerate(ids):
        situation = get_sensed_situation(state, env_index)
        allowed_bits = safe_bits = 0
        for order in range(ORDER_COUNT):
            allowed_bits |= is_order_allowed(order, situation.own, situation.obligations) << order
            if situation.grid.column_count:
                safe_bits |= (not _causes_grounding(order, situation)) << order
        bits = (allowed_bits & safe_bits) or safe_bits or allowed_bits
        for order in range(ORDER_COUNT):
            masks[row, order] = bits >> order & 1
