"""The batch kernels of `rlkit/ShipHelm-v0`, whose reward depends only on outcomes."""

from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.envs.ship import simulation
from rlkit.envs.ship.helm.observation import write_observation
from rlkit.envs.ship.helm.orders import set_order
from rlkit.envs.ship.records import EpisodeState, Rules
from rlkit.envs.ship.settings import NM, HelmPenalties
from rlkit.envs.ship.simulation import SUCCESS, TERMINATED, TRUNCATED, BatchState, StateArrays
from rlkit.envs.ship.target_state import OWN_INDEX, Situation, Stage
from rlkit.jit.decorators import jit_no_alloc, make_index_names

TERM = make_index_names(" ".join(HelmPenalties.model_fields))


@jit_no_alloc
def write_observations(arrays: StateArrays, ids: Ids, observations: Array) -> None:
    state = BatchState(*arrays)
    for row, env_index in enumerate(ids):
        situation = simulation.get_sensed_situation(state, env_index)
        write_observation(state.episodes[env_index], situation, observations[row])


@jit_no_alloc
def step_envs(
    arrays: StateArrays, ids: Ids, actions: Array, observations: Array, terms: Floats, flags: Bools
) -> None:
    state = BatchState(*arrays)
    rules: Rules = state.rules[0]
    penalties, minutes = rules.helm_penalties, rules.step_seconds / 60
    for row, env_index in enumerate(ids):
        episode: EpisodeState = state.episodes[env_index]
        situation = simulation.get_situation(state, env_index, OWN_INDEX)
        own = situation.own
        terms[row, TERM.change] = -penalties.change * (actions[row] != episode.action)
        episode.action, previous_distance_to_go = actions[row], own.distance_to_go
        set_order(own, actions[row])
        simulation.step_episode(state, env_index, flags[:, row])

        has_failed = _penalize_targets(situation, terms[row])
        if flags[TERMINATED, row] or flags[TRUNCATED, row]:
            has_failed |= not flags[SUCCESS, row]
        terms[row, TERM.failure] = -penalties.failure * (has_failed and not episode.has_failed)
        episode.has_failed |= has_failed
        if has_failed and rules.ends_on_failure:
            flags[TERMINATED, row], flags[TRUNCATED, row] = True, False
        flags[SUCCESS, row] &= not episode.has_failed
        terms[row, TERM.detour] = -penalties.detour * (episode.detour / NM)
        # Distance beyond the last waypoint is not progress.
        progress = max(previous_distance_to_go, 0.0) - max(own.distance_to_go, 0.0)
        progress_minutes = progress / state.legs[env_index, 0, own.leg_index].speed / 60
        terms[row, TERM.delay] = -penalties.delay * (minutes - progress_minutes)
        sensed = simulation.get_sensed_situation(state, env_index)
        write_observation(episode, sensed, observations[row])


@jit_no_alloc
def _penalize_targets(situation: Situation, terms: Floats) -> bool:
    """Write the reward terms that depend on targets, and return whether the case has failed."""
    own, _, targets, obligations, _, _, rules = situation
    has_failed, has_threat, has_role, closeness = obligations.step_violations > 0, False, False, 0.0
    for target in targets:
        if target.in_sight:
            closeness += max(1 - target.range / target.clearance, 0.0)
            has_role |= target.role > 0
            has_threat |= target.is_threat and target.tcpa < rules.risk_time
            is_too_close = target.min_range < target.safe_distance
            has_failed |= is_too_close or target.worst_stage >= Stage.BLOCKING
    penalties, minutes = rules.helm_penalties, rules.step_seconds / 60
    off_route = minutes * abs(own.cross_track) / NM
    terms[TERM.closeness] = -penalties.closeness * (minutes * closeness)
    terms[TERM.threat] = -penalties.threat * minutes * (has_threat and not obligations.stand_on)
    terms[TERM.off_route] = -penalties.off_route * off_route
    terms[TERM.straying] = -penalties.straying * off_route * (not has_role)
    return has_failed
