"""Sizes and their floats as operands, inputs given by name, and what a rule's mistakes say."""

import math
import threading

import numpy as np
import pytest

import opgraph as og
from opgraph import dims, ops
from opgraph.dims import Binding

N, M = dims.symbol("N"), dims.symbol("M")


def run(value, n):
    g = value.graph
    return og.compile(g, outputs=[value.name], tuned=False).run({"x": np.ones(n, "float32")})[value.name]


@pytest.fixture
def x():
    return og.Graph().input("x", "float32[N]")


def test_sizes_alone_make_a_node(x):
    assert run(ops.Range()(0, x.shape[0], 1), 3).tolist() == [0, 1, 2]
    assert run(ops.ConstantOfShape()([2, x.shape[0] + 1]), 3).shape == (2, 4)
    assert run(ops.Where()(x.shape[0] > 2, np.ones(1), np.zeros(1)), 3).tolist() == [1]


def test_a_size_goes_to_the_graph_that_it_was_read_from(x):
    other = og.Graph().input("x", "float32[N]")
    assert ops.Range()(0, x.shape[0], 1).graph is x.graph
    assert ops.Range()(0, other.shape[0], 1).graph is other.graph


def test_an_expansion_or_another_thread_does_not_take_the_size_away(x, registry_scope):
    @og.register_op("Numbered")
    class Numbered(og.Primitive):
        def expand(self, g, x):
            return ops.Range()(0, x.shape[0], 1)

    size = x.shape[0]
    assert run(Numbered()(x), 2).tolist() == [0, 1]
    thread = threading.Thread(target=lambda: og.Graph().input("x", "float32[N]").shape)
    thread.start()
    thread.join()
    assert ops.Range()(0, size, 1).graph is x.graph


def test_a_size_of_no_graph_is_refused(x):
    with pytest.raises(og.GraphError, match=r"which graph the size M belongs to.*g\.apply"):
        ops.Range()(0, M, 1)


def test_a_list_may_hold_floats_of_sizes(x):
    assert run(x.graph.constant([x.shape[0], 0.5, 1 / x.shape[0]]), 4).tolist() == [4, 0.5, 0.25]
    assert run(ops.Resize()(x, None, [8 / x.shape[0]]), 4).shape == (8,)


def test_a_condition_joins_a_mask(x):
    assert [run((x.shape[0] > 1) & (x > 0), n).tolist() for n in (1, 2)] == [[False], [True, True]]


def test_a_float_is_no_index(x):
    with pytest.raises(og.GraphError, match="divide sizes with //"):
        x[: x.shape[0] / 2]


FLOATS = [
    lambda n: n**0.5,
    lambda n: 1 / n - n / 3,
    lambda n: n**-1 + 0.5 * n,
    lambda n: 10000.0 ** (2 / n),
    lambda n: abs(2.5 - n) // 2 + n % 1.5,
    lambda n: np.sqrt(n) * np.log2(n + 1),
    lambda n: np.maximum(n / 2, 3) + np.float64(2) / n,
]


@pytest.mark.parametrize("compute", FLOATS)
def test_a_float_of_sizes_is_what_python_gives(x, compute):
    real = compute(x.shape[0])
    assert real.is_weak == (type(compute(7)) is float)
    for n in (1, 7):
        assert run(x.graph.constant(real, "float64"), n) == pytest.approx(compute(n), rel=1e-14)
    assert run(ops.Mul()(x, real), 7) == pytest.approx([compute(7)] * 7)


@pytest.mark.parametrize(
    "compute",
    [
        lambda n: np.int64(3) * n - np.int32(1),
        lambda n: np.int64(20) // (n + 1),
        lambda n: np.maximum(n, 3) + np.minimum(4, n) + np.square(n),
        lambda n: np.prod((n, 2, n)) + np.prod(n) + np.max(n),
        lambda n: math.ceil(n / 3) + math.floor(7 / (n + 1)),
        lambda n: round(n) ** np.int64(2) + sum(divmod(n, 3)),
    ],
)
def test_whole_arithmetic_stays_a_size(compute):
    assert [Binding({"N": n}).size(compute(N)) for n in range(7)] == [compute(n) for n in range(7)]


@pytest.mark.parametrize("number", [2.5, 3.0, -0.5, math.inf, math.nan, np.float32(1.5)])
def test_a_size_compares_with_a_float(number):
    for compare in (np.less, np.less_equal, np.equal, np.not_equal, np.greater, lambda a, b: a >= b):
        for n in range(5):
            assert Binding({"N": n}).holds(compare(N, number)) == compare(n, number)
            assert Binding({"N": n}).holds(compare(number, N)) == compare(number, n)


