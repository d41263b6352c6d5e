import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rlkit
from rlkit.errors import NumericalError
from rlkit.files.storage import load_arrays
from rlkit.runs.directory import RunDirectory
from rlkit.runs.tensorboard_events import read_scalar_series
from tests.support import ROOT, sample_runs, user_components
from tests.support.runs import (
    RUNS,
    SAME_FILES,
    SMALL,
    TINY,
    TINY_FLAGS,
    assert_same_run,
    read_logged_scalars,
    train_tiny,
    train_until_paused,
)
from tests.support.user_components import get_import_path


@pytest.mark.parametrize("name", ["ppo", "gail", "dqn", "q"])
def test_resume_after_repeated_kills_is_exact(name, tmp_path):
    recipe, overrides = RUNS[name]
    if name == "gail":
        # Recurrent PPO with GAIL, and a custom extractor and loss that use the global RNGs.
        custom_code = {
            "features": get_import_path(user_components.Encoder),
            "losses": get_import_path(user_components.compute_reconstruction_loss),
        }
        overrides = overrides | {"agent": custom_code}
    command = [
        sys.executable,
        "-m",
        "tests.support.crash_injection",
        tmp_path,
        recipe,
        json.dumps(overrides),
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "killed")
    assert not list(tmp_path.rglob("*.partial*"))


@pytest.mark.parametrize("name", ["ppo", "gail", "gymnasium-q", "gymnasium-dqn", "warehouse-dqn"])
def test_resume_after_pause_is_exact(name, tmp_path, capsys):
    recipe, overrides = RUNS[name]
    uninterrupted = rlkit.train(
        recipe, out=tmp_path / "uninterrupted", overrides=overrides, progress=False
    )
    resumed = rlkit.resume(train_until_paused(2000, recipe, overrides, tmp_path / "paused"))
    assert_same_run(uninterrupted.run, resumed.run)
    assert "none has to restart" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_and_lock_rejects_second_process(number, cli, tmp_path):
    flags = "--steps", str(10**10), "--out", "run", "--set", f"checkpoint_every={10**10}"
    command = [Path(sys.executable).with_name("rlkit"), "train", "lake-q", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while "time/fps" not in read_scalar_series(tmp_path / "run"):
                assert process.poll() is None
                time.sleep(0.05)
            status, _, message = cli("resume", "run")
        finally:
            process.send_signal(number)
        stderr = process.communicate()[1]
    assert (status, "Another process" in message) == (2, True)
    steps = max(read_scalar_series(tmp_path / "run")["time/fps"])
    assert process.returncode == 1
    assert (
        f"`rlkit resume run` continues from run/checkpoints/last.safetensors, at step {steps:,}"
        in stderr
    )
    assert cli("resume", "run", "--steps", steps + 5, "--json").json["steps"] == steps + 5


def test_finished_run_is_unchanged_or_extended(cli, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    assert cli("resume", run, "--json").json["steps"] == 2048
    assert_same_run(run, tiny_run)
    assert "already taken 2,048" in cli("resume", run, "--steps", 1000).err
    longer = cli("resume", run, "--steps", 4096, "--json")
    assert longer.json["steps"] == 4096
    assert "stretched from 2,048 to 4,096" in longer.err
    rates = read_scalar_series(run)["train/learning_rate"]
    assert list(rates) == list(range(512, 4097, 512))
    assert rates[2560] == pytest.approx(3e-4 / 2)
    assert json.loads((run / "run.json").read_text())["resumed"][0]["changes"] == {"steps": 4096}
    assert cli("resume", run, "--json").json["seconds"] == 0


def test_resume_reports_differences_and_rejects_fixed_keys(cli, tmp_path):
    run = train_until_paused(1000, "crane-ppo", TINY, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"cpu": "abacus"}))
    recipe = (run / "recipe.toml").read_bytes()
    for change, message in {
        "seed=3": "cannot change",
        "agent.net_arch=[8]": "--set init_from=RUN",
        "env.rope_length=3": "--set init_from=RUN",
        "agent.gama=1": "Did you mean",
    }.items():
        status, _, stderr = cli("resume", run, "--set", change)
        assert (status, message in stderr) == (2, True), stderr
    assert (run / "recipe.toml").read_bytes() == recipe
    status, _, stderr = cli("resume", run)
    assert status == 0
    assert "cpu was abacus" in stderr


def test_nondeterministic_env_reports_inexact_resume(cli, tmp_path):
    name = "tests.support.custom_envs:UnseedableEnv"
    run = train_until_paused(2000, "cartpole-dqn", SMALL | {"env.id": name}, tmp_path / "run")
    assert f"--set env.id={name}" in cli("resume", run).err
    result = cli("resume", run, "--set", f"env.id={name}", "--json")
    assert result.json["steps"] == 4096
    assert "not exact. Not restored: state of" in result.err


def test_resume_uses_saved_demonstrations(tmp_path):
    rlkit.record_demos(episodes=2, out=tmp_path / "demos", progress=False)
    overrides = TINY | {"gail.demos": tmp_path / "demos"}
    uninterrupted = train_tiny(tmp_path / "uninterrupted", overrides=overrides).run
    paused = train_until_paused(1000, "crane-gail", overrides, tmp_path / "paused")
    (tmp_path / "demos").unlink()
    assert_same_run(uninterrupted, rlkit.resume(paused, progress=False).run)


