"""The interface of a trained policy: SB3's `predict`, on the environment's spaces."""

import warnings
from typing import Any

from rlkit.arrays import Array, Bools
from rlkit.episodes import RecurrentState
from rlkit.errors import InputError
from rlkit.spaces import Spaces, to_action_masks


class Policy:
    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces
        self.observation_space, self.action_space = spaces.raw_observation, spaces.action

    @property
    def uses_action_masks(self) -> bool:
        """Whether it was trained with action masks, and so is evaluated with them."""
        return self.spaces.masked

    def predict(
        self,
        observation: Any,
        state: RecurrentState | None = None,
        episode_start: Bools | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Array, RecurrentState | None]:
        """Choose actions, as a Stable-Baselines3 model does.

        Args:
            observation: One observation, or a batch. A batch of Dicts is one Dict whose parts
                have a row for each environment.
            state: A recurrent policy's hidden state, as the previous call returned it.
            episode_start: For each row, whether to reset the hidden state first.
            deterministic: Whether to take the most likely action instead of sampling.
            action_masks: For each row, a flag for every action: true where it is allowed.

        Returns:
            The action or actions, and the hidden state (None unless the policy is recurrent).
        """
        spaces = self.spaces
        observations, single = spaces.batch_observation(observation)
        masks = None
        if action_masks is not None:
            masks = to_action_masks(action_masks, len(observations), spaces.action)
        elif spaces.masked and spaces.state_masks is not None:
            masks = spaces.state_masks[observations]
        elif spaces.masked:
            message = "This policy was trained with action masks. Pass action_masks to predict."
            warnings.warn(message, stacklevel=2)
        actions, state = self._act(observations, state, episode_start, deterministic, masks)
        return actions[0] if single else actions, state

    def _act(
        self,
        observations: Array,
        state: RecurrentState | None,
        episode_start: Bools | None,
        deterministic: bool,
        masks: Bools | None,
    ) -> tuple[Array, RecurrentState | None]:
        """Implement `predict` for a validated batch of flat observations."""
        raise NotImplementedError

    def make_initial_hidden_state(self, num_envs: int) -> tuple[Any, ...]:
        """Return a recurrent policy's hidden state at the start of an episode, as tensors."""
        return ()

    def trace_actions(self, observations: Any, masks: Any, hidden_state: tuple[Any, ...]) -> Any:
        """Compute deterministic actions with torch operations only, for ONNX export."""
        raise InputError(
            f"{type(self).__name__} does not implement trace_actions, which ONNX needs."
        )

    def to_sb3_model(self) -> Any:
        """Return an SB3 model that selects the same actions as this policy."""
        raise InputError("Stock SB3 has no such policy. Export to a .onnx file instead.")

    def to_env(self, indices: Array) -> Array:
        """Convert zero-based discrete actions to the action space's start and dtype."""
        space: Any = self.action_space
        actions: Array = indices + space.start if space.start else indices
        return actions.astype(space.dtype, copy=False)
