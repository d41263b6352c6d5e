"""The reward of `rlkit/ShipEncounter-v0`: the study's four terms, and the COLREGs terms."""

from rlkit.arrays import Floats
from rlkit.envs.ship.planning.orders import AVOID_TO_PORT, FOLLOW_ROUTE, SIDES, must_follow_route
from rlkit.envs.ship.records import EpisodeState, Rules
from rlkit.envs.ship.settings import NM
from rlkit.envs.ship.target_state import Situation, Stage, Violation, forbids_port_turn, is_stand_on
from rlkit.jit.decorators import jit_no_alloc, make_index_names

TERM = make_index_names(
    "route rule_breach stage_c stage_d violation too_close risk needless change detour missed_end"
)
STUDY_TERM_COUNT = TERM.violation
# The `too_close` penalty starts at this multiple of the safe distance.
_TOO_CLOSE_FACTOR = 1.08
# Switching directly from one side to the other counts as this many action changes.
_CHANGES_PER_REVERSAL = 8


@jit_no_alloc
def penalize_action(
    action: int, episode: EpisodeState, situation: Situation, terms: Floats
) -> None:
    """Write the reward terms that depend on `action` and the state before the step."""
    rules, penalties = situation.rules, situation.rules.penalties
    is_breach = _is_rule_breach(action, situation)
    terms[TERM.rule_breach] = -penalties.rule_breach * is_breach
    if rules.is_study:
        return
    risk = 0.0 if must_follow_route(situation) else compute_risk(episode.margins[action], rules)
    is_reversal = SIDES[action] * SIDES[episode.action] < 0
    change_count = _CHANGES_PER_REVERSAL if is_reversal else int(action != episode.action)
    is_violation = is_breach or cancels_required_order(action, episode, situation)
    terms[TERM.violation] = -penalties.violation * is_violation
    terms[TERM.risk] = -penalties.risk * risk
    terms[TERM.needless] = -penalties.needless * (action != FOLLOW_ROUTE and episode.is_route_clear)
    terms[TERM.change] = -penalties.change * change_count


@jit_no_alloc
def penalize_outcome(situation: Situation, detour: float, missed_end: bool, terms: Floats) -> None:
    """Write the reward terms that depend on the state after the step."""
    own, _, targets, obligations, _, _, rules = situation
    stage, penalties = 0, rules.penalties
    if obligations.urgent_index > 0:
        urgent = targets[obligations.urgent_index]
        stage = 0 if rules.is_study and is_stand_on(urgent.role) else urgent.stage
    lost_distance = abs(own.route_speed - own.speed) * rules.step_seconds
    terms[TERM.route] = -penalties.route * (abs(own.cross_track) + lost_distance) / NM
    terms[TERM.stage_c] = -penalties.stage_c * (stage == Stage.BLOCKING)
    terms[TERM.stage_d] = -penalties.stage_d * (stage == Stage.COLLISION)
    if rules.is_study:
        return
    # The nearest planner cannot make large turns, so only the lower violation bits are penalized.
    if obligations.step_violations & (-1 if rules.colregs_planner else Violation.NOT_APPARENT - 1):
        terms[TERM.violation] = -penalties.violation
    # `intrusion` rises from 0 at `_TOO_CLOSE_FACTOR` safe distances to 1 at the safe distance.
    intrusion = 0.0
    for target in targets:
        if target.in_sight:
            ratio = target.range / min(rules.safe_distance, target.initial_range)
            intrusion = max(intrusion, (_TOO_CLOSE_FACTOR - ratio) / (_TOO_CLOSE_FACTOR - 1))
    terms[TERM.too_close] = -penalties.too_close * min(intrusion, 1.0)
    terms[TERM.detour] = -penalties.detour * detour / NM
    terms[TERM.missed_end] = -penalties.missed_end * missed_end


@jit_no_alloc
def cancels_required_order(action: int, episode: EpisodeState, situation: Situation) -> bool:
    """Return whether `action` would cancel an order of the COLREGs planner that is still needed."""
    previous, margins = episode.action, episode.margins
    is_change = situation.rules.colregs_planner and previous not in (FOLLOW_ROUTE, action)
    if not is_change or must_follow_route(situation):
        return False
    if action == FOLLOW_ROUTE:
        return not episode.is_route_clear
    return bool(margins[previous] >= 1 or margins[action] < margins[previous])


@jit_no_alloc
def _is_rule_breach(action: int, situation: Situation) -> bool:
    obligations, is_port = situation.obligations, action == AVOID_TO_PORT
    if action == FOLLOW_ROUTE or obligations.urgent_index < 0:
        return False
    if not situation.rules.is_study:
        return must_follow_route(situation) or (is_port and obligations.port_turn_forbidden)
    urgent = situation.targets[obligations.urgent_index]
    if is_stand_on(urgent.role):
        return urgent.stage < Stage.BLOCKING
    return is_port and forbids_port_turn(urgent.role)


@jit_no_alloc
def compute_risk(margin: float, rules: Rules) -> float:
    """Map `margin` to 0 if it suffices, rising steeply to 0.5, and to 1 at a margin of 0.

    The risk is penalized when the order is given, because its effect comes about 100 steps later,
    too discounted for DQN to distinguish consecutive actions.
    """
    deficit = max(1 - margin / rules.min_margin, 0.0)
    if rules.colregs_planner and margin < 1:
        # This planner's margins have no slack.
        return 0.5 + min(deficit, 1.0) / 2
    return min(10 * deficit, 0.5) + deficit / 2
