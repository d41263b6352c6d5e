"""The optimal success rate and return of an `Mdp`, by value iteration."""

from typing import NamedTuple

import numpy as np

from rlkit.arrays import Floats
from rlkit.tabular.mdp import Mdp

_TOLERANCE = 1e-13


class Optimum(NamedTuple):
    success_rate: float
    mean_return: float


def run_value_iteration(mdp: Mdp, step_limit: int) -> Optimum:
    """Maximize each metric separately over `step_limit` steps. Every state must have a move."""
    successes = mdp.is_goal[mdp.destinations].astype(float)
    success_rate = _compute_optimal_return(mdp, successes, step_limit)
    return Optimum(success_rate, _compute_optimal_return(mdp, mdp.rewards, step_limit))


def _compute_optimal_return(mdp: Mdp, rewards: Floats, step_limit: int) -> float:
    expected_rewards, is_terminal = rewards @ mdp.probabilities, mdp.is_goal | mdp.is_failure
    values: Floats = np.zeros(mdp.state_count)
    for _ in range(step_limit):
        q, previous = expected_rewards + values[mdp.destinations] @ mdp.probabilities, values
        values = np.where(is_terminal, 0.0, np.maximum.reduceat(q, mdp.move_offsets[:-1]))
        if np.abs(values - previous).max() < _TOLERANCE:
            break
    return float(values[mdp.starts].mean())
