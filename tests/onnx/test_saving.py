"""`save`: what comes back, what other readers see, and what is refused."""

import json
import os
import pathlib
from typing import Any

import numpy as np
import onnx
import onnx.parser
import pytest
from saved_graphs import describe, run_in_onnxruntime

import opgraph as og
from opgraph import dtypes, ops
from opgraph.onnx import saving

STORED = pathlib.Path(__file__).parents[1] / "data" / "saved_format_1.onnx"


@pytest.fixture
def path(tmp_path):
    with og.registry.scope():
        yield tmp_path / "model.onnx"


def round_trip(g, path, **options):
    og.save(g, path, **options)
    loaded = og.load(path)
    assert describe(loaded) == describe(g)
    return loaded


def one_node(op, *inputs, **attributes):
    g = og.Graph()
    operands = [g.input(f"x{i}", x) if isinstance(x, str) else x for i, x in enumerate(inputs)]
    g.output(y=g.apply(op, *operands, name="node", **attributes))
    return g


def assert_onnxruntime_agrees(g, path, **feeds):
    onnx.checker.check_model(path, full_check=True)
    for theirs, ours in zip(run_in_onnxruntime(path, feeds), og.compile(g).run(feeds).values(), strict=True):
        np.testing.assert_allclose(theirs, ours, rtol=1e-6, strict=True)


def notes_of(model):
    return next(entry for entry in model.metadata_props if entry.key == "ai.opgraph")


class TestNames:
    def test_outputs_under_every_kind_of_name(self, path):
        g = og.Graph()
        x = g.input("x", "float32[N]")
        a, b = g.apply("Neg", x, name="a"), g.apply("Abs", x, name="b")
        g.constant([1, 2], name="unread")
        g.output(first=a, second=a, a=b, x=a + b, through=x, k=g.constant([3.0]))
        round_trip(g, path)
        assert [y.name for y in onnx.load(path).graph.output] == ["first", "second", "a", "x_1", "through", "k"]
        assert_onnxruntime_agrees(g, path, x=np.array([1, -2], "float32"))

    def test_an_input_that_is_an_output(self, path):
        g = og.Graph()
        g.output(g.input("a b/c:0 é", "int8[2]"))
        round_trip(g, path)

    def test_formulas_unknown_ranks_and_defaults(self, path):
        g = og.Graph()
        g.input("area", "bool[A*B, (C + 1)//2, ?]")
        w = g.input("w", "float32[2, 2]", default=np.eye(2, dtype="float32"))
        shape = g.input("shape", "int64[...]", default=np.array([4]))
        g.output(y=ops.Reshape()(w, shape))
        round_trip(g, path)

    def test_saving_what_was_loaded_gives_the_same_bytes(self, path):
        og.save(stored_graph(), path)
        first = path.read_bytes()
        og.save(og.load(path), path)
        assert path.read_bytes() == first


class TestRequirements:
    def build(self):
        g = og.Graph()
        x = g.input("x", "float32[H, 2*W]")
        g.require("W >= 2 or H == 0", "it is wide")
        early = ops.Slice()(x, [0], [8])
        g.require("H <= 8", "it is short")
        found = ops.NonZero()(ops.Slice()(x, [0], [8]))
        g.require(found.shape[1] <= 3)
        g.output(early=early, found=found)
        return g

    def test_each_comes_back_where_it_was_stated(self, path):
        loaded = round_trip(self.build(), path)
        assert str(loaded["early"].shape[0]) == "min(H, 8)"
        with pytest.raises(og.RequirementError, match="it is short"):
            og.compile(loaded).run({"x": np.zeros((9, 4), "float32")})

    def test_they_follow_the_options_of_load(self, path):
        og.save(self.build(), path)
        loaded = og.load(path, dims={"H": "rows", "W": 3})
        assert [str(r.condition) for r in loaded.requirements] == ["rows <= 8", "u0 <= 3"]
        with pytest.raises(og.GraphError, match="H <= 8, as the saved model does"):
            og.load(path, inputs={"x": "float32[9, 2*W]"}, dims={"W": 2})


def register_holder(name="Holder"):
    @og.register_op(name)
    class Holder(og.Primitive):
        value: Any = 7

        def infer_shape(self, ctx, x, other=None, last=None):
            return x.shape


