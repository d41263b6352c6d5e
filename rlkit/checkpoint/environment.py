"""The default `state_dict` of batched tasks and of Gymnasium environments."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

import numpy as np

from rlkit.arrays import Array, Ids, to_row_index
from rlkit.batched import BatchedEnv, Step
from rlkit.batched.env import ResetOptions, Seeds, StateTracker, is_builtin_task
from rlkit.checkpoint.action_log import ActionLog
from rlkit.checkpoint.fallback import AttributeTracker
from rlkit.checkpoint.introspection import has_state_dict
from rlkit.checkpoint.state_dict import RestoreResult, StateDict, encode_rng_state, set_rng_state

# Library attributes that hold wall-clock times, output resources or construction arguments.
EXCLUDED_ATTRIBUTES = {
    "Env": ("spec",),
    "VectorEnv": ("spec",),
    "Wrapper": ("_cached_spec", "_saved_kwargs"),
    "RecordEpisodeStatistics": ("episode_start_time", "episode_start_times", "time_queue"),
    "Monitor": ("t_start", "episode_times", "results_writer"),
    "MujocoEnv": ("mujoco_renderer",),
    "MujocoTask": ("_renderer", "_model_guard"),
    "BatchedEnv": ("state_tracker", "global_rng", "checks_finite", "close", "_has_masks"),
}
_ALL_ROWS = slice(None)
_TRIM_INTERVAL = 256
# These bound the length of a replay, in steps before the two episodes that it verifies.
_MAX_TASK_SNAPSHOT_INTERVAL, _MAX_GYMNASIUM_SNAPSHOT_INTERVAL = 500, 20_000


def create_task_tracker(env: BatchedEnv) -> StateTracker:
    return BuiltinTaskTracker(env) if is_builtin_task(type(env)) else UserTaskTracker(env)


def get_env_state(env: BatchedEnv) -> StateDict:
    """Return `env.state_dict()`, with whatever a user's override of it need not include."""
    tracker = env.state_tracker
    if isinstance(tracker, UserTaskTracker) and has_state_dict(env):
        return tracker.get_custom_state()
    return env.state_dict()


def load_env_state(env: BatchedEnv, state: StateDict) -> RestoreResult:
    """Load the result of `get_env_state` into a tracked environment."""
    tracker = env.state_tracker
    if not isinstance(tracker, UserTaskTracker):
        return env.load_state_dict(state)
    # The class may have gained its `state_dict` since the checkpoint.
    return (tracker.load_custom_state if "custom" in state else tracker.load_state_dict)(state)


def _saves_own_simulation(env: object, step_method: str) -> bool:
    """Return whether the base class that first implements stepping also defines `state_dict`.

    A subclass's `state_dict` cannot be expected to cover a simulator that it inherits.
    """
    # The last one is the interface itself.
    *classes, _ = (cls for cls in type(env).__mro__ if step_method in vars(cls))
    return bool(classes) and "state_dict" in vars(classes[-1]) and has_state_dict(env)


class _OutputTracker(StateTracker):
    """Keeps the outputs that a replay must reproduce."""

    def __init__(self, env: BatchedEnv) -> None:
        self._env, space = env, env.observation_space
        self._observations = np.zeros((env.num_envs, *(space.shape or ())), space.dtype)
        self._reward_sums = np.zeros((env.num_envs, len(env.reward_names)))
        self._outputs = [self._observations, self._reward_sums]
        # The final values of the previous episode follow.
        self._outputs += [array.copy() for array in self._outputs]
        self._logs: list[ActionLog] = []

    def record_start(self, ids: Ids, observations: Array) -> None:
        rows = to_row_index(ids)
        current, sums, previous, previous_sums = self._outputs
        previous[rows], previous_sums[rows] = current[rows], sums[rows]
        current[rows], sums[rows] = observations, 0

    def record_step(self, actions: Array, ids: Ids, step: Step) -> None:
        if len(ids) == len(self._observations):
            self._observations[...] = step.observations
            self._reward_sums += step.reward_terms
        else:
            self._observations[ids] = step.observations
            self._reward_sums[ids] += step.reward_terms

    def mark_accessed(self) -> None:
        """Note that other code may modify the environments, which replay cannot repeat."""
        for log in self._logs:
            log.mark_accessed()

    def restart_log(self) -> None:
        """Make the next episodes replay from the current attributes."""
        self._set_outputs()
        for log in self._logs:
            log.restart()

    def _get_outputs(self, rows: slice = _ALL_ROWS) -> list[Array]:
        return [array[rows].copy() for array in self._outputs]

    def _set_outputs(self, outputs: Sequence[Array] = (), rows: slice = _ALL_ROWS) -> None:
        """Overwrite the recorded outputs, with zeros by default."""
        for array, values in zip_longest(self._outputs, outputs, fillvalue=0):
            array[rows] = values  # type: ignore[index]

    def _has_outputs(self, outputs: Sequence[Array], rows: slice = _ALL_ROWS) -> bool:
        return all(map(np.array_equal, self._get_outputs(rows), outputs))

    def _load_log(self, log: ActionLog, state: StateDict, rows: slice = _ALL_ROWS) -> RestoreResult:
        self._set_outputs(rows=rows)

        def is_exact() -> bool:
            # Replay cannot repeat a modification by other code, but a later snapshot includes it.
            return self._has_outputs(state["outputs"][: 2 if log.was_accessed else None], rows)

        return log.load_state_dict(state["log"], state["attributes"], is_exact)


