"""Time-optimal moves of the linearized crane as linear programs: a bound, and `mpc`."""

import math
from typing import NamedTuple, cast

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from rlkit.arrays import Floats, Ids
from rlkit.batched import BatchedEnv
from rlkit.envs.crane.control.feedback import FeedbackController
from rlkit.envs.crane.control.linear import (
    POSITION,
    SPEED,
    Reading,
    compute_step_matrices,
    predict_reading,
    to_commands,
)
from rlkit.envs.crane.protocol import CraneEnv
from rlkit.envs.crane.settings import GRAVITY, CraneSettings, MpcTuning, compute_swing_frequency

# Circular constraints are relaxed to circumscribed polygons, so the bound stays valid. With this
# many sides the relaxation is at most 1.7%.
_SIDES = 24
_ANGLES = np.arange(_SIDES) * math.tau / _SIDES
_NORMALS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
_MAX_HORIZON = 400
# The cost of a speed change of `max_speed`, relative to a terminal error of one tolerance.
_SMOOTHING = 1e-3


class Plan(NamedTuple):
    # The terminal error, as a multiple of the success tolerances.
    terminal_error: float
    speeds: Floats


def solve_plan(config: CraneSettings, reading: Reading, steps: int, smoothing: float = 0.0) -> Plan:
    """Return the plan of `steps` steps that minimizes the terminal error from `reading`.

    The variables are each drive's speeds, speed increases and speed decreases; then each drive's
    final state; then each drive's final swing amplitude, and the terminal error.
    """
    seconds, moves = config.step_seconds, 2 * steps
    a, b = compute_step_matrices(reading.rope_length, seconds)
    effects, free = np.empty((steps, 4)), reading.state
    for step in reversed(range(steps)):
        effects[step], b, free = b / seconds, a @ b, free @ a.T
    # Each speed's effect on the final state: it ends one step's ramp and starts the next.
    speed_effects = (effects - np.vstack([effects[1:], np.zeros(4)])).T
    first_speeds = np.zeros((2, steps))
    first_speeds[:, 0] = reading.state[:, SPEED]
    fixed = np.append(first_speeds, np.outer(first_speeds[:, 0], effects[0]) - free)

    index, final = np.arange(moves), 3 * moves
    later_index = index[index % steps > 0]
    drive, component, time = np.indices((2, 4, steps)).reshape(3, -1)
    terminal = _build_terminal_constraints(config, float(reading.rope_length))
    face, variable = terminal.nonzero()
    entries = [
        (index, index, 1),
        (later_index, later_index - 1, -1),
        (index, moves + index, -1),
        (index, 2 * moves + index, 1),
        (moves + 4 * drive + component, drive * steps + time, speed_effects[component, time]),
        (moves + np.arange(8), final + np.arange(8), -1),
        (moves + 8 + face, final + variable, terminal[face, variable]),
    ]
    rows, columns, values = np.hstack([np.broadcast_arrays(*entry) for entry in entries])
    matrix = sparse.csc_array((values, (rows.astype(np.int32), columns.astype(np.int32))))
    unlimited = np.full(len(terminal), -np.inf)
    limits = np.append(fixed, unlimited), np.append(fixed, np.zeros(len(terminal)))

    # A noisy reading can exceed `max_speed`.
    max_speed = np.maximum(reading.max_speed, abs(reading.state[:, SPEED])).repeat(steps)
    change = (seconds * reading.max_acceleration).repeat(steps)
    lower = np.concatenate([-max_speed, np.zeros(2 * moves), np.full(8, -np.inf), np.zeros(3)])
    upper = np.concatenate([max_speed, change, change, np.full(11, np.inf)])
    cost = np.concatenate([np.zeros(moves), *[smoothing / max_speed] * 2, np.zeros(10), [1]])
    result = milp(
        cost,
        constraints=LinearConstraint(matrix, *limits),
        bounds=Bounds(lower, upper),
        options={"presolve": False},
    )
    return Plan(result.x[-1], result.x[:moves].reshape(2, steps).T)


