"""The parts of SB3's model interface that callbacks use, for the built-in PPO and DQN."""

import io
import zipfile
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from rlkit.adapters.to_sb3 import BatchedVecEnv
from rlkit.agents.export.to_sb3 import save_sb3_model
from rlkit.agents.metrics_logger import MetricsLogger
from rlkit.agents.network_policy import NetworkPolicy, extract_policy_weights
from rlkit.agents.nn.adam import FlatAdam
from rlkit.agents.settings import NetworkSettings
from rlkit.arrays import Bools
from rlkit.checkpoint.state_dict import StateSpec
from rlkit.errors import InputError
from rlkit.runs.directory import read_policy
from rlkit.runs.training_log import FinishedEpisodes


class SB3CompatibilityMixin(BaseAlgorithm):
    settings: NetworkSettings
    policy: NetworkPolicy  # type: ignore[assignment]
    has_callbacks = False

    def attach_env(self, env: BatchedVecEnv) -> None:
        """Use `env` unwrapped. SB3's `set_env` transposes images and rejects unbounded Boxes."""
        self.env, self.n_envs = env, env.num_envs
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.set_logger(MetricsLogger())
        # Episodes that have ended and are not yet logged.
        self.finished: list[FinishedEpisodes] = []

    @property
    def supports_cuda_graphs(self) -> bool:
        """False if a callback may change settings or user code runs: a graph replays neither."""
        return not (self.has_callbacks or self.policy.runs_user_code)

    def get_action_masks(self, env: BatchedVecEnv) -> Bools | None:
        """Return the valid actions per environment, or None if there are no masks to apply."""
        masks = env.action_masks() if self.settings.action_masks else None
        self.policy.spaces.masked |= masks is not None
        return masks

    def lr_schedule(self, progress_remaining: float) -> float:
        """Return the learning rate. As in SB3, a callback may replace this method."""
        if callable(self.learning_rate):
            return float(self.learning_rate(progress_remaining))
        is_linear = self.settings.schedule == "linear"
        return float(self.learning_rate * (progress_remaining if is_linear else 1))

    def get_current_settings[S: NetworkSettings](self, settings: S, progress_remaining: float) -> S:
        """Return `settings` with schedules evaluated and callbacks' assignments applied."""
        values = {name: getattr(self, name) for name in settings.sb3_keywords}
        values = {k: v(progress_remaining) if callable(v) else v for k, v in values.items()}
        for name in values.keys() & {"n_steps", "buffer_size"}:
            if values[name] != getattr(settings, name):
                raise InputError(
                    f"A callback set model.{name} = {values[name]}, which cannot change during a "
                    f"run; expected {getattr(settings, name)}."
                )
        if not isinstance(self.policy.optimizer, FlatAdam):
            raise InputError(
                f"A callback replaced model.policy.optimizer with a "
                f"{type(self.policy.optimizer).__name__}, which is not supported. Edit its "
                "param_groups, or set agent.algorithm to SB3's class."
            )
        if "train_freq" in values:
            values["train_freq"] = getattr(values["train_freq"], "frequency", values["train_freq"])
        return settings.model_copy(update=values)

    def describe_rng_state(self) -> StateSpec:
        return self.policy.describe_rng_state()

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: object = "auto"
    ) -> None:
        """Load the result of `get_parameters`, or the policy in a zip that a callback saved."""
        if isinstance(load_path_or_dict, dict):
            super().set_parameters(load_path_or_dict, exact_match)
        else:
            weights = extract_policy_weights(read_policy(add_zip_suffix(load_path_or_dict)))
            self.policy.load_state_dict(weights, strict=exact_match)
        self.policy.weights.update_bfloat16_copy()

    def save(
        self, path: str | Path | io.BufferedIOBase, exclude: object = None, include: object = None
    ) -> None:
        """Write a zip for SB3's `load`.

        If SB3 has no equivalent policy, a callback gets an empty zip, to which `SB3Learner` adds
        the policy for `rlkit.load`.
        """
        try:
            model = self.policy.to_sb3_model()
        except InputError:
            if not self.has_callbacks:
                raise
            zipfile.ZipFile(path, "w").close()
        else:
            save_sb3_model(model, path)


def add_zip_suffix(path: str | Path) -> Path:
    """Append ".zip" to a path that has no suffix, as SB3 does."""
    return Path(path) if Path(path).suffix else Path(f"{path}.zip")
