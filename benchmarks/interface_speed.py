"""Step time of each task, through each interface that users call."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import batch_space

import rlkit
from benchmarks.tables import format_median_and_range, print_table
from rlkit.mjcf.simulations import CLOCK
from rlkit.registry import SHORT_NAMES, make_batched

Stepper = Callable[[Any], Any]
Interface = Callable[[str, int], Stepper]
ROUNDS = 7
SIZES = 1, 64, 4096


def make_single_stepper(env_id: str, num_envs: int) -> Stepper:
    env = gym.make(env_id)
    env.reset(seed=0)

    def step(action: Any) -> None:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()

    return step


def make_vector_stepper(env_id: str, num_envs: int) -> Stepper:
    envs = gym.make_vec(env_id, num_envs=num_envs)
    envs.reset(seed=0)
    return envs.step


def make_sb3_stepper(env_id: str, num_envs: int) -> Stepper:
    venv = rlkit.make_sb3_env(env_id, num_envs, seed=0, info=False)
    venv.reset()
    return venv.step


def make_mujoco_stepper(env_id: str, num_envs: int) -> Stepper:
    """Step MuJoCo directly. The default crane takes one substep per step."""
    env: Any = make_batched(env_id, num_envs)
    env.reset(env.all_ids, range(num_envs))
    batch = env.dynamics.batch
    return lambda actions: batch.step()


def make_unprofiled_stepper(env_id: str, num_envs: int) -> Stepper:
    """As `make_mujoco_stepper`. `time_interfaces` disables the profiler for it."""
    return make_mujoco_stepper(env_id, num_envs)


def time_interfaces(
    interfaces: Sequence[Interface], env_id: str, num_envs: int
) -> list[list[float]]:
    """Return microseconds per environment step in each round, alternating the interfaces."""
    calls = max(20, min(5000, 100_000 // num_envs))
    space = batch_space(make_batched(env_id, 1).action_space, num_envs)
    space.seed(0)
    batches, clock = [space.sample() for _ in range(calls)], CLOCK.value
    steppers, times = [each(env_id, num_envs) for each in interfaces], [[] for _ in interfaces]
    for _ in range(1 + ROUNDS):
        for interface, step, values in zip(interfaces, steppers, times, strict=True):
            actions = (
                [batch[0] for batch in batches] if interface is make_single_stepper else batches
            )
            CLOCK.value = None if interface is make_unprofiled_stepper else clock
            started = time.perf_counter()
            for action in actions:
                step(action)
            values.append((time.perf_counter() - started) / (calls * num_envs) * 1e6)
    CLOCK.value = clock
    return [values[1:] for values in times]


def format_median(times: list[float]) -> str:
    return f"{statistics.median(times):#.2g}".rstrip(".")


def main() -> None:
    rows = []
    for task, env_id in SHORT_NAMES.items():
        times = time_interfaces([make_single_stepper], env_id, 1)
        pairs = [
            time_interfaces([make_vector_stepper, make_sb3_stepper], env_id, num_envs)
            for num_envs in SIZES
        ]
        times += [pair[side] for side in range(2) for pair in pairs]
        rows.append([task, *map(format_median, times)])
    names = "`gym.make_vec`", "`make_sb3_env`"
    header = [f"{name}: 1" if size == 1 else f"{size:,}" for name in names for size in SIZES]
    print_table(["Task", "`gym.make`", *header], rows)

    interfaces = make_single_stepper, make_mujoco_stepper, make_unprofiled_stepper
    rlkit_values, *bare = time_interfaces(interfaces, SHORT_NAMES["crane"], 1)
    rows = []
    for name, baseline_values in zip(("as installed", "without its profiler"), bare, strict=True):
        ratios = [a / b for a, b in zip(rlkit_values, baseline_values, strict=True)]
        rows.append([name, format_median(baseline_values), format_median_and_range(ratios, ".2f")])
    print_table(["MuJoCo alone", "Its step", "`gym.make`'s over that"], rows)


if __name__ == "__main__":
    main()
