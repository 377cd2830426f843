"""What each pass makes of a graph, and that tuned and plain runs agree."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
from checked_passes import lower_and_check

import opgraph as og
from opgraph import ops
from opgraph.backends.choice import Settings

MODELS = sorted((Path(__file__).parent / "data/models").glob("*.onnx"))
FIRST = (0, 3, 1, 2)


class Net(og.Graph):
    """A graph with seeded weights, and the patterns that exporters write."""

    def __init__(self, seed=0):
        super().__init__()
        self.rng = np.random.default_rng(seed)

    def array(self, *shape):
        return self.rng.standard_normal(shape).astype("float32")

    def weights(self, *shape):
        return self.constant(self.array(*shape) / np.float32(math.sqrt(max(shape, default=1))))

    def conv(self, x, filters, size=3, group=1, **attributes):
        w = self.constant(self.array(filters, x.shape[1] // group, *[size] * (len(x.shape) - 2)) / 8)
        pads = [size // 2] * 2 * (len(x.shape) - 2)
        return ops.Conv(pads=pads, group=group, **attributes)(x, w, self.weights(filters))

    def batch_norm(self, x):
        scale, bias, mean, root = (self.array(x.shape[1]) for _ in range(4))
        return ops.BatchNormalization()(x, *map(self.constant, (scale, bias, mean, root**2 + 0.5)))

    def layer_norm(self, x, axis=-1, power=2.0):
        centred = x - ops.ReduceMean()(x, [axis])
        y = centred / ops.Sqrt()(ops.ReduceMean()(ops.Pow()(centred, power), [axis]) + 0.01)
        return y * self.weights(x.shape[-1]) + self.weights(x.shape[-1])

    def rms_norm(self, x, one=1.0):
        return self.weights(x.shape[-1]) * (x * (one / ops.Sqrt()(ops.ReduceMean()(x * x, [-1]) + 0.01)))

    def attention(self, x, heads, mask=None, axis=-1, guard=False):
        split = ops.Concat(axis=0)(ops.Shape(end=2)(x), [heads, x.shape[2] // heads])
        q, k, v = (ops.Reshape(allowzero=True)(x @ self.weights(x.shape[2], x.shape[2]), split) for _ in range(3))
        scores = (ops.Transpose(perm=(0, 2, 1, 3))(q) * 0.5) @ ops.Transpose(perm=(0, 2, 3, 1))(k) / 1.5
        p = ops.Softmax(axis=axis)(scores if mask is None else mask + scores)
        if guard:
            p = ops.Where()(ops.IsNaN()(p), np.float32(0), p)
        y = ops.Transpose(perm=(0, 2, 1, 3))(p @ ops.Transpose(perm=(0, 2, 1, 3))(v))
        return ops.Reshape(allowzero=True)(y, ops.Shape()(x))

    def lowered(self, **settings):
        return lower_and_check(self.draft.program(), Settings(**settings))

    def op_names(self, **settings):
        """Of the nodes that are launched, with elementwise chains taken apart again."""
        nodes = [node for node in self.lowered(**settings).nodes if not node.outputs[0].is_known]
        return [label.split()[0] for node in nodes for label in node.stands_for or [node.label]]

    def check(self, **shapes):
        assert_runs_agree(self, {name: self.array(*shape) for name, shape in shapes.items()})


def assert_runs_agree(graph, *all_feeds):
    lower_and_check(graph.draft.program(), Settings())
    plain, tuned = og.compile(graph, tuned=False), og.compile(graph)
    for feeds in all_feeds:
        expected, actual = plain.run(feeds), tuned.run(feeds)
        for name, wanted in expected.items():
            assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape), name
            largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1))
            np.testing.assert_allclose(actual[name], wanted, rtol=1e-4, atol=1e-4 * largest, err_msg=name)


def net(*shape):
    g = Net()
    return g, g.input("x", "float32", shape)


def gelu_tanh(x, cubic=0.044715):
    return 0.5 * x * (1.0 + ops.Tanh()(0.7978845608 * (x + cubic * ops.Pow()(x, 3.0))))


SPELLINGS = [
    ("_Gelu", lambda x: x * (ops.Erf()(x / 1.4142135) + 1.0) * 0.5),
    ("_Gelu", lambda x: x * (0.5 * (1.0 + ops.Erf()(0.70710678 * x)))),
    ("_Gelu", lambda x: x / 2.0 + ops.Erf()(x / 1.4142135) * (x * 0.5)),
    ("_Gelu", gelu_tanh),
    ("_Gelu", lambda x: x * 0.5 * (ops.Tanh()(x * 0.7978845608 * (1.0 + 0.044715 * x * x)) + 1.0)),
    ("_Swish", lambda x: ops.Sigmoid()(x) * x),
    ("_HardSwish", lambda x: x * ops.HardSigmoid(alpha=1 / 6)(x)),
    ("_HardSwish", lambda x: x * ops.Clip()(x + 3.0, 0.0, 6.0) / 6.0),
]
NEAR_MISSES = [
    lambda x: x * (ops.Erf()(x / 1.42) + 1.0) * 0.5,
    lambda x: x * (ops.Erf()(x / 1.4142135) + 1.0) * 0.6,
    lambda x: gelu_tanh(x, cubic=0.05),
    lambda x: ops.Sigmoid()(x) * ops.Abs()(x),
    lambda x: x * ops.HardSigmoid()(x),
    lambda x: x * ops.Clip()(x + 3.0, 0.0, 5.0) / 6.0,
    lambda x: x * ops.Clip()(x + 3.0, 0.0) / 6.0,
]


def test_no_ops_and_repeats_go_unless_the_graph_must_run_as_written():
    g, x = net("N", 3)
    same = ops.Reshape(allowzero=True)(ops.Dropout()(ops.Cast(to="float32")(ops.Identity()(x))), ops.Shape()(x))
    twice = ops.Transpose()(ops.Transpose()(x))
    g.output(y=ops.Exp()(same * 1.0) + ops.Exp()(x), z=twice, x=same)
    assert g.op_names() == ["Exp", "Add"]
    assert len(g.op_names(tuned=False)) == 10
    g.check(x=(2, 3))


def test_random_nodes_are_neither_merged_nor_folded():
    g = Net()
    zeros = g.constant(np.zeros(500, "float32"))
    g.output(y=ops.RandomNormalLike()(zeros) - ops.RandomNormalLike()(zeros))
    assert g.op_names().count("RandomNormalLike") == 2


def test_constants_are_folded_while_they_stay_small():
    g = Net()
    w = g.weights(40, 50)
    g.output(small=ops.Exp()(ops.Transpose()(w)), large=ops.Expand()(w, [1000, 40, 50]))
    assert g.op_names() == ["Expand"]
    g.check()


def test_a_constant_that_fails_is_left_for_the_run():
    g = Net()
    g.output(y=g.apply("Div", np.ones(5000, int), np.arange(5000)))
    executable = og.compile(g)
    with pytest.raises(og.OpGraphError, match="Div"):
        executable.run({})


def test_a_removed_node_keeps_its_requirement():
    g, x = net("N")
    g.output(y=ops.Reshape()(x, [4]))
    assert g.op_names() == []
    with pytest.raises(og.OpGraphError, match="N"):
        og.compile(g).run({"x": g.array(5)})


@pytest.mark.parametrize(("name", "spell"), SPELLINGS)
def test_activations_are_recognised(name, spell):
    g, x = net("N", 5)
    g.output(y=spell(x * x))
    assert g.op_names() == ["Mul", name]
    g.check(x=(3, 5))


@pytest.mark.parametrize("spell", NEAR_MISSES)
def test_what_only_looks_like_an_activation_stays(spell):
    g, x = net("N", 5)
    g.output(y=spell(x))
    assert sorted(g.op_names()) == sorted(g.op_names(tuned=False))


def test_norms_are_recognised_over_the_last_axes_only():
    g, x = net("N", 6)
    g.output(y=g.rms_norm(g.layer_norm(x)))
    assert g.op_names() == ["LayerNormalization", "RMSNormalization"]
    g.check(x=(3, 6))
    g, x = net("N", 6)
    g.output(a=g.layer_norm(x, axis=0), b=g.layer_norm(x, power=4.0), c=g.rms_norm(x, one=2.0))
    assert not any("Normalization" in name for name in g.op_names())


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("length", [3, 70])
def test_a_transformer_layer(guard, length):
    g, x = net("B", "S", 32)
    mask = g.input("mask", "float32", ("B", 1, 1, "S"))
    x = g.layer_norm(g.attention(x, 4, mask, guard=guard) @ g.weights(32, 32) + g.weights(32) + x)
    g.output(y=g.layer_norm(x + gelu_tanh(g.weights(48) + x @ g.weights(32, 48)) @ g.weights(48, 32)))
    launched = [name for name in g.op_names() if name != "Reshape"]
    norm = "LayerNormalization"
    assert launched == [*["_Linear"] * 3, "_Attention", "_Linear", norm, "_Linear", "_Linear", norm]
    hidden = g.array(2, 1, 1, length)
    hidden[0], hidden[1, ..., 0] = -np.inf, -np.inf
    assert_runs_agree(g, {"x": g.array(2, length, 32), "mask": hidden})


def heads_first(x):
    return ops.Transpose(perm=(0, 2, 1, 3))(x)


@pytest.mark.parametrize(
    ("attributes", "mask", "kernel"),
    [
        ({"is_causal": True}, "bool[S, T]", "numba"),
        ({"softcap": 2.0}, None, "array"),
        ({"left_window_size": 1}, None, "array"),
        ({}, "float32[S, min(T, 1)]", "array"),
    ],
    ids=str,
)
def test_the_attention_operator_is_tuned_where_it_can_be(attributes, mask, kernel):
    g = og.Graph()
    q, k = g.input("q", "float32[1, 4, S, 16]"), g.input("k", "float32[1, 2, T, 16]")
    g.output(y=g.apply("Attention", q, k, k, g.input("mask", mask) if mask else None, name="a", **attributes))
    feeds = {"q": np.ones((1, 4, 20, 16), "float32"), "k": np.ones((1, 2, 20, 16), "float32")}
    if mask:
        feeds["mask"] = np.ones((20, 20), bool) if "bool" in mask else np.ones((20, 1), "float32")
    exe = og.compile(g)
    np.testing.assert_allclose(exe.run(feeds)["y"], 1, 1e-6)
    assert f"Attention 'a': {kernel} on cpu" in exe.explain()


@pytest.mark.parametrize(
    ("flat", "perm", "target", "is_uncovered"),
    [
        ([6, 4, 5], (0, 2, 1), [2, 3, 5, 4], True),
        ([6, 4, 5], (0, 2, 1), [2, 3, 4, 5], False),
        ([6, 5, 4], (0, 2, 1), [2, 3, 5, 4], False),
        ([6, 4, 5], (1, 0, 2), [2, 3, 4, 5], False),
    ],
)
def test_a_transpose_loses_the_reshapes_that_only_flatten_its_batch(flat, perm, target, is_uncovered):
    g, x = net(2, 3, 4, 5)
    g.output(y=ops.Reshape()(ops.Transpose(perm=perm)(ops.Reshape()(x, flat)), target))
    assert (g.op_names() == ["Transpose"]) == is_uncovered
    g.check(x=(2, 3, 4, 5))


def assuming(*shape):
    """A graph, and x reshaped to [M, -1, 4]. With M = 0, the Reshape copies a size, and the formulas fail."""
    g, x = net(*shape)
    length = ops.Shape()(g.input("other", "float32", ("M",)))
    return g, ops.Reshape()(x, ops.Concat(axis=0)(length, [-1, 4]))


def test_a_transpose_does_not_run_to_be_measured():
    g, y = assuming(1, "K", 4)
    moved = ops.Transpose(perm=(2, 0, 1))(y)
    g.output(whole=ops.Shape()(moved), part=ops.Shape(start=-2)(moved), none=ops.Shape(start=2, end=1)(moved))
    assert g.assumptions
    assert g.op_names() == ["Reshape"]
    for length in (2, 0):
        g.check(x=(1, 6, 4), other=(length,))


def test_a_norm_takes_its_weights_after_an_embedding_although_sizes_are_assumed():
    g, y = assuming(1, "K", 4)
    table, ids = g.weights(6, 6), ops.Cast(to="int64")(y > 0.0)
    g.output(rows=g.layer_norm(ops.Gather()(table, ids)), columns=g.layer_norm(ops.Gather(axis=-1)(table, ids)))
    assert [name for name in g.op_names() if name in ("Mul", "Add")] == ["Mul", "Add"]
    for length in (2, 0):
        g.check(x=(1, 6, 4), other=(length,))


def test_an_exponent_that_rests_on_an_assumption_is_no_constant():
    g, y = assuming(1, "2*M", 4)
    exponent = ops.Cast(to="float32")(ops.Shape(start=1, end=2)(y))
    g.output(y=ops.Pow()(g.input("base", "float32", ("N",)), exponent))
    for length in (1, 0):
        g.check(x=(1, 2 * length, 4), other=(length,), base=(5000,))


def test_gemm_loses_its_reshapes_and_weights_are_not_copied():
    g, x = net("B", "S", 8)
    w, tied = g.weights(8, 8), g.weights(700, 8)
    flat = ops.Gemm(transB=True, beta=0.5)(ops.Reshape()(x, [-1, 8]), w, g.weights(1, 8))
    y = ops.Relu()(ops.Reshape(allowzero=True)(flat, ops.Shape()(x)) + x)
    g.output(y=y @ ops.Transpose()(tied))
    first, second = g.lowered().nodes
    assert (first.op.activation, first.op.transposed, second.op.transposed) == ("clip", True, True)
    assert np.shares_memory(second.inputs[1].data, g.draft.tensor(tied.name).data)
    g.check(x=(2, 3, 8))


def test_a_value_that_is_also_an_output_ends_the_epilogue():
    g, x = net("N", 8)
    biased = x @ g.weights(8, 8) + g.weights(8)
    g.output(biased=biased, y=ops.Relu()(biased))
    assert g.op_names() == ["_Linear", "Relu"]


def test_the_channels_stay_last_from_the_first_conv_to_the_classifier():
    g, x = net("N", 3, "H", "W")
    x = ops.MaxPoolND(kernel_shape=(2, 2))(ops.Relu()(g.batch_norm(g.conv(x, 8))))
    x = ops.Clip()(g.conv(x, 8, group=8) + g.weights(8, 1, 1) + x, 0.0, 6.0)
    x = ops.Concat(axis=1)(x, x * ops.Sigmoid()(g.conv(ops.GlobalAveragePool()(x), 8, size=1)))
    g.output(y=ops.ReduceMean(keepdims=False)(x, [2, 3]) @ g.weights(16, 5))
    pool = "_GlobalAveragePool"
    gate = [pool, "_Conv", "Sigmoid", "Mul", "Concat"]
    assert g.op_names() == ["Transpose", "_Conv", "_MaxPool", "_Conv", *gate, pool, "Squeeze", "_Linear"]
    g.check(x=(2, 3, 7, 5))


def test_a_tiny_conv_keeps_its_layout_but_takes_the_batch_norm():
    g, x = net(1, 2, 5, 5)
    g.output(y=g.batch_norm(g.conv(x, 3)))
    assert g.op_names() == ["Conv"]
    g.check(x=(1, 2, 5, 5))


def test_a_transpose_of_unit_axes_is_a_view():
    g, x = net("N", 1, 1, "C")
    g.output(y=ops.Transpose(perm=FIRST)(x))
    assert g.op_names() == ["Reshape"]
    g.check(x=(2, 1, 1, 3))
    g, x = net("N", 1, 1, 3)
    g.output(y=ops.Flatten()(ops.Transpose(perm=FIRST)(x)))
    assert g.op_names() == ["Reshape"]
    g.check(x=(0, 1, 1, 3))


def test_the_kernels_that_a_user_chose_or_wrote_still_run():
    g, x = net("N", 8)
    g.output(y=ops.Relu()(x @ g.weights(8, 8)), z=x * ops.Sigmoid()(x))
    assert g.op_names(kernels={"MatMul": "array", "Sigmoid": "array"}) == ["MatMul", "Relu", "Sigmoid", "Mul"]

    @og.register_kernel("Relu")
    def leaky(xp, op, x):
        return xp.maximum(x, x / 2)

    assert g.op_names() == ["_Linear", "Relu", "_Swish"]
    assert og.compile(g).run({"x": g.array(4, 8)})["y"].min() < 0


def test_a_run_that_breaks_an_assumption_is_still_right():
    """With M = 0 the Reshape copies a size of x, so that the shape of y, and what is read from it, are not as said."""
    g, x = net(1, "K", 4)
    other = g.input("other", "float32", ("M", 1, 1))
    y = ops.Reshape()(x, ops.Concat(axis=0)(ops.Shape(end=1)(other), [-1, 4]))
    size = ops.Cast(to="float32")(ops.Shape(end=1)(y))
    g.output(y=ops.Relu()(y @ g.weights(4, 4) + y) * size, broadcast=y @ g.weights(4, 4) + (y + other))
    assert g.assumptions
    assert sum(node.op.op_name == "_Linear" and node.inputs[3] is not None for node in g.lowered().nodes) == 2
    for length in (2, 0):
        g.check(x=(1, 6, 4), other=(length, 1, 1))


def test_only_a_run_that_breaks_an_assumption_goes_without_the_rewrites_that_rest_on_sizes():
    g, y = assuming(1, "K", 4)
    g.output(y=g.apply("Reshape", g.apply("Transpose", y, perm=[0, 1, 2]), ops.Shape()(y), name="same") * 2.0)
    exe = og.compile(g)
    for length, shape in ((2, (2, 3, 4)), (0, (1, 6, 4)), (3, (3, 2, 4))):
        feeds = {"x": g.array(1, 6, 4), "other": g.array(length)}
        np.testing.assert_array_equal(exe.run(feeds)["y"], feeds["x"].reshape(shape) * 2, strict=True)
        assert ("'same'" in exe.explain()) == (length == 0)
        assert exe.profile(feeds, runs=1).launches
    with pytest.raises(og.RequirementError, match="needed by node"):
        exe.run({"x": g.array(1, 6, 4), "other": g.array(4)})


def test_a_residual_broadcasts_when_the_formulas_fail():
    x, w, residual = np.ones((1, 64), "float32"), np.ones((64, 64), "float32"), np.ones((90, 64), "float32")
    g = og.Graph()
    g.output(y=g.apply("_Linear", g.input("x", "float32", (1, 64)), g.constant(w), None, g.constant(residual)))
    np.testing.assert_array_equal(og.compile(g).run({"x": x})["y"], x @ w + residual)


def test_a_deep_graph_needs_no_recursion():
    g, x = net("N", 2)
    for _ in range(1500):
        x = ops.Identity()(x) + x
    g.output(y=ops.Shape()(x))
    assert g.lowered().nodes == ()


def test_a_refusal_counts_every_missing_operator():
    g = og.load("""<ir_version: 10, opset_import: ["": 21, "my": 1]> g (float[N] x) => (float[] y) {
        a = my.A(x)  b = my.B(a)  c = my.B(b)  d = Relu(c)  unread = my.C(x)  y = Add(d, x) }""")
    with pytest.raises(og.UnsupportedError, match=r"my::A .*\n  All that cannot run: my::B \(2\), my::A \(1\)$"):
        og.compile(g)


def test_a_refusal_counts_those_in_branches_too():
    g = og.load("""<ir_version: 10, opset_import: ["": 21, "my": 1]> g (bool c, float[N] x) => (float[] y, float[] z) {
        y = my.A(x)
        z = If(c) <then_branch = a () => (float[] p) { p = my.B(x) }, else_branch = b () => (float[] q) { q = my.B(x) }>
    }""")
    with pytest.raises(og.UnsupportedError, match=r"All that cannot run: my::B \(2\), my::A \(1\)$"):
        og.compile(g)


def test_compiling_another_graph_does_not_change_which_graph_a_size_belongs_to():
    other, y = net("M", 8)
    other.output(y=y @ other.weights(8, 8))
    g, x = net("N")
    [n] = x.shape
    og.compile(other)
    assert ops.Range()(0, n, 1).graph is g


def test_internal_operators_are_not_listed():
    assert og.registry.lookup("_Linear")
    assert not [name for name in og.registry.names() if name.startswith("_")]


def activation(pick, x):
    plain = [ops.Relu(), ops.Tanh(), ops.Identity(), lambda x: ops.Clip()(x, -0.5, 1.0)]
    return pick.choice([*(spell for _, spell in SPELLINGS), *NEAR_MISSES, *plain * 2])(x)


def sequence_step(g, pick, x, earlier):
    width = x.shape[-1]

    def gemm():
        op = ops.Gemm(alpha=pick.choice([1.0, 0.5]), beta=pick.choice([0.0, 1.0, 2.0]), transB=pick.random() < 0.5)
        y = op(ops.Reshape()(x, [-1, width]), g.weights(width, width), g.weights(*pick.choice([(), (width,)])))
        return ops.Reshape(allowzero=pick.random() < 0.7)(y, ops.Shape()(x))

    def attention():
        mask = pick.choice([None, ops.Unsqueeze()(ops.ReduceMean(keepdims=False)(x, [-1]), [1, 2])])
        return g.attention(x, 3, mask, axis=pick.choice([-1, 3, 1]), guard=pick.random() < 0.5)

    def attention_operator():
        split = ops.Concat(axis=0)(ops.Shape(end=2)(x), [3, width // 3])
        q, k = (heads_first(ops.Reshape(allowzero=True)(each, split)) for each in (x, earlier))
        bias = ops.Unsqueeze()(ops.ReduceMean(keepdims=False)(x, [-1]), [1, 2])
        y = ops.Attention(is_causal=pick.random() < 0.3)(q, k, k, pick.choice([None, bias, bias > 0.0]))
        return ops.Reshape(allowzero=True)(heads_first(y), ops.Shape()(x))

    return pick.choice(
        [
            lambda: x @ g.weights(width, width),
            lambda: activation(pick, x @ g.weights(width, width) + g.weights(width) + earlier),
            lambda: x + g.weights(*pick.choice([(), (1, 1, width), (1,)])),
            lambda: x + pick.choice([earlier, ops.ReduceMean()(earlier, [-1])]),
            lambda: activation(pick, x),
            lambda: g.layer_norm(x, power=pick.choice([2.0, 2.0, 4.0])),
            lambda: g.rms_norm(x, one=pick.choice([1.0, 1.0, 2.0])),
            gemm,
            attention,
            attention_operator,
        ]
    )()


def image_step(g, pick, x, earlier):
    channels, axes = x.shape[1], len(x.shape) - 2
    return pick.choice(
        [
            lambda: g.conv(x, channels, size=pick.choice([1, 3]), group=pick.choice([1, 3, channels])),
            lambda: activation(pick, g.batch_norm(g.conv(x, channels)) + earlier),
            lambda: g.conv(ops.Concat(axis=pick.choice([1, -1 - axes]))(x, earlier), channels, size=1),
            lambda: x * ops.Sigmoid()(g.conv(ops.GlobalAveragePool()(x), channels, size=1)),
            lambda: x - ops.ReduceMean()(x, pick.choice([[1], list(range(2, 2 + axes))])),
            lambda: x + g.weights(*pick.choice([(), (1,), (channels, *[1] * axes)])),
            lambda: ops.PRelu()(x, g.weights(channels, *[1] * axes)),
            lambda: ops.MaxPoolND(kernel_shape=[3] * axes, pads=[1] * 2 * axes)(x),
            lambda: ops.Softmax(axis=1)(x),
            lambda: g.batch_norm(x),
            lambda: activation(pick, x),
        ]
    )()


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 200))])
def test_tuned_and_plain_runs_agree_on_random_graphs(seed):
    g, pick = Net(seed), random.Random(seed)
    width = pick.choice([6, 21, 33])
    step, declared, shapes = [
        (sequence_step, ("B", "S", width), [(1, 1, width), (2, 5, width), (0, 3, width), (7, 101, width)]),
        (image_step, ("N", width, "H", "W"), [(1, width, 1, 2), (0, width, 3, 3), (2, width, 19, 23)]),
        (sequence_step, (3, 231, width), [(3, 231, width)]),
        (image_step, ("N", width, "L"), [(2, width, 5), (3, width, 257)]),
    ][seed % 4]
    values = [g.input("x", "float32", declared)]
    for _ in range(pick.randint(3, 8)):
        values.append(step(g, pick, values[-1], pick.choice(values)))
    inner = [node.outputs[0].name for node in g.draft.nodes if node.outputs[0].type.dtype == "float32"]
    g.output(y=values[-1])
    g.draft.outputs.update((name, g.draft.tensor(name)) for name in pick.sample(inner, pick.randint(0, 2)))
    arrays = [g.array(*shape) for shape in (*shapes, shapes[-1])]
    arrays[-1].flat[pick.randrange(arrays[-1].size)] = np.nan
    assert_runs_agree(g, *({"x": x} for x in arrays))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_tuned_and_plain_runs_agree_on_exported_models(path):
    g, spec, rng = og.load(path), json.loads(path.with_suffix(".json").read_text()), np.random.default_rng(0)
    sizes, feeds = og.dims.Binding(spec["bindings"][0]), {}
    for tensor in g.draft.program().inputs:
        shape, limits = sizes.shape(tensor.type.shape), spec.get("int_inputs", {}).get(tensor.name)
        feeds[tensor.name] = (rng.integers(*limits, shape) if limits else rng.random(shape)).astype(tensor.type.dtype)
    assert_runs_agree(g, feeds)
