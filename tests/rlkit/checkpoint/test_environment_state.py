"""An environment resumes to the same bits, or the result names what was not restored."""

import importlib.util
import itertools
import json
import random
from contextlib import closing
from functools import partial

import gymnasium as gym
import mujoco
import numpy as np
import pandas as pd
import pytest
from gymnasium.envs.mujoco.inverted_pendulum_v5 import InvertedPendulumEnv
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.monitor import Monitor

import rlkit
from rlkit.batched.action_selection import RandomController
from rlkit.checkpoint import environment
from rlkit.checkpoint.environment import get_env_state, load_env_state
from rlkit.checkpoint.fallback import AttributeTracker
from rlkit.checkpoint.migration import load_legacy_episodes
from rlkit.checkpoint.serialization import decode_state, encode_state
from rlkit.checkpoint.state_dict import RestoreResult, encode_rng_state
from rlkit.mjcf import MujocoTask
from rlkit.registry import make_batched
from tests.support import edge_case_envs
from tests.support import stateful_envs as envs
from tests.support.runs import assert_same_run, train_until_paused

SLIDER = """<mujoco><worldbody><body><joint name="x" type="slide"/><geom size=".1"/></body>
</worldbody><actuator><motor joint="x" ctrlrange="-1 1"/></actuator></mujoco>"""
TINY_PPO = {"steps": 640, "eval_episodes": 1, "checkpoint_every": 64} | {
    "agent": {"num_envs": 2, "n_steps": 32, "batch_size": 64, "n_epochs": 1, "net_arch": [8]}
}
EXTERNAL_STATE = {}


def get_env_id(cls):
    return cls if isinstance(cls, str) else f"{cls.__module__}:{cls.__name__}"


def run_steps(env, seed, step_count, before_step=lambda env: None):
    controller, outputs = RandomController(env, seed), []
    for _ in range(step_count):
        before_step(env)
        outputs.append(step := env.step(controller.act(env.all_ids), env.all_ids))
        if len(ids := np.flatnonzero(step.terminated | step.truncated)):
            outputs.append(env.reset(ids))
    return outputs


def resume_env(cls, step_count=150, before_step=lambda env: None, **settings):
    """Load a state into a new batch. Return the result, and whether both continue identically."""
    make_env = partial(make_batched, get_env_id(cls), 2, exact=True, **settings)
    with closing(make_env()) as env:
        env.track_state()
        env.reset(env.all_ids, [3, 4])
        run_steps(env, 0, step_count, before_step)
        state = encode_state(get_env_state(env))
        expected = run_steps(env, 1, 100), encode_state(get_env_state(env))
    EXTERNAL_STATE.clear()
    with closing(make_env()) as env:
        env.track_state()
        result = load_env_state(env, decode_state(state))
        actual = run_steps(env, 1, 100), encode_state(get_env_state(env))
    try:
        np.testing.assert_equal(actual[0], expected[0])
    except AssertionError:
        return result, False
    # Later checkpoints are identical too.
    if not result.unrestored and not EXTERNAL_STATE:
        np.testing.assert_equal(actual[1], expected[1])
    return result, True


class CountingPendulum(InvertedPendulumEnv):
    episode_count = 0

    def reset_model(self):
        self.episode_count += 1
        self.model.body_mass[1] = self.np_random.uniform(5, 15)
        self.init_qpos[0] = self.episode_count / 1000
        self.position_view = self.data.qpos[:1]
        return super().reset_model()

    def step(self, action):
        return super().step(action - self.position_view)


class DriftingPendulum(InvertedPendulumEnv):
    def reset_model(self):
        self.model.body_mass[1] *= 1.01
        return super().reset_model()


class CountingSlider(MujocoTask):
    mjcf, episode_count = SLIDER, 0

    def start(self, ids):
        self.episode_count += len(ids)
        self.physics.qpos[ids, 0] = self.episode_count + np.random.normal(size=len(ids))  # noqa: NPY002

    def reward(self, ids, actions):
        return self.physics.qpos[ids, 0]

    def terminated(self, ids):
        return self.elapsed_steps[ids] > 8 + 3 * ids


