"""og.grad of a Python function. Expected values are worked by hand."""

import numpy as np
import pytest

import opgraph as og
from opgraph import ops
from opgraph.autodiff import value_and_grad

X = np.array([0.5, -1.0, 2.0], "float32")


def test_of_a_number_to_any_order():
    first = og.grad(lambda x: x**3)
    assert [first(2.0), og.grad(first)(2.0), og.grad(og.grad(first))(2.0)] == [12, 12, 6]
    assert og.jit(first)(2.0) == 12


@pytest.mark.parametrize("wrap", [og.grad, lambda f: og.jit(og.grad(f)), lambda f: og.grad(og.jit(f))])
def test_with_and_without_jit(wrap):
    gradient = wrap(lambda x: np.tanh(x).sum())
    for x in (X, X[:1], X[:0], np.stack([X, X])):
        assert gradient(x).dtype == x.dtype
        np.testing.assert_allclose(gradient(x), 1 - np.tanh(x) ** 2, 1e-5)


def test_one_trace_serves_every_size():
    g = og.trace(og.grad(lambda w, x: ((x @ w) ** 2).sum()), w="float64[D]", x="float64[N, D]")
    assert g["output"].type == g["w"].type
    x, w = np.arange(6.0).reshape(2, 3), np.ones(3)
    np.testing.assert_allclose(og.compile(g).run({"w": w, "x": x})["output"], 2 * x.T @ x @ w)


def test_arguments_keep_their_structure():
    def loss(x, weights, *, scale):
        return scale * (weights["w"] * x + weights["more"][0]).sum()

    weights = {"w": X * 2, "more": (1.0, np.ones(2))}
    value, (d_weights, dx) = value_and_grad(loss, argnums=(1, 0))(X, weights, scale=2)
    assert value == 27
    np.testing.assert_equal((d_weights, dx), ({"w": 2 * X, "more": (6, np.zeros(2))}, 4 * X))


def test_aux_results():
    dx, aux = og.grad(lambda x: (x @ x, {"top": x.argmax()}), has_aux=True)(X)
    np.testing.assert_equal((dx, aux), (2 * X, {"top": 2}))


def test_a_value_that_the_function_closes_over_is_a_constant():
    assert og.grad(lambda x: x * og.grad(lambda y: x + y)(x))(3.0) == 1
    assert og.grad(lambda x: og.grad(lambda y: x * x * y)(1.0))(3.0) == 6


def test_without_jit_a_changed_closure_is_seen():
    scale = np.ones(3, "float32")
    gradient = og.grad(lambda x: scale @ x)
    gradient(X)
    scale *= 2
    assert gradient(X).tolist() == [2, 2, 2]


def test_a_cotangent_gives_a_row_of_the_jacobian():
    assert og.grad(np.cumsum, cotangent=[0, 1, 0])(X).tolist() == [1, 1, 0]
    product = og.jit(lambda x, v: og.grad(np.square, cotangent=v)(x))
    assert product(X, X).tolist() == [0.5, 2, 8]


def test_stop_gradient_and_control_flow():
    assert og.grad(lambda x: x * ops.StopGradient()(x))(3.0) == 3
    assert og.grad(lambda x: og.fori_loop(0, 3, lambda i, y: y * x, x))(2.0) == 32


def test_in_a_graph_whose_assumption_a_run_breaks():
    g = og.Graph()
    x, k, b = g.input("x", "float32[N, M]"), g.input("k", "float32[K]"), g.input("b", "float32[K + 1, M]")
    r = ops.Reshape()(x, [k.shape[0], x.shape[1]])
    r = ops.Concat(axis=0)(r, ops.ReduceSum()(r, [0]))
    g.output(db=og.grad(lambda b: r * b)(b))
    assert og.compile(g).run({"x": [[1, 2], [3, 4]], "k": [], "b": [[5, 6]]})["db"].tolist() == [[8, 12]]


def test_in_an_operator_s_expansion():
    @og.register_op("Slope")
    class Slope(og.Primitive):
        def expand(self, g, x):
            return og.grad(np.square)(x)

    assert Slope()(X).tolist() == [1, -2, 4]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: og.grad(np.sin)(2), r"argument 0 holds int64\[\]; gradients need floats"),
        (lambda: og.grad(np.argmax)(X), "the function returns int64"),
        (lambda: og.grad(lambda x: (x, x))(X), "must return one array"),
        (lambda: og.grad(np.sin, has_aux=True)(X), "must return a pair"),
        (lambda: og.grad(np.sin, 1)(X), "names argument 1, but the call has 1"),
        (lambda: og.grad(np.sin, (0, -1))(X), "names one argument twice"),
        (lambda: og.grad(np.sin, "x"), "argnums is the position"),
        (lambda: og.grad(np.sin, wrt="x"), "wrt is for a graph"),
        (lambda: og.grad(lambda x: 1.0)({}), "hold no array"),
        (lambda: og.grad(3), "takes an og.Graph or a function"),
    ],
)
def test_refuses_bad_arguments(call, words):
    with pytest.raises(og.OpGraphError, match=words):
        call()
