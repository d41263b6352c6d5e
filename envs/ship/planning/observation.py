"""The observation of `rlkit/ShipEncounter-v0`. docs/ship-planner.md lists its features."""

import math

from rlkit.arrays import Array
from rlkit.envs.ship.geometry import project_vector, wrap_angle
from rlkit.envs.ship.planning import orders
from rlkit.envs.ship.planning.reward import compute_risk
from rlkit.envs.ship.records import EpisodeState
from rlkit.envs.ship.settings import KNOT, NM, OBSERVATION_LIMIT
from rlkit.envs.ship.target_state import Role, Situation, Stage
from rlkit.jit.decorators import jit_no_alloc, make_index_names

FEATURE = make_index_names(
    "off_route heading speed target_starboard target_ahead target_speed_starboard "
    "target_speed_ahead head_on crossing_give_way overtaking crossing_stand_on overtaken "
    "watching blocking target_clearance starboard_turn starboard_share starboard_margin "
    "port_turn port_share port_margin avoided_to_starboard avoided_to_port stand_on "
    "keep_from_port speed_share yaw_rate to_go present_margin present_seconds course_margin "
    "course_seconds route_margin route_seconds nearest route_risk starboard_risk port_risk "
    "route_is_clear "
)
STUDY_FEATURE_COUNT = FEATURE.head_on
_RANGE_UNIT, _SPEED_UNIT = 4 * NM, 12 * KNOT


@jit_no_alloc
def write_observation(episode: EpisodeState, situation: Situation, out: Array) -> None:
    """Fill `out`, and store the planner's order for each action in `episode`."""
    own, ships, targets, obligations, _, _, rules = situation
    east, north = math.sin(own.route_course), math.cos(own.route_course)
    for index in range(len(out)):
        out[index] = 0
    out[FEATURE.off_route] = own.cross_track / NM
    out[FEATURE.heading] = wrap_angle(own.heading - own.route_course)
    out[FEATURE.speed] = own.speed / _SPEED_UNIT
    if obligations.urgent_index > 0:
        other, target = ships[obligations.urgent_index], targets[obligations.urgent_index]
        ahead, starboard = project_vector(target.x, target.y, east, north)
        out[FEATURE.target_starboard] = starboard / _RANGE_UNIT
        out[FEATURE.target_ahead] = ahead / _RANGE_UNIT
        ahead, starboard = project_vector(other.vx - own.vx, other.vy - own.vy, east, north)
        out[FEATURE.target_speed_starboard] = starboard / _SPEED_UNIT
        out[FEATURE.target_speed_ahead] = ahead / _SPEED_UNIT
        if not rules.is_study:
            # `KEEP_CLEAR` shares the feature of `OVERTAKING`: both allow passing on either side.
            if target.role == Role.KEEP_CLEAR:
                out[FEATURE.overtaking] = 1
            elif target.role:
                out[FEATURE.head_on + target.role - Role.HEAD_ON] = 1
            out[FEATURE.watching] = target.stage >= Stage.WATCHING
            out[FEATURE.blocking] = target.stage >= Stage.BLOCKING
            out[FEATURE.target_clearance] = target.clearance / rules.clearance

    for index, action in enumerate((orders.AVOID_TO_STARBOARD, orders.AVOID_TO_PORT)):
        plan = orders.plan_order(situation, orders.SIDES[action])
        episode.turns[action], episode.speed_fractions[action], episode.margins[action] = plan
        if not rules.is_study:
            offset = index * (FEATURE.port_turn - FEATURE.starboard_turn)
            out[FEATURE.starboard_turn + offset] = abs(plan.turn)
            out[FEATURE.starboard_share + offset] = plan.speed_fraction
            out[FEATURE.starboard_margin + offset] = plan.margin
            out[FEATURE.avoided_to_starboard + index] = episode.action == action

    if not rules.is_study:
        out[FEATURE.stand_on] = orders.must_follow_route(situation)
        out[FEATURE.keep_from_port] = obligations.port_turn_forbidden
        out[FEATURE.speed_share] = own.speed / own.route_speed
        out[FEATURE.yaw_rate] = own.yaw_rate * rules.hull.nomoto_lag
        out[FEATURE.to_go] = min(own.distance_to_go / _RANGE_UNIT, 2.0)
        margins = (
            orders.compute_margin(
                situation, (own.speed * own.heading_x, own.speed * own.heading_y)
            ),
            orders.compute_margin(situation, (own.route_speed * east, own.route_speed * north)),
            orders.compute_route_margin(situation, math.inf),
        )
        for index, (margin, tcpa) in enumerate(margins):
            offset = index * (FEATURE.course_margin - FEATURE.present_margin)
            out[FEATURE.present_margin + offset] = margin
            out[FEATURE.present_seconds + offset] = min(tcpa / rules.risk_time, 2.0)
        min_range = 4.0
        for target in targets:
            if target.in_sight:
                min_range = min(min_range, target.range / rules.safe_distance)
        out[FEATURE.nearest] = min_range / 2
        margin, tcpa = margins[2]
        # Recompute only if needed: a route that is clear at any time is clear within the horizon.
        if margin < 1 if rules.colregs_planner else tcpa >= rules.risk_time:
            margin = orders.compute_route_margin(situation, rules.risk_time)[0]
        episode.margins[orders.FOLLOW_ROUTE] = margin
        # The COLREGs planner would immediately cancel a turn for a target beyond the horizon.
        is_clear = (margin if rules.colregs_planner else margins[2][0]) >= 1
        episode.is_route_clear = out[FEATURE.route_is_clear] = is_clear
        for action in range(3):
            out[FEATURE.route_risk + action] = compute_risk(episode.margins[action], rules)
    for index in range(len(out)):
        out[index] = min(max(out[index], -OBSERVATION_LIMIT), OBSERVATION_LIMIT)
