"""End-to-end command times, on typical inputs and on inputs ten times as large."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.tables import format_median_and_range, print_table

BIN = Path(sys.executable).parent
START_UPS = "rlkit --help", "python -c __import__('rlkit')", "rlkit list"
MANY_ENVS = "--set agent.num_envs=4096 --set agent.n_steps=8"
# Each row has a title, the command with a typical input, and the command with a large one.
COMMANDS = [
    (
        "`demos record`: 90 episodes, 900",
        "demos record --out demos",
        "demos record --episodes 900 --out more-demos",
    ),
    (
        "`train crane-gail`, 1M steps, on those",
        "train crane-gail --steps 1000000 --set gail.demos=demos --out crane",
        "train crane-gail --steps 1000000 --set gail.demos=more-demos",
    ),
    (
        "`train crane-fast`, 1M steps: 128 environments, 4,096",
        "train crane-fast --steps 1000000",
        f"train crane-fast --steps 1000000 {MANY_ENVS}",
    ),
    (
        "`train crane-bc`: 20 epochs of 90 episodes, 2 of 900",
        "train crane-bc --set cloning.demos=demos",
        "train crane-bc --set cloning.demos=more-demos --set cloning.epochs=2",
    ),
    (
        "`train ship-dqn`, 1M steps: up to 3 targets, 30",
        "train ship-dqn --steps 1000000 --out ship",
        "train ship-dqn --steps 1000000 --set training_env.max_targets=30",
    ),
    (
        "`train lake-q`: 1M steps, 10M",
        "train lake-q --steps 1000000",
        "train lake-q --steps 10000000",
    ),
    (
        "`eval` of the crane: 1,000 episodes, 10,000",
        "eval crane --episodes 1000",
        "eval crane --episodes 10000",
    ),
    (
        "The same with `--tracks`",
        "eval crane --episodes 1000 --tracks tracks",
        "eval crane --episodes 10000 --tracks more-tracks",
    ),
    (
        "`eval` of the ship, 1,000 episodes: 1 target, 10",
        "eval ship --episodes 1000",
        "eval ship --episodes 1000 --set env.min_targets=10 --set env.max_targets=10",
    ),
    (
        "`render` to MP4: 100 steps, 1,000",
        "render --controller operator --env crane --out a.mp4 --set env.max_episode_steps=100",
        "render --controller operator --env crane --out b.mp4 --set env.success_radius=0.001",
    ),
    (
        "`train crane-blind`, 200,000 steps: 256 environments, 2,048",
        "train crane-blind --steps 200000 --out blind",
        "train crane-blind --steps 200000 --set agent.num_envs=2048 --set agent.n_steps=16",
    ),
    (
        "`eval` of that crane by `adaptive`: 100 episodes, 1,000",
        "eval blind --controller adaptive --episodes 100",
        "eval blind --controller adaptive --episodes 1000",
    ),
    (
        "`train ship-helm`, 200,000 steps: up to 8 targets, 30",
        "train ship-helm --steps 200000 --out helm",
        "train ship-helm --steps 200000 --set training_env.max_targets=30",
    ),
    (
        "`eval` by `sbmpc`, with `--tracks`: 100 episodes, 1,000",
        "eval --controller sbmpc --env helm --episodes 100 --tracks ship-tracks",
        "eval --controller sbmpc --env helm --episodes 1000 --tracks more-ship-tracks",
    ),
    ("`score` of those tracks", "score ship-tracks", "score more-ship-tracks"),
    (
        "`train cartpole-ppo`, 1M steps: 16 environments, 4,096",
        "train cartpole-ppo --steps 1000000 --set agent.n_epochs=1",
        f"train cartpole-ppo --steps 1000000 --set agent.n_epochs=1 {MANY_ENVS}",
    ),
    (
        "`train pendulum-sac`, 1,000 updates: 1 environment, 64",
        "train pendulum-sac --steps 1100",
        "train pendulum-sac --steps 64100 --set agent.num_envs=64",
    ),
    ("`compare`: 25 runs, 250", "compare few", "compare many"),
    ("`eval --scenario imazu --picture`", "eval ship --scenario imazu --picture sheet.png", ""),
    ("`resume`, for one more update", "resume crane --steps 1010000", ""),
    ("`export` to ONNX", "export crane --out crane.onnx", ""),
    ("`route zones12`", "route zones12 --from E --to G", ""),
]
FIRST_USES = [f"train {recipe} --steps 60000" for recipe in ("crane-gail", "ship-dqn", "lake-q")]


def measure_command(command: str, directory: Path, **variables: str) -> tuple[float, float]:
    """Run `command`, and return its wall time in seconds and peak memory in megabytes."""
    program, *arguments = command.split()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    started = time.perf_counter()
    process = subprocess.Popen(
        [BIN / program, *arguments], cwd=directory, env=os.environ | variables, **quiet
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def copy_as_seeds(run: Path, directory: Path, count: int) -> None:
    """Copy `run` into five arms. A report's cost does not depend on the runs' values."""
    recipe = (run / "recipe.toml").read_text()
    for seed in range(count):
        copy = shutil.copytree(
            run, directory / f"arm-{seed % 5}-seed-{seed}", copy_function=os.link
        )
        (copy / "recipe.toml").unlink()
        changed = recipe.replace("seed = 0", f"seed = {seed}")
        (copy / "recipe.toml").write_text(
            changed.replace("weight = 0.25", f"weight = {seed % 5 + 1}")
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        directory, rows = Path(scratch), []
        for command in FIRST_USES:
            cache = tempfile.mkdtemp(dir=directory)
            both = [
                measure_command(f"rlkit {command}", directory, NUMBA_CACHE_DIR=cache)[0]
                for _ in range(2)
            ]
            rows.append([f"`rlkit {command}`", *(f"{seconds:.1f}" for seconds in both)])
            # So that the usual cache is warm for what follows.
            measure_command(f"rlkit {command}", directory)
        print_table(["Command", "First use (s)", "Afterwards"], rows)

        rows = []
        for command in START_UPS:
            seconds = [measure_command(command, directory)[0] for _ in range(5)]
            rows.append([f"`{command}`", format_median_and_range(seconds, ".2f")])
        print_table(["Start-up", "Seconds"], rows)

        rows = []
        for title, *commands in COMMANDS:
            if commands[0] == "compare few":
                copy_as_seeds(directory / "crane", directory / "few", 25)
                copy_as_seeds(directory / "crane", directory / "many", 250)
            costs = [
                measure_command(f"rlkit {each}", directory) if each else None for each in commands
            ]
            rows.append([title, *("{:.1f} s, {:,.0f} MB".format(*c) if c else "" for c in costs)])
        print_table(["Command", "Typical", "Large"], rows)


if __name__ == "__main__":
    main()
