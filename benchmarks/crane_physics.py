"""The crane's errors against pendulum theory, and a stress test of ten million steps.

The tests use the same measurements. The reference solutions share no code with the simulation.
"""

import itertools
from typing import Any

import numpy as np
from scipy.integrate import solve_ivp
from scipy.special import ellipk

from benchmarks.tables import print_table
from rlkit.arrays import Floats
from rlkit.registry import make_batched

G = 9.81
CRANES = [(10.0, 1000.0), *itertools.product((3.0, 30.0), (200.0, 10_000.0))]
STEP_SECONDS = 0.1
ROPE_KG_PER_M = 0.5


def compute_equivalent_length(length: float, load: float) -> float:
    """Return the length of the simple pendulum equivalent to a point mass on a uniform rod."""
    rope = ROPE_KG_PER_M * length
    return length * (load + rope / 3) / (load + rope / 2)


def simulate_hook_path(commands: Floats, initial: dict[str, object], **settings: Any) -> Floats:
    """Return the hook's position at each step, relative to its initial equilibrium."""
    env = make_batched("crane", 1, **settings)
    env.reset(env.all_ids, [0], {"goal_offset": (5, 0), **initial})
    origin = env.info(env.all_ids)["trolley"] * [1, 1, 0]
    path = [env.info(env.all_ids)["hook"]]
    for command in commands:
        env.step(command[np.newaxis], env.all_ids)
        path.append(env.info(env.all_ids)["hook"])
    return np.concatenate(path) - origin


def measure_free_swing_errors(length: float, load: float, sway_deg: float) -> tuple[float, float]:
    """Return the period's relative error, and the largest relative energy error from 95 s on."""
    heading = np.radians(40)
    initial = {"sway_deg": sway_deg, "sway_direction_deg": np.degrees(heading)}
    path = simulate_hook_path(np.zeros((1100, 2)), initial, rope_length=length, load_mass=load)
    swing = path[:, :2] @ [np.cos(heading), np.sin(heading)]

    indices = np.flatnonzero((swing[:-1] > 0) & (swing[1:] <= 0))
    crossings = STEP_SECONDS * (indices + swing[indices] / (swing[indices] - swing[indices + 1]))
    sway, equivalent = np.radians(sway_deg), compute_equivalent_length(length, load)
    period = 4 * np.sqrt(equivalent / G) * ellipk(np.sin(sway / 2) ** 2)

    velocity = (8 * (path[3:-1] - path[1:-3]) - (path[4:] - path[:-4])) / (12 * STEP_SECONDS)
    energy = G * path[2:-2, 2] + (velocity**2).sum(1) / 2 * equivalent / length
    drift = energy[948:] / (G * length * (1 - np.cos(sway))) - 1
    return np.diff(crossings).mean() / period - 1, drift[np.abs(drift).argmax()]


def measure_speed_step_error(length: float, load: float) -> float:
    """Return the hook's maximum distance in metres from a spherical pendulum's over 15 s.

    The initial sway is 10 degrees across the gantry's travel, so the motion is not planar.
    """
    command, sway = np.array([1.0, -0.5]), np.radians(10)
    equivalent = compute_equivalent_length(length, load)

    def compute_derivative(time: float, state: Floats) -> Floats:
        direction, rate = state[:3], state[3:]
        effective_gravity = (
            np.array([*(-np.sign(command) * (time < np.abs(command))), -G]) / equivalent
        )
        return np.concatenate(
            [rate, effective_gravity - (effective_gravity @ direction + rate @ rate) * direction]
        )

    times = np.arange(151) * STEP_SECONDS
    initial = [0, np.sin(sway), -np.cos(sway), 0, 0, 0]
    direction = (
        solve_ivp(compute_derivative, (0, 15), initial, t_eval=times, rtol=1e-9, max_step=0.01)
        .y[:3]
        .T
    )
    ramp = np.minimum(times[:, np.newaxis], np.abs(command))
    trolley = np.sign(command) * (ramp**2 / 2 + ramp * (times[:, np.newaxis] - ramp))
    expected = np.column_stack([trolley, np.full(len(times), length)]) + length * direction

    options = {"sway_deg": 10, "sway_direction_deg": 90}
    path = simulate_hook_path(
        np.tile(command, (150, 1)), options, rope_length=length, load_mass=load
    )
    return float(np.linalg.norm(path - expected, axis=1).max())


def run_stress_test(
    command_type: str, steps: int, num_envs: int = 200, **settings: Any
) -> tuple[int, float, int]:
    """Return the non-finite observation count, the peak sway in degrees and the warning count."""
    env: Any = make_batched("crane", num_envs, **settings)
    env.reset(env.all_ids, range(num_envs))
    rng = np.random.default_rng(0)
    # Half of the environments excite the swing, and half the rope's higher modes.
    ratio = np.where(env.all_ids % 2, rng.uniform(0.9, 1.05, num_envs), 2 + env.all_ids % 23)
    frequency = (ratio * np.sqrt(G / env.dynamics.motion["rope_length"]))[:, np.newaxis]
    phase = rng.uniform(0, 2 * np.pi, (num_envs, 2))
    non_finite_count, max_sway = 0, 0.0
    for step_index in range(steps // num_envs):
        if command_type == "random":
            commands = rng.uniform(-1, 1, (num_envs, 2))
        else:
            commands = np.sign(np.sin(frequency * step_index * env.step_seconds + phase))
        step = env.step(commands, env.all_ids)
        non_finite_count += int((~np.isfinite(step.observations)).sum())
        max_sway = max(max_sway, 15 * float(step.observations[:, -1].max()))
        if len(ended := np.flatnonzero(step.terminated | step.truncated)):
            env.reset(ended)
    return non_finite_count, max_sway, int(np.count_nonzero(env.dynamics.batch.warning))


def main() -> None:
    rows = []
    for length, load in CRANES:
        periods, energies = zip(
            *(measure_free_swing_errors(length, load, a) for a in (5, 15)), strict=True
        )
        worst = [f"{max(errors, key=abs):+.2%}" for errors in (periods, energies)]
        rows.append(
            [f"{length:g} m, {load:,g} kg", *worst, f"{measure_speed_step_error(length, load):.3f}"]
        )
    print_table(["Crane", "Period", "Energy after 95 s", "Hook error under a speed step (m)"], rows)

    rows = []
    for command_type in "random", "resonant":
        for length, load in CRANES:
            steps = 10_000_000 if (length, load) == CRANES[0] else 2_500_000
            non_finite_count, sway, warnings = run_stress_test(
                command_type, steps, rope_length=length, load_mass=load
            )
            settings = f"{length:g} m, {load:,g} kg"
            rows.append(
                [command_type, settings, f"{steps:,}", f"{sway:.0f}", non_finite_count, warnings]
            )
    print_table(["Commands", "Crane", "Steps", "Widest sway (deg)", "NaNs", "Warnings"], rows)


if __name__ == "__main__":
    main()
