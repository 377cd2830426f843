"""Gradients of the operators that compute: elementwise, reductions, products, normalizations, losses, attention."""

from math import inf, nan

import numpy as np
import pytest
from one_node import assert_exact_and_demands_nothing_new, build, case, each, for_cases

import opgraph as og
from opgraph.dtypes import FLOATS
from opgraph.testing.gradients import gradient_fault

X, VECTOR, SCALAR = "[A, B, C]", "[B]", "[]"
USUAL, SMALL = {"A": 2, "B": 4, "C": 3}, [{"A": 1, "B": 1, "C": 1}, {"A": 0, "B": 2, "C": 3}, {"A": 2, "B": 2, "C": 0}]


REDUCTIONS = "ReduceMean ReduceProd ReduceMin ReduceMax ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp"
LOSSES = "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss"
CACHED = "[A, 1, 2, 3]", "[A, 1, 2, 2]", "[2, 1]", "[A, 1, C, 3]", "[A, 1, C, 2]"
HEADS, COUNTS = ("[A, C, 4]", "unit[A, C, 4]", "[A, C, 12]"), {"q_num_heads": 2, "kv_num_heads": 2, "v_num_heads": 4}
CASES = [
    *each("Neg Abs Relu Floor Ceil Sign Round Exp Expm1 Erf Sin Cos Atan Sinh Cosh Tanh Asinh", X),
    *each("Reciprocal Sqrt Log Log1p Acosh", "positive[A, B]"),
    *each("Tan Asin Acos Atanh", "unit[A, B]"),
    *each("Sigmoid Softplus Softsign Mish HardSwish HardSigmoid Swish Gelu Selu", X),
    *each("Swish LeakyRelu ThresholdedRelu Elu Celu HardSigmoid", X, alpha=-0.7),
    case("Gelu", X, approximate="tanh"),
    case("Shrink", X, bias=0.25, lambd=1.0),
    case("PRelu", X, "[B, 1]"),
    case("SwiGLU", X, X, alpha=1.5),
    case("GeGLU", X, X, approximate="tanh"),
    *each("Min Max Sum Mean", X, "[B, 1]", SCALAR),
    case("Mod", X, "positive[C]"),
    case("Mod", X, "positive[C]", fmod=True),
    case("Pow", "positive[A, 1, C]", "unit[B, 1]"),
    case("Pow", "holes[A, B]", 2.0),
    case("Pow", "holes[A, B]", "int64[B]"),
    case("Clip", X, "unit[]", "positive[1]"),
    case("Clip", X, "positive[]", "unit[]"),
    case("Clip", X, None, "unit[]"),
    case("Where", "bool[A, 1, C]", "[B, 1]", SCALAR),
    *each(REDUCTIONS, X, [0, -1], keepdims=False),
    *each("ReduceMean ReduceMax ReduceProd", X),
    *each("ReduceMean ReduceMin", X, noop_with_empty_axes=True, keepdims=False),
    case("ReduceLogSum", "positive[A, B]", [1]),
    case("ReduceProd", "holes[A, B, C]", [2]),
    *(case("MatMul", a, b) for a in (VECTOR, "[A, B]", "[C, A, B]") for b in (VECTOR, "[B, C]", "[2, 1, B, A]")),
    case("MatMul", "[A, 1, 2, B]", "[C, B, 3]"),
    case("Gemm", "[A, B]", "[B, C]", "[C]"),
    case("Gemm", "[B, A]", "[C, B]", "[A, 1]", transA=True, transB=True, alpha=0.5, beta=-2.0),
    case("Gemm", "[2, B, A]", "[B, C]", transA=True),
    case("Gemm", VECTOR, "[C, B]", transA=True, transB=True),
    *each("Softmax LogSoftmax Hardmax LogCumSumExp", X, axis=1),
    case("LayerNormalization", X, "[C]", "[C]"),
    case("LayerNormalization", X, "[B, 1]", axis=1, epsilon=0.1, outputs=3),
    case("RMSNormalization", X, "[B, C]", axis=-2),
    case("GroupNormalization", "[A, 6, B, C]", "[6]", "[6]", num_groups=2),
    case("InstanceNormalization", X, VECTOR, VECTOR),
    case("InstanceNormalization", "[A, B]", VECTOR, VECTOR),
    case("BatchNormalization", X, VECTOR, VECTOR, VECTOR, "positive[B]"),
    case("BatchNormalization", X, VECTOR, VECTOR, VECTOR, VECTOR, training_mode=True, outputs=3),
    case("BatchNormalization", VECTOR, "[1]", "[1]", "[1]", "[1]", training_mode=True),
    *(case("LpNormalization", X, axis=1, p=p) for p in (1, 2)),
    *(case("LRN", X, size=size, alpha=0.5) for size in (3, 4)),
    *(case("MeanVarianceNormalization", X, axes=axes, epsilon=0.1) for axes in ([0, 2], [])),
    *each(LOSSES, "[A, 3]", "int64[A]"),
    *(
        row
        for reduction in ("none", "sum", "mean")
        for row in each(LOSSES, "[A, 3, C]", "labels[A, C]", "positive[3]", ignore_index=-1, reduction=reduction)
    ),
    case("SoftmaxCrossEntropyLoss", "[A, 3]", "labels[A]", ignore_index=-1, outputs=2),
    case("Det", "unit[A, C, C]"),
    case("Det", "holes[3, 3]"),
    case("Einsum", "[A, B]", "[B, C]", equation="ij,jk"),
    case("Einsum", "[A, B, B]", "[1, C]", equation="bii,ik->k"),
    case("Einsum", "[B, A, 2, C]", "[C, 1]", VECTOR, equation="i...j,j...,i->..."),
    case("Einsum", "[C, A, C, C]", SCALAR, equation="i...ii,->"),
    *each("CumSum CumProd", "holes[A, B, C]", 1),
    *each("CumSum CumProd", "holes[A, C, 5]", -1, exclusive=True, reverse=True),
    case("TopK", X, [1], axis=1),
    case("ArgMaxWithValue", X, axis=-2),
    case("ArgMinWithValue", X, axis=1, keep_dims=True),
    *(case("ArgMaxWithValue", SCALAR, keep_dims=keep) for keep in (False, True)),
    case("Trilu", X, 1, upper=False),
    case("Compress", X, "bool[C]", axis=-2),
    case("Compress", "[A, C]", "bool[9]"),
    case("OneHot", "labels[A, B]", 3, "[2]", axis=1),
    case("Dropout", X, "ratio[]", True, seed=1.0),
    case("Dropout", "holes[A, B, C]", None, True, seed=2.0),
    case("Dropout", X, "ratio[1]", "bool[1]", seed=3.0, outputs=2),
    case("Dropout", X, 0.5, False),
    *each("RandomNormalLike Bernoulli", "ratio[A, B]", seed=1.0),
    case("EyeLike", "[A, B]"),
    case("Attention", "[A, 2, B, C]", "[A, 2, 3, C]", "[A, 2, 3, 2]", "[B, 3]"),
    case("Attention", "[A, B, 8]", "[A, C, 4]", "[A, C, 6]", "bool[B, C]", q_num_heads=4, kv_num_heads=2, is_causal=1),
    case("Attention", *["[A, 2, B, 2]"] * 3, SCALAR, None, None, "int64[A]", scale=0.3, left_window_size=1),
    *(
        case("Attention", "[A, 2, 2, 3]", *CACHED, softcap=2.0, qk_matmul_output_mode=stage, outputs=4)
        for stage in range(4)
    ),
    case("RotaryEmbedding", "[A, 2, B, 6]", "[A, B, 2]", "[1, B, 2]", rotary_embedding_dim=4),
    case("RotaryEmbedding", "[A, B, 8]", "[3, 2]", "[2, 2]", "int64[1, B]", num_heads=2, interleaved=True),
    case("LinearAttention", "[A, C, 8]", "[A, C, 4]", "[A, C, 6]", q_num_heads=4, kv_num_heads=2, update_rule="linear"),
    case("LinearAttention", *HEADS, "[A, 4, 2, 3]", "unit[A, C, 8]", "unit[A, C, 4]", outputs=3, **COUNTS),
    case("LinearAttention", *HEADS, None, None, "unit[A, C, 1]", update_rule="delta", scale=0.5, **COUNTS),
    case("LinearAttention", *HEADS, None, "unit[A, C, 4]", update_rule="gated", **COUNTS),
]


