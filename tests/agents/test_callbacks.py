"""SB3 callbacks: their state across a resume, and the model interface that they use."""

import copy
import random
import shutil

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    EvalCallback,
    EveryNTimesteps,
    StopTrainingOnMaxEpisodes,
    StopTrainingOnNoModelImprovement,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

import rlkit
from rlkit.interrupts import Paused
from rlkit.runs.directory import RunDirectory, read_policy
from tests.support.runs import CRANE, assert_same_run, read_logged_scalars
from tests.support.user_components import StopAt

pytestmark = pytest.mark.filterwarnings("ignore:Training and eval env are not of the same type")

NETWORK = {"num_envs": 2, "net_arch": [8], "batch_size": 16}
OFF_POLICY = NETWORK | {"learning_starts": 16, "buffer_size": 256, "train_freq": 8}
AGENTS = {
    "ppo": NETWORK | {"n_steps": 16, "n_epochs": 2},
    "dqn": OFF_POLICY | {"algorithm": "dqn"},
    "sac": OFF_POLICY | {"algorithm": "sac"},
    "a2c": {"algorithm": "stable_baselines3:A2C", "num_envs": 2, "net_arch": [8], "n_steps": 16},
}


class Thermometer(gym.Env):
    """The reward is the signed distance from 300 degrees, times the action's sign."""

    observation_space, action_space = gym.spaces.Box(290, 310, (1,)), gym.spaces.Discrete(2)

    def sample_temperature(self):
        self.temperature = self.np_random.uniform(290, 310, 1).astype(np.float32)
        return self.temperature

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_temperature(), {}

    def step(self, action):
        self.step_count += 1
        reward = float((self.temperature[0] - 300) * (2 * action - 1))
        return self.sample_temperature(), reward, self.step_count == 5, False, {}


def train(directory, callbacks, algorithm="ppo", steps=256, pause_at=None, **agent):
    env = (
        {"id": "Pendulum-v1", "max_episode_steps": 5} if algorithm == "sac" else {"id": Thermometer}
    )
    recipe = {"steps": steps, "eval_episodes": 1, "env": env, "agent": AGENTS[algorithm] | agent}
    kwargs = {"out": directory, "callbacks": callbacks, "progress": False}
    if pause_at is None:
        return rlkit.train(recipe, **kwargs).run
    with pytest.raises(Paused):
        rlkit.train(recipe, watcher=pause_at.__le__, **kwargs)
    return directory


def resume(directory, callbacks=None, **kwargs):
    return rlkit.resume(directory, callbacks=callbacks, trust=True, progress=False, **kwargs).run


def read_weights(run):
    return {
        name: array.tobytes()
        for name, array in read_policy(run / "checkpoints/last.safetensors").arrays.items()
    }


class Assign(BaseCallback):
    """Assigns `values` on the model at step 32."""

    def __init__(self, **values):
        super().__init__()
        self.values = values

    def _on_step(self):
        if self.num_timesteps == 32:
            for name, value in self.values.items():
                setattr(self.model, name, value)
        return True


class SetGammaFromHistory(BaseCallback):
    """Depends on nested state that `_on_training_start` initializes, and on model statistics."""

    def _on_training_start(self):
        self.history, self.start_step = {"rewards": []}, self.num_timesteps

    def _on_step(self):
        model = self.model
        self.history["rewards"].append(self.locals["rewards"].sum())
        total = sum(self.history["rewards"]) + sum(info["r"] for info in model.ep_info_buffer)
        model.gamma = 0.5 + 0.4 * float(np.sin(total + self.start_step + model._n_updates))
        return True


class CountWithStateDict(BaseCallback):
    """Keeps its count in a generator, which the attribute fallback cannot serialize."""

    def __init__(self):
        super().__init__()
        self.load_state_dict({"count": 0})

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count, self.counter = state["count"], (k for k in range(state["count"] + 1, 10**6))

    def _on_step(self):
        self.count = next(self.counter)
        self.logger.record("custom/count", self.count + self.n_calls)
        return True


class SetBetas(BaseCallback):
    def _on_step(self):
        if self.n_calls == 20:
            self.model.policy.optimizer.param_groups[0]["betas"] = (0.5, 0.6)
        return True


def make_eval_callback(directory, env=None, **kwargs):
    paths = {"log_path": directory, "best_model_save_path": directory}
    env = env or make_vec_env(Thermometer, seed=0)
    return EvalCallback(env, eval_freq=12, n_eval_episodes=2, verbose=0, **paths, **kwargs)


