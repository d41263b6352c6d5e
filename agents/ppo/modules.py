"""The actor-critic's modules and their initialization."""

import math
from collections.abc import Sequence
from itertools import pairwise

from gymnasium.spaces import Box
from torch import nn

from rlkit.agents.compute import seed_weight_initialization
from rlkit.agents.network_policy import NetworkPolicy
from rlkit.agents.nn.flat_parameters import FlatParameters, sort_parameter_names
from rlkit.agents.nn.moments import RunningMoments
from rlkit.agents.ppo.distributions import Gaussian, MultiCategorical
from rlkit.agents.ppo.settings import PPOSettings
from rlkit.seeds import derive_seed
from rlkit.spaces import Spaces


def _initialize_layer[L: nn.Linear | nn.Conv2d](layer: L, gain: float, orthogonal: bool) -> L:
    if orthogonal:
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return layer


class LSTMWeights(nn.Module):
    """The parameters of an `nn.LSTM`, which itself would move them out of the flat GPU vector."""

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__()
        for name, parameter in nn.LSTM(input_size, width).named_parameters():
            self.register_parameter(name, parameter)


class Tower(nn.Module):
    """Dense layers, then an LSTM if the policy is recurrent. `widths[0]` is the input size."""

    def __init__(self, widths: Sequence[int], settings: PPOSettings) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            _initialize_layer(nn.Linear(*pair), math.sqrt(2), settings.ortho_init)
            for pair in pairwise(widths)
        )
        self.activation = settings.activation
        self.width = settings.lstm_size if settings.recurrent else widths[-1]
        self.lstm = LSTMWeights(widths[-1], self.width) if settings.recurrent else None


class ActorCriticModules(NetworkPolicy):
    """The attribute names are part of the checkpoint format."""

    settings: PPOSettings
    towers: Sequence[Tower]

    def __init__(
        self, spaces: Spaces, settings: PPOSettings, seed: int, device: str, value_heads: int
    ) -> None:
        super().__init__(spaces, settings, seed, device, value_heads)
        size, orthogonal = self.encoder.size, settings.ortho_init
        self.normalizer = RunningMoments(size) if settings.normalize_observations else None
        self.distribution = (
            Gaussian(spaces.action, settings.log_std_init, settings.scale_actions)
            if isinstance(spaces.action, Box)
            else MultiCategorical(spaces.action)
        )
        with seed_weight_initialization(derive_seed(seed, "policy weights")):
            towers = [Tower((self.features_dim, *w), settings) for w in settings.tower_widths]
            self.add_module("towers", nn.ModuleList(towers))
            action_net = nn.Linear(towers[0].width, self.distribution.parameter_count)
            self.action_net = _initialize_layer(action_net, 0.01, orthogonal)
            value_net = nn.Linear(towers[-1].width, value_heads)
            self.value_net = _initialize_layer(value_net, 1, orthogonal)
            # A custom extractor keeps its initial weights, which may be pretrained.
            if self.settings.features == "cnn":
                for layer in self.features_extractor.modules():
                    if isinstance(layer, nn.Linear | nn.Conv2d):
                        _initialize_layer(layer, math.sqrt(2), orthogonal)
        self.weights = FlatParameters(self, device, sort_parameter_names(self))
        self.device = self.weights.vector.device