class TestOtherDomains:
    @pytest.mark.parametrize(
        "value",
        [
            *(None, True, 1, 2**70, 0.1, -0.0, 1e300, float("nan"), "é", "\ud800", b"\xff", (), ((), (1, (2.5, None)))),
            *((1, 2), (True, 2), (1, 2.0), (0.1, 0.5), ("a", ""), {"k": [1]}, dtypes.BFLOAT16, np.float16(1.5)),
            *(np.eye(2), np.zeros((0, 3), "int8"), np.array(1.5, dtypes.BFLOAT16), (np.arange(2), dtypes.BOOL)),
        ],
        ids=ascii,
    )
    def test_every_kind_of_attribute(self, value, path):
        register_holder()
        round_trip(one_node("Holder", "float32[N]", None, "bool[]", value=value), path)
        onnx.checker.check_model(path)

    @pytest.mark.parametrize("value", [len, (1, object()), np.array([1j]), og.Graph()])
    def test_an_attribute_that_cannot_be_stored_is_refused(self, value, path):
        register_holder()
        with pytest.raises(og.UnsupportedError, match="Holder 'node' cannot be saved: in value"):
            og.save(one_node("Holder", "float32[N]", value=value), path)
        assert not list(path.parent.iterdir())

    @pytest.mark.parametrize(
        ("op", "attributes", "domain", "op_type"),
        [
            ("acme::Holder", {}, "acme", "Holder"),
            ("MaxPool", {"kernel_size": 2}, "ai.opgraph", "MaxPool"),
            ("MaxPoolND", {"kernel_shape": [2, 2]}, "", "MaxPool"),
        ],
    )
    def test_domains(self, op, attributes, domain, op_type, path):
        register_holder("acme::Holder")
        round_trip(one_node(op, "float32[N, C, H, W]", **attributes), path)
        model = onnx.load(path)
        assert (model.graph.node[0].domain, model.graph.node[0].op_type) == (domain, op_type)
        assert {entry.domain: entry.version for entry in model.opset_import} == {domain: 1, "": 18}

    def test_an_attribute_that_another_tool_changed_wins(self, path):
        og.save(one_node("LeakyRelu", "float64[N]", alpha=0.1), path)
        assert og.load(path).draft.nodes[0].op.alpha == 0.1
        model = onnx.load(path)
        model.graph.node[0].attribute[0].f = 0.5
        assert og.load(model).draft.nodes[0].op.alpha == 0.5

    def test_unknown_operators_are_written_as_they_came(self, path):
        model = onnx.parser.parse_model("""
            <ir_version: 8, opset_import: ["": 15, "acme": 3]>
            g (float[N] x) => (float[N] y) {
                [a] t = acme.Mystery <k = [1, 2], s = "s"> (x, , x)
                [b] u = Optional (t)
                [c] y = OptionalGetElement (u)
            }""")
        og.save(og.load(model), path)
        written = onnx.load(path)
        assert [onnx.printer.to_text(n) for n in written.graph.node] == list(
            map(onnx.printer.to_text, model.graph.node)
        )
        assert {entry.domain: entry.version for entry in written.opset_import} == {"": 17, "acme": 3}
        with pytest.raises(og.UnsupportedError, match="OptionalGetElement 'c' cannot be saved at opset 18"):
            og.save(og.load(model), path, opset=18)


