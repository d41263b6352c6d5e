"""PPO on a next-step `VectorEnv`, whose reset steps are not transitions."""

from contextlib import ExitStack, closing

import numpy as np
import pytest
import torch

from rlkit.adapters.to_sb3 import BatchedVecEnv
from rlkit.agents.gail import GailReward
from rlkit.agents.imitation_settings import GailSettings
from rlkit.agents.ppo.algorithm import PPO
from rlkit.agents.ppo.rollout import estimate_advantages, iter_minibatches
from rlkit.agents.ppo.settings import PPOSettings
from rlkit.episodes import Episode
from rlkit.importing import replace_objects_with_names
from rlkit.registry import make_batched
from tests.support import user_components
from tests.support.noise import NUM_ENVS, STEPS, collect_rollout
from tests.support.user_components import get_import_path
from tests.support.vectors import Countdown

ROLLOUT_SIZE = NUM_ENVS * STEPS


class OtherFinalObservation(Countdown):
    def get_observations(self):
        return np.where(self.remaining[:, None] == 0, np.float32(-9), super().get_observations())


@pytest.fixture
def make_vector_env():
    def make_env(env_id, num_envs=NUM_ENVS, **kwargs):
        env_id = replace_objects_with_names(env_id)
        core = make_batched(env_id, num_envs, vectorized=True, supports_reset_steps=True, **kwargs)
        return BatchedVecEnv(stack.enter_context(closing(core)))

    with ExitStack() as stack:
        yield make_env


def make_ppo(env, signals=(), **overrides):
    config = {"num_envs": env.num_envs, "n_steps": STEPS, "n_epochs": 2} | overrides
    return PPO(env, PPOSettings(**config), 0, signals=signals)


@pytest.mark.parametrize("recurrent", [False, True])
def test_minibatches_hold_each_transition_once_with_its_monte_carlo_return(
    recurrent, make_vector_env
):
    model = make_ppo(make_vector_env(Countdown), recurrent=recurrent, batch_size=32)
    collect_rollout(model)
    rollout = model.rollout
    remaining = np.array(rollout.observations)[..., 0]
    np.testing.assert_array_equal(rollout.valid_mask, remaining > 0)
    assert model.num_timesteps == ROLLOUT_SIZE

    advantages = estimate_advantages(rollout, np.ones_like(rollout.values), 0.5, gae_lambda=1)
    batches = list(iter_minibatches(rollout, advantages, 32, 8, np.random.default_rng(0)))
    inputs = np.concatenate([batch.drop_padding(batch.inputs) for batch in batches])
    returns = np.concatenate([batch.returns[:, 0] for batch in batches])
    # The second observation is a random number that identifies the step.
    identifiers = np.array(rollout.observations)[..., 1]
    assert sorted(inputs[:, 1]) == sorted(identifiers[remaining > 0])
    is_complete = np.isin(inputs[:, 1], identifiers[:-5])
    expected = 2 - 0.5 ** (inputs[is_complete, 0] - 1)
    np.testing.assert_allclose(returns[is_complete], expected, atol=1e-5)


def test_lstm_starts_each_episode_from_zero_state_in_rollout_and_update(make_vector_env):
    model = make_ppo(make_vector_env(Countdown), recurrent=True, action_masks=False)
    collect_rollout(model)
    rollout, network = model.rollout, model.network
    steps, env_ids = np.nonzero(~rollout.valid_mask[:-1])
    first_observations = np.array(rollout.observations)[steps + 1, env_ids]
    zero_state = model.policy.make_initial_hidden_state(len(steps))
    expected = network(first_observations, zero_state).values
    np.testing.assert_allclose(rollout.values[steps + 1, env_ids], expected, atol=1e-6)

    rng = np.random.default_rng(0)
    for batch in iter_minibatches(rollout, rollout.values, 64, 8, rng, with_values=True):
        values = batch.drop_padding(network(batch.inputs, batch.hidden_state).values)
        np.testing.assert_allclose(values, batch.values, atol=1e-6)


@pytest.mark.parametrize("recurrent", [False, True])
def test_observation_of_reset_step_does_not_affect_training(recurrent, make_vector_env):
    """Cover the loss, both normalizers, GAIL, BatchNorm and a custom loss."""
    demo = Episode(np.ones((9, 2), np.float32), np.ones(8, int), np.ones(8), terminated=True)
    components = {
        "features": get_import_path(user_components.Encoder),
        "losses": get_import_path(user_components.compute_reconstruction_loss),
    }
    options = {"recurrent": recurrent, "normalize_observations": True, "normalize_rewards": True}
    models = []
    for env_class in Countdown, OtherFinalObservation:
        env = make_vector_env(env_class)
        gail = GailReward(env, GailSettings(batch_size=32), [demo], seed=0)
        models.append(make_ppo(env, [gail], **components, **options).learn(ROLLOUT_SIZE))
    first, second = models
    assert not np.array_equal(first.rollout.observations, second.rollout.observations)
    torch.testing.assert_close(
        first.policy.state_dict(), second.policy.state_dict(), rtol=0, atol=0
    )
    for tag in "train/loss", "train/explained_variance", "reward_per_step/gail":
        assert first.logger.get_scalars()[tag] == second.logger.get_scalars()[tag]
    transition_count = first.rollout.valid_mask.sum()
    assert first.policy.normalizer.count == first.return_moments.count == transition_count
    assert 1 < first.logger.get_scalars()["reward_per_step/task"] < 1.1


def test_truncated_step_bootstraps_from_final_observation(make_vector_env):
    model = make_ppo(make_vector_env("CartPole-v1", max_episode_steps=4))
    collect_rollout(model)
    rollout = model.rollout
    assert (rollout.valid_mask == (np.arange(STEPS) % 5 != 4)[:, None]).all()
    expected = model.network.compute_values(rollout.observations[4], ())
    np.testing.assert_allclose(rollout.next_values[3], expected, atol=1e-6)


def test_minibatch_sizes_are_balanced_multiples_of_a_32nd(make_vector_env):
    model = make_ppo(make_vector_env(Countdown, 64), batch_size=256)
    collect_rollout(model)
    rollout = model.rollout
    batches = iter_minibatches(rollout, rollout.values, 256, 1, np.random.default_rng(0))
    sizes = np.array([len(batch.inputs) for batch in batches])
    assert (sizes % 8 == 0).all()
    assert sizes.min() + 8 >= sizes.max() <= 256
    assert 0 <= rollout.valid_mask.sum() - sizes.sum() < 8


def test_rollout_of_only_reset_steps_skips_update(make_vector_env):
    env = make_vector_env("CartPole-v1", max_episode_steps=1)
    model = make_ppo(env, n_steps=1, batch_size=2, normalize_observations=True).learn(32)
    assert (model.num_timesteps, model._n_updates, model.policy.normalizer.count) == (32, 4, 16)
