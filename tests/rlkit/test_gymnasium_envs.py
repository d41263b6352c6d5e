"""Third-party Gymnasium environments: training, evaluation, loading, resuming and export."""

import copy
import gc
import json
import random
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import BaseCallback

import rlkit
from rlkit.registry import make_batched
from rlkit.rng import fork_global_rng, seed_global_rng
from rlkit.runs.directory import RunDirectory, read_checkpoint
from rlkit.runs.results import Run
from rlkit.seeds import TRAINING_SEEDS_32BIT
from rlkit.spaces import get_discrete_ranges, iter_subspaces
from tests.support import ROOT, edge_case_envs
from tests.support.edge_case_envs import RECORDED_STEPS, Recording
from tests.support.runs import assert_same_run, train_until_paused

# Actions do not affect later rewards, so a low discount factor learns faster.
QUICK = {"steps": 6000, "eval_episodes": 20, "agent.gamma": 0.1}


def get_env_overrides(task):
    return {"env.id": f"tests.support.edge_case_envs:{task}"}


def train_task(task, out, recipe="cartpole-ppo", **overrides):
    return rlkit.train(
        recipe, out=out, overrides=QUICK | get_env_overrides(task) | overrides, progress=False
    )


def compute_mean_return(task, select_action, episodes=20):
    env, total = getattr(edge_case_envs, task)(), 0.0
    for seed in range(episodes):
        (observation, info), done = env.reset(seed=seed), False
        while not done:
            observation, reward, done, _, info = env.step(select_action(observation, info))
            total += np.sum(reward)
    return total / episodes


PPO_AND_DQN_TASKS = "ColorImage", "SeedsNumPy", "MixedRewards", "SmallIntegers", "Shifted", "Masked"
CASES = [
    (task, recipe) for task in PPO_AND_DQN_TASKS for recipe in ("cartpole-ppo", "cartpole-dqn")
]
CASES += [("Grid", "cartpole-ppo"), ("Gray", "cartpole-ppo"), ("MaskedStates", "lake-q")]


@pytest.mark.parametrize(("task", "recipe"), CASES)
def test_trained_policy_is_optimal_in_training_loading_and_resume(task, recipe, tmp_path):
    overrides = {"agent.epsilon": 0.2} if recipe == "lake-q" else {}
    # The CNN is tested separately.
    overrides |= {"agent.features": "flat", "agent.net_arch": [16]} if task == "Gray" else {}
    result = train_task(task, tmp_path, recipe, **overrides)
    assert result.evaluation.mean_return == 5
    assert Run(result.run).episodes["return"].max() == 5
    policy = rlkit.load(result)

    def select_action(observation, info):
        return policy.predict(observation, None, None, True, info.get("action_mask"))[0]

    assert compute_mean_return(task, select_action) == 5
    longer = rlkit.resume(result, steps=7000, overrides=get_env_overrides(task), progress=False)
    assert rlkit.evaluate(longer, episodes=20, overrides=get_env_overrides(task)).mean_return == 5


@pytest.mark.parametrize(
    ("task", "steps", "min_return"),
    [("Thermostat", 50_000, 4.5), ("IntegerActions", 50_000, 5), ("Unbounded", 15_000, 4.5)],
)
@pytest.mark.long
def test_box_actions_are_learned_and_match_sb3_export(task, steps, min_return, tmp_path):
    overrides = get_env_overrides(task) | {"steps": steps, "eval_episodes": 20}
    if task != "Thermostat":
        overrides["agent.gamma"] = 0.1
    result = rlkit.train("cartpole-ppo", out=tmp_path / "run", overrides=overrides, progress=False)
    assert result.evaluation.mean_return >= min_return
    sb3_model = sb3.PPO.load(rlkit.export(result, tmp_path / "model.zip"))
    score = compute_mean_return(
        task, lambda observation, _: sb3_model.predict(observation, deterministic=True)[0]
    )
    assert score == pytest.approx(result.evaluation.mean_return, abs=1e-4)


def test_initial_actions_are_centered_and_scaled_to_box(tmp_path):
    run = train_task(
        "Thermostat", tmp_path, steps=1, **{"agent.learning_rate": 1e-9, "agent.log_std_init": -2}
    )
    actions = rlkit.load(run).predict(np.zeros((5000, 1)))[0]
    assert (actions.mean(), actions.std()) == pytest.approx((22, 4 * np.exp(-2)), abs=0.03)


