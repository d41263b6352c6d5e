"""Episode records and outcomes, and the `Actor` and `Controller` protocols."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Protocol, runtime_checkable

import numpy as np

from rlkit.arrays import Array, Bools, Floats, Ids

# As in SB3: arrays of shape (num_layers, num_envs, hidden_size).
RecurrentState = tuple[Array, ...]


class Actor(Protocol):
    """An object with SB3's `predict` method."""

    def predict(
        self,
        observation: Any,
        state: RecurrentState | None = None,
        episode_start: Bools | None = None,
        deterministic: bool = False,
    ) -> tuple[Array, RecurrentState | None]: ...


@runtime_checkable
class Controller(Protocol):
    """Computes actions from the environments' internal state instead of their observations."""

    def act(self, ids: Ids, deterministic: bool = True) -> Array: ...


@dataclass(frozen=True)
class Episode:
    """`observations` and `info` have one more row than `actions`: row 0 is the initial state."""

    observations: Array
    actions: Array
    rewards: Floats
    terminated: bool
    success: bool | None = None
    info: dict[str, Array] = field(default_factory=dict)
    verdict: Any = None
    # The same episode as recorded beneath all wrappers.
    unwrapped: "Episode | None" = None


@dataclass(frozen=True)
class Outcome:
    """The summary of one episode. `success` is None if the task does not define it."""

    length: int
    episode_return: float
    terminated: bool
    success: bool | None
    episode: Episode | None = None
    measures: Mapping[str, float] | None = None


def average_outcomes(outcomes: Sequence[Outcome]) -> dict[str, float | None]:
    rows = [(each.length, each.episode_return, each.terminated, each.success) for each in outcomes]
    return compute_episode_means(*np.array(rows, float).T)


def compute_episode_means(
    lengths: Floats, returns: Floats, terminated: Floats, success: Floats
) -> dict[str, float | None]:
    """Return the mean metrics. A failure is terminated without success, a timeout truncated.

    `success` is NaN if the task does not define it.
    """
    succeeded, is_terminal, has_success = success == 1, terminated == 1, not np.isnan(success).all()
    return {
        "success_rate": float(succeeded.mean()) if has_success else None,
        "failure_rate": float((is_terminal & ~succeeded).mean()) if has_success else None,
        "timeout_rate": float((~is_terminal & ~succeeded).mean()),
        "mean_length": float(lengths.mean()),
        "mean_return": float(returns.mean()),
    }


def average_metrics(outcomes: Sequence[Outcome]) -> dict[str, float | None]:
    """Return the mean of each measure, ignoring NaN. It is None if every value is NaN."""
    rows = [outcome.measures or {} for outcome in outcomes]
    columns = {name: [row[name] for row in rows if not math.isnan(row[name])] for name in rows[0]}
    return {name: fmean(values) if values else None for name, values in columns.items()}


class EpisodeRecorder:
    """Collects the rows of the active environments at each step, and groups them by episode."""

    def __init__(self) -> None:
        self._chunks: dict[str, list[tuple[Ids, Array]]] = defaultdict(list)
        self._started: set[int] = set()

    def add_rows(self, ids: Ids, **columns: Array) -> None:
        for name, values in columns.items():
            self._chunks[name].append((ids, values))

    def discard_rows(self, ids: Ids) -> None:
        """Discard the recorded rows of `ids`. A wrapper may reset its task more than once."""
        for chunks in self._chunks.values() if self._started & set(ids.tolist()) else ():
            selections = [(~np.isin(env_ids, ids), env_ids, values) for env_ids, values in chunks]
            chunks[:] = [(env_ids[rows], values[rows]) for rows, env_ids, values in selections]
        self._started.update(ids.tolist())

    def build_episodes(self, flags: Sequence[tuple[bool, bool | None]]) -> list[Episode]:
        """Return one episode per `(terminated, success)` pair in `flags`, by environment index."""
        columns: list[dict[str, Array]] = [{} for _ in flags]
        for name, chunks in self._chunks.items():
            env_ids, values = (np.concatenate(each) for each in zip(*chunks, strict=True))
            order = np.argsort(env_ids, kind="stable")
            for env_index, rows in enumerate(np.split(order, np.bincount(env_ids).cumsum()[:-1])):
                columns[env_index][name] = values[rows]
        return [
            Episode(each.pop("observations"), each.pop("actions"), each.pop("rewards"), *flag, each)
            for each, flag in zip(columns, flags, strict=True)
        ]
