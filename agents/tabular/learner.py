"""The tabular Q-learning `Learner`, for any environment with discrete spaces."""

from typing import TYPE_CHECKING

import numpy as np
from gymnasium.spaces import Discrete, flatdim

from rlkit.agents.tabular.episodic import QTables, UpdateRule, make_rng_states
from rlkit.agents.tabular.q_update import compute_td_target, select_epsilon_greedy, update_q_value
from rlkit.agents.tabular.settings import TabularSettings
from rlkit.arrays import Array, Bools, Floats
from rlkit.batched import BatchedEnv
from rlkit.checkpoint.action_log import EpisodesInProgress
from rlkit.checkpoint.state_dict import Accessor, StateSpec
from rlkit.episodes import RecurrentState
from rlkit.errors import InputError
from rlkit.files.storage import ArrayArchive
from rlkit.jit.decorators import jit
from rlkit.learner import Learner, LearnerOptions, read_checkpoint_spaces
from rlkit.policy import Policy
from rlkit.runs.training_log import FinishedEpisodes
from rlkit.spaces import Spaces, get_discrete_ranges
from rlkit.tabular.env import TabularEnv

if TYPE_CHECKING:
    from torch import Tensor

MAX_TABLE_VALUES = 100_000_000


class TabularPolicy(Policy):
    """A greedy policy. It breaks ties by lowest action if `deterministic`, else at random."""

    def __init__(self, spaces: Spaces, q: Floats, move_offsets: Array, seed: int) -> None:
        super().__init__(spaces)
        self.q, self.move_offsets = q, move_offsets
        self._rng_state = make_rng_states([seed])
        self._first_state = int(get_discrete_ranges(spaces.observation)[0][0])
        action_counts = np.diff(move_offsets, prepend=0, append=len(q))
        if len(move_offsets) != flatdim(spaces.observation) + 1 or action_counts.min() < 0:
            raise ValueError(
                f"policy.first_move is invalid; expected {flatdim(spaces.observation) + 1} "
                f"non-decreasing offsets from 0 to {len(q)}"
            )

    def get_states(self, observations: Array) -> Array:
        return observations.astype(np.int64) - self._first_state

    def q_values(self, observations: Array) -> Floats:
        """Return an array of shape (observations, actions), with -inf for invalid actions."""
        states = self.get_states(observations)
        moves = self.move_offsets[states, np.newaxis] + np.arange(flatdim(self.action_space))
        is_valid = moves < self.move_offsets[states + 1, np.newaxis]
        return np.where(is_valid, self.q.take(moves, mode="clip"), -np.inf)

    def _act(
        self,
        observations: Array,
        state: RecurrentState | None,
        episode_start: Bools | None,
        deterministic: bool,
        masks: Bools | None,
    ) -> tuple[Array, None]:
        values = self.q_values(observations)
        if masks is not None:
            values[~masks] = -np.inf
        actions = values.argmax(1) if deterministic else _sample_argmax(values, self._rng_state)
        return self.to_env(actions), None

    def trace_actions(
        self, observations: "Tensor", masks: "Tensor | None", hidden_state: tuple["Tensor", ...]
    ) -> tuple["Tensor", tuple["Tensor", ...]]:
        import torch

        states = self._first_state + np.arange(flatdim(self.observation_space))
        values = torch.from_numpy(self.q_values(states))[observations.long() - self._first_state]
        values = values if masks is None else torch.where(masks, values, -np.inf)
        return values.argmax(1) + int(get_discrete_ranges(self.action_space)[0][0]), hidden_state


