"""What keeps the channels last between convolutions, and its tuned kernels, against onnxruntime."""

import re

import numpy as np
import onnxruntime
import pytest
from test_passes import Net

import opgraph as og
from opgraph import ops


def image(channels, *lengths):
    g = Net()
    return g, g.input("x", "float32", ("N", channels, *lengths))


def assert_matches_onnxruntime(g, shapes, tmp_path, **settings):
    og.save(g, tmp_path / "m.onnx")
    session, exe = onnxruntime.InferenceSession(tmp_path / "m.onnx"), og.compile(g, threads=2, **settings)
    for shape in shapes:
        feeds = {"x": g.array(*shape)}
        for result, expected in zip(exe.run(feeds).values(), session.run(None, feeds), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5, strict=True)
    return exe


def scaled(*scales, **attributes):
    return lambda x: ops.Resize(**attributes)(x, None, np.float32(scales))


def padded(pads, *more, **attributes):
    return lambda x: ops.Pad(**attributes)(x, pads, *more)


def padded_to_even(x):
    return ops.Pad(mode="edge")(x, ops.Concat(axis=0)([0, 0], ops.Mod()(ops.Shape(start=2)(x), 2)), None, [2, 3])


def sized_by_shape(x):
    return ops.Resize(mode="linear", axes=[-2, -1])(x, None, None, ops.Shape(start=2)(x) + 3)


WINDOW = {"kernel_shape": (3, 2), "strides": (2, 1), "pads": (1, 0, 1, 1)}
BETWEEN = [
    ops.AveragePool(**WINDOW),
    ops.AveragePool(**WINDOW, count_include_pad=True, ceil_mode=True),
    ops.AveragePool(kernel_shape=(2, 2), dilations=(2, 3)),
    padded([0, 0, 1, 2, 0, 0, 3, 0], 1.5),
    padded([0, 0, 2, -1, 0, 0, -2, 3], mode="reflect"),
    padded([0, 0, 0, 2, 0, 0, 0, 1], mode="wrap"),
    padded_to_even,
    scaled(1, 1, 2, 2),
    scaled(1, 1, 1.5, 1, mode="linear", coordinate_transformation_mode="align_corners"),
    scaled(1, 1, 0.5, 2.5, mode="cubic"),
    scaled(1, 1, 0.5, 0.5, mode="linear", antialias=True),
    sized_by_shape,
]


@pytest.mark.parametrize("between", [*BETWEEN, padded([2, 3], None, [1])])
def test_only_the_ends_are_transposed(between):
    g, x = image(4, "H", "W")
    g.output(y=g.conv(between(g.conv(x, 4)), 4))
    first, _, middle, _, last = [name for name in g.op_names() if name not in ("Shape", "Mod", "Add", "Concat")]
    assert (first, last) == ("Transpose", "Transpose")
    assert middle in ("_AveragePool", "Pad", "Resize")
    g.check(x=(1, 4, 7, 9))


@pytest.mark.slow
@pytest.mark.parametrize("channels", [3, 44])
@pytest.mark.parametrize("between", BETWEEN)
def test_the_tuned_kernels_agree(between, channels, tmp_path):
    g, x = image(4, "H", "W")
    g.output(y=g.conv(between(g.conv(x, channels)), 4))
    [name] = {"_AveragePool", "Pad", "Resize"}.intersection(g.op_names())
    exe = assert_matches_onnxruntime(g, [(2, 4, 8, 10), (3, 4, 41, 35)], tmp_path)
    assert re.search(f"{name} .*: numba", exe.explain())


@pytest.mark.slow
@pytest.mark.parametrize("change", BETWEEN[3:])
def test_pad_and_resize_are_tuned_with_the_channels_first_too(change, tmp_path):
    g, x = image(3, "H", "W")
    g.output(y=change(x))
    assert_matches_onnxruntime(
        g, [(2, 3, 8, 10), (1, 3, 71, 65)], tmp_path, kernels={"Pad": "numba", "Resize": "numba"}
    )


@pytest.mark.slow
def test_equal_layers_keep_their_own_padding(tmp_path):
    g, x = image(64, 16)
    g.output(a=padded([0, 1, 0, 0, 0, 0])(x), b=padded([0, 0, 0, 0, 1, 0])(x))
    assert_matches_onnxruntime(g, [(9, 64, 16)], tmp_path)


def test_a_last_resize_comes_after_the_transpose():
    g, x = image(4, "H", "W")
    g.output(y=scaled(1, 1, 4, 4)(g.conv(x, 4)))
    assert g.op_names() == ["Transpose", "_Conv", "Transpose", "Resize"]


@pytest.mark.parametrize(("value", "auto_pad"), [(None, "NOTSET"), (0.0, "VALID"), (0.0, "SAME_UPPER"), (1.0, "VALID")])
def test_a_border_of_zeros_joins_the_convolution(value, auto_pad):
    g, x = image(4, "H", "W")
    conv = ops.Conv(auto_pad=auto_pad, strides=(2, 2), pads=(1, 0, 0, 2) if auto_pad == "NOTSET" else None)
    g.output(y=conv(padded([2, 0, 1, 4], value, [-1, 2])(x), g.weights(5, 4, 3, 3)))
    assert ("Pad" in g.op_names()) == (bool(value) or auto_pad == "SAME_UPPER")
    g.check(x=(2, 4, 5, 6))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("channels", "kernel", "attributes"),
    [
        (44, (3, 3), {"pads": (1, 1, 1, 1)}),
        (32, (2, 3), {"pads": (3, 4, 0, 5), "dilations": (2, 1), "strides": (3, 1)}),
        (5, (5, 5), {"pads": (2, 4, 2, 4), "strides": (2, 2), "dilations": (1, 2)}),
        (37, (11,), {"pads": (10, 0), "strides": (2,)}),
    ],
)
def test_depthwise_convolution(channels, kernel, attributes, tmp_path):
    g, x = image(channels, *"HW"[: len(kernel)])
    first, second, third = (ops.Conv(group=channels, **attributes)(x, g.weights(channels, 1, *kernel)) for _ in "abc")
    g.output(a=ops.Clip()(first + g.weights(channels, *[1] * len(kernel)), -0.5, 1.0))
    g.output(b=ops.HardSwish()(second + third))
    shapes = [(2, channels, *lengths[-len(kernel) :]) for lengths in ((1, 1), (3, 2), (5, 7), (33, 70))]
    assert_matches_onnxruntime(g, shapes, tmp_path)
