"""The `gail` and `cloning` sections of a recipe."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from rlkit.agents.settings import Widths
from rlkit.demos.source import DemoSource


class CloningSettings(DemoSource):
    """Behavior cloning, which initializes PPO's policy from the demonstrations."""

    trains_before_steps = True

    epochs: int = Field(20, ge=1, le=100_000)
    batch_size: int = Field(256, ge=1, le=65_536)
    # Decays linearly, once per epoch.
    learning_rate: float = Field(1e-3, gt=0)


def _validate_scale(value: object) -> float | str:
    if value == "auto":
        return "auto"
    if not (isinstance(value, int | float) and 0 < value < math.inf):
        raise ValueError("expected 'auto' or a finite number greater than 0")
    return float(value)


class GailSettings(DemoSource):
    """The reward is `task_weight * task + weight * scale * (log D or -log(1 - D))`."""

    weight: float = Field(0.25, ge=0)
    task_weight: float = Field(1.0, ge=0)
    # "auto" is the task's `step_reward_scale`, or else the demonstrations' mean absolute reward.
    scale: Annotated[float | str, PlainValidator(_validate_scale)] = "auto"
    form: Literal["log_d", "minus_log_one_minus_d"] = "log_d"

    net_arch: Widths = (128, 128)
    use_actions: bool = False
    learning_rate: float = Field(3e-4, gt=0)
    # Agent samples, and as many expert samples, in each of the `n_updates` steps per rollout.
    batch_size: int = Field(512, ge=1, le=65_536)
    n_updates: int = Field(4, ge=1)

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        if not (self.weight or self.task_weight):
            raise ValueError(
                "weight and task_weight are both 0; expected at least one to be positive"
            )
        return self

    @property
    def is_used(self) -> bool:
        """False if `weight` is 0, which is plain PPO."""
        return self.weight > 0
