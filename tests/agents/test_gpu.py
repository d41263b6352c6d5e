"""Tests that require a real GPU."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import rlkit
from rlkit.agents.nn import cuda_graphs
from rlkit.agents.nn.cuda_graphs import wrap_in_cuda_graph
from rlkit.runs.directory import RunDirectory
from rlkit.runs.results import Run
from tests.support import edge_case_envs, sb3_runs, tensor_envs, user_components
from tests.support.devices import (
    SHORT_RUNS,
    TENSOR_RUNS,
    assert_policies_close,
    build_learner_on_device,
    build_tensor_learner,
)
from tests.support.runs import (
    RUNS,
    SMALL,
    SMALL_PPO,
    assert_same_run,
    read_logged_scalars,
    train_until_paused,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

SHORT = {"steps": 1024}
PPO, DQN = SMALL_PPO | SHORT, SMALL | SHORT | {"agent.learning_starts": 99}
DQN |= {"agent.buffer_size": 500, "agent.batch_size": 32}
CUSTOM_CODE = {
    "agent.features": user_components.Encoder,
    "agent.losses": [user_components.compute_reconstruction_loss],
}
# cuDNN convolves in TF32, which is too coarse to compare with a CPU.
DENSE_RUNS = [name for name in SHORT_RUNS if "cnn" not in name]
GPU_RUNS = {
    **{name: (RUNS[name][0], RUNS[name][1] | SHORT) for name in ("ppo", "gail", "dqn")},
    **{f"sb3-{name}": run for name, run in sb3_runs.RUNS.items()},
    "ppo-cnn": ("cartpole-ppo", PPO | sb3_runs.SPOT),
    "ppo-dict": ("cartpole-ppo", PPO | sb3_runs.SPOT | {"env.in_dict": True}),
    "ppo-masks": ("cartpole-ppo", PPO | {"env.id": edge_case_envs.Masked}),
    "ppo-states": ("cartpole-ppo", PPO | {"env.id": "FrozenLake-v1"}),
    "ppo-integer-actions": ("pendulum-ppo", PPO | {"env.id": edge_case_envs.IntegerActions}),
    "ppo-custom-code": ("pendulum-ppo", PPO | CUSTOM_CODE),
    "dqn-cnn": ("cartpole-dqn", DQN | sb3_runs.SPOT),
    "dqn-masks": ("cartpole-dqn", DQN | {"env.id": edge_case_envs.Masked}),
    "dqn-custom-code": ("cartpole-dqn", DQN | CUSTOM_CODE),
    "td3-bfloat16": ("pendulum-sac", sb3_runs.RUNS["td3"][1] | {"precision": "bfloat16"}),
    "sac-bfloat16": ("pendulum-sac", sb3_runs.REPLAY | {"precision": "bfloat16"}),
}


@pytest.mark.parametrize("name", GPU_RUNS)
def test_resumed_and_ungraphed_runs_are_bit_identical(name, tmp_path, monkeypatch):
    recipe, overrides = GPU_RUNS[name][0], GPU_RUNS[name][1] | {"device": "cuda"}
    expected = rlkit.train(recipe, out=tmp_path / "expected", overrides=overrides, progress=False)
    resumed = train_until_paused(
        100 if overrides["steps"] < 500 else 500, recipe, overrides, tmp_path / "resumed"
    )
    rlkit.resume(resumed, trust=True, progress=False)
    assert_same_run(expected.run, resumed)
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPHS", 0)
    ungraphed = rlkit.train(recipe, out=tmp_path / "ungraphed", overrides=overrides, progress=False)
    assert_same_run(expected.run, ungraphed.run)
    extended = rlkit.resume(
        resumed,
        steps=2 * overrides["steps"],
        overrides={"device": "cpu"},
        trust=True,
        progress=False,
    )
    assert extended.steps >= 2 * overrides["steps"]


def test_auto_selects_gpu_for_images_and_learns(tmp_path):
    overrides = sb3_runs.SPOT | {"steps": 8192, "agent.learning_rate": 3e-4, "eval_episodes": 40}
    result = rlkit.train("cartpole-ppo", out=tmp_path, overrides=overrides, progress=False)
    assert 'device = "cuda"' in (result.run / "recipe.toml").read_text()
    assert result.evaluation.success_rate >= 0.9
    assert rlkit.evaluate(result, episodes=40, trust=True).success_rate >= 0.9


def test_sac_initializes_cuda_in_a_fresh_process(tmp_path):
    script = (
        "import rlkit, sys; rlkit.train('pendulum-sac', steps=200, device='cuda', out=sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert Run(tmp_path).recipe["device"] == "cuda"
    scalars = read_logged_scalars(tmp_path)
    assert scalars["train/n_updates"][-1] == (200, 100)
    assert np.isfinite([value for _, value in scalars["train/critic_loss"]]).all()


def test_graph_capture_survives_garbage_from_earlier_run():
    for _ in range(3):
        learner = build_learner_on_device("cuda", "ppo")
        learner.learn(2048)
        assert learner.steps == 2048


def test_graph_runs_each_step_once_with_current_inputs():
    total = torch.zeros((), device="cuda")
    step = wrap_in_cuda_graph(lambda batch: total.add_(batch[0].sum()), total.device)
    sums = [step((torch.full((1 + k % 2,), k, device="cuda"),)) for k in range(12)]
    assert torch.stack(sums).tolist() == np.cumsum([k * (1 + k % 2) for k in range(12)]).tolist()


@pytest.mark.parametrize("name", DENSE_RUNS)
def test_gpu_weights_match_cpu(name):
    learners = [build_learner_on_device(device, name) for device in ("cpu", "cuda")]
    for learner in learners:
        learner.warm_start()
        learner.learn(512)
    assert_policies_close(*learners)


@pytest.mark.parametrize("name", DENSE_RUNS)
@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_resume_on_other_device(name, first, second, tmp_path):
    recipe, overrides = SHORT_RUNS[name]
    overrides = overrides | {"steps": 256, "device": first}
    expected = rlkit.train(recipe, out=tmp_path / "expected", overrides=overrides, progress=False)
    run = train_until_paused(100, recipe, overrides, tmp_path / "resumed")
    assert rlkit.resume(run, overrides={"device": second}, trust=True).steps == 256
    assert Run(run).recipe["device"] == second
    expected_arrays = RunDirectory(expected.run).load_policy().arrays
    for key, weights in RunDirectory(run).load_policy().arrays.items():
        np.testing.assert_allclose(weights, expected_arrays[key], atol=2e-4, rtol=1e-3, err_msg=key)


@pytest.mark.parametrize("name", TENSOR_RUNS)
def test_tensor_env_on_gpu_matches_cpu(name):
    learners = [build_tensor_learner(device, name) for device in ("cpu", "cuda")]
    for learner in learners:
        learner.learn(512)
    assert_policies_close(*learners)
    expected, actual = ([each.rows for each in learner.pop_episodes()] for learner in learners)
    np.testing.assert_array_equal(np.concatenate(actual), np.concatenate(expected))


@pytest.mark.parametrize("name", TENSOR_RUNS)
def test_tensor_env_steps_never_synchronize(name, monkeypatch):
    learner = build_tensor_learner("cuda", name)
    # Capturing the graphs synchronizes.
    learner.learn(512)
    env, remaining = learner.model.env.core, iter(range(learner.model.n_steps - 1, -1, -1))
    step_on_device = env.step_on_device

    def step_without_synchronizing(actions):
        torch.cuda.set_sync_debug_mode("error")
        step = step_on_device(actions)
        torch.cuda.set_sync_debug_mode("error" if next(remaining) else "default")
        return step

    monkeypatch.setattr(env, "step_on_device", step_without_synchronizing)
    try:
        learner.learn(512 + 64)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert learner.model.rollout.values.is_cuda
    assert next(remaining, None) is None


@pytest.mark.parametrize(
    ("env_device", "device", "expected"),
    [("cuda", "auto", "cuda"), ("cuda", "cpu", "cpu"), ("cpu", "cuda", "cuda")],
)
def test_tensor_env_learns_and_resumes(env_device, device, expected, tmp_path):
    config = tensor_envs.REACH_RECIPE | {"env.device": env_device, "device": device}
    run = train_until_paused(10_000, config, {}, tmp_path / "run")
    assert rlkit.resume(run, trust=True).evaluation.mean_return > -3
    assert Run(run).recipe["device"] == expected


def test_gpu_recipe_learns(tmp_path):
    assert rlkit.train("crane-gpu", device="cuda", out=tmp_path).evaluation.success_rate >= 0.99
