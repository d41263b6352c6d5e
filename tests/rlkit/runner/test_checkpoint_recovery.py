"""Recovery from signals, exceptions, corrupt files and full disks."""

import copy
import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import rlkit
from rlkit.batched import Video
from rlkit.rendering.video import save_video
from rlkit.runs.directory import RunDirectory
from tests.support import edge_case_envs
from tests.support.runs import RUNS, TINY, assert_same_run, train_tiny, train_until_paused

RLKIT = Path(sys.executable).with_name("rlkit")


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*.*")}


@pytest.mark.parametrize("finished", [True, False])
def test_resume_rejects_missing_checkpoint(finished, cli, tmp_path):
    if finished:
        run = train_tiny(tmp_path / "run", overrides={"checkpoint_every": 512}).run
    else:
        run = train_until_paused(1000, "crane-ppo", TINY, tmp_path / "run")
    (run / "checkpoints/last.safetensors").unlink()
    before = read_directory(run)
    status, _, message = cli("resume", run)
    assert (status, "last.safetensors is missing" in message) == (2, True)
    assert read_directory(run) == before


@pytest.mark.parametrize("name", ["gymnasium-dqn", "gymnasium-q", "ppo"])
def test_timed_checkpoints_do_not_change_scalars(name, monkeypatch, tmp_path):
    recipe, overrides = RUNS[name]
    overrides = {key: value for key, value in overrides.items() if key != "checkpoint_every"}
    overrides["steps"] = 1500
    uninterrupted = rlkit.train(
        recipe, out=tmp_path / "uninterrupted", overrides=overrides, progress=False
    ).run
    save, saved = RunDirectory.save_checkpoint, []

    def interrupt_after_third_save(run, checkpoint):
        save(run, checkpoint)
        saved.append(checkpoint.description["steps"])
        if len(saved) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr("rlkit.runner.loop.checkpoints.SAVE_INTERVAL_SECONDS", 0)
        patched.setattr("rlkit.runner.loop.checkpoints._SAVE_TIME_FRACTION", 1e9)
        patched.setattr(RunDirectory, "save_checkpoint", interrupt_after_third_save)
        with pytest.raises(KeyboardInterrupt):
            rlkit.train(recipe, out=tmp_path / "cut", overrides=overrides, progress=False)
    assert 0 < saved[-1] < 500
    assert_same_run(uninterrupted, rlkit.resume(tmp_path / "cut", progress=False).run)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_signal_between_log_steps_saves_without_logging(number, monkeypatch, tmp_path):
    overrides = {"env.id": "tests.support.edge_case_envs:Cue", "steps": 3000, "eval_episodes": 1}
    uninterrupted = rlkit.train(
        "cartpole-dqn", out=tmp_path / "uninterrupted", overrides=overrides
    ).run
    compute_reward, calls = edge_case_envs.Cue.compute_reward, iter(range(10**6))

    def send_signal_once(env, action):
        if next(calls) == 2050:
            os.kill(os.getpid(), number)
        return compute_reward(env, action)

    monkeypatch.setattr(edge_case_envs.Cue, "compute_reward", send_signal_once)
    with pytest.raises(KeyboardInterrupt, match="at step 2,064"):
        rlkit.train("cartpole-dqn", out=tmp_path / "cut", overrides=overrides)
    assert_same_run(uninterrupted, rlkit.resume(tmp_path / "cut", overrides=overrides).run)


def test_second_sigterm_interrupts_immediately(monkeypatch, tmp_path):
    reached = []

    def send_two_sigterms(env, action):
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGTERM)
            reached.append(1)

    monkeypatch.setattr(edge_case_envs.Cue, "compute_reward", send_two_sigterms)
    with pytest.raises(KeyboardInterrupt):
        rlkit.train(
            "cartpole-ppo", out=tmp_path, overrides={"env.id": "tests.support.edge_case_envs:Cue"}
        )
    assert reached == [1]


@pytest.mark.parametrize("recipe", ["cartpole-ppo", "cartpole-dqn"])
def test_env_exception_leaves_exact_checkpoint(recipe, monkeypatch, tmp_path):
    overrides = {"env.id": "tests.support.edge_case_envs:Cue", "steps": 4000, "eval_episodes": 1}
    uninterrupted = rlkit.train(recipe, out=tmp_path / "uninterrupted", overrides=overrides).run
    compute_reward, calls = edge_case_envs.Cue.compute_reward, iter(range(10**6))
    monkeypatch.setattr(
        edge_case_envs.Cue,
        "compute_reward",
        lambda *a: 1 / 0 if next(calls) == 3500 else compute_reward(*a),
    )
    with pytest.raises(ZeroDivisionError, match=r"rlkit resume .* at step"):
        rlkit.train(recipe, out=tmp_path / "cut", overrides=overrides)
    assert_same_run(uninterrupted, rlkit.resume(tmp_path / "cut", overrides=overrides).run)


