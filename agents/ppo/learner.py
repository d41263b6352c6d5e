"""PPO as a `Learner`, with optional GAIL and behavior cloning."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from rlkit.adapters.tensor_env import TensorEnv
from rlkit.adapters.to_sb3 import BatchedVecEnv
from rlkit.agents.callbacks import get_eval_env
from rlkit.agents.devices import choose_hardware
from rlkit.agents.network_policy import extract_policy_weights
from rlkit.agents.ppo.algorithm import PPO
from rlkit.agents.ppo.policy import ActorCritic
from rlkit.agents.ppo.settings import PPOSettings
from rlkit.agents.sb3_learner import SB3Learner
from rlkit.arrays import Array
from rlkit.batched import BatchedEnv
from rlkit.checkpoint.action_log import EpisodesInProgress
from rlkit.checkpoint.state_dict import RestoreResult
from rlkit.errors import InputError
from rlkit.files.storage import ArrayArchive
from rlkit.learner import Hardware, LearnerOptions, read_checkpoint_spaces


class PPOLearner(SB3Learner):
    model: PPO
    supports_tensor_envs = True

    def __init__(self, env: BatchedEnv, settings: PPOSettings, options: LearnerOptions) -> None:
        venv, (seed, device, precision, sections, demos) = BatchedVecEnv(env), options
        signals, task_weight = [], sections["gail"].task_weight if "gail" in sections else 1.0
        if "gail" in demos and isinstance(env, TensorEnv):
            raise InputError(
                f"gail needs observations on the host, and {env.name} is a tensor environment."
            )
        if "gail" in demos:
            from rlkit.agents.gail import GailReward

            gail = sections["gail"], demos["gail"]
            signals.append(GailReward(venv, *gail, seed, precision, device, settings.pixels))
        model = PPO(venv, settings, seed, precision, signals, device, task_weight)
        super().__init__(model, venv, options, report_every_update=True)
        if signals:
            self.resolved_settings = {**self.resolved_settings, "gail.scale": signals[0].scale}
        self._train_cloning: Callable[[], dict[str, float]] = dict
        if "cloning" in demos:
            from rlkit.agents.cloning import train_behavior_cloning

            arguments = model.policy, sections["cloning"], demos["cloning"], seed, precision
            self._train_cloning = partial(train_behavior_cloning, *arguments)

    @classmethod
    def choose_hardware(
        cls, env: BatchedEnv, settings: PPOSettings, device: str, precision: str
    ) -> Hardware:
        batches_per_step = settings.n_epochs * settings.num_envs / settings.batch_size
        workload = settings.num_envs, settings.batch_size, batches_per_step
        widths = settings.largest_tower + (4 * settings.lstm_size,) * settings.recurrent
        return choose_hardware(env, settings, widths, workload, device, precision)

    @classmethod
    def load_policy(cls, checkpoint: ArrayArchive, seed: int) -> ActorCritic:
        weights, spaces = extract_policy_weights(checkpoint), read_checkpoint_spaces(checkpoint)
        settings = PPOSettings.validate_config(checkpoint.description["agent"], "agent.")
        policy = ActorCritic(spaces, settings, seed, value_heads=len(weights["value_net.bias"]))
        policy.load_state_dict(weights)
        return policy

    @contextmanager
    def start_training(self, total_steps: int) -> Iterator[None]:
        """Also stop a callback's `VecNormalize` from normalizing what the policy normalizes."""
        callbacks = self._callback_runner.iter_callbacks() if self._callback_runner else ()
        envs = filter(None, map(get_eval_env, callbacks))
        self._eval_normalizers = list(filter(None, map(unwrap_vec_normalize, envs)))
        with ExitStack() as stack:
            for normalizer in self._eval_normalizers if self.model.policy.normalizer else ():
                stack.callback(setattr, normalizer, "norm_obs", normalizer.norm_obs)
                normalizer.norm_obs = False
            with super().start_training(total_steps):
                yield

    def collect(self, next_log_step: int) -> bool:
        model = self.model
        # SB3's `sync_envs_normalization` does this when the training env is a `VecNormalize`.
        for normalizer in self._eval_normalizers if model.settings.normalize_rewards else ():
            statistics, moments = normalizer.ret_rms, model.return_moments
            statistics.mean = np.array(moments.mean.item())
            statistics.var = np.array(moments.variance.item())
            statistics.count = max(moments.count.item(), 1e-4)
        should_continue = model.collect_rollouts(self._venv, self._callback, None, model.n_steps)
        self.steps = model.num_timesteps
        return should_continue

    def update(self) -> None:
        self.model._update_current_progress_remaining(self.steps, self.model._total_timesteps)
        self.model.train()

    def _get_episodes(self) -> EpisodesInProgress | None:
        return None if isinstance(self._env, TensorEnv) else super()._get_episodes()

    def _restore_episodes(self, stored: dict[str, Array]) -> RestoreResult:
        if not isinstance(self._env, TensorEnv):
            return super()._restore_episodes(stored)
        self.resume_warning = (
            f"{self._env.name} is a tensor environment, whose state is not saved. The learner's "
            "state is restored, and the episodes in progress restart."
        )
        return RestoreResult(episodes_restored=False)

    def load_initial_policy(self, checkpoint: ArrayArchive) -> None:
        """Truncate or zero-pad the checkpoint's value heads. The first is always the task's."""
        arrays, head_count = dict(checkpoint.arrays), 1 + len(self.model.signals)
        for name in arrays.keys() & {"policy.value_net.weight", "policy.value_net.bias"}:
            heads = arrays[name][:head_count]
            padding = np.zeros_like(heads[:1]).repeat(head_count - len(heads), 0)
            arrays[name] = np.concatenate([heads, padding])
        super().load_initial_policy(ArrayArchive(arrays, checkpoint.description))

    def warm_start(self) -> dict[str, float]:
        return self._train_cloning()
