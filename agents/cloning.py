"""Behavior cloning: imitation's trainer, applied to the policy that PPO then trains."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.agents.imitation_library import BC, SilentLogger
from rlkit.agents.imitation_settings import CloningSettings
from rlkit.agents.nn.array_ops import convert_like, get_namespace
from rlkit.agents.ppo.network import NetworkOutputs
from rlkit.agents.ppo.policy import ActorCritic
from rlkit.arrays import Array, Ids
from rlkit.episodes import Episode
from rlkit.errors import NumericalError
from rlkit.seeds import derive_seed

_NORMALIZER_CHUNK_ROWS = 8192


def train_behavior_cloning(
    policy: ActorCritic,
    settings: CloningSettings,
    demos: Sequence[Episode],
    seed: int,
    precision: str,
) -> dict[str, float]:
    """Fit the policy's actions to `demos`, and return the metrics to log."""
    rng = np.random.default_rng(derive_seed(seed, "cloning batches"))
    # Fitted to a deterministic expert, `log_std` would shrink until PPO could not explore.
    policy.distribution.requires_grad_(False)
    adapter = _WindowedPolicy(policy, demos, settings.batch_size, rng, precision)
    trainer = BC(
        observation_space=policy.observation_space,
        action_space=policy.action_space,
        rng=rng,
        policy=adapter,  # type: ignore[arg-type]
        batch_size=adapter.windows_per_batch,
        optimizer_kwargs={"lr": settings.learning_rate, "fused": True},
        ent_weight=0,
        device=policy.device,
        custom_logger=SilentLogger(),
    )
    for epoch in range(settings.epochs):
        progress_remaining = 1 - epoch / settings.epochs
        trainer.optimizer.param_groups[0]["lr"] = settings.learning_rate * progress_remaining
        trainer.set_demonstrations(adapter.start_epoch())  # type: ignore[arg-type]
        # imitation converts its loss to a float without `detach`, which torch warns about.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            trainer.train(n_epochs=1, progress_bar=False)
        if not np.isfinite(adapter.losses).all():
            raise NumericalError(
                f"The cloning loss is not finite in epoch {epoch + 1}. "
                f"Lower cloning.learning_rate = {settings.learning_rate}."
            )
    policy.distribution.requires_grad_(True)
    # Each `grad` is a view of the flat gradient, which PPO overwrites.
    policy.zero_grad()
    return {"cloning/loss": float(np.mean(adapter.losses))}


class _WindowedPolicy(nn.Module):
    """Adapts `ActorCritic` to imitation. A sample is a window of steps from one episode.

    A recurrent policy starts each window from the hidden state computed at the start of the epoch.
    """

    def __init__(
        self,
        policy: ActorCritic,
        demos: Sequence[Episode],
        batch_size: int,
        rng: np.random.Generator,
        precision: str,
    ) -> None:
        super().__init__()
        self._network, self._precision = policy.build_network(precision), precision
        self._gradients = policy.weights.get_gradient_views(policy)
        self.policy, self.device, self._rng = policy, policy.device, rng
        self.observation_space, self.action_space = policy.observation_space, policy.action_space
        observations = np.concatenate([demo.observations[:-1] for demo in demos])
        self._observations = observations.astype(policy.spaces.observation.dtype, copy=False)
        self._actions = policy.distribution.from_env(np.concatenate([d.actions for d in demos]))
        if policy.normalizer:
            for start in range(0, len(observations), _NORMALIZER_CHUNK_ROWS):
                chunk = self._observations[start : start + _NORMALIZER_CHUNK_ROWS]
                policy.normalizer.update(policy.encode_observations(chunk))

        length = policy.settings.sequence_length if policy.settings.recurrent else 1
        episode_lengths = np.array([len(demo.actions) for demo in demos])
        window_counts = -(-episode_lengths // length)
        # For each window: its index within its episode, its rows, and which are not padding.
        self._positions = np.concatenate([np.arange(count) for count in window_counts])
        stops = episode_lengths.cumsum().repeat(window_counts)
        starts = stops - episode_lengths.repeat(window_counts) + self._positions * length
        rows, stops = starts[:, np.newaxis] + np.arange(length), stops[:, np.newaxis]
        self._rows, self._is_valid = np.minimum(rows, stops - 1), rows < stops
        self.windows_per_batch = min(max(batch_size // length, 1), len(rows))
        self.losses: list[float] = []

    @torch.no_grad()
    def start_epoch(self) -> list[dict[str, Array]]:
        """Recompute the hidden states, and return shuffled batches."""
        self.losses = []
        self._hidden_state = self.policy.make_initial_hidden_state(len(self._rows), self._precision)
        for position in range(1, self._positions.max() + 1) if self._hidden_state else ():
            windows = np.flatnonzero(self._positions == position)
            final_state = self._run_network(windows - 1).hidden_state
            for target, source in zip(self._hidden_state, final_state, strict=True):
                target[:, windows] = source
        order, size = self._rng.permutation(len(self._rows)), self.windows_per_batch
        batches = order[: len(order) // size * size].reshape(-1, size)
        # imitation passes "obs" to `evaluate_actions` unread, so it can hold window indices.
        return [{"obs": windows, "acts": self._actions[self._rows[windows]]} for windows in batches]

    def _run_network(self, windows: Ids, training: bool = False) -> NetworkOutputs:
        policy = self.policy
        policy.weights.relink_parameters()
        policy.weights.update_bfloat16_copy()
        rows = policy.encode_observations(self._observations[self._rows[windows].T.ravel()])
        hidden_state = tuple(part[:, windows] for part in self._hidden_state)
        return self._network(policy.prepare_inputs(rows, self._precision), hidden_state, training)

    def evaluate_actions(self, windows: Tensor, actions: Tensor) -> tuple[None, Tensor, Tensor]:
        indices = windows.numpy(force=True)
        outputs, values, _ = self._run_network(indices, training=True)

        def backward(gradient: Tensor) -> None:
            """Continue autograd's backward pass with the network's manual one."""
            grad_values = get_namespace(values).zeros_like(values)
            self._network.backward(convert_like(values, gradient), grad_values)
            for parameter, view in self._gradients.items():
                parameter.grad = view

        parameters = torch.as_tensor(outputs).requires_grad_()
        parameters.register_hook(backward)  # type: ignore[no-untyped-call]
        time_major_actions = actions.transpose(0, 1).flatten(0, 1)
        likelihood = self.policy.distribution.compute_likelihood(parameters, time_major_actions)
        is_valid = torch.from_numpy(self._is_valid[indices].T.ravel())
        log_probs = torch.as_tensor(likelihood.log_probs)[is_valid]
        self.losses.append(-log_probs.mean().item())
        return None, log_probs, torch.as_tensor(likelihood.mean_entropy)
