"""The sensor model, and the `history` and `state` observations that are built from it."""

import math

import numpy as np
from gymnasium import spaces

from rlkit.arrays import Array, Floats
from rlkit.envs.crane.estimation import update_estimates
from rlkit.envs.crane.settings import GRAVITY, CraneSettings, SlewingSettings, get_bounds
from rlkit.jit.decorators import jit_no_alloc, make_index_names
from rlkit.jit.rng import sample_normal

# The goal and the hook are relative to the trolley. Each `_x` is followed by its `_y`.
FRAME = make_index_names("goal_x goal_y hook_x hook_y sway_direction_x sway_direction_y sway")
_PER_AXIS_NAMES = (
    "goal speed angle rate near_goal near_speed near_angle near_rate swing log_max_speed "
    "log_max_acceleration"
)
STATE = make_index_names(
    " ".join(f"{name}_x {name}_y" for name in _PER_AXIS_NAMES.split())
    + " log_rope_length hoist_left"
)
FRAME_SIZE, STATE_SIZE = len(FRAME), len(STATE)
UNIT_SWAY = math.radians(15)
# The hook's offset is observed in tenths of the rope's length.
HOOK_UNITS = 10
STATE_LIMIT = 100.0


def get_observation_names(config: CraneSettings) -> tuple[str, ...]:
    """Return each component's name. `goal_x_2_ago` is `goal_x` two steps earlier."""
    if config.observation == "state":
        ages = range(1, config.commands_seen + 1)
        return (*STATE._fields, *(f"command_{axis}_{age}_ago" for age in ages for axis in "xy"))
    suffixes = [f"_{age}_ago" if age else "" for age in reversed(range(config.history))]
    return tuple(name + suffix for suffix in suffixes for name in FRAME._fields)


def build_observation_space(config: CraneSettings) -> spaces.Box:
    if config.observation == "state":
        return spaces.Box(-STATE_LIMIT, STATE_LIMIT, (STATE_SIZE + 2 * config.commands_seen,))
    # A slewing crane's arc to the goal can be longer than the workspace's width.
    width = max(config.extent) * (2 if isinstance(config, SlewingSettings) else 1)
    farthest = (
        width + get_bounds(config.max_speed)[1] * config.step_seconds + 10 * config.position_noise
    )
    goal = farthest / config.scales.goal
    hook = HOOK_UNITS * (1 + 10 * math.radians(config.sway_noise_deg))
    high = np.array(
        [goal, goal, hook, hook, 1, 1, math.pi / UNIT_SWAY] * config.history, np.float32
    )
    return spaces.Box(-high, high)


@jit_no_alloc
def read_sensors(state: np.void, sensed: np.void, params: np.void) -> None:
    """Write `sensed`. The measured rope angle is scaled to an offset by the reported length."""
    trolley, hook, length = state["trolley"], state["hook"], state["rope_length"]
    offset = hook[0] - trolley[0], hook[1] - trolley[1]
    velocity = state["hook_velocity"][0], state["hook_velocity"][1]
    to_goal = state["goal"][0] - trolley[0], state["goal"][1] - trolley[1]
    if params["slews"]:
        offset, velocity = _to_jib_frame(state, offset), _to_jib_frame(state, velocity)
        # The path in drive coordinates: radial distance, and arc length around the mast.
        goal = _to_jib_frame(state, (state["goal"][0], state["goal"][1]))
        turn = math.atan2(goal[1], goal[0])
        to_goal = math.hypot(*goal) - state["radius"], state["radius"] * turn
    sensed["rope_length"] = params["assumed_rope_length"] or length + state["sling_length"]
    assumed_delay = int(params["assumed_delay_steps"])
    sensed["delay_steps"] = state["delay_steps"] if assumed_delay < 0 else assumed_delay
    scale = sensed["rope_length"] / length * params["sway_sensor"]
    for k in range(2):
        sensed["goal"][k], sensed["speed"][k] = to_goal[k], state["speed"][k]
        sensed["hook"][k] = offset[k] * scale
        sensed["hook_speed"][k] = (velocity[k] - state["speed"][k]) * scale
        sensed["max_speed"][k] = state["max_speed"][k]
        sensed["max_acceleration"][k] = state["max_acceleration"][k]
        if params["position_noise"] or params["sway_noise"]:
            rng_state = state["rng_state"]
            sway_noise = params["sway_noise"] * sensed["rope_length"] * params["sway_sensor"]
            sensed["goal"][k] += params["position_noise"] * sample_normal(rng_state, 0)
            sensed["speed"][k] += params["position_noise"] * sample_normal(rng_state, 0)
            sensed["hook"][k] += sway_noise * sample_normal(rng_state, 0)
            sensed["hook_speed"][k] += sway_noise * sample_normal(rng_state, 0)


