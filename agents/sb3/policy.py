"""The policy of an SB3 model, with rlkit's spaces and the model's observation normalizer."""

import inspect
from typing import cast

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from rlkit.agents.export.to_sb3 import check_exportable, make_unsupported_export_error
from rlkit.agents.nn.array_ops import to_array
from rlkit.agents.sb3.normalization import describe_observation_statistics, normalize_observations
from rlkit.agents.sb3.space_adapter import SpaceAdapter
from rlkit.agents.tensor_state import describe_module_state
from rlkit.arrays import Array, Bools
from rlkit.checkpoint.state_dict import StateSpec
from rlkit.episodes import RecurrentState
from rlkit.errors import InputError
from rlkit.policy import Policy
from rlkit.rng import IsolatedGlobalRng
from rlkit.seeds import derive_seed
from rlkit.spaces import Spaces


class SB3Policy(Policy):
    """Wrap `model.policy`, which is exposed as `network`."""

    def __init__(
        self, env_spaces: Spaces, model: BaseAlgorithm, adapter: SpaceAdapter, seed: int
    ) -> None:
        super().__init__(env_spaces)
        self._model, self._adapter, self.layout = model, adapter, adapter.layout
        self.network, self._normalizer = model.policy, model.get_vec_normalize_env()
        self.supports_action_masks = (
            "action_masks" in inspect.signature(self.network.predict).parameters
        )
        self._rng = IsolatedGlobalRng(derive_seed(seed, "actions"), model.device.type)

    def describe_state(self) -> StateSpec:
        statistics = describe_observation_statistics(self._normalizer)
        return {**describe_module_state(self.network), **statistics}

    def _act(
        self,
        observations: Array,
        state: RecurrentState | None,
        episode_start: Bools | None,
        deterministic: bool,
        masks: Bools | None,
    ) -> tuple[Array, RecurrentState | None]:
        if masks is not None and not self.supports_action_masks:
            raise InputError(f"{type(self._model).__name__} does not support action masks.")
        inputs = normalize_observations(self.layout.to_sb3(observations), self._normalizer)
        kwargs = {} if masks is None else {"action_masks": masks}
        with self._rng.activate():
            actions, state = self.network.predict(
                inputs, state, episode_start, deterministic, **kwargs
            )
        return to_array(self._adapter.to_env_actions(actions)), state

    def trace_actions(
        self, observations: Tensor, masks: Tensor | None, memory: tuple[()]
    ) -> tuple[Tensor, tuple[()]]:
        network, space = self.network, self._adapter.action_space
        if "lstm_states" in inspect.signature(network._predict).parameters or masks is not None:
            raise InputError(
                f"{type(self._model).__name__}'s policy cannot be exported to ONNX. "
                "agent.algorithm = 'ppo' exports both an LSTM and action masks."
            )
        inputs = normalize_observations(self.layout.to_sb3(observations), self._normalizer)
        actions = network._predict(inputs, deterministic=True)
        if isinstance(space, spaces.Box) and network.squash_output:
            low, high = torch.from_numpy(space.low), torch.from_numpy(space.high)
            actions = low + 0.5 * (actions + 1) * (high - low)
        return cast(Tensor, self._adapter.to_env_actions(actions)), memory

    def to_sb3_model(self) -> BaseAlgorithm:
        check_exportable(self.spaces, self.layout)
        if self._normalizer and self._normalizer.norm_obs:
            raise make_unsupported_export_error("entry in its zip for an observation normaliser")
        if len(self.action_space.shape or ()) > 1:
            raise make_unsupported_export_error("policy for actions with more than one axis")
        return self._model
