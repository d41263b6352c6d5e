"""Settings shared by the algorithms that train a network."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from rlkit.errors import InputError
from rlkit.importing import Names, convert_to_input_error, import_object
from rlkit.learner import AgentSettings
from rlkit.settings import Settings

Widths = Annotated[tuple[Annotated[int, Field(ge=1, le=4096)], ...], Field(max_length=8)]
Activation = Literal["tanh", "relu", "silu", "elu", "gelu"]
# Class names in `torch.nn`.
ACTIVATIONS = {"tanh": "Tanh", "relu": "ReLU", "silu": "SiLU", "elu": "ELU", "gelu": "GELU"}
Schedule = Literal["constant", "linear"]
_WIDTHS: pydantic.TypeAdapter[tuple[int, ...]] = pydantic.TypeAdapter(
    Widths, config={"defer_build": True}
)
_POSITIVE_FLOAT: pydantic.TypeAdapter[float] = pydantic.TypeAdapter(
    Annotated[float, Field(gt=0, allow_inf_nan=False)], config={"defer_build": True}
)


def make_net_arch_validator(per_network_class: type[Settings]) -> pydantic.BeforeValidator:
    """Accept a list of widths or a `per_network_class`. A union would report each error twice."""

    def validate_net_arch(value: object) -> object:
        if isinstance(value, Mapping | per_network_class):
            return per_network_class.model_validate(value)
        return _WIDTHS.validate_python(value)

    return pydantic.BeforeValidator(validate_net_arch)


def _validate_schedulable(value: object) -> float | str:
    is_name = isinstance(value, str) and ":" in value
    return str(value) if is_name else _POSITIVE_FLOAT.validate_python(value)


# A positive number, or the "module:function" name of a function of the remaining progress.
Schedulable = Annotated[float | str, pydantic.BeforeValidator(_validate_schedulable)]


def load_schedule(value: float | str, key: str) -> float | Callable[[float], float]:
    """Return a number unchanged. For a name, import the function and validate its results."""
    if not isinstance(value, str):
        return value
    function = import_object(value, key)

    def evaluate_schedule(progress_remaining: float) -> float:
        # The last rollout may overshoot the total number of steps.
        progress_remaining = max(progress_remaining, 0.0)
        with convert_to_input_error(f"{key} = '{value}'"):
            result = float(function(progress_remaining))
        if not 0 <= result < math.inf:
            raise InputError(
                f"{key} = '{value}' returned {result} for progress_remaining="
                f"{progress_remaining:g}; expected a finite number >= 0."
            )
        return result

    evaluate_schedule(1.0)
    return evaluate_schedule


class FeatureSettings(AgentSettings):
    # "auto", "flat", "cnn", or a `BaseFeaturesExtractor` as "module:Class".
    features: str = "auto"
    features_kwargs: dict[str, Any] | None = None

    @pydantic.field_validator("features")
    @classmethod
    def _validate_features(cls, name: str) -> str:
        if ":" not in name and name.lower() not in ("auto", "flat", "cnn"):
            raise ValueError("expected auto, flat, cnn or module:Class")
        return name if ":" in name else name.lower()


class NetworkSettings(FeatureSettings):
    """Settings shared by the built-in PPO and DQN."""

    # The fields that SB3's constructor accepts under the same name.
    sb3_keywords: ClassVar[frozenset[str]]
    policy_keys: ClassVar[tuple[str, ...]] = (
        *("net_arch", "activation", "features", "features_kwargs", "pixels", "action_masks"),
    )

    activation: Activation
    # "scaled" divides all pixels by 255. "sb3" does so only for a top-level uint8 Box with three
    # axes, and flattens it in channels-first order.
    pixels: Literal["scaled", "sb3"] = "scaled"
    action_masks: bool = True
    losses: Names | None = None
    learning_rate: Schedulable
    schedule: Schedule = "constant"

    @pydantic.model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.pixels == "sb3" and self.features not in ("auto", "flat"):
            raise ValueError(f"pixels = 'sb3' requires features = 'flat', got '{self.features}'")
        if isinstance(self.learning_rate, str) and self.schedule != "constant":
            raise ValueError(
                f"learning_rate = '{self.learning_rate}' is a function, which requires "
                f"schedule = 'constant', got '{self.schedule}'"
            )
        return self

    def get_sb3_arguments(self, include_schedules: bool = True) -> dict[str, Any]:
        """Return the keyword arguments for SB3's constructor, with schedule functions imported."""
        return {
            name: load_schedule(value, f"agent.{name}")
            for name, value in self.model_dump(include=set(self.sb3_keywords)).items()
            if include_schedules or not isinstance(value, str)
        }
