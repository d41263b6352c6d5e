"""The study's planner: the nearest velocity on the requested side that clears every target.

Velocities are through the water. A margin of 1 is just enough to pass safely.
"""

import math
from typing import NamedTuple

import numpy as np

from rlkit.envs.ship import geometry
from rlkit.envs.ship.geometry import Vector, compute_cpa, project_vector, rotate_vector
from rlkit.envs.ship.records import Rules, Ship
from rlkit.envs.ship.target_state import Role, Situation
from rlkit.jit.decorators import jit_no_alloc

# Larger margins are clipped to this value.
MAX_MARGIN = 2.0
_TURNS = np.radians(np.arange(0, 91, 5))
_SINES, _COSINES = np.sin(_TURNS), np.cos(_TURNS)
_SPEED_FRACTIONS = 1.0, 0.75, 0.5, 0.25, 0.0
# Allows for the turn onto a new course before crossing a target's bow.
_BOW_ALLOWANCE = 1.1
_MAX_HOLD_TIME = 1e6


class Plan(NamedTuple):
    turn: float  # From the base course, positive to starboard.
    speed_fraction: float
    margin: float


@jit_no_alloc
def compute_margin(situation: Situation, velocity: Vector, horizon: float) -> tuple[float, float]:
    """Return the smallest margin that `velocity` leaves to any target, and that target's TCPA.

    The range of a target that is already within the clearance must not decrease. Crossing close
    ahead of a target with right of way does not count as clearing it.
    """
    min_margin, min_tcpa, rules = MAX_MARGIN, 0.0, situation.rules
    for index in range(len(situation.ships)):
        other, target = situation.ships[index], situation.targets[index]
        if not target.in_sight:
            continue
        vx, vy = other.vx - rules.current_x - velocity[0], other.vy - rules.current_y - velocity[1]
        dcpa, tcpa = compute_cpa(target.x, target.y, vx, vy)
        if not 0 < tcpa < horizon:
            continue
        margin = dcpa / min(target.clearance, target.range)
        if target.role == Role.GIVE_WAY:
            margin = min(margin, compute_bow_margin(other, target.x, target.y, vx, vy, rules))
        if margin < min_margin:
            min_margin, min_tcpa = margin, tcpa
    return min_margin, min_tcpa


@jit_no_alloc
def compute_bow_margin(ship: Ship, x: float, y: float, vx: float, vy: float, rules: Rules) -> float:
    """Return the margin of the bow crossing range, for `ship` at this relative position."""
    ahead, abeam = geometry.to_ship_frame(ship, -x, -y)
    forward_speed, lateral_speed = geometry.to_ship_frame(ship, vx, vy)
    distance = ahead - forward_speed * abeam / lateral_speed if abeam * lateral_speed > 0 else 0.0
    return distance / (_BOW_ALLOWANCE * rules.bow_crossing_distance) if distance > 0 else math.inf


@jit_no_alloc
def plan_order(situation: Situation, side: float) -> Plan:
    """Return the order that clears and is nearest to both the current and the route velocity.

    `side` is 1 for starboard and -1 for port. The cost of a deviation grows with its hold time,
    because the nearest course often runs parallel to a converging target indefinitely. If no order
    clears, return the one with the largest margin.
    """
    own, rules = situation.own, situation.rules
    route_vx, route_vy = geometry.to_velocity(own.route_course, own.route_speed)
    own_vx, own_vy = own.speed * own.heading_x, own.speed * own.heading_y
    best, best_cost = Plan(0.0, 1.0, -1.0), math.inf
    for fraction in _SPEED_FRACTIONS:
        if fraction < rules.min_speed_fraction:
            break
        for index in range(len(_TURNS)):
            vx, vy = rotate_vector(route_vx, route_vy, side * _SINES[index], _COSINES[index])
            vx, vy = fraction * vx, fraction * vy
            deviation = math.sqrt((vx - route_vx) ** 2 + (vy - route_vy) ** 2)
            if deviation >= best_cost:
                break
            cost = deviation + math.sqrt((vx - own_vx) ** 2 + (vy - own_vy) ** 2)
            if cost >= best_cost:
                continue
            margin = compute_margin(situation, (vx, vy), math.inf)[0]
            if margin >= 1:
                hold_time = compute_hold_time(situation, (vx, vy), (route_vx, route_vy))
                cost += deviation * hold_time / rules.hold_time_scale
                if cost < best_cost:
                    best, best_cost = Plan(side * _TURNS[index], fraction, margin), cost
            elif margin > best.margin:
                best = Plan(side * _TURNS[index], fraction, margin)
    return best


@jit_no_alloc
def compute_hold_time(situation: Situation, velocity: Vector, route_velocity: Vector) -> float:
    """Return how long `velocity` must be held until `route_velocity` clears every target."""
    hold_time, rules = 0.0, situation.rules
    for index in range(len(situation.ships)):
        other, target = situation.ships[index], situation.targets[index]
        if not target.in_sight:
            continue
        other_vx, other_vy = other.vx - rules.current_x, other.vy - rules.current_y
        # The target's relative velocity on the route. Components along it are scaled by its norm.
        axis_x, axis_y = other_vx - route_velocity[0], other_vy - route_velocity[1]
        required = min(target.clearance, target.range) * math.sqrt(axis_x**2 + axis_y**2)
        along, across = project_vector(target.x, target.y, axis_x, axis_y)
        if along >= 0 or abs(across) >= required:
            continue
        # The route is clear once the target is far enough from that axis, or has passed.
        vx, vy = other_vx - velocity[0], other_vy - velocity[1]
        along_rate, across_rate = project_vector(vx, vy, axis_x, axis_y)
        time = (required - np.sign(across_rate) * across) / abs(across_rate)
        hold_time = max(hold_time, min(time, -along / along_rate) if along_rate > 0 else time)
    return min(hold_time, _MAX_HOLD_TIME)
