"""Results, gradients and requirements survive a save, and what is written passes `onnx.checker`."""

import numpy as np
import onnx
import onnx.parser
import pytest
from saved_graphs import describe, run_in_onnxruntime

import opgraph as og
from opgraph import ops


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def parse(graph, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "acme": 1]> g {graph}')


def check(model):
    onnx.checker.check_model(model, full_check=True)


def one_node(op, type="float32[N]", **attributes):
    g = og.Graph()
    g.output(y=g.apply(op, g.input("x", type), **attributes))
    return g


def run(g, **feeds):
    return og.compile(g, tuned=False).run(feeds)


def slope(g, x):
    return run(og.grad(g, of="y", wrt=["x"]), x=x)["grad_x"]


def register(name, expand, **members):
    og.register_op(name)(type(name, (og.Primitive,), {"expand": lambda self, g, x: expand(g, x), **members}))


def straight_through(self, g, dy, y, x):
    return dy


class TestGradients:
    @pytest.mark.parametrize(
        ("expand", "members", "value", "gradient"),
        [
            (lambda g, x: ops.Round()(x), {"grad": straight_through}, 1, 1),
            (lambda g, x: ops.Cast(to="float32")(x > 0), {"grad": straight_through}, 1, 1),
            (lambda g, x: x, {"grad": lambda self, g, dy, y, x: -dy}, 0.75, -1),
            (lambda g, x: g.apply("Rounding", x) * 2, {}, 2, 2),
            (lambda g, x: x * ops.StopGradient()(x), {}, 0.5625, 0.75),
        ],
        ids=["its own", "with no float path", "of an identity", "an inner operator's", "a stop inside"],
    )
    def test_a_rule_that_the_file_lacks_is_refused_by_name(self, expand, members, value, gradient, path):
        with og.registry.scope():
            register("Rounding", lambda g, x: ops.Round()(x), grad=straight_through)
            register("Mine", expand, **members)
            og.save(one_node("Mine"), path)
            assert slope(og.load(path), [0.75]) == gradient
        for _ in range(2):  # the loss is remembered by the next file too
            check(path)
            g = og.load(path)
            assert og.compile(g).run({"x": [0.75]})["y"] == value
            assert run_in_onnxruntime(path, {"x": np.float32([0.75])})[0] == value
            with pytest.raises(og.GradientError, match=r"'Mine'.*register that operator"):
                slope(g, [0.75])
            og.save(g, path)

    def test_gradients_that_do_not_need_the_rule_are_given(self, path):
        with og.registry.scope():
            register("Rounding", lambda g, x: ops.Round()(x), grad=straight_through)
            register("Square", lambda g, x: x * x)
            g = og.Graph()
            g.output(
                y=g.apply("Square", g.input("x", "float32[1]")) * g.apply("Rounding", g.constant([np.float32(2.2)]))
            )
            og.save(g, path)
        assert slope(og.load(path), [3]) == 12

    @pytest.mark.parametrize("opset", [None, 9])
    def test_a_stopped_gradient_stays_stopped(self, opset, path):
        og.save(one_node("StopGradient"), path, opset=opset)
        assert slope(og.load(path), [3]) == 0

    @pytest.mark.parametrize(
        ("op", "function", "derivative"), [("Log1p", np.log1p, lambda x: 1 / (1 + x)), ("Expm1", np.expm1, np.exp)]
    )
    def test_an_operator_spelled_out_for_an_old_opset_keeps_its_slope(self, op, function, derivative, path):
        og.save(one_node(op), path, opset=13)
        x = np.float32([-0.9, -1e-7, 0, 1e-10, 3e-7, 1e-3, 0.5, 1, 30])
        np.testing.assert_allclose(run(og.load(path), x=x)["y"], function(x.astype(float)), rtol=1e-6)
        np.testing.assert_allclose(slope(og.load(path), x), derivative(x.astype(float)), rtol=1e-6)


SPLIT = "(float[N] x) => (float[A] y, float[B] z) { y, z = Split(x) }"
THIRD = "(float[N] x) => (float[1] y) <int64 i = {2}> { s = SplitToSequence(x) y = SequenceAt(s, i) }"
FOUND = "(float[N] x) => (int64[1, A] y, int64[1, B] z) { t = NonZero(x) y, z = Split<axis=1>(t) }"
BRANCH = """(float[N] x) => (float[A] y) <bool c = {1}> { y = If(c) <
    then_branch = a () => (float[] p) { p, q = Split(x) }, else_branch = b () => (float[] r) { r = Neg(x) }> }"""


