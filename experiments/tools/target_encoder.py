"""`ship-helm`'s features extractor, which encodes all targets with shared weights."""

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from rlkit.envs.ship.helm.observation import MAX_OBSERVED_TARGETS, OWN, TARGET

# Each target is encoded together with the own ship's first features: its pose and dynamics.
_CONTEXT_SIZE = OWN.to_go


class TargetEncoder(BaseFeaturesExtractor):
    """Concatenates the own ship's features with the target encodings, max-pooled over targets."""

    def __init__(self, observation_space: spaces.Box, width: int = 48) -> None:
        super().__init__(observation_space, len(OWN) + width)
        self.first = nn.Linear(len(TARGET) + _CONTEXT_SIZE, width)
        self.second = nn.Linear(width, width)

    def forward(self, observations: Tensor) -> Tensor:
        own = observations[:, : len(OWN)]
        targets = observations[:, len(OWN) :].reshape(-1, MAX_OBSERVED_TARGETS, len(TARGET))
        # Targets are the first axis, because the max reduction is fastest along it.
        context = own[:, :_CONTEXT_SIZE].expand(MAX_OBSERVED_TARGETS, -1, -1)
        rows = torch.cat([targets.transpose(0, 1), context], 2)
        features = self.second(self.first(rows.flatten(0, 1)).relu_())
        return torch.cat([own, features.unflatten(0, (MAX_OBSERVED_TARGETS, -1)).amax(0).relu()], 1)
