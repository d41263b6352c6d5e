"""The actor-critic: inference, and SB3's policy interface."""

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.distributions import Distribution
from torch import Tensor

from rlkit.agents.autograd.observation_layout import TensorObservations
from rlkit.agents.network_policy import ExtractorNetwork
from rlkit.agents.nn.array_ops import ArrayOrTensor, apply_action_mask, cast, to_array, to_device
from rlkit.agents.nn.flat_parameters import view_for_autograd
from rlkit.agents.nn.layers import Stack
from rlkit.agents.ppo.modules import ActorCriticModules
from rlkit.agents.ppo.network import HiddenState, Network, NetworkOutputs
from rlkit.agents.ppo.settings import PPOSettings
from rlkit.arrays import Array, Bools, Ids
from rlkit.episodes import RecurrentState
from rlkit.errors import InputError
from rlkit.spaces import Spaces


class ActorCritic(ActorCriticModules):
    def __init__(
        self,
        spaces: Spaces,
        settings: PPOSettings,
        seed: int,
        device: str = "cpu",
        value_heads: int = 1,
    ) -> None:
        super().__init__(spaces, settings, seed, device, value_heads)
        self.network = self.build_network("float32")

    def build_network(self, precision: str) -> Network:
        extractor = ExtractorNetwork(self, Stack([])) if self.layout else None
        return Network(self, self.weights.get_view, precision, extractor)

    def prepare_inputs(self, rows: ArrayOrTensor, precision: str = "float32") -> ArrayOrTensor:
        """Normalize encoded rows and, on a GPU with no extractor, cast them to `precision`."""
        if self.normalizer:
            rows = self.normalizer.forward(rows)
        return rows if self.layout or self.device.type == "cpu" else cast(rows, precision)

    def make_initial_hidden_state(self, num_envs: int, precision: str = "float32") -> HiddenState:
        shape = len(self.towers), num_envs, self.settings.lstm_size
        return tuple(
            torch.zeros(shape, dtype=getattr(torch, precision), device=self.device)
            for _ in range(2 * self.settings.recurrent)
        )

    def forward(self, inputs: Tensor, hidden_state: HiddenState) -> NetworkOutputs:
        """Run under autograd, for torch's exporter and as a reference for the manual gradients."""
        return Network(self, view_for_autograd)(self.compute_features(inputs), hidden_state)

    def _run_heads(self, observations: TensorObservations) -> tuple[Distribution, Tensor]:
        if self.settings.recurrent:
            raise InputError(
                "evaluate_actions, get_distribution and predict_values require agent.recurrent = "
                "false. In a loss, use batch.values, batch.distribution and batch.log_probs."
            )
        outputs = Network(self, view_for_autograd)(self.extract_features(observations), ())
        parameters, values = torch.as_tensor(outputs.parameters), torch.as_tensor(outputs.values)
        return self.distribution.to_sb3(parameters), values.sum(1, keepdim=True)

    @property
    def log_std(self) -> Tensor:
        return torch.as_tensor(self.distribution.log_std)

    # These three are SB3's methods. They take `obs_to_tensor`'s result, or a custom loss's batch.
    def get_distribution(self, observations: TensorObservations) -> Distribution:
        return self._run_heads(observations)[0]

    def predict_values(self, observations: TensorObservations) -> Tensor:
        return self._run_heads(observations)[1]

    def evaluate_actions(
        self, observations: TensorObservations, actions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        distribution, values = self._run_heads(observations)
        return values, distribution.log_prob(actions), distribution.entropy()

    def trace_actions(
        self, observations: Tensor, masks: Tensor | None, hidden_state: HiddenState
    ) -> tuple[ArrayOrTensor, HiddenState]:
        inputs = self.prepare_inputs(self.encoder.encode_batch(observations))
        parameters, _, hidden_state = self(inputs, hidden_state)
        actions = self.distribution.compute_mode(apply_action_mask(parameters, masks))
        return self.distribution.to_env(actions), hidden_state

    def to_sb3_model(self) -> sb3.PPO:
        from rlkit.agents.ppo.export import export_sb3_ppo

        return export_sb3_ppo(self)

    def _act(
        self,
        observations: Array,
        state: RecurrentState | None,
        episode_start: Bools | None,
        deterministic: bool,
        masks: Bools | None,
    ) -> tuple[Array, RecurrentState | None]:
        self.weights.relink_parameters()
        inputs = self.prepare_inputs(self.encode_observations(observations))
        if state is None:
            hidden = self.make_initial_hidden_state(len(inputs))
        else:
            hidden = tuple(torch.tensor(x, dtype=torch.float32).to(self.device) for x in state)
            if episode_start is not None and np.any(episode_start):
                reset_hidden_state(hidden, np.flatnonzero(episode_start))
        parameters, _, hidden = self.network.run_actor(inputs, hidden)
        if not deterministic:
            noise = self.distribution.sample_noise(len(inputs), self.generator)
            parameters = parameters + to_device(noise, self.device)
        parameters = apply_action_mask(parameters, self.copy_masks_to_device(masks))
        actions = self.distribution.to_env(self.distribution.compute_mode(parameters))
        return to_array(actions), tuple(map(to_array, hidden)) or None


def reset_hidden_state(hidden_state: HiddenState, env_ids: Ids) -> None:
    for part in hidden_state:
        part.index_fill_(1, torch.from_numpy(env_ids).to(part.device), 0)
