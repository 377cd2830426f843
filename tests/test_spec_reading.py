"""A spec means what was typed, and a slip in one gets a message."""

import math

import numpy as np
import pytest

import opgraph as og
from opgraph.dims import Binding
from opgraph.errors import GraphError, SpecError
from opgraph.testing.spec_file import read_cases, read_tensor
from opgraph.testing.spec_runner import run_and_list_gaps, run_case


def case(op, inputs, outputs, **more):
    return read_cases(None, {"op": op, "case": [{"name": "c", "inputs": inputs, "outputs": outputs, **more}]})[0]


def run(*parts, **more):
    run_case(case(*parts, **more), ["cpu"])


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("float32[4] = [NaN, NAN, -Inf, +Infinity]", [math.nan, math.nan, -math.inf, math.inf]),
        ("bool[4] = [TRUE, False, true, 0]", [True, False, True, False]),
        ("int64[2, 1, 2] = [[1, 2], [3, 4]]", [[[1, 2]], [[3, 4]]]),
        ("int64[2, 2,] = [1,2,\n3,400,]", [[1, 2], [3, 400]]),
        ("int64[2, 0] = [[], []]", [[], []]),
    ],
)
def test_values(text, values):
    np.testing.assert_array_equal(read_tensor(text).array(), values)


def test_a_range_may_have_floats_and_formulas_for_ends():
    assert read_tensor("float32[N] in -1e-3..0.5").bounds(Binding()) == (-0.001, 0.5)
    assert read_tensor("float32[N] in .5 .. min(N, 9) = [1]").bounds(Binding({"N": 4})) == (0.5, 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("float32[2, 3] = [[1, 2], [3, 4], [5, 6]]", r"nested as \[3, 2\]"),
        ("float32[4] = [[1, 2], [3, 4]]", r"nested as \[2, 2\]"),
        ("float32[?, 3] = [[1, 2], [3, 4], [5, 6]]", r"nested as \[3, 2\]"),
        ("float32[2, 2] = [[1, 2, 3], [4]]", "differ in length"),
        ("float32[10,000]", "write 10000"),
        ("int64[2] = [1,000]", "write 1000"),
        ("float32[1] = [2*Inf]", "cannot be part of a formula"),
        ("float32[2] = [1 2]", "write values as in"),
        ("float32[2] = ", "write values as in"),
        ("float32[N] in [0, 1]", "write a range as in"),
        ("float32[N] in 0...5", "write a range as in"),
        ("float32[N] in 0,5..1,5", "cannot read"),
        ("float32[N] in 2..1", "past its end"),
        ("float32[N] in 0..inf", "finite"),
        ("float16[N] in 0..1e6", "finite in float16"),
        ("int64[N] in 0..0.5", "whole numbers"),
        ("uint8[N] in -1..5", "does not reach -1"),
        ("float32[N] [1, 2]", "may be followed by"),
        ("float32[?K]", "only an output"),
        ("float[N]", "did you mean 'float32'"),
        ("double[N]", "did you mean 'float64'"),
    ],
)
def test_a_slip_in_a_tensor(text, message):
    with pytest.raises(og.OpGraphError, match=message):
        read_tensor(text)


