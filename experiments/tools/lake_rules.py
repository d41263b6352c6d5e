"""`rlkit lake`: compare Q-learning rules over maps and seeds with the exact optimum."""

import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import batched
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import numpy as np

from rlkit.agents.tabular.episodic import QTables, UpdateRule
from rlkit.agents.tabular.settings import FailureRule, TabularSettings
from rlkit.agents.tabular.value_iteration import Optimum, run_value_iteration
from rlkit.arrays import Array, Floats
from rlkit.envs.lake.env import FrozenLake
from rlkit.envs.lake.settings import RANDOM_MAP
from rlkit.errors import InputError
from rlkit.files.atomic import check_directory_empty, create_directory_atomically
from rlkit.files.toml import parse_assignments
from rlkit.learner import get_learner_class
from rlkit.progress import show_progress
from rlkit.runner.loop.setup import build_learner
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runner.recipe.schema import Recipe
from rlkit.runner.rollout import run_episodes
from rlkit.runs.training_log import COLUMN

RULES: tuple[str, ...] = get_args(FailureRule)
MAX_TOTAL_EPISODES = 10**9
_EVALUATION_EPISODES = 20
# Seeds are trained in batches of about this many Q values and episode records.
_MAX_BATCH_VALUES = 2_000_000


@dataclass(frozen=True)
class RuleSummary:
    """A row of `rlkit lake`'s output.

    `success_rate` is the fraction of training episodes that reach the goal, averaged over seeds.
    `low_rate` and `high_rate` bound the central 95% of seeds. `final_*` are for the trained greedy
    policy, and `best_*` for the optimal policy.
    """

    map: str
    rule: str
    seeds: int
    success_rate: float
    low_rate: float
    high_rate: float
    final_success_rate: float
    best_success_rate: float
    final_return: float
    best_return: float


@dataclass(frozen=True)
class SeedResults:
    """Per-seed metrics, and the first seed's `q_values` of shape (cells, 4)."""

    training_success: Floats
    final_success: Floats
    final_return: Floats
    q_values: Floats


def compare_rules(
    maps: Sequence[str] = (),
    rules: Sequence[str] = (),
    *,
    seeds: int = 1000,
    episodes: int = 100,
    dqn_seeds: int = 0,
    out: str | PathLike[str] | None = None,
    overrides: Mapping[str, object] | None = None,
    progress: bool = True,
) -> list[RuleSummary]:
    """Train each of `rules` on each of `maps`, and summarize the seeds.

    A map is a name, a file, or generator settings such as "size=12,hole_density=0.2". `overrides`
    applies to the `lake-q` recipe. `out` is a directory for figures of the first seed.
    """
    if min(seeds, episodes) < 1 or seeds * episodes > MAX_TOTAL_EPISODES or episodes > 10**7:
        raise InputError(
            f"seeds = {seeds}, episodes = {episodes}: expected each to be at least 1, with at most "
            f"10,000,000 episodes per seed and {MAX_TOTAL_EPISODES:,} in total."
        )
    if dqn_seeds < 0:
        raise InputError(f"dqn_seeds = {dqn_seeds} is negative; expected at least 0.")
    arms = []
    for name in maps or [""]:
        map_overrides = {**(overrides or {}), **_parse_map_overrides(name)}
        recipes = {
            rule: load_recipe("lake-q", map_overrides | {"agent.rule": rule})
            for rule in rules or RULES
        }
        recipe = next(iter(recipes.values()))
        lake = recipe.env.make(1)
        if not (isinstance(lake, FrozenLake) and isinstance(recipe.agent, TabularSettings)):
            raise InputError("`rlkit lake` does not support overriding env.id or agent.algorithm.")
        if dqn_seeds:
            dqn_overrides = {"env": recipe.to_dict()["env"], "seed": recipe.seed}
            recipes["dqn"] = load_recipe("lake-dqn", dqn_overrides)
        label = name or Path(lake.settings.map_name).name
        assert lake.max_episode_steps
        optimum = run_value_iteration(lake.mdp, lake.max_episode_steps)
        arms += [(label, lake, optimum, rule, recipe) for rule, recipe in recipes.items()]
    if out is not None:
        check_directory_empty(Path(out))

    rows: list[RuleSummary] = []
    with (
        nullcontext() if out is None else create_directory_atomically(Path(out)) as directory,
        show_progress("Comparing", len(arms), "arms", progress) as advance,
    ):
        for name, lake, optimum, rule, recipe in arms:
            if rule == "dqn":
                results = _evaluate_dqn(recipe, dqn_seeds)
            else:
                results = evaluate_q_learning(lake, recipe, seeds, episodes)
            rows.append(_summarize_results(name, rule, results, optimum))
            if directory:
                from rlkit.envs.lake.plots import plot_q_values
                from rlkit.rendering.figures import save_figure

                stem = re.sub(r"[^\w.=-]+", "_", f"{len(rows)}-{Path(name).name}-{rule}")
                title = f"{name}: {rule}, seed {recipe.seed}"
                figure = plot_q_values(lake.cells, results.q_values, title)
                save_figure(figure, directory / f"{stem}.png")
            advance(len(rows), None, None)
    return rows