def test_truncated_checkpoint_falls_back_to_previous(cli, tmp_path):
    uninterrupted = train_tiny(tmp_path / "uninterrupted", overrides={"checkpoint_every": 512}).run
    run = shutil.copytree(uninterrupted, tmp_path / "run")
    os.truncate(run / SAME_FILES[0], 5000)
    status, _, message = cli("eval", run)
    assert status == 2
    assert "truncated" in message
    assert "previous.safetensors" in message
    assert "previous.safetensors, at step 1,536" in cli("resume", run).err
    assert_same_run(uninterrupted, run)


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("q", "policy.first_move"),
        ("q", "learner.episode.state"),
        ("gymnasium-dqn", "learner.replay.actions"),
    ],
)
def test_out_of_range_checkpoint_indices_are_rejected(name, array, cli, tmp_path):
    run = RunDirectory(train_until_paused(1000, *RUNS[name], tmp_path / "run"))
    saved = load_arrays(run.last_path, "checkpoint")
    saved.arrays[array] += 10**9
    run.save_checkpoint(saved)
    status, _, message = cli("resume", run.path)
    assert (status, "does not fit" in message) == (2, True)


def test_full_disk_preserves_last_checkpoint(cli, monkeypatch, tmp_path, tiny_run):
    def fail_second_checkpoint(path, content):
        if "last" in path.name and (tmp_path / "run" / SAME_FILES[0]).exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fsync(descriptor):
        for partial in tmp_path.rglob("*.partial*"):
            fail_second_checkpoint(partial, descriptor)

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", fsync)
        flags = "--set", "checkpoint_every=1000", "--out", "run"
        status, _, message = cli("train", "crane-gail", *TINY_FLAGS, *flags)
    assert status == 1
    assert "No space left" in message
    assert "last.safetensors, at step 1,024" in message
    assert cli("resume", "run").status == 0
    assert_same_run(tmp_path / "run", tiny_run)


@pytest.mark.parametrize("recipe", ["cartpole-ppo", "cartpole-dqn"])
@pytest.mark.parametrize(("broken", "cause"), [(0, "observation"), (1, "reward")])
def test_env_nan_is_reported_and_not_saved(recipe, broken, cause, tmp_path):
    task = {"id": "tests.support.custom_envs:NanEnv", "after": 150, "broken": broken}
    with pytest.raises(NumericalError, match=f"NaN or infinite {cause}.*last.safetensors, at step"):
        rlkit.train(recipe, out=tmp_path, overrides=SMALL | {"env": task}, progress=False)
    assert np.isfinite(rlkit.load(tmp_path).predict(np.zeros(5))[0])


def test_diverged_run_resumes_with_lower_learning_rate(cli, tmp_path):
    run = train_until_paused(1000, *RUNS["gymnasium-dqn"], tmp_path / "run")
    saved = (run / SAME_FILES[0]).read_bytes()
    status, _, message = cli("resume", run, "--set", "agent.learning_rate=1e30")
    assert status == 1
    assert "loss is not finite" in message
    assert "at step 1,008" in message
    assert (run / SAME_FILES[0]).read_bytes() == saved
    assert cli("resume", run, "--set", "agent.learning_rate=1e-3").status == 0


def test_best_policy_has_highest_training_return(cli, tmp_path):
    overrides = RUNS["ppo"][1] | {"agent.learning_rate": 0.3}
    run = rlkit.train("pendulum-ppo", out=tmp_path / "run", overrides=overrides, progress=False).run
    returns = pd.Series(read_scalar_series(run)["rollout/ep_rew_mean"])
    steps = RunDirectory.open(run).load_policy(best=True).description["steps"]
    assert returns[steps] == returns.max()
    assert steps < 4096
    scores = [cli("eval", run, *flag, "--episodes", 2, "--json").json for flag in ((), ["--best"])]
    assert scores[0] != scores[1]


@pytest.mark.parametrize(
    "fixture_path",
    sorted(path.parent for path in ROOT.glob("tests/data/format-*/*/run.json")),
    ids=lambda p: f"{p.parent.name}-{p.name}",
)
def test_stored_formats_load_and_resume(fixture_path, cli, tmp_path):
    run = shutil.copytree(fixture_path, tmp_path / "run")
    expected = json.loads((run / "expected.json").read_text())["actions"]
    np.testing.assert_allclose(sample_runs.predict_expected_observations(run), expected, atol=1e-5)
    saved = json.loads((run / "evaluation.json").read_text())
    scored = cli("eval", run, "--trust", "--episodes", 2, "--json").json
    assert scored["mean_return"] == pytest.approx(saved["mean_return"], rel=1e-3)
    assert cli("resume", run, "--trust", "--json").json["steps"] == saved["steps"]

    table, before = (run / "episodes.csv").read_text(), read_logged_scalars(run)
    longer = cli("resume", run, "--trust", "--steps", 2 * saved["steps"], "--json")
    assert longer.json["steps"] == 2 * saved["steps"]
    assert ("policy alone" in longer.err) == (fixture_path.parent.name == "format-1")
    assert (run / "episodes.csv").read_text().startswith(table)
    assert all(
        read_logged_scalars(run)[tag][: len(points)] == points for tag, points in before.items()
    )
    assert cli("demos", "info", fixture_path.parent / "demos", "--json").json["steps"] == 20
