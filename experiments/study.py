"""The study API: train each arm with several seeds in parallel, and write a report."""

import re
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

from rlkit.errors import InputError, format_suggestion
from rlkit.experiments.comparing import format_overrides
from rlkit.files.atomic import DEFAULT_RUNS_DIRECTORY
from rlkit.files.storage import read_json
from rlkit.importing import replace_objects_with_names
from rlkit.reports.report import Report, WrittenReport
from rlkit.runner.evaluate import evaluate_controller
from rlkit.runner.policy_loading import ActorSpec, open_actor
from rlkit.runner.recipe.loading import RecipeSource, load_recipe
from rlkit.runs.fingerprint import (
    compute_fingerprint,
    compute_function_fingerprint,
    get_arm_settings,
)
from rlkit.runs.results import ControllerResults, Run
from rlkit.settings import apply_overrides, flattened
from rlkit.workers.jobs import Computation, EvaluationRequests, TrainingJob
from rlkit.workers.workspace import MAX_RUNS, Workspace, compute_short_hash

BUILTIN_STUDIES = "crane", "ship", "lake", "warehouse"
MAX_SEEDS = 100_000


@dataclass(frozen=True)
class Arm:
    """One configuration in a study: a recipe that is trained once per seed.

    Attributes:
        name: The arm's name in the report.
        recipe: A name from `rlkit list`, a TOML file, or a dict of the same shape.
        changes: Recipe overrides, by dotted key. The user's `--set` takes precedence.
        scorings: Additional evaluations of each run, by name, as keywords of `rlkit.evaluate`.
        fixed: Recipe overrides that take precedence over the user's `--set`.
        controller: A controller name or class to evaluate on the recipe's task, without training.
    """

    name: str
    recipe: RecipeSource
    changes: Mapping[str, object] = field(default_factory=dict)
    scorings: EvaluationRequests = field(default_factory=dict)
    fixed: Mapping[str, object] = field(default_factory=dict)
    controller: str | type | None = None


@dataclass
class Lab(Workspace):
    """The argument of a study function, which runs its training and computation jobs.

    Attributes:
        seeds: The value of `--seeds`, or None. `seed_count` applies it.
        quick: Whether `--quick` requests a short version of the study.
        checks: Whether `--checks` requests the study's additional arms.
        changes: The `--set` overrides, by dotted key.
    """

    seeds: int | None = None
    quick: bool = False
    checks: bool = False
    changes: Mapping[str, object] = field(default_factory=dict)

    def seed_count(self, full: int, quick: int) -> int:
        """Return the value of `--seeds` if it is set, and otherwise `full` or `quick`.

        Args:
            full: The default number of seeds.
            quick: The number of seeds with `--quick`.
        """
        return self.seeds or (quick if self.quick else full)

    def recipe(self, source: RecipeSource, changes: Mapping[str, object]) -> dict[str, Any]:
        """Return a validated recipe as a dict, with `changes` and then `--set` applied.

        Args:
            source: A name from `rlkit list`, a TOML file, or a dict of the same shape.
            changes: Recipe overrides, by dotted key.
        """
        overrides = apply_overrides(apply_overrides({}, changes), self.changes)
        return load_recipe(source, overrides).to_dict()

    def train(self, arms: Sequence[Arm], seeds: int) -> dict[str, list[Any]]:
        """Train `arms` in parallel.

        Args:
            arms: The arms to train. Their names must be unique.
            seeds: The number of consecutive seeds per arm, starting at the recipe's seed.

        Returns:
            The finished `Run`s by arm name, omitting arms that have none. A controller arm has one
            `ControllerResults`, which provides `evaluation` and `scores`.
        """
        self._validate_arms(arms, seeds)
        recipes = {
            arm.name: load_recipe(self.recipe(arm.recipe, arm.changes), arm.fixed).to_dict()
            for arm in arms
        }
        controllers = self._evaluate_controllers([arm for arm in arms if arm.controller], recipes)
        jobs: dict[str, list[TrainingJob]] = {}
        for arm in (arm for arm in arms if not arm.controller):
            recipe = recipes[arm.name]
            fingerprint = compute_fingerprint(recipe)
            identity = get_arm_settings(recipe) | fingerprint
            directory = self.find_or_create_directory(
                arm.name, identity, self._get_default_directory(arm.name)
            )
            jobs[arm.name] = [
                TrainingJob(
                    directory / f"seed-{seed}", recipe | {"seed": seed}, fingerprint, arm.scorings
                )
                for seed in range(recipe["seed"], recipe["seed"] + seeds)
            ]
        # Interleave the arms, so that an interrupted study has results for all of them.
        self.run_jobs([job for row in zip(*jobs.values(), strict=True) for job in row], "Training")
        runs = {name: [Run(job.directory) for job in jobs[name] if job.is_done()] for name in jobs}
        results: dict[str, list[Any]] = {**controllers, **runs}
        return {arm.name: results[arm.name] for arm in arms if results.get(arm.name)}

    def _validate_arms(self, arms: Sequence[Arm], seed_count: int) -> None:
        for name, count in Counter(arm.name for arm in arms).items():
            if count > 1:
                raise InputError(f"{count} arms are named '{name}'; expected unique names.")
        for key in flattened(self.changes):
            values = [flattened(arm.changes).get(key) for arm in arms]
            if len({repr(value) for value in values if value is not None}) > 1:
                raise InputError(f"Cannot override '{key}': it differs between the study's arms.")
        if (run_count := seed_count * len(arms)) > MAX_RUNS:
            raise InputError(f"The study has {run_count:,} runs; expected at most {MAX_RUNS:,}.")

    def _evaluate_controllers(
        self, arms: Sequence[Arm], recipes: Mapping[str, Mapping[str, Any]]
    ) -> dict[str, list[ControllerResults]]:
        calls = {}
        for arm in arms:
            name, env = replace_objects_with_names(arm.controller), recipes[arm.name]["env"]
            # Construct the controller now, to report invalid input before any training starts.
            with open_actor(ActorSpec(controller=name, env=env["id"]), {"env": env}, 1, 0):
                pass
            calls[arm.name] = {
                "controller": name,
                "env": env,
                "episodes": recipes[arm.name]["eval_episodes"],
                "scorings": arm.scorings,
            }
        results = self.compute(evaluate_controller, calls) if calls else {}
        return {
            name: [ControllerResults(recipes[name], result["evaluation"], result["scorings"])]
            for name, result in results.items()
        }

    def compute(
        self,
        function: Callable[..., Mapping[str, object]],
        arms: Mapping[str, Mapping[str, object]],
    ) -> dict[str, dict[str, Any]]:
        """Call `function` once per arm in parallel. Results are cached in the study directory.

        Args:
            function: A function that returns a JSON-serializable dict.
            arms: The JSON-serializable keyword arguments of each call, by arm name.

        Returns:
            The results by arm name, omitting calls that failed.
        """
        jobs, fingerprint = {}, compute_function_fingerprint(function)
        function_name = getattr(function, "__qualname__", fingerprint["function"])
        for name, keywords in arms.items():
            call = f"{function_name}({keywords!r})"
            directory = self.find_or_create_directory(
                f"{name} ({compute_short_hash(call)})",
                compute_fingerprint(keywords) | fingerprint,
                self._get_default_directory(name, call),
            )
            jobs[name] = Computation(directory, function, keywords)
        self.run_jobs(list(jobs.values()), "Computing")
        return {name: read_json(job.result_path) for name, job in jobs.items() if job.is_done()}

    def _get_default_directory(self, arm_name: str, call: str = "") -> Path:
        """Return a directory with a portable name that is unique to `arm_name` and `call`."""
        slug = re.sub(r"[^a-z0-9.]+", "-", arm_name.lower()).strip("-.")[:60]
        name = slug if slug == arm_name + call else f"{slug}-{compute_short_hash(arm_name + call)}"
        return self.directory / "runs" / name.lstrip("-")


