"""Train and evaluate one policy with any library. As a script, it is a baseline's command."""

import json
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

import rlkit
from benchmarks import baselines
from rlkit.runner.metrics import evaluate_actor
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runner.recipe.schema import Recipe

RECIPE = "crane-quick"


def train_policy(library: str, config: Recipe, directory: Path) -> tuple[Any, float]:
    """Train and save a policy, and return it with the training time in seconds."""
    torch.set_num_threads(1)
    if library == "rlkit":
        result = rlkit.train(config.to_dict() | {"eval_episodes": 1}, out=directory, progress=False)
        return rlkit.load(result), result.seconds
    model = (baselines.build_sbx_model if library == "SBX" else baselines.build_sb3_model)(config)
    started = time.perf_counter()
    model.learn(config.steps).save(directory / "model.zip")
    return model, time.perf_counter() - started


def compute_success_rate(policy: Any, config: Recipe, seeds: range) -> float:
    with closing(config.env.make_for_evaluation(len(seeds))) as env:
        return evaluate_actor(env, policy, seeds).success_rate or 0


def run_trial(library: str, overrides: Mapping[str, Any], seeds: range) -> dict[str, float]:
    config = load_recipe(RECIPE, overrides)
    with tempfile.TemporaryDirectory() as directory:
        policy, seconds = train_policy(library, config, Path(directory))
        saved_at = time.time()
    return {
        "saved_at": saved_at,
        "seconds": seconds,
        "success": compute_success_rate(policy, config, seeds),
    }


if __name__ == "__main__":
    print(json.dumps(run_trial(sys.argv[1], json.loads(sys.argv[2]), range(1000))))
