"""The compiled matrix product, against float64 NumPy."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rlkit.agents.compute import configure_deterministic_torch
from rlkit.agents.nn.matmul import NO_BIAS, multiply_matrices
from rlkit.agents.nn.simd import HAS_FAST_BFLOAT16

# Each side of the vector, tile, panel and block sizes.
SIZES = st.sampled_from([1, 2, 3, 4, 7, 8, 9, 16, 17, 31, 32, 33, 64, 65, 257, 289, 515])
FLAGS = st.tuples(*[st.booleans()] * 5)


def embed_in_nan(array):
    """Return a copy between NaNs, which reveal a read or a write out of bounds, and its storage."""
    storage = np.full(array.size + 128, np.nan, np.float32)
    storage[64:-64] = array.ravel()
    return storage[64:-64].reshape(array.shape), storage


@settings(max_examples=300)
@given(SIZES, SIZES, SIZES, FLAGS)
@example(0, 64, 64, (False, True, True, True, False))
@example(289, 515, 33, (True, False, True, True, True))
def test_product_matches_float64(row_count, depth, column_count, flags):
    transpose_left, transpose_right, has_bias, relu, bfloat16 = flags
    rng = np.random.default_rng(0)
    left = rng.standard_normal((row_count, depth), np.float32)
    right = rng.standard_normal((depth, column_count), np.float32)
    bias = rng.standard_normal(column_count, np.float32) if has_bias else NO_BIAS
    out, storage = embed_in_nan(np.full((row_count, column_count), np.nan))
    multiply_matrices(
        *(embed_in_nan(left.T if transpose_left else left)[0], transpose_left),
        *(embed_in_nan(right.T if transpose_right else right)[0], transpose_right),
        *(out, embed_in_nan(bias)[0], relu, bfloat16),
    )
    if bfloat16 and HAS_FAST_BFLOAT16:
        left, right = (torch.from_numpy(x).bfloat16().float().numpy() for x in (left, right))
    expected = left.astype(np.float64) @ right + (bias if has_bias else 0)
    np.testing.assert_allclose(out, expected.clip(0) if relu else expected, atol=2e-4)
    assert np.isnan(storage).sum() == 128


@pytest.mark.parametrize("row_count", [1, 9])
@pytest.mark.parametrize("bfloat16", [False, True])
def test_relu_propagates_nan(row_count, bfloat16):
    left, right = np.ones((row_count, 64), np.float32), np.ones((40, 64), np.float32)
    left[0, 5], out = np.nan, np.empty((row_count, 40), np.float32)
    multiply_matrices(left, False, right, True, out, relu=True, bfloat16=bfloat16)
    assert np.isnan(out[0]).all()
    assert (out[1:] == 64).all()


@pytest.mark.parametrize("transpose_left", [False, True])
def test_product_is_independent_of_thread_count(transpose_left):
    left, right = np.random.default_rng(0).standard_normal((2, 301, 301), np.float32)
    results = []
    for threads in 1, 3:
        with configure_deterministic_torch(threads):
            out = np.full_like(left, np.nan)
            results.append(multiply_matrices(left, transpose_left, right, False, out))
    np.testing.assert_array_equal(*results, strict=True)
    assert np.isfinite(results).all()


def test_mismatched_shapes_are_rejected():
    left, right, out = (np.ones(shape, np.float32) for shape in ((8, 5), (6, 8), (8, 8)))
    with pytest.raises(ValueError, match="shapes"):
        multiply_matrices(left, False, right, False, out)


@pytest.mark.long
@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma"])
def test_product_matches_float64_with_narrower_vectors(features, tmp_path):
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", __file__, "-m", "not long"]
    subprocess.run(
        command, env=os.environ | target | {"NUMBA_CACHE_DIR": str(tmp_path)}, check=True
    )
