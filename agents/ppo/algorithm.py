"""SB3's PPO with a faster rollout loop and update."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import stable_baselines3 as sb3
from gymnasium.spaces import flatdim
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy

from rlkit.adapters.to_sb3 import BatchedVecEnv
from rlkit.agents.compute import check_network_size, check_rollout_size
from rlkit.agents.nn.array_ops import (
    ArrayOrTensor,
    concatenate,
    get_namespace,
    stack_scalars,
    to_array,
)
from rlkit.agents.nn.cuda_graphs import wrap_in_cuda_graph
from rlkit.agents.nn.moments import RunningMoments
from rlkit.agents.ppo.collector import RolloutCollector
from rlkit.agents.ppo.distributions import Gaussian
from rlkit.agents.ppo.policy import ActorCritic
from rlkit.agents.ppo.rollout import (
    Minibatch,
    accumulate_discounted_returns,
    estimate_advantages,
    iter_minibatches,
)
from rlkit.agents.ppo.settings import PPOSettings
from rlkit.agents.ppo.update import PPOUpdate
from rlkit.agents.tensor_state import (
    describe_module_state,
    describe_optimizer_state,
    make_generator_accessor,
    make_tensor_accessor,
)
from rlkit.arrays import Array, Floats
from rlkit.checkpoint.state_dict import StateSpec
from rlkit.errors import NumericalError
from rlkit.seeds import derive_seed
from rlkit.spaces import Spaces


class RewardSignal(Protocol):
    """A reward in addition to the task's, with its own value head."""

    def learn_rewards(self, observations: Array, actions: Array, logger: Logger) -> Floats:
        """Train on one rollout's transitions, and return a reward for each."""
        ...

    def describe_state(self) -> StateSpec: ...


