"""`og.rewrite`, `og.simplify` and `og.cost` on graphs built by hand. Expected costs are worked by hand."""

import numpy as np
import pytest

import opgraph as og
from opgraph import ops

SILU = (lambda v: ops.Sigmoid()(v) * v, lambda v: ops.Swish()(v))


def graph(build, *types):
    g = og.Graph()
    results = build(*(g.input(name, type) for name, type in zip("xyz", types or ["float32[N, 4]"])))
    g.output(**results if isinstance(results, dict) else {"out": results})
    return g


def names(g):
    return [node.op.op_name for node in g.nodes]


def assert_same_results(a, b, *shapes):
    rng = np.random.default_rng(0)
    feeds = {name: rng.normal(size=shape).astype(x.dtype) for (name, x), shape in zip(a.inputs.items(), shapes)}
    expected, actual = (og.compile(g, tuned=False).run(feeds) for g in (a, b))
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("type", ["float32[N, 4]", "float64[3, 4]", "float32[...]"])
def test_a_commutative_operator_matches_in_either_order_and_the_source_stays(type):
    g = graph(lambda x: ops.Sigmoid()(y := x * ops.Sigmoid()(x)) * y, type)
    before, new = str(g), og.rewrite(g, *SILU)
    assert (names(new), str(g)) == (["Swish", "Swish"], before)
    assert [node.outputs[0].name for node in new.nodes] == [node.outputs[0].name for node in g.nodes[1::2]]
    assert_same_results(g, new, (3, 4))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: ops.Sigmoid()(x) * ops.Abs()(x),
        lambda x: ops.Sigmoid()(x) / x,
        lambda x: {"gate": (gate := ops.Sigmoid()(x)), "out": gate * x},
        lambda x: (gate := ops.Sigmoid()(x)) * x + gate,
    ],
)
def test_what_differs_or_is_read_from_outside_stays(build):
    g = graph(build)
    assert names(og.rewrite(g, *SILU)) == names(g)


def test_order_attributes_and_constants_must_agree():
    g = graph(lambda x: {"a": x - 0.1, "b": 0.1 - x, "c": x - 0.100001, "d": x - np.float32([[[0.1]]])})
    assert names(og.rewrite(g, lambda v: v - 0.1, lambda v: v + -0.1)) == ["Add", "Sub", "Sub", "Sub"]
    g = graph(lambda x: ops.LeakyRelu(alpha=0.0)(x) + ops.LeakyRelu()(x))
    assert names(og.rewrite(g, lambda v: ops.LeakyRelu(alpha=0.0)(v), ops.Relu())) == ["Relu", "LeakyRelu", "Add"]


def test_a_pattern_may_read_integers_and_types_and_any_attributes():
    g = graph(lambda x, y: ops.Neg()(ops.Gather()(x, y)), "float32[5, 4]", "int64[N]")
    new = og.rewrite(g, lambda table, ids: -ops.Gather()(table, ids), lambda a, b: ops.Gather()(-a, b))
    assert names(new) == ["Neg", "Gather"]
    g = graph(lambda x, y: {"a": ops.Abs()(x), "b": ops.Abs()(y)}, "float32[N, 4]", "float32[N, 3]")
    assert names(og.rewrite(g, lambda v="float32[M, 4]": ops.Abs()(v), lambda v: ops.Max()(v, -v))) == [
        "Neg",
        "Max",
        "Abs",
    ]
    g = graph(lambda x: ops.Log()(ops.Softmax(axis=0)(x)))
    new = og.rewrite(g, lambda v, s=ops.Softmax: ops.Log()(s(v)), lambda v, s: ops.LogSoftmax(axis=s.op.axis)(v))
    assert names(new) == ["LogSoftmax"]
    assert_same_results(g, new, (3, 4))


