"""Reading a graph's nodes, and cutting a part out of it."""

import attrs
import numpy as np
import pytest

import opgraph as og
from opgraph import ops


def run(g, **feeds):
    return og.compile(g, tuned=False).run(feeds)


def conditions(g):
    return [str(requirement.condition) for requirement in g.requirements]


@pytest.fixture
def g():
    g = og.Graph()
    x, bias = g.input("x", "float32[N, 1, H]"), g.input("bias", "float32[M]", default=np.ones(1, "float32"))
    g.require("N <= 8", "the batch is small")
    g.require("H <= 64")
    pooled = g.apply("MaxPoolND", x, kernel_shape=[2], strides=[2], name="pooled")
    scaled = g.apply("Mul", pooled, g.constant(3.0, name="three"), name="scaled")
    flat = g.apply("Reshape", scaled, [scaled.shape[0], -1], name="flat")
    g.output(y=flat, z=g.apply("Neg", bias, name="negated"))
    return g


def test_nodes_are_listed_in_order_and_cannot_be_changed(g):
    first, *_, last = g.nodes
    assert (first.name, first.op.op_name, first.op.strides) == ("pooled", "MaxPoolND", (2,))
    assert [value.name for value in first.inputs] == ["x"] and first.outputs[0].type == g["pooled"].type
    assert repr(last) == "negated = Neg()(bias)"
    assert g.nodes.index(last) == len(g.nodes) - 1
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        first.name = "other"
    with pytest.raises(AttributeError):
        g.nodes = ()
    g.apply("Clip", first.outputs[0], None, 1.0)
    assert g.nodes[-1].inputs[1] is None


def test_a_graph_holds_the_names_of_its_values(g):
    assert "x" in g and "y" in g and "three" in g and "nothing" not in g and 0 not in g
    assert {"x", "pooled", "y"} <= set(g)
    with pytest.raises(og.GraphError, match="by its name, not by 0"):
        g[0]


def test_outputs_alone_keep_the_inputs_that_they_need(g):
    before = str(g)
    part = g.extract(outputs=["scaled"])
    assert (list(part.inputs), [node.name for node in part.nodes]) == (["x"], ["pooled", "scaled"])
    assert sorted(conditions(part)) == sorted(conditions(g))
    assert run(part, x=np.arange(4, dtype="float32").reshape(1, 1, 4))["scaled"].tolist() == [[[3, 9]]]
    assert run(g.extract(outputs="z"))["z"].tolist() == [-1]  # the default came along
    assert str(g) == before


def test_an_intermediate_value_becomes_an_input(g):
    part = g.extract(inputs=["pooled"], outputs=["y"])  # though the Reshape's target was read from the shape of x
    assert str(part.inputs["pooled"].type) == "float32[N, 1, pooled_2]"
    assert run(part, pooled=np.ones((2, 1, 3), "float32"))["y"].tolist() == [[3] * 3] * 2
    for shape, broken in [((9, 1, 3), "N <= 8.*the batch is small"), ((2, 1, 33), "pooled_2 <= 32")]:
        with pytest.raises(og.RequirementError, match=broken):
            run(part, pooled=np.ones(shape, "float32"))


def test_a_constant_becomes_an_input(g):
    part = g.extract([g["pooled"], "three"], [g["scaled"]])
    assert run(part, pooled=np.ones((1, 1, 1), "float32"), three=np.float32(5))["scaled"].item() == 5


def test_what_a_node_outside_required_is_kept():
    g = og.Graph()
    a, b = g.input("a", "float32[A, K]"), g.input("b", "float32[L, B]")
    g.output(product=ops.MatMul()(a, b), p=ops.Neg()(a), q=ops.Neg()(b))
    assert conditions(g.extract(outputs=["p", "q"])) == ["K == L"]
    assert conditions(g.extract(outputs=["p"])) == []


def test_one_output_of_a_node_is_fed_and_another_computed():
    g = og.Graph()
    values, places = g.apply("Unique", g.input("x", "int64[N]"), name="unique")
    g.require(values.shape[0] >= 2)
    g.output(y=ops.Neg()(values), places=places)
    part = g.extract(["unique.0"], ["y"])
    assert (str(part["y"].type), conditions(part)[-1]) == ("int64[u0]", "u0 >= 2")
    results = run(g.extract(["x", "unique.0"]), x=np.array([4, 4, 7]), **{"unique.0": np.array([1, 2])})
    assert (results["y"].tolist(), results["places"].tolist()) == ([-1, -2], [0, 0, 1])


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["pooled"], None, r"cannot extract 'z' from the inputs \['pooled'\]: it needs 'bias' too"),
        (["poled"], ["y"], "did you mean 'pooled'"),
        (["x", "x"], ["y"], "'x' is listed twice as an input"),
        ([3], ["y"], "an input must be a value of the graph"),
    ],
)
def test_a_cut_that_cannot_be_made_is_refused(g, inputs, outputs, message):
    with pytest.raises(og.GraphError, match=message):
        g.extract(inputs, outputs)
