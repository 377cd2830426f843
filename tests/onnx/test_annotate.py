"""`annotate` changes a model's types, and nothing else."""

import numpy as np
import onnx
import onnx.parser
import pytest

import opgraph as og
from opgraph.onnx import annotate


def parse(text):
    return onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 18, "acme": 1]>' + text)


def shapes(values):
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        if value.type.tensor_type.HasField("shape")
        else None
        for value in values
    }


@pytest.fixture
def model():
    return parse("""
        g (float[N, ?] x) => (float[7] y) <float[9, 9] both, float[1] gone> {
            y = ReduceSum <keepdims = 0> (both, axes)
            axes = Constant <value = int64[1] {1}> ()
            both = Concat <axis = 0> (x, x)
        }""")


def test_stale_types_are_replaced_and_the_rest_is_untouched(model):
    before = model.SerializeToString()
    annotated = annotate(model)
    assert model.SerializeToString() == before
    assert annotated.graph.node == model.graph.node
    assert shapes(annotated.graph.input) == {"x": ["N", "x_1"]}
    assert shapes(annotated.graph.value_info) == {"axes": [1], "both": ["2*N", "x_1"]}
    assert shapes(annotated.graph.output) == {"y": ["2*N"]}
    assert annotate(annotated) == annotated


def test_the_options_of_load_reach_the_inputs(model):
    annotated = annotate(model, inputs={"x": "float32[B, 3]"}, dims={"B": 2})
    assert shapes([*annotated.graph.input, *annotated.graph.output]) == {"x": [2, 3], "y": [4]}


def test_odd_dim_names_are_kept():
    annotated = annotate(parse('g (float["batch size"] x) => (float y) { y = Relu (x) }'))
    assert shapes([*annotated.graph.input, *annotated.graph.output]) == {"x": ["batch size"], "y": ["batch size"]}


def test_a_broadcast_is_spelled_in_arithmetic():
    annotated = annotate(parse("g (float[A] a, float[B] b) => (float y) { y = Add (a, b) }"))
    assert shapes(annotated.graph.output) == {"y": ["max(A, B)*min(A, B, 1)"]}


def test_later_requirements_shorten_earlier_formulas():
    model = parse("g (float[N, K] a, float[3, 2] b) => (float y) { t = Relu (a)  y = MatMul (t, b) }")
    assert shapes(annotate(model).graph.value_info) == {"t": ["N", 3]}


def test_no_size_is_claimed_past_an_unknown_operator():
    annotated = annotate(parse("g (float[N] x) => (float[5] y) { t = acme.Mystery (x)  y = acme.Mystery (t) }"))
    assert not annotated.graph.value_info
    assert shapes(annotated.graph.output) == {"y": [0]}  # one dim, with neither a number nor a name
    assert not annotated.graph.output[0].type.tensor_type.shape.dim[0].HasField("dim_value")


def test_external_data_stays_external(tmp_path):
    model = parse("g (float[N, 1] x) => (float y) { y = Add (x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(500, "float32"), "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    annotated = annotate(tmp_path / "model.onnx")
    assert shapes(annotated.graph.output) == {"y": ["N", 500]}
    assert annotated.graph.initializer[0].external_data
    assert not annotated.graph.initializer[0].raw_data


def test_a_saved_graph_is_annotated_by_the_names_in_its_file(tmp_path):
    g = og.Graph()
    x = g.input("x", "float32[N]")
    g.output(x=og.ops.Concat(axis=0)(x, x))
    og.save(g, tmp_path / "model.onnx")
    assert shapes(annotate(tmp_path / "model.onnx").graph.output) == {"x_1": ["2*N"]}
