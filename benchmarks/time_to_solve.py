"""Wall clock from the command to a saved policy that succeeds on 99% of the crane's starts."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import rlkit
from benchmarks.harness import ROOT, get_python_command
from benchmarks.lower_bounds import measure_lower_bound
from benchmarks.solving import RECIPE
from benchmarks.tables import format_median_and_range, format_ratio, print_table
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runs.directory import RunDirectory

SEEDS = range(5)
BASELINES = "SB3", "SBX"
# The baselines have more overhead per call, so they get more environments and larger batches.
BASELINE_OVERRIDES = {"agent.num_envs": 64, "agent.batch_size": 256}
# The minimum start-up of any trainer that uses SB3 and the crane.
IMPORTS = "import gc; gc.disable(); import stable_baselines3, os, rlkit; {}; os._exit(0)".format(
    "rlkit.make_sb3_env('crane').reset()"
)


class Timing(NamedTuple):
    seconds: float
    training_seconds: float
    success: float


def time_rlkit(seed: int) -> Timing:
    with tempfile.TemporaryDirectory() as directory:
        command = Path(sys.executable).with_name("rlkit"), "train", RECIPE, "--json"
        started = time.time()
        result = run_command(
            *get_python_command("rlkit"), *command, "--seed", seed, "--out", directory
        )
        seconds = RunDirectory(Path(directory)).last_path.stat().st_mtime - started
        evaluation = rlkit.evaluate(directory, episodes=1000, progress=False)
    return Timing(seconds, json.loads(result)["seconds"], evaluation.success_rate or 0)


def time_baseline(library: str, seed: int) -> Timing:
    overrides, started = json.dumps(BASELINE_OVERRIDES | {"seed": seed}), time.time()
    result = json.loads(
        run_command(*get_python_command(library), "-m", "benchmarks.solving", library, overrides)
    )
    return Timing(result["saved_at"] - started, result["seconds"], result["success"])


def run_command(*command: object) -> bytes:
    return subprocess.run([*map(str, command)], cwd=ROOT, capture_output=True, check=True).stdout


def time_imports() -> float:
    started = time.perf_counter()
    run_command(*get_python_command("rlkit"), "-c", IMPORTS)
    return time.perf_counter() - started


def main() -> None:
    # The first round warms the caches, on a tuning seed.
    rounds = [
        [time_rlkit(seed), *(time_baseline(name, seed) for name in BASELINES)]
        for seed in (100, *SEEDS)
    ][1:]
    results = dict(zip(["rlkit", *BASELINES], zip(*rounds, strict=True), strict=True))
    seconds = {name: [each.seconds for each in timings] for name, timings in results.items()}
    rows = [
        [
            name,
            format_median_and_range(seconds[name], ".2f"),
            f"{statistics.median(each.training_seconds for each in timings):.2f}",
            ", ".join(f"{100 * each.success:g}" for each in timings),
            format_ratio(seconds[name], seconds["rlkit"]) if name in BASELINES else "",
        ]
        for name, timings in results.items()
    ]
    print_table(["Library", "Seconds", "In training", "Success (%), by seed", "Ratio"], rows)
    config, imports = load_recipe(RECIPE), statistics.median(time_imports() for _ in SEEDS)
    least = (
        f"{imports:.2f}",
        *(f"{config.steps * each:.2f}" for each in measure_lower_bound(config)),
    )
    print_table(["The limit: imports (s)", "Products", "Physics"], [least])


if __name__ == "__main__":
    main()
