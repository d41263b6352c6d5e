"""Conversion between rlkit's spaces and the narrower set that SB3 supports."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlkit.adapters.to_sb3 import BatchedVecEnv
from rlkit.agents.autograd.observation_layout import ObservationLayout, make_zero_based_space
from rlkit.agents.nn.array_ops import ArrayOrTensor, cast, get_namespace, to_array
from rlkit.agents.sb3.settings import SB3Settings
from rlkit.arrays import Array, Bools, Floats
from rlkit.batched import BatchedEnv
from rlkit.errors import InputError, NumericalError
from rlkit.rng import IsolatedGlobalRng
from rlkit.runs.training_log import FinishedEpisodes
from rlkit.spaces import Spaces, get_discrete_ranges


class SpaceAdapter:
    def __init__(self, env_spaces: Spaces, settings: SB3Settings) -> None:
        self.layout = ObservationLayout(env_spaces, settings.features == "cnn")
        self._env_action_space = space = env_spaces.action
        if not isinstance(space, spaces.Box):
            self.action_space = make_zero_based_space(space)
            return
        if np.dtype(space.dtype).kind != "f" or not space.is_bounded():
            raise InputError(
                f"agent.algorithm = '{settings.algorithm}' requires a Box action space with a "
                f"float dtype and finite bounds; got {space}. Use 'ppo'."
            )
        low, high = (bound.ravel().astype(np.float32) for bound in (space.low, space.high))
        self.action_space = spaces.Box(low, high)

    def to_env_actions(self, actions: ArrayOrTensor) -> ArrayOrTensor:
        space, xp = self._env_action_space, get_namespace(actions)
        rows, dtype = actions.reshape(actions.shape[0], -1), np.dtype(space.dtype).name
        if isinstance(space, spaces.Box):
            # Rounding error from scaling can put an action just outside the bounds.
            rows = cast(rows, dtype).clip(
                xp.asarray(space.low.ravel()), xp.asarray(space.high.ravel())
            )
        else:
            rows = cast(rows + xp.asarray(get_discrete_ranges(space)[0]), dtype)
        return rows.reshape(-1, *(space.shape or ()))


class SpaceAdapterVecEnv(BatchedVecEnv):
    """A `BatchedVecEnv` with SB3's spaces, which keeps raw observations and finished episodes.

    It is not a `VecEnvWrapper`, because `sync_envs_normalization` requires the training and the
    evaluation environment to have the same number of those. Call it with `rng` swapped in: it
    swaps the caller's state back, so that the environment does not consume the algorithm's.
    """

    def __init__(self, env: BatchedEnv, adapter: SpaceAdapter, rng: IsolatedGlobalRng) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = adapter.layout.space, adapter.action_space
        self._adapter, self._rng = adapter, rng
        self.raw_observations: Array | None = None
        self.steps = 0
        self.finished: list[FinishedEpisodes] = []

    def set_observations(self, raw_observations: Array) -> Any:
        """Record the current observations, and return them in SB3's form."""
        self.raw_observations = raw_observations
        return self._adapter.layout.to_sb3(raw_observations)

    def reset(self) -> Any:
        with self._rng.activate():
            return self.set_observations(super().reset())

    def advance(self, actions: Array) -> tuple[Array, Floats, Bools]:
        if actions.dtype.kind == "f" and not np.isfinite(actions).all():
            raise NumericalError(
                f"The policy's actions are not finite at step {self.steps:,}. "
                "Lower agent.learning_rate, or set agent.normalize_rewards."
            )
        env_actions = to_array(self._adapter.to_env_actions(actions))
        with self._rng.activate():
            observations, rewards, dones = super().advance(env_actions)
        self.steps += self.num_envs
        if ended := self.ended:
            self.finished.append(ended.episodes.replace_end_step(self.steps))
            final: Any = self._adapter.layout.to_sb3(ended.observations)
            if isinstance(final, dict):
                final = [
                    dict(zip(final, row, strict=True)) for row in zip(*final.values(), strict=True)
                ]
            self.ended = ended._replace(observations=final)
        return self.set_observations(observations), rewards, dones