Study = Callable[[Lab], Report]


def reproduce(
    study: str | Study,
    *,
    seeds: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
    out: str | PathLike[str] | None = None,
    quick: bool = False,
    checks: bool = False,
    overrides: Mapping[str, object] | None = None,
    progress: bool = True,
) -> WrittenReport:
    """Run a study and write its report.

    Args:
        study: "crane", "ship", "lake", "warehouse", or a function from `Lab` to `Report`.
        seeds: The number of seeds per arm. Defaults to the study's setting.
        workers: The number of parallel runs. Defaults to the number of cores.
        ray: The address of a Ray cluster to submit the runs to.
        out: The study directory. Existing runs with a matching fingerprint are reused or resumed.
            Defaults to one in `runs/`.
        quick: Whether to run a short version of the study.
        checks: Whether to add the study's additional arms, if it has any.
        overrides: Recipe overrides by dotted key, as for `--set`.
        progress: Whether to show messages and a progress bar on stderr.
    """
    if isinstance(study, str):
        if study not in BUILTIN_STUDIES:
            suggestion = format_suggestion(study, BUILTIN_STUDIES)
            raise InputError(f"Unknown study '{study}'. {suggestion}")
        study = getattr(import_module(f"rlkit.experiments.{study}"), study)
    assert callable(study)
    if seeds is not None and not 1 <= seeds <= MAX_SEEDS:
        raise InputError(f"seeds = {seeds} is out of range; expected 1 to {MAX_SEEDS:,}.")
    name = f"{study.__name__}-study{'-quick' * quick}"
    # The default directory depends only on the arguments, so repeating a command resumes it.
    suffix = f"-{compute_short_hash(repr(overrides))}" if overrides else ""
    directory = DEFAULT_RUNS_DIRECTORY / (name + suffix) if out is None else Path(out)
    start_time = time.perf_counter()
    flags = {"seeds": seeds, "quick": quick, "checks": checks, "progress": progress}
    with Lab.open(directory, name, workers, ray, changes=overrides or {}, **flags) as lab:
        report = study(lab)
        if overrides:
            report.introduction += f" This version overrides {format_overrides(overrides)}."
        timing = lab.describe_timing(time.perf_counter() - start_time)
        return report.write(directory, lab.failed, quick, timing)
