"""Algorithms whose networks are SB3's: resuming, exports, callbacks, validation and the adapter."""

import io
import traceback
from copy import deepcopy

import numpy as np
import onnxruntime
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.common.vec_env import VecNormalize

import rlkit
from rlkit.errors import InputError
from rlkit.runner.loop.setup import set_up_training
from rlkit.runner.recipe.loading import load_recipe
from rlkit.runs.results import Run
from tests.support import user_components
from tests.support.runs import assert_same_run, read_logged_scalars, train_until_paused
from tests.support.sb3_runs import (
    HER,
    NORMALIZED,
    REPLAY,
    RUNS,
    SHORT,
    ContinuousCountdown,
    train_learner,
)

TD3, TQC = {"agent.algorithm": "td3"}, {"agent.algorithm": "tqc"}
DQN = {"agent.algorithm": "dqn", "env.id": "CartPole-v1", "agent.num_envs": 1}
ADAPTER = {"agent.algorithm": "stable_baselines3:SAC"}


class CallFunction(BaseCallback):
    """Call `function(model)` once, at step `step`."""

    def __init__(self, step, function):
        super().__init__()
        self.step, self.function = step, function

    def _on_step(self):
        if self.num_timesteps == self.step:
            self.result = self.function(self.model)
        return True


class TracedSAC(sb3.SAC):
    """Overrides `learn`, and records its events."""

    fail_at = None

    def learn(self, *args, **kwargs):
        self.events = ["start"]
        try:
            super().learn(*args, **kwargs)
            self.events.append("return")
        finally:
            self.events.append("finally")

    def train(self, gradient_steps, batch_size=64):
        self.events.append("train")
        if self.num_timesteps == self.fail_at:
            raise KeyError("failure in train")
        super().train(gradient_steps, batch_size)


class ImageCountdown(ContinuousCountdown):
    single_observation_space = spaces.Box(0, 255, (36, 36), np.uint8)

    def get_observations(self):
        return np.zeros((self.num_envs, 36, 36), np.uint8)


def compute_quadratic_schedule(progress_remaining):
    return 0.1 * progress_remaining**2


def compute_zero_reward(actions, info):
    return np.zeros(len(actions))


def get_global_rng_state():
    numpy_state = np.random.get_state()  # noqa: NPY002
    return numpy_state[1].tolist(), numpy_state[2], torch.get_rng_state().tolist()


@pytest.mark.parametrize("name", RUNS)
def test_resume_is_bit_identical(name, tmp_path, capsys):
    recipe, overrides = RUNS[name]
    rng_state = get_global_rng_state()
    expected = rlkit.train(recipe, out=tmp_path / "expected", overrides=overrides, progress=False)
    run = train_until_paused(100, recipe, overrides, tmp_path / "resumed")
    rlkit.resume(run, trust=True, progress=False)
    assert_same_run(expected.run, run)
    assert any(tag.startswith("train/") and "loss" in tag for tag in read_logged_scalars(run))
    stderr = capsys.readouterr().err
    assert "exact" not in stderr
    assert ("PPO runs instead" in stderr) == (name == "ppo-sde")
    assert get_global_rng_state() == rng_state


@pytest.mark.parametrize("name", ["sac", "qrdqn"])
def test_exports_match_policy(name, tmp_path):
    recipe, overrides = RUNS[name]
    run = rlkit.train(recipe, steps=92, out=tmp_path / "run", overrides=overrides, progress=False)
    policy = rlkit.load(run)
    space = policy.observation_space
    space.seed(0)
    samples = [space.sample() for _ in range(5)]
    if name == "qrdqn":
        observations = {key: np.array([sample[key] for sample in samples]) for key in space}
        inputs = {f"observation.{key}": part for key, part in observations.items()}
        model = sb3_contrib.QRDQN.load(rlkit.export(run, tmp_path / "model.zip"))
        actions = model.predict(observations, deterministic=True)[0]
        np.testing.assert_array_equal(actions, policy.predict(observations)[0])
    else:
        inputs = {"observation": (observations := np.array(samples))}
    session = onnxruntime.InferenceSession(rlkit.export(run, tmp_path / "policy.onnx"))
    expected = policy.predict(observations, deterministic=True)[0]
    np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=1e-5)


