"""`TabularEnv`: a batched environment that simulates an `Mdp`."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from rlkit.arrays import Array, Floats, Ids
from rlkit.batched import BatchedEnv, Renderer, Step
from rlkit.episodes import Episode
from rlkit.errors import InputError
from rlkit.jit.decorators import jit
from rlkit.settings import Settings
from rlkit.tabular.mdp import Mdp, sample_outcome

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class TabularRenderer(Renderer["TabularEnv"]):
    def plot_episode(self, episode: Episode) -> "Figure":
        from rlkit.rendering.figures import describe_outcome

        return self.env.plot_states(episode.observations, describe_outcome(episode))


class TabularEnv(BatchedEnv):
    """An invalid action leaves the state unchanged, and yields the lowest reward of any move."""

    renderer_type = TabularRenderer
    render_modes = ("rgb_array",)

    def __init__(self, settings: Settings, num_envs: int, threads: int, mdp: Mdp) -> None:
        super().__init__(settings, num_envs, threads)
        self.mdp = mdp
        self._action_counts = mdp.action_counts
        self._actions = np.arange(self._action_counts.max())
        self.observation_space = spaces.Discrete(mdp.state_count)
        self.action_space = spaces.Discrete(len(self._actions))
        self.states = np.zeros(num_envs, np.int64)
        self._rng_states = np.zeros(num_envs, np.uint64)
        self._invalid_action_reward = float(mdp.rewards.min())
        self._is_terminal = mdp.is_goal | mdp.is_failure

    @abstractmethod
    def plot_states(self, states: Array, title: str) -> "Figure":
        """Plot a path through `states` on the environment's map."""

    def frame(self, env_index: int) -> Array:
        from rlkit.rendering.figures import to_rgb

        return to_rgb(self.plot_states(self.states[[env_index]], ""))

    def _get_fixed_start(self, options: Mapping[str, object]) -> int | None:
        for name in options:
            raise InputError(f"Unknown reset option '{name}': this environment has no options.")
        return None

    def _start(self, ids: Ids, options: Mapping[str, object]) -> Array:
        fixed_start = self._get_fixed_start(options)
        bits = np.array([self.generators[i].bit_generator.random_raw(2) for i in ids.tolist()])
        starts = self.mdp.starts
        self.states[ids] = starts[bits[:, 0] % len(starts)] if fixed_start is None else fixed_start
        self._rng_states[ids] = bits[:, 1]
        return self.states[ids]

    def _advance(self, actions: Array, ids: Ids) -> Step:
        actions, mdp = self._validate_discrete_actions(actions), self.mdp
        transitions = mdp.move_offsets, mdp.destinations, mdp.rewards, mdp.probabilities
        rewards = np.full((len(ids), 1), self._invalid_action_reward)
        _step_envs(ids, actions, self.states, self._rng_states, *transitions, rewards)
        states, truncated = self.states[ids], np.zeros(len(ids), bool)
        return Step(states, rewards, self._is_terminal[states], truncated, mdp.is_goal[states])

    def action_mask(self, ids: Ids) -> Array:
        """Return an int8 mask of each environment's valid actions, as `Discrete.sample` expects."""
        mask: Array = self._actions < self._action_counts[self.states[ids]][:, np.newaxis]
        return mask.view(np.int8)


@jit
def _step_envs(
    ids: Ids,
    actions: Array,
    states: Array,
    rng_states: Array,
    move_offsets: Array,
    destinations: Array,
    rewards: Floats,
    probabilities: Floats,
    step_rewards: Floats,
) -> None:
    for row, env_index in enumerate(ids):
        move = move_offsets[states[env_index]] + actions[row]
        if move < move_offsets[states[env_index] + 1]:
            outcome = sample_outcome(probabilities, rng_states, env_index)
            states[env_index] = destinations[move, outcome]
            step_rewards[row, 0] = rewards[move, outcome]
