"""Products with quantised and half weights: which rewrites reach the tuned kernels, and that those are exact."""

import random
import re
import sys

import numpy as np
import pytest
from checked_passes import lower_and_check

import opgraph as og
from opgraph import ops
from opgraph.backends.choice import Settings
from opgraph.backends.cpu.matrix import WeightedProduct
from opgraph.backends.cpu.native.host import Host
from opgraph.dtypes import BFLOAT16, INT4, UINT4, limits

pytestmark = pytest.mark.slow  # each compiles loops of its own

emulated = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux")

SIZES = [1, 2, 3, 5, 8, 17, 33, 70]
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _seeded_by_name(request):
    random.seed(request.node.name)
    RNG.bit_generator.state = np.random.default_rng(random.getrandbits(32)).bit_generator.state


@pytest.fixture(params=[False, True], ids=["pairs", "quads"])
def vnni(request, monkeypatch):
    """Both ways to lay out integers. A processor without VNNI computes the second lane by lane."""
    monkeypatch.setattr("opgraph.backends.cpu.narrow.host", lambda: Host("x86_64", "", "+avxvnni" * request.param))


def codes(dtype, *shape):
    low, high = limits(np.dtype(dtype))
    return RNG.integers(low, high + 1, shape).astype(dtype)


def scales(*shape):
    """Powers of two, by which floats compute the same as integers do."""
    return (2.0 ** RNG.integers(-8, -5, shape)).astype("float32")


def floats(*shape, dtype="float32"):
    return RNG.standard_normal(shape).astype(dtype)


def graph_of(build, *arrays):
    g = og.Graph()
    g.output(y=build(*(g.input(f"x{i}", x.dtype, ("N", *x.shape[1:])) for i, x in enumerate(arrays))))
    return g, {f"x{i}": x for i, x in enumerate(arrays)}


def steps(g):
    return [node.op.op_name for node in lower_and_check(g.draft.program(), Settings()).nodes]


def results(g, feeds, op_name, slack=2e-5):
    """The tuned result, and that of the graph as written. The first must agree with the operator's plain kernel."""
    assert op_name in steps(g)
    executables = [og.compile(g, threads=1), og.compile(g, threads=3), og.compile(g, tuned=False)]
    tuned, threaded, written = (executable.run(feeds)["y"] for executable in executables)
    np.testing.assert_array_equal(tuned, threaded)
    assert re.search(f"{op_name} .*: numba", executables[0].explain())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WeightedProduct, "smallest", 1 << 40)
        plain = og.compile(g)
        np.testing.assert_allclose(plain.run(feeds)["y"].astype(float), tuned.astype(float), 1e-5, slack)
        assert re.search(f"{op_name} .*: array", plain.explain())
    return tuned, written


@pytest.fixture(autouse=True)
def _any_size_is_tuned(monkeypatch):
    monkeypatch.setattr(WeightedProduct, "smallest", 0)


@pytest.mark.parametrize(("x_type", "w_type"), [("uint8", "int8"), ("int8", "uint8")] * 8)
def test_integer_sums_are_exact_where_pairs_of_products_would_saturate(vnni, x_type, w_type):
    rows, depth, columns = random.choice([*SIZES, 211]), random.choice([*SIZES, 1500]), random.choice([33, 70])
    x, w, x_zero = codes(x_type, rows, depth), codes(w_type, depth + 40, columns)[:depth], codes(x_type)
    x[0], w[:, 0], w[:, 1] = limits(x.dtype)[1], *limits(w.dtype)
    w_zero = random.choice([codes(w_type, columns), np.array(128 * (w_type == "uint8"), w_type)])
    g, feeds = graph_of(lambda x: ops.MatMulInteger()(x, w, x_zero, w_zero), x)
    tuned, _ = results(g, feeds, "_QuantizedLinear")
    np.testing.assert_array_equal(tuned, (x.astype(int) - x_zero) @ (w.astype(int) - w_zero))


def dequantized(x, scale, zero=None, **attributes):
    return ops.DequantizeLinear(**attributes)(*(x, scale, zero)[: 2 if zero is None else 3])


