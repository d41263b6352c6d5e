"""PPO on 4,096 tensor environments, beside rsl_rl with the same network and updates.

It runs on a GPU if there is one. rsl_rl's venv has no rlkit, so imports of rlkit are lazy.
"""

import argparse
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

NUM_ENVS, N_STEPS = 4096, 24
# The actor's and the critic's layers. Isaac Lab's and mjlab's tasks use the first three.
NETWORKS = {
    "512-256-128 ELU": ([512, 256, 128], "elu"),
    "128-128-128 ELU": ([128] * 3, "elu"),
    "64-64 ELU": ([64] * 2, "elu"),
    "128-128-128 ReLU": ([128] * 3, "relu"),
}


class JointTracking:
    """Twelve joints follow random targets. Its sizes are a quadruped's, and its step is cheap."""

    num_actions, max_episode_length = 12, 200

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        self.num_envs, self.device, self.cfg = num_envs, device, dict[str, object]()
        # Positions, velocities, previous actions and targets.
        self._state = self._sample_states()
        self.episode_length_buf = torch.randint(self.max_episode_length, (num_envs,), device=device)

    def _sample_states(self) -> Tensor:
        targets = 2 * torch.rand(self.num_envs, 12, device=self.device) - 1
        return torch.nn.functional.pad(targets, (36, 0))

    def get_observations(self) -> Any:
        return {"policy": self._state}

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, dict[str, Any]]:
        positions, velocities, _, targets = self._state.chunk(4, 1)
        velocities = 0.9 * velocities + 2 * (actions - positions)
        positions = positions + 0.02 * velocities
        errors = (positions - targets).square().mean(1)
        self.episode_length_buf += 1
        terminated, is_late = errors > 4, self.episode_length_buf >= self.max_episode_length
        dones = terminated | is_late
        self.episode_length_buf *= ~dones
        state = torch.cat([positions, velocities, actions, targets], 1)
        self._state = torch.where(dones[:, None], self._sample_states(), state)
        extras = {"time_outs": is_late & ~terminated, "log": {"/error": errors.mean()}}
        return self.get_observations(), (-errors).exp(), dones, extras


def make_overrides(network: str, device: str) -> dict[str, Any]:
    """Return overrides of `pendulum-ppo` that give rsl_rl's default update."""
    widths, activation = NETWORKS[network]
    agent = {"num_envs": NUM_ENVS, "n_steps": N_STEPS, "batch_size": NUM_ENVS * N_STEPS // 4}
    agent_rest = {
        "n_epochs": 5,
        "net_arch": widths,
        "activation": activation,
        "schedule": "constant",
    }
    losses = {"learning_rate": 1e-3, "gamma": 0.99, "ent_coef": 0.01, "vf_coef": 1.0}
    return {
        "env": {"id": f"{__spec__.name}:JointTracking", "device": device},
        "agent": agent | agent_rest | losses | {"max_grad_norm": 1.0, "normalize_rewards": False},
        "device": device,
    }


def train_rsl_rl(recipe: Mapping[str, Any], report_steps: Callable[[int], None], _: int) -> None:
    """Train without logging, which favors rsl_rl. In bfloat16 it uses autocast."""
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    class TensorDictTracking(JointTracking):
        def get_observations(self) -> Any:
            return TensorDict(super().get_observations(), batch_size=[self.num_envs])

    agent, device = recipe["agent"], recipe["device"]
    rollout_size = agent["num_envs"] * agent["n_steps"]
    torch.set_num_threads(recipe["threads"])
    if device == "cuda":
        # Isaac Lab's and mjlab's training scripts enable TF32.
        torch.set_float32_matmul_precision("high")
    model = {"class_name": "MLPModel", "hidden_dims": agent["net_arch"]}
    model |= {
        "activation": agent["activation"],
        "obs_normalization": agent["normalize_observations"],
    }
    algorithm = {
        "class_name": "PPO",
        "num_learning_epochs": agent["n_epochs"],
        "num_mini_batches": rollout_size // agent["batch_size"],
        "clip_param": agent["clip_range"],
        "lam": agent["gae_lambda"],
        "value_loss_coef": agent["vf_coef"],
        "entropy_coef": agent["ent_coef"],
        "schedule": "fixed",
        "use_clipped_value_loss": False,
        "use_mixed_precision": recipe["precision"] != "float32",
        **{key: agent[key] for key in ("gamma", "learning_rate", "max_grad_norm")},
    }
    config = {
        "num_steps_per_env": agent["n_steps"],
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(model),
        "algorithm": algorithm,
    }
    runner = OnPolicyRunner(TensorDictTracking(agent["num_envs"], device), config, None, device)
    runner.iteration_callbacks.append(lambda _, k, *__: report_steps((k + 1) * rollout_size))
    runner.learn(recipe["steps"] // rollout_size)


def main() -> None:
    from benchmarks.harness import Candidate, run_benchmark
    from benchmarks.standard_tasks import format_speed
    from benchmarks.tables import format_ratio
    from rlkit.agents.compute import resolve_precision
    from rlkit.agents.devices import diagnose_missing_gpu
    from rlkit.runs.provenance import describe_provenance

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="Part of a row's name.")
    flags, device = parser.parse_args(), "cpu" if diagnose_missing_gpu() else "cuda"
    print(f"{describe_provenance()}, on {device}\n")
    print("| Network, precision | rlkit | rsl_rl | Ratio |\n| --- | --- | --- | --- |", flush=True)
    steps = NUM_ENVS * N_STEPS * (10 if device == "cuda" else 1)
    for network in NETWORKS:
        for precision in dict.fromkeys(["float32", resolve_precision("auto", device)]):
            if flags.only in (name := f"{network}, {precision}"):
                overrides = make_overrides(network, device) | {"precision": precision}
                candidates = [Candidate(x, "pendulum-ppo", overrides) for x in ("rlkit", "rsl_rl")]
                speeds = run_benchmark(candidates, steps, flags.rounds)
                cells = name, *map(format_speed, speeds), format_ratio(*speeds)
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
