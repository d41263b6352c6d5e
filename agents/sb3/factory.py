"""Construction of a model of an SB3 class from its settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import (
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
    VectorizedActionNoise,
)
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rlkit.agents.autograd.extractors import get_extractor_class
from rlkit.agents.autograd.observation_layout import ObservationLayout
from rlkit.agents.compute import MAX_NETWORK_VALUES
from rlkit.agents.export import embedded_classes
from rlkit.agents.export.to_sb3 import get_flat_extractor_class
from rlkit.agents.metrics_logger import MetricsLogger
from rlkit.agents.sb3.normalization import wrap_in_normalizer
from rlkit.agents.sb3.settings import SB3Settings
from rlkit.agents.sb3.state import describe_noise_state
from rlkit.agents.settings import ACTIVATIONS
from rlkit.checkpoint.state_dict import capture_state, restore_state
from rlkit.errors import InputError, check_size
from rlkit.importing import convert_to_input_error, replace_names_with_objects

# For all of a model's networks together: actor, critics and targets.
_MAX_MODEL_WEIGHTS = 4 * MAX_NETWORK_VALUES


class _ModelMixin(BaseAlgorithm):
    """Overrides that apply to every SB3 class in a run."""

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        """Keep the state of the action noise, which SB3 resets here even on a resume."""
        noise_state = capture_state(describe_noise_state(self))
        result = super()._setup_learn(*args, **kwargs)
        restore_state(describe_noise_state(self), noise_state)
        return result

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "finished", "settings", "has_callbacks", "save"]

    @staticmethod
    def _wrap_env(env: VecEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:  # type: ignore[override]
        """Skip `VecTransposeImage`: images are already channels-first."""
        return env


def build_model(
    model_class: type[BaseAlgorithm],
    settings: SB3Settings,
    env: VecEnv,
    layout: ObservationLayout,
    device: str,
    include_schedules: bool = True,
) -> Any:
    arguments = settings.get_sb3_arguments(include_schedules)
    if (noise_type := settings.get_argument("noise_type")) not in (None, "none"):
        noise_class = NormalActionNoise if noise_type == "normal" else OrnsteinUhlenbeckActionNoise
        mean = np.zeros(env.action_space.shape or ())
        noise = noise_class(mean, mean + settings.get_argument("noise_std"))
        arguments["action_noise"] = VectorizedActionNoise(noise, env.num_envs)
    if policy_kwargs := _build_policy_kwargs(settings, layout):
        arguments["policy_kwargs"] = policy_kwargs
    env = wrap_in_normalizer(env, settings.normalize_observations, settings.normalize_rewards)
    policy = _select_policy(model_class, settings, layout)
    subclass = type(model_class.__name__, (_ModelMixin, model_class), {})
    with convert_to_input_error(f"agent.algorithm = '{settings.algorithm}'"), _limit_weight_count():
        model = subclass(policy=policy, env=env, device=device, **arguments)
    model.settings = settings
    if isinstance(env, VecNormalize):
        env.gamma = model.gamma
    model.set_logger(MetricsLogger())
    return model


@contextmanager
def _limit_weight_count() -> Iterator[None]:
    """Count parameters as they are created, before initialization commits their memory."""
    count = 0

    def count_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal count
        count += parameter.numel()
        remedy = (
            "Lower agent.net_arch, or the sizes in agent.policy_kwargs or agent.features_kwargs."
        )
        check_size("The model's weights", count, _MAX_MODEL_WEIGHTS, remedy)

    with register_module_parameter_registration_hook(count_parameter):
        yield


def _select_policy(
    model_class: type[BaseAlgorithm], settings: SB3Settings, layout: ObservationLayout
) -> object:
    if settings.policy:
        return replace_names_with_objects(settings.policy, "agent.policy")
    is_dict = isinstance(layout.space, spaces.Dict)
    prefix = "MultiInput" if is_dict else "Cnn" if settings.features == "cnn" else "Mlp"
    for name in model_class.policy_aliases:
        if name.startswith(prefix):
            return name
    raise InputError(
        f"{model_class.__name__} has no {prefix}Policy for these observations. Set agent.policy."
    )


def _build_policy_kwargs(settings: SB3Settings, layout: ObservationLayout) -> dict[str, object]:
    kwargs: dict[str, object] = {}
    if settings.net_arch is not None:
        kwargs["net_arch"] = settings.model_dump(mode="json", exclude_none=True)["net_arch"]
    if settings.activation:
        kwargs["activation_fn"] = getattr(nn, ACTIVATIONS[settings.activation])
    if settings.features != "flat":
        extractor = get_extractor_class(settings, layout)
        kwargs["features_extractor_class"], kwargs["features_extractor_kwargs"] = extractor
    elif get_flat_extractor_class(layout.space) is embedded_classes.FlatPartsExtractor:
        kwargs["features_extractor_class"] = embedded_classes.FlatPartsExtractor
    return {
        **kwargs,
        **replace_names_with_objects(settings.policy_kwargs or {}, "agent.policy_kwargs"),
    }
