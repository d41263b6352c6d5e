"""Checkpoint accessors for tensors, modules and optimizers."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rlkit.arrays import Array
from rlkit.checkpoint.state_dict import Accessor, GroupAccessor, StateSpec, check_shape


def _convert_to_array(tensor: Tensor) -> Array:
    # NumPy has no bfloat16, and float32 represents it exactly.
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def make_tensor_accessor(tensor: Tensor) -> Accessor:
    def load_tensor(saved: Array) -> None:
        check_shape(saved, tensor.shape)
        tensor.detach().copy_(torch.tensor(saved))

    return Accessor(lambda: _convert_to_array(tensor), load_tensor)


def describe_module_state(module: nn.Module) -> StateSpec:
    return {name: make_tensor_accessor(tensor) for name, tensor in module.state_dict().items()}


def describe_optimizer_state(
    optimizer: torch.optim.Optimizer, named_parameters: Iterable[tuple[str, Tensor]]
) -> StateSpec:
    return {name: _make_moments_accessor(optimizer.state[p], p) for name, p in named_parameters}


def _make_moments_accessor(state: dict[str, Tensor], parameter: Tensor) -> GroupAccessor:
    def load_moments(saved: dict[str, Array]) -> None:
        if missing := sorted(state.keys() - saved.keys()):
            raise ValueError(f"is missing the keys {missing}")
        for key, value in saved.items():
            # torch creates the state lazily, at the first step.
            if key not in state:
                check_shape(value, parameter.shape if value.ndim else ())
                state[key] = torch.tensor(value, device=parameter.device)
            make_tensor_accessor(state[key]).put(value)

    return GroupAccessor(
        lambda: {k: _convert_to_array(torch.as_tensor(v)) for k, v in state.items()}, load_moments
    )


def make_generator_accessor(generator: torch.Generator) -> Accessor:
    def load_rng_state(saved: Array) -> None:
        generator.set_state(torch.tensor(saved))

    return Accessor(lambda: generator.get_state().numpy(), load_rng_state)
