"""Convolutions and resampling, on random problems, against onnxruntime."""

import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from random_problems import Draw, named

import opgraph as og
from opgraph import ops
from opgraph.backends.array import tiling
from opgraph.testing.contenders import default_devices
from opgraph.testing.emulator import count_transfers

ROUNDS = 40


def window_counts(kernel, lengths, dilations, strides, pads):
    axes = zip(kernel, lengths, dilations, strides, pads, pads[len(kernel) :])
    return [(n + a + b - d * (k - 1) - 1) // s + 1 for k, n, d, s, a, b in axes]


def conv(draw):
    kernel, lengths, attributes = draw.geometry(draw.int(1, 4))
    group, channels, filters = draw.ints(1, 3, 3)
    if not draw.int(0, 2):
        attributes = {
            "strides": draw.ints(1, 2, len(kernel)),
            "auto_pad": draw.pick("SAME_UPPER", "SAME_LOWER", "VALID"),
        }
    x, w = draw.floats(2, group * channels, *lengths), draw.floats(group * filters, channels, *kernel)
    return "Conv", [x, w, draw.maybe(draw.floats(len(w)))], {**attributes, "group": group}


def conv_transpose(draw):
    rank, (group, channels, filters) = draw.int(1, 3), draw.ints(1, 3, 3)
    kernel, lengths, strides = draw.ints(3, 5, rank), draw.ints(3, 5, rank), draw.ints(1, 3, rank)
    attributes = draw.pick(
        {"pads": draw.ints(0, 2, 2 * rank), "output_padding": [draw.int(0, s - 1) for s in strides]},
        {"auto_pad": draw.pick("SAME_UPPER", "SAME_LOWER", "VALID")},
        {"output_shape": [s * n - draw.int(0, s - 1) for s, n in zip(strides, lengths)]},
    )
    if "output_shape" not in attributes:
        attributes["dilations"] = draw.ints(1, 2, rank)
    x, w = draw.floats(2, group * channels, *lengths), draw.floats(group * channels, filters, *kernel)
    bias = draw.maybe(draw.floats(group * filters))
    return "ConvTranspose", [x, w, bias], {**attributes, "group": group, "strides": strides}


def deform_conv(draw):
    kernel, lengths, attributes = draw.geometry(2)
    counts, group, parts = window_counts(kernel, lengths, **attributes), draw.int(1, 3), draw.int(1, 3)
    x, w, taps = draw.floats(2, 6, *lengths), draw.floats(2 * group, 6 // group, *kernel), parts * np.prod(kernel)
    offset, mask = 3 * draw.floats(2, 2 * taps, *counts), draw.maybe(draw.floats(2, taps, *counts))
    inputs = [x, w, offset, draw.maybe(draw.floats(len(w))), mask]
    return "DeformConv", inputs, {**attributes, "group": group, "offset_group": parts}


def col2im(draw):
    kernel, lengths, attributes = draw.geometry(2)  # onnxruntime gets some volumes wrong
    x = draw.floats(2, 2 * np.prod(kernel), np.prod(window_counts(kernel, lengths, **attributes)))
    return "Col2Im", [x, np.array(lengths), np.array(kernel)], attributes


def resize(draw):
    mode, lengths = draw.pick("nearest", "linear", "cubic"), draw.ints(4, 11, 2)
    transformation = draw.pick(
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    )
    attributes = {"mode": mode, "coordinate_transformation_mode": transformation, "axes": [2, 3]}
    if mode == "nearest":
        attributes["nearest_mode"] = draw.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    else:
        attributes |= {"antialias": draw.int(0, 1), "cubic_coeff_a": draw.pick(-0.5, -0.75)}
        attributes["exclude_outside"] = draw.int(0, int(mode == "cubic"))
    x = draw.floats(2, 2, *lengths)
    if draw.int(0, 1):
        return "Resize", [x, None, np.float32([draw.pick(0.3, 0.5, 0.7, 1.75, 2, 3.1) for _ in lengths])], attributes
    sizes = np.array(draw.ints(1, 16, 2))
    if not draw.int(0, 3):
        attributes |= {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
        return "Resize", [x, draw.floats(4, low=-0.2, high=1.2), None, sizes + 11], attributes
    return "Resize", [x, None, None, sizes], attributes


def grid_sample(draw):
    mode = draw.pick("linear", "nearest", "cubic")
    rank, padding = 2 if mode == "cubic" else draw.int(2, 3), draw.pick("zeros", "border", "reflection")
    x, grid = draw.floats(2, 3, *draw.ints(2, 5, rank)), 3 * draw.floats(2, *draw.ints(1, 4, rank), rank)
    return "GridSample", [x, grid], {"mode": mode, "padding_mode": padding, "align_corners": draw.int(0, 1)}


def affine_grid(draw):
    rank = draw.int(2, 3)
    size = np.array([2, 3, *draw.ints(2, 4, rank)])
    return "AffineGrid", [draw.floats(2, rank, rank + 1), size], {"align_corners": draw.int(0, 1)}


def regions(draw):
    corner = draw.floats(5, 2, low=-3, high=9)
    return np.hstack([corner, corner + draw.floats(5, 2, low=0, high=9)])


def roi_align(draw):
    attributes = {
        "mode": draw.pick("avg", "max"),
        "coordinate_transformation_mode": draw.pick("half_pixel", "output_half_pixel"),
        "output_height": draw.int(1, 3),
        "output_width": draw.int(1, 3),
        "sampling_ratio": draw.pick(0, 0, 1, 2),
        "spatial_scale": draw.pick(1.0, 0.5),
    }
    return "RoiAlign", [draw.floats(2, 3, 7, 9), regions(draw), np.array(draw.ints(0, 1, 5))], attributes


def max_roi_pool(draw):
    rois = np.column_stack([np.float32(draw.ints(0, 1, 5)), regions(draw)])
    attributes = {"pooled_shape": draw.ints(1, 4, 2), "spatial_scale": draw.pick(1.0, 0.5)}
    return "MaxRoiPool", [draw.floats(2, 3, 7, 9), rois], attributes


def non_max_suppression(draw):
    boxes, scores = draw.floats(2, 20, 4, low=0), draw.floats(2, 3, 20).round(1)
    limits = [np.array([draw.int(1, 20)]), draw.floats(1, low=0, high=0.6), draw.maybe(np.float32([0.2]))]
    return "NonMaxSuppression", [boxes, scores, *limits], {"center_point_box": draw.int(0, 1)}


def run_onnxruntime(op, inputs, attributes):
    helper, (names, feeds) = onnx.helper, named(inputs)
    declared = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), None) for n, x in feeds.items()
    ]
    node = helper.make_node(op, names, ["y"], **attributes)
    graph = helper.make_graph([node], op, declared, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]


