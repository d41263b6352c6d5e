import subprocess
import sys

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import stable_baselines3 as sb3
import torch

import rlkit
from rlkit.agents.dqn.network import QNetwork
from rlkit.agents.dqn.settings import DQNSettings
from rlkit.agents.ppo.policy import ActorCritic
from rlkit.agents.ppo.settings import PPOSettings
from rlkit.registry import find_spec
from rlkit.runs.directory import RunDirectory
from rlkit.spaces import Spaces, iter_subspaces
from tests.support.runs import TINY

SHORT = {"steps": 256, "eval_episodes": 1, "env.max_episode_steps": 50}
SHORT_PPO = SHORT | {"agent.num_envs": 4, "agent.n_steps": 64, "agent.n_epochs": 2}
SIGNPOST = {"env.id": "tests.support.custom_envs:Signpost"}
RUNS = {
    "recurrent": ("crane-gail", TINY),
    "two-lstms": ("pendulum-ppo", SHORT_PPO | {"agent.recurrent": True}),
    "normalized": ("pendulum-ppo", SHORT_PPO),
    "shared": ("crane-gail", TINY | {"agent.recurrent": False}),
    "dict": ("cartpole-ppo", SHORT_PPO | SIGNPOST | {"agent.normalize_observations": True}),
    "dict-dqn": ("cartpole-dqn", SHORT | SIGNPOST),
    "switches": (
        "cartpole-ppo",
        SHORT_PPO | {"env.id": "tests.support.custom_envs:make_multi_binary_env"},
    ),
    "dials": (
        "cartpole-ppo",
        SHORT_PPO | {"env.id": "tests.support.custom_envs:make_multi_discrete_env"},
    ),
    "one-hot": ("lake-dqn", SHORT),
    "masked-by-state": ("warehouse-dqn", SHORT),
    "table": ("warehouse-q", SHORT | {"steps": 2048}),
}
UNSUPPORTED_BY_SB3 = {"recurrent", "two-lstms", "table", "masked-by-state"}


@pytest.fixture(scope="module", params=RUNS)
def run(request, tmp_path_factory):
    recipe, overrides = RUNS[request.param]
    out = tmp_path_factory.mktemp("export") / request.param
    directory = RunDirectory(rlkit.train(recipe, out=out, overrides=overrides, progress=False).run)
    policy = directory.load_policy()
    if "policy.action_net.weight" in policy.arrays:
        # Scale the initial actions up to their bounds, so that missing clipping is detected.
        policy.arrays["policy.action_net.weight"] *= 200
    directory.save_checkpoint(policy)
    return out


def iter_policy_steps(run, num_envs=3, steps=120):
    """Yield observations, episode starts and actions. Each environment has its own time limit."""
    spec = find_spec(RunDirectory.open(run).read_recipe()["env"]["id"])
    envs = gym.vector.SyncVectorEnv(
        [lambda k=k: gym.make(spec, max_episode_steps=37 + k) for k in range(num_envs)],
        autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
    )
    policy, state = rlkit.load(run), None
    observations, starts = envs.reset(seed=0)[0], np.ones(num_envs, bool)
    for _ in range(steps):
        actions, state = policy.predict(observations, state, starts, deterministic=True)
        yield observations, starts, actions
        observations, _, terminated, truncated, _ = envs.step(actions)
        starts = terminated | truncated


def test_onnx_actions_match_policy(run, cli):
    assert cli("export", run, "--out", "deep/policy.onnx", "--json").json["file"]
    session = onnxruntime.InferenceSession("deep/policy.onnx")
    shapes = {entry.name: entry.shape for entry in session.get_inputs()}
    space = rlkit.load(run).observation_space
    for num_envs in 1, 3:
        hidden_state = {
            name: np.ones((shapes[name][0], num_envs, shapes[name][2]), np.float32)
            for name in ("hidden", "cell")
            if name in shapes
        }
        for observations, starts, expected in iter_policy_steps(run, num_envs):
            inputs = {
                ".".join(("observation", *keys)): observations[keys[0]] if keys else observations
                for keys, _ in iter_subspaces(space)
            }
            recurrent = {**hidden_state, "episode_start": starts} if hidden_state else {}
            actions, *next_state = session.run(None, inputs | recurrent)
            hidden_state = dict(zip(hidden_state, next_state, strict=True))
            assert actions.dtype == expected.dtype
            np.testing.assert_allclose(actions, expected, atol=1e-4, rtol=0)
    if run.name in ("recurrent", "normalized"):
        bound = rlkit.load(run).action_space.high[0]
        assert any((abs(actions) == bound).any() for *_, actions in iter_policy_steps(run))


def test_sb3_export_actions_match_policy(run, cli):
    before = torch.get_rng_state()
    status, _, message = cli("export", run, "--out", "model.zip")
    assert torch.equal(torch.get_rng_state(), before)
    if run.name in UNSUPPORTED_BY_SB3:
        assert (status, "Stock SB3 has no" in message) == (2, True)
        return
    model = (sb3.DQN if "dqn" in RUNS[run.name][0] else sb3.PPO).load("model.zip")
    for observations, _, expected in iter_policy_steps(run):
        actions = model.predict(observations, deterministic=True)[0]
        np.testing.assert_allclose(actions, expected, atol=1e-4)


def test_exported_normalizer_trains_without_rlkit(tmp_path):
    run = rlkit.train("pendulum-ppo", out=tmp_path / "run", overrides=SHORT_PPO, progress=False)
    rlkit.export(run, tmp_path / "model.zip")
    code = (
        "import sys; sys.modules['rlkit'] = None\n"
        "import gymnasium, stable_baselines3 as sb3\n"
        "sb3.PPO.load('model.zip', gymnasium.make('Pendulum-v1'), n_steps=64).learn(64)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_export_rejects_existing_file_and_unknown_suffix(cli, tiny_run, tmp_path):
    (tmp_path / "existing.onnx").write_text("existing")
    assert "never overwritten" in cli("export", tiny_run, "--out", "existing.onnx").err
    assert ".onnx or .zip" in cli("export", tiny_run, "--out", "policy.pt").err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_obs_to_tensor_gives_the_values_of_the_sb3_model(algorithm):
    env = gym.make("CartPole-v1")
    spaces, observation = Spaces.from_env(env), env.reset(seed=0)[0]
    if algorithm == "ppo":
        policy = ActorCritic(spaces, PPOSettings(normalize_observations=True), 0)
        policy.normalizer.update(np.random.default_rng(0).normal(1, 3, (50, 4)).astype(np.float32))
    else:
        policy = QNetwork(spaces, DQNSettings(), 0)
    results = []
    for each in policy, policy.to_sb3_model().policy:
        each.set_training_mode(False)
        tensor, is_batch = each.obs_to_tensor(observation)
        results.append((each.predict_values if algorithm == "ppo" else each.q_net)(tensor))
        assert not is_batch
    torch.testing.assert_close(*results)
