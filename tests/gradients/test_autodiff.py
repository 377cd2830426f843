"""og.grad itself: what it names, keeps and refuses. Expected values are worked by hand."""

import numpy as np
import pytest

import opgraph as og
from opgraph import ops


def run(g, **feeds):
    return {name: y.tolist() for name, y in og.compile(g).run(feeds).items()}


def square_sum():
    g = og.Graph()
    x, w = g.input("x", "float32[N]"), g.constant(3.0, name="w")
    g.output(y=g.apply("Mul", x, x, name="square") * w)
    return g


def with_rule(rule, name="Twice"):
    """A graph of one user's operator, a + a + b, with this gradient rule."""
    members = {"infer_shape": lambda self, ctx, a, b: a.shape, **({"grad": rule} if rule else {})}
    og.register_op(name)(type(name, (og.Primitive,), members))
    og.register_kernel(name)(lambda xp, op, a, b: a + a + b)
    g = og.Graph()
    g.output(y=g.apply(name, g.input("a", "float32[N, C]"), g.input("b", "float32[N, C]"), name="mine"))
    return g


def test_adds_outputs_for_inputs_weights_and_intermediates_and_leaves_the_graph_alone():
    g = square_sum()
    before = str(g)
    derived = og.grad(g, of="y", wrt=["x", "w", "square"])
    assert run(derived, x=[1, 2]) == {"y": [3, 12], "grad_x": [6, 12], "grad_w": 5, "grad_square": [3, 3]}
    assert str(g) == before


def test_a_weight_becomes_an_input_with_a_default():
    derived = og.grad(square_sum(), of="y", wrt="w")
    assert list(square_sum().constants) == ["w"] and "w" not in derived.constants
    assert run(derived, x=[2]) == {"y": [12], "grad_w": 4}
    assert run(derived, x=[2], w=5) == {"y": [20], "grad_w": 4}


def test_nothing_that_was_computed_from_a_weight_stays_constant():
    g = og.Graph()
    w = g.constant([2.0], name="w")
    g.output(y=w * w * w)
    assert run(og.grad(g, of="y", wrt=["w"]), w=[3]) == {"y": [27], "grad_w": [27]}


def test_takes_values_and_gives_zeros_where_nothing_flows():
    g = square_sum()
    unread = g.input("unread", "float16[M, 2]")
    derived = og.grad(g, of=g["square"], wrt=[unread, g["w"], g["square"]])
    results = run(derived, x=[1], unread=[[1, 1]])
    assert (results["grad_unread"], results["grad_w"], results["grad_square"]) == ([[0, 0]], 0, [1])


def test_differentiates_twice():
    first = og.grad(square_sum(), of="y", wrt=["x"])
    with pytest.raises(og.GradientError, match="prefix="):
        og.grad(first, of="grad_x", wrt=["x"])
    assert run(og.grad(first, of="grad_x", wrt=["x"], prefix="second_"), x=[1, 2])["second_x"] == [6, 6]


@pytest.mark.parametrize(("n", "m"), [(3, 3), (1, 3), (3, 1), (1, 1), (0, 1), (1, 0), (0, 0)])
@pytest.mark.parametrize("types", [("float32[N]", "float32[M]"), ("float32[...]", "float32[...]")])
def test_a_broadcast_that_only_the_run_decides(n, m, types):
    g = og.Graph()
    g.output(y=g.input("a", types[0]) * g.input("b", types[1]))
    derived = og.grad(g, of="y", wrt=["a", "b"])
    assert (derived["grad_a"].type, derived["grad_b"].type) == (g["a"].type, g["b"].type)
    assert len(derived.requirements) == len(g.requirements)
    results, [count] = run(derived, a=[2.0] * n, b=[5.0] * m), np.broadcast_shapes(n, m)
    assert (results["grad_a"], results["grad_b"]) == ([5 * count / max(n, 1)] * n, [2 * count / max(m, 1)] * m)


