"""The base class of policies whose parameters are views of one flat vector."""

import copy
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.agents.autograd.extractors import build_extractor, resolve_features
from rlkit.agents.autograd.kernel_patches import patch_module_kernels
from rlkit.agents.autograd.observation_layout import ObservationLayout, TensorObservations
from rlkit.agents.encoding import Encoder
from rlkit.agents.nn.adam import FlatAdam
from rlkit.agents.nn.array_ops import ArrayOrTensor, to_device, view_as_array
from rlkit.agents.nn.flat_parameters import FlatParameters
from rlkit.agents.nn.layers import Stack
from rlkit.agents.settings import NetworkSettings
from rlkit.arrays import Array, Bools
from rlkit.checkpoint.state_dict import GroupAccessor, StateSpec
from rlkit.files.storage import ArrayArchive
from rlkit.learner import STATE_MASKS
from rlkit.policy import Policy
from rlkit.rng import IsolatedGlobalRng
from rlkit.seeds import derive_seed
from rlkit.spaces import Spaces


class NetworkPolicy(nn.Module, Policy):
    device: torch.device
    weights: FlatParameters
    # Set by the algorithm that trains this policy.
    optimizer: FlatAdam

    def __init__(
        self, spaces: Spaces, settings: NetworkSettings, seed: int, device: str, *args: object
    ) -> None:
        """`args` are the subclass's remaining constructor arguments, which pickling needs."""
        nn.Module.__init__(self)
        Policy.__init__(self, spaces)
        self.settings = settings = resolve_features(settings, spaces.raw_observation)
        self._constructor_args = spaces, settings, seed, device, *args
        self.generator = torch.Generator().manual_seed(derive_seed(seed, "actions"))
        self.encoder = Encoder(spaces, settings.pixels)
        self.features_extractor: nn.Module = nn.Identity()
        self.features_dim, self.layout = self.encoder.size, None
        self.runs_user_code = bool(settings.features not in ("flat", "cnn") or settings.losses)
        if settings.features != "flat" or settings.losses:
            self.streams = IsolatedGlobalRng(derive_seed(seed, "extractor and losses"), device)
        if settings.features != "flat":
            self.layout = ObservationLayout(spaces, settings.features == "cnn")
            rows = torch.as_tensor(self.encoder.encode_batch(self.sample_observations(3)))
            with self.streams.activate():
                extractor = build_extractor(settings, self.layout, rows)
            self.features_extractor, self.features_dim = extractor, extractor.features_dim

    def describe_rng_state(self) -> StateSpec:
        """Describe the global RNGs that a custom extractor or loss uses."""
        if not self.runs_user_code:
            return {}
        return {"streams": GroupAccessor(self.streams.state_dict, self.streams.load_state_dict)}

    def sample_observations(self, count: int) -> Array:
        space = copy.deepcopy(self.spaces.observation)
        space.seed(0)
        return np.array([space.sample() for _ in range(count)])

    def rows_to_observations(self, rows: ArrayOrTensor) -> TensorObservations:
        """Convert encoded rows to the form that the extractor and custom losses receive."""
        rows = torch.as_tensor(rows).float()
        return self.layout.split_rows(rows) if self.layout else rows

    def prepare_inputs(self, rows: ArrayOrTensor) -> ArrayOrTensor:
        return rows

    def obs_to_tensor(self, observation: object) -> tuple[TensorObservations, bool]:
        """Implement SB3's method: return a batch for the network, and whether the input was one."""
        observations, is_single = self.spaces.batch_observation(observation)
        rows = self.prepare_inputs(self.encode_observations(observations))
        return self.rows_to_observations(rows), not is_single

    def set_training_mode(self, mode: bool) -> None:
        self.train(mode)

    def extract_features(self, observations: TensorObservations) -> Tensor:
        features: Tensor = self.features_extractor(observations)
        return features

    def compute_features(self, rows: Tensor) -> Tensor:
        return self.extract_features(self.layout.split_rows(rows)) if self.layout else rows

    def attach_extractor(self, stack: Stack) -> "Stack | ExtractorNetwork":
        """Return `stack` preceded by the features extractor, or `stack` if there is none."""
        return ExtractorNetwork(self, stack) if self.layout else stack

    def encode_observations(self, observations: Array) -> ArrayOrTensor:
        return self.encoder.encode_batch(to_device(observations, self.device))

    def copy_masks_to_device(self, masks: Bools | None) -> ArrayOrTensor | None:
        return None if masks is None else to_device(masks.copy(), self.device)

    # Unpickling calls the constructor, because copied views would not share the flat vector.
    def __reduce__(self) -> tuple[object, ...]:
        weights = {name: tensor.clone() for name, tensor in self.state_dict().items()}
        return type(self), self._constructor_args, (weights, self.generator.get_state())

    def __setstate__(self, state: tuple[dict[str, Tensor], Tensor]) -> None:
        weights, rng_state = state
        self.load_state_dict(weights)
        self.generator.set_state(rng_state)


class ExtractorNetwork:
    """A features extractor followed by `stack`, with the interface of `Stack`.

    Autograd's gradients go into the same flat vector as the manual ones.
    """

    def __init__(self, policy: NetworkPolicy, stack: Stack) -> None:
        self._policy, self._stack = policy, stack
        self._extractor = policy.features_extractor
        patch_module_kernels(self._extractor)
        self._gradients = policy.weights.get_gradient_views(self._extractor)

    def __call__(self, inputs: ArrayOrTensor, training: bool = False) -> ArrayOrTensor:
        policy = self._policy
        if self._extractor.training != training:
            self._extractor.train(training)
        rng_context = policy.streams.activate() if policy.runs_user_code else nullcontext()
        with torch.set_grad_enabled(training), rng_context:
            features = policy.compute_features(torch.as_tensor(inputs))
        if training:
            self.features = features
        return self._stack(view_as_array(features.detach().contiguous()))

    def backward(self, gradient: ArrayOrTensor) -> None:
        grad_features = torch.as_tensor(self._stack.backward(gradient, True)).float()
        # Otherwise no trainable parameter affects the features.
        if self.features.requires_grad:
            gradients = torch.autograd.grad(
                self.features, list(self._gradients), grad_features, materialize_grads=True
            )
            for target, source in zip(self._gradients.values(), gradients, strict=True):
                target.copy_(source)
        else:
            for target in self._gradients.values():
                target.zero_()


def extract_policy_weights(checkpoint: ArrayArchive) -> dict[str, Tensor]:
    return {
        name.removeprefix("policy."): torch.tensor(value)
        for name, value in checkpoint.arrays.items()
        if name.startswith("policy.") and name != STATE_MASKS
    }
