"""Sampling of an episode's initial state: positions, sway, rope, load and wind."""

import math
from typing import cast

import numpy as np

from rlkit.envs.crane.settings import (
    CraneSettings,
    GantrySettings,
    SlewingSettings,
    Span,
    StartOptions,
    get_bounds,
)
from rlkit.errors import InputError

# Angles are in radians. `rng_state` seeds the noise and gusts, and fits a float exactly.
FIELDS = (
    "x y goal_x goal_y sway direction "
    "rope_length load_mass max_speed max_acceleration hoist wind_x wind_y gust_x gust_y rng_state "
    "max_speed_y max_acceleration_y hook_mass hook_share sling_length drive_lag delay"
)
_MAX_SAMPLING_ATTEMPTS = 1000


def sample_initial_state(
    config: CraneSettings, rng: np.random.Generator, options: StartOptions
) -> tuple[float, ...]:
    """Return a value for each of `FIELDS`. Values that are set in `options` are not sampled."""
    # Always sample six values, so that an option does not change the other values.
    radial_fraction, bearing, sway, direction, *uniforms = rng.random(6).tolist()
    distance = _interpolate_radius(
        config.min_goal_distance, config.max_goal_distance, radial_fraction
    )
    offset = options.goal_offset or _to_cartesian(distance, bearing)
    if isinstance(config, SlewingSettings):
        x, y = _sample_jib_position(config, offset, uniforms, rng)
    else:
        assert isinstance(config, GantrySettings)
        x, y = _sample_gantry_position(config, offset, uniforms)
    sway_deg = config.max_start_sway_deg * sway if options.sway_deg is None else options.sway_deg
    direction_deg = (
        360 * direction if options.sway_direction_deg is None else options.sway_direction_deg
    )
    angles = math.radians(sway_deg), math.radians(direction_deg)
    conditions = *_sample_conditions(config, rng), *_sample_secondary_conditions(config, rng)
    return x, y, x + offset[0], y + offset[1], *angles, *conditions


def _sample_gantry_position(
    config: GantrySettings, offset: tuple[float, float], uniforms: list[float]
) -> tuple[float, float]:
    slack = [side - abs(span) for side, span in zip(config.start_area, offset, strict=True)]
    if min(slack) < 0:
        raise InputError(
            f"goal_offset = {offset} does not fit the start area, {config.start_area}."
        )
    # Sample the midpoint given the offset, so that offsets stay uniform near the boundary.
    x, y = ((uniforms[k] - 0.5) * slack[k] - offset[k] / 2 for k in range(2))
    return x, y


def _sample_jib_position(
    config: SlewingSettings,
    offset: tuple[float, float],
    uniforms: list[float],
    rng: np.random.Generator,
) -> tuple[float, float]:
    inner, outer = config.start_radii
    for _ in range(_MAX_SAMPLING_ATTEMPTS):
        x, y = _to_cartesian(_interpolate_radius(inner, outer, uniforms[0]), uniforms[1])
        if inner <= math.hypot(x + offset[0], y + offset[1]) <= outer:
            return x, y
        uniforms = rng.random(2).tolist()
    raise InputError(f"goal_offset = {offset} does not fit between radii {inner:g} and {outer:g}.")


def _sample_conditions(config: CraneSettings, rng: np.random.Generator) -> tuple[float, ...]:
    spans = config.primary_spans
    if not config.is_randomized:
        return *cast(tuple[float, ...], spans), 0, 0, 0, 0, 0
    *fractions, wind, wind_bearing, seed_fraction = rng.random(8).tolist()
    values = list(map(_interpolate_span, spans, fractions))
    # Load masses span decades, so they are sampled log-uniformly.
    lightest, heaviest = get_bounds(config.load_mass)
    values[1] = lightest * (heaviest / lightest) ** fractions[1]
    gust = config.gust_speed * rng.standard_normal(2)
    wind_xy = _to_cartesian(_interpolate_span(config.wind_speed, wind), wind_bearing)
    return *values, *wind_xy, *gust, seed_fraction * 2**53


def _sample_secondary_conditions(
    config: CraneSettings, rng: np.random.Generator
) -> tuple[float, ...]:
    """Sample `secondary_spans` last, and only if one is a range, so that other values are kept."""
    spans = config.secondary_spans
    if tuple not in map(type, spans):
        return cast(tuple[float, ...], spans)
    *fractions, delay_fraction = rng.random(len(spans)).tolist()
    shortest, longest = map(config.to_steps, get_bounds(config.command_delay))
    delay = (shortest + int(delay_fraction * (longest - shortest + 1))) * config.step_seconds
    return *map(_interpolate_span, spans, fractions), delay


def _interpolate_span(span: Span, fraction: float) -> float:
    low, high = get_bounds(span)
    return low + fraction * (high - low)


def _interpolate_radius(inner: float, outer: float, fraction: float) -> float:
    """Return the radius that encloses `fraction` of the annulus's area."""
    return math.sqrt(inner**2 + fraction * (outer**2 - inner**2))


def _to_cartesian(radius: float, turns: float) -> tuple[float, float]:
    return radius * math.cos(math.tau * turns), radius * math.sin(math.tau * turns)
