"""A result is reused or pooled only if its code, settings and data are unchanged."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rlkit
from rlkit.experiments.study import Arm
from rlkit.registry import make_batched
from rlkit.runner.policy_loading import ActorSpec, open_actor
from rlkit.runs.results import Run
from rlkit.workers.local import LocalProcesses
from tests.support import ROOT
from tests.support.inline_workers import inline_workers  # noqa: F401
from tests.support.reports import get_result_mtimes, make_study
from tests.support.runs import assert_same_run, train_tiny, train_until_paused

TASK = """
import gymnasium as gym

class LazyImport(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed) or (0, {})

    def step(self, action):
        from constants.rewards import REWARD

        return 0, REWARD, True, False, {}
"""
STUDY = """
import rlkit
from rlkit.experiments.study import Arm
from rlkit.reports.report import Report

FACTOR = 2

def double(x):
    return {"y": FACTOR * x}

def square(x):
    return {"y": x * x}

def run_study(lab):
    overrides = {"env.id": "lazy_task:LazyImport", "steps": 200, "eval_episodes": 2}
    arm = Arm("only", "lake-q", overrides)
    returns = [run.evaluation["mean_return"] for run in lab.train([arm], lab.seeds)["only"]]
    computed = {f.__name__: [lab.compute(f, {"a": {"x": 5}})["a"]["y"]] for f in (double, square)}
    report = Report("Mine")
    report.metrics("scores", "First caption.", {"only": {"return": returns, **computed}})
    return report