@pytest.mark.parametrize("algorithm", AGENTS)
def test_stateful_callbacks_resume_exactly(algorithm, tmp_path, capsys):
    def make_callbacks():
        nested = CallbackList([EveryNTimesteps(14, SetGammaFromHistory()), CountWithStateDict()])
        return [nested, StopTrainingOnMaxEpisodes(22)]

    expected = train(tmp_path / "expected", make_callbacks(), algorithm)
    paused = train(tmp_path / "actual", make_callbacks(), algorithm, pause_at=90)
    assert_same_run(expected, resume(paused, make_callbacks()))
    assert RunDirectory(paused).read_evaluation()["steps"] == 220
    assert "not be exact" not in capsys.readouterr().err


def get_clip_range(progress_remaining):
    return 0.01 * progress_remaining


def test_model_assignments_survive_resume_without_callbacks(tmp_path):
    def make_callbacks():
        schedules = {"clip_range": get_clip_range, "lr_schedule": ConstantSchedule(0.02)}
        return [Assign(ent_coef=0.5, **schedules), SetBetas()]

    expected = train(tmp_path / "expected", make_callbacks())
    paused = train(tmp_path / "actual", make_callbacks(), pause_at=90)
    assert read_weights(resume(paused)) == read_weights(expected)
    assert read_weights(train(tmp_path / "default-betas", make_callbacks()[:1])) != read_weights(
        expected
    )


class RecordEntCoef(BaseCallback):
    def _on_step(self):
        self.ent_coef = self.model.ent_coef
        return True


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, 0.5), ({"agent.ent_coef": 0.0}, 0), ({"agent": {"ent_coef": 0.1}}, 0.1)],
)
def test_resume_override_takes_precedence_over_assignment(overrides, expected, tmp_path):
    paused = train(tmp_path, Assign(ent_coef=0.5), steps=96, pause_at=64)
    resume(paused, [recorder := RecordEntCoef(), Assign(ent_coef=0.5)], overrides=overrides)
    assert recorder.ent_coef == expected


def test_resume_names_state_that_cannot_be_serialized(tmp_path, capsys):
    class Unserializable(Assign):
        def _on_training_start(self):
            self.counter = (k for k in range(9))
            self.model.clip_range = lambda _: 0.1

    def make_callback():
        return Unserializable(lr_schedule=lambda _: 0.1)

    resume(train(tmp_path, make_callback(), steps=96, pause_at=64), make_callback())
    message = capsys.readouterr().err
    assert "changed in: model.lr_schedule, Unserializable.counter (generator)." in message


def read_evaluations(directory):
    best = read_policy(directory / "best_model.zip")
    return dict(np.load(directory / "evaluations.npz")), best.description["steps"], best.arrays


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_eval_and_checkpoint_callbacks_write_same_files_after_resume(algorithm, tmp_path):
    def make_callbacks(name):
        stop = StopTrainingOnNoModelImprovement(max_no_improvement_evals=99)
        evaluate = make_eval_callback(tmp_path / name, callback_after_eval=stop)
        return [evaluate, CheckpointCallback(35, tmp_path / name)]

    expected = train(tmp_path / "run-expected", make_callbacks("expected"), algorithm)
    paused = train(tmp_path / "run-actual", make_callbacks("actual"), algorithm, pause_at=90)
    assert_same_run(expected, resume(paused, make_callbacks("actual")))
    actual = read_evaluations(tmp_path / "actual")
    np.testing.assert_equal(actual, read_evaluations(tmp_path / "expected"))
    assert actual[0]["timesteps"].tolist() == list(range(24, 256, 24))
    names = {path.name for path in (tmp_path / "actual").glob("rl_model*")}
    assert names == {f"rl_model_{steps}_steps.zip" for steps in (70, 140, 210)}


