"""A blocked matrix product for float32 arrays, with a fused bias and ReLU.

At the sizes of RL networks, BLAS and oneDNN spend as long on setup and packing as on arithmetic.
The result does not depend on the number of threads.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import torch

from rlkit.agents.nn import simd
from rlkit.agents.nn.simd import (
    HAS_FAST_BFLOAT16,
    LANE_COUNT,
    TILE_ROWS,
    copy_vector,
    transpose_block,
)
from rlkit.arrays import Floats
from rlkit.jit.decorators import jit

# A panel of the right matrix stays in the L1 cache, and a block of the left one in L2.
_BLOCK_DEPTH, _BLOCK_ROWS, _PANEL_WIDTH = 256, 288, 2 * LANE_COUNT
_MAX_THIN_SIZE = 3
# Each thread gets at least this many multiplications, since waking one takes about 50 us.
_MIN_PRODUCT_PER_THREAD = 2**23
NO_BIAS = np.empty(0, np.float32)
_compute_wide_tile = simd.make_tile_kernel(2, False)
_compute_narrow_tile = simd.make_tile_kernel(1, False)
_compute_bfloat16_tile = simd.make_tile_kernel(2, HAS_FAST_BFLOAT16)
_pair_rows, _pair_columns = simd.make_pairing_kernel(True), simd.make_pairing_kernel(False)


@partial(jit, no_cpython_wrapper=True)
def _round_to_pairs(matrix: Floats, is_depth_first: bool) -> Floats:
    """Round to bfloat16, and pack consecutive values along the summed axis into one float32.

    The result's rows are padded with zeros to a multiple of `LANE_COUNT`.
    """
    height, width = matrix.shape
    pair_height = (height + 1) // 2 if is_depth_first else height
    vector_count = -(-width // (LANE_COUNT if is_depth_first else 2 * LANE_COUNT))
    pairs = np.empty((pair_height, vector_count * LANE_COUNT), np.float32)
    for row in range(pair_height):
        for vector in range(vector_count):
            target = (row * vector_count + vector) * LANE_COUNT
            if is_depth_first:
                column = vector * LANE_COUNT
                start, count = 2 * row * width + column, width - column
                next_count = count if 2 * row + 1 < height else 0
                _pair_rows(matrix, start, count, start + width, next_count, pairs, target)
            else:
                column = 2 * vector * LANE_COUNT
                start, count = row * width + column, width - column
                next_start, next_count = start + LANE_COUNT, count - LANE_COUNT
                _pair_columns(matrix, start, count, next_start, next_count, pairs, target)
    return pairs


@partial(jit, allocates=False, no_cpython_wrapper=True, fastmath={"reassoc", "contract"})
def _multiply_unpacked(
    left: Floats,
    transpose_left: bool,
    right: Floats,
    transpose_right: bool,
    out: Floats,
    bias: Floats,
    relu: bool,
) -> None:
    """Use dot products or sums of rows, for an `out` that would fill little of a tile."""
    row_count, column_count = out.shape
    for row in range(row_count):
        for column in range(column_count):
            total = np.float32(0)
            for k in range(right.shape[1] if transpose_right else 0):
                total += left[row, k] * right[column, k]
            out[row, column] = total + bias[column] if len(bias) else total
        for k in range(0 if transpose_right else len(right)):
            factor = left[k, row] if transpose_left else left[row, k]
            for column in range(column_count):
                out[row, column] += factor * right[k, column]
        for column in range(column_count if relu else 0):
            value = out[row, column]
            out[row, column] = np.float32(0) if value < 0 else value


@partial(jit, nogil=True)
def _multiply_rows(
    first_row: int,
    stop_row: int,
    left: Floats,
    transpose_left: bool,
    right: Floats,
    transpose_right: bool,
    out: Floats,
    bias: Floats,
    relu: bool,
    bfloat16: bool,
) -> None:
    (row_count, column_count), depth = out.shape, right.shape[1 if transpose_right else 0]
    if (
        left.shape != ((depth, row_count) if transpose_left else (row_count, depth))
        or right.shape[0 if transpose_right else 1] != column_count
        or len(bias) not in (0, column_count)
        or depth == 0
    ):
        raise ValueError("multiply_matrices: the shapes of its arguments do not match")
    bfloat16 = bfloat16 and HAS_FAST_BFLOAT16
    if transpose_right:
        is_thin = min(out.shape) <= _MAX_THIN_SIZE and depth >= 64 and not transpose_left
    else:
        is_thin = row_count <= _MAX_THIN_SIZE
    if is_thin and not bfloat16:
        _multiply_unpacked(left, transpose_left, right, transpose_right, out, bias, relu)
        return
    if bfloat16:
        left = _round_to_pairs(left, transpose_left)
        right, depth = _round_to_pairs(right, not transpose_right), (depth + 1) // 2
    row_stride, depth_stride = (1, left.shape[1]) if transpose_left else (left.shape[1], 1)
    right_stride = right.shape[1]
    panel = np.empty((min(depth, _BLOCK_DEPTH) + LANE_COUNT + 1) * _PANEL_WIDTH, np.float32)
    # The offset of the first cache line boundary.
    base = -np.int64(panel.ctypes.data) % 64 // 4
    flat_out = out.reshape(-1)

    for k in range(0, depth, _BLOCK_DEPTH):
        block_depth = min(depth - k, _BLOCK_DEPTH)
        lower_bound = np.float32(0 if relu and k + block_depth == depth else -np.inf)
        initial, initial_stride = (flat_out, column_count) if k else (bias, 0)
        for block_start in range(first_row, stop_row, _BLOCK_ROWS):
            for column in range(0, column_count, _PANEL_WIDTH):
                count = min(column_count - column, _PANEL_WIDTH)
                width = _PANEL_WIDTH if bfloat16 or count > LANE_COUNT else LANE_COUNT
                if transpose_right:
                    for lane in range(0, width, LANE_COUNT):
                        first = min(lane, count - 1)
                        for j in range(0, block_depth, LANE_COUNT):
                            start = (column + first) * right_stride + k + j
                            transpose_block(
                                right, start, right_stride, panel, base + j * width + lane, width,
                                count - first, block_depth - j,
                            )  # fmt: skip
                else:
                    for j in range(block_depth):
                        start = (k + j) * right_stride + column
                        for lane in range(0, width, LANE_COUNT):
                            target = base + j * width + lane
                            copy_vector(right, start + lane, panel, target, count - lane)

                for row in range(block_start, min(block_start + _BLOCK_ROWS, stop_row), TILE_ROWS):
                    arguments = (
                        left, row * row_stride + k * depth_stride, row_stride, depth_stride,
                        panel, base,
                        initial, row * initial_stride + column, initial_stride,
                        count if len(initial) else 0,
                        out, row * column_count + column, column_count,
                        stop_row - row, count, block_depth, lower_bound,
                    )  # fmt: skip
                    if bfloat16:
                        _compute_bfloat16_tile(*arguments)
                    elif count > LANE_COUNT:
                        _compute_wide_tile(*arguments)
                    else:
                        _compute_narrow_tile(*arguments)


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return a pool per process: a forked child inherits no threads."""
    return ThreadPoolExecutor(os.cpu_count())


