"""SB3 callbacks in a run: checkpointing their state, and what they assign on the model."""

import json
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from operator import attrgetter, is_not
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import TypedDict

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv
from torch.optim import Optimizer

from rlkit.agents.metrics_logger import MetricsLogger
from rlkit.arrays import Array
from rlkit.batched import BatchedEnv
from rlkit.checkpoint.environment import EXCLUDED_ATTRIBUTES, get_env_state, load_env_state
from rlkit.checkpoint.fallback import AttributeTracker
from rlkit.checkpoint.state_dict import StateDict
from rlkit.progress import log_message
from rlkit.rng import GlobalRngTracker, fork_global_rng

# References to the run, wall-clock times and handles of the current process.
_EXCLUDED_ATTRIBUTES = EXCLUDED_ATTRIBUTES | {
    "BaseCallback": ("model", "parent", "locals", "globals"),
    "DummyVecEnv": ("buf_infos",),
    "SubprocVecEnv": ("remotes", "work_remotes", "processes"),
    "VecEnvWrapper": ("class_attributes",),
    # `PPOLearner` sets this for the duration of training.
    "VecNormalize": ("norm_obs",),
    "VecMonitor": ("t_start", "results_writer"),
}
# The `agent` fields that override a model attribute, where they are not just its name.
_RECIPE_KEYS = {"lr_schedule": ("learning_rate", "schedule")}


class _CallbackState(TypedDict):
    n_calls: int
    attributes: dict[str, Array]
    # None until the first evaluation.
    eval_env: dict[str, Array] | None
    # None for an environment whose `state_dict` failed.
    batched_envs: list[StateDict | None]
    worker_rngs: list[np.random.Generator]
    # The comment of a best_model.zip that existed before the run started.
    stale_best_model: bytes


class RunnerState(TypedDict):
    callbacks: dict[str, _CallbackState]
    assignments: dict[str, Array]
    unsaved_assignments: list[str]
    optimizer_options: dict[tuple[str, int, str], object]
    episode_infos: list[dict[str, object]]
    episode_successes: list[bool]
    update_count: int
    scalars: dict[str, float]
    global_rng: dict[str, object]


class _CallbackTracker:
    """Saves and restores one callback, without the callbacks nested in it."""

    def __init__(self, callback: BaseCallback, ignored: Sequence[object]) -> None:
        self.callback, self.eval_env = callback, get_eval_env(callback)
        ignored = [value for value in ignored if value is not callback]
        envs = [self.eval_env] if self.eval_env else []
        track = partial(AttributeTracker, exclude=_EXCLUDED_ATTRIBUTES)
        # A `BatchedEnv`, such as the core of `gym.make("rlkit/...")`, is saved by action replay.
        reachable = track(callback, *envs, ignore=ignored).objects.values()
        self._batched_envs = [
            x for x in reachable if isinstance(x, BatchedEnv) and all(x is not y for y in ignored)
        ]
        for env in self._batched_envs:
            env.track_state()
        self._attributes = track(callback, ignore=[*envs, *self._batched_envs, *ignored])
        self._env_attributes = track(*envs, ignore=[*self._batched_envs, *ignored])
        directory = getattr(callback, "best_model_save_path", None)
        self.best_model_path = Path(directory, "best_model.zip") if directory else None
        self.stale_best_model = _read_zip_comment(self.best_model_path)

    def _get_worker_env(self) -> SubprocVecEnv | None:
        env = self.eval_env and self.eval_env.unwrapped
        return env if isinstance(env, SubprocVecEnv) and not env.closed else None

    def state_dict(self) -> _CallbackState:
        workers = self._get_worker_env()
        # An environment need not support `state_dict` before its first reset.
        is_used = getattr(self.callback, "last_mean_reward", None) != -np.inf
        return {
            "n_calls": self.callback.n_calls,
            "attributes": self._attributes.state_dict(),
            "eval_env": self._env_attributes.state_dict() if is_used else None,
            "batched_envs": [_try_get_env_state(env) for env in self._batched_envs if is_used],
            "worker_rngs": workers.get_attr("np_random") if workers else [],
            "stale_best_model": self.stale_best_model,
        }

    def load_state_dict(self, state: _CallbackState) -> list[str]:
        """Return the paths of the attributes that were not restored."""
        name, unrestored = type(self.callback).__name__, list[str]()
        for env, env_state in zip(self._batched_envs, state["batched_envs"], strict=False):
            if env_state is None:
                unrestored.append(f"{name}'s environment {env.name}")
            else:
                unrestored += load_env_state(env, env_state).unrestored
        unrestored += self._attributes.load_state_dict(state["attributes"])
        self.callback.n_calls, self.stale_best_model = state["n_calls"], state["stale_best_model"]
        if state["eval_env"]:
            # Each evaluation starts with a reset, so a native simulator's state is not needed.
            unrestored += self._env_attributes.load_state_dict(state["eval_env"], replayed=True)
        if workers := self._get_worker_env():
            for index, rng in enumerate(state["worker_rngs"][: workers.num_envs]):
                workers.set_attr("np_random", rng, index)
            unrestored.append(f"{name}.eval_env (SubprocVecEnv, except np_random)")
        return unrestored


