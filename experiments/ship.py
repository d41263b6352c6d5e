"""The ship study: DQN selects when and to which side to avoid, compared with other methods."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import rlkit
from rlkit.arrays import Floats
from rlkit.experiments.study import Arm, Lab
from rlkit.reports.plots import plot_learning_curves
from rlkit.reports.report import Report
from rlkit.reports.tables import format_cell
from rlkit.runner.evaluate import evaluate_scenarios, get_scenario_source
from rlkit.runner.policy_loading import ActorSpec, open_actor
from rlkit.runner.rollout import run_episodes
from rlkit.runs.results import Run, collect_final_metrics
from rlkit.statistics import estimate, estimate_metric, get_margin_verdict, iqm, lead

RULES = {"DQN, COLREGs rules": "ship-dqn", "DQN, study rules": "ship-study"}
RECIPES = RULES | {"PPO at the helm": "ship-helm"}
# For each controller, a recipe that selects its environment.
CONTROLLERS = {"vo": "ship-dqn", "sbmpc": "ship-helm", "hold-course": "ship-dqn"}
METRICS = "pass_rate", "collision_rate", "seamanship", "mean_detour_nm", "mean_extra_time_s"
TARGET_COUNTS = {"random": 1, "three_targets": 3, "five_targets": 5, "eight_targets": 8}
OVERRIDES = {n: {"env.min_targets": n, "env.max_targets": n} for n in TARGET_COUNTS.values()}
TESTS = {"imazu": "The 22 Imazu cases."} | {
    test: f"Unseen random encounters with {count} target{'s' * (count > 1)}."
    for test, count in TARGET_COUNTS.items()
}
# A run needs at least one step. This ends it before its first update.
UNTRAINED = {"steps": 1, "eval_episodes": 1}
STUDY_EPISODES, STUDY_HOURS = 50_000, 80


def ship(lab: Lab) -> Report:
    budget = {"steps": 1_000_000} if lab.quick else {}
    episodes = 100 if lab.quick else 1000
    evaluations: dict[str, dict[str, object]] = {
        "imazu": {"scenarios": ["imazu"]},
        **{t: {"episodes": episodes, "overrides": OVERRIDES[n]} for t, n in TARGET_COUNTS.items()},
    }
    arms = [Arm(name, recipe, budget, evaluations) for name, recipe in RECIPES.items()]
    # Holding course always collides, so even an untrained network that always avoids beats it.
    imazu_only = {"imazu": evaluations["imazu"]}
    controls = {
        name: Arm(f"{name}, untrained", recipe, budget, imazu_only, UNTRAINED)
        for name, recipe in RULES.items()
    }
    finished = lab.train([*arms, *controls.values()], lab.seed_count(full=5, quick=2))
    runs = {name: finished[name] for name in RECIPES if name in finished}
    untrained = {
        name: collect_final_metrics([run.scores("imazu") for run in finished[arm.name]], METRICS)
        for name, arm in controls.items()
        if arm.name in finished
    }
    baselines = lab.train(
        [Arm(n, recipe, scorings=evaluations, controller=n) for n, recipe in CONTROLLERS.items()], 1
    )
    # The scores of every seed, by method and test.
    scores = {
        name: {test: [run.scores(test) for run in arm_runs] for test in evaluations}
        for name, arm_runs in (runs | baselines).items()
    }

    report = Report(
        "Ship encounters: DQN with velocity obstacles",
        "The study's rules are its literal state and reward, under which a stand-on ship does "
        "best to collide. The COLREGs rules let it act, and add what it takes to keep 0.5 NM. "
        "A case passes when the ship arrives, breaks no rule and keeps that distance. Training "
        "samples the Imazu cases with their angles varied, and the COLREGs recipe was tuned with "
        "them in view, so the random encounters are the fairer test. The study's rules were not "
        "tuned. None of the study's own scores survives. PPO at the helm is not the study's: it "
        "orders course and speed itself, sees no planner's answer, and never trains on Imazu.",
        reproduces=True,
    )
    report.heading("Scores")
    for test, caption in TESTS.items():
        by_arm = {
            name: {f"{test}_{m}": v for m, v in collect_final_metrics(each[test], METRICS).items()}
            for name, each in scores.items()
        }
        report.metrics(test, caption + " Controllers are deterministic.", by_arm)
    actors = [ActorSpec(arm_runs[0].path, trust=True) for arm_runs in runs.values()]
    actors += [ActorSpec(controller="vo", env="ship"), ActorSpec(controller="sbmpc", env="helm")]
    caption = "Starts that neither controller nor any first seed passed. No more can be impassable."
    rows = [{"targets": n, "starts": count_failures(actors, n, episodes)} for n in OVERRIDES]
    report.table("impassable", caption, rows)
    by_arm = {n: {f"untrained_{m}": v for m, v in each.items()} for n, each in untrained.items()}
    report.metrics("untrained", "The Imazu cases, steered by each network before training.", by_arm)
    imazu = {name: collect_final_metrics(each["imazu"], METRICS) for name, each in scores.items()}
    add_claims(report, imazu, untrained)
    report.text(
        "The study's reward does not penalize a stand-on ship for a collision, or any ship "
        "for passing within 0.5 NM until their blocking areas overlap. The table of cases shows "
        "the effect."
    )

    report.heading("Learning and time")
    for name, arm_runs in runs.items():
        caption = f"{name}: training episodes, exploration included."
        curves = plot_learning_curves({name: arm_runs}, ["success", "return", "length"])
        report.figure(f"curves-{RECIPES[name]}", caption, curves)
    report.table("time", "One run on one core, compared with the study's.", build_time_rows(runs))

    report.heading("The 22 cases")
    caption = "Runs that passed, and the closest approach of any in nautical miles."
    report.table("cases", caption, build_case_rows(scores))
    for name, (first, *_) in runs.items():
        with open_actor(ActorSpec(first.path, trust=True), {}, episodes=22, seed=0) as rollout:
            cases = get_scenario_source(rollout.env).read_scenarios(["imazu"], {})
            recorded = evaluate_scenarios(rollout, cases, None, False)[1]
            figure = rollout.env.renderer.plot_episode_grid(recorded)
        report.figure(f"sheet-{RECIPES[name]}", f"{name}, seed {first.recipe['seed']}.", figure)
    return report


def count_failures(actors: Sequence[ActorSpec], target_count: int, episodes: int) -> int:
    """Count the random scenarios that every one of `actors` fails."""
    seeds = list(range(episodes))
    for actor in reversed(actors):
        with open_actor(actor, OVERRIDES[target_count], max(len(seeds), 1), 0) as rollout:
            outcomes = run_episodes(rollout.env, rollout.actor, seeds, record=True)
            passed = [each.episode and each.episode.verdict.passed for each in outcomes]
        seeds = [seed for seed, has_passed in zip(seeds, passed, strict=True) if not has_passed]
    return len(seeds)


def add_claims(
    report: Report,
    imazu: Mapping[str, Mapping[str, Floats]],
    untrained: Mapping[str, Mapping[str, Floats]],
) -> None:
    """Add the claims from per-seed Imazu metrics: `imazu` by method, `untrained` by rule set."""
    for name in (name for name in RULES if name in imazu):
        collided, passed = imazu[name]["collision_rate"], imazu[name]["pass_rate"]
        claim = f"The agent learns to avoid collisions in the Imazu cases: {name}"
        if "hold-course" in imazu and name in untrained:
            holding, initial = imazu["hold-course"]["collision_rate"], untrained[name]["pass_rate"]
            margins = {
                "share of cases with no collision, over holding course": lead(
                    list(holding), [collided]
                ),
                "share of cases passed, over the untrained network": lead([passed], [initial]),
            }
            clipped = {label: margin.clip(-1, 1) for label, margin in margins.items()}
            report.claim_above_zero(claim, "no figure survives", clipped)
        else:
            report.claim(claim, "no figure survives", "A control did not finish", "inconclusive")

        # One good seed is not enough: the IQM's entire confidence interval must round to 22.
        counts = (22 * passed).round()
        cases = estimate(iqm, counts).clip(0, 22)
        report.claim(
            f"The agent passes all 22 cases at 0.5 NM (Sawada, Sato and Majima, 2021): {name}",
            22,
            f"{format_cell(cases)}; {(counts == 22).sum()} of {len(counts)} seeds pass all",
            get_margin_verdict(cases.subtract(21.5)),
        )


def build_time_rows(runs: Mapping[str, Sequence[Run]]) -> list[dict[str, object]]:
    scaled_label = f"seconds for {STUDY_EPISODES:,} episodes, at that rate"
    rows: list[dict[str, object]] = []
    for name, arm_runs in runs.items():
        episodes = np.array([len(run.episodes["step"]) for run in arm_runs]).clip(1)
        seconds = np.array([run.seconds for run in arm_runs])
        columns = {
            "episodes": episodes,
            "seconds": seconds,
            scaled_label: seconds / episodes * STUDY_EPISODES,
        }
        rows.append({"arm": name, **{k: estimate_metric(k, v) for k, v in columns.items()}})
    published = dict.fromkeys(("seconds", scaled_label), STUDY_HOURS * 3600)
    return [*rows, {"arm": "The study", "episodes": STUDY_EPISODES, **published}]


def build_case_rows(scores: Mapping[str, Mapping[str, Sequence[Any]]]) -> list[dict[str, object]]:
    rows: dict[str, dict[str, object]] = {}
    for name, tests in scores.items():
        for cases in zip(*(each["cases"] for each in tests["imazu"]), strict=True):
            case, closest = cases[0]["name"], min(each["min_distance_nm"] for each in cases)
            row = rows.setdefault(case, {"case": case, "roles": " ".join(cases[0]["roles"])})
            row[name] = f"{sum(each['passed'] for each in cases)} of {len(cases)}, {closest:.2f}"
    return list(rows.values())


if __name__ == "__main__":
    rlkit.study_command(ship)