def compiled(op, inputs, attributes, device):
    g, (names, feeds) = og.Graph(), named(inputs)
    values = {name: g.input(name, x.dtype, x.shape) for name, x in feeds.items()}
    g.output(y=g.apply(op, *map(values.get, names), **attributes))
    executable = og.compile(g, device, kernels={op: "array"})
    return lambda: executable.run(feeds)["y"]


CONVOLUTIONS = [conv, conv_transpose, deform_conv]
OTHERS = [col2im, resize, grid_sample, affine_grid, roi_align, max_roi_pool, non_max_suppression]


@pytest.mark.parametrize("problem", CONVOLUTIONS + OTHERS)
def test_agrees_with_onnxruntime(problem, monkeypatch):
    for seed in range(ROUNDS):
        case = problem(Draw(seed))
        expected = run_onnxruntime(*case)
        monkeypatch.setattr(tiling, "_CPU_SCRATCH", 10 ** (2 + seed % 4))  # so that every axis gets cut
        for device in default_devices():
            actual = compiled(*case, device)()
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, err_msg=f"seed {seed}, {case[2]}", strict=True)


@pytest.mark.parametrize("problem", [*CONVOLUTIONS, grid_sample])
def test_a_gpu_downloads_only_the_result(problem):
    if "gpu-emulated" not in default_devices():
        pytest.skip("needs the emulated GPU")
    run = compiled(*problem(Draw(0)), "gpu-emulated")
    run()
    with count_transfers() as transfers:
        run()
    assert transfers.downloads == 1


