"""Compiled Q-learning on an `Mdp`, for any number of independent seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlkit.agents.tabular.q_update import (
    FAILURE_VALUE,
    compute_td_target,
    select_epsilon_greedy,
    update_q_value,
)
from rlkit.agents.tabular.settings import TabularSettings
from rlkit.arrays import Array, Floats
from rlkit.jit.decorators import jit, jit_no_alloc, make_record_dtype
from rlkit.jit.rng import sample_uniform
from rlkit.seeds import derive_seed
from rlkit.tabular.mdp import Mdp, sample_outcome

EPISODE_DTYPE = make_record_dtype(
    floats="total_reward", integers="length state", flags="terminated success"
)
_NO_LIMIT = 2**62


class UpdateRule(NamedTuple):
    learning_rate: float
    gamma: float
    epsilon: float
    punish_move: bool
    punish_neighbors: bool
    step_limit: int

    @classmethod
    def from_settings(cls, settings: TabularSettings, step_limit: int | None) -> "UpdateRule":
        rates = settings.learning_rate, settings.gamma, settings.epsilon
        punishments = settings.rule != "plain", settings.rule == "neighbour-punishment"
        return cls(*rates, *punishments, step_limit or _NO_LIMIT)


class QTables:
    """A Q-table, an RNG state and an unfinished episode for each seed."""

    def __init__(self, mdp: Mdp, initial_value: float, seeds: Sequence[int]) -> None:
        self.mdp = mdp
        self.tables = np.full((len(seeds), len(mdp.origins)), initial_value)
        self.rng_states = make_rng_states(seeds)
        self.current_episodes = np.zeros(len(seeds), EPISODE_DTYPE)

    def train(self, rule: UpdateRule, max_episodes: int, max_steps: int = _NO_LIMIT) -> Array:
        """Train each table until it reaches `max_episodes` or `max_steps`.

        Returns `EPISODE_DTYPE` records, zero-padded to shape (seeds, `max_episodes`).
        """
        records = np.zeros((len(self.tables), max_episodes), EPISODE_DTYPE)
        state = self.tables, self.rng_states, self.current_episodes
        _train_tables(self.mdp, rule, *state, max_steps, records)
        return records


def make_rng_states(seeds: Sequence[int]) -> Array:
    return np.array([derive_seed(seed, "tabular") for seed in seeds], np.uint64)


@jit_no_alloc
def _train_tables(
    mdp: Mdp,
    rule: UpdateRule,
    tables: Floats,
    rng_states: Array,
    episodes: Array,
    steps: int,
    records: Array,
) -> None:
    offsets, destinations, rewards = mdp.move_offsets, mdp.destinations, mdp.rewards
    probabilities, is_goal, is_failure = mdp.probabilities, mdp.is_goal, mdp.is_failure
    for index, q in enumerate(tables):
        episode, episode_count = episodes[index], 0
        for _ in range(steps):
            if episode["length"] == 0:
                start_index = int(sample_uniform(rng_states, index) * len(mdp.starts))
                episode["state"], episode["total_reward"] = mdp.starts[start_index], 0
            first, end = offsets[episode["state"]], offsets[episode["state"] + 1]
            move = select_epsilon_greedy(q, first, end, rule.epsilon, rng_states, index)
            outcome = sample_outcome(probabilities, rng_states, index)
            state, reward = destinations[move, outcome], rewards[move, outcome]
            first, end = offsets[state], offsets[state + 1]
            terminated = is_goal[state] or is_failure[state]

            punished = is_failure[state] and rule.punish_move
            target = compute_td_target(q, first, end, reward, rule.gamma, terminated, punished)
            update_q_value(q, move, target, rule.learning_rate)
            if punished and rule.punish_neighbors:
                first, end = mdp.incoming_offsets[state], mdp.incoming_offsets[state + 1]
                for other_move in mdp.incoming_moves[first:end]:
                    if other_move != move and mdp.origins[other_move] != state:
                        update_q_value(q, other_move, FAILURE_VALUE, rule.learning_rate)

            episode["state"], episode["success"] = state, is_goal[state]
            episode["terminated"] = terminated
            episode["length"] += 1
            episode["total_reward"] += reward
            if terminated or episode["length"] == rule.step_limit:
                records[index, episode_count] = episode
                episode["length"] = 0
                episode_count += 1
                if episode_count == records.shape[1]:
                    break


@jit
def learn_from_random_moves(
    mdp: Mdp, learning_rate: float, gamma: float, updates: int, tables: Floats, rng_states: Array
) -> None:
    """Update each table `updates` times, on uniformly sampled states and moves."""
    offsets = mdp.move_offsets
    for index, q in enumerate(tables):
        for _ in range(updates):
            state = int(sample_uniform(rng_states, index) * len(mdp.is_goal))
            first, end = offsets[state], offsets[state + 1]
            move = select_epsilon_greedy(q, first, end, 1.0, rng_states, index)
            outcome = sample_outcome(mdp.probabilities, rng_states, index)
            state, reward = mdp.destinations[move, outcome], mdp.rewards[move, outcome]
            first, end = offsets[state], offsets[state + 1]
            target = compute_td_target(q, first, end, reward, gamma, False, False)
            update_q_value(q, move, target, learning_rate)
