"""Reward terms, observations and Gymnasium's wrappers, added to a task by a recipe."""

from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import rlkit
from rlkit.registry import make_batched
from rlkit.wrappers.base import BatchedEnvWrapper
from tests.support import user_components
from tests.support.runs import CRANE, RUNS, assert_same_run, read_logged_scalars, train_until_paused
from tests.support.user_components import get_import_path

EXTRAS = {
    "extra_rewards": {
        "effort": user_components.compute_effort_penalty,
        "jerk": {"function": user_components.compute_jerk_penalty, "weight": 0.5},
    },
    "extra_observations": [user_components.compute_goal_offset, user_components.get_sway],
}
STACK = {"id": "gymnasium.wrappers:FrameStackObservation", "stack_size": 2}


def test_extra_terms_match_expected_values_for_partial_ids():
    plain, extended = make_batched(CRANE, 4), make_batched(CRANE, 4, **EXTRAS)
    assert extended.reward_names == (*plain.reward_names, "effort", "jerk")
    for env in plain, extended:
        env.reset(env.all_ids, range(4))
    ids = np.array([1, 3])
    for action, expected_terms in ([0.5, -1], [-1.25, -0.75]), ([0.5, 0], [-0.25, -0.5]):
        before, after = (env.step([action] * 2, ids) for env in (plain, extended))
        np.testing.assert_allclose(
            after.reward_terms, np.c_[before.reward_terms, [expected_terms] * 2]
        )
        info = plain.info(ids)
        added = np.c_[(info["goal"] - info["hook"])[:, :2], before.observations[:, -1]]
        np.testing.assert_allclose(after.observations, np.c_[before.observations, added], rtol=1e-6)
    single = gym.make(CRANE, **EXTRAS)
    assert single.reset(seed=0)[0] in single.observation_space


@pytest.mark.parametrize(
    ("task", "settings"),
    [("crane", {}), ("slewing", {"commands_seen": 2}), ("ship", {}), ("ship", {"rules": "study"})],
)
def test_observation_names_are_unique(task, settings):
    env = make_batched(task, 1, **settings)
    assert len(set(env.observation_names)) == env.observation_space.shape[0]


def test_crane_observation_names_match_values():
    for mode in "history", "state":
        env = make_batched(CRANE, 1, observation=mode)
        observation = dict(zip(env.observation_names, env.reset(env.all_ids, [3])[0], strict=True))
        offset = (env.info(env.all_ids)["goal"] - env.info(env.all_ids)["trolley"])[0]
        assert [observation["goal_x"], observation["goal_y"]] == pytest.approx(
            offset[:2] / env.settings.scales.goal
        )
    assert observation["log_rope_length"] == pytest.approx(np.log(env.settings.rope_length / 10))


@pytest.mark.parametrize(
    ("name", "added"),
    [
        ("gail", EXTRAS),
        (
            "gail",
            EXTRAS
            | {
                "extra_observations": [user_components.compute_goal_offset],
                "wrappers": [user_components.ObservationNoiseWrapper, STACK],
            },
        ),
        (
            "ppo",
            {
                "wrappers": [user_components.ObservationNoiseWrapper, STACK],
                "extra_rewards": {"effort": user_components.compute_effort_penalty},
            },
        ),
    ],
)
def test_run_with_extra_terms_and_wrappers_resumes_exactly(name, added, tmp_path):
    recipe, overrides = RUNS[name]
    overrides = overrides | {"steps": 640, "env": added}
    uninterrupted = rlkit.train(
        recipe, out=tmp_path / "uninterrupted", overrides=overrides, progress=False
    )
    stopped = train_until_paused(300, recipe, overrides, tmp_path / "stopped")
    rlkit.resume(stopped, trust=True, progress=False)
    assert_same_run(uninterrupted.run, stopped)
    assert read_logged_scalars(stopped)["reward_per_episode/effort"][-1][1] < 0
    assert (pd.read_csv(stopped / "episodes.csv")["reward_effort"] < 0).all()


def test_extra_terms_support_discrete_observations(tmp_path):
    overrides = {
        "env.extra_rewards.left": user_components.is_left_action,
        "steps": 3000,
        "agent.gamma": 0,
    }
    result = rlkit.train("lake-q", out=tmp_path, overrides=overrides, progress=False)
    assert result.evaluation.mean_return == 200
    env = make_batched("lake", 1, extra_observations=user_components.get_scaled_state)
    env.reset(env.all_ids, [0])
    observation = env.step([2], env.all_ids).observations[0]
    assert (observation.argmax(), observation[-1]) == (1, 1 / 16)


