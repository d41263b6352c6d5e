"""Simulate the coverage of the 95% intervals, and the false positive rate for equal arms."""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.tables import print_table
from rlkit.arrays import Floats
from rlkit.statistics import Estimate, difference, estimate, iqm

Sampler = Callable[[np.random.Generator, tuple[int, ...]], Floats]


def sample_bimodal(solved: float, rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
    """Sample scores near 1 with probability `solved`, and near 0 otherwise."""
    return rng.normal(rng.random(shape) < solved, 0.05)


DISTRIBUTIONS: dict[str, Sampler] = {
    "Normal": lambda rng, shape: rng.normal(size=shape),
    "Skewed (log-normal)": lambda rng, shape: rng.lognormal(size=shape),
    "Bimodal, 70% solved": partial(sample_bimodal, 0.7),
    "Bimodal, 50% solved": partial(sample_bimodal, 0.5),
}


def compute_coverage(result: Estimate, true_value: float) -> float:
    return float(np.mean((result.low <= true_value) & (true_value <= result.high)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 5, 10])
    parser.add_argument("--trials", type=int, default=100_000)
    args = parser.parse_args()
    rng, rows = np.random.default_rng(0), []
    for name, sample in DISTRIBUTIONS.items():
        true_value = iqm(sample(rng, (4_000_000,)))
        for seeds in args.seeds:
            first, second = sample(rng, (2, args.trials, seeds))
            result = estimate(iqm, first)
            false_positives = 1 - compute_coverage(estimate(difference, first, second), 0)
            width = np.mean(result.high - result.low)
            rows.append(
                [
                    name,
                    seeds,
                    f"{compute_coverage(result, true_value):.1%}",
                    f"{width:.2f}",
                    f"{false_positives:.1%}",
                ]
            )
    print_table(["Data", "Seeds", "Coverage", "Mean width", "False positives"], rows)


if __name__ == "__main__":
    main()