class BuiltinTaskTracker(_OutputTracker):
    """A built-in task's episode depends only on its generator's initial state and its actions."""

    def __init__(self, env: BatchedEnv) -> None:
        super().__init__(env)
        del self._outputs[1:]
        self._rng_states: list[Mapping[str, object]] = [{}] * env.num_envs
        self._steps: list[tuple[Ids, Array]] = []
        # The index in `_steps` of each episode's first step.
        self._starts = np.zeros(env.num_envs, np.int64)

    def record_reset(self, ids: Ids, seeds: Seeds, options: ResetOptions) -> None:
        self._starts[ids] = len(self._steps)
        for index in ids.tolist():
            self._rng_states[index] = self._env.generators[index].bit_generator.state

    def record_start(self, ids: Ids, observations: Array) -> None:
        self._observations[ids] = observations

    def record_step(self, actions: Array, ids: Ids, step: Step) -> None:
        # The observations suffice to verify a built-in task's replay.
        self._observations[_ALL_ROWS if len(ids) == len(self._starts) else ids] = step.observations
        self._steps.append((ids, actions))
        if len(self._steps) % _TRIM_INTERVAL == 0:
            first = self._starts.min()
            del self._steps[:first]
            self._starts -= first

    def state_dict(self) -> StateDict:
        """Return the state. `actions` has each environment's episode in turn."""
        env, ids, actions = self._env, [], []
        for index in range(self._starts.min(), len(self._steps)):
            step_ids, step_actions = self._steps[index]
            mask = self._starts[step_ids] <= index
            ids.append(step_ids[mask].astype(np.uint16))
            actions.append(step_actions[mask])
        order = np.argsort(np.concatenate(ids), kind="stable") if ids else None
        current = (env.generators[index].bit_generator.state for index in range(env.num_envs))
        return {
            "initial_rng": np.array(list(map(encode_rng_state, self._rng_states)), np.uint64),
            "current_rng": np.array(list(map(encode_rng_state, current)), np.uint64),
            "lengths": env.elapsed_steps.copy(),
            "actions": np.concatenate(actions)[order] if ids else np.zeros(0),
            "outputs": self._get_outputs(),
        }

    def load_state_dict(self, state: StateDict) -> RestoreResult:
        env, lengths = self._env, state["lengths"]
        load_generators(env, state["initial_rng"])
        env.reset(env.all_ids)
        offsets = lengths.cumsum() - lengths
        for index in range(lengths.max()):
            ids = np.flatnonzero(lengths > index)
            step = env.step(state["actions"][offsets[ids] + index], ids)
            if (step.terminated & (lengths[ids] > index + 1)).any():
                break
        load_generators(env, state["current_rng"])
        if self._has_outputs(state["outputs"]):
            return RestoreResult()
        return describe_replay_mismatch(env)


def load_generators(env: BatchedEnv, states: Array) -> None:
    for index, words in enumerate(states):
        set_rng_state(env.generators.setdefault(index, np.random.default_rng(0)), words)


def describe_replay_mismatch(env: BatchedEnv) -> RestoreResult:
    reason = "action replay gave different observations or rewards"
    return RestoreResult(False, (f"the episodes of {env.name} ({reason})",))