def test_keeps_requirements_even_on_a_size_that_depends_on_data():
    g = og.Graph()
    x = g.input("x", "float32[N]")
    g.require("N % 2 == 0", "pairs")
    kept = ops.Compress()(x, x > 0)
    g.require(kept.shape[0] >= 1, "something is left")
    g.output(y=kept * kept)
    derived = og.grad(g, of="y", wrt=["x"])
    assert run(derived, x=[-1, 4])["grad_x"] == [0, 8]
    for x, why in (([1], "pairs"), ([-1, -1], "something is left")):
        with pytest.raises(og.RequirementError, match=why):
            run(derived, x=x)


def test_a_formula_inherits_its_gradient_and_keeps_its_name_and_its_rule_s_demands():
    @og.register_op("Cube")
    class Cube(og.Primitive):
        def infer_shape(self, ctx, x):
            ctx.require(x.shape[0] >= 2, "wants two")
            return x.shape

        def expand(self, g, x):
            return x * x * x

    @og.register_op("Itself")
    class Itself(og.Primitive):
        def expand(self, g, x):
            return x

    g = og.Graph()
    x = g.input("x", "float32[N]")
    g.output(y=g.apply("Cube", g.apply("Itself", x, name="same"), name="cube") + x)
    derived = og.grad(g, of="y", wrt=["x", "same"])
    assert run(derived, x=[1, 2]) == {"y": [2, 10], "grad_x": [4, 13], "grad_same": [3, 12]}
    assert derived["cube"].type == x.type
    with pytest.raises(og.RequirementError, match="wants two"):
        run(derived, x=[1])


def test_a_missing_rule_matters_only_on_the_way():
    g = with_rule(None)
    with pytest.raises(og.GradientError, match="Twice 'mine': Twice has no gradient"):
        og.grad(g, of="y", wrt=["a"])
    g.output(z=g["y"] * g.input("c", "float32[]"))
    assert run(og.grad(g, of="z", wrt=["c"]), a=[[1]], b=[[1]], c=7)["grad_c"] == 3


def test_a_rule_may_lack_a_gradient_that_nobody_wants():
    g = with_rule(lambda self, g, dy, y, a, b: (dy + dy, NotImplemented))
    assert run(og.grad(g, of="y", wrt=["a"]), a=[[1]], b=[[1]])["grad_a"] == [[2]]
    with pytest.raises(og.GradientError, match="no gradient for its input b"):
        og.grad(g, of="y", wrt=["b"])


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda self, g, dy, y, a, b: dy, r"each of \(a, b\), but gave 1"),
        (lambda self, g, dy, y, a, b: (dy, 1.0), "must be a value"),
        (lambda self, g, dy, y, a, b: (dy, ops.Cast(to="float64")(dy)), r"float64\[N, C\], but b is float32"),
        (lambda self, g, dy, y, a, b: (dy, ops.ReduceSum()(dy, [1])), r"float32\[N, 1\], but b is"),
        (lambda self, g, dy, y, a, b: (dy, ops.ReduceSum(keepdims=False)(dy, [0])), r"float32\[C\], but b is"),
        (lambda self, g, dy, y, a, b: (dy, dy.nothing), "its gradient rule fails: AttributeError"),
        (lambda self, g, dy: dy, r"grad must take \(self, g, dy, y, a, b\)"),
    ],
)
def test_a_faulty_rule_is_named(rule, words):
    with pytest.raises(og.GradientError, match=f"Twice 'mine': .*{words}"):
        og.grad(with_rule(rule), of="y", wrt=["a", "b"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"of": "y", "wrt": ["z"]}, "no value named 'z'"),
        ({"of": "y", "wrt": []}, "names no value"),
        ({"of": "y", "wrt": None}, "wrt takes the name"),
        ({"of": "y", "wrt": ["ids"]}, "gradients need floats"),
        ({"of": "ids", "wrt": ["x"]}, "gradients need floats"),
        ({"of": square_sum()["y"], "wrt": ["x"]}, "another graph"),
    ],
)
def test_refuses_bad_arguments(arguments, words):
    g = square_sum()
    g.input("ids", "int64[N]")
    with pytest.raises(og.OpGraphError, match=words):
        og.grad(g, **arguments)


