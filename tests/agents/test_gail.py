import numpy as np
import pandas as pd
import pytest
import torch
from imitation.algorithms.adversarial.gail import GAIL
from stable_baselines3.common.logger import Logger

import rlkit
from rlkit.agents.gail import GailReward
from rlkit.agents.imitation_settings import GailSettings
from rlkit.agents.ppo.algorithm import PPO
from rlkit.agents.ppo.rollout import estimate_advantages
from rlkit.agents.ppo.settings import PPOSettings
from rlkit.episodes import Episode
from tests.support.noise import BOX, collect_rollout, make_noise_env
from tests.support.runs import train_tiny

FORMS = ["log_d", "minus_log_one_minus_d"]
FEW_DEMOS = {"gail.demo_episodes": 3}


def sample_steps(center, count=2000, seed=0):
    generator = np.random.default_rng(seed)
    observations = generator.normal(size=(count, 5)).astype(np.float32)
    observations[:, 0] += center
    return observations, generator.uniform(-1, 1, (count, 3)).astype(np.float32)


def make_gail_reward(precision="float32", **settings):
    observations, actions = sample_steps(1, 20_000, seed=1)
    demo = Episode(observations, actions[:-1], np.zeros(len(actions) - 1), terminated=True)
    return GailReward(make_noise_env(BOX), GailSettings(**settings), [demo], 0, precision)


@pytest.mark.parametrize(("form", "unscaled"), [(FORMS[0], np.log(0.2)), (FORMS[1], -np.log(0.8))])
def test_reward_equals_weight_times_scale_times_form(form, unscaled):
    gail = make_gail_reward(form=form, weight=0.5, scale=0.02)
    with torch.no_grad():
        gail.discriminator.mlp.dense_final.weight.zero_()
        gail.discriminator.mlp.dense_final.bias.fill_(np.log(0.2 / 0.8))
    np.testing.assert_allclose(
        gail.compute_rewards(*sample_steps(0, 5000)), 0.5 * 0.02 * unscaled, rtol=1e-5
    )


def test_minus_log_form_matches_imitation_reward():
    gail = make_gail_reward(form="minus_log_one_minus_d", weight=1, scale=1)
    observations, actions = sample_steps(0)
    assert type(gail.trainer) is GAIL
    expected = gail.trainer.reward_train.predict(
        observations, actions, observations, np.zeros(2000)
    )
    np.testing.assert_allclose(gail.compute_rewards(observations, actions), expected, rtol=1e-5)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_discriminator_reaches_bayes_optimal_accuracy(precision):
    gail = make_gail_reward(
        precision, weight=1, scale=1, net_arch=(32,), n_updates=100, learning_rate=3e-3
    )
    for _ in range(2):
        logger = Logger(None, [])
        gail.learn_rewards(*sample_steps(-1, 20_000), logger)
    # For unit normals with means +1 and -1, the optimal logit is 2x, with 84.1% accuracy.
    assert logger.name_to_value["discriminator/accuracy"] == pytest.approx(0.841, abs=0.01)
    observations, actions = sample_steps(0)
    expected = 1 / (1 + np.exp(-2 * observations[:, 0]))
    assert np.abs(np.exp(gail.compute_rewards(observations, actions)) - expected).mean() < 0.03


def test_gail_reward_uses_separate_value_head():
    gail = make_gail_reward()
    model = PPO(make_noise_env(BOX), PPOSettings(n_steps=32), 0, signals=[gail])
    collect_rollout(model)
    rollout = model.rollout
    observations = np.concatenate(rollout.observations)
    rewards = model._compute_head_rewards()
    np.testing.assert_array_equal(rewards[..., 0], rollout.rewards)
    np.testing.assert_array_equal(
        rewards[..., 1].ravel(), gail.compute_rewards(observations, sample_steps(0, 256)[1])
    )
    before = estimate_advantages(rollout, rewards, 0.9, 0.9)
    after = estimate_advantages(rollout, rewards + np.array([0, 1]), 0.9, 0.9)
    np.testing.assert_allclose(after[..., 0], before[..., 0], atol=1e-5)
    assert (after[..., 1] > before[..., 1] + 0.99).all()


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_gail_weight_changes_policy_but_not_logged_return(form, recurrent, tmp_path):
    overrides = {"gail.form": form, "agent.recurrent": recurrent, "steps": 512} | FEW_DEMOS
    runs = [
        train_tiny(tmp_path / str(weight), "crane-gail", 0, overrides | {"gail.weight": weight}).run
        for weight in (0.25, 1)
    ]
    actions = [rlkit.load(run).predict(np.ones(70), deterministic=True)[0] for run in runs]
    assert not np.allclose(*actions)
    episodes = pd.read_csv(runs[1] / "episodes.csv")
    np.testing.assert_allclose(episodes["return"], -0.001 * episodes["length"])


def test_zero_weight_matches_plain_ppo(tmp_path):
    zero_weight = train_tiny(
        tmp_path / "zero_weight", "crane-gail", 0, {"gail.weight": 0, "steps": 512}
    ).run
    plain_ppo = train_tiny(tmp_path / "plain_ppo", "crane-ppo", 0, {"steps": 512}).run
    checkpoint = "checkpoints/last.safetensors"
    assert (zero_weight / checkpoint).read_bytes() == (plain_ppo / checkpoint).read_bytes()


def test_only_minus_log_form_has_survival_bonus():
    """Compare the discounted return of staying in an expert state with a terminal reward of 1."""
    for form, expected in zip(FORMS, [False, True], strict=True):
        gail = make_gail_reward(
            form=form, weight=1, net_arch=(32,), n_updates=100, learning_rate=3e-3
        )
        gail.learn_rewards(*sample_steps(-1), Logger(None, []))
        max_reward = gail.compute_rewards(*sample_steps(1)).max() - 0.001
        assert (max_reward / (1 - 0.99) > 1) == expected


@pytest.mark.long
def test_crane_gail_succeeds_without_early_termination(tmp_path):
    result = rlkit.train("crane-gail", steps=800_000, out=tmp_path, progress=False)
    episodes = pd.read_csv(tmp_path / "episodes.csv")
    assert (episodes["reward_failure"] < 0).mean() < 0.03
    assert episodes["success"].tail(200).mean() > 0.95
    assert result.evaluation.failure_rate == 0