class PartialStateDictSlider(CountingSlider):
    def state_dict(self):
        return {"episode_count": self.episode_count}

    def load_state_dict(self, state):
        self.episode_count = state["episode_count"]


class NativeTask(envs.CountingTask):
    """Holds an `MjData` for each environment, which only replay can rebuild."""

    def __init__(self, settings, num_envs, threads=1):
        super().__init__(settings, num_envs, threads)
        self.model = mujoco.MjModel.from_xml_string(SLIDER)
        self.datas = [mujoco.MjData(self.model) for _ in range(num_envs)]

    def _start(self, ids, options):
        for index in ids:
            mujoco.mj_resetData(self.model, self.datas[index])
            self.datas[index].qvel[0] = self.episode_count
        return super()._start(ids, options)

    def _advance(self, actions, ids):
        for index in ids:
            mujoco.mj_step(self.model, self.datas[index])
            self.states[index, 1] = self.datas[index].qpos[0]
        return super()._advance(actions, ids)


class UnreplayableEnv(gym.Env):
    """Defines the whole contract, and counts its steps outside its attributes."""

    observation_space, action_space = gym.spaces.Box(0, np.inf, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.load_state_dict({"count": getattr(self, "count", 0)})
        return np.float32([self.count]), {}

    def step(self, action):
        EXTERNAL_STATE["steps"] = EXTERNAL_STATE.get("steps", 0) + 1
        self.count = next(self.counter)
        info = {"action_mask": np.arange(2) == self.count % 2}
        return np.float32([self.count]), action + self.np_random.random(), False, False, info

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count, self.counter = state["count"], itertools.count(state["count"] + 1)


class ModuleStateEnv(envs.Point):
    def step(self, action):
        EXTERNAL_STATE["steps"] = EXTERNAL_STATE.get("steps", 0) + 1
        return super().step(action + np.float32(EXTERNAL_STATE["steps"] / 1000))


class IncompleteStateDictEnv(envs.ErrorHistory):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class UnseededEnv(envs.Point):
    def __init__(self):
        self.rng = np.random.default_rng()

    def step(self, action):
        return super().step(action + self.rng.random())


def sample_noise(info):
    return info["previous_action"] + np.random.normal()  # noqa: NPY002


LIBRARY_WRAPPERS = [
    gym.wrappers.RecordEpisodeStatistics,
    Monitor,
    partial(gym.wrappers.StickyAction, repeat_action_probability=0.3),
    partial(gym.wrappers.FrameStackObservation, stack_size=3),
]
USER_WRAPPERS = [envs.OffsetWrapper, envs.IteratorWrapper]


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (envs.SampledGoals, {}),
        (UnseededEnv, {}),
        (envs.PartialStateDict, {}),
        (envs.CountingTask, {}),
        (CountingPendulum, {}),
        (CountingSlider, {}),
        (PartialStateDictSlider, {}),
        (NativeTask, {}),
        (edge_case_envs.CraneSubclass, {"max_episode_steps": 20}),
        (edge_case_envs.make_wrapped_crane, {"max_episode_steps": 20}),
        ("Pendulum-v1", {"wrappers": LIBRARY_WRAPPERS, "max_episode_steps": 20}),
        ("Pendulum-v1", {"wrappers": USER_WRAPPERS, "max_episode_steps": 20}),
        ("crane", {"wrappers": LIBRARY_WRAPPERS + USER_WRAPPERS[1:], "max_episode_steps": 20}),
        ("crane", {"extra_observations": [sample_noise], "max_episode_steps": 20}),
        (envs.CountingTask, {"wrappers": LIBRARY_WRAPPERS}),
    ],
)
@pytest.mark.parametrize("step_count", [3, 603])
def test_environment_resumes_exactly(cls, settings, step_count):
    assert resume_env(cls, step_count, **settings) == (RestoreResult(), True)