def multiply_matrices(
    left: Floats,
    transpose_left: bool,
    right: Floats,
    transpose_right: bool,
    out: Floats,
    bias: Floats = NO_BIAS,
    relu: bool = False,
    bfloat16: bool = False,
) -> Floats:
    """Write `left @ right + bias` to `out`, on up to torch's number of threads, and return `out`.

    All arrays are C-contiguous. With `bfloat16` and `HAS_FAST_BFLOAT16`, `left` and `right` are
    rounded to bfloat16. Sums are always in float32.
    """
    row_count, arguments = len(out), (left, transpose_left, right, transpose_right, out, bias)
    part_count = row_count * right.size // _MIN_PRODUCT_PER_THREAD
    if part_count < 2 or min(out.shape) <= _MAX_THIN_SIZE or torch.get_num_threads() == 1:
        _multiply_rows(0, row_count, *arguments, relu, bfloat16)
        return out
    part_count, pool = min(part_count, torch.get_num_threads()), _get_thread_pool(os.getpid())

    def multiply_part(index: int) -> None:
        start, stop = (row_count * k // part_count for k in (index, index + 1))
        _multiply_rows(start, stop, *arguments, relu, bfloat16)

    futures = [pool.submit(multiply_part, index) for index in range(1, part_count)]
    multiply_part(0)
    for future in futures:
        future.result()
    return out