class PPO(RolloutCollector, sb3.PPO):
    """Unlike SB3's PPO, this neither seeds nor uses a global RNG."""

    policy: ActorCritic  # type: ignore[assignment]

    def __init__(
        self,
        env: BatchedVecEnv,
        settings: PPOSettings,
        seed: int,
        precision: str = "float32",
        signals: Sequence[RewardSignal] = (),
        device: str = "cpu",
        task_weight: float = 1.0,
    ) -> None:
        kwargs = settings.get_sb3_arguments() | {"device": device, "_init_setup_model": False}
        sb3.PPO.__init__(self, ActorCriticPolicy, None, **kwargs)  # type: ignore[arg-type]
        self.attach_env(env)
        self.rollout_buffer = None  # type: ignore[assignment]
        self.signals, self.task_weight = signals, task_weight
        lstm_widths = (4 * settings.lstm_size,) * settings.recurrent
        row_count = max(settings.batch_size, self.n_envs)
        check_network_size(env.observation_space, settings.largest_tower + lstm_widths, row_count)
        state_size = sum(lstm_widths) / settings.sequence_length
        check_rollout_size(self.n_envs * self.n_steps, flatdim(env.observation_space) + state_size)
        policy = ActorCritic(Spaces.from_env(env), settings, seed, device, 1 + len(signals))
        self.attach_policy(policy, precision)
        self.updater = PPOUpdate(self.policy, self.network, self.lr_schedule(1.0))
        self.policy.optimizer = self.updater.optimizer
        self._graphed_step = wrap_in_cuda_graph(self.updater.take_gradient_step, self.device)
        if self.updater.extra_losses:
            self.updater.settings = self.get_current_settings(self.settings, 1.0)
            self.updater.extra_losses.validate_on_sample(
                lambda: self.updater.compute_gradient(self._make_sample_batch())
            )
        self.minibatch_rng = np.random.default_rng(derive_seed(seed, "minibatches"))
        self.return_moments = RunningMoments(1)
        self.discounted_returns = np.zeros(self.n_envs, np.float32)
        env.seed(derive_seed(seed, "training episodes"))

    def _make_sample_batch(self) -> Minibatch:
        policy, size = self.policy, self.settings.batch_size
        rows = policy.encode_observations(policy.sample_observations(size))
        inputs = policy.prepare_inputs(rows, self.precision)
        hidden_state = policy.make_initial_hidden_state(size, self.precision)
        parameters, values, _ = self.network(inputs, hidden_state)
        actions = policy.distribution.compute_mode(parameters)
        log_probs = policy.distribution.compute_likelihood(parameters, actions).log_probs
        return Minibatch(inputs, hidden_state, None, actions, log_probs, values[:, 0], values)

    def describe_training_state(self) -> StateSpec:
        parameters = self.policy.named_parameters()
        return {
            "adam": describe_optimizer_state(self.updater.optimizer, parameters),
            "memory": {str(k): make_tensor_accessor(x) for k, x in enumerate(self.hidden_state)},
            "shuffler": self.minibatch_rng,
            "action_noise": make_generator_accessor(self.policy.generator),
            "return_moments": describe_module_state(self.return_moments),
            "discounted_returns": self.discounted_returns,
            "signals": {str(k): signal.describe_state() for k, signal in enumerate(self.signals)},
            **self.describe_rng_state(),
        }

    def discard_episodes(self) -> None:
        self.hidden_state = self.policy.make_initial_hidden_state(self.n_envs, self.precision)
        self.discounted_returns[:] = 0

    # A non-finite loss raises `NumericalError`, so NumPy's warnings are redundant.
    @np.errstate(all="ignore")
    def train(self) -> None:
        rollout, updater, valid_rows = self.rollout, self.updater, self.rollout.valid_rows
        if rollout.valid_mask is not None and not rollout.valid_mask.any():
            return
        # Schedule functions get SB3's progress. The linear schedule gets the progress at the start
        # of the rollout, so that the last update has a nonzero learning rate.
        steps = self.num_timesteps - rollout.dones.size * (self.settings.schedule == "linear")
        progress_remaining = max(1 - steps / self._total_timesteps, 0.0)
        settings = updater.settings = self.get_current_settings(self.settings, progress_remaining)
        learning_rate = self.lr_schedule(progress_remaining)
        updater.optimizer.set_learning_rate(learning_rate)
        updater.optimizer.max_norm = settings.max_grad_norm
        self.policy.weights.update_bfloat16_copy()

        rewards = self._compute_head_rewards()
        advantages = estimate_advantages(rollout, rewards, settings.gamma, settings.gae_lambda)
        metrics = self._run_epochs(advantages)
        *means, gradient_norm = get_namespace(metrics[0]).stack(metrics).mean(0).tolist()
        if not math.isfinite(gradient_norm):
            raise NumericalError(
                f"PPO's loss is not finite at step {self.num_timesteps:,}. "
                "Lower agent.learning_rate, or set agent.normalize_rewards."
            )
        self._n_updates += settings.n_epochs
        # After the update, so that the update used the same inputs as the rollout.
        if self.policy.normalizer:
            observations = rollout.select_valid_rows(concatenate(rollout.observations))
            self.policy.normalizer.update(
                self.policy.encoder.encode_batch(rollout.upload(observations))
            )

        record = self.logger.record
        for tag, mean in zip(updater.metric_tags, means, strict=True):
            record(tag, mean)
        values, errors = (
            rollout.select_valid_rows(each.sum(2).ravel()) for each in (rollout.values, advantages)
        )
        variances = stack_scalars([errors.var(), (values + errors).var()])  # type: ignore[list-item]
        error_variance, return_variance = variances.tolist()
        unexplained = error_variance / return_variance if return_variance else math.nan
        record("train/explained_variance", 1 - unexplained)
        record("train/learning_rate", learning_rate)
        record("reward_per_step/task", float(rollout.rewards.ravel()[valid_rows].mean()))
        if isinstance(self.policy.distribution, Gaussian):
            record("train/std", self.policy.distribution.log_std.exp().mean().item())

    def _run_epochs(self, advantages: ArrayOrTensor) -> list[ArrayOrTensor]:
        """Return the metrics of each gradient step."""
        updater, settings, metrics = self.updater, self.updater.settings, []
        # A CUDA graph can neither branch on `target_kl` nor follow a changing clip range.
        is_dynamic = settings.target_kl or callable(self.clip_range) or callable(self.clip_range_vf)
        use_graph = self.supports_cuda_graphs and not is_dynamic
        take_step = self._graphed_step if use_graph else updater.take_gradient_step
        sizes = settings.batch_size, settings.sequence_length
        rng, with_values = self.minibatch_rng, settings.clip_range_vf is not None
        for _ in range(settings.n_epochs):
            for batch in iter_minibatches(self.rollout, advantages, *sizes, rng, with_values):
                metrics.append(take_step(batch))
                if updater.exceeds_target_kl(metrics[-1]):
                    return metrics
        return metrics

    def _compute_head_rewards(self) -> Floats:
        """Train the reward signals, and return the rewards as (steps, num_envs, value heads)."""
        rollout, valid_rows = self.rollout, self.rollout.valid_rows
        rewards = np.zeros((rollout.rewards.size, 1 + len(self.signals)), np.float32)
        rewards[:, 0] = self.task_weight * rollout.rewards.ravel()
        for head, signal in enumerate(self.signals, 1):
            observations = to_array(concatenate(rollout.observations))[valid_rows]
            actions = to_array(self.policy.distribution.to_env(rollout.actions))[valid_rows]
            rewards[valid_rows, head] = signal.learn_rewards(observations, actions, self.logger)
        rewards = rewards.reshape(*rollout.dones.shape, -1)
        if self.settings.normalize_rewards:
            # One scale for all heads preserves their relative weights.
            returns, running = rewards.sum(2), self.discounted_returns
            accumulate_discounted_returns(returns, rollout.dones, self.gamma, running)
            self.return_moments.update(returns.reshape(-1, 1)[valid_rows])
            rewards /= self.return_moments.std.item()
        return rewards
