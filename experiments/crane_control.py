"""Learned crane policies, compared with classical controllers and a time-optimal bound."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import numpy as np

import rlkit
from rlkit.arrays import Array
from rlkit.envs.crane.planning import fewest_steps
from rlkit.episodes import Controller, average_metrics, average_outcomes
from rlkit.experiments.study import Arm, Lab
from rlkit.reports.plots import plot_learning_curves
from rlkit.reports.report import Report
from rlkit.runner.policy_loading import ActorSpec, RolloutContext, open_actor
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runner.rollout import run_episodes
from rlkit.runs.results import Run, collect_final_metrics
from rlkit.statistics import estimate_metric

CONTROLLERS = "pd", "lqr", "adaptive", "zv", "zvd", "mpc"
TASKS = {
    "crane-fast": "The default crane",
    "crane-robust": "Ropes of 3-30 m and loads of 200-10,000 kg, with noise, delay and gusts",
    "crane-slewing": "The slewing crane",
    "crane-blind": "The varied crane with slings and any delay, all unknown to the controller",
    "crane-20t": "An overhead crane with 20 t on slings, slow drives and tight tolerances",
}
# crane-blind uses the baselines that were tuned for it. Slings make the others slow to evaluate.
BASELINES = {"crane-blind": ("pd", "lqr", "adaptive"), "crane-20t": ("lqr",)}
METRICS = (
    *("success_rate", "mean_length", "held_rate", "settling_steps", "reversals", "hold_command"),
    "peak_sway_deg",
)
# A controller that does not know the rope length assumes the best of these.
ASSUMED_LENGTHS = 6, 9, 13, 18, 25
TUNING_SEED = 3_000_000


def crane_control(lab: Lab) -> Report:
    episodes = 40 if lab.quick else 1000
    size = {"eval_episodes": episodes} | ({"steps": 1_000_000} if lab.quick else {})
    arms = [Arm(name, name, size) for name in TASKS]
    runs = lab.train(arms, lab.seed_count(full=5, quick=1))

    envs = {name: lab.recipe(name, {})["env"] for name in TASKS}
    trials = {
        f"{task}: {name}{', not told' * (not knows_length)}": {
            "name": name,
            "env": envs[task],
            # With a wrong length, mpc replans at nearly every step, which is slow.
            "episodes": episodes // 10 if name == "mpc" and not knows_length else episodes,
            "knows_length": knows_length,
        }
        for task in TASKS
        for knows_length in ((True, False) if task == "crane-robust" else (True,))
        for name in BASELINES.get(task, CONTROLLERS)
    }
    results = lab.compute(evaluate_controller, trials)
    bounds = lab.compute(
        compute_bound, {"bound": {"env": envs["crane-fast"], "episodes": episodes}}
    )

    report = Report(
        "The crane: learning compared with classical control",
        f"Everything is evaluated on the same {episodes:,} starts, which no training or tuning "
        "used. Each controller keeps running for 20 s after its first success. The load is held if "
        "it stays within the tolerances for the last 10 s of those, and otherwise counts as 1,000 "
        "steps of settling. Every controller predicts across any delay with the linear model. "
        "With an unknown rope length, mpc runs only the first tenth of the starts.",
    )
    for task, title in TASKS.items():
        selected = {key: result for key, result in results.items() if key.startswith(f"{task}:")}
        table = {key: collect_final_metrics([result], METRICS) for key, result in selected.items()}
        if task in runs:
            table[task] = collect_final_metrics([run.evaluation for run in runs[task]], METRICS)
        if task == "crane-fast" and bounds:
            table["time-optimal bound"] = {
                metric: np.array([np.mean(bounds["bound"]["steps"])])
                for metric in ("mean_length", "settling_steps")
            }
        report.heading(title)
        caption = (
            "Means over the starts, and for a policy the IQM of its seeds. An episode that is not "
            f"held counts as {envs[task]['max_episode_steps']:,} settling steps."
        )
        report.metrics(task, caption, table, bounds=(0, math.inf))
        if assumed := [
            f"{key}: {result['assumed']} m" for key, result in selected.items() if result["assumed"]
        ]:
            report.text(f"The lengths that were assumed: {'; '.join(assumed)}.")
        if task in runs:
            curves = plot_learning_curves({task: runs[task]}, ["success", "length"])
            report.figure(f"{task}-curves", "Training episodes, exploration included.", curves)

    report.heading("Time")
    caption = "For one crane at a time, on the default task."
    report.table(
        "decisions", caption, tabulate_latencies(runs.get("crane-fast", []), envs["crane-fast"])
    )
    rows = [
        {
            "recipe": task,
            "steps": task_runs[0].steps,
            "seconds": estimate_metric("seconds", [r.seconds for r in task_runs]),
        }
        for task, task_runs in runs.items()
    ]
    report.table("training", "Training, on one core.", rows)
    if bounds:
        report.heading("Against the bound")
        caption = "Steps to succeed, less that start's bound. Below 0 is the linearisation's error."
        report.table(
            "margins", caption, tabulate_margins(np.array(bounds["bound"]["steps"]), results, runs)
        )
    return report


def evaluate_controller(
    name: str, env: dict[str, object], episodes: int, knows_length: bool
) -> dict[str, Any]:
    def evaluate_length(assumed: float | None, count: int, seed: int) -> dict[str, Any]:
        overrides = {"env": env} | ({"env.assumed_rope_length": assumed} if assumed else {})
        actor = ActorSpec(controller=name, env=str(env["id"]))
        with open_actor(actor, overrides, count, seed) as context:
            return evaluate_settling(context, range(seed, seed + count))

    def compute_tuning_cost(assumed: float) -> float:
        count = max(episodes // 25, min(episodes, 10))
        return float(evaluate_length(assumed, count, TUNING_SEED)["settling_steps"])

    assumed = None if knows_length else min(ASSUMED_LENGTHS, key=compute_tuning_cost)
    return {**evaluate_length(assumed, episodes, 0), "assumed": assumed}


def evaluate_settling(context: RolloutContext, seeds: range) -> dict[str, Any]:
    """Return the mean of each metric, and each episode's success flag and step count."""
    outcomes = list(run_episodes(context.env, context.actor, seeds, measure=True))
    limit = context.env.max_episode_steps
    steps = [outcome.length if outcome.success else limit for outcome in outcomes]
    episodes = {"steps": steps, "successes": [bool(outcome.success) for outcome in outcomes]}
    return {**average_outcomes(outcomes), **average_metrics(outcomes), **episodes}