def weights(x, w, scale, zero=None, **attributes):
    """Dequantised in the graph of x."""
    return dequantized(x.graph.constant(w), scale, zero, **attributes)


@pytest.mark.parametrize("dtype", ["uint8", "int8"] * 12)
def test_convolutions_in_the_qdq_and_the_qlinear_form(vnni, dtype):
    rank, filters = random.choice([1, 2, 2]), random.choice([24, 35])
    group, channels = random.choice([(1, 3), (1, 8), (1, 13), (3, 5), (2, 4)])
    kernel = [random.choice([1, 2, 3, 5]) for _ in range(rank)]
    attributes = {
        "group": group,
        "strides": [random.choice([1, 2]) for _ in kernel],
        "dilations": [random.choice([1, 1, 2]) for _ in kernel],
        "pads": [random.randrange(k) for k in kernel * 2],
    }
    x = codes(dtype, 2, group * channels, *(random.randint(9, 14) for _ in kernel))
    w, w_scale = codes("int8", group * filters, channels, *kernel), scales(group * filters)
    bias, x_scale, x_zero, y_zero = codes("int16", len(w)).astype("int32"), scales(), codes(dtype), codes(dtype)
    y_scale, w_zero = np.float32(1 / 8), np.zeros(len(w), "int8")

    def qdq(x):
        b = weights(x, bias, x_scale * w_scale, axis=0)
        y = ops.Conv(**attributes)(dequantized(x, x_scale, x_zero), weights(x, w, w_scale, axis=0), b)
        return ops.QuantizeLinear()(ops.Relu()(y), y_scale, y_zero)

    def qlinear(x):
        return ops.QLinearConv(**attributes)(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias)

    g, feeds = graph_of(random.choice([qdq, qlinear]), x)
    assert steps(g) == ["Transpose", "_QuantizedConv", "Transpose"]
    np.testing.assert_array_equal(*results(g, feeds, "_QuantizedConv"))


@pytest.mark.parametrize("rows", [1, 50])
def test_dynamic_quantisation_with_an_epilogue(rows):
    w, w_scale, w_zero, bias = codes("uint8", 130, 130), scales(130) * 0.3, codes("uint8", 130), floats(130)

    def build(x):
        a, scale, zero = ops.DynamicQuantizeLinear()(x)
        sums = ops.Cast(to="float32")(ops.MatMulInteger()(a, w, zero, w_zero))
        return ops.Gelu()(sums * (scale * w_scale) + bias + x)

    g, feeds = graph_of(build, floats(rows, 40, 130))
    assert steps(g) == ["DynamicQuantizeLinear", "_QuantizedLinear"]
    np.testing.assert_allclose(*results(g, feeds, "_QuantizedLinear"), 1e-5, 1e-5)


