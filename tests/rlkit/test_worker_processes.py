"""Slow Gymnasium environments in worker processes."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from types import ModuleType

import gymnasium as gym
import numpy as np
import pytest

import rlkit
from rlkit.adapters.from_gymnasium.subprocess_env import SubprocessBatchedEnv
from rlkit.adapters.from_gymnasium.sync import GymnasiumBatchedEnv
from rlkit.adapters.to_sb3 import BatchedVecEnv
from rlkit.batched.action_selection import RandomController
from rlkit.registry import make_batched
from rlkit.runner.rollout import run_episodes
from tests.support import ROOT, slow_envs
from tests.support.runs import SMALL_PPO, train_until_paused

MODULE = slow_envs.__name__
NOTEBOOK_CELL = f"""
import gymnasium as gym
from {MODULE} import SlowEnv

REWARD = 3.0

class NotebookEnv(SlowEnv):
    def compute_reward(self):
        return REWARD

class DoubleReward(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

def make_env():
    return DoubleReward(gym.make("test/Notebook-v0"))
"""


@contextmanager
def open_workers(env_id, num_envs=4, **settings):
    with closing(make_batched(env_id, num_envs, threads=2, exact=True, **settings)) as env:
        assert isinstance(env, SubprocessBatchedEnv)
        yield env


def compute_returns(env):
    return [each.episode_return for each in run_episodes(env, RandomController(env), range(4))]


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(process_id):
    """Return False for a zombie too: a container's init may not reap orphans."""
    command = ["ps", "-o", "stat=", "-p", str(process_id)]
    return subprocess.run(command, capture_output=True, check=False).stdout.strip()[:1] not in b"Z"


@contextmanager
def run_script(source, directory):
    (directory / "script.py").write_text(source)
    (directory / "hung").mkdir()
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "script.py"], cwd=directory, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_hung_workers(process, directory):
    wait_until(lambda: any((directory / "hung").iterdir()) or process.poll() is not None)
    assert process.poll() is None


def assert_workers_exit(process, directory):
    worker_ids = [int(path.name) for path in (directory / "hung").iterdir()]
    assert process.pid not in worker_ids
    wait_until(lambda: not any(map(is_running, worker_ids)), timeout=10)


def test_fast_envs_stay_in_process():
    with closing(make_batched("CartPole-v1", 4, threads=2)) as env:
        assert isinstance(env, GymnasiumBatchedEnv)


@pytest.mark.parametrize("name", ["ParallelKernel", "PolarsEnv"])
def test_env_with_thread_pool_runs_in_workers(name):
    with open_workers(f"{MODULE}:{name}") as env:
        assert compute_returns(env) == [1700] * 4


def test_notebook_classes_and_runtime_ids_run_in_workers(monkeypatch):
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    exec(NOTEBOOK_CELL, vars(notebook))
    spec = gym.envs.registration.EnvSpec("test/Notebook-v0", "__main__:NotebookEnv")
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with open_workers("__main__:make_env", wrappers=[notebook.DoubleReward]) as env:
        env.reset(env.all_ids, range(4))
        assert env.step(np.zeros(4, int), env.all_ids).rewards.tolist() == [12] * 4


def test_env_patched_at_run_time_stays_in_process(monkeypatch, capsys):
    monkeypatch.setattr(slow_envs.SlowEnv, "reward", 5.0)
    with closing(make_batched(f"{MODULE}:SlowEnv", 4, threads=2)) as env:
        assert compute_returns(env) == [85] * 4
    assert "cannot run in worker processes (it behaves differently" in capsys.readouterr().err


def test_unpicklable_env_stays_in_process(capsys):
    lock = threading.Lock()
    wrappers = [lambda env: env if lock else None]
    with closing(make_batched(f"{MODULE}:SlowEnv", 4, threads=2, wrappers=wrappers)) as env:
        assert compute_returns(env) == [17] * 4
    assert "cannot pickle '_thread.lock'" in capsys.readouterr().err


