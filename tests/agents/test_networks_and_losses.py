"""Features extractors and custom losses in PPO and DQN, compared with autograd and SB3."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces

import rlkit
from rlkit.agents.autograd.observation_layout import ObservationLayout
from rlkit.agents.dqn.algorithm import DQN
from rlkit.agents.dqn.settings import DQNSettings
from rlkit.agents.off_policy.replay_buffer import TransitionBatch
from rlkit.agents.ppo.algorithm import PPO
from rlkit.agents.ppo.rollout import iter_minibatches
from rlkit.agents.ppo.settings import PPOSettings
from rlkit.runs.results import Run
from rlkit.spaces import Spaces
from tests.support import user_components
from tests.support.noise import BOX, NUM_ENVS, STEPS, collect_rollout, make_noise_env
from tests.support.runs import RUNS, assert_same_run, read_logged_scalars, train_until_paused
from tests.support.user_components import get_import_path

SPOT = {"env.id": get_import_path(user_components.QuadrantEnv), "eval_episodes": 40}


def compute_autograd_gradient(policy, loss):
    trainable = [weight for weight in policy.parameters() if weight.requires_grad]
    flat = torch.zeros_like(policy.weights.gradient)
    for weight, gradient in zip(
        trainable, torch.autograd.grad(loss, trainable, allow_unused=True), strict=True
    ):
        if gradient is not None:
            policy.weights.get_slice(flat, [weight]).copy_(gradient)
    return flat


@pytest.mark.parametrize("action_space", [BOX, spaces.Discrete(4), spaces.MultiDiscrete([2, 3])])
@pytest.mark.parametrize(
    "loss_function",
    [user_components.compute_loss_from_batch, user_components.compute_loss_from_policy],
)
@pytest.mark.parametrize("widths", [{"pi": [5], "vf": [7, 3]}, []])
def test_ppo_gradient_matches_autograd(action_space, loss_function, widths):
    settings = PPOSettings(
        net_arch=widths,
        activation="gelu" if loss_function is user_components.compute_loss_from_batch else "elu",
        features=get_import_path(user_components.TiedWeightsExtractor),
        losses=[
            get_import_path(loss_function),
            get_import_path(user_components.compute_weight_decay),
        ],
        num_envs=NUM_ENVS,
        n_steps=STEPS,
        normalize_advantage=False,
    )
    model = PPO(make_noise_env(action_space), settings, seed=0)
    collect_rollout(model)
    policy, advantages = model.policy, np.ones((STEPS, NUM_ENVS, 1), np.float32)
    batch = next(iter_minibatches(model.rollout, advantages, 64, 1, np.random.default_rng(0)))
    model.updater.compute_gradient(batch)

    obs, actions = torch.tensor(batch.inputs), torch.tensor(batch.actions)
    actions = actions if action_space.shape else actions.flatten()
    values, log_probs, _ = policy.evaluate_actions(obs, actions)
    loss = -(log_probs - torch.tensor(batch.log_probs)).exp().mean()
    loss += 0.5 * (values - torch.tensor(batch.returns)).square().mean()
    loss += user_components.compute_loss_from_policy(
        policy, SimpleNamespace(observations=obs, actions=actions)
    )
    loss += user_components.compute_weight_decay(policy, None)
    torch.testing.assert_close(
        policy.weights.gradient, compute_autograd_gradient(policy, loss), rtol=1e-4, atol=1e-5
    )
    assert policy.features_extractor.first.weight is policy.features_extractor.second.weight


def test_dqn_gradient_matches_autograd():
    components = {
        "features": get_import_path(user_components.TiedWeightsExtractor),
        "losses": get_import_path(user_components.compute_conservative_loss),
    }
    model = DQN(
        make_noise_env(spaces.Discrete(3)),
        DQNSettings(batch_size=16, buffer_size=64, **components),
        0,
    )
    generator, policy = np.random.default_rng(0), model.policy
    obs, next_obs = generator.normal(size=(2, 16, 5)).astype("f4")
    actions, returns = generator.integers(3, size=16), generator.normal(size=16).astype("f4")
    batch = TransitionBatch(obs, actions[:, None], returns, np.full(16, 0.9, "f4"), next_obs, None)
    model.updates.compute_gradient(batch, model.target.network(next_obs))

    values = policy(torch.tensor(obs))
    chosen = values[range(16), actions]
    target = torch.tensor(returns + 0.9 * model.target.network(next_obs).max(1))
    loss = torch.nn.functional.huber_loss(chosen, target) + (values.logsumexp(1) - chosen).mean()
    torch.testing.assert_close(
        policy.weights.gradient, compute_autograd_gradient(policy, loss), rtol=1e-4, atol=1e-6
    )


def test_dqn_with_custom_extractor_and_loss_resumes_exactly(tmp_path):
    recipe, overrides = RUNS["dqn"]
    overrides = overrides | {
        "agent.features": user_components.Encoder,
        "agent.losses": [user_components.compute_reconstruction_loss],
    }
    overrides |= {"steps": 1024, "agent.features_kwargs.width": 12}
    uninterrupted = rlkit.train(
        recipe, out=tmp_path / "uninterrupted", overrides=overrides, progress=False
    )
    resumed = train_until_paused(500, recipe, overrides, tmp_path / "resumed")
    rlkit.resume(resumed, trust=True, progress=False)
    assert_same_run(uninterrupted.run, resumed)
    assert all(
        value > 0 for _, value in read_logged_scalars(resumed)["losses/compute_reconstruction_loss"]
    )
    # Only the custom loss trains the decoder. A negligible learning rate gives its initial weights.
    frozen = overrides | {"steps": 1, "agent.learning_rate": 1e-30}
    first = rlkit.train(recipe, out=tmp_path / "first", overrides=frozen, progress=False)
    before, after = (rlkit.load(run, trust=True).features_extractor for run in (first, resumed))
    assert not before.decoder.weight.equal(after.decoder.weight)


def test_cloning_trains_unfrozen_extractor_layers(tmp_path):
    overrides = {
        "agent.features": user_components.TiedWeightsExtractor,
        "cloning.epochs": 1,
        "cloning.demo_episodes": 2,
    }
    overrides |= {"eval_episodes": 1, "env.max_episode_steps": 40, "agent.net_arch": [8]}
    policies = [
        rlkit.load(
            rlkit.train(
                "crane-bc",
                out=tmp_path / str(rate),
                overrides=overrides | {"cloning.learning_rate": rate},
                progress=False,
            ),
            trust=True,
        ).features_extractor
        for rate in (1e-9, 1e-2)
    ]
    assert policies[0].frozen.weight.equal(policies[1].frozen.weight)
    assert not policies[0].first.weight.allclose(policies[1].first.weight, atol=1e-3)


@pytest.mark.parametrize(
    ("agent", "env_config"),
    [
        (
            {"algorithm": "ppo", "n_steps": 16, "n_epochs": 3, "learning_rate": 1e-3},
            {"in_dict": True},
        ),
        (
            {
                "algorithm": "dqn",
                "buffer_size": 2000,
                "learning_starts": 200,
                "batch_size": 32,
                "num_envs": 8,
            },
            {},
        ),
    ],
    ids=["ppo", "dqn"],
)
def test_default_cnn_learns_image_task_and_exports(agent, env_config, tmp_path):
    recipe = {"steps": 1500, "agent": agent | {"features_kwargs": {}}, "env": env_config}
    run = rlkit.train(recipe, out=tmp_path / "run", overrides=SPOT, progress=False)
    assert (Run(run.run).recipe["agent"]["features"], run.evaluation.success_rate) == ("cnn", 1)
    env = user_components.QuadrantEnv(**env_config)
    session = onnxruntime.InferenceSession(rlkit.export(run, tmp_path / "policy.onnx"))
    sb3_model = getattr(sb3, agent["algorithm"].upper()).load(
        rlkit.export(run, tmp_path / "model.zip")
    )
    for seed in range(12):
        obs = env.reset(seed=seed)[0]
        inputs = (
            {f"observation.{k}": v for k, v in obs.items()} if env_config else {"observation": obs}
        )
        assert session.run(None, {k: np.array([v]) for k, v in inputs.items()})[0] == [env.quarter]
        assert sb3_model.predict(obs, deterministic=True)[0] == env.quarter


@pytest.mark.parametrize(
    ("shape", "channels"), [((36, 36), 1), ((36, 36, 3), 3), ((4, 36, 36), 4), ((2, 36, 36, 3), 6)]
)
def test_layout_converts_images_to_channels_first(shape, channels):
    env = user_components.QuadrantEnv(shape)
    obs = env.reset(seed=0)[0]
    image = ObservationLayout(Spaces.from_env(env), for_cnn=True).split_rows(
        torch.tensor(obs).reshape(1, -1)
    )[0]
    assert image.shape == (channels, 36, 36)
    rows, columns = np.nonzero((image.numpy() == 255).all(0))
    assert (len(rows), 2 * (rows[0] // 18) + columns[0] // 18) == (49, env.quarter)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            f"agent.features={get_import_path(user_components.WrongWidthExtractor)}",
            "returned shape (3, 5)",
        ),
        (
            f"agent.features={get_import_path(user_components.CartPolePolicy)}",
            "BaseFeaturesExtractor",
        ),
        (
            f"agent.features={get_import_path(user_components.TiedWeightsExtractor)} "
            "agent.features_kwargs.depth=2",
            "'depth'",
        ),
        ("agent.features=tests.support.user_components:Encodr", "Did you mean 'Encoder'"),
        ("agent.features=cnn", "at least 36 by 36"),
        ("agent.features=resnet", "auto, flat, cnn or module:Class"),
        (
            f"agent.losses={get_import_path(user_components.compute_unreduced_loss)}",
            "returned shape (256,)",
        ),
        (f"agent.losses={get_import_path(user_components.compute_goal_offset)}", "(policy, batch)"),
        ("agent.losses=compute_weight_decay", "expected module:Name"),
        ("agent.learning_rate=math:log10 agent.schedule=linear", "requires schedule = 'constant'"),
        ("agent.clip_range=operator:neg", "returned -1.0 for progress_remaining=1"),
        ("agent.clip_range=math:pow", "agent.clip_range = 'math:pow'"),
        ("agent.clip_range_vf=0", "agent.clip_range_vf = 0: input should be greater than 0"),
        ("agent.net_arch.pi=[8]", "agent.net_arch.vf"),
        ("agent.use_sde=true agent.recurrent=true", "does not support recurrent"),
    ],
)
def test_invalid_network_setting_exits_before_training(setting, message, cli, tmp_path):
    flags = [part for each in setting.split() for part in ("--set", each)]
    status, _, stderr = cli("train", "pendulum-ppo", *flags)
    assert (status, message in stderr) == (2, True), stderr
    assert not list(tmp_path.iterdir())


def test_exception_in_loss_keeps_traceback_and_saves_checkpoint(tmp_path):
    user_components.raise_after_60_calls.calls = 0
    recipe, overrides = RUNS["ppo"]
    with pytest.raises(KeyError, match="oops") as error:
        rlkit.train(
            recipe,
            out=tmp_path,
            overrides=overrides | {"agent.losses": user_components.raise_after_60_calls},
        )
    assert error.traceback[-1].name == "raise_after_60_calls"
    assert rlkit.load(tmp_path).predict(np.zeros(3))[0].shape == (1,)
    assert rlkit.resume(tmp_path, overrides={"agent.losses": []}, steps=2560).steps == 2560
