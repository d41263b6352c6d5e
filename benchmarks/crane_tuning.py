"""Tune a feedback controller on a recipe's crane, and print the TOML table for that recipe.

CMA-ES minimizes the settling step. Each generation uses new seeds, which exposes a tuning that
fails in one episode of a hundred.
"""

import argparse

import numpy as np
import tomli_w
from cmaes import CMA

from rlkit.arrays import Floats
from rlkit.envs.crane.control import adaptive, feedback
from rlkit.envs.crane.settings import CraneSettings, Tuning, get_bounds
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runner.rollout import run_episodes

# Disjoint from the evaluation seeds.
FIRST_SEED = 3_000_000
EPISODES = 48
HOLD_SECONDS, FAILURE_STEPS = 10, 1000
DEFAULT_TUNINGS = {"pd": feedback.PD_TUNING, "lqr": feedback.LQR_TUNING}


class SearchSpace:
    """A point holds the log ratio of each constant to its default value."""

    def __init__(self, config: CraneSettings, controller: str, law: str) -> None:
        self._config, self._law = config, law
        self._adapts = controller == "adaptive"
        shortest, longest = config.reported_length_bounds
        if self._adapts:
            shortest, longest = get_bounds(config.rope_length)
        self._lengths = np.unique(np.geomspace(shortest, longest, 3).round(1))
        table_lengths, *columns = np.log(DEFAULT_TUNINGS[law].table).T
        self._defaults = np.exp(
            [np.interp(np.log(self._lengths), table_lengths, c) for c in columns]
        ).T
        # The last three coordinates are the delay, the smoothing and the assumed length.
        self.size = self._defaults.size + 3

    def to_tuning(self, point: Floats) -> Tuning:
        config, (delay, smoothing, length) = self._config, point[-3:]
        constants = self._defaults * np.exp(point[:-3].reshape(self._defaults.shape))
        rows = np.column_stack([self._lengths, constants])
        values: dict[str, object] = {"smoothing_seconds": round(0.2 * max(smoothing, 0), 2)}
        if config.assumed_delay is not None:
            steps = max(config.to_steps(config.assumed_delay + 0.3 * delay), 0)
            values["delay"] = round(steps * config.step_seconds, 6)
        if config.assumed_rope_length and not self._adapts:
            values["rope_length"] = round(config.assumed_rope_length * np.exp(length / 2), 1)
        table = [[float(f"{value:.3g}") for value in row] for row in rows]
        return Tuning.validate_config({"law": self._law, "table": table, **values})


def tune_controller(recipe: str, controller: str, law: str, generations: int, limit: int) -> Tuning:
    overrides = {"hold_seconds": HOLD_SECONDS, "max_episode_steps": limit, "action": "speed"}
    # Keep enough command history for the longest delay that a tuning can assume.
    env = load_recipe(recipe, {"env": overrides | {"commands_seen": 30}}).make_env(EPISODES)
    controller_class = (
        adaptive.AdaptiveController if controller == "adaptive" else feedback.FeedbackController
    )
    space, held_steps = (
        SearchSpace(env.settings, controller, law),
        env.settings.to_steps(HOLD_SECONDS),
    )

    def compute_settling_steps(point: Floats, seeds: range) -> float:
        outcomes = run_episodes(env, controller_class(env, space.to_tuning(point)), seeds)
        return float(
            np.mean(
                [
                    outcome.length - held_steps if outcome.success else FAILURE_STEPS
                    for outcome in outcomes
                ]
            )
        )

    bounds = np.tile([-4.0, 4.0], (space.size, 1))
    optimizer = CMA(np.zeros(space.size), 0.3 if law == "pd" else 0.6, bounds, seed=0)
    for generation in range(generations):
        seeds = range(first := FIRST_SEED + generation * EPISODES, first + EPISODES)
        points = [optimizer.ask() for _ in range(optimizer.population_size)]
        costs = [compute_settling_steps(point, seeds) for point in points]
        optimizer.tell(list(zip(points, costs, strict=True)))
        print(f"# Generation {generation}: median {np.median(costs):.1f} steps", flush=True)
    return space.to_tuning(optimizer.mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("controller", choices=["pd", "lqr", "adaptive"])
    parser.add_argument("--law", choices=list(DEFAULT_TUNINGS), help="adaptive's. By default, pd")
    parser.add_argument("--generations", type=int, default=40)
    parser.add_argument("--limit", type=int, default=400, help="steps, the 10 s held included")
    args = parser.parse_args()
    law = args.controller if args.controller in DEFAULT_TUNINGS else args.law or "pd"
    tuning = tune_controller(args.recipe, args.controller, law, args.generations, args.limit)
    table = tuning.model_dump(mode="json", exclude_none=True)
    print(tomli_w.dumps({"env": {"tuning": {args.controller: table}}}))


if __name__ == "__main__":
    main()