@pytest.mark.parametrize(
    ("spelled", "replacement", "left"),
    [
        (lambda v: np.log(1 + np.exp(v)), lambda v: ops.Softplus()(v), ["Softplus"]),
        (lambda v: np.where(v > 0, v, 0.0), lambda v: np.maximum(v, 0), ["Max"]),
        (lambda v: v**2, lambda v: v * v, ["Mul"]),
        (lambda v: (v * v).sum(), lambda v: ops.ReduceSumSquare(keepdims=False)(v), ["ReduceSumSquare"]),
        (lambda v="float32[A, B]": np.exp(v.T), lambda v: np.exp(v).T, ["Exp", "Transpose"]),
        (lambda v="float32[A, B]": np.exp(v)[:, 1:], lambda v: np.exp(v[:, 1:]), ["Slice", "Exp"]),
        (lambda v="float32[A, B]": v.sum(-1) / 4, lambda v: v.mean(-1), ["ReduceMean"]),
        (lambda v: v * 0.0 + 1.0, lambda v: ops.Expand()(v.graph.constant(1.0), list(v.shape)), None),
    ],
)
def test_both_sides_may_be_written_as_numpy(spelled, replacement, left):
    g = graph(spelled)
    new = og.rewrite(g, spelled, replacement)
    assert names(new) == left or (left is None and names(new)[-1] == "Expand")
    assert_same_results(g, new, (3, 4))


def test_a_pattern_may_end_in_one_output_of_a_node_or_in_all():
    both = graph(lambda x: dict(zip("ab", ops.ArgMaxWithValue(axis=1)(x))))
    value = graph(lambda x: ops.ArgMaxWithValue(axis=1)(x)[1])

    def peak(v):
        return ops.ReduceMax(keepdims=False)(v, [1])

    one = (lambda v: ops.ArgMaxWithValue(axis=1)(v)[1], peak)
    assert (names(og.rewrite(value, *one)), names(og.rewrite(both, *one))) == (["ReduceMax"], ["ArgMaxWithValue"])
    new = og.rewrite(
        both, lambda v: ops.ArgMaxWithValue(axis=1)(v), lambda v: (ops.ArgMax(axis=1, keepdims=False)(v), peak(v))
    )
    assert names(new) == ["ArgMax", "ReduceMax"]
    assert_same_results(both, new, (3, 4))


def test_a_replacement_may_decline_give_an_input_back_or_contain_the_pattern():
    g = graph(lambda x, y: {"a": -(-x), "b": -(-y)}, "float32[N]", "int32[N]")  # noqa: B002
    new = og.rewrite(g, lambda v: -(-v), lambda v: v if v.dtype == "float32" else None)  # noqa: B002
    assert names(new) == ["Neg", "Neg"]
    assert_same_results(g, new, (3,), (3,))
    twice = og.rewrite(graph(ops.Relu()), lambda v: ops.Relu()(v), lambda v: ops.Relu()(ops.Relu()(v * 1.0)))
    assert names(og.rewrite(twice, lambda v: v * 1.0, lambda v: v * 2.0 / 2.0)) == ["Mul", "Div", "Relu", "Relu"]


@pytest.mark.parametrize(
    ("pattern", "replacement", "words"),
    [
        (SILU[0], lambda v: ops.Cast(to="float16")(v), r"changes 'Mul_0' from float32\[N, 4\] to float16\[N, 4\]"),
        (SILU[0], lambda v: ops.Transpose()(v), r"to float32\[4, N\]"),
        (SILU[0], lambda v: v @ v.graph.constant(np.ones((3, 3), "float32")), "in the replacement of Mul 'Mul_0'"),
        (SILU[0], lambda v: 1.0, "must return a value"),
        (SILU[0], lambda a, b: a, r"must take the pattern's \(v\)"),
        (lambda v: v, lambda v: v, "what one node computes"),
        (lambda v: None, lambda v: v, "what one node computes"),
        (lambda v, w: -v, lambda v, w: v, "its parameter 'w'"),
        (lambda *v: -v[0], lambda v: v, "a plain parameter"),
        (lambda v, k=2: v * k, lambda v, k: v, "default of the pattern's parameter 'k'"),
        ("Relu", lambda v: v, "must be a function"),
    ],
)
def test_a_bad_rewrite_is_refused(pattern, replacement, words):
    with pytest.raises(og.OpGraphError, match=words):
        og.rewrite(graph(SILU[0]), pattern, replacement)


@pytest.mark.parametrize("edit", [og.simplify, lambda g: og.rewrite(g, lambda v: ops.Reshape()(v, [4]), lambda v: v)])
def test_requirements_outlive_their_nodes_and_a_save(edit, tmp_path):
    g = graph(lambda x, y: ops.Reshape()(x, [4]) + ops.ReduceSum()(y), "float32[N]", "float32[M]")
    g.require("M <= 3", "it is short")
    new = edit(g)
    assert (names(new), new["out"].type) == (["ReduceSum", "Add"], g["out"].type)
    og.save(new, tmp_path / "new.onnx")
    for each in (new, og.load(tmp_path / "new.onnx")):
        assert sorted(str(entry.condition) for entry in each.requirements) == ["M <= 3", "N == 4"]
        with pytest.raises(og.RequirementError, match="N == 4"):
            og.compile(each).run({"x": np.ones(1, "float32"), "y": np.ones(1, "float32")})


