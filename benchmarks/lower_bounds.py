"""A lower bound on a training step's time: its matrix products plus its physics."""

import time
import timeit
from collections.abc import Callable
from contextlib import closing
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rlkit.agents.compute import configure_deterministic_torch, resolve_precision
from rlkit.agents.nn.matmul import multiply_matrices
from rlkit.batched import BatchedEnv
from rlkit.envs.crane.env import Crane
from rlkit.mjcf.simulations import CLOCK
from rlkit.runner.recipe.schema import Recipe


def time_fastest_call(work: Callable[[], Any], calls: int = 20) -> float:
    return min(timeit.repeat(work, number=calls, repeat=5)) / calls


def time_matmul(rows: int, inner: int, columns: int, precision: str) -> float:
    """Time one product with the fastest of NumPy, oneDNN and rlkit, with a warm cache."""
    left, right = np.ones((rows, inner), np.float32), np.ones((inner, columns), np.float32)
    tensors = [torch.tensor(each, dtype=getattr(torch, precision)) for each in (left, right.T)]
    linear = torch.ops.mkldnn._linear_pointwise.default
    out, bfloat16 = np.empty((rows, columns), np.float32), precision == "bfloat16"
    return min(
        time_fastest_call(
            lambda: multiply_matrices(left, False, right, False, out, bfloat16=bfloat16)
        ),
        time_fastest_call(lambda: left.dot(right)),
        time_fastest_call(lambda: linear(*tensors, None, "none", [], "")),
    )


def time_step_matmuls(config: Recipe, env: BatchedEnv) -> float:
    """Return the seconds of matrix products per environment step."""
    agent: Any = config.agent
    inputs, outputs = spaces.flatdim(env.observation_space), spaces.flatdim(env.action_space)
    if agent.algorithm == "sac":
        return _time_sac_matmuls(config, inputs, outputs)
    layers = list(pairwise((inputs, *agent.net_arch)))
    width = agent.net_arch[-1]
    if agent.algorithm == "dqn":
        precision, forwards = "float32", 2 + agent.double_q
        batches = agent.gradient_steps / agent.train_freq / agent.num_envs
        towers = [[*layers, (width, outputs)]]
    else:
        precision, forwards = resolve_precision(config.precision), 1
        batches = agent.n_epochs / agent.batch_size
        if agent.recurrent:
            layers.append((width + agent.lstm_size, 4 * agent.lstm_size))
            width = agent.lstm_size
        heads = [outputs + 1] if agent.shared_trunk else [outputs, 1]
        towers = [[*layers, (width, head)] for head in heads]
    total, rows = 0.0, agent.batch_size
    for tower in towers:
        for depth, (before, after) in enumerate(tower):
            total += time_matmul(agent.num_envs, before, after, precision) / agent.num_envs
            learning = forwards * time_matmul(rows, before, after, precision)
            learning += time_matmul(after, rows, before, precision)
            learning += time_matmul(rows, after, before, precision) if depth else 0
            total += batches * learning
    return total


def _time_sac_matmuls(config: Recipe, inputs: int, actions: int) -> float:
    """Assume SB3's two critics and layers of 256. Action selection is excluded."""
    agent: Any = config.agent
    rows, precision = agent.batch_size, resolve_precision(config.precision)
    # Each network's widths, its forward passes, and its backward passes to the first layer.
    networks = [((inputs, 256, 256, 2 * actions), 2, 1)]
    networks += [((inputs + actions, 256, 256, 1), 3, 2)] * 2
    total = 0.0
    for widths, forwards, backwards in networks:
        for depth, (before, after) in enumerate(pairwise(widths)):
            total += forwards * time_matmul(rows, before, after, precision)
            total += time_matmul(after, rows, before, precision)
            total += (backwards - (not depth)) * time_matmul(rows, after, before, precision)
    return float(total * agent.gradient_steps / agent.num_envs)


def time_physics(env: BatchedEnv) -> float:
    """Time MuJoCo's step for a crane, or else the task's step under random actions."""
    env.reset(env.all_ids, range(env.num_envs))
    if isinstance(env, Crane):
        clock, CLOCK.value = CLOCK.value, None
        seconds = time_fastest_call(env.dynamics.batch.step)
        CLOCK.value = clock
        return seconds / env.num_envs
    actions, times = batch_space(env.action_space, env.num_envs), []
    actions.seed(0)
    # The first 1,000 steps of a Gymnasium environment also check the global RNGs.
    for _ in range(2000):
        chosen, started = actions.sample(), time.perf_counter()
        step = env.step(chosen, env.all_ids)
        times.append(time.perf_counter() - started)
        if len(ended := np.flatnonzero(step.terminated | step.truncated)):
            env.reset(ended)
    return float(np.median(times[1000:])) / env.num_envs


def measure_lower_bound(config: Recipe) -> tuple[float, float]:
    """Return the seconds of matrix products and of physics per step."""
    with configure_deterministic_torch(1), closing(config.make_training_env()) as env:
        return time_step_matmuls(config, env), time_physics(env)
