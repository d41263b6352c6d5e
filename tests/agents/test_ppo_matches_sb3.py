"""PPO compared with SB3's and sb3-contrib's, on the same weights and transitions."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.logger import Logger

from benchmarks.baselines import DenseExtractor
from rlkit.agents.ppo.algorithm import PPO
from rlkit.agents.ppo.rollout import estimate_advantages
from rlkit.agents.ppo.settings import PPOSettings
from rlkit.importing import replace_objects_with_names
from tests.support.noise import (
    BOX,
    NUM_ENVS,
    STEPS,
    collect_rollout,
    make_noise_env,
    make_sb3_noise_env,
)

HYPERPARAMETERS = {
    "n_steps": STEPS,
    "batch_size": NUM_ENVS * STEPS,
    "n_epochs": 1,
    "gamma": 0.9,
    "gae_lambda": 0.8,
    "clip_range": 0.1,
    "ent_coef": 0.01,
    "vf_coef": 0.7,
    "max_grad_norm": 0.3,
}


def pair_parameters(model, reference):
    if isinstance(reference, RecurrentPPO) or model.settings.shared_trunk:
        towers = [reference.policy.pi_features_extractor, reference.policy.vf_features_extractor]
    else:
        towers = [
            reference.policy.mlp_extractor.policy_net,
            reference.policy.mlp_extractor.value_net,
        ]
    modules = [
        (actual.layers, expected)
        for actual, expected in zip(model.policy.towers, towers, strict=False)
    ]
    if isinstance(reference, RecurrentPPO):
        lstms = reference.policy.lstm_actor, reference.policy.lstm_critic
        modules += zip((tower.lstm for tower in model.policy.towers), lstms, strict=True)
    modules += [
        (getattr(model.policy, n), getattr(reference.policy, n))
        for n in ("action_net", "value_net")
    ]
    pairs = [pair for a, b in modules for pair in zip(a.parameters(), b.parameters(), strict=True)]
    if hasattr(reference.policy, "log_std"):
        pairs.append((model.policy.distribution.log_std, reference.policy.log_std))
    assert (
        len(pairs)
        == len(list(model.policy.parameters()))
        == len(list(reference.policy.parameters()))
    )
    return pairs


@torch.no_grad()
def replay_rollout(model, reference):
    """Collect a rollout with `reference` from the same episodes, using `model`'s actions."""
    recorded_actions = iter(torch.tensor(model.rollout.actions).split(NUM_ENVS))
    forward = reference.policy.forward

    def forward_with_recorded_actions(observations, *recurrent):
        _, values, _, *states = forward(observations, *recurrent)
        actions = next(recorded_actions).reshape(NUM_ENVS, *reference.action_space.shape)
        log_probs = reference.policy.evaluate_actions(observations, actions, *recurrent)[1]
        return actions, values, log_probs, *states

    reference.policy.forward = forward_with_recorded_actions
    collect_rollout(reference)


def get_scheduled_value(progress_remaining):
    return 0.008 * progress_remaining**2


def make_pair(action_space, width, layout, activation="tanh", **overrides):
    recurrent = layout == "recurrent"
    settings = PPOSettings(
        net_arch=(width, width),
        activation=activation,
        shared_trunk=layout == "shared",
        recurrent=recurrent,
        lstm_size=12,
        sequence_length=STEPS,
        num_envs=NUM_ENVS,
        **replace_objects_with_names(HYPERPARAMETERS | overrides),
    )
    model = PPO(make_noise_env(action_space), settings, seed=0)
    activation_class = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU, "silu": torch.nn.SiLU}[
        activation
    ]
    network = {"net_arch": [width, width], "activation_fn": activation_class}
    if layout != "separate":
        network = {
            "net_arch": [],
            "features_extractor_class": DenseExtractor,
            "features_extractor_kwargs": {"widths": [width, width], "activation": activation_class},
            "share_features_extractor": not recurrent,
        } | ({"lstm_hidden_size": 12} if recurrent else {})
    algorithm, policy = (RecurrentPPO, "MlpLstmPolicy") if recurrent else (sb3.PPO, "MlpPolicy")
    reference = algorithm(
        policy,
        make_sb3_noise_env(action_space),
        policy_kwargs=network,
        **HYPERPARAMETERS | overrides,
    )
    reference.set_logger(Logger(None, []))
    for ppo in model, reference:
        ppo.env.seed(3)
    return model, reference


