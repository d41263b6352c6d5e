"""Scheduling checkpoints, tracking the best policy, and finding the checkpoint to resume from."""

import math
import time
from pathlib import Path

from rlkit.checkpoint.state_dict import (
    StateSpec,
    capture_state,
    make_attribute_accessor,
    restore_state,
)
from rlkit.errors import InputError
from rlkit.files.storage import ArrayArchive, CorruptFileError
from rlkit.learner import Learner
from rlkit.progress import log_message
from rlkit.runs.directory import RunDirectory, read_checkpoint
from rlkit.runs.training_log import TrainingLog

# Under a minute, with a margin for the save itself.
SAVE_INTERVAL_SECONDS = 50.0
# The maximum fractions of training time spent on saving to disk and on snapshots in memory.
_SAVE_TIME_FRACTION, _SNAPSHOT_TIME_FRACTION = 0.025, 0.004
_MAX_SNAPSHOT_BYTES = 2**26


def load_latest_checkpoint(run: RunDirectory) -> tuple[Path, ArrayArchive] | None:
    """Load the last checkpoint, or the previous one if it is corrupt. None if none was saved."""
    record, evaluated_steps = run.read_record(), (run.read_evaluation() or {}).get("steps")
    paths = [path for path in (run.last_path, run.previous_path) if path.exists()]
    for path in paths:
        try:
            checkpoint = read_checkpoint(path)
        except CorruptFileError as error:
            if path == paths[-1]:
                raise
            log_message(f"{error} Falling back to {paths[-1]}.")
            continue
        if run.last_path in paths or checkpoint.description["steps"] >= (evaluated_steps or 0):
            return path, checkpoint
    was_saved = record.get("has_checkpoint") or (record["format"] < 3 and run.best_path.exists())
    if was_saved or evaluated_steps is not None:
        raise InputError(
            f"{run.last_path} is missing, and resuming without it would overwrite this run's logs "
            f"and best policy. Restore it, or start a new run: rlkit train {run.recipe_path}"
        )
    return None


class CheckpointManager:
    """Saves checkpoints, with the policy that had the highest evaluation or training return.

    The learner cannot be saved after an exception in the middle of an update. So between saves, a
    recent snapshot is kept in memory for `save_snapshot`. A learner that outgrows
    `_MAX_SNAPSHOT_BYTES` is saved to disk at that point, and then only on schedule.
    """

    def __init__(
        self,
        run: RunDirectory,
        learner: Learner,
        log: TrainingLog,
        interval_steps: int | None,
        extra_state: StateSpec,
    ) -> None:
        self._run, self._learner, self._log = run, learner, log
        self._interval_steps, self._extra_state = interval_steps, extra_state
        self.saved_steps = learner.steps
        self._best_return = self._best_score = -math.inf
        self._unsaved_best: ArrayArchive | None = None
        self._snapshot: tuple[ArrayArchive, ArrayArchive | None] | None = None
        self._is_save_due = False
        self._last_update_time = self._next_snapshot_time = time.monotonic()
        self._next_save_time = self._last_update_time + SAVE_INTERVAL_SECONDS

    def _describe_state(self) -> StateSpec:
        best = {
            "best_return": make_attribute_accessor(self, "_best_return"),
            "best_score": make_attribute_accessor(self, "_best_score"),
        }
        return {"log": {**self._log.describe_state(), **best, **self._extra_state}}

    def restore(self, checkpoint: ArrayArchive) -> None:
        restore_state(self._describe_state(), checkpoint.arrays)

    def is_due(self) -> bool:
        """Return whether a snapshot is due, or a save would be overdue after one more update."""
        now = time.monotonic()
        self._is_save_due |= 2 * now - self._last_update_time >= self._next_save_time
        self._last_update_time = now
        return self._is_save_due or now >= self._next_snapshot_time

    def record_training_return(self, mean_return: float) -> None:
        if mean_return >= self._best_return:
            self._best_return = mean_return
            self._unsaved_best = self._learner.make_policy_checkpoint()

    def record_evaluation_return(self, mean_return: float) -> None:
        if mean_return >= self._best_score:
            self._best_score = mean_return
            self._unsaved_best = self._learner.make_policy_checkpoint()

    def reset_best_return(self) -> None:
        """Reset the best training return. Returns of different stages are not comparable."""
        self._best_return = -math.inf

    def save_if_due(self, force: bool) -> None:
        interval = self._interval_steps
        force |= bool(interval and self._learner.steps // interval > self.saved_steps // interval)
        if not (self.is_due() or force):
            return
        start_time, best = time.monotonic(), self._unsaved_best
        if max(self._best_return, self._best_score) == -math.inf:
            best = self._learner.make_policy_checkpoint()
        arrays, description = self._learner.make_checkpoint()
        arrays |= capture_state(self._describe_state())
        is_large = sum(array.nbytes for array in arrays.values()) > _MAX_SNAPSHOT_BYTES
        if force or is_large or self._is_save_due:
            self._save(ArrayArchive(arrays, description), best)
            self._unsaved_best, self._is_save_due = None, False
            self._last_update_time = now = time.monotonic()
            delay = max(SAVE_INTERVAL_SECONDS, (now - start_time) / _SAVE_TIME_FRACTION)
            self._next_save_time = now + delay
            if is_large:
                self._next_snapshot_time = math.inf
        else:
            arrays = {name: array.copy() for name, array in arrays.items()}
            self._snapshot = ArrayArchive(arrays, description), best
            delay = (time.monotonic() - start_time) / _SNAPSHOT_TIME_FRACTION
            self._next_snapshot_time = start_time + delay

    def save_snapshot(self) -> None:
        if self._snapshot:
            self._save(*self._snapshot)

    def _save(self, checkpoint: ArrayArchive, best: ArrayArchive | None) -> None:
        self._log.sync()
        if best:
            self._run.save_best(best)
        self._run.save_checkpoint(checkpoint)
        self.saved_steps, self._snapshot = checkpoint.description["steps"], None
