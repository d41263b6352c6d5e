"""Training and evaluating on tensor environments. test_devices.py covers their transfers."""

import numpy as np
import pytest
import torch

import rlkit
from benchmarks.tensor_speed import JointTracking
from rlkit.errors import NumericalError
from rlkit.runner.loop.setup import set_up_training
from rlkit.runner.recipe.loading import load_recipe
from tests.support import tensor_envs
from tests.support.runs import read_logged_scalars, train_until_paused
from tests.support.tensor_envs import Counter, Reach, VectorCounter

SMALL = {"agent.num_envs": 4, "agent.n_steps": 8, "agent.batch_size": 16, "agent.n_epochs": 1}
SMALL |= {"agent.net_arch": [8], "steps": 64, "eval_episodes": 4, "device": "cpu"}
FINAL = {"env.id": Counter, "env.reports_final": True}
NEXT_STEP = {"env.id": VectorCounter, "env.mode": "NextStep"}
INTERFACES = {
    "rsl_rl": {"env.id": Counter},
    "rsl_rl with final_obs": FINAL,
    "rsl_rl 2": {"env.id": Counter, "env.form": "version 2"},
    "rsl_rl 1": {"env.id": Counter, "env.form": "version 1"},
    "same step": {"env.id": VectorCounter},
    "next step": NEXT_STEP,
}


def train(config, directory, **kwargs):
    return rlkit.train(SMALL | config, out=directory, progress=False, **kwargs)


def collect_rollouts(config, count=1):
    """Return the model and its rollouts. No update changes the weights between them."""
    with set_up_training(load_recipe(SMALL | config)) as setup, setup.learner.start_training(999):
        model = setup.learner.model
        return model, [model.rollout for _ in range(count) if setup.learner.collect(999)]


@pytest.mark.parametrize("name", INTERFACES)
def test_returns_lengths_and_flags_match_known_answers(name, tmp_path):
    result = train(INTERFACES[name], tmp_path)
    period = name == "next step"
    expected = sorted(
        (4 * step, length, length * (env_index + 1), length == 3)
        for env_index, length in enumerate([3, 5, 3, 5])
        for step in range(length, 17, length + period)
    )
    episodes = np.loadtxt(tmp_path / "episodes.csv", delimiter=",", skiprows=1, usecols=range(4))
    assert sorted(map(tuple, episodes.tolist())) == expected
    evaluation = result.evaluation
    assert (evaluation.mean_return, evaluation.mean_length) == ((3 + 10 + 9 + 20) / 4, 4)
    assert evaluation.timeout_rate == 0.5
    assert evaluation.success_rate == (None if "rsl_rl" in name else 0.5)
    if "rsl_rl" in name:
        scalars = read_logged_scalars(tmp_path)
        assert scalars["info/total"] == [(32, 10), (64, 10)]
        assert scalars["info/constant"][0] == (32, 7)
        assert scalars["info/steps"][0] == (32, (15 + 21) / 16)


@pytest.mark.parametrize("name", INTERFACES)
def test_time_outs_bootstrap_and_terminations_do_not(name):
    model, (rollout,) = collect_rollouts(INTERFACES[name])
    with torch.no_grad():
        last, final = model.policy.predict_values(torch.tensor([[4.0, 1], [5, 1]])).ravel().tolist()
    assert abs(last - final) > 1e-3
    has_final = name in ("rsl_rl with final_obs", "same step", "next step")
    np.testing.assert_allclose(rollout.next_values[4, 1::2], final if has_final else last, 1e-5)
    assert not rollout.next_values[2, ::2].any()
    assert np.array_equal(rollout.next_values[1], rollout.values[2])
    # The simulator overwrites its observations and the actions in place.
    assert [rows[1, 0] for rows in rollout.observations[:5]] == [0, 1, 2, 3, 4]
    assert rollout.actions.all()


@pytest.mark.parametrize("config", [FINAL, NEXT_STEP], ids=["same step", "next step"])
def test_hidden_state_restarts_with_each_episode(config):
    recurrent = {"agent.recurrent": True, "agent.n_steps": 5, "agent.sequence_length": 5}
    model, rollouts = collect_rollouts(config | recurrent | {"agent.batch_size": 10}, 3)
    values = np.concatenate([rollout.values for rollout in rollouts])[:, 1, 0]
    start = 5 + (config is NEXT_STEP)
    np.testing.assert_allclose(values[start : start + 5], values[:5], atol=1e-6)
    inputs = np.array([[step, 1] for step in range(6)], np.float32)
    with torch.no_grad():
        expected = model.network(inputs, model.policy.make_initial_hidden_state(1)).values
    np.testing.assert_allclose(rollouts[0].next_values[:, 1], expected[1:], atol=1e-6)