@pytest.mark.parametrize("use", [lambda: math.sqrt(N), lambda: int(N / 2), lambda: N / 2 > 3, lambda: 2**N])
def test_python_gets_no_number_for_a_size(use):
    with pytest.raises(og.UndecidedError, match="the size N is symbolic"):
        use()


def test_an_oracle_answers_for_a_run():
    sizes = Binding({"N": 9})
    token = dims.oracle.set(lambda asked: sizes.size(asked) if isinstance(asked, dims.Expr) else sizes.holds(asked))
    try:
        assert (math.sqrt(N), int(N / 2), N / 2 > 4, 2**N, bool(N > 8), len(range(N))) == (3, 4, True, 512, True, 9)
    finally:
        dims.oracle.reset(token)


def test_inputs_go_by_name(x):
    assert ops.Clip()(np.array([1.0, 5.0]), high=2.0).tolist() == [1, 2]
    assert ops.Sub()(b=np.array(1), a=np.array(5)) == 4
    assert run(x.graph.apply("Slice", x=x, ends=[5], starts=[0], steps=[2]), 9).shape == (3,)
    assert run(x.graph.apply("Gather", x, indices=[0, 0], axis=0), 1).shape == (2,)
    assert run(x.graph.apply(ops.Sub(), b=x, a=3), 1).tolist() == [2]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda x: ops.Sub()(x, a=x), "got the input a twice"),
        (lambda x: ops.Sub(self=1), "has no attribute 'self'"),
        (lambda x: ops.Sub()(b=x), "but a is missing"),
        (lambda x: ops.Gather()(x, indexes=[0]), "did you mean 'indices'"),
        (lambda x: ops.Gather()(x, [0], axis=0), r"axis is an attribute, so write Gather\(axis=...\)"),
        (lambda x: ops.Gather(indices=[0]), "that is an input"),
        (lambda x: x.graph.apply("Gather", x, indexes=[0]), "did you mean 'indices'"),
        (lambda x: ops.Concat(axis=0)(x, others=[x]), r"it takes the inputs \(first, \*others\)"),
    ],
)
def test_a_wrong_name_is_explained(x, act, message):
    with pytest.raises(og.InferenceError, match=message):
        act(x)


def with_rule(rule, *types):
    op = og.register_op("Ruled")(type("Ruled", (og.Primitive,), {"infer_shape": rule}))
    g = og.Graph()
    op()(*(g.input(f"x{index}", type) for index, type in enumerate(types)))
    return [str(requirement.condition) for requirement in g.requirements]


@pytest.mark.parametrize(
    ("condition", "a", "b", "required"),
    [
        (lambda a, b: a == b, "[N, 3]", "[M, K]", ["M == N", "K == 3"]),
        (lambda a, b: a == b, "[2, 3]", "[M, 3]", ["M == 2"]),
        (lambda a, b: a[:-1] == b[1:], "[N, 3]", "[5, M]", ["M == N"]),
        (lambda a, b: (4,) + a[1:] == b, "[N, K]", "[M, K]", ["M == 4"]),  # noqa: RUF005
        (lambda a, b: a != b, "[N, 3]", "[M, 3]", ["M != N"]),
        (lambda a, b: a == b, "[N, 3]", "[N]", None),
        (lambda a, b: a == b, "[N, 3]", "[M, 4]", None),
    ],
)
def test_a_rule_compares_shapes(registry_scope, condition, a, b, required):
    def rule(self, ctx, a, b):
        ctx.require(condition(a.shape, b.shape), "the shapes must agree")
        return a.shape

    if required is None:
        with pytest.raises(og.InferenceError, match="the shapes must agree"):
            with_rule(rule, f"float32{a}", f"float32{b}")
    else:
        assert with_rule(rule, f"float32{a}", f"float32{b}") == required


def test_a_mistake_in_a_rule_points_to_its_line(registry_scope):
    def rule(self, ctx, a, b):
        ctx.require(list(a.shape) == list(b.shape))

    line = rule.__code__.co_firstlineno + 1
    with pytest.raises(og.UndecidedError, match=rf"test_size_operands.py:{line}, in rule: ctx.require\(list"):
        with_rule(rule, "float32[N]", "float32[M]")


def test_a_rule_that_divides_with_a_slash_is_told(registry_scope):
    with pytest.raises(og.InferenceError, match="divide sizes with //"):
        with_rule(lambda self, ctx, x: (x.shape[0] / 2,), "float32[N]")


def test_a_registered_operator_is_in_ops(registry_scope):
    with_rule(lambda self, ctx, x: x.shape, "float32[N]")
    assert ops.Ruled is og.registry.lookup("Ruled").inferer