def test_subclass_without_checkpoint_attributes_resumes_with_warning(tmp_path, capsys):
    overrides = REPLAY | {"agent.algorithm": user_components.Damped}
    run = train_until_paused(100, "pendulum-sac", overrides, tmp_path / "run")
    assert rlkit.resume(run, trust=True).steps == 120
    assert "Damped has no checkpoint_attributes" in capsys.readouterr().err
    assert Run(run).recipe["agent"]["damping"] == 0.5
    model = rlkit.load(run, trust=True).to_sb3_model()
    assert (model.gamma, model.ent_coef) == (0.9, 0.3)


def test_policy_with_one_step_rollouts_loads():
    agent = {"algorithm": "stable_baselines3:PPO", "n_steps": 1, "num_envs": 4, "batch_size": 4}
    learner = train_learner({"env": {"id": "CartPole-v1"}, "agent": agent}, 4)
    loaded = learner.load_policy(learner.make_policy_checkpoint(), 0)
    torch.testing.assert_close(loaded.network.state_dict(), learner.model.policy.state_dict())


def test_adapter_separates_collect_and_update():
    recipe = load_recipe("pendulum-sac", REPLAY | {"agent.algorithm": TracedSAC})
    with set_up_training(recipe) as setup, setup.learner.start_training(92):
        learner, model, rng_state = setup.learner, setup.learner.model, get_global_rng_state()
        for step in range(1, 93):
            assert learner.collect(92)
            assert (learner.steps, model._n_updates) == (step, max(step - 91, 0))
            assert get_global_rng_state() == rng_state
            learner.update()
            assert (learner.steps, model._n_updates) == (step, max(step - 90, 0))
        assert model.events == ["start", "train", "train", "return", "finally"]


def test_adapter_finishes_learn_when_a_callback_stops_training():
    overrides = REPLAY | {"agent.algorithm": TracedSAC}
    learner = train_learner("pendulum-sac", 120, overrides, [user_components.StopAt(92)])
    assert (learner.steps, learner.model.events) == (92, ["start", "train", "return", "finally"])


def test_adapter_propagates_exception_with_traceback(monkeypatch):
    monkeypatch.setattr(TracedSAC, "fail_at", 91)
    rng_state = get_global_rng_state()
    with pytest.raises(KeyError, match="failure in train") as caught:
        train_learner("pendulum-sac", 120, REPLAY | {"agent.algorithm": TracedSAC})
    functions = [frame.name for frame in traceback.extract_tb(caught.tb)]
    assert functions[-3:] == ["learn", "learn", "train"]
    assert "update" in functions
    assert get_global_rng_state() == rng_state


def test_adapter_unwinds_learn_when_training_is_interrupted():
    recipe = load_recipe("pendulum-sac", REPLAY | {"agent.algorithm": TracedSAC})
    with set_up_training(recipe) as setup:
        with pytest.raises(KeyboardInterrupt), setup.learner.start_training(92):
            raise KeyboardInterrupt
        assert setup.learner.model.events == ["start", "finally"]


def test_her_passes_info_to_compute_reward():
    batch = train_learner("pendulum-sac", 91, HER).model.replay_buffer.sample(200)
    goals = batch.next_observations
    is_missed = (goals["achieved_goal"] - goals["desired_goal"]).abs() > 0.1
    torch.testing.assert_close(batch.rewards, -1.0 * is_missed - batch.actions**2)


def test_her_resume_names_info_key_that_was_not_stored():
    learner = train_learner("pendulum-sac", 30, HER)
    learner.model.replay_buffer.infos[3, 0]["handle"] = object()
    with set_up_training(load_recipe("pendulum-sac", HER)) as setup:
        result = setup.learner.restore(learner.make_checkpoint())
    assert result.unrestored == ("HerReplayBuffer.infos['handle']",)
    buffer = setup.learner.model.replay_buffer
    assert buffer.infos[3, 0]["effort"] == pytest.approx(buffer.actions[3, 0, 0] ** 2)


def test_her_without_finished_episode_names_learning_starts():
    with pytest.raises(InputError, match=r"agent\.learning_starts = 5 is too small"):
        train_learner("pendulum-sac", 20, HER | {"agent.learning_starts": 5})


