"""Slings, drive lag and per-axis limits, against SciPy's integration of their equations."""

import copy

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import rlkit
from benchmarks.crane_physics import G
from rlkit.registry import make_batched
from rlkit.runner.rollout import run_episodes
from tests.support.cranes import make_cranes, record_motion

LIGHT_ROPE = {"rope_mass_per_metre": 1e-4}


def integrate_double_pendulum(rows, lengths, masses, seconds=0.1):
    """Return the paths of two point masses on rigid links, driven by the trolley's speeds."""
    times = seconds * np.arange(len(rows))
    accelerations = np.diff(rows["speed"], axis=0) / seconds

    def compute_derivative(time, state):
        acceleration = accelerations[min(int(time / seconds), len(accelerations) - 1)]
        (rope, sling), (rope_rate, sling_rate) = state.reshape(2, 2, 3)
        weight = np.array([-acceleration[0], -acceleration[1], -G])
        # Tensions over lengths, from the second derivatives of both lengths being 0.
        matrix = [
            [rope @ rope / masses[0], -rope @ sling / masses[0]],
            [-rope @ sling / masses[0], sling @ sling * (1 / masses[0] + 1 / masses[1])],
        ]
        tensions = np.linalg.solve(
            matrix, [rope @ weight + rope_rate @ rope_rate, sling_rate @ sling_rate]
        )
        hook = weight + (tensions[1] * sling - tensions[0] * rope) / masses[0]
        return np.r_[rope_rate, sling_rate, hook, weight - tensions[1] * sling / masses[1] - hook]

    first = np.r_[
        rows["hook"][0] - rows["trolley"][0], rows["load"][0] - rows["hook"][0], np.zeros(6)
    ]
    assert np.linalg.norm(first[:6].reshape(2, 3), axis=1) == pytest.approx(lengths)
    path = solve_ivp(
        compute_derivative, (0, times[-1]), first, t_eval=times, max_step=0.02, rtol=1e-6
    ).y.T
    return rows["trolley"] + path[:, :3], rows["trolley"] + path[:, :3] + path[:, 3:6]


@pytest.mark.parametrize(
    ("lengths", "masses"), [((8, 2), (500, 20_000)), ((4, 3), (200, 1000)), ((20, 0.3), (50, 1000))]
)
def test_hook_and_load_match_double_pendulum(lengths, masses):
    settings = dict(
        zip(
            ("rope_length", "sling_length", "hook_mass", "load_mass"), lengths + masses, strict=True
        )
    )
    env = make_cranes(options={"sway_deg": 8, "sway_direction_deg": 30}, **settings, **LIGHT_ROPE)
    rows = record_motion(env, np.repeat([[1, -0.5], [-0.3, 1], [0, 0]], [30, 25, 45], 0))[:, 0]
    hooks, loads = integrate_double_pendulum(rows, lengths, masses)
    np.testing.assert_allclose(rows["load"], loads, atol=0.01)
    np.testing.assert_allclose(rows["hook"], hooks, atol=0.02)
    assert rows["goal"][0, 2] == 0 == rows["trolley"][0, 2] - sum(lengths)


def test_randomized_slings_match_fixed_slings_and_survive_deepcopy():
    ranges = {"sling_length": (0, 3), "hook_share": (0.02, 0.2), "load_mass": (200, 10_000)}
    randomized = make_cranes(num_envs=24, rope_length=(3, 30), **ranges)
    commands = np.repeat(np.random.default_rng(0).uniform(-1, 1, (12, 2)), 8, 0)
    clone = copy.deepcopy(randomized)
    rows = record_motion(randomized, commands)
    np.testing.assert_array_equal(record_motion(clone, commands)["load"], rows["load"])
    fractions = rows[0]["hook_mass"] / rows[0]["load_mass"]
    assert 0.02 <= fractions.min() < fractions.max() <= 0.2
    for index in np.argsort(rows[0]["sling_length"])[[0, 12, -1]]:
        start = rows[0, index]
        fixed = make_batched(
            "crane",
            1,
            **{n: start[n] for n in ("rope_length", "load_mass", "hook_mass", "sling_length")},
        )
        fixed.reset(fixed.all_ids, [index])
        np.testing.assert_allclose(
            record_motion(fixed, commands)["load"][:, 0], rows["load"][:, index], atol=0.03
        )


def test_sensor_reads_rope_angle_and_success_uses_load():
    env = make_cranes(sling_length=3, hook_mass=300, rope_length=4, options={"sway_deg": 0})
    state = record_motion(env, np.ones((4, 2)))[-1, 0]
    rope, pendulum = ((state[name] - state["trolley"])[:2] for name in ("hook", "load"))
    np.testing.assert_allclose(env.sensed["hook"][0], rope * 7 / 4)
    assert not np.allclose(env.sensed["hook"][0], pendulum, rtol=0.1)
    (outcome,) = run_episodes(env, env.controllers["pd"](env, None), [0], record=True)
    last = {name: rows[-1] for name, rows in outcome.episode.info.items()}
    assert outcome.success
    assert (
        np.linalg.norm(last["load"] - last["goal"])
        < 0.3
        < np.linalg.norm(last["hook"] - last["goal"])
    )


