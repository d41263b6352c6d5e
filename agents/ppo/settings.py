"""PPO's settings. This module does not import torch, so an invalid recipe fails quickly."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rlkit.agents.settings import (
    Activation,
    NetworkSettings,
    Schedulable,
    Widths,
    make_net_arch_validator,
)
from rlkit.batched.env import MAX_NUM_ENVS
from rlkit.settings import Settings

# `use_sde` runs SB3's PPO, which lacks these settings.
_UNSUPPORTED_WITH_SDE = "recurrent", "losses"


class Towers(Settings):
    """Separate layer widths for the actor (`pi`) and the critic (`vf`)."""

    pi: Widths
    vf: Widths


class PPOSettings(NetworkSettings):
    """Fields that SB3's PPO also has keep their SB3 names and meanings."""

    sb3_keywords = frozenset(
        {"n_steps", "batch_size", "n_epochs", "learning_rate", "gamma", "gae_lambda"}
        | {"clip_range", "ent_coef", "vf_coef", "max_grad_norm"}
        | {"target_kl", "clip_range_vf", "normalize_advantage"}
    )
    search_ranges: ClassVar = {
        "agent.gamma": "0.9..0.999",
        "agent.learning_rate": "3e-5..3e-3:log",
        "agent.gae_lambda": "0.8..0.99",
        "agent.ent_coef": "1e-4..3e-2:log",
        "agent.n_epochs": "2..10",
    }
    policy_keys = (
        *NetworkSettings.policy_keys,
        *("shared_trunk", "recurrent", "lstm_size", "scale_actions", "normalize_observations"),
    )
    precisions = "auto", "float32", "bfloat16"

    algorithm: Literal["ppo"] = "ppo"

    net_arch: Annotated[Widths | Towers, make_net_arch_validator(Towers)] = (64, 64)
    activation: Activation = "tanh"
    ortho_init: bool = True
    shared_trunk: bool = False
    recurrent: bool = False
    lstm_size: int = Field(64, ge=1, le=2048)
    sequence_length: int = Field(8, ge=1)
    # Whether outputs of -1 and 1 map to a Box's bounds, and integer actions are rounded.
    scale_actions: bool = True
    log_std_init: float = Field(0.0, ge=-10, le=5)
    normalize_observations: bool = False
    normalize_rewards: bool = False

    num_envs: int = Field(8, ge=1, le=MAX_NUM_ENVS)
    n_steps: int = Field(256, ge=1, le=1_000_000)
    batch_size: int = Field(64, ge=2, le=1_048_576)
    n_epochs: int = Field(10, ge=1)
    learning_rate: Schedulable = 3e-4
    gamma: float = Field(0.99, ge=0, le=1)
    gae_lambda: float = Field(0.95, ge=0, le=1)
    clip_range: Schedulable = 0.2
    ent_coef: float = Field(0.0, ge=0)
    vf_coef: float = Field(0.5, ge=0)
    max_grad_norm: float = Field(0.5, gt=0)
    clip_range_vf: Schedulable | None = None
    target_kl: float | None = Field(None, gt=0)
    normalize_advantage: bool = True
    use_sde: bool = False
    sde_sample_freq: int = -1

    @model_validator(mode="after")
    def _validate_batches(self) -> Self:
        if self.batch_size > self.steps_per_update:
            raise ValueError(
                f"batch_size ({self.batch_size}) should not exceed the rollout size, "
                f"num_envs * n_steps ({self.steps_per_update})"
            )
        if self.shared_trunk and isinstance(self.net_arch, Towers):
            raise ValueError(f"shared_trunk requires one list in net_arch, got {self.net_arch}")
        for name in _UNSUPPORTED_WITH_SDE if self.use_sde else ():
            if getattr(self, name):
                raise ValueError(f"use_sde = true runs SB3's PPO, which does not support {name}")
        for name in ("n_steps", "batch_size") if self.recurrent else ():
            if getattr(self, name) % self.sequence_length:
                raise ValueError(
                    f"{name} ({getattr(self, name)}) should be a multiple of "
                    f"sequence_length ({self.sequence_length}) for a recurrent policy"
                )
        return self

    def find_substitute(self) -> tuple[dict[str, object], str] | None:
        if not self.use_sde:
            return None
        keys = {"num_envs", "net_arch", "activation", "features", "features_kwargs", "schedule"}
        keys |= {"normalize_observations", "normalize_rewards", "use_sde", "sde_sample_freq"}
        config = self.model_dump(mode="json", include=keys | self.sb3_keywords, exclude_none=True)
        config["policy_kwargs"] = self.model_dump(include={"log_std_init", "ortho_init"})
        reason = "The built-in PPO does not support use_sde, so SB3's slower PPO runs instead."
        reason += " It ignores shared_trunk." * self.shared_trunk
        return {"algorithm": "stable_baselines3:PPO", **config}, reason

    @property
    def supports_reset_steps(self) -> bool:
        return True

    @property
    def tower_widths(self) -> list[tuple[int, ...]]:
        """The actor's layer widths, followed by the critic's unless `shared_trunk` is set."""
        if isinstance(self.net_arch, Towers):
            return [self.net_arch.pi, self.net_arch.vf]
        return [self.net_arch] * (2 - self.shared_trunk)

    @property
    def largest_tower(self) -> tuple[int, ...]:
        return max(self.tower_widths, key=sum)

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.n_steps