def test_dqn_applies_action_masks_method_to_actions_and_targets(tmp_path):
    result = train_task("MaskedByMethod", tmp_path / "run", "cartpole-dqn", **{"agent.n_steps": 1})
    assert Run(result.run).episodes["return"].max() == result.evaluation.mean_return == 5
    run = RunDirectory(result.run)
    stored = read_checkpoint(run.last_path)
    # The masked action's bias, in both networks.
    for name in "policy.layers.2.bias", "learner.target.layers.2.bias":
        stored.arrays[name][-1] = 500
    run.save_checkpoint(stored)
    rlkit.resume(
        result, steps=12_000, overrides=get_env_overrides("MaskedByMethod"), progress=False
    )
    values = rlkit.load(result).q_values(np.array([[0], [1]], np.float32))
    assert values[:, :2].max() == pytest.approx(1.1, abs=0.1)
    with pytest.warns(UserWarning, match="action_masks"):
        assert rlkit.load(result).predict([0])[0] == 2
    with pytest.raises(rlkit.InputError, match="Stock SB3 has no action masks"):
        rlkit.export(result, tmp_path / "model.zip")


@pytest.mark.parametrize("recipe", ["warehouse-dqn", "cartpole-ppo"])
def test_warehouse_agent_takes_no_masked_action(recipe, tmp_path, monkeypatch):
    from rlkit.envs.warehouse.env import Warehouse

    advance, masked_actions = Warehouse._advance, []

    def spy(env, actions, ids):
        masked_actions.extend(env.action_mask(ids)[np.arange(len(ids)), actions] == 0)
        return advance(env, actions, ids)

    monkeypatch.setattr(Warehouse, "_advance", spy)
    overrides = {"env.id": "warehouse", "steps": 2000, "eval_episodes": 3}
    policy = rlkit.load(rlkit.train(recipe, out=tmp_path, overrides=overrides, progress=False))
    assert len(masked_actions) > 2000
    assert not any(masked_actions)
    # Zone A has one exit, and the policy has stored each state's mask.
    assert not policy.predict(np.zeros(50, int))[0].any()


def get_global_rng_states():
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()  # noqa: NPY002


@pytest.mark.parametrize(
    ("task", "recipe"),
    [
        ("AllGenerators", "cartpole-ppo"),
        ("GlobalRandom", "cartpole-dqn"),
        ("LateRandom", "cartpole-ppo"),
        ("Growing", "cartpole-ppo"),
        ("GrowingBatch", "cartpole-ppo"),
        ("Masked", "cartpole-dqn"),
    ],
)
def test_global_rng_and_persistent_state_resume_exactly(task, recipe, tmp_path, capsys):
    overrides = QUICK | get_env_overrides(task) | {"steps": 5000, "eval_episodes": 3}
    before = get_global_rng_states()
    uninterrupted = rlkit.train(
        recipe, out=tmp_path / "uninterrupted", overrides=overrides, progress=False
    )
    np.testing.assert_equal(get_global_rng_states(), before)
    random.random(), np.random.random(), torch.rand(1)  # noqa: NPY002
    paused = train_until_paused(3500, recipe, overrides, tmp_path / "paused")
    assert_same_run(uninterrupted.run, rlkit.resume(paused, overrides=get_env_overrides(task)).run)
    assert "none has to restart" in capsys.readouterr().err


def test_freeing_an_unclosed_env_leaves_global_rng_unchanged():
    with fork_global_rng(0):
        env = make_batched("CartPole-v1", 1, exact=True)
        seed_global_rng(1)
        expected = get_global_rng_states()
        del env
        gc.collect()
        np.testing.assert_equal(get_global_rng_states(), expected)


def test_envs_have_independent_global_rng(tmp_path):
    returns = Run(train_task("GlobalRandom", tmp_path, steps=1024).run).episodes["return"]
    assert returns.mean() == pytest.approx(2.5, abs=0.3)
    assert returns.std() == pytest.approx(1.25**0.5, abs=0.2)


def test_training_seeds_fit_32_bits_and_are_rejected_for_evaluation(cli, monkeypatch, tmp_path):
    seeds, reset = [], edge_case_envs.Cue.reset

    def spy(env, *, seed=None, options=None):
        seeds.extend([] if seed is None else [seed])
        return reset(env, seed=seed)

    monkeypatch.setattr(edge_case_envs.Cue, "reset", spy)
    run = train_task("Cue", tmp_path / "run", steps=1).run
    assert all(seed in TRAINING_SEEDS_32BIT for seed in seeds[:16])
    status, _, stderr = cli(
        "eval", run, "--set", "env.id=tests.support.edge_case_envs:Cue", "--seed", seeds[0]
    )
    assert (status, "reserved for training" in stderr) == (2, True)


