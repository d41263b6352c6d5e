"""Reset each environment in the step that ends its episode, and keep its final observation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rlkit.adapters.from_gymnasium.monitoring import find_lost_lives, has_episodic_lives
from rlkit.arrays import Array, Bools, Floats, Ids, to_row_index
from rlkit.batched import BatchedEnv, Step
from rlkit.batched.env import Info, ResetOptions, Seeds
from rlkit.runs.training_log import FinishedEpisodes
from rlkit.wrappers.base import BatchedEnvWrapper


class TerminalTransitions(NamedTuple):
    """The final state of each environment that is done, before its reset."""

    ids: Ids
    observations: Array
    terminated: Bools
    masks: Bools | None
    # A lost Atari life is a terminal transition but does not end a game. The rows of `episodes`
    # belong to `episode_ids`, which omits those environments.
    episode_ids: Ids
    episodes: FinishedEpisodes


class AutoresetWrapper(BatchedEnvWrapper):
    """For learners, which step all environments together.

    A `VectorEnv` with next-step autoreset returns its final observation in the step that ends an
    episode, and its next step is masked in `valid_mask`.
    """

    def __init__(self, task: BatchedEnv) -> None:
        super().__init__(task)
        # The sum of each reward term in each current episode.
        self.term_sums: Floats = np.zeros((task.num_envs, len(task.reward_names)))
        # These describe the last step, before any reset.
        self.dones: Bools = np.zeros(task.num_envs, bool)
        self.terminal: TerminalTransitions | None = None
        self.step_infos: list[Info] = []
        self._has_lives = has_episodic_lives(task)

    def reset(
        self, ids: Ids, seeds: Seeds | None = None, options: ResetOptions | None = None
    ) -> Array:
        self.term_sums[ids] = 0
        return self.task.reset(ids, seeds, options)

    def step(self, actions: ArrayLike, ids: Ids, record_infos: bool = False) -> Step:
        """Step all environments. Sets `terminal`, and `step_infos` if `record_infos` is true."""
        task = self.task
        step = task.step(actions, ids)
        self.term_sums += step.reward_terms
        self.dones = step.terminated | step.truncated
        done_ids = episode_ids = self.dones.nonzero()[0]
        if self._has_lives:
            step.terminated[:] |= find_lost_lives(task, ids)
            self.dones |= step.terminated
            done_ids = self.dones.nonzero()[0]
        if record_infos:
            self.step_infos = task.get_step_infos(step, ids)
        self.terminal = None
        if len(done_ids):
            self.terminal = TerminalTransitions(
                done_ids,
                step.observations.take(done_ids, 0),
                step.terminated[done_ids],
                task.get_action_masks(done_ids),
                episode_ids,
                FinishedEpisodes.from_step(task, episode_ids, step, self.term_sums),
            )
        if len(episode_ids):
            rows = to_row_index(episode_ids)
            self.term_sums[rows] = 0
            step.observations[rows] = task.reset(episode_ids)
        return step
