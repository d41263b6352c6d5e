"""A run's training logs: TensorBoard scalars and the episode table."""

import csv
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlkit.arrays import Floats, Ids
from rlkit.batched import BatchedEnv, Step
from rlkit.checkpoint.state_dict import StateSpec, make_attribute_accessor, make_json_accessor
from rlkit.episodes import compute_episode_means
from rlkit.jit.decorators import make_index_names
from rlkit.jit.reductions import sum_rows
from rlkit.runs.episode_table import COLUMNS, EPISODES_FILE, read_rows_until
from rlkit.runs.tensorboard_events import EventWriter

_COLUMNS = COLUMNS[1:]
COLUMN = make_index_names("step length total terminated success")
# A logged mean covers the episodes since the last log step, plus earlier ones up to this count.
_MIN_EPISODES_AVERAGED = 100
_MAX_INFO_SERIES = 200
# These are logged under other tags.
_EXCLUDED_INFO_KEYS = "is_success", "TimeLimit.truncated"
# SB3's tags, so that TensorBoard plots both libraries' runs on the same charts.
_SB3_TAGS = {"mean_return": "ep_rew_mean", "mean_length": "ep_len_mean"}


class FinishedEpisodes(NamedTuple):
    """`rows` has the episode table's columns, then the reward terms. Unknown success is NaN."""

    rows: Floats
    # The scalars in each episode's last `info`. May be empty.
    infos: Sequence[Mapping[str, float]] = ()

    @classmethod
    def from_step(
        cls, env: BatchedEnv, ids: Ids, step: Step, term_sums: Floats
    ) -> "FinishedEpisodes":
        """Describe the episodes of `ids` that `step` ended. The `step` column is left at 0."""
        rows = np.zeros((len(ids), len(COLUMNS) + term_sums.shape[1]))
        rows[:, len(COLUMNS) :] = terms = term_sums.take(ids, 0)
        rows[:, COLUMN.length] = env.elapsed_steps[ids]
        rows[:, COLUMN.terminated] = step.terminated[ids]
        totals = np.empty(len(ids))
        sum_rows(terms, totals)
        rows[:, COLUMN.total] = env.get_episode_returns(ids, totals)
        rows[:, COLUMN.success] = step.success[ids] if env.defines_success else np.nan
        return cls(rows, env.get_info_scalars(ids))

    def replace_end_step(self, steps: int) -> "FinishedEpisodes":
        self.rows[:, COLUMN.step] = steps
        return self


def tag_episode_metrics(group: str, means: Mapping[str, float | None]) -> dict[str, float]:
    return {f"{group}/{_SB3_TAGS.get(k, k)}": v for k, v in means.items() if v is not None}


class TrainingLog:
    """Appends to the logs after truncating them to `steps`. With None, starts new logs."""

    def __init__(self, directory: Path, reward_names: Sequence[str], steps: int | None) -> None:
        self.events = EventWriter(directory, steps)
        path = directory / EPISODES_FILE
        if steps is not None:
            os.truncate(path, len(read_rows_until(path, steps)))
        self._file = path.open("w" if steps is None else "a", newline="", encoding="utf-8")
        if not self._file.tell():
            csv.writer(self._file).writerow(
                ["step", *_COLUMNS, *(f"reward_{n}" for n in reward_names)]
            )
        self._reward_names = reward_names
        # The latest rows of the table, without the `step` column.
        self._recent: Floats = np.zeros((0, len(_COLUMNS) + len(reward_names)))
        # The total length of the episodes that have ended.
        self.steps_in_table = 0
        self._episodes_since_log = 0
        # The sum and count of each `info` key since the last log step.
        self._info_sums: dict[str, list[float]] = {}
        # The step count and `steps_in_table` at the start of the current curriculum stage.
        self._stage_start = np.zeros(2, np.int64)
        self._last_steps, self._last_time = steps or 0, time.perf_counter()

    def describe_state(self) -> StateSpec:
        return {
            "recent": make_attribute_accessor(self, "_recent"),
            "episodes_since_point": make_attribute_accessor(self, "_episodes_since_log"),
            "steps_in_table": make_attribute_accessor(self, "steps_in_table"),
            "info": make_json_accessor(lambda: self._info_sums, self._info_sums.update),
            "stage_start": self._stage_start,
        }

    def start_stage(self, steps: int) -> None:
        """Exclude the episodes of earlier curriculum stages from all means."""
        self._recent, self._stage_start[:] = self._recent[:0], (steps, self.steps_in_table)

    def count_representative_episodes(self, steps: int) -> int:
        """Return the number of episodes in the logged means, or 0 while they are biased.

        The first episodes to end are the shortest, so they count only once they cover half of the
        stage's steps. Each episode may be followed by a masked reset step.
        """
        stage_steps, ended_steps = np.subtract((steps, self.steps_in_table), self._stage_start)
        return len(self._recent) if ended_steps + len(self._recent) >= stage_steps / 2 else 0

    def _add_info(self, info: Mapping[str, float]) -> None:
        for name, value in info.items():
            has_capacity = name in self._info_sums or len(self._info_sums) < _MAX_INFO_SERIES
            if has_capacity and math.isfinite(value) and name not in _EXCLUDED_INFO_KEYS:
                total, count = self._info_sums.get(name, (0.0, 0))
                self._info_sums[name] = [total + value, count + 1]

    def _add_episodes(self, rows: Floats) -> None:
        line = "%d,%d,%.10g,%d,%.0f" + ",%.10g" * len(self._reward_names) + "\r\n"
        # Rewards are checked to be finite, so only an unknown success is NaN.
        self._file.write((line * len(rows) % tuple(rows.ravel().tolist())).replace("nan", ""))
        self._file.flush()
        self.steps_in_table += int(rows[:, COLUMN.length].sum())
        self._episodes_since_log += len(rows)
        window = max(_MIN_EPISODES_AVERAGED, self._episodes_since_log)
        self._recent = np.vstack([self._recent, rows[:, 1:]])[-window:]

    def write_episodes(self, batches: Sequence[FinishedEpisodes]) -> None:
        if batches:
            self._add_episodes(np.concatenate([batch.rows for batch in batches]))
        for batch in batches:
            for info in filter(None, batch.infos):
                self._add_info(info)

    def write_scalars(self, steps: int, metrics: Mapping[str, float]) -> dict[str, float]:
        """Log `metrics` with the episode statistics, and return all the scalars written."""
        self._episodes_since_log = 0
        now = time.perf_counter()
        fps = (steps - self._last_steps) / (now - self._last_time)
        self._last_steps, self._last_time = steps, now
        scalars = {**metrics, "time/fps": fps}
        scalars |= {f"info/{name}": total / n for name, (total, n) in self._info_sums.items()}
        self._info_sums.clear()
        if len(self._recent):
            columns = self._recent.T
            scalars |= tag_episode_metrics(
                "rollout", compute_episode_means(*columns[: len(_COLUMNS)])
            )
            for name, sums in zip(self._reward_names, columns[len(_COLUMNS) :], strict=True):
                scalars[f"reward_per_episode/{name}"] = float(sums.mean())
        self.events.write_scalars(steps, scalars)
        return scalars

    def sync(self) -> None:
        """Flush to disk, so that a power failure cannot leave a checkpoint ahead of the logs."""
        self.events.sync()
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        try:
            self.events.close()
        finally:
            self._file.close()
