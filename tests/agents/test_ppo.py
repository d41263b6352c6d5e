import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import rlkit
from rlkit.agents.nn.moments import RunningMoments
from rlkit.agents.ppo.algorithm import PPO
from rlkit.agents.ppo.distributions import Gaussian, MultiCategorical
from rlkit.agents.ppo.rollout import estimate_advantages, iter_minibatches
from rlkit.agents.ppo.settings import PPOSettings
from rlkit.errors import NumericalError
from tests.support.noise import BOX, NUM_ENVS, STEPS, collect_rollout, make_noise_env
from tests.support.runs import train_tiny


def make_small_ppo(action_space=BOX, seed=0, precision="float32", **overrides):
    settings = PPOSettings(**{"num_envs": NUM_ENVS, "n_steps": STEPS, "n_epochs": 1} | overrides)
    return PPO(make_noise_env(action_space), settings, seed, precision)


def iter_epoch(model):
    rollout = model.rollout
    advantages = estimate_advantages(rollout, rollout.rewards[..., None], 0.9, 0.9)
    sizes = model.settings.batch_size, model.settings.sequence_length
    return iter_minibatches(rollout, advantages, *sizes, np.random.default_rng(0))


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@given(
    seed=st.integers(0, 1000),
    length=st.sampled_from([1, 2, 8, 32]),
    sequences=st.integers(2, 7),
    shared=st.booleans(),
)
def test_recurrent_minibatches_reproduce_each_log_prob_once(seed, length, sequences, shared):
    model = make_small_ppo(
        seed=seed,
        recurrent=True,
        shared_trunk=shared,
        sequence_length=length,
        batch_size=length * sequences,
    )
    model.policy.action_net.weight.data *= 100
    # The second rollout starts from nonzero hidden states.
    collect_rollout(model)
    model.collect_rollouts(model.env, model._init_callback(None), None, STEPS)
    sampled_actions = []
    for batch in iter_epoch(model):
        means = model.network(batch.inputs, batch.hidden_state)[0][batch.valid_rows]
        log_probs = model.policy.distribution.compute_likelihood(means, batch.actions).log_probs
        np.testing.assert_allclose(log_probs, batch.log_probs, atol=1e-4, rtol=0)
        sampled_actions += batch.actions[:, 0].tolist()
    assert sorted(sampled_actions) == sorted(model.rollout.actions[..., 0].flatten().tolist())


@pytest.mark.parametrize("recurrent", [False, True])
def test_bfloat16_gradient_direction_matches_float32(recurrent):
    network = {"net_arch": (256, 256), "activation": "relu", "shared_trunk": True}
    models = [
        make_small_ppo(precision=precision, recurrent=recurrent, batch_size=256, **network)
        for precision in ("float32", "bfloat16")
    ]
    collect_rollout(models[0])
    batch, gradients = next(iter_epoch(models[0])), []
    for model in models:
        hidden_state = tuple(
            part.to(getattr(torch, model.precision)) for part in batch.hidden_state
        )
        model.updater.compute_gradient(batch._replace(hidden_state=hidden_state))
        weights = model.policy.weights
        gradients.append(
            [weights.get_slice(weights.gradient, [p]) for p in model.policy.parameters()]
        )
    for expected, actual in zip(*gradients, strict=True):
        assert not torch.equal(expected, actual)
        assert torch.cosine_similarity(expected.flatten(), actual.flatten(), dim=0) > 0.99


def test_sampled_actions_match_distribution():
    generator = torch.Generator().manual_seed(0)
    probs, distribution = (
        np.array([0.1, 0.9, 0.2, 0.3, 0.5]),
        MultiCategorical(spaces.MultiDiscrete([2, 3])),
    )
    samples = distribution.compute_mode(
        np.log(probs) + distribution.sample_noise(20_000, generator)
    )
    frequencies = np.concatenate([np.bincount(column) for column in samples.T]) / 20_000
    np.testing.assert_allclose(frequencies, probs, atol=0.01)
    noise = Gaussian(BOX, -1.0).sample_noise(20_000, generator)
    assert (noise.mean(), noise.std()) == pytest.approx((0, np.exp(-1)), abs=0.01)


