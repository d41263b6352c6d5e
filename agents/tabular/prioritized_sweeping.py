"""Shortest routes by prioritized sweeping: undiscounted Q-learning, backward from the goal.

States are backed up in order of decreasing value, so each move needs one update at rate 1. Values
stay exact at any distance, whereas discounted values become indistinguishable far from the goal.
"""

import heapq

import numpy as np

from rlkit.agents.tabular.q_update import update_q_value
from rlkit.arrays import Array, Floats
from rlkit.jit.decorators import jit
from rlkit.tabular.mdp import Mdp


class RouteLearner:
    """Learns routes in a deterministic `Mdp` without positive rewards."""

    def __init__(self, mdp: Mdp) -> None:
        self.mdp = mdp
        self.q = np.empty(len(mdp.origins))
        # Each state's maximum Q value and its move. A tie keeps the earlier move, so that the
        # greedy policy cannot cycle through zero-cost moves.
        self.values = np.empty(mdp.state_count)
        self.best_moves = np.empty(mdp.state_count, np.int32)
        moves = mdp.incoming_moves
        self._incoming = mdp.incoming_offsets, moves, mdp.origins[moves], mdp.rewards[moves, 0]

    def learn_goal(self, goal: int, starts: Array) -> Floats:
        """Sweep until the values of `starts` are final. Returns their costs, inf if unreachable."""
        self.goal = goal
        _sweep_from_goal(*self._incoming, goal, starts, self.q, self.values, self.best_moves)
        return 0.0 - self.values[starts]

    def get_route(self, start: int) -> Array:
        """Return the states from `start`, which the last `learn_goal` must cover, to the goal."""
        return _follow_best_moves(self.mdp.destinations, self.best_moves, start, self.goal)


@jit
def _sweep_from_goal(
    incoming_offsets: Array,
    incoming_moves: Array,
    origins: Array,
    rewards: Floats,
    goal: int,
    starts: Array,
    q: Floats,
    values: Floats,
    best_moves: Array,
) -> None:
    q[:] = values[:] = -np.inf
    values[goal] = 0
    is_start = np.zeros(len(values), np.bool_)
    is_start[starts] = True
    pending_count = is_start.sum()
    queue = [(0.0, np.int32(goal))]
    while queue:
        cost, state = heapq.heappop(queue)
        if -cost < values[state]:
            continue
        pending_count -= is_start[state]
        if not pending_count:
            break
        for index in range(incoming_offsets[state], incoming_offsets[state + 1]):
            move, origin = incoming_moves[index], origins[index]
            update_q_value(q, move, rewards[index] - cost, 1.0)
            if q[move] > values[origin]:
                values[origin], best_moves[origin] = q[move], move
                heapq.heappush(queue, (-q[move], origin))


@jit
def _follow_best_moves(destinations: Array, best_moves: Array, start: int, goal: int) -> Array:
    route = [start]
    while route[-1] != goal and len(route) <= len(best_moves):
        route.append(destinations[best_moves[route[-1]], 0])
    return np.array(route)
