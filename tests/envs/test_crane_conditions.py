"""The crane's conditions and the slewing crane, against independent reference solutions."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import rlkit
from benchmarks.crane_physics import G, compute_equivalent_length, run_stress_test
from rlkit.registry import make_batched
from tests.support.cranes import get_hook_offsets, make_cranes, record_motion

RANGES = {"rope_length": (3, 30), "load_mass": (200, 10_000)}


def test_randomized_crane_matches_fixed_crane():
    limits = {"max_speed": (0.5, 2), "max_acceleration": (0.3, 1.5)}
    randomized = make_cranes(num_envs=6, **RANGES, **limits)
    commands = np.repeat([[1, -0.5], [-0.2, 1], [0, 0]], 40, 0)
    rows = record_motion(randomized, commands)
    assert np.ptp(rows[0]["rope_length"]) > 10
    for env_index, start in enumerate(rows[0]):
        settings = {name: np.ravel(start[name])[0] for name in (*RANGES, *limits)}
        fixed = make_batched("crane", 1, **settings)
        fixed.reset(fixed.all_ids, [env_index])
        # The two may take different substeps.
        np.testing.assert_allclose(
            record_motion(fixed, commands)["hook"][:, 0], rows["hook"][:, env_index], atol=0.04
        )


def test_conditions_cover_ranges_without_changing_goals():
    randomized, plain = (
        make_cranes(num_envs=2000, **RANGES).dynamics.motion,
        make_cranes(num_envs=2000),
    )
    np.testing.assert_array_equal(randomized["goal"], plain.dynamics.motion["goal"])
    quartiles = [0, 0.25, 0.5, 0.75, 1]
    lengths, loads = (np.quantile(randomized[name], quartiles) for name in RANGES)
    np.testing.assert_allclose(lengths, np.linspace(3, 30, 5), atol=0.8)
    np.testing.assert_allclose(loads, np.geomspace(200, 10_000, 5), rtol=0.12)


@pytest.mark.parametrize("hoist", [5, -8])
def test_hoisting_matches_variable_length_pendulum(hoist):
    env = make_cranes(
        hoist=hoist, load_mass=10_000, options={"sway_deg": 8, "sway_direction_deg": 0}
    )
    rows = record_motion(env, np.zeros((250, 2)))[:, 0]
    times, lengths = np.arange(251) / 10, rows["rope_length"]
    assert lengths[-1] == pytest.approx(10 - hoist)
    assert abs(np.diff(lengths)).max() == pytest.approx(0.05)
    assert rows["goal"][0, 2] == hoist
    np.testing.assert_allclose(
        np.linalg.norm(rows["hook"] - rows["trolley"], axis=1), lengths, atol=1e-3
    )

    def compute_derivative(time, state):
        length = np.interp(time, times, lengths)
        return state[1] / length**2, -G * length * np.sin(state[0])

    angles = solve_ivp(
        compute_derivative, (0, 25), [np.radians(8), 0], t_eval=times, max_step=0.02
    ).y[0]
    np.testing.assert_allclose(
        np.arcsin(get_hook_offsets(rows)[:, 0] / lengths), angles, atol=0.006
    )


def test_steady_wind_deflects_rope_by_drag_over_weight():
    env = make_cranes(num_envs=8, wind_speed=10, drag_area=2, options={"sway_deg": 0})
    # Ten full periods around the new equilibrium.
    steps = round(100 * 2 * np.pi * np.sqrt(compute_equivalent_length(10, 1000) / G))
    mean_offsets = get_hook_offsets(record_motion(env, np.zeros((steps, 2)))).mean(0)
    drag = 1.2 * 2 * 10**2 / 2
    np.testing.assert_allclose(np.hypot(*mean_offsets.T), 10 * drag / (1002.5 * G), rtol=0.01)
    assert np.ptp(np.arctan2(*mean_offsets.T)) > 3


def test_gust_deviation_and_autocorrelation():
    gusts = record_motion(
        make_cranes(num_envs=500, gust_speed=2, gust_seconds=1), np.zeros((40, 2))
    )["gust"]
    assert gusts.std() == pytest.approx(2, rel=0.04)
    assert (gusts[10:] * gusts[:-10]).mean() / gusts.var() == pytest.approx(np.exp(-1), abs=0.04)


def test_noise_affects_sensors_but_not_dynamics():
    noisy, clean = (
        make_cranes(num_envs=2000, position_noise=0.02, sway_noise_deg=0.3),
        make_cranes(num_envs=2000),
    )
    for env in noisy, clean:
        record_motion(env, np.ones((3, 2)))
    np.testing.assert_array_equal(noisy.dynamics.motion["hook"], clean.dynamics.motion["hook"])
    sway = 10 * np.radians(0.3)
    for name, deviation in {"goal": 0.02, "speed": 0.02, "hook": sway, "hook_speed": sway}.items():
        assert (noisy.sensed[name] - clean.sensed[name]).std() == pytest.approx(deviation, rel=0.04)


def test_command_delay_shifts_commands_and_clears_on_reset():
    commands = np.random.default_rng(0).uniform(-1, 1, (30, 2))
    delayed = make_cranes(command_delay=0.3, observation="state", commands_seen=2)
    expected = record_motion(make_cranes(), np.vstack([np.zeros((3, 2)), commands[:-3]]))
    np.testing.assert_array_equal(record_motion(delayed, commands)["hook"], expected["hook"])
    observed = delayed.step(commands[:1], delayed.all_ids).observations[0, -4:]
    np.testing.assert_allclose(observed, commands[[0, -1]].ravel(), rtol=1e-6)
    delayed.reset(delayed.all_ids)
    assert not record_motion(delayed, np.zeros((5, 2)))["speed"].any()


def test_state_observation_has_true_speeds_and_assumed_length():
    env, misinformed = (
        gym.make(
            "rlkit/GantryCrane-v0", observation="state", rope_length=20, assumed_rope_length=assumed
        )
        for assumed in (None, 5)
    )
    assert env.reset(seed=1)[0][22] == pytest.approx(np.log(2))
    assert misinformed.reset(seed=1)[0][22] == pytest.approx(np.log(0.5))
    steps = [env.step(np.array([0.5, 0])) for _ in range(20)]
    before, after = (steps[k][4]["hook"] for k in (-3, -1))
    state = steps[-2][0]
    np.testing.assert_allclose(state[2:4], [0.5, 0], atol=1e-6)
    np.testing.assert_allclose(
        state[6:8] * np.sqrt(G * 20) / 10, (after - before)[:2] / 0.2, atol=0.01
    )


@given(seed=st.integers(0, 999), gamma=st.floats(0.9, 1), command=st.floats(0.4, 1))
def test_shaping_return_is_independent_of_outcome(seed, gamma, command):
    env = make_batched("crane", 2, reward={"shaping": 0.1, "shaping_gamma": gamma})
    env.reset(env.all_ids, [seed, seed])
    controller, totals, successes = env.controllers["pd"](env, None), [], []
    for ids in env.all_ids[:, np.newaxis]:
        rewards, step = [], None
        while step is None or not step.terminated:
            step = env.step(controller.act(ids) if ids[0] else np.full((1, 2), command), ids)
            rewards.append(step.reward_terms[0, -1])
        totals.append(gamma ** np.arange(len(rewards)) @ rewards)
        successes.append(step.success.item())
    assert successes == [False, True]
    assert totals[0] == pytest.approx(totals[1])
    assert totals[0] > 0.3


def test_slewing_load_matches_spherical_pendulum():
    env = make_cranes("slewing", options={"sway_deg": 0}, load_mass=10_000, max_slew_deg=6)
    rows = record_motion(env, np.tile([0.2, 1], (200, 1)))[:, 0]
    start, times = rows["trolley"][0], np.arange(201) / 10

    def compute_pivot(time):
        out, rate = np.minimum(time, 0.2), np.minimum(time, 3)
        radius = np.hypot(*start[:2]) + out**2 / 2 + 0.2 * (time - out)
        angle = np.arctan2(start[1], start[0]) + np.radians(rate**2 + 6 * (time - rate))
        return np.array([radius * np.cos(angle), radius * np.sin(angle), 10 + 0 * time])

    def compute_derivative(time, state):
        direction, rate = state[:3], state[3:]
        acceleration = (
            compute_pivot(time + 2e-4) - 2 * compute_pivot(time + 1e-4) + compute_pivot(time)
        ) / 1e-8
        effective_gravity = (np.array([0, 0, -G]) - acceleration) / 10
        return np.concatenate(
            [rate, effective_gravity - (effective_gravity @ direction + rate @ rate) * direction]
        )

    direction = solve_ivp(
        compute_derivative, (0, 20), [0, 0, -1, 0, 0, 0], t_eval=times, max_step=0.01
    ).y[:3]
    np.testing.assert_allclose(rows["trolley"], compute_pivot(times).T, atol=1e-5)
    np.testing.assert_allclose(rows["hook"], (compute_pivot(times) + 10 * direction).T, atol=0.03)
    assert abs(get_hook_offsets(rows)).max() > 0.5


@pytest.mark.parametrize("command", [1, -1])
def test_leaving_jib_terminates_with_failure(command):
    env = gym.make("rlkit/SlewingCrane-v0", failure_radius=99)
    radii = [
        np.hypot(*env.reset(seed=seed)[1][name][:2])
        for seed in range(99)
        for name in ("trolley", "goal")
    ]
    assert 8 <= min(radii) < max(radii) <= 30
    terminated = False
    while not terminated:
        _, reward, terminated, _, info = env.step(np.array([command, 0]))
    assert reward < -1
    assert np.hypot(*info["trolley"][:2]) == pytest.approx(19 + 16 * command, abs=0.1)


@pytest.mark.parametrize("hoist", [0, (-3, 1.8)])
def test_rope_is_stable_under_combined_conditions(hoist):
    non_finite_count, _, warnings = run_stress_test(
        "resonant", 60_000, 60, **RANGES, hoist=hoist, wind_speed=(0, 15), gust_speed=5
    )
    assert (non_finite_count, warnings) == (0, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_length": [30, 3]}, "low <= high"),
        ({"rope_length": [3, 4, 5]}, r"\[low, high\]"),
        ({"load_mass": "heavy"}, "should be a number"),
        ({"load_mass": float("nan")}, "should be from"),
        ({"rope_length": [3, 30], "hoist": 2}, "on a rope of 3 m"),
        ({"command_delay": 0.25}, "integer number of steps"),
    ],
)
def test_invalid_conditions_raise(settings, message):
    with pytest.raises(rlkit.InputError, match=message):
        gym.make("rlkit/GantryCrane-v0", **settings)
