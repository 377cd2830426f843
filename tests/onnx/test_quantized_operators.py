"""onnxruntime's operators on 8-bit codes, against onnxruntime."""

import numpy as np
import pytest
from one_quantized_node import assert_matches, model_of
from scoring import plain_session

import opgraph as og
from opgraph.dtypes import limits
from opgraph.testing.contenders import default_devices

BYTES = pytest.mark.parametrize("dtype", ["uint8", "int8"])


def codes(dtype, *shape):
    low, high = limits(np.dtype(dtype))
    return np.random.default_rng(shape).integers(low, high + 1, shape).astype(dtype)


def weights(dtype, *shape):
    """Signed ones have 7 bits, since without VNNI onnxruntime's sums of two products saturate at 16 bits."""
    return codes(dtype, *shape) // (2 if dtype == "int8" else 1)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def scaling(dtype, scale, offset=0, has_zero_point=True):
    """A scale, and a zero point at that offset from the middle of the range."""
    return np.float32(scale), np.array(offset + 128 * (dtype == "uint8"), dtype) if has_zero_point else None


def weight_scaling(dtype, shape):
    return np.abs(floats(*shape)) / 100 + np.float32(0.003), codes(dtype, *shape)


@BYTES
@pytest.mark.parametrize("has_zero_points", [True, False])
@pytest.mark.parametrize(("op", "scale"), [("QLinearAdd", 0.071), ("QLinearMul", 0.113)])
def test_two_operands(op, scale, dtype, has_zero_points):
    a = codes(dtype, 3, 1, 40), *scaling(dtype, 0.0313, 5)
    b = codes(dtype, 7, 40), *scaling(dtype, 0.0207, -9)
    assert_matches(op, *a, *b, *scaling(dtype, scale, 3)[: 1 + has_zero_points], fed=(0, 3))


@BYTES
@pytest.mark.parametrize("has_zero_points", [True, False])
@pytest.mark.parametrize(
    ("op", "scale", "attributes"),
    [("QLinearSigmoid", 0.0091, {}), ("QLinearLeakyRelu", 0.0411, {}), ("QLinearLeakyRelu", 0.0411, {"alpha": 0.3})],
)
def test_an_activation(op, scale, attributes, dtype, has_zero_points):
    x = np.arange(256).astype(dtype), *scaling(dtype, 0.0313, 5, has_zero_points)
    assert_matches(op, *x, *scaling(dtype, scale, -20, has_zero_points), **attributes)


@BYTES
@pytest.mark.parametrize(
    "attributes", [{"opset": 13}, {"opset": 11}, {"opset": 13, "axis": 1}, {"opset": 11, "axis": 1}]
)
@pytest.mark.parametrize("scale", [1 / 256, 1 / 255])
def test_softmax(dtype, attributes, scale):
    x = codes(dtype, 9, 4, 6), *scaling(dtype, 0.0313, 5)
    assert_matches("QLinearSoftmax", *x, *scaling(dtype, scale, -128), **attributes)


@BYTES
@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize(
    "attributes",
    [
        {"kernel_shape": [3]},
        {"kernel_shape": [2, 3], "strides": [2, 1]},
        {"kernel_shape": [3, 3], "pads": [1, 0, 2, 1]},
        {"kernel_shape": [3, 3], "pads": [1, 0, 2, 1], "count_include_pad": 1},
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "pads": [1, 1, 1, 1], "count_include_pad": 1},
        {"kernel_shape": [1, 3], "strides": [3, 4], "ceil_mode": 1, "count_include_pad": 1},
        {"kernel_shape": [2, 2, 3], "strides": [1, 2, 2], "auto_pad": "SAME_LOWER"},
    ],
    ids=str,
)
def test_average_pool(dtype, channels_last, attributes):
    x = codes(dtype, 2, *(6, 8, 10, 5)[: len(attributes["kernel_shape"]) + 1]), *scaling(dtype, 0.0313, 5)
    assert_matches("QLinearAveragePool", *x, *scaling(dtype, 0.0207, -9), channels_last=channels_last, **attributes)


