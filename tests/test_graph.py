import numpy as np
import pytest

import opgraph as og
from opgraph import ops


def run(g, **feeds):
    return og.compile(g).run(feeds)


def test_types_and_requirements_are_there_at_once():
    g = og.Graph()
    x = g.input("x", "float32", ("N", 3, "H", "W"))
    y, _ = ops.MaxPoolWithArgmaxV2(kernel_size=3, strides=2, pads=1)(x)
    assert str(y.type) == "float32[N, 3, (H + 1)//2, (W + 1)//2]"
    assert (y.dtype, y.shape[1]) == (np.float32, 3)
    assert [(str(r.condition), r.node) for r in g.requirements] == [
        ("H >= 1", "MaxPoolWithArgmaxV2_0"),
        ("W >= 1", "MaxPoolWithArgmaxV2_0"),
    ]
    for _ in range(4):
        y, _ = ops.MaxPoolWithArgmaxV2(kernel_size=3, strides=2, pads=1)(y)
    assert str(y.shape[2]) == "(H + 31)//32"
    assert len(g.requirements) == 2


def test_the_users_facts_shorten_formulas_and_are_checked():
    g = og.Graph()
    x = g.input("x", "float32[1, 1, H, 2]")
    g.require("H % 32 == 0 and H <= 64")
    g.output(y=ops.MaxPool(kernel_size=1, strides=(4, 1), pad_mode="same")(x))
    assert str(g["y"].shape[2]) == "H//4"
    assert run(g, x=np.ones((1, 1, 64, 2), "float32"))["y"].shape[2] == 16
    for height in (33, 96):
        with pytest.raises(og.RequirementError, match=f"stated by the user.*H is {height}"):
            run(g, x=np.ones((1, 1, height, 2), "float32"))


@pytest.mark.parametrize(
    ("text", "message"), [("H < 0", "never holds"), ("Hight > 1", "no size named 'Hight'"), ("H + 1", "must compare")]
)
def test_bad_requirements(text, message):
    g = og.Graph()
    g.input("x", "float32[H]")
    with pytest.raises(og.GraphError, match=message):
        g.require(text)


@pytest.mark.parametrize("user_states_less", [False, True])
def test_a_looser_bound_never_replaces_a_tighter_one(user_states_less):
    g = og.Graph()
    a, b, *others = g.input("x", "bool", ("A", "B", *(f"C{index}" for index in range(8)))).shape
    knowledge = g.draft.knowledge
    knowledge.require(a >= b + 5, "", "first")
    if user_states_less:
        g.require("A >= B")
    for other in () if user_states_less else others:  # so many that a proof leaves out the first
        knowledge.require(a + b >= other, "", "between")
    knowledge.require(a >= b + 1, "", "last")
    assert [r.node for r in g.requirements if r.node in ("first", "last")] == ["first"]


def test_unnamed_sizes_are_distinct_and_ranks_may_be_unknown():
    g = og.Graph()
    assert str(g.input("x", "float32", (None, -1, "x_0")).type) == "float32[x_00, x_1, x_0]"
    assert g.input("y", "float32", (-2,)).shape is None
    assert str((g.input("z", "float32", None) + 1).type) == "float32[...]"


@pytest.mark.parametrize("shape", [(-3,), (2.5,), "NC", 3, ("H/2",), (True,)])
def test_bad_shapes(shape):
    with pytest.raises(og.GraphError, match="input 'x'"):
        og.Graph().input("x", "float32", shape)


def test_broadcasting_never_guesses():
    g = og.Graph()
    g.output(y=g.input("a", "int64[N]") + g.input("b", "int64[M]"))
    assert str(g["y"].type) == "int64[broadcast(M, N)]"
    for n, m in [(1, 4), (4, 1), (0, 1), (1, 0), (3, 3)]:
        assert run(g, a=np.arange(n), b=np.arange(m))["y"].shape == (np.arange(n) + np.arange(m)).shape
    with pytest.raises(og.RequirementError, match="Add_0"):
        run(g, a=np.arange(2), b=np.arange(3))


def test_a_size_against_its_clamped_self_is_that_size():
    g = og.Graph()
    x = g.input("x", "float32[seq]")
    y = x + ops.Slice()(g.constant(np.zeros(512, "float32")), [0], [x.shape[0]])
    assert str(y.type) == "float32[seq]"
    assert [str(r.condition) for r in g.requirements] == ["seq <= 512"]


def test_python_operators_and_scalars():
    g = og.Graph()
    x = g.input("x", "float16[2, 2]")
    g.output(y=(1 - x) * 2 / 4 + np.eye(2, dtype="float16") @ -x, big=(x > 1) & (x != 3), per_row=x / x.shape[0])
    a = np.array([[1, 2], [3, 4]], "float16")
    out = run(g, x=a)
    assert out["y"].dtype == np.float16
    np.testing.assert_array_equal(out["y"], (1 - a) / 2 - a)
    np.testing.assert_array_equal(out["big"], (a > 1) & (a != 3))
    np.testing.assert_array_equal(out["per_row"], a / 2)


