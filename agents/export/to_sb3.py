"""Export of a policy as a zip file for SB3's `PPO.load` or `DQN.load`."""

import io
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import Tensor, nn

from rlkit.agents.autograd.extractors import get_extractor_class
from rlkit.agents.autograd.observation_layout import ObservationLayout
from rlkit.agents.export import embedded_classes
from rlkit.agents.network_policy import NetworkPolicy
from rlkit.agents.settings import ACTIVATIONS
from rlkit.errors import InputError
from rlkit.policy import Policy
from rlkit.spaces import Space, Spaces, get_discrete_ranges, iter_subspaces


def to_sb3(policy: Policy, interface: Mapping[str, object]) -> bytes:
    buffer = io.BytesIO()
    save_sb3_model(policy.to_sb3_model(), buffer)
    return buffer.getvalue()


def save_sb3_model(model: BaseAlgorithm, file: str | Path | io.BufferedIOBase) -> None:
    cloudpickle.register_pickle_by_value(embedded_classes)
    model.save(file)


def make_spaces_env(observation_space: Space, action_space: Space) -> gym.Env[object, object]:
    """Return an environment that only provides spaces to SB3's constructor."""
    if isinstance(action_space, spaces.Box):
        # SB3 requires finite action bounds.
        low, high = np.nan_to_num(action_space.low), np.nan_to_num(action_space.high)
        action_space = spaces.Box(low, high, dtype=action_space.dtype.type)
    env: gym.Env[object, object] = gym.Env()
    env.observation_space, env.action_space = observation_space, action_space
    return env


def build_sb3_model[Model: BaseAlgorithm](
    algorithm: Callable[..., Model],
    policy: NetworkPolicy,
    policy_kwargs: Mapping[str, object],
    policy_class: type[BasePolicy] | None = None,
    **overrides: object,
) -> Model:
    """Build an SB3 model with `policy`'s settings and extractor. The caller copies the layers."""
    space, settings = policy.observation_space, policy.settings
    check_exportable(policy.spaces, policy.layout)
    policy_kwargs = {
        "activation_fn": getattr(nn, ACTIVATIONS[settings.activation]),
        "features_extractor_class": get_flat_extractor_class(space),
        **policy_kwargs,
    }
    if policy.layout:
        cls, kwargs = get_extractor_class(settings, policy.layout)
        policy_kwargs |= {"features_extractor_class": cls, "features_extractor_kwargs": kwargs}
    default_policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    env = make_spaces_env(space, policy.action_space)
    # A schedule function would make the zip depend on the user's module.
    kwargs = settings.get_sb3_arguments(include_schedules=False) | overrides
    # SB3 initializes weights from torch's global RNG, and warns about batch sizes for one env.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        model = algorithm(
            policy_class or default_policy, env, policy_kwargs=policy_kwargs, device="cpu", **kwargs
        )
    for module in model.policy.modules() if policy.layout else ():
        if type(module) is type(policy.features_extractor):
            module.load_state_dict(policy.features_extractor.state_dict())
    return model


def check_exportable(env_spaces: Spaces, layout: ObservationLayout | None) -> None:
    subspaces = list(iter_subspaces(env_spaces.raw_observation))
    if layout and not layout.matches_sb3():
        raise make_unsupported_export_error(
            f"preprocessing that transposes and scales {env_spaces.raw_observation} "
            "as this policy's extractor requires"
        )
    if env_spaces.masked:
        raise make_unsupported_export_error("action masks")
    if any(len(keys) > 1 or not all(isinstance(key, str) for key in keys) for keys, _ in subspaces):
        raise make_unsupported_export_error("policy for Tuple or nested observations")
    for space in env_spaces.action, *(part for _, part in subspaces):
        if not isinstance(space, spaces.Box) and (
            len(space.shape or ()) > 1 or get_discrete_ranges(space)[0].any()
        ):
            raise make_unsupported_export_error(
                f"policy for {space}, which has a nonzero start or several axes"
            )


class InputLayout(NamedTuple):
    """rlkit's input `order[i]` equals SB3's input `i` times `factors[i]`."""

    order: Tensor | slice
    factors: Tensor | int


def get_input_layout(policy: NetworkPolicy) -> InputLayout:
    if policy.layout:
        return InputLayout(slice(None), 1)
    columns: list[np.ndarray] = []
    divisors = []
    for _, part in iter_subspaces(policy.observation_space):
        indices = sum(map(len, columns)) + np.arange(spaces.flatdim(part))
        is_transposed = is_image_space(part) and not is_image_space_channels_first(part)  # type: ignore[arg-type]
        if is_transposed and not policy.encoder.channels_first:
            indices = indices.reshape(part.shape or ()).transpose(2, 0, 1).ravel()
        columns.append(indices)
        divisors.append(np.full(len(indices), 255 if is_image_space(part) else 1))
    order, sb3_divisors = (torch.from_numpy(np.concatenate(x)) for x in (columns, divisors))
    return InputLayout(order, sb3_divisors / policy.encoder.divisors.cpu()[order])


def convert_layers_to_sb3(
    layers: Iterable[nn.Module], order: Tensor | slice, factors: Tensor | int
) -> list[tuple[Tensor, Tensor]]:
    """Return each layer's weight and bias, with an `InputLayout` folded into the first."""
    (weight, bias), *rest = [
        (layer.get_parameter("weight").cpu(), layer.get_parameter("bias").cpu()) for layer in layers
    ]
    return [(weight[:, order] * factors, bias), *rest]


def get_flat_extractor_class(space: Space) -> type:
    """Return an extractor that flattens every part. `CombinedExtractor` gives images a CNN."""
    if not isinstance(space, spaces.Dict):
        return FlattenExtractor
    has_image = any(map(is_image_space, space.values()))
    return embedded_classes.FlatPartsExtractor if has_image else CombinedExtractor


def make_unsupported_export_error(feature: str) -> InputError:
    return InputError(f"Stock SB3 has no {feature}. Export to a .onnx file instead.")


def copy_linear_weights(networks: Sequence[nn.Module], layers: list[tuple[Tensor, Tensor]]) -> None:
    targets = [m for network in networks for m in network.modules() if isinstance(m, nn.Linear)]
    for target, (weight, bias) in zip(targets, layers, strict=True):
        target.weight.copy_(weight)
        target.bias.copy_(bias)