class ScriptedReward(gym.Wrapper):
    """Evaluation `k` of two five-step episodes has the reward `rewards[k]` per step."""

    def __init__(self, env, rewards):
        super().__init__(env)
        self.rewards, self.step_total = rewards, 0

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        self.step_total += 1
        return observation, self.rewards[(self.step_total - 1) // 10], *rest


def make_scripted_callback(directory, rewards):
    return make_eval_callback(
        directory, make_vec_env(lambda: ScriptedReward(Thermometer(), rewards))
    )


def test_best_model_newer_than_checkpoint_is_not_overwritten_by_worse(tmp_path):
    rewards, run = (1, 1, 2, 9, 1), tmp_path / "run"
    train(run, make_scripted_callback(tmp_path, rewards), steps=128, pause_at=64)
    # The copy simulates a process that is killed after step 96, with a checkpoint at step 64.
    resume(shutil.copytree(run, tmp_path / "killed"), make_scripted_callback(tmp_path, rewards))
    expected = (tmp_path / "best_model.zip").read_bytes()
    assert read_evaluations(tmp_path)[1] == 96
    resume(run, [make_scripted_callback(tmp_path, rewards), StopAt(80)])
    assert (tmp_path / "best_model.zip").read_bytes() == expected


def test_best_model_of_earlier_run_is_overwritten_after_resume(tmp_path):
    train(tmp_path / "earlier", make_scripted_callback(tmp_path, (9,)), steps=32)
    callback = make_scripted_callback(tmp_path, (1,))
    callback.eval_freq = 40
    paused = train(tmp_path / "run", copy.deepcopy(callback), steps=96, pause_at=64)
    resume(paused, callback)
    assert read_evaluations(tmp_path)[1] == 80


def test_eval_callback_continues_log_if_checkpoint_has_no_callback_state(tmp_path):
    """Checkpoints before format 4 have none."""
    train(tmp_path / "logged", make_scripted_callback(tmp_path, (1, 9)), steps=64)
    resume(
        train(tmp_path / "run", None, steps=96, pause_at=64), make_scripted_callback(tmp_path, (2,))
    )
    log, best_step, _ = read_evaluations(tmp_path)
    assert (log["timesteps"].tolist(), best_step) == ([24, 48, 88], 48)


def test_reused_callback_object_keeps_state_for_later_resume(tmp_path):
    rewards, run = (9, 1, 1, 1, 1), tmp_path / "run"
    train(run, callback := make_scripted_callback(tmp_path, rewards), steps=128, pause_at=32)
    with pytest.raises(Paused):
        resume(run, callback, watcher=(64).__le__)
    resume(run, callback := make_scripted_callback(tmp_path, rewards))
    assert (callback.best_mean_reward, len(callback.evaluations_results)) == (45, 5)


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: VecNormalize(make_vec_env(lambda: gym.make(CRANE, max_episode_steps=5), seed=0)),
        lambda: rlkit.make_sb3_env(CRANE, 2, seed=0, max_episode_steps=5),
    ],
    ids=["vec-normalize", "batched"],
)
def test_extended_run_continues_evaluations_on_builtin_task(make_env, tmp_path, capsys):
    agent = AGENTS["ppo"] | {"normalize_observations": True}
    env = {"id": CRANE, "max_episode_steps": 5}
    for name, steps in ("expected", 128), ("actual", 64):
        recipe = {"steps": steps, "eval_episodes": 1, "env": env, "agent": agent}
        callback = make_eval_callback(tmp_path / name, make_env())
        rlkit.train(recipe, out=tmp_path / name / "run", callbacks=callback, progress=False)
    resume(tmp_path / "actual/run", make_eval_callback(tmp_path / "actual", make_env()), steps=128)
    np.testing.assert_equal(*(read_evaluations(tmp_path / name) for name in ("actual", "expected")))
    assert "not be exact" not in capsys.readouterr().err


def test_subprocess_eval_env_resumes_its_rng(tmp_path):
    env = make_vec_env(Thermometer, seed=0, vec_env_cls=SubprocVecEnv)
    try:
        train(tmp_path / "run", make_eval_callback(tmp_path, env), steps=32)
        (expected,) = env.get_attr("np_random")
        env.set_attr("np_random", np.random.default_rng(1))
        resume(tmp_path / "run", [make_eval_callback(tmp_path, env), StopAt(34)], steps=64)
        assert env.get_attr("np_random")[0].random() == expected.random()
    finally:
        env.close()


