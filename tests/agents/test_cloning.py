import numpy as np

import rlkit
from rlkit.demos import Demonstrations, Provenance
from rlkit.episodes import Episode
from rlkit.runs.tensorboard_events import read_scalar_series
from tests.support.runs import TINY, TINY_FLAGS, assert_same_run, train_until_paused

SHORT_CLONING = {"cloning.demo_episodes": 4, "cloning.epochs": 2}


def test_cloned_controller_solves_crane(cli):
    flags = "--set=cloning.controller=lqr", "--set=cloning.demo_episodes=200", "--steps=0"
    flags += ("--set=eval_episodes=30",)
    result = cli("train", "crane-fast", *flags, "--out", "run", "--json").json
    assert (result["steps"], result["evaluation"]["success_rate"] > 0.9) == (0, True)
    assert cli("resume", "run", "--json").json["steps"] == 0
    assert cli("compare", "run").status == 0


def test_cloning_carries_hidden_state_across_windows(tmp_path):
    """The expert's action depends on the first observation, over several training windows."""
    episodes = []
    for index in range(120):
        observations = np.zeros((9 + index % 7, 4), np.float32)
        observations[0] = index % 2 * 2 - 1
        steps = len(observations) - 1
        episodes.append(Episode(observations, np.full(steps, index % 2), np.zeros(steps), True))
    Demonstrations(episodes, Provenance({}, "scripted")).save(tmp_path / "demos")
    overrides = {"steps": 0, "eval_episodes": 1, "cloning.demos": tmp_path / "demos"}
    overrides |= {"agent.recurrent": True, "agent.sequence_length": 4, "cloning.batch_size": 64}
    policy = rlkit.load(rlkit.train("cartpole-ppo", out=tmp_path / "run", overrides=overrides))
    for episode in episodes[:14]:
        state = None
        for observation, expected in zip(episode.observations, episode.actions, strict=False):
            action, state = policy.predict(observation, state, deterministic=True)
            assert action == expected


def test_resume_after_cloning_matches_uninterrupted_run(tmp_path):
    uninterrupted = rlkit.train(
        "crane-bc-ppo", out=tmp_path / "uninterrupted", overrides=TINY | SHORT_CLONING
    ).run
    cloned = rlkit.train(
        "crane-bc", out=tmp_path / "cloned", overrides=TINY | SHORT_CLONING | {"steps": 0}
    ).run
    assert (
        read_scalar_series(cloned)["cloning/loss"]
        == read_scalar_series(uninterrupted)["cloning/loss"]
    )
    assert rlkit.load(cloned).distribution.log_std.tolist() == [-1, -1]
    rlkit.resume(cloned, steps=TINY["steps"])
    assert (cloned / "episodes.csv").read_bytes() == (uninterrupted / "episodes.csv").read_bytes()
    assert rlkit.load(uninterrupted).distribution.log_std.tolist() != [-1, -1]
    paused = train_until_paused(1000, "crane-bc-ppo", TINY | SHORT_CLONING, tmp_path / "paused")
    assert_same_run(uninterrupted, rlkit.resume(paused).run)


def test_invalid_cloning_config_is_rejected(cli):
    assert "agent.algorithm = 'ppo'" in cli("train", "ship-dqn", "--set", "cloning.epochs=1").err
    assert "no scripted demonstrator" in cli("train", "cartpole-ppo", "--set=cloning.epochs=1").err
    assert "steps = 0" in cli("train", "crane-ppo", *TINY_FLAGS, "--steps", 0).err
