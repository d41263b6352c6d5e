"""The Q network: dense layers whose weights are views of one flat vector."""

from itertools import pairwise
from typing import cast

import numpy as np
import torch
from gymnasium.spaces import flatdim
from stable_baselines3 import DQN
from torch import Tensor, nn

from rlkit.agents.autograd.observation_layout import TensorObservations
from rlkit.agents.compute import seed_weight_initialization
from rlkit.agents.dqn.settings import DQNSettings
from rlkit.agents.network_policy import NetworkPolicy
from rlkit.agents.nn.array_ops import apply_action_mask, to_array
from rlkit.agents.nn.flat_parameters import FlatParameters, View, view_for_autograd
from rlkit.agents.nn.layers import Stack, build_dense_network
from rlkit.arrays import Array, Bools, Floats
from rlkit.episodes import RecurrentState
from rlkit.seeds import derive_seed
from rlkit.spaces import Spaces, get_discrete_ranges


class QNetwork(NetworkPolicy):
    settings: DQNSettings

    def __init__(
        self, spaces: Spaces, settings: DQNSettings, seed: int, device: str = "cpu"
    ) -> None:
        super().__init__(spaces, settings, seed, device)
        widths = self.features_dim, *settings.net_arch, flatdim(spaces.action)
        with seed_weight_initialization(derive_seed(seed, "policy weights")):
            self.layers = nn.ModuleList(nn.Linear(*shape) for shape in pairwise(widths))
        self.weights = FlatParameters(self, device)
        self.device = self.weights.vector.device
        self.network = self.attach_extractor(self._build_stack(self.weights.get_view))

    def _build_stack(self, view: View) -> Stack:
        return build_dense_network(list(self.layers), view, activation=self.settings.activation)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the Q values under autograd, for export and as the reference for gradients."""
        return self._run_with_autograd(self.compute_features(inputs))

    def q_net(self, observations: TensorObservations) -> Tensor:
        """Implement SB3's `q_net`: return the Q values of a custom loss's `observations`."""
        return self._run_with_autograd(self.extract_features(observations))

    def _run_with_autograd(self, features: Tensor) -> Tensor:
        return cast(Tensor, self._build_stack(view_for_autograd)(features))

    def trace_actions(
        self, observations: Tensor, masks: Tensor | None, memory: tuple[()]
    ) -> tuple[Tensor, tuple[()]]:
        values = apply_action_mask(self(self.encoder.encode_batch(observations)), masks)
        actions = cast(Tensor, values).argmax(1)
        return actions + int(get_discrete_ranges(self.action_space)[0][0]), memory

    @torch.no_grad()
    def to_sb3_model(self) -> DQN:
        from rlkit.agents.export import to_sb3

        arguments: dict[str, object] = {"net_arch": list(self.settings.net_arch)}
        model = to_sb3.build_sb3_model(DQN, self, arguments, buffer_size=1)
        model.buffer_size = self.settings.buffer_size
        layers = to_sb3.convert_layers_to_sb3(self.layers, *to_sb3.get_input_layout(self))
        for network in model.q_net, model.q_net_target:
            to_sb3.copy_linear_weights([network.q_net], layers)
        return model

    def q_values(self, observations: Array) -> Floats:
        """Return one row per observation. An action that is always invalid there has `-inf`."""
        values, spaces = self.compute_unmasked_values(observations), self.spaces
        if spaces.masked and spaces.state_masks is not None:
            return np.where(spaces.state_masks[observations], values, -np.inf)
        return values

    def compute_unmasked_values(self, observations: Array) -> Floats:
        return to_array(self.network(self.encode_observations(observations)))

    def _act(
        self,
        observations: Array,
        state: RecurrentState | None,
        episode_start: Bools | None,
        deterministic: bool,
        masks: Bools | None,
    ) -> tuple[Array, None]:
        """Act greedily and ignore `deterministic`, as SB3's DQN policy does."""
        self.weights.relink_parameters()
        actions = to_array(
            apply_action_mask(self.compute_unmasked_values(observations), masks)
        ).argmax(1)
        return self.to_env(actions), None
