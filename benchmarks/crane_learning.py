"""Train the crane recipes on several seeds, and evaluate each run on 1,000 unseen episodes."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor

import rlkit
from benchmarks.tables import print_table
from rlkit.runner.metrics import Evaluation

FLOAT32 = {"precision": "float32"}
# Each arm's name, overrides of crane-gail, and step count.
ARMS: list[tuple[str, dict[str, object], int]] = [
    ("`crane-gail`", {}, 1_000_000),
    ("in float32", FLOAT32, 1_000_000),
    ("feed-forward", {"agent.recurrent": False}, 1_000_000),
]


def train_and_evaluate(overrides: dict[str, object], steps: int, seed: int) -> Evaluation:
    with tempfile.TemporaryDirectory() as directory:
        overrides = {"eval_episodes": 1000, **overrides}
        return rlkit.train(
            "crane-gail", seed=seed, steps=steps, out=directory, overrides=overrides, progress=False
        ).evaluation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    rows = []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [
            [pool.submit(train_and_evaluate, *arm[1:3], seed) for seed in seeds] for arm in ARMS
        ]
        for (name, _, steps), arm_jobs in zip(ARMS, jobs, strict=True):
            evaluations = [job.result() for job in arm_jobs]
            rates = [evaluation.success_rate or 0 for evaluation in evaluations]
            rows.append(
                [
                    name,
                    f"{steps // 1_000_000}M",
                    ", ".join(f"{100 * rate:g}" for rate in rates),
                    ", ".join(f"{evaluation.mean_length:.0f}" for evaluation in evaluations),
                    f"{max(evaluation.failure_rate or 0 for evaluation in evaluations):.1%}",
                ]
            )
    header = ["Arm", "Steps", "Success (%), by seed", "Mean length", "Most failures"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
