"""Sliding windows and their adjoints, in ONNX's operators: for gradients, and for the expansions that are saved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opgraph import dims
from opgraph.builder import Value
from opgraph.dims import Size
from opgraph.dtypes import FLOATS, INT64, accumulator
from opgraph.infer.windows import Window
from opgraph.ops.building_blocks.basics import (
    apply,
    cast_like,
    full_like,
    reshape_like,
    reshaped,
    sizes_at,
    sum_over,
    where,
)


def at_winners(x: Value, positions: Value, first_axis: int) -> Value:
    """The cells of x at positions that count through its axes from `first_axis` on."""
    rows = (apply("Flatten", value, axis=first_axis) for value in (x, positions))
    return reshape_like(apply("GatherElements", *rows, axis=1), positions)


def added_in_planes(x: Value, positions: Value, dy: Value) -> Value:
    """Zeros shaped like x, plus each dy at its position in its plane. Halves are summed in float32."""
    dtype = accumulator(x.dtype) if x.dtype in FLOATS else x.dtype
    planes, places, terms = (apply("Flatten", value, axis=2) for value in (x, positions, dy))
    places = apply("Cast", places, to=INT64)
    places = where(places < 0, sizes_at(planes, 1), places)  # an error, where Scatter would count from the end
    zeros, terms = full_like(planes, 0, dtype), apply("Cast", terms, to=dtype)
    return reshape_like(cast_like(apply("ScatterElements", zeros, places, terms, axis=1, reduction="add"), x), x)


def signed_power(x: Value, exponent: int) -> Value:
    """sign(x)*abs(x)**exponent."""
    return x**exponent if exponent % 2 else apply("Sign", x) * x**exponent


def correlated(image: Value, w: Value, windows: Sequence[Window], groups: int) -> Value:
    """Each window of the image times the filters."""
    ends = [dims.maximum(window.after, 0) + window.stride for window in windows]  # Conv needs at least one window
    padded = _padded(image, [window.before for window in windows], ends)
    return _cut(apply("Conv", padded, w, group=groups, **_steps(windows)), [(0, window.count) for window in windows])


def spread(cells: Value, w: Value, windows: Sequence[Window], groups: int) -> Value:
    """The image to which each cell adds a scaled copy of its filter, in its window."""
    full = apply("ConvTranspose", cells, w, group=groups, **_steps(windows))
    bounds = [(window.before, window.before + window.length) for window in windows]
    ends = [dims.maximum(stop - size, 0) for (_, stop), size in zip(bounds, full.shape[2:])]
    return _cut(_padded(full, [0] * len(ends), ends), bounds)


def filter_gradient(image: Value, cells: Value, windows: Sequence[Window], groups: int) -> Value:
    """The sum of the windows, each times its cell: a convolution by the cells, whose channels are the batch."""
    (batch, channels, *lengths), rank = image.shape, len(image.shape)
    grouped = reshaped(image, batch, groups, channels // groups, *lengths)
    turned = apply("Transpose", grouped, perm=[2, 1, 0, *range(3, rank + 1)])
    turned = reshaped(turned, channels // groups, groups * batch, *lengths)
    taps = [Window(w.length, w.count, w.dilation, w.stride, w.before, w.after, w.kernel) for w in windows]
    swap = [1, 0, *range(2, rank)]
    return apply("Transpose", correlated(turned, apply("Transpose", cells, perm=swap), taps, groups), perm=swap)


def shared_out(dy: Value, windows: Sequence[Window], with_padding: bool) -> Value:
    """The image in which each dy is shared among the cells of its window."""
    g, (batch, channels, *counts) = dy.graph, dy.shape
    shares = apply("Cast", reshaped(dy, batch * channels, 1, *counts), to=accumulator(dy.dtype))
    for axis, w in enumerate(windows):
        low, high = (-w.before, w.length + w.after) if with_padding else (0, w.length)
        starts = reshaped(g.apply("Range", 0, w.count, 1), w.count, *[1] * (len(windows) - axis))
        cells = starts * w.stride - w.before + list(range(0, w.span, w.dilation))
        shares /= sum_over(cast_like((cells >= low) & (cells < high), shares), [-1], keepdims=False)
    ones = apply("Expand", g.constant(1, shares.dtype), [1, 1, *(w.kernel for w in windows)])
    return cast_like(reshaped(spread(shares, ones, windows, 1), batch, channels, *(w.length for w in windows)), dy)


def _steps(windows: Sequence[Window]) -> dict[str, Any]:
    return {"strides": [w.stride for w in windows], "dilations": [w.dilation for w in windows]}


def _padded(x: Value, befores: Sequence[Size], afters: Sequence[Size]) -> Value:
    return apply("Pad", x, [0, 0, *befores, 0, 0, *afters])


def _cut(x: Value, bounds: Sequence[tuple[Size, Size]]) -> Value:
    return apply("Slice", x, *zip(*bounds), list(range(2, 2 + len(bounds))))
