"""Gradients of convolution, pooling, resizing and sampling."""

import numpy as np
import onnxruntime
import pytest
from one_node import assert_exact_and_demands_nothing_new, build, case, each, for_cases

import opgraph as og
from opgraph import dtypes
from opgraph.testing.gradients import gradient_fault

X, SIGNAL, VOLUME = "[N, 2, H, W]", "[N, C, W]", "[N, 2, 3, H, W]"
# Each stride leaves another remainder, and the largest batch is longer than a row.
SIZES = [{"N": 1, "C": 2, "H": 5, "W": 6}, {"N": 7, "C": 1, "H": 6, "W": 5}, {"N": 0, "C": 2, "H": 5, "W": 5}]


WINDOWS = [
    {"kernel_shape": [2, 3], "strides": [2, 1]},
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": True},
    {"kernel_shape": [3, 2], "pads": [2, 0, 0, 1], "dilations": [1, 2]},
    {"kernel_shape": [3, 2], "strides": [2, 3], "auto_pad": "SAME_UPPER"},
    {"kernel_shape": [2, 2], "auto_pad": "SAME_LOWER"},
]
CONVOLUTION = [
    case("Conv", X, "[3, 2, 3, 2]", "[3]", strides=[2, 3], pads=[1, 0, 2, 1]),
    case("Conv", X, "[4, 1, 2, 3]", group=2, dilations=[3, 2], strides=[2, 2]),
    case("Conv", X, "[C, 2, 1, 1]", "[C]"),
    case("Conv", X, "[1, 2, 1, 1]", strides=[3, 2], pads=[2, 0, 0, 3]),
    case("Conv", X, "[2, 1, 3, 2]", group=2, strides=[2, 1], auto_pad="SAME_LOWER"),
    case("Conv", SIGNAL, "[2, C, H]", strides=[2], auto_pad="SAME_UPPER"),
    case("Conv", VOLUME, "[1, 2, 2, 2, 2]", "[1]", strides=[1, 2, 3], auto_pad="VALID"),
    case("ConvTranspose", X, "[2, 3, 2, 2]", "[3]", strides=[2, 2]),
    case("ConvTranspose", X, "[2, 2, 3, 2]", group=2, strides=[2, 3], pads=[1, 0, 2, 1], output_padding=[1, 2]),
    case("ConvTranspose", X, "[2, 1, 1, 2]", strides=[3, 1], dilations=[1, 2], auto_pad="SAME_UPPER"),
    case("ConvTranspose", SIGNAL, "[C, 2, 3]", "[2]", strides=[2], output_shape=[12]),
    case("ConvTranspose", VOLUME, "[2, 1, 2, 1, 2]", auto_pad="SAME_LOWER"),
]
WITH_FORMULAS = [
    case("MaxPoolWithArgmaxV2", X, kernel_size=3, strides=(1, 2), pads=1, argmax_type="int32"),
    case("MaxPoolWithArgmaxV2", X, kernel_size=2, dilation=(2, 1), pads=(0, 1), ceil_mode=True),
    *(case("GlobalPool", X, mode=mode, pads=1) for mode in ("max", "avg_include_padding", "avg_exclude_padding")),
    case("GlobalPool", SIGNAL, mode="max", training=True),
]
POOLING = [
    *(case(op, X, **window) for op in ("MaxPoolND", "AveragePool", "LpPool") for window in WINDOWS),
    *(case("AveragePool", X, count_include_pad=True, **window) for window in WINDOWS[1:4]),
    case("MaxPoolND", X, outputs=2, **WINDOWS[1]),
    case("MaxPoolND", VOLUME, outputs=2, kernel_shape=[2, 2, 2], storage_order=True),
    case("MaxPoolND", SIGNAL, kernel_shape=[3], strides=[2], ceil_mode=True),
    case("LpPool", SIGNAL, kernel_shape=[2], strides=[3], pads=[3, 0], ceil_mode=True, p=3),
    case("LpPool", SIGNAL, kernel_shape=[2], strides=[2], dilations=[2], ceil_mode=True, p=1),
    case("LpPool", X, kernel_shape=[2, 1], strides=[3, 2], dilations=[3, 2], pads=[1, 1, 1, 2], ceil_mode=True),
    *each("MaxPool AvgPool", X, kernel_size=(3, 2), strides=2, pad_mode="same"),
    *WITH_FORMULAS,
    *(
        case(op, x)
        for op in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
        for x in (SIGNAL, "[N, C, 2, 1, H, W]")
    ),
    case("GlobalLpPool", X, p=3),
]
TRANSFORMS = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_half_pixel_for_nn"
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 3.0}
RESIZING = [
    case("Resize", X, None, np.float32([1, 1, 2, 2]), coordinate_transformation_mode="asymmetric"),
    case("Resize", X, None, np.float32([0.7, 1.7]), axes=[2, -1], mode="linear"),
    *(
        case("Resize", X, None, None, [3, 11], axes=[2, 3], mode=mode, coordinate_transformation_mode=transform)
        for mode, transform in zip(["nearest", "linear", "cubic"] * 2, TRANSFORMS.split())
    ),
    case("Resize", X, None, None, [2, 1], axes=[2, 3], mode="linear", antialias=True),
    case("Resize", SIGNAL, None, None, [4], axes=[2], mode="cubic", antialias=True, exclude_outside=True),
    case("Resize", X, None, None, [4, 9], axes=[2, 3], mode="linear", keep_aspect_ratio_policy="not_larger"),
    case("Resize", X, np.float32([-0.3, 0.9, 0.6, 0.2]), None, [4, 7], axes=[2, 3], mode="linear", **CROP),
    case("Resize", SIGNAL, np.float32([2, 3]), None, [4], axes=[2], **CROP),
    case("Resize", SIGNAL, None, None, [0], axes=[2]),
]
OFFSETS = "[N, 16, H - 1, W - 1]"
SAMPLING = [
    *(
        case("GridSample", X, "[N, 3, C, 2]", mode=mode, padding_mode=padding, align_corners=corners)
        for mode, corners in (("linear", False), ("linear", True), ("cubic", False), ("nearest", True))
        for padding in ("zeros", "border", "reflection")
    ),
    case("GridSample", SIGNAL, "[N, H, 1]", mode="cubic", padding_mode="reflection", align_corners=True),
    case("GridSample", VOLUME, "[N, 2, 1, C, 3]"),
    case("AffineGrid", "[2, 2, 3]", [2, 1, 3, 4]),
    case("AffineGrid", "[1, 3, 4]", [1, 1, 2, 1, 3], align_corners=True),
    case(
        "DeformConv",
        X,
        "[4, 1, 2, 2]",
        OFFSETS,
        "[4]",
        "[N, 8, H - 1, W - 1]",
        group=2,
        offset_group=2,
    ),
    case(
        "DeformConv",
        "[N, 2, W]",
        "[1, 2, 2]",
        "[N, 2, W//2]",
        strides=[2],
        dilations=[2],
        pads=[1, 0],
    ),
    case("Col2Im", "[N, 12, 6]", [5, 4], [2, 3], strides=[2, 1], dilations=[2, 1], pads=[1, 0, 1, 0]),
    case("MaxUnpool", "[1, 1, 4]", [[[1, 6, 1, 4]]], kernel_shape=[2], strides=[2]),
    case(
        "MaxRoiPool",
        "[2, C, H, W]",
        [[1.0, 0, 1, 4, 3], [0, 3, 2, 12, 4], [1, 0, 0, 0, 0]],
        pooled_shape=(2, 3),
    ),
]
REGIONS = [
    case("RoiAlign", "[2, C, H, W]", "[3, 4]", [1, 0, 1], output_height=2, spatial_scale=4.0, **more)
    for more in (
        {"sampling_ratio": 2},
        {"sampling_ratio": 2, "mode": "max"},
        {"output_width": 2, "coordinate_transformation_mode": "output_half_pixel"},
    )
]
CASES = CONVOLUTION + POOLING + RESIZING + SAMPLING + REGIONS
NEED_RANKS = {"AffineGrid", "Col2Im", "DeformConv", "GridSample"}


