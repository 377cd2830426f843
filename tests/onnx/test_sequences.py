"""Sequences that are read at constant positions load as plain tensors, and give what onnxruntime gives."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import opgraph as og
from opgraph.dims import Binding

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 last = {-1}, int32 narrow = {4},
    int64[2] sizes = {2, 4}, int32[3] narrow_sizes = {1, 0, 5}, bool yes = {1}>"""
FUNCTIONS = """
    <domain: "my", opset_import: ["": 21]> Chunk(x, n) => (s) { s = SplitToSequence(x, n) }
    <domain: "my", opset_import: ["": 21]> Item(s, i) => (y) { y = SequenceAt(s, i) }"""
HALF = "shape = Shape(x) n = Gather(shape, zero) up = Add(n, one) half = Div(up, two)"


def model(nodes):
    header = '<ir_version: 10, opset_import: ["": 21, "my": 1]> g (float[N, 6] x, int64 i) => (float[] y)'
    return onnx.parser.parse_model(f"{header} {CONSTANTS} {{ {nodes} }} {FUNCTIONS}")


def feeds(rows):
    return {"x": np.arange(rows * 6, dtype="float32").reshape(rows, 6), "i": np.array(0)}


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("s = SplitToSequence<axis=1>(x, sizes) y = SequenceAt(s, one)", "N, 4"),
        ("s = SplitToSequence<axis=1, keepdims=0>(x, narrow_sizes) y = SequenceAt(s, zero)", "N, 1"),
        ("s = SplitToSequence<axis=-1>(x, narrow) y = SequenceAt(s, last)", "N, 2"),
        ("s = SplitToSequence(x, two) y = SequenceAt(s, one)", "min(N - 2, 2)"),
        ("s = SplitToSequence(x, two) y = SequenceAt(s, last)", ", 6"),
        ("s = SplitToSequence(x) y = SequenceAt(s, last)", "[1, 6]"),
        ("s = SplitToSequence<keepdims=0>(x) y = SequenceAt(s, two)", "[6]"),
        ("s = SplitToSequence<keepdims=0>(x, one) y = SequenceAt(s, two)", "[6]"),
        (f"{HALF} s = SplitToSequence(x, half) y = SequenceAt(s, zero)", "(N + 1)//2, 6"),
        (f"{HALF} s = SplitToSequence(x, half) y = SequenceAt(s, one)", ", 6"),
        (f"{HALF} s = SplitToSequence(x, half) y = SequenceAt(s, last)", ", 6"),
        ("s = my.Chunk(x, two) a = my.Item(s, zero) b = my.Item(s, one) y = Concat<axis=0>(b, a)", "min(N, 4), 6"),
        ("t = Neg(x) s = SequenceConstruct(x, t) y = SequenceAt(s, last)", "N, 6"),
        ("t = Neg(x) s = SequenceConstruct(x, t) y = ConcatFromSequence<axis=0>(s)", "2*N, 6"),
        ("t = Neg(x) s = SequenceConstruct(x, t) y = ConcatFromSequence<axis=-1, new_axis=1>(s)", "N, 6, 2"),
        ("s = SplitToSequence<axis=1, keepdims=0>(x) y = ConcatFromSequence<axis=0, new_axis=1>(s)", "6, N"),
    ],
)
def test_static_uses_become_plain_nodes(nodes, shape, tmp_path):
    source = model(nodes)
    g = og.load(source)
    assert shape in str(g["y"].type)
    assert not any("Sequence" in node.op.op_name for node in g.draft.nodes)
    assert og.onnx.annotate(source).graph.node == source.graph.node
    og.save(g, tmp_path / "saved.onnx")
    session = onnxruntime.InferenceSession(source.SerializeToString())
    for rows in (3, 4, 7):
        [expected] = session.run(None, feeds(rows))
        assert Binding({"N": rows}).shape(g["y"].shape) == expected.shape
        for graph in (g, og.load(tmp_path / "saved.onnx")):
            np.testing.assert_array_equal(og.compile(graph).run(feeds(rows))["y"], expected, strict=True)


def test_a_position_must_be_in_range():
    with pytest.raises(og.InferenceError, match=r"SequenceAt.*position 2 .* length 2"):
        og.load(model("s = SplitToSequence<axis=1>(x, sizes) y = SequenceAt(s, two)"))
    g = og.load(model("s = SplitToSequence(x, two) y = SequenceAt(s, one)"))
    with pytest.raises(og.RequirementError, match="position 1"):
        og.compile(g).run(feeds(2))


@pytest.mark.parametrize(
    "nodes",
    [
        "s = SplitToSequence(x) y = SequenceAt(s, i)",
        "s = SplitToSequence(x, i) y = SequenceAt(s, zero)",
        "s = SplitToSequence(x) y = ConcatFromSequence<axis=0>(s)",
        "s = SequenceConstruct(x) a = SequenceAt(s, zero) t = SequenceInsert(s, a, zero) y = SequenceAt(t, zero)",
        """s = SplitToSequence(x) a = SequenceAt(s, zero)
            y = If(yes) <then_branch = p () => (float[] b) { b = SequenceAt(s, one) },
                         else_branch = q () => (float[] c) { c = Neg(a) }>""",
    ],
)
def test_other_uses_are_refused_by_name(nodes):
    g = og.load(model(nodes))
    assert g["y"].shape is None
    with pytest.raises(og.UnsupportedError, match="Sequence"):
        og.compile(g).run(feeds(3))
