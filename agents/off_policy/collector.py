"""The rollout loop of DQN, SAC and TD3."""

import io
from abc import abstractmethod
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from rlkit.adapters.to_sb3 import BatchedVecEnv
from rlkit.agents.off_policy.replay_buffer import ReplayBuffer
from rlkit.agents.off_policy.replay_state import capture_buffer, restore_buffer, truncate_episodes
from rlkit.agents.sb3.normalization import normalize_observations, update_normalizer
from rlkit.arrays import Array, Bools, Floats
from rlkit.wrappers.autoreset import TerminalTransitions


class OffPolicyCollector(OffPolicyAlgorithm):
    """Replace SB3's rollout loop with one that masks reset steps and needs no `info` dicts."""

    replay_buffer: ReplayBuffer
    has_callbacks = False
    # Multiplies rewards as they are stored.
    reward_scale = 1.0

    @abstractmethod
    def select_actions(self, action_masks: Bools | None) -> tuple[Array, Array]:
        """Return the actions for `_last_obs`: as the environment takes them, and as stored."""

    @abstractmethod
    def on_episodes_end(self, ended: TerminalTransitions) -> None: ...

    @property
    def uses_action_masks(self) -> bool:
        return False

    def get_action_masks(self, env: BatchedVecEnv) -> Bools | None:
        return None

    def collect_rollouts(  # type: ignore[override]
        self, env: VecEnv, callback: BaseCallback, **kwargs: object
    ) -> RolloutReturn:
        # This bypasses any `VecNormalize`, which would count reset steps in its statistics.
        venv: BatchedVecEnv = env.unwrapped  # type: ignore[assignment]
        callback.on_rollout_start()
        if self.has_callbacks:
            # A callback may have assigned an integer.
            self._convert_train_freq()
        normalizer, train_freq = self._vec_normalize_env, self.train_freq
        step_count = episode_count = 0
        action_masks, should_continue = self.get_action_masks(venv), True
        while should_continue and should_collect_more_steps(train_freq, step_count, episode_count):  # type: ignore[arg-type]
            actions, buffer_actions = self.select_actions(action_masks)
            raw_obs: Any
            if self.has_callbacks:
                raw_obs, raw_rewards, dones, infos = venv.step(actions)
            else:
                raw_obs, raw_rewards, dones = venv.advance(actions)
            self.num_timesteps += self.n_envs
            step_count += 1
            ended, valid_mask = venv.ended, venv.valid_mask
            if ended:
                episode_count += len(ended.ids)
                self.on_episodes_end(ended)
            if self.uses_action_masks:
                action_masks = self.get_action_masks(venv)
            new_obs = raw_obs
            if normalizer:
                update_normalizer(normalizer, raw_obs, raw_rewards, dones, valid_mask)
                new_obs = normalize_observations(raw_obs, normalizer)
            if self.has_callbacks:
                self._update_info_buffer(infos, dones)
                # Callbacks read SB3's names for these, and for `actions`, `new_obs` and `dones`.
                rewards = normalizer.normalize_reward(raw_rewards) if normalizer else raw_rewards
                replay_buffer = self.replay_buffer
                callback.update_locals(locals())
                should_continue = callback.on_step()
            # Unlike SB3, store the step even if a callback stops training: a resume continues it.
            self._store_step(
                raw_obs, buffer_actions, raw_rewards, dones, action_masks, ended, valid_mask
            )
            self._last_obs, self._last_original_obs = new_obs, raw_obs
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
        if should_continue:
            callback.on_rollout_end()
        return RolloutReturn(step_count * self.n_envs, episode_count, should_continue)

    def _store_step(
        self,
        next_observations: Array,
        actions: Array,
        rewards: Floats,
        dones: Bools,
        next_action_masks: Bools | None,
        ended: TerminalTransitions | None,
        valid_mask: Bools | None,
    ) -> None:
        observations: Any = self._last_original_obs if self._vec_normalize_env else self._last_obs
        timeouts = dones
        if ended:
            next_observations, timeouts = next_observations.copy(), dones.copy()
            next_observations[ended.ids] = ended.observations
            timeouts[ended.ids] = ~ended.terminated
            if next_action_masks is not None:
                next_action_masks = next_action_masks.copy()
                next_action_masks[ended.ids] = True if ended.masks is None else ended.masks
        self.replay_buffer.add_step(
            *(observations, next_observations, actions, rewards * self.reward_scale),
            *(dones, timeouts, valid_mask, next_action_masks),
        )

    def discard_episodes(self) -> None:
        truncate_episodes(self.replay_buffer)

    def load_replay_buffer(
        self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True
    ) -> None:
        """Load a pickled buffer, which may be SB3's, into rlkit's class."""
        super().load_replay_buffer(path, truncate_last_traj)
        loaded, spaces = self.replay_buffer, (self.observation_space, self.action_space)
        size = loaded.buffer_size * self.n_envs
        self.replay_buffer = ReplayBuffer(size, *spaces, self.device, self.n_envs)
        restore_buffer(self.replay_buffer, capture_buffer(loaded))
        if truncate_last_traj:
            self.discard_episodes()
