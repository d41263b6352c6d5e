"""Deriving independent seeds from a run's seed."""

import zlib

import numpy as np

from rlkit.errors import InputError

MAX_SEED = 2**32 - 1
# Reserved for training third-party environments, some of which need a signed 32-bit seed.
TRAINING_SEEDS_32BIT = range(2_000_000_000, 2**31)


def check_seed(seed: int) -> None:
    if not 0 <= seed <= MAX_SEED:
        raise InputError(f"seed = {seed}: should be from 0 to {MAX_SEED:,}.")


def derive_seed(seed: int, purpose: str) -> int:
    """Return the seed for one `purpose` within a run.

    It is above `MAX_SEED`, so evaluation never repeats an initial state of training.
    """
    sequence = np.random.SeedSequence([seed, zlib.crc32(purpose.encode())])
    return 2**61 + (int(sequence.generate_state(1, np.uint64)[0]) >> 3)


def get_training_seeds(seed: int, purpose: str, count: int, needs_32bit: bool) -> range:
    """Return seeds for `count` episodes, from a range that evaluation may not use."""
    first = derive_seed(seed, purpose)
    if needs_32bit:
        first = TRAINING_SEEDS_32BIT[first % (len(TRAINING_SEEDS_32BIT) - count)]
    return range(first, first + count)


def check_evaluation_seeds(seeds: range, needs_32bit: bool) -> None:
    reserved = TRAINING_SEEDS_32BIT
    if needs_32bit and seeds.start < reserved.stop and seeds.stop > reserved.start:
        raise InputError(
            f"Seeds from {reserved.start:,} to {reserved[-1]:,} are reserved for training."
            f" Choose a seed outside that range, not {seeds.start:,}."
        )
