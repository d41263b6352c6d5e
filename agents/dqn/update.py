"""DQN's update, with a manual backward pass."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from gymnasium.spaces import flatdim
from torch import Tensor

from rlkit.agents.autograd.losses import ExtraLosses
from rlkit.agents.dqn.network import QNetwork
from rlkit.agents.dqn.settings import DQNSettings
from rlkit.agents.nn.adam import FlatAdam
from rlkit.agents.nn.array_ops import (
    ArrayOrTensor,
    apply_action_mask,
    concatenate,
    get_namespace,
    to_device,
)
from rlkit.agents.nn.cuda_graphs import wrap_in_cuda_graph
from rlkit.agents.off_policy.replay_buffer import TransitionBatch

# A batch with encoded observations, and the target network's values of its `next_observations`.
type _StepInputs = tuple[TransitionBatch, ArrayOrTensor]


class DQNUpdate:
    def __init__(self, policy: QNetwork, target: QNetwork, settings: DQNSettings) -> None:
        self._policy, self._target, self._settings = policy, target, settings
        self.adam = FlatAdam(policy.weights, settings.max_grad_norm, eps=1e-8)
        self._encode = policy.encoder.encode_batch
        self._row_offsets = self._compute_row_offsets()
        self._step: Callable[[_StepInputs], ArrayOrTensor] = self._take_step
        self._run_target: Callable[[ArrayOrTensor], ArrayOrTensor] = target.network
        # A CUDA graph cannot record arbitrary user code.
        if not policy.runs_user_code:
            self._step = wrap_in_cuda_graph(self._take_step, policy.device)
            self._run_target = wrap_in_cuda_graph(target.network, policy.device)
        self.extra_losses = ExtraLosses(policy) if settings.losses else None
        # The sum of each extra loss since the metrics were last read.
        self.extra_loss_sums = np.zeros(len(settings.losses or ()))
        if self.extra_losses:
            inputs = policy.encode_observations(policy.sample_observations(settings.batch_size))
            zeros = to_device(np.zeros(settings.batch_size, np.float32), policy.device)
            batch = TransitionBatch(
                inputs, 0 * self._row_offsets[:, None], zeros, zeros, inputs, None
            )
            next_values = target.network(inputs)
            self.extra_losses.validate_on_sample(lambda: self.compute_gradient(batch, next_values))
            self.extra_loss_sums[:] = 0

    def apply_settings(self, settings: DQNSettings) -> None:
        """Use `settings`, which a callback may have changed. This disables the CUDA graphs."""
        self._settings, self.adam.max_norm = settings, settings.max_grad_norm
        self._step, self._run_target = self._take_step, self._target.network
        if settings.batch_size != len(self._row_offsets):
            self._row_offsets = self._compute_row_offsets()

    def _compute_row_offsets(self) -> ArrayOrTensor:
        """Return the flat index of the first Q value of each row of a batch."""
        offsets = np.arange(self._settings.batch_size) * flatdim(self._policy.action_space)
        return to_device(offsets, self._policy.device)

    def run_gradient_steps(self, transitions: TransitionBatch) -> float:
        """Take one step per `batch_size` transitions. Return the sum of the losses, or NaN."""
        transitions = transitions.encode_observations(self._encode)
        next_inputs, batch_size = transitions.next_observations, self._settings.batch_size
        if len(next_inputs) == batch_size:
            return float(self._step((transitions, self._run_target(next_inputs))))
        slices = [
            slice(start, start + batch_size) for start in range(0, len(next_inputs), batch_size)
        ]
        # The target is constant between these steps, and one large product is fastest. An
        # extractor's memory use is unknown, so it gets one batch at a time.
        if self._policy.layout:
            parts = [self._run_target(next_inputs[rows]) for rows in slices]
            next_values = concatenate(parts)
        else:
            next_values = self._run_target(next_inputs)
        return float(
            sum(self._step((transitions.select_rows(rows), next_values[rows])) for rows in slices)
        )

    def _take_step(self, inputs: _StepInputs) -> ArrayOrTensor:
        # The loss, or NaN if the gradient is not finite.
        return self.compute_gradient(*inputs) + 0 * self.adam.apply_gradient()

    def compute_gradient(self, batch: TransitionBatch, next_values: ArrayOrTensor) -> ArrayOrTensor:
        """Fill the policy's flat gradient, and return the loss. Observations must be encoded."""
        network, offsets = self._policy.network, self._row_offsets
        scores = network(batch.next_observations) if self._settings.double_q else next_values
        next_actions = apply_action_mask(scores, batch.next_action_masks).argmax(1)
        values = network(batch.observations, training=True)
        # Flat indices are faster than a pair of index arrays.
        chosen = offsets + batch.actions[:, 0]
        next_value = next_values.reshape(-1)[offsets + next_actions]
        errors = values.reshape(-1)[chosen] - batch.returns - batch.discounts * next_value
        # The derivative of the Huber loss.
        slopes = errors.clip(-1, 1)
        xp = get_namespace(values)
        grad_values = xp.zeros(values.shape, dtype=values.dtype, device=values.device)
        grad_values.reshape(-1)[chosen] = grad_chosen = slopes / len(offsets)
        loss = grad_chosen.dot(errors - slopes / 2)
        if self.extra_losses:
            terms = self.extra_losses.add_output_gradients(
                partial(self._build_loss_batch, batch), [values], [grad_values]
            )
            self.extra_loss_sums += [float(term) for term in terms]
            loss = loss + sum(terms)
        network.backward(grad_values)
        if self.extra_losses:
            self.extra_losses.add_parameter_gradients()
        return loss

    def _build_loss_batch(self, batch: TransitionBatch, q_values: Tensor) -> dict[str, object]:
        """Return the fields of a custom loss's `batch` argument, which docs/networks.md lists."""
        policy = self._policy
        observations = policy.rows_to_observations(batch.observations)
        return {
            "observations": observations,
            "actions": torch.as_tensor(batch.actions[:, 0]),
            "features": getattr(policy.network, "features", observations),
            "q_values": q_values,
            "next_observations": policy.rows_to_observations(batch.next_observations),
            "rewards": torch.as_tensor(batch.returns),
            "discounts": torch.as_tensor(batch.discounts),
        }
