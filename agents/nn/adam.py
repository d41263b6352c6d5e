"""Adam on `FlatParameters`, with the interface of a torch optimizer."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rlkit.agents.nn.array_ops import ArrayOrTensor, view_as_array
from rlkit.agents.nn.flat_parameters import FlatParameters
from rlkit.agents.nn.kernels import apply_adam_step
from rlkit.errors import InputError

# Options of `torch.optim.Adam` that the kernel does not implement.
_FIXED_OPTIONS = {"weight_decay": 0, "amsgrad": False, "maximize": False}


class FlatAdam(torch.optim.Optimizer):
    """Adam with one parameter group. `state` and `state_dict` have torch's format."""

    def __init__(
        self, weights: FlatParameters, max_norm: float, eps: float, learning_rate: float = 0.0
    ) -> None:
        # `Optimizer.__init__` is skipped: it imports torch._dynamo, which takes over a second.
        self._weights, self.max_norm = weights, max_norm
        self.defaults = {"lr": learning_rate, "betas": (0.9, 0.999), "eps": eps, **_FIXED_OPTIONS}
        self.param_groups = [{"params": weights.parameters, **self.defaults}]
        self.exp_avg, self.exp_avg_sq = (torch.zeros_like(weights.vector) for _ in range(2))
        self.step_count = weights.vector.new_zeros(())
        self.state = {  # type: ignore[assignment]
            parameter: {
                "step": self.step_count,
                "exp_avg": weights.get_slice(self.exp_avg, [parameter]),
                "exp_avg_sq": weights.get_slice(self.exp_avg_sq, [parameter]),
            }
            for parameter in weights.parameters
        }
        self._gradient, self._count = map(view_as_array, (weights.gradient, self.step_count))
        vectors = weights.vector, weights.gradient, self.exp_avg, self.exp_avg_sq
        kernel: Callable[..., None] = apply_adam_step
        self._step_on_cpu = partial(kernel, *map(view_as_array, vectors))
        # A CUDA graph can read a changing learning rate only from a tensor.
        self._gpu_learning_rate = None if weights.vector.is_cpu else self.step_count + learning_rate

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the rate for the next steps, and reject unsupported edits of `param_groups`."""
        group, *others = self.param_groups
        if others:
            raise InputError(f"optimizer.param_groups has {1 + len(others)} groups; expected 1.")
        for key, expected in _FIXED_OPTIONS.items():
            if group[key] != expected:
                raise InputError(
                    f"optimizer.param_groups[0]['{key}'] = {group[key]} is not supported; expected "
                    f"{expected}. Only lr, betas and eps can change."
                )
        group["lr"] = float(learning_rate)
        if self._gpu_learning_rate is not None:
            self._gpu_learning_rate.fill_(learning_rate)

    def apply_gradient(self) -> ArrayOrTensor:
        """Clip the flat gradient to `max_norm` as SB3 does, take a step, and return its norm.

        If the norm is not finite, the caller must stop before it saves a checkpoint.
        """
        gradient, group = self._gradient, self.param_groups[0]
        norm: ArrayOrTensor = gradient.dot(gradient) ** 0.5  # type: ignore[arg-type]
        if self._gpu_learning_rate is not None:
            # A CUDA graph cannot branch, so the step is taken even if the norm is not finite.
            gradient *= (self.max_norm / (norm + 1e-6)).clip(max=1)
            self._count += 1
            # The kernel of torch.optim.Adam(fused=True), whose wrapper takes five times as long.
            torch._fused_adam_(  # type: ignore[call-overload]
                *([self._weights.vector], [self._weights.gradient]),
                *([self.exp_avg], [self.exp_avg_sq], [], [self.step_count]),
                lr=self._gpu_learning_rate,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                eps=group["eps"],
                **_FIXED_OPTIONS,
            )
        elif math.isfinite(norm):
            self._count += 1
            scale = min(self.max_norm / (float(norm) + 1e-6), 1.0)
            self._step_on_cpu(float(self._count), group["lr"], *group["betas"], group["eps"], scale)
        self._weights.update_bfloat16_copy()
        return norm

    def step(self) -> None:  # type: ignore[override]
        """Take an unclipped step along each parameter's `grad`, for a callback's own loss."""
        for parameter in self._weights.parameters:
            target = self._weights.get_slice(self._weights.gradient, [parameter])
            target[...] = 0 if parameter.grad is None else parameter.grad
        self.set_learning_rate(self.param_groups[0]["lr"])
        max_norm, self.max_norm = self.max_norm, math.inf
        self.apply_gradient()
        self.max_norm = max_norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._weights.parameters:
            parameter.grad = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise InputError("optimizer.add_param_group is not supported; expected a single group.")

    def state_dict(self) -> dict[str, Any]:
        state = [{k: v.clone() for k, v in moments.items()} for moments in self.state.values()]
        group = self.param_groups[0] | {"params": list(range(len(state)))}
        return {"state": dict(enumerate(state)), "param_groups": [group]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        (group,) = state_dict["param_groups"]
        for index, moments in zip(group["params"], self.state.values(), strict=True):
            for key, tensor in moments.items():
                # torch has no state for a parameter before its first step.
                tensor[...] = state_dict["state"].get(index, {}).get(key, 0)
        self.param_groups[0] |= {key: group[key] for key in self.defaults}
        self.set_learning_rate(group["lr"])
