"""Runs each trainer in its own process, alternating between them on the same cores.

Each builds its model once and makes a single training call. After every round it reports its rate
and blocks. The first round includes compilation and warm-up, and is discarded.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.end_to_end_baselines import LOOPS

ROOT = Path(__file__).parent.parent
# Separate venvs, so that these libraries do not change the pinned versions.
VENVS = {
    "SBX": ".venv-sbx",
    "rejax": ".venv-rejax",
    "PufferLib": ".venv-puffer",
    "rsl_rl": ".venv-rsl-rl",
}


class Candidate(NamedTuple):
    # rlkit, SBX, SB3, SB3 with our network, imitation, rejax, PufferLib or rsl_rl.
    library: str
    recipe: str
    overrides: Mapping[str, Any]


def get_python_command(library: str, cores: int = 1) -> list[str]:
    """Pin every library to the same cores. JAX sizes its thread pool by CPU affinity."""
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    python = ROOT / VENVS[library] / "bin/python" if library in VENVS else sys.executable
    return ["taskset", "--cpu-list", allowed, str(python)]


def run_benchmark(
    candidates: Sequence[Candidate], steps: int, rounds: int, cores: int = 1
) -> list[list[float]]:
    """Return each candidate's steps per second in each round of about `steps` steps."""
    from rlkit.runner.recipe.loading import load_recipe

    with contextlib.ExitStack() as stack:
        processes = []
        for library, recipe, overrides in candidates:
            # An extra round excludes the final checkpoint and evaluation from the timing.
            config = {"threads": cores, "steps": steps * (rounds + 2), **overrides}
            request = json.dumps([library, load_recipe(recipe, config).to_dict(), steps])
            command = [*get_python_command(library, cores), "-m", __spec__.name, request]
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT, **pipes)))
        speeds = [[_run_round(process) for process in processes] for _ in range(1 + rounds)]
    return [list(each) for each in zip(*speeds[1:], strict=True)]


def _run_round(process: Any) -> float:
    process.stdin.write(b"\n")
    process.stdin.flush()
    return float(process.stdout.readline())


def _make_round_timer(steps_per_round: int) -> Callable[[int], None]:
    """Return the callback that the trainer calls with its step count between updates."""
    last_steps, started = 0, 0.0

    def wait_for_turn() -> None:
        nonlocal started
        if not sys.stdin.readline():
            sys.exit()
        started = time.perf_counter()

    def report_steps(steps: int) -> None:
        nonlocal last_steps
        if steps // steps_per_round > last_steps // steps_per_round:
            speed = (steps - last_steps) / (time.perf_counter() - started)
            print(speed, file=sys.__stdout__, flush=True)
            last_steps = steps
            wait_for_turn()

    wait_for_turn()
    return report_steps


def _train(library: str, recipe: dict[str, Any], steps_per_round: int) -> None:
    report_steps = _make_round_timer(steps_per_round)
    if library == "rsl_rl":
        from benchmarks.tensor_speed import train_rsl_rl

        train_rsl_rl(recipe, report_steps, steps_per_round)
        return
    if library in LOOPS:
        LOOPS[library](recipe, report_steps, steps_per_round)
        return
    import torch
    from stable_baselines3.common.callbacks import BaseCallback

    import rlkit
    from benchmarks import baselines
    from rlkit.runner.recipe.loading import load_recipe

    class BetweenUpdates(BaseCallback):
        def _on_step(self) -> bool:
            return True

        def _on_rollout_start(self) -> None:
            report_steps(self.model.num_timesteps)

    config = load_recipe(recipe)
    torch.set_num_threads(config.threads)
    if library == "rlkit":
        with tempfile.TemporaryDirectory() as directory:
            rlkit.train(config.to_dict(), out=directory, progress=False, watcher=report_steps)
    elif library == "imitation":
        trainer = baselines.build_imitation_gail(config)
        trainer.train(config.steps, lambda _: report_steps(trainer.gen_algo.num_timesteps))
    else:
        build = {
            "SBX": baselines.build_sbx_model,
            "SB3": baselines.build_sb3_model,
            "SB3 with our network": lambda config: baselines.build_sb3_ppo(
                config, shared_trunk=True
            ),
        }[library]
        build(config).learn(config.steps, BetweenUpdates())


if __name__ == "__main__":
    # imitation's loop prints, and draws a progress bar.
    os.environ["TQDM_DISABLE"] = "1"
    with contextlib.redirect_stdout(None):
        _train(*json.loads(sys.argv.pop()))
