"""Gradients of convolution, pooling, resizing and sampling."""

import numpy as np
import onnxruntime
import pytest

import opgraph as og
from opgraph import dtypes
from opgraph.testing.gradients import gradient_fault

X, SIGNAL, VOLUME = "float32[N, 2, H, W]", "float32[N, C, W]", "float32[N, 2, 3, H, W]"
# Each stride leaves another remainder, and the largest batch is longer than a row.
SIZES = [{"N": 1, "C": 2, "H": 5, "W": 6}, {"N": 7, "C": 1, "H": 6, "W": 5}, {"N": 0, "C": 2, "H": 5, "W": 5}]


def case(op, *inputs, **attributes):
    """An input is a type, to be fed with floats; or a constant; or None."""
    shown = [x.tolist() if isinstance(x, np.ndarray) else x for x in inputs]
    return pytest.param(op, inputs, attributes, id=f"{op}{shown}{attributes or ''}".replace("float32", ""))


WINDOWS = [
    {"kernel_shape": [2, 3], "strides": [2, 1]},
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": True},
    {"kernel_shape": [3, 2], "pads": [2, 0, 0, 1], "dilations": [1, 2]},
    {"kernel_shape": [3, 2], "strides": [2, 3], "auto_pad": "SAME_UPPER"},
    {"kernel_shape": [2, 2], "auto_pad": "SAME_LOWER"},
]
CONVOLUTION = [
    case("Conv", X, "float32[3, 2, 3, 2]", "float32[3]", strides=[2, 3], pads=[1, 0, 2, 1]),
    case("Conv", X, "float32[4, 1, 2, 3]", group=2, dilations=[3, 2], strides=[2, 2]),
    case("Conv", X, "float32[C, 2, 1, 1]", "float32[C]"),
    case("Conv", X, "float32[1, 2, 1, 1]", strides=[3, 2], pads=[2, 0, 0, 3]),
    case("Conv", X, "float32[2, 1, 3, 2]", group=2, strides=[2, 1], auto_pad="SAME_LOWER"),
    case("Conv", SIGNAL, "float32[2, C, H]", strides=[2], auto_pad="SAME_UPPER"),
    case("Conv", VOLUME, "float32[1, 2, 2, 2, 2]", "float32[1]", strides=[1, 2, 3], auto_pad="VALID"),
    case("ConvTranspose", X, "float32[2, 3, 2, 2]", "float32[3]", strides=[2, 2]),
    case("ConvTranspose", X, "float32[2, 2, 3, 2]", group=2, strides=[2, 3], pads=[1, 0, 2, 1], output_padding=[1, 2]),
    case("ConvTranspose", X, "float32[2, 1, 1, 2]", strides=[3, 1], dilations=[1, 2], auto_pad="SAME_UPPER"),
    case("ConvTranspose", SIGNAL, "float32[C, 2, 3]", "float32[2]", strides=[2], output_shape=[12]),
    case("ConvTranspose", VOLUME, "float32[2, 1, 2, 1, 2]", auto_pad="SAME_LOWER"),
]
POOLING = [
    *(case(op, X, **window) for op in ("MaxPoolND", "AveragePool", "LpPool") for window in WINDOWS),
    *(case("AveragePool", X, count_include_pad=True, **window) for window in WINDOWS[1:4]),
    case("MaxPoolND", X, outputs=2, **WINDOWS[1]),
    case("MaxPoolND", VOLUME, outputs=2, kernel_shape=[2, 2, 2], storage_order=True),
    case("MaxPoolND", SIGNAL, kernel_shape=[3], strides=[2], ceil_mode=True),
    case("LpPool", SIGNAL, kernel_shape=[2], strides=[3], pads=[3, 0], ceil_mode=True, p=3),
    case("LpPool", SIGNAL, kernel_shape=[2], strides=[2], dilations=[2], ceil_mode=True, p=1),
    *(case(op, X, kernel_size=(3, 2), strides=2, pad_mode="same") for op in ("MaxPool", "AvgPool")),
    case("MaxPoolWithArgmaxV2", X, kernel_size=3, strides=(1, 2), pads=1, argmax_type="int32"),
    *(case("GlobalPool", X, mode=mode, pads=1) for mode in ("max", "avg_include_padding", "avg_exclude_padding")),
    case("GlobalPool", SIGNAL, mode="max", training=True),
    *(
        case(op, x)
        for op in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
        for x in (SIGNAL, "float32[N, C, 2, 1, H, W]")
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
OFFSETS = "float32[N, 16, H - 1, W - 1]"
SAMPLING = [
    *(
        case("GridSample", X, "float32[N, 3, C, 2]", mode=mode, padding_mode=padding, align_corners=corners)
        for mode, corners in (("linear", False), ("linear", True), ("cubic", False), ("nearest", True))
        for padding in ("zeros", "border", "reflection")
    ),
    case("GridSample", SIGNAL, "float32[N, H, 1]", mode="cubic", padding_mode="reflection", align_corners=True),
    case("GridSample", VOLUME, "float32[N, 2, 1, C, 3]"),
    case("AffineGrid", "float32[2, 2, 3]", [2, 1, 3, 4]),
    case("AffineGrid", "float32[1, 3, 4]", [1, 1, 2, 1, 3], align_corners=True),
    case(
        "DeformConv",
        X,
        "float32[4, 1, 2, 2]",
        OFFSETS,
        "float32[4]",
        "float32[N, 8, H - 1, W - 1]",
        group=2,
        offset_group=2,
    ),
    case(
        "DeformConv",
        "float32[N, 2, W]",
        "float32[1, 2, 2]",
        "float32[N, 2, W//2]",
        strides=[2],
        dilations=[2],
        pads=[1, 0],
    ),
    case("Col2Im", "float32[N, 12, 6]", [5, 4], [2, 3], strides=[2, 1], dilations=[2, 1], pads=[1, 0, 1, 0]),
    case("MaxUnpool", "float32[1, 1, 4]", [[[1, 6, 1, 4]]], kernel_shape=[2], strides=[2]),
    case(
        "MaxRoiPool",
        "float32[2, C, H, W]",
        np.float32([[1, 0, 1, 4, 3], [0, 3, 2, 12, 4], [1, 0, 0, 0, 0]]),
        pooled_shape=(2, 3),
    ),
]
REGIONS = [
    case("RoiAlign", "float32[2, C, H, W]", "float32[3, 4]", [1, 0, 1], output_height=2, spatial_scale=4.0, **more)
    for more in (
        {"sampling_ratio": 2},
        {"sampling_ratio": 2, "mode": "max"},
        {"output_width": 2, "coordinate_transformation_mode": "output_half_pixel"},
    )
]
CASES = CONVOLUTION + POOLING + RESIZING + SAMPLING + REGIONS
NEED_RANKS = {"AffineGrid", "Col2Im", "DeformConv", "GridSample"}


def build(op, inputs, attributes, *, ranks=True, dtype="float32"):
    """A graph, and a function from sizes to its feeds. Without `ranks`, constants are fed too."""
    g, operands, declared = og.Graph(), [], og.Graph()
    for index, x in enumerate(inputs):
        if isinstance(x, str):
            shape = declared.input(f"x{index}", x).shape
            x = g.input(f"x{index}", dtype, shape if ranks or op in NEED_RANKS else None)
        elif op == "MaxRoiPool":
            x = x.astype(dtype)
        elif x is not None and not ranks:
            x = np.asarray(x)
            x = g.input(f"c{index}", x.dtype, x.shape if op in NEED_RANKS else None, default=x)
        operands.append(x)
    y = g.apply(op, *operands, **attributes)
    g.output(y=y[0] if isinstance(y, tuple) else y)

    def feeds(sizes):
        random = np.random.default_rng(0)
        shapes = {name: og.dims.Binding(sizes).shape(x.shape) for name, x in declared.inputs.items()}
        return {name: random.uniform(-1.3, 1.3, shape).astype(dtype) for name, shape in shapes.items()}

    return g, feeds


def squared_gradient(g, wrt):
    g.output(loss=g.outputs["y"] * g.outputs["y"])
    return og.grad(g, of="loss", wrt=wrt)


@pytest.mark.parametrize(("op", "inputs", "attributes"), CASES)
def test_matches_finite_differences_and_keeps_sizes(op, inputs, attributes):
    g, feeds = build(op, inputs, attributes)
    assert gradient_fault(g, feeds(SIZES[1]), probes=6) is None
    derived = og.grad(g, of="y", wrt=list(g.inputs))
    for name, x in g.inputs.items():
        assert derived.outputs[f"grad_{name}"].type == x.type
    implied = {r.condition for r in g.requirements}
    assert not [r for r in derived.requirements if r.condition not in implied and "int32 workspace" not in r.why]
    assert len(derived.assumptions) == len(g.assumptions)


@pytest.mark.parametrize("op", ["GlobalLpPool", "LpPool"])
def test_a_norm_of_zeros_has_a_gradient_of_zero(op):
    g, _ = build(op, [SIGNAL], {"kernel_shape": [2]} if op == "LpPool" else {})
    out = og.compile(og.grad(g, of="y", wrt="x0")).run({"x0": np.float32([[[0, 0], [3, -4]]])})
    np.testing.assert_allclose(out["grad_x0"], [[[0, 0], [0.6, -0.8]]], rtol=1e-6)


def test_scales_that_move_the_samples_have_no_gradient():
    g, _ = build("Resize", [SIGNAL, None, "float32[3]"], {"mode": "linear"})
    with pytest.raises(og.OpGraphError, match="no gradient for its input scales"):
        og.grad(g, of="y", wrt="x2")


@pytest.mark.slow
@pytest.mark.parametrize(("op", "inputs", "attributes"), CASES)
def test_at_other_sizes_and_unknown_rank_on_both_devices(op, inputs, attributes):
    for sizes, ranks in zip(SIZES, (True, False, True)):
        g, feeds = build(op, inputs, attributes, ranks=ranks)
        assert gradient_fault(g, feeds(sizes), ("cpu", "gpu-emulated"), list(feeds(sizes)), probes=12) is None


@pytest.mark.slow
@pytest.mark.parametrize(("op", "inputs", "attributes"), CASES[: -len(REGIONS)])
def test_second_derivatives(op, inputs, attributes):
    g, feeds = build(op, inputs, attributes)
    assert gradient_fault(squared_gradient(g, list(g.inputs)), feeds(SIZES[0]), probes=6) is None


@pytest.mark.slow
@pytest.mark.parametrize(("op", "inputs", "attributes"), CONVOLUTION + POOLING + RESIZING)
def test_the_formulas_agree_with_the_kernels(op, inputs, attributes):
    g, feeds = build(op, inputs, attributes)
    derived = og.grad(g, of="y", wrt=list(g.inputs))
    names = ["ConvGradInput", "ConvGradFilter", "AveragePoolGrad", "AvgPoolGrad", "MaxPoolGrad"]
    names += ["ResizeGrad"] * ("keep_aspect_ratio_policy" not in attributes)
    results, expected = (
        og.compile(derived, tuned=False, kernels=dict.fromkeys(names, kernel)).run(feeds(SIZES[1]))
        for kernel in ("formula", "array")
    )
    for name, wanted in expected.items():
        np.testing.assert_allclose(results[name], wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("op", "inputs", "attributes"), [*CONVOLUTION[:9], POOLING[0], POOLING[6], *RESIZING[:4]])
def test_a_saved_gradient_runs_in_onnxruntime(op, inputs, attributes, tmp_path):
    g, feeds = build(op, inputs, attributes)
    derived, path = og.grad(g, of="y", wrt=list(g.inputs)), tmp_path / "gradient.onnx"
    og.save(derived, path)
    expected = og.compile(og.load(path), tuned=False).run(feeds(SIZES[1]))
    results = onnxruntime.InferenceSession(path).run(list(expected), feeds(SIZES[1]))
    for result, wanted in zip(results, expected.values()):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("op", "inputs", "attributes"), CASES)
def test_half_precision_agrees_with_double(op, inputs, attributes):
    def gradients(dtype, feeds):
        g, _ = build(op, inputs, attributes, dtype=dtype)
        exe = og.compile(og.grad(g, of="y", wrt=list(feeds)), tuned=False)
        results = exe.run({name: x.astype(dtype) for name, x in feeds.items()})
        assert {y.dtype for y in results.values()} == {np.dtype(dtype)}
        return np.concatenate([results[f"grad_{name}"].astype("float64").ravel() for name in feeds])

    feeds = build(op, inputs, attributes, dtype=dtypes.BFLOAT16)[1](SIZES[0])
    np.testing.assert_allclose(gradients(dtypes.BFLOAT16, feeds), gradients("float64", feeds), rtol=0.03, atol=0.03)