@torch.no_grad()
def perturb_parameters(pairs, std):
    generator = torch.Generator().manual_seed(0)
    for actual, expected in pairs:
        expected.copy_(actual.add_(std * torch.randn(actual.shape, generator=generator)))


@pytest.mark.parametrize(
    ("action_space", "width", "layout", "activation"),
    [
        (BOX, 16, "separate", "tanh"),
        (spaces.Discrete(4), 16, "separate", "tanh"),
        (spaces.MultiDiscrete([2, 5]), 16, "separate", "silu"),
        # These use the oneDNN kernels.
        (BOX, 128, "separate", "tanh"),
        (BOX, 128, "shared", "relu"),
        (BOX, 128, "recurrent", "relu"),
        (spaces.MultiDiscrete([2, 5]), 16, "shared", "relu"),
        (spaces.Discrete(4), 16, "recurrent", "tanh"),
    ],
)
def test_advantages_losses_gradients_and_step_match_sb3(
    action_space, width, layout, activation, monkeypatch
):
    model, reference = make_pair(action_space, width, layout, activation)
    pairs = pair_parameters(model, reference)
    perturb_parameters(pairs, 0.03)
    collect_rollout(model)
    replay_rollout(model, reference)
    rollout, buffer = model.rollout, reference.rollout_buffer
    assert 0 < np.count_nonzero(rollout.next_values[rollout.dones]) < rollout.dones.sum()
    advantages = estimate_advantages(rollout, rollout.rewards[..., None], 0.9, 0.8)
    np.testing.assert_allclose(advantages[..., 0], buffer.advantages, atol=2e-5)
    np.testing.assert_allclose(rollout.log_probs, buffer.log_probs.ravel(), atol=2e-5)

    # Move away from the rollout's policy, so that clipping is active.
    perturb_parameters(pairs, 0.8 / width**0.5)
    # sb3-contrib would split one sequence at a random index.
    monkeypatch.setattr(np.random, "randint", lambda *_: 0)
    model.train()
    reference.train()
    assert 0.05 < model.logger.name_to_value["train/clip_fraction"] < 0.99
    for name in (
        "loss",
        "policy_gradient_loss",
        "value_loss",
        "entropy_loss",
        "approx_kl",
        "clip_fraction",
    ):
        actual, expected = (ppo.logger.name_to_value[f"train/{name}"] for ppo in (model, reference))
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6), name
    for actual, expected in pairs:
        assert expected.grad.abs().max() > 1e-5
        gradient = torch.tensor(model.policy.weights.get_view([actual]).gradient)
        torch.testing.assert_close(gradient, expected.grad, rtol=1e-3, atol=1e-7)
        torch.testing.assert_close(actual, expected, rtol=0, atol=3e-6)


@pytest.mark.parametrize(
    "overrides",
    [
        {"clip_range_vf": 0.05},
        {"normalize_advantage": False},
        {"target_kl": 1e-5},
        {"clip_range": get_scheduled_value, "clip_range_vf": get_scheduled_value},
        {"learning_rate": get_scheduled_value},
    ],
    ids="-".join,
)
def test_optional_hyperparameter_matches_sb3(overrides):
    weights = []
    for kwargs in overrides, {}:
        model, reference = make_pair(
            BOX, 16, "separate", **{"n_epochs": 6, "learning_rate": 3e-3} | kwargs
        )
        pairs = pair_parameters(model, reference)
        perturb_parameters(pairs, 0.03)
        collect_rollout(model)
        replay_rollout(model, reference)
        for ppo in model, reference:
            ppo._total_timesteps = 4 * ppo.num_timesteps
            ppo._update_current_progress_remaining(ppo.num_timesteps, ppo._total_timesteps)
        model.train()
        reference.train()
        for actual, expected in pairs:
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
        weights.append(model.policy.weights.vector)
    assert not weights[0].allclose(weights[1], atol=1e-3)


def test_recurrent_predict_matches_sb3_across_episode_starts():
    model, reference = make_pair(BOX, 16, "recurrent")
    perturb_parameters(pair_parameters(model, reference), 0.3)
    generator = np.random.default_rng(0)
    state = reference_state = None
    for _ in range(20):
        observations, starts = generator.normal(size=(4, 5)), generator.random(4) < 0.2
        actual, state = model.predict(observations, state, starts, deterministic=True)
        expected, reference_state = reference.predict(
            observations, reference_state, starts, deterministic=True
        )
        np.testing.assert_allclose(actual, expected, atol=1e-5)
