import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import rlkit
from rlkit.registry import make_batched
from rlkit.runner.recipe.loading import list_builtin_recipes, load_recipe
from rlkit.runner.rollout import run_episodes
from tests.support.runs import CRANE

ZERO_ACTION = np.zeros(2, np.float32)


def run_episode(start, policy, **settings):
    """Return the rewards, the last info, and whether the episode terminated."""
    env = gym.make(CRANE, **settings)
    _, info = env.reset(seed=0, options=start)
    rewards = []
    while True:
        observation, reward, terminated, truncated, info = env.step(policy(len(rewards), info))
        assert observation in env.observation_space
        rewards.append(reward)
        if terminated or truncated:
            return np.array(rewards), info, terminated


def compute_sway_deg(info):
    rope = info["trolley"] - info["hook"]
    return np.degrees(np.arccos(rope[2] / np.linalg.norm(rope)))


def test_initial_state_distribution():
    envs = gym.make_vec(CRANE, num_envs=4000)
    observations, info = envs.reset(seed=0)
    offsets = (info["goal"] - info["trolley"])[:, :2]
    swings = (info["hook"] - info["trolley"])[:, :2]
    for values, low, high in [
        ((offsets**2).sum(1), 9, 64),
        (np.arctan2(*offsets.T), -np.pi, np.pi),
        (np.degrees(np.arcsin(np.linalg.norm(swings, axis=1) / 10)), 0, 15),
        (np.arctan2(*swings.T), -np.pi, np.pi),
    ]:
        assert low <= values.min() < values.max() <= high
        assert stats.kstest(values, "uniform", (low, high - low)).pvalue > 0.001
    for name in "trolley", "goal":
        extent = np.abs(info[name][:, :2]).max(0)
        assert (extent <= [15, 10]).all()
        assert (extent > [14.8, 9.8]).all()
    assert 0.5 < observations.std() < 1.5


def test_history_observation_has_ten_frames_oldest_first():
    env = gym.make(CRANE)
    options = {"sway_deg": 12, "sway_direction_deg": 90, "goal_offset": (4, -3)}
    observation, info = env.reset(seed=1, options=options)
    first = [2, -1.5, 0, 10 * np.sin(np.radians(12)), 0, 1, 12 / 15]
    np.testing.assert_allclose(observation.reshape(10, 7), [first] * 10, atol=1e-6)
    np.testing.assert_allclose(info["goal"] - info["trolley"], [4, -3, -10])

    frames = []
    for _ in range(12):
        observation, *_, info = env.step(np.array([1, 0.3]))
        goal, hook = ((info[name] - info["trolley"])[:2] for name in ("goal", "hook"))
        frames.append([*goal / 2, *hook, *hook / np.linalg.norm(hook), compute_sway_deg(info) / 15])
    np.testing.assert_allclose(observation.reshape(10, 7), frames[2:], atol=1e-6)


def test_reset_option_leaves_other_initial_values_unchanged():
    env = gym.make(CRANE)
    free, fixed = (env.reset(seed=3, options=options)[1] for options in (None, {"sway_deg": 0}))
    np.testing.assert_array_equal(free["goal"], fixed["goal"])
    np.testing.assert_allclose(fixed["hook"], fixed["trolley"] - [0, 0, 10])


@pytest.mark.parametrize(
    ("sway", "offset", "succeeds"),
    [(0.95, 0, True), (1.05, 0, False), (0, 0.29, True), (0, 0.31, False)],
)
def test_success_requires_small_distance_and_energy(sway, offset, succeeds):
    rewards, info, terminated = run_episode(
        {"sway_deg": sway, "goal_offset": (offset, 0)}, lambda *_: ZERO_ACTION
    )
    assert info["is_success"] is terminated is succeeds
    np.testing.assert_allclose(rewards, [0.999] if succeeds else [-0.001] * 1000)


def test_success_requires_low_drive_speed():
    start = {"sway_deg": 0, "goal_offset": (0, 0)}
    for command, succeeds in (0.09, True), (0.11, False):
        env = gym.make(CRANE, max_acceleration=5)
        env.reset(seed=0, options=start)
        assert env.step(np.array([0, command]))[4]["is_success"] is succeeds


def test_near_goal_reward_cancels_when_swinging_through():
    rewards, _, terminated = run_episode(
        {"sway_deg": 10, "goal_offset": (0, 0)}, lambda *_: ZERO_ACTION
    )
    bonuses = (rewards + 0.001).round(6)
    bonuses = bonuses[bonuses != 0]
    assert not terminated
    assert len(bonuses) > 50
    assert (bonuses[::2] == 0.1).all()
    assert (bonuses[1::2] == -0.1).all()


