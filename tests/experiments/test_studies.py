import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rlkit
from rlkit.experiments import crane_control
from rlkit.experiments.study import Arm, Lab
from rlkit.runs.results import Run
from rlkit.workers.pool import Workers
from tests.support import ROOT
from tests.support.custom_envs import count_threads, create_reference_cycle
from tests.support.inline_workers import inline_workers  # noqa: F401
from tests.support.ray_scenario import read_trials
from tests.support.reports import SPECIAL_NAMES, ReportPage, get_result_mtimes, make_study
from tests.support.runs import TINY_FLAGS

SMALL = {"steps": 3000, "eval_episodes": 5, "env.is_slippery": True}


def assert_report_complete(report, tables, figures):
    page, assets = ReportPage(Path(report)), Path(report).with_suffix("")
    assert len(page.links) == len(figures)
    assert all(link.startswith("data:image/png") for link in page.links)
    for names, suffixes in (tables, ("md", "csv", "tex")), (figures, ("png", "pdf")):
        assert all((assets / f"{name}.{s}").stat().st_size for name in names for s in suffixes)


@pytest.mark.long
def test_lake_script_reproduces_published_rates_without_torch(tmp_path):
    command = [sys.executable, ROOT / "experiments/lake.py", "--json", "--out", tmp_path]
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "torch" not in {line.split("|")[-1].strip() for line in output.stderr.splitlines()}
    result = json.loads(output.stdout)
    means = pd.DataFrame(result["table"]).pivot(index="arm", columns="metric", values="mean")
    means = means.loc[["plain", "hole-penalty", "neighbour-punishment"]]
    np.testing.assert_allclose(means.success_rate, [0.002, 0.583, 0.786], atol=0.01)
    np.testing.assert_allclose(means.success_rate_limit_100, [0.002, 0.23, 0.48], atol=0.015)
    np.testing.assert_allclose(means.success_rate_no_limit, [0.002, 0.71, 0.9], atol=0.01)
    assert [claim["verdict"] for claim in result["claims"]] == ["reproduced"] * 5
    assert_report_complete(result["report"], ["claims", "published", "scores"], ["seeds"])


@pytest.mark.usefixtures("inline_workers")
def test_verdicts_change_with_overrides(cli):
    output = cli(
        "reproduce", "lake", "--quick", "--set", "env.max_episode_steps=60", "--workers=1", "--json"
    )
    assert [claim["verdict"] for claim in output.json["claims"][1:3]] == ["not reproduced"] * 2
    assert "quick version" in output.err
    text = " ".join(ReportPage(Path(output.json["report"])).texts)
    assert "quick version" in text
    assert "env.max_episode_steps = 60" in text


@pytest.mark.usefixtures("inline_workers")
def test_warehouse_study_finds_optimal_routes(cli):
    result = cli("reproduce", "warehouse", "--seeds", 50, "--workers=1", "--json").json
    assert [row["mean"] for row in result["table"]] == [1] * 4
    assert_report_complete(result["report"], ["routes", "q-table"], ["by-f", "by-k", "q-values"])


@pytest.mark.long
def test_crane_study_with_checks_trains_all_arms(cli):
    flags = *TINY_FLAGS, "--set", "steps=1024", "--set", "gail.demo_episodes=2"
    result = cli("reproduce", "crane", "--checks", "--seeds", 1, *flags, "--json").json
    assert len({row["arm"] for row in result["table"]}) == 16
    assert [claim["claim"][0] for claim in result["claims"]] == list("1123412341")
    assert {claim["verdict"] for claim in result["claims"]} == {"inconclusive"}
    recipes = [Run(path.parent).recipe for path in Path("runs").rglob("run.json")]
    assert sorted(recipe["steps"] for recipe in recipes)[:2] == [0, 1024]
    weights = sorted(recipe["gail"]["weight"] for recipe in recipes)
    assert weights == sorted([0, 0, 0, 0, 0, 0.1, 0.25, 1, *[0.25, 0.5, 0.75, 1] * 2])


