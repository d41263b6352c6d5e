import io
import json
import shutil
import tomllib

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import rlkit
from rlkit.runs.directory import RunDirectory
from rlkit.runs.training_log import TrainingLog
from tests.support.runs import CRANE, TINY_FLAGS, train_tiny

CHECKPOINT = "checkpoints/last.safetensors"


@pytest.mark.parametrize("recipe", ["crane-ppo", "crane-gail"])
def test_train_then_eval(recipe, cli, tmp_path):
    trained = cli("train", recipe, *TINY_FLAGS, "--steps", 1000, "--out", "a/b", "--json").json
    assert (trained["run"], trained["steps"]) == ("a/b", 1024)
    assert trained["seconds"] > 0
    assert cli("eval", "a/b", "--episodes", 2, "--json").json == trained["evaluation"]
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_saved_recipe_reproduces_run(tiny_run, tmp_path):
    saved = tomllib.loads((tiny_run / "recipe.toml").read_text())
    assert saved["precision"] in ("float32", "bfloat16")
    assert saved["env"]["rope_length"] == 10
    again = rlkit.train(tiny_run / "recipe.toml", out=tmp_path / "again", progress=False).run
    other = rlkit.train(
        tiny_run / "recipe.toml", out=tmp_path / "other", seed=1, progress=False
    ).run
    for name in CHECKPOINT, "episodes.csv", "evaluation.json", "recipe.toml":
        assert (again / name).read_bytes() == (tiny_run / name).read_bytes()
    assert (other / CHECKPOINT).read_bytes() != (tiny_run / CHECKPOINT).read_bytes()
    assert {"torch", "mujoco-core"} < json.loads((tiny_run / "run.json").read_text())[
        "versions"
    ].keys()


def test_tensorboard_logs_scalars_hparams_and_image(tiny_run):
    events = EventAccumulator(str(tiny_run)).Reload()
    series = {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}
    for tag in (
        *(
            f"rollout/{name}"
            for name in ("ep_rew_mean", "ep_len_mean", "success_rate", "failure_rate")
        ),
        *(f"reward_per_episode/{name}" for name in ("success", "failure", "near_goal", "time")),
        *("reward_per_step/task", "reward_per_step/gail", "discriminator/accuracy", "time/fps"),
        *("train/policy_gradient_loss", "train/value_loss", "discriminator/loss"),
    ):
        assert [point.step for point in series[tag]] == [512, 1024, 1536, 2048], tag
    rates = [point.value for point in series["train/learning_rate"]]
    assert rates == pytest.approx([3e-4, 2.25e-4, 1.5e-4, 0.75e-4])
    episodes = pd.read_csv(tiny_run / "episodes.csv")
    assert len(episodes) == 8 * 5
    assert series["rollout/ep_rew_mean"][-1].value == pytest.approx(episodes["return"].mean())

    image = Image.open(io.BytesIO(events.Images("eval/episode")[0].encoded_image_string))
    assert len(image.getcolors(10**6)) > 100
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    assert settings["gail.weight"].number_value == 0.25


def test_train_never_overwrites(cli, tiny_run, tmp_path):
    before = {path: path.read_bytes() for path in tiny_run.rglob("*.*")}
    (tmp_path / "file").write_text("mine")
    for taken in tiny_run, "file", "file/inside", ".":
        status, _, message = cli("train", "crane-ppo", *TINY_FLAGS, "--out", taken)
        assert status == 2
        assert str(taken) in message
    assert {path: path.read_bytes() for path in tiny_run.rglob("*.*")} == before


def test_default_run_directories_are_unique(cli, monkeypatch):
    monkeypatch.setattr("rlkit.files.atomic.time.strftime", lambda *_: "now")
    runs = [cli("train", "crane-ppo", *TINY_FLAGS, "--json").json["run"] for _ in range(2)]
    assert runs == ["runs/crane-ppo-seed0-now", "runs/crane-ppo-seed0-now-2"]


