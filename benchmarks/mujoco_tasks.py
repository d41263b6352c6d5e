"""HalfCheetah's step time as Gymnasium's `MujocoEnv`, as a `MujocoTask`, and in processes."""

import statistics
import time
from contextlib import closing
from importlib.resources import files

import gymnasium as gym
import numpy as np

from benchmarks.tables import format_ratio, print_table
from rlkit.arrays import Array, Ids
from rlkit.mjcf import MujocoTask
from rlkit.registry import make_batched

ROUNDS, STEPS = 5, 3072


class Cheetah(MujocoTask):
    mjcf = str(files("gymnasium") / "envs/mujoco/assets/half_cheetah.xml")
    frame_skip = 5
    reward_names = ("forward", "control")

    def start(self, ids: Ids) -> None:
        for env_index in ids:
            self.physics.qpos[env_index] += self.generators[env_index].uniform(
                -0.1, 0.1, self.model.nq
            )
            self.physics.qvel[env_index] += 0.1 * self.generators[env_index].standard_normal(
                self.model.nv
            )

    def act(self, ids: Ids, actions: Array) -> None:
        self._previous_x = self.physics.qpos[ids, 0]
        super().act(ids, actions)

    def observe(self, ids: Ids) -> Array:
        return super().observe(ids)[:, 1:]

    def reward(self, ids: Ids, actions: Array) -> tuple[Array, Array]:
        speed = (self.physics.qpos[ids, 0] - self._previous_x) / self.step_seconds
        return speed, -0.1 * (actions**2).sum(1)


def measure_step_microseconds(env_id: str, num_envs: int, threads: int = 1) -> float:
    """Return the time per environment step. A single Gymnasium environment runs unwrapped."""
    actions = np.random.default_rng(0).uniform(-1, 1, (STEPS // num_envs, num_envs, 6)).astype("f4")
    if (env_id, num_envs) == ("HalfCheetah-v5", 1):
        raw_env = gym.make(env_id).unwrapped
        raw_env.reset(seed=0)
        started = time.perf_counter()
        for action in actions:
            raw_env.step(action[0])
        return 1e6 * (time.perf_counter() - started) / STEPS
    with closing(make_batched(env_id, num_envs, threads=threads)) as env:
        env.reset(env.all_ids, range(num_envs))
        # Warm up: the first steps of a Gymnasium environment are monitored for global RNG use.
        for action in actions:
            env.step(action, env.all_ids)
        started = time.perf_counter()
        for action in actions:
            env.step(action, env.all_ids)
        return 1e6 * (time.perf_counter() - started) / STEPS


def main() -> None:
    task_id = "benchmarks.mujoco_tasks:Cheetah"
    variants = {
        "Gymnasium's `MujocoEnv`": ("HalfCheetah-v5", 1),
        "The same, 16 environments in 2 processes": ("HalfCheetah-v5", 16, 2),
        "`MujocoTask`, 1 environment": (task_id, 1),
        "16 environments": (task_id, 16),
        "16 environments on 2 threads": (task_id, 16, 2),
    }
    rounds = [
        [measure_step_microseconds(*variant) for variant in variants.values()]
        for _ in range(1 + ROUNDS)
    ]
    times = list(zip(*rounds[1:], strict=True))
    rows = [
        [name, f"{statistics.median(samples):.1f}", format_ratio(times[0], samples)]
        for name, samples in zip(variants, times, strict=True)
    ]
    print_table(["HalfCheetah", "µs per step", "Times as fast"], rows)


if __name__ == "__main__":
    main()
