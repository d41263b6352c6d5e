"""PPO's gradient step: the loss, its manual gradient, and the optimizer step."""

from functools import partial

import torch
from torch import Tensor

from rlkit.agents.autograd.losses import ExtraLosses
from rlkit.agents.nn.adam import FlatAdam
from rlkit.agents.nn.array_ops import ArrayOrTensor, apply_action_mask, get_namespace, stack_scalars
from rlkit.agents.ppo.network import Network
from rlkit.agents.ppo.policy import ActorCritic
from rlkit.agents.ppo.rollout import Minibatch

_METRICS = (
    "loss",
    "policy_gradient_loss",
    "value_loss",
    "entropy_loss",
    "approx_kl",
    "clip_fraction",
)
_KL_INDEX = _METRICS.index("approx_kl")


class PPOUpdate:
    def __init__(self, policy: ActorCritic, network: Network, learning_rate: float) -> None:
        self._policy, self._network = policy, network
        self._distribution, self.settings = policy.distribution, policy.settings
        self._log_std_gradients = [
            policy.weights.get_view([p]).gradient for p in policy.distribution.parameters()
        ]
        self.optimizer = FlatAdam(policy.weights, self.settings.max_grad_norm, 1e-5, learning_rate)
        self.extra_losses = ExtraLosses(policy) if self.settings.losses else None
        self.metric_tags = [f"train/{name}" for name in _METRICS]
        if self.extra_losses:
            self.metric_tags += [f"losses/{name}" for name in self.extra_losses.names]

    def take_gradient_step(self, batch: Minibatch) -> ArrayOrTensor:
        """Return one value per tag in `metric_tags`, followed by the gradient norm."""
        metrics = self.compute_gradient(batch)
        is_skipped = self.exceeds_target_kl(metrics)
        norm = 0 * metrics[0] if is_skipped else self.optimizer.apply_gradient()
        return stack_scalars([*metrics, norm])

    def exceeds_target_kl(self, metrics: ArrayOrTensor | list[ArrayOrTensor]) -> bool:
        """Return whether `approx_kl > 1.5 * target_kl`, which ends the update, as in SB3."""
        target_kl = self.settings.target_kl
        return target_kl is not None and bool(metrics[_KL_INDEX] > 1.5 * target_kl)

    @torch.no_grad()
    def compute_gradient(self, batch: Minibatch) -> list[ArrayOrTensor]:
        """Write the flat gradient, and return one value per tag in `metric_tags`."""
        parameters, values, _ = self._network(batch.inputs, batch.hidden_state, training=True)
        outputs = batch.drop_padding(parameters), batch.drop_padding(values)
        metrics, gradients = self._compute_loss(*outputs, batch)
        if self.extra_losses:
            build_batch = partial(self._build_loss_batch, batch)
            terms = self.extra_losses.add_output_gradients(build_batch, outputs, gradients)
            metrics = [metrics[0] + sum(terms), *metrics[1:], *terms]
        if batch.valid_rows is not None:
            padded = [get_namespace(values).zeros_like(output) for output in (parameters, values)]
            for target, gradient in zip(padded, gradients, strict=True):
                target[batch.valid_rows] = gradient
            gradients = padded
        self._network.backward(*gradients)
        if self.extra_losses:
            self.extra_losses.add_parameter_gradients()
        return metrics

    def _build_loss_batch(
        self, batch: Minibatch, parameters: Tensor, values: Tensor
    ) -> dict[str, object]:
        """Build the fields that a custom loss receives. docs/networks.md lists them."""
        policy, extractor = self._policy, self._network.extractor
        masks = None if batch.action_masks is None else torch.as_tensor(batch.action_masks)
        logits_or_means = torch.as_tensor(apply_action_mask(parameters, masks))
        distribution = self._distribution.to_sb3(logits_or_means)
        actions = torch.as_tensor(batch.actions)
        actions = actions if policy.action_space.shape else actions.flatten()
        observations = policy.rows_to_observations(batch.drop_padding(batch.inputs))
        return {
            "observations": observations,
            "actions": actions,
            "features": batch.drop_padding(extractor.features) if extractor else observations,
            "distribution": distribution,
            "log_probs": distribution.log_prob(actions),
            "values": values.sum(1),
            "old_log_probs": torch.as_tensor(batch.log_probs),
            "advantages": torch.as_tensor(batch.advantages),
            "returns": torch.as_tensor(batch.returns).sum(1),
        }

    def _compute_loss(
        self, parameters: ArrayOrTensor, values: ArrayOrTensor, batch: Minibatch
    ) -> tuple[list[ArrayOrTensor], list[ArrayOrTensor]]:
        """Return `_METRICS`, and the loss's gradients with respect to `parameters` and `values`."""
        settings, xp, count = self.settings, get_namespace(values), len(values)
        parameters = apply_action_mask(parameters, batch.action_masks)
        likelihood = self._distribution.compute_likelihood(parameters, batch.actions)
        advantages = batch.advantages
        if count > 1 and settings.normalize_advantage:
            advantages = advantages - advantages.sum() / count
            advantages /= (advantages @ advantages / (count - 1)) ** 0.5 + 1e-8
        log_ratio = likelihood.log_probs - batch.log_probs
        ratio = xp.exp(log_ratio)
        # `PPO.train` has evaluated any schedules.
        clip_range = float(settings.clip_range)
        clipped_ratio = ratio.clip(1 - clip_range, 1 + clip_range)
        surrogate, clipped_surrogate = advantages * ratio, advantages * clipped_ratio
        errors = grad_errors = values - batch.returns
        if settings.clip_range_vf is not None and batch.values is not None:
            delta, limit = values - batch.values, float(settings.clip_range_vf)
            clipped_delta = delta.clip(-limit, limit)
            errors = batch.values + clipped_delta - batch.returns
            grad_errors = errors * (delta == clipped_delta)

        entropy = likelihood.mean_entropy
        policy_loss = -xp.minimum(surrogate, clipped_surrogate).sum() / count
        value_loss = (errors * errors).sum() / count
        loss = policy_loss - settings.ent_coef * entropy + settings.vf_coef * value_loss
        approx_kl = (ratio - 1 - log_ratio).sum() / count
        clip_fraction = (ratio != clipped_ratio).sum() / count

        grad_log_probs = xp.where(surrogate > clipped_surrogate, 0, surrogate / -count)
        grad_parameters, *grad_log_std = likelihood.backward(grad_log_probs, -settings.ent_coef)
        for target, gradient in zip(self._log_std_gradients, grad_log_std, strict=True):
            target[...] = gradient  # type: ignore[assignment]
        metrics = [loss, policy_loss, value_loss, -entropy, approx_kl, clip_fraction]
        return metrics, [grad_parameters, 2 * settings.vf_coef / count * grad_errors]