@pytest.mark.parametrize("function", [og.simplify, og.cost, lambda g: og.rewrite(g, *SILU)])
def test_only_a_graph_is_taken(function):
    with pytest.raises(og.GraphError, match=r"takes an og\.Graph"):
        function("model.onnx")


def test_simplify_folds_and_drops_and_leaves_the_source():
    def build(x):
        ops.Exp()(x)
        w = ops.Transpose()(x.graph.constant(np.arange(1200, dtype="float32").reshape(300, 4) / 1200))
        same = ops.Slice()(ops.Transpose()(ops.Transpose()(x)), [0], [4], [1]) * 1.0
        return {"out": ops.Relu()(same) @ w + ops.Relu()(x) @ w, "x": same, "w": w}

    g = graph(build)
    before, new = str(g), og.simplify(g)
    assert (names(new), str(g)) == (["Relu", "MatMul", "Add"], before)
    assert_same_results(g, new, (3, 4))
    with pytest.raises(og.GraphError, match="no outputs"):
        og.simplify(og.Graph())


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x + 0.0,  # it turns -0.0 into 0.0
        lambda x: x * np.ones((1, 1, 1), "float32"),
        lambda x: 1.0 / x,
        lambda x: ops.Slice()(x, [3], [-9], [1], [-1]),
        lambda x: ops.Pad()(x, [0, 1, 0, -1]),
        lambda x: ops.StopGradient()(x),
        lambda x: ops.RandomNormalLike()(x) - ops.RandomNormalLike()(x),
        lambda x: x @ ops.DequantizeLinear()(x.graph.constant(np.ones((4, 2), "int8")), np.float32(0.5)),
        lambda x: x + ops.Exp()(x.graph.input("shift", "float32[]", default=np.float32(1))),
    ],
)
def test_simplify_keeps_what_does_something(build):
    g = graph(build)
    assert names(og.simplify(g)) == names(g)


def test_simplify_rests_on_no_assumption_unless_it_is_required():
    """With M = 0 the Reshape copies a size of x, and its shape is not what the formula says."""

    def build(x, y):
        reshaped = ops.Reshape()(x, ops.Concat(axis=0)(ops.Shape()(y), [-1]))
        return {
            "out": ops.Reshape()(reshaped, [y.shape[0], -1]),
            "sizes": ops.Shape(end=1)(reshaped),
            "x": ops.Shape()(x),
        }

    g = graph(build, "float32[2, 6]", "float32[M]")
    assert names(og.simplify(g)) == ["Shape", "Concat", "Reshape", "Reshape", "Shape"]
    for length in (0, 3):
        assert_same_results(g, og.simplify(g), (2, 6), (length,))
    g.require("M >= 1")
    assert names(og.simplify(g)) == ["Shape", "Concat", "Reshape"]


def test_a_computed_target_becomes_a_constant_only_where_an_empty_tensor_stays_clear():
    def build(x):
        n, s, _ = x.shape
        return {
            "copied": ops.Reshape(allowzero=True)(x, [n, s, 2, 2]),
            "merged": ops.Reshape(allowzero=True)(x, [n, 4 * s]),
        }

    g = graph(build, "float32[N, S, 4]")
    assert [
        node.inputs[1].name in node.inputs[1].graph.constants
        for node in og.simplify(g).nodes
        if node.op.op_name == "Reshape"
    ] == [True, False]
    for shape in ((0, 3, 4), (2, 0, 4), (2, 3, 4)):
        assert_same_results(g, og.simplify(g), shape)


def test_an_if_that_the_sizes_decide_becomes_its_branch():
    def branch(build):
        return graph(lambda x: build(x) * 2.0, "float32[3, 4]")

    def choice(x, condition, then, otherwise):
        return ops.If(then_branch=branch(then), else_branch=branch(otherwise), captured=1)(condition, x)[0]

    def inner(x):
        return choice(x, ops.Size()(x) > 99, ops.Neg(), ops.Exp())

    g = graph(lambda x: choice(x, ops.Size()(x) > 1, inner, ops.Abs()), "float32[3, 4]")
    assert names(og.simplify(g)) == ["Exp", "Mul", "Mul"]
    assert_same_results(g, og.simplify(g), (3, 4))


