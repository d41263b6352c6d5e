"""Selection of the training device."""

import time
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import flatdim
from torch import nn

from rlkit.adapters.tensor_env import TensorEnv
from rlkit.agents.autograd.observation_layout import is_image
from rlkit.agents.compute import check_network_size, resolve_precision, seed_weight_initialization
from rlkit.agents.nn.array_ops import to_device
from rlkit.agents.nn.flat_parameters import FlatParameters
from rlkit.agents.nn.layers import build_dense_network
from rlkit.agents.settings import FeatureSettings
from rlkit.batched import BatchedEnv
from rlkit.errors import InputError
from rlkit.learner import Hardware
from rlkit.progress import log_message
from rlkit.spaces import Spaces, iter_subspaces

# Below this many multiplications per minibatch, the GPU is not benchmarked. One run per core then
# has more throughput, and a recipe gives the same results with or without a GPU.
_MIN_PRODUCTS_FOR_GPU = 2**28
# A speedup near 1 would select a different device from run to run.
_MIN_SPEEDUP = 2


class Workload(NamedTuple):
    widths: Sequence[int]
    num_envs: int
    batch_size: int
    # Minibatches per vectorized environment step.
    batches_per_step: float


def diagnose_missing_gpu() -> str | None:
    if not torch.version.cuda:
        return "torch is a CPU-only build"
    return None if torch.cuda.is_available() else "torch finds no GPU"


def choose_device(requested: str, workload: Workload, precision: str) -> tuple[str, str]:
    """Return the device, and the reason for choosing it."""
    problem = None if requested == "cpu" else diagnose_missing_gpu()
    if requested == "cuda" and problem:
        raise InputError(f"device = 'cuda': {problem}. Run `rlkit doctor` for the fix.")
    if requested != "auto":
        return requested, "as requested"
    if problem:
        return "cpu", problem
    weight_count = sum(fan_in * fan_out for fan_in, fan_out in pairwise(workload.widths))
    if workload.batch_size * weight_count < _MIN_PRODUCTS_FOR_GPU:
        return "cpu", "the network and batch are too small to gain from the GPU"
    cpu_seconds = measure_step_seconds(workload, "cpu", precision)
    speedup = cpu_seconds / measure_step_seconds(workload, "cuda", precision)
    reason = f"the GPU ran this network {speedup:.1f} times as fast"
    return "cuda" if speedup >= _MIN_SPEEDUP else "cpu", reason


def measure_step_seconds(workload: Workload, device: str, precision: str) -> float:
    """Time the dense layers' inference and training for one vectorized environment step."""
    with seed_weight_initialization(0):
        modules = nn.ModuleList(nn.Linear(*pair) for pair in pairwise((*workload.widths, 1)))
    weights, precision = FlatParameters(modules, device), resolve_precision(precision, device)
    network = build_dense_network(list(modules), weights.get_view, precision)

    def time_pass(row_count: int, with_backward: bool) -> float:
        inputs = np.zeros((row_count, workload.widths[0]), np.float32)
        on_device = to_device(inputs, weights.vector.device)
        start = time.perf_counter()
        outputs = network(on_device if with_backward else to_device(inputs, weights.vector.device))
        if with_backward:
            network.backward(outputs)
        # Reading a value synchronizes with the device.
        float(outputs[0, 0])
        return time.perf_counter() - start

    inference = min(time_pass(workload.num_envs, False) for _ in range(3))
    training = min(time_pass(workload.batch_size, True) for _ in range(3))
    return inference + workload.batches_per_step * training


def choose_hardware(
    env: BatchedEnv,
    settings: FeatureSettings,
    widths: Sequence[int],
    sizes: tuple[int, int, float],
    device: str,
    precision: str,
) -> Hardware:
    """Choose for dense layers of `widths`. `sizes` holds the remaining fields of a `Workload`."""
    workload = Workload((flatdim(env.observation_space), *widths), *sizes)
    check_network_size(env.observation_space, widths, workload.batch_size)
    has_image = any(
        is_image(part) for _, part in iter_subspaces(Spaces.from_env(env).raw_observation)
    )
    uses_cnn = has_image and settings.features != "flat"
    if device == "auto" and isinstance(env, TensorEnv):
        device = "cuda" if env.device.type == "cuda" else "cpu"
        reason = f"the environment's tensors are on {env.device}"
    elif device == "auto" and uses_cnn and not diagnose_missing_gpu():
        device, reason = "cuda", "the network reads images"
    else:
        device, reason = choose_device(device, workload, precision)
        if isinstance(env, TensorEnv) and env.device.type != device:
            reason += f"; the environment's tensors are copied from {env.device} at every step"
    largest_layer = max((a * b for a, b in pairwise(workload.widths)), default=0)
    resolved = resolve_precision(precision, device, workload.batch_size * largest_layer)
    if precision == "bfloat16" != resolved:
        log_message("This CPU does not support precision = 'bfloat16', so float32 is used.")
    return Hardware(device, resolved, reason)