class TestRequirements:
    @pytest.mark.parametrize("opset", [None, 13])
    @pytest.mark.parametrize(("graph", "bad"), [(SPLIT, 5), (THIRD, 2), (FOUND, 3)], ids=range(3))
    def test_those_that_the_importer_adds(self, graph, bad, opset, path):
        g = og.load(parse(graph, 13))
        og.save(g, path, opset=opset)
        check(path)
        loaded = og.load(path)
        assert list(map(str, loaded.requirements)) == list(map(str, g.requirements))
        np.testing.assert_equal(run(loaded, x=np.ones(4, "float32")), run(g, x=np.ones(4, "float32")))
        with pytest.raises(og.OpGraphError, match=r"equal parts|must be in range"):
            run(loaded, x=np.ones(bad, "float32"))

    def test_those_of_a_subgraph(self, path):
        og.save(og.load(parse(BRANCH, 13)), path)
        branch = og.load(path).draft.nodes[0].op.then_branch
        assert [str(requirement.condition) for requirement in branch.requirements] == ["N % 2 == 0"]

    def test_they_follow_the_options_of_load(self, path):
        og.save(og.load(parse(SPLIT, 13)), path)
        assert [str(r.condition) for r in og.load(path, inputs={"x": "float32[M]"}).requirements] == ["M % 2 == 0"]
        with pytest.raises(og.InferenceError, match="equal parts"):
            og.load(path, dims={"N": 5})

    def test_those_of_an_operator_that_is_not_registered(self, path):
        def infer_shape(self, ctx, x):
            ctx.require(x.shape[0] >= 2, "it needs a pair")
            return x.shape

        with og.registry.scope():
            register("Mine", lambda g, x: -x, infer_shape=infer_shape)
            og.save(g := one_node("Mine"), path)
            assert describe(og.load(path)) == describe(g)
        with pytest.raises(og.RequirementError, match="it needs a pair"):
            run(og.load(path), x=[1])

    def test_those_that_rules_give_are_left_to_the_rules(self, path):
        og.save(og.load(parse("(float[N, K] a, float[3, 2] b) => (float[N, 2] y) { y = MatMul(a, b) }")), path)
        assert [str(r.condition) for r in og.load(path, inputs={"b": "float32[4, 2]"}).requirements] == ["K == 4"]


LOOP = """(int64 n, float[2, 3] x) => (float[2, 3] y, float[K, 2, 3] s) {
    y, s = Loop(n, "", x) <body = b (int64 i, bool c, float[2, 3] a) => (bool d, float[2, 3] o, float[2, 3] p) {
        d = Identity(c) o = Add(a, x) p = Neg(o) }> }"""


@pytest.mark.parametrize("trips", [0, 2])
def test_a_loop_stacks_the_same_shape_in_onnxruntime(trips, path):
    og.save(og.load(parse(LOOP)), path)
    check(path)
    assert run_in_onnxruntime(path, {"n": np.array(trips), "x": np.ones((2, 3), "float32")})[1].shape == (trips, 2, 3)


def test_a_scan_declares_the_shape_of_one_step(path):
    scan = "y = Scan<num_scan_inputs=1, scan_output_axes=[-1], body = b (float[3] a) => (float[3] p) { p = Neg(a) }>(x)"
    og.save(og.load(parse(f"(float[5, 3] x) => (float[3, 5] y) {{ {scan} }}")), path)
    check(path)
    assert run_in_onnxruntime(path, {"x": np.ones((5, 3), "float32")})[0].shape == (3, 5)


class TestUnknownRanks:
    def test_inputs_and_outputs_pass_the_checker_and_run_at_any_rank(self, path):
        g = og.Graph()
        x = g.input("x", "float32[...]")
        y = ops.Identity()(-x)
        g.output(x=x, y=y, again=y, through=x, size=ops.Size()(x))
        og.save(g, path)
        check(path)
        assert describe(og.load(path)) == describe(g)
        assert [value.name for value in onnx.load(path).graph.output] == list(g.outputs)
        check(og.onnx.annotate(path)), check(og.onnx.annotate(path, inputs={"x": "float32[N]"}))
        for feed in (np.array(2, "float32"), np.ones((2, 3), "float32")):
            np.testing.assert_equal(run_in_onnxruntime(path, {"x": feed}), [feed, -feed, -feed, feed, feed.size])
        og.save(og.load(path, inputs={"x": "float32[N]"}), path)
        assert {value.type.WhichOneof("value") for value in onnx.load(path).graph.output} == {"tensor_type"}

    def test_an_input_with_a_default(self, path):
        g = og.Graph()
        g.output(y=ops.Size()(g.input("x", "float32[...]", default=np.ones((2, 3), "float32"))))
        og.save(g, path)
        check(path)
        assert describe(og.load(path)) == describe(g)
        assert run_in_onnxruntime(path, {}) == [6]

    @pytest.mark.parametrize("default", [None, np.ones(2, "float32")])
    def test_annotating_gives_such_an_input_a_shape(self, default, path):
        g = og.Graph()
        g.output(y=-g.input("x", "float32[...]", default=default))
        og.save(g, path)
        assert str(og.load(og.onnx.annotate(path, inputs={"x": "float32[N]"}))["y"].type) == "float32[N]"


