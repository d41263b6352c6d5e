"""The `agent` section of an SB3 class: its constructor's keywords, and those that RL Zoo adds."""

import inspect
import operator
from collections.abc import Callable, Iterator
from functools import cache, reduce
from types import UnionType
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Literal,
    Self,
    Union,
    get_args,
    get_origin,
)

import pydantic
from pydantic import Field

from rlkit.agents.sb3.constraints import NetArchValue, check_keyword, check_keyword_combination
from rlkit.agents.settings import (
    ACTIVATIONS,
    Activation,
    FeatureSettings,
    Schedulable,
    Schedule,
    load_schedule,
)
from rlkit.batched.env import MAX_NUM_ENVS
from rlkit.errors import InputError
from rlkit.importing import import_object, replace_names_with_objects
from rlkit.spaces import Spaces

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

_CLASS_PATHS = {
    "sac": "stable_baselines3:SAC",
    "td3": "stable_baselines3:TD3",
    "a2c": "stable_baselines3:A2C",
    "tqc": "sb3_contrib:TQC",
    "crossq": "sb3_contrib:CrossQ",
    "qrdqn": "sb3_contrib:QRDQN",
}
_FAST_ALGORITHMS = "sac", "td3"
# The fast path implements none of these keywords, and only these keys of `policy_kwargs`.
_ADAPTER_KEYWORDS = (
    "use_sde",
    "optimize_memory_usage",
    "replay_buffer_class",
    "replay_buffer_kwargs",
)
_FAST_POLICY_KWARGS = {"net_arch", "activation_fn", "n_critics", "share_features_extractor"}
# Constructor parameters that the run sets, and that are therefore not recipe keys.
_RESERVED_PARAMETERS = {
    *("self", "env", "seed", "device", "verbose", "tensorboard_log", "stats_window_size"),
    *("action_noise", "monitor_wrapper", "support_multi_env", "supported_action_spaces"),
}


class SB3Settings(FeatureSettings):
    """Each algorithm has a subclass, with a field for each keyword of its constructor."""

    search_ranges: ClassVar = {"agent.gamma": "0.9..0.999", "agent.learning_rate": "3e-5..3e-3:log"}
    policy_keys = (
        *("net_arch", "activation", "features", "features_kwargs", "policy", "policy_kwargs"),
        *("normalize_observations", "use_sde"),
    )

    num_envs: int = Field(1, ge=1, le=MAX_NUM_ENVS)
    schedule: Schedule = "constant"
    # None selects the policy's default.
    net_arch: NetArchValue | None = None
    activation: Activation | None = None
    # One of the class's `policy_aliases`, or "module:Class".
    policy: str | None = None
    policy_kwargs: dict[str, Any] | None = None
    normalize_observations: bool = False
    normalize_rewards: bool = False

    @pydantic.field_validator("*")
    @classmethod
    def _check_keyword(cls, value: object, info: pydantic.ValidationInfo) -> object:
        check_keyword(str(info.field_name), value)
        return value

    @pydantic.model_validator(mode="after")
    def _check_keyword_combination(self) -> Self:
        from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

        is_off_policy = issubclass(get_algorithm_class(self.algorithm), OffPolicyAlgorithm)
        check_keyword_combination(self.get_argument, is_off_policy)
        return self

    @classmethod
    def get_settings_class(cls, name: str) -> "type[SB3Settings]":
        return _make_settings_class(get_algorithm_class(name), name in _FAST_ALGORITHMS)

    @property
    def supports_reset_steps(self) -> bool:
        """Whether these settings allow the fast path, which is the one that masks reset steps."""
        policy_kwargs = self.policy_kwargs or {}
        reference = str(policy_kwargs.get("activation_fn", "torch.nn:ReLU"))
        module, _, activation = reference.partition(":")
        return (
            self.algorithm in _FAST_ALGORITHMS
            and self.features in ("auto", "flat")
            and self.policy in (None, "MlpPolicy")
            and not any(map(self.get_argument, _ADAPTER_KEYWORDS))
            and policy_kwargs.keys() <= _FAST_POLICY_KWARGS
            and module.startswith("torch.nn")
            and activation in ACTIVATIONS.values()
        )

    def uses_fast_path(self, spaces: Spaces) -> bool:
        from rlkit.agents.autograd.extractors import resolve_features

        is_flat = resolve_features(self, spaces.raw_observation).features == "flat"
        return self.supports_reset_steps and is_flat and spaces.structured is None

    def get_argument(self, keyword: str) -> Any:
        """Return the value that was set, else the constructor's default, else None."""
        if (value := getattr(self, keyword, None)) is not None:
            return value
        parameter = _get_parameters(get_algorithm_class(self.algorithm)).get(keyword)
        return parameter.default if parameter and parameter.default is not parameter.empty else None

    def get_sb3_arguments(self, include_schedules: bool = True) -> dict[str, Any]:
        """Return the constructor's keyword arguments, with classes and functions imported."""
        parameters = _get_parameters(get_algorithm_class(self.algorithm))
        arguments = self.model_dump(exclude=set(_NoiseSettings.model_fields), exclude_none=True)
        for name, value in list(arguments.items()):
            if not (_is_schedule(parameters[name]) and isinstance(value, str)):
                arguments[name] = replace_names_with_objects(value, f"agent.{name}")
            elif include_schedules:
                arguments[name] = load_schedule(value, f"agent.{name}")
            else:
                del arguments[name]
        if self.schedule == "linear":
            initial_rate = self.get_argument("learning_rate")
            arguments["learning_rate"] = lambda progress: initial_rate * max(progress, 0)
        return arguments