@pytest.mark.parametrize("seed", range(10))
def test_col2im_of_a_volume_adds_each_cell_of_each_block(seed):
    draw = Draw(seed)
    kernel, lengths, attributes = draw.geometry(3)
    blocks, expected = draw.floats(*kernel, *window_counts(kernel, lengths, **attributes)), np.zeros(lengths)
    for index, value in np.ndenumerate(blocks):
        cell = np.multiply(index, attributes["dilations"] + attributes["strides"]).reshape(2, 3).sum(axis=0)
        cell -= attributes["pads"][:3]
        if ((cell >= 0) & (cell < lengths)).all():
            expected[*cell] += value
    y = ops.Col2Im(**attributes)(blocks.reshape(1, np.prod(kernel), -1), np.array(lengths), np.array(kernel))
    np.testing.assert_allclose(y[0, 0], expected, atol=1e-5)


def test_conv_never_holds_all_of_its_columns():
    x, w = np.ones((1, 8, 1, 100_000), "float32"), np.ones((1, 8, 1, 50), "float32")  # 160 MB of columns
    run = compiled("Conv", [x, w], {}, "cpu")
    tracemalloc.start()
    try:
        y, peak = run(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (y == 400).all()
    assert peak < 30e6


@pytest.mark.parametrize("scale", [0.1, 0.25, 0.7, 1.1, 1.75, 3])
def test_resize_multiplies_in_float32_whether_or_not_it_has_a_formula(scale):
    g = og.Graph()
    g.output(y=ops.Resize()(g.input("x", "uint8", ("L",)), None, np.float32([scale])))
    executable = og.compile(g)
    for length in range(1, 60):
        y = executable.run({"x": np.zeros(length, "uint8")})["y"]
        assert len(y) == int(np.float32(length) * np.float32(scale))


def test_resize_follows_scales_that_are_computed_from_sizes():
    g = og.Graph()
    x, like = g.input("x", "float32", ("N", "H")), g.input("like", "float32", ("K",))
    scales = g.apply("Cast", g.apply("Shape", like), to="float32") / 2
    y = ops.Resize(axes=[1])(x, None, scales)
    g.output(y=y)
    assert str(y.type) == "float32[N, (H*K)//2]"
    assert og.compile(g).run({"x": np.ones((2, 5), "float32"), "like": np.ones(3, "float32")})["y"].shape == (2, 7)


def test_resize_keeps_the_axes_whose_scales_it_knows():
    g = og.Graph()
    scales = ops.Concat(axis=0)(g.constant([1, 2], "float32"), g.input("scale", "float32", (1,)))
    y = ops.Resize()(g.input("x", "float32", ("N", "H", "W")), None, scales)
    g.output(y=y)
    assert [str(size) for size in y.shape[:2]] == ["N", "2*H"]
    executable = og.compile(g)
    for scale, width in [(0.7, 7), (1.5, 15)]:
        feeds = {"x": np.ones((1, 2, 10), "float32"), "scale": np.float32([scale])}
        assert executable.run(feeds)["y"].shape == (1, 4, width)


def test_an_infinity_at_the_edge_does_not_leak_into_the_zeros_outside():
    x, grid = np.full((1, 1, 2), np.inf, "float32"), np.float32([[[-9], [np.inf]]])
    assert ops.GridSample()(x, grid).tolist() == [[[0, 0]]]
