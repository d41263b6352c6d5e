"""Benchmark the lake against a Python loop over Gymnasium, and routing against SciPy."""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy.sparse import csgraph

import rlkit
from benchmarks import plain_lake
from benchmarks.grid_maps import (
    build_grid_graph,
    generate_maze,
    generate_random_map,
    write_map,
    write_scenario,
)
from benchmarks.tables import print_table
from rlkit.experiments.tools.lake_rules import RULES, compare_rules
from rlkit.experiments.tools.routing import compute_scenario_costs

# The baseline runs this many of the 1,000 independent seeds, and its time is extrapolated.
BASELINE_SEEDS = 50


def measure_seconds(function: Callable[[], object], rounds: int = 3) -> float:
    times = []
    for _ in range(rounds):
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return float(np.median(times))


def benchmark_lake() -> None:
    compare_rules(seeds=1, progress=False)
    rlkit_time = measure_seconds(partial(compare_rules, progress=False))
    seeds = range(BASELINE_SEEDS)
    baseline_time = measure_seconds(
        lambda: [plain_lake.compute_success_rate(r, s) for r in RULES for s in seeds], 1
    )
    baseline_time *= 1000 / BASELINE_SEEDS
    row = [f"{rlkit_time:.2f}", f"{baseline_time:.0f}", f"{baseline_time / rlkit_time:.0f}"]
    print_table(["Three rules, 1,000 seeds: rlkit (s)", "Plain loop (s)", "Ratio"], [row])


def benchmark_single_routes(directory: Path) -> None:
    rows = []
    for name, is_open in [
        ("open", generate_random_map(224)),
        ("open", generate_random_map(708)),
        ("maze", generate_maze(142)),
        ("maze", generate_maze(448)),
    ]:
        layout = write_map(directory / "floor.map", is_open)
        endpoints = [f"{x},{y}" for y, x in np.argwhere(is_open)[[0, -1]]]
        find_route = partial(rlkit.route, layout, *endpoints, diagonal=True)
        find_route()
        tracemalloc.start()
        find_route()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append(
            [
                name,
                f"{is_open.sum():,}",
                f"{measure_seconds(find_route):.3f}",
                f"{peak / 2**20:.0f}",
            ]
        )
    print_table(
        ["Floor", "Open cells", "One route, corner to corner (s)", "Peak MB allocated"], rows
    )


def benchmark_scenarios(directory: Path) -> None:
    rows = []
    for name, is_open in (
        ("open", generate_random_map(84)),
        ("open", generate_random_map(224)),
        ("maze", generate_maze(142)),
    ):
        layout = write_map(directory / "floor.map", is_open)
        scenario, _, goals = write_scenario(directory / "floor.scen", is_open, 1000)
        # SciPy's graph has only the open cells, and building it is not timed.
        cells = np.flatnonzero(is_open)
        graph = build_grid_graph(is_open, diagonal=True)[cells][:, cells]
        scipy_time = measure_seconds(
            partial(csgraph.dijkstra, graph, indices=np.searchsorted(cells, np.unique(goals))), 1
        )
        rlkit_time = measure_seconds(
            partial(compute_scenario_costs, layout, scenario, diagonal=True), 1
        )
        rows.append(
            [
                name,
                f"{len(cells):,}",
                f"{rlkit_time:.2f}",
                f"{scipy_time:.2f}",
                f"{rlkit_time / scipy_time:.2f}",
            ]
        )
    print_table(
        ["Floor", "Open cells", "1,000 pairs (s)", "SciPy, one Dijkstra per goal (s)", "Ratio"],
        rows,
    )


def main() -> None:
    benchmark_lake()
    with tempfile.TemporaryDirectory() as directory:
        benchmark_single_routes(Path(directory))
        benchmark_scenarios(Path(directory))


if __name__ == "__main__":
    main()
