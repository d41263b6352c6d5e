"""Search trials, run in synchronous rounds so that results do not depend on the worker count."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

import optuna
from optuna.trial import FrozenTrial, TrialState

from rlkit.errors import InputError
from rlkit.files.atomic import make_directory
from rlkit.files.storage import read_json
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runs.directory import RunDirectory
from rlkit.runs.fingerprint import Fingerprint
from rlkit.runs.results import get_scores_path
from rlkit.seeds import MAX_SEED, derive_seed
from rlkit.tuning.search_space import SearchSpace, make_overrides
from rlkit.workers.jobs import TrainingJob
from rlkit.workers.workspace import Workspace

SAMPLERS = "tpe", "random"
# The trial number of the unmodified recipe among the finalists.
UNTUNED = -1
# TPE samples this many trials per round, conditioned on all earlier rounds.
_TPE_ROUND_SIZE = 9
# The fractions of the training steps at which trials are pruned.
_RUNG_FRACTIONS = 1 / 9, 1 / 3
# Offsets of the training seed, and first evaluation seeds. Reports use none of these seeds.
_TRIAL_SEED_OFFSET, _TRIAL_EVALUATION_SEED = 1000, 1_000_000
_FINALIST_SEED_OFFSET, _FINALIST_EVALUATION_SEED = 2000, 2_000_000

Metrics = Mapping[str, float | None]


class TopThirdPruner(optuna.pruners.BasePruner):
    """Keep the top third of the trials that have reported at the same step.

    Optuna's `SuccessiveHalvingPruner` is asynchronous, and favors trials that report first.
    """

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        step = trial.last_step
        assert step is not None
        sign = 1 if study.direction == optuna.study.StudyDirection.MINIMIZE else -1
        ranking = sorted(
            (sign * other.intermediate_values[step], other.number)
            for other in study.get_trials(deepcopy=False)
            if step in other.intermediate_values
        )
        return trial.number not in [number for _, number in ranking[: math.ceil(len(ranking) / 3)]]


@dataclass(frozen=True)
class Objective:
    """The value that ranks trials: `metric + failure_penalty * (1 - success_rate)`.

    There is no penalty if the task does not define success. If no episode has reached the event
    that `metric` measures, the value is infinite and ranks last.
    """

    metric: str
    minimize: bool
    failure_penalty: int = 0

    def __str__(self) -> str:
        penalty = f" + {self.failure_penalty:,} * (1 - success_rate)"
        return self.metric + penalty * bool(self.failure_penalty)

    def compute_value(self, metrics: Metrics) -> float:
        if (value := metrics[self.metric]) is None:
            if self.metric in ("success_rate", "failure_rate"):
                raise InputError(f"metric = '{self.metric}' needs a task that reports is_success.")
            return math.inf if self.minimize else -math.inf
        success_rate = metrics["success_rate"]
        return value + (0 if success_rate is None else self.failure_penalty * (1 - success_rate))


@dataclass
class Search:
    """An Optuna study in `directory`, whose trials run as jobs of `workspace`."""

    workspace: Workspace
    directory: Path
    fingerprint: Fingerprint
    recipe: Mapping[str, Any]
    space: SearchSpace
    objective: Objective
    sampler: str
    prune: bool

    def __post_init__(self) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        make_directory(self.directory)
        path = quote(str((self.directory / "optuna.db").resolve()))
        self._storage = optuna.storages.RDBStorage(f"sqlite:///{path}")
        # Retry failed trials, whose cause may be transient. Optuna has no API to reopen a trial.
        with self._storage.engine.begin() as database:
            database.exec_driver_sql("UPDATE trials SET state = 'RUNNING' WHERE state = 'FAIL'")
        self.study = optuna.create_study(
            storage=self._storage,
            study_name="rlkit",
            direction="minimize" if self.objective.minimize else "maximize",
            pruner=TopThirdPruner(),
            load_if_exists=True,
        )

    def run_trials(self, trial_count: int) -> None:
        """Finish any failed or interrupted trials, then add trials until `trial_count` exist."""
        while True:
            trials = self.study.get_trials(deepcopy=False)
            running = [trial.number for trial in trials if trial.state == TrialState.RUNNING]
            round_end = (min(running, default=len(trials)) // _TPE_ROUND_SIZE + 1) * _TPE_ROUND_SIZE
            stop = trial_count if self.sampler == "random" else min(round_end, trial_count)
            if not (numbers := [*running, *range(len(trials), stop)]):
                return
            self._run_round([self._get_or_create_trial(number) for number in numbers])

    def _get_or_create_trial(self, number: int) -> optuna.Trial:
        if number == len(self.study.get_trials(deepcopy=False)):
            # Seed each trial separately, so that a resumed search samples the same parameters.
            seed = derive_seed(self.recipe["seed"], f"trial {number}") % MAX_SEED
            self.study.sampler = (
                optuna.samplers.RandomSampler(seed)
                if self.sampler == "random"
                else optuna.samplers.TPESampler(
                    seed=seed, n_startup_trials=_TPE_ROUND_SIZE, constant_liar=False
                )
            )
            return self.study.ask(self.space)
        study_id = self._storage.get_study_id_from_name(self.study.study_name)
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
        return optuna.Trial(self.study, trial_id)

    def _run_round(self, trials: Sequence[optuna.Trial]) -> None:
        recipes = {}
        for trial in trials:
            try:
                if trial.params.keys() != self.space.keys():
                    raise InputError("The search was interrupted while sampling this trial.")
                recipes[trial] = self.make_recipe(trial.params, _TRIAL_SEED_OFFSET)
            except InputError as error:
                self._fail_trial(trial, str(error))
        total_steps = self.recipe["steps"]
        fractions = _RUNG_FRACTIONS if self.prune else ()
        for steps in sorted({total_steps, *(math.ceil(f * total_steps) for f in fractions)}):
            recipes = {trial: recipes[trial] for trial in self._run_rung(recipes, steps)}

    def _run_rung(
        self, recipes: Mapping[optuna.Trial, Mapping[str, object]], steps: int
    ) -> list[optuna.Trial]:
        """Train the trials in `recipes` to `steps`, and return those that continue."""
        name, pause_at = f"at-{steps}", steps if steps < self.recipe["steps"] else None
        scorings = self._make_scorings(name, _TRIAL_EVALUATION_SEED)
        directories = {t: self.directory / "trials" / f"trial-{t.number}" for t in recipes}
        jobs = {
            trial: TrainingJob(directories[trial], recipe, self.fingerprint, scorings, pause_at)
            for trial, recipe in recipes.items()
        }
        self.workspace.run_jobs(list(jobs.values()), f"Trials to {steps:,} steps")
        values, promoted = {}, []
        for trial, job in jobs.items():
            if job.is_done():
                metrics = read_json(get_scores_path(directories[trial], name))
                values[trial] = self.objective.compute_value(metrics)
                if steps not in self.study.get_trials(False)[trial.number].intermediate_values:
                    trial.report(values[trial], steps)
            else:
                self._fail_trial(trial, self.workspace.failed[self.workspace.get_job_label(job)])
        for trial, value in values.items():
            # In a resumed search, the trial may already have been promoted past this rung.
            was_promoted = self.study.get_trials(False)[trial.number].last_step != steps
            if pause_at and (was_promoted or not trial.should_prune()):
                promoted.append(trial)
                continue
            RunDirectory(directories[trial]).strip_training_state()
            if pause_at:
                self.study.tell(trial, state=TrialState.PRUNED)
            else:
                self.study.tell(trial, value)
        return promoted

    def _fail_trial(self, trial: optuna.Trial, reason: str) -> None:
        trial.set_user_attr("reason", reason)
        self.study.tell(trial, state=TrialState.FAIL)

    def run_finalists(self, finalist_count: int, seed_count: int) -> dict[int, list[Metrics]]:
        """Retrain the top trials and `UNTUNED` on held-out seeds, and evaluate them.

        Trials rank by steps trained, then by objective value. Returns the per-seed metrics by trial
        number, omitting finalists with a failed run.
        """
        sign = 1 if self.objective.minimize else -1

        def get_sort_key(trial: FrozenTrial) -> tuple[int, float]:
            steps = trial.last_step or 0
            return -steps, sign * trial.intermediate_values[steps]

        trials = self.study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])
        finalists = {t.number: t.params for t in sorted(trials, key=get_sort_key)[:finalist_count]}
        if finalists:
            finalists[UNTUNED] = {}
        scorings = self._make_scorings("fresh", _FINALIST_EVALUATION_SEED)
        jobs: dict[int, list[TrainingJob]] = {number: [] for number in finalists}
        for (number, params), index in product(finalists.items(), range(seed_count)):
            name = "untuned" if number == UNTUNED else f"finalists/trial-{number}"
            recipe = self.make_recipe(params, _FINALIST_SEED_OFFSET + index)
            directory = self.directory / name / f"seed-{index}"
            jobs[number].append(TrainingJob(directory, recipe, self.fingerprint, scorings))
        self.workspace.run_jobs([job for group in jobs.values() for job in group], "Finalists")
        return {
            number: [read_json(get_scores_path(job.directory, "fresh")) for job in group]
            for number, group in jobs.items()
            if all(job.is_done() for job in group)
        }

    def make_recipe(self, params: Mapping[str, object], seed_offset: int = 0) -> dict[str, object]:
        seed = (self.recipe["seed"] + seed_offset) % (MAX_SEED + 1)
        overrides = make_overrides(params, self.space, self.recipe)
        return load_recipe(self.recipe, overrides | {"seed": seed}).to_dict()

    def _make_scorings(self, name: str, first_seed: int) -> dict[str, dict[str, int]]:
        return {name: {"episodes": self.recipe["eval_episodes"], "seed": first_seed}}
