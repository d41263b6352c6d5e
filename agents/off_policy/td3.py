"""TD3's update, with a manual backward pass."""

from stable_baselines3 import TD3

from rlkit.agents.nn.array_ops import ArrayOrTensor, get_namespace
from rlkit.agents.off_policy.actor_critic import (
    ActorCriticUpdate,
    compute_action_gradient,
    compute_q_values,
)
from rlkit.agents.off_policy.replay_buffer import TransitionBatch
from rlkit.arrays import Array, Floats


class TD3Update(ActorCriticUpdate):
    def __init__(self, model: TD3, precision: str) -> None:
        super().__init__(model, precision)
        self._actor_target_parameters = self._flatten_parameters(model.actor_target)
        self._actor = self._build_network(model.actor.mu, self._actor_parameters)
        self._actor_target = self._build_network(
            model.actor_target.mu, self._actor_target_parameters
        )

    def select_actions(self, observations: Array) -> Floats:
        return self._run_actor(self._compute_actions, observations)

    def _compute_actions(self, inputs: ArrayOrTensor) -> ArrayOrTensor:
        actions: ArrayOrTensor = get_namespace(inputs).tanh(self._actor(inputs))
        return actions

    def run_gradient_steps(self, count: int, batch_size: int) -> dict[str, ArrayOrTensor]:
        model, critic_losses, actor_losses, norms = self.model, [], [], []
        for _ in range(count):
            model._n_updates += 1
            batch, noise = self._sample_batch(batch_size), self._sample_noise(batch_size)
            loss, norm = self._run_graphed(self._step_twin_critics, batch, noise)
            critic_losses.append(loss)
            norms.append(norm)
            if model._n_updates % model.policy_delay == 0:
                loss, norm = self._run_graphed(self._step_actor, batch.observations)
                actor_losses.append(loss)
                norms.append(norm)
                self._update_target(self._critic_target_parameters, self._critic_parameters)
                self._update_target(self._actor_target_parameters, self._actor_parameters)
        metrics = {"critic_loss": critic_losses, "actor_loss": actor_losses, "gradient_norm": norms}
        return {
            name: sum(values[1:], values[0]) / len(values)
            for name, values in metrics.items()
            if values
        }

    def _step_twin_critics(
        self, batch: TransitionBatch, noise: ArrayOrTensor
    ) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        std, limit = self.model.target_policy_noise, self.model.target_noise_clip
        next_actions = get_namespace(noise).tanh(self._actor_target(batch.next_observations))
        next_actions = (next_actions + (std * noise).clip(-limit, limit)).clip(-1, 1)
        next_values = self._compute_target_values(batch.next_observations, next_actions)
        return self._step_critics(batch, next_values, loss_scale=1.0)

    def _step_actor(self, observations: ArrayOrTensor) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Maximize the first critic's value. Return the loss and the gradient norm."""
        actions = self._compute_actions(observations)
        values = compute_q_values(self._critics[:1], observations, actions)
        grad_values = get_namespace(values).full_like(values, -1 / len(values))
        grad_actions = compute_action_gradient(self._critics[0], grad_values, actions.shape[1])
        self._actor.backward(grad_actions * (1 - actions * actions))
        return -values.sum() / len(values), self.model.actor.optimizer.apply_gradient()