def _parse_map_overrides(name: str) -> dict[str, object]:
    if "=" in name and not Path(name).exists():
        settings = {"map_name": RANDOM_MAP, **parse_assignments(name.split(","))}
        return {f"env.{key}": value for key, value in settings.items()}
    return {"env.map_name": name} if name else {}


def evaluate_q_learning(
    lake: FrozenLake, recipe: Recipe, seed_count: int, episodes: int
) -> SeedResults:
    """Train a Q-table per seed for `episodes`, then evaluate its greedy policy."""
    assert isinstance(recipe.agent, TabularSettings)
    rule = UpdateRule.from_settings(recipe.agent, lake.max_episode_steps)
    greedy_rule = rule._replace(learning_rate=0.0, epsilon=0.0)
    batch_size = max(_MAX_BATCH_VALUES // (len(lake.mdp.origins) + 4 * episodes), 1)
    batch_means: list[list[Array]] = []
    for seeds in batched(range(recipe.seed, recipe.seed + seed_count), batch_size):
        tables = QTables(lake.mdp, recipe.agent.initial_value, seeds)
        training = tables.train(rule, episodes)
        final = tables.train(greedy_rule, _EVALUATION_EPISODES)
        if not batch_means:
            q_values = tables.tables[0].reshape(-1, 4).copy()
        columns = training["success"], final["success"], final["total_reward"]
        batch_means.append([column.mean(1) for column in columns])
    training_success, final_success, final_return = np.concatenate(batch_means, 1)
    return SeedResults(training_success, final_success, final_return, q_values)


def _evaluate_dqn(recipe: Recipe, seed_count: int) -> SeedResults:
    seed_means = []
    with get_learner_class(recipe.agent.algorithm).limit_threads(recipe.threads):
        for seed in range(recipe.seed, recipe.seed + seed_count):
            env = recipe.env.make(recipe.agent.env_count)
            learner: Any = build_learner(recipe.model_copy(update={"seed": seed}), env, {})
            learner.learn(recipe.steps)
            rows = (row for episodes in learner.pop_episodes() for row in episodes.rows)
            successes = [row[COLUMN.success] for row in rows]
            outcomes = run_episodes(env, learner.policy, range(10 * _EVALUATION_EPISODES))
            final = np.array([(outcome.success, outcome.episode_return) for outcome in outcomes])
            seed_means.append([np.mean(successes or 0), *final.mean(0)])
            if seed == recipe.seed:
                assert isinstance(env, FrozenLake)
                batches = np.array_split(np.arange(env.cells.size), env.cells.size // 256 + 1)
                q_values = np.concatenate([learner.policy.q_values(states) for states in batches])
    training_success, final_success, final_return = np.array(seed_means).T
    return SeedResults(training_success, final_success, final_return, q_values)


def _summarize_results(name: str, rule: str, results: SeedResults, optimum: Optimum) -> RuleSummary:
    low, high = np.percentile(results.training_success, [2.5, 97.5]).tolist()
    return RuleSummary(
        map=name,
        rule=rule,
        seeds=len(results.training_success),
        success_rate=float(results.training_success.mean()),
        low_rate=low,
        high_rate=high,
        final_success_rate=float(results.final_success.mean()),
        best_success_rate=optimum.success_rate,
        final_return=float(results.final_return.mean()),
        best_return=optimum.mean_return,
    )