@jit_no_alloc
def _to_jib_frame(state: np.void, vector: tuple[float, float]) -> tuple[float, float]:
    cosine, sine = state["heading"][0], state["heading"][1]
    return cosine * vector[0] + sine * vector[1], cosine * vector[1] - sine * vector[0]


@jit_no_alloc
def append_frame(state: np.void, sensed: np.void, history: Array, params: np.void) -> None:
    """Shift the oldest frame out of `history`, and append the current one."""
    newest = len(history) - FRAME_SIZE
    for k in range(newest):
        history[k] = history[k + FRAME_SIZE]
    hook, length = sensed["hook"], sensed["rope_length"]
    offset = math.sqrt(hook[0] ** 2 + hook[1] ** 2)
    for k in range(2):
        history[newest + FRAME.goal_x + k] = sensed["goal"][k] / params["goal_unit"]
        history[newest + FRAME.hook_x + k] = hook[k] / (length / HOOK_UNITS)
        history[newest + FRAME.sway_direction_x + k] = hook[k] / offset if offset > 1e-9 else 0.0
    depth = (state["trolley"][2] - state["hook"][2]) * (length / state["rope_length"])
    history[newest + FRAME.sway] = math.atan2(offset, depth) / UNIT_SWAY


@jit_no_alloc
def write_state(
    state: np.void, sensed: np.void, commands: Floats, observation: Array, params: np.void
) -> None:
    length = sensed["rope_length"]
    if params["estimates_length"]:
        update_estimates(state, sensed, params["step_seconds"], state["steps"])
        length = state["estimated_length"]
    for k in range(2):
        goal, speed = sensed["goal"][k], sensed["speed"][k]
        hook, hook_speed = sensed["hook"][k], sensed["hook_speed"][k]
        if params["estimates_length"]:
            hook = length * state["estimated_angle"][k]
            hook_speed = length * state["estimated_rate"][k]
        # The world-frame swing: its angle, and the peak angle that its speed corresponds to.
        angle = hook / length
        rate = (speed + hook_speed) / math.sqrt(GRAVITY * length)
        observation[STATE.goal_x + k] = goal / params["goal_unit"]
        observation[STATE.speed_x + k] = speed / sensed["max_speed"][k]
        observation[STATE.angle_x + k] = HOOK_UNITS * angle
        observation[STATE.rate_x + k] = HOOK_UNITS * rate
        # The same four on the scale of the success tolerances, for the final approach.
        observation[STATE.near_goal_x + k] = math.tanh((goal - hook) / (2 * params["radius_unit"]))
        observation[STATE.near_speed_x + k] = math.tanh(speed / (2 * params["speed_unit"]))
        observation[STATE.near_angle_x + k] = math.tanh(angle / (2 * params["sway_unit"]))
        observation[STATE.near_rate_x + k] = math.tanh(rate / (2 * params["sway_unit"]))
        observation[STATE.swing_x + k] = HOOK_UNITS * math.hypot(angle, rate)
        observation[STATE.log_max_speed_x + k] = math.log(sensed["max_speed"][k])
        observation[STATE.log_max_acceleration_x + k] = math.log(sensed["max_acceleration"][k])
    observation[STATE.log_rope_length] = math.log(length / 10)
    observation[STATE.hoist_left] = state["hoist_left"] / length
    for k in range(len(observation) - STATE_SIZE):
        observation[STATE_SIZE + k] = commands[k // 2, k % 2]
    for k in range(STATE_SIZE):
        observation[k] = min(max(observation[k], -STATE_LIMIT), STATE_LIMIT)
