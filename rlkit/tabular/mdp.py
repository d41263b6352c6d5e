"""A finite Markov decision process (MDP), stored as sparse transition arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rlkit.arrays import Array, Bools, Floats
from rlkit.jit.decorators import jit_no_alloc
from rlkit.jit.rng import sample_uniform


class Mdp(NamedTuple):
    """A move is a state-action pair: action `a` in state `s` is move `move_offsets[s] + a`.

    Memory is proportional to the number of moves, regardless of the largest action count.
    """

    move_offsets: Array
    # The source state of each move.
    origins: Array
    # Both have shape (moves, outcomes). Outcome 0 is the intended one.
    destinations: Array
    rewards: Floats
    probabilities: Floats
    starts: Array
    # The terminal states.
    is_goal: Bools
    is_failure: Bools
    # `incoming_moves[incoming_offsets[s] : incoming_offsets[s + 1]]` have `s` as intended outcome.
    incoming_offsets: Array
    incoming_moves: Array

    @property
    def state_count(self) -> int:
        return len(self.is_goal)

    @property
    def action_counts(self) -> Array:
        return np.diff(self.move_offsets)


def build_mdp(
    state_count: int,
    origins: Array,
    destinations: Array,
    rewards: Floats,
    *,
    probabilities: Sequence[float] = (1.0,),
    starts: ArrayLike = (),
    goals: ArrayLike = (),
    failures: ArrayLike = (),
) -> Mdp:
    """Build an `Mdp` from sorted `origins`. `starts`, `goals` and `failures` are state indices."""

    def compute_offsets(states: Array) -> Array:
        return np.append(0, np.bincount(states, minlength=state_count).cumsum())

    shape = len(origins), len(probabilities)
    destinations = np.array(destinations, np.int32).reshape(shape)
    return Mdp(
        compute_offsets(origins),
        np.array(origins, np.int32),
        destinations,
        np.array(rewards, np.float64).reshape(shape),
        np.array(probabilities, np.float64),
        np.array(starts, np.int64),
        np.isin(np.arange(state_count), goals),
        np.isin(np.arange(state_count), failures),
        compute_offsets(destinations[:, 0]),
        np.argsort(destinations[:, 0], kind="stable").astype(np.int32),
    )


@jit_no_alloc
def sample_outcome(probabilities: Floats, rng_states: Array, index: int) -> int:
    if len(probabilities) == 1:
        return 0
    remainder = sample_uniform(rng_states, index)
    for outcome in range(len(probabilities) - 1):
        remainder -= probabilities[outcome]
        if remainder < 0:
            return outcome
    return len(probabilities) - 1
