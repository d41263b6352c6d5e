"""Training steps per second, compared with SBX, SB3, sb3-contrib and imitation."""

import argparse
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from benchmarks.harness import Candidate, run_benchmark
from benchmarks.lower_bounds import measure_lower_bound
from benchmarks.tables import format_ratio, format_thousands, print_table
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runs.provenance import describe_provenance

FEED_FORWARD = {"agent.recurrent": False}
BASELINE_NETWORK = {"agent.shared_trunk": False, "precision": "float32"}
SINGLE_Q = {"agent.double_q": False}


class Workload(NamedTuple):
    recipe: str
    overrides: Mapping[str, Any]
    steps: int
    baseline_libraries: tuple[str, ...]
    # The overrides that give rlkit the baselines' network and precision.
    identical: Mapping[str, Any]


BOTH = "SBX", "SB3"
WORKLOADS = {
    "`crane-ppo`, feed-forward": Workload(
        "crane-ppo", FEED_FORWARD, 61_440, BOTH, BASELINE_NETWORK
    ),
    "`crane-ppo`": Workload("crane-ppo", {}, 40_960, ("SB3",), {"precision": "float32"}),
    "`crane-fast`": Workload("crane-fast", {}, 131_072, BOTH, BASELINE_NETWORK),
    "`ship-dqn`": Workload("ship-dqn", {}, 200_000, BOTH, SINGLE_Q),
    "`cartpole-ppo`": Workload("cartpole-ppo", {}, 20_480, BOTH, {}),
    "`cartpole-dqn`": Workload("cartpole-dqn", {}, 14_000, BOTH, SINGLE_Q),
}


def benchmark_workload(name: str, match: Workload, rounds: int, cores: int) -> list[list[str]]:
    recipe, overrides = match.recipe, match.overrides
    config = load_recipe(recipe, overrides)
    # sb3-contrib supports rlkit's network layout, but not the reverse.
    libraries = [
        *match.baseline_libraries,
        *["SB3 with our network"] * getattr(config.agent, "recurrent", 0),
    ]
    candidates = [Candidate("rlkit", recipe, overrides | more) for more in ({}, match.identical)]
    candidates += [Candidate(library, recipe, overrides) for library in libraries]
    rlkit_values, identical, *rest = run_benchmark(candidates, match.steps, rounds, cores)
    baseline_values, (products, physics) = (
        dict(zip(libraries, rest, strict=True)),
        measure_lower_bound(config),
    )
    costs = 1 / statistics.median(rlkit_values), products, physics
    return [
        [
            name,
            format_thousands(rlkit_values),
            "{:.1f} ({:.1f} + {:.1f})".format(*(1e6 * cost for cost in costs)),
            baseline,
            format_thousands(baseline_values[baseline]),
            format_ratio(rlkit_values, baseline_values[baseline]),
            format_ratio(
                identical, baseline_values.get("SB3 with our network", baseline_values[baseline])
            ),
            f"{1 / (products + physics) / statistics.median(baseline_values[baseline]):.1f}",
        ]
        for baseline in match.baseline_libraries
    ]


def benchmark_gail(name: str, overrides: Mapping[str, Any], rounds: int, cores: int) -> list[str]:
    # imitation's example has 8 environments. The recipe's 128 amortize the policy's cost better.
    few_envs = {"agent.num_envs": 8, "agent.n_steps": 1280}
    candidates = [Candidate("rlkit", recipe, overrides) for recipe in ("crane-ppo", "crane-gail")]
    candidates += [Candidate("imitation", "crane-gail", FEED_FORWARD | n) for n in (few_envs, {})]
    alone, rlkit_values, *baseline_values = run_benchmark(candidates, 40_960, rounds, cores)
    costs = [100 * (a / b - 1) for a, b in zip(alone, rlkit_values, strict=True)]
    cost = f"{statistics.median(costs):.0f}% ({min(costs):.0f} to {max(costs):.0f})"
    return [
        name,
        format_thousands(rlkit_values),
        cost,
        *(format_ratio(rlkit_values, each) for each in baseline_values),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cores", type=int, default=1, help="For every trainer.")
    parser.add_argument("--only", default="", help="Part of a row's name, or 'gail'.")
    flags = parser.parse_args()
    print(describe_provenance(), "\n", flush=True)
    sizes = flags.rounds, flags.cores

    chosen = {name: match for name, match in WORKLOADS.items() if flags.only in name}
    header = [
        "Recipe",
        "rlkit",
        "µs per step (products + physics)",
        "Baseline",
        "Baseline speed",
        "Ratio",
    ]
    rows = [
        row for name, match in chosen.items() for row in benchmark_workload(name, match, *sizes)
    ]
    print_table([*header, "Identical networks", "Limit"], rows)
    if flags.only in "gail":
        layouts = {"`crane-gail`": {}, "`crane-gail`, feed-forward": FEED_FORWARD}
        header = [
            "Recipe",
            "rlkit",
            "Cost on top of PPO",
            "Ratio to imitation, 8 environments",
            "128",
        ]
        print_table(
            header, [benchmark_gail(name, overrides, *sizes) for name, overrides in layouts.items()]
        )


if __name__ == "__main__":
    main()
