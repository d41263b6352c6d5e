"""SB3's DQN with faster action selection, replay buffer and update."""

import math
from collections.abc import Callable

import numpy as np
import stable_baselines3 as sb3
from gymnasium import spaces
from torch import Tensor

from rlkit.adapters.to_sb3 import BatchedVecEnv
from rlkit.agents.autograd.observation_layout import TensorObservations
from rlkit.agents.compute import check_network_size, check_replay_size
from rlkit.agents.dqn.network import QNetwork
from rlkit.agents.dqn.settings import DQNSettings
from rlkit.agents.dqn.update import DQNUpdate
from rlkit.agents.nn.array_ops import ArrayOrTensor, apply_action_mask, to_array, to_device
from rlkit.agents.nn.cuda_graphs import wrap_in_cuda_graph
from rlkit.agents.off_policy.collector import OffPolicyCollector
from rlkit.agents.off_policy.replay_buffer import ReplayBuffer
from rlkit.agents.off_policy.replay_state import describe_replay_state
from rlkit.agents.sb3_compatibility import SB3CompatibilityMixin
from rlkit.agents.tensor_state import describe_module_state, describe_optimizer_state
from rlkit.arrays import Array, Bools, Floats
from rlkit.checkpoint.state_dict import GroupAccessor, StateSpec, make_attribute_accessor
from rlkit.errors import InputError, NumericalError
from rlkit.jit.decorators import jit
from rlkit.seeds import derive_seed
from rlkit.spaces import Spaces
from rlkit.wrappers.autoreset import TerminalTransitions

# Several batches are sampled in one call, up to about this many transitions.
_MAX_SAMPLE_SIZE = 2048


