"""Nodes share a fresh size only when it must be the same."""

import numpy as np
import pytest

import opgraph as og
from opgraph import dims

MASK = np.array([True, False, True])


def length(value):
    return value.shape[-1]


@pytest.mark.parametrize("kept", [("first", "second"), ("first",), ("second",)])
def test_one_mask_gives_one_size_whichever_node_is_kept(kept):
    g = og.Graph()
    mask = g.input("mask", "bool", ("N",))
    first, second = g.apply("NonZero", mask), g.apply("NonZero", g.apply("Expand", mask, g.apply("Shape", mask)))
    assert dims.same(length(first), length(second))
    doubled = {"first": g.apply("Tile", first, [1, 2]), "second": g.apply("Tile", second, [1, 2])}
    g.output(**{name: doubled[name] for name in kept})
    exe = og.compile(g)
    for feed, expected in ((MASK, [[0, 2, 0, 2]]), (~MASK, [[1, 1]])):
        assert [y.tolist() for y in exe.run({"mask": feed}).values()] == [expected] * len(kept)


def test_constants_count_by_value():
    g = og.Graph()
    limit = g.input("limit", "int64", ())
    a, b, other = (g.apply("Range", 0, limit, step) for step in (1, 1, 2))
    assert dims.same(length(a), length(b))
    assert not dims.same(length(a), length(other))


def test_other_values_and_attributes_give_other_sizes():
    g = og.Graph()
    x, mask = g.input("x", "float32", ("N", "C")), g.input("mask", "bool", ("K",))
    sources = [x, g.apply("Cast", x, to="int32"), g.apply("Expand", x, [2, 1, 1]), g.apply("Trilu", x)]
    sizes = [length(g.apply("NonZero", source)) for source in sources]
    sizes += [g.apply("Compress", x, mask, axis=axis).shape[axis] for axis in (0, 1)]
    assert len(set(map(str, sizes))) == len(sizes)


def test_a_subgraph_may_be_random():
    branch = og.Graph()
    noise = branch.apply("RandomUniform", shape=[64])
    branch.output(y=branch.apply("NonZero", branch.apply("Greater", noise, 0.5)))
    g = og.Graph()
    flag, choose = g.input("flag", "bool", ()), og.ops.If(then_branch=branch, else_branch=branch)
    assert not dims.same(length(choose(flag)[0]), length(choose(flag)[0]))