class CallbackRunner(CallbackList):
    """The root callback of a run. It restores a checkpoint's state after `on_training_start`.

    On resume, callbacks are matched by class name, and then by order.
    """

    def __init__(self, model: BaseAlgorithm, callbacks: list[BaseCallback]) -> None:
        super().__init__(callbacks)
        self.model = model
        self._trackers: dict[str, _CallbackTracker] = {}
        # The model attributes that callbacks have assigned, with the latest value of each.
        self._assignments: dict[str, object] = {}
        self._initial_assignments: dict[str, object] = {}
        self._initial_options = self._get_optimizer_options()
        # The state of a callback that this resume lacks is kept for a later one.
        self._absent_states: dict[str, _CallbackState] = {}
        self._pending_state: RunnerState | None = None
        self._overridden_keys: Collection[str] = ()
        self._is_resumed = False
        self._global_rng = GlobalRngTracker()

    def iter_callbacks(self) -> Iterator[BaseCallback]:
        """Yield every callback once, including nested ones."""
        callbacks: list[BaseCallback] = [self]
        for callback in callbacks:
            for name, value in vars(callback).items():
                for child in value if isinstance(value, list | tuple) else [value]:
                    is_child = isinstance(child, BaseCallback) and name != "parent"
                    if is_child and all(child is not other for other in callbacks):
                        callbacks.append(child)
                        yield child

    def _run_hook[Result](self, hook: Callable[[], Result]) -> Result:
        """Call `hook`, and record the model attributes that it assigns."""
        attributes = vars(self.model)
        before = attributes.copy()
        # SB3 calls hooks with gradients enabled. rlkit's collectors disable them for the rollout.
        with torch.enable_grad():
            result = hook()
        if len(before) != len(attributes) or any(map(is_not, before.values(), attributes.values())):
            changed = [k for k, value in attributes.items() if before.get(k, self) is not value]
            self._assignments |= {name: attributes[name] for name in changed}
        return result

    def _init_callback(self) -> None:
        # What this samples is not checkpointed unless it changes, so a resume must sample the same.
        with fork_global_rng(0):
            self._run_hook(super()._init_callback)
        model, callbacks, counts = self.model, list(self.iter_callbacks()), Counter[str]()
        venv = self.training_env.unwrapped
        ignored = [model, model.policy, model.logger, model.env, venv, getattr(venv, "core", None)]
        ignored += [*self._get_optimizers().values(), *callbacks]
        for callback in callbacks:
            counts[name := type(callback).__name__] += 1
            self._trackers[f"{name} {counts[name]}"] = _CallbackTracker(callback, ignored)

    def _on_training_start(self) -> None:
        # On resume, this must not advance the restored generators.
        with fork_global_rng(0) if self._pending_state else nullcontext():
            self._run_hook(super()._on_training_start)
        self._initial_assignments = self._assignments.copy()
        if self._pending_state:
            unrestored, self._pending_state = self._apply_state(self._pending_state), None
            if unrestored:
                log_message(
                    "This resume may not be exact. The checkpoint cannot restore what callbacks "
                    f"changed in: {', '.join(unrestored)}."
                )
        elif self._is_resumed:
            for callback in self.iter_callbacks():
                if isinstance(callback, EvalCallback):
                    _load_evaluation_log(callback)

    def _on_rollout_start(self) -> None:
        self._run_hook(super()._on_rollout_start)

    def _on_step(self) -> bool:
        return self._run_hook(super()._on_step)

    def _on_rollout_end(self) -> None:
        self._run_hook(super()._on_rollout_end)

    def _get_optimizers(self) -> dict[str, Optimizer]:
        names, _ = self.model._get_torch_save_params()
        parts = {name: attrgetter(name)(self.model) for name in names}
        return {name: part for name, part in parts.items() if isinstance(part, Optimizer)}

    def _get_optimizer_options(self) -> dict[tuple[str, int, str], object]:
        return {
            (name, index, key): value
            for name, optimizer in self._get_optimizers().items()
            for index, group in enumerate(optimizer.param_groups)
            for key, value in group.items()
            if key != "params"
        }

    def _make_assignment_tracker(self) -> tuple[dict[str, object], AttributeTracker]:
        """Return an empty namespace, and a tracker that serializes what is put in it."""
        # The second owner allows the tracker to create instances of SB3's schedule classes.
        owners = SimpleNamespace(), ConstantSchedule(0)
        return vars(owners[0]), AttributeTracker(*owners, ignore=[self.model])

    def get_state(self) -> RunnerState:
        if self._pending_state:
            return self._pending_state
        model, (namespace, tracker), unsaved = self.model, self._make_assignment_tracker(), []
        for name in sorted(self._assignments.keys() & vars(model).keys()):
            namespace[name] = value = vars(model)[name]
            # A saved method would be bound to a stale copy of its callback.
            if isinstance(value, MethodType) or tracker.find_unsaved():
                del namespace[name]
                # `on_training_start` repeats its assignments on resume.
                if value is not self._initial_assignments.get(name):
                    unsaved.append(name)
        options = self._get_optimizer_options().items()
        callback_states = {key: value.state_dict() for key, value in self._trackers.items()}
        return {
            "callbacks": self._absent_states | callback_states,
            "assignments": tracker.state_dict(),
            "unsaved_assignments": unsaved,
            "optimizer_options": {k: v for k, v in options if v != self._initial_options.get(k)},
            # "t" is a wall-clock time, which would make checkpoints nondeterministic.
            "episode_infos": [info | {"t": 0.0} for info in model.ep_info_buffer or ()],
            "episode_successes": list(model.ep_success_buffer or ()),
            "update_count": model._n_updates,
            "scalars": MetricsLogger.get_scalars(model.logger),  # type: ignore[arg-type]
            "global_rng": self._global_rng.state_dict(),
        }

    def schedule_restore(self, state: RunnerState | None, overridden_keys: Collection[str]) -> None:
        """Restore `state` when training starts, except the recipe keys in `overridden_keys`."""
        self._pending_state, self._overridden_keys, self._is_resumed = state, overridden_keys, True
        # Not when training starts, because SB3's algorithms then run with generators of their own.
        self._global_rng.load_state_dict(state["global_rng"] if state else {})

    def _is_overridden(self, attribute: str) -> bool:
        fields = _RECIPE_KEYS.get(attribute, [attribute])
        return any(f"agent.{field}" in self._overridden_keys for field in fields)

    def _apply_state(self, state: RunnerState) -> list[str]:
        """Return the paths of the attributes that were not restored."""
        model, (namespace, tracker) = self.model, self._make_assignment_tracker()
        paths = tracker.load_state_dict(state["assignments"]) + state["unsaved_assignments"]
        names = [path.removeprefix("SimpleNamespace.") for path in paths]
        unrestored = [f"model.{name}" for name in names if not self._is_overridden(name)]
        assignments = {k: v for k, v in namespace.items() if not self._is_overridden(k)}
        vars(model).update(assignments)
        self._assignments |= assignments
        optimizers = self._get_optimizers()
        for (name, index, key), value in state["optimizer_options"].items():
            try:
                optimizers[name].param_groups[index][key] = value
            except LookupError:
                unrestored.append(f"model.{name}.param_groups[{index}]['{key}']")
        assert model.ep_info_buffer is not None
        assert model.ep_success_buffer is not None
        model.ep_info_buffer += state["episode_infos"]
        model.ep_success_buffer += state["episode_successes"]
        model._n_updates = state["update_count"]
        model.logger.name_to_value.update(state["scalars"])
        for key, callback_state in state["callbacks"].items():
            if key in self._trackers:
                unrestored += self._trackers[key].load_state_dict(callback_state)
            else:
                self._absent_states[key] = callback_state
        return unrestored

    def make_zip_comment(self, path: Path) -> bytes | None:
        """Return the comment for a model zip at `path`, or None if `path` must not be overwritten.

        The comment of an `EvalCallback`'s best_model.zip holds its score. After a resume the file
        may be newer than the checkpoint, and better than the restored `best_mean_reward`.
        """
        for tracker in self._trackers.values():
            if tracker.best_model_path == path and isinstance(tracker.callback, EvalCallback):
                score, existing = tracker.callback.last_mean_reward, _read_zip_comment(path)
                is_from_run = self._is_resumed and existing not in (b"", tracker.stale_best_model)
                if is_from_run and json.loads(existing)["mean_reward"] > score:
                    return None
                record = {"mean_reward": score, "steps": self.model.num_timesteps}
                return json.dumps(record).encode()
        return b""