class TestOpsets:
    @pytest.mark.parametrize(
        ("op", "dtype", "opset"), [("Relu", "float32", 18), ("Gelu", "float32", 20), ("Sin", "bfloat16", 22)]
    )
    def test_the_default_is_the_lowest_that_holds_every_node(self, op, dtype, opset, path):
        round_trip(one_node(op, f"{dtype}[N]"), path)
        assert onnx.load(path).opset_import[0].version == opset

    def test_a_newer_attribute_at_its_default_needs_no_newer_opset(self, path):
        round_trip(one_node("Range", 0, "int64[]", 1), path)
        assert onnx.load(path).opset_import[0].version == 18

    @pytest.mark.parametrize("op", ["Log1p", "Expm1"])
    def test_an_operator_too_new_for_onnxruntime_brings_its_formula(self, op, path):
        g = one_node(op, "float32[N]")
        round_trip(g, path)
        assert_onnxruntime_agrees(g, path, x0=np.array([-1, -0.3, 0, 1e-10, 1e-6, 2, 200, np.inf], "float32"))

    @pytest.mark.parametrize(
        ("op", "inputs", "attributes"),
        [
            ("ReduceSum", [[-1]], {}),
            ("Unsqueeze", [[-1, 0]], {}),
            ("Slice", [[1], [3], [-1]], {}),
            ("Clip", [None, 2.5], {}),
            ("Pad", [[1, 2], 1.5, [-1]], {}),
            ("Softmax", [], {}),
            ("Reshape", [[3, -1]], {"allowzero": 1}),
            ("LayerNormalization", [[1.0, 2.0, 4.0], [3.0, 3.0, 3.0]], {}),
            ("Shape", [], {"start": -1}),
        ],
    )
    def test_conversions_to_an_old_opset(self, op, inputs, attributes, path):
        g = one_node(op, "float32[N, 3]", *inputs, **attributes)
        og.save(g, path, opset=9)
        assert_onnxruntime_agrees(g, path, x0=np.arange(6, dtype="float32").reshape(2, 3))

    @pytest.mark.parametrize(
        ("op", "inputs", "attributes", "why"),
        [
            ("ReduceSum", ["int64[1]"], {}, "axes must be a constant"),
            ("Reshape", ["int64[2]"], {"allowzero": 1}, "it has no attribute allowzero"),
            ("Hardmax", [], {"axis": 0}, "axis must be the last"),
            ("Trilu", [], {}, "it has no such operator"),
            ("Pad", [[1, 1, 1, 1]], {"mode": "wrap"}, "mode cannot be 'wrap'"),
        ],
    )
    def test_refusals(self, op, inputs, attributes, why, path):
        with pytest.raises(og.UnsupportedError, match=f"{op} 'node' cannot be saved at opset 12: {why}"):
            og.save(one_node(op, "float32[N, 3]", *inputs, **attributes), path, opset=12)

    @pytest.mark.parametrize("opset", [6, 30, "18", 18.0])
    def test_an_opset_out_of_range(self, opset, path):
        with pytest.raises(og.ModelError, match="opset must be an int from 7 to 29"):
            og.save(one_node("Relu", "float32[N]"), path, opset=opset)


def stored_graph():
    """The graph of the stored file, and a sample of everything that the format holds."""
    then, otherwise = og.Graph(), og.Graph()
    then.output(x=then.input("x", "float32[K]") * then.input("step", "float32[]"))
    otherwise.output(otherwise.input("x", "float32[K]"))
    otherwise.input("step", "float32[]")
    otherwise.require("K <= 100", "a short row")

    body = og.Graph()
    i, more = body.input("i", "int64[1]"), body.input("more", "bool[]")
    x, step = body.input("x", "float32[K]"), body.input("step", "float32[]")
    (x,) = ops.If(then_branch=then, else_branch=otherwise, captured=2)(ops.Less()(i, 2), x, step)
    body.output(more=more, x=x, again=x)

    g = og.Graph()
    x, step = g.input("x", "float32[2*N]"), g.input("step", "float32[]", default=np.float32(2))
    g.require("N >= 1", "it is not empty")
    last, history = g.apply(ops.Loop(body=body, captured=1), 3, True, ops.LeakyRelu(alpha=0.1)(x), step)
    g.output(last=last, same=last, x=history)
    return g


class TestSubgraphs:
    def test_they_come_back_whole_and_onnxruntime_runs_them(self, path):
        g = stored_graph()
        round_trip(g, path)
        assert_onnxruntime_agrees(g, path, x=np.array([1, -10], "float32"))

    def test_they_load_without_their_notes(self, path):
        og.save(stored_graph(), path, opset=11)
        model = onnx.load(path)
        model.ClearField("metadata_props")
        assert og.compile(og.load(model)).run({"x": [1, -10]})["last"].tolist() == [4, -4]

    def test_scan(self, path):
        body = og.Graph()
        total = body.input("total", "float32[]") + body.input("x", "float32[]")
        body.output(total=total, each=total, one=body.constant(1))
        g = og.Graph()
        g.output(*g.apply("Scan", 0.0, g.input("x", "float32[N]"), body=body, num_scan_inputs=1))
        round_trip(g, path)
        assert_onnxruntime_agrees(g, path, x=np.array([1, 2], "float32"))


