"""The rewrites on each device and in each float dtype: which apply, how exact they are, and their infinities."""

import re
import sys

import numpy as np
import pytest
from checked_passes import lower_and_check

import opgraph as og
from opgraph import ops
from opgraph.backends.choice import Settings
from opgraph.dtypes import FLOATS

GPU = pytest.param("gpu-emulated", marks=pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux"))


class Net(og.Graph):
    """Its weights and feeds are exact in every float dtype, so that one in float64 is the reference for all."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.rng, self.feeds = dtype, np.random.default_rng(0), {}

    def array(self, *shape):
        return (self.rng.integers(-32, 33, shape) / 32).astype(self.dtype)

    def weights(self, *shape):
        return self.constant(self.array(*shape) / self.dtype.type(4))

    def fed(self, *shape, **sizes):
        """An input. Keywords name its first sizes."""
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self.array(*sizes.values(), *shape)
        return self.input(name, self.dtype, (*sizes, *shape))


def gelu(x):
    return x * 0.5 * (1.0 + ops.Erf()(x / 2**0.5))


def gelu_tanh(x):
    return 0.5 * x * (1.0 + ops.Tanh()((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


GATES = [gelu, gelu_tanh, lambda x: x * ops.Sigmoid()(x), lambda x: x * ops.Clip()(x + 3.0, 0.0, 6.0) / 6.0]


def linear(g, n):
    x = g.fed(24, N=n)
    return gelu(ops.Gemm(alpha=0.5, beta=2.0)(x, g.weights(24, 24), g.weights(24)) + x)


def convolutions(g, n):
    x = ops.Conv(pads=[1, 0, 2, 1], strides=[1, 2], dilations=[2, 1])(g.fed(3, 6, 7, N=n), g.weights(8, 3, 3, 2))
    x = ops.Relu()(ops.Conv(pads=[1] * 4, group=4)(x, g.weights(8, 2, 3, 3), g.weights(8)) + x)
    return ops.GlobalAveragePool()(ops.Clip()(ops.Conv()(x, g.weights(45, 8, 1, 1), g.weights(45)), -0.25, 0.5))


def batch_norm(g, n):
    x = ops.Conv()(g.fed(3, 9, N=n), g.weights(4, 3, 2))
    return ops.BatchNormalization()(x, *(g.weights(4) for _ in range(3)), g.constant(np.full(4, 0.75, g.dtype)))


def rotate(x, cos, sin):
    low, high = (ops.Slice()(x, [start], [end], [-1]) for start, end in ((0, 10), (10, 2**63 - 1)))
    return x * cos + ops.Concat(axis=-1)(-high, low) * sin


def repeat(x, n=2):
    batch, heads, *rest = x.shape
    repeated = ops.Expand()(ops.Unsqueeze()(x, [2]), [batch, heads, n, *rest])
    return ops.Reshape(allowzero=True)(repeated, [batch, heads * n, *rest])


def attention(g, n):
    q = rotate(ops.Transpose(perm=(0, 2, 1, 3))(g.fed(5, 4, 20, N=n)), g.fed(5, 20), g.fed(1, 5, 20, N=n))
    k, v = (repeat(g.fed(2, 7, 20, N=n)) for _ in range(2))
    scores = q @ ops.Transpose(perm=(0, 1, 3, 2))(k) / 4.0 + g.fed(5, 7)
    return ops.Softmax()(scores) @ v


def attention_operator(g, n):
    return ops.Attention(is_causal=True)(g.fed(6, 5, 8, N=n), *(repeat(g.fed(2, 5, 8, N=n), 3) for _ in range(2)))


def softmax(g, n):
    x = g.fed(N=n, D=33)
    powers = ops.Exp()(x - ops.ReduceMax()(x, [1]))
    return powers / ops.ReduceSum()(powers, [-1])


def layer_norm(g, n, weighted=True):
    x = g.fed(N=n, D=33)
    centred = x - ops.ReduceMean()(x, [1])
    y = centred / ops.Sqrt()(ops.ReduceMean()(centred * centred, [1]) + 2**-10)
    return y * g.fed(D=33) + g.fed(D=33) if weighted else y


CASES = [
    (linear, ["_Linear"]),
    (convolutions, ["Transpose", "_Conv", "_Conv", "_Conv", "_GlobalAveragePool", "Reshape"]),
    (batch_norm, ["Transpose", "_Conv", "Transpose"]),
    (attention, ["_Rotary", "_Attention"]),
    (attention_operator, ["Attention"]),
    (softmax, ["Softmax"]),
    (layer_norm, ["LayerNormalization"]),
    (lambda g, n: layer_norm(g, n, weighted=False), ["ConstantOfShape", "LayerNormalization"]),
    (lambda g, n: ops.Tanh()(gelu_tanh(g.fed(70, N=n)) * 2.0 - g.fed(70)), ["_Fused"]),
]


def built(build, dtype, n):
    g = Net(np.dtype(dtype))
    g.output(y=build(g, n))
    return g


def error(g, expected, **settings):
    result = np.asarray(og.compile(g, threads=1, **settings).run(g.feeds)["y"])
    assert (result.dtype, result.shape) == (g.dtype, expected.shape)
    return np.linalg.norm(result.astype(float) - expected) / max(np.linalg.norm(expected), 1)


@pytest.mark.parametrize("n", [0, 2, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(("build", "names"), CASES)
def test_a_rewrite_applies_in_every_dtype_and_is_no_less_exact(build, names, device, n):
    reference = built(build, "float64", n)
    expected = og.compile(reference, tuned=False).run(reference.feeds)["y"]
    for dtype in FLOATS if n < 200 else [np.float32]:
        g = built(build, dtype, n)
        nodes = lower_and_check(g.draft.program(), Settings(device)).nodes
        assert [node.op.op_name for node in nodes if not node.label.startswith("Cast")] == names
        slack = {2: 0, 4: 3e-7, 8: 1e-15}[g.dtype.itemsize]  # the roundings fall differently
        assert error(g, expected, device=device) <= 1.1 * error(g, expected, tuned=False) + slack, dtype


@pytest.mark.parametrize("n", [1, pytest.param(1024, marks=pytest.mark.slow)])
@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("after_product", [False, True])
def test_an_activation_at_minus_infinity_is_nan_if_spelled_out_and_else_zero(after_product, device, n):
    g = og.Graph()
    x = g.input("x", "float32[N, 1]")
    for index, gate in enumerate([*GATES, ops.Gelu(), ops.Gelu(approximate="tanh"), ops.Swish(), ops.HardSwish()]):
        scale = np.full((1, 1), 1 + index, "float32")
        g.output(**{f"y{index}": gate(x @ g.constant(scale) if after_product else x * scale)})
    assert len(lower_and_check(g.draft.program(), Settings(device)).nodes) == 8
    results = og.compile(g, device).run({"x": np.tile(np.float32([-np.inf, np.inf, np.nan, -1e30]), n)[:, None]})
    for index, y in enumerate(results.values()):
        expected = [np.nan if index < len(GATES) else 0, np.inf, np.nan, 0]
        np.testing.assert_array_equal(np.asarray(y).ravel(), np.tile(expected, n))


def test_factors_that_half_floats_would_round_stay_out_of_the_weights():
    g = Net(np.dtype("float16"))
    x, w = g.fed(8, N=2), g.weights(8, 8)
    g.output(scaled=ops.Gemm(alpha=0.3)(x, w), shifted=x @ w + g.constant(np.float16(1000)) + g.weights(8))
    names = [node.op.op_name for node in lower_and_check(g.draft.program(), Settings()).nodes]
    assert [name for name in names if name in ("Gemm", "_Linear")] == ["Gemm", "_Linear"]
    assert names[-1] == "_Fused"


def test_a_constant_that_is_right_only_to_single_precision_is_kept_in_double():
    for dtype, names in (("float32", ["_Gelu"]), ("float64", ["Div", "Erf", "Add", "Mul", "Mul"])):
        g = og.Graph()
        x = g.input("x", dtype, (3,))
        g.output(y=x * (ops.Erf()(x / 1.4142135) + 1.0) * 0.5)
        assert [node.op.op_name for node in lower_and_check(g.draft.program(), Settings()).nodes] == names


def test_no_rewrite_is_made_for_which_there_is_no_kernel():
    g = og.Graph()
    g.output(y=g.input("x", "int32[N, 2]") @ g.constant(np.int32([[1, 2], [3, 4]])))
    assert [node.op.op_name for node in lower_and_check(g.draft.program(), Settings()).nodes] == ["MatMul"]
    g = built(linear, "float32", 2)
    og.registry.drop(lambda name, kernel: name == "_Linear" and not isinstance(kernel, type))
    assert lower_and_check(g.draft.program(), Settings()).nodes[0].op.op_name == "Gemm"


@pytest.mark.parametrize(
    "build",
    [
        lambda g, n: rotate(g.fed(1, 5, 20, N=n), g.fed(4, 5, 20), g.fed(5, 20)),  # the tables broadcast x
        lambda g, n: rotate(g.fed(4, 5, 22, N=n), g.fed(5, 22), g.fed(5, 22)),  # these are no halves
        lambda g, n: rotate(g.fed(4, 5, 20, N=n), g.fed(5, 1), g.fed(5, 1)),
    ],
)
def test_what_only_looks_like_a_rotary_embedding_stays(build):
    nodes = lower_and_check(built(build, "float32", 2).draft.program(), Settings()).nodes
    assert "Concat" in [node.op.op_name for node in nodes]


def test_heads_that_are_tiled_and_not_repeated_in_a_row_stay():
    g = Net(np.dtype("float32"))
    k = ops.Reshape()(ops.Expand()(ops.Unsqueeze()(g.fed(1, 2, 3, 3), [1]), [1, 2, 2, 3, 3]), [1, 4, 3, 3])
    g.output(y=ops.Softmax()(g.fed(1, 4, 3, 3) @ k) @ k)
    assert lower_and_check(g.draft.program(), Settings()).nodes[-1].op.share == 1


def test_the_check_of_the_passes_notices_a_false_type(monkeypatch):
    monkeypatch.setattr("opgraph.passes.layout.permuted", lambda shape, perm: shape)
    with pytest.raises((AssertionError, og.InferenceError), match="keep_channels_last"):
        lower_and_check(built(convolutions, "float32", 2).draft.program(), Settings())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "device", "line"),
    [
        (attention, "cpu", "_Rotary .*: numba"),
        pytest.param(attention, *GPU.values, "_Attention .*: cuda", marks=GPU.marks),
        pytest.param(linear, *GPU.values, "_Linear .*: cublaslt", marks=GPU.marks),
        pytest.param(convolutions, *GPU.values, "_Conv .*: cudnn", marks=GPU.marks),
    ],
)
def test_large_tensors_get_the_tuned_kernels(build, device, line):
    g = built(build, "float32", 200)
    executable = og.compile(g, device)
    executable.run(g.feeds)
    assert re.search(line, executable.explain())