def test_normalization_wrappers_are_rejected_and_recorded_return_is_reported(cli, tmp_path):
    flag = "--set=env.id=tests.support.edge_case_envs:make_normalized_pendulum"
    status, _, message = cli("train", "pendulum-ppo", flag)
    assert status == 2
    assert "agent.normalize_observations and agent.normalize_rewards" in message
    result = train_task("make_scaled_reward_env", tmp_path / "uninterrupted")
    assert result.evaluation.mean_return == Run(result.run).episodes["return"].max() == 5
    truncated = get_env_overrides("make_scaled_reward_env") | {"env.max_episode_steps": 3}
    assert rlkit.evaluate(result, episodes=4, overrides=truncated).mean_return == 3


def test_sys_exit_in_env_raises_runtime_error(tmp_path):
    with pytest.raises(RuntimeError, match="Exiting called sys"):
        train_task("Exiting", tmp_path)


@pytest.mark.parametrize("task", ["make_wrapped_crane", "CraneSubclass"])
def test_wrapped_or_subclassed_task_inherits_training_settings(task, tmp_path):
    overrides = get_env_overrides(task) | {"steps": 1, "eval_episodes": 1}
    recipe = Run(
        rlkit.train("crane-quick", out=tmp_path, overrides=overrides, progress=False).run
    ).recipe
    assert (recipe["env"]["action"], recipe["training_env"]["reward"]["shaping"]) == (
        "acceleration",
        0.4,
    )
    limits = recipe["env"]["max_episode_steps"], recipe["training_env"]["max_episode_steps"]
    assert limits == (1000, 150)


def test_changing_env_id_reports_dropped_settings(cli):
    flags = "--steps", 1, "--set", "eval_episodes=1", "--json"
    same = cli("train", "ship-dqn", "--set", "env.id=ship", *flags)
    assert Run(Path(same.json["run"])).recipe["training_env"]["max_targets"] == 3
    other = cli("train", "ship-dqn", "--set", "env.id=CartPole-v1", *flags)
    assert "dropped: training_env.starts, training_env.max_targets" in other.err
    assert "dropped" not in same.err


def test_sb3_adapter_forwards_info_and_masks():
    from sb3_contrib import MaskablePPO

    crane, single = rlkit.make_sb3_env("crane", 2, seed=0), gym.make("rlkit/GantryCrane-v0")
    crane.reset()
    np.testing.assert_equal(crane.reset_infos[1], single.reset(seed=1)[1])
    info = crane.step(np.ones((2, 2)))[3][1]
    np.testing.assert_equal(info, single.step(np.ones(2))[4])
    masked = rlkit.make_sb3_env("tests.support.edge_case_envs:Masked", 4)
    model = MaskablePPO("MlpPolicy", masked, n_steps=32, n_epochs=1).learn(128)
    assert max(episode["r"] for episode in model.ep_info_buffer) <= 5


def generate_boxes(dtypes):
    return st.builds(
        lambda low, width, shape, dtype: spaces.Box(low, low + width, shape, dtype),
        st.integers(0, 20),
        st.integers(1, 9),
        st.sampled_from([(1,), (3,), (2, 2)]),
        st.sampled_from(dtypes),
    )


DISCRETE = st.builds(
    lambda n, start: spaces.Discrete(n, start=start), st.integers(2, 4), st.integers(-1, 1)
)
DISCRETE_SPACES = DISCRETE | st.sampled_from(
    [spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]])]
)
MULTI_BINARY = st.sampled_from([spaces.MultiBinary(3), spaces.MultiBinary([2, 2])])
IMAGE = spaces.Box(0, 255, (5, 4, 3), np.uint8)
PIXELS = st.sampled_from([IMAGE, *(spaces.Box(0, 255, s, np.uint8) for s in [(3, 5, 4), (5, 4)])])
LEAF_SPACES = (
    generate_boxes([np.float32, np.float64, np.int32]) | DISCRETE_SPACES | MULTI_BINARY | PIXELS
)
OBSERVATIONS = LEAF_SPACES | st.builds(lambda a, b: spaces.Dict(a=a, b=b), LEAF_SPACES, LEAF_SPACES)
OBSERVATIONS |= st.builds(lambda a, b: spaces.Tuple((a, b)), LEAF_SPACES, LEAF_SPACES)
UNBOUNDED = st.sampled_from([spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(3, np.inf, (1,))])
ACTIONS = (
    generate_boxes([np.float32, np.float64, np.int64, np.uint8])
    | DISCRETE_SPACES
    | MULTI_BINARY
    | UNBOUNDED
)


class ClearSteps(BaseCallback):
    """Discards the steps that a resume replays, which the earlier weights chose."""

    def _on_training_start(self):
        RECORDED_STEPS.clear()

    def _on_step(self):
        return True


