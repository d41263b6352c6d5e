"""`rlkit.compare`: statistics and figures for finished runs. Studies reuse its report sections."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from rlkit.errors import InputError
from rlkit.files.atomic import (
    check_directory_empty,
    create_directory_atomically,
    create_unique_directory,
    is_partial,
)
from rlkit.importing import replace_objects_with_names
from rlkit.progress import log_message
from rlkit.reports.plots import Arms, plot_box_summaries, plot_learning_curves, plot_seed_metrics
from rlkit.reports.report import Report, WrittenReport
from rlkit.reports.tables import Row
from rlkit.runner.evaluate import evaluate
from rlkit.runs.inputs.stored import read_arm_settings
from rlkit.runs.results import ControllerResults, Run, collect_final_metrics
from rlkit.settings import flattened
from rlkit.statistics import CensoredSample, difference, estimate

FINAL_METRICS = "success_rate", "mean_return", "mean_length"
MAX_ARMS = 100
ArmMetrics = dict[str, dict[str, ArrayLike]]


def add_comparison(
    report: Report, arms: Mapping[str, Sequence[Run | ControllerResults]], prefix: str = ""
) -> ArmMetrics:
    """Add final metrics, learning curves and box plots, with file names that start with `prefix`.

    Returns the per-seed metrics by arm. `steps_to_90_percent` is a `CensoredSample` for an arm in
    which a seed never reached that success rate.
    """
    if not arms:
        return {}
    metrics: ArmMetrics = {}
    trained_arms = {}
    for name, results in arms.items():
        metrics[name] = {**collect_final_metrics([r.evaluation for r in results], FINAL_METRICS)}
        # Controllers and policies that are only cloned have no training episodes.
        if runs := [run for run in results if isinstance(run, Run) and run.steps]:
            trained_arms[name] = runs
            if "success_rate" in metrics[name]:
                metrics[name]["steps_to_90_percent"] = _measure_steps_to_success(runs, 0.9)
    metric_names = list(dict.fromkeys(name for values in metrics.values() for name in values))
    caption = "Deterministic evaluation after training, on held-out episodes."
    if "steps_to_90_percent" in metric_names:
        caption += " Steps to 90 percent use the training success rate, over 5% of the run."
    report.metrics(f"{prefix}scores", caption, metrics)
    caption = "The same metrics: a dot per seed, and the IQM with its interval."
    report.figure(f"{prefix}seeds", caption, plot_seed_metrics(metrics, metric_names))
    if trained_arms:
        has_success = all("success_rate" in values for values in metrics.values())
        columns = ["return", "length"]
        caption = "Training episodes, including exploration: a moving average over 5% of the run."
        curves = plot_learning_curves(trained_arms, ["success"] * has_success + columns)
        report.figure(f"{prefix}curves", caption, curves)
        caption = "Training episodes of all seeds. Whiskers mark the 5th and 95th percentiles."
        report.figure(f"{prefix}boxes", caption, plot_box_summaries(trained_arms, columns))
    return metrics


def _measure_steps_to_success(runs: Sequence[Run], rate: float) -> ArrayLike:
    steps = np.array([run.find_steps_to_success(rate) for run in runs], float)
    if (reached := ~np.isnan(steps)).all():
        return steps
    return CensoredSample(np.where(reached, steps, [run.steps for run in runs]), reached)


def compare(
    runs: Sequence[str | PathLike[str]],
    *,
    out: str | PathLike[str] | None = None,
    overrides: Mapping[str, object] | None = None,
    controllers: Sequence[str | type] = (),
    trust: bool = False,
) -> WrittenReport:
    """Write a report on finished runs. Runs that differ only in their seed form an arm.

    Args:
        runs: Run directories, or directories to search recursively for runs.
        out: A new directory for the report. Defaults to one in `runs/`.
        overrides: `env.*` keys with which to re-evaluate every run.
        controllers: Controllers to evaluate on the runs' task and add to the table: names from
            `rlkit list`, classes, or "module:Class".
        trust: Whether to import the modules that the runs reference, if evaluation needs them.
    """
    if out is not None:
        check_directory_empty(Path(out))
    all_runs = _find_runs(runs)
    settings = dict(zip(all_runs, read_arm_settings([r.directory for r in all_runs]), strict=True))
    runs_by_settings: dict[str, list[Run]] = defaultdict(list)
    for run in all_runs:
        runs_by_settings[repr(sorted(settings[run].items()))].append(run)
    groups = list(runs_by_settings.values())
    if len(groups) > MAX_ARMS:
        raise InputError(f"The runs form {len(groups)} arms; expected at most {MAX_ARMS}.")
    descriptions = _describe_arm_differences([settings[group[0]] for group in groups])
    names = _make_arm_names(groups, descriptions)
    introduction = "Runs with the same recipe, data, code and libraries form an arm."
    if legacy_count := sum(settings[run]["run.fingerprint"] == "none" for run in all_runs):
        notice = (
            f"{legacy_count} of the runs are of an earlier format and have no fingerprint, so "
            "they are pooled by recipe alone."
        )
        log_message(notice)
        introduction += f" {notice}"
    if overrides:
        for run in all_runs:
            run.evaluation = {"steps": run.steps, **_evaluate_run(run, None, overrides, trust)}
        introduction += f" The evaluation overrides {format_overrides(overrides)}."

    arms: dict[str, list[Run]] = {}
    run_rows = []
    for name, group in zip(names, groups, strict=True):
        # Runs with equal seeds are identical, and counting both would narrow the intervals.
        by_seed = {run.recipe["seed"]: run for run in reversed(group)}
        arms[name] = [by_seed[seed] for seed in sorted(by_seed)]
        run_rows += [
            {"run": str(run.path), "arm": name, "seed": run.recipe["seed"], "steps": run.steps}
            | {metric.replace("_", " "): run.evaluation[metric] for metric in FINAL_METRICS}
            | {"seconds": run.seconds, "counted": run in arms[name] or "no: a repeated seed"}
            for run in group
        ]

    controller_arms = _evaluate_controllers(arms, controllers, overrides or {}, trust)
    report = Report("Run comparison", introduction)
    if len(names) > 1:
        rows = [{"arm": n, "settings": text} for n, text in zip(names, descriptions, strict=True)]
        report.table("arms", "Settings that differ between the arms.", rows)
    (_, baseline), *others = add_comparison(report, {**arms, **controller_arms}).items()
    difference_rows = [
        {"arm": name, **_estimate_differences(metrics, baseline, name in controller_arms)}
        for name, metrics in others
    ]
    report.table("differences", f"Each arm's IQM minus that of {names[0]}.", difference_rows)
    report.table("runs", "All runs.", run_rows)
    output_directory = create_unique_directory("comparison") if out is None else Path(out)
    with create_directory_atomically(output_directory) as staging_directory:
        result = report.write(staging_directory)
    return replace(result, report=output_directory / result.report.name)


def format_overrides(overrides: Mapping[str, object]) -> str:
    return ", ".join(f"{key} = {value}" for key, value in flattened(overrides).items())


def _estimate_differences(
    metrics: Mapping[str, ArrayLike], baseline: Mapping[str, ArrayLike], is_exact: bool
) -> Row:
    """Subtract `baseline` from `metrics`. If `is_exact`, `metrics` has no variance over seeds."""
    row = {}
    for name, values in metrics.items():
        if name in baseline:
            sample = np.ravel(values)[0] if is_exact else values
            result = estimate(difference, sample, baseline[name])
            row[name.replace("_", " ")] = result.clip(-1, 1) if name.endswith("_rate") else result
    return row


def _evaluate_run(
    run: Run, controller: str | None, overrides: Mapping[str, object], trust: bool
) -> dict[str, float | None]:
    """Evaluate the run's policy, or `controller`, on the episodes of its final evaluation."""
    evaluate_run = partial(evaluate, run.path, episodes=run.evaluation["episodes"], progress=False)
    return evaluate_run(controller=controller, overrides=overrides, trust=trust).metrics()


