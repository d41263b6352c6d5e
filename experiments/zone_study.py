"""The published warehouse method on its twelve zones, vectorized over seeds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from rlkit.agents.tabular.episodic import learn_from_random_moves, make_rng_states
from rlkit.arrays import Floats
from rlkit.envs.warehouse.files import ZONE_LAYOUT, load_floor
from rlkit.errors import InputError
from rlkit.tabular.mdp import build_mdp


@dataclass(frozen=True)
class ZoneStudy:
    """The method's parameters. `bonuses` adds to move rewards: {"JK": 500} is +500 on J to K."""

    bonuses: Mapping[str, float] = field(default_factory=dict)
    gamma: float = 0.75
    learning_rate: float = 0.9
    updates: int = 1000
    move_reward: float = 1.0
    goal_reward: float = 1000.0

    def q_tables(self, goal: str, seeds: Sequence[int]) -> Floats:
        """Return Q-tables of shape (seeds, zone, next zone), with 0 for invalid moves."""
        floor = load_floor(ZONE_LAYOUT)
        is_valid = np.zeros((12, 12), bool)
        is_valid[floor.origins, floor.destinations] = True
        rewards = self.move_reward * is_valid
        self_loop = (floor.find_location(goal, "goal"),) * 2
        is_valid[self_loop], rewards[self_loop] = True, self.goal_reward
        for zones, bonus in self.bonuses.items():
            move = tuple(floor.find_location(zone, "bonus") for zone in zones)
            if len(move) != 2 or not is_valid[move]:
                raise InputError(f"bonus: '{zones}' is invalid; expected two adjacent zones.")
            rewards[move] += bonus

        origins, destinations = is_valid.nonzero()
        mdp = build_mdp(12, origins, destinations, rewards[is_valid])
        q_values = np.zeros((len(seeds), is_valid.sum()))
        rates = float(self.learning_rate), float(self.gamma)
        learn_from_random_moves(mdp, *rates, self.updates, q_values, make_rng_states(seeds))
        tables = np.zeros((len(seeds), 12, 12))
        tables[:, is_valid] = q_values
        return tables

    def routes(self, stops: str, seeds: Sequence[int]) -> list[str | None]:
        """Return each seed's greedy route through `stops`: "EKG" joins E to K and K to G.

        A route is None if the greedy policy cycles or selects an invalid move.
        """
        floor = load_floor(ZONE_LAYOUT)
        routes: list[str | None] = [stops[0]] * len(seeds)
        for start, goal in pairwise(stops):
            goal_index = floor.find_location(goal, "goal")
            for index, policy in enumerate(self.q_tables(goal, seeds).argmax(2).tolist()):
                path = [floor.find_location(start, "start")]
                while path[-1] != goal_index and len(path) <= len(policy):
                    path.append(policy[path[-1]])
                prefix, routes[index] = routes[index], None
                if prefix and path[-1] == goal_index and (floor.find_moves(path) >= 0).all():
                    routes[index] = prefix + "".join(map(floor.locations.get_name, path[1:]))
        return routes


# The study's four experiments, as (stops, bonuses).
EXPERIMENTS: dict[str, tuple[str, dict[str, float]]] = {
    "E to G": ("EG", {}),
    "+500 on J to K": ("EG", {"JK": 500}),
    "-500 on J to F": ("EG", {"JF": -500}),
    "E to G by way of K": ("EKG", {}),
}


def study_claims(seeds: Sequence[int]) -> dict[str, Counter[str | None]]:
    """Count the seeds that produce each route, by experiment."""
    return {
        name: Counter(ZoneStudy(bonuses).routes(stops, seeds))
        for name, (stops, bonuses) in EXPERIMENTS.items()
    }