if __name__ == "__main__":
    rlkit.study_command(run_study)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory whose task imports its reward from another module at each step."""
    monkeypatch.chdir(tmp_path)
    Path("constants").mkdir()
    Path("constants/rewards.py").write_text("REWARD = 1.0\n")
    Path("lazy_task.py").write_text(TASK)
    Path("my_study.py").write_text(STUDY)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    unload_project_modules()


def unload_project_modules():
    for name in "lazy_task", "constants", "constants.rewards":
        sys.modules.pop(name, None)


def replace_in_file(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_study_script_reruns_only_what_an_edit_affects(project):
    def run_script(seeds):
        command = sys.executable, "my_study.py", f"--seeds={seeds}", "--workers=1", "--json"
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        means = {row["metric"]: row["mean"] for row in json.loads(result.stdout)["table"]}
        return means, result.stderr

    assert run_script(1)[0] == {"return": 1, "double": 10, "square": 25}
    mtimes = get_result_mtimes(project)
    replace_in_file("my_study.py", "First caption", "Another caption")
    replace_in_file("my_study.py", "FACTOR = 2", "FACTOR = 20")
    assert run_script(1)[0] == {"return": 1, "double": 100, "square": 25}
    assert get_result_mtimes(project) == mtimes
    assert len(list(project.rglob("result.json"))) == 3
    replace_in_file("constants/rewards.py", "1.0", "100.0")
    means, stderr = run_script(2)
    assert means["return"] == 100
    assert "the module constants.rewards has changed" in stderr
    assert mtimes.items() < get_result_mtimes(project).items()


def test_edited_module_is_reported_and_separates_arms(project, cli):
    flags = "--set", "env.id=lazy_task:LazyImport", "--json"
    assert cli("train", "lake-q", "--steps", 200, "--out", "all/before", *flags).status == 0
    shutil.copytree("all/before", "all/both")
    replace_in_file("constants/rewards.py", "1.0", "100.0")
    unload_project_modules()
    assert cli("train", "lake-q", "--steps", 200, "--out", "all/after", *flags).status == 0
    for command in ("eval",), ("resume", "--steps", 400):
        assert "module constants.rewards has changed" in cli(*command, "all/both", *flags).err
    assert "constants.rewards" in Run("all/both").directory.describe_history()[0]
    table = rlkit.compare(["all"], out="report").table
    returns = {row["arm"]: row["mean"] for row in table if row["metric"] == "mean_return"}
    assert returns == {"before": 1, "after": 100, "both": 100}


def test_edited_stored_recipe_is_reported(cli):
    rlkit.train("lake-q", steps=10, out="run", overrides={"eval_episodes": 1}, progress=False)
    assert "Since" not in cli("eval", "run", "--episodes", 1).err
    replace_in_file("run/recipe.toml", "is_slippery = false", "is_slippery = true")
    assert "the recipe has changed" in cli("eval", "run", "--episodes", 1).err


MAP_OVERRIDES = {"steps": 2000, "eval_episodes": 3, "env.map_name": "layout.txt"}


@pytest.mark.long
@pytest.mark.usefixtures("inline_workers")
def test_edited_map_or_recipe_restarts_study_and_search(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def get_study_length(layout, **overrides):
        Path("layout.txt").write_text(layout)
        study = make_study([Arm("map", "lake-q", MAP_OVERRIDES)], seeds=1)
        table = rlkit.reproduce(study, out="study", workers=1, overrides=overrides).table
        return next(row["mean"] for row in table if row["metric"] == "mean_length")

    def get_search_score():
        options = {"finalists": 1, "seeds": 1, "workers": 1, "metric": "mean_length"}
        overrides = MAP_OVERRIDES | {"agent.gamma": 0.9}
        return rlkit.tune(
            "lake-q", 1, out="search", overrides=overrides, prune=False, **options
        ).score

    assert (get_study_length("SG", **{"agent.gamma": 0.9}), get_search_score()) == (1, 1)
    assert (get_study_length("SFFG", **{"agent.gamma": 0.9}), get_search_score()) == (3, 3)
    assert capsys.readouterr().err.count("the file of env.map_name has changed") == 2
    mtimes = get_result_mtimes(tmp_path)
    assert get_study_length("SG", **{"agent.gamma": 0.9}) == 1
    assert get_result_mtimes(tmp_path) == mtimes
    get_study_length("SG", **{"agent.gamma": 0.8})
    assert "agent.gamma was 0.9 and is 0.8" in capsys.readouterr().err


def test_moved_run_uses_stored_copy_of_edited_file(cli, tmp_path):
    Path("floor.csv").write_text("from,to\nA,B\nB,C\nC,G\nA,C\n")
    overrides = {"env.layout": "floor.csv", "env.start": "A", "steps": 2000, "eval_episodes": 2}
    uninterrupted = rlkit.train("warehouse-q", out="uninterrupted", overrides=overrides).run
    train_until_paused(1000, "warehouse-q", overrides, tmp_path / "paused")
    Path("floor.csv").write_text("from,to,cost\nA,B,1\nB,C,1\nC,G,7\nA,C,1\n")
    moved = Path(shutil.move("paused", "moved"))
    resumed = cli("resume", moved)
    assert "has changed" not in resumed.err
    assert_same_run(uninterrupted, moved)
    assert (moved / "recipe.toml").read_bytes() == (uninterrupted / "recipe.toml").read_bytes()
    assert cli("eval", moved, "--json").json["mean_return"] == -2
    assert cli("eval", moved, "--set", "env.layout=floor.csv", "--json").json["mean_return"] == -8
    Path("floor.csv").unlink()
    assert_same_run(uninterrupted, rlkit.train(moved / "recipe.toml", out="repeated").run)
    table = rlkit.compare(["uninterrupted", "repeated"], out="report").table
    assert len({row["arm"] for row in table}) == 1


def test_stored_recipe_trains_on_stored_demonstrations(tmp_path):
    demos = tmp_path / "demos.safetensors"
    rlkit.record_demos(episodes=2, out=demos, progress=False)
    first = train_tiny(tmp_path / "first", "crane-gail", 0, {"gail.demos": demos}).run
    demos.unlink()
    rlkit.record_demos(episodes=2, seed=1, out=demos, progress=False)
    assert_same_run(first, rlkit.train(first / "recipe.toml", out=tmp_path / "repeated").run)


@pytest.mark.parametrize(
    "assignment",
    [
        "env.rope_length=25",
        "env.reward.shaping=0.1",
        "training_env.max_episode_steps=9",
        "env.id=slewing",
    ],
)
def test_resume_rejects_env_overrides(assignment, cli, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    before = {path: path.read_bytes() for path in run.rglob("*.*")}
    status, _, message = cli("resume", run, "--steps", 4096, "--set", assignment)
    assert status == 2
    assert "cannot change in mid-run" in message or "Unknown key" in message
    assert {path: path.read_bytes() for path in run.rglob("*.*")} == before


def test_run_with_mid_run_override_forms_separate_arm(cli, tmp_path):
    overrides = {"steps": 5000, "eval_episodes": 2}
    for seed in range(2):
        rlkit.train(
            "lake-q",
            seed=seed,
            out=f"all/plain-{seed}",
            overrides=overrides | {"agent.epsilon": 0.9},
        )
    late = train_until_paused(4900, "lake-q", overrides | {"seed": 2}, tmp_path / "all/late")
    assert cli("resume", late, "--set", "agent.epsilon=0.9").status == 0
    (entry,) = json.loads((late / "run.json").read_text())["resumed"]
    assert (entry["steps"], entry["before"]) == (4900, {"agent.epsilon": 0})
    report = Path(cli("compare", "all", "--json").json["report"])
    arms = pd.read_csv(report.with_suffix("") / "arms.csv").set_index("arm").settings
    assert set(arms.index) == {"plain", "late"}
    assert "from step 4,900: agent.epsilon = 0.9" in arms["late"]


@pytest.mark.long
@pytest.mark.usefixtures("inline_workers")
def test_study_excludes_run_resumed_with_overrides(tmp_path):
    study = make_study([Arm("only", "lake-q", {"steps": 500, "eval_episodes": 2})], seeds=1)
    first = rlkit.reproduce(study, out=tmp_path, workers=1).table
    rlkit.resume(tmp_path / "runs/only/seed-0", steps=20_000)
    assert rlkit.reproduce(study, out=tmp_path, workers=1).table == first


def test_compare_pools_runs_without_fingerprint_by_recipe(cli):
    result = cli(
        "compare", ROOT / "tests/data/format-1/q", ROOT / "tests/data/format-2/q", "--json"
    )
    assert len({row["arm"] for row in result.json["table"]}) == 1
    assert "2 of the runs are of an earlier format" in result.err


def test_evaluation_overrides_preserve_observation_scales(tmp_path):

    new_run = rlkit.train("crane-quick", steps=1, out=tmp_path, overrides={"eval_episodes": 1}).run
    env_overrides = {
        "env.max_goal_distance": 14,
        "env.success_radius": 1,
        "env.success_sway_deg": 3,
    }
    for run in new_run, ROOT / "tests/data/format-2/gail":
        observations = []
        for overrides in {}, env_overrides:
            with open_actor(ActorSpec(run), overrides, 1, 0) as context:
                observations.append(
                    context.env.reset(
                        context.env.all_ids, [0], {"goal_offset": (0.4, 0.1), "sway_deg": 1}
                    )
                )
        np.testing.assert_allclose(*observations, atol=1e-5)


def test_initial_sway_on_long_rope_does_not_terminate_episode():
    cranes = make_batched("crane", 300, rope_length=60)
    cranes.reset(cranes.all_ids, range(300))
    steps = [cranes.step(np.zeros((300, 2)), cranes.all_ids) for _ in range(160)]
    assert not any(step.terminated.any() for step in steps)


@pytest.mark.usefixtures("inline_workers")
def test_search_compares_finalists_with_untuned_recipe_and_retries_failures(tmp_path, monkeypatch):
    options = {"finalists": 2, "seeds": 1, "workers": 1, "out": tmp_path}
    options["overrides"] = {"steps": 900, "eval_episodes": 2, "env.map_name": "4x4"}
    execute = LocalProcesses.execute
    with monkeypatch.context() as patched:
        patched.setattr(
            LocalProcesses,
            "execute",
            lambda backend, job, digests: (
                "OSError: No space left"
                if job.directory.name == "trial-3"
                else execute(backend, job, digests)
            ),
        )
        first = rlkit.tune("lake-q", 9, **options)
    assert (first.failed, len(list(tmp_path.glob("finalists/trial-*")))) == (1, 2)
    untuned = json.loads((tmp_path / "untuned/seed-0/scores/fresh.json").read_text())
    assert first.untuned_score == untuned["mean_return"] <= first.score
    repeated = rlkit.tune("lake-q", 9, **options)
    assert (repeated.trials, repeated.failed) == (9, 0)
    assert (tmp_path / "trials/trial-3/run.json").exists()
