"""A file that says two things about one thing is refused by name, and never read as one of them."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import opgraph as og

HEAD = '<ir_version: 10, opset_import: ["": 21, "my": 1]> g '
PLAIN = "(float[1] x) => (float[] y) "
CALL = PLAIN + "{ y = my.F(x, x) }"
FUNCTION = ' <domain: "my", opset_import: ["": 21]> F'
IF = """(float[1] x, bool c) => (float[] y) {{
    y = If(c) <then_branch = a () => (float[] p) {}, else_branch = b () => (float[] q) {{ q = Neg(x) }}> }}"""


def parse(text):
    return onnx.parser.parse_model(text if text.startswith("<") else HEAD + text)


def run(model):
    return og.compile(og.load(model), tuned=False).run({"x": [1]})["y"].tolist()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PLAIN + "<float[1] w = {1}, float[1] w = {2}> { y = Add(x, w) }", "initializers named 'w'"),
        ("(float[1] x, int64[3] x) => (float[] y) { y = Neg(x) }", "inputs named 'x'"),
        (PLAIN + "{ y = LeakyRelu<alpha=0.1, alpha=0.2>(x) }", "LeakyRelu 'y' has two different attributes"),
        (PLAIN + "{ y = LeakyRelu<alpha: float = @slope>(x) }", "refers to 'slope', but is in no function"),
        (PLAIN + "{ y = Constant<value_int=1.5>() }", "cannot hold 1.5"),
        (PLAIN + "{ y = Constant<value_float=[1.0]>() }", "cannot hold"),
        (
            CALL + FUNCTION + "(a, b) => (c) { c = Neg(a) }" + FUNCTION + "(a, b) => (c) { c = Abs(a) }",
            "functions.*'F'",
        ),
        (CALL + FUNCTION + "(a, a) => (c) { c = Neg(a) }", "function 'F' has two different inputs named 'a'"),
        (CALL + FUNCTION + "<k: int = 1, k: int = 2>(a, b) => (c) { c = Neg(a) }", "attributes named 'k'"),
        (IF.format("<float[1] w = {1}, float[1] w = {2}> { p = Add(x, w) }"), "graph 'a' has two different init"),
        (IF.format("{ p = Neg(x) x = Constant<value_floats=[1.0]>() }"), "reads 'x' before it defines that name"),
        (
            PLAIN + "{ y = Scan<num_scan_inputs=2, body = b (float a, float a) => (float c) { c = Neg(a) }>(x, x) }",
            "graph 'b' has two different inputs named 'a'",
        ),
        (
            '(float[1,1,6] x) => (float[] y) { y = Conv<auto_pad="VALID", pads=[1, 1]>(x, x) }',
            "auto_pad is VALID, which means no padding",
        ),
        ('<ir_version: 10, opset_import: ["": 11, "ai.onnx": 13]> g ' + PLAIN + "{ y = Softmax(x) }", "opsets named"),
        ('<ir_version: 10, opset_import: ["my": 1]> g ' + PLAIN + "{ y = Softmax(x) }", "names no opset for those"),
        ('<ir_version: 10, opset_import: ["": 0]> g ' + PLAIN + "{ y = Softmax(x) }", "opset 0"),
        (
            '<ir_version: 7, opset_import: ["": 13]> g '
            + PLAIN
            + "<int64[1] a = {0}> { y = ReduceMax<axes=[0]>(x, a) }",
            "axes both as an attribute and as an input",
        ),
        ('<ir_version: 7, opset_import: ["": 10]> g ' + PLAIN + "{ y = Resize(x, x, x) }", "takes 2 inputs, not 3"),
    ],
    ids=lambda value: value if "=>" not in value else "",
)
def test_two_readings_are_refused(text, cause):
    with pytest.raises(og.ModelError, match=cause):
        og.load(parse(text))


def test_an_exact_copy_is_harmless():
    graph = "(float[1] x, float[1] x) => (float[] y) <float[1] w = {2}, float[1] w = {2}>"
    assert run(parse('<ir_version: 10, opset_import: ["": 21, "": 21]> g ' + graph + "{ y = Add(x, w) }")) == [3]


def test_an_attribute_in_the_field_of_another_kind():
    model = parse(PLAIN + "{ y = Softmax<axis=0>(x) }")
    model.graph.node[0].attribute[0].CopyFrom(onnx.AttributeProto(name="axis", type="INT", ints=[-1]))
    with pytest.raises(og.ModelError, match=r"'axis'.*declared int, but holds ints"):
        og.load(model)


def external(**entries):
    pairs = [onnx.StringStringEntryProto(key=key.rstrip("_"), value=value) for key, value in entries.items()]
    return {"data_location": "EXTERNAL", "external_data": pairs}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"raw_data": bytes(4), "float_data": [1]}, "stored in two places"),
        ({"raw_data": bytes(4), **external(location="w.bin")}, "stored in two places"),
        ({"float_data": [1], **external(location="w.bin")}, "stored in two places"),
        (external(location="w.bin", offset="0", offset_="4"), "two different external entries named 'offset'"),
        (external(location="w.bin", length="8"), "needs 4 bytes, but its external data is 8 bytes"),
        ({"data_type": onnx.TensorProto.FLOAT16, "int32_data": [2**16]}, "more than 16 bits"),
    ],
)
def test_a_tensor_with_two_values(fields, cause, tmp_path):
    model = parse(PLAIN + "{ y = Neg(w) }")
    model.graph.initializer.add(**{"name": "w", "dims": [1], "data_type": onnx.TensorProto.FLOAT} | fields)
    (tmp_path / "w.bin").write_bytes(bytes(8))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(og.ModelError, match=f"'w'.*{cause}"):
        og.load(tmp_path / "m.onnx")


def test_any_byte_but_zero_is_true():
    model = parse(PLAIN + "{ y = Identity(w) }")
    model.graph.initializer.add(name="w", dims=[3], data_type=onnx.TensorProto.BOOL, raw_data=b"\x00\x02\xff")
    assert og.load(model)["w"].tensor.data.tobytes() == b"\x00\x01\x01"


@pytest.mark.parametrize(
    ("values", "indices", "cause"),
    [([1, 2], [0, 0], "repeated"), ([1], [-1], "negative"), ([1], [0, 1], "1 values have the indices")],
)
def test_sparse_indices_that_do_not_name_one_place_each(values, indices, cause):
    model = parse(PLAIN + "{ y = Neg(w) }")
    parts = numpy_helper.from_array(np.float32(values), "w"), numpy_helper.from_array(np.int64(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3]))
    with pytest.raises(og.ModelError, match=cause):
        og.load(model)


def test_notes_that_are_there_twice(tmp_path):
    og.save(og.load(parse(PLAIN + "{ y = Neg(x) }")), tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    model.metadata_props.add(key="ai.opgraph", value='{"version": 1, "outputs": {"y": "z"}}')
    with pytest.raises(og.ModelError, match="two different metadata entries"):
        og.load(model)
