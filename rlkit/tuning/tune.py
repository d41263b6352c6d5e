"""`rlkit.tune`: run a hyperparameter search, and write its report and best recipe."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import tomli_w
from matplotlib.figure import Figure
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from rlkit.batched.action_selection import RandomController
from rlkit.errors import InputError, NumericalError, format_suggestion
from rlkit.files.atomic import DEFAULT_RUNS_DIRECTORY, write_bytes
from rlkit.registry import DEFAULT_STEP_LIMIT
from rlkit.reports.plots import COLORS, create_subplots, escape_label
from rlkit.reports.report import Report
from rlkit.reports.tables import NOT_REACHED
from rlkit.runner.metrics import evaluate_actor
from rlkit.runner.recipe.loading import RecipeSource, load_recipe
from rlkit.runner.recipe.schema import Recipe
from rlkit.runs.episode_table import EPISODES_FILE
from rlkit.runs.fingerprint import compute_fingerprint, get_arm_settings
from rlkit.runs.results import collect_final_metrics
from rlkit.statistics import estimate_metric, iqm
from rlkit.tuning.search import SAMPLERS, UNTUNED, Metrics, Objective, Search
from rlkit.tuning.search_space import decode_params, get_default_ranges, parse_search_space
from rlkit.workers.workspace import MAX_RUNS, Workspace, compute_short_hash


@dataclass(frozen=True)
class TuningResult:
    """The outcome of a search.

    `score` and `success_rate` are the best recipe's IQMs on held-out seeds, and `untuned_score` is
    the input recipe's. Each is None if a seed has no value. `settings` is empty if the input recipe
    is best. `episodes` counts the training episodes of all runs.
    """

    trials: int
    pruned: int
    failed: int
    episodes: int
    best: Path
    score: float | None
    untuned_score: float | None
    success_rate: float | None
    settings: dict[str, object]
    report: Path


def tune(
    recipe: RecipeSource,
    trials: int,
    *,
    search: Mapping[str, object] | None = None,
    sampler: str = "tpe",
    prune: bool = True,
    metric: str = "mean_return",
    minimize: bool = False,
    finalists: int = 3,
    seeds: int = 3,
    workers: int | None = None,
    ray: str | None = None,
    out: str | PathLike[str] | None = None,
    overrides: Mapping[str, object] | None = None,
    trust: bool = False,
    progress: bool = True,
) -> TuningResult:
    """Search a recipe's fields, and write the recipe that is best on held-out seeds.

    Args:
        recipe: A name from `rlkit list`, a TOML file, or a dict of the same shape.
        trials: The total number of trials, including those already in `out`.
        search: "LOW..HIGH", "LOW..HIGH:log" or a list of choices, by dotted key. Defaults to the
            algorithm's search ranges.
        sampler: "tpe" or "random".
        prune: Whether to keep only the top third of the trials at 1/9 and 1/3 of the steps.
        metric: The `rlkit.evaluate` metric that ranks the trials.
        minimize: Whether to minimize `metric`. For "mean_length", each unsuccessful episode is
            then penalized by the step limit.
        finalists: The number of top trials to retrain.
        seeds: The number of held-out seeds per finalist.
        workers: The number of parallel runs. Defaults to the number of cores.
        ray: The address of a Ray cluster to submit the runs to.
        out: A new directory, or the directory of a search to resume. Defaults to one in `runs/`.
        overrides: Recipe overrides by dotted key, as for `--set`.
        trust: Whether to import the modules named by a recipe file in a run directory.
        progress: Whether to show messages and a progress bar on stderr.
    """
    if min(trials, finalists, seeds) < 1 or max(trials, finalists * seeds) > MAX_RUNS:
        raise InputError(
            f"trials = {trials}, finalists = {finalists}, seeds = {seeds}: expected each to be at "
            f"least 1, and trials and finalists * seeds to be at most {MAX_RUNS:,}."
        )
    if sampler not in SAMPLERS:
        raise InputError(f"Unknown sampler '{sampler}'. {format_suggestion(sampler, SAMPLERS)}")
    base_recipe = load_recipe(recipe, overrides, trust)
    config = base_recipe.to_dict()
    ranges = dict(search or get_default_ranges(base_recipe, overrides or {}))
    space = parse_search_space(ranges, config)
    objective = _make_objective(metric, minimize, base_recipe)
    name = "recipe" if isinstance(recipe, Mapping) else Path(recipe).stem
    options = {"sampler": sampler, "prune": prune, "metric": str(objective), "minimize": minimize}
    digest = compute_short_hash(
        repr({"the recipe": config, "the search": {"search": ranges, **options}})
    )
    directory = DEFAULT_RUNS_DIRECTORY / f"{name}-search-{digest}" if out is None else Path(out)

    start_time = time.perf_counter()
    with Workspace.open(directory, "search", workers, ray, progress=progress) as workspace:
        fingerprint = compute_fingerprint(config)
        identity = get_arm_settings(config) | fingerprint | options
        identity |= {"seed": config["seed"], "search": repr(ranges)}
        search_directory = workspace.find_or_create_directory("The search", identity, directory)
        tuner = Search(
            workspace, search_directory, fingerprint, config, space, objective, sampler, prune
        )
        tuner.run_trials(trials)
        evaluations = tuner.run_finalists(finalists, seeds)
        all_trials = tuner.study.trials
        failures = {
            f"trial {trial.number}": trial.user_attrs["reason"]
            for trial in all_trials
            if trial.state == TrialState.FAIL
        }
        failures |= {run: error for run, error in workspace.failed.items() if "trials/" not in run}
        if not evaluations.keys() - {UNTUNED}:
            raise NumericalError(f"No trial finished on all seeds. {next(iter(failures.values()))}")

        values = {k: iqm([*map(objective.compute_value, v)]) for k, v in evaluations.items()}
        best_number = (min if minimize else max)(values, key=values.__getitem__)
        best_params = {} if best_number == UNTUNED else all_trials[best_number].params
        label = "the untuned recipe" if best_number == UNTUNED else f"trial {best_number}"
        best_recipe = tuner.make_recipe(best_params) | {"description": f"{name}, tuned: {label}"}
        # `directory` has the result of the latest search. Each search also keeps its own.
        for parent in directory, search_directory / "finalists":
            write_bytes(parent / "best.toml", tomli_w.dumps(best_recipe).encode())

        episode_count = sum(
            max(path.read_bytes().count(b"\n") - 1, 0)
            for subdirectory in ("trials", "finalists", "untuned")
            for path in (search_directory / subdirectory).rglob(EPISODES_FILE)
        )
        pruned_count = sum(trial.state == TrialState.PRUNED for trial in all_trials)
        report = Report(
            f"Search: {name}",
            f"{len(all_trials)} trials from the {sampler} sampler, of which {pruned_count} were "
            f"pruned. Training took {episode_count:,} episodes, including the finalists. On "
            f"held-out seeds, {label} has the best {objective}. Its recipe is best.toml.",
        )
        _add_trial_tables(report, tuner, evaluations)
        timing = workspace.describe_timing(time.perf_counter() - start_time)
        report_path = report.write(directory, failures, method=timing).report

    def get_iqm(number: int, name: str) -> float | None:
        samples = collect_final_metrics(evaluations.get(number, [{}]), [name])
        return float(iqm(samples[name])) if samples else None

    return TuningResult(
        trials=len(all_trials),
        pruned=pruned_count,
        failed=len(failures),
        episodes=episode_count,
        best=directory / "best.toml",
        score=get_iqm(best_number, metric),
        untuned_score=get_iqm(UNTUNED, metric),
        success_rate=get_iqm(best_number, "success_rate"),
        settings=decode_params(best_params, space),
        report=report_path,
    )


def _make_objective(metric: str, minimize: bool, recipe: Recipe) -> Objective:
    """Validate `metric` on one short random episode, before any training starts."""
    config = recipe.to_dict()
    with closing(load_recipe(config, {"env.max_episode_steps": 50}).env.make(1)) as env:
        metrics = evaluate_actor(env, RandomController(env), range(1)).metrics()
    names = [name for name in metrics if name != "episodes"]
    if metric not in names:
        raise InputError(f"This task has no metric '{metric}'. {format_suggestion(metric, names)}")
    if (metric, minimize) != ("mean_length", True):
        return Objective(metric, minimize)
    # An unsuccessful episode's length is only a lower bound on the steps to success. Without a
    # penalty, the policy that fails fastest would rank first.
    step_limit = config["env"].get("max_episode_steps", -1)
    return Objective(metric, minimize, step_limit if step_limit > 0 else DEFAULT_STEP_LIMIT)


def _add_trial_tables(
    report: Report, search: Search, evaluations: Mapping[int, Sequence[Metrics]]
) -> None:
    trials, objective = search.study.trials, search.objective
    params = [{"trial": t.number, **decode_params(t.params, search.space)} for t in trials]
    rows: list[dict[str, object]] = []
    for number, seed_metrics in evaluations.items():
        row: dict[str, object] = {"trial": "untuned"}
        if number != UNTUNED:
            trial = trials[number]
            value = _to_cell(trial.value)
            row = params[number] | {"in the search": value, "after steps": trial.last_step}
        values = [objective.compute_value(metrics) for metrics in seed_metrics]
        row["on fresh seeds"] = (
            f"{NOT_REACHED} by {np.isinf(values).sum()} of {len(values)} seeds"
            if np.isinf(values).any()
            else estimate_metric(objective.metric, values)
        )
        for name, rates in collect_final_metrics(seed_metrics, ["success_rate"]).items():
            row["success rate"] = estimate_metric(name, rates)
        rows.append(row)
    caption = f"The finalists' {objective}, in the search and after retraining on fresh seeds."
    report.table("finalists", caption, rows)
    caption = "The last objective value of each trial. Pruned trials trained for fewer steps."
    report.figure("settings", caption, _plot_trials(search))
    rows = [
        {**params[t.number], "state": t.state.name.lower()}
        | {f"at {steps:,} steps": _to_cell(v) for steps, v in sorted(t.intermediate_values.items())}
        for t in trials
    ]
    report.table("trials", f"Each trial's {objective}, with deterministic actions.", rows)


def _to_cell(value: float | None) -> float | str | None:
    return NOT_REACHED if value is not None and math.isinf(value) else value


def _plot_trials(search: Search) -> Figure:
    """Plot the objective value against each searched parameter."""
    column_count = min(len(search.space), 3)
    row_count = math.ceil(len(search.space) / column_count)
    figure, grid = create_subplots(row_count, column_count, (11, 0.5 + 3 * row_count))
    all_trials, objective = search.study.trials, search.objective
    label = "penalized " * bool(objective.failure_penalty) + objective.metric
    rungs = sorted({trial.last_step for trial in all_trials if trial.last_step})
    for axes, (key, distribution) in zip(grid, search.space.items(), strict=False):
        for steps, color in zip(rungs, COLORS[::2], strict=False):
            trials = [trial for trial in all_trials if trial.last_step == steps]
            params = [trial.params[key] for trial in trials]
            if isinstance(distribution, CategoricalDistribution):
                params = list(map(escape_label, params))
            values = [trial.intermediate_values[steps] for trial in trials]
            axes.plot(params, values, "o", color=color, label=f"{steps:,} steps")
        axes.set(xlabel=escape_label(key), ylabel=escape_label(label))
        if isinstance(distribution, FloatDistribution | IntDistribution) and distribution.log:
            axes.set_xscale("log")
            ticks = [
                float(f"{x:.2g}") for x in np.geomspace(distribution.low, distribution.high, 4)
            ]
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            axes.minorticks_off()
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    for unused_axes in grid[len(search.space) :]:
        unused_axes.remove()
    return figure
