"""SAC's update, with a manual backward pass."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN
from torch import nn

from rlkit.agents.nn.array_ops import ArrayOrTensor, cast, get_namespace, view_as_array
from rlkit.agents.nn.layers import Dense, Stack
from rlkit.agents.off_policy.actor_critic import (
    ActorCriticUpdate,
    compute_action_gradient,
    compute_q_values,
    get_linear_layers,
)
from rlkit.agents.off_policy.replay_buffer import TransitionBatch
from rlkit.arrays import Array, Floats

_METRIC_NAMES = "ent_coef", "ent_coef_loss", "actor_loss", "critic_loss", "gradient_norm"
_HALF_LOG_2PI = math.log(2 * math.pi) / 2
# SB3's constant in the log-probability correction for tanh squashing.
_EPSILON = 1e-6


class _PolicySample(NamedTuple):
    actions: ArrayOrTensor
    log_probs: ArrayOrTensor
    # Takes `grad_actions` and `grad_log_probs`, and fills the actor's gradient.
    backward: Callable[[ArrayOrTensor, ArrayOrTensor], None]


class SACUpdate(ActorCriticUpdate):
    def __init__(self, model: Any, precision: str) -> None:
        super().__init__(model, precision)
        actor, view = model.actor, self._actor_parameters.get_view
        layers = get_linear_layers(actor.latent_pi)
        hidden = [Dense([layer], self._activation, view, precision) for layer in layers]
        self._actor = Stack([*hidden, Dense([actor.mu, actor.log_std], "none", view)])
        if model.log_ent_coef is not None:
            holder = nn.ParameterList([model.log_ent_coef.detach()])
            parameters = self._flatten_parameters(holder)
            model.log_ent_coef, self._log_ent_coef = holder[0], parameters.get_view([holder[0]])
            model.ent_coef_optimizer = self._build_optimizer(parameters)

    def select_actions(self, observations: Array) -> Floats:
        noise = self._sample_noise(len(observations))
        return self._run_actor(self._compute_actions, observations, noise)

    def _compute_actions(self, inputs: ArrayOrTensor, noise: ArrayOrTensor) -> ArrayOrTensor:
        return self._sample_policy(inputs, noise).actions

    def run_gradient_steps(self, count: int, batch_size: int) -> dict[str, ArrayOrTensor]:
        model = self.model
        sums: Any = 0
        for step in range(count):
            batch = self._sample_batch(batch_size)
            noise, next_noise = self._sample_noise(batch_size), self._sample_noise(batch_size)
            sums = sums + self._run_graphed(self._step_networks, batch, noise, next_noise)
            if step % model.target_update_interval == 0:
                self._update_target(self._critic_target_parameters, self._critic_parameters)
        model._n_updates += count
        metrics = dict(zip(_METRIC_NAMES, sums / count, strict=True))
        if not model.ent_coef_optimizer:
            del metrics["ent_coef_loss"]
        return metrics

    def _sample_policy(self, inputs: ArrayOrTensor, noise: ArrayOrTensor) -> _PolicySample:
        xp, outputs, action_size = get_namespace(inputs), self._actor(inputs), noise.shape[1]
        unclipped_log_std = outputs[:, action_size:]
        log_std = unclipped_log_std.clip(LOG_STD_MIN, LOG_STD_MAX)
        offsets = xp.exp(log_std) * noise
        actions = xp.tanh(outputs[:, :action_size] + offsets)
        slopes = 1 - actions * actions
        terms = noise * noise / 2 + log_std + xp.log(slopes + _EPSILON) + _HALF_LOG_2PI

        def backward(grad_actions: ArrayOrTensor, grad_log_probs: ArrayOrTensor) -> None:
            grad_means = slopes * (
                grad_actions + 2 * grad_log_probs * actions / (slopes + _EPSILON)
            )
            grad_log_std = (grad_means * offsets - grad_log_probs) * (log_std == unclipped_log_std)
            self._actor.backward(xp.concatenate([grad_means, grad_log_std], 1))

        return _PolicySample(actions, -terms.sum(1), backward)

    def _step_networks(
        self, batch: TransitionBatch, noise: ArrayOrTensor, next_noise: ArrayOrTensor
    ) -> ArrayOrTensor:
        """Take one gradient step of each optimizer. Return the values of `_METRIC_NAMES`."""
        xp, (batch_size, action_size) = get_namespace(noise), noise.shape
        # The actor's layers cache their latest call for the backward pass, so this one is first.
        next_sample = self._sample_policy(batch.next_observations, next_noise)
        sample = self._sample_policy(batch.observations, noise)
        mean_log_prob = sample.log_probs.sum() / batch_size
        ent_coef, ent_coef_loss = self._step_ent_coef(mean_log_prob)

        next_values = self._compute_target_values(batch.next_observations, next_sample.actions)
        next_values = next_values - ent_coef * next_sample.log_probs
        critic_loss, norm = self._step_critics(batch, next_values, loss_scale=0.5)

        values = compute_q_values(self._critics, batch.observations, sample.actions)
        lowest = values.argmin(1)[:, None]
        grad_actions: Any = sum(
            compute_action_gradient(
                critic, cast(lowest == index, "float32") / -batch_size, action_size
            )
            for index, critic in enumerate(self._critics)
        )
        sample.backward(grad_actions, ent_coef / batch_size)
        actor_loss = ent_coef * mean_log_prob - xp.amin(values, 1).sum() / batch_size
        norm = norm + self.model.actor.optimizer.apply_gradient()
        metrics: ArrayOrTensor = xp.hstack([ent_coef, ent_coef_loss, actor_loss, critic_loss, norm])
        return metrics

    def _step_ent_coef(self, mean_log_prob: ArrayOrTensor) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Return the entropy coefficient from before this step, and its loss."""
        model = self.model
        if not model.ent_coef_optimizer:
            return view_as_array(model.ent_coef_tensor), 0 * mean_log_prob
        log_ent_coef, gradient = self._log_ent_coef
        gradient[...] = -(mean_log_prob + model.target_entropy)
        ent_coef, loss = get_namespace(gradient).exp(log_ent_coef), log_ent_coef * gradient
        model.ent_coef_optimizer.apply_gradient()
        return ent_coef, loss
