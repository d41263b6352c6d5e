"""Online estimation of the equivalent simple pendulum from sensor readings.

A pendulum of length L obeys L * angle'' = -(g * angle + trolley acceleration). Least squares fits
L, and an observer tracks the swing with that length. Neither needs the command delay, because the
trolley's speed is measured.
"""

import math

import numpy as np

from rlkit.envs.crane.settings import GRAVITY
from rlkit.jit.decorators import jit_no_alloc

# Bounds of the estimate, as multiples of the reported length.
MIN_LENGTH_RATIO, MAX_LENGTH_RATIO = 1 / 8, 8
# Both sides of the equation are low-pass filtered twice, against noise and hook flutter.
SMOOTHING_SECONDS = 0.3
# The reported length has the weight of one second at this angular acceleration, in rad/s^2.
PRIOR = 0.003
# The observer's maximum time constant, and its growth rate from 0 while the length is uncertain.
OBSERVER_SECONDS, OBSERVER_GROWTH = 2.0, 0.5
# The estimator's state. The last index of each array is the drive.
FIT_FIELDS = [
    *[(name, "f8", 2) for name in ("last_angle", "last_rate", "last_speed")],
    *[(name, "f8", 2) for name in ("estimated_angle", "estimated_rate")],
    ("smoothed", "f8", (2, 2, 2)),
    *[(name, "f8") for name in ("products", "squares", "estimated_length")],
]


@jit_no_alloc
def update_estimates(fit: np.void, sensed: np.void, seconds: float, steps: int) -> None:
    """Update `fit` with the reading `sensed`, taken after `steps` steps of the episode."""
    reported_length, smoothed = sensed["rope_length"], fit["smoothed"]
    # A controller may take over in mid-episode.
    is_first = steps == 0 or not fit["estimated_length"]
    if is_first:
        smoothed[:] = 0
        fit["products"], fit["squares"] = PRIOR**2 * reported_length, PRIOR**2
    alpha = -math.expm1(-seconds / SMOOTHING_SECONDS)
    for k in range(2):
        angle, rate = sensed["hook"][k] / reported_length, sensed["hook_speed"][k] / reported_length
        if is_first:
            fit["estimated_angle"][k], fit["estimated_rate"][k] = angle, rate
        else:
            angular_acceleration = (rate - fit["last_rate"][k]) / seconds
            acceleration = (sensed["speed"][k] - fit["last_speed"][k]) / seconds
            _update_observer(fit, k, angle, rate, acceleration, seconds, steps)
            forcing = -GRAVITY * (angle + fit["last_angle"][k]) / 2 - acceleration
            for stage in range(2):
                smoothed[stage, 0, k] += alpha * (angular_acceleration - smoothed[stage, 0, k])
                smoothed[stage, 1, k] += alpha * (forcing - smoothed[stage, 1, k])
                angular_acceleration, forcing = smoothed[stage, 0, k], smoothed[stage, 1, k]
            fit["products"] += seconds * angular_acceleration * forcing
            fit["squares"] += seconds * angular_acceleration**2
        fit["last_angle"][k], fit["last_rate"][k] = angle, rate
        fit["last_speed"][k] = sensed["speed"][k]
    fitted = fit["products"] / fit["squares"]
    fit["estimated_length"] = min(
        max(fitted, MIN_LENGTH_RATIO * reported_length), MAX_LENGTH_RATIO * reported_length
    )


@jit_no_alloc
def _update_observer(
    fit: np.void,
    drive: int,
    angle: float,
    rate: float,
    acceleration: float,
    seconds: float,
    steps: int,
) -> None:
    """Update the swing observer, which tracks the main mode without lag and attenuates flutter.

    Delayed feedback of the hook's flutter on its slings would amplify it.
    """
    previous_angle, previous_rate = fit["estimated_angle"][drive], fit["estimated_rate"][drive]
    forcing = -GRAVITY * (previous_angle + previous_rate * seconds / 2) - acceleration
    expected_rate = previous_rate + seconds * forcing / fit["estimated_length"]
    expected_angle = previous_angle + seconds * (previous_rate + expected_rate) / 2
    alpha = -math.expm1(-seconds / min(OBSERVER_GROWTH * steps * seconds, OBSERVER_SECONDS))
    fit["estimated_angle"][drive] = expected_angle + alpha * (angle - expected_angle)
    fit["estimated_rate"][drive] = expected_rate + alpha * (rate - expected_rate)
