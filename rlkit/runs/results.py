"""Read-only access to finished runs, for statistics and figures."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from rlkit.arrays import Floats
from rlkit.errors import InputError
from rlkit.files.storage import load_arrays, read_json
from rlkit.runs.directory import RunDirectory
from rlkit.runs.episode_table import EPISODES_FILE, describe_corruption, read_episodes
from rlkit.runs.migrations import migrate_metrics
from rlkit.runs.tensorboard_events import read_scalar_series


def get_scores_path(run_directory: Path, name: str) -> Path:
    return run_directory / "scores" / f"{name}.json"


class Run:
    """The contents of a run directory, as dicts and arrays. Reading imports no user code."""

    def __init__(self, path: str | PathLike[str]) -> None:
        """
        Args:
            path: The run directory, or the result of `rlkit.train`.
        """
        self.path = Path(path)
        self.directory = RunDirectory.open(self.path)
        self.recipe = self.directory.read_recipe()

    @cached_property
    def evaluation(self) -> dict[str, Any]:
        """The metrics of the final evaluation. Raises `InputError` if the run is unfinished."""
        metrics = self.directory.read_evaluation()
        if metrics and (
            metrics["steps"] >= self.recipe["steps"]
            or self.directory.has_ended_early_at(metrics["steps"])
        ):
            return metrics
        raise InputError(f"The run {self.path} is not finished. Run `rlkit resume` on it first.")

    @property
    def steps(self) -> int:
        return int(self.evaluation["steps"])

    def scores(self, name: str) -> dict[str, Any]:
        """Return the metrics of the additional evaluation `name` from `Arm.scorings`."""
        return migrate_metrics(read_json(get_scores_path(self.path, name)))

    @cached_property
    def curves(self) -> dict[str, dict[int, float]]:
        """The TensorBoard scalar series, by tag and step."""
        series = read_scalar_series(self.path)
        return {tag: values for tag, values in series.items() if tag != "eval/episode"}

    @cached_property
    def seconds(self) -> float:
        """The training time, summed over all resumes."""
        fps = self.curves.get("time/fps", {})
        return float((np.diff([0, *fps]) / list(fps.values())).sum())

    @cached_property
    def episodes(self) -> dict[str, Floats]:
        """The columns of `episodes.csv`, plus `failure`. An undefined success is NaN."""
        path, logged_steps = self.path / EPISODES_FILE, None
        with suppress(InputError):
            key = "log.steps_in_table"
            logged_steps = load_arrays(self.directory.last_path, "checkpoint", key).arrays.get(key)
        columns = read_episodes(path, int(logged_steps or 0))
        # A vector environment may use one more step per episode for the reset.
        covered_steps = int((columns["length"] + 1).sum())
        if logged_steps is None and covered_steps < (expected := self._compute_min_logged_steps()):
            cause = f"its rows cover {covered_steps:,} steps; expected at least {expected:,}"
            raise describe_corruption(path, cause)
        return {**columns, "failure": columns["terminated"] * (1 - columns["success"])}

    def _compute_min_logged_steps(self) -> int:
        """Return a lower bound on the steps of finished episodes, from the episode step limit."""
        env_config = self.recipe["env"] | self.recipe.get("training_env", {})
        if (step_limit := env_config.get("max_episode_steps", -1)) < 0:
            return 0
        # Each resume and each curriculum stage may discard the unfinished episodes.
        segment_count = 1 + len(self.directory.read_record().get("resumed", []))
        segment_count += len(self.recipe.get("curriculum", []))
        steps = (self.directory.read_evaluation() or {}).get("steps", 0)
        return int(steps - segment_count * self.recipe["agent"].get("num_envs", 1) * step_limit)

    def between(self, column: str, after: float, until: float) -> Floats:
        """Return `column` for the training episodes that ended at a step in (`after`, `until`].

        If there are none, return it for the episodes that ended next.
        """
        end_steps = self.episodes["step"]
        start = np.searchsorted(end_steps, after, "right")
        stop = np.searchsorted(end_steps, max([until, *end_steps[start : start + 1]]), "right")
        return self.episodes[column][start:stop]

    def compute_moving_average(self, column: str, steps: Floats, window: float) -> Floats:
        """Average `column` over the episodes that ended within `window` before each of `steps`.

        An empty window uses the most recent episode, or gives NaN if none has ended yet.
        """
        end_steps = self.episodes["step"]
        stop = np.searchsorted(end_steps, steps, "right")
        start = np.clip(np.searchsorted(end_steps, steps - window, "right"), 0, (stop - 1).clip(0))
        sums = np.append(0, self.episodes[column].cumsum())
        means: Floats = (sums[stop] - sums[start]) / np.where(stop > start, stop - start, math.nan)
        return means

    def find_steps_to_success(self, rate: float) -> float | None:
        """Return the first step at which the training success rate reached `rate`, or None.

        The rate is a moving average over 5% of the run. If the first full window already reaches
        `rate`, return the step from which the cumulative rate stays at or above it.
        """
        window = self.steps / 20
        steps = np.linspace(window, self.steps, 381)
        reached = steps[self.compute_moving_average("success", steps, window) >= rate]
        if not len(reached):
            return None
        if reached[0] > window:
            return float(reached[0])
        early_steps = self.episodes["step"][self.episodes["step"] <= window]
        is_below = self.compute_moving_average("success", early_steps, window) < rate
        return float(early_steps[np.flatnonzero(is_below).max(initial=-1) + 1])


class ControllerResults:
    """The evaluation of a deterministic controller, with the attributes of a `Run` of 0 steps."""

    steps, seconds = 0, 0.0

    def __init__(
        self,
        recipe: Mapping[str, object],
        evaluation: Mapping[str, float | None],
        scorings: Mapping[str, Mapping[str, object]],
    ) -> None:
        self.recipe, self._scorings = recipe, scorings
        self.evaluation = {"steps": 0, **evaluation}

    def scores(self, name: str) -> dict[str, object]:
        return dict(self._scorings[name])


def collect_final_metrics(
    evaluations: Sequence[Mapping[str, object]], metrics: Sequence[str]
) -> dict[str, Floats]:
    """Return the per-seed values of each of `metrics` that all `evaluations` define."""
    return {
        metric: np.array([evaluation[metric] for evaluation in evaluations], float)
        for metric in metrics
        if all(evaluation.get(metric) is not None for evaluation in evaluations)
    }
