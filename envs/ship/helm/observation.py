"""The observation of `rlkit/ShipHelm-v0`: the own ship, the shore and the most urgent targets."""

import math

import numpy as np

from rlkit.arrays import Array
from rlkit.envs.ship import maneuver_rules, shore
from rlkit.envs.ship.dynamics import compute_required_dcpa, compute_turn_lag
from rlkit.envs.ship.geometry import Vector, compute_cpa, project_vector, rotate_vector, wrap_angle
from rlkit.envs.ship.helm.orders import ORDERS
from rlkit.envs.ship.records import EpisodeState, Rules, Ship
from rlkit.envs.ship.settings import KNOT, NM, OBSERVATION_LIMIT
from rlkit.envs.ship.target_state import Role, Situation, TargetState, awaits_action
from rlkit.jit.decorators import jit_no_alloc, make_index_names

MAX_OBSERVED_TARGETS = 8
_SHORE_BEARINGS = -90, -35, 0, 35, 70, 90
OWN = make_index_names(
    "off_route heading speed_share route_speed yaw_rate turning_time length to_go time_left "
    "current_starboard current_ahead stand_on keep_from_port holds_course spare_reversals "
    + " ".join(f"ordered_{name}" for name in ORDERS)
    + "".join(f" shore_{'port_' * (b < 0)}{abs(b)}" for b in _SHORE_BEARINGS)
)
TARGET = make_index_names(
    "nearness starboard ahead speed_starboard speed_ahead closing drift needed_miss cone "
    "miss danger soonness route_miss route_danger route_soonness "
    "head_on crossing_give_way overtaking crossing_stand_on overtaken keep_clear awaits_action"
)
FEATURE_NAMES = (
    *OWN._fields,
    *(f"target_{k + 1}_{name}" for k in range(MAX_OBSERVED_TARGETS) for name in TARGET._fields),
)
_OWN_SIZE, _TARGET_SIZE = len(OWN), len(TARGET)
_SHORE_SINES, _SHORE_COSINES = (f(np.radians(_SHORE_BEARINGS)) for f in (np.sin, np.cos))
_RANGE_UNIT, _SPEED_UNIT, _SHORE_RANGE = 4 * NM, 12 * KNOT, 2 * NM
# In the urgency, each extra clearance of DCPA counts as this much TCPA.
_SECONDS_PER_CLEARANCE = 600.0
_RECEDING_URGENCY = 1e6


@jit_no_alloc
def write_observation(episode: EpisodeState, situation: Situation, out: Array) -> None:
    """Fill `out`. Vector components are to starboard of the base course and along it."""
    own, ships, targets, obligations, grid, cells, rules = situation
    east, north = math.sin(obligations.base_course), math.cos(obligations.base_course)
    lag, distance_to_go = compute_turn_lag(own, rules), max(own.distance_to_go, 0.0)
    for index in range(len(out)):
        out[index] = 0
    out[OWN.off_route] = own.cross_track / NM
    out[OWN.heading] = wrap_angle(own.heading - obligations.base_course)
    out[OWN.speed_share] = own.speed / own.route_speed
    out[OWN.route_speed] = own.route_speed / _SPEED_UNIT
    out[OWN.yaw_rate], out[OWN.turning_time] = own.yaw_rate * lag, lag / 100
    out[OWN.length], out[OWN.to_go] = own.length / 200, min(distance_to_go / _RANGE_UNIT, 2.0)
    slack_time = episode.time_limit - episode.time - distance_to_go / own.route_speed
    out[OWN.time_left] = min(slack_time / 1200, 2.0)
    ahead, abeam = project_vector(rules.current_x, rules.current_y, east, north)
    out[OWN.current_starboard], out[OWN.current_ahead] = abeam / _SPEED_UNIT, ahead / _SPEED_UNIT
    out[OWN.stand_on] = obligations.stand_on
    out[OWN.keep_from_port] = obligations.port_turn_forbidden
    out[OWN.holds_course] = obligations.holds_base_course
    reversal_count = maneuver_rules.count_min_spare_reversals(targets, obligations)
    out[OWN.spare_reversals] = max(reversal_count, -1) / maneuver_rules.MAX_SPARE_REVERSALS
    out[OWN.ordered_follow_route + episode.action] = 1
    for index in range(len(_SHORE_SINES) if grid.column_count else 0):
        x, y = rotate_vector(east, north, _SHORE_SINES[index], _SHORE_COSINES[index])
        distance = shore.cast_ray(grid, cells, own.x, own.y, x, y, _SHORE_RANGE, 0.0)
        out[OWN.shore_port_90 + index] = 2 * max(1 - distance / _SHORE_RANGE, 0.0)

    velocity = own.route_speed * east, own.route_speed * north
    for index in range(1, len(ships)):
        targets[index].urgency = _compute_urgency(ships[index], targets[index], velocity, rules)
    for rank in range(min(MAX_OBSERVED_TARGETS, len(ships) - 1)):
        first = 1
        for index in range(2, len(ships)):
            if targets[index].urgency < targets[first].urgency:
                first = index
        if targets[first].urgency == math.inf:
            break
        targets[first].urgency = math.inf
        features = out[_OWN_SIZE + rank * _TARGET_SIZE :]
        _write_target_features(own, ships[first], targets[first], (east, north), rules, features)
    for index in range(min(len(out), _OWN_SIZE + (len(ships) - 1) * _TARGET_SIZE)):
        out[index] = min(max(out[index], -OBSERVATION_LIMIT), OBSERVATION_LIMIT)


