"""An arm that never reaches the success threshold must not appear sample-efficient."""

import csv
import json
import math
import shutil

import numpy as np
import pytest

import rlkit
from rlkit.experiments.comparing import add_comparison
from rlkit.reports.plots import plot_seed_metrics
from rlkit.reports.report import Report
from rlkit.reports.tables import format_cell
from rlkit.statistics import CensoredSample, difference, estimate, get_margin_verdict, iqm, lead
from tests.support.reports import ReportPage

METRIC, COLUMN = "steps_to_90_percent", "steps to 90 percent"
NEVER = "not reached (0 of 3 seeds)"
PARTIAL = "at least 2,180 (2 of 3 seeds reached)"
# For each arm: the step budget, and for each seed the step after which all episodes succeed.
ARMS = {
    "solved": (4000, [1000, 1100, 1200]),
    "partial": (4000, [1000, 1180, math.inf]),
    "unsolved": (400, [math.inf] * 3),
}


def write_episodes(run_directory, steps, first_success_after):
    rows = [f"{step},1,{step},1,{int(step > first_success_after)}" for step in range(1, steps + 1)]
    text = "\n".join(["step,length,return,terminated,success", *rows])
    (run_directory / "episodes.csv").write_text(text)


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    """Return finished runs of `ARMS`, whose episode tables are replaced by known values."""
    directory = tmp_path_factory.mktemp("runs")
    for index, (arm, (steps, thresholds)) in enumerate(ARMS.items()):
        overrides = {"steps": steps, "eval_episodes": 1, "agent.epsilon": index / 10}
        for seed, threshold in enumerate(thresholds):
            output_directory = directory / arm / f"seed-{seed}"
            rlkit.train("lake-q", seed=seed, out=output_directory, overrides=overrides)
            write_episodes(output_directory, steps, threshold)
    return directory


def read_column(path):
    return [row[COLUMN] for row in csv.DictReader(path.read_text().splitlines())]


def test_compare_marks_censored_arms_in_every_format(runs_directory, cli, tmp_path):
    status, stdout, _ = cli("compare", *(runs_directory / arm for arm in ARMS), "--out", "out")
    assert status == 0
    lines = [" ".join(line.split()) for line in stdout.splitlines() if METRIC in line]
    assert lines[0].startswith(f"solved {METRIC} 1,280 1,280 ")
    assert lines[1:] == [
        f"partial {METRIC} - - - - {PARTIAL}",
        f"unsolved {METRIC} - - - - {NEVER}",
    ]

    assets, page_texts = tmp_path / "out/report", ReportPage(tmp_path / "out/report.html").texts
    assert "1,180; 1,360; not reached" in page_texts
    assert read_column(assets / "scores-by-seed.csv")[4:] == ["1360.0", *["not reached"] * 4]
    differences = [
        "at least 900.0 (2 of 3 vs 3 of 3 seeds reached)",
        "not reached (0 of 3 vs 3 of 3 seeds)",
    ]
    for name, cells in ("scores", [PARTIAL, NEVER]), ("differences", differences):
        assert read_column(assets / f"{name}.csv")[-2:] == cells
        for cell in cells:
            assert cell in page_texts
            assert f"| {cell} |\n" in (assets / f"{name}.md").read_text()
            assert rf"& {cell} \\" in (assets / f"{name}.tex").read_text()

    table = json.loads((assets / "results.json").read_text())["table"]
    solved, partial, unsolved = (row for row in table if row["metric"] == METRIC)
    common = dict.fromkeys(("mean", "iqm", "low", "high")) | {"metric": METRIC, "seeds": 3}
    assert solved["iqm"] == 1280
    assert partial == common | {
        "arm": "partial", "censored": PARTIAL, "lower_bound": 2180, "seeds_reached": 2
    }  # fmt: skip
    assert unsolved == common | {
        "arm": "unsolved", "censored": NEVER, "lower_bound": None, "seeds_reached": 0
    }  # fmt: skip
    assert (assets / "results.csv").read_text().endswith(f"unsolved,{METRIC},,,,,{NEVER},,0,3\n")


def test_study_claims_and_figure_use_censored_metrics(runs_directory, tmp_path):
    arms = {arm: [*map(rlkit.Run, sorted((runs_directory / arm).iterdir()))] for arm in ARMS}
    metrics = add_comparison(Report("Comparison"), arms)
    solved, unsolved = metrics["solved"][METRIC], metrics["unsolved"][METRIC]
    assert np.isnan(np.mean(unsolved))
    report = Report("Claims")
    report.claim_above_zero("Faster", "fewer", {"steps saved": lead([solved], [unsolved])})
    report.claim("Fast", 100, estimate(iqm, unsolved), "inconclusive")
    assert [(claim["measured"], claim["verdict"]) for claim in report.write(tmp_path).claims] == [
        ("steps saved: not reached (3 of 3 vs 0 of 3 seeds)", "inconclusive"),
        (NEVER, "inconclusive"),
    ]

    (axes,) = plot_seed_metrics(metrics, [METRIC]).axes
    assert [text.get_text() for text in axes.texts] == [PARTIAL, NEVER]
    points = np.concatenate([line.get_xydata() for line in axes.lines])
    assert points[(points[:, 1] > 0) & np.isfinite(points[:, 0])].tolist() == [[1180, 1], [1360, 1]]


