"""MatMulNBits and GatherBlockQuantized, against onnxruntime."""

import tracemalloc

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


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "shape", "gather_axis", "quantize_axis", "floats"),
    [
        ("uint8", 4, (6, 48), 0, 1, "float32"),
        ("uint8", 2, (6, 2, 80), 0, -1, "float16"),
        ("uint8", 8, (6, 3, 20), 0, 2, "float32"),
        ("int4", 4, (6, 41), 0, 1, "float32"),
        ("uint4", 4, (35, 6, 3), -2, 0, "float16"),
        ("int4", 4, (3, 37), 1, 1, "float32"),
    ],
)
def test_a_lookup(dtype, bits, shape, gather_axis, quantize_axis, floats, has_zero_points):
    rng, per_byte = np.random.default_rng(0), 8 // bits if dtype == "uint8" else 1

    def stored(shape):
        return codes(rng, *shape[:-1], -(-shape[-1] // per_byte)).astype(dtype)

    blocks, length = list(shape), shape[gather_axis]
    blocks[quantize_axis] = -(-shape[quantize_axis] // 16)
    indices = np.array([[0, -1, length - 1, length], [-length, -length - 1, 2, 2]], "int32")
    scales = rng.standard_normal(blocks).astype(floats)
    inputs = stored(shape), indices, scales, stored(blocks) if has_zero_points else None
    attributes = {"bits": bits, "block_size": 16, "gather_axis": gather_axis, "quantize_axis": quantize_axis}
    assert_matches("GatherBlockQuantized", *inputs, fed=[1], tolerance=1e-3 * (floats == "float16"), **attributes)


def test_a_lookup_widens_only_the_rows_that_it_takes():
    g, table, scales = og.Graph(), np.zeros((20_000, 64), "uint8"), np.ones((20_000, 1), "float32")
    g.output(
        y=og.ops.microsoft.GatherBlockQuantized()(g.constant(table), g.input("ids", "int64[N]"), g.constant(scales))
    )
    og.compile(g).run({"ids": np.array([3, 4])})  # so that all is imported
    tracemalloc.start()
    try:
        assert (og.compile(g).run({"ids": np.array([3, 4])})["y"] == -8).all()
        assert tracemalloc.get_traced_memory()[1] < table.nbytes
    finally:
        tracemalloc.stop()