@pytest.mark.parametrize("overrides", [{}, TD3, ADAPTER])
def test_eval_callback_syncs_vec_normalize(overrides):
    def make_env():
        env = make_vec_env("Pendulum-v1", seed=0, env_kwargs={"max_episode_steps": 20})
        return VecNormalize(env, training=False)

    def evaluate_with_training_statistics(model):
        env = make_env()
        env.obs_rms = model.get_vec_normalize_env().obs_rms
        assert round(env.obs_rms.count) == 93
        return evaluate_policy(model, env, 1)[0]

    callback = EvalCallback(make_env(), eval_freq=92, n_eval_episodes=1, verbose=0)
    reference = CallFunction(92, evaluate_with_training_statistics)
    train_learner("pendulum-sac", 92, REPLAY | NORMALIZED | overrides, [callback, reference])
    assert callback.last_mean_reward == reference.result


@pytest.mark.parametrize(
    ("overrides", "cls"), [({}, sb3.SAC), (TD3, sb3.TD3), (ADAPTER, sb3.SAC), (DQN, None)]
)
def test_callback_reads_optimizers_and_parameters(overrides, cls):
    def read_model(model):
        model.save(file := io.BytesIO())
        optimizer = (model.critic if cls else model.policy).optimizer
        return optimizer.param_groups[0]["lr"], deepcopy(model.get_parameters()), file

    callback = CallFunction(95, read_model)
    train_learner(
        "pendulum-sac", 95, REPLAY | overrides | {"agent.learning_rate": 0.02}, [callback]
    )
    learning_rate, parameters, file = callback.result
    assert learning_rate == 0.02
    assert parameters["critic.optimizer" if cls else "policy.optimizer"]["state"][0]["step"] == 4
    if cls:
        model = cls.load(file, make_vec_env("Pendulum-v1"))
        assert model.get_parameters().keys() == parameters.keys()
        torch.testing.assert_close(
            model.critic.optimizer.state_dict()["state"], parameters["critic.optimizer"]["state"]
        )
        assert model.learn(92)._n_updates == 6


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (REPLAY, "learning_rate"),
        (REPLAY | TD3, "learning_rate"),
        (REPLAY | DQN, "learning_rate"),
        (REPLAY | TQC, "learning_rate"),
        (SHORT | {"agent.algorithm": "stable_baselines3:PPO", "agent.n_steps": 32}, "clip_range"),
    ],
)
def test_function_works_as_schedule(overrides, key):
    recipe = load_recipe("pendulum-sac", overrides | {f"agent.{key}": compute_quadratic_schedule})
    with set_up_training(recipe) as setup, setup.learner.start_training(384):
        while setup.learner.steps < 96:
            setup.learner.collect(96)
            setup.learner.update()
    assert setup.learner.pop_metrics()[f"train/{key}"] == pytest.approx(0.1 * 0.75**2)


def edit_noise_and_normalizer(model):
    model.action_noise.noises[0]._sigma *= 5
    model.get_vec_normalize_env().training = False


def assign_hyperparameters(model):
    model.gamma, model.tau, model.batch_size, model.train_freq = 0.5, 0.5, 4, 2
    model.lr_schedule = ConstantSchedule(0.01)
    model._convert_train_freq()


def fix_ent_coef(model):
    model.ent_coef_optimizer, model.ent_coef_tensor = None, torch.tensor(0.05)


def assign_noise(model):
    model.action_noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))


@pytest.mark.parametrize(
    ("overrides", "edit_model"),
    [
        (TD3 | NORMALIZED, edit_noise_and_normalizer),
        (TD3, assign_noise),
        ({}, assign_hyperparameters),
        (DQN, assign_hyperparameters),
        (TQC, assign_hyperparameters),
        ({}, fix_ent_coef),
    ],
)
def test_callback_edits_survive_resume(overrides, edit_model):
    def train(steps, callbacks, checkpoint=None):
        recipe = load_recipe("pendulum-sac", REPLAY | overrides)
        with set_up_training(recipe, callbacks) as setup:
            if checkpoint:
                assert setup.learner.restore(checkpoint) == (True, ())
            with setup.learner.start_training(110):
                while setup.learner.steps < steps and setup.learner.collect(steps):
                    setup.learner.update()
            return setup.learner.make_checkpoint()

    def get_weights(checkpoint):
        return {k: v.tolist() for k, v in checkpoint.arrays.items() if k.startswith("policy.")}

    expected = get_weights(train(110, [CallFunction(92, edit_model)]))
    assert expected != get_weights(train(110, []))
    checkpoint = train(96, [CallFunction(92, edit_model)])
    assert get_weights(train(110, [CallFunction(92, edit_model)], checkpoint)) == expected