def test_a_graphs_input_is_typed_as_a_specs_is():
    assert str(og.Graph().input("x", "float32[N, 3,]").type) == "float32[N, 3]"
    assert og.Graph().input("x", "float32[None, 3]").type.shape[1:] == (3,)
    with pytest.raises(GraphError, match="comma"):
        og.Graph().input("x", "float32[10,000]")


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "more", "message"),
    [
        ("IsNaN", ["float32[2] = [1, NaN]"], ["bool[2] = [false, false]"], {}, "True instead of False"),
        ("IsNaN", ["float32[2] = [1, NA]"], ["bool[2] = [false, false]"], {}, "neither a size"),
        ("Not", ["bool[1] = [T]"], ["bool[1] = [false]"], {}, "neither a size"),
        ("Relu", ["float32[1] = [1]"], ["float32[1] = [M]"], {}, "M is no size of an input"),
        ("Relu", ["float32[N] = [1, 2]"], ["float32[2]"], {}, "sizes must be numbers"),
        ("Relu", ["float32[...] = [1, 2]"], ["float32[2]"], {}, "sizes must be numbers"),
        ("Relu", ["float32[N] in 0..8//N"], ["float32[N]"], {}, "divides by 0"),
        ("Relu", ["float32[100000, 100000]"], ["float32[100000, 100000]"], {}, "too large to run"),
        ("Relu", ["float32[N]"], ["float32[N] in 0..0.5"], {}, "but it holds"),
        ("Abs", ["int64[2] = [1, -3]"], ["int64[2] in 0..3"], {}, "but it holds 3"),
        ("NonZero", ["bool[3, 1] = [1, 1, 1]"], ["int64[2, K]"], {}, r"written \?K"),
        (
            "ConstantOfShape",
            ["int64[1] = [1]"],
            ["float32[1]"],
            {"attrs": {"value": {"tensor": "float32[1]"}}},
            "needs",
        ),
    ],
)
def test_a_false_or_malformed_case_fails(op, inputs, outputs, more, message):
    with pytest.raises(SpecError, match=message):
        run(op, inputs, outputs, **more)


def test_true_cases_pass():
    run("Size", ["float32[N, 0] = []"], ["int64[] = 0"])
    run("Relu", ["float32[2] = [-Inf, NaN]"], ["float32[2] = [0, nan]"])
    run("Sigmoid", ["float32[N]"], ["float32[N] in 0.1..0.9"])


def test_nesting_is_held_against_an_unknown_shape():
    @og.register_op("Column")
    class Column(og.Primitive):
        def infer_shape(self, ctx, x):
            return ctx.fresh_size(), ctx.fresh_size()

    og.register_kernel("Column")(lambda xp, op, x: x.reshape(-1, 1))
    run("Column", ["int64[2] = [1, 2]"], ["int64[?, ?] = [[1], [2]]"])
    with pytest.raises(SpecError, match=r"int64\[2, 1\] instead of int64\[1, 2\]"):
        run("Column", ["int64[2] = [1, 2]"], ["int64[?, ?] = [[1, 2]]"])


@pytest.mark.parametrize("shared", [True, False])
def test_outputs_may_share_an_unknown(shared):
    @og.register_op("Pair")
    class Pair(og.Primitive):
        outputs = ("a", "b")

        def infer_shape(self, ctx, x):
            count = ctx.fresh_size()
            return (count,), (count if shared else ctx.fresh_size(),)

        def infer_type(self, ctx, x):
            return x.dtype, x.dtype

    same, different = ["float32[?K]", "float32[?K]"], ["float32[?K]", "float32[?M]"]
    run("Pair", ["float32[N]"], same if shared else different)
    with pytest.raises(SpecError, match=r"\?K .*, but the rule gives"):
        run("Pair", ["float32[N]"], different if shared else same)


def test_values_that_no_kernel_can_give_are_reported():
    @og.register_op("RuleOnly")
    class RuleOnly(og.Primitive):
        def infer_shape(self, ctx, x):
            return x.shape

    assert run_and_list_gaps(case("RuleOnly", ["int64[N]"], ["int64[N]"])) == []
    assert run_and_list_gaps(case("RuleOnly", ["int64[] = 1"], ["int64[] = 2"])) == [
        "RuleOnly's results: it has no kernel"
    ]


def test_a_cases_controls_go_over_the_files():
    table = {"inputs": ["float32[N]"], "outputs": ["float32[N]"]}
    cases = read_cases(None, {"op": "Relu", "tolerance": 0.5, "case": [table, table | {"tolerance": 0.25}]})
    assert [case.controls.tolerance for case in cases] == [0.5, 0.25]