@jit_no_alloc
def _compute_urgency(other: Ship, target: TargetState, velocity: Vector, rules: Rules) -> float:
    """Return a sort key in seconds: the lower of those at the current velocity and `velocity`."""
    if not target.in_sight:
        return math.inf
    vx = other.vx - rules.current_x - velocity[0]
    vy = other.vy - rules.current_y - velocity[1]
    urgency = _RECEDING_URGENCY + target.range
    for dcpa, tcpa in compute_cpa(target.x, target.y, vx, vy), (target.dcpa, target.tcpa):
        if tcpa or dcpa < 2 * target.clearance:
            extra_clearances = max(dcpa / target.clearance - 1, 0.0)
            urgency = min(urgency, tcpa + _SECONDS_PER_CLEARANCE * extra_clearances)
    return urgency


@jit_no_alloc
def _write_target_features(
    own: Ship, other: Ship, target: TargetState, axis: Vector, rules: Rules, out: Array
) -> None:
    x, y, speed = target.x, target.y, own.route_speed
    other_vx, other_vy = other.vx - rules.current_x, other.vy - rules.current_y
    out[TARGET.nearness] = 2 * NM / (target.range + 0.5 * NM)
    (ahead, abeam), scale = project_vector(x, y, *axis), target.range + NM
    out[TARGET.starboard], out[TARGET.ahead] = abeam / scale, ahead / scale
    ahead, abeam = project_vector(other_vx, other_vy, *axis)
    out[TARGET.speed_starboard], out[TARGET.speed_ahead] = abeam / speed, ahead / speed - 1
    # The relative velocity on the base course, along the bearing and across it.
    position_x, position_y = out[TARGET.starboard], out[TARGET.ahead]
    velocity_x, velocity_y = out[TARGET.speed_starboard], out[TARGET.speed_ahead]
    out[TARGET.closing] = -position_x * velocity_x - position_y * velocity_y
    out[TARGET.drift] = 2 * (position_x * velocity_y - position_y * velocity_x)
    for offset, own_velocity in (
        (0, (own.speed * own.heading_x, own.speed * own.heading_y)),
        (TARGET.route_miss - TARGET.miss, (speed * axis[0], speed * axis[1])),
    ):
        vx, vy = other_vx - own_velocity[0], other_vy - own_velocity[1]
        dcpa, tcpa = compute_cpa(x, y, vx, vy)
        if tcpa:
            required = compute_required_dcpa(own, own_velocity, other, (x, y), (vx, vy), rules)
            out[TARGET.needed_miss], out[TARGET.cone] = required / NM, 4 * required / scale
            margin = dcpa / required
            # Positive if the bearing draws to the left, as in passing port to port.
            out[TARGET.miss + offset] = math.copysign(min(margin, 3.0), x * vy - y * vx) / 2
            out[TARGET.danger + offset] = min(max(4 * (1.25 - margin), 0.0), 1.5)
            out[TARGET.soonness + offset] = 2 * 600 / (600 + tcpa)
    if target.role:
        out[TARGET.head_on + target.role - Role.HEAD_ON] = 1
        out[TARGET.awaits_action] = awaits_action(target)
