"""The crane task's termination conditions and reward terms."""

import math

import numpy as np

from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.envs.crane.observations import FRAME_SIZE, append_frame, read_sensors, write_state
from rlkit.envs.crane.settings import GRAVITY, CraneSettings
from rlkit.jit.decorators import jit_no_alloc

_REWARD_NAMES = ("success", "failure", "near_goal", "time")
_HOLDING_NAMES = ("outside", "remaining", "roughness", "restlessness")
_SWING_MARGIN = 0.5


def get_reward_names(config: CraneSettings) -> tuple[str, ...]:
    shaping, holding = bool(config.reward.shaping), config.reward.has_holding_penalties
    return _REWARD_NAMES + ("shaping",) * shaping + _HOLDING_NAMES * holding


@jit_no_alloc
def begin_episodes(
    ids: Ids, motion: Array, sensed: Array, commands: Floats, buffer: Array, params_array: Array
) -> None:
    """Initialize the task state and observation of `ids`. A history repeats its first frame."""
    params = params_array[0]
    for i in ids:
        state = motion[i]
        state["near"] = _compute_goal_distance(state) < params["success_radius"]
        # On a long rope, the initial swing alone can exceed `failure_radius`.
        swing_radius = _compute_max_swing_distance(state) + _SWING_MARGIN
        state["failure_radius"] = max(params["failure_radius"], swing_radius)
        state["inside_since"], state["ignores_success"] = -1, not params["ends_on_success"]
        state["truncation_step"] = 0
        state["peak_sway"] = _compute_tilt(state["trolley"], state["load"])
        state["potential"] = -_estimate_remaining_seconds(state)
        read_sensors(state, sensed[i], params)
        for _ in range(1 if params["observes_state"] else buffer.shape[1] // FRAME_SIZE):
            _update_observation(state, sensed[i], commands[i], buffer[i], params)


@jit_no_alloc
def evaluate_step(
    ids: Ids,
    motion: Array,
    sensed: Array,
    commands: Floats,
    buffer: Array,
    params_array: Array,
    observations: Array,
    reward_terms: Floats,
    flags: Bools,
) -> None:
    """Write `observations`, `reward_terms` and `flags` for the environments in `ids`.

    The rows of `flags` are terminated, truncated and success.
    """
    params = params_array[0]
    for row, i in enumerate(ids):
        state = motion[i]
        read_sensors(state, sensed[i], params)
        _update_observation(state, sensed[i], commands[i], buffer[i], params)
        for k in range(buffer.shape[1]):
            observations[row, k] = buffer[i, k]

        distance = _compute_goal_distance(state)
        sway = _compute_tilt(state["trolley"], state["load"])
        near = distance < params["success_radius"]
        failed = distance > state["failure_radius"] or sway > params["failure_sway"]
        failed |= _is_out_of_bounds(state, params)
        if state["sling_length"]:
            # Hook flutter can slacken a rope while the load barely moves.
            rope_angle = _compute_tilt(state["trolley"], state["hook"])
            failed |= max(rope_angle, _compute_sling_angle(state)) > params["failure_sway"]
        max_energy = GRAVITY * get_pendulum_length(state) * params["success_rise"]
        is_slow = max(abs(state["speed"][0]), abs(state["speed"][1])) < params["success_speed"]
        inside = near and not failed and is_slow and compute_specific_energy(state) < max_energy
        if not inside:
            state["inside_since"] = -1
        elif state["inside_since"] < 0:
            state["inside_since"] = state["steps"]
            if params["run_on_steps"] and not state["truncation_step"]:
                state["truncation_step"] = state["steps"] + params["run_on_steps"]
        settled = inside and state["steps"] - state["inside_since"] >= params["hold_steps"]
        succeeded = settled and not state["ignores_success"]

        reward_terms[row, 0] = params["success_weight"] * succeeded
        reward_terms[row, 1] = -params["failure_weight"] * failed
        # Negative on leaving the goal radius, so swinging through it sums to zero.
        reward_terms[row, 2] = params["near_goal_weight"] * (int(near) - int(state["near"]))
        reward_terms[row, 3] = -params["time_weight"]
        remaining_seconds = 0.0
        if params["shaping_weight"] or params["has_holding_penalties"]:
            remaining_seconds = _estimate_remaining_seconds(state)
        if params["shaping_weight"]:
            potential = 0.0 if succeeded or failed else -remaining_seconds
            gain = params["shaping_gamma_weight"] * potential - state["potential"]
            reward_terms[row, 4], state["potential"] = params["shaping_weight"] * gain, potential
        if params["has_holding_penalties"]:
            terms = reward_terms[row, -len(_HOLDING_NAMES) :]
            terms[0] = -params["outside_weight"] * (not inside)
            terms[1] = -params["remaining_weight"] * remaining_seconds
            terms[2] = -params["roughness_weight"] * state["roughness"]
            action_size = abs(state["action"][0]) + abs(state["action"][1])
            terms[3] = -params["restlessness_weight"] * inside * action_size
        state["near"], state["peak_sway"] = near, max(state["peak_sway"], sway)
        truncated = state["steps"] == state["truncation_step"] and not failed
        flags[0, row], flags[1, row], flags[2, row] = succeeded or failed, truncated, settled


@jit_no_alloc
def get_pendulum_length(state: np.void) -> float:
    """Return the length from the trolley to the load."""
    return float(state["rope_length"] + state["sling_length"])


@jit_no_alloc
def _update_observation(
    state: np.void, sensed: np.void, commands: Floats, buffer: Array, params: np.void
) -> None:
    if params["observes_state"]:
        write_state(state, sensed, commands, buffer, params)
    else:
        append_frame(state, sensed, buffer, params)


@jit_no_alloc
def compute_specific_energy(state: np.void) -> float:
    """Return the load's energy in J/kg relative to rest, using its world-frame velocity."""
    vx, vy, vz = state["load_velocity"][0], state["load_velocity"][1], state["load_velocity"][2]
    rise = state["load"][2] - (state["trolley"][2] - get_pendulum_length(state))
    return float(GRAVITY * rise + (vx * vx + vy * vy + vz * vz) / 2)


@jit_no_alloc
def _estimate_remaining_seconds(state: np.void) -> float:
    """Return the trolley's travel time at full speed, plus the time to brake the swing."""
    trolley, goal = state["trolley"], state["goal"]
    # A slewing crane's second limit is not along y.
    y_scale = 1.0 if state["radius"] else state["max_speed"][0] / state["max_speed"][1]
    distance = math.hypot(goal[0] - trolley[0], (goal[1] - trolley[1]) * y_scale)
    swing_speed = math.sqrt(2 * max(compute_specific_energy(state), 0.0))
    return float(distance / state["max_speed"][0] + swing_speed / state["max_acceleration"][0])


@jit_no_alloc
def _compute_max_swing_distance(state: np.void) -> float:
    """Return an upper bound on the load's goal distance while the trolley is stationary."""
    trolley, load, goal = state["trolley"], state["load"], state["goal"]
    travel = math.hypot(goal[0] - trolley[0], goal[1] - trolley[1])
    swing = math.hypot(load[0] - trolley[0], load[1] - trolley[1])
    return math.hypot(travel + swing, abs(goal[2]) + abs(load[2]))


@jit_no_alloc
def _is_out_of_bounds(state: np.void, params: np.void) -> bool:
    if params["slews"]:
        return not params["min_radius"] <= state["radius"] <= params["max_x"]
    trolley = state["trolley"]
    return bool(abs(trolley[0]) > params["max_x"] or abs(trolley[1]) > params["max_y"])


@jit_no_alloc
def _compute_sling_angle(state: np.void) -> float:
    """Return the angle between the rope and the slings, in radians."""
    trolley, hook, load = state["trolley"], state["hook"], state["load"]
    dot_product = rope = 0.0
    for k in range(3):
        dot_product += (hook[k] - trolley[k]) * (load[k] - hook[k])
        rope += (hook[k] - trolley[k]) ** 2
    return math.acos(min(max(dot_product / math.sqrt(rope) / state["sling_length"], -1.0), 1.0))


@jit_no_alloc
def _compute_tilt(above: Floats, below: Floats) -> float:
    offset = math.sqrt((below[0] - above[0]) ** 2 + (below[1] - above[1]) ** 2)
    return math.atan2(offset, above[2] - below[2])


@jit_no_alloc
def _compute_goal_distance(state: np.void) -> float:
    a, b = state["load"], state["goal"]
    return math.sqrt((a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2 + (a[2] - b[2]) ** 2)