@pytest.mark.long
def test_control_study_ranks_controllers(tmp_path, monkeypatch):
    monkeypatch.setattr(crane_control, "CONTROLLERS", ("lqr",))
    output = rlkit.reproduce(
        crane_control.crane_control, quick=True, out=tmp_path, overrides={"steps": 1}
    )
    steps = {row["arm"]: row["mean"] for row in output.table if row["metric"] == "settling_steps"}
    assert 60 < steps["time-optimal bound"] < steps["crane-fast: lqr"] < 100
    assert steps["crane-robust: lqr"] < steps["crane-robust: lqr, not told"] < steps["crane-robust"]
    assert steps["crane-blind: lqr"] < steps["crane-blind"]


@pytest.mark.long
def test_ship_study_reports_imazu_pass_rates(cli):
    result = cli("reproduce", "ship", "--quick", "--seeds", 1, "--set", "steps=2000", "--json").json
    passed = {r["arm"]: r["mean"] for r in result["table"] if r["metric"] == "imazu_pass_rate"}
    assert (passed["vo"], passed["sbmpc"], passed["hold-course"], len(passed)) == (1, 1, 0, 6)
    hold_course = {r["metric"]: r["mean"] for r in result["table"] if r["arm"] == "hold-course"}
    assert hold_course["three_targets_collision_rate"] > hold_course["random_collision_rate"]
    assert len(pd.read_csv(Path(result["report"]).with_name("report") / "cases.csv")) == 22


def test_results_are_independent_of_workers_and_finished_runs_are_reused(tmp_path, request):
    arms = [
        Arm(name, "lake-q", SMALL | {"agent.epsilon": k / 10})
        for k, name in enumerate(SPECIAL_NAMES)
    ]

    def train_arms(directory, seeds, workers):
        with Lab.open(tmp_path / directory, "study", workers, None, progress=False) as lab:
            runs = lab.train(arms, seeds)
        return [
            (run.path / "episodes.csv").read_bytes() for name in SPECIAL_NAMES for run in runs[name]
        ]

    train_arms("parallel", seeds=1, workers=2)
    mtimes = get_result_mtimes(tmp_path / "parallel")
    request.getfixturevalue("inline_workers")
    assert train_arms("parallel", seeds=2, workers=1) == train_arms("serial", seeds=2, workers=1)
    assert len(mtimes) == len(SPECIAL_NAMES)
    assert mtimes.items() < get_result_mtimes(tmp_path / "parallel").items()


@pytest.mark.usefixtures("inline_workers")
def test_report_escapes_arm_names_and_study_rejects_invalid_options(tmp_path):
    arms = [
        Arm(name, "lake-q", SMALL | {"agent.epsilon": k / 10})
        for k, name in enumerate(SPECIAL_NAMES)
    ]
    study = make_study(arms, seeds=1)
    report = rlkit.reproduce(study, out=tmp_path / "study", workers=1).report
    assert set(SPECIAL_NAMES) <= set(ReportPage(report).texts)
    with pytest.raises(rlkit.InputError, match="differs between the study's arms"):
        rlkit.reproduce(study, out=tmp_path / "study", overrides={"agent.epsilon": 1})
    with pytest.raises(rlkit.InputError, match="never overwritten"):
        rlkit.reproduce(study, out=tmp_path)


def test_worker_has_no_thread_pool_and_collects_garbage_between_jobs(tmp_path, monkeypatch):
    for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS":
        monkeypatch.setenv(name, "2")
    with Lab.open(tmp_path, "worker", workers=1, ray=None) as lab:
        assert lab.compute(count_threads, {"only": {}}) == {"only": {"native": 0}}
        assert lab.compute(create_reference_cycle, {"first": {}, "second": {}})["second"] == {
            "found": 0
        }


STUDY_SCRIPT = """
import rlkit
from rlkit.experiments.study import Arm
from rlkit.reports.report import Report

def custom(lab):
    report, runs = Report("Custom"), lab.train([Arm(*arm) for arm in {arms}], lab.seeds)
    steps = {{name: {{"steps": [run.steps for run in runs[name]]}} for name in runs}}
    report.metrics("steps", "Training steps.", steps)
    return report

if __name__ == "__main__":
    rlkit.study_command(custom)
"""


