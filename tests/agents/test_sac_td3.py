"""The fast path of `sac` and `td3`, against SB3's own classes."""

from operator import attrgetter

import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise, VectorizedActionNoise
from stable_baselines3.common.vec_env import VecNormalize

import rlkit
from rlkit.agents.off_policy.collector import OffPolicyCollector
from rlkit.errors import NumericalError
from rlkit.rng import IsolatedGlobalRng
from rlkit.seeds import derive_seed, get_training_seeds
from tests.support import user_components
from tests.support.sb3_runs import NORMALIZED, REPLAY, train_learner

TD3 = {"agent.algorithm": "td3", "agent.noise_type": "ornstein-uhlenbeck"}


class DiscreteReach(user_components.Reach):
    observation_space = spaces.MultiDiscrete([2, 2, 2])

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        return (observation > 0).astype(int), info

    def step(self, action):
        observation, *rest = super().step(action)
        return (observation > 0).astype(int), *rest


def train_with_sb3_reference(overrides, steps):
    """Return a learner and an SB3 model, trained from the same weights, episodes and RNG state."""
    overrides = REPLAY | {"env.id": user_components.Reach} | overrides
    learner = train_learner("pendulum-sac", steps, overrides)
    model, settings = learner.model, learner.model.settings
    with IsolatedGlobalRng(derive_seed(0, "stock SB3")).activate():
        env_id = f"{overrides['env.id'].__module__}:{overrides['env.id'].__name__}"
        env = rlkit.make_sb3_env(env_id, model.n_envs, max_episode_steps=25)
        env.seed(get_training_seeds(0, "training episodes", model.n_envs, needs_32bit=True)[0])
        env = VecNormalize(env) if settings.normalize_rewards else env
        cls, arguments = sb3.SAC, settings.get_sb3_arguments()
        if isinstance(model, sb3.TD3):
            noise = OrnsteinUhlenbeckActionNoise(*torch.tensor([[0, 0], [0.1, 0.1]]).numpy())
            cls, arguments["action_noise"] = sb3.TD3, VectorizedActionNoise(noise, model.n_envs)
        reference = cls("MlpPolicy", env, policy_kwargs=model.policy_kwargs, **arguments)
        reference.action_space.seed(derive_seed(0, "random actions"))
        reference.learn(steps, log_interval=None)
    assert reference._n_updates == model._n_updates > 0
    return learner, reference


def get_first_moments(model, optimizer_name):
    """After one step, Adam's first moment is a tenth of the gradient."""
    optimizer = attrgetter(optimizer_name)(model)
    return [optimizer.state[weight]["exp_avg"] for weight in optimizer.param_groups[0]["params"]]


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"agent.net_arch": {"pi": [8, 6], "qf": [7]}, "agent.activation": "silu"},
        {"agent.ent_coef": 0.3, "agent.n_steps": 3, "agent.policy_kwargs.n_critics": 3},
        {"env.id": DiscreteReach},
        TD3 | {"agent.policy_delay": 1},
        TD3 | {"agent.policy_delay": 1, "agent.n_steps": 3, "agent.target_policy_noise": 0.9},
        TD3 | {"agent.policy_delay": 1, "agent.net_arch": {"pi": [], "qf": [7, 5]}} | NORMALIZED,
    ],
)
def test_losses_and_gradients_match_sb3(overrides):
    learner, reference = train_with_sb3_reference(overrides, steps=91)
    assert isinstance(learner.model, OffPolicyCollector)
    expected_metrics = dict(reference.logger.name_to_value)
    assert {"train/actor_loss", "train/critic_loss"} < expected_metrics.keys()
    assert learner.pop_metrics() == pytest.approx(expected_metrics, abs=1e-5)
    for name in reference._get_torch_save_params()[0][1:]:
        expected = get_first_moments(reference, name)
        assert all(moment.abs().max() > 1e-6 for moment in expected)
        actual = get_first_moments(learner.model, name)
        torch.testing.assert_close(actual, expected, atol=1e-7, rtol=1e-3)


@pytest.mark.parametrize(
    "overrides",
    [
        {"agent.gradient_steps": 2, "agent.target_update_interval": 2},
        {"agent.gradient_steps": 2, "agent.algorithm": "stable_baselines3:SAC"},
        {"agent.num_envs": 3, "agent.train_freq": 2, "agent.gradient_steps": -1} | NORMALIZED,
        TD3 | {"agent.num_envs": 2, "agent.gradient_steps": 3},
        TD3 | {"agent.train_freq": [1, "episode"], "agent.gradient_steps": -1},
    ],
)
def test_training_matches_sb3(overrides):
    overrides |= {"agent.tau": 0.1, "agent.learning_rate": 1e-3}
    learner, reference = train_with_sb3_reference(overrides, steps=120)
    torch.testing.assert_close(
        learner.model.policy.state_dict(), reference.policy.state_dict(), atol=2e-5, rtol=0
    )


@pytest.mark.parametrize("overrides", [{}, TD3 | {"agent.policy_delay": 1}])
def test_bfloat16_gradients_approximate_float32(overrides, monkeypatch):
    monkeypatch.setattr("rlkit.agents.devices.resolve_precision", lambda name, *_: name)
    overrides |= {"precision": "bfloat16", "agent.net_arch": [64, 64], "agent.batch_size": 32}
    learner, reference = train_with_sb3_reference(overrides, steps=91)
    for name in "actor.optimizer", "critic.optimizer":
        actual, expected = (
            torch.cat([moment.flatten() for moment in get_first_moments(model, name)])
            for model in (learner.model, reference)
        )
        assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.1


@pytest.mark.parametrize("overrides", [{}, TD3])
def test_non_finite_loss_raises_numerical_error(overrides):
    model = train_learner("pendulum-sac", 90, REPLAY | overrides).model
    model.replay_buffer.rewards[:] = float("nan")
    with pytest.raises(NumericalError, match="loss is not finite at step 90"):
        model.train(2, 8)


@pytest.mark.parametrize(
    "overrides",
    [
        {"agent.use_sde": True},
        {"agent.features": user_components.Encoder},
        {"agent.policy": "stable_baselines3.sac.policies:SACPolicy"},
        {"agent.policy_kwargs.optimizer_class": "torch.optim:AdamW"},
        {"agent.policy_kwargs.activation_fn": "torch.nn:Mish"},
        TD3 | {"agent.replay_buffer_kwargs.handle_timeout_termination": False},
        TD3 | {"env.id": "tests.support.goal_env:GoalPoint"},
    ],
)
def test_unsupported_keyword_selects_the_adapter(overrides):
    model = train_learner("pendulum-sac", 92, REPLAY | overrides).model
    assert not isinstance(model, OffPolicyCollector)
    assert model._n_updates == 2


@pytest.mark.parametrize("algorithm", ["sac", "td3"])
@pytest.mark.long
def test_learns_pendulum(algorithm, tmp_path):
    overrides = {"agent.algorithm": algorithm, "agent.learning_rate": 1e-3, "steps": 12_000}
    result = rlkit.train("pendulum-sac", out=tmp_path, overrides=overrides, progress=False)
    assert result.evaluation.mean_return > -250