def compute_bound(env: dict[str, object], episodes: int) -> dict[str, list[int]]:
    with closing(load_recipe({"env": env}).env.make(episodes)) as cranes:
        cranes.reset(cranes.all_ids, range(episodes))
        return {"steps": fewest_steps(cranes, cranes.all_ids)}


def tabulate_margins(
    bounds: Array, results: Mapping[str, Mapping[str, Any]], runs: Mapping[str, Sequence[Run]]
) -> list[dict[str, object]]:
    results = {key: result for key, result in results.items() if key.startswith("crane-fast:")}
    for run in runs.get("crane-fast", []):
        with open_actor(ActorSpec(run.path, trust=True), {}, len(bounds), 0) as context:
            name = f"crane-fast, seed {run.recipe['seed']}"
            results[name] = evaluate_settling(context, range(len(bounds)))
    rows: list[dict[str, object]] = []
    for name, result in results.items():
        margins, failure_count = result["steps"] - bounds, result["successes"].count(False)
        # A failed episode counts as the step limit, which makes the ratio a lower bound.
        ratio = float(np.mean(result["steps"]) / bounds.mean())
        rows.append(
            {
                "by": name,
                "mean over the bound's": f"at least {ratio:.3f}" if failure_count else ratio,
                "starts not reached": failure_count,
                "least margin": int(margins.min()),
                "starts below 0": int((margins < 0).sum()),
            }
        )
    return rows


def tabulate_latencies(runs: Sequence[Run], env: dict[str, object]) -> list[dict[str, object]]:
    actors = {
        name: open_actor(ActorSpec(controller=name, env=str(env["id"])), {"env": env}, 1, 0)
        for name in CONTROLLERS
    }
    if runs:
        actors["crane-fast"] = open_actor(ActorSpec(runs[0].path, trust=True), {}, 1, 0)
    rows = []
    for name, actor_context in actors.items():
        with actor_context as context:
            microseconds = 1e6 * np.array(measure_latencies(context))
        rows.append(
            {"by": name, "mean (us)": microseconds.mean(), "longest (us)": microseconds.max()}
        )
    return rows


def measure_latencies(context: RolloutContext) -> list[float]:
    """Return the seconds that each decision of ten episodes takes, after a warm-up episode."""
    method = "act" if isinstance(context.actor, Controller) else "predict"
    decide, seconds = getattr(context.actor, method), []

    def decide_timed(*arguments: object, **keywords: object) -> object:
        started = time.perf_counter()
        decision = decide(*arguments, **keywords)
        seconds.append(time.perf_counter() - started)
        return decision

    list(run_episodes(context.env, context.actor, [10]))
    timed_actor: Any = SimpleNamespace(**{method: decide_timed})
    list(run_episodes(context.env, timed_actor, range(10)))
    return seconds


if __name__ == "__main__":
    rlkit.study_command(crane_control)
