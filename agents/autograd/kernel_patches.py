"""Faster kernels for modules and optimizers that run under autograd.

Patched modules keep their classes, parameters and hooks, and their results up to rounding.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlkit.agents.nn import layers

# In float32, oneDNN is faster only with AVX-512. With AVX2 it is equal, or up to twice as slow.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# Below this many multiplications, oneDNN's setup takes longer than torch's BLAS call.
ONEDNN_MIN_PRODUCT = 2**22 if layers.HAS_ONEDNN and _HAS_AVX512 else math.inf
# These modules give the same result for any memory format of an image.
_LAYOUT_AGNOSTIC = (
    *(nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Flatten, nn.Linear),
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh),
)


def patch_module_kernels(network: nn.Module) -> None:
    for module in network.modules():
        if "forward" in vars(module):
            continue
        if type(module) is nn.Linear:
            module.forward = partial(_apply_linear, module)  # type: ignore[method-assign]
        elif type(module) is nn.Sequential and _supports_channels_last(module):
            module.forward = partial(_apply_channels_last, module)  # type: ignore[method-assign]


def enable_fused_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Use one kernel for Adam's step. By default, torch runs a dozen per parameter."""
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        for group in optimizer.param_groups:
            is_default = group["fused"] is None and group["foreach"] is None
            if is_default and not (group["differentiable"] or optimizer.state):
                group["fused"] = True


def _supports_channels_last(sequential: nn.Sequential) -> bool:
    """Require a `Flatten`, so that no later call such as `view` receives a channels-last tensor."""
    classes = set(map(type, sequential))
    return {nn.Conv2d, nn.Flatten} <= classes <= set(_LAYOUT_AGNOSTIC)


def _apply_channels_last(sequential: nn.Sequential, images: Tensor) -> Tensor:
    """Convert `images` once, so that oneDNN and cuDNN do not reorder them at each convolution."""
    if images.ndim == 4 and not torch.compiler.is_exporting():
        images = images.contiguous(memory_format=torch.channels_last)
    outputs: Tensor = nn.Sequential.forward(sequential, images)  # type: ignore[no-untyped-call]
    return outputs


def _apply_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    weight = layer.weight
    if (
        torch.compiler.is_exporting()
        or inputs.numel() * len(weight) < ONEDNN_MIN_PRODUCT
        or not (inputs.is_cpu and inputs.dtype is weight.dtype is torch.float32)
    ):
        return functional.linear(inputs, weight, layer.bias)
    outputs = _apply_onednn(inputs.reshape(-1, layer.in_features).contiguous(), weight, layer.bias)
    return outputs if inputs.ndim == 2 else outputs.view(*inputs.shape[:-1], -1)


class _OneDNNLinear(torch.autograd.Function):
    """`backward` calls this function again, so higher-order gradients work."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return layers.apply_onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needs_grad = context.saved_tensors, context.needs_input_grad
        gradient = gradient.contiguous()
        return (
            _apply_onednn(gradient, weight.t(), None) if needs_grad[0] else None,
            _apply_onednn(gradient.t(), inputs.t(), None) if needs_grad[1] else None,
            gradient.sum(0) if needs_grad[2] else None,
        )


_apply_onednn: Callable[[Tensor, Tensor, Tensor | None], Tensor] = _OneDNNLinear.apply
