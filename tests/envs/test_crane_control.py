import numpy as np
import pytest

import rlkit
from rlkit.envs.crane import planning
from rlkit.envs.crane.control import linear
from rlkit.envs.crane.control.shaping import InputShaper
from rlkit.envs.crane.settings import MpcTuning
from rlkit.registry import make_batched
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runner.rollout import run_episodes
from tests.support.cranes import get_hook_offsets, make_cranes, record_motion

CONTROLLERS = "pd", "lqr", "adaptive", "zv", "zvd", "mpc"


def measure_residual_swing(amplitudes, rope_length=10, **settings):
    """Return the sway in degrees after a shaped move from rest, without feedback."""

    class ZeroFeedback:
        def compute_speeds(self, reading):
            return np.zeros((1, 2))

    options = {"sway_deg": 0, "goal_offset": (3.2, -7)}
    env = make_cranes(options=options, rope_length=rope_length, load_mass=10_000, **settings)
    shaper = InputShaper(env, amplitudes, ZeroFeedback())
    rows = record_motion(env, (shaper.act(env.all_ids) for _ in range(400)))[:, 0]
    np.testing.assert_allclose(rows["trolley"][-1, :2], rows["goal"][-1, :2], atol=0.01)
    return np.degrees(np.hypot(*get_hook_offsets(rows[-150:]).T).max() / rope_length)


@pytest.mark.parametrize("length", [3, 10, 30])
def test_shapers_cancel_swing_of_move_from_rest(length):
    unshaped = measure_residual_swing([1], length)
    assert unshaped > 4
    assert measure_residual_swing([0.5, 0.5], length) < 0.02 * unshaped
    assert measure_residual_swing([0.25, 0.5, 0.25], length) < 0.02 * unshaped


def test_shaper_residual_with_wrong_length_matches_theory():
    # Singer and Seering: ZV leaves |cos(pi r / 2)| at a frequency ratio r, and ZVD its square.
    residual = abs(np.cos(np.pi / 2 * np.sqrt(14 / 10)))
    unshaped = measure_residual_swing([1])
    for amplitudes, expected in ([0.5, 0.5], residual), ([0.25, 0.5, 0.25], residual**2):
        swing = measure_residual_swing(amplitudes, assumed_rope_length=14)
        assert swing / unshaped == pytest.approx(expected, abs=0.015)


def test_linear_model_predicts_across_delay():
    env = make_cranes(num_envs=4, command_delay=0.5, options={"sway_deg": 3}, rope_length=(5, 20))
    record_motion(env, np.random.default_rng(0).uniform(-1, 1, (12, 2)))
    predicted = linear.predict_reading(env, env.all_ids).state
    record_motion(env, np.ones((5, 2)))
    sensed = env.sensed
    actual = np.stack([-sensed["goal"], sensed["speed"], sensed["hook"], sensed["hook_speed"]], -1)
    np.testing.assert_allclose(predicted, actual, atol=0.01)


def test_bound_of_rigid_move_equals_trapezoid_duration():
    # The swing does not matter at this tolerance, and so short a rope keeps the hook close.
    settings = {"rope_length": 0.2, "success_sway_deg": 60, "success_radius": 0.01}
    env = make_cranes(
        options={"sway_deg": 0, "goal_offset": (6, 2)}, success_speed=0.01, **settings
    )
    # 6 m at 1 m/s and 1 s lost to the ramps, less what the hook can swing ahead.
    assert 67 <= planning.fewest_steps(env, env.all_ids)[0] <= 70


def test_bound_is_tight_and_no_controller_beats_it():
    seeds = range(12)
    env = make_cranes(num_envs=len(seeds))
    bounds, reading = (
        np.array(planning.fewest_steps(env, env.all_ids)),
        linear.predict_reading(env, env.all_ids),
    )
    for row in range(2):
        errors = [
            planning.solve_plan(env.settings, reading.select_row(row), n).terminal_error
            for n in range(5, bounds[row] + 1)
        ]
        assert min(errors[:-1]) > 1 >= errors[-1]
    for name in CONTROLLERS:
        outcomes = list(run_episodes(env, env.controllers[name](env, None), seeds))
        assert all(outcome.success for outcome in outcomes), name
        lengths = np.array([outcome.length for outcome in outcomes])
        assert (lengths >= bounds - 1).all(), name
    # mpc, the last, comes close, which shows that the bound is tight.
    assert lengths.mean() < 1.06 * bounds.mean()


@pytest.mark.parametrize("name", CONTROLLERS)
@pytest.mark.parametrize("recipe", ["crane-robust", "crane-slewing"])
def test_controllers_succeed_under_noise_delay_and_hoisting(name, recipe):
    env_config = load_recipe(recipe, {"env.hoist": 1.5}).to_dict()["env"]
    result = rlkit.evaluate(
        controller=name, env=env_config["id"], episodes=4, overrides={"env": env_config}
    )
    assert result.success_rate == 1


def test_episode_metrics_match_recorded_track():
    env = make_batched("crane", 1)
    (outcome,) = run_episodes(env, env.controllers["lqr"](env, None), [3], record=True)
    track = env.renderer.tabulate_episode(outcome.episode)
    stopped = record_motion(env, np.zeros((140, 2)))[100:, 0]
    metrics = rlkit.evaluate(controller="lqr", env="crane", episodes=1, seed=3).task_scores
    changes = abs(np.diff([track["command_x"], track["command_y"]]))
    assert metrics["settling_steps"] == outcome.length
    assert metrics["peak_sway_deg"] == pytest.approx(track["sway_deg"].max())
    assert metrics["command_change"] == pytest.approx(changes.mean())
    # An elliptical swing has the energy of a planar one whose amplitude is the semi-axes' norm.
    radii = np.hypot(*get_hook_offsets(stopped).T)
    assert metrics["sway_left_deg"] == pytest.approx(
        np.degrees(np.hypot(radii.max(), radii.min()) / 10), rel=0.02
    )
    short_limit = {"env.max_episode_steps": 20}
    metrics = rlkit.evaluate(
        controller="lqr", env="crane", episodes=2, overrides=short_limit
    ).task_scores
    assert (metrics["settling_steps"], metrics["sway_left_deg"]) == (20, None)


def test_recipe_mpc_tuning_settles_sooner_than_default():
    def evaluate_mpc(env_config):
        overrides = {"env": env_config}
        return rlkit.evaluate(controller="mpc", env="crane", episodes=4, overrides=overrides)

    env_config = load_recipe("crane-fast").to_dict()["env"]
    tuned, default = (evaluate_mpc(env_config | extra) for extra in ({}, {"tuning": {}}))
    assert tuned.task_scores["held_rate"] == 1
    assert tuned.task_scores["settling_steps"] == pytest.approx(tuned.mean_length, abs=1)
    assert tuned.task_scores["settling_steps"] < 0.95 * default.task_scores["settling_steps"]


@pytest.mark.parametrize("recipe", ["crane-robust", "crane-blind", "crane-20t"])
def test_noisy_recipes_keep_default_mpc_tuning(recipe):
    assert load_recipe(recipe).to_dict()["env"]["tuning"]["mpc"] == MpcTuning().model_dump()


def test_mpc_target_above_replan_fraction_raises():
    with pytest.raises(rlkit.InputError, match=r"target_fraction \(0.99\) should not exceed"):
        make_batched("crane", 1, tuning={"mpc": {"target_fraction": 0.99}})


@pytest.mark.long
def test_crane_fast_reaches_95_percent_success(tmp_path):
    result = rlkit.train("crane-fast", steps=600_000, out=tmp_path, progress=False)
    assert result.evaluation.success_rate >= 0.95
