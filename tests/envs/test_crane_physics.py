import gymnasium as gym
import mujoco
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mujoco.batch import Batch

from benchmarks.crane_physics import (
    CRANES,
    measure_free_swing_errors,
    measure_speed_step_error,
    run_stress_test,
)
from rlkit import InputError
from rlkit.errors import NumericalError
from rlkit.mjcf.simulations import CLOCK
from rlkit.registry import make_batched
from tests.support.runs import CRANE


@pytest.mark.parametrize("sway_deg", [5, 15])
@pytest.mark.parametrize(("length", "load"), CRANES)
def test_free_swing_conserves_period_and_energy(length, load, sway_deg):
    period_error, energy_error = measure_free_swing_errors(length, load, sway_deg)
    assert abs(period_error) < 0.002
    assert abs(energy_error) < 0.02


@pytest.mark.parametrize(("length", "load"), CRANES)
def test_hook_matches_spherical_pendulum_under_speed_step(length, load):
    assert measure_speed_step_error(length, load) < 0.003 * length


@pytest.mark.parametrize("command_type", ["random", "resonant"])
@pytest.mark.parametrize(("length", "load"), CRANES)
def test_rope_is_stable_under_random_and_resonant_commands(length, load, command_type):
    non_finite_count, max_sway, warnings = run_stress_test(
        command_type, 50_000, 50, rope_length=length, load_mass=load
    )
    assert (non_finite_count, warnings) == (0, 0)
    assert max_sway < 70
    assert command_type == "random" or length == 30 or max_sway > 60


@given(
    length=st.floats(0.2, 200),
    load=st.floats(0.1, 1e6),
    rope_fraction=st.floats(1e-4, 0.24),
    segments=st.integers(4, 16),
    acceleration=st.floats(0.1, 5),
    speed=st.floats(0.1, 10),
)
def test_crane_is_stable_within_documented_segment_length(
    length, load, rope_fraction, segments, acceleration, speed
):
    non_finite_count, _, warnings = run_stress_test(
        "resonant",
        2000,
        4,
        rope_length=length,
        load_mass=max(load, 1e-3 * length),
        rope_mass_per_metre=max(rope_fraction * load / length, 1e-4),
        rope_segments=max(4, min(segments, int(length))),
        max_acceleration=acceleration,
        max_speed=speed,
    )
    assert (non_finite_count, warnings) == (0, 0)


@pytest.mark.parametrize("rope_length", [3, 10])
def test_drive_limits_are_independent_of_load(rope_length):
    env = gym.make(CRANE, rope_length=rope_length, max_speed=0.8, max_acceleration=0.5)
    _, start = env.reset(seed=0, options={"sway_deg": 15})
    for _ in range(30):
        *_, info = env.step(np.array([7.0, -0.25]))
    # 0.8 m/s after 1.6 s, and 0.2 m/s after 0.4 s.
    expected = [0.8 * 3 - 0.8 * 1.6 / 2, -(0.2 * 3 - 0.2 * 0.4 / 2), 0]
    np.testing.assert_allclose(info["trolley"] - start["trolley"], expected, atol=1e-6)


def test_hook_velocity_and_position_are_synchronous():
    env = make_batched("crane", 1)
    env.reset(env.all_ids, [0], {"sway_deg": 2})
    energies = []
    for _ in range(100):
        env.step(np.zeros((1, 2)), env.all_ids)
        motion = env.dynamics.motion[0]
        energies.append(
            9.81 * motion["hook"][2] + motion["hook_velocity"] @ motion["hook_velocity"] / 2
        )
    np.testing.assert_allclose(energies, 9.81 * 10 * (1 - np.cos(np.radians(2))), rtol=0.005)


def test_rope_has_joints_and_bends():
    env = make_batched("crane", 1, rope_segments=6, load_mass=200)
    env.reset(env.all_ids, [0], {"sway_deg": 0})
    env.step(np.ones((1, 2)), env.all_ids)
    assert env.dynamics.batch.model.nv == 2 + 3 + 2 * 5
    assert np.abs(env.dynamics.batch.qpos[0, 6:]).max() > 1e-6


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_command_raises_without_changing_state(value):
    env = make_batched("crane", 2)
    env.reset(env.all_ids, [0, 1])
    before = env.dynamics.motion.copy()
    with pytest.raises(InputError, match="NaN or infinite"):
        env.step(np.array([[1, 1], [0, value]]), env.all_ids)
    assert (env.dynamics.motion == before).all()


def test_unstable_simulation_raises_and_recovers_on_reset():
    env = make_batched("crane", 2)
    env.reset(env.all_ids, [0, 1])
    env.dynamics.batch.qvel[1] = np.nan
    with pytest.raises(NumericalError, match="unstable"):
        env.step(np.zeros((2, 2)), env.all_ids)
    env.reset(env.all_ids)
    assert np.isfinite(env.step(np.zeros((2, 2)), env.all_ids).observations).all()


def test_mujoco_profiler_is_disabled_only_during_step(monkeypatch):
    env = make_batched(CRANE, 1)
    env.reset(env.all_ids, [0])
    batch, clocks = env.dynamics.batch, []
    step = Batch.step
    monkeypatch.setattr(Batch, "step", lambda *args: (clocks.append(CLOCK.value), step(*args)))
    env.step(np.zeros((1, 2)), env.all_ids)
    data = mujoco.MjData(batch.model)
    mujoco.mj_step(batch.model, data)
    assert clocks == [None]
    assert data.timer[mujoco.mjtTimer.mjTIMER_STEP].duration > 0


def test_trajectories_are_independent_of_batch_size():
    observations = []
    for num_envs in 2, 200:
        env = make_batched(CRANE, num_envs, rope_length=(3, 30))
        env.reset(env.all_ids, range(num_envs))
        steps = [env.step(np.full((num_envs, 2), np.sin(k)), env.all_ids) for k in range(20)]
        observations.append(steps[-1].observations[:2])
    np.testing.assert_array_equal(*observations)
