"""PPO, DQN and SAC in rlkit compared with SB3, with the same settings and steps."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from stable_baselines3.common.env_util import make_vec_env

import rlkit
from benchmarks.baselines import build_sb3_model
from benchmarks.tables import print_table
from rlkit.runner.recipe.loading import load_recipe
from rlkit.statistics import difference, estimate, iqm

# SB3 has no double Q-learning.
PLAIN_DQN = {"agent.double_q": False}
TASKS: list[tuple[str, dict[str, Any]]] = [
    ("cartpole-ppo", {}),
    ("cartpole-ppo", {"env.id": "Acrobot-v1", "agent.normalize_observations": True}),
    ("pendulum-ppo", {}),
    ("pendulum-ppo", {"env.id": "InvertedPendulum-v5", "agent.gamma": 0.99, "steps": 80_000}),
    ("cartpole-dqn", PLAIN_DQN),
    ("cartpole-dqn", PLAIN_DQN | {"env.id": "Acrobot-v1"}),
    ("pendulum-sac", {"steps": 10_000}),
]
MUJOCO_TASKS: list[tuple[str, dict[str, Any]]] = [
    (recipe, {"env.id": env_id, "steps": steps, "eval_episodes": 20})
    for recipe, steps in (("mujoco-ppo", 300_000), ("mujoco-sac", 30_000))
    for env_id in ("HalfCheetah-v5", "Hopper-v5")
]


def run_rlkit(name: str, overrides: dict[str, Any], seed: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        result = rlkit.train(name, seed=seed, out=directory, overrides=overrides, progress=False)
    return result.evaluation.mean_return


def run_sb3(name: str, overrides: dict[str, Any], seed: int) -> float:
    """Train on SB3's `VecEnv`, and evaluate on the same episodes as `run_rlkit`."""
    torch.set_num_threads(1)
    recipe = load_recipe(name, overrides | {"seed": seed})
    model = build_sb3_model(recipe, make_vec_env(recipe.env.id, recipe.agent.num_envs)).learn(
        recipe.steps
    )
    env, episodes = recipe.env.id, recipe.eval_episodes
    return rlkit.evaluate(policy=model, env=env, episodes=episodes, progress=False).mean_return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--mujoco", action="store_true", help="RL Zoo's, which take hours.")
    flags = parser.parse_args()
    seeds, tasks = range(flags.seeds), MUJOCO_TASKS if flags.mujoco else TASKS
    rows = []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [
            [[pool.submit(side, *task, seed) for seed in seeds] for side in (run_rlkit, run_sb3)]
            for task in tasks
        ]
        for task, sides in zip(tasks, jobs, strict=True):
            recipe = load_recipe(*task)
            returns = [[job.result() for job in side] for side in sides]
            gap = estimate(difference, *returns)
            rows.append(
                [
                    recipe.env.id,
                    recipe.agent.algorithm.upper(),
                    f"{recipe.steps:,}",
                    *(f"{iqm(s):.0f} ({', '.join(f'{v:.0f}' for v in s)})" for s in returns),
                    f"{gap.value:+.1f} ({gap.low:+.1f} to {gap.high:+.1f})",
                ]
            )
    print_table(["Task", "", "Steps", "rlkit: IQM (seeds)", "SB3", "Difference"], rows)


if __name__ == "__main__":
    main()
