"""Operations that accept NumPy arrays and tensors alike, so that each formula is written once.

On the CPU a NumPy call takes a third of the time of a torch call, and call overhead dominates for
small networks. Tensors are used for bfloat16, GPUs, autograd and export.
"""

from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from rlkit.arrays import Array

type ArrayOrTensor = Array | Tensor
_MASKED_LOGIT = -1e30
_CPU = torch.device("cpu")


def get_namespace(values: ArrayOrTensor) -> ModuleType:
    return np if isinstance(values, np.ndarray) else torch


def view_as_array(tensor: Tensor) -> ArrayOrTensor:
    """Return an array that shares memory with `tensor`, or `tensor` on a GPU or in bfloat16."""
    return tensor.numpy() if tensor.is_cpu and tensor.dtype != torch.bfloat16 else tensor


def convert_like(reference: ArrayOrTensor, tensor: Tensor) -> ArrayOrTensor:
    """Convert `tensor` to an array if `reference` is an array."""
    return tensor.numpy(force=True) if isinstance(reference, np.ndarray) else tensor


def to_device(array: Array, device: torch.device) -> ArrayOrTensor:
    # CUDA has copied the array to a staging buffer on return, so no synchronization is needed.
    return array if device == _CPU else torch.from_numpy(array).to(device, non_blocking=True)


def to_array(values: ArrayOrTensor) -> Array:
    return values if isinstance(values, np.ndarray) else values.numpy(force=True)


def cast(values: ArrayOrTensor, dtype: str) -> ArrayOrTensor:
    """Convert to `dtype`. An array becomes a tensor in bfloat16, and an array again after it."""
    if isinstance(values, np.ndarray):
        if dtype == "bfloat16":
            return torch.from_numpy(values).bfloat16()
        return values.astype(dtype, copy=False)
    converted = values.to(getattr(torch, dtype))
    return view_as_array(converted) if values.dtype == torch.bfloat16 else converted


def concatenate(parts: Sequence[ArrayOrTensor], axis: int = 0) -> ArrayOrTensor:
    result: ArrayOrTensor = get_namespace(parts[0]).concatenate(parts, axis)
    return result


def stack_scalars(scalars: Sequence[ArrayOrTensor]) -> ArrayOrTensor:
    if isinstance(scalars[0], Tensor):
        return torch.hstack(list(scalars))  # type: ignore[arg-type]
    return np.array(scalars)


def take_rows(values: ArrayOrTensor, rows: ArrayOrTensor) -> ArrayOrTensor:
    """Return `values[rows]`, several times faster than advanced indexing."""
    if isinstance(values, np.ndarray):
        return values.take(rows, 0)
    return values.index_select(0, torch.as_tensor(rows))


def apply_action_mask(logits: ArrayOrTensor, mask: ArrayOrTensor | None) -> ArrayOrTensor:
    """Set logits or Q-values to a large negative finite number where `mask` is False."""
    return logits if mask is None else get_namespace(logits).where(mask, logits, _MASKED_LOGIT)
