"""The simulation that both environments share: its state, episode start, step and termination."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.envs.ship import colregs, dynamics, shore
from rlkit.envs.ship.planning import orders
from rlkit.envs.ship.records import EpisodeState, Leg, Records, Rules, Ship, get_dtype
from rlkit.envs.ship.target_state import OWN_INDEX, Obligations, Situation, Stage, TargetState
from rlkit.errors import InputError
from rlkit.jit.decorators import jit, jit_no_alloc
from rlkit.jit.rng import sample_normal

MAX_STATE_BYTES = 2 * 2**30
# After its last waypoint, the own ship has this long to get clear and rejoin the last leg.
_OVERTIME_LIMIT = 3600.0
# The rows of a step's `flags`. `NEAR_LAND` requests an exact grounding check against the polygons.
TERMINATED, TRUNCATED, SUCCESS, NEAR_LAND = range(4)
# A `BatchState` as a plain tuple, which numba dispatches on about 1 microsecond faster.
StateArrays = tuple[Array, Array, Array, Array, Array, Array, Floats, Array]


class BatchState(NamedTuple):
    """The state of all environments.

    Tracker 0 is the one that the agent observes. With sensor noise it tracks `sensed_ships`, and
    the noise-free trackers follow it. Targets have trackers only with `targets_give_way`.
    """

    episodes: Array  # (envs,) of `EpisodeState`
    ships: Array  # (envs, ships) of `Ship`
    sensed_ships: Array  # The same with sensor noise, or (envs, 0).
    legs: Array  # (envs, ships, legs) of `Leg`
    targets: Array  # (envs, trackers, ships) of `TargetState`
    obligations: Array  # (envs, trackers) of `Obligations`
    cells: Floats  # The distances to land, for every grid.
    rules: Array  # (1,) of `Rules`


def make_empty_state(num_envs: int, rules: Array) -> BatchState:
    ranks = (EpisodeState, 0), (Ship, 1), (Ship, 1), (Leg, 2), (TargetState, 2), (Obligations, 1)
    arrays = [np.zeros((num_envs, *[0] * rank), get_dtype(cls)) for cls, rank in ranks]
    return BatchState._make([*arrays, np.zeros(0, np.float32), rules])


def grow_state(state: BatchState, ship_count: int, leg_count: int) -> BatchState:
    """Return `state` with capacity for at least these counts. Running episodes are preserved."""
    num_envs, rules = len(state.episodes), state.rules[0]
    ship_count, leg_count = np.maximum((ship_count, leg_count), state.legs.shape[1:]).tolist()
    tracker_count = (ship_count if rules.targets_give_way else 1) + int(rules.is_noisy)
    shapes = {
        "ships": (num_envs, ship_count),
        "sensed_ships": (num_envs, ship_count if rules.is_noisy else 0),
        "legs": (num_envs, ship_count, leg_count),
        "targets": (num_envs, tracker_count, ship_count),
        "obligations": (num_envs, tracker_count),
    }
    size = sum(getattr(state, name).itemsize * math.prod(shape) for name, shape in shapes.items())
    if size > MAX_STATE_BYTES:
        raise InputError(
            f"num_envs = {num_envs:,} with {ship_count} ships needs {size / 2**30:.1f} GiB, over "
            f"the limit of {MAX_STATE_BYTES >> 30} GiB. Reduce num_envs or the number of targets."
        )
    for name, shape in shapes.items():
        if (old := getattr(state, name)).shape != shape:
            state = state._replace(**{name: (new := np.zeros(shape, old.dtype))})
            new[tuple(map(slice, old.shape))] = old
    return state


# These two are inlined, because numba cannot return a tuple that contains records.
@partial(jit, inline="always")
def get_situation(state: BatchState, env_index: int, ship_index: int) -> Situation:
    """Return a ship's noise-free view of an environment."""
    episode, rules = state.episodes[env_index], state.rules[0]
    ships, tracker = state.ships[env_index, : episode.ship_count], ship_index + rules.is_noisy
    targets = state.targets[env_index, tracker, : episode.ship_count]
    own, obligations = ships[ship_index], state.obligations[env_index, tracker]
    return Situation(own, ships, targets, obligations, episode.grid, state.cells, rules)


