"""Training steps per second on third-party tasks and settings, against the fastest baselines."""

import argparse
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from benchmarks.harness import Candidate, run_benchmark
from benchmarks.lower_bounds import measure_lower_bound
from benchmarks.tables import format_ratio, print_table
from rlkit.agents.compute import resolve_precision
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runs.provenance import describe_provenance
from rlkit.settings import flattened


class Screen(gym.Env[Any, Any]):
    """Noise in the shape of Atari's stacked frames. It costs little, so the CNN is timed."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._frames = self.np_random.integers(256, size=(4, 84, 84), dtype=np.uint8)
        return self._frames.copy(), {}

    def step(self, action: Any) -> Any:
        return self._frames.copy(), float(action == 0), False, False, {}


class Residual(BaseFeaturesExtractor):
    """A user's network: one residual block of 256, with layer normalisation."""

    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__(space, 256)
        self.first = nn.Linear(space.shape[0], 256)
        self.block = nn.Sequential(
            nn.LayerNorm(256), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)
        )

    def forward(self, observations: Tensor) -> Tensor:
        hidden = self.first(observations)
        return hidden + self.block(hidden)


class Workload(NamedTuple):
    recipe: str
    overrides: Mapping[str, Any]
    # Per round.
    steps: int
    baseline_libraries: tuple[str, ...]


def make_ppo_overrides(
    num_envs: int, steps: int, batch: int, epochs: int, **more: Any
) -> dict[str, Any]:
    sizes = {"num_envs": num_envs, "n_steps": steps, "batch_size": batch, "n_epochs": epochs}
    return {"precision": "auto", "agent": sizes | {"normalize_rewards": False, **more}}


ZOO_DQN = {"num_envs": 1, "net_arch": [256, 256], "double_q": False, "n_steps": 1, "batch_size": 64}
ZOO_DQN |= {"train_freq": 256, "gradient_steps": 128, "target_update_interval": 10}
ZOO_DQN |= {"learning_rate": 2.3e-3, "schedule": "constant", "buffer_size": 100_000}
ZOO_ACROBOT = {"batch_size": 128, "train_freq": 4, "gradient_steps": 4, "learning_rate": 6.3e-4}
ZOO_ACROBOT |= {"target_update_interval": 250, "buffer_size": 50_000, "learning_starts": 0}
# These are SB3's default layers. SBX's are narrower.
ZOO_TD3 = {"algorithm": "td3", "net_arch": [400, 300]}
# A gradient step for each step, from the first round on.
OFF_POLICY = {"num_envs": 16, "gradient_steps": 16, "learning_starts": 16}
ATARI = {"env.id": "benchmarks.standard_tasks:Screen", "env.max_episode_steps": 200}
WORKLOADS = {
    "PPO, HalfCheetah, 16 environments": Workload(
        "mujoco-ppo", {"agent.num_envs": 16}, 8192, ("SBX",)
    ),
    "PPO, HalfCheetah, 1 environment": Workload("mujoco-ppo", {}, 2048, ("SBX",)),
    "PPO, Walker2d, 16 environments": Workload(
        "mujoco-ppo", {"env.id": "Walker2d-v5", "agent.num_envs": 16}, 8192, ("SBX",)
    ),
    "DQN, CartPole": Workload("cartpole-dqn", {"agent": ZOO_DQN}, 4096, ("SBX",)),
    "DQN, Acrobot": Workload(
        "cartpole-dqn", {"env.id": "Acrobot-v1", "agent": ZOO_DQN | ZOO_ACROBOT}, 2048, ("SBX",)
    ),
    "SAC, HalfCheetah": Workload("mujoco-sac", {"agent": OFF_POLICY}, 400, ("SBX", "SB3")),
    "TD3, HalfCheetah": Workload(
        "mujoco-sac", {"agent": OFF_POLICY | ZOO_TD3}, 400, ("SBX", "SB3")
    ),
    "PPO, CartPole, 4,096 environments": Workload(
        "cartpole-ppo",
        make_ppo_overrides(
            4096, 64, 32_768, 1, net_arch=[128], shared_trunk=True, activation="gelu"
        ),
        4 * 4096 * 64,
        ("PufferLib",),
    ),
    "PPO, CartPole, 256 environments": Workload(
        "cartpole-ppo", make_ppo_overrides(256, 32, 1024, 4), 163_840, ("rejax",)
    ),
    "PPO, CartPole, 4 environments": Workload(
        "cartpole-ppo", make_ppo_overrides(4, 128, 128, 4), 40_960, ("rejax",)
    ),
    "PPO, CNN": Workload(
        "cartpole-ppo",
        ATARI | make_ppo_overrides(8, 128, 256, 4, features="cnn", net_arch=[]),
        1024,
        ("SB3",),
    ),
    "PPO, a user's network": Workload(
        "pendulum-ppo",
        make_ppo_overrides(
            16, 128, 256, 4, features="benchmarks.standard_tasks:Residual", net_arch=[64]
        ),
        16_384,
        ("SB3",),
    ),
}


def format_speed(rounds: list[float]) -> str:
    return f"{float(f'{statistics.median(rounds):.3g}'):,.0f}"


def format_step_costs(recipe: str, overrides: Mapping[str, Any], rates: list[float]) -> str:
    """Format microseconds per step, with the matrix-product and environment parts if known."""
    config, total_seconds = load_recipe(recipe, overrides), 1 / statistics.median(rates)
    is_known = config.agent.algorithm != "td3" and "agent.features" not in flattened(overrides)
    cells = [
        f"{float(f'{1e6 * each:.2g}'):,g}"
        for each in (total_seconds, *(measure_lower_bound(config) if is_known else ()))
    ]
    return "{} ({} + {})".format(*cells) if is_known else cells[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="Part of a row's name.")
    flags = parser.parse_args()
    print(describe_provenance(), "\n", flush=True)
    # Where `auto` is bfloat16, rlkit is also timed in float32, like the baselines.
    precision_overrides = (
        [{}] if resolve_precision("auto") == "float32" else [{}, {"precision": "float32"}]
    )
    rows = []
    for name, (recipe, overrides, steps, baseline_libraries) in WORKLOADS.items():
        if flags.only in name:
            candidates = [
                Candidate("rlkit", recipe, {**overrides, **precision_override})
                for precision_override in precision_overrides
            ]
            candidates += [
                Candidate(baseline, recipe, overrides) for baseline in baseline_libraries
            ]
            speeds = run_benchmark(candidates, steps, flags.rounds)
            rlkit_values = speeds[: len(precision_overrides)]
            cells = [
                name,
                format_speed(rlkit_values[0]),
                format_step_costs(recipe, overrides, rlkit_values[0]),
            ]
            rows += [
                [
                    *cells,
                    baseline,
                    format_speed(baseline_values),
                    *(format_ratio(values, baseline_values) for values in rlkit_values),
                ]
                for baseline, baseline_values in zip(
                    baseline_libraries, speeds[len(precision_overrides) :], strict=True
                )
            ]
    header = ["Work", "rlkit", "µs per step (products + environment)", "Baseline", "Baseline speed"]
    print_table([*header, *("Ratio", "In float32")[: len(precision_overrides)]], rows)


if __name__ == "__main__":
    main()
