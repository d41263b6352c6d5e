"""Interoperation with other libraries, and rejection of malformed files."""

import io
import os
import subprocess
import sys
import zipfile
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from rlkit.runs.tensorboard_events import EventWriter
from rlkit.workers.archives import pack_archive, unpack_archive
from tests.support import ROOT

REPAIR = "pip uninstall -y mujoco && pip install --force-reinstall --no-deps mujoco-core"


@pytest.fixture
def install_mujoco(tmp_path, monkeypatch):
    """Return a function that shadows `mujoco` with a stub, after unloading its importers."""

    def install_package(version, source):
        site = tmp_path / "site"
        for path, text in {
            f"mujoco-{version}.dist-info/METADATA": f"Name: mujoco\nVersion: {version}\n",
            "mujoco/__init__.py": source,
            "custom_robot.py": "import mujoco\n"
            "from gymnasium.envs.classic_control import CartPoleEnv",
        }.items():
            (site / path).parent.mkdir(parents=True, exist_ok=True)
            (site / path).write_text(text)
        monkeypatch.syspath_prepend(site)

    def unload_modules():
        prefixes = "mujoco", "gymnasium.envs.mujoco", "custom_robot", "rlkit.envs.crane.env"
        names = [n for n in sys.modules if n.startswith((*prefixes, "rlkit.envs.crane.dynamics"))]
        return {name: sys.modules.pop(name) for name in names}

    original_modules = unload_modules()
    yield install_package
    unload_modules()
    sys.modules.update(original_modules)


@pytest.mark.parametrize("source", ["raise OSError('libmujoco.so.3.17.0: no such file')", ""])
def test_mujoco_3_conflict_reports_repair_command(source, install_mujoco, cli):
    install_mujoco("3.17.0", source)
    for env in "crane", "HalfCheetah-v5", "custom_robot:CartPoleEnv":
        status, _, message = cli("train", "cartpole-ppo", "--set", f"env.id={env}")
        assert (status, message.count(REPAIR), message.count("\n")) == (2, 1, 1), message
    assert cli("route", "zones12", "--from", "E", "--to", "G").status == 0
    findings = {finding["name"]: finding for finding in cli("doctor", "--json").json["findings"]}
    assert findings["mujoco"]["fix"] == REPAIR


def test_mujoco_4_is_not_a_conflict(install_mujoco, cli):
    install_mujoco("4.2.0", "")
    message = cli("eval", "--env", "custom_robot:CartPoleEnv", "--controller", "none").err
    assert "has no controller" in message


def test_missing_mujoco_init_reports_repair_command(install_mujoco, tmp_path, cli):
    # `pip uninstall mujoco` leaves a namespace package with mujoco-core's other files.
    (package := tmp_path / "site/mujoco").mkdir(parents=True)
    (package / "batch.py").touch()
    spec = PathFinder.find_spec("mujoco", [str(package.parent)])
    sys.modules["mujoco"] = module_from_spec(spec)
    findings = {finding["name"]: finding for finding in cli("doctor", "--json").json["findings"]}
    assert "__init__.py is missing" in findings["mujoco"]["found"]
    assert findings["mujoco"]["fix"] == REPAIR
    for env in "crane", "HalfCheetah-v5":
        status, _, message = cli("train", "cartpole-ppo", "--set", f"env.id={env}")
        assert (status, message.count(REPAIR)) == (2, 1), message


def test_mujoco_warning_is_printed_once_without_log_file(tmp_path):
    script = """
from rlkit.registry import make_batched
make_batched("HalfCheetah-v5", 3).close()
make_batched("HalfCheetah-v5", 4, threads=2).close()
make_batched("benchmarks.mujoco_tasks:Cheetah", 2)
"""
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert (result.stdout + result.stderr).count("'settotalmass' is deprecated") == 1
    assert list(tmp_path.iterdir()) == []


def test_archive_round_trip_stays_inside_destination(tmp_path):
    for name in "run/empty", "elsewhere":
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "elsewhere/지도.map").write_text("..")
    (tmp_path / "run/data").symlink_to(tmp_path / "elsewhere")
    unpacked = unpack_archive(pack_archive(tmp_path / "run"), tmp_path / "a")
    assert (unpacked, (unpacked / "empty").is_dir()) == (tmp_path / "a/run", True)
    assert not (unpacked / "data").is_symlink()
    assert (
        unpack_archive(pack_archive(unpacked / "data/지도.map"), tmp_path / "b").read_text() == ".."
    )

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in "../escaped", str(tmp_path / "escaped"):
            archive.writestr(name, "")
    unpack_archive(buffer.getvalue(), tmp_path / "c")
    assert not (tmp_path / "escaped").exists()


def test_live_tensorboard_purges_steps_after_resume(tmp_path):
    tensorboard = EventAccumulator(str(tmp_path))
    for start, steps, expected_steps in [
        (None, [1, 2, 3, 4], [1, 2, 3, 4]),
        (2, [3], [1, 2, 3]),
        (1, [], [1]),
        (None, [5], [5]),
    ]:
        writer = EventWriter(tmp_path, start)
        for step in steps:
            writer.write_scalars(step, {"return": step})
        writer.close()
        assert [point.step for point in tensorboard.Reload().Tensors("return")] == expected_steps


@pytest.mark.parametrize(
    ("name", "file_type"),
    [("floor.pgm", "an image"), ("floor.PNG", "an image"), ("floor.map", "a binary file")],
)
def test_binary_map_error_names_file_type(name, file_type, cli):
    Image.fromarray(np.array([[0, 254], [205, 254]], np.uint8)).save(name, "PPM")
    for command in ("route", name, "--from", "0,0", "--to", "1,1"), ("lake", "--map", name):
        status, _, message = cli(*command)
        assert (status, f"{name} is {file_type}" in message) == (2, True), message


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        *[(f"agent.{name}", "Choose from: agent.") for name in ("buffer_size", "tau")],
        ("env.render", "Choose from: env."),
        ("agent.n_envs", "Did you mean 'agent.num_envs'?"),
        ("agent.entropy_coef", "Did you mean 'agent.ent_coef'?"),
        ("agent.learningrate", "Did you mean 'agent.learning_rate'?"),
        ("agnet.gama", "Did you mean 'agent.gamma'?"),
        ("rope_lenght", "Did you mean 'env.rope_length'?"),
        ("agent.epochs", "Did you mean 'cloning.epochs' or 'agent.n_epochs'?"),
    ],
)
def test_unknown_key_suggests_only_close_matches(key, hint, cli):
    status, _, message = cli("train", "crane-ppo", "--set", f"{key}=1")
    assert (status, f"'{key}'. {hint}" in message) == (2, True), message


@pytest.mark.parametrize("depth", [100, 1500])
def test_deep_nesting_raises(depth, cli):
    lists, dotted = "[" * depth + "]" * depth, ".".join("a" * depth)
    tables = "{a=" * depth + "1" + "}" * depth
    Path("deep.json").write_text(lists)
    commands = [("eval", "--env", "ship", "--controller", "vo", "--scenario", "deep.json")]
    for index, line in enumerate([f"a={lists}", f"a={tables}", f"{dotted}=1", f'"{dotted}"=1']):
        Path(f"{index}.toml").write_text(line)
        commands += [("train", f"{index}.toml"), ("train", "lake-q", "--set", line)]
    for command in commands:
        status, _, message = cli(*command)
        assert (status, "nested more than 64 levels" in message) == (2, True), message
