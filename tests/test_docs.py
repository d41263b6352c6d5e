import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np
import pytest

import rlkit
from benchmarks.grid_maps import write_map, write_scenario
from benchmarks.synthetic_ais import write_example
from rlkit.runner.recipe.loading import load_recipe
from rlkit.settings import flattened
from rlkit.workers.pool import Workers
from tests.support import ROOT
from tests.support.runs import read_logged_scalars, train_tiny
from tests.support.ship_files import CSV, SITUATION

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A later flag overrides an earlier one, so these shorten each example.
SHORTENING_FLAGS = {
    "train": "--steps 1 --set eval_episodes=1 --set env.max_episode_steps=9",
    "resume": "--steps 2049",
    "eval": "--episodes 2 --set env.max_episode_steps=9",
    "render": "--set env.max_episode_steps=3",
    "lake": "--seeds 2 --dqn-seeds 0",
}
# Their commands run unshortened, in `test_custom_task_and_study_examples_learn`.
FULL_LENGTH_PAGES = "extending.md", "mujoco.md"
SMALL_BATCH = "--set agent.num_envs=2 --set agent.n_steps=8 --set agent.batch_size=16"


def write_examples(page, directory):
    """Write each example that starts with a file name comment, and return the page's text."""
    text = page.read_text(encoding="utf-8")
    for name, code in re.findall(r"```\w+\n# (\w+\.(?:py|toml))\n(.*?)```", text, re.DOTALL):
        (directory / name).write_text(code)
    return text


def find_anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_resolve_and_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    text = write_examples(page, tmp_path)
    for target, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in find_anchors(linked), (target, anchor)
    for language, code in re.findall(r"```(python|toml)\n(.*?)```", text, re.DOTALL):
        if language == "toml":
            load_recipe(tomllib.loads(code))
        elif code.startswith("# "):
            exec(code, {})
        else:
            # An example without a file name runs as a notebook cell.
            monkeypatch.setitem(sys.modules, "__main__", cell := ModuleType("__main__"))
            exec(code, vars(cell))


def test_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text(encoding="utf-8")))
    assert listed == {page.name for page in PAGES[1:]}


def run_commands(directory, *pages, **variables):
    text = "".join(write_examples(ROOT / "docs" / page, directory) for page in pages)
    commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    commands = re.sub(r"rlkit (reproduce|compare runs/a).*", "", commands)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, **variables}
    subprocess.run(["bash", "-ec", commands], cwd=directory, env=environment, check=True)


def test_custom_task_and_study_examples_learn(tmp_path):
    run_commands(tmp_path, *FULL_LENGTH_PAGES, "studies.md")
    assert json.loads((tmp_path / "score.json").read_text())["success_rate"] > 0.9
    (pole,) = tmp_path.glob("runs/pendulum-ppo-*")
    assert rlkit.Run(pole).evaluation["success_rate"] > 0.9
    study = json.loads((tmp_path / "study.json").read_text())
    assert {row["arm"] for row in study["table"]} == {"gamma 0.5", "gamma 0.95"}
    assert len(study["claims"]) == 1


@pytest.mark.long
def test_tutorial_produces_latex_table(tmp_path):
    run_commands(tmp_path, "tutorial.md")
    assert rlkit.Run(tmp_path / "runs/tank").evaluation["success_rate"] > 0.9
    table = (tmp_path / "study/report/scores.tex").read_text()
    assert re.findall(r"^(P.*?) & (\d) &", table, re.MULTILINE) == [
        ("PPO, gamma 0.5", "5"),
        ("PPO, gamma 0.99", "5"),
        ("Proportional", "1"),
    ]


@pytest.mark.long
def test_slurm_job_can_be_resubmitted(tmp_path):
    for _ in range(2):
        run_commands(tmp_path, "workflows.md", SLURM_ARRAY_TASK_ID="3")
    assert rlkit.Run(tmp_path / "runs/array/3").recipe["seed"] == 3


def load_tracker_example(directory):
    write_examples(ROOT / "docs/workflows.md", directory)
    return runpy.run_path(directory / "trackers.py")


