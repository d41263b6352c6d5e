import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rlkit.runner.recipe.loading import load_recipe
from rlkit.runs.directory import RunDirectory
from rlkit.runs.fingerprint import compute_fingerprint
from rlkit.runs.inputs.stored import StoredInputs
from rlkit.workers import cluster
from rlkit.workers.archives import unpack_archive
from rlkit.workers.jobs import TrainingJob
from rlkit.workers.protocols import serialize_job
from tests.support import ROOT, ray_scenario
from tests.support.file_envs import MODEL_FILES


def test_only_gpu_tasks_see_a_gpu_and_exit_after_one_call():
    cpu, gpu = (
        cluster.ray.remote(**cluster.get_task_options(needs_gpu))(lambda: None)
        for needs_gpu in (False, True)
    )
    assert (cpu._runtime_env["env_vars"]["CUDA_VISIBLE_DEVICES"], cpu._max_calls) == ("", 0)
    assert (gpu._num_gpus, gpu._max_calls) == (1, 1)
    assert "CUDA_VISIBLE_DEVICES" not in gpu._runtime_env["env_vars"]


@pytest.mark.parametrize(
    "env",
    [
        {"env.id": "driver_tasks:Mass"},
        {"env.id": "driver_tasks:Mass", "env.mjcf": "model/scene.xml"},
        {"env.id": "tests.support.file_envs:MassEnv"},
    ],
    ids=["attribute", "named", "relative"],
)
def test_node_trains_and_resumes_without_the_drivers_files(env, tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    ray_scenario.prepare_project(project)
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    recipe = load_recipe(ray_scenario.MODEL | env | {"steps": 16}).to_dict()
    fingerprint = compute_fingerprint(recipe)
    jobs = [TrainingJob(Path("run"), recipe, fingerprint, pause_at=step) for step in (8, None)]
    payloads = [serialize_job(job, {}, is_local=False) for job in jobs]
    inputs = cluster.pack_inputs(recipe, cluster.discover_inputs(recipe))

    monkeypatch.chdir(tmp_path)
    project.rename("hidden")
    sys.modules.pop("driver_tasks", None)
    archive = None
    for payload in payloads:
        archive, reason = cluster.execute_on_node("run", payload, archive, inputs)
        assert reason is None
    sys.modules.pop("driver_tasks", None)
    monkeypatch.chdir(Path("hidden").rename(project))

    run = RunDirectory(unpack_archive(archive, project))
    assert run.read_evaluation()["mean_return"] == pytest.approx(3)
    assert (run.read_recipe()["env"], run.describe_history()) == (recipe["env"], [])
    stored = StoredInputs(run)
    paths = {Path(entry.path) for entry in stored.manifest.values()}
    assert paths == {project / "model" / name for name in MODEL_FILES}
    with stored.activate():
        assert stored.describe_changes(include_copied=True) == []


def find_namespace_command():
    """Return a command prefix that enters a new network namespace and enables its loopback."""
    if shutil.which("unshare") and shutil.which("ip"):
        for options in ["--net"], ["--map-root-user", "--net"]:
            command = ["unshare", *options, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
            probe = "import socket; assert [name for _, name in socket.if_nameindex()] == ['lo']"
            result = subprocess.run([*command, sys.executable, "-c", probe], capture_output=True)
            if result.returncode == 0:
                return command
    return None


@pytest.mark.long
def test_cluster_that_loses_a_node_matches_local_results(tmp_path):
    if not (command := find_namespace_command()):
        pytest.skip("Cannot create a network namespace that has only loopback.")
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    subprocess.run(
        [*command, sys.executable, ray_scenario.__file__],
        cwd=tmp_path,
        env=os.environ | variables | {"PYTHONPATH": str(ROOT)},
        check=True,
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(list(tmp_path.glob("blocked-*"))) == 2
    assert results["remote"] == results["local"]
    returns = results["remote"]["returns"]
    assert (len(returns), returns["attribute"], returns["named"]) == pytest.approx((5, 3, 3))
    for path in (tmp_path / "local").rglob("recipe.toml"):
        remote_run = tmp_path / "remote" / path.parent.relative_to(tmp_path / "local")
        for name in "recipe.toml", "checkpoints/last.safetensors":
            assert (remote_run / name).read_bytes() == (path.parent / name).read_bytes()
    processes = results["processes"]
    assert [each["visible_devices"] for each in processes.values()] == ["", "", "0", "0"]
    assert processes["cuda-0"]["pid"] != processes["cuda-1"]["pid"]