SQUEEZED = """(float[N, 3] x) => (float[N, 3] y) <int64[1] one = {1}> {
    n = Shape(x) t = Reshape(x, n) size = Shape<start=1>(t) is_one = Equal(size, one)
    y = If(is_one) <then_branch = a () => (float[] p) { p = Squeeze(t, one) },
                    else_branch = b () => (float[] q) { q = Neg(t) }> }"""
STALE = """(float[3] x, bool c) => (float[A] y) { n = Shape(x) m = Max(n, n) t = Reshape(x, m)
    y = If(c) <then_branch = a () => (float[7] p) <float[7] u> { u = Abs(t) p = Neg(u) },
               else_branch = b () => (float[7] q) { q = Neg(t) }> }"""
POOLED = """(float[1, 1, 5] x) => (float[A, B, C] y) {{
    t = MaxPool<kernel_shape=[2], strides=[2], ceil_mode=1, {}>(x) y = Neg(t) }}"""
ACCEPTED = {
    "past an unknown operator": "(float[N, 4] x) => (float[N, 4] y) { t = acme.Gelu(x) y = Relu(t) }",
    "of a type that opgraph lacks": """(float[N] x) => (string[N] y, seq(float[N]) z)
        { y = Cast<to=8>(x) z = SequenceConstruct(x) }""",
    "a rank that depends on data": "(float[N, M] x) => (float[K] y) { y = Squeeze(x) }",
    "a branch that cannot run": SQUEEZED,
    "stale sizes in a branch": STALE,
    "a loop": LOOP,
    "ceil_mode with VALID": POOLED.format('auto_pad="VALID"'),
    "a last window in the padding": POOLED.format("pads=[1, 1]"),
    "a scale that rounds": "(float[10] x) => (float[A] y) <float[1] s = {0.7}> { y = Resize(x, , s) }",
    "a default that ONNX loses": """(float[1, 2, 2, 2] x) => (float[A, B, C, D] y)
        { y = MeanVarianceNormalization<axes=[0, 2, 3]>(x) }""",
}


@pytest.mark.parametrize("graph", ACCEPTED.values(), ids=ACCEPTED)
def test_what_passed_the_checker_still_does(graph, path):
    check(model := parse(graph))
    check(og.onnx.annotate(model))
    og.save(og.load(model), path)
    check(path)


def test_a_size_that_onnx_infers_wrongly_is_written_as_text():
    [y] = og.onnx.annotate(parse(ACCEPTED["a scale that rounds"])).graph.output
    assert y.type.tensor_type.shape.dim[0].dim_param == "7"


def test_subgraphs_follow_replaced_inputs(path):
    onnx.save(og.onnx.annotate(parse(LOOP), inputs={"x": "float32[4, 5]"}), path)
    check(path)
    assert run_in_onnxruntime(path, {"n": np.array(0), "x": np.ones((4, 5), "float32")})[1].shape == (0, 4, 5)
    check(og.onnx.annotate(parse(LOOP), inputs={"x": "float32[...]"}))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_ceil_mode_counts_with_valid_padding(op, path):
    pool = f'{op}<kernel_shape=[2, 2], strides=[2, 2], auto_pad="VALID", ceil_mode=1>'
    onnx.save(model := parse(f"(double[1, 1, 5, 4] x) => (double[A, B, C, D] y) {{ y = {pool}(x) }}"), path)
    explicit = og.load(onnx.printer.to_text(model).replace("VALID", "NOTSET"))
    x = np.arange(1.0, 21).reshape(1, 1, 5, 4)
    np.testing.assert_allclose(slope(og.load(path), x), slope(explicit, x))
    onnx.save(onnx.parser.parse_model(onnx.printer.to_text(model).replace("double", "float")), path)
    feeds = {"x": x.astype("float32")}
    np.testing.assert_allclose(run(og.load(path), **feeds)["y"], run_in_onnxruntime(path, feeds)[0], 1e-6, strict=True)