def floats(values):
    return [name for name, value in values.items() if value.dtype in FLOATS]


def derived(g):
    """With the gradients of a sum over all outputs, which is curved, so that no gradient is a constant."""
    waves = [g.apply("Sin", g.apply("Cast", g.outputs[name], to="float64")) for name in floats(g.outputs)]
    total = g.apply("Sum", *(g.apply("ReduceSum", wave, keepdims=False) for wave in waves))
    return og.grad(g, of=total, wrt=floats(g.inputs))


@for_cases(CASES)
def test_a_gradient_matches_finite_differences_and_has_exact_sizes(op, inputs, attributes):
    g, feeds = build(op, inputs, attributes, USUAL)
    assert gradient_fault(g, feeds, probes=8) is None
    back = derived(g)
    assert_exact_and_demands_nothing_new(g, back, floats(g.inputs))
    assert len(back.draft.knowledge.unknowns) == len(g.draft.knowledge.unknowns)


@pytest.mark.slow
@for_cases(CASES)
def test_at_sizes_0_and_1(op, inputs, attributes):
    for sizes in SMALL:
        assert gradient_fault(*build(op, inputs, attributes, sizes), probes=4) is None, sizes


@pytest.mark.slow
@for_cases(CASES)
def test_with_less_known(op, inputs, attributes):
    if op not in ("Attention", "RotaryEmbedding"):  # the rank says how heads are laid out
        assert gradient_fault(*build(op, inputs, attributes, USUAL, ranks=False), probes=4) is None
    if any(isinstance(x, list | int) for x in inputs):
        assert gradient_fault(*build(op, inputs, attributes, USUAL, constants=False), probes=4) is None