SOLVED = [1000.0, 1010.0, 1020.0]
SHORT_BUDGET = CensoredSample(np.full(3, 100.0), np.zeros(3, bool))
LONG_BUDGET = CensoredSample(np.full(3, 9010.0), np.zeros(3, bool))
MIXED = CensoredSample(np.array([8000.0, 8030, 9000]), np.array([True, True, False]))


@pytest.mark.parametrize(
    ("first", "second", "text", "verdict"),
    [
        (SHORT_BUDGET, SOLVED, "not reached (0 of 3 vs 3 of 3 seeds)", "inconclusive"),
        (SOLVED, SHORT_BUDGET, "not reached (3 of 3 vs 0 of 3 seeds)", "inconclusive"),
        (LONG_BUDGET, SOLVED, "not reached (0 of 3 vs 3 of 3 seeds); at least 8,000", "reproduced"),
        (SOLVED, MIXED, "at most -7,333 (3 of 3 vs 2 of 3 seeds reached)", "not reproduced"),
        (MIXED, 343.0, "at least 8,000 (2 of 3 seeds reached)", "reproduced"),
        (LONG_BUDGET, SHORT_BUDGET, "not reached (0 of 3 vs 0 of 3 seeds)", "inconclusive"),
        (MIXED, MIXED, "not reached by all seeds (2 of 3 vs 2 of 3 seeds reached)", "inconclusive"),
    ],
)
def test_censored_difference_is_a_one_sided_bound(first, second, text, verdict):
    for margin in estimate(difference, first, second), lead([first], [second]):
        assert math.isnan(margin.value)
        assert (format_cell(margin), get_margin_verdict(margin)) == (text, verdict)


def test_censoring_survives_threshold_and_custom_statistic():
    margin = estimate(iqm, MIXED).subtract(343).clip(0, math.inf)
    assert format_cell(margin) == "at least 8,000 (2 of 3 seeds reached)"
    assert get_margin_verdict(estimate(iqm, SHORT_BUDGET).subtract(1000)) == "inconclusive"
    negated_mean = estimate(lambda arm: -arm.mean(-1), MIXED)
    assert negated_mean[1:] == (-math.inf, math.inf)


@pytest.mark.parametrize(("threshold", "expected"), [(1000, 1180), (5, 50), (0, 1), (3900, None)])
def test_steps_to_success_also_resolves_the_first_window(
    threshold, expected, runs_directory, tmp_path
):
    directory = shutil.copytree(runs_directory / "solved/seed-0", tmp_path / "run")
    write_episodes(directory, 4000, threshold)
    assert rlkit.Run(directory).find_steps_to_success(0.9) == expected


def test_moving_average_falls_back_to_last_episode(runs_directory):
    run = rlkit.Run(runs_directory / "solved/seed-0")
    means = run.compute_moving_average("return", np.array([0, 100, 4000, 9999]), 10)
    np.testing.assert_array_equal(means, [np.nan, 95.5, 3995.5, 4000])


def test_tune_does_not_select_the_fastest_failure(cli, tmp_path):
    # With a step limit of 1, all episodes are shorter than the 3 steps to the goal, and fail.
    flags = "--search=env.max_episode_steps=[1, 50]", '--set=env.desc=["SFFG"]', "--set=steps=500"
    flags += "--set=agent.gamma=0.9", "--set=eval_episodes=1", "--metric=mean_length", "--minimize"
    flags += "--trials=2", "--sampler=random", "--no-prune", "--seeds=1", "--set=seed=1"
    result = cli("tune", "lake-q", *flags, "--workers=1", "--out=out", "--json").json
    assert (result["score"], result["success_rate"]) == (3, 1)
    rows = csv.DictReader((tmp_path / "out/report/finalists.csv").read_text().splitlines())
    columns = "env.max_episode_steps", "after steps", "on fresh seeds", "success rate"
    assert {tuple(row[column] for column in columns) for row in rows} == {
        ("50", "500", "3.0", "1.0"),
        ("1", "500", "201.0", "0.0"),
        ("", "", "3.0", "1.0"),
    }


def test_tune_ranks_unreached_metric_last(tmp_path):
    overrides = {"steps": 500, "eval_episodes": 1, "agent.gamma": 0.9, "seed": 1}
    overrides["env"] = {"id": "tests.support.reports:TimedLake", "desc": ["SFFG"]}
    options = {"metric": "steps_to_goal", "minimize": True, "sampler": "random", "prune": False}
    search = {"env.max_episode_steps": [1, 50]}
    result = rlkit.tune(
        "lake-q", 2, search=search, overrides=overrides, seeds=1, workers=1, out=tmp_path, **options
    )
    assert (result.score, result.failed) == (3, 0)
    finalists = (tmp_path / "report/finalists.md").read_text()
    assert "| 1 | 1 | not reached | 500 | not reached by 1 of 1 seeds | 0.000 |" in finalists
    assert "| 1 | 1 | complete | not reached |" in (tmp_path / "report/trials.md").read_text()