def test_replacing_an_optimizer_is_rejected():
    def replace_optimizer(model):
        model.actor.optimizer = torch.optim.SGD(model.actor.parameters())

    with pytest.raises(InputError, match=r"replaced model\.actor\.optimizer with a SGD"):
        train_learner("pendulum-sac", 92, REPLAY, [CallFunction(91, replace_optimizer)])


def resume_learner(overrides, resume_overrides):
    """Return the model of a run that continues for two steps with `resume_overrides`."""
    checkpoint = train_learner("pendulum-sac", 92, REPLAY | overrides).make_checkpoint()
    with set_up_training(
        load_recipe("pendulum-sac", REPLAY | overrides | resume_overrides)
    ) as setup:
        setup.learner.restore(checkpoint)
        setup.learner.learn(94)
    assert setup.learner.model._n_updates == 4
    return setup.learner


@pytest.mark.parametrize("overrides", [{}, TQC])
@pytest.mark.parametrize(
    ("before", "after", "expected"), [("auto", 0.2, 0.2), (0.5, 0.2, 0.2), (0.5, "auto_0.1", 0.1)]
)
def test_resume_changes_ent_coef(overrides, before, after, expected):
    learner = resume_learner(overrides | {"agent.ent_coef": before}, {"agent.ent_coef": after})
    assert learner.pop_metrics()["train/ent_coef"] == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize(
    ("key", "value", "read_value"),
    [
        ("noise_type", "ornstein-uhlenbeck", lambda model: model.action_noise.noises[0].noise_prev),
        ("normalize_rewards", True, lambda model: model.get_vec_normalize_env().ret_rms.mean),
        (
            "replay_buffer_kwargs",
            {"handle_timeout_termination": False},
            lambda model: model.replay_buffer.rewards[0],
        ),
    ],
)
def test_resume_adds_state_for_changed_key(key, value, read_value):
    assert read_value(resume_learner(TD3, {f"agent.{key}": value}).model) != 0


def test_resume_replaces_a2c_optimizer():
    overrides = SHORT | {"agent.algorithm": "a2c"}
    checkpoint = train_learner("pendulum-sac", 10, overrides).make_checkpoint()
    recipe = load_recipe("pendulum-sac", overrides | {"agent.use_rms_prop": False})
    with set_up_training(recipe) as setup:
        setup.learner.restore(checkpoint)
        setup.learner.learn(15)
    state = setup.learner.model.policy.optimizer.state_dict()["state"][0]
    assert (state["step"], "exp_avg" in state) == (1, True)