def get_eval_env(callback: BaseCallback) -> VecEnv | None:
    """Return the `eval_env` of an `EvalCallback`, or of a callback that follows its convention."""
    env = getattr(callback, "eval_env", None)
    return env if isinstance(env, VecEnv) else None


def _try_get_env_state(env: BatchedEnv) -> StateDict | None:
    """Return None if `env` cannot be saved, as before its first reset. The resume reports that."""
    with suppress(Exception):
        return get_env_state(env)
    return None


def _read_zip_comment(path: Path | None) -> bytes:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path or "") as archive:
        return archive.comment
    return b""


def _load_evaluation_log(callback: EvalCallback) -> None:
    """Continue from evaluations.npz, for a checkpoint that holds no callback state."""
    path = Path(f"{callback.log_path}.npz")
    if callback.log_path and zipfile.is_zipfile(path):
        log: Mapping[str, Array] = dict(np.load(path))
        count = int((log["timesteps"] <= callback.num_timesteps).sum())
        callback.evaluations_timesteps = log["timesteps"][:count].tolist()
        callback.evaluations_results = log["results"][:count].tolist()
        callback.evaluations_length = log["ep_lengths"][:count].tolist()
        callback.evaluations_successes = log.get("successes", np.empty(0))[:count].tolist()
        callback.best_mean_reward = float(log["results"].mean(1).max())
