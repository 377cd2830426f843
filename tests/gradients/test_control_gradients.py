"""Gradients through If, Loop, Scan and the recurrent layers."""

import numpy as np
import onnx.parser
import pytest

import opgraph as og
from opgraph.testing.gradients import gradient_fault

RANDOM = np.random.default_rng(0)

BRANCHES = """
g (bool c, double[N, 3] x, double[3] w) => (double[] y, double[] z) {
    y, n, z = If (c) <
        then_branch = a () => (double[] p, int64 k, double[] q) { p = Mul (x, w) k = Size (x) q = Sin (w) },
        else_branch = b () => (double[] p, int64 k, double[] q) {
            p = Concat <axis = 0> (x, x) k = Size (p) q = Exp (x)
        }
    >
}"""
INVALID_BRANCH = """
g (bool c, double[N, 3] x, double[3] w) => (double[] y) {
    y = If (c) <
        then_branch = a () => (double[] p) { p = Mul (x, w) },
        else_branch = b () => (double[] p) { p = Transpose <perm = [2, 1, 0]> (x) }
    >
}"""
SCAN = """
g (double[N, 3] x, double[3] w) => (double[] last, double[] ys) <int64 zero = {0}, int64 one = {1}> {
    t = Transpose (x)
    last, count, ys, counts = Scan (w, zero, x, t) <
        num_scan_inputs = 2, scan_input_axes = [0, -1], scan_input_directions = [0, 1],
        scan_output_axes = [1, 0], scan_output_directions = [1, 0],
        body = step (double[] s, int64 k, double[] a, double[] b) => (double[] s2, int64 k2, double[] y, int64 k3) {
            m = Mul (s, a) u = Add (m, b) s2 = Tanh (u) k2 = Add (k, one) k3 = Identity (k)
            f = CastLike (k2, s) v = Mul (s2, w) y = Mul (v, f)
        }
    >
}"""
LOOP = """
g (bool c, double[N, 3] x, double[3] w) => (double[] last, double[] ys) <int64 two = {2}, int64 zero = {0}> {
    shape = Shape (x) n = Gather (shape, zero)
    last, ys = Loop (n, c, w) <
        body = step (int64 i, bool go, double[] s) => (bool more, double[] s2, double[] y) {
            row = Gather (x, i) m = Mul (s, row) s2 = Sin (m) more = Less (i, two)
            y = If (more) <
                then_branch = a () => (double[] p) { p = Mul (s, w) },
                else_branch = b () => (double[] p) { p = Cos (s2) }
            >
        }
    >
}"""


def parse(text):
    return onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 18]>' + text)


def load(text):
    return og.load(parse(text))


def feeds_for(g, rows=4, c=True):
    feeds = {"c": np.array(c), "x": RANDOM.normal(size=(rows, 3)), "w": RANDOM.normal(size=3)}
    return {name: feeds[name] for name in g.inputs}


@pytest.mark.parametrize(
    ("text", "options"),
    [
        pytest.param(BRANCHES, {}, id="then"),
        pytest.param(BRANCHES, {"c": False}, id="else"),
        pytest.param(INVALID_BRANCH, {}, id="the other branch cannot run"),
        pytest.param(SCAN, {}, id="scan"),
        pytest.param(SCAN, {"rows": 0}, id="scan of nothing"),
        pytest.param(LOOP, {}, id="loop that stops early"),
        pytest.param(LOOP, {"rows": 1}, id="loop of one trip"),
        pytest.param(LOOP, {"c": False}, id="loop that never starts"),
    ],
)
def test_control_flow(text, options):
    g = load(text)
    assert gradient_fault(g, feeds_for(g, **options), probes=8) is None


@pytest.mark.slow
@pytest.mark.parametrize("text", [BRANCHES, SCAN, LOOP], ids=["If", "Scan", "Loop"])
def test_the_gradient_is_exactly_typed_saves_and_has_a_gradient(text, tmp_path):
    g = load(text)
    derived, feeds = og.grad(g, of=list(g.outputs)[-1], wrt=["x", "w"]), feeds_for(g)
    assert [derived[f"grad_{name}"].type for name in "xw"] == [g[name].type for name in "xw"]
    og.save(derived, tmp_path / "model.onnx")
    np.testing.assert_equal(og.compile(og.load(tmp_path / "model.onnx")).run(feeds), og.compile(derived).run(feeds))
    assert gradient_fault(derived, feeds, probes=6) is None