@partial(jit, inline="always")
def get_sensed_situation(state: BatchState, env_index: int) -> Situation:
    """Return the own ship's view of an environment, with sensor noise."""
    episode, rules = state.episodes[env_index], state.rules[0]
    ships = (state.sensed_ships if rules.is_noisy else state.ships)[env_index, : episode.ship_count]
    targets = state.targets[env_index, 0, : episode.ship_count]
    obligations = state.obligations[env_index, 0]
    return Situation(ships[0], ships, targets, obligations, episode.grid, state.cells, rules)


@jit_no_alloc
def start_episode(
    arrays: StateArrays, env_index: int, scenario: tuple[Floats, Floats, Array], rows: Floats
) -> None:
    """Start from a `Scenario`. `rows` are the initial rows of its `replay`, or empty."""
    state, (particulars, waypoints, counts) = BatchState(*arrays), scenario
    episode: EpisodeState = state.episodes[env_index]
    ships, legs, rules = state.ships[env_index], state.legs[env_index], state.rules[0]
    for index in range(len(counts)):
        route = waypoints[index, : counts[index]]
        dynamics.initialize_ship(ships[index], legs[index], particulars[index], route, rules)
    episode.ship_count, episode.time, episode.action = len(counts), 0.0, 0
    episode.is_replay, episode.is_overtime, episode.has_failed = len(rows) > 0, False, False
    route_duration = dynamics.compute_route_duration(ships[0], legs[0])
    episode.time_limit = rules.time_limit_factor * route_duration
    replay_targets(ships, rows, state.rules)
    _update_trackers(state, env_index)


@jit_no_alloc
def replay_targets(ships: Records[Ship], rows: Floats, rules: Records[Rules]) -> None:
    for index in range(1, len(rows)):
        dynamics.apply_track_row(ships[index], rows[index], rules[0])


@jit_no_alloc
def step_episode(state: BatchState, env_index: int, flags: Bools) -> None:
    """Move every ship for one step under its current order, and fill this environment's `flags`."""
    episode: EpisodeState = state.episodes[env_index]
    own, ships, targets, _, grid, cells, rules = get_situation(state, env_index, OWN_INDEX)
    episode.previous_x, episode.previous_y = own.x, own.y
    previous_total = own.odometer + own.distance_to_go

    # All targets select their orders before any ship moves.
    for index in range(1, len(ships) if rules.targets_give_way and not episode.is_replay else 0):
        orders.steer_target(get_situation(state, env_index, index))
    for index in range(1, 0 if episode.is_replay else len(ships)):
        ship, legs = ships[index], state.legs[env_index, index]
        is_passive = rules.mutual_roles and (ship.hampered or not legs[0].speed)
        if rules.targets_give_way and not is_passive:
            _execute_order(ship, legs, state.obligations[env_index, index + rules.is_noisy], rules)
        else:
            dynamics.move_along_route(ship, legs, rules)
    _execute_order(own, state.legs[env_index, 0], state.obligations[env_index, 0], rules)
    episode.time += rules.step_seconds
    episode.detour = own.odometer + own.distance_to_go - previous_total
    _update_trackers(state, env_index)

    if own.distance_to_go <= 0 and not episode.is_overtime:
        episode.is_overtime, episode.time_limit = True, episode.time + _OVERTIME_LIMIT
    arrived, timed_out = has_arrived(own, targets, rules), episode.time >= episode.time_limit
    terminated = (arrived and _is_past_and_clear(targets)) or (timed_out and episode.is_overtime)
    flags[TERMINATED], flags[TRUNCATED] = terminated, timed_out and not terminated
    flags[SUCCESS] = terminated and arrived
    if terminated:
        for target in targets:
            flags[SUCCESS] &= target.worst_stage < Stage.BLOCKING
    flags[NEAR_LAND] = False
    if grid.column_count:
        displacement = math.hypot(own.x - episode.previous_x, own.y - episode.previous_y)
        flags[NEAR_LAND] = shore.get_land_distance(grid, cells, own.x, own.y) <= displacement


