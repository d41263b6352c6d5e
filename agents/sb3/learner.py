"""Construction, checkpoints and loading of a model whose networks are SB3's own."""

import warnings
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import flatdim
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv

from rlkit.agents.autograd.extractors import build_extractor, resolve_features
from rlkit.agents.compute import check_network_size, check_replay_size, check_rollout_size
from rlkit.agents.devices import choose_hardware
from rlkit.agents.export.to_sb3 import make_spaces_env
from rlkit.agents.off_policy.replay_state import check_replay_settings, truncate_episodes
from rlkit.agents.sb3.constraints import NetArch
from rlkit.agents.sb3.factory import build_model
from rlkit.agents.sb3.normalization import normalize_observations
from rlkit.agents.sb3.policy import SB3Policy
from rlkit.agents.sb3.settings import SB3Settings, get_algorithm_class
from rlkit.agents.sb3.space_adapter import SpaceAdapter, SpaceAdapterVecEnv
from rlkit.agents.sb3.state import describe_training_state, restore_legacy_attributes, track_changes
from rlkit.agents.sb3_learner import SB3Learner
from rlkit.arrays import Array
from rlkit.batched import BatchedEnv
from rlkit.checkpoint.action_log import EpisodesInProgress
from rlkit.checkpoint.state_dict import (
    GroupAccessor,
    RestoreResult,
    StateSpec,
    capture_state,
    restore_state,
)
from rlkit.errors import NumericalError
from rlkit.files.storage import ArrayArchive
from rlkit.learner import Hardware, LearnerOptions, can_resume_exactly, read_checkpoint_spaces
from rlkit.rng import IsolatedGlobalRng
from rlkit.seeds import derive_seed
from rlkit.spaces import Spaces

# With at least this many steps per rollout, every update is logged, as for rlkit's PPO.
_MIN_LOGGED_ROLLOUT_STEPS = 256
_SB3_DEFAULT_WIDTHS = {"sac": (256, 256), "td3": (400, 300)}
# If a resume changes one of these keys, the arrays with these prefixes are initialized again.
_STATE_PREFIXES_BY_KEY = {
    "ent_coef": ("learner.parts.log_ent_coef", "learner.parts.ent_coef_"),
    "use_rms_prop": ("learner.parts.policy.optimizer.",),
    "noise_type": ("learner.action_noise.",),
    "noise_std": ("learner.action_noise.",),
    "normalize_rewards": ("learner.returns.", "learner.normalizer."),
}
# So are these if they are absent. Unlike the flat Adam, torch's has no state before its first step,
# and a callback may have removed the entropy coefficient's optimizer.
_OPTIONAL_STATE_PREFIXES = tuple(
    f"learner.parts.{name}"
    for name in ("actor.optimizer.", "critic.optimizer.", "ent_coef_optimizer.", "log_ent_coef")
)


