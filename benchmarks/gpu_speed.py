"""Training on a GPU, beside each peer with the same recipe. It ends within `--seconds`."""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import torch

import rlkit
from benchmarks import tensor_speed
from benchmarks.harness import ROOT, VENVS, Candidate, get_python_command, run_benchmark
from benchmarks.standard_tasks import WORKLOADS, Workload, format_speed
from benchmarks.tables import format_ratio
from rlkit.agents.devices import diagnose_missing_gpu
from rlkit.runs.provenance import count_usable_cores

LEARNING_ROW = "crane-gpu, to the end"
_GPU_CHECKS = {
    "rsl_rl": "import rsl_rl, torch; assert torch.cuda.is_available()",
    **dict.fromkeys(["SBX", "rejax"], "import jax; assert jax.default_backend() == 'gpu'"),
}


def list_workloads(device: str) -> dict[str, Workload]:
    tensor_overrides = tensor_speed.make_overrides("512-256-128 ELU", device) | {
        "precision": "auto"
    }
    tensor_steps = 4 * tensor_speed.NUM_ENVS * tensor_speed.N_STEPS
    return {
        "PPO, 4,096 tensor environments": Workload(
            "pendulum-ppo", tensor_overrides, tensor_steps, ("rsl_rl",)
        ),
        "crane-gpu": Workload("crane-gpu", {}, 2 * 65_536, ("SB3", "SBX")),
        **{name: WORKLOADS[name] for name in ("SAC, HalfCheetah", "TD3, HalfCheetah", "PPO, CNN")},
        "PPO, CartPole, 256 environments": WORKLOADS["PPO, CartPole, 256 environments"],
    }


def can_run(library: str, device: str) -> bool:
    """Return whether the peer is installed, and if `device` is "cuda", finds the GPU."""
    if library not in VENVS:
        return True
    if not (ROOT / VENVS[library]).is_dir():
        return False
    command = [*get_python_command(library), "-c", _GPU_CHECKS[library]]
    return device == "cpu" or subprocess.run(command, capture_output=True).returncode == 0


def measure_speed(name: str, rounds: int, device: str) -> str:
    """Return the row's cells. The ratios are to the fastest peer, in its faster precision."""
    recipe, overrides, steps, libraries = list_workloads(device)[name]
    available = [library for library in libraries if can_run(library, device)]
    variants = {"device": device}, {"device": device, "precision": "float32"}
    candidates = [Candidate("rlkit", recipe, {**overrides, **each}) for each in variants]
    for library in available:
        # Only rsl_rl has a choice of precision.
        peer_variants = variants if library == "rsl_rl" else variants[:1]
        candidates += [Candidate(library, recipe, {**overrides, **each}) for each in peer_variants]
    speeds = run_benchmark(candidates, steps, rounds, count_usable_cores())
    cells = [*map(format_speed, speeds[:2])]
    if peers := list(zip(candidates[2:], speeds[2:], strict=True)):
        fastest, peer_speeds = max(peers, key=lambda peer: statistics.median(peer[1]))
        cells.append(f"{fastest.library} {format_speed(peer_speeds)}")
        cells += (format_ratio(values, peer_speeds) for values in speeds[:2])
    if missing := [library for library in libraries if library not in available]:
        cells += [""] * (5 - len(cells))
        cells[2] += f" (not installed for {device}: {', '.join(missing)})"
    return " | ".join(cells)


def measure_learning(device: str) -> str:
    with tempfile.TemporaryDirectory() as directory:
        overrides = {"eval_episodes": 1000, "device": device}
        result = rlkit.train("crane-gpu", out=directory, overrides=overrides, progress=False)
    return f"{result.evaluation.success_rate:.1%} success after {result.seconds:.1f} s"


def run_row(name: str, timeout: float) -> str:
    """Measure in a new process group, so that a timeout also ends the row's trainers."""
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--row", name]
    # JAX would otherwise reserve most of the GPU's memory.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, process_group=0
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            return f"not finished in {timeout:.0f} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return f"failed with status {process.returncode}" if process.returncode else output.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", default="", help="Part of a row's name.")
    parser.add_argument("--seconds", type=float, default=270, help="The limit for all rows.")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--row", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.row:
        is_learning = flags.row == LEARNING_ROW
        device = flags.device
        print(
            measure_learning(device)
            if is_learning
            else measure_speed(flags.row, flags.rounds, device)
        )
        return
    deadline = time.monotonic() + flags.seconds
    if flags.device == "cuda" and (reason := diagnose_missing_gpu()):
        print(f"No GPU figures: {reason}.")
        return
    hardware = torch.cuda.get_device_name() if flags.device == "cuda" else "CPU"
    print(f"{hardware}, torch {torch.__version__}, {count_usable_cores()} cores\n")
    print("| Work | rlkit | In float32 | Fastest peer | Ratio | In float32 |")
    print("| --- " * 6 + "|", flush=True)
    names = [name for name in (*list_workloads(flags.device), LEARNING_ROW) if flags.only in name]
    for index, name in enumerate(names):
        # A row may take one and a half times its equal part of the remaining time.
        fraction = min(1.5 / (len(names) - index), 1)
        timeout = fraction * max(deadline - time.monotonic(), 0)
        print(f"| {name} | {run_row(name, timeout)} |", flush=True)


if __name__ == "__main__":
    main()
