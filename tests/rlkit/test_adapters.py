"""Contract tests for every registered environment and its adapters."""

import pickle
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common import env_checker
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import rlkit
from rlkit.registry import DEFAULT_STEP_LIMIT, SHORT_NAMES, make_batched

for_each_env = pytest.mark.parametrize("env_id", SHORT_NAMES.values())


def sample_actions(space, steps, num_envs):
    space.seed(0)
    return np.array([[space.sample() for _ in range(num_envs)] for _ in range(steps)])


@for_each_env
@pytest.mark.filterwarnings("error::UserWarning")
def test_gymnasium_and_sb3_checkers_pass(env_id):
    check_env(gym.make(env_id, render_mode="rgb_array").unwrapped)
    env_checker.check_env(gym.make(env_id))


def test_checker_passes_with_variable_ship_count():
    env = gym.make("rlkit/ShipEncounter-v0", max_targets=3).unwrapped
    check_env(env, skip_render_check=True)
    infos = [env.reset(seed=seed)[1] for seed in range(12)]
    assert {info["ship_count"] for info in infos} == {2, 3, 4}
    for info in infos:
        assert info["ships"].any(1).tolist() == [row < info["ship_count"] for row in range(4)]


def test_step_limit_of_minus_one_disables_truncation():
    # Moving left keeps the agent on the lake's start cell, so only a step limit ends the episode.
    env_id = SHORT_NAMES["lake"]
    limit = gym.spec(env_id).max_episode_steps

    def find_truncation_steps(**kwargs):
        envs = gym.make_vec(env_id, 2, is_slippery=False, **kwargs)
        envs.reset(seed=0)
        return [step for step in range(1, limit + 2) if envs.step([0, 0])[3].any()]

    assert find_truncation_steps() == [limit]
    assert find_truncation_steps(max_episode_steps=-1) == []
    env = make_batched(env_id, 1, is_slippery=False, max_episode_steps=-1)
    env.reset(env.all_ids)
    assert not any(env.step([0], env.all_ids).truncated[0] for _ in range(DEFAULT_STEP_LIMIT + 1))
    assert env.elapsed_steps[0] == DEFAULT_STEP_LIMIT + 1
    with pytest.raises(rlkit.InputError, match="max_episode_steps = 0"):
        gym.make_vec(env_id, 2, max_episode_steps=0)


@for_each_env
def test_reset_mask_matches_sync_vector_env(env_id):
    def run_steps(mode):
        envs = gym.make_vec(env_id, 3, vectorization_mode=mode, max_episode_steps=4)
        outputs = [envs.reset(seed=5)[0]]
        for step, actions in enumerate(sample_actions(envs.single_action_space, 12, 3)):
            observations, *rest, _ = envs.step(actions)
            outputs.append([observations.copy(), *rest])
            # As Gymnasium's observation wrappers do.
            observations[:] = 0
            # At step 3, the environments that were not reset reach the step limit.
            if step in (1, 3, 7):
                mask = np.array([step == 7, True, False])
                seed = {1: 20, 3: None, 7: [7, None, 9]}[step]
                observations, info = envs.reset(seed=seed, options={"reset_mask": mask})
                masked_info = {name: rows[mask] for name, rows in info.items()}
                outputs.append(
                    [observations, masked_info, [info[n] for n in sorted(info) if n[0] == "_"]]
                )
        return outputs

    np.testing.assert_equal(run_steps(None), run_steps("sync"))


VARIED_CRANE = {"rope_length": (6, 20), "load_mass": (500, 2000), "rope_segments": 4}