class TabularLearner(Learner):
    """Trains in a compiled loop on a `TabularEnv`, and one step at a time on other environments."""

    policy: TabularPolicy
    _settings: TabularSettings
    _observations: Array
    _reward_sums: Floats
    # The valid moves in the current state, cached between steps.
    _valid_moves: Array | None

    def __init__(self, env: BatchedEnv, settings: TabularSettings, options: LearnerOptions) -> None:
        for space in env.observation_space, env.action_space:
            if not isinstance(space, Discrete):
                raise InputError(
                    "agent.algorithm = 'q' needs Discrete observations and actions, but the "
                    f"environment has a {type(space).__name__} space. Use 'dqn' or 'ppo'."
                )
        super().__init__(env, settings, options)
        self.steps = 0
        self._rule = UpdateRule.from_settings(settings, env.max_episode_steps)
        self._tables: QTables | None = None
        if isinstance(env, TabularEnv):
            self._tables = QTables(env.mdp, settings.initial_value, [options.seed])
            q, move_offsets = self._tables.tables[0], env.mdp.move_offsets
            self._rng_state = self._tables.rng_states
        else:
            state_count, action_count = map(flatdim, (env.observation_space, env.action_space))
            if (size := state_count * action_count) > MAX_TABLE_VALUES:
                raise InputError(f"Q-table size {size:,} exceeds the limit {MAX_TABLE_VALUES:,}.")
            q = np.full(size, settings.initial_value)
            move_offsets = action_count * np.arange(state_count + 1)
            self._rng_state, self._action_count = make_rng_states([options.seed]), action_count
            self._continue_episodes(self._reset_env("training episodes"), restarted=True)
        self.policy = TabularPolicy(Spaces.from_env(env), q, move_offsets, options.seed)
        self._last_logged_q = q.copy()

    @classmethod
    def load_policy(cls, checkpoint: ArrayArchive, seed: int) -> TabularPolicy:
        q, move_offsets = checkpoint.arrays["policy.q"], checkpoint.arrays["policy.first_move"]
        return TabularPolicy(read_checkpoint_spaces(checkpoint), q, move_offsets, seed)

    def collect(self, next_log_step: int) -> bool:
        """Run the compiled loop to `next_log_step`, or take one step of an external environment.

        Single steps let the trainer handle signals, evaluations and curriculum stages on time.
        """
        if self._tables is None:
            self._train_one_step()
        else:
            self._train_compiled(self._tables, next_log_step - self.steps)
        return True

    def update(self) -> None:
        """Do nothing: Q-learning is online, so `collect` updates the table after each step."""

    def pop_metrics(self) -> dict[str, float]:
        change = np.abs(self.policy.q - self._last_logged_q).max()
        self._last_logged_q[:] = self.policy.q
        return {"train/largest_q_change": float(change)}

    def set_training_env(self, env: BatchedEnv) -> None:
        if self._tables is not None:
            offsets = self.policy.move_offsets
            if not (isinstance(env, TabularEnv) and np.array_equal(env.mdp.move_offsets, offsets)):
                raise InputError(
                    "agent.algorithm = 'q' needs equal states and moves in all curriculum stages."
                )
            self._tables.mdp, self._tables.current_episodes["length"] = env.mdp, 0
        self._rule = UpdateRule.from_settings(self._settings, env.max_episode_steps)
        super().set_training_env(env)

    def _train_compiled(self, tables: QTables, step_count: int) -> None:
        episode_start = self.steps - int(tables.current_episodes["length"][0])
        records = tables.train(self._rule, step_count, step_count)[0]
        self.steps += step_count
        if len(records := records[records["length"] > 0]):
            names = "length", "total_reward", "terminated", "success", "total_reward"
            end_steps = episode_start + records["length"].cumsum()
            rows = np.column_stack([end_steps, *(records[name] for name in names)])
            self.finished_episodes.append(FinishedEpisodes(rows.astype(float)))

    def _train_one_step(self) -> None:
        """Take one step and update its Q value. Without an `Mdp`, only that move is punished."""
        env, rule, q = self._env, self._rule, self.policy.q
        moves = self._get_valid_moves() if self._valid_moves is None else self._valid_moves
        index = select_epsilon_greedy(q[moves], 0, len(moves), rule.epsilon, self._rng_state, 0)
        move = moves[index]
        step = env.step(self.policy.to_env(np.array([move % self._action_count])), env.all_ids)
        reward, terminated = step.rewards.item(), step.terminated.item()
        self._observations = step.observations
        self._reward_sums += step.reward_terms
        self._valid_moves = self._get_valid_moves()
        next_q = q[self._valid_moves]

        success = step.success.item() if env.defines_success else reward > 0
        punished = rule.punish_move and terminated and not success
        target = compute_td_target(next_q, 0, len(next_q), reward, rule.gamma, terminated, punished)
        update_q_value(q, move, target, rule.learning_rate)
        if terminated or step.truncated.item():
            episodes = FinishedEpisodes.from_step(env, env.all_ids, step, self._reward_sums)
            self._continue_episodes(
                EpisodesInProgress.from_observations(env, env.reset(env.all_ids)), True
            )
            self.finished_episodes.append(episodes.replace_end_step(self.steps + 1))
        self.steps += 1

    def _get_valid_moves(self) -> Array:
        """Return the unmasked moves of the current state, or all its moves if all are masked."""
        offsets, env = self.policy.move_offsets, self._env
        state = self.policy.get_states(self._observations)[0]
        moves = np.arange(offsets[state], offsets[state + 1])
        masks = env.get_action_masks(env.all_ids) if self._settings.action_masks else None
        self.policy.spaces.masked |= masks is not None
        return moves if masks is None or not masks.any() else moves[masks[0]]

    def _describe_policy_state(self) -> StateSpec:
        offsets = self.policy.move_offsets

        def validate_offsets(saved_offsets: Array) -> None:
            if not np.array_equal(saved_offsets, offsets):
                raise ValueError("does not match the states and moves of the environment")

        return {"q": self.policy.q, "first_move": Accessor(lambda: offsets, validate_offsets)}

    def _check_restored(self) -> None:
        if self._tables is not None:
            state, count = self._tables.current_episodes["state"][0], self._tables.mdp.state_count
            if not 0 <= state < count:
                raise ValueError(
                    f"learner.episode.state={state} is out of range; expected 0 <= state < {count}"
                )

    def _describe_training_state(self) -> StateSpec:
        state = {"stream": self._rng_state, "q_at_point": self._last_logged_q}
        return state if self._tables is None else state | {"episode": self._tables.current_episodes}

    def _start_from_policy(self) -> None:
        self._last_logged_q[:] = self.policy.q

    def _get_episodes(self) -> EpisodesInProgress | None:
        return None if self._tables else EpisodesInProgress(self._observations, self._reward_sums)

    def _continue_episodes(self, episodes: EpisodesInProgress, restarted: bool) -> None:
        self._observations, self._reward_sums = episodes
        self._valid_moves = None


@jit
def _sample_argmax(values: Floats, rng_state: Array) -> Array:
    """Return the argmax of each row of `values`, breaking ties at random."""
    actions = np.empty(len(values), np.int64)
    for row in range(len(values)):
        actions[row] = select_epsilon_greedy(values[row], 0, values.shape[1], 0.0, rng_state, 0)
    return actions