class _NoiseSettings(SB3Settings):
    """RL Zoo's keys for action noise. `noise_std` is in units of actions scaled to [-1, 1]."""

    noise_type: Literal["none", "normal", "ornstein-uhlenbeck"] = "none"
    noise_std: float = Field(0.1, gt=0)


def get_algorithm_class(name: str) -> "type[BaseAlgorithm]":
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
    from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

    cls = import_object(_CLASS_PATHS.get(name, name), "agent.algorithm")
    if not (isinstance(cls, type) and issubclass(cls, OnPolicyAlgorithm | OffPolicyAlgorithm)):
        raise InputError(
            f"agent.algorithm = '{name}': expected a subclass of SB3's OnPolicyAlgorithm or "
            "OffPolicyAlgorithm."
        )
    return cls


@cache
def _get_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Return the constructor's parameters, and those of its base if it takes `**kwargs`."""
    parameters: dict[str, inspect.Parameter] = {}
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        declared = inspect.signature(vars(base)["__init__"]).parameters.values()
        for parameter in declared:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                parameters.setdefault(parameter.name, parameter)
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in declared):
            break
    return parameters


@cache
def _make_settings_class(cls: type, supports_bfloat16: bool) -> type[SB3Settings]:
    parameters, declared = _get_parameters(cls), inspect.signature(cls).parameters
    base = _NoiseSettings if "action_noise" in parameters else SB3Settings
    fields: dict[str, Any] = {
        name: _make_field(parameter, is_inherited=name not in declared)
        for name, parameter in parameters.items()
        if not (name.startswith("_") or name in _RESERVED_PARAMETERS or name in base.model_fields)
    }
    if cls.__name__ in ("TD3", "DDPG"):
        # Their policies are deterministic, so without action noise they would not explore.
        fields["noise_type"] = base.model_fields["noise_type"].annotation, "normal"
    precisions = base.precisions + ("bfloat16",) * supports_bfloat16
    fields["precisions"] = ClassVar[tuple[str, ...]], precisions
    return pydantic.create_model(f"{cls.__name__}Settings", __base__=base, **fields)


def _make_field(parameter: inspect.Parameter, is_inherited: bool) -> tuple[object, object]:
    """Return the annotation and the default of the pydantic field for `parameter`."""
    default = parameter.default
    types = list(_iter_serializable_types(parameter.annotation)) or [
        {bool: bool, int: int | float, float: float, str: str}.get(type(default), Any)
    ]
    annotation: Any = Schedulable if _is_schedule(parameter) else reduce(operator.or_, types)
    if default is parameter.empty and not is_inherited:
        return annotation, ...
    # None omits the keyword. That keeps a default that a recipe cannot hold, and any value that a
    # subclass passes to its base.
    if is_inherited or not isinstance(default, bool | int | float | str | tuple):
        return annotation | None, None
    return annotation, default


def _is_schedule(parameter: inspect.Parameter) -> bool:
    members = {get_origin(member) or member for member in get_args(parameter.annotation)}
    return parameter.name == "learning_rate" or {float, Callable} <= members


def _iter_serializable_types(annotation: object) -> Iterator[object]:
    """Yield the members of `annotation` that a recipe can hold. A class becomes its name."""
    origin = get_origin(annotation)
    if origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from _iter_serializable_types(member)
    elif annotation in (bool, int, float, str, tuple[int, str]):
        yield annotation
    elif origin is dict:
        yield dict[str, Any]
    elif origin is type:
        yield str