@BYTES
@pytest.mark.parametrize("channels_last", [0, 1])
def test_global_average_pool(dtype, channels_last):
    x = codes(dtype, 5, 6, 3, 7), *scaling(dtype, 0.0313, 5)
    assert_matches("QLinearGlobalAveragePool", *x, *scaling(dtype, 0.0107, -9), channels_last=channels_last)


@BYTES
@pytest.mark.parametrize(
    "attributes",
    [
        {"kernel_shape": [3], "dilations": [2]},
        {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1},
        {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"},
    ],
    ids=str,
)
def test_max_pool(dtype, attributes):
    assert_matches("NhwcMaxPool", codes(dtype, 2, *(8, 10, 5)[: len(attributes["kernel_shape"]) + 1]), **attributes)


@BYTES
@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize(
    ("filters", "columns", "has_bias", "attributes"),
    [
        ((4, 6, 3, 2), (), False, {}),
        ((4, 3, 3, 3), (4,), True, {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}),
        ((4, 6, 2), (4,), True, {"auto_pad": "SAME_LOWER", "kernel_shape": [2]}),
    ],
)
def test_convolution(dtype, channels_last, filters, columns, has_bias, attributes):
    x = codes(dtype, 2, *[6] * (len(filters) - 1)), *scaling(dtype, 0.0313, 5)
    w = weights(dtype, *filters), weight_scaling(dtype, columns)[0], scaling(dtype, 1)[1]
    bias = codes("int16", 4).astype("int32") if has_bias else None
    assert_matches("QLinearConv", *x, *w, *scaling(dtype, 0.311, 3), bias, channels_last=channels_last, **attributes)


@BYTES
def test_concat_and_where(dtype):
    a, b = (codes(dtype, 5, 30), *scaling(dtype, 0.0313, 5)), (codes(dtype, 1, 30), *scaling(dtype, 0.0207, -9))
    assert_matches("QLinearConcat", *scaling(dtype, 0.0291, 3), *a, *b, *a, axis=-2, fed=(2, 5))
    assert_matches("QLinearWhere", floats(5, 1) > 0, *a, *b, *scaling(dtype, 0.0291, 3), fed=(0, 1, 4))


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(
    ("dtype", "b_dtype", "columns", "bias", "attributes"),
    [
        ("uint8", "uint8", (), None, {}),
        ("uint8", "int8", (9,), (9,), {"transB": 1, "alpha": 0.5}),
        ("int8", "int8", (1,), (7, 9), {"transA": 1}),
        ("uint8", "uint8", (9,), (7, 1), {"alpha": 1.5}),
    ],
)
def test_gemm(dtype, b_dtype, columns, bias, attributes, is_quantized):
    a, b = codes(dtype, 7, 20), weights(b_dtype, 20, 9)
    a = a.T.copy() if attributes.get("transA") else a, *scaling(dtype, 0.0313, 5)
    b = b.T.copy() if attributes.get("transB") else b, *weight_scaling(b_dtype, columns)
    c = None if bias is None else codes("int16", *bias).astype("int32")
    assert_matches("QGemm", *a, *b, c, *scaling(dtype, 0.611, 3) * is_quantized, **attributes)


@BYTES
@pytest.mark.parametrize(
    ("batch", "columns", "has_zero_points", "has_bias"),
    [((), (), False, False), ((), (9,), True, True), ((2,), (2, 1, 9), True, False), ((), (1,), True, True)],
)
def test_products_with_float_results(dtype, batch, columns, has_zero_points, has_bias):
    b, (b_scale, b_zero_point) = weights(dtype, *batch, 20, 9), weight_scaling(dtype, columns)
    b_zero_point, bias = b_zero_point if has_zero_points else None, floats(9) if has_bias else None
    assert_matches("DynamicQuantizeMatMul", floats(2, 3, 20), b, b_scale, b_zero_point, bias)
    a, (a_scale, a_zero_point) = codes("uint8", 2, 3, 20), scaling("uint8", 0.0313, 5, has_zero_points)
    assert_matches("MatMulIntegerToFloat", a, b, a_scale, b_scale, a_zero_point, b_zero_point, bias)


@BYTES
@pytest.mark.parametrize(
    ("directions", "columns", "has_options", "attributes"),
    [
        (1, (), False, {}),
        (2, (24,), True, {"direction": "bidirectional"}),
        (1, (24,), True, {"direction": "reverse", "input_forget": 1, "activations": ["Sigmoid", "Softsign", "Tanh"]}),
    ],
)
def test_lstm(dtype, directions, columns, has_options, attributes):
    """The tolerance is for onnxruntime's rounding of x and of the state."""
    scales = weight_scaling(dtype, (directions, *columns))[0] / 3
    zero_points = np.full(scales.shape, scaling(dtype, 1)[1])
    state, lengths = floats(directions, 3, 6) / 3, np.array([4, 1, 3], "int32")
    options = [floats(directions, 48), lengths, state, -state, floats(directions, 18)] if has_options else [None] * 5
    inputs = floats(4, 3, 5), weights(dtype, directions, 5, 24), weights(dtype, directions, 6, 24), *options
    parameters = scales, zero_points, 2 * scales, zero_points
    assert_matches("DynamicQuantizeLSTM", *inputs, *parameters, outputs=3, tolerance=0.02, hidden_size=6, **attributes)


@BYTES
@pytest.mark.parametrize(
    ("columns", "has_zero_points", "mask", "cached", "attributes"),
    [
        ((), False, None, None, {}),
        ((24,), True, [2, 3], None, {"scale": 0.3}),
        ((), True, [[1, 0, 1], [0, 1, 1]], None, {"mask_filter_value": -2.0}),
        ((24,), True, None, 5, {"unidirectional": 1}),
    ],
)
def test_attention(dtype, columns, has_zero_points, mask, cached, attributes):
    x_scale, x_zero_point = scaling("uint8", 0.0013, 5, has_zero_points)
    w_scale, w_zero_point = weight_scaling(dtype, columns)
    inputs = codes("uint8", 2, 3, 8), weights(dtype, 8, 24), floats(24), x_scale, w_scale
    options = mask and np.array(mask, "int32"), x_zero_point, w_zero_point if has_zero_points else None
    past = cached and floats(2, 2, 2, cached, 4)
    assert_matches("QAttention", *inputs, *options, past, outputs=1 + bool(cached), num_heads=2, **attributes)


@BYTES
@pytest.mark.parametrize("has_options", [False, True])
def test_embeddings(dtype, has_options):
    ids = codes("uint8", 2, 5).astype("int32")
    segment_ids, mask = (ids % 2, np.tri(2, 5, 2, "int32")) if has_options else (None, None)
    shapes = (256, 8), (7, 8), (2, 8) if has_options else None, (8,), (8,)
    tables, scales, zero_points = zip(
        *(
            (codes(dtype, *shape), *scaling(dtype, 0.003 * place, place)) if shape else [None] * 3
            for place, shape in enumerate(shapes, 1)
        )
    )
    inputs = ids, segment_ids, *tables, mask, *scales, *zero_points
    assert_matches("QEmbedLayerNormalization", *inputs, fed=(0, 1, 7), outputs=2, epsilon=0.01)


def test_a_product_with_a_scale_for_each_row():
    scales = np.abs(floats(3, 1)), np.abs(floats(9))
    assert_matches("MatMulIntegerToFloat", codes("uint8", 3, 20), codes("uint8", 20, 9), *scales)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "int4"])
@pytest.mark.parametrize(("shape", "attributes"), [((), {}), ((5,), {}), ((3,), {"axis": 0})])
def test_quantising_and_dequantising(dtype, shape, attributes):
    parameters = weight_scaling(dtype, shape)
    assert_matches("DequantizeLinear", codes(dtype, 3, 5, 8), *parameters, fed=[1], **attributes)
    if dtype != "int4":  # onnxruntime cannot hand those to Python
        assert_matches("QuantizeLinear", floats(3, 5, 8), *parameters, **attributes)


@BYTES
@pytest.mark.parametrize("device", default_devices())
@pytest.mark.parametrize("tuned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_nan_is_quantised_to_the_lowest_code(dtype, device, tuned):
    x = np.resize(np.float32([np.nan, np.inf, -np.inf, 1]), 8192)
    model, feeds = model_of("QuantizeLinear", [x, *scaling(dtype, 0.5, 5)], {})
    [ours] = og.compile(og.load(model), device, tuned=tuned).run(feeds).values()
    np.testing.assert_array_equal(ours, plain_session(model).run(None, feeds)[0])
