"""`pd` and `lqr`: linear feedback with gains scheduled on the rope length."""

import numpy as np

from rlkit.arrays import Floats, Ids
from rlkit.envs.crane.control.linear import (
    POSITION,
    SPEED,
    Pendulum,
    Reading,
    compute_step_matrices,
    predict_reading,
    to_commands,
)
from rlkit.envs.crane.protocol import CraneEnv
from rlkit.envs.crane.settings import Tuning, compute_swing_frequency, get_bounds

# From `python -m benchmarks.crane_tuning`.
PD_TUNING = Tuning(
    law="pd",
    table=(
        (3, 0.317, 0.764, 1.38),
        (5, 0.317, 0.773, 1.46),
        (10, 0.329, 0.873, 1.35),
        (18, 0.314, 0.855, 3.17),
        (30, 0.293, 0.82, 1.61),
    ),
)
LQR_TUNING = Tuning(
    law="lqr",
    table=(
        (3, 0.302, 2.38, 0.0361, 0.848, 1.43),
        (5, 0.0367, 2.06, 0.00653, 0.608, 1.51),
        (10, 0.00668, 1.76, 0.0316, 0.384, 1.6),
        (18, 0.0529, 1.84, 0.0164, 0.614, 1.55),
        (30, 0.00441, 1.6, 0.0013, 0.592, 1.98),
    ),
)
# Gains are designed at this many lengths, and interpolated between them.
_DESIGN_LENGTHS = 25


def compute_pd_gains(rope_length: float, seconds: float, tuning: Floats) -> Floats:
    """Return gains that move the trolley toward the goal, and toward the hook to damp the swing."""
    goal_gain, sway_gain = compute_swing_frequency(rope_length) * tuning
    return np.array([-goal_gain, 0, sway_gain, 0])


def compute_lqr_gains(rope_length: float, seconds: float, tuning: Floats) -> Floats:
    """Return the gains for a cost of squared hook distance plus terms weighted by `tuning`."""
    from scipy.linalg import solve_discrete_are

    speed, offset, hook_speed, effort = tuning
    frequency = compute_swing_frequency(rope_length)
    terms = np.array([[1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 1, 0, 1]])
    weights = np.array([1, speed / frequency**2, offset, hook_speed / frequency**2])
    a, b = compute_step_matrices(rope_length, seconds)
    r = effort / frequency**4
    p = solve_discrete_are(a, b[:, np.newaxis], terms.T * weights @ terms, [[r]])
    acceleration = -(b @ p @ a) / (r + b @ p @ b)
    # The drives take a speed command: the current speed plus one step of acceleration.
    gains: Floats = np.eye(4)[SPEED] + seconds * acceleration
    return gains


class FeedbackController:
    """Linear state feedback whose position term saturates at `reach` times `max_speed`.

    Without that limit, a distant goal would saturate the command and leave no sway damping.
    """

    def __init__(
        self, env: CraneEnv, tuning: Tuning, lengths: tuple[float, float] | None = None
    ) -> None:
        self._env, self._tuning = env, tuning
        shortest, longest = lengths or get_bounds(
            tuning.rope_length or env.settings.reported_length_bounds
        )
        self._lengths = np.unique(np.geomspace(shortest, longest, _DESIGN_LENGTHS).round(9))
        table_lengths, *columns = np.log(tuning.table).T
        interpolated = [
            np.interp(np.log(self._lengths), table_lengths, column) for column in columns
        ]
        design = compute_pd_gains if tuning.law == "pd" else compute_lqr_gains
        self._table = np.array(
            [
                [*design(length, env.step_seconds, values[:-1]), values[-1]]
                for length, values in zip(self._lengths, np.exp(interpolated).T, strict=True)
            ]
        )

    def act(self, ids: Ids, deterministic: bool = True) -> Floats:
        env, tuning = self._env, self._tuning
        delay = None if tuning.delay is None else env.settings.to_steps(tuning.delay)
        reading = predict_reading(env, ids, self._get_pendulum(ids), delay)
        speeds = self.compute_speeds(reading)
        if tuning.smoothing_seconds:
            decay = np.exp(-env.step_seconds / tuning.smoothing_seconds)
            speeds += decay * (env.dynamics.commands[ids, 0] * reading.max_speed - speeds)
        return to_commands(speeds, reading)

    def _get_pendulum(self, ids: Ids) -> Pendulum | None:
        """Return the assumed pendulum, or None to use the reported one."""
        if self._tuning.rope_length is None:
            return None
        sensed = self._env.sensed[ids]
        reported_length, length = sensed["rope_length"][:, np.newaxis], self._tuning.rope_length
        return Pendulum(
            np.full(len(ids), length),
            sensed["hook"] / reported_length,
            sensed["hook_speed"] / reported_length,
        )

    def compute_speeds(self, reading: Reading) -> Floats:
        *gains, reach = (
            np.interp(reading.rope_length, self._lengths, column)[:, np.newaxis]
            for column in self._table.T
        )
        terms = [gain * reading.state[..., k] for k, gain in enumerate(gains)]
        limit = reach * reading.max_speed * (1 - gains[SPEED])
        terms[POSITION] = terms[POSITION].clip(-limit, limit)
        speeds: Floats = np.sum(terms, 0)
        return speeds