class SB3ModelLearner(SB3Learner):
    """SB3's code uses the global RNGs, so the model must run inside `self._rng.activate()`."""

    policy: SB3Policy
    _venv: SpaceAdapterVecEnv

    def __init__(
        self,
        env: BatchedEnv,
        settings: SB3Settings,
        options: LearnerOptions,
        model_class: type[BaseAlgorithm],
    ) -> None:
        spaces = Spaces.from_env(env)
        settings = resolve_features(settings, spaces.raw_observation)
        adapter, observation_size = SpaceAdapter(spaces, settings), flatdim(env.observation_space)
        rollout_steps = env.num_envs * (settings.get_argument("n_steps") or 1)
        if buffer_size := settings.get_argument("buffer_size"):
            check_replay_size(env.observation_space, buffer_size)
        else:
            check_rollout_size(rollout_steps, observation_size)
        self._rng = IsolatedGlobalRng(derive_seed(options.seed, "stock SB3"), options.device)
        venv = SpaceAdapterVecEnv(env, adapter, self._rng)
        with self._rng.activate():
            if settings.features != "flat":
                build_extractor(settings, adapter.layout, torch.zeros(3, observation_size))
            model = build_model(model_class, settings, venv, adapter.layout, options.device)
        self._optimize_model(model, options.precision)
        model.finished = venv.finished
        model.action_space.seed(derive_seed(options.seed, "random actions"))
        is_on_policy = isinstance(model, OnPolicyAlgorithm)
        has_long_rollouts = (
            is_on_policy and model.n_steps * model.n_envs >= _MIN_LOGGED_ROLLOUT_STEPS
        )
        super().__init__(model, venv, options, has_long_rollouts)
        self.policy = SB3Policy(spaces, model, adapter, options.seed)
        spaces.masked = self.policy.supports_action_masks
        self._tracked_state = {
            "action_noise": track_changes(model.action_noise, self.unrestored),
            "normalizer": track_changes(model.get_vec_normalize_env(), self.unrestored),
        }
        # Reject invalid `checkpoint_attributes` before training.
        capture_state(self._describe_training_state())

    @abstractmethod
    def _optimize_model(self, model: Any, precision: str) -> None: ...

    @classmethod
    def choose_hardware(
        cls, env: BatchedEnv, settings: SB3Settings, device: str, precision: str
    ) -> Hardware:
        batch_size = getattr(settings, "batch_size", None) or 1
        net_arch = (settings.policy_kwargs or {}).get("net_arch", settings.net_arch)
        if net_arch is None:
            net_arch = _SB3_DEFAULT_WIDTHS.get(settings.algorithm, ())
        networks = dict(net_arch) if isinstance(net_arch, NetArch | dict) else {"pi": net_arch}
        for widths in networks.values():
            check_network_size(env.observation_space, widths or (), batch_size)
        precision = precision if "bfloat16" in settings.precisions else "float32"
        workload = settings.num_envs, batch_size, 1
        return choose_hardware(env, settings, networks["pi"], workload, device, precision)

    @classmethod
    def load_policy(cls, checkpoint: ArrayArchive, seed: int) -> SB3Policy:
        saved, spaces = checkpoint.description["agent"], read_checkpoint_spaces(checkpoint)
        # Acting needs no replay buffer, whose class may require a real environment.
        excluded = "replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage"
        config = {key: value for key, value in saved.items() if key not in excluded}
        config |= {"buffer_size": 1} if "buffer_size" in saved else {}
        settings = SB3Settings.get_settings_class(saved["algorithm"]).validate_config(
            config, "agent."
        )
        adapter = SpaceAdapter(spaces, settings)
        # SB3's PPO and TRPO reject a rollout of one step in total.
        num_envs = min(settings.num_envs, 2) if settings.get_argument("n_steps") == 1 else 1
        env = DummyVecEnv(
            [lambda: make_spaces_env(adapter.layout.space, adapter.action_space)] * num_envs
        )
        # SB3 warns about sizes that were chosen for more environments.
        with IsolatedGlobalRng(0).activate(), warnings.catch_warnings(action="ignore"):
            model_class = get_algorithm_class(settings.algorithm)
            # A schedule function would make an exported zip depend on the user's module.
            model = build_model(
                model_class, settings, env, adapter.layout, "cpu", include_schedules=False
            )
        if "buffer_size" in saved:
            model.buffer_size = saved["buffer_size"]
        policy = SB3Policy(spaces, model, adapter, seed)
        restore_state({"policy": policy.describe_state()}, checkpoint.arrays)
        policy.network.set_training_mode(False)
        return policy

    def restore(self, checkpoint: ArrayArchive) -> RestoreResult:
        if can_resume_exactly(checkpoint):
            saved, current = checkpoint.description["agent"], self._settings.model_dump(mode="json")
            check_replay_settings(saved, current)
            changed_keys = [key for key in current if current[key] != saved.get(key)]
            restore_legacy_attributes(self.model, checkpoint.arrays)
            arrays = self._reinitialize_arrays(checkpoint.arrays, changed_keys)
            checkpoint = checkpoint._replace(arrays=arrays)
        self._venv.steps = int(checkpoint.description["steps"])
        return super().restore(checkpoint)

    def _reinitialize_arrays(
        self, arrays: dict[str, Array], changed_keys: list[str]
    ) -> dict[str, Array]:
        """Return `arrays` with initial values for the state that is obsolete or absent."""
        obsolete = [
            prefix for key in changed_keys for prefix in _STATE_PREFIXES_BY_KEY.get(key, ())
        ]
        absent = [p for p in _OPTIONAL_STATE_PREFIXES if not any(k.startswith(p) for k in arrays)]
        prefixes = (*obsolete, *absent)
        initial = capture_state({"learner": self._describe_training_state()})
        kept = {key: array for key, array in arrays.items() if not key.startswith(prefixes)}
        return kept | {key: array for key, array in initial.items() if key.startswith(prefixes)}

    def _check_weights_finite(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.policy.network.parameters()):
            raise NumericalError(
                f"{type(self.model).__name__}'s weights are not finite at step "
                f"{self.model.num_timesteps:,}. Lower agent.learning_rate."
            )

    def _describe_policy_state(self) -> StateSpec:
        self._check_weights_finite()
        return self.policy.describe_state()

    def _describe_training_state(self) -> StateSpec:
        rng_state = GroupAccessor(self._rng.state_dict, self._rng.load_state_dict)
        return {
            **describe_training_state(self.model, self.unrestored),
            **self._tracked_state,
            "streams": rng_state,
        }

    def _get_episodes(self) -> EpisodesInProgress | None:
        observations = self._venv.raw_observations
        return (
            None if observations is None else EpisodesInProgress(observations, self._venv.term_sums)
        )

    def _continue_episodes(self, episodes: EpisodesInProgress, restarted: bool) -> None:
        model, normalizer = self.model, self.model.get_vec_normalize_env()
        self._venv.term_sums = episodes.reward_sums
        model._last_original_obs = self._venv.set_observations(episodes.observations)
        model._last_obs = normalize_observations(model._last_original_obs, normalizer)
        if restarted:
            model._last_episode_starts = np.ones(model.n_envs, bool)
            truncate_episodes(getattr(model, "replay_buffer", None))
            if normalizer:
                normalizer.returns = np.zeros(model.n_envs)