def test_failure_conditions_terminate_episode():
    def excite_swing(step, info):
        return np.array([np.sign(np.sin(0.097 * step)), 0])

    at_rest = {"sway_deg": 0, "goal_offset": (5, 0)}
    far = run_episode(at_rest, lambda *_: np.array([-1, 0]), workspace=(400, 300))
    out_x = run_episode(at_rest, lambda *_: np.array([1, 0]), failure_radius=100)
    out_y = run_episode(at_rest, lambda *_: np.array([0, -1]), failure_radius=100)
    swung = run_episode(at_rest, excite_swing, failure_radius=100, workspace=(400, 300))
    for rewards, info, terminated in far, out_x, out_y, swung:
        assert terminated
        assert not info["is_success"]
        assert rewards[-1] == pytest.approx(-1.001)
    assert 15 < np.linalg.norm(far[1]["hook"] - far[1]["goal"]) < 15.25
    assert 20 < out_x[1]["trolley"][0] < 20.11
    assert -15.11 < out_y[1]["trolley"][1] < -15
    assert 60 < compute_sway_deg(swung[1]) < 66


def test_controller_metrics_match_independent_prototype():
    pd = rlkit.evaluate(controller="pd", env="crane", episodes=500, progress=False)
    assert pd.success_rate == 1
    assert pd.mean_length == pytest.approx(97, rel=0.04)
    assert pd.mean_return == pytest.approx(1.1 - 0.001 * pd.mean_length)
    operator = rlkit.record_demos(episodes=300, progress=False).summarize()
    assert operator["success_rate"] > 0.98
    assert operator["mean_length"] == pytest.approx(542, rel=0.04)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_lenght": 5}, "Did you mean 'rope_length'"),
        ({"rope_length": -1}, "rope_length = -1"),
        ({"rope_segments": 3}, "rope_segments = 3"),
        ({"load_mass": float("nan")}, "load_mass = nan"),
        ({"load_mass": 5}, "lower rope_mass_per_metre"),
        ({"min_goal_distance": 9}, "min_goal_distance"),
        ({"workspace": (12, 30)}, "no room"),
        ({"reward": {"sucess": 2}}, "Did you mean 'reward.success'"),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(rlkit.InputError, match=message):
        make_batched("crane", 1, **settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sway": 5}, "Did you mean 'sway_deg'"),
        ({"sway_deg": 90}, "sway_deg = 90"),
        ({"goal_offset": (0, 25)}, "does not fit"),
        ({"goal_offset": (1, 2, 3)}, "goal_offset"),
    ],
)
def test_invalid_reset_options_raise(options, message):
    with pytest.raises(rlkit.InputError, match=message):
        gym.make(CRANE).reset(options=options)


LONG_MOVE = """base = "crane-robust"
[env]
rope_length = 35
load_mass = 45_000
max_speed = 4.0
max_acceleration = 0.67
max_speed_y = 0.83
max_acceleration_y = 0.15
hoist = 15
hoist_speed = 1.17
workspace = [95, 60]
min_goal_distance = 20
max_goal_distance = 40
failure_radius = 60
max_start_sway_deg = 1
"""


def get_step_limits(recipe):
    return recipe.get_training_env_config().max_episode_steps, recipe.env.max_episode_steps


def test_inherited_step_limit_follows_long_move(tmp_path, capsys):
    (path := tmp_path / "long_move.toml").write_text(LONG_MOVE)
    recipe = load_recipe(path)
    # 1.5 times the slower drive's 40 m at 0.83 m/s, plus its ramps.
    assert get_step_limits(recipe) == (806, 1000)
    assert (
        "training_env.max_episode_steps is raised from the inherited 400" in capsys.readouterr().err
    )
    env = recipe.env.make(4)
    outcomes = list(run_episodes(env, env.controllers["pd"](env, None), range(4)))
    assert all(outcome.success for outcome in outcomes)
    assert 400 < max(outcome.length for outcome in outcomes) < 806
    assert load_recipe(recipe.to_dict()) == recipe


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        ("crane-fast", {"env.max_speed": 0.1}, (1201, 1201)),
        ("crane-ppo", {"env.max_speed_y": [0.1, 1]}, (1201, 1201)),
        ("crane-fast", {"env.hoist": -9, "env.hoist_speed": 0.1}, (1350, 1350)),
        ("crane-fast", {"training_env.hold_seconds": 30}, (435, 1000)),
        ("crane-slewing", {"env.max_slew_deg": 2}, (445, 1000)),
        ("crane-fast", {"env.max_speed": 0.1, "training_env.max_episode_steps": 50}, (50, 1201)),
        ("crane-fast", {"env.max_speed": 0.1, "env.max_episode_steps": 50}, (50, 50)),
    ],
)
def test_only_inherited_step_limits_are_raised(recipe, overrides, expected):
    assert get_step_limits(load_recipe(recipe, overrides)) == expected


def test_builtin_recipes_keep_their_step_limits(capsys):
    for name in list_builtin_recipes():
        if name.startswith("crane-"):
            assert load_recipe(name).env.max_episode_steps == 1000
    assert "is raised" not in capsys.readouterr().err
