"""Compiled reductions over a step's rows. Each costs as much as one small NumPy call."""

from rlkit.arrays import Array, Bools, Floats, Ids
from rlkit.jit.decorators import jit_no_alloc


@jit_no_alloc
def sum_rows(terms: Floats, totals: Floats) -> None:
    for row in range(len(terms)):
        total = 0.0
        for column in range(terms.shape[1]):
            total += terms[row, column]
        totals[row] = total


@jit_no_alloc
def count_steps(elapsed: Array, ids: Ids, limit: int, truncated: Bools) -> None:
    for row, env_index in enumerate(ids):
        elapsed[env_index] += 1
        truncated[row] |= elapsed[env_index] >= limit


@jit_no_alloc
def are_indices_valid(indices: Array, count: int) -> bool:
    is_valid = True
    for index in indices:
        is_valid &= 0 <= index < count
    return is_valid
