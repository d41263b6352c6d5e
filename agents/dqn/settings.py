"""DQN's settings. This module does not import torch, so an invalid recipe is rejected quickly."""

from typing import ClassVar, Literal

from pydantic import Field

from rlkit.agents.settings import Activation, NetworkSettings, Schedulable, Widths
from rlkit.batched.env import MAX_NUM_ENVS


class DQNSettings(NetworkSettings):
    """A setting that SB3's DQN also has keeps its name and meaning there."""

    sb3_keywords = frozenset(
        {"buffer_size", "learning_starts", "train_freq", "gradient_steps", "batch_size"}
        | {"learning_rate", "gamma", "tau", "target_update_interval", "max_grad_norm"}
        | {"exploration_fraction", "exploration_initial_eps", "exploration_final_eps"}
    )
    # The five hyperparameters that the ship study tunes.
    search_ranges: ClassVar = {
        "agent.gamma": "0.9..0.999",
        "agent.learning_rate": "1e-5..3e-3:log",
        "agent.batch_size": "32..512:log",
        "layers": "1..4",
        "neurons": "32..256:log",
    }

    algorithm: Literal["dqn"] = "dqn"

    net_arch: Widths = (64, 64)
    activation: Activation = "relu"
    double_q: bool = False
    n_steps: int = Field(1, ge=1, le=1000)
    # The Huber loss treats errors above 1 as outliers. Use this to scale large rewards down.
    reward_scale: float = Field(1.0, gt=0)

    num_envs: int = Field(16, ge=1, le=MAX_NUM_ENVS)
    buffer_size: int = Field(1_000_000, ge=1)
    learning_starts: int = Field(1000, ge=0)
    # `gradient_steps` updates follow every `train_freq` steps of all environments.
    train_freq: int = Field(1, ge=1)
    gradient_steps: int = Field(1, ge=1)
    batch_size: int = Field(128, ge=1, le=65_536)
    learning_rate: Schedulable = 1e-3
    gamma: float = Field(0.99, ge=0, le=1)
    target_update_interval: int = Field(2000, ge=1)
    tau: float = Field(1.0, gt=0, le=1)
    exploration_fraction: float = Field(0.2, gt=0)
    exploration_initial_eps: float = Field(1.0, ge=0, le=1)
    exploration_final_eps: float = Field(0.05, ge=0, le=1)
    max_grad_norm: float = Field(10.0, gt=0)

    @property
    def supports_reset_steps(self) -> bool:
        return True
