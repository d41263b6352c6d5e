"""The base class of SAC's and TD3's manual updates. The networks are SB3's own modules."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.policies import ContinuousCritic
from torch import nn

from rlkit.agents.encoding import Encoder
from rlkit.agents.nn.adam import FlatAdam
from rlkit.agents.nn.array_ops import (
    ArrayOrTensor,
    cast,
    concatenate,
    get_namespace,
    stack_scalars,
    to_array,
    to_device,
)
from rlkit.agents.nn.cuda_graphs import wrap_in_cuda_graph
from rlkit.agents.nn.flat_parameters import FlatParameters, sort_parameter_names
from rlkit.agents.nn.layers import Stack, build_dense_network
from rlkit.agents.off_policy.replay_buffer import TransitionBatch
from rlkit.agents.settings import ACTIVATIONS
from rlkit.arrays import Array, Floats
from rlkit.errors import InputError, NumericalError
from rlkit.spaces import Spaces


def get_linear_layers(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.children() if isinstance(layer, nn.Linear)]


class ActorCriticUpdate(ABC):
    """Move each network of `model` into one flat vector, and replace its optimizer.

    Random numbers come from the global RNGs in the order that SB3 draws them on the CPU.
    Hyperparameters are read from `model` at every step, since a callback may change them.
    """

    def __init__(self, model: Any, precision: str) -> None:
        self.model, self._precision = model, precision
        self._activation = next(
            key
            for key, name in ACTIVATIONS.items()
            if getattr(nn, name) is model.policy.activation_fn
        )
        self._encoder = Encoder(Spaces(model.observation_space, model.action_space), "sb3")
        self._encoder.to(model.device)
        self._all_parameters: list[FlatParameters] = []
        self._optimizers: list[FlatAdam] = []
        self._graphs: dict[str, Callable[[tuple[object, ...]], Any]] = {}
        self._actor_parameters = self._flatten_parameters(model.actor)
        self._critic_parameters, self._critics = self._build_critics(model.critic)
        self._critic_target_parameters, self._critic_targets = self._build_critics(
            model.critic_target
        )
        model.actor.optimizer = self._build_optimizer(self._actor_parameters)
        model.critic.optimizer = self._build_optimizer(self._critic_parameters)

    @abstractmethod
    def select_actions(self, observations: Array) -> Floats:
        """Return exploration actions in [-1, 1], before any action noise."""

    @abstractmethod
    def run_gradient_steps(self, count: int, batch_size: int) -> dict[str, ArrayOrTensor]:
        """Return the mean of each metric over `count` steps, including `gradient_norm`."""

    # A non-finite loss raises `NumericalError`, so NumPy's warnings add nothing.
    @np.errstate(all="ignore")
    def train(self, gradient_steps: int, batch_size: int) -> None:
        model = self.model
        learning_rate = model.lr_schedule(model._current_progress_remaining)
        for optimizer in self._optimizers:
            optimizer.set_learning_rate(learning_rate)
        metrics = self.run_gradient_steps(gradient_steps, batch_size)
        # One transfer, since each one waits for the device.
        values = stack_scalars(list(metrics.values())).tolist()
        scalars = dict(zip(metrics, values, strict=True))
        if not math.isfinite(scalars.pop("gradient_norm")):
            raise NumericalError(
                f"{type(model).__name__}'s loss is not finite at step {model.num_timesteps:,}. "
                "Lower agent.learning_rate."
            )
        scalars |= {"learning_rate": learning_rate, "n_updates": model._n_updates}
        for name, value in scalars.items():
            model.logger.record(f"train/{name}", value)

    def sync_parameters(self) -> None:
        """Apply weights that a checkpoint or a callback has written to the torch modules."""
        for name in self.model._get_torch_save_params()[0][1:]:
            if (optimizer := attrgetter(name)(self.model)) not in self._optimizers:
                raise InputError(
                    f"A callback replaced model.{name} with a {type(optimizer).__name__}. Edit its "
                    f"param_groups, or set agent.algorithm to SB3's {type(self.model).__name__}."
                )
        for parameters in self._all_parameters:
            parameters.relink_parameters()
            parameters.update_bfloat16_copy()

    def _flatten_parameters(self, module: nn.Module) -> FlatParameters:
        parameters = FlatParameters(module, self.model.device.type, sort_parameter_names(module))
        self._all_parameters.append(parameters)
        return parameters

    def _build_optimizer(self, parameters: FlatParameters) -> FlatAdam:
        self._optimizers.append(FlatAdam(parameters, math.inf, 1e-8, self.model.lr_schedule(1)))
        return self._optimizers[-1]

    def _build_network(self, module: nn.Module, parameters: FlatParameters) -> Stack:
        layers = get_linear_layers(module)
        return build_dense_network(layers, parameters.get_view, self._precision, self._activation)

    def _build_critics(self, critic: ContinuousCritic) -> tuple[FlatParameters, list[Stack]]:
        parameters = self._flatten_parameters(critic)
        return parameters, [
            self._build_network(network, parameters) for network in critic.q_networks
        ]

    def _run_graphed[Result](self, function: Callable[..., Result], *arguments: object) -> Result:
        """Call `function` through a CUDA graph, unless a callback could change its constants."""
        model, name = self.model, function.__name__
        if model.has_callbacks:
            return function(*arguments)
        if name not in self._graphs:
            self._graphs[name] = wrap_in_cuda_graph(lambda inputs: function(*inputs), model.device)
        result: Result = self._graphs[name](arguments)
        return result

    def _run_actor(
        self, function: Callable[..., ArrayOrTensor], observations: Array, *arguments: object
    ) -> Floats:
        if self.model.has_callbacks:
            self.sync_parameters()
        inputs = self._encoder.encode_batch(to_device(observations, self.model.device))
        return to_array(self._run_graphed(function, inputs, *arguments))

    def _sample_batch(self, batch_size: int) -> TransitionBatch:
        """Return a batch whose observations are encoded as the networks' inputs."""
        model, buffer = self.model, self.model.replay_buffer
        indices = buffer.sample_indices(batch_size)
        batch: TransitionBatch = buffer.get_batch(
            indices, model.n_steps, model.gamma, model._vec_normalize_env
        )
        return batch.encode_observations(self._encoder.encode_batch)

    def _sample_noise(self, row_count: int) -> ArrayOrTensor:
        noise = torch.randn(row_count, *self.model.action_space.shape)
        return to_device(noise.numpy(), self.model.device)

    def _compute_target_values(
        self, observations: ArrayOrTensor, actions: ArrayOrTensor
    ) -> ArrayOrTensor:
        values = compute_q_values(self._critic_targets, observations, actions)
        minimum: ArrayOrTensor = get_namespace(values).amin(values, 1)
        return minimum

    def _step_critics(
        self, batch: TransitionBatch, next_values: ArrayOrTensor, loss_scale: float
    ) -> tuple[ArrayOrTensor, ArrayOrTensor]:
        """Minimize the critics' summed MSE times `loss_scale`. Return it and the gradient norm."""
        targets = batch.returns + batch.discounts * next_values
        errors = (
            compute_q_values(self._critics, batch.observations, batch.actions) - targets[:, None]
        )
        weight = loss_scale / len(errors)
        for index, critic in enumerate(self._critics):
            critic.backward(errors[:, index : index + 1] * (2 * weight))
        return (errors * errors).sum() * weight, self.model.critic.optimizer.apply_gradient()

    def _update_target(self, target: FlatParameters, source: FlatParameters) -> None:
        target.vector.lerp_(source.vector, self.model.tau)
        target.update_bfloat16_copy()


def compute_q_values(
    critics: list[Stack], observations: ArrayOrTensor, actions: ArrayOrTensor
) -> ArrayOrTensor:
    """Return one column per critic."""
    inputs = concatenate([observations, actions], 1)
    return concatenate([critic(inputs) for critic in critics], 1)


def compute_action_gradient(
    critic: Stack, grad_values: ArrayOrTensor, action_size: int
) -> ArrayOrTensor:
    """Backpropagate through the latest call of `critic`, without computing its weight gradients."""
    return cast(critic.backward(grad_values, True, frozen=True), "float32")[:, -action_size:]
