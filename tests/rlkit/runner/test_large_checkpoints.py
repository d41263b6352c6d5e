"""Checkpoints of large replay buffers: memory use, file size and recovery after an exception."""

import json
import os
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies

import rlkit
from rlkit.files.storage import ArrayArchive, load_arrays, save_arrays, serialize_archive
from rlkit.runner.loop import checkpoints
from rlkit.runs.directory import RunDirectory
from tests.support.runs import assert_same_run

DTYPES = st.sampled_from(["?", "u1", "i2", "<i4", ">i4", "u8", "f2", "f4", "f8"])
ARRAYS = array_strategies.arrays(DTYPES, array_strategies.array_shapes(min_dims=0, min_side=0))


class WideObservations(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (8192,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, discrete=False):
        if discrete:
            self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(8192, np.float32), {}

    def step(self, action):
        return self.np_random.random(8192, np.float32), 1.0, False, False, {}


def make_recipe(algorithm, steps):
    """Return a recipe that fills its replay buffer, with 32 KiB per observation."""
    agent = {"algorithm": algorithm, "net_arch": [2], "num_envs": 2, "batch_size": 4}
    agent |= {"buffer_size": 1000, "learning_starts": steps - 4}
    env = {"id": WideObservations, "max_episode_steps": 100, "discrete": algorithm == "dqn"}
    return {"steps": steps, "eval_episodes": 1, "env": env, "agent": agent}


@given(st.dictionaries(st.text(min_size=1), ARRAYS, max_size=5))
def test_safetensors_library_reads_written_arrays(arrays):
    arrays = {name: array.T for name, array in arrays.items()}
    loaded = safetensors.numpy.load(serialize_archive("checkpoint", ArrayArchive(arrays, {})))
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        assert (loaded[name].shape, loaded[name].dtype.name) == (array.shape, array.dtype.name)
        np.testing.assert_array_equal(loaded[name], array)


def test_saved_file_mode_follows_umask(tmp_path):
    save_arrays(tmp_path / "arrays", "checkpoint", ArrayArchive({"a": np.zeros(1)}, {}))
    (tmp_path / "reference").touch()
    assert (tmp_path / "arrays").stat().st_mode == (tmp_path / "reference").stat().st_mode


def test_policy_loads_from_checkpoint_over_8_gib(tmp_path):
    size = 9 * 2**30
    header = {
        "__metadata__": {"rlkit": json.dumps({"kind": "checkpoint", "format": 3})},
        "policy.q": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "learner.replay": {"dtype": "U8", "shape": [size], "data_offsets": [1, 1 + size]},
    }
    encoded, path = json.dumps(header).encode(), tmp_path / "sparse.safetensors"
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + b"\x07")
    os.truncate(path, path.stat().st_size + size)
    assert load_arrays(path, "checkpoint", "policy.").arrays["policy.q"].tolist() == [7]


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "tqc"])
def test_saving_adds_at_most_a_quarter_of_buffer_memory(algorithm, monkeypatch, tmp_path):
    save_if_due, peaks = checkpoints.CheckpointManager.save_if_due, []

    def trace_save(manager, force):
        tracemalloc.start()
        save_if_due(manager, force)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    monkeypatch.setattr(checkpoints, "_MAX_SNAPSHOT_BYTES", 2**20)
    monkeypatch.setattr(checkpoints.CheckpointManager, "save_if_due", trace_save)
    run = rlkit.train(make_recipe(algorithm, 1100), out=tmp_path, progress=False).run
    file_size = RunDirectory(run).last_path.stat().st_size
    assert file_size > 1000 * 8192 * 4
    assert max(peaks) < file_size / 4


def test_exception_with_large_checkpoint_leaves_resumable_run(monkeypatch, tmp_path):
    recipe, step, call_numbers = make_recipe("dqn", 300), WideObservations.step, iter(range(999))
    expected = rlkit.train(recipe, out=tmp_path / "expected", progress=False).run
    monkeypatch.setattr(checkpoints, "_MAX_SNAPSHOT_BYTES", 2**21)
    monkeypatch.setattr(checkpoints, "_SNAPSHOT_TIME_FRACTION", 1e9)
    monkeypatch.setattr(
        WideObservations, "step", lambda *args: 1 / 0 if next(call_numbers) == 250 else step(*args)
    )
    with pytest.raises(ZeroDivisionError, match=r"rlkit resume .* at step"):
        rlkit.train(recipe, out=tmp_path / "failed", progress=False)
    assert RunDirectory(tmp_path / "failed").last_path.stat().st_size > 2**21
    assert_same_run(expected, rlkit.resume(tmp_path / "failed", trust=True, progress=False).run)
