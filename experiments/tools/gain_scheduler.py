"""`crane-robust`'s features extractor: per-drive feedback with gains computed by a network."""

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from rlkit.envs.crane.observations import STATE, STATE_LIMIT, STATE_SIZE

# These change sign when a drive's direction is reversed. So do the commands.
_SIGNED = "goal speed angle rate near_goal near_speed near_angle near_rate"
_UNSIGNED = "swing log_max_speed log_max_acceleration"
# The other drive's remaining distance and swing determine the time available.
_OTHER_DRIVE = "goal swing"


def _get_column_indices(names: str, drive: int) -> list[int]:
    return [getattr(STATE, f"{name}_x") + drive for name in names.split()]


class GainScheduler(BaseFeaturesExtractor):
    """Extracts features from the state observation, sharing weights across drives and directions.

    The features are each drive's feedback terms, which are zero at rest on the goal, followed by
    the gain network's hidden layer, which the value function needs.
    """

    columns: Tensor

    def __init__(
        self, observation_space: spaces.Box, commands: int = 3, width: int = 64, terms: int = 8
    ) -> None:
        """
        Args:
            observation_space: The crane's observation space, with any extra observations.
            commands: `env.commands_seen`. Later columns are gain inputs and extra features.
            width: The width of the gain network's two hidden layers.
            terms: The number of feedback terms per drive.
        """
        (size,) = observation_space.shape
        self._state_size = state_size = STATE_SIZE + 2 * commands
        if size < state_size or (observation_space.high[:state_size] != STATE_LIMIT).any():
            raise ValueError(
                f'it requires env.observation = "state" with env.commands_seen = {commands}. Set '
                'agent.features_kwargs.commands to match, or agent.features = "flat".'
            )
        super().__init__(observation_space, 2 * terms + width + size - state_size)
        columns = []
        for drive in range(2):
            signed = [
                *_get_column_indices(_SIGNED, drive),
                *range(STATE_SIZE + drive, state_size, 2),
            ]
            unsigned = [
                *_get_column_indices(_UNSIGNED, drive),
                STATE.log_rope_length,
                STATE.hoist_left,
            ]
            unsigned += range(state_size, size)
            columns.append([*signed, *_get_column_indices(_OTHER_DRIVE, 1 - drive), *unsigned])
        self.register_buffer("columns", torch.tensor(columns), persistent=False)
        self._sizes = [len(signed), len(_OTHER_DRIVE.split()), len(unsigned)]
        self.first, self.second = nn.Linear(sum(self._sizes), width), nn.Linear(width, width)
        self.gains, self.errors = nn.Linear(width, terms), nn.Linear(len(signed), terms, bias=False)
        for layer, gain in (self.first, 2**0.5), (self.second, 2**0.5), (self.errors, 1):
            nn.init.orthogonal_(layer.weight, gain)
        nn.init.ones_(self.gains.bias)

    def forward(self, observations: Tensor) -> Tensor:
        rows = observations.index_select(1, self.columns.flatten()).reshape(-1, sum(self._sizes))
        signed, other, unsigned = torch.split(rows, self._sizes, 1)
        # Mirror the inputs so that the goal offset is always positive.
        schedule_inputs = torch.cat([signed * signed[:, :1].sign(), other.abs(), unsigned], 1)
        hidden = self.second(self.first(schedule_inputs).relu_()).relu_()
        feedback = self.gains(hidden) * self.errors(signed)
        pooled = hidden.unflatten(0, (-1, 2)).mean(1)
        terms = feedback.reshape(-1, 2 * feedback.shape[1])
        return torch.cat([terms, pooled, observations[:, self._state_size :]], 1)
