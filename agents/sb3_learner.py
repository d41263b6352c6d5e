"""The base `Learner` for SB3 models: callbacks, metrics and checkpoint state."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

from rlkit.adapters.to_sb3 import BatchedVecEnv
from rlkit.agents.callbacks import CallbackRunner
from rlkit.agents.compute import configure_deterministic_torch
from rlkit.agents.sb3_compatibility import add_zip_suffix
from rlkit.agents.tensor_state import describe_module_state
from rlkit.batched import BatchedEnv
from rlkit.checkpoint.action_log import EpisodesInProgress
from rlkit.checkpoint.serialization import decode_state, encode_state
from rlkit.checkpoint.state_dict import RestoreResult, StateSpec
from rlkit.errors import InputError
from rlkit.files.atomic import make_directory, write_bytes
from rlkit.files.storage import POLICY_IN_ZIP, ArrayArchive, serialize_archive
from rlkit.learner import Learner, LearnerOptions


class SB3Learner(Learner):
    """`model` must have `settings`, and append the episodes that end to its list `finished`."""

    def __init__(
        self, model: Any, venv: BatchedVecEnv, options: LearnerOptions, report_every_update: bool
    ) -> None:
        super().__init__(venv.core, model.settings, options)
        self.model, self.policy, self.steps = model, model.policy, 0
        self.resolved_settings = {"agent.features": model.settings.features}
        self._venv, self.logs_every_update = venv, report_every_update
        self.finished_episodes = model.finished
        self._callback_runner: CallbackRunner | None = None
        venv.seed(self._get_seeds("training episodes")[0])

    @classmethod
    def limit_threads(cls, count: int) -> AbstractContextManager[None]:
        return configure_deterministic_torch(count)

    def set_callbacks(self, callbacks: Sequence[object]) -> None:
        if callbacks:
            self._enable_callbacks([_to_callback(callback) for callback in callbacks])

    def _enable_callbacks(self, callbacks: list[BaseCallback]) -> None:
        self._callback_runner = CallbackRunner(self.model, callbacks)
        self._venv.gives_info = self.model.has_callbacks = True
        self.model.save = self._save_zip

    def _save_zip(
        self, path: str | Path | io.BufferedIOBase, *args: object, **kwargs: object
    ) -> None:
        """Call the model's `save`, and add the policy in the format that `rlkit.load` reads."""
        runner = self._callback_runner
        target = path if isinstance(path, io.IOBase) else add_zip_suffix(path)
        comment = runner.make_zip_comment(target) if runner and isinstance(target, Path) else b""
        if comment is None:
            return
        buffer, checkpoint = io.BytesIO(), self.make_policy_checkpoint()
        checkpoint.description["steps"] = self.model.num_timesteps
        type(self.model).save(self.model, buffer, *args, **kwargs)
        with zipfile.ZipFile(buffer, "a") as archive:
            archive.writestr(POLICY_IN_ZIP, serialize_archive("checkpoint", checkpoint))
            archive.comment = comment
        if isinstance(target, Path):
            make_directory(target.parent)
            write_bytes(target, buffer.getvalue())
        else:
            target.write(buffer.getvalue())

    @contextmanager
    def start_training(self, total_steps: int) -> Iterator[None]:
        model = self.model
        model.num_timesteps = self.steps
        # SB3 adds `num_timesteps` to the first argument, so schedules span `total_steps`.
        _, self._callback = model._setup_learn(
            total_steps - self.steps, self._callback_runner, reset_num_timesteps=False
        )
        model._update_current_progress_remaining(self.steps, total_steps)
        self._callback.on_training_start({"self": model, "total_timesteps": total_steps}, {})
        yield
        self._callback.on_training_end()

    def pop_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = self.model.logger.pop_scalars()
        return metrics

    def set_training_env(self, env: BatchedEnv) -> None:
        self._venv.core = env
        super().set_training_env(env)

    def make_checkpoint(self) -> ArrayArchive:
        checkpoint = super().make_checkpoint()
        if self._callback_runner:
            arrays = encode_state(self._callback_runner.get_state())
            checkpoint.arrays.update({f"callbacks.{key}": arrays[key] for key in arrays})
        return checkpoint

    def restore(self, checkpoint: ArrayArchive) -> RestoreResult:
        keys = (key for key in checkpoint.arrays if key.startswith("callbacks."))
        arrays = {key.removeprefix("callbacks."): checkpoint.arrays[key] for key in keys}
        if arrays and not self._callback_runner:
            # Assignments on the model outlast the callbacks that made them.
            self._enable_callbacks([])
        if self._callback_runner:
            saved, current = checkpoint.description["agent"], self._settings.model_dump(mode="json")
            overridden = {f"agent.{key}" for key in current if current[key] != saved.get(key)}
            state = decode_state(arrays) if arrays else None
            self._callback_runner.schedule_restore(state, overridden.union(self.overridden_keys))
        return super().restore(checkpoint)

    def _describe_policy_state(self) -> StateSpec:
        self.model.policy.weights.relink_parameters()
        return describe_module_state(self.model.policy)

    def _describe_training_state(self) -> StateSpec:
        state: StateSpec = self.model.describe_training_state()
        return state

    def _get_episodes(self) -> EpisodesInProgress | None:
        observations = self.model._last_obs
        return (
            None if observations is None else EpisodesInProgress(observations, self._venv.term_sums)
        )

    def _continue_episodes(self, episodes: EpisodesInProgress, restarted: bool) -> None:
        self.model._last_obs, self._venv.term_sums = episodes
        if restarted:
            self.model.discard_episodes()


def _to_callback(value: object) -> BaseCallback:
    if isinstance(value, BaseCallback):
        return value
    if isinstance(value, type) or not callable(value):
        raise InputError(
            f"callbacks contains {value!r}; expected an instance of SB3's BaseCallback or a "
            "function of (locals, globals)."
        )
    return ConvertCallback(value)