@pytest.mark.parametrize(
    ("overrides", "key", "value"),
    [
        ({}, "buffer_size", 500),
        (DQN, "buffer_size", 500),
        ({}, "replay_buffer_class", "stable_baselines3.common.buffers:ReplayBuffer"),
    ],
)
def test_resume_rejects_other_buffer_by_key(overrides, key, value):
    with pytest.raises(InputError, match=rf"agent\.{key} = .* cannot be set on resume"):
        resume_learner(overrides, {f"agent.{key}": value})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"agent.gama": 0.9}, "Did you mean 'agent.gamma'"),
        ({"agent.clip_range": 0.2}, "Unknown key 'agent.clip_range'"),
        ({"agent.gamma": 1.5}, "agent.gamma = 1.5"),
        ({"agent.learning_rate": -1}, "agent.learning_rate = -1"),
        ({"agent.ent_coef": "often"}, "agent.ent_coef = 'often'"),
        ({"agent.ent_coef": "auto_nan"}, "agent.ent_coef = 'auto_nan'"),
        ({"agent.ent_coef": -0.1}, "agent.ent_coef = -0.1"),
        ({"agent.target_entropy": "inf"}, "agent.target_entropy = 'inf'"),
        ({"agent.gradient_steps": 0}, "agent.gradient_steps = 0"),
        ({"agent.train_freq": 0}, "agent.train_freq = 0"),
        ({"agent.train_freq": [0, "step"]}, "agent.train_freq = [0, 'step']"),
        ({"agent.train_freq": [1, "epoch"]}, "'step' or 'episode'"),
        ({"agent.train_freq": [1, "episode"], "agent.num_envs": 2}, "requires num_envs = 1"),
        ({"agent.n_steps": 10**6}, "n_steps = 1000000"),
        ({"agent.net_arch": {"pi": [8], "vf": [8]}}, "net_arch.vf is not used"),
        ({"agent.policy_kwargs.net_arch": [100_000, 100_000]}, "net_arch = [100000, 100000]"),
        ({"agent.policy_kwargs.net_arch": [4096] * 8, "agent.batch_size": 10**5}, "in a batch"),
        ({"agent.policy_kwargs.n_critics": 0}, "n_critics = 0"),
        ({"agent.policy_kwargs.depth": 3}, "depth"),
        ({"agent.buffer_size": 10**9}, "agent.buffer_size"),
        (TD3 | {"agent.target_noise_clip": -0.5}, "agent.target_noise_clip = -0.5"),
        (TQC | {"agent.top_quantiles_to_drop_per_net": 25}, "drops every quantile"),
        (TQC | {"agent.policy_kwargs.n_quantiles": 2}, "drops every quantile"),
        ({"agent.algorithm": "qrdqn", "agent.exploration_fraction": 0}, "exploration_fraction = 0"),
        ({"agent.policy_kwargs.share_features_extractor": "no"}, "valid boolean"),
        ({"agent.algorithm": "crossq", "agent.batch_size": 1}, "batch_size = 1"),
        ({"agent.algorithm": "qrdqn", "agent.net_arch": {"pi": [4], "qf": [4]}}, "be a list"),
        (HER | {"agent.n_steps": 3}, "n_steps = 3"),
        (HER | {"agent.replay_buffer_kwargs.goal_selection_strategy": "past"}, "'past'"),
        (HER | {"env.extra_rewards.zero": compute_zero_reward}, "env.extra_rewards (zero)"),
        (
            HER
            | {
                "env.id": user_components.QuadrantEnv,
                "env.in_dict": True,
                "agent.algorithm": "qrdqn",
            },
            "compute_reward",
        ),
        (
            {"env.id": ImageCountdown, "agent.num_envs": 2, "agent.buffer_size": 9},
            "Set agent.features = 'cnn'",
        ),
        ({"agent.algorithm": "nowhere:SAC"}, "cannot import 'nowhere'"),
        ({"agent.algorithm": "stable_baselines3:SACC"}, "Did you mean 'SAC'"),
        ({"agent.algorithm": "json:JSONDecoder"}, "OffPolicyAlgorithm"),
        ({"env.id": "CartPole-v1"}, "only supports"),
        ({"env.id": "tests.support.edge_case_envs:Unbounded"}, "finite bounds"),
        ({"gail.weight": 1}, "agent.algorithm = 'ppo'"),
    ],
)
def test_invalid_input_is_rejected_before_training(overrides, message, tmp_path):
    with pytest.raises(InputError) as caught:
        rlkit.train("pendulum-sac", steps=1, out=tmp_path / "run", overrides=overrides)
    assert message in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_total_weight_count_is_limited(monkeypatch):
    monkeypatch.setattr("rlkit.agents.sb3.factory._MAX_MODEL_WEIGHTS", 1000)
    with pytest.raises(InputError, match="The model's weights"):
        train_learner("pendulum-sac", 0, REPLAY | {"agent.policy_kwargs.n_critics": 20})


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"algorithm": "sb3_contrib:MaskablePPO"}, "requires action masks"),
        ({"algorithm": "sb3_contrib:TRPO", "sub_sampling_factor": 8}, "leaves one sample"),
    ],
)
def test_invalid_contrib_input_is_rejected(agent, message, tmp_path):
    agent = agent | {"n_steps": 8, "batch_size": 8}
    recipe = {"steps": 8, "env.id": "CartPole-v1", "agent": agent}
    with pytest.raises(InputError, match=message):
        rlkit.train(recipe, out=tmp_path, progress=False)
