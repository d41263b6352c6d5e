"""Custom networks, losses, wrappers, reward terms and controllers, as a user would write them."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from rlkit.agents.tabular.learner import TabularLearner
from rlkit.agents.tabular.settings import TabularSettings


def get_import_path(definition):
    return f"{__name__}:{definition.__name__}"


class Encoder(BaseFeaturesExtractor):
    """Has dropout, running statistics and an unused head, which all complicate exact resume."""

    def __init__(self, observation_space, width=8):
        super().__init__(observation_space, width)
        size = spaces.flatdim(observation_space)
        self.layers = nn.Sequential(
            nn.Linear(size, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.1)
        )
        self.decoder = nn.Linear(width, size)

    def forward(self, observations):
        return self.layers(observations)


class TiedWeightsExtractor(BaseFeaturesExtractor):
    """Has a frozen layer, tied weights and a scalar parameter."""

    def __init__(self, observation_space):
        super().__init__(observation_space, 6)
        self.frozen = nn.Linear(spaces.flatdim(observation_space), 6).requires_grad_(False)
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.second.weight = self.first.weight
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, observations):
        return self.gain * self.second(self.first(self.frozen(observations)).tanh())


class WrongWidthExtractor(TiedWeightsExtractor):
    def forward(self, observations):
        return super().forward(observations)[:, :5]


def compute_reconstruction_loss(policy, batch):
    noisy = batch.features + 0.01 * torch.randn_like(batch.features)
    return (policy.features_extractor.decoder(noisy) - batch.observations).square().mean()


def compute_weight_decay(policy, batch):
    return 0.01 * sum(weight.square().sum() for weight in policy.parameters())


def compute_loss_from_batch(policy, batch):
    return batch.values.square().mean() - batch.log_probs.mean() + batch.features.square().mean()


def compute_loss_from_policy(policy, batch):
    values, log_probs, _ = policy.evaluate_actions(batch.observations, batch.actions)
    features = policy.extract_features(batch.observations)
    return values.square().mean() - log_probs.mean() + features.square().mean()


def compute_conservative_loss(policy, batch):
    chosen = policy.q_net(batch.observations).gather(1, batch.actions[:, None])
    return batch.q_values.logsumexp(1).mean() - chosen.mean()


def compute_unreduced_loss(policy, batch):
    return batch.observations.sum(1)


def raise_after_60_calls(policy, batch):
    raise_after_60_calls.calls += 1
    return (
        compute_weight_decay(policy, batch) * {}["oops"]
        if raise_after_60_calls.calls > 60
        else torch.zeros(())
    )


def compute_effort_penalty(actions, info):
    return -np.square(actions).sum(1)


def compute_jerk_penalty(actions, info):
    return -np.abs(actions - info["previous_action"]).sum(1)


def compute_goal_offset(info):
    return (info["goal"] - info["hook"])[:, :2]


def get_sway(info):
    return info["sway"]


def return_scalar(actions, info):
    return 1.0


def read_unknown_key(info):
    return info["gaol"]


def is_left_action(actions, info):
    return actions == 0


def get_scaled_state(info):
    return info["observation"] / 16


class ObservationNoiseWrapper(gym.ObservationWrapper):
    def __init__(self, env, deviation=0.01):
        super().__init__(env)
        self.deviation = deviation

    def observation(self, observation):
        return observation + self.np_random.normal(0, self.deviation, observation.shape).astype(
            "f4"
        )


class DiscreteActionWrapper(gym.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = spaces.Discrete(9)

    def action(self, action):
        return np.array(divmod(action, 3), np.float32) - 1


class RepeatActionWrapper(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            return observation, reward, terminated, truncated, info
        observation, next_reward, *rest = self.env.step(action)
        return observation, reward + next_reward, *rest


class QuadrantEnv(gym.Env):
    """A one-step task: select the image quadrant that contains a bright square."""

    action_space = spaces.Discrete(4)

    def __init__(self, shape=(36, 36, 1), in_dict=False):
        self.image, self.in_dict = spaces.Box(0, 255, tuple(shape), np.uint8), in_dict
        parts = {
            "camera": self.image,
            "gear": spaces.Discrete(3),
            "speed": spaces.Box(-1, 1, (2,)),
        }
        self.observation_space = spaces.Dict(parts) if in_dict else self.image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.quarter = int(self.np_random.integers(4))
        top, left = 18 * np.array(divmod(self.quarter, 2)) + self.np_random.integers(11, size=2)
        image = self.np_random.integers(40, size=self.image.shape, dtype=np.uint8)
        spatial_axes = [k for k, size in enumerate(image.shape) if size == 36]
        np.moveaxis(image, spatial_axes, (0, 1))[top : top + 7, left : left + 7] = 255
        self.observation = image
        if self.in_dict:
            self.observation = {
                "camera": image,
                "gear": self.quarter % 3,
                "speed": np.ones(2, "f4") / 2,
            }
        return self.observation, {}

    def step(self, action):
        is_correct = bool(action == self.quarter)
        info = {
            "is_success": is_correct,
            "quarter": self.quarter,
            "more": {"seven": 7},
            "note": "text",
        }
        return self.observation, float(is_correct), True, False, info


class Damped(sb3.SAC):
    """Has extra training state that it does not list in `checkpoint_attributes`."""

    def __init__(self, *arguments, damping: float = 0.5, **keywords):
        super().__init__(*arguments, gamma=0.9, **{"ent_coef": 0.3, **keywords})
        self.damping, self.history = damping, [0.0]

    def train(self, gradient_steps, batch_size=64):
        self.history = [*self.history[-2:], self.damping * self.history[-1] + np.random.random()]  # noqa: NPY002
        self.tau = 0.001 + 0.01 * self.history[0] / (1 + self.history[0])
        super().train(gradient_steps, batch_size)


class DampedWithCheckpointAttributes(Damped):
    checkpoint_attributes: ClassVar = ["history"]


class StopAt(BaseCallback):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def _on_step(self):
        return self.num_timesteps < self.steps


class CartPolePolicy:
    """Balances CartPole, and keeps per-environment state, as SB3's wrappers do."""

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        self.steps = np.where(episode_start, 0, getattr(self, "steps", 0)) + 1
        return (observation @ [0.1, 0.3, 3, 1] > 0).astype(int), None


class ZeroController:
    def __init__(self, env):
        self.width = env.action_space.shape[0]

    def act(self, ids, deterministic=True):
        return np.zeros((len(ids), self.width))


class OptimistSettings(TabularSettings):
    algorithm: str
    hope: float = 1.0


class Optimist(TabularLearner):
    """A custom algorithm that does not subclass an SB3 model."""

    def __init__(self, env, settings, options):
        super().__init__(env, settings.model_copy(update={"initial_value": settings.hope}), options)


class Reach(gym.Env):
    """A point with a 2D velocity action. The episode terminates outside the unit square."""

    observation_space, action_space = spaces.Box(-9, 9, (3,)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.position.copy(), {}

    def step(self, action):
        self.position[:2] += 0.3 * action
        distance = float(abs(self.position[:2]).max())
        return self.position.copy(), -distance, distance > 1, False, {}