def test_a_cotangent_weighs_the_elements():
    g = square_sum()
    assert run(og.grad(g, "y", "x", cotangent=[1, -2]), x=[1, 2])["grad_x"] == [6, -24]
    assert run(og.grad(g, "y", "x", cotangent=2), x=[1, 2])["grad_x"] == [12, 24]
    fed = og.grad(g, "y", "x", cotangent="dy")
    assert fed["dy"].type == g["y"].type
    assert run(fed, x=[1, 2], dy=[0, 1])["grad_x"] == [0, 12]


def test_a_cotangent_from_the_graph_is_not_differentiated():
    g = square_sum()
    assert run(og.grad(g, "y", "x", cotangent=g["square"]), x=[1, 2])["grad_x"] == [6, 48]


def test_several_values_each_with_a_cotangent():
    derived = og.grad(square_sum(), ["y", "square"], "x", cotangent=[None, [10, 100]])
    assert run(derived, x=[1, 2])["grad_x"] == [26, 412]


def test_a_cotangent_for_a_size_that_depends_on_data():
    g = og.Graph()
    x = g.input("x", "float32[N]")
    g.output(y=ops.Compress()(x, x > 0))
    derived = og.grad(g, "y", "x", cotangent="dy")
    assert run(derived, x=[1, -1, 2], dy=[5, 7])["grad_x"] == [5, 0, 7]
    with pytest.raises(og.OpGraphError):
        run(derived, x=[1, -1, -2], dy=[5, 7])


@pytest.mark.parametrize(
    ("of", "cotangent", "words"),
    [
        ("y", np.ones((3, 2)), r"'y' is float32\[2, 3\], so its cotangent cannot be float32\[3, 2\]"),
        ("y", np.ones((2, 2, 3)), "its cotangent cannot be"),
        ("y", "wide", r"its cotangent cannot be float64\[2, 3\]"),
        (["y", "x"], 1.0, "must be a list of 2"),
    ],
)
def test_refuses_a_cotangent_that_does_not_fit(of, cotangent, words):
    g = og.Graph()
    g.input("wide", "float64[2, 3]")
    g.output(y=-g.input("x", "float32[2, 3]"))
    with pytest.raises(og.GradientError, match=words):
        og.grad(g, of, "x", cotangent=cotangent)


def test_stop_gradient_holds_a_value_constant_also_after_a_save(tmp_path):
    g = og.Graph()
    x = g.input("x", "float32[N]")
    g.output(y=ops.StopGradient()(x * x) * x)
    og.save(g, tmp_path / "model.onnx")
    for graph in (g, og.load(tmp_path / "model.onnx")):
        assert run(og.grad(graph, "y", "x"), x=[2, 3]) == {"y": [8, 27], "grad_x": [4, 9]}


def test_no_rule_is_needed_before_or_after_stop_gradient():
    g = with_rule(None)
    held = ops.StopGradient()(g["y"])
    g.output(z=g.apply("Twice", held, held) * g["a"])
    assert run(og.grad(g, "z", "a"), a=[[1]], b=[[2]])["grad_a"] == [[12]]


def test_a_value_computed_from_constants_has_a_gradient_through_a_subgraph():
    branch, g = og.Graph(), og.Graph()
    branch.output(y=branch.input("v", "float32[]") * 5)
    v = g.apply("Neg", g.constant(2.0), name="v")
    g.output(y=g.apply("If", g.input("c", "bool[]"), v, then_branch=branch, else_branch=branch, captured=1)[0])
    assert run(og.grad(g, "y", "v"), c=True)["grad_v"] == 5