@pytest.mark.parametrize(
    ("algorithm", "normalize"), [("ppo", True), ("ppo", False), ("dqn", False)]
)
def test_eval_callback_on_vec_normalize_matches_sb3(algorithm, normalize, tmp_path):
    """Evaluate at step 240, and repeat that evaluation with the saved model in SB3."""
    env = VecNormalize(make_vec_env(Thermometer, seed=0), training=False)
    env.obs_rms.mean[:] = 300
    sb3_env = copy.deepcopy(env.venv)
    callback = make_eval_callback(tmp_path, env)
    callback.eval_freq = 120
    agent = {"normalize_observations": True, "normalize_rewards": True} if normalize else {}
    train(tmp_path / "run", callback, algorithm, learning_rate=0.02, **agent)

    # The exported model embeds the training statistics, which SB3 would copy to `env`.
    sb3_env = VecNormalize(sb3_env, training=False, norm_obs=not normalize)
    sb3_env.obs_rms = env.obs_rms
    sb3_model = getattr(sb3, algorithm.upper()).load(tmp_path / "best_model.zip")
    assert callback.last_mean_reward == evaluate_policy(sb3_model, sb3_env, 2)[0]
    assert env.norm_obs
    if normalize:
        assert env.ret_rms.var == pytest.approx(
            callback.model.return_moments.variance.item(), rel=0.2
        )


@pytest.mark.parametrize(("algorithm", "learning_rate"), [("ppo", 3e-4), ("dqn", 1e-3)])
def test_callback_gets_and_sets_parameters(algorithm, learning_rate, tmp_path):
    class RollBack(BaseCallback):
        def _on_step(self):
            if self.n_calls == 1:
                self.learning_rate = self.model.policy.optimizer.param_groups[0]["lr"]
            if self.n_calls == 20:
                self.saved = copy.deepcopy(self.model.get_parameters())
                self.model.save(tmp_path / "saved")
            return True

    train(tmp_path / "run", callback := RollBack(), algorithm, steps=96)
    model, saved = callback.model, callback.saved
    assert callback.learning_rate == learning_rate
    trained = model.policy.weights.vector.clone()
    model.set_parameters(tmp_path / "saved")
    torch.testing.assert_close(model.policy.state_dict(), saved["policy"], rtol=0, atol=0)
    assert not model.policy.weights.vector.equal(trained)
    model.policy.weights.vector.copy_(trained)
    model.set_parameters(saved)
    torch.testing.assert_close(model.get_parameters(), saved, rtol=0, atol=0)


def test_replacing_optimizer_raises_input_error(tmp_path):
    class ReplaceOptimizer(StopAt):
        def _on_training_start(self):
            self.model.policy.optimizer = object()

    with pytest.raises(rlkit.InputError, match=r"replaced model\.policy\.optimizer"):
        train(tmp_path, ReplaceOptimizer(999))


def get_learning_rate(progress_remaining):
    return 0.01 * progress_remaining**2


def test_schedule_functions_resume_with_trust_and_load_without(tmp_path):
    schedules = {"learning_rate": get_learning_rate, "clip_range": get_clip_range}
    schedules["clip_range_vf"] = get_clip_range
    recipe = {
        "steps": 128,
        "eval_episodes": 1,
        "env.id": "CartPole-v1",
        "agent": AGENTS["ppo"] | schedules,
    }
    expected = rlkit.train(recipe, out=tmp_path / "expected", progress=False).run
    rates = dict(read_logged_scalars(expected)["train/learning_rate"])
    assert rates == pytest.approx(
        {step: get_learning_rate(1 - step / 128) for step in (32, 64, 96, 128)}
    )

    with pytest.raises(Paused):
        rlkit.train(recipe, out=tmp_path / "actual", progress=False, watcher=(64).__le__)
    with pytest.raises(rlkit.InputError, match="--trust"):
        rlkit.resume(tmp_path / "actual")
    assert_same_run(expected, resume(tmp_path / "actual"))
    action = rlkit.load(expected).predict(np.ones(4), deterministic=True)[0]
    exported = sb3.PPO.load(rlkit.export(expected, tmp_path / "model.zip"))
    assert exported.predict(np.ones(4), deterministic=True)[0] == action


class FitRewardModel(BaseCallback):
    """Creates torch objects when training starts, and samples from every global generator."""

    def _on_training_start(self):
        self.network = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.Adam(self.network.parameters(), 0.1)

    def _on_step(self):
        noise = random.random() + np.random.normal() + torch.rand(1)  # noqa: NPY002
        prediction = self.network(noise)
        self.optimizer.zero_grad()
        prediction.square().backward()
        self.optimizer.step()
        self.locals["rewards"] += prediction.item()
        return True


def test_callback_with_torch_objects_and_global_generators_resumes_exactly(tmp_path, capsys):
    expected = train(tmp_path / "expected", FitRewardModel(), steps=96)
    paused = train(tmp_path / "actual", FitRewardModel(), steps=96, pause_at=60)
    assert read_weights(resume(paused, FitRewardModel())) == read_weights(expected)
    assert "exact" not in capsys.readouterr().err
