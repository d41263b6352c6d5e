"""Compiled float32 kernels. Each fuses several NumPy passes into one loop."""

import math
from functools import partial

import numpy as np

from rlkit.arrays import Array, Floats, Ids
from rlkit.jit.decorators import jit, jit_no_alloc

_f32 = np.float32
# Eigen's rational approximation of tanh, with coefficients from the highest power of x**2 down.
# Its error is under 4e-7, and without AVX-512 it is several times faster than NumPy's tanh.
_TANH_LIMIT = _f32(7.9053111)
_TANH_NUMERATOR = (
    *map(_f32, (-2.76076848e-16, 2.00018790e-13, -8.60467152e-11, 5.12229709e-8)),
    *map(_f32, (1.48572236e-5, 6.37261929e-4, 4.89352456e-3)),
)
_TANH_DENOMINATOR = tuple(map(_f32, (1.19825839e-6, 1.18534706e-4, 2.26843463e-3, 4.89352519e-3)))
# The moments of a dead unit would otherwise decay into denormal numbers, which are slow.
_FLUSH_THRESHOLD = _f32(1e-30)


# Fused multiply-adds save a third of the time.
@partial(jit, allocates=False, fastmath={"contract"}, inline="always")
def _compute_tanh_fraction(value: np.float32) -> tuple[np.float32, np.float32]:
    """Return the numerator and the denominator of `tanh(value)`."""
    a, b = _TANH_NUMERATOR, _TANH_DENOMINATOR
    # These comparisons propagate NaN.
    x = _TANH_LIMIT if value > _TANH_LIMIT else value
    x = -_TANH_LIMIT if x < -_TANH_LIMIT else x
    s = x * x
    p = (((((a[0] * s + a[1]) * s + a[2]) * s + a[3]) * s + a[4]) * s + a[5]) * s + a[6]
    return x * p, ((b[0] * s + b[1]) * s + b[2]) * s + b[3]


@partial(jit, allocates=False, fastmath={"contract"})
def apply_tanh(values: Floats) -> None:
    for k in range(len(values)):
        numerator, denominator = _compute_tanh_fraction(values[k])
        values[k] = numerator / denominator


@partial(jit, allocates=False, fastmath={"contract"})
def apply_elu(values: Floats) -> None:
    """Use expm1(x) = 2 t / (1 - t) with t = tanh(x / 2). torch's ELU is many times slower."""
    for k in range(len(values)):
        value = values[k]
        numerator, denominator = _compute_tanh_fraction(_f32(0.5) * value)
        expm1 = _f32(2) * numerator / (denominator - numerator)
        values[k] = value if value > 0 else expm1


@jit_no_alloc
def backpropagate_to_bias(
    gradient: Floats, outputs: Floats, relu: bool, tanh: bool, elu: bool, grad_bias: Floats
) -> None:
    """Multiply `gradient` in place by the activation's derivative, and sum it into `grad_bias`."""
    for column in range(len(grad_bias)):
        grad_bias[column] = 0
    # A conditional assignment would compile to a masked store, which is slow on AMD CPUs.
    for row in range(len(gradient)):
        for column in range(len(grad_bias)):
            output = outputs[row, column]
            derivative = _f32(1) - output * output if tanh else _f32(1)
            derivative = output + _f32(1) if elu & (output <= 0) else derivative
            derivative = _f32(0) if relu & (output <= 0) else derivative
            gradient[row, column] = value = derivative * gradient[row, column]
            grad_bias[column] += value


@jit
def find_nonzero_indices(matrix: Floats) -> tuple[Ids, Ids]:
    """Return the indices of the nonzero rows and columns, padded with a few all-zero ones."""
    rows, columns = np.empty(len(matrix), np.int32), np.zeros(matrix.shape[1], np.int32)
    for row in range(len(rows)):
        has_nonzero = np.int32(0)
        for column in range(len(columns)):
            is_nonzero = np.int32(matrix[row, column] != 0)
            has_nonzero |= is_nonzero
            columns[column] |= is_nonzero
        rows[row] = has_nonzero
    return _select_padded_indices(rows), _select_padded_indices(columns)


@jit
def _select_padded_indices(flags: Array) -> Ids:
    """Return the indices of the set flags, padded to a multiple of `len(flags) / 16`.

    oneDNN compiles and caches a kernel per shape, so the number of shapes must stay small.
    """
    count, step = 0, -(-len(flags) // 16)
    for flag in flags:
        count += flag
    indices = np.empty(min(max(-(-count // step), 1) * step, len(flags)), np.int64)
    padding, position = len(indices) - count, 0
    for index, flag in enumerate(flags):
        if flag or padding:
            indices[position] = index
            position, padding = position + 1, padding - (1 - flag)
    return indices


@jit_no_alloc
def apply_adam_step(
    weights: Floats,
    gradient: Floats,
    exp_avg: Floats,
    exp_avg_sq: Floats,
    step: float,
    learning_rate: float,
    beta1: float,
    beta2: float,
    eps: float,
    scale: float,
) -> None:
    """Multiply `gradient` by `scale`, and take Adam's step number `step`."""
    correction = math.sqrt(1 - beta2**step)
    step_size = _f32(learning_rate * correction / (1 - beta1**step))
    epsilon = _f32(eps * correction)
    for k in range(len(weights)):
        gradient[k] = grad = _f32(scale) * gradient[k]
        mean = exp_avg[k] + _f32(1 - beta1) * (grad - exp_avg[k])
        square = _f32(beta2) * exp_avg_sq[k] + _f32(1 - beta2) * grad * grad
        exp_avg[k] = mean = _f32(0) if abs(mean) < _FLUSH_THRESHOLD else mean
        exp_avg_sq[k] = square = _f32(0) if square < _FLUSH_THRESHOLD else square
        weights[k] -= step_size * mean / (np.sqrt(square) + epsilon)
