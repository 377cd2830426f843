"""The cases in which docs/onnx.md says that opgraph differs from onnxruntime on purpose."""

import numpy as np
import pytest

import opgraph as og


def load(graph):
    return og.load(f'<ir_version: 10, opset_import: ["": 21]> g {graph}')


def run(g, x):
    return [y.tolist() for y in og.compile(g, tuned=False).run({"x": np.float32(x)}).values()]


def test_an_empty_auto_pad_is_refused():
    with pytest.raises(og.InferenceError, match="auto_pad must be"):
        load('(float[1, 1, 7] x) => (float[] y) { y = MaxPool<auto_pad="", kernel_shape=[2]>(x) }')


def test_same_padding_counts_the_dilation():
    g = load(
        '(float[1, 1, 4] x) => (float[] y) { y = MaxPool<auto_pad="SAME_UPPER", dilations=[2], kernel_shape=[2]>(x) }'
    )
    assert run(g, [[[1, 2, 3, 4]]]) == [[[[2, 3, 4, 3]]]]


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_a_backward_slice_to_the_largest_end_is_empty(end):
    bounds = f"<int64[1] start = {{2}}, int64[1] end = {{{end}}}, int64[1] axis = {{0}}, int64[1] step = {{-1}}>"
    g = load(f"(float[4] x) => (float[] y) {bounds} {{ y = Slice(x, start, end, axis, step) }}")
    assert run(g, range(4)) == [list(range(4)[2:end:-1])]


def test_resized_integers_are_rounded():
    assert og.ops.Resize(mode="linear")(np.uint8([0, 255]), None, None, [4]).tolist() == [0, 64, 191, 255]


def test_quantising_nan_dynamically():
    g = load("(float[2] x) => (float[] s) { y, s, z = DynamicQuantizeLinear(x) }")
    assert np.isnan(run(g, [np.nan, 1])).all()


def test_the_gradient_of_relu_at_nan():
    assert run(og.grad(load("(float[1] x) => (float[] y) { y = Relu(x) }"), "y", "x"), [np.nan])[1] == [0]


def test_a_negative_real_bin_has_the_phase_pi():
    g = load("(float[1, 20, 1] x) => (float[] y) <int64 n = {20}> { y = STFT(x, n, , n) }")
    signal = np.random.default_rng(0).normal(size=20) + np.tile([-9, 0], 10)
    real, imaginary = np.array(run(g, signal.reshape(1, 20, 1))[0])[0, 0, [0, -1]].T
    assert np.arctan2(imaginary, real).tolist() == [np.pi, np.pi]
