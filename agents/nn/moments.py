"""A running mean and variance, stored as module buffers so that they are saved with the policy."""

import torch
from torch import Tensor, nn

from rlkit.agents.nn.array_ops import ArrayOrTensor, convert_like, get_namespace

CLIP = 10.0


class RunningMoments(nn.Module):
    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    def update(self, samples: ArrayOrTensor) -> None:
        variance, mean = torch.var_mean(torch.as_tensor(samples), dim=0, correction=0)
        self.count += len(samples)
        fraction = len(samples) / self.count.item()
        delta = mean - self.mean
        self.mean += fraction * delta
        self.variance.lerp_(variance, fraction).add_(fraction * (1 - fraction) * delta**2)

    @property
    def std(self) -> Tensor:
        return (self.variance + 1e-8).sqrt()

    def forward(self, values: ArrayOrTensor) -> ArrayOrTensor:
        mean, variance = convert_like(values, self.mean), convert_like(values, self.variance)
        std: ArrayOrTensor = get_namespace(values).sqrt(variance + 1e-8)
        return ((values - mean) / std).clip(-CLIP, CLIP)