def image_case(op, inputs, attributes, sizes=SIZES[1], dtype="float32", **known):
    """Floats are small, so that most points of a grid lie in the image."""
    return build(op, inputs, attributes, sizes, dtype, draw="small", **known)


def squared_gradient(g, wrt):
    g.output(loss=g.outputs["y"] * g.outputs["y"])
    return og.grad(g, of="loss", wrt=wrt)


@for_cases(CASES)
def test_matches_finite_differences_and_keeps_sizes(op, inputs, attributes):
    g, feeds = image_case(op, inputs, attributes)
    assert gradient_fault(g, feeds, probes=6) is None
    assert_exact_and_demands_nothing_new(g, og.grad(g, of="y", wrt=list(feeds)), feeds)


@pytest.mark.parametrize("op", ["GlobalLpPool", "LpPool"])
def test_a_norm_of_zeros_has_a_gradient_of_zero(op):
    g, _ = image_case(op, [SIGNAL], {"kernel_shape": [2]} if op == "LpPool" else {})
    out = og.compile(og.grad(g, of="y", wrt="x0")).run({"x0": np.float32([[[0, 0], [3, -4]]])})
    np.testing.assert_allclose(out["grad_x0"], [[[0, 0], [0.6, -0.8]]], rtol=1e-6)


