"""Precision, thread count, seeding and size limits for networks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
from gymnasium import spaces
from threadpoolctl import threadpool_limits

from rlkit.agents.nn.layers import has_onednn_bfloat16
from rlkit.agents.nn.simd import HAS_FAST_BFLOAT16
from rlkit.errors import InputError, check_size
from rlkit.spaces import Space

MAX_NETWORK_VALUES = 2**28
MAX_ROLLOUT_VALUES, MAX_ROLLOUT_STEPS = 2**28, 2**24
MAX_REPLAY_BYTES = 8 * 2**30
# Smaller products do not repay the conversions, or oneDNN's setup and torch's calls.
_MIN_BFLOAT16_PRODUCT, _MIN_ONEDNN_BFLOAT16_PRODUCT = 2**21, 2**24


def resolve_precision(precision: str, device: str = "cpu", product_size: float = math.inf) -> str:
    """Resolve "auto" to bfloat16 where that is faster, by the hardware and `product_size` alone.

    `product_size` is the number of multiplications in a minibatch's largest matrix product. A CPU
    on which oneDNN does not support bfloat16 always gets float32.
    """
    if device == "cuda":
        is_faster = precision == "auto" and torch.cuda.is_bf16_supported(including_emulation=False)
    elif not has_onednn_bfloat16():
        return "float32"
    elif HAS_FAST_BFLOAT16:
        is_faster = product_size >= _MIN_BFLOAT16_PRODUCT
    else:
        has_amx = torch.cpu.get_capabilities().get("amx_bf16", False)
        is_faster = has_amx and product_size >= _MIN_ONEDNN_BFLOAT16_PRODUCT
    return precision if precision != "auto" else "bfloat16" if is_faster else "float32"


@contextmanager
def configure_deterministic_torch(threads: int) -> Iterator[None]:
    """Limit torch to `threads` threads, and cuDNN to deterministic convolutions.

    NumPy's BLAS gets one thread, since a second thread pool slows most training.
    """
    _raise_mmap_threshold()
    cudnn = torch.backends.cudnn
    previous_threads, was_deterministic = torch.get_num_threads(), cudnn.deterministic
    torch.set_num_threads(threads)
    cudnn.deterministic = True
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        torch.set_num_threads(previous_threads)
        cudnn.deterministic = was_deterministic


def _raise_mmap_threshold() -> None:
    """Stop glibc from unmapping large blocks, which would cause page faults at every step.

    Freeing a block of under 32 MiB raises the mmap threshold to that block's size.
    """
    np.empty(31 << 20, np.uint8)


@contextmanager
def seed_weight_initialization(seed: int) -> Iterator[None]:
    """Seed torch's global RNG, which initializes layers, and restore it on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def check_network_size(inputs: Space, widths: Sequence[int], row_count: int) -> None:
    sizes = spaces.flatdim(inputs), *widths
    weight_count = sum(fan_in * fan_out for fan_in, fan_out in pairwise(sizes))
    advice = f"Lower agent.net_arch, agent.batch_size or the observation size ({sizes[0]:,})."
    check_size("The network's weights", weight_count, MAX_NETWORK_VALUES, advice)
    check_size("The values in a batch", row_count * sum(sizes), MAX_NETWORK_VALUES, advice)


def check_replay_size(observations: Space, size: int) -> None:
    step_bytes = (
        2 * math.prod(observations.shape or ()) * np.dtype(observations.dtype).itemsize + 14
    )
    if size * step_bytes > MAX_REPLAY_BYTES:
        raise InputError(
            f"agent.buffer_size = {size:,} is over the limit of {MAX_REPLAY_BYTES >> 30} GiB with "
            f"these observations. Set it to {MAX_REPLAY_BYTES // step_bytes:,} or less."
        )


def check_rollout_size(steps: int, values_per_step: float) -> None:
    advice = "Lower agent.num_envs or agent.n_steps."
    check_size("The values in a rollout", steps * values_per_step, MAX_ROLLOUT_VALUES, advice)
    check_size("The steps in a rollout", steps, MAX_ROLLOUT_STEPS, advice)
