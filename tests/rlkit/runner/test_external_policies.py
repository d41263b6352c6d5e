"""Evaluating external policies and controllers, and trusting the modules that a run names."""

import shutil
import sys

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import rlkit
from rlkit.demos import Demonstrations
from rlkit.files.storage import ArrayArchive
from rlkit.runs.directory import RunDirectory, read_checkpoint
from rlkit.settings import apply_overrides
from tests.support import user_components
from tests.support.runs import RUNS
from tests.support.user_components import get_import_path


def test_sb3_model_return_matches_evaluate_policy():
    model = sb3.PPO("MlpPolicy", "CartPole-v1", seed=0)
    expected, _ = evaluate_policy(model, make_vec_env("CartPole-v1", 6, seed=0), 6)
    assert rlkit.evaluate(policy=model, env="CartPole-v1", episodes=6).mean_return == expected
    with pytest.raises(rlkit.InputError, match="action space of PPO"):
        rlkit.evaluate(policy=model, env="Pendulum-v1")


class Thermometer(gym.Env):
    """The reward is 1 if the action says whether the observation exceeds 300."""

    observation_space, action_space = gym.spaces.Box(290, 310, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature = self.np_random.uniform(290, 310, 1).astype(np.float32)
        return self.temperature, {}

    def step(self, action):
        return (
            self.temperature.copy(),
            float(action == (self.temperature[0] > 300)),
            True,
            False,
            {},
        )


def test_sb3_model_is_evaluated_with_its_vec_normalize(tmp_path):
    env = VecNormalize(make_vec_env(Thermometer), training=False)
    env.obs_rms.mean[:], env.obs_rms.var[:] = 300, 33
    model = sb3.PPO("MlpPolicy", env, policy_kwargs={"net_arch": []})
    # Action 1 if and only if the normalized observation is positive.
    model.policy.action_net.weight.data = torch.tensor([[-1e4], [1e4]])
    assert evaluate_policy(model, env, 20)[0] == 1
    assert rlkit.evaluate(policy=model, env=Thermometer, episodes=20).mean_return == 1
    rlkit.record_demos(policy=model, env=Thermometer, episodes=20, out=tmp_path / "demos")
    episodes = Demonstrations.load(tmp_path / "demos").episodes
    assert [episode.rewards.sum() for episode in episodes] == [1] * 20
    assert env.obs_rms.mean.tolist() == [300]


def test_external_policy_receives_dict_observations():
    class BrightestQuadrantPolicy:
        def predict(self, observation, **_):
            quadrants = observation["camera"].reshape(-1, 2, 18, 2, 18).sum((2, 4), dtype=int)
            return quadrants.reshape(-1, 4).argmax(1), None

    evaluation = rlkit.evaluate(
        policy=BrightestQuadrantPolicy(),
        env=user_components.QuadrantEnv,
        overrides={"env.in_dict": True},
    )
    assert evaluation.success_rate == 1


def test_evaluate_controller_by_class_or_on_run_env(cli, tiny_run):
    pole = cli(
        "eval",
        "--controller",
        get_import_path(user_components.CartPolePolicy),
        "--env",
        "CartPole-v1",
        "--json",
    )
    assert pole.json["mean_return"] == 500
    still = cli(
        "eval",
        tiny_run,
        "--controller",
        get_import_path(user_components.ZeroController),
        "--episodes",
        2,
        "--json",
    )
    assert (still.json["mean_length"], still.json["command_change"]) == (50, 0)
    flags = "--episodes", 3, "--set", "env.max_episode_steps=200", "--json"
    on_run = cli("eval", tiny_run, "--controller", "lqr", *flags).json
    assert on_run == cli("eval", "--env", "crane", "--controller", "lqr", *flags).json


def test_compare_includes_controllers(cli, tiny_run):
    table = cli("compare", tiny_run, "--controller", "lqr", "--controller", "pd", "--json").json[
        "table"
    ]
    returns = {row["arm"]: row["iqm"] for row in table if row["metric"] == "mean_return"}
    assert list(returns)[1:] == ["lqr", "pd"]
    assert returns["pd"] == rlkit.evaluate(tiny_run, controller="pd", episodes=2).mean_return


@pytest.fixture(scope="module")
def wrapped_run(tmp_path_factory):
    recipe, overrides = RUNS["ppo"]
    overrides = overrides | {
        "steps": 128,
        "env.wrappers": [{"id": "gymnasium.wrappers:ClipReward", "max_reward": 0}],
    }
    return rlkit.train(recipe, out=tmp_path_factory.mktemp("plain"), overrides=overrides).run


@pytest.mark.parametrize(
    "overrides",
    [
        {"env.wrappers": ["planted:x"]},
        {"env.wrappers": {"id": "planted:x"}},
        {"env.wrappers": [{"id": "gymnasium.wrappers:TransformReward", "func": "planted:x"}]},
        {"env.extra_rewards.a": "planted:x"},
        {"env.extra_rewards.a": {"function": "planted:x"}},
        {"training_env.extra_observations": "planted:x"},
        {"curriculum": [{"env": {"id": "planted:x"}}]},
        {"callbacks": ["planted:x"]},
        {"gail.controller": "planted:x"},
        {"agent.algorithm": "planted:x"},
        {"agent.features": "planted:x"},
        {"agent.features_kwargs.kind": "planted:x"},
        {"agent.losses": ["planted:x"]},
    ],
    ids=str,
)
def test_commands_do_not_import_untrusted_modules(overrides, wrapped_run, cli, tmp_path):
    (tmp_path / "planted.py").write_text("def x(*_): pass")
    run = RunDirectory(shutil.copytree(wrapped_run, tmp_path / "run"))
    run.write_recipe(apply_overrides(run.read_recipe(), overrides))
    arrays, description = read_checkpoint(run.last_path)
    agent = apply_overrides(description, overrides)["agent"]
    run.save_checkpoint(ArrayArchive(arrays, description | {"agent": agent}))
    for command in (
        "eval run --episodes 1",
        "eval run --episodes 1 --set env.id=Pendulum-v1",
        "export run --out model.zip",
        "compare run --controller lqr",
        "resume run --steps 999 --set agent.losses=[] --set agent.learning_rate=0",
    ):
        cli(*command.split())
    status, _, stderr = cli("resume", "run", "--steps", 999)
    assert (status, "'planted'" in stderr, "--trust" in stderr) == (2, True, True)
    assert "planted" not in sys.modules


def test_trust_flag_or_override_allows_import(wrapped_run, cli):
    assert cli("eval", wrapped_run, "--episodes", 1).status == 0
    recipe, overrides = RUNS["ppo"]
    rlkit.train(
        recipe,
        out="run",
        overrides=overrides
        | {
            "steps": 128,
            "agent.features": user_components.TiedWeightsExtractor,
            "agent.normalize_observations": False,
        },
    )
    override = f"agent.features={get_import_path(user_components.TiedWeightsExtractor)}"
    assert f"--set {override} or --trust" in cli("eval", "run").err
    results = [
        cli("eval", "run", "--episodes", 1, "--json", *f).json
        for f in (["--trust"], ["--set", override])
    ]
    assert results[0] == results[1]
    assert cli("export", "run", "--out", "model.zip", "--set", override).status == 0
