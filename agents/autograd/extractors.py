"""Selecting and building a features extractor, and running it before manual-backward layers."""

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    NatureCNN,
)
from torch import Tensor

from rlkit.agents.autograd.observation_layout import (
    MIN_IMAGE_SIDE,
    ObservationLayout,
    is_cnn_compatible,
    is_image,
)
from rlkit.agents.settings import FeatureSettings
from rlkit.errors import InputError
from rlkit.importing import convert_to_input_error, import_object, replace_names_with_objects
from rlkit.spaces import Space, iter_subspaces


def resolve_features[S: FeatureSettings](settings: S, observation_space: Space) -> S:
    """Replace `features="auto"` with "cnn" if any subspace is an image, and otherwise "flat"."""
    name, parts = settings.features, [space for _, space in iter_subspaces(observation_space)]
    if name == "auto":
        allows_cnn = getattr(settings, "pixels", None) != "sb3"
        name = "cnn" if allows_cnn and any(map(is_image, parts)) else "flat"
    if name == "cnn" and not any(map(is_cnn_compatible, parts)):
        raise InputError(
            f"agent.features = 'cnn' requires an image of at least {MIN_IMAGE_SIDE} by "
            f"{MIN_IMAGE_SIDE}, got observation shapes {[part.shape for part in parts]}."
        )
    if name == "flat" and settings.features_kwargs:
        raise InputError(
            f"agent.features_kwargs = {settings.features_kwargs} requires a features extractor, "
            "got agent.features = 'flat'."
        )
    return settings.model_copy(update={"features": name})


def get_extractor_class(
    settings: FeatureSettings, layout: ObservationLayout
) -> tuple[type[BaseFeaturesExtractor], dict[str, object]]:
    """Return `features_extractor_class` and `features_extractor_kwargs` for an SB3 policy."""
    kwargs = replace_names_with_objects(settings.features_kwargs or {}, "agent.features_kwargs")
    if settings.features == "cnn":
        # `layout` has identified the images, so SB3 need not check their bounds.
        is_dict = isinstance(layout.space, spaces.Dict)
        return CombinedExtractor if is_dict else NatureCNN, {"normalized_image": True, **kwargs}
    cls = import_object(settings.features, "agent.features")
    if not (isinstance(cls, type) and issubclass(cls, BaseFeaturesExtractor)):
        raise InputError(
            f"agent.features = '{settings.features}': expected a subclass of SB3's "
            "BaseFeaturesExtractor."
        )
    return cls, kwargs


def build_extractor(
    settings: FeatureSettings, layout: ObservationLayout, rows: Tensor
) -> BaseFeaturesExtractor:
    """Build the extractor and validate it on encoded `rows`, which also initializes lazy layers."""
    cls, kwargs = get_extractor_class(settings, layout)
    prefix = f"agent.features = '{settings.features}'"
    with convert_to_input_error(prefix):
        extractor = cls(layout.space, **kwargs).eval()  # type: ignore[arg-type]
    with torch.no_grad():
        features = extractor(layout.split_rows(rows))
    expected = len(rows), extractor.features_dim
    if not isinstance(features, Tensor) or features.shape != expected:
        raise InputError(
            f"{prefix} returned {describe_output(features)} for {len(rows)} observations and "
            f"features_dim={extractor.features_dim}; expected a tensor of shape {expected}."
        )
    for name, parameter in extractor.named_parameters():
        if parameter.dtype != torch.float32:
            raise InputError(f"{prefix}: {name} has dtype {parameter.dtype}; expected float32.")
    return extractor


def describe_output(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