@pytest.mark.skipif(not importlib.util.find_spec("ale_py"), reason="ale-py is not installed")
def test_atari_with_sticky_actions_resumes_exactly(monkeypatch):
    monkeypatch.setattr(AttributeTracker, "estimate_cost", lambda *_: 10)
    settings = {"frameskip": 1, "wrappers": [AtariWrapper], "max_episode_steps": 200}
    assert resume_env("ale_py:ALE/Breakout-v5", 70, **settings) == (RestoreResult(), True)


def test_custom_state_dict_replaces_replay():
    assert resume_env(UnreplayableEnv) == (RestoreResult(), True)
    assert EXTERNAL_STATE["steps"] == 2 * 100


def test_attribute_set_by_a_callback_is_restored():
    def move_goal(env):
        env.map_gym_envs([0], lambda e: setattr(e.unwrapped, "goal", e.unwrapped.position + 1))

    assert resume_env(envs.Point, before_step=move_goal) == (RestoreResult(), True)


def test_simulator_replays_from_a_snapshot_after_an_external_change():
    steps = itertools.count()

    def change_frame_skip(env):
        if next(steps) == 2:
            env.map_gym_envs([0, 1], lambda e: setattr(e.unwrapped, "frame_skip", 1))

    result = resume_env(CountingPendulum, 7, change_frame_skip, max_episode_steps=5)
    assert result == (RestoreResult(), True)


@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        (envs.IteratorGoals, "IteratorGoals.goals (generator)"),
        (DriftingPendulum, "DriftingPendulum.model (MjModel)"),
        (ModuleStateEnv, "state of ModuleStateEnv outside its attributes"),
        (IncompleteStateDictEnv, "outside its attributes or state_dict"),
    ],
)
def test_unrestored_state_is_named(cls, expected, monkeypatch):
    monkeypatch.setattr(environment, "_MAX_GYMNASIUM_SNAPSHOT_INTERVAL", 100)
    result, is_identical = resume_env(cls, 3003 if cls is DriftingPendulum else 1003)
    assert not is_identical
    assert expected in "; ".join(result.unrestored)


class DataFrameGoals(envs.Point):
    def __init__(self):
        self.table = pd.DataFrame({"goal": [0.1]})

    def compute_goal(self):
        self.table.iloc[0, 0] += 0.01
        return self.table.goal.sum()


@pytest.mark.parametrize("cls", [envs.IteratorGoals, DataFrameGoals, DriftingPendulum])
def test_replay_rebuilds_unserializable_objects_within_the_maximum_interval(cls):
    assert resume_env(cls, 300) == (RestoreResult(), True)


def test_snapshot_count_does_not_grow_with_episodes(monkeypatch):
    calls, state_dict = [], AttributeTracker.state_dict
    monkeypatch.setattr(AttributeTracker, "state_dict", lambda t: calls.append(t) or state_dict(t))
    with closing(make_batched(get_env_id(envs.LargeVisitTable), 1, exact=True)) as env:
        env.track_state()
        env.reset(env.all_ids, [0])
        run_steps(env, 0, 17 * 200)
    assert 1 <= len(calls) <= 2


@pytest.mark.parametrize("cls", [envs.GeneratedEnv, envs.GeneratedTask])
def test_generated_state_resumes_exactly_or_is_named(cls, monkeypatch):
    # Frequent snapshots keep the runs short, and make replay start from a changed state.
    monkeypatch.setattr(AttributeTracker, "estimate_cost", lambda *_: 12)
    monkeypatch.setattr(environment, "_MAX_GYMNASIUM_SNAPSHOT_INTERVAL", 50)
    monkeypatch.setattr(environment, "_MAX_TASK_SNAPSHOT_INTERVAL", 25)
    named_seeds = []
    for seed in range(20):
        step_count = random.Random(seed).randrange(1, 200)
        result, is_identical = resume_env(cls, step_count, graph_seed=seed)
        assert is_identical or ".graph.opaque" in result.unrestored[0], seed
        named_seeds += [seed] * bool(result.unrestored)
    assert named_seeds
    assert all(seed % 5 == 4 for seed in named_seeds)


