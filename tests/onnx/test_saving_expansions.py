"""Operators that ONNX lacks are saved with their formulas, so that gradient graphs and users' run anywhere."""

import json
import pathlib

import numpy as np
import onnx
import pytest
from saved_graphs import describe, run_in_onnxruntime
from scoring import make_inputs

import opgraph as og

MODELS = pathlib.Path(__file__).parents[1] / "data" / "models"
X = np.linspace(-2, 3, 6, dtype="float32").reshape(2, 3)


@pytest.fixture
def path(tmp_path):
    with og.registry.scope():
        yield tmp_path / "model.onnx"


def register(name, formula, has_rule=False):
    """With a rule, it also has a kernel, which doubles x."""
    members = {"expand": lambda self, g, x, other=None, last=None: formula(g, x, last)}
    if has_rule:
        members["infer_shape"] = lambda self, ctx, x, other=None, last=None: x.shape
    og.register_op(name)(type("Users", (og.Primitive,), members | {"__qualname__": name}))
    if has_rule:
        og.register_kernel(name)(lambda xp, op, x, other, last: x * 2)


def one_node(op, *others, type="float32[N, 3]"):
    g = og.Graph()
    g.output(y=g.apply(op, g.input("x", type), *others))
    return g


def saved_whole(g, path, **options):
    og.save(g, path, **options)
    assert describe(og.load(path)) == describe(g)
    return onnx.load(path)


def assert_close(results, expected, tolerance=1e-5):
    for result, wanted in zip(results, expected, strict=True):
        atol = tolerance * max(np.abs(wanted).max(initial=0), 1)
        np.testing.assert_allclose(result, wanted, rtol=0, atol=atol, strict=True)


def branching(g, x, last):
    branches = {}
    for name, op in (("then_branch", "Add"), ("else_branch", "Mul")):
        inner = branches[name] = og.Graph()
        inner.output(y=inner.apply(op, inner.input("a", "float32"), inner.input("b", "float32")) + 1)
    is_positive = g.apply("ReduceSum", x, keepdims=False) > 0
    return g.apply("If", is_positive, x, np.float32(4), captured=2, **branches)[0]


FORMULAS = {
    "constants": (lambda g, x, last: x * np.float32([1, 2, 3]) + 1, X * [1, 2, 3] + 1),
    "an input after one left out": (lambda g, x, last: x - last, X - 5),
    "the input itself": (lambda g, x, last: x, X),
    "sizes": (lambda g, x, last: g.apply("Reshape", x, [3 * x.shape[0]]), X.ravel()),
    "another formula": (lambda g, x, last: g.apply("Twice", g.apply("Twice", x)), X * 4),
    "an operator of opset 29": (lambda g, x, last: g.apply("Expm1", x), np.expm1(X)),
    "a subgraph": (branching, X + 5),
}


@pytest.mark.parametrize("name", ["Mine", "acme::Mine"])
@pytest.mark.parametrize(("formula", "expected"), FORMULAS.values(), ids=FORMULAS)
def test_it_loads_as_itself_or_else_as_its_formula(name, formula, expected, path):
    with og.registry.scope():
        register("Twice", lambda g, x, last: x + x)
        register(name, formula)
        saved_whole(one_node(name, None, np.float32(5)), path)
    spelled_out, expected = og.load(path), [expected.astype("float32")]
    assert list(spelled_out.outputs) == ["y"]
    assert_close(og.compile(spelled_out).run({"x": X}).values(), expected)
    assert_close(run_in_onnxruntime(path, {"x": X}), expected)


def test_a_formula_in_a_subgraph(path):
    register("Twice", lambda g, x, last: x + x)
    g, branches = og.Graph(), {"then_branch": one_node("Twice"), "else_branch": one_node("Neg")}
    g.output(*g.apply("If", g.input("c", "bool[]"), g.input("x", "float32[N, 3]"), captured=1, **branches))
    saved_whole(g, path)
    assert_close(run_in_onnxruntime(path, {"c": np.array(True), "x": X}), [X * 2])


def test_the_default_opset_holds_the_formula_and_a_chosen_one_may_drop_it(path):
    register("Mine", lambda g, x, last: g.apply("Trilu", g.apply("Gelu", x)))
    model = saved_whole(one_node("Mine"), path)
    assert (model.opset_import[0].version, len(model.functions)) == (20, 1)
    onnx.checker.check_model(model, full_check=True)
    model = saved_whole(one_node("Mine"), path, opset=12)
    assert not model.functions and not model.graph.node[0].overload


@pytest.mark.parametrize(
    "formula",
    [lambda g, x, last: x.shape[0], lambda g, x, last: 1 / 0, lambda g, x, last: g.apply("Mine", x)],
    ids=["unknown rank", "raising", "endless"],
)
def test_a_formula_that_is_of_no_use_does_not_stop_the_save(formula, path):
    register("Mine", formula, has_rule=True)
    saved_whole(one_node("Mine", type="float32"), path)
    assert_close(og.compile(og.load(path)).run({"x": X}).values(), [X * 2])


@pytest.mark.parametrize("opset", [None, 14])
def test_the_gradient_of_an_undecided_broadcast(opset, path):
    g = og.Graph()
    g.output(y=g.input("a", "float32[A, B]") * g.input("b", "float32[C]"))
    derived = og.grad(g, of="y", wrt=["a", "b"])
    og.save(derived, path, opset=opset)
    loaded = og.load(path)
    assert "SumTo" in str(loaded)
    for a, b in ((X, X[0]), (X, X[0, :1]), (X[:, :1], X[0]), (X[:0], X[0]), (X[:, :1], X[0, :0])):
        feeds, y = {"a": a, "b": b}, a * b
        expected = [
            y,
            (np.ones_like(y) * b).sum(axis=(1,) * (a.shape[1] == 1), keepdims=True),
            (np.ones_like(y) * a).sum(axis=(0, 1) if b.size == 1 else 0).reshape(b.shape),
        ]
        assert_close(og.compile(loaded).run(feeds).values(), expected)
        assert_close(run_in_onnxruntime(path, feeds), expected)


def test_the_gradient_of_a_loop(path):
    body, g = og.Graph(), og.Graph()
    number, goes_on, state, rows = map(body.input, "icsr", ("int64[]", "bool[]", "float32[3]", "float32[N, 3]"))
    body.output(goes_on, state * body.apply("Gather", rows, number))
    x = g.input("x", "float32[N, 3]")
    g.output(y=g.apply("Loop", x.shape[0], True, np.ones(3, "float32"), x, body=body, captured=1)[0])
    saved_whole(og.grad(g, of="y", wrt="x"), path)
    assert_close(run_in_onnxruntime(path, {"x": X}), [X[0] * X[1], X[::-1]])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert_ts14", "bert_dynamo18"])
def test_the_gradients_of_a_whole_model(name, path):
    g, spec = og.load(MODELS / f"{name}.onnx"), json.loads((MODELS / f"{name}.json").read_text())
    weights = [key for key, x in g.draft.tensors.items() if x.data is not None and x.data.dtype == "f" and x.data.ndim]
    y = next(iter(g.outputs.values()))
    derived = og.grad(g, of=g.apply("Sin", y), wrt=weights)
    saved_whole(derived, path)
    feeds = make_inputs(onnx.load(MODELS / f"{name}.onnx"), spec, spec["bindings"][0])
    expected = list(og.compile(derived, tuned=False).run(feeds).values())
    assert sum(gradient.any() for gradient in expected) > 20
    assert_close(og.compile(og.load(path), tuned=False).run(feeds).values(), expected)
    assert_close(run_in_onnxruntime(path, feeds), expected, 1e-4)
