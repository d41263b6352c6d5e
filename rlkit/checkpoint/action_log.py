"""Replay of logged resets and actions, which restores state that attributes do not expose."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlkit.arrays import Array, Floats, Ids
from rlkit.batched import BatchedEnv
from rlkit.checkpoint.fallback import AttributeTracker, has_persistent_unsaved, list_unsaved
from rlkit.checkpoint.state_dict import RestoreResult, StateDict
from rlkit.rng import EnvRngState

_NO_IDS: Ids = np.zeros(0, np.intp)
# The interval between snapshots, per microsecond that one takes.
_STEPS_PER_MICROSECOND = 4

type _Snapshot = tuple[dict[str, Array], EnvRngState | None]


class EpisodesInProgress(NamedTuple):
    observations: Array
    reward_sums: Floats

    @classmethod
    def from_observations(cls, env: BatchedEnv, observations: Array) -> "EpisodesInProgress":
        return cls(observations, np.zeros((env.num_envs, len(env.reward_names))))


class _Segment(NamedTuple):
    """An optional snapshot, then a reset of `reset_ids`, then steps of `step_ids`."""

    snapshot: _Snapshot | None
    reset_ids: Ids
    seeds: list[int | None]
    options: dict[str, object]
    step_ids: Ids
    actions: list[Array]


class ActionLog:
    """Logs the resets and steps of the environments in `ids`, and replays them.

    Replay starts from a snapshot of the attributes that precedes the last two episodes, so that it
    can be verified even just after a reset. Snapshots are taken at resets, at intervals
    proportional to their cost, so the cost per step is bounded.

    Args:
        env: The batch to replay on.
        ids: The logged environments. They share `attributes` and one global RNG state.
        attributes: The tracker of those environments' objects.
        max_interval: The maximum number of steps between snapshots.
    """

    def __init__(
        self,
        env: BatchedEnv,
        ids: Ids,
        attributes: AttributeTracker,
        max_interval: int,
    ) -> None:
        self._env, self._ids, self._attributes = env, ids, attributes
        self._max_interval, self._offset = max_interval, int(ids[0])
        # The segments in which each environment's previous and current episodes began.
        self._starts = [[0, 0] for _ in ids]
        # The index of the latest segment during which other code accessed the environments.
        self._accessed_index = -1
        self._steps_since_snapshot, self._is_replaying = 0, False
        snapshot = attributes.get_initial_state(), self._get_rng_state()
        self._segments = [_Segment(snapshot, _NO_IDS, [], {}, ids, [])]
        # The current segment's. Callers that step all of `ids` may append to it directly.
        self.actions = self._segments[0].actions
        # The first episode is followed by a snapshot, since construction may not be repeatable.
        self._interval, self._has_unsaved = 1, False

    def _get_rng_state(self) -> EnvRngState | None:
        rng = self._env.global_rng
        return rng.get_env_state(self._offset) if rng else None

    def _append_segment(self, segment: _Segment) -> None:
        self._segments.append(segment)
        self.actions = segment.actions

    @property
    def was_accessed(self) -> bool:
        """Whether other code may have modified the environments since the log's first snapshot."""
        return self._accessed_index >= 0

    def mark_accessed(self) -> None:
        """Note that other code may have modified the environments, which replay cannot repeat."""
        self._accessed_index = len(self._segments) - 1

    def record_reset(
        self, ids: Ids, seeds: Sequence[int | None], options: Mapping[str, object]
    ) -> None:
        if self._is_replaying:
            return
        self._steps_since_snapshot += len(self.actions)
        is_stale = self._has_unsaved and self._accessed_index == len(self._segments) - 1
        snapshot = None
        if self._steps_since_snapshot >= (1 if is_stale else self._interval):
            state = self._attributes.state_dict()
            is_required = self.was_accessed or self._steps_since_snapshot >= self._max_interval
            if is_required or not has_persistent_unsaved(state):
                snapshot = self._make_snapshot(state)
            else:
                # A replay from an earlier snapshot rebuilds the objects that this one omits.
                self._interval, self._has_unsaved = self._max_interval, True
        for index in ids.tolist():
            starts = self._starts[index - self._offset]
            starts[:] = starts[1], len(self._segments)
        self._append_segment(_Segment(snapshot, ids, list(seeds), dict(options), self._ids, []))
        if snapshot:
            self._trim()

    def _make_snapshot(self, state: dict[str, Array]) -> _Snapshot:
        cost = self._attributes.estimate_cost(state)
        self._interval = min(_STEPS_PER_MICROSECOND * cost, self._max_interval)
        self._steps_since_snapshot, self._has_unsaved = 0, bool(list_unsaved(state))
        return state, self._get_rng_state()

    def restart(self) -> None:
        """Discard the log, and begin another from the current attributes. Reset all `ids` next."""
        self._segments.clear()
        snapshot = self._make_snapshot(self._attributes.state_dict())
        self._append_segment(_Segment(snapshot, _NO_IDS, [], {}, self._ids, []))
        self._starts, self._accessed_index = [[0, 0] for _ in self._ids], -1

    def _trim(self) -> None:
        oldest_start, _ = min(self._starts)
        first = next(k for k in range(oldest_start, -1, -1) if self._segments[k].snapshot)
        del self._segments[:first]
        self._starts = [[previous - first, current - first] for previous, current in self._starts]
        self._accessed_index = max(self._accessed_index - first, -1)

    def record_step(self, actions: Array, ids: Ids) -> None:
        if self._is_replaying:
            return
        current_ids = self._segments[-1].step_ids
        if ids is not current_ids and not np.array_equal(ids, current_ids):
            self._steps_since_snapshot += len(self.actions)
            self._append_segment(_Segment(None, _NO_IDS, [], {}, ids, []))
        self.actions.append(actions.copy())

    def state_dict(self) -> StateDict:
        self._trim()
        # Environment indices are relative, because the offset depends on the worker count.
        offset = self._offset
        segments = [
            (snapshot, ids - offset, seeds, options, step_ids - offset, np.array(actions))
            for snapshot, ids, seeds, options, step_ids, actions in self._segments
        ]
        counters = self._accessed_index, self._steps_since_snapshot, self._interval
        return {
            "segments": segments,
            "starts": np.array(self._starts),
            "counters": (*counters, self._has_unsaved),
        }

    def load_state_dict(
        self,
        state: StateDict,
        attributes: Mapping[str, Array],
        is_replay_exact: Callable[[], bool],
    ) -> RestoreResult:
        """Replay the log, and then load the attributes.

        Args:
            state: The result of `state_dict`.
            attributes: The attribute tracker's state at the same time.
            is_replay_exact: Returns whether the environments' outputs equal the saved ones.
        """
        offset = self._offset
        self._segments = [
            _Segment(snapshot, ids + offset, seeds, options, step_ids + offset, list(actions))
            for snapshot, ids, seeds, options, step_ids, actions in state["segments"]
        ]
        self._starts = state["starts"].tolist()
        self._accessed_index, self._steps_since_snapshot, *schedule = state["counters"]
        self._interval, self._has_unsaved = schedule
        self._is_replaying, self.actions = True, []
        try:
            self._replay()
            failure = "" if is_replay_exact() else "gave different observations or rewards"
        except Exception as error:
            failure = f"raised {error!r}"
        finally:
            self._is_replaying, self.actions = False, self._segments[-1].actions
        snapshot = self._segments[0].snapshot
        assert snapshot
        is_rebuilt = not (failure or self.was_accessed or has_persistent_unsaved(snapshot[0]))
        unrestored = self._attributes.load_state_dict(attributes, True, is_rebuilt)
        unsaved = list_unsaved(attributes)
        # If the attributes hold everything, an access by other code explains the difference.
        if failure and (unsaved or not self.was_accessed):
            hidden = (
                ", ".join(unsaved)
                or f"state of {self._env.name} outside its attributes or state_dict"
            )
            return RestoreResult(not unsaved, (*unrestored, f"{hidden} (action replay {failure})"))
        return RestoreResult(True, tuple(unrestored))

    def _replay(self) -> None:
        env = self._env
        if len(self._segments[0].reset_ids) not in (0, len(self._ids)):
            # Until their logged resets, the other environments need some episode to step in.
            env.reset(self._ids, range(len(self._ids)))
        for snapshot, reset_ids, seeds, options, step_ids, actions in self._segments:
            if snapshot:
                attributes, rng_state = snapshot
                self._attributes.load_state_dict(attributes)
                if env.global_rng and rng_state:
                    env.global_rng.load_env_state(self._offset, rng_state)
            if len(reset_ids):
                env.reset(reset_ids, seeds, options)
            for row in actions:
                env.step(row.copy(), step_ids)