@pytest.mark.parametrize(
    "cls", [envs.ErrorHistory, envs.LargeVisitTable, envs.CountingTask, CountingSlider]
)
def test_run_repeats_and_resumes_to_the_same_bits(cls, tmp_path, capsys):
    overrides = TINY_PPO | {"env.id": get_env_id(cls)}
    expected = rlkit.train("pendulum-ppo", out=tmp_path / "a", overrides=overrides, progress=False)
    np.random.random(), random.random()  # noqa: NPY002
    paused = train_until_paused(300, "pendulum-ppo", overrides, tmp_path / "b")
    assert_same_run(expected.run, rlkit.resume(paused, trust=True, progress=False).run)
    assert "not exact" not in capsys.readouterr().err


class Killed(BaseException):
    """Like SIGKILL, it leaves only the last periodic checkpoint."""


@pytest.mark.parametrize("seed", [3, 9])
def test_killed_run_resumes_exactly_or_names_the_attribute(seed, tmp_path, monkeypatch, capsys):
    overrides = TINY_PPO | {"env.id": get_env_id(envs.GeneratedEnv), "env.graph_seed": seed}
    train = partial(rlkit.train, "pendulum-ppo", overrides=overrides, progress=False)
    steps, step = iter(range(random.Random(seed).randrange(400, 600), -1, -1)), envs.Point.step

    monkeypatch.setattr(environment, "_MAX_GYMNASIUM_SNAPSHOT_INTERVAL", 50)

    def step_until_killed(env, action):
        if not next(steps):
            raise Killed
        return step(env, action)

    monkeypatch.setattr(envs.Point, "step", step_until_killed)
    with pytest.raises(Killed):
        train(out=tmp_path / "killed")
    monkeypatch.setattr(envs.Point, "step", step)
    rlkit.resume(tmp_path / "killed", trust=True, progress=False)
    message = capsys.readouterr().err
    if seed % 5 == 4:
        assert "This resume is not exact. Not restored: GeneratedEnv.graph.opaque" in message
    else:
        assert "not exact" not in message
        assert_same_run(train(out=tmp_path / "uninterrupted").run, tmp_path / "killed")


def test_format_3_episodes_and_attributes_are_restored():
    """The arrays describe a first episode with seed 3, two steps, and a stored `goal`."""
    attributes = {"goal": 0.5, "history": {"dict": [["errors", {"list": [2.0]}]]}}
    arrays = {"seeds": [3], "streams.seeds": [3], "streams.used": [False] * 3, "streams.steps": 2}
    state = json.dumps({"attributes": [[attributes]], "arrays": arrays})
    stored = {
        "starts": np.uint64([encode_rng_state(np.random.PCG64(3).state)]),
        "lengths": np.array([2]),
        "actions": np.ones((2, 1), np.float32),
        "observations": np.float32([[0.4, 0.5]]),
        "state": np.frombuffer(state.encode(), np.uint8),
    }
    with closing(make_batched(get_env_id(envs.ErrorHistory), 1, exact=True)) as env:
        env.track_state()
        assert load_legacy_episodes(env, stored, [0]) == RestoreResult()
        assert env.envs[0].unwrapped.history["errors"] == pytest.approx([2, 0.3, 0.1])
        stored["actions"] *= -1
        assert not load_legacy_episodes(env, stored, [0]).episodes_restored


def test_resume_reports_state_outside_attributes(tmp_path, capsys):
    overrides = TINY_PPO | {"env.id": get_env_id(ModuleStateEnv), "env.max_episode_steps": 17}
    paused = train_until_paused(1, "pendulum-ppo", overrides, tmp_path)
    rlkit.resume(paused, trust=True, progress=False)
    assert "Not restored: state of ModuleStateEnv outside" in capsys.readouterr().err


def test_state_dict_requires_tracking():
    with pytest.raises(rlkit.InputError, match=r"track_state\(\) before reset"):
        make_batched("crane", 1).state_dict()
