"""PPO's rollout loop."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from rlkit.adapters.tensor_env import TensorEnv
from rlkit.adapters.to_sb3 import BatchedVecEnv
from rlkit.agents.nn.array_ops import (
    ArrayOrTensor,
    apply_action_mask,
    concatenate,
    get_namespace,
    to_array,
    to_device,
    view_as_array,
)
from rlkit.agents.nn.cuda_graphs import wrap_in_cuda_graph
from rlkit.agents.ppo.network import HiddenState
from rlkit.agents.ppo.policy import ActorCritic
from rlkit.agents.ppo.recorders import ArrayRecorder, TensorRecorder
from rlkit.agents.ppo.rollout import Rollout
from rlkit.agents.ppo.settings import PPOSettings
from rlkit.agents.sb3_compatibility import SB3CompatibilityMixin


class _ActorInputs(NamedTuple):
    observations: ArrayOrTensor
    hidden_state: HiddenState
    action_masks: ArrayOrTensor | None
    noise: ArrayOrTensor


class _ActorOutputs(NamedTuple):
    inputs: ArrayOrTensor
    # With the action masks applied.
    parameters: ArrayOrTensor
    values: ArrayOrTensor
    hidden_state: HiddenState
    actions: ArrayOrTensor
    env_actions: ArrayOrTensor


class RolloutCollector(SB3CompatibilityMixin, OnPolicyAlgorithm):
    """Replace SB3's rollout loop with one that masks reset steps and needs no `info` dicts."""

    policy: ActorCritic  # type: ignore[assignment]
    settings: PPOSettings

    def attach_policy(self, policy: ActorCritic, precision: str) -> None:
        self.policy, self.settings, self.precision = policy, policy.settings, precision
        self.network = policy.build_network(precision)
        self.hidden_state = policy.make_initial_hidden_state(self.n_envs, precision)
        self._graphed_select_actions = wrap_in_cuda_graph(self._select_actions, self.device)

    @torch.no_grad()
    def collect_rollouts(  # type: ignore[override]
        self, env: BatchedVecEnv, callback: BaseCallback, rollout_buffer: None, n_rollout_steps: int
    ) -> bool:
        """Store `n_rollout_steps` steps in `rollout`. Return False if a callback stops training."""
        callback.on_rollout_start()
        policy, shape = self.policy, (n_rollout_steps, self.n_envs)
        policy.weights.relink_parameters()
        policy.weights.update_bfloat16_copy()
        noise = policy.distribution.sample_noise(n_rollout_steps * self.n_envs, policy.generator)
        device_noise = to_device(noise.reshape(*shape, -1), self.device)
        select = self._graphed_select_actions if self.supports_cuda_graphs else self._select_actions
        tensor_env = env.core if isinstance(env.core, TensorEnv) else None
        if tensor_env:
            tensor_env.output_device = self.device
        recorder_class = TensorRecorder if tensor_env else ArrayRecorder
        recorder = recorder_class(env, n_rollout_steps, self.num_timesteps)
        observations, outputs, hidden_states, action_masks = [], [], [], []
        obs: ArrayOrTensor = self._last_obs  # type: ignore[assignment]
        if tensor_env:
            obs = self._move_to_device(obs)
        for step in range(n_rollout_steps):
            if step % self.settings.sequence_length == 0:
                hidden_states.append(self.hidden_state)
            masks = self._get_device_masks(env, tensor_env)
            device_obs = self._move_to_device(obs)
            output = select(_ActorInputs(device_obs, self.hidden_state, masks, device_noise[step]))
            self.hidden_state = output.hidden_state
            observations.append(obs)
            action_masks.append(masks)
            # The hidden states would otherwise all stay in memory.
            outputs.append(output._replace(hidden_state=()) if self.hidden_state else output)
            self._last_obs = obs = recorder.step(step, output.env_actions, self.hidden_state)  # type: ignore[assignment]
            self.num_timesteps += self.n_envs
            if self.has_callbacks:
                step_locals = recorder.get_callback_locals(step, output.env_actions)
                self._update_info_buffer(step_locals["infos"])
                callback.update_locals(step_locals | {"new_obs": obs})
                if not callback.on_step():
                    self._finish_recording(recorder)
                    return False
        self._finish_recording(recorder)

        inputs = concatenate([output.inputs for output in outputs])
        parameters = concatenate([output.parameters for output in outputs])
        network_actions = concatenate([output.actions for output in outputs])
        value_batches = [output.values for output in outputs]
        if self.network.is_separable:
            size = self.settings.batch_size
            batches = (inputs[start : start + size] for start in range(0, len(inputs), size))
            value_batches = [self.network.compute_values(batch, ()) for batch in batches]
        # A host environment's rollouts may be long, and a sequential loop is fastest on the CPU.
        value_device = self.device if tensor_env else torch.device("cpu")
        values, next_values = self._arrange_values(value_batches, obs, recorder, value_device)
        valid_mask = recorder.valid_mask
        self.rollout = Rollout(
            device=self.device,
            observations=observations,
            inputs=inputs,
            actions=network_actions,
            log_probs=policy.distribution.compute_likelihood(parameters, network_actions).log_probs,
            rewards=recorder.rewards,
            dones=recorder.dones | ~valid_mask,
            values=values,
            next_values=next_values,
            hidden_states=tuple(torch.cat(parts, 1) for parts in zip(*hidden_states, strict=True)),
            action_masks=_concatenate_masks(action_masks),
            valid_mask=None if valid_mask.all() else valid_mask,
        )
        callback.on_rollout_end()
        return True

    def _move_to_device(self, values: ArrayOrTensor) -> ArrayOrTensor:
        """A tensor environment's recorder returns tensors that are already on the device."""
        return to_device(values, self.device) if isinstance(values, np.ndarray) else values

    def _get_device_masks(
        self, env: BatchedVecEnv, tensor_env: TensorEnv | None
    ) -> ArrayOrTensor | None:
        if not tensor_env:
            return self.policy.copy_masks_to_device(self.get_action_masks(env))
        if tensor_env.action_masks is None or not self.settings.action_masks:
            return None
        self.policy.spaces.masked = True
        return view_as_array(tensor_env.action_masks.to(self.device))

    def _finish_recording(self, recorder: ArrayRecorder) -> None:
        recorder.finish()
        self.finished += recorder.episodes
        for tag, value in recorder.metrics.items():
            self.logger.record(tag, value)

    def _arrange_values(
        self,
        value_batches: Sequence[ArrayOrTensor],
        last_observations: ArrayOrTensor,
        recorder: ArrayRecorder,
        device: torch.device,
    ) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Return a `Rollout`'s `values` and `next_values`, on `device`."""

        def convert(values: ArrayOrTensor) -> ArrayOrTensor:
            return to_array(values) if device.type == "cpu" else values

        last_values = self._compute_values(last_observations, self.hidden_state)
        rows = convert(concatenate([*value_batches, last_values]))
        values, next_values = rows[: -self.n_envs], rows[self.n_envs :]
        xp, is_reset = get_namespace(rows), ~recorder.valid_mask.reshape(-1, 1)
        is_last = recorder.dones.reshape(-1, 1) | is_reset
        values = xp.where(to_device(is_reset, device), 0, values)
        next_values = xp.where(to_device(is_last, device), 0, next_values)
        for host_rows, final_observations, hidden_state in recorder.truncations:
            indices = to_device(host_rows, device)
            # Without the final observation, the value of the one before it stands in, as in rsl_rl.
            next_values[indices] = (
                values[indices]
                if final_observations is None
                else convert(self._compute_values(final_observations, hidden_state))
            )
        shape = *recorder.dones.shape, -1
        return values.reshape(shape), next_values.reshape(shape)

    def _select_actions(self, arguments: _ActorInputs) -> _ActorOutputs:
        policy, distribution = self.policy, self.policy.distribution
        rows = policy.encoder.encode_batch(arguments.observations)
        inputs = policy.prepare_inputs(rows, self.precision)
        parameters, values, hidden_state = self.network.run_actor(inputs, arguments.hidden_state)
        parameters = apply_action_mask(parameters, arguments.action_masks)
        actions = distribution.compute_mode(parameters + arguments.noise)
        env_actions = distribution.to_env(actions)
        return _ActorOutputs(inputs, parameters, values, hidden_state, actions, env_actions)

    def _compute_values(
        self, observations: ArrayOrTensor, hidden_state: HiddenState
    ) -> ArrayOrTensor:
        rows = self.policy.encoder.encode_batch(self._move_to_device(observations))
        inputs = self.policy.prepare_inputs(rows, self.precision)
        return self.network.compute_values(inputs, hidden_state)


def _concatenate_masks(step_masks: Sequence[ArrayOrTensor | None]) -> ArrayOrTensor | None:
    """Treat a step without masks as allowing every action. Return None if no step has masks."""
    template = next((masks for masks in step_masks if masks is not None), None)
    if template is None:
        return None
    all_valid = get_namespace(template).ones_like(template)
    return concatenate([all_valid if masks is None else masks for masks in step_masks])