def _build_terminal_constraints(config: CraneSettings, rope_length: float) -> Floats:
    """Return rows over the last 11 variables that are <= 0 when the success tolerances are met."""
    variable = np.eye(11)
    position, speed, offset, rate = variable[:8].reshape(2, 4, 11).swapaxes(0, 1)
    swings, error = variable[8:10], variable[10]
    rise = rope_length * (1 - math.cos(math.radians(config.success_sway_deg)))
    swinging = np.stack([compute_swing_frequency(rope_length) * offset, speed + rate], 1)
    rows: Floats = np.vstack(
        [
            _NORMALS @ (position + offset) / config.success_radius - error,
            *(sign * speed / config.success_speed - error for sign in (1, -1)),
            # The 4-D energy ball, as a circular constraint on the radii of two circles.
            *(_NORMALS @ swinging[k] / math.sqrt(2 * GRAVITY * rise) - swings[k] for k in range(2)),
            _NORMALS[: _SIDES // 4 + 1] @ swings - error,
        ]
    )
    return np.where(abs(rows) > 1e-12, rows, 0)


def find_shortest_plan(
    config: CraneSettings,
    reading: Reading,
    max_error: float,
    smoothing: float = 0.0,
    infeasible_steps: int = 0,
) -> Plan:
    """Return the shortest plan longer than `infeasible_steps` with an error within `max_error`.

    The search assumes that the error does not increase with the horizon. If no horizon suffices, it
    returns the plan of `_MAX_HORIZON` steps.
    """
    travel_seconds = (abs(reading.state[:, POSITION]) / reading.max_speed).max()
    estimate = round((travel_seconds + 1) / config.step_seconds)
    guess = infeasible_steps + 1 if infeasible_steps else estimate
    best, stride = None, 1 if infeasible_steps else 8
    while best is None or len(best.speeds) - infeasible_steps > 1:
        steps = min(guess, _MAX_HORIZON)
        candidate = solve_plan(config, reading, steps, smoothing)
        if candidate.terminal_error <= max_error or steps == _MAX_HORIZON:
            best = candidate
        else:
            infeasible_steps = steps
        if best is None:
            guess, stride = steps + stride, 2 * stride
        else:
            guess = max((infeasible_steps + len(best.speeds)) // 2, len(best.speeds) - 8)
    return best


def fewest_steps(env: BatchedEnv, ids: Ids) -> list[int]:
    """Return the linear model's lower bound on the steps to success of `ids`, just after reset."""
    crane = cast(CraneEnv, env)
    reading, config = predict_reading(crane, ids), crane.settings
    plans = (find_shortest_plan(config, reading.select_row(row), 1) for row in range(len(ids)))
    delays = crane.sensed["delay_steps"][ids].tolist()
    return [len(plan.speeds) + delay for plan, delay in zip(plans, delays, strict=True)]


class ModelPredictiveController:
    """Plans the shortest move, executes a quarter of it, and replans from a new reading.

    After a plan ends, `fallback` holds the load. Replanning at the edge of the tolerances would
    oscillate.
    """

    def __init__(self, env: CraneEnv, fallback: FeedbackController) -> None:
        self._env, self._fallback = env, fallback
        self._tuning = env.settings.tuning.mpc or MpcTuning()
        self._plans: dict[int, tuple[list[Floats], int]] = {}

    def act(self, ids: Ids, deterministic: bool = True) -> Floats:
        reading = predict_reading(self._env, ids)
        speeds = self._fallback.compute_speeds(reading)
        for row, env_index in enumerate(ids.tolist()):
            is_new = self._env.elapsed_steps[env_index] == 0
            remaining, replan_threshold = ([], 0) if is_new else self._plans[env_index]
            if is_new or 0 < len(remaining) <= replan_threshold:
                remaining = list(self._replan(reading.select_row(row), len(remaining)).speeds)
                self._plans[env_index] = remaining, 3 * len(remaining) // 4
            if remaining:
                speeds[row] = remaining.pop(0)
        return to_commands(speeds, reading)

    def _replan(self, reading: Reading, horizon: int) -> Plan:
        """Keep `horizon` if it still suffices, and otherwise search for the shortest longer one."""
        config, tuning = self._env.settings, self._tuning
        if horizon:
            plan = solve_plan(config, reading, horizon, _SMOOTHING)
            if plan.terminal_error <= tuning.replan_fraction:
                return plan
        return find_shortest_plan(config, reading, tuning.target_fraction, _SMOOTHING, horizon)
