import base64
import dataclasses
import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
from imitation.data import rollout, types

import rlkit
from rlkit.agents.gail import from_trajectories, to_trajectories
from rlkit.demos import Demonstrations, Provenance
from rlkit.files.storage import ArrayArchive, load_arrays, save_arrays
from tests.support.runs import train_tiny
from tests.support.traps import PicklePayload


@pytest.fixture(scope="module")
def demos():
    """Some of these succeed, and some time out."""
    limit = {"env.max_episode_steps": 500}
    return rlkit.record_demos(episodes=8, overrides=limit, progress=False)


def assert_episodes_equal(first, second):
    np.testing.assert_equal(*([dataclasses.asdict(e) for e in each] for each in (first, second)))


def test_save_load_round_trip(demos, tmp_path):
    assert {episode.terminated for episode in demos.episodes} == {True, False}
    demos.save(tmp_path / "new" / "demos")
    loaded = Demonstrations.load(tmp_path / "new" / "demos")
    assert_episodes_equal(loaded.episodes, demos.episodes)
    assert loaded.provenance == demos.provenance


def test_imitation_conversion_round_trip(demos):
    trajectories = to_trajectories(demos.episodes)
    transitions = rollout.flatten_trajectories(trajectories)
    assert len(transitions) == demos.summarize()["steps"]
    assert transitions.dones.sum() == sum(episode.terminated for episode in demos.episodes)
    assert_episodes_equal(from_trajectories(trajectories), demos.episodes)


def test_imitation_rollouts_keep_truncation(tmp_path):
    venv = rlkit.make_sb3_env("crane", 2, seed=0, max_episode_steps=30)
    until = rollout.make_min_episodes(2)
    trajectories = rollout.generate_trajectories(None, venv, until, np.random.default_rng(0))
    assert [e.terminated for e in from_trajectories(trajectories)] == [False, False]


def test_trajectories_without_rewards_are_stored_and_trained_on(cli, tmp_path):
    bare = types.Trajectory(np.zeros((4, 70)), np.zeros((3, 2)), None, terminal=True)
    Demonstrations(from_trajectories([bare]), Provenance({}, "a logger")).save(tmp_path / "bare")
    described = cli("demos", "info", "bare", "--json").json
    assert (described["steps"], described["mean_return"]) == (3, None)
    assert train_tiny(tmp_path / "run", overrides={"gail.demos": tmp_path / "bare"}).steps == 2048


def test_recorded_demos_equal_recipe_defaults(cli, tmp_path, tiny_run):
    recorded = cli(
        "demos", "record", "--out", "d", "--set", "env.max_episode_steps=50", "--json"
    ).json
    assert cli("demos", "info", "d", "--json").json == recorded
    assert (recorded["episodes"], recorded["source"]) == (90, "scripted controller 'operator'")
    run = train_tiny(tmp_path / "run", overrides={"gail.demos": "d"}).run
    checkpoint = "checkpoints/last.safetensors"
    assert (run / checkpoint).read_bytes() == (tiny_run / checkpoint).read_bytes()


def test_record_demos_from_gymnasium_run(cli, tmp_path):
    cli("train", "cartpole-ppo", "--steps", 1024, "--out", "teacher")
    assert (
        cli("demos", "record", "--run", "teacher", "--out", "d", "--json").json["env"]
        == "CartPole-v1"
    )
    gail = "--set", "gail.demos=d", "--set", "gail.use_actions=true"
    assert cli("train", "cartpole-ppo", "--steps", 1024, *gail, "--json").json["steps"] == 1024
    with pytest.raises(rlkit.InputError, match=r"shape \(4,\), recorded on CartPole-v1"):
        train_tiny(tmp_path / "run", overrides={"gail.demos": "d"})
    assert not (tmp_path / "run").exists()


def encode_jsonpickle(scalar):
    """Encode a NumPy scalar as jsonpickle does without its NumPy handlers."""
    kind = {"py/reduce": [{"py/type": "numpy.dtype"}, {"py/tuple": [scalar.dtype.str[1:]]}]}
    arguments = [kind, {"py/b64": base64.b64encode(scalar.tobytes()).decode()}]
    return {
        "py/reduce": [{"py/function": "numpy._core.multiarray.scalar"}, {"py/tuple": arguments}]
    }


@pytest.mark.parametrize(
    "kind", ["bool", "uint8", "int32", "int64", "float16", "float32", "float64"]
)
def test_imitation_dataset_decodes_numpy_success(kind, tmp_path):
    no, yes = map(encode_jsonpickle, np.array([0, 1], kind))
    handled = {"py/object": f"numpy.{kind}", "dtype": kind}
    infos = [
        *(
            {"is_success": flag}
            for flag in (no, yes, handled | {"value": 0}, handled | {"value": 1})
        ),
        # A repeated object, such as `np.True_`, is written as a reference.
        *({"at": [1], "a": no, "b": yes, "is_success": {"py/id": number}} for number in (2, 4)),
    ]
    episode = {"obs": [[0.0], [1.0]], "acts": [[0.0]], "rews": [1.0], "terminal": True}
    table = pa.Table.from_pylist([episode | {"infos": [json.dumps(info)]} for info in infos])
    with pa.ipc.new_stream(str(tmp_path / "data.arrow"), table.schema) as stream:
        stream.write_table(table)
    (tmp_path / "state.json").write_text('{"_data_files": [{"filename": "data.arrow"}]}')
    assert [each.success for each in Demonstrations.load(tmp_path).episodes] == [False, True] * 3


def test_recording_never_overwrites(cli, tmp_path):
    (tmp_path / "d").write_text("mine")
    assert cli("demos", "record", "--out", "d").status == 2
    assert (tmp_path / "d").read_text() == "mine"


def test_invalid_demo_files_are_rejected(demos, cli, tmp_path, tiny_run):
    demos.save(tmp_path / "good")
    arrays, description = load_arrays(tmp_path / "good", "demonstrations")
    (tmp_path / "pickled").write_bytes(pickle.dumps(PicklePayload()))
    (tmp_path / "cut").write_bytes((tmp_path / "good").read_bytes()[:-100])
    (tmp_path / "empty").touch()
    for name, saved in {
        "newer": ArrayArchive(arrays, description | {"format": 99}),
        "uneven": ArrayArchive(arrays | {"lengths": arrays["lengths"] + 1}, description),
        "nan": ArrayArchive(arrays | {"actions": arrays["actions"] * np.nan}, description),
    }.items():
        save_arrays(tmp_path / name, "demonstrations", saved)
    for name, cause in {
        "pickled": "not an rlkit demonstrations file",
        "cut": "truncated",
        "empty": "truncated",
        "missing": "no such",
        "newer": "Upgrade rlkit",
        "uneven": "corrupt",
        "nan": "NaN",
        str(tiny_run / "checkpoints/last.safetensors"): "not an rlkit demonstrations file",
    }.items():
        status, _, message = cli("demos", "info", name)
        assert status == 2
        assert name in message
        assert cause in message
    assert not (tmp_path / "sprung").exists()
