"""The actor-critic's forward and backward passes, over a `View` of its parameters."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlkit.agents.network_policy import ExtractorNetwork
from rlkit.agents.nn.array_ops import ArrayOrTensor, cast, concatenate, convert_like
from rlkit.agents.nn.flat_parameters import View
from rlkit.agents.nn.layers import Dense, Stack
from rlkit.agents.ppo.modules import ActorCriticModules, Tower

# The LSTMs' hidden and cell states, each (towers, num_envs, width). Empty without an LSTM.
HiddenState = tuple[Tensor, ...]
# Below this many rows, oneDNN's fused LSTM takes longer to set up than to run.
_FUSED_LSTM_MIN_ROWS = 64


class NetworkOutputs(NamedTuple):
    # Means or logits of the action distribution.
    parameters: ArrayOrTensor
    values: ArrayOrTensor
    hidden_state: HiddenState


class Network:
    """Towers compute in `precision`, and heads in float32.

    A recurrent policy's inputs are time-major: `steps * num_envs` rows.
    """

    def __init__(
        self,
        policy: ActorCriticModules,
        view: View,
        precision: str = "float32",
        extractor: ExtractorNetwork | None = None,
    ) -> None:
        heads = [policy.action_net, policy.value_net]
        # A shared tower's heads use one matrix product: each alone is too narrow to be efficient.
        groups = [heads] if len(policy.towers) == 1 else [heads[:1], heads[1:]]
        self._branches = [
            _Branch(tower, group, view, precision)
            for tower, group in zip(policy.towers, groups, strict=True)
        ]
        self.extractor, self._parameter_count = extractor, policy.action_net.out_features
        # Whether the actor and the critic share neither computation nor a hidden state.
        self.is_separable = len(groups) == 2 and not (extractor or policy.settings.recurrent)

    def __call__(
        self, inputs: ArrayOrTensor, hidden_state: HiddenState, training: bool = False
    ) -> NetworkOutputs:
        if self.extractor:
            inputs = self.extractor(inputs, training)
        if len(self._branches) == 1:
            outputs, hidden_state = self._branches[0](inputs, hidden_state, training)
            split = self._parameter_count
            return NetworkOutputs(outputs[:, :split], outputs[:, split:], hidden_state)
        (parameters, actor_state), (values, critic_state) = (
            branch(inputs, tuple(part[index : index + 1] for part in hidden_state), training)
            for index, branch in enumerate(self._branches)
        )
        hidden_state = tuple(map(torch.cat, zip(actor_state, critic_state, strict=True)))
        return NetworkOutputs(parameters, values, hidden_state)

    def run_actor(self, inputs: ArrayOrTensor, hidden_state: HiddenState) -> NetworkOutputs:
        """Skip the critic if `is_separable`. The returned `values` are then empty."""
        if not self.is_separable:
            return self(inputs, hidden_state)
        parameters, _ = self._branches[0](inputs, ())
        return NetworkOutputs(parameters, parameters[:0], ())

    def compute_values(self, inputs: ArrayOrTensor, hidden_state: HiddenState) -> ArrayOrTensor:
        if self.is_separable:
            return self._branches[1](inputs, ())[0]
        return self(inputs, hidden_state).values

    def backward(self, grad_parameters: ArrayOrTensor, grad_values: ArrayOrTensor) -> None:
        """Write the flat gradient for the latest call with `training=True`."""
        gradients = [grad_parameters, grad_values]
        if len(self._branches) == 1:
            gradients = [concatenate(gradients, 1)]
        first, *others = (
            branch.backward(gradient, bool(self.extractor))
            for branch, gradient in zip(self._branches, gradients, strict=True)
        )
        if self.extractor:
            self.extractor.backward(sum(others, first))


class _Branch:
    """A tower and its heads."""

    def __init__(
        self, tower: Tower, heads: Sequence[nn.Linear], view: View, precision: str
    ) -> None:
        self._layers = Stack([Dense([m], tower.activation, view, precision) for m in tower.layers])
        self._head, self._precision = Dense(heads, "none", view), precision
        self._lstm = [view([p], precision) for p in tower.lstm.parameters()] if tower.lstm else []

    def __call__(
        self, inputs: ArrayOrTensor, hidden_state: HiddenState, training: bool = False
    ) -> tuple[ArrayOrTensor, HiddenState]:
        features = self._layers(inputs)
        if self._lstm:
            features = cast(features, self._precision)
            leaves = [torch.as_tensor(x) for x in (features, *(w.value for w in self._lstm))]
            if training:
                # The fused LSTM's backward pass is available only through autograd.
                leaves = [leaf.detach().requires_grad_() for leaf in leaves]
            with torch.set_grad_enabled(training or torch.is_grad_enabled()):
                outputs, hidden_state = _run_lstm(leaves[0], hidden_state, leaves[1:])
            self._lstm_outputs, self._lstm_leaves = outputs, leaves
            features = convert_like(features, outputs.detach() if training else outputs)
        return self._head(features), hidden_state

    def backward(self, gradient: ArrayOrTensor, needs_input_grad: bool) -> ArrayOrTensor:
        """Return the input gradient in float32, if `needs_input_grad`."""
        gradient = self._head.backward(gradient)
        if self._lstm:
            gradient = cast(gradient, self._precision)
            grad_features, *grad_weights = torch.autograd.grad(
                self._lstm_outputs, self._lstm_leaves, torch.as_tensor(gradient)
            )
            for weight, grad_weight in zip(self._lstm, grad_weights, strict=True):
                torch.as_tensor(weight.gradient).copy_(grad_weight)
            gradient = convert_like(gradient, grad_features)
        gradient = self._layers.backward(gradient, needs_input_grad)
        return cast(gradient, "float32") if needs_input_grad else gradient


def _run_lstm(
    features: Tensor, hidden_state: HiddenState, weights: list[Tensor]
) -> tuple[Tensor, HiddenState]:
    num_envs = hidden_state[0].shape[1]
    if torch.compiler.is_exporting() or len(features) == num_envs < _FUSED_LSTM_MIN_ROWS:
        hidden, cell = torch.lstm_cell(features, [part[0] for part in hidden_state], *weights)
        return hidden, (hidden[None], cell[None])
    if not features.is_cpu:
        # cuDNN's LSTM needs contiguous weights, and a CUDA graph removes this loop's overhead.
        step_outputs, state = [], [part[0] for part in hidden_state]
        for step_features in torch.split(features, num_envs):
            state = list(torch.lstm_cell(step_features, state, *weights))
            step_outputs.append(state[0])
        return torch.cat(step_outputs), tuple(part[None] for part in state)
    outputs, hidden, cell = torch.lstm(
        features.view(-1, num_envs, features.shape[1]),
        hidden_state,
        weights,
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=torch.is_grad_enabled() and features.requires_grad,
        bidirectional=False,
        batch_first=False,
    )
    return outputs.flatten(0, 1), (hidden, cell)
