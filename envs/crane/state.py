"""The structured dtypes that the numba kernels share, with one record per environment."""

import math

import numpy as np

from rlkit.arrays import Array
from rlkit.envs.crane.estimation import FIT_FIELDS
from rlkit.envs.crane.settings import CraneSettings, SlewingSettings
from rlkit.jit.decorators import to_record

# Pairs are along the two drives: x and y, or for a slewing crane along the jib and across it.
MOTION = np.dtype(
    [
        # World frame. The resting load starts at z = 0. Without slings, `load` equals `hook`.
        *[(name, "f8", 3) for name in ("trolley", "hook", "hook_velocity", "goal")],
        *[(name, "f8", 3) for name in ("load", "load_velocity")],
        # Trolley values in m/s and m/s^2. `heading` is the first drive's cosine and sine.
        *[(name, "f8", 2) for name in ("speed", "max_speed", "max_acceleration", "heading")],
        *[(name, "f8", 2) for name in ("wind", "gust")],
        *[(name, "f8") for name in ("rope_length", "load_mass", "hoist_left", "hoist_speed")],
        *[(name, "f8") for name in ("radius", "slew", "slew_rate")],
        *[(name, "f8") for name in ("failure_radius", "potential", "peak_sway", "command_changes")],
        *[(name, "f8") for name in ("hook_mass", "sling_length", "lag_gain")],
        # The latest action, the squared change to it, and the latest change of each command.
        ("action", "f8", 2),
        ("roughness", "f8"),
        ("last_change", "f8", 2),
        # `inside_since` is -1 outside the tolerances.
        *[(name, "i8") for name in ("delay_steps", "steps", "inside_since", "hold_window_start")],
        ("truncation_step", "i8"),
        # `hold_command` is the largest command after step `hold_window_start`.
        *[(name, "f8") for name in ("reversals", "hold_command")],
        *FIT_FIELDS,
        ("rng_state", "u8", (1,)),
        ("ignores_success", "?"),
        ("near", "?"),
    ],
    align=True,
)
# Sensor readings along the drives. `goal` and `hook` are relative to the trolley.
SENSED = np.dtype(
    [
        *[(name, "f8", 2) for name in ("goal", "speed", "hook", "hook_speed")],
        *[(name, "f8", 2) for name in ("max_speed", "max_acceleration")],
        # From the trolley down to the load.
        ("rope_length", "f8"),
        ("delay_steps", "i8"),
    ]
)
AIR_DENSITY = 1.2


def pack_params(config: CraneSettings) -> Array:
    """Return the settings as one record for the kernels, in metres, seconds and radians."""
    slews = isinstance(config, SlewingSettings)
    values = config.model_dump()
    copied_names = (
        "success_radius",
        "success_speed",
        "failure_radius",
        "hoist_speed",
        "position_noise",
    )
    gust_decay = math.exp(-config.step_seconds / config.gust_seconds)
    assumed_delay = config.assumed_delay
    half_x, half_y = (side / 2 for side in config.extent)
    return to_record(
        {
            **{name: values[name] for name in copied_names},
            **{f"{name}_weight": weight for name, weight in config.reward},
            "goal_unit": config.scales.goal,
            "radius_unit": config.scales.radius,
            "speed_unit": config.scales.speed,
            "sway_unit": math.radians(config.scales.sway_deg),
            "success_rise": 1 - math.cos(math.radians(config.success_sway_deg)),
            "failure_sway": math.radians(config.failure_sway_deg),
            "max_x": half_x,
            "max_y": half_y,
            "slews": slews,
            "min_radius": values.get("min_radius", 0),
            "max_slew": math.radians(values.get("max_slew_deg", 0)),
            "slew_acceleration": math.radians(values.get("slew_acceleration_deg", 0)),
            "hoist_joints": (config.rope_segments - 1) * config.has_hoist,
            "drag": AIR_DENSITY * config.drag_area / 2 * config.is_windy,
            "gust_decay": gust_decay,
            "gust_noise": config.gust_speed * math.sqrt(1 - gust_decay**2),
            "sway_noise": math.radians(config.sway_noise_deg),
            "assumed_rope_length": config.assumed_rope_length or 0,
            "assumed_delay_steps": -1 if assumed_delay is None else config.to_steps(assumed_delay),
            "step_seconds": config.step_seconds,
            "hold_steps": config.to_steps(config.hold_seconds),
            "run_on_steps": config.to_steps(config.run_on_seconds or 0),
            "has_holding_penalties": config.reward.has_holding_penalties,
            "accelerates": config.action == "acceleration",
            "has_slings": config.has_slings,
            "sway_sensor": config.sway_sensor,
            "ends_on_success": config.ends_on_success,
            "estimates_length": config.estimates_length,
            "observes_state": config.observation == "state",
        }
    )
