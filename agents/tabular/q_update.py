"""The Q-learning update and action selection. A Q-table is flat, with one value per move."""

import numpy as np

from rlkit.arrays import Array, Floats
from rlkit.jit.decorators import jit_no_alloc
from rlkit.jit.rng import sample_uniform

FAILURE_VALUE = -1.0


@jit_no_alloc
def get_max_value(q: Floats, first: int, end: int) -> float:
    best = -np.inf
    for move in range(first, end):
        best = max(best, q[move])
    return best


@jit_no_alloc
def compute_td_target(
    q: Floats, first: int, end: int, reward: float, gamma: float, terminated: bool, punished: bool
) -> float:
    """Return the TD target, bootstrapping from `q[first:end]` unless `terminated` or `punished`."""
    if punished:
        return FAILURE_VALUE
    return reward if terminated else reward + gamma * get_max_value(q, first, end)


@jit_no_alloc
def update_q_value(q: Floats, move: int, target: float, learning_rate: float) -> None:
    # Assign directly at rate 1, because an infinite old value would give NaN.
    q[move] = target if learning_rate == 1 else q[move] + learning_rate * (target - q[move])


@jit_no_alloc
def select_epsilon_greedy(
    q: Floats, first: int, end: int, epsilon: float, rng_states: Array, index: int
) -> int:
    """Select an epsilon-greedy move in [`first`, `end`), breaking ties at random."""
    if epsilon > 0 and sample_uniform(rng_states, index) < epsilon:
        return first + int(sample_uniform(rng_states, index) * (end - first))
    best, tie_count = get_max_value(q, first, end), 0
    for move in range(first, end):
        tie_count += q[move] == best
    tie_index = int(sample_uniform(rng_states, index) * tie_count)
    # Branchless: exiting the loop at a random index would cause branch mispredictions.
    offset = 0
    for move in range(first, end - 1):
        tie_index -= q[move] == best
        offset += tie_index >= 0
    return first + offset
