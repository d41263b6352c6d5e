"""The fast path of `sac` and `td3`: SB3's models with rlkit's collector, buffer and updates."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import stable_baselines3 as sb3

from rlkit.agents.off_policy.actor_critic import ActorCriticUpdate
from rlkit.agents.off_policy.collector import OffPolicyCollector
from rlkit.agents.off_policy.learner import OffPolicyLearner
from rlkit.agents.off_policy.replay_buffer import ReplayBuffer
from rlkit.agents.off_policy.sac import SACUpdate
from rlkit.agents.off_policy.td3 import TD3Update
from rlkit.agents.sb3.adapter import SB3AdapterLearner
from rlkit.agents.sb3.learner import SB3ModelLearner
from rlkit.agents.sb3.settings import SB3Settings
from rlkit.arrays import Array, Bools
from rlkit.batched import BatchedEnv
from rlkit.learner import LearnerOptions
from rlkit.spaces import Spaces
from rlkit.wrappers.autoreset import TerminalTransitions


class _ActorCriticModel(OffPolicyCollector):
    update_class: ClassVar[type[ActorCriticUpdate]]
    updates: ActorCriticUpdate

    def _setup_model(self) -> None:
        spaces = self.observation_space, self.action_space
        # SB3 then builds no buffer, but still names its own class in a saved zip.
        self.replay_buffer = ReplayBuffer(self.buffer_size, *spaces, self.device, self.n_envs)
        super()._setup_model()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "updates"]

    def select_actions(self, action_masks: Bools | None) -> tuple[Array, Array]:
        if self.num_timesteps < self.learning_starts:
            return self._sample_action(self.learning_starts, self.action_noise, self.n_envs)
        actions = self.updates.select_actions(self._last_obs)  # type: ignore[arg-type]
        if self.action_noise is not None:
            actions = (actions + self.action_noise()).clip(-1, 1)
        return self.policy.unscale_action(actions), actions

    def on_episodes_end(self, ended: TerminalTransitions) -> None:
        self._episode_num += len(ended.ids)
        # A callback may have assigned a single noise process in place of the vectorized one.
        processes = getattr(self.action_noise, "noises", [self.action_noise] * self.n_envs)
        for env_index in ended.ids if self.action_noise is not None else ():
            processes[env_index].reset()

    def train(self, gradient_steps: int, batch_size: int = 256) -> None:
        if self.has_callbacks:
            self.updates.sync_parameters()
        self.updates.train(gradient_steps, batch_size)


class SAC(_ActorCriticModel, sb3.SAC):
    update_class = SACUpdate


class TD3(_ActorCriticModel, sb3.TD3):
    update_class = TD3Update


class ActorCriticLearner(OffPolicyLearner, SB3ModelLearner):
    """The learner of `sac` and `td3`. It returns the adapter if the fast path does not apply."""

    def __new__(cls, env: BatchedEnv, settings: SB3Settings, options: LearnerOptions) -> Any:
        if settings.uses_fast_path(Spaces.from_env(env)):
            return super().__new__(cls)
        return SB3AdapterLearner(env, settings, options)

    def __init__(self, env: BatchedEnv, settings: SB3Settings, options: LearnerOptions) -> None:
        super().__init__(env, settings, options, SAC if settings.algorithm == "sac" else TD3)

    def _optimize_model(self, model: _ActorCriticModel, precision: str) -> None:
        model.updates = model.update_class(model, precision)

    @contextmanager
    def start_training(self, total_steps: int) -> Iterator[None]:
        self.model.updates.sync_parameters()
        # Callbacks start and end with the model's RNG state. The inner swap restores the caller's.
        with self._rng.activate(), super().start_training(total_steps), self._rng.activate():
            yield

    def collect(self, next_log_step: int) -> bool:
        with self._rng.activate():
            return super().collect(next_log_step)

    def update(self) -> None:
        with self._rng.activate():
            super().update()