@pytest.mark.parametrize(
    "text",
    [BRANCHES, LOOP, BRANCHES.replace("y, n, z =", "v = Exp (w) y, n, z =").replace("Sin (w)", "Sin (v)")],
    ids=["If", "If in Loop", "folded first"],
)
def test_a_weight_that_subgraphs_read(text):
    fed, model = load(text), parse(text)
    feeds, of = feeds_for(fed), list(fed.outputs)[-1]
    expected = og.compile(og.grad(fed, of, "w")).run(feeds)
    model.graph.input.pop()
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(3), "w"))
    g = og.load(model)
    results = og.compile(og.grad(g, of, "w")).run(feeds)
    assert expected["grad_w"].all()
    for name, wanted in expected.items():
        np.testing.assert_allclose(results[name], wanted)


def test_a_carried_value_that_grows():
    g = load("""
    g (int64 n, double[1] w) => (double[] y) {
        y = Loop (n, , w) <body = step (int64 i, bool go, double[] s) => (bool more, double[] s2) {
            more = Identity (go) s2 = Concat <axis = 0> (s, w)
        }>
    }""")
    derived = og.compile(og.grad(g, of="y", wrt="w"))
    assert [derived.run({"n": n, "w": [5]})["grad_w"].tolist() for n in (0, 1, 3)] == [[1], [2], [4]]


def test_a_branch_that_draws_anew_is_refused():
    g = load(INVALID_BRANCH.replace("p = Mul (x, w)", "r = RandomUniformLike (w) p = Mul (x, r)"))
    with pytest.raises(og.OpGraphError, match=r"runs RandomUniformLike .* again"):
        og.grad(g, of="y", wrt="x")


def layer_case(op, lengths=None, steps=3, is_bare=False, slow=True, **attributes):
    name = f"{op} {lengths} {steps} {is_bare} {attributes}"
    return pytest.param(op, lengths, steps, is_bare, attributes, id=name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("op", "lengths", "steps", "is_bare", "attributes"),
    [
        layer_case("LSTM", [2, 0], slow=False),
        layer_case("LSTM", is_bare=True, direction="bidirectional", layout=True, input_forget=True),
        layer_case("LSTM", activations=["HardSigmoid", "Elu", "Softsign"], activation_alpha=[0.3, 0.7], clip=0.9),
        layer_case("GRU", [1, 3], direction="bidirectional", layout=True),
        layer_case("GRU", linear_before_reset=True, direction="reverse"),
        layer_case("GRU", is_bare=True, activations=["Softplus", "LeakyRelu"]),
        layer_case("RNN", steps=0),
        layer_case("RNN", direction="bidirectional", activations=["Affine", "ScaledTanh"], activation_beta=[0.4, 2.0]),
        layer_case("RNN", [3, 1], direction="reverse", activations=["ThresholdedRelu"], activation_alpha=[0.1]),
    ],
)
def test_recurrent_layers(op, lengths, steps, is_bare, attributes):
    layer, g, sizes = getattr(og.ops, op)(**attributes), og.Graph(), {"T": steps, "B": 2, "F": 4}
    ways, rows, order = layer.directions, 2 * layer.gates, -1 if layer.layout else 1
    state = (*(ways, "B")[::order], 2)
    shapes = {"x": (*("T", "B")[::order], "F"), "w": (ways, rows, "F"), "r": (ways, rows, 2)}
    if not is_bare:
        shapes |= {"bias": (ways, 2 * rows), "h": state} | ({"c": state, "p": (ways, 6)} if op == "LSTM" else {})
    inputs = [g.input(name, "float64", shape) for name, shape in shapes.items()]
    if not is_bare:
        inputs.insert(4, lengths and g.input("lengths", "int32[B]", default=np.int32(lengths)))
    g.output(*g.apply(layer, *inputs, outputs=1 + layer.optional_outputs))
    feeds = {name: RANDOM.normal(size=[sizes.get(size, size) for size in shape]) for name, shape in shapes.items()}
    assert gradient_fault(g, feeds, probes=8) is None
    derived = og.grad(g, of=next(iter(g.outputs)), wrt=list(shapes))
    assert [derived[f"grad_{name}"].type for name in shapes] == [g[name].type for name in shapes]
    assert not derived.requirements and not derived.assumptions
