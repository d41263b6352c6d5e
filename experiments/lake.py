"""The FrozenLake study: three Q-learning update rules, and the variance of single runs."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure

import rlkit
from rlkit.arrays import Floats
from rlkit.envs.lake.env import FrozenLake
from rlkit.experiments.study import Lab
from rlkit.experiments.tools.lake_rules import evaluate_q_learning
from rlkit.reports.plots import COLORS, create_subplots
from rlkit.reports.report import Report
from rlkit.runner.recipe.loading import load_recipe
from rlkit.statistics import compute_central_range, get_single_run_verdict, lead

PUBLISHED = {"plain": 0.0, "hole-penalty": 0.5, "neighbour-punishment": 0.85}
EPISODES = 100
# The study states no step limit. The recipe uses 200, as Gymnasium does for this map.
OTHER_LIMITS = {"limit_100": 100, "limit_400": 400, "no_limit": 1_000_000}


def lake(lab: Lab) -> Report:
    seeds = lab.seed_count(full=1000, quick=100)
    arms = {
        rule: {"recipe": lab.recipe("lake-q", {"agent.rule": rule}), "seeds": seeds}
        for rule in PUBLISHED
    }
    results = lab.compute(compute_success_rates, arms)
    rates = {rule: np.array(result["success_rate"]) for rule, result in results.items()}

    report = Report(
        "FrozenLake: three Q-learning update rules",
        f"Each seed trains for {EPISODES} episodes on the 8x8 map. Its score is the fraction that "
        "reach the goal. The study reports one run per rule, and no step limit.",
        reproduces=True,
    )
    add_claims(report, rates)
    report.heading("The published runs among the seeds")
    rows = []
    for rule, values in rates.items():
        published, spread = PUBLISHED[rule], compute_central_range(values)
        rows.append(
            {"rule": rule, "published": published, "mean": float(values.mean())}
            | {"median (central 95% of seeds)": spread}
            | {
                "fraction of seeds below the published run": float(
                    (values < published - 1e-9).mean()
                )
            }
        )
    report.table("published", "Each published score, compared with the seeds.", rows)
    if rates:
        caption = "Every seed's score, with the central 95% shaded."
        report.figure("seeds", caption, plot_histograms(rates))

    report.heading("The step limit")
    caption = 'At the recipe\'s step limit, and at others. "No limit" is 1,000,000 steps.'
    report.metrics("scores", caption, results)
    return report


def add_claims(report: Report, rates: Mapping[str, Floats]) -> None:
    """Test each published score against the per-seed `rates`, and the ranking of the rules."""
    for rule, values in rates.items():
        published, mean = PUBLISHED[rule], round(float(values.mean()), 6)
        verdict = get_single_run_verdict(published, values)
        report.claim(f"{rule} scores {published:.0%}", published, mean, verdict)
    for worse, better in pairwise(rates):
        margin = {"lead in success rate": lead([rates[better]], [rates[worse]])}
        report.claim_above_zero(f"{better} beats {worse}", "higher", margin)


def compute_success_rates(recipe: Mapping[str, object], seeds: int) -> dict[str, list[float]]:
    rates = {}
    limits = {f"success_rate_{name}": limit for name, limit in OTHER_LIMITS.items()}
    for metric, limit in {"success_rate": None, **limits}.items():
        variant = load_recipe(recipe, {"env.max_episode_steps": limit} if limit else {})
        env = variant.env.make(1)
        assert isinstance(env, FrozenLake)
        rates[metric] = evaluate_q_learning(env, variant, seeds, EPISODES).training_success.tolist()
    return rates


def plot_histograms(rates: Mapping[str, Floats]) -> Figure:
    figure, grid = create_subplots(1, len(rates), (11, 3.2))
    for axes, color, (rule, values) in zip(grid, COLORS[1:], rates.items(), strict=False):
        _, low, high = compute_central_range(values)
        axes.axvspan(low - 0.005, high + 0.005, color=color, alpha=0.15, linewidth=0)
        axes.hist(values, np.arange(-0.5, EPISODES + 1) / EPISODES, color=color)  # type: ignore[arg-type]
        axes.axvline(PUBLISHED[rule], color="black", linestyle="--", label="published run")
        axes.set(title=rule, xlabel="success rate", ylabel="seeds", xlim=(-0.05, 1))
    grid[0].legend(frameon=False)
    return figure


if __name__ == "__main__":
    rlkit.study_command(lake)
