"""Evaluate an actor on seeded episodes, and aggregate the metrics."""

import csv
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from rlkit.arrays import Array
from rlkit.batched import BatchedEnv
from rlkit.episodes import Actor, Controller, Episode, Outcome, average_metrics, average_outcomes
from rlkit.errors import InputError
from rlkit.files.atomic import create_directory_atomically, recover_partial_directory
from rlkit.progress import log_message, show_progress
from rlkit.registry import ATARI_STEP_LIMIT, DEFAULT_STEP_LIMIT
from rlkit.runner.rollout import run_episodes
from rlkit.runs.training_log import tag_episode_metrics
from rlkit.seeds import check_evaluation_seeds, check_seed

MAX_EPISODES = 1_000_000


@dataclass(frozen=True)
class Evaluation:
    """Mean metrics. The success and failure rates are None if the task has no `is_success`."""

    episodes: int
    success_rate: float | None
    failure_rate: float | None
    timeout_rate: float
    mean_length: float
    mean_return: float
    # Task-specific metrics, and the result of each requested scenario.
    task_scores: dict[str, float | None] = field(default_factory=dict)
    cases: list[dict[str, object]] = field(default_factory=list)

    def metrics(self) -> dict[str, Any]:
        """Return every field except `cases` in one flat dict."""
        metrics = {name: value for name, value in vars(self).items() if name != "cases"}
        task_scores = metrics.pop("task_scores")
        return {**metrics, **task_scores}

    def to_scalars(self) -> dict[str, float]:
        """Return the metrics by TensorBoard tag."""
        return tag_episode_metrics(
            "eval", {k: v for k, v in self.metrics().items() if k != "episodes"}
        )

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, Any]) -> Self:
        shared = {f.name: metrics[f.name] for f in fields(cls) if f.name in metrics}
        return cls(**shared, task_scores={k: v for k, v in metrics.items() if k not in shared})


def get_evaluation_seeds(episodes: int, seed: int) -> range:
    """Return one seed per episode: episode `k` starts from `env.reset(seed=seed + k)`."""
    check_seed(seed)
    if not 1 <= episodes <= MAX_EPISODES:
        raise InputError(f"episodes = {episodes}: should be from 1 to {MAX_EPISODES:,}.")
    return range(seed, seed + episodes)


def evaluate_actor(
    env: BatchedEnv,
    actor: Actor | Controller,
    seeds: range,
    tracks: Path | None = None,
    progress: bool = False,
    on_episode: Callable[[Episode], None] | None = None,
    for_training: bool = False,
) -> Evaluation:
    """Run one episode per seed, and write each as a CSV file in the directory `tracks` if given.

    `for_training` marks a periodic evaluation, whose `seeds` are in the training range.
    """
    if not for_training:
        check_evaluation_seeds(seeds, env.needs_32bit_seeds)
    if tracks:
        recover_partial_directory(tracks)
        if any(tracks.glob("*.csv")):
            raise InputError(
                f"--tracks {tracks} already holds CSV files; expected a new directory."
            )
    outcomes: list[Outcome] = []
    episode_results = []
    step_count = success_count = 0
    record = bool(tracks or on_episode or env.evaluator.records_episodes)
    with (
        create_directory_atomically(tracks) if tracks else nullcontext() as staging_directory,
        show_progress("Evaluating", len(seeds), "episodes", progress) as update_progress,
    ):
        for index, outcome in enumerate(
            run_episodes(env, actor, seeds, record=record, measure=True)
        ):
            if episode := outcome.episode:
                episode_results.append(episode.verdict)
                if staging_directory:
                    name = f"episode_{index:0{len(str(len(seeds) - 1))}}.csv"
                    _write_csv(staging_directory / name, env.renderer.tabulate_episode(episode))
                if on_episode:
                    on_episode(episode)
            outcomes.append(replace(outcome, episode=None))
            step_count += outcome.length
            success_count += bool(outcome.success)
            update_progress(
                index + 1, step_count, success_count / (index + 1) if env.defines_success else None
            )
    if not for_training:
        _report_fallback_truncations(env, outcomes)
    means: Any = average_outcomes(outcomes)
    task_scores = {**env.evaluator.summarize_results(episode_results), **average_metrics(outcomes)}
    return Evaluation(len(outcomes), **means, task_scores=task_scores)


def _report_fallback_truncations(env: BatchedEnv, outcomes: Sequence[Outcome]) -> None:
    limit = env.max_episode_steps
    count = sum(each.length == limit and not each.terminated for each in outcomes)
    if count and limit in (DEFAULT_STEP_LIMIT, ATARI_STEP_LIMIT):
        log_message(
            f"{count} of {len(outcomes)} evaluation episodes of {env.name} were truncated at "
            f"{limit:,} steps, the default step limit, so their returns are incomplete. "
            "Set env.max_episode_steps to a larger value, or to -1 for no limit."
        )


def record_first_episode(env: BatchedEnv, actor: Actor | Controller, seeds: range) -> Episode:
    episode = next(run_episodes(env, actor, seeds[:1], record=True)).episode
    assert episode is not None
    return episode


def _write_csv(path: Path, columns: Mapping[str, Array]) -> None:
    line = ",".join(["%.7g"] * len(columns)) + csv.excel.lineterminator
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    with path.open("x", newline="", encoding="utf-8") as file:
        csv.writer(file).writerow(columns)
        file.writelines(line % row for row in rows)
