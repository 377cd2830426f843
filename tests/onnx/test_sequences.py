"""Splits, and lists that are appended to, load as plain tensors, and give what onnxruntime gives."""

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
EMPTY = f"{HALF} s = SequenceEmpty<dtype=1>()"
SEED = f"{HALF} head = Gather(x, zero) s = SequenceConstruct(head) rest = Sub(n, one)"
APPEND = "after = SequenceInsert(before, r)"
ROW = f"r = Gather(x, t) {APPEND}"
RUNNING_SUM = f"u = Add(t, one) v = Gather(x, u) w = SequenceAt(before, last) r = Add(v, w) {APPEND}"
TWO_ROWS = "r = Gather(x, t) q = Neg(r) longer = SequenceInsert(before, r) after = SequenceInsert(longer, q)"
INNER_LOOP = """after = Loop(two, yes, before)
    <body = c (int64 j, bool c0, seq(float[]) s0) => (bool c1, seq(float[]) s1)
    { c1 = Identity(c0) row = Sub(t, j) r = Gather(x, row) s1 = SequenceInsert(s0, r) }>"""
STACK = "y = ConcatFromSequence<axis=0, new_axis=1>(out)"


def model(nodes):
    header = '<ir_version: 10, opset_import: ["": 21, "my": 1]> g (float[N, 6] x, int64 i) => (float[] y)'
    return onnx.parser.parse_model(f"{header} {CONSTANTS} {{ {nodes} }} {FUNCTIONS}")


def loop(body, count="n", first="s", last="out"):
    """A Loop whose body makes the list `after` from `before`, in iteration `t`."""
    inputs, outputs = "(int64 t, bool go, seq(float[]) before)", "(bool on, seq(float[]) after)"
    return f"{last} = Loop({count}, yes, {first}) <body = b {inputs} => {outputs} {{ on = Identity(go) {body} }}>"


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
        ("s = SplitToSequence(x, two) y = ConcatFromSequence<axis=0>(s)", "N, 6"),
        ("s = SplitToSequence<keepdims=0>(x) y = SequenceAt(s, i)", "[6]"),
        ("t = Neg(x) s = SequenceConstruct(t) u = SequenceInsert(s, x) y = SequenceAt(u, i)", "N, 6"),
        (
            """s = SplitToSequence(x) y = If(yes) <then_branch = p () => (float[] b) { b = SequenceAt(s, one) },
                else_branch = q () => (float[] c) { c = Neg(x) }>""",
            "[1, 6]",
        ),
        (f"{EMPTY} {loop(ROW)} {STACK}", "[N, 6]"),
        (f"{EMPTY} {loop(ROW)} y = ConcatFromSequence<axis=-1, new_axis=1>(out)", "[6, N]"),
        (f"{EMPTY} {loop(ROW)} y = ConcatFromSequence<axis=0>(out)", "[6*N]"),
        (f"{EMPTY} {loop(ROW)} y = SequenceAt(out, last)", "[6]"),
        (f"{EMPTY} {loop(ROW)} k = SequenceLength(out) y = Cast<to=1>(k)", "[]"),
        (f"{EMPTY} {loop(ROW, last='a')} {loop(ROW, 'two', 'a')} {STACK}", "[N + 2, 6]"),
        (f"{EMPTY} {loop(TWO_ROWS)} {STACK}", "[2*N, 6]"),
        (f"{EMPTY} {loop(INNER_LOOP)} {STACK}", "[2*N, 6]"),
        (f"{SEED} {loop(RUNNING_SUM, 'rest')} {STACK}", "[N, 6]"),
        (f"{SEED} {loop(ROW, last='a')} out = SequenceInsert(a, head) {STACK}", "[N + 2, 6]"),
        (
            f"""{EMPTY} parts = SplitToSequence(x, two) k = SequenceLength(parts)
            {loop(f"p = SequenceAt(parts, t) r = Neg(p) {APPEND}", "k")} y = ConcatFromSequence<axis=0>(out)""",
            ", 6]",
        ),
    ],
)
def test_sequences_become_plain_nodes(nodes, shape, tmp_path):
    source = model(nodes)
    g = og.load(source)
    assert shape in str(g["y"].type)
    assert not any("Sequence" in node.op.op_name for node in g.draft.nodes)
    assert og.onnx.annotate(source).graph.node == source.graph.node
    og.save(g, tmp_path / "saved.onnx")
    session = onnxruntime.InferenceSession(source.SerializeToString())
    for rows in (3, 4, 7):
        [expected] = session.run(None, feeds(rows))
        known = Binding({"N": rows})
        assert all(known.size(a) == b for a, b in zip(g["y"].shape, expected.shape, strict=True) if known.covers(a))
        for graph in (g, og.load(tmp_path / "saved.onnx")):
            np.testing.assert_array_equal(og.compile(graph).run(feeds(rows))["y"], expected, strict=True)


def test_a_list_keeps_its_first_items_through_a_loop_with_no_iteration():
    g = og.load(model(f"{SEED} {loop(RUNNING_SUM, 'rest')} {STACK}"))
    np.testing.assert_array_equal(og.compile(g).run(feeds(1))["y"], feeds(1)["x"], strict=True)


def test_a_list_that_a_loop_carries_has_a_gradient():
    g = og.load(model(f"{SEED} {loop(RUNNING_SUM, 'rest')} {STACK.replace('y =', 'z =')} y = ReduceSum<keepdims=0>(z)"))
    [dx] = list(og.compile(og.grad(g, of="y", wrt=["x"])).run(feeds(3)).values())[-1:]
    np.testing.assert_array_equal(dx, np.repeat([[3], [2], [1]], 6, axis=1))


def test_a_position_in_a_branch_must_be_in_range():
    branches = """then_branch = p () => (float[] b) { b = SequenceAt(s, two) },
        else_branch = q () => (float[] c) { c = Neg(x) }"""
    with pytest.raises(og.OpGraphError):
        og.compile(og.load(model(f"s = SplitToSequence(x) y = If(yes) <{branches}>"))).run(feeds(2))


def test_a_position_must_be_in_range():
    with pytest.raises(og.InferenceError, match=r"SequenceAt.*position 2 .* length 2"):
        og.load(model("s = SplitToSequence<axis=1>(x, sizes) y = SequenceAt(s, two)"))
    g = og.load(model("s = SplitToSequence(x, two) y = SequenceAt(s, one)"))
    with pytest.raises(og.RequirementError, match="position 1"):
        og.compile(g).run(feeds(2))


@pytest.mark.parametrize(
    "nodes",
    [
        "s = SplitToSequence<axis=1>(x, sizes) y = SequenceAt(s, i)",
        "s = SplitToSequence(x, i) y = SequenceAt(s, zero)",
        "s = SplitToSequence(x) y = ConcatFromSequence<axis=1>(s)",
        "s = SequenceConstruct(x) a = SequenceAt(s, zero) t = SequenceInsert(s, a, zero) y = SequenceAt(t, zero)",
        f"{EMPTY} {loop('r = Gather(x, t) after = SequenceInsert(before, r, zero)')} {STACK}",
        f"{SEED} {loop('r = SequenceAt(before, t) after = SequenceInsert(before, r)')} {STACK}",
        f"{SEED} {loop('after = SequenceConstruct(x)')} {STACK}",
    ],
)
def test_other_uses_are_refused_by_name(nodes):
    g = og.load(model(nodes))
    assert g["y"].shape is None
    with pytest.raises(og.UnsupportedError, match="Sequence"):
        og.compile(g).run(feeds(3))