def test_close_leaves_no_subprocess(tmp_path):
    with open_workers(f"{MODULE}:SubprocessEnv", directory=str(tmp_path)) as core:
        env = BatchedVecEnv(core)
        worker_ids, daemon_ids = env.env_method("get_process_id"), env.env_method("start_daemon")
        assert worker_ids[0] == worker_ids[1] != worker_ids[2] == worker_ids[3] != os.getpid()
        assert all(map(is_running, daemon_ids))
        # A scheduler signals every process of a job.
        os.kill(worker_ids[0], signal.SIGTERM)
        assert compute_returns(core) == [17] * 4
    # Four environments, and one trial each in this process and in a worker.
    assert [path.read_text() for path in tmp_path.iterdir()] == [str(-signal.SIGTERM)] * 6
    wait_until(lambda: not any(map(is_running, worker_ids + daemon_ids)), timeout=10)


def test_worker_failures_are_raised_in_parent():
    with open_workers(f"{MODULE}:FailingEnv") as core:
        env = BatchedVecEnv(core)
        env.reset()
        env.set_attr("failure", "raise", [3])
        assert env.get_attr("failure", [3, 0]) == ["raise", None]
        with pytest.raises(ZeroDivisionError, match=r"slow_envs\.py"):
            env.step(np.zeros(4, int))
        env.set_attr("failure", "exit", [3])
        with pytest.raises(RuntimeError, match="worker process of FailingEnv has exited"):
            env.step(np.zeros(4, int))


@pytest.mark.parametrize(
    ("name", "threads", "resume_threads"),
    [("AllGenerators", 2, 1), ("Growing", 2, 2), ("Masked", 1, 2)],
)
def test_workers_do_not_change_run_or_resume(name, threads, resume_threads, tmp_path, capsys):
    overrides = SMALL_PPO | {"steps": 384, "eval_episodes": 1}
    overrides |= {"env.id": f"tests.support.edge_case_envs:{name}"}
    overrides |= {"env.wrappers": [slow_envs.SlowWrapper]}
    in_process = rlkit.train("cartpole-ppo", out=tmp_path / "a", overrides=overrides).run
    paused = train_until_paused(
        200, "cartpole-ppo", overrides | {"threads": threads}, tmp_path / "b"
    )
    rlkit.resume(paused, overrides={"threads": resume_threads}, trust=True)
    assert "cannot run in worker" not in capsys.readouterr().err
    for file_name in "episodes.csv", "evaluation.json":
        assert (in_process / file_name).read_text() == (paused / file_name).read_text()


def test_sigterm_ends_unguarded_script_with_hung_worker(tmp_path):
    source = f"""
import rlkit
from rlkit.adapters.from_gymnasium import worker_process
from {MODULE} import HangingEnv

class ScriptEnv(HangingEnv):
    pass

with open("starts.txt", "a") as file:
    file.write("started")
worker_process._STOP_TIMEOUT = 0.2
env = {{"id": ScriptEnv, "trigger": "run/checkpoints/last.safetensors"}}
agent = {{"num_envs": 4, "n_steps": 16, "n_epochs": 1}}
recipe = {{"env": env, "agent": agent, "threads": 2, "checkpoint_every": 64, "eval_episodes": 1}}
rlkit.train(recipe, out="run", progress=False)
"""
    with run_script(source, tmp_path) as process:
        wait_for_hung_workers(process, tmp_path)
        checkpoint = (tmp_path / "run/checkpoints/last.safetensors").read_bytes()
        process.terminate()
        assert process.wait(30) != 0
    assert_workers_exit(process, tmp_path)
    assert (tmp_path / "starts.txt").read_text() == "started"
    assert (tmp_path / "run/checkpoints/last.safetensors").read_bytes() == checkpoint
    assert rlkit.load(tmp_path / "run").predict(np.float32([0]))[0] in (0, 1)


def test_hung_worker_does_not_outlive_killed_parent(tmp_path):
    source = f"""
from pathlib import Path
from rlkit.registry import make_batched

env = make_batched("{MODULE}:HangingEnv", 4, threads=2, trigger="trigger")
env.reset(env.all_ids)
Path("trigger").touch()
env.step([0] * 4, env.all_ids)
"""
    with run_script(source, tmp_path) as process:
        wait_for_hung_workers(process, tmp_path)
        process.kill()
    assert_workers_exit(process, tmp_path)
