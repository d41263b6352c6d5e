"""Demonstrations and their file format."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from rlkit.batched import BatchedEnv
from rlkit.demos.imitation_datasets import PICKLED_SUFFIXES, make_pickle_error, read_dataset
from rlkit.episodes import Episode, Outcome, average_outcomes
from rlkit.errors import InputError, check_size
from rlkit.files.atomic import check_path_unused
from rlkit.files.storage import (
    MAX_FILE_BYTES,
    ArrayArchive,
    CorruptFileError,
    load_arrays,
    save_arrays,
)

MAX_DEMO_EPISODES = 5000
MAX_DEMO_BYTES = 2 * 2**30
_KIND = "demonstrations"
_STEP_ARRAYS = ("observations", "actions", "rewards")
_UNKNOWN_SUCCESS = -1


@dataclass(frozen=True)
class Provenance:
    """`env` is the recipe's `env` section. `source` describes the demonstrator."""

    env: dict[str, Any]
    source: str


@dataclass(frozen=True)
class Demonstrations:
    episodes: Sequence[Episode]
    provenance: Provenance

    def __post_init__(self) -> None:
        if not self.episodes:
            raise InputError("There are no episodes in the demonstrations.")
        for index, episode in enumerate(self.episodes):
            counts = len(episode.actions), len(episode.rewards), len(episode.observations)
            if not 0 < counts[0] == counts[1] == counts[2] - 1:
                raise InputError(
                    f"Episode {index} has {counts} actions, rewards and observations; expected "
                    "(n, n, n + 1) with n >= 1."
                )
            if not (np.isfinite(episode.observations).all() and np.isfinite(episode.actions).all()):
                raise InputError(f"Episode {index} has a NaN or infinite observation or action.")

    def save(self, path: str | PathLike[str], replace: bool = False) -> None:
        if not replace:
            check_path_unused(Path(path))
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        episodes = self.episodes
        arrays = {
            name: np.concatenate([getattr(e, name) for e in episodes]) for name in _STEP_ARRAYS
        }
        arrays["lengths"] = np.array([len(e.actions) for e in episodes], np.int64)
        arrays["terminated"] = np.array([e.terminated for e in episodes], bool)
        arrays["success"] = np.array(
            [_UNKNOWN_SUCCESS if e.success is None else e.success for e in episodes], np.int8
        )
        size = sum(array.nbytes for array in arrays.values())
        check_size(f"The size of {path}", size, MAX_FILE_BYTES - 2**20, "Save fewer episodes.")
        save_arrays(Path(path), _KIND, ArrayArchive(arrays, asdict(self.provenance)))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Load an rlkit file, or a directory written by imitation's `serialize.save`."""
        if Path(path).is_dir():
            return cls(read_dataset(Path(path)), Provenance({}, "imitation dataset"))
        if Path(path).is_file():
            check_size(
                f"The size of {path}", Path(path).stat().st_size, MAX_FILE_BYTES, "Split it."
            )
        try:
            arrays, description = load_arrays(Path(path), _KIND)
        except CorruptFileError:
            if Path(path).suffix.lower() in PICKLED_SUFFIXES:
                raise make_pickle_error(Path(path)) from None
            raise
        try:
            lengths = arrays["lengths"]
            if lengths.sum() != len(arrays["actions"]):
                raise ValueError(
                    f"lengths sum to {lengths.sum()}; expected {len(arrays['actions'])}"
                )
            episodes = [
                Episode(
                    observations,
                    actions,
                    rewards,
                    terminated,
                    None if success < 0 else bool(success),
                )
                for observations, actions, rewards, terminated, success in zip(
                    np.split(arrays["observations"], (lengths + 1).cumsum()[:-1]),
                    np.split(arrays["actions"], lengths.cumsum()[:-1]),
                    np.split(arrays["rewards"], lengths.cumsum()[:-1]),
                    arrays["terminated"].tolist(),
                    arrays["success"].tolist(),
                    strict=True,
                )
            ]
            return cls(episodes, Provenance(dict(description["env"]), description["source"]))
        except (KeyError, ValueError, TypeError) as error:
            raise InputError(f"{path} is corrupt: {error}") from None

    def check_compatible(self, env: BatchedEnv, name: str) -> None:
        for field, space in ("observations", env.observation_space), ("actions", env.action_space):
            values = np.concatenate([getattr(episode, field) for episode in self.episodes])
            is_compatible = values.shape[1:] == space.shape
            if is_compatible and not isinstance(space, spaces.Box):
                is_compatible = all(space.contains(value) for value in np.unique(values, axis=0))
            if not is_compatible:
                raise InputError(
                    f"{name} has {field} of shape {values.shape[1:]}, recorded on "
                    f"{self.provenance.env.get('id', 'an unknown task')}. Expected a "
                    f"{type(space).__name__} of shape {space.shape}. Record them on this task."
                )

    def summarize(self) -> dict[str, Any]:
        outcomes = [
            Outcome(len(e.actions), float(e.rewards.sum()), e.terminated, e.success)
            for e in self.episodes
        ]
        return {
            "env": self.provenance.env.get("id"),
            "source": self.provenance.source,
            "episodes": len(outcomes),
            "steps": sum(outcome.length for outcome in outcomes),
            **average_outcomes(outcomes),
        }