@pytest.mark.slow
@for_cases(CASES)
def test_a_gradient_has_a_gradient(op, inputs, attributes):
    g, feeds = build(op, inputs, attributes, USUAL)
    assert gradient_fault(derived(g), feeds, probes=8) is None


@pytest.mark.slow
@for_cases(CASES)
def test_halves_give_what_float64_does(op, inputs, attributes):
    for dtype, tolerance in (("float16", 0.02), ("bfloat16", 0.15)):
        g, feeds = build(op, inputs, attributes, USUAL, dtype)
        wide, _ = build(op, inputs, attributes, USUAL, "float64")
        names, first = floats(g.inputs), next(iter(floats(g.outputs)))
        wide_feeds = {name: x.astype(wide.inputs[name].dtype) for name, x in feeds.items()}
        got = og.compile(og.grad(g, first, names), tuned=False).run(feeds)
        wanted = og.compile(og.grad(wide, first, names), tuned=False).run(wide_feeds)
        for name in names:
            a, b = got[f"grad_{name}"], wanted[f"grad_{name}"]
            assert a.dtype == feeds[name].dtype
            np.testing.assert_allclose(a.astype("float64"), b, atol=tolerance * max(np.abs(b).max(), 1))


def gradients_at(op, *arrays, **attributes):
    g = og.Graph()
    feeds = {f"x{index}": np.asarray(x, getattr(x, "dtype", "float32")) for index, x in enumerate(arrays)}
    y = g.apply(op, *(g.input(name, x.dtype, x.shape) for name, x in feeds.items()), **attributes)
    results = og.compile(og.grad(g, y, floats(feeds))).run(feeds)
    return [results[f"grad_{name}"] for name in floats(feeds)]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "expected"),
    [
        ("Relu", [[0, -inf, inf]], {}, [[0, 0, 1]]),
        ("Abs", [[0]], {}, [[0]]),
        ("LeakyRelu", [[0]], {"alpha": 0.5}, [[0.5]]),
        ("Elu", [[0, -inf, inf]], {"alpha": 0.5}, [[0.5, 0, 1]]),
        *((op, [[-inf, -1e30, 1e30, inf]], {}, [[0, 0, 1, 1]]) for op in ("Gelu", "Swish", "Mish", "HardSwish")),
        ("Gelu", [[-inf, -1e30, 1e30, inf]], {"approximate": "tanh"}, [[0, 0, 1, 1]]),
        ("Clip", [[0, 1, 2], 0, 1], {}, [[1, 1, 0], 0, 1]),
        ("Max", [[1, 2, nan], [1, 3, 0]], {}, [[0.5, 0, 1], [0.5, 1, 0]]),
        ("ReduceMin", [[1, 2, 1]], {}, [[0.5, 0, 0.5]]),
        ("ReduceL2", [[0, 0]], {}, [[0, 0]]),
        ("Pow", [[0, 0, 0], [0, 1, 2]], {}, [[0, 1, 0], [0, 0, 0]]),
        ("Softmax", [[0, -inf]], {}, [[0, 0]]),
        ("LogCumSumExp", [[-inf, 1000, -1000]], {}, [[0, 2, 0]]),
        ("LpNormalization", [[0, 0]], {}, [[0, 0]]),
        ("ReduceLogSumExp", [[-1e9, -1e9]], {}, [[0.5, 0.5]]),
        ("Det", [[[1, 2], [2, 4]]], {}, [[[4, -2], [-2, 1]]]),
        ("SoftmaxCrossEntropyLoss", [[[0, -inf, 0]], np.array([2])], {}, [[[0.5, 0, -0.5]]]),
        ("SoftmaxCrossEntropyLoss", [[[1, 2]], np.array([7])], {"ignore_index": 7}, [[[0, 0]]]),
        ("Attention", [[[[[1]]]]] * 3 + [[-inf]], {}, [[[[[0]]]]] * 3 + [[0]]),
        ("Range", [1, 2.2, 0.5], {}, [3, 0, 3]),
    ],
)
def test_where_finite_differences_cannot_tell(op, inputs, attributes, expected):
    for got, wanted in zip(gradients_at(op, *inputs, **attributes), expected, strict=True):
        np.testing.assert_allclose(got, np.float32(wanted), atol=1e-6, strict=True)


