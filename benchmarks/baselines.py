"""SBX, SB3, sb3-contrib and imitation, configured with a recipe's network and hyperparameters.

Imports are lazy: SBX has a separate venv, without sb3-contrib or imitation.
"""

import inspect
import tempfile
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import stable_baselines3 as sb3
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize
from torch import Tensor, nn

import rlkit
from rlkit.agents.sb3.settings import SB3Settings, get_algorithm_class
from rlkit.importing import import_object
from rlkit.runner.recipe.schema import Recipe


def get_common_arguments(recipe: Recipe, env: VecEnv | None) -> dict[str, Any]:
    agent, table = recipe.agent, recipe.get_training_env_config().model_dump(exclude_none=True)
    rate = agent.learning_rate
    env = env or rlkit.make_sb3_env(
        table.pop("id"), agent.num_envs, threads=recipe.threads, info=False, **table
    )
    normalized = [getattr(agent, f"normalize_{n}", False) for n in ("observations", "rewards")]
    if any(normalized):
        env = VecNormalize(
            env, norm_obs=normalized[0], norm_reward=normalized[1], gamma=agent.gamma
        )
    return {
        **agent.get_sb3_arguments(),
        "env": env,
        "learning_rate": (lambda progress: rate * max(progress, 0))
        if agent.schedule == "linear"
        else rate,
        "seed": recipe.seed,
        "device": "cuda" if recipe.device == "cuda" else "cpu",
    }


def build_sbx_model(recipe: Recipe, env: VecEnv | None = None) -> Any:
    """Build an SBX model: float32, separate actor and critic, no double Q-learning."""
    import flax.linen
    import sbx

    agent, arguments = recipe.agent, get_common_arguments(recipe, env)
    if agent.algorithm in ("sac", "td3"):
        model_class = getattr(sbx, agent.algorithm.upper())
        parameters = inspect.signature(model_class).parameters
        if agent.net_arch:
            arguments["policy_kwargs"] = {"net_arch": list(agent.net_arch)}
        return model_class("MlpPolicy", **{k: v for k, v in arguments.items() if k in parameters})
    network: dict[str, Any] = {"net_arch": list(agent.net_arch)}
    if agent.algorithm == "dqn":
        del arguments["max_grad_norm"]
        return sbx.DQN("MlpPolicy", policy_kwargs=network, **arguments)
    network["activation_fn"] = getattr(flax.linen, agent.activation)
    network |= {"log_std_init": agent.log_std_init, "ortho_init": agent.ortho_init}
    return sbx.PPO("MlpPolicy", policy_kwargs=network, **arguments)


def build_sb3_model(recipe: Recipe, env: VecEnv | None = None) -> Any:
    if isinstance(recipe.agent, SB3Settings):
        return get_algorithm_class(recipe.agent.algorithm)(
            "MlpPolicy", **get_common_arguments(recipe, env)
        )
    return (build_sb3_dqn if recipe.agent.algorithm == "dqn" else build_sb3_ppo)(recipe, env=env)


def build_sb3_dqn(recipe: Recipe, env: VecEnv | None = None) -> Any:
    """Build SB3's DQN. It has no double Q-learning, so its update is slightly cheaper."""
    network = {"net_arch": list(recipe.agent.net_arch)}
    return sb3.DQN("MlpPolicy", policy_kwargs=network, **get_common_arguments(recipe, env))


class DenseExtractor(BaseFeaturesExtractor):
    """Dense layers as an extractor, which SB3 shares between heads or puts before an LSTM."""

    def __init__(
        self, space: gym.spaces.Box, widths: Sequence[int], activation: type[nn.Module]
    ) -> None:
        super().__init__(space, widths[-1])
        self.layers = nn.Sequential(*create_mlp(space.shape[0], -1, list(widths), activation))

    def forward(self, observations: Tensor) -> Tensor:
        return self.layers(observations)


def build_sb3_ppo(recipe: Recipe, shared_trunk: bool = False, env: VecEnv | None = None) -> Any:
    """Build SB3's PPO, with separate actor and critic networks unless `shared_trunk` is set."""
    agent = recipe.agent
    activation = {"relu": nn.ReLU, "tanh": nn.Tanh, "silu": nn.SiLU}[agent.activation]
    network: dict[str, Any] = {"net_arch": list(agent.net_arch), "activation_fn": activation}
    if shared_trunk:
        network = {
            "net_arch": [],
            "features_extractor_class": DenseExtractor,
            "features_extractor_kwargs": {"widths": agent.net_arch, "activation": activation},
        }
    algorithm, policy = sb3.PPO, "MlpPolicy"
    if agent.features == "cnn":
        policy = "CnnPolicy"
    elif ":" in agent.features:
        network["features_extractor_class"] = import_object(agent.features, "agent.features")
    if agent.recurrent:
        from sb3_contrib import RecurrentPPO

        algorithm, policy = RecurrentPPO, "MlpLstmPolicy"
        network |= {
            "lstm_hidden_size": agent.lstm_size,
            "shared_lstm": shared_trunk,
            "enable_critic_lstm": not shared_trunk,
        }
    network |= {"log_std_init": agent.log_std_init, "ortho_init": agent.ortho_init}
    return algorithm(policy, policy_kwargs=network, **get_common_arguments(recipe, env))


def build_imitation_gail(recipe: Recipe) -> Any:
    """Build GAIL as in imitation's tutorial: SB3's PPO, `DummyVecEnv` and imitation's loop."""
    from imitation.algorithms.adversarial.gail import GAIL
    from imitation.rewards.reward_nets import BasicRewardNet
    from imitation.util import logger

    from rlkit.agents.gail import to_trajectories

    gail = recipe.gail
    assert gail
    env = DummyVecEnv([lambda: gym.make(recipe.env.id)] * recipe.agent.num_envs)
    demos = rlkit.record_demos(recipe.env.id, episodes=gail.demo_episodes, progress=False)
    directory = tempfile.TemporaryDirectory()
    trainer = GAIL(
        demonstrations=to_trajectories(demos.episodes),
        demo_batch_size=gail.batch_size,
        n_disc_updates_per_round=gail.n_updates,
        venv=env,
        gen_algo=build_sb3_ppo(recipe, shared_trunk=False, env=env),
        reward_net=BasicRewardNet(
            env.observation_space, env.action_space, use_action=False, hid_sizes=gail.net_arch
        ),
        custom_logger=logger.configure(directory.name, []),
        allow_variable_horizon=True,
    )
    trainer.log_directory = directory  # Deleted along with the trainer.
    return trainer
