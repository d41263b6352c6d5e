"""Checkpoint overhead, the speed-up from a second worker, and `crane-fast`'s early success."""

import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import rlkit
from benchmarks.tables import print_table
from rlkit.interrupts import Paused
from rlkit.runner.loop.checkpoints import CheckpointManager

RUNS = {"crane-ppo": 1_000_000, "ship-dqn": 6_000_000, "lake-q": 5_000_000}
FIRST_SECONDS = 10


def measure_checkpoint_cost(recipe: str, steps: int, directory: Path) -> list[str]:
    """Time all saves, including the final one, and the in-memory snapshots between them."""
    durations, save_if_due = [], CheckpointManager.save_if_due

    def time_save(*arguments: Any, **keywords: Any) -> None:
        started = time.perf_counter()
        save_if_due(*arguments, **keywords)
        durations.append(time.perf_counter() - started)

    with mock.patch.object(CheckpointManager, "save_if_due", time_save):
        result = rlkit.train(recipe, steps=steps, out=directory, progress=False)
    size = (directory / "checkpoints/last.safetensors").stat().st_size / 1e6
    return [
        f"`{recipe}`",
        f"{result.seconds:.0f}",
        f"{size:.2g}",
        f"{sum(durations) / result.seconds:.1%}",
    ]


def time_study(workers: int, directory: Path) -> tuple[float, list[dict[str, Any]]]:
    started = time.perf_counter()
    size = {"steps": 600_000, "eval_episodes": 100}
    result = rlkit.reproduce(
        "crane", seeds=2, workers=workers, out=directory, overrides=size, progress=False
    )
    return time.perf_counter() - started, result.table


def measure_early_success(seed: int, directory: Path) -> list[object]:
    """Evaluate `crane-fast`'s policy at its last update within `FIRST_SECONDS`."""
    times: list[float] = []

    def should_pause(steps: int) -> bool:
        times.append(time.perf_counter())
        # The first update, which comes before any time is taken, is counted twice over.
        update = (times[-1] - times[0]) / max(len(times) - 1, 1)
        return times[-1] - times[0] + 3 * update > FIRST_SECONDS

    try:
        rlkit.train("crane-fast", seed=seed, out=directory, progress=False, watcher=should_pause)
    except Paused:
        evaluation = rlkit.evaluate(directory, episodes=1000, progress=False)
        return [seed, f"{evaluation.success_rate:.1%}", f"{evaluation.mean_length:.1f}"]
    raise AssertionError(f"Training with seed={seed} finished before it was paused.")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = [
            measure_checkpoint_cost(name, steps, Path(scratch, name))
            for name, steps in RUNS.items()
        ]
        print_table(["Recipe", "Seconds", "MB", "Fraction of training time"], rows)
        early = [measure_early_success(seed, Path(scratch, f"fast-{seed}")) for seed in range(3)]
        print_table(
            [f"`crane-fast` after {FIRST_SECONDS} s, seed", "Success", "Steps to success"], early
        )
        (one, first), (two, second) = (time_study(n, Path(scratch, str(n))) for n in (1, 2))
        row = [f"{one:.0f}", f"{two:.0f}", f"{one / two:.2f}", "yes" if first == second else "no"]
        print_table(["One worker (s)", "Two (s)", "Ratio", "Same table"], [row])


if __name__ == "__main__":
    main()
