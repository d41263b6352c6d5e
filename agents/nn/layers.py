"""Dense layers with a manual backward pass.

At these sizes, autograd's overhead costs as much as the arithmetic.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlkit.agents.nn.array_ops import ArrayOrTensor, cast, convert_like
from rlkit.agents.nn.flat_parameters import View, Weight
from rlkit.agents.nn.kernels import (
    apply_elu,
    apply_tanh,
    backpropagate_to_bias,
    find_nonzero_indices,
)
from rlkit.agents.nn.matmul import NO_BIAS, multiply_matrices
from rlkit.agents.nn.simd import HAS_FAST_BFLOAT16
from rlkit.arrays import Floats, Ids

HAS_ONEDNN = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
# With fewer inputs or outputs, rounding a layer's arrays to bfloat16 takes longer than it saves.
_BFLOAT16_MIN_WIDTH = 64
# A ReLU layer with this many multiplications skips the all-zero rows and columns of its gradient,
# if at most this fraction of the entries remains.
_SPARSE_MIN_PRODUCT, _SPARSE_MAX_FRACTION = 2**22, 0.65


def has_onednn_bfloat16() -> bool:
    return bool(HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class Dense:
    """Linear modules with concatenated outputs, then the named activation or "none"."""

    def __init__(
        self, modules: Sequence[nn.Module], activation: str, view: View, precision: str = "float32"
    ) -> None:
        weights, biases = ([getattr(m, name) for m in modules] for name in ("weight", "bias"))
        # The array kernels take float32, and round to bfloat16 themselves.
        rounds_in_kernel = HAS_FAST_BFLOAT16 and weights[0].is_cpu
        self._precision = "float32" if rounds_in_kernel else precision
        weight, bias = view(weights, self._precision), view(biases, self._precision)
        cls = _ArrayLinear if isinstance(weight.value, np.ndarray) else _TensorLinear
        is_fused = activation in cls.fused_activations
        self._linear = cls(weight, bias, activation if is_fused else "none", precision)
        self._activation = None if is_fused else activation
        self._dtype = weight.value.dtype

    def __call__(self, inputs: ArrayOrTensor) -> ArrayOrTensor:
        if inputs.dtype is not self._dtype:
            inputs = cast(inputs, self._precision)
        outputs = self._linear.forward(inputs)  # type: ignore[arg-type]
        if self._activation == "tanh":
            outputs = torch.as_tensor(outputs).tanh()
        # Only `backward` reads these, so threads can share a policy for inference.
        self._inputs, self._outputs = inputs, outputs
        if self._activation and self._activation != "tanh":
            activate = getattr(functional, self._activation)
            return convert_like(inputs, activate(torch.as_tensor(outputs)))
        return outputs

    def backward(
        self, gradient: ArrayOrTensor, needs_input_grad: bool = True, frozen: bool = False
    ) -> ArrayOrTensor:
        """Write the parameter gradients for the latest call. `gradient` may be overwritten.

        Returns the input gradient if `needs_input_grad`, and otherwise an unspecified array.
        If `frozen`, the parameter gradients are left invalid.
        """
        if gradient.dtype is not self._dtype:
            gradient = cast(gradient, self._precision)
        if self._activation:
            backward = getattr(torch.ops.aten, f"{self._activation}_backward").default
            # elu_backward also takes alpha, scale, input_scale and is_result.
            constants = (1, 1, 1, False) if self._activation == "elu" else ()
            grad_outputs, outputs = torch.as_tensor(gradient), torch.as_tensor(self._outputs)
            gradient = convert_like(gradient, backward(grad_outputs, *constants, outputs))
        arguments = gradient, self._inputs, self._outputs, needs_input_grad, frozen
        return self._linear.backward(*arguments)  # type: ignore[arg-type]


class Stack:
    def __init__(self, layers: Sequence[Dense]) -> None:
        self.layers = layers

    def __call__(self, values: ArrayOrTensor, training: bool = False) -> ArrayOrTensor:
        for layer in self.layers:
            values = layer(values)
        return values

    def backward(
        self, gradient: ArrayOrTensor, needs_input_grad: bool = False, frozen: bool = False
    ) -> ArrayOrTensor:
        """Call `Dense.backward` on each layer, from last to first."""
        if not self.layers:
            return gradient
        for layer in self.layers[:0:-1]:
            gradient = layer.backward(gradient, True, frozen)
        return self.layers[0].backward(gradient, needs_input_grad, frozen)


def build_dense_network(
    modules: Sequence[nn.Module], view: View, precision: str = "float32", activation: str = "relu"
) -> Stack:
    """Build an MLP whose last layer is float32 and has no activation."""
    *hidden, last = modules
    layers = [Dense([module], activation, view, precision) for module in hidden]
    return Stack([*layers, Dense([last], "none", view)])


class _ArrayLinear:
    fused_activations = "none", "relu", "tanh", "elu"

    def __init__(self, weight: Weight, bias: Weight, activation: str, precision: str) -> None:
        self._weight, self._grad_weight = map(np.asarray, weight)
        self._bias, self._grad_bias = map(np.asarray, bias)
        self._relu, self._tanh = activation == "relu", activation == "tanh"
        self._elu = activation == "elu"
        # Independent of the number of rows, so that PPO acts and updates with the same rounding.
        self._bfloat16 = precision == "bfloat16" and min(self._weight.shape) >= _BFLOAT16_MIN_WIDTH

    def forward(self, inputs: Floats) -> Floats:
        inputs, weight, bias = np.ascontiguousarray(inputs), self._weight, self._bias
        outputs = np.empty((len(inputs), len(bias)), np.float32)
        multiply_matrices(inputs, False, weight, True, outputs, bias, self._relu, self._bfloat16)
        if self._tanh:
            apply_tanh(outputs.ravel())
        elif self._elu:
            apply_elu(outputs.ravel())
        return outputs

    def backward(
        self,
        gradient: Floats,
        inputs: Floats,
        outputs: Floats,
        needs_input_grad: bool,
        frozen: bool,
    ) -> Floats:
        gradient, inputs = np.ascontiguousarray(gradient), np.ascontiguousarray(inputs)
        backpropagate_to_bias(gradient, outputs, self._relu, self._tanh, self._elu, self._grad_bias)
        # bfloat16 products are too fast to repay the search, unless half of the rows are zero.
        is_large = len(inputs) * self._weight.size >= _SPARSE_MIN_PRODUCT
        if self._relu and is_large and (frozen or not self._bfloat16):
            rows, columns = find_nonzero_indices(gradient)
            if len(rows) * len(columns) <= _SPARSE_MAX_FRACTION * gradient.size:
                return self._backpropagate_sparse(
                    rows, columns, gradient, inputs, needs_input_grad, frozen
                )
        if not frozen:
            self._multiply(gradient, True, inputs, self._grad_weight)
        return self._multiply(gradient, False, self._weight) if needs_input_grad else gradient

    def _multiply(
        self, left: Floats, transpose_left: bool, right: Floats, out: Floats | None = None
    ) -> Floats:
        if out is None:
            out = np.empty((left.shape[transpose_left], right.shape[1]), np.float32)
        return multiply_matrices(
            left, transpose_left, right, False, out, NO_BIAS, False, self._bfloat16
        )

    def _backpropagate_sparse(
        self,
        rows: Ids,
        columns: Ids,
        gradient: Floats,
        inputs: Floats,
        needs_input_grad: bool,
        frozen: bool,
    ) -> Floats:
        """Use only `rows` and `columns` of `gradient`, whose other entries are zero.

        A dead ReLU gives a zero column. In SAC, a sample gives a zero row in all critics but the
        one with the lowest value.
        """
        submatrix = _take_indices(_take_indices(gradient, rows, 0), columns, 1)
        if not frozen:
            self._grad_weight[...] = 0
            self._grad_weight[columns] = self._multiply(
                submatrix, True, _take_indices(inputs, rows, 0)
            )
        if not needs_input_grad:
            return gradient
        grad_inputs = np.zeros(inputs.shape, np.float32)
        grad_inputs[rows] = self._multiply(
            submatrix, False, _take_indices(self._weight, columns, 0)
        )
        return grad_inputs


class _TensorLinear:
    fused_activations = "none", "relu"

    def __init__(self, weight: Weight, bias: Weight, activation: str, precision: str) -> None:
        self._weight, self._grad_weight = map(torch.as_tensor, weight)
        self._bias, self._grad_bias = map(torch.as_tensor, bias)
        self._relu = activation == "relu"
        is_cpu_bfloat16 = self._weight.is_cpu and self._weight.dtype == torch.bfloat16
        self._uses_onednn = is_cpu_bfloat16 and has_onednn_bfloat16()

    def forward(self, inputs: Tensor) -> Tensor:
        if self._uses_onednn:
            return apply_onednn_linear(inputs, self._weight, self._bias, self._relu)
        outputs = functional.linear(inputs, self._weight, self._bias)
        return outputs.relu() if self._relu else outputs

    def backward(
        self,
        gradient: Tensor,
        inputs: Tensor,
        outputs: Tensor,
        needs_input_grad: bool,
        frozen: bool,
    ) -> Tensor:
        if self._relu:
            gradient = torch.ops.aten.threshold_backward.default(gradient, outputs, 0)
        # torch dispatches bfloat16 matrix products to oneDNN.
        if not frozen:
            self._grad_bias.copy_(gradient.sum(0))
            self._grad_weight.copy_(torch.mm(gradient.t(), inputs))
        return torch.mm(gradient, self._weight) if needs_input_grad else gradient


def _take_indices(matrix: Floats, indices: Ids, axis: int) -> Floats:
    return matrix if len(indices) == matrix.shape[axis] else matrix.take(indices, axis, mode="clip")


def apply_onednn_linear(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False
) -> Tensor:
    """Apply a linear layer and a fused ReLU. In float32 on AMD CPUs it is twice as fast as MKL."""
    post_op = "relu" if relu else "none"
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        inputs, weight, bias, post_op, [], ""
    )
    return outputs
