"""Custom environments and demonstrations, untrusted files, and size limits."""

import json
import pickle
import random
import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch

import rlkit
from rlkit.demos import Demonstrations
from tests.support import ROOT
from tests.support.custom_envs import Signpost
from tests.support.traps import PicklePayload

SIGNPOST = "env.id=tests.support.custom_envs:Signpost"
# Written by imitation 1.0.1's `serialize.save`: CartPole episodes of 12, 9 and 12 steps.
DATASET = ROOT / "tests/data/imitation-dataset"


@pytest.mark.parametrize("recipe", ["cartpole-ppo", "cartpole-dqn"])
def test_train_and_imitate_with_dict_observations(recipe, cli):
    flags = "--set", SIGNPOST, "--set", "agent.gamma=0.1", "--steps", 12_000
    result = cli("train", recipe, *flags, "--out", "run", "--json").json
    assert result["evaluation"]["mean_return"] == 4
    env, policy = Signpost(), rlkit.load("run")
    for seed in range(8):
        assert policy.predict(env.reset(seed=seed)[0], deterministic=True)[0] == env.answer
    with pytest.raises(rlkit.InputError, match="no part"):
        policy.predict({"sign": 0})

    assert cli("demos", "record", "--run", "run", "--set", SIGNPOST, "--out", "demos").status == 0
    gail = "--set", "gail.demos=demos", "--set", "gail.use_actions=true"
    assert cli("train", "cartpole-ppo", "--set", SIGNPOST, *gail, "--steps", 1024).status == 0


def test_train_with_tuple_observations(cli):
    cli("train", "cartpole-ppo", "--set", "env.id=Blackjack-v1", "--steps", 1024, "--out", "r")
    assert rlkit.load("r").predict((14, 10, 0))[0] in (0, 1)


def test_invalid_env_id_is_rejected(cli):
    for name, cause in {
        "pathlib:Path": "not a gymnasium.Env",
        "tests.support.custom_envs:Signpots": "no such environment",
        "nowhere:Task": "cannot import",
    }.items():
        status, _, message = cli("train", "cartpole-ppo", "--set", f"env.id={name}")
        assert (status, cause in message) == (2, True), message


def test_load_and_train_on_imitation_dataset(cli):
    episodes = Demonstrations.load(DATASET).episodes
    assert [(len(e.actions), e.terminated, e.success) for e in episodes] == [
        (12, False, True),
        (9, True, False),
        (12, False, True),
    ]
    assert episodes[0].actions.tolist() == [0, 1] * 6
    start = np.random.default_rng(1).uniform(-0.05, 0.05, 4)
    np.testing.assert_allclose(episodes[1].observations[0], start, rtol=1e-6)
    assert cli("demos", "info", DATASET, "--json").json["mean_return"] == 11
    flags = "--set", f"gail.demos={DATASET}", "--set", "gail.use_actions=true", "--steps", 1024
    assert cli("train", "cartpole-ppo", *flags).status == 0


def test_dataset_infos_execute_no_code(cli, tmp_path):
    directory = shutil.copytree(DATASET, tmp_path / "dataset")
    table = pa.ipc.open_stream(next(DATASET.glob("*.arrow"))).read_all()
    trap = {"py/reduce": [{"py/function": "builtins.open"}, {"py/tuple": ["sprung", "w"]}]}
    infos = pa.array([[json.dumps({"is_success": trap})]] * 3)
    table = table.set_column(table.column_names.index("infos"), "infos", infos)
    with pa.ipc.new_stream(next(directory.glob("*.arrow")), table.schema) as writer:
        writer.write_table(table)
    assert cli("demos", "info", directory, "--json").json["episodes"] == 3
    assert not (tmp_path / "sprung").exists()
    next(directory.glob("*.arrow")).write_bytes(b"cut")
    assert "corrupt" in cli("demos", "info", directory).err
    assert "no state.json" in cli("demos", "info", tmp_path).err


def test_pickled_trajectories_are_rejected_with_conversion_hint(cli, tmp_path):
    (tmp_path / "old.pkl").write_bytes(pickle.dumps([PicklePayload()]))
    np.savez(tmp_path / "old.npz", infos=np.array([PicklePayload()]))
    for name in "old.pkl", "old.npz":
        status, _, message = cli("train", "cartpole-ppo", "--set", f"gail.demos={name}")
        assert (status, "serialize" in message) == (2, True)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("section", ["env", "training_env"])
@pytest.mark.parametrize("command", ["eval", "resume --steps 9999", "demos record --out d --run"])
def test_untrusted_run_imports_no_module(section, command, cli, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    (tmp_path / "planted.py").write_text("open('sprung', 'w')")
    (run / "recipe.toml").write_text(
        {"env": "", "training_env": 'env.id = "crane"\n'}[section]
        + f'{section}.id = "planted:Task"'
    )
    status, _, message = cli(*command.split(), run)
    # Only training needs `training_env`.
    is_rejected = section == "env" or "resume" in command
    assert (status, f"--set {section}.id=planted:Task" in message) == (2 * is_rejected, is_rejected)
    assert "planted" not in sys.modules


def test_loading_run_does_not_unpickle_or_reseed(cli, tiny_run, monkeypatch, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    rlkit.load(run)
    rng_states = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()  # noqa: NPY002
    classes = []
    # Every unpickler raises this event. An audit hook cannot be removed, so it only records.
    sys.addaudithook(lambda event, args: event == "pickle.find_class" and classes.append(args))
    rlkit.load(run, best=True)
    assert cli("resume", run, "--steps", 2560).status == cli("eval", run).status == 0
    # numba's cache of compiled functions is a pickle, but it is not part of the run.
    assert [name for name in classes if not name[0].startswith(("numba", "numpy", "rlkit"))] == []
    final_rng_states = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()  # noqa: NPY002
    np.testing.assert_equal(final_rng_states, rng_states)


@pytest.mark.parametrize(
    "flags",
    [
        "pendulum-ppo agent.num_envs=60000",
        "crane-ppo agent.num_envs=70000",
        "crane-ppo agent.n_steps=800000",
        "crane-ppo agent.net_arch=[4096,4096] agent.n_steps=8000 agent.batch_size=1024000",
        "ship-dqn agent.buffer_size=1000000000",
        "ship-dqn env.max_targets=5000",
        "ship-dqn training_env.max_targets=200 env.targets_give_way=true agent.num_envs=60000",
        "lake-dqn env.map_name=random env.size=1000",
        "lake-q env.map_name=random env.size=100000",
    ],
)
def test_sizes_above_limits_are_rejected(flags, cli, tmp_path):
    recipe, *overrides = flags.split()
    status, _, message = cli("train", recipe, *(f"--set={override}" for override in overrides))
    assert status == 2
    assert "limit" in message or "less than or equal" in message, message
    assert not list(tmp_path.iterdir())


def test_oversized_file_is_rejected_before_reading(cli, tmp_path):
    with (tmp_path / "huge").open("wb") as sparse:
        sparse.truncate(9 * 2**30)
    for command in "demos info huge", "train ./huge", "route huge --from A --to B":
        status, _, message = cli(*command.split())
        assert (status, "limit" in message) == (2, True), message
