"""Training on a Gymnasium `VectorEnv`, in each autoreset mode."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest

import rlkit
from rlkit.adapters.from_gymnasium.sync import GymnasiumBatchedEnv
from rlkit.adapters.from_gymnasium.vector.env import VectorEnvAdapter
from rlkit.adapters.to_sb3 import BatchedVecEnv
from rlkit.errors import InputError
from rlkit.registry import make_batched
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runs.results import Run
from tests.support.runs import assert_same_run, train_until_paused

MODULE = "tests.support.vectors"
MODES = "NextStep", "SameStep", "Disabled"
PPO = {"num_envs": 8, "n_steps": 16, "batch_size": 64, "n_epochs": 1, "net_arch": [8]}


def make_config(name, **settings):
    return {"id": f"{MODULE}:{name}", **settings}


def make_recipe(env, agent=PPO):
    return {"steps": 512, "eval_episodes": 2, "env": env, "agent": agent}


def open_vec_env(config, num_envs=6):
    env_id, settings = config["id"], {k: v for k, v in config.items() if k != "id"}
    flags = {"exact": True, "vectorized": True, "supports_reset_steps": True}
    env = BatchedVecEnv(make_batched(env_id, num_envs, **flags, **settings))
    env.seed(1)
    return closing(env)


def test_cartpole_vector_transitions_match_single_env():
    with closing(load_recipe("cartpole-ppo", {"agent.num_envs": 8}).make_training_env()) as core:
        assert isinstance(core, VectorEnvAdapter)
        env, single_env = BatchedVecEnv(core), gym.make("CartPole-v1").unwrapped
        env.seed(0)
        observations, rng, lengths = env.reset(), np.random.default_rng(0), np.zeros(8)
        previous_dones, episode_count = np.zeros(8, bool), 0
        for _ in range(100):
            actions = rng.integers(2, size=8)
            next_observations, rewards, dones, infos = env.step(actions)
            assert (env.valid_mask is None) == (not previous_dones.any())
            lengths += ~previous_dones
            for index in np.flatnonzero(previous_dones):
                assert (env.valid_mask[index], rewards[index], dones[index]) == (False, 0, False)
                assert abs(next_observations[index]).max() <= 0.05
                assert infos[index]["is_reset_step"]
            for index in np.flatnonzero(~previous_dones):
                single_env.reset()
                single_env.state = observations[index].astype(float)
                expected, reward, terminated, *_ = single_env.step(actions[index])
                np.testing.assert_allclose(next_observations[index], expected, atol=1e-5)
                assert (rewards[index], dones[index]) == (reward, terminated)
                if terminated:
                    assert infos[index]["episode"]["l"] == lengths[index]
                    lengths[index], episode_count = 0, episode_count + 1
            observations, previous_dones = next_observations, dones
    assert episode_count > 20


@pytest.mark.parametrize("limit", [1, 5])
def test_reset_steps_do_not_count_toward_step_limit(limit):
    lengths = []
    with open_vec_env({"id": "CartPole-v1", "max_episode_steps": limit}, 8) as env:
        env.reset()
        for step_index in range(3 * (limit + 1)):
            infos = env.step(np.full(8, step_index % 2))[3]
            lengths += [info["episode"]["l"] for info in infos if "episode" in info]
    assert lengths == [limit] * 24


@pytest.mark.parametrize(
    "overrides",
    [
        {"vectorized": False},
        {"agent.num_envs": 7},
        {"env.wrappers": ["gymnasium.wrappers:TimeAwareObservation"]},
    ],
)
def test_single_envs_are_used_if_disabled_small_or_wrapped(overrides):
    with closing(load_recipe("cartpole-ppo", overrides).make_training_env()) as env:
        assert isinstance(env, GymnasiumBatchedEnv)


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize(
    "config",
    [
        *map(make_config, ["Countdown", "UndeclaredMode", "GlobalRngCountdown"]),
        *(make_config("make_sync_vector", mode=mode) for mode in MODES),
    ],
    ids=str,
)
def test_unmasked_steps_are_real_transitions(config, limit, capsys):
    with open_vec_env(config | {"max_episode_steps": limit}) as env:
        # None of these vectors has a `max_episode_steps` parameter.
        uses_vector = limit is None or config.get("mode") == "Disabled"
        assert isinstance(env.core, VectorEnvAdapter) == uses_vector
        assert ("vectors of one" in capsys.readouterr().err) != uses_vector
        observations, lengths, expected_lengths = env.reset(), np.zeros(6), set()
        for step_index in range(40):
            if (masks := env.action_masks()) is not None:
                is_final = observations[:, 0] == 0
                assert (masks[:, 0] == (observations[:, 0] % 2 == 1) | is_final).all()
            action = step_index % 2
            next_observations, rewards, dones, infos = env.step(np.full(6, action))
            valid = np.ones(6, bool) if env.valid_mask is None else env.valid_mask
            np.testing.assert_allclose(rewards, valid * (1 + action / 10))
            lengths += valid
            for index in np.flatnonzero(valid):
                info = infos[index]
                remaining = info.get("terminal_observation", next_observations[index])[0]
                assert remaining == observations[index, 0] - 1
                assert dones[index] == (remaining == 0 or lengths[index] == limit)
                if dones[index]:
                    assert (info["is_success"], info["episode"]["l"]) == (action, lengths[index])
                    assert {each["last_action"] for each in env.ended.episodes.infos} == {action}
                    assert info["TimeLimit.truncated"] == (remaining > 0)
                    expected_lengths.add(lengths[index] + remaining)
                    lengths[index] = 0
            observations = next_observations
    assert expected_lengths == {2, 3, 4, 5}


@pytest.mark.parametrize(
    ("agent", "uses_vector"),
    [
        (PPO, True),
        ({"algorithm": "dqn", "num_envs": 8, "net_arch": [8], "buffer_size": 512}, True),
        ({"algorithm": "stable_baselines3:A2C", "num_envs": 8}, False),
    ],
    ids=["ppo", "dqn", "a2c"],
)
def test_autoreset_keeps_state_of_other_envs(agent, uses_vector, tmp_path, capsys):
    rlkit.train(make_recipe(make_config("SetVector"), agent), out=tmp_path)
    assert ("cannot mask the reset step" in capsys.readouterr().err) != uses_vector
    returns = Run(tmp_path).episodes["return"]
    assert (len(returns) > 80, set(returns)) == (True, {1})


@pytest.mark.parametrize("kwargs", [*({"mode": mode} for mode in MODES), {"list_infos": True}])
def test_vector_episode_statistics_are_reported(kwargs, tmp_path):
    recipe = make_recipe(make_config("make_recorded_vector", **kwargs))
    evaluation = rlkit.train(recipe, out=tmp_path, progress=False).evaluation
    episodes = Run(tmp_path).episodes
    assert set(episodes["length"]) == {2, 3, 4, 5}
    np.testing.assert_array_equal(episodes["return"], episodes["length"])
    assert evaluation.mean_return == evaluation.mean_length


@pytest.mark.parametrize(
    "config",
    [
        {"id": "CartPole-v1", "max_episode_steps": 15},
        *map(
            make_config, ["SetVector", "GlobalRngCountdown", "OpaqueCountdown", "make_async_vector"]
        ),
        make_config("make_recorded_vector", mode="NextStep"),
        *(make_config("make_sync_vector", mode=mode) for mode in MODES[1:]),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_vector_run_resumes_exactly(config, tmp_path):
    recipe = make_recipe(config)
    uninterrupted = rlkit.train(recipe, out=tmp_path / "a", progress=False).run
    paused = train_until_paused(200, recipe, {}, tmp_path / "b")
    rlkit.resume(paused, trust=True)
    assert_same_run(uninterrupted, paused)


def test_vector_only_task_is_learned_and_evaluated_on_seeded_episodes(tmp_path):
    gym.register("test/VectorOnly-v0", vector_entry_point=f"{MODULE}:Countdown")
    recipe = make_recipe({"id": "test/VectorOnly-v0"}, PPO | {"learning_rate": 0.01})
    overrides = {"steps": 4096, "eval_episodes": 20}
    evaluation = rlkit.train(recipe, out=tmp_path, overrides=overrides, progress=False).evaluation
    assert evaluation.mean_return == pytest.approx(1.1 * evaluation.mean_length)
    assert rlkit.evaluate(tmp_path, episodes=20, progress=False) == evaluation


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (make_config("make_normalized_vector"), "NormalizeObservation"),
        (make_config("UndeclaredSameStep"), r"Declare its mode in metadata\['autoreset_mode'\]"),
        (make_config("IgnoresStepLimit", max_episode_steps=3), "at max_episode_steps=3"),
    ],
    ids=["normalizer", "undeclared", "step_limit"],
)
def test_vector_that_breaks_contract_is_rejected(config, message, tmp_path):
    with pytest.raises(InputError, match=message):
        rlkit.train(make_recipe(config), out=tmp_path, progress=False)