def test_tracker_example_logs_recipe_and_all_scalars(tiny_run, tmp_path, monkeypatch):
    mlflow, wandb, run = mock.MagicMock(), mock.MagicMock(), rlkit.Run(tiny_run)
    monkeypatch.setitem(sys.modules, "mlflow", mlflow)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    trackers = load_tracker_example(tmp_path)
    trackers["to_mlflow"](tiny_run)
    trackers["to_wandb"](tiny_run, "trial")
    expected = {
        (tag, step): value
        for tag, series in read_logged_scalars(tiny_run).items()
        for step, value in series
        if tag != "time/fps"
    }
    logged = {(c.args[0], c.kwargs["step"]): c.args[1] for c in mlflow.log_metric.call_args_list}
    assert expected.items() < logged.items()
    mlflow.log_params.assert_called_once_with(flattened(run.recipe))
    calls = wandb.init.return_value.__enter__.return_value.log.call_args_list
    assert {(tag, c.args[1]): v for c in calls for tag, v in c.args[0].items()} == logged


@pytest.mark.long
def test_tracker_example_runs_on_real_libraries(tmp_path, monkeypatch):
    """`make test-long` installs both."""
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    trackers = load_tracker_example(tmp_path)
    result = rlkit.train("cartpole-ppo", steps=2048, out="run", progress=False)
    trackers["to_mlflow"]("run")
    logged = mlflow.last_active_run().data
    assert logged.metrics["eval/ep_rew_mean"] == pytest.approx(result.evaluation.mean_return)
    assert logged.params["agent.num_envs"] == "16"
    trackers["to_wandb"]("run", "trial")
    (saved,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"eval/ep_rew_mean" in saved.read_bytes()


@pytest.mark.long
def test_algorithms_example_reports_all_arms(tmp_path):
    write_examples(ROOT / "docs/algorithms.md", tmp_path)
    short = "--seeds 1 --workers 1 --json --set steps=200 --set eval_episodes=2"
    command = [
        sys.executable,
        "algorithms.py",
        *short.split(),
        "--set",
        "env.max_episode_steps=150",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rates = {
        r["arm"]: r["iqm"]
        for r in json.loads(result.stdout)["table"]
        if r["metric"] == "success_rate"
    }
    assert rates == {"PPO": 0, "SAC": 0, "TD3": 0, "TQC": 0, "lqr": 1}


def test_onnx_example_controls_external_plant(tmp_path):
    write_examples(ROOT / "docs/crane-control.md", tmp_path)
    overrides = {"env.max_speed_y": 0.8, "eval_episodes": 1}
    run = rlkit.train("crane-quick", out=tmp_path / "run", overrides=overrides, progress=False)
    file = rlkit.export(run, tmp_path / "crane.onnx")
    distances = runpy.run_path(tmp_path / "drive.py")["drive"](
        file, np.array([5.0, -3]), seconds=60
    )
    assert distances[0] > 4
    assert max(distances[-100:]) < 0.3


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """Create the runs and files that the examples assume."""
    directory, floor = tmp_path_factory.mktemp("reader"), np.ones((60, 150), bool)
    run = train_tiny(directory / "runs/my-run", "crane-ppo", overrides={"agent.recurrent": False})
    for name in "runs/teacher", "runs/a", "runs/b", "more-runs/c":
        shutil.copytree(run, directory / name)
    rlkit.record_demos(run=run, episodes=2, out=directory / "mine.safetensors", progress=False)
    write_map(directory / "floor.map", floor)
    write_scenario(directory / "floor.scen", floor, pairs=2)
    (directory / "picks.csv").write_text('location\n"3,4"\n"99,50"\n')
    (directory / "mine.csv").write_text(CSV)
    (directory / "harbour.json").write_text(json.dumps(SITUATION))
    write_example(directory)
    return directory


def find_commands(page):
    """Return the arguments of each `rlkit` command in the page's shell examples."""
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    script = "".join(blocks).replace("\\\n", "")
    return re.findall(r"(?:^|&& )rlkit ([^&\n]+)", script, re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if find_commands(page) and page.name not in FULL_LENGTH_PAGES],
    ids=lambda page: page.name,
)
def test_shell_examples_run(page, example_files, cli, tmp_path, monkeypatch):
    shutil.copytree(example_files, tmp_path, dirs_exist_ok=True)
    # Studies exit once they are planned. They and teleoperation have separate tests.
    monkeypatch.setattr(Workers, "run", lambda *_: sys.exit(0))
    monkeypatch.setattr("rlkit.runner.teleoperation.record_teleoperation", lambda *_: sys.exit(0))
    write_examples(page, tmp_path)
    for line in find_commands(page):
        arguments = shlex.split(line, comments=True)
        if "--human" in arguments:
            arguments += ["--out", "driven.safetensors"]
        if "env.id=pixels:Catch" in arguments:
            arguments += SMALL_BATCH.split()
        status, _, message = cli(*arguments, *SHORTENING_FLAGS.get(arguments[0], "").split())
        assert status == 0, f"{line}: {message}"
