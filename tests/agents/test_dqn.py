import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger

import rlkit
from rlkit.agents.dqn.algorithm import DQN
from rlkit.agents.dqn.settings import DQNSettings
from rlkit.errors import NumericalError
from tests.support.noise import NUM_ENVS, make_noise_env, make_sb3_noise_env

ACTIONS = spaces.Discrete(3)
# STEPS exceeds BUFFER_SIZE, so the buffer wraps around.
BUFFER_SIZE, STEPS, BATCH_SIZE = 40 * NUM_ENVS, 55 * NUM_ENVS, 256
SHARED_SETTINGS = {
    "batch_size": BATCH_SIZE,
    "buffer_size": BUFFER_SIZE,
    "learning_starts": 10**6,
    "gamma": 0.9,
    "learning_rate": 1e-3,
}


def build_filled_model(width=16, **overrides):
    """Return a DQN with a full buffer, and a target network that differs from its policy."""
    settings = DQNSettings(
        net_arch=(width, width), num_envs=NUM_ENVS, **SHARED_SETTINGS | overrides
    )
    model = DQN(make_noise_env(ACTIONS), settings, seed=0)
    model.env.seed(3)
    model.learn(STEPS)
    vector = model.target.weights.vector
    vector.add_(0.1 * torch.randn(vector.shape, generator=torch.Generator().manual_seed(0)))
    return model


@pytest.mark.parametrize(
    ("width", "n_steps", "max_grad_norm"), [(16, 1, 10), (16, 4, 0.01), (128, 3, 10)]
)
def test_loss_gradient_and_step_match_sb3(width, n_steps, max_grad_norm):
    overrides = {"n_steps": n_steps, "max_grad_norm": max_grad_norm}
    model, env = build_filled_model(width, **overrides), make_sb3_noise_env(ACTIONS)
    arguments = SHARED_SETTINGS | overrides | {"policy_kwargs": {"net_arch": [width, width]}}
    reference = sb3.DQN("MlpPolicy", env, train_freq=1, **arguments)
    reference.set_logger(Logger(None, []))
    reference.env.seed(3)
    reference.learn(STEPS)
    # The environment ignores actions, so the two buffers differ only in those.
    buffer = model.replay_buffer
    reference.replay_buffer.actions[:] = buffer.actions
    for source, target in (model.policy, reference.q_net), (model.target, reference.q_net_target):
        target.load_from_vector(source.weights.vector.numpy().copy())

    for seed in range(3):
        np.random.seed(seed)  # noqa: NPY002
        reference.train(1, BATCH_SIZE)
        np.random.seed(seed)  # noqa: NPY002
        batch = buffer.get_batch(buffer.sample_indices(BATCH_SIZE), n_steps, 0.9)
        loss = model.updates.run_gradient_steps(batch)

        assert 0 < (batch.discounts == 0).sum() < BATCH_SIZE
        assert loss == pytest.approx(reference.logger.name_to_value["train/loss"], rel=1e-5)
        gradient = torch.cat([weight.grad.flatten() for weight in reference.q_net.parameters()])
        torch.testing.assert_close(model.policy.weights.gradient, gradient, rtol=1e-3, atol=1e-7)
        np.testing.assert_allclose(
            model.policy.weights.vector.numpy(), reference.q_net.parameters_to_vector(), atol=2e-5
        )


def test_double_q_evaluates_online_action_with_target_network():
    model, rows = build_filled_model(double_q=True), np.arange(BATCH_SIZE)
    batch = model.replay_buffer.get_batch(rows, 1, 0.9)
    next_values = model.target.q_values(batch.next_observations)
    next_actions = model.policy.q_values(batch.next_observations).argmax(1)
    assert (next_actions != next_values.argmax(1)).mean() > 0.1
    values = model.policy.q_values(batch.observations)[rows, batch.actions[:, 0]]
    targets = batch.returns + batch.discounts * next_values[rows, next_actions]
    expected = torch.nn.functional.smooth_l1_loss(torch.tensor(values), torch.tensor(targets))
    assert model.updates.run_gradient_steps(batch) == pytest.approx(expected.item(), rel=1e-5)


def test_envs_explore_independently():
    model = build_filled_model(exploration_final_eps=0.3)
    model.learning_starts, model._last_obs = 0, np.zeros((NUM_ENVS, 5), np.float32)
    actions = np.array([model.select_actions(None)[0] for _ in range(2000)])
    is_greedy = actions == model.policy.predict(model._last_obs[0])[0]
    assert is_greedy.mean() == pytest.approx(0.7 + 0.3 / 3, abs=0.01)
    assert abs(np.corrcoef(is_greedy[:, 0], is_greedy[:, 1])[0, 1]) < 0.08


def test_non_finite_loss_raises_before_updating_weights():
    model = build_filled_model()
    model.replay_buffer.rewards[:] = np.nan
    with pytest.raises(NumericalError, match="not finite"):
        model.train(1, BATCH_SIZE)
    assert model.policy.weights.vector.isfinite().all()


def test_same_seed_gives_identical_files(tmp_path):
    runs = [rlkit.train("lake-dqn", steps=5000, out=tmp_path / n, progress=False).run for n in "ab"]
    for name in "checkpoints/last.safetensors", "episodes.csv":
        assert (runs[0] / name).read_bytes() == (runs[1] / name).read_bytes()


def test_learns_all_shortest_warehouse_routes(tmp_path):
    policy = rlkit.load(rlkit.train("warehouse-dqn", out=tmp_path, progress=False))
    distances = np.array([3, 2, 1, 2, 6, 3, 0, 1, 5, 4, 3, 2])
    values = policy.q_values(np.arange(12)).max(1)
    np.testing.assert_allclose(values[distances > 0], -distances[distances > 0], atol=0.35)
    for zone, distance in zip("ABCDEFHIJKL", distances[distances > 0], strict=True):
        result = rlkit.evaluate(tmp_path, episodes=1, overrides={"env.start": zone}, progress=False)
        assert (result.success_rate, result.mean_length) == (1, distance)


@pytest.mark.parametrize(("recipe", "min_return"), [("cartpole-dqn", 475), ("lake-dqn", 1)])
@pytest.mark.long
def test_recipe_reaches_solved_return(recipe, min_return, tmp_path):
    result = rlkit.train(recipe, out=tmp_path, progress=False)
    assert result.evaluation.mean_return >= min_return
    assert rlkit.evaluate(result, progress=False) == result.evaluation