class DQN(SB3CompatibilityMixin, OffPolicyCollector, sb3.DQN):
    """Each environment decides independently whether to explore. SB3 decides once for all."""

    policy: QNetwork  # type: ignore[assignment]
    settings: DQNSettings

    def __init__(
        self, env: BatchedVecEnv, settings: DQNSettings, seed: int, device: str = "cpu"
    ) -> None:
        if not isinstance(env.action_space, spaces.Discrete):
            raise InputError(
                "agent.algorithm = 'dqn' needs Discrete actions, and this environment has a "
                f"{type(env.action_space).__name__}. Use 'ppo'."
            )
        arguments = settings.get_sb3_arguments() | {"n_steps": settings.n_steps}
        super().__init__("MlpPolicy", None, device=device, _init_setup_model=False, **arguments)  # type: ignore[arg-type]
        self.attach_env(env)
        self._convert_train_freq()
        row_count = max(settings.batch_size, _MAX_SAMPLE_SIZE, self.n_envs)
        check_network_size(env.observation_space, settings.net_arch, row_count)
        check_replay_size(env.observation_space, max(settings.buffer_size, self.n_envs))
        self.replay_buffer = ReplayBuffer(
            settings.buffer_size, env.observation_space, env.action_space, device, self.n_envs
        )
        self.policy, self.target = (
            QNetwork(Spaces.from_env(env), settings, seed, device) for _ in range(2)
        )
        self.settings = settings = self.policy.settings
        self.reward_scale = settings.reward_scale
        if self.policy.runs_user_code:
            self.target.streams = self.policy.streams
        self.updates = DQNUpdate(self.policy, self.target, settings)
        self.policy.optimizer = self.updates.adam
        self.updates.adam.set_learning_rate(self.lr_schedule(1))
        self._compute_values_in_graph = wrap_in_cuda_graph(self._compute_values, self.device)
        # Replaces the Q values at a step where every environment explores.
        self._zero_values = np.zeros((self.n_envs, spaces.flatdim(env.action_space)), np.float32)
        self.rng = np.random.default_rng(derive_seed(seed, "exploration and replay"))
        # The sum and the count of the losses since the metrics were last read.
        self._loss_totals = np.zeros(2)
        env.seed(derive_seed(seed, "training episodes"))

    @property
    def q_net(self) -> Callable[[TensorObservations], Tensor]:  # type: ignore[override]
        return self.policy.q_net

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "target"], []

    def describe_training_state(self) -> StateSpec:
        return {
            "target": describe_module_state(self.target),
            "adam": describe_optimizer_state(self.updates.adam, self.policy.named_parameters()),
            "calls": make_attribute_accessor(self, "_n_calls"),
            "losses": self._loss_totals,
            "generator": self.rng,
            "replay": describe_replay_state(self.replay_buffer),
            # A resume may add or remove a loss.
            "extra_losses": GroupAccessor(self._get_extra_loss_sums, self._load_extra_loss_sums),
            **self.describe_rng_state(),
        }

    def _get_extra_loss_sums(self) -> dict[str, float]:
        names = self.updates.extra_losses.names if self.updates.extra_losses else []
        return dict(zip(names, self.updates.extra_loss_sums, strict=True))

    def _load_extra_loss_sums(self, sums: dict[str, Array]) -> None:
        self.updates.extra_loss_sums[:] = [
            sums.get(name, 0) for name in self._get_extra_loss_sums()
        ]

    def pop_metrics(self) -> dict[str, float]:
        metrics = {"rollout/exploration_rate": self.exploration_rate}
        loss_sum, step_count = self._loss_totals
        if step_count:
            metrics["train/loss"] = loss_sum / step_count
            metrics["train/learning_rate"] = self.lr_schedule(self._progress_remaining)
            for name, total in self._get_extra_loss_sums().items():
                metrics[f"losses/{name}"] = total / step_count
        self._loss_totals[:] = self.updates.extra_loss_sums[:] = 0
        return metrics

    @property
    def _progress_remaining(self) -> float:
        return max(1 - self.num_timesteps / self._total_timesteps, 0)

    @property
    def uses_action_masks(self) -> bool:
        return self.policy.spaces.masked

    def on_episodes_end(self, ended: TerminalTransitions) -> None:
        self.finished.append(ended.episodes.replace_end_step(self.num_timesteps))

    def select_actions(self, action_masks: Bools | None) -> tuple[Array, Array]:
        progress = min(self.num_timesteps / self._total_timesteps / self.exploration_fraction, 1)
        initial, final = self.exploration_initial_eps, self.exploration_final_eps
        is_warmup = self.num_timesteps < self.learning_starts
        self.exploration_rate = epsilon = (
            1.0 if is_warmup else initial + progress * (final - initial)
        )
        uniforms = self.rng.random(self.n_envs)
        if uniforms[0] < epsilon and uniforms.max() < epsilon:
            values: Array = self._zero_values
        else:
            compute = (
                self._compute_values_in_graph if self.supports_cuda_graphs else self._compute_values
            )
            values = to_array(compute(to_device(self._last_obs, self.device)))  # type: ignore[arg-type]
        if action_masks is None:
            actions = _select_epsilon_greedy(values, uniforms, epsilon)
        else:
            scores = np.where(
                uniforms[:, np.newaxis] < epsilon, self.rng.random(values.shape), values
            )
            actions = to_array(apply_action_mask(scores, action_masks)).argmax(1)
        return self.policy.to_env(actions), actions

    def _compute_values(self, observations: ArrayOrTensor) -> ArrayOrTensor:
        return self.policy.network(self.policy.encoder.encode_batch(observations))

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self.target.weights.vector.lerp_(self.policy.weights.vector, self.tau)
            # As in SB3, running statistics such as BatchNorm's are copied, not averaged.
            buffers = (
                network.features_extractor.buffers() for network in (self.target, self.policy)
            )
            for target, source in zip(*buffers, strict=True) if self.policy.layout else ():
                target.copy_(source)

    # A non-finite loss raises `NumericalError`, so NumPy's warnings add nothing.
    @np.errstate(all="ignore")
    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        buffer, progress = self.replay_buffer, self._progress_remaining
        settings = (
            self.get_current_settings(self.settings, progress)
            if self.has_callbacks
            else self.settings
        )
        if self.has_callbacks:
            self.updates.apply_settings(settings)
        self.updates.adam.set_learning_rate(self.lr_schedule(progress))
        steps_per_sample = max(_MAX_SAMPLE_SIZE // batch_size, 1)
        total_loss = 0.0
        for step in range(0, gradient_steps, steps_per_sample):
            count = min(steps_per_sample, gradient_steps - step) * batch_size
            indices = buffer.sample_indices(count, self.rng)
            transitions = buffer.get_batch(indices, self.n_steps, settings.gamma)
            total_loss += self.updates.run_gradient_steps(transitions)
        if not math.isfinite(total_loss):
            raise NumericalError(
                f"DQN's loss is not finite at step {self.num_timesteps:,}. "
                "Lower agent.learning_rate."
            )
        self._n_updates += gradient_steps
        self._loss_totals[0] += total_loss
        self._loss_totals[1] += gradient_steps


@jit
def _select_epsilon_greedy(values: Floats, uniforms: Floats, epsilon: float) -> Array:
    actions = np.empty(len(values), np.int64)
    for row, uniform in enumerate(uniforms):
        # Conditioned on being below `epsilon`, the sample is still uniform, so it picks the action.
        actions[row] = (
            int(uniform / epsilon * values.shape[1]) if uniform < epsilon else values[row].argmax()
        )
    return actions
