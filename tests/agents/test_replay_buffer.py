"""The replay buffer, its checkpoint state, and the collector's masking of reset steps."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from safetensors.numpy import load_file
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import VecNormalize

from rlkit.agents.off_policy.replay_buffer import ReplayBuffer
from rlkit.agents.off_policy.replay_state import describe_replay_state
from rlkit.runner.loop.setup import set_up_training
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runs.directory import RunDirectory, read_checkpoint
from tests.support.noise import BOX, make_sb3_noise_env
from tests.support.sb3_runs import ContinuousCountdown, DiscreteCountdown, train_learner

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
NUM_ENVS, CAPACITY = 4, 80
COLUMNS = "observations", "next_observations", "actions", "rewards", "dones", "timeouts"


def fill_buffer(buffer, step_count, done_probability=0.1):
    rng, shape = np.random.default_rng(0), (buffer.n_envs, *buffer.obs_shape)
    observations = rng.random(shape, np.float32)
    for _ in range(step_count):
        next_observations = rng.random(shape, np.float32)
        dones, timeouts = rng.random((2, buffer.n_envs)) < [[done_probability], [0.5]]
        infos = [{"TimeLimit.truncated": timeout} for timeout in dones & timeouts]
        actions, rewards = rng.random((buffer.n_envs, 3)), rng.normal(size=buffer.n_envs)
        buffer.add(observations, next_observations, actions, rewards, dones, infos)
        observations = np.where(dones[:, None], -next_observations, next_observations)
    return buffer


def make_buffer(cls=ReplayBuffer, observation_size=5, capacity=CAPACITY, **kwargs):
    return cls(capacity, spaces.Box(-1, 1, (observation_size,)), BOX, "cpu", NUM_ENVS, **kwargs)


@pytest.mark.parametrize("step_count", [13, 33])
@pytest.mark.parametrize("n_steps", [1, 4])
def test_normalized_n_step_samples_match_sb3(n_steps, step_count):
    normalizer = VecNormalize(make_sb3_noise_env(BOX), clip_obs=1.5, clip_reward=1.2)
    normalizer.obs_rms.mean[:], normalizer.obs_rms.var[:], normalizer.ret_rms.var = 0.3, 0.1, 0.5
    reference = make_buffer(buffers.NStepReplayBuffer, n_steps=n_steps, gamma=0.9)
    np.random.seed(0)  # noqa: NPY002
    expected = fill_buffer(reference, step_count).sample(300, normalizer)
    buffer = fill_buffer(make_buffer(), step_count)
    np.random.seed(0)  # noqa: NPY002
    batch = buffer.get_batch(buffer.sample_indices(300), n_steps, 0.9, normalizer)

    assert 0 < expected.dones.sum() < 300
    for name in "observations", "actions", "next_observations":
        np.testing.assert_array_equal(getattr(batch, name), getattr(expected, name).numpy())
    np.testing.assert_allclose(batch.returns, expected.rewards[:, 0].numpy(), atol=1e-6)
    discounts = (1 - expected.dones) * expected.discounts
    np.testing.assert_allclose(batch.discounts, discounts[:, 0].numpy(), atol=1e-6)


def test_sample_returns_sb3_samples():
    samples = []
    for cls in ReplayBuffer, buffers.ReplayBuffer:
        np.random.seed(0)  # noqa: NPY002
        samples.append(fill_buffer(make_buffer(cls), 33).sample(100))
    for actual, expected in zip(*samples, strict=True):
        assert actual is expected or actual.equal(expected)


@pytest.mark.parametrize("cls", [ReplayBuffer, buffers.ReplayBuffer])
@pytest.mark.parametrize("done_probability", [0.05, 1])
@pytest.mark.parametrize("step_count", [0, 13, 19, 20, 33])
def test_state_round_trip(cls, done_probability, step_count):
    source, restored = fill_buffer(make_buffer(cls), step_count, done_probability), make_buffer(cls)
    describe_replay_state(restored).put(describe_replay_state(source).get())
    assert (restored.pos, restored.full) == (step_count % 20, step_count >= 20)
    for name in COLUMNS:
        np.testing.assert_array_equal(getattr(restored, name), getattr(source, name))


@pytest.mark.parametrize("cls", [ReplayBuffer, buffers.ReplayBuffer])
@pytest.mark.parametrize("done_probability", [0.2, 1])
def test_saving_and_restoring_allocate_at_most_a_quarter(cls, done_probability):
    source, restored = (make_buffer(cls, 4096, 1024) for _ in range(2))
    fill_buffer(source, 300, done_probability)
    tracemalloc.start()
    try:
        describe_replay_state(restored).put(describe_replay_state(source).get())
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes <= 2 * source.observations.nbytes / 4
    np.testing.assert_array_equal(restored.next_observations, source.next_observations)


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "td3"])
def test_reset_steps_are_never_sampled(algorithm):
    env = DiscreteCountdown if algorithm == "dqn" else ContinuousCountdown
    agent = {"algorithm": algorithm, "num_envs": 4, "buffer_size": 60, "net_arch": [4]}
    agent |= {"learning_starts": 180, "batch_size": 4}
    learner = train_learner({"env": {"id": env}, "agent": agent}, 200)
    buffer = learner.model.replay_buffer
    assert learner.steps == 200
    assert (buffer.rewards == 0).any()
    batch = buffer.get_batch(buffer.sample_indices(2000), 3, 1.0)
    # The observation is the number of steps left, and each real step's reward is 1.
    steps_left, next_steps_left = batch.observations[:, 0], batch.next_observations[:, 0]
    assert set(steps_left) == {1, 2, 3, 4, 5}
    np.testing.assert_array_equal(batch.returns, steps_left - next_steps_left)
    np.testing.assert_array_equal(batch.discounts == 0, next_steps_left == 0)


def test_position_of_only_reset_steps_is_not_stored():
    buffer, flags = fill_buffer(make_buffer(capacity=NUM_ENVS), 1), np.zeros(NUM_ENVS, bool)
    observations, expected_rewards = np.zeros((NUM_ENVS, 5)), buffer.rewards.copy()
    buffer.add_step(observations, observations, observations[:, :3], flags, flags, flags, flags)
    np.testing.assert_array_equal(buffer.rewards, expected_rewards)
    assert set(buffer.sample_indices(100)) == set(range(NUM_ENVS))


def test_reset_steps_are_excluded_from_reward_statistics():
    agent = {"algorithm": "sac", "num_envs": 4, "gamma": 0, "normalize_rewards": True}
    agent |= {"learning_starts": 200, "buffer_size": 200, "net_arch": [4]}
    model = train_learner({"env": {"id": ContinuousCountdown}, "agent": agent}, 200).model
    statistics = model.get_vec_normalize_env().ret_rms
    assert statistics.mean == pytest.approx(1, abs=1e-5)
    assert round(statistics.count) == model.replay_buffer.rewards.sum() < 180


def test_load_replay_buffer_accepts_an_sb3_pickle(tmp_path):
    reference = sb3.TD3("MlpPolicy", "Pendulum-v1", buffer_size=50, policy_kwargs={"net_arch": [4]})
    reference.learn(30).save_replay_buffer(tmp_path / "buffer.pkl")
    agent = {"algorithm": "td3", "buffer_size": 50, "net_arch": [4], "learning_starts": 0}
    learner = train_learner({"env": {"id": "Pendulum-v1"}, "agent": agent}, 0)
    learner.model.load_replay_buffer(tmp_path / "buffer.pkl")
    learner.learn(5)
    buffer = learner.model.replay_buffer
    assert (buffer.size(), learner.model._n_updates) == (35, 5)
    np.testing.assert_array_equal(buffer.rewards[:30], reference.replay_buffer.rewards[:30])


def restore_model(path):
    run = RunDirectory.open(DATA_DIRECTORY / path)
    with set_up_training(load_recipe(run.read_recipe())) as setup:
        setup.learner.restore(read_checkpoint(run.last_path))
    return setup.learner.model, load_file(run.last_path)


@pytest.mark.parametrize("name", ["sac", "td3", "sac-her"])
def test_format_3_buffer_and_optimizer_are_restored(name):
    model, arrays = restore_model(f"format-3/{name}")
    assert isinstance(model.replay_buffer, ReplayBuffer) == (name != "sac-her")
    assert (model.replay_buffer.pos, model._n_updates) == (14, 32)
    for column in COLUMNS[2 if name == "sac-her" else 0 :]:
        expected = arrays[f"learner.replay.{column}"]
        np.testing.assert_array_equal(getattr(model.replay_buffer, column), expected)
    for network in "actor", "critic":
        for index, parameter in enumerate(getattr(model, network).parameters()):
            for key, value in getattr(model, network).optimizer.state[parameter].items():
                expected = arrays[f"learner.parts.{network}.optimizer.{index}.{key}"]
                np.testing.assert_array_equal(value.numpy(), expected)


@pytest.mark.parametrize("path", ["format-2/dqn", "format-3/dqn"])
def test_dqn_buffer_is_migrated(path):
    model, arrays = restore_model(path)
    buffer, num_envs = model.replay_buffer, model.n_envs
    old = {key.removeprefix("learner.replay."): array for key, array in arrays.items()}
    count = len(old["rewards"])
    assert buffer.size() * num_envs == count
    batch = buffer.get_batch(np.arange(count), 1, 1.0)
    np.testing.assert_array_equal(batch.observations, old["observations"])
    np.testing.assert_array_equal(batch.actions[:, 0], old["actions"])
    np.testing.assert_array_equal(batch.returns, old["rewards"])
    np.testing.assert_array_equal(batch.discounts, ~old["terminated"])
    is_last = old["dones"] | (
        np.arange(count) // num_envs == (old["added"] // num_envs - 1) % (count // num_envs)
    )
    np.testing.assert_array_equal(batch.next_observations[is_last], old["last_observations"])
    following = np.roll(old["observations"], -num_envs, 0)
    np.testing.assert_array_equal(batch.next_observations[~is_last], following[~is_last])
