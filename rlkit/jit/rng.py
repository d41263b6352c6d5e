"""Random numbers for compiled loops."""

import math

import numpy as np

from rlkit.arrays import Array
from rlkit.jit.decorators import jit_no_alloc


@jit_no_alloc
def sample_uniform(rng_states: Array, index: int) -> float:
    """Sample from [0, 1) with the SplitMix64 generator whose state is `rng_states[index]`."""
    rng_states[index] += np.uint64(0x9E3779B97F4A7C15)
    bits = rng_states[index]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


@jit_no_alloc
def sample_normal(rng_states: Array, index: int) -> float:
    """Sample from the standard normal distribution with the Box-Muller transform."""
    radius = math.sqrt(-2 * math.log(1 - sample_uniform(rng_states, index)))
    return radius * math.cos(2 * math.pi * sample_uniform(rng_states, index))


@jit_no_alloc
def sample_range(bounds: Array | tuple[float, float], rng_state: Array) -> float:
    """Sample uniformly between `bounds`. `rng_state` is an array of one generator's state."""
    return float(bounds[0] + sample_uniform(rng_state, 0) * (bounds[1] - bounds[0]))