class UserTaskTracker(_OutputTracker):
    """Saves any other `BatchedEnv`, whose environments may share state."""

    def __init__(self, env: BatchedEnv) -> None:
        super().__init__(env)
        self._attributes = attributes = AttributeTracker(
            env, exclude=EXCLUDED_ATTRIBUTES, reflect_owners=True
        )
        self._log = ActionLog(env, env.all_ids, attributes, _MAX_TASK_SNAPSHOT_INTERVAL)
        self._logs = [self._log]

    def record_reset(self, ids: Ids, seeds: Seeds, options: ResetOptions) -> None:
        self._log.record_reset(ids, seeds, options)

    def record_step(self, actions: Array, ids: Ids, step: Step) -> None:
        super().record_step(actions, ids, step)
        self._log.record_step(actions, ids)

    def state_dict(self) -> StateDict:
        state = {"log": self._log.state_dict(), "attributes": self._attributes.state_dict()}
        return {**state, **self._get_common_state()}

    def _get_common_state(self) -> StateDict:
        rng = self._env.global_rng
        return {"outputs": self._get_outputs(), "global_rng": rng and rng.state_dicts()}

    def load_state_dict(self, state: StateDict) -> RestoreResult:
        rng, result = self._env.global_rng, RestoreResult()
        # Replay depends on which generators are in use, and then advances the step count.
        if rng:
            rng.load_state_dicts(state["global_rng"])
        if "log" in state:
            result = self._load_log(self._log, state)
        if rng:
            rng.load_state_dicts(state["global_rng"])
        self._set_outputs(state["outputs"])
        return result

    def get_custom_state(self) -> StateDict:
        env = self._env
        is_complete = _saves_own_simulation(env, "_advance")
        return {
            **(self._get_common_state() if is_complete else self.state_dict()),
            "generators": [env.generators[index] for index in range(env.num_envs)],
            "elapsed_steps": env.elapsed_steps.copy(),
            "custom": env.state_dict(),
        }

    def load_custom_state(self, state: StateDict) -> RestoreResult:
        """Load the result of `get_custom_state`. The user's methods run last."""
        env = self._env
        if "log" not in state:
            env.reset(env.all_ids, range(env.num_envs))
        self.load_state_dict(state)
        env.generators.update(enumerate(state["generators"]))
        env.elapsed_steps[:] = state["elapsed_steps"]
        result = env.load_state_dict(state["custom"])
        return result if isinstance(result, RestoreResult) else RestoreResult()


class GymnasiumTracker(_OutputTracker):
    """Saves each Gymnasium environment separately, so that any worker process can load it.

    Args:
        env: The batch.
        chains: Each environment's layers, from the outermost wrapper to the base environment.
        task: The batched task beneath the wrappers, if any. It is saved separately.
    """

    def __init__(
        self, env: BatchedEnv, chains: Sequence[Sequence[object]], task: BatchedEnv | None = None
    ) -> None:
        super().__init__(env)
        self._attributes = [
            AttributeTracker(
                *chain, exclude=EXCLUDED_ATTRIBUTES, ignore=(chain[-1], task) if task else ()
            )
            for chain in chains
        ]
        needs_replay = not (task or _saves_own_simulation(chains[0][-1], "step"))
        self._logs = [
            ActionLog(
                env, env.all_ids[index : index + 1], attributes, _MAX_GYMNASIUM_SNAPSHOT_INTERVAL
            )
            for index, attributes in enumerate(self._attributes if needs_replay else ())
        ]

    def record_reset(self, ids: Ids, seeds: Seeds, options: ResetOptions) -> None:
        for row, index in enumerate(ids.tolist() if self._logs else ()):
            self._logs[index].record_reset(ids[row : row + 1], seeds[row : row + 1], options)

    def record_step(self, actions: Array, ids: Ids, step: Step) -> None:
        super().record_step(actions, ids, step)
        if logs := self._logs:
            for index, action in zip(ids.tolist(), actions[:, np.newaxis].copy(), strict=True):
                logs[index].actions.append(action)

    def state_dict(self) -> StateDict:
        env = self._env
        states = [
            {
                "log": self._logs[index].state_dict() if self._logs else None,
                "attributes": self._attributes[index].state_dict(),
                "outputs": self._get_outputs(slice(index, index + 1)),
                "elapsed_steps": int(env.elapsed_steps[index]),
                "global_rng": env.global_rng and env.global_rng.get_env_state(index),
            }
            for index in range(env.num_envs)
        ]
        return {"envs": states}

    def load_state_dict(self, state: StateDict) -> RestoreResult:
        env, states = self._env, state["envs"]
        rng_states = [each["global_rng"] for each in states]
        # Replay depends on which generators are in use, and then advances the step count.
        if env.global_rng:
            env.global_rng.load_state_dicts(rng_states)
        results = [self._load_env(k, each) for k, each in enumerate(states) if "attributes" in each]
        if env.global_rng:
            env.global_rng.load_state_dicts(rng_states)
        if not results:
            # A migration has set the attributes, and replays the episodes next.
            self.restart_log()
        return RestoreResult.merge(results)

    def _load_env(self, index: int, state: StateDict) -> RestoreResult:
        env, rows = self._env, slice(index, index + 1)
        if self._logs and state["log"]:
            result = self._load_log(self._logs[index], state, rows)
        else:
            env.reset(env.all_ids[rows], [0])
            unrestored = self._attributes[index].load_state_dict(state["attributes"])
            result = RestoreResult(True, tuple(unrestored))
        self._set_outputs(state["outputs"], rows)
        env.elapsed_steps[index] = state["elapsed_steps"]
        return result