@pytest.mark.parametrize(
    "added",
    [
        {"wrappers": [user_components.ObservationNoiseWrapper, STACK]},
        {"wrappers": user_components.DiscreteActionWrapper},
        EXTRAS,
    ],
)
def test_wrappers_preserve_crane_controller_metrics_and_tracks(added, tmp_path):
    plain, changed = (
        rlkit.evaluate(
            controller="lqr",
            env="crane",
            episodes=3,
            tracks=tmp_path / name,
            overrides={"env": env},
        )
        for name, env in (("plain", {}), ("changed", added))
    )
    assert (changed.success_rate, changed.task_scores) == (1, plain.task_scores)
    first, second = (tmp_path / name / "episode_0.csv" for name in ("plain", "changed"))
    assert first.read_text() == second.read_text()


def test_ship_is_evaluated_on_every_step_under_frame_skip(tmp_path):
    plain, skipping = (
        rlkit.evaluate(
            controller="hold-course",
            env="ship",
            scenarios="imazu",
            overrides={"env.wrappers": wrappers},
        )
        for wrappers in ([], [user_components.RepeatActionWrapper])
    )
    assert skipping.cases == plain.cases
    assert skipping.mean_length == pytest.approx(plain.mean_length / 2, abs=0.5)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            f"env.extra_rewards.x={get_import_path(user_components.return_scalar)}",
            "of shape (5,). It returned float64 of shape ()",
        ),
        (
            f"env.extra_rewards.time={get_import_path(user_components.compute_effort_penalty)}",
            "has a term of that name",
        ),
        (
            f"env.extra_rewards.x={get_import_path(user_components.compute_goal_offset)}",
            "too many positional arguments",
        ),
        (
            f"env.extra_observations={get_import_path(user_components.read_unknown_key)}",
            "Did you mean 'goal'",
        ),
        ("env.extra_observations=['nowhere:f']", "cannot import 'nowhere'"),
        ("env.wrappers=['gymnasium.wrappers:FrameStackObservation']", "stack_size"),
        ("env.wrappers=['gymnasium.wrappers:NormalizeReward']", "agent.normalize_rewards"),
        ("env.wrappers=['builtins:str']", "should return a gymnasium.Env"),
        (
            f"training_env.extra_observations={get_import_path(user_components.compute_goal_offset)}",
            "does not match",
        ),
    ],
)
def test_invalid_terms_and_wrappers_are_rejected_before_training(setting, message, cli, tmp_path):
    status, _, stderr = cli("train", "crane-ppo", "--set", setting, "--set", "agent.num_envs=16")
    assert (status, message in stderr) == (2, True), stderr
    assert not list(tmp_path.iterdir())


class CustomStep(gym.Wrapper):
    def step(self, action):
        return self.env.step(action)


def test_batched_and_per_env_stepping_give_same_wrapper_outputs(monkeypatch):
    wrappers = [
        partial(gym.wrappers.StickyAction, repeat_action_probability=0.3),
        partial(gym.wrappers.FrameStackObservation, stack_size=2),
        partial(gym.wrappers.RescaleAction, min_action=np.float32(0), max_action=np.float32(4)),
        partial(gym.wrappers.ClipReward, min_reward=-0.0005),
    ]
    steps, sizes = [], []
    for extra_wrappers in [], [CustomStep]:
        env = make_batched("crane", 3, wrappers=wrappers + extra_wrappers, max_episode_steps=9)
        advance = env.task._advance
        monkeypatch.setattr(
            env.task, "_advance", lambda a, i, f=advance: sizes.append(len(i)) or f(a, i)
        )
        env.reset(env.all_ids, range(3))
        actions = np.random.default_rng(0).uniform(0, 4, (9, 2, 2)).astype("f4")
        steps.append(
            [(env.step(each, env.all_ids[1:]), env.get_info_rows(env.all_ids)) for each in actions]
        )
    assert sizes == [2] * 9 + [1] * 18
    np.testing.assert_equal(*steps)


def test_wrapper_delegates_to_task():
    task = make_batched("crane", 2)
    wrapper = BatchedEnvWrapper(task)
    wrapper.reset(wrapper.all_ids, [0, 1])
    wrapper.step(np.zeros((1, 2)), wrapper.all_ids[1:])
    assert wrapper.elapsed_steps.tolist() == task.elapsed_steps.tolist() == [0, 1]
    assert wrapper.unwrapped is task
    assert wrapper.describe_interface() == task.describe_interface()
    assert (wrapper.controllers, wrapper.drive_names) == (task.controllers, task.drive_names)


def test_reported_return_adds_extra_terms_to_recorded_return():
    scale = partial(gym.wrappers.TransformReward, func=lambda reward: reward / 8)
    terms = {"effort": user_components.compute_effort_penalty}
    env = make_batched(
        "crane", 1, wrappers=[gym.wrappers.RecordEpisodeStatistics, scale], extra_rewards=terms
    )
    task = make_batched("crane", 1)
    for each in env, task:
        each.reset(each.all_ids, [0])
    step, task_step = (each.step([[0.5, 0]], each.all_ids) for each in (env, task))
    assert step.rewards == pytest.approx(task_step.rewards / 8 - 0.25)
    returns = env.get_episode_returns(env.all_ids, step.rewards)
    assert returns == pytest.approx(task_step.rewards - 0.25)
