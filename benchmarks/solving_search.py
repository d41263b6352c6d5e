"""Search one library's settings for the least training time to 99% on the crane."""

import argparse
import json
from typing import Any

import optuna

from benchmarks.solving import run_trial

# These seeds and episodes are disjoint from the reported ones.
SEEDS, EPISODES = range(100, 115), range(3_000_000, 3_000_200)
CHOICES: dict[str, list[Any]] = {
    "num_envs": [32, 64, 128],
    "n_steps": [16, 32, 64],
    "batch_size": [128, 256, 512],
    "n_epochs": [2, 3, 4, 6],
    "learning_rate": [2e-3, 4e-3, 8e-3],
    "gamma": [0.9, 0.95, 0.98, 0.99],
    "gae_lambda": [0.8, 0.9, 0.95],
    "log_std_init": [-1.5, -1.0, -0.5],
}


def suggest_overrides(optuna_trial: optuna.Trial) -> dict[str, Any]:
    agent = {
        name: optuna_trial.suggest_categorical(name, options) for name, options in CHOICES.items()
    }
    agent["net_arch"] = [optuna_trial.suggest_categorical("width", [32, 64])] * 2
    return {"agent": agent, "steps": 4096 * optuna_trial.suggest_int("steps", 3, 50, log=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["rlkit", "SB3", "SBX"])
    parser.add_argument("--trials", type=int, default=60)
    flags = parser.parse_args()

    def compute_cost(optuna_trial: optuna.Trial) -> float:
        overrides = suggest_overrides(optuna_trial)
        for passed, seed in enumerate(SEEDS):
            result = run_trial(flags.library, overrides | {"seed": seed}, EPISODES)
            if result["success"] < 0.99:
                # Worse than any passing trial, and lower the closer it came to passing.
                return 40 - 2 * passed - 5 * result["success"] + result["seconds"]
        print(f"{result['seconds']:.2f} s: {json.dumps(overrides)}", flush=True)
        return result["seconds"]

    optuna.logging.disable_default_handler()
    search = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    search.optimize(compute_cost, flags.trials)


if __name__ == "__main__":
    main()