@given(
    seed=st.integers(0, 1000),
    space=st.sampled_from([BOX, spaces.Discrete(3), spaces.MultiBinary(2)]),
    activation=st.sampled_from(["relu", "tanh", "silu"]),
    net_arch=st.lists(st.integers(1, 20), min_size=1, max_size=3),
    shared_trunk=st.booleans(),
    recurrent=st.booleans(),
)
def test_manual_gradients_match_autograd(seed, space, **layout):
    model = make_small_ppo(space, seed, ent_coef=0.1, **layout)
    collect_rollout(model)
    policy, batch = model.policy, next(iter_epoch(model))
    policy.weights.vector += 0.1 * torch.randn(
        policy.weights.vector.shape, generator=policy.generator
    )
    model.updater.compute_gradient(batch)

    rows = slice(None) if batch.valid_rows is None else batch.valid_rows
    parameters, values, _ = policy(torch.tensor(batch.inputs), batch.hidden_state)
    fields = batch.actions, batch.log_probs, batch.advantages, batch.returns
    actions, old_log_probs, advantages, returns = map(torch.tensor, fields)
    log_probs, entropy, _ = policy.distribution.compute_likelihood(parameters[rows], actions)
    advantages = (advantages - advantages.mean()) / advantages.std()
    ratio = (log_probs - old_log_probs).exp()
    surrogate = torch.minimum(advantages * ratio, advantages * ratio.clamp(0.8, 1.2)).mean()
    (0.5 * (values[rows] - returns).square().mean() - surrogate - 0.1 * entropy).backward()
    for weight in policy.parameters():
        actual = policy.weights.get_view([weight]).gradient
        np.testing.assert_allclose(actual, weight.grad, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "space", [spaces.MultiBinary(3), spaces.Box(-1, 1, (2, 2)), spaces.Box(0, 1, (1,), np.float64)]
)
def test_predicted_actions_are_in_action_space(space):
    model = make_small_ppo(space).learn(NUM_ENVS * STEPS)
    assert model.predict(np.zeros(5))[0] in space


@given(st.lists(st.integers(1, 50), min_size=2, max_size=6))
def test_running_moments_match_batch_statistics(sizes):
    generator = np.random.default_rng(0)
    batches = [generator.normal(size, 3, (size, 2)).astype(np.float32) for size in sizes]
    moments = RunningMoments(2)
    for batch in batches:
        moments.update(torch.from_numpy(batch))
    np.testing.assert_allclose(moments.mean, np.concatenate(batches).mean(0), atol=1e-4)
    np.testing.assert_allclose(moments.variance, np.concatenate(batches).var(0), rtol=1e-4)


def test_nan_loss_raises_before_weights_change():
    model = make_small_ppo()
    collect_rollout(model)
    model.rollout.rewards[:] = np.nan
    with pytest.raises(NumericalError, match="not finite at step 256"):
        model.train()
    assert all(weights.isfinite().all() for weights in model.policy.parameters())


def test_train_and_load_preserve_global_rngs_and_thread_count(tmp_path):
    def get_process_state():
        numpy_state = np.random.get_state()[1:3]  # noqa: NPY002
        return (
            torch.get_rng_state().numpy(),
            numpy_state,
            random.getstate(),
            torch.get_num_threads(),
        )

    before = get_process_state()
    rlkit.load(train_tiny(tmp_path, "crane-ppo", 0, {"threads": 2, "steps": 512})).predict(
        np.zeros(70)
    )
    np.testing.assert_equal(get_process_state(), before)


@pytest.mark.parametrize(("recipe", "threshold"), [("cartpole-ppo", 475), ("pendulum-ppo", -200)])
@pytest.mark.long
def test_ppo_solves_gymnasium_task(recipe, threshold, tmp_path):
    result = rlkit.train(recipe, out=tmp_path, progress=False)
    assert result.evaluation.mean_return >= threshold
    assert result.evaluation.success_rate is None
    # The saved policy includes the normalizer that it trained with.
    assert rlkit.evaluate(result, progress=False) == result.evaluation


def test_crane_quick_recipe_reaches_95_percent_success(tmp_path):
    assert rlkit.train("crane-quick", out=tmp_path, progress=False).evaluation.success_rate >= 0.95


@pytest.mark.parametrize("recurrent", [False, True])
def test_policy_is_thread_safe_and_picklable(recurrent):
    policy = make_small_ppo(recurrent=recurrent).policy
    batches = np.random.default_rng(0).normal(size=(200, 300, 5))
    expected = [policy.predict(batch, deterministic=True)[0] for batch in batches]
    unpickled = pickle.loads(pickle.dumps(policy))
    with ThreadPoolExecutor(4) as threads:
        actual = threads.map(lambda batch: unpickled.predict(batch, deterministic=True)[0], batches)
    np.testing.assert_array_equal(list(actual), expected)
