"""Tunes `sbmpc`'s weights against the score with CMA-ES, and prints them."""

import argparse
from collections.abc import Sequence
from dataclasses import astuple

import numpy as np
from cmaes import CMA

from rlkit.arrays import Floats
from rlkit.envs.ship.helm.env import ShipHelm
from rlkit.envs.ship.helm.sbmpc import ScenarioBasedMpc, Weights
from rlkit.envs.ship.settings import HelmSettings
from rlkit.runner.rollout import run_episodes

# These seeds are disjoint from the evaluation seeds. Each generation uses new ones.
FIRST_SEED, EPISODE_COUNT = 3_000_000, 192
# The cost of a 1 NM detour or a 10 minute delay, as a fraction of the cost of a failure.
DETOUR_COST = 0.02
DEFAULTS = np.array(astuple(Weights()))


def to_weights(log_scales: Floats) -> Weights:
    return Weights(*(float(f"{value:.3g}") for value in np.exp(log_scales) * DEFAULTS))


def compute_cost(envs: Sequence[ShipHelm], weights: Weights, seeds: Sequence[int]) -> float:
    cases = [
        outcome.episode.verdict
        for env in envs
        for outcome in run_episodes(env, ScenarioBasedMpc(env, None, weights), seeds, record=True)
        if outcome.episode
    ]
    detours = [case.detour_nm + case.extra_time_s / 600 for case in cases]
    return float(np.mean([not case.passed for case in cases]) + DETOUR_COST * np.mean(detours))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=30)
    envs = [
        ShipHelm(HelmSettings(starts="mixed", max_targets=3), EPISODE_COUNT),
        ShipHelm(HelmSettings(min_targets=4, max_targets=8), EPISODE_COUNT),
    ]
    optimizer = CMA(np.zeros(len(DEFAULTS)), 0.4, np.tile([-3.0, 3.0], (len(DEFAULTS), 1)), seed=0)
    for generation in range(parser.parse_args().generations):
        seeds = range(first := FIRST_SEED + generation * EPISODE_COUNT, first + EPISODE_COUNT)
        points = [optimizer.ask() for _ in range(optimizer.population_size)]
        costs = [compute_cost(envs, to_weights(point), seeds) for point in points]
        optimizer.tell(list(zip(points, costs, strict=True)))
        print(f"# Generation {generation}: median {np.median(costs):.3f}", flush=True)
    print(to_weights(optimizer.mean))


if __name__ == "__main__":
    main()
