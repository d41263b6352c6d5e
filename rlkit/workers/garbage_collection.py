"""Garbage collector settings for the processes that rlkit controls: commands and workers."""

import atexit
import gc
import sys


def reduce_gc_frequency() -> None:
    """Raise the GC threshold, because torch, numba and matplotlib allocate a million objects."""
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    # Triton, which torch's optimizers import, reports its leaked objects on standard error.
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()


def collect_and_freeze() -> None:
    """Collect between jobs, and exclude the surviving library objects from later collections."""
    gc.collect()
    gc.freeze()
