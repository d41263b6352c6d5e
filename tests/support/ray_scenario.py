"""The Ray test's scenario. `test_ray.py` runs it in a network namespace that has only loopback.

A Ray head node queries cloud metadata addresses at startup, even with usage statistics disabled.
"""

import json
import os
import socket
import sys
import threading
import time
from pathlib import Path

import optuna

import rlkit
from rlkit.experiments.study import Arm, Lab
from rlkit.reports.report import Report
from tests.support import ROOT
from tests.support.file_envs import write_model

LAKE = {"steps": 2000, "eval_episodes": 5, "env.max_episode_steps": 100}
MODEL = {"steps": 8, "eval_episodes": 1, "env.max_episode_steps": 1, "agent.net_arch": [4]}
MODEL |= {"agent.num_envs": 1, "agent.n_steps": 8, "agent.batch_size": 8}
# This module exists only in the driver's directory. Its runs block while the file `block` exists.
TASKS = """
import os, pathlib, time
from gymnasium.envs.toy_text import FrozenLakeEnv
from rlkit.mjcf import MujocoTask

class BlockingLake(FrozenLakeEnv):
    def reset(self, **kwargs):
        directory = pathlib.Path({directory!r})
        while (directory / "block").exists() and os.getpid() != {driver_pid}:
            (directory / f"blocked-{{os.getpid()}}").touch()
            time.sleep(0.05)
        return super().reset(**kwargs)

class Mass(MujocoTask):
    mjcf = "model/scene.xml"

    def reward(self, ids, actions):
        return self.model.body_mass.sum() + 0 * ids
"""
ARMS = [
    Arm("blocking", "lake-q", LAKE | {"env.id": "driver_tasks:BlockingLake"}),
    Arm("blocking-too", "lake-q", LAKE | {"env.id": "driver_tasks:BlockingLake", "seed": 1}),
    Arm("map", "lake-q", LAKE | {"env.map_name": "pond.txt"}),
    Arm("attribute", MODEL | {"env.id": "driver_tasks:Mass"}),
    Arm("named", MODEL | {"env.id": "driver_tasks:Mass", "env.mjcf": "model/scene.xml"}),
]
SEARCH = {"recipe": "lake-q", "trials": 3, "finalists": 1, "seeds": 1, "overrides": LAKE}


def train_arms(lab):
    report = Report("Ray")
    runs = lab.train(ARMS, 1).items()
    returns = {name: {"return": [run.evaluation["mean_return"]]} for name, (run,) in runs}
    report.metrics("returns", "Evaluation returns.", returns)
    return report


def describe_process(device, index):
    return {"pid": os.getpid(), "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES")}


def read_trials(directory):
    study = optuna.load_study(study_name="rlkit", storage=f"sqlite:///{directory}/optuna.db")
    return [(trial.params, trial.state.name, trial.intermediate_values) for trial in study.trials]


def prepare_project(directory):
    (directory / "pond.txt").write_text("SFF\nFHF\nFFG\n")
    source = TASKS.format(directory=str(directory), driver_pid=os.getpid())
    (directory / "driver_tasks.py").write_text(source)
    write_model(directory / "model")


def run_on_cluster(directory):
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    # The nodes start in another directory, so that they find no input by its relative path.
    os.chdir(ROOT / "docs")
    head = {**node, "num_gpus": 1, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        lost_node = cluster.add_node(**node)
        os.chdir(directory)
        (directory / "block").touch()

        def remove_node_when_both_are_busy():
            deadline = time.monotonic() + 180
            while len(list(directory.glob("blocked-*"))) < 2 and time.monotonic() < deadline:
                time.sleep(0.05)
            cluster.remove_node(lost_node, allow_graceful=False)
            (directory / "block").unlink()

        # Two workers, so that the two blocking runs are submitted first.
        threading.Thread(target=remove_node_when_both_are_busy, daemon=True).start()
        report = rlkit.reproduce(train_arms, out="remote", ray=cluster.address, workers=2)
        rlkit.tune(**SEARCH, out="remote-search", ray=cluster.address)
        calls = {f"{d}-{i}": {"device": d, "index": i} for d in ("auto", "cuda") for i in (0, 1)}
        with Lab.open(Path("devices"), "devices", 1, cluster.address) as lab:
            processes = lab.compute(describe_process, calls)
    finally:
        cluster.shutdown()
    return report, processes


def main():
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"]:
        sys.exit(f"Network interfaces are {interfaces}; expected only lo.")
    prepare_project(Path.cwd())
    local = rlkit.reproduce(train_arms, out="local", workers=1)
    rlkit.tune(**SEARCH, out="local-search", workers=1)
    remote, processes = run_on_cluster(Path.cwd())
    results = {"processes": processes}
    for name, report in ("local", local), ("remote", remote):
        returns = {row["arm"]: row["mean"] for row in report.table}
        trials = read_trials(f"{name}-search")
        results[name] = {"returns": returns, "failed": report.failed, "trials": trials}
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