@pytest.mark.parametrize("duplicate", [deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize(
    ("env_id", "settings", "num_envs"),
    [
        *[(env_id, {}, num_envs) for env_id in SHORT_NAMES.values() for num_envs in (None, 3)],
        ("rlkit/GantryCrane-v0", VARIED_CRANE | {"hoist": (-2, 2), "wind_speed": 5}, None),
        ("rlkit/SlewingCrane-v0", VARIED_CRANE | {"command_delay": 0.2, "threads": 2}, 130),
        ("rlkit/ShipEncounter-v0", {"max_targets": 3}, None),
    ],
)
def test_cloned_env_continues_identically(env_id, settings, num_envs, duplicate):
    make = partial(gym.make_vec, num_envs=num_envs) if num_envs else gym.make
    # Copying before the first reset must work too.
    env = duplicate(make(env_id, max_episode_steps=12, **settings))
    actions = sample_actions(env.action_space, 25, 1)[:, 0]

    def run_steps(env, actions):
        steps = []
        for action in actions:
            steps.append(env.step(action))
            if not num_envs and any(steps[-1][2:4]):
                steps.append(env.reset())
        return steps

    env.reset(seed=3)
    run_steps(env, actions[:5])
    clone = duplicate(env)
    expected = run_steps(env, actions[5:])
    env.close()
    np.testing.assert_equal(run_steps(clone, actions[5:]), expected)


@for_each_env
def test_vector_env_matches_sync_vector_env(env_id):
    batched, reference = (
        gym.make_vec(env_id, 3, vectorization_mode=mode, max_episode_steps=20)
        for mode in (None, "sync")
    )
    assert type(batched).__name__ == "BatchedVectorEnv"
    np.testing.assert_array_equal(batched.reset(seed=5)[0], reference.reset(seed=5)[0])
    episode_count = 0
    for actions in sample_actions(batched.single_action_space, 70, 3):
        (*actual, info), (*expected, expected_info) = batched.step(actions), reference.step(actions)
        for actual_value, expected_value in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(actual_value, expected_value)
        for name in expected_info.keys() - {"_is_success"}:
            np.testing.assert_array_equal(info[name], expected_info[name])
        episode_count += (actual[2] | actual[3]).sum()
    assert episode_count >= 9


@for_each_env
@pytest.mark.parametrize("limit", [20, 1000])
def test_sb3_env_matches_dummy_vec_env(env_id, limit):
    batched = rlkit.make_sb3_env(env_id, 3, max_episode_steps=limit)
    reference = DummyVecEnv(
        [lambda: sb3.common.monitor.Monitor(gym.make(env_id, max_episode_steps=limit))] * 3
    )
    for venv in batched, reference:
        venv.seed(5)
    np.testing.assert_array_equal(batched.reset(), reference.reset())
    timeouts = set()
    # For the crane, commands are repeated, so that long episodes end in failure.
    repeat_count = 300 if isinstance(batched.action_space, gym.spaces.Box) else 1
    for actions in sample_actions(batched.action_space, 600 // repeat_count, 3).repeat(
        repeat_count, axis=0
    ):
        (*actual, infos), (*expected, expected_infos) = (
            batched.step(actions),
            reference.step(actions),
        )
        for actual_value, expected_value in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(actual_value, expected_value)
        for index in np.flatnonzero(actual[2]):
            actual_value, expected_value = infos[index], expected_infos[index]
            for name in "terminal_observation", "TimeLimit.truncated", "is_success":
                np.testing.assert_array_equal(actual_value[name], expected_value[name])
            assert actual_value["episode"]["l"] == expected_value["episode"]["l"]
            assert actual_value["episode"]["r"] == pytest.approx(
                expected_value["episode"]["r"], abs=1e-5
            )
            timeouts.add(actual_value["TimeLimit.truncated"])
    assert (limit == 20) in timeouts


@for_each_env
@pytest.mark.parametrize(("num_envs", "threads"), [(1, 1), (5, 2), (600, 1)])
def test_episode_depends_only_on_seed_and_actions(env_id, num_envs, threads):
    fresh, used = make_batched(env_id, 1), make_batched(env_id, num_envs, threads=threads)
    used.reset(used.all_ids, range(num_envs))
    for actions in sample_actions(used.action_space, 5, num_envs):
        used.step(actions, used.all_ids)
    last = used.all_ids[-1:]
    np.testing.assert_array_equal(fresh.reset(fresh.all_ids, [9]), used.reset(last, [9]))
    for actions in sample_actions(used.action_space, 50, 1):
        np.testing.assert_equal(fresh.step(actions, fresh.all_ids), used.step(actions, last))


@for_each_env
def test_returned_arrays_are_not_overwritten(env_id):
    env = gym.make(env_id)
    env.reset(seed=0)
    observation, *_, info = env.step(env.action_space.sample())
    saved = observation.copy(), {name: np.copy(value) for name, value in info.items()}
    env.step(env.action_space.sample())
    env.reset()
    np.testing.assert_equal((observation, info), saved)


@for_each_env
@pytest.mark.filterwarnings("error::UserWarning")
def test_sb3_ppo_trains_on_sb3_env(env_id):
    venv = VecNormalize(rlkit.make_sb3_env(env_id, 8, max_episode_steps=30), norm_obs=False)
    model = sb3.PPO("MlpPolicy", venv, n_steps=32, n_epochs=2, seed=0)
    before = model.policy.parameters_to_vector()
    model.learn(512)
    assert not np.allclose(before, model.policy.parameters_to_vector())
    assert len(model.ep_success_buffer) == len(model.ep_info_buffer) >= 16
    _, lengths = evaluate_policy(model, venv, 8, return_episode_rewards=True)
    assert len(lengths) == 8
    assert max(lengths) <= 30


def test_sb3_env_forwards_reset_options():
    venv = rlkit.make_sb3_env("crane", 2)
    venv.set_options([{"sway_deg": 3}, {"sway_deg": 6}])
    np.testing.assert_allclose(venv.reset()[:, -1] * 15, [3, 6], rtol=1e-5)


def test_gymnasium_batch_matches_gymnasium_seeding():
    batch = make_batched("Pendulum-v1", 2, g=5.0)
    expected = [gym.make("Pendulum-v1").reset(seed=seed)[0] for seed in (7, 8)]
    np.testing.assert_array_equal(batch.reset(batch.all_ids, [7, 8]), expected)
    assert not np.array_equal(batch.reset(batch.all_ids), expected)


def test_invalid_vector_calls_raise_input_error():
    with pytest.raises(rlkit.InputError, match="num_envs = 10000000"):
        gym.make_vec("rlkit/GantryCrane-v0", num_envs=10_000_000)
    envs = gym.make_vec("rlkit/GantryCrane-v0", num_envs=4)
    with pytest.raises(rlkit.InputError, match="reset"):
        envs.step(np.zeros((4, 2)))
    with pytest.raises(rlkit.InputError, match="every environment once"):
        envs.reset(options={"reset_mask": np.arange(4) < 2})
    envs.reset()
    with pytest.raises(rlkit.InputError, match="reset_mask should be 4 bools"):
        envs.reset(options={"reset_mask": np.arange(4)})
    with pytest.raises(rlkit.InputError, match=r"shape \(3, 2\)"):
        envs.step(np.zeros((3, 2)))
    with pytest.raises(rlkit.InputError, match="2 seeds for 4"):
        envs.reset(seed=[1, 2])
