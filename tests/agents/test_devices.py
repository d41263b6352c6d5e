import subprocess
import sys
import tomllib

import pytest
import torch

from rlkit.agents import devices
from rlkit.runner.loop.setup import set_up_training
from rlkit.runner.recipe.loading import load_recipe
from tests.support import ROOT
from tests.support.devices import SHORT_RUNS, TENSOR_RUNS


def test_simulated_gpu_matches_cpu_and_shares_checkpoints():
    command = [sys.executable, "-m", "tests.support.simulated_gpu"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.stdout.split() == [*SHORT_RUNS, *TENSOR_RUNS], process.stderr


def test_missing_gpu_fails_cuda_and_is_reported_by_auto(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for recipe in "crane-gail", "crane-bc", "ship-dqn":
        status, _, message = cli("train", recipe, "--device", "cuda")
        assert (status, "rlkit doctor" in message) == (2, True)
    assert not list(tmp_path.iterdir())
    assert (
        f"Device: cpu ({devices.diagnose_missing_gpu()})"
        in cli("train", "lake-dqn", "--steps", 99).err
    )


@pytest.mark.parametrize(
    ("batch_size", "gpu_seconds", "expected"),
    [(256, 0.01, "cpu"), (8192, 0.7, "cpu"), (8192, 0.1, "cuda")],
)
def test_auto_selects_gpu_above_speedup_threshold(batch_size, gpu_seconds, expected, monkeypatch):
    workload = devices.Workload((24, 256, 256), 2048, batch_size, 1)
    assert devices.measure_step_seconds(workload, "cpu", "float32") > 0
    monkeypatch.setattr(devices, "diagnose_missing_gpu", lambda: None)
    monkeypatch.setattr(
        devices,
        "measure_step_seconds",
        lambda _, device, __: {"cpu": 1, "cuda": gpu_seconds}[device],
    )
    assert devices.choose_device("auto", workload, "auto")[0] == expected


def test_doctor_reports_install_command_for_missing_extra(cli, monkeypatch):
    monkeypatch.setattr("rlkit.cli.doctor.find_spec", lambda name: name != "ray")
    findings = {entry["name"]: entry for entry in cli("doctor", "--json").json["findings"]}
    assert findings["torch"]["found"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert '.[ray]"' in findings["extra ray"]["fix"]
    assert findings["extra export"]["fix"] is None
    assert (findings["gpu"]["fix"] is None) == torch.cuda.is_available()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {f"extra {name}" for name in project["optional-dependencies"]} - findings.keys() == {
        "extra dev"
    }


@pytest.mark.parametrize(("driver", "fix"), [("550.54.15", "+cu126"), ("580.65", "VISIBLE")])
def test_doctor_distinguishes_old_driver_from_hidden_gpu(driver, fix, cli, monkeypatch, tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {driver}")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (finding,) = [
        entry for entry in cli("doctor", "--json").json["findings"] if entry["name"] == "gpu"
    ]
    assert (driver in finding["found"], fix in finding["fix"]) == (True, True)


def test_gpu_recipe_bfloat16_layers_are_16_byte_aligned():
    overrides = {"agent.num_envs": 256, "env.max_episode_steps": 9}
    with set_up_training(load_recipe("crane-gpu", overrides | {"device": "cpu"})) as setup:
        policy = setup.learner.policy
    for weight in policy.towers.parameters():
        view = policy.weights.get_view([weight], "bfloat16").value
        assert view.data_ptr() % 16 == 0, weight.shape
