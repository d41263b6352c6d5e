"""Callbacks, periodic evaluation, curricula, `init_from` and requeued jobs."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor

import rlkit
from rlkit.registry import ALGORITHMS, register_algorithm
from rlkit.runs.directory import RunDirectory
from rlkit.runs.results import Run
from tests.support import ROOT, user_components
from tests.support.runs import (
    RUNS,
    assert_same_run,
    read_logged_scalars,
    train_tiny,
    train_until_paused,
)
from tests.support.user_components import get_import_path

SAC = "pendulum-sac", {"steps": 300, "eval_episodes": 1, "env.max_episode_steps": 20}
SAC[1].update({"agent.net_arch": [8], "agent.learning_starts": 250, "agent.batch_size": 8})
ALL_RUNS = RUNS | {"sac": SAC}


def train_named(name, out, overrides=(), **keywords):
    recipe, defaults = ALL_RUNS[name]
    return rlkit.train(
        recipe, out=out, overrides=defaults | dict(overrides), progress=False, **keywords
    )


def read_weights(run, best=False):
    return {k: v.tobytes() for k, v in RunDirectory(run).load_policy(best).arrays.items()}


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_callback_stop_saves_and_evaluates(name, tmp_path):
    result = train_named(name, tmp_path / "run", callbacks=[user_components.StopAt(260)])
    assert (
        result.steps == RunDirectory(result.run).read_saved_steps() == Run(result.run).steps == 260
    )
    assert rlkit.resume(result).evaluation == result.evaluation
    assert rlkit.resume(result, steps=300).steps >= 300
    assert Run(result.run).steps >= 300


@pytest.mark.parametrize("name", ["ppo", "gail", "gymnasium-dqn", "sac"])
def test_sb3_callbacks_do_not_change_weights(name, tmp_path):
    short = {"steps": 512} if name != "sac" else {}
    plain = train_named(name, tmp_path / "plain", short)
    env = Monitor(gym.make(Run(plain.run).recipe["env"]["id"], max_episode_steps=10))
    callbacks = [
        EvalCallback(
            env, n_eval_episodes=1, eval_freq=30, best_model_save_path=tmp_path, verbose=0
        ),
        CheckpointCallback(30, tmp_path / "saved"),
    ]
    result = train_named(name, tmp_path / "run", short, callbacks=callbacks)
    assert read_weights(result.run) == read_weights(plain.run)
    assert (
        read_logged_scalars(plain.run).keys()
        < read_logged_scalars(result.run).keys()
        > {"eval/mean_reward"}
    )
    assert list((tmp_path / "saved").glob("rl_model_*_steps.zip"))
    observations = env.reset(seed=0)[0]
    action = rlkit.load(tmp_path / "best_model.zip").predict(observations, deterministic=True)[0]
    if name != "gail":
        model_class = {"ppo": sb3.PPO, "gymnasium-dqn": sb3.DQN, "sac": sb3.SAC}[name]
        sb3_model = model_class.load(tmp_path / "best_model.zip")
        np.testing.assert_allclose(
            sb3_model.predict(observations, deterministic=True)[0], action, atol=1e-5
        )
        assert sb3_model.gamma == Run(result.run).recipe["agent"]["gamma"]


@pytest.mark.parametrize(
    ("name", "key", "value"), [("ppo", "ent_coef", 0.3), ("dqn", "gamma", 0.5)]
)
def test_callback_can_set_hyperparameters(name, key, value, tmp_path):
    class SetAttribute(BaseCallback):
        def _on_training_start(self):
            setattr(self.model, key, value)

        def _on_step(self):
            self.logger.record("custom/num_envs", len(self.locals["infos"]))
            return True

    by_callback = train_named(name, tmp_path / "a", {"steps": 512}, callbacks=SetAttribute())
    by_recipe = train_named(name, tmp_path / "b", {"steps": 512, f"agent.{key}": value})
    assert read_weights(by_callback.run) == read_weights(by_recipe.run)
    assert read_logged_scalars(by_callback.run)["custom/num_envs"][-1][1] == 4


def test_final_info_scalars_are_logged(tmp_path):
    overrides = {"env.id": user_components.QuadrantEnv, "agent.features": "flat", "steps": 256}
    logged = read_logged_scalars(train_named("ppo", tmp_path, overrides).run)
    assert {tag for tag in logged if tag.startswith("info/")} == {"info/quarter", "info/more.seven"}
    assert logged["info/more.seven"][-1][1] == 7
    assert 1 < logged["info/quarter"][-1][1] < 2


@pytest.mark.parametrize("name", ["ppo", "gymnasium-dqn", "q", "sac"])
def test_eval_every_selects_best_without_changing_training(name, tmp_path):
    steps = min(ALL_RUNS[name][1]["steps"], 1200)
    every = {"steps": steps, "eval_every": steps // 3}
    plain, scored = (
        train_named(name, tmp_path / "a", {"steps": steps}),
        train_named(name, tmp_path / "b", every),
    )
    assert read_weights(scored.run) == read_weights(plain.run)
    assert (scored.run / "episodes.csv").read_bytes() == (plain.run / "episodes.csv").read_bytes()
    *during, _ = points = read_logged_scalars(scored.run)["eval/ep_rew_mean"]
    assert [step // (steps // 3) for step, _ in points] == [1, 2, 3]
    best = RunDirectory(scored.run).load_policy(best=True).description["steps"]
    assert best in (max(reversed(during), key=lambda point: point[1])[0], scored.steps)
    stopped = train_until_paused(
        steps // 2, ALL_RUNS[name][0], ALL_RUNS[name][1] | every, tmp_path / "c"
    )
    rlkit.resume(stopped, progress=False)
    assert_same_run(scored.run, stopped)


@pytest.mark.parametrize("name", ["gail", "gymnasium-dqn", "q", "sac"])
def test_curriculum_switches_stage_at_step_and_resumes(name, tmp_path):
    steps = min(ALL_RUNS[name][1]["steps"], 1536)
    stages = [
        {"env": {"max_episode_steps": 2}},
        {"step": steps // 3, "env": {"max_episode_steps": 3}},
    ]
    overrides = {"steps": steps, "curriculum": stages, "env.max_episode_steps": 9}
    uninterrupted = train_named(name, tmp_path / "uninterrupted", overrides)
    episodes = Run(uninterrupted.run).episodes
    is_second_stage = episodes["step"] > steps // 3
    assert (
        episodes["length"][~is_second_stage].max(),
        episodes["length"][is_second_stage].max(),
    ) == (2, 3)
    assert uninterrupted.evaluation.mean_length > 3 or name == "q"
    for step in steps // 6, steps // 2:
        stopped = train_until_paused(
            step, ALL_RUNS[name][0], ALL_RUNS[name][1] | overrides, tmp_path / str(step)
        )
        rlkit.resume(stopped, progress=False)
        assert_same_run(uninterrupted.run, stopped)


def test_stage_starts_at_success_rate(tmp_path):
    stages = [{"env": {}}, {"success_rate": 0.7, "env": {"is_slippery": True}}, {"success_rate": 1}]
    overrides = {"env.is_slippery": False, "curriculum": stages}
    logged = read_logged_scalars(train_named("q", tmp_path, overrides).run)
    reached = next(step for step, rate in logged["rollout/success_rate"] if rate >= 0.7)
    assert {stage for step, stage in logged["curriculum/stage"] if step <= reached} == {1}
    assert {stage for step, stage in logged["curriculum/stage"] if step > reached} == {2}


@pytest.mark.parametrize("name", ["ppo", "dqn", "q", "sac"])
def test_init_from_loads_policy(name, tmp_path):
    teacher = train_named(
        name, tmp_path / "teacher", {"steps": min(ALL_RUNS[name][1]["steps"], 600)}
    )
    overrides = {"init_from": teacher.run, "seed": 1, "steps": 1, "agent.learning_rate": 1e-30}
    student = train_named(name, tmp_path / "student", overrides)
    first, second = (RunDirectory(each.run).load_policy().arrays for each in (teacher, student))
    assert all(np.allclose(first[k], second[k]) for k in first if "normalizer" not in k)
    shutil.rmtree(teacher.run)
    again = rlkit.train(student.run / "recipe.toml", out=tmp_path / "again", progress=False)
    assert read_weights(again.run) == read_weights(student.run)


def test_init_from_keeps_scales_without_gail(tiny_run, tmp_path):
    overrides = {"init_from": tiny_run, "env.max_goal_distance": 4, "steps": 1}
    student = train_tiny(tmp_path / "a", "crane-ppo", overrides=overrides)
    assert Run(student.run).recipe["env"]["scales"] == Run(tiny_run).recipe["env"]["scales"]
    for more, message in [
        ({"agent.activation": "tanh"}, "agent.activation = 'relu'"),
        ({"env.history": 3}, "observation space"),
        ({"init_from": tmp_path / "nowhere"}, "no such directory"),
    ]:
        with pytest.raises(rlkit.InputError, match=message):
            train_tiny(tmp_path / "b", "crane-ppo", overrides=overrides | more)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(("name", "recipe"), [("ppo", "pendulum-ppo"), ("dqn", "ship-dqn")])
def test_init_from_accepts_earlier_format(name, recipe, tmp_path):
    teacher = ROOT / "tests/data/format-2" / name
    overrides = {"init_from": teacher, "steps": 1, "eval_episodes": 1, "agent.net_arch": [8]}
    overrides |= {"agent.learning_rate": 1e-30, "env.max_episode_steps": 5}
    student = rlkit.train(recipe, out=tmp_path, overrides=overrides, progress=False)
    assert not Run(student.run).recipe["agent"]["action_masks"]
    first, second = (RunDirectory(run).load_policy().arrays for run in (teacher, student.run))
    assert all(np.allclose(first[k], second[k]) for k in first if "normalizer" not in k)


def test_train_resume_continues_requeued_run(tmp_path):
    overrides = {"steps": 1024, "env.wrappers": [user_components.ObservationNoiseWrapper]}
    uninterrupted = train_named("ppo", tmp_path / "uninterrupted", overrides, resume=True)
    stopped = train_until_paused(
        500, ALL_RUNS["ppo"][0], ALL_RUNS["ppo"][1] | overrides, tmp_path / "stopped"
    )
    for _ in range(2):
        assert train_named("ppo", stopped, overrides, resume=True).steps == 1024
        assert_same_run(uninterrupted.run, stopped)
    with pytest.raises(rlkit.InputError, match="another recipe: seed was 0 and is 1"):
        train_named("ppo", stopped, overrides | {"seed": 1}, resume=True)


def test_gail_reward_scale_and_zero_task_weight(tmp_path):
    teacher = train_named("ppo", tmp_path / "teacher", {"steps": 128})
    demos = rlkit.record_demos(run=teacher, episodes=4, out=tmp_path / "demos", progress=False)
    size = np.abs(np.concatenate([episode.rewards for episode in demos.episodes])).mean()
    overrides = {"steps": 256, "gail.demos": tmp_path / "demos", "gail.batch_size": 16}
    result = train_named("ppo", tmp_path / "gail", overrides)
    assert Run(result.run).recipe["gail"]["scale"] == pytest.approx(size, rel=0.05)
    gail_reward = read_logged_scalars(result.run)["reward_per_step/gail"][0][1]
    assert gail_reward == pytest.approx(0.25 * size * np.log(0.5), rel=0.3)
    # With no weight on the task, a term that changes its reward changes nothing.
    pure = overrides | {"gail.task_weight": 0}
    first = train_named("ppo", tmp_path / "a", pure)
    second = train_named(
        "ppo",
        tmp_path / "b",
        pure | {"env.extra_rewards.effort": user_components.compute_effort_penalty},
    )
    assert read_weights(first.run) == read_weights(second.run) != read_weights(result.run)


def test_register_algorithm_adds_custom_learner(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(ALGORITHMS, "optimist", None)
    register_algorithm(
        "optimist",
        get_import_path(user_components.OptimistSettings),
        get_import_path(user_components.Optimist),
    )
    overrides = {"agent.algorithm": "optimist", "agent.hope": 7, "steps": 300}
    run = train_until_paused(100, "lake-q", overrides, tmp_path / "run")
    assert cli("resume", run).status == cli("eval", run, "--episodes", 1).status == 0
    assert rlkit.load(run).q.max() == 7
    assert "module.tests.support.user_components" in RunDirectory(run).read_latest_fingerprint()
    assert "optimist" in cli("list").out