def test_no_ops_go_at_any_rank():
    assert names(og.simplify(graph(lambda x: -ops.Identity()(x * 1.0), "float32[...]"))) == ["Neg"]


def test_a_size_that_data_decides_is_found_once():
    g = graph(lambda x: ops.Shape()(ops.NonZero()(x)) + ops.Shape()(ops.NonZero()(ops.Identity()(x))))
    assert names(og.simplify(g)) == ["NonZero", "Shape", "Add"]
    assert_same_results(g, og.simplify(g), (3, 4))


def weights(x, *shape):
    return x.graph.constant(np.ones(shape, x.dtype))


@pytest.mark.parametrize(
    ("build", "type", "flops"),
    [
        (lambda x: x @ weights(x, 4, 5), "float32[N, 3, 4]", "120*N"),
        (lambda x: ops.Gemm(transA=True)(x, weights(x, 3, 5), weights(x, 5)), "float32[3, N]", "30*N"),
        (lambda x: ops.Conv(group=2, pads=[1] * 4)(x, weights(x, 6, 2, 3, 3)), "float32[1, 4, H, 5]", "1080*H"),
        (lambda x: ops.ConvTranspose(strides=[2])(x, weights(x, 4, 6, 3)), "float32[N, 4, 5]", "720*N"),
        (lambda x: ops.Einsum(equation="ni,ij,jk->nk")(x, weights(x, 4, 5), weights(x, 5, 2)), "float32[N, 4]", "60*N"),
        (lambda x: ops.Attention()(x, x, x), "float32[1, 2, S, 8]", "64*S*S"),
        (lambda x: ops.LSTM()(x, weights(x, 1, 8, 4), weights(x, 1, 8, 2), outputs=1), "float32[S, 1, 4]", "96*S"),
        (lambda x: ops.MaxPool(kernel_size=2, strides=2)(x), "float32[N, 1, 4, 4]", "16*N"),
        (lambda x: ops.ReduceSum()(ops.Sum()(x, x, x)), "float32[N, 4]", "12*N"),
        (lambda x: ops.Transpose()(ops.Cast(to="int32")(x) + 1), "float32[N, 4]", "0"),
    ],
)
def test_flops(build, type, flops):
    found = og.cost(graph(build, type))
    assert og.dims.same(found.flops, og.dims.parse_size(flops))
    assert not found.uncounted


def test_weights_count_once_and_the_peak_follows_lifetimes():
    def build(x):
        w = weights(x, 4, 100)
        ops.Exp()(x @ weights(x, 4, 999))
        wide = ops.Flatten()(ops.Relu()(x @ w))
        return ops.ReduceSum()(wide @ ops.Transpose()(w))

    found = og.cost(graph(build))
    assert [(row.op_name, row.weight_bytes, str(row.peak_bytes)) for row in found.nodes] == [
        ("MatMul", 1600, "416*N"),
        ("Relu", 0, "816*N"),
        ("Flatten", 0, "416*N"),
        ("Transpose", 0, "416*N + 1600"),
        ("MatMul", 0, "432*N + 1600"),
        ("ReduceSum", 0, "32*N + 4"),
    ]
    assert found.weight_bytes == 1600
    assert [og.dims.Binding({"N": n}).size(found.peak_bytes) for n in (1, 10)] == [2032, 8160]


def test_an_expansion_is_counted_and_other_work_is_listed():
    @og.register_op("Squared")
    class Squared(og.Primitive):
        def expand(self, g, x):
            return x * x

    @og.register_op("Opaque")
    class Opaque(og.Primitive):
        def infer_shape(self, ctx, x):
            return x.shape

    found = og.cost(graph(lambda x, y: {"a": Opaque()(Squared()(x)), "b": -y}, "float32[N]", "float32[...]"))
    assert (str(found.flops), found.uncounted) == ("N", ("Opaque_0", "Neg_0"))


def test_a_cost_of_too_many_terms_is_refused():
    g = og.Graph()
    g.output(*(-g.input(f"x{index}", f"float32[N{index}]") for index in range(200)))
    with pytest.raises(og.UnsupportedError, match="more than 128 terms"):
        og.cost(g)