def test_scales_that_move_the_samples_have_no_gradient():
    g, _ = image_case("Resize", [SIGNAL, None, "[3]"], {"mode": "linear"})
    with pytest.raises(og.OpGraphError, match="no gradient for its input scales"):
        og.grad(g, of="y", wrt="x2")


@pytest.mark.slow
@for_cases(CASES)
def test_at_other_sizes_and_unknown_rank_on_both_devices(op, inputs, attributes):
    for sizes, known in zip(SIZES, (True, False, True)):
        g, feeds = image_case(op, inputs, attributes, sizes, ranks=known or op in NEED_RANKS, constants=known)
        assert gradient_fault(g, feeds, ("cpu", "gpu-emulated"), list(feeds), probes=12) is None


@pytest.mark.slow
@for_cases(CASES[: -len(REGIONS)])
def test_second_derivatives(op, inputs, attributes):
    g, feeds = image_case(op, inputs, attributes, SIZES[0])
    assert gradient_fault(squared_gradient(g, list(g.inputs)), feeds, probes=6) is None


@pytest.mark.slow
@for_cases(CONVOLUTION + POOLING + RESIZING)
def test_the_formulas_agree_with_the_kernels(op, inputs, attributes):
    g, feeds = image_case(op, inputs, attributes)
    derived = og.grad(g, of="y", wrt=list(g.inputs))
    names = ["ConvGradInput", "ConvGradFilter", "AveragePoolGrad", "AvgPoolGrad", "MaxPoolGrad"]
    names += ["MaxPoolWithArgmaxV2", "MaxPoolGradWithArgmaxV2", "GlobalPool", "GlobalPoolGrad"]
    names += ["ResizeGrad"] * ("keep_aspect_ratio_policy" not in attributes)
    results, expected = (
        og.compile(derived, tuned=False, kernels=dict.fromkeys(names, kernel)).run(feeds)
        for kernel in ("formula", "array")
    )
    for name, wanted in expected.items():
        np.testing.assert_allclose(results[name], wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@for_cases([*CONVOLUTION[:9], *POOLING[:2], POOLING[6], *WITH_FORMULAS, *RESIZING[:4]])
def test_a_saved_gradient_runs_in_onnxruntime(op, inputs, attributes, tmp_path):
    g, feeds = image_case(op, inputs, attributes)
    derived, path = og.grad(g, of="y", wrt=list(g.inputs)), tmp_path / "gradient.onnx"
    og.save(derived, path)
    expected = og.compile(derived, tuned=False).run(feeds)
    results = onnxruntime.InferenceSession(path).run(list(expected), feeds)
    for result, wanted in zip(results, expected.values()):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@for_cases(CASES)
def test_half_precision_agrees_with_double(op, inputs, attributes):
    def gradients(dtype, feeds):
        g, _ = image_case(op, inputs, attributes, dtype=dtype)
        exe = og.compile(og.grad(g, of="y", wrt=list(feeds)), tuned=False)
        results = exe.run({name: x.astype(dtype) for name, x in feeds.items()})
        assert {y.dtype for name, y in results.items() if name != "y1"} == {np.dtype(dtype)}
        return np.concatenate([results[f"grad_{name}"].astype("float64").ravel() for name in feeds])

    _, feeds = image_case(op, inputs, attributes, SIZES[0], dtypes.BFLOAT16)
    np.testing.assert_allclose(gradients(dtypes.BFLOAT16, feeds), gradients("float64", feeds), rtol=0.03, atol=0.03)
