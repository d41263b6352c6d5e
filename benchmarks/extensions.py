"""The training overhead of a custom reward term, observation, extractor, loss and wrapper."""

import statistics
from typing import Any

from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from benchmarks.harness import Candidate, run_benchmark
from benchmarks.tables import print_table

_MODULE = "benchmarks.extensions"
EXTENSIONS: dict[str, dict[str, Any]] = {
    "Nothing": {},
    "A reward term and two columns": {
        "env.extra_rewards.effort": f"{_MODULE}:compute_effort_penalty",
        "env.extra_observations": f"{_MODULE}:observe_goal_offset",
    },
    "An extractor of one layer": {"agent.features": f"{_MODULE}:Encoder"},
    "That and a loss": {
        "agent.features": f"{_MODULE}:Encoder",
        "agent.losses": f"{_MODULE}:compute_reconstruction_loss",
    },
    "A wrapper": {"env.wrappers": "gymnasium.wrappers:ClipAction"},
}


def compute_effort_penalty(actions: Any, info: Any) -> Any:
    return -0.002 * (actions**2).sum(1)


def observe_goal_offset(info: Any) -> Any:
    return (info["goal"] - info["hook"])[:, :2]


class Encoder(BaseFeaturesExtractor):
    def __init__(self, observation_space: Any) -> None:
        super().__init__(observation_space, 64)
        size = observation_space.shape[0]
        self.layers = nn.Sequential(nn.Linear(size, 64), nn.LayerNorm(64), nn.GELU())
        self.decoder = nn.Linear(64, size)

    def forward(self, observations: Tensor) -> Tensor:
        return self.layers(observations)


def compute_reconstruction_loss(policy: Any, batch: Any) -> Tensor:
    return (policy.features_extractor.decoder(batch.features) - batch.observations).square().mean()


def main() -> None:
    candidates = [Candidate("rlkit", "crane-fast", overrides) for overrides in EXTENSIONS.values()]
    speeds = run_benchmark(candidates, steps=100_000, rounds=5)
    rows = [
        [
            name,
            f"{statistics.median(values):,.0f}",
            f"{statistics.median(a / b for a, b in zip(values, speeds[0], strict=True)):.0%}",
        ]
        for name, values in zip(EXTENSIONS, speeds, strict=True)
    ]
    print_table(["Added to `crane-fast`", "Steps per second", "Relative speed"], rows)


if __name__ == "__main__":
    main()