@jit_no_alloc
def has_arrived(own: Ship, targets: Records[TargetState], rules: Rules) -> bool:
    for target in targets:
        if target.is_threat:
            return False
    return own.distance_to_go <= 0 and abs(own.cross_track) <= rules.arrival_distance


@jit_no_alloc
def _is_past_and_clear(targets: Records[TargetState]) -> bool:
    for target in targets:  # noqa: SIM110 (numba does not compile generator expressions)
        if target.role > 0 and target.tcpa > 0:
            return False
    return True


@jit_no_alloc
def _execute_order(ship: Ship, legs: Records[Leg], obligations: Obligations, rules: Rules) -> None:
    if ship.order_side:
        course = obligations.base_course + ship.order_turn
        speed = ship.order_speed_fraction * ship.route_speed
    else:
        course, speed = dynamics.compute_guidance_course(ship, rules), ship.route_speed
    dynamics.run_autopilot(ship, course, speed, rules)
    dynamics.update_route_progress(ship, legs, rules)


@jit_no_alloc
def _update_trackers(state: BatchState, env_index: int) -> None:
    episode: EpisodeState = state.episodes[env_index]
    rules: Rules = state.rules[0]
    shore.update_sea_room(state.ships[env_index, 0], episode.grid, state.cells)
    targets_react = rules.targets_give_way and not episode.is_replay
    for index in range(episode.ship_count if targets_react else 1):
        colregs.update_tracker(get_situation(state, env_index, index), index, episode.time)
    if rules.is_noisy:
        _add_sensor_noise(state.ships[env_index], state.sensed_ships[env_index], episode, rules)
        colregs.update_tracker(get_sensed_situation(state, env_index), OWN_INDEX, episode.time)


@jit_no_alloc
def _add_sensor_noise(ships: Array, out: Array, episode: EpisodeState, rules: Rules) -> None:
    """Copy `ships` to `out` with AR(1) errors, which model those of a radar tracker."""
    correlation = rules.noise_correlation if episode.time else 0.0
    scale = math.sqrt(1 - correlation**2)
    out[0] = ships[0]
    for index in range(1, episode.ship_count):
        errors = ships[index].sensor_errors
        for axis in range(4):
            errors[axis] = correlation * errors[axis] + scale * sample_normal(episode.rng_state, 0)
        out[index] = ships[index]
        sensed: Ship = out[index]
        sensed.x += rules.position_noise * errors[0]
        sensed.y += rules.position_noise * errors[1]
        sensed.vx += rules.velocity_noise * errors[2]
        sensed.vy += rules.velocity_noise * errors[3]


@jit_no_alloc
def write_info(
    arrays: StateArrays, ids: Ids, units: Floats, rows: Floats, headings: Floats, counts: Array
) -> None:
    """Write each ship's row of `Tracks` in `units`, split into `rows` and `headings`."""
    state = BatchState(*arrays)
    for row, env_index in enumerate(ids):
        episode: EpisodeState = state.episodes[env_index]
        counts[row] = episode.ship_count
        for index in range(episode.ship_count):
            ship: Ship = state.ships[env_index, index]
            course, speed = ship.heading, ship.speed
            if (state.rules[0].has_current or episode.is_replay) and (ship.vx or ship.vy):
                course, speed = math.atan2(ship.vx, ship.vy), math.hypot(ship.vx, ship.vy)
            for column, value in enumerate((ship.x, ship.y, course % math.tau, speed)):
                rows[row, index, column] = math.nan if ship.absent else value / units[column]
            headings[row, index] = ship.heading % math.tau / units[2]