@pytest.mark.parametrize("scalar", [2.5, 300, float("nan")])
def test_a_scalar_is_never_silently_changed(scalar):
    with pytest.raises(og.GraphError, match="int8 cannot hold"):
        ops.Mul()(og.Graph().input("x", "int8[2]"), scalar)


def test_sizes_are_operands():
    g = og.Graph()
    x = g.input("x", "float32[N, 2*W + 1]")
    n, w = x.shape[0], og.dims.symbol("W")
    sizes = [n * w, (n - 7) // 2, og.dims.minimum(n, w) % 2, og.dims.broadcast(n, w), 5]
    g.output(flat=ops.Reshape()(x, [x.shape[1], n]), sizes=g.constant(sizes), mean=x / x.shape[1])
    assert str(g["flat"].type) == "float32[2*W + 1, N]"
    out = run(g, x=np.ones((2, 7), "float32"))
    assert out["flat"].shape == (7, 2)
    assert out["sizes"].tolist() == [6, -3, 0, 3, 5]
    np.testing.assert_allclose(out["mean"], 1 / 7)


def test_an_error_names_the_node_the_operand_and_the_line():
    g = og.Graph()
    a, b = g.input("a", "float32[B, 768]"), g.input("b", "float32[512, 64]")
    with pytest.raises(og.InferenceError) as caught:
        g.apply("MatMul", a, b, name="proj")
    for part in ("MatMul 'proj'", "768", "512", "a: float32[B, 768]", f"test_graph.py:{caught.tb.tb_lineno}"):
        assert part in str(caught.value)


def test_a_refused_node_leaves_nothing_behind():
    g = og.Graph()
    x = g.input("x", "float32[1, 1, H, 2]")
    with pytest.raises(og.InferenceError):
        ops.MaxPool(kernel_size=5)(x)
    assert g.requirements == []
    assert "MaxPool" not in str(g)
    g.require("H <= 2")


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda g, x: g.apply("Rleu", x), "did you mean 'Relu'"),
        (lambda g, x: g.apply("ArgMaxWithValue", x, axes=1), "did you mean 'axis'"),
        (lambda g, x: g.apply("ArgMaxWithValue", x, axis=1.0), "axis must be an int"),
        (lambda g, x: g.apply("Concat", x), "needs the attribute axis"),
        (lambda g, x: g.apply("Add", x), "b is missing"),
        (lambda g, x: g.apply("Relu", x, x), "but got 2"),
        (lambda g, x: ops.Relu(x), r"Relu\(...\)\(x\)"),
        (lambda g, x: ops.Add()(x, g.input("i", "int32[2]")), "b is int32 but a is float32"),
        (lambda g, x: x + og.Graph().input("z", "float32[2]"), "another graph"),
        (lambda g, x: g.input("x", "float32[2]"), "named 'x' already"),
        (lambda g, x: g.input("y", "flaot32", ()), "did you mean 'float32'"),
        (lambda g, x: g.output(y=ops.ArgMaxWithValue()(x)), "unpack"),
        (lambda g, x: g.apply("Relu", "text"), "cannot make a tensor"),
        (lambda g, x: ops.Rleu, "did you mean 'Relu'"),
        (lambda g, x: ops.Concat(axis=0)([np.ones(2), np.ones(2)]), "unpack it with"),
        (lambda g, x: g.apply("Range", g.constant(0), g.input("n", "bool[N]").shape[0] / 2, 1), "with //"),
        (lambda g, x: bool(x > 0), "no truth value"),
        (lambda g, x: og.compile(g), "no outputs"),
    ],
)
def test_mistakes_are_explained(act, message):
    g = og.Graph()
    with pytest.raises(og.OpGraphError, match=message):
        act(g, g.input("x", "float32[2]"))


def test_a_constant_is_a_copy():
    g, weights = og.Graph(), np.ones(1000, "float32")
    g.output(y=g.input("x", "float32[1]") * weights)
    weights[:] = 5
    assert run(g, x=np.ones(1, "float32"))["y"].max() == 1


def test_prints_as_text():
    g = og.Graph()
    g.output(y=ops.ArgMaxWithValue(axis=1)(g.input("x", "float32[N, C]") * 2)[1])
    assert str(g).splitlines() == [
        "graph(x: float32[N, C]):",
        "    Mul_0: float32[N, C] = Mul(x, 2.0)",
        "    ArgMaxWithValue_0.0: int64[N], ArgMaxWithValue_0.1: float32[N] = ArgMaxWithValue(Mul_0, axis=1)",
        "    require C >= 1, needed by node 'ArgMaxWithValue_0': axis 1 of x is searched, so it cannot be empty",
        "    return y=ArgMaxWithValue_0.1",
    ]


def test_a_long_chain_hits_no_recursion_limit():
    g = og.Graph()
    x = g.input("x", "int64[N]")
    for _ in range(5000):
        x = x + 1
    g.output(y=x)
    assert run(g, x=np.arange(2))["y"].tolist() == [5000, 5001]