@pytest.mark.parametrize("odd", [0, np.nan, np.inf, -3e38, 1e-44])
@pytest.mark.parametrize("size", [1, 77, 300_001])
def test_the_dynamic_range(size, odd):
    g, x = og.Graph(), floats(size) * (size > 1)
    x[size // 2] = odd
    g.output(*ops.DynamicQuantizeLinear()(g.input("x", "float32[N]")))
    tuned = og.compile(g, kernels={"DynamicQuantizeLinear": "numba"}).run({"x": x})
    for name, expected in og.compile(g, tuned=False).run({"x": x}).items():
        np.testing.assert_array_equal(tuned[name], expected)


@pytest.mark.parametrize("dtype", [INT4, UINT4, "int8", "uint8"], ids=str)
@pytest.mark.parametrize("rows", [1, 2, 3, 7, 200] * 2)
def test_weights_in_blocks(dtype, rows):
    depth, columns, size = random.choice([48, 77, 128]), random.choice([17, 70]), random.choice([0, 16, 32])
    table = (-(-depth // size), columns) if size else random.choice([(), (columns,)])
    w, scale, zero, bias = codes(dtype, depth, columns), scales(*table) * 0.7, codes(dtype, *table), floats(columns)
    is_transposed = random.random() < 0.5

    def build(x):
        axis = int(bool(size) == is_transposed)
        tables = (each.T.copy() if is_transposed else each for each in (w, scale, zero))
        product = ops.Gemm(transB=is_transposed)(x, weights(x, *tables, axis=axis, block_size=size), bias)
        return ops.Relu()(product)

    g, feeds = graph_of(build, floats(rows, depth))
    assert steps(g) == ["_BlockLinear"]
    np.testing.assert_allclose(*results(g, feeds, "_BlockLinear"), 1e-5, 2e-5)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [None, "packed", "float"])
def test_matmul_n_bits(bits, zeros):
    w, table = codes("uint8", 37, 3, 4 * bits), scales(37 * 3)
    zero_points = {"packed": codes("uint8", 37, -(-3 * bits // 8)), "float": RNG.integers(0, 4, 111).astype("float32")}
    op, bias = ops.microsoft.MatMulNBits(K=90, N=37, bits=bits, block_size=32), floats(37)
    for rows in (1, 9):
        g, feeds = graph_of(lambda x: op(x, w, table, zero_points.get(zeros)) + bias, floats(rows, 90))
        assert steps(g) == ["_BlockLinear"]
        np.testing.assert_allclose(*results(g, feeds, "_BlockLinear"), 1e-5, 2e-5)


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16], ids=str)
def test_half_weights_stay_narrow_and_are_summed_in_float32(dtype):
    x, w, bias = floats(9, 3000, dtype=dtype), floats(3000, 37, dtype=dtype), floats(37, dtype=dtype)
    g, feeds = graph_of(lambda x: ops.Softmax()((x @ w + bias) * 2**-6), x)
    [linear] = [node for node in lower_and_check(g.draft.program(), Settings()).nodes if node.op.op_name == "_Linear"]
    assert [tensor.type.dtype for tensor in linear.inputs[:3]] == [np.float32, dtype, dtype]
    powers = np.exp((x.astype(float) @ w.astype(float) + bias.astype(float)) / 64)
    tuned, _ = results(g, feeds, "_Linear", slack=1e-3)
    assert np.mean(tuned == (powers / powers.sum(1, keepdims=True)).astype(dtype)) > 0.99  # it is rounded once


MIXED = {
    "bytes to floats": lambda a, b, x: (ops.Cast(to="float32")(a) - 3.5) * x,
    "a sum of codes": lambda a, b, x: ops.QuantizeLinear()(
        ops.Relu()(dequantized(a, np.float32(0.5), np.uint8(7)) + dequantized(b, np.float32(0.25), np.int8(-9))),
        np.float32(0.5),
        np.int8(-100),
    ),
    "any float to a code": lambda a, b, x: ops.QuantizeLinear()(x, np.float32([0.03]), np.uint8([100])),
    "float16 rounds each step": lambda a, b, x: (ops.Cast(to="float16")(x) + 1000) * 60 - 60_000,
    "so does bfloat16": lambda a, b, x: ops.Cast(to="float32")(ops.Cast(to=BFLOAT16)(x) + 64 - 64),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu-emulated", marks=emulated)])
@pytest.mark.parametrize("case", MIXED)
def test_chains_of_mixed_dtypes_are_exact(case, device):
    x = floats(67, 77) * 4
    x[0, :6] = np.nan, np.inf, -np.inf, 1e30, -0.0, 0.045
    g, feeds = graph_of(MIXED[case], codes("uint8", 67, 77), codes("int8", 67, 77), x)
    tuned = og.compile(g, device=device)
    np.testing.assert_array_equal(tuned.run(feeds)["y"], og.compile(g, tuned=False).run(feeds)["y"], strict=True)
    assert steps(g) == ["_Fused"]
    assert re.search(": (numba|cuda) on", tuned.explain())


def test_a_cast_to_a_half_float_still_rounds():
    w = np.eye(70, dtype="float16")
    g, feeds = graph_of(lambda x: ops.Cast(to="float32")(ops.Cast(to="float16")(x) @ w), floats(70, 70))
    np.testing.assert_array_equal(results(g, feeds, "_Linear")[0], feeds["x0"].astype("float16"))
