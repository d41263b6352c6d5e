"""Environments that are slow enough for `threads=2` to move them to worker processes."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numba
import numpy as np
from gymnasium import spaces


class SlowEnv(gym.Env):
    """Episodes have 17 steps."""

    observation_space, action_space = spaces.Box(0, 17, (1,)), spaces.Discrete(2)
    reward = 1.0

    def get_process_id(self):
        return os.getpid()

    def compute_reward(self):
        return self.reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.float32([0]), {}

    def step(self, action):
        time.sleep(3e-4)
        self.step_count += 1
        observation = np.float32([self.step_count])
        return observation, self.compute_reward(), False, self.step_count == 17, {}


class SlowWrapper(gym.Wrapper):
    def step(self, action):
        time.sleep(3e-4)
        return self.env.step(action)


@numba.njit(parallel=True)
def compute_sum(values):
    total = 0.0
    for index in numba.prange(len(values)):
        total += values[index]
    return total


class ParallelKernel(SlowEnv):
    def compute_reward(self):
        return compute_sum(np.ones(100))


class PolarsEnv(SlowEnv):
    def compute_reward(self):
        import polars as pl

        frame = pl.DataFrame({"key": [0, 1] * 50, "value": [1.0] * 100})
        return frame.group_by("key").sum()["value"].sum()


class SubprocessEnv(SlowEnv):
    """Starts two subprocesses. `close` terminates one, and leaves the one that ignores SIGTERM."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.simulator = subprocess.Popen(["sleep", "600"])

    def start_daemon(self):
        return subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"]).pid

    def close(self):
        self.simulator.terminate()
        (self.directory / str(self.simulator.pid)).write_text(str(self.simulator.wait(5)))


class FailingEnv(SlowEnv):
    """Fails in `step` once `failure` has been set."""

    failure = None

    def compute_reward(self):
        if self.failure == "exit":
            os._exit(1)
        return 1 / 0 if self.failure == "raise" else 1.0


class HangingEnv(SlowEnv):
    """Once a file matches `trigger`, creates `hung/PID` and blocks while it holds the GIL."""

    def __init__(self, trigger):
        self.trigger = trigger

    def compute_reward(self):
        if any(Path().glob(self.trigger)):
            Path("hung", str(os.getpid())).touch()
            while True:
                ctypes.PyDLL(None).sleep(600)
        return 1.0
