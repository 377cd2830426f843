"""MatMulNBits and GatherBlockQuantized, against onnxruntime."""

import numpy as np
import pytest
from one_quantized_node import assert_matches

import opgraph as og


def codes(rng, *shape):
    return rng.integers(0, 256, shape, "uint8")


@pytest.mark.parametrize("zero_points", [None, "packed", "float"])
@pytest.mark.parametrize(
    ("bits", "K", "block_size", "dtype", "is_flat", "has_bias"),
    [
        (4, 64, 32, "float32", False, False),
        (4, 41, 16, "float32", True, True),
        (4, 96, 32, "float16", False, True),
        (2, 80, 16, "float32", False, True),
        (8, 50, 32, "float32", True, False),
    ],
)
def test_a_product(bits, K, block_size, dtype, is_flat, has_bias, zero_points):
    if bits == 8 and zero_points == "float":
        pytest.skip("onnxruntime has no kernel for it")
    rng, N, blocks = np.random.default_rng(K), 7, -(-K // block_size)
    scales = rng.standard_normal((N, blocks)).astype(dtype)
    zeros = {
        None: None,
        "packed": codes(rng, N, -(-blocks * bits // 8)),
        "float": rng.uniform(0, 2**bits, (N, blocks)).astype(dtype),
    }[zero_points]
    if is_flat:
        scales, zeros = scales.ravel(), None if zeros is None else zeros.ravel()
    a, b = rng.standard_normal((2, 3, K)).astype(dtype), codes(rng, N, blocks, block_size * bits // 8)
    bias = rng.standard_normal(N).astype(dtype) if has_bias else None
    attributes = {"K": K, "N": N, "bits": bits, "block_size": block_size}
    tolerance = 2e-3 if dtype == "float16" else 1e-5
    assert_matches("MatMulNBits", a, b, scales, zeros, None, bias, tolerance=tolerance, **attributes)


@pytest.mark.parametrize("has_zero_points", [False, True])
def test_a_product_whose_columns_choose_their_scales(has_zero_points):
    rng, attributes = np.random.default_rng(0), {"K": 64, "N": 5, "block_size": 16}
    a, b, scales = rng.standard_normal((3, 64), "float32"), codes(rng, 5, 4, 8), rng.random((5, 4), "float32")
    packed, g_idx = codes(rng, 5, 2), rng.permutation(64).astype("int32") // 16
    zeros = np.stack([packed & 15, packed >> 4], 2).reshape(5, 4).astype("float32") if has_zero_points else None
    assert_matches("MatMulNBits", a, b, scales, zeros, g_idx, **attributes)
    if has_zero_points:  # beside g_idx, onnxruntime ignores packed ones
        op = og.ops.microsoft.MatMulNBits(**attributes)
        np.testing.assert_array_equal(op(a, b, scales, packed, g_idx), op(a, b, scales, zeros, g_idx))