@pytest.mark.parametrize("error_class", [KeyboardInterrupt, OSError])
def test_exception_leaves_loadable_policy(error_class, cli, monkeypatch, tmp_path):
    write_scalars = TrainingLog.write_scalars

    def fail_at_third_update(log, steps, metrics):
        if steps == 1536:
            raise error_class
        return write_scalars(log, steps, metrics)

    monkeypatch.setattr(TrainingLog, "write_scalars", fail_at_third_update)
    flags = "--set", "checkpoint_every=1000", "--out", "run"
    assert cli("train", "crane-ppo", *TINY_FLAGS, *flags).status not in (0, 2)
    assert RunDirectory.open(tmp_path / "run").load_policy().description["steps"] == 1024
    assert rlkit.load("run").predict(np.zeros(70))[0].shape == (2,)


def test_evaluate_matches_manual_rollout(tiny_run):
    policy, env = rlkit.load(tiny_run), gym.make(CRANE, rope_length=4, max_episode_steps=60)
    ends = []
    for seed in 40, 41, 42:
        observation, state, result = env.reset(seed=seed)[0], None, False
        while not result:
            action, state = policy.predict(observation, state, deterministic=True)
            observation, _, terminated, truncated, info = env.step(action)
            result = terminated or truncated
        ends.append(info["hook"])
    overrides = {"env.rope_length": 4, "env.max_episode_steps": 60}
    tracks = tiny_run.parent / "own-loop"
    rlkit.evaluate(
        tiny_run, episodes=3, seed=40, tracks=tracks, overrides=overrides, progress=False
    )
    last_rows = [
        pd.read_csv(path).filter(like="hook").iloc[-1] for path in sorted(tracks.iterdir())
    ]
    np.testing.assert_allclose(last_rows, ends, atol=1e-4)


def test_evaluation_is_independent_of_batch_size(cli, tmp_path):
    flags = "eval", "--controller", "pd", "--env", "crane", "--json"
    uninterrupted = cli(*flags, "--episodes", 600, "--tracks", "t", "--picture", "p/e.png").json
    halves = [cli(*flags, "--episodes", 300, "--seed", seed).json for seed in (0, 300)]
    assert uninterrupted["mean_length"] == pytest.approx(
        np.mean([half["mean_length"] for half in halves])
    )
    tracks = [pd.read_csv(path) for path in (tmp_path / "t").iterdir()]
    assert uninterrupted["mean_length"] == pytest.approx(
        np.mean([len(track) - 1 for track in tracks])
    )
    assert uninterrupted["mean_return"] == pytest.approx(
        np.mean([track.reward.sum() for track in tracks])
    )
    assert Image.open(tmp_path / "p/e.png").width > 500
    assert cli(*flags, "--tracks", "t").status == 2


def test_training_and_demonstrations_never_use_an_evaluation_seed(monkeypatch, tmp_path):
    seeds, reset = [], rlkit.batched.BatchedEnv.reset

    def record_seeds(env, ids, reset_seeds=None, options=None):
        seeds.extend(reset_seeds or [])
        return reset(env, ids, reset_seeds, options)

    monkeypatch.setattr(rlkit.batched.BatchedEnv, "reset", record_seeds)
    train_tiny(tmp_path)
    training_seeds, evaluated = seeds[: 90 + 8], seeds[90 + 8 :]
    assert len(set(training_seeds)) == 98
    assert min(training_seeds) > 2**33
    assert set(evaluated) == {0, 1}


def test_eval_rejects_invalid_input(cli, tiny_run, tmp_path):
    for name, (file, content) in {
        "newer": ("run.json", b'{"kind": "run", "format": 99}'),
        "cut": (CHECKPOINT, (tiny_run / CHECKPOINT).read_bytes()[:-9]),
        "importing": ("recipe.toml", b'[env]\nid = "this:Zen-v0"'),
    }.items():
        shutil.copytree(tiny_run, tmp_path / name)
        (tmp_path / name / file).write_bytes(content)
    for arguments, message in {
        "missing": "no such directory",
        ".": "no run.json",
        "newer": "Upgrade rlkit",
        "cut": "truncated",
        "importing": "--set env.id=this:Zen-v0",
        "": "a run directory",
        "--controller pid --env crane": "Did you mean 'pd'?",
        f"{tiny_run} --episodes 0": "episodes = 0",
        f"{tiny_run} --picture a.txt": ".png",
        f"{tiny_run} --set env.history=3": "does not match",
        f"{tiny_run} --set agent.gamma=0.5": "only affects training",
    }.items():
        status, out, err = cli("eval", *arguments.split())
        assert (status, out) == (2, "")
        assert message in err