class TestFiles:
    def test_a_file_of_format_1_opens(self):
        """Every release must open it. Never write it again: add another file for a new format."""
        g = og.load(STORED)
        assert {name: str(y.type) for name, y in g.outputs.items()} == {
            "last": "float32[2*N]",
            "same": "float32[2*N]",
            "x": "float32[3, 2*N]",
            "index": "int64[]",
        }
        assert (str(g.requirements[0].condition), g.requirements[0].why) == ("N >= 1", "it is not empty")
        assert g.draft.nodes[0].op.alpha == 0.1
        results = og.compile(g).run({"x": [1, -10]})
        assert results["x"].tolist() == [[2, -2], [4, -4], [4, -4]]
        assert results["index"] == 0

    def test_functions_and_unknown_ranks_of_the_first_release_open(self, path):
        g = og.load(STORED.with_name("saved_format_1_functions.onnx"))
        assert [str(x.type) for x in g.inputs.values()] == ["float32[...]", "float32[...]", "float32[N]"]
        results = og.compile(og.grad(g, of="y", wrt="x"), tuned=False).run({"x": [2, 4], "z": [0]})
        assert {name: y.tolist() for name, y in results.items()} == {
            "y": [2, 4],
            "x": [2, 4],
            "log": [0],
            "grad_x": [0.5, 0.5],
        }
        og.save(g, path)
        onnx.checker.check_model(path, full_check=True)

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            ('{"version": 2}', "saved in format 2"),
            ("[", "malformed"),
            ("7", "malformed"),
            (json.dumps({"version": 1, "names": [1]}), "malformed"),
            (json.dumps({"version": 1, "requirements": [{"condition": 1}]}), "malformed"),
        ],
    )
    def test_notes_that_cannot_be_read(self, text, message):
        model = onnx.load(STORED)
        notes_of(model).value = text
        with pytest.raises(og.ModelError, match=message):
            og.load(model)

    def test_a_write_that_fails_leaves_the_old_file(self, path, monkeypatch):
        def full(descriptor):
            raise OSError(28, "No space left on device")

        path.write_bytes(b"old")
        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(og.ModelError, match="No space left"):
            og.save(stored_graph(), path)
        assert [found.read_bytes() for found in path.parent.iterdir()] == [b"old"]

    @pytest.mark.parametrize(
        ("name", "message"), [("no/m.onnx", "No such"), (".", "not a regular"), ("m.onnxtxt", "text")]
    )
    def test_paths_that_will_not_do(self, name, message, tmp_path):
        with pytest.raises(og.ModelError, match=message):
            og.save(stored_graph(), tmp_path / name)

    def test_large_weights_go_in_a_second_file(self, path, monkeypatch):
        monkeypatch.setattr(saving, "MAX_BYTES", 10_000)
        for scale in (1, 2):
            g = og.Graph()
            a, b = (np.arange(1500, dtype="float32") * scale + offset for offset in (0, 1))
            g.output(y=g.input("x", "float32[1]") * a + b)
            loaded = round_trip(g, path)
            assert path.stat().st_size < 1000
            assert len(list(path.parent.iterdir())) == 1 + scale
        round_trip(loaded, path)  # over the very file that it came from
        assert_onnxruntime_agrees(g, path, x=np.ones(1, "float32"))


def test_the_seed_of_dropout_is_a_whole_number_in_onnx(tmp_path):
    def dropping(seed):
        g = og.Graph()
        g.output(y=ops.Dropout(seed=seed)(g.input("x", "float32[64]"), 0.5, True))
        return g

    og.save(dropping(7), tmp_path / "model.onnx")
    saved, written = (og.compile(g).run({"x": [1] * 64})["y"] for g in (og.load(tmp_path / "model.onnx"), dropping(7)))
    np.testing.assert_array_equal(saved, written)
    with pytest.raises(og.UnsupportedError, match=r"whole seed, not 0\.5"):
        og.save(dropping(0.5), tmp_path / "model.onnx")
