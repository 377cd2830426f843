"""Nodes of older opsets give onnxruntime's values."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import opgraph as og

X = "float[2,4,3,6] x"
NORM = "float[2,4,3] x, float[{0}] s, float[{0}] b, float[{0}] m, float[{0}] v"
SCAN = """s, y = Scan<num_scan_inputs=1, directions=[1], body = b (float[3] a, float[3] e) => (float[3] t, float[3] o) {
    sum = Add(a, e) t = Mul(sum, w) o = Neg(t) }>("", first, x)"""


def scales(*values):
    return f"k = Constant<value = float[4] {{{', '.join(map(str, values))}}}>() "


CASES = [
    (11, X, "y = Softmax(x)"),
    (11, X, "y = LogSoftmax<axis=-2>(x)"),
    (11, X, "y = Softmax<axis=3>(x)"),
    (9, X, "y = Hardmax<axis=0>(x)"),
    (7, X, "y = Clip<max=0.5>(x)"),
    (10, X, "y = Clip<min=0.25, max=0.5>(x)"),
    (7, X, "y = Dropout<ratio=0.3>(x)"),
    (10, X, "y = Pad<pads=[0,0,1,2,0,1,0,-1], value=1.5>(x)"),
    (10, X, 'y = Pad<pads=[0,0,1,2,0,0,0,1], mode="reflect">(x)'),
    (11, X, "y = ReduceSum<axes=[-1,1], keepdims=0>(x)"),
    (17, X, "y = ReduceMean<axes=[2]>(x)"),
    (13, X, "y = ReduceMax(x)"),
    (11, X, "t = Unsqueeze<axes=[0,-1]>(x) y = Squeeze<axes=[5]>(t)"),
    (9, X, "y = Slice<starts=[1,-4], ends=[9,-1], axes=[1,3]>(x)"),
    (11, X, "y, s = Split<axis=1, split=[1,3]>(x)"),
    (13, X, "y, s = Split<axis=-1>(x)"),
    (9, X, "y, s = TopK<k=2, axis=1>(x)"),
    (7, X, "y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x)"),
    (9, X, scales(1, 1, 2, 1.5) + 'y = Upsample<mode="linear">(x, k)'),
    (10, X, scales(1, 1, 2.5, 0.6) + "y = Resize(x, k)"),
    (10, X, scales(1, 1, 2, 0.6) + 'y = Resize<mode="linear">(x, k)'),
    (
        11,
        X,
        "e = Constant<value = float[0] {}>() n = Constant<value = int64[4] {2,4,7,5}>()"
        'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">(x, e, e, n)',
    ),
    (9, "float[3,2] x, float[1,2] u", "i = Constant<value = int64[1,2] {2,0}>() y = Scatter(x, i, u)"),
    (16, f"{X}, float[2,2,2,2] grid", 'y = GridSample<mode="bicubic">(x, grid)'),
    (
        10,
        X,
        "r = Constant<value = float[1,4] {0.5,0,4,2}>() i = Constant<value = int64[1] {1}>()"
        "y = RoiAlign<output_height=2, output_width=2>(x, r, i)",
    ),
    (17, "float[2,4,3,1] x", "y = DFT(x)"),
    (17, "float[2,4,3,1] x", "y = DFT<axis=2>(x)"),
    (17, X, "n = Constant<value = int64 {7}>() y = HammingWindow(n)"),
    (13, X, "y = MeanVarianceNormalization(x)"),
    (18, f"{X}, float[2] g, float[2] b", "y = GroupNormalization<num_groups=2>(x, g, b)"),
    (7, NORM.format("4,3"), "y = BatchNormalization<spatial=0>(x, s, b, m, v)"),
    (9, NORM.format("4"), "y = BatchNormalization(x, s, b, m, v)"),
    (8, "float[2,3] first, float[2,5,3] x, float[3] w", SCAN),
]


def model_of(opset, inputs, nodes, outputs):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g ({inputs}) => () {{ {nodes} }}')
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return model


@pytest.mark.parametrize(("opset", "inputs", "nodes"), CASES, ids=lambda value: str(value)[:30])
def test_agrees_with_onnxruntime(opset, inputs, nodes):
    outputs = ["y", "s"] if "y, s =" in nodes or "s, y =" in nodes else ["y"]
    model, rng = model_of(opset, inputs, nodes, outputs), np.random.default_rng(0)
    g = og.load(model)
    feeds = {name: rng.random(value.shape, np.float32) for name, value in g.inputs.items()}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for (name, actual), wanted in zip(og.compile(g).run(feeds).items(), expected, strict=True):
        assert (g[name].name, g[name].shape) == (name, wanted.shape)
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5, strict=True)


def test_the_mask_of_an_old_dropout_has_the_dtype_of_its_input():
    g = og.load(model_of(7, "float[N] x", "y, mask = Dropout(x)", ["y", "mask"]))
    assert [str(g[name].type) for name in ("y", "mask")] == ["float32[N]"] * 2


def test_an_old_split_needs_equal_parts():
    g = og.load(model_of(13, "float[N] x", "a, b = Split(x)", ["a", "b"]))
    with pytest.raises(og.RequirementError, match="equal parts"):
        og.compile(g).run({"x": np.ones(3, "float32")})


def test_opsets_outside_the_range_are_refused():
    with pytest.raises(og.UnsupportedError, match="opset 30"):
        og.load(model_of(30, X, "y = Relu(x)", ["y"]))
    with pytest.raises(og.UnsupportedError, match=r"Add .* opset 6"):
        og.compile(og.load(model_of(6, X, "y = Add<broadcast=1>(x, x)", ["y"])))
