"""`zv` and `zvd` input shaping: the fastest move, split into impulses whose swings cancel.

A shaper cannot cancel the initial swing, so each drive switches to feedback after its move.
"""

from collections.abc import Sequence

import numpy as np

from rlkit.arrays import Floats, Ids
from rlkit.envs.crane.control.feedback import FeedbackController
from rlkit.envs.crane.control.linear import POSITION, predict_reading, to_commands
from rlkit.envs.crane.protocol import CraneEnv
from rlkit.envs.crane.settings import GRAVITY

# Impulse amplitudes, half a period apart.
ZV, ZVD = (0.5, 0.5), (0.25, 0.5, 0.25)


class InputShaper:
    def __init__(
        self, env: CraneEnv, amplitudes: Sequence[float], fallback: FeedbackController
    ) -> None:
        self._env, self._amplitudes, self._fallback = env, amplitudes, fallback
        self._moves = np.zeros((4, env.num_envs, 2))

    def act(self, ids: Ids, deterministic: bool = True) -> Floats:
        env, reading = self._env, predict_reading(self._env, ids)
        is_new = env.elapsed_steps[ids] == 0
        if is_new.any():
            distance = -reading.state[is_new, :, POSITION]
            acceleration = reading.max_acceleration[is_new]
            peak = (
                np.minimum(reading.max_speed[is_new], np.sqrt(abs(distance) * acceleration)) + 1e-12
            )
            half_period = np.pi * np.sqrt(reading.rope_length[is_new, np.newaxis] / GRAVITY)
            move = (
                np.sign(distance) * peak,
                peak / acceleration,
                abs(distance) / peak,
                half_period,
            )
            self._moves[:, ids[is_new]] = np.broadcast_arrays(*move)

        # The unshaped speed rises for `ramp` seconds, and starts to fall at `braking`.
        peak, ramp, braking, half_period = self._moves[:, ids]
        time = (env.elapsed_steps[ids, np.newaxis] + 1) * env.step_seconds
        shaped = np.zeros_like(peak)
        for index, amplitude in enumerate(self._amplitudes):
            delayed = time - index * half_period
            shaped += (
                amplitude * peak * (np.minimum(delayed, braking + ramp - delayed) / ramp).clip(0, 1)
            )
        end = braking + ramp + (len(self._amplitudes) - 1) * half_period
        moving = time - env.step_seconds < end
        speeds = np.where(moving, shaped, self._fallback.compute_speeds(reading))
        return to_commands(speeds, reading)