def test_gymnasium_wrapper_gives_same_rollout_as_numpy_vector():
    sizes = {"agent.num_envs": 8, "agent.n_steps": 32}
    (actual,), (expected,) = (
        collect_rollouts(sizes | {"env.id": env_id})[1]
        for env_id in (tensor_envs.TorchCartPole, "CartPole-v1")
    )
    assert not expected.valid_mask.all()
    for field in "observations", "rewards", "dones", "values", "next_values", "valid_mask":
        assert np.array_equal(getattr(actual, field), getattr(expected, field)), field


def test_reach_learns_resumes_evaluates_and_exports(tmp_path, capsys):
    run = train_until_paused(10_000, tensor_envs.REACH_RECIPE, {"device": "cpu"}, tmp_path / "run")
    result = rlkit.resume(run, trust=True)
    assert "the episodes in progress restart" in capsys.readouterr().err
    # Standing still scores -15.3.
    assert result.evaluation.mean_return > -3
    curve = read_logged_scalars(run)["rollout/ep_rew_mean"]
    assert curve[0][1] < -12 < -7 < curve[-1][1]
    assert rlkit.evaluate(run, episodes=50, trust=True) == result.evaluation
    assert rlkit.evaluate(run, episodes=50, seed=1, trust=True) != result.evaluation

    from stable_baselines3 import PPO

    exported = PPO.load(rlkit.export(run, tmp_path / "policy.zip"), device="cpu")
    assert (exported.predict(np.array([0.9, -0.9]), deterministic=True)[0] * [1, -1] < -0.5).all()


def test_runs_repeat_and_ignore_periodic_evaluation(tmp_path):
    state, config = torch.get_rng_state(), {"env.id": Reach, "env.max_episode_steps": 3}
    overrides = {}, {"eval_every": 32}, {"seed": 1}
    runs = [train(config | each, tmp_path / str(k)).run for k, each in enumerate(overrides)]
    first, evaluated, reseeded = ((run / "episodes.csv").read_text() for run in runs)
    assert first == evaluated != reseeded
    assert torch.equal(torch.get_rng_state(), state)


def test_evaluation_undoes_staggered_time_outs(tmp_path):
    result = train({"env.id": JointTracking, "agent.num_envs": 64, "steps": 1}, tmp_path)
    assert rlkit.Run(tmp_path).episodes["length"].max() <= 8
    assert result.evaluation.mean_length == JointTracking.max_episode_length


def test_observation_groups_form_a_dict():
    groups = {"env.fault": "groups", "env.observation_groups": ["terrain", "joints"]}
    model, (rollout,) = collect_rollouts({"env.id": tensor_envs.make_faulty_counter} | groups)
    assert list(model.policy.to_sb3_model().observation_space) == ["terrain", "joints/angles"]
    assert rollout.observations[2][1].tolist() == [-2, -1, 2, 1]


def test_callback_stops_training_and_keeps_finished_episodes(tmp_path):
    result = train({"env.id": Counter}, tmp_path, callbacks=lambda step, _: not step["dones"].any())
    assert (result.steps, rlkit.Run(tmp_path).episodes["return"].tolist()) == (12, [3, 9])


def test_nan_reward_names_the_environment(tmp_path):
    with pytest.raises(NumericalError, match="make_faulty_counter returned a NaN or infinite rew"):
        train({"env.id": tensor_envs.make_faulty_counter, "env.fault": "nan"}, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("make_faulty_counter env.fault=num_actions", "lacks num_actions"),
        ("make_faulty_counter env.fault=get_observations", "lacks get_observations"),
        ("make_faulty_counter env.fault=num_envs", "has num_envs=17; expected"),
        ("make_faulty_counter env.fault=groups", "env.observation_groups"),
        ("make_faulty_counter env.fault=numpy", "a ndarray as its observations"),
        ("make_faulty_counter env.fault=rewards", "shape (2, 16) as rewards"),
        ("make_faulty_counter env.fault='three items'", "expected (observations, rewards, dones"),
        ("Counter env.observation_groups=polcy", "Did you mean 'policy'"),
        ("Counter env.colour=1", "unexpected keyword argument 'colour'"),
        ("Counter env.max_episode_steps=4", "no max_episode_steps parameter"),
        ("Counter env.wrappers=gymnasium.wrappers:ClipAction", "takes no env.wrappers"),
        ("Counter agent.algorithm=sac", "'sac' cannot train on the tensor environment"),
        ("VectorCounter agent.algorithm=dqn", "'dqn' cannot train on the tensor environment"),
        ("VectorCounter env.mode=Disabled", "expected SAME_STEP or NEXT_STEP"),
        ("VectorCounter env.declares_mode=false", "metadata['autoreset_mode']"),
    ],
)
def test_unsupported_environment_exits_2_with_the_cause(arguments, expected, cli):
    name, assignment = arguments.split(" ", 1)
    env_id = f"env.id={tensor_envs.__name__}:{name}"
    status, _, message = cli("train", "cartpole-ppo", "--set", env_id, "--set", assignment)
    assert status == 2
    assert expected in message
