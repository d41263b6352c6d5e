"""Reported returns and lengths under Atari's and other wrappers, and the default step limit."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.atari_wrappers import (
    AtariWrapper,
    ClipRewardEnv,
    EpisodicLifeEnv,
    MaxAndSkipEnv,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import rlkit
from rlkit import registry
from rlkit.runs.results import Run
from tests.support.runs import assert_same_run, read_logged_scalars, train_until_paused

SPACE_INVADERS = "ale_py:SpaceInvadersNoFrameskip-v4"


class Counter(gym.Env):
    """The reward is 5 per step."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, length=30):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.step_count += 1
        return np.float32([self.step_count]), 5.0, self.step_count >= self.length, False, {}


class Game(Counter):
    """Loses a life after 10 and after 20 steps."""

    @property
    def ale(self):
        return SimpleNamespace(lives=lambda: 3 - min(self.step_count // 10, 2))


def make_wrapped_game():
    return ClipRewardEnv(EpisodicLifeEnv(Game()))


class ConstantPolicy:
    def __init__(self, action=0):
        self.action = action

    def predict(self, observation, **kwargs):
        return np.full(len(observation), self.action), None


def evaluate_constant(env, action=0, episodes=1, **settings):
    policy, overrides = ConstantPolicy(action), {"env": settings}
    return rlkit.evaluate(policy=policy, env=env, episodes=episodes, overrides=overrides)


@pytest.mark.parametrize(
    ("env", "wrappers"),
    [
        (Game, [EpisodicLifeEnv, ClipRewardEnv]),
        (Game, [Monitor, EpisodicLifeEnv, ClipRewardEnv]),
        (Game, [EpisodicLifeEnv, ClipRewardEnv, Monitor]),
        (make_wrapped_game, []),
    ],
)
def test_evaluation_reports_full_games(env, wrappers):
    evaluation = evaluate_constant(env, episodes=40, wrappers=wrappers)
    # The reset after each lost life takes one of the game's 30 steps.
    assert (evaluation.mean_return, evaluation.mean_length) == (150, 28)


def test_game_that_ends_during_life_reset_is_reported():
    assert evaluate_constant(Game, length=21, wrappers=[EpisodicLifeEnv]).mean_return == 105


def test_truncated_game_does_not_continue_in_next_episode():
    # 40 episodes take two batches. The outer limit truncates in the step that loses a life.
    wrappers = [EpisodicLifeEnv, {"id": gym.wrappers.TimeLimit, "max_episode_steps": 10}]
    assert evaluate_constant(Game, episodes=40, wrappers=wrappers).mean_return == 50


def test_space_invaders_score_matches_sb3():
    pytest.importorskip("ale_py")
    sb3_env = make_vec_env(SPACE_INVADERS, seed=0, wrapper_class=AtariWrapper)
    expected, _ = evaluate_policy(ConstantPolicy(1), sb3_env, 1)
    evaluation = evaluate_constant(SPACE_INVADERS, action=1, wrappers=[AtariWrapper])
    assert evaluation.mean_return == expected == 285


def test_vec_env_matches_sb3_on_lost_lives():
    expected_env = make_vec_env(Game, wrapper_class=lambda e: ClipRewardEnv(EpisodicLifeEnv(e)))
    env = rlkit.make_sb3_env(f"{__name__}:Game", wrappers=[EpisodicLifeEnv, ClipRewardEnv])
    np.testing.assert_equal(env.reset(), expected_env.reset())
    done_count = 0
    for _ in range(56):
        (*actual, (info,)), (*expected, (sb3_info,)) = env.step([0]), expected_env.step([0])
        np.testing.assert_equal(actual, expected)
        assert info.get("episode", {}).get("r") == sb3_info.get("episode", {}).get("r")
        assert not info.get("TimeLimit.truncated")
        done_count += actual[2][0]
    assert done_count == 6


@pytest.mark.parametrize(
    "agent",
    [
        {"n_steps": 16, "n_epochs": 1, "batch_size": 32},
        {"algorithm": "dqn", "buffer_size": 256, "learning_starts": 100},
    ],
    ids=["ppo", "dqn"],
)
def test_training_logs_full_games_and_resumes_exactly(agent, tmp_path):
    env = {"id": Game, "wrappers": [EpisodicLifeEnv, ClipRewardEnv]}
    recipe = {"steps": 256, "eval_episodes": 1, "env": env, "agent": agent | {"num_envs": 2}}
    run = rlkit.train(recipe, out=tmp_path / "a", progress=False).run
    assert Run(run).episodes["return"].tolist() == [150] * 8
    assert read_logged_scalars(run)["rollout/ep_rew_mean"][-1][1] == 150
    paused = train_until_paused(90, recipe, {}, tmp_path / "b")
    rlkit.resume(paused, trust=True)
    assert_same_run(run, paused)


@pytest.mark.parametrize(("env", "limit"), [(Counter, 30), ("crane", 3)])
def test_reward_wrapper_changes_return_unless_recorded_beneath(env, limit):
    def compute_return(*wrappers):
        overrides = {"env.wrappers": list(wrappers), "env.max_episode_steps": limit}
        actor = {"controller": "lqr"} if env == "crane" else {"policy": ConstantPolicy()}
        return rlkit.evaluate(**actor, env=env, episodes=1, overrides=overrides).mean_return

    constant_reward = {"id": gym.wrappers.ClipReward, "min_reward": 2.0, "max_reward": 2.0}
    assert compute_return(constant_reward) == 2 * limit
    unwrapped_return = pytest.approx(compute_return())
    assert compute_return(gym.wrappers.RecordEpisodeStatistics, constant_reward) == unwrapped_return
    assert compute_return(ClipRewardEnv) == unwrapped_return


def test_default_step_limit_counts_agent_steps(capsys):
    evaluation = evaluate_constant(Counter, length=10_400, wrappers=[MaxAndSkipEnv])
    assert (evaluation.mean_return, evaluation.mean_length) == (52_000, 2600)
    assert "truncated" not in capsys.readouterr().err


def test_default_step_limit_does_not_truncate_atari_game():
    assert evaluate_constant(Game, length=10_001).mean_length == 10_001
    pytest.importorskip("ale_py")
    assert registry.make_batched(SPACE_INVADERS, 1).max_episode_steps is None


def test_evaluation_reports_default_step_limit(capsys):
    wrappers = [gym.wrappers.TimeAwareObservation]
    assert evaluate_constant(Counter, length=10_001, wrappers=wrappers).mean_length == 10_000
    assert "1 of 1 evaluation episodes of Counter were truncated" in capsys.readouterr().err