def test_inputs_of_different_dtypes_each_get_their_own():
    da, db = gradients_at("Pow", np.float16([2]), np.float64([3]))
    np.testing.assert_allclose(da, np.float16([12]), strict=True)
    np.testing.assert_allclose(db, 8 * np.log([2]), strict=True)


def test_a_mean_of_more_halves_than_a_half_can_count():
    [dx] = gradients_at("ReduceMean", np.ones(2**17, "float16"))
    assert (dx == 2.0**-17).all()


@pytest.mark.parametrize("tuned", [False, True])
def test_dropout_goes_back_through_the_mask_that_it_drew(tuned):
    g = og.Graph()
    g.output(y=g.apply("Dropout", g.input("x", "float32[N]"), 0.75, True))
    exe = og.compile(og.grad(g, "y", "x"), tuned=tuned)
    results = exe.run({"x": np.ones(400, "float32")})
    np.testing.assert_array_equal(results["grad_x"], results["y"])
    assert set(exe.run({"x": np.zeros(400, "float32")})["grad_x"]) == {0, 4}
    assert len(g.draft.nodes[0].outputs) == 1


def test_the_gradient_of_a_weight_is_one_product():
    g = og.Graph()
    g.output(y=g.input("x", "float32[B, S, K]") @ g.input("w", "float32[K, N]"))
    last = og.grad(g, "y", "w").draft.nodes[-1]
    assert last.op.op_name == "Gemm"
    assert [str(x.type) for x in last.inputs[:2]] == ["float32[B*S, K]", "float32[B*S, N]"]
