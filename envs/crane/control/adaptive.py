"""`adaptive`: feedback with gains scheduled on an online estimate of the rope length."""

import numpy as np

from rlkit.arrays import Array, Ids
from rlkit.envs.crane.control.feedback import FeedbackController
from rlkit.envs.crane.control.linear import Pendulum
from rlkit.envs.crane.estimation import (
    FIT_FIELDS,
    MAX_LENGTH_RATIO,
    MIN_LENGTH_RATIO,
    update_estimates,
)
from rlkit.envs.crane.protocol import CraneEnv
from rlkit.envs.crane.settings import Tuning
from rlkit.jit.decorators import jit_no_alloc

_FIT = np.dtype(FIT_FIELDS)


class AdaptiveController(FeedbackController):
    def __init__(self, env: CraneEnv, tuning: Tuning) -> None:
        shortest, longest = env.settings.reported_length_bounds
        super().__init__(env, tuning, (MIN_LENGTH_RATIO * shortest, MAX_LENGTH_RATIO * longest))
        self.fits = np.zeros(env.num_envs, _FIT)

    def _get_pendulum(self, ids: Ids) -> Pendulum:
        env = self._env
        _update_fits(ids, self.fits, env.sensed, env.step_seconds, env.dynamics.motion["steps"])
        return Pendulum(*(self.fits[f"estimated_{name}"][ids] for name in Pendulum._fields))


@jit_no_alloc
def _update_fits(ids: Ids, fits: Array, sensed: Array, seconds: float, steps: Array) -> None:
    for env_index in ids:
        update_estimates(fits[env_index], sensed[env_index], seconds, steps[env_index])
