"""Classes that an exported SB3 model needs in order to match the rlkit policy.

The zip embeds these classes by value, so they may depend only on SB3, Gymnasium and torch.
"""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class RoundingPolicy(ActorCriticPolicy):
    """Rounds actions, for an integer Box."""

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        actions, state = super().predict(*args, **kwargs)
        return actions.round().astype(self.action_space.dtype), state


class FlatPartsExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space: spaces.Dict) -> None:
        size = sum(map(get_flattened_obs_dim, observation_space.values()))
        super().__init__(observation_space, size)
        self.keys = list(observation_space)

    def forward(self, observations: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.cat([observations[key].flatten(1) for key in self.keys], 1)


class NormalizingExtractor(BaseFeaturesExtractor):
    mean: torch.Tensor
    deviation: torch.Tensor

    def __init__(self, observation_space: spaces.Space[object], inner: type, clip: float) -> None:
        flattener = inner(observation_space)
        super().__init__(observation_space, flattener.features_dim)
        self.flattener, self.clip = flattener, clip
        self.register_buffer("mean", torch.zeros(self.features_dim))
        self.register_buffer("deviation", torch.ones(self.features_dim))

    def forward(self, observations: object) -> torch.Tensor:
        rows: torch.Tensor = self.flattener(observations)
        return ((rows - self.mean) / self.deviation).clamp(-self.clip, self.clip)