CORRUPTIONS = {
    "blanked": lambda text: b"",
    "cut": lambda text: text[: len(text) // 2],
    "cut at a row": lambda text: b"".join(text.splitlines(keepends=True)[:9]),
    "zeroed": lambda text: text[:300] + bytes(90) + text[390:],
    "a row lost": lambda text: b"".join(np.delete(text.splitlines(keepends=True), 5)),
    "doubled": lambda text: text + text.partition(b"\n")[2],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_episode_table_is_reported(corruption, cli, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    (run / "episodes.csv").write_bytes(CORRUPTIONS[corruption]((run / "episodes.csv").read_bytes()))
    before = read_directory(tmp_path)
    for command in ("compare", run), ("resume", run, "--steps", 4096):
        status, _, message = cli(*command)
        assert (status, "episodes.csv is corrupt" in message) == (2, True), message
    assert read_directory(tmp_path) == before


KILL_SCRIPT = """
import os, sys, rlkit
from pathlib import Path

for k in range(99):
    for existing in False, True:
        out = Path(f"{k}-{existing}")
        if existing:
            out.mkdir()
        if not (child := os.fork()):
            calls = iter(range(999))

            def exit_at_kth_call(event, what):
                if event in ("os.rename", "os.mkdir", "os.rmdir") and next(calls) == k:
                    os._exit(9)

            sys.addaudithook(exit_at_kth_call)
            rlkit.train("lake-q", steps=200, out=out, progress=False, watcher=lambda _: os._exit(0))
        killed = os.waitpid(child, 0)[1]
        try:
            rlkit.resume(out, progress=False)
        except rlkit.InputError:
            rlkit.train("lake-q", steps=200, out=out, progress=False)
        assert (out / "evaluation.json").exists()
    if not killed:
        print(k)
        break
"""


@pytest.mark.long
def test_kill_during_run_creation_is_recoverable(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", KILL_SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 6


def test_full_disk_preserves_existing_files(cli, tiny_run, monkeypatch, tmp_path):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for name in "good.png", "good.mp4", "good.gif":
        Path(name).write_text("mine")
    short = "--set", "env.max_episode_steps=3"
    commands = [
        ("eval", tiny_run, "--episodes", 1, "--picture", "good.png", *short),
        *(("render", tiny_run, "--out", f"good.{kind}", *short) for kind in ("png", "mp4", "gif")),
        ("route", "zones12", "--from", "E", "--to", "G", "--picture", "good.png"),
        ("compare", tiny_run, "--out", "report"),
        ("train", "lake-q", "--out", "run"),
        ("reproduce", "warehouse", "--out", "study"),
    ]
    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", raise_disk_full)
        assert [cli(*command).status for command in commands] == [1] * len(commands)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        f"good.{kind}": "mine" for kind in ("png", "mp4", "gif")
    }

    def iter_frames():
        yield np.zeros((16, 16, 3), np.uint8)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        save_video(Video(iter_frames(), 10), Path("good.mp4"))
    assert Path("good.mp4").read_text() == "mine"


@pytest.mark.parametrize("recipe", ["crane-gail", "lake-dqn"])
def test_predict_uses_loaded_state_dict(recipe, tmp_path):
    overrides = TINY if recipe == "crane-gail" else {"steps": 1, "eval_episodes": 1}
    first, second = (
        rlkit.load(rlkit.train(recipe, seed=k, out=tmp_path / str(k), overrides=overrides))
        for k in range(2)
    )
    first.observation_space.seed(0)
    observations = np.array([first.observation_space.sample() for _ in range(40)])
    expected = [policy.predict(observations, deterministic=True)[0] for policy in (first, second)]
    assert not np.array_equal(*expected)
    for assign in False, True:
        clone = copy.deepcopy(first).double().float()
        clone.load_state_dict(copy.deepcopy(second.state_dict()), assign=assign)
        np.testing.assert_array_equal(
            clone.predict(observations, deterministic=True)[0], expected[1]
        )
    np.testing.assert_array_equal(first.predict(observations, deterministic=True)[0], expected[0])


def test_cloning_handles_reallocated_parameters(monkeypatch, tmp_path):
    overrides = {"steps": 0, "cloning.epochs": 2, "cloning.demo_episodes": 3}
    plain = train_tiny(tmp_path / "plain", "crane-bc", overrides=overrides).run

    def reallocate_parameters(module, *_, **__):
        for weight in module.parameters():
            weight.data = weight.data.clone()
        return module

    monkeypatch.setattr(torch.nn.Module, "to", reallocate_parameters)
    assert_same_run(plain, train_tiny(tmp_path / "moved", "crane-bc", overrides=overrides).run)


def test_bfloat16_run_resumes_in_float32_on_avx2(tmp_path):
    run = RunDirectory(train_until_paused(1000, "crane-ppo", TINY, tmp_path))
    run.write_recipe(run.read_recipe() | {"precision": "bfloat16"})
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    result = subprocess.run(
        [RLKIT, "resume", tmp_path], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "precision was bfloat16 and is float32" in result.stderr


def test_oversized_step_limit_is_rejected(cli):
    status, _, message = cli("train", "lake-q", "--set", f"env.max_episode_steps={10**20}")
    assert (status, "env.max_episode_steps" in message) == (2, True)