@settings(max_examples=4)
@given(OBSERVATIONS, ACTIONS, st.booleans(), st.booleans(), st.booleans())
@example(IMAGE, spaces.Discrete(3), False, True, False)
@example(spaces.Dict(a=IMAGE, b=spaces.Discrete(3)), spaces.Box(2, 9, (2,)), False, False, True)
@example(spaces.Box(-1, 1, (3,)), spaces.Discrete(4, start=-1), True, True, False)
@example(spaces.Box(-1, 1, (3,)), spaces.MultiDiscrete([3, 4]), True, False, False)
@example(spaces.MultiBinary(3), spaces.MultiDiscrete([2, 3]), False, False, False)
def test_actions_match_across_training_loading_and_exports(
    observation_space, action_space, masked, dqn, normalized
):
    dqn &= isinstance(action_space, spaces.Discrete)
    masked &= isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete)
    Recording.spaces, Recording.masked = (observation_space, action_space), masked
    # No learning and negligible noise, so that training acts as the stored policy does.
    agent = {"num_envs": 2, "learning_rate": 1e-30, "net_arch": [8], "batch_size": 8}
    if dqn:
        agent |= {"algorithm": "dqn", "learning_starts": 0}
        agent |= {"exploration_initial_eps": 0, "exploration_final_eps": 0}
    else:
        agent |= {"n_steps": 8, "log_std_init": -10, "normalize_observations": normalized}
    task = get_env_overrides("Recording")
    recipe = {"steps": 16, "eval_episodes": 1, "env.max_episode_steps": 4, "agent": agent, **task}
    with tempfile.TemporaryDirectory() as scratch:
        run = RunDirectory(rlkit.train(recipe, out=Path(scratch, "run"), progress=False).run)
        stored = read_checkpoint(run.last_path)
        if not dqn:
            # Nearly deterministic, and far from the center of a Box.
            stored.arrays["policy.action_net.weight"] *= (
                80 if isinstance(action_space, spaces.Box) else 1e8
            )
            if not isinstance(action_space, spaces.Box):
                # An observation of zeros would otherwise give equal logits.
                bias = stored.arrays["policy.action_net.bias"]
                bias += 100 * np.arange(1, len(bias) + 1)
            run.save_checkpoint(stored)
        policy, exported = copy.deepcopy(rlkit.load(run.path)), Path(scratch, "policy.onnx")
        session = onnxruntime.InferenceSession(rlkit.export(run.path, exported))
        try:
            sb3_model = (sb3.DQN if dqn else sb3.PPO).load(
                rlkit.export(run.path, Path(scratch, "m.zip"))
            )
        except rlkit.InputError:
            sb3_model = None
            subspaces = [action_space, *(part for _, part in iter_subspaces(observation_space))]
            discrete = [s for s in subspaces if not isinstance(s, spaces.Box)]
            is_unsupported = any(
                len(s.shape) > 1 or get_discrete_ranges(s)[0].any() for s in discrete
            )
            assert masked or is_unsupported or isinstance(observation_space, spaces.Tuple)
        RECORDED_STEPS.clear()
        rlkit.evaluate(run.path, episodes=2, overrides=task, progress=False)
        steps = RECORDED_STEPS.copy()
        rlkit.resume(run.path, steps=32, overrides=task, progress=False, callbacks=ClearSteps())
    # Later steps belong to the final evaluation, whose normalizer statistics differ.
    steps += RECORDED_STEPS[:16]
    assert len(steps) == 24
    for observation, mask, action in steps:
        inputs = {
            ".".join(map(str, ("observation", *keys))): np.array(
                [observation[keys[0]] if keys else observation], part.dtype
            )
            for keys, part in iter_subspaces(observation_space)
        }
        predictions = [
            policy.predict(observation, deterministic=True, action_masks=mask)[0],
            session.run(None, inputs | ({"action_mask": mask[None]} if masked else {}))[0][0],
        ]
        assert {each.dtype for each in predictions} == {action_space.dtype}
        if sb3_model:
            predictions.append(sb3_model.predict(observation, deterministic=True)[0])
        for each in predictions:
            np.testing.assert_allclose(each, action, atol=2e-3)
        if masked:
            starts, sizes = get_discrete_ranges(action_space)
            assert mask[sizes.cumsum() - sizes + np.ravel(action) - starts].all()


def test_format_2_policy_keeps_its_actions(tmp_path):
    directory = ROOT / "tests/data/format-2"
    for name in "thermostat", "picture":
        expected = json.loads((directory / "outside.json").read_text())[name]
        actions = rlkit.load(directory / "outside" / name).predict(
            np.array(expected["observations"]), deterministic=True
        )[0]
        np.testing.assert_allclose(actions, expected["actions_in_training"], atol=1e-5)
    assert "small_seeds" not in Run(directory / "outside/thermostat").recipe