def start_script(directory, arms, seeds=2, workers=2):
    (directory / "custom.py").write_text(STUDY_SCRIPT.format(arms=arms))
    return subprocess.Popen(
        [sys.executable, "custom.py", "--json", f"--seeds={seeds}", f"--workers={workers}"],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_study_reports_failed_runs_and_continues(tmp_path):
    env = {"id": "tests.support.custom_envs:CrashingEnv"}
    arms = [
        (how, "lake-q", {"steps": 500, "env": env | {"how": how}}) for how in ("raises", "dies")
    ]
    process = start_script(tmp_path, [*arms, ("fine", "lake-q", SMALL)], seeds=1, workers=1)
    out, err = process.communicate()
    result = json.loads(out)
    assert process.returncode == 1
    assert {row["arm"] for row in result["table"]} == {"fine"}
    reasons = {failure["run"]: failure["reason"] for failure in result["failed"]}
    assert len(reasons) == 2
    assert "ZeroDivisionError" in reasons["runs/raises/seed-0"]
    assert "died" in reasons["runs/dies/seed-0"]
    assert "runs/dies/seed-0" in err
    assert "runs/dies/seed-0" in ReportPage(tmp_path / result["report"]).texts


@pytest.mark.long
def test_interrupted_study_resumes_from_checkpoints(tmp_path):
    overrides = {"steps": 60_000, "eval_episodes": 2, "env.id": "FrozenLake-v1"}
    process = start_script(tmp_path, [("long", "lake-q", overrides)])
    while len(list(tmp_path.rglob("episodes.csv"))) < 2:
        assert process.poll() is None
        time.sleep(0.01)
    time.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    assert "Stopped" in process.communicate()[1]
    assert not get_result_mtimes(tmp_path)
    assert list(tmp_path.rglob("last.safetensors"))
    assert json.loads(start_script(tmp_path, [("long", "lake-q", overrides)]).communicate()[0])[
        "table"
    ]
    uninterrupted = rlkit.train(
        "lake-q", out=tmp_path / "uninterrupted", overrides=overrides, progress=False
    ).run
    resumed = tmp_path / "runs/custom-study/runs/long/seed-0"
    assert (resumed / "episodes.csv").read_bytes() == (uninterrupted / "episodes.csv").read_bytes()


def test_compare_groups_seeds_and_ignores_duplicates(cli, tmp_path):
    returns = {}
    for name, epsilon in ("greedy", 0), ("=1+1", 0.5):
        overrides = SMALL | {"agent.epsilon": epsilon, "env.map_name": "4x4", "eval_episodes": 50}
        runs = [
            rlkit.train("lake-q", seed=k, out=f"all/{name}-seed{k}", overrides=overrides)
            for k in range(4)
        ]
        returns[name] = sorted(run.evaluation.mean_return for run in runs)
    shutil.copytree("all/greedy-seed0", "all/greedy-seed0 copy")
    result = cli("compare", "all", "--json").json
    rows = {row["arm"]: row for row in result["table"] if row["metric"] == "mean_return"}
    assert rows.keys() == returns.keys()
    for name, values in returns.items():
        assert rows[name]["mean"] == pytest.approx(np.mean(values))
        assert rows[name]["iqm"] == pytest.approx(np.mean(values[1:3]))
    assert_report_complete(
        result["report"], ["arms", "scores", "differences"], ["seeds", "curves", "boxes"]
    )
    assert "no: a repeated seed" in ReportPage(Path(result["report"])).texts
    truncated = cli("compare", "all", "--set", "env.max_episode_steps=1", "--json").json["table"]
    assert {row["mean"] for row in truncated if row["metric"] == "mean_length"} == {1}
    assert "only affects training" in cli("compare", "all", "--set", "agent.gamma=1").err
    (tmp_path / "all/greedy-seed1/evaluation.json").unlink()
    assert "not finished" in cli("compare", "all").err
    assert "no such directory" in cli("compare", "nothing").err


TUNE = "tune", "lake-q", "--set", "steps=2700", "--set", "env.map_name=4x4", "--json"
TUNE += "--set", "env.is_slippery=true", "--set", "agent.rule=plain", "--set", "eval_episodes=30"
TUNE += "--finalists", 2, "--seeds", 2


@pytest.mark.long
def test_search_prunes_trials_and_resumes_after_interrupt(cli, monkeypatch):
    uninterrupted = cli(*TUNE, "--trials", 12, "--out", "uninterrupted").json
    trials = read_trials("uninterrupted")
    assert (uninterrupted["trials"], len({json.dumps(params) for params, *_ in trials})) == (12, 12)
    first_rung = sorted((-values[300], k) for k, (*_, values) in enumerate(trials[:9]))
    assert {k for k in range(9) if 900 in trials[k][2]} == {k for _, k in first_rung[:3]}
    assert uninterrupted["pruned"] == sum(state == "PRUNED" for _, state, _ in trials) >= 8

    fresh = pd.DataFrame(
        {"trial": int(path.parts[2][6:]), **json.loads(path.read_text())}
        for path in Path("uninterrupted/finalists").rglob("fresh.json")
    )
    scores = fresh.groupby("trial").mean_return.mean()
    assert uninterrupted["untuned_score"] < uninterrupted["score"] == pytest.approx(scores.max())
    best = Run(Path(cli("train", uninterrupted["best"], "--json").json["run"])).recipe
    winners = scores.index[np.isclose(scores, scores.max())]
    assert best["agent"]["gamma"] in [trials[number][0]["agent.gamma"] for number in winners]
    seeds = {
        part: {
            Run(path.parent).recipe["seed"]
            for path in Path("uninterrupted", part).rglob("run.json")
        }
        for part in ("trials", "finalists")
    }
    assert (seeds, best["seed"]) == ({"trials": {1000}, "finalists": {2000, 2001}}, 0)

    run, calls = Workers.run, iter(range(99))

    def run_then_interrupt(*arguments):
        reasons = run(*arguments)
        if next(calls) in (1, 5):
            raise KeyboardInterrupt
        return reasons

    monkeypatch.setattr(Workers, "run", run_then_interrupt)
    results = [cli(*TUNE, "--trials", 12, "--out", "stopped", "--workers", 1) for _ in range(3)]
    assert [result.status == 0 for result in results] == [False, False, True]
    assert read_trials("stopped") == trials
    assert results[2].json["settings"] == uninterrupted["settings"]


@pytest.mark.usefixtures("inline_workers")
def test_invalid_trial_does_not_stop_search(cli):
    search = "neurons=4..16:log", "agent.n_steps=[4, 64]", "agent.batch_size=[32, 256]"
    flags = [f"--search={each}" for each in search]
    flags += ["--set=steps=1024", "--set=eval_episodes=2", "--finalists=1", "--seeds=1"]
    flags += ["--trials=6", "--sampler=random", "--no-prune", "--workers=1", "--json"]
    result = cli("tune", "cartpole-ppo", *flags).json
    assert 0 < result["failed"] < 6
    assert "not exceed" in " ".join(ReportPage(Path(result["report"])).texts)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--search=agent.gama=0..1", "Did you mean 'agent.gamma'"),
        ("--search=agent.gamma=0..2", "less than or equal to 1"),
        ("--search=agent.gamma=0.5", "LOW..HIGH"),
        ("--search=agent.gamma=0..1:log", "log"),
        ("--search=seed=0..9", "must be equal in all trials"),
        ("--metric=sucess_rate", "Did you mean 'success_rate'"),
        ("--sampler=grid", "tpe, random"),
        ("--workers=0", "workers = 0"),
    ],
)
def test_invalid_search_arguments_exit_2_and_create_no_files(flag, cause, cli, tmp_path):
    status, _, message = cli("tune", "lake-q", "--trials", 3, flag)
    assert (status, cause in message) == (2, True), message
    assert not list(tmp_path.iterdir())
