"""The crane linearized about a vertical rope, and state prediction with that model.

Along each drive, the state is the trolley's position relative to the goal, its speed, the hook's
offset from the trolley, and that offset's rate. The input is the trolley's acceleration, held
constant for one step.
"""

from typing import NamedTuple

import numpy as np

from rlkit.arrays import Floats, Ids
from rlkit.envs.crane.protocol import CraneEnv
from rlkit.envs.crane.settings import GRAVITY

POSITION, SPEED, OFFSET = range(3)


class Reading(NamedTuple):
    """`state` has shape (envs, drives, 4), and the limits have shape (envs, drives)."""

    state: Floats
    rope_length: Floats
    max_speed: Floats
    max_acceleration: Floats

    def select_row(self, row: int) -> "Reading":
        return Reading(*(values[row] for values in self))


class Pendulum(NamedTuple):
    """`length` has shape (envs,), and `angle` and `rate` have shape (envs, drives)."""

    length: Floats
    angle: Floats
    rate: Floats


def compute_step_matrices(rope_length: float | Floats, seconds: float) -> tuple[Floats, Floats]:
    """Return the exact discrete-time A and B, batched over the axes of `rope_length`."""
    frequency = np.sqrt(GRAVITY / np.asarray(rope_length))
    cosine, sine = np.cos(frequency * seconds), np.sin(frequency * seconds)
    a, b = np.zeros((*frequency.shape, 4, 4)), np.zeros((*frequency.shape, 4))
    a[..., 0, 0], a[..., 0, 1], b[..., 0] = 1, seconds, seconds**2 / 2
    a[..., 1, 1], b[..., 1] = 1, seconds
    a[..., 2, 2], a[..., 2, 3], b[..., 2] = cosine, sine / frequency, (cosine - 1) / frequency**2
    a[..., 3, 2], a[..., 3, 3], b[..., 3] = -sine * frequency, cosine, -sine / frequency
    return a, b


def predict_reading(
    env: CraneEnv, ids: Ids, pendulum: Pendulum | None = None, delay_steps: int | None = None
) -> Reading:
    """Return the sensor reading, predicted to the step at which a new command takes effect.

    `pendulum` and `delay_steps` override the values that the sensors report.
    """
    sensed, seconds = env.sensed[ids], env.step_seconds
    state = np.stack([-sensed["goal"], sensed["speed"], sensed["hook"], sensed["hook_speed"]], -1)
    length, speed, acceleration = (sensed[name] for name in Reading._fields[1:])
    if pendulum is not None:
        length = pendulum.length
        state[..., OFFSET:] = length[:, np.newaxis, np.newaxis] * np.stack(pendulum[1:], -1)
    delays = sensed["delay_steps"] if delay_steps is None else np.full(len(ids), delay_steps)
    if delays.any():
        a, b = compute_step_matrices(length, seconds)
        for age in reversed(range(delays.max())):
            requested = (env.dynamics.commands[ids, age] * speed - state[..., SPEED]) / seconds
            applied = requested.clip(-acceleration, acceleration)
            predicted = state @ a.swapaxes(1, 2) + applied[..., np.newaxis] * b[:, np.newaxis]
            state = np.where((age < delays)[:, np.newaxis, np.newaxis], predicted, state)
    return Reading(state, length, speed, acceleration)


def to_commands(speeds: Floats, reading: Reading) -> Floats:
    commands: Floats = (speeds / reading.max_speed).clip(-1, 1).astype(np.float32)
    return commands