def _evaluate_controllers(
    arms: Arms, controllers: Sequence[str | type], overrides: Mapping[str, object], trust: bool
) -> dict[str, list[ControllerResults]]:
    """Evaluate each of `controllers` once on each distinct task among `arms`."""
    tasks: dict[str, tuple[str, Run]] = {}
    for name, (run, *_) in arms.items():
        tasks.setdefault(repr((run.recipe["env"], run.evaluation["episodes"])), (name, run))
    results = {}
    controllers = [controllers] if isinstance(controllers, str) else list(controllers)
    for controller in replace_objects_with_names(controllers):
        is_ambiguous = len(tasks) > 1 or controller in arms
        for arm_name, run in tasks.values():
            metrics = _evaluate_run(run, controller, overrides, trust)
            name = f"{controller}, as for {arm_name}" if is_ambiguous else controller
            results[name] = [ControllerResults(run.recipe, metrics, {})]
    return results


def _find_runs(sources: Sequence[str | PathLike[str]]) -> list[Run]:
    paths: dict[Path, Path] = {}
    for source in map(Path, sources):
        records = [record for record in source.rglob("run.json") if not is_partial(record)]
        for path in sorted(record.parent for record in records) or [source]:
            paths.setdefault(path.resolve(), path)
    if not paths:
        raise InputError("runs is empty; expected at least one run directory.")
    return [Run(path) for path in paths.values()]


def _describe_arm_differences(arm_settings: Sequence[Mapping[str, object]]) -> list[str]:
    """List, for each arm, the sections that not all arms have and the values that differ."""
    distinct_values = defaultdict(set)
    for settings in arm_settings:
        for key, value in settings.items():
            distinct_values[key].add(repr(value))
    arm_sections = [{key.split(".")[0] for key in settings} for settings in arm_settings]
    common_sections = set.intersection(*arm_sections)
    return [
        ", ".join(
            [f"with {section}" for section in sorted(sections - common_sections)]
            + [f"{key} = {v}" for key, v in settings.items() if len(distinct_values[key]) > 1]
        )
        for settings, sections in zip(arm_settings, arm_sections, strict=True)
    ]


def _make_arm_names(groups: Sequence[Sequence[Run]], descriptions: Sequence[str]) -> list[str]:
    """Name each arm by the common prefix of its paths if unique, and otherwise by its settings."""
    names = []
    for group in groups:
        prefix = os.path.commonprefix([str(run.path.resolve()) for run in group])  # noqa: RUF071
        if len(group) > 1:
            prefix = re.sub(r"([-_ /]+(seed|s|run)?[-_ ]?|seed)$", "", prefix)
        names.append(Path(prefix).name)
    return [
        name if name and names.count(name) == 1 else f"{number}: {description[:50] or name}"
        for number, (name, description) in enumerate(zip(names, descriptions, strict=True), 1)
    ]
