"""The batch kernels of `rlkit/ShipEncounter-v0`."""

from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.envs.ship import simulation
from rlkit.envs.ship.planning import orders, reward
from rlkit.envs.ship.planning.observation import write_observation
from rlkit.envs.ship.records import EpisodeState
from rlkit.envs.ship.shore import OFFING
from rlkit.envs.ship.simulation import BatchState, StateArrays, get_sensed_situation
from rlkit.envs.ship.target_state import OWN_INDEX
from rlkit.jit.decorators import jit_no_alloc


@jit_no_alloc
def write_observations(arrays: StateArrays, ids: Ids, observations: Array) -> None:
    state = BatchState(*arrays)
    for row, env_index in enumerate(ids):
        situation = get_sensed_situation(state, env_index)
        write_observation(state.episodes[env_index], situation, observations[row])


@jit_no_alloc
def step_envs(
    arrays: StateArrays, ids: Ids, actions: Array, observations: Array, terms: Floats, flags: Bools
) -> None:
    state = BatchState(*arrays)
    for row, env_index in enumerate(ids):
        episode: EpisodeState = state.episodes[env_index]
        action, situation = actions[row], simulation.get_situation(state, env_index, OWN_INDEX)
        own, rules = situation.own, situation.rules
        reward.penalize_action(action, episode, situation, terms[row])
        # The planner keeps an order while it is needed, and a return while the route is clear.
        is_returning = episode.action == orders.FOLLOW_ROUTE and abs(own.cross_track) > OFFING
        keeps_returning = rules.colregs_planner and is_returning and episode.is_route_clear
        if keeps_returning or reward.cancels_required_order(action, episode, situation):
            action = episode.action
        episode.action = action
        orders.set_order(own, action, episode.turns[action], episode.speed_fractions[action])
        simulation.step_episode(state, env_index, flags[:, row])
        terminated = flags[simulation.TERMINATED, row]
        missed_end = terminated and not simulation.has_arrived(own, situation.targets, rules)
        reward.penalize_outcome(situation, episode.detour, missed_end, terms[row])
        write_observation(episode, get_sensed_situation(state, env_index), observations[row])


@jit_no_alloc
def select_actions(arrays: StateArrays, ids: Ids, actions: Array) -> None:
    state = BatchState(*arrays)
    for row, env_index in enumerate(ids):
        actions[row] = orders.select_colregs_action(get_sensed_situation(state, env_index))
