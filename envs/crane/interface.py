"""Metadata for deploying a crane policy: each input's unit and scale, and the drive limits."""

import math
import re
from collections.abc import Sequence

from rlkit.envs.crane.estimation import (
    MAX_LENGTH_RATIO,
    MIN_LENGTH_RATIO,
    OBSERVER_GROWTH,
    OBSERVER_SECONDS,
    PRIOR,
    SMOOTHING_SECONDS,
)
from rlkit.envs.crane.observations import HOOK_UNITS, STATE_LIMIT, UNIT_SWAY
from rlkit.envs.crane.settings import CraneSettings

# Each quantity's unit and meaning. All but the last three are along one drive.
_QUANTITIES = {
    "goal": ("m", "the goal's position less the trolley's"),
    "speed": ("m/s", "the trolley's speed"),
    "speed_share": ("1", "the trolley's speed over its limit"),
    "angle": ("rad", "the hook's offset from the trolley, over the rope's length"),
    "rate": ("rad", "the load's ground speed, over sqrt(9.81 * rope_length)"),
    "swing": ("rad", "hypot(angle, rate)"),
    "load_to_goal": ("m", "goal - angle * rope_length"),
    "max_speed": ("m/s", "the drive's limit"),
    "max_acceleration": ("m/s^2", "the drive's limit"),
    "command": ("1", "the speed command that was given, over the drive's limit"),
    "sway_direction": ("1", "the unit vector along the hook's offset, or 0 when plumb"),
    "sway": ("rad", "the rope's angle from the vertical"),
    "rope_length": ("m", "from the trolley down to the load"),
    "hoist_left": ("1", "the remaining hoist distance, over rope_length"),
}
_SWING_RULE = (
    "The angle and its rate are an observer's, which starts from the first reading. At each later "
    "step of dt, with the rope_length of the step before: rate' = rate - dt * (9.81 * (angle + "
    "rate * dt / 2) + the trolley's acceleration) / rope_length, and angle' = angle + dt * (rate + "
    "rate') / 2. Each then moves toward its reading by the fraction 1 - exp(-dt / tau), where "
    f"tau = min({OBSERVER_GROWTH} * the seconds so far, {OBSERVER_SECONDS})"
)
_INPUT_NAME = re.compile(r"(?P<stem>.+?)(_(?P<axis>[xy]))?(_(?P<age>\d+)_ago)?")


def describe_interface(
    config: CraneSettings, input_names: Sequence[str], drives: Sequence[str]
) -> dict[str, object]:
    sway = math.radians(config.scales.sway_deg)
    # Maps the stem of an input name to its quantity, its divisor and the function applied.
    stems = {
        "goal": ("goal", config.scales.goal, "identity"),
        "speed": ("speed_share", 1, "identity"),
        **dict.fromkeys(("hook", "angle"), ("angle", 1 / HOOK_UNITS, "identity")),
        **{name: (name, 1 / HOOK_UNITS, "identity") for name in ("rate", "swing")},
        "near_goal": ("load_to_goal", 2 * config.scales.radius, "tanh"),
        "near_speed": ("speed", 2 * config.scales.speed, "tanh"),
        **{f"near_{name}": (name, 2 * sway, "tanh") for name in ("angle", "rate")},
        **{f"log_{name}": (name, 1, "log") for name in ("max_speed", "max_acceleration")},
        "log_rope_length": ("rope_length", 10, "log"),
        "sway": ("sway", UNIT_SWAY, "identity"),
        **{name: (name, 1, "identity") for name in ("hoist_left", "command", "sway_direction")},
    }
    inputs = []
    for name in input_names:
        match = _INPUT_NAME.fullmatch(name)
        assert match is not None
        quantity, scale, function = stems[match["stem"]]
        unit, meaning = _QUANTITIES[quantity]
        drive = match["axis"] and "xy".index(match["axis"])
        identity = {
            "name": name,
            "quantity": quantity,
            "drive": drive,
            "steps_ago": int(match["age"] or 0),
        }
        inputs.append(
            identity | {"unit": unit, "scale": scale, "function": function, "meaning": meaning}
        )

    values = config.model_dump(mode="json", exclude_none=True)
    limits = "max_speed", "max_acceleration", "max_slew_deg", "slew_acceleration_deg"
    return {
        "step_seconds": config.step_seconds,
        "inputs": inputs,
        "input_rule": f"clip(function(quantity / scale), -{STATE_LIMIT:g}, {STATE_LIMIT:g})",
        "drives": list(drives),
        "action": config.action,
        "action_rule": (
            "command = action"
            if config.action == "speed"
            else "command += action * max_acceleration * step_seconds / max_speed, within -1 and 1"
        )
        + ". The drive's speed should then be command * max_speed",
        "limits": {name: value for name, value in values.items() if name.startswith(limits)},
        "trained_on": values,
    } | (
        {"length_rule": _describe_length_estimator(config), "swing_rule": _SWING_RULE}
        if config.estimates_length
        else {}
    )


def _describe_length_estimator(config: CraneSettings) -> str:
    initial_length = config.assumed_rope_length or "the rope's length"
    return (
        f"rope_length is estimated, starting from L0 = {initial_length}. At each step after the "
        "first, along each drive, a is the change of the angle's rate over step_seconds, and b is "
        "-9.81 times the mean of the last two angles, less the trolley's change of speed over "
        "step_seconds. "
        f"Each passes twice through a first-order filter of {SMOOTHING_SECONDS} s. Then "
        f"rope_length = ({PRIOR}^2 * L0 + sum(a * b * step_seconds)) "
        f"/ ({PRIOR}^2 + sum(a^2 * step_seconds)), "
        "summed over the steps and both drives, and clipped to "
        f"[{MIN_LENGTH_RATIO}, {MAX_LENGTH_RATIO}] * L0"
    )