def test_lagging_drive_respects_per_axis_limits():
    limits = {"max_speed": 1.3, "max_speed_y": 0.67, "max_acceleration_y": 0.25}
    commands = np.repeat([[1, -1], [-0.2, 0.1]], 40, 0)
    rows = record_motion(make_cranes(drive_lag=0.6, **limits), commands)[:, 0]

    def compute_derivative(time, state):
        requested = (commands[min(int(time * 10), 79)] * [1.3, 0.67] - state[2:]) / 0.6
        return np.r_[state[2:], requested.clip([-1, -0.25], [1, 0.25])]

    exact = solve_ivp(
        compute_derivative, (0, 8), np.zeros(4), t_eval=np.arange(81) / 10, max_step=0.01
    ).y.T
    np.testing.assert_allclose(rows["speed"], exact[:, 2:], atol=0.005)
    np.testing.assert_allclose(
        (rows["trolley"] - rows["trolley"][0])[:, :2], exact[:, :2], atol=0.005
    )


def test_delay_is_sampled_per_episode_and_reported_as_assumed():
    env = make_cranes(num_envs=600, command_delay=(0.1, 0.3), drive_lag=(0, 0.5), assumed_delay=0.2)
    delay_steps = (record_motion(env, np.ones((5, 2)))["speed"][1:, :, 0] == 0).sum(0)
    assert np.bincount(delay_steps) / 600 == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3], abs=0.06)
    assert (env.sensed["delay_steps"] == 2).all()
    np.testing.assert_array_equal(
        env.dynamics.motion["goal"], make_cranes(num_envs=600).dynamics.motion["goal"]
    )


@pytest.mark.parametrize("observation", ["state", "history"])
def test_observation_is_independent_of_sway_without_sway_sensor(observation):
    blind = {"sway_sensor": False, "observation": observation, "sway_noise_deg": 0.5}
    envs = [make_cranes(options={"sway_deg": sway}, **blind) for sway in (0, 12)]
    first, second = (env.step([[1, 0.5]], env.all_ids).observations for env in envs)
    np.testing.assert_allclose(first, second, atol=1e-6)


def test_acceleration_actions_integrate_into_speed_command():
    env = make_cranes(action="acceleration", max_acceleration=0.25, max_speed=0.5, max_speed_y=1)
    speeds = record_motion(env, np.repeat([[1, -0.5], [0, 0]], 30, 0))["speed"][:, 0]
    np.testing.assert_allclose(speeds[[10, 30, 60]], [[0.25, -0.125], [0.5, -0.375], [0.5, -0.375]])
    np.testing.assert_allclose(env.info(env.all_ids)["command"], [[1, -0.375]])
    results = [
        rlkit.evaluate(
            controller="lqr", env="crane", episodes=8, overrides={"env.action": action_type}
        )
        for action_type in ("speed", "acceleration")
    ]
    assert results[1].mean_length == pytest.approx(results[0].mean_length, abs=1)


def test_hold_seconds_and_ends_on_success_extend_episode():
    def measure_lengths(**settings):
        env = make_batched("crane", 4, max_episode_steps=200, **settings)
        outcomes = list(run_episodes(env, env.controllers["lqr"](env, None), range(4)))
        assert all(outcome.success for outcome in outcomes)
        return np.array([outcome.length for outcome in outcomes])

    assert (measure_lengths(hold_seconds=3) == measure_lengths() + 30).all()
    assert (measure_lengths(ends_on_success=False) == 200).all()


def test_holding_penalty_values():
    weights = {"outside": 0.1, "remaining": 0.01, "roughness": 0.004, "restlessness": 0.5}
    far_env = make_cranes(options={"sway_deg": 0, "goal_offset": (3, 4)}, reward=weights)
    goal_env = make_cranes(options={"sway_deg": 0, "goal_offset": (0.01, 0)}, reward=weights)
    for env, action, expected in [
        (far_env, [0, 0], [-0.1, -0.05, 0, 0]),
        (goal_env, [0.02, -0.01], [0, 0, -0.004 * 0.0005, -0.015]),
    ]:
        terms = env.step([action], env.all_ids).reward_terms[0, -4:]
        assert (env.reward_names[-4:], terms) == (
            tuple(weights),
            pytest.approx(expected, rel=1e-3, abs=2e-4),
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sling_length": 2}, "set hook_mass or hook_share"),
        ({"hook_mass": 5, "hook_share": 0.1}, "Set one to 0"),
        ({"command_delay": [0, 0.25]}, "integer number of steps"),
        ({"assumed_delay": 0.05}, "assumed_delay"),
    ],
)
def test_invalid_sling_and_delay_settings_raise(settings, message):
    with pytest.raises(rlkit.InputError, match=message):
        make_batched("crane", 1, **settings)
