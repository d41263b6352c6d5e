"""Evaluation metrics of an episode: the move, and whether the load then stays at the goal."""

from collections.abc import Callable

import numpy as np

from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.batched.env import Step
from rlkit.envs.crane import task
from rlkit.envs.crane.protocol import CraneEnv
from rlkit.envs.crane.settings import GRAVITY

# After a success the controller runs for the test duration, and must hold in its final window.
HOLD_TEST_SECONDS, HOLD_WINDOW_SECONDS = 20, 10
_FREE_SWING_SECONDS = 10


def compute_metrics(
    env: CraneEnv, ids: Ids, success: Bools, step_on: Callable[[Ids], Step]
) -> dict[str, Floats]:
    final, limit = env.dynamics.motion[ids], env.max_episode_steps
    after_hold, residual_sway = final.copy(), np.full(len(ids), np.nan)
    if len(successful_ids := ids[success]):
        with env.dynamics.preserve_state(successful_ids):
            after_hold[success] = _run_hold_test(env, successful_ids, step_on)
        residual_sway[success] = _measure_residual_sway(env, successful_ids)
    inside_since = after_hold["inside_since"]
    held = success & (inside_since >= 0) & (inside_since <= after_hold["hold_window_start"])
    return {
        "held_rate": held.astype(float),
        "settling_steps": np.where(held, inside_since, limit or after_hold["steps"]),
        "reversals": after_hold["reversals"],
        "hold_command": np.where(success, after_hold["hold_command"], np.nan),
        "peak_sway_deg": np.degrees(final["peak_sway"]),
        "sway_left_deg": np.degrees(residual_sway),
        "command_change": final["command_changes"] / final["steps"],
    }


def _run_hold_test(env: CraneEnv, ids: Ids, step_on: Callable[[Ids], Step]) -> Array:
    """Keep stepping the actor, and return the final motion records. A failure ends the test."""
    motion, to_steps = env.dynamics.motion, env.settings.to_steps
    last_steps = motion["steps"] + to_steps(HOLD_TEST_SECONDS)
    motion["ignores_success"][ids], motion["hold_command"][ids] = True, 0
    motion["hold_window_start"][ids] = last_steps[ids] - to_steps(HOLD_WINDOW_SECONDS)
    active = ids
    while len(active):
        terminated = step_on(active).terminated
        active = active[~terminated & (motion["steps"][active] < last_steps[active])]
    rows: Array = motion[ids]
    return rows


def _measure_residual_sway(env: CraneEnv, ids: Ids) -> Floats:
    """Command zero speed, and return the swing amplitude that the load's energy implies."""
    for _ in range(env.settings.to_steps(_FREE_SWING_SECONDS)):
        env.dynamics.advance(ids, np.zeros((len(ids), 2)), as_speeds=True)
    rises = [
        task.compute_specific_energy(state) / GRAVITY / task.get_pendulum_length(state)
        for state in env.dynamics.motion[ids]
    ]
    angles: Floats = np.arccos(1 - np.clip(rises, 0, 2))
    return angles
