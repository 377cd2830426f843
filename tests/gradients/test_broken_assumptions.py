"""A gradient has its input's shape and the right value in a run that breaks an assumption. Worked by hand."""

import numpy as np
import pytest

import opgraph as og
from opgraph import ops


def reshaped():
    """A graph, and in it `r`, whose formula is [K, M]. At K = 0 the Reshape copies a size, so it is really [N, M]."""
    g = og.Graph()
    x, k = g.input("x", "float32[N, M]"), g.input("k", "float32[K]")
    return g, ops.Reshape()(x, [k.shape[0], x.shape[1]])


def gradients(g, wrt, tuned=True, **feeds):
    assert g.assumptions
    derived = og.grad(g, of="y", wrt=wrt)
    assert [derived[f"grad_{name}"].type for name in wrt] == [g[name].type for name in wrt]
    results = og.compile(derived, tuned=tuned).run({name: np.float32(x) for name, x in feeds.items()})
    return [results[f"grad_{name}"].tolist() for name in wrt]


@pytest.mark.parametrize("tuned", [True, False])
def test_a_broadcast_that_the_formulas_hide(tuned):
    g, r = reshaped()
    g.output(y=r * g.input("b", "float32[K + 1 - min(K, 1), M]"))
    x = [[1, 2], [3, 4]]
    assert gradients(g, ["x", "b"], tuned, x=x, k=[], b=[[5, 6]]) == [[[5, 6], [5, 6]], [[4, 6]]]
    assert gradients(g, ["x", "b"], tuned, x=x, k=[0, 0], b=[[5, 6], [7, 8]]) == [[[5, 6], [7, 8]], x]


def with_total(r):
    """Its formula is [K + 1, M]."""
    return ops.Concat(axis=0)(r, ops.ReduceSum()(r, [0]))


def in_a_branch(a, b):
    branch = og.Graph()
    branch.output(y=branch.input("a", "float32[...]") * branch.input("b", "float32[...]"))
    condition = ops.ReduceSum(keepdims=False)(b) > 0
    return a.graph.apply("If", condition, a, b, then_branch=branch, else_branch=branch, captured=2)[0]


def in_a_loop(a, b):
    body = og.Graph()
    _, more = body.input("i", "int64[]"), body.input("more", "bool[]")
    body.output(more=more, y=body.input("b", "float32[...]") * body.input("a", "float32[...]"))
    return a.graph.apply("Loop", 1, None, b, a, body=body, captured=1)[0]


def in_an_expansion(a, b):
    @og.register_op("Times")
    class Times(og.Primitive):
        def expand(self, g, a, b):
            return a * b

    return Times()(a, b)


@pytest.mark.parametrize("times", [ops.Mul(), in_a_branch, in_a_loop, in_an_expansion])
def test_sizes_that_are_equal_only_by_an_assumption(times):
    g, r = reshaped()
    g.output(y=times(with_total(r), g.input("b", "float32[K + 1, M]")))
    assert gradients(g, ["x", "b"], x=[[1, 2], [3, 4]], k=[], b=[[5, 6]]) == [[[10, 12], [10, 12]], [[8, 12]]]


def test_a_rule_that_reads_a_size_sees_the_real_one():
    @og.register_op("SumOfRows")
    class SumOfRows(og.Primitive):
        def expand(self, g, x):
            return ops.ReduceSum()(x, [0])

        def grad(self, g, dy, y, x):
            return ops.Tile()(dy, [x.shape[0], 1])

    g, r = reshaped()
    g.output(y=SumOfRows()(r))
    assert gradients(g, ["x"], x=[[1, 2], [3, 4]], k=[]) == [[[1, 1], [1, 1]]]


def test_values_that_a_loop_stacks_keep_their_rank_for_later_rules():
    ranks = []

    @og.register_op("Watched")
    class Watched(og.Primitive):
        def expand(self, g, x):
            return x

        def grad(self, g, dy, y, x):
            ranks.append(len(x.shape))
            return dy

    body, g = og.Graph(), og.Graph()
    i, more = body.input("i", "int64[]"), body.input("more", "bool[]")
    body.output(more=more, row=ops.Gather()(body.input("x", "float32[...]"), i))
    x = g.input("x", "float32[N, M]")
    g.output(y=Watched()(*g.apply("Loop", x.shape[0], None, x, body=body, captured=1)) * x)
    assert gradients(g, ["x"], x=[[1, 2]]) == [[[2, 4]]]
    assert gradients(g, ["x"], x=np.zeros((0, 2))) == [[]]
    assert ranks == [2, 2]
