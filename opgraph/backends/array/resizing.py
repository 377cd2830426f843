"""Resize, one axis at a time: every mode is separable."""

from __future__ import annotations

import functools
import math
import operator

import attrs
import numpy as np

from opgraph import dtypes
from opgraph.backends.array.common import along, array_kernel, saturated, widened
from opgraph.backends.array.interpolation import cubic_filter, cubic_taps, linear_taps, working_dtype
from opgraph.backends.device import Array, ArrayModule, HostArray
from opgraph.dtypes import FLOAT32, FLOAT64, INT64, DType
from opgraph.ops.resizing import Resizing

_FLOAT32_POSITIONS = 2**22  # past this, float32 cannot place a point between two cells


@attrs.frozen
class _Axis:
    number: int
    length: int
    size: int  # in the output
    scale: float
    start: float
    end: float

    @property
    def is_unchanged(self) -> bool:
        return (self.size, self.scale, self.start, self.end) == (self.length, 1, 0, 1)


@array_kernel("Resize")
def resize(
    xp: ArrayModule,
    op: Resizing,
    x: Array,
    roi: HostArray | None,
    scales: HostArray | None,
    sizes: HostArray | None,
    *,
    out: Array,
) -> None:
    axes = [axis for axis in _axes(op, x.shape, out.shape, roi, scales, sizes) if not axis.is_unchanged]
    axes.sort(key=_turn)
    blends = op.mode != "nearest" and axes
    y = x.astype(working_dtype(x.dtype), copy=False) if blends else x
    outside = []
    for axis in axes:
        position, inside = _reads(xp, op, axis, y.dtype)
        if inside is not None:
            outside.append(~inside.reshape(-1, *[1] * (x.ndim - 1 - axis.number)))
        y = _blend(xp, op, y, axis, position) if blends else _take(xp, y, axis, _nearest(xp, op, position))
    if outside:
        fill = xp.full((), op.extrapolation_value, FLOAT64)
        y = xp.where(functools.reduce(operator.or_, outside), _narrowed(xp, fill, y.dtype), y)
    out[...] = _narrowed(xp, y, out.dtype)


@array_kernel("ResizeGrad")
def resize_grad(
    xp: ArrayModule,
    op: Resizing,
    x: Array,
    dy: Array,
    roi: HostArray | None,
    scales: HostArray | None,
    sizes: HostArray | None,
) -> Array:
    if not dy.size:
        return xp.zeros_like(x)
    axes = [axis for axis in _axes(op, x.shape, dy.shape, roi, scales, sizes) if not axis.is_unchanged]
    dy = widened(dy)
    # The reverse of Resize's order, for the same reasons.
    for axis in sorted(axes, key=_turn, reverse=True):
        dx = xp.zeros((*dy.shape[: axis.number], axis.length, *dy.shape[axis.number + 1 :]), dy.dtype)
        for cells, readers, weights in _rounds(op, axis, dy.dtype):
            terms = xp.take(dy, xp.asarray(readers), axis=axis.number)
            if op.mode != "nearest":
                terms *= xp.asarray(weights).reshape(-1, *[1] * (dy.ndim - 1 - axis.number))
            is_range = cells[-1] - cells[0] < len(cells)
            dx[along(axis.number, slice(cells[0], cells[-1] + 1) if is_range else xp.asarray(cells))] += terms
        dy = dx
    return dy.astype(x.dtype, copy=False)


def resizing_taps(
    op: Resizing,
    shape: tuple[int, ...],
    resized: tuple[int, ...],
    scales: HostArray | None,
    sizes: HostArray | None,
    dtype: DType = FLOAT32,
) -> dict[int, tuple[HostArray, HostArray]]:
    """Returns, for each axis that changes, the cells to blend and their weights as [size, taps]."""
    taps = {}
    for axis in _axes(op, shape, resized, None, scales, sizes):
        if not axis.is_unchanged:
            cells, weights = _taps(op, axis, _reads(np, op, axis, dtype)[0])
            taps[axis.number] = np.clip(cells.T, 0, axis.length - 1).astype(INT64), weights.T
    return taps


def _taps(op: Resizing, axis: _Axis, position: HostArray) -> tuple[HostArray, HostArray]:
    """`_filter` on the host, for "nearest" too."""
    if op.mode == "nearest":
        return _nearest(np, op, position)[None], np.ones((1, axis.size))
    return _filter(np, op, axis, position)


@functools.lru_cache(maxsize=64)
def _rounds(op: Resizing, axis: _Axis, dtype: DType) -> list[tuple[HostArray, HostArray, HostArray]]:
    """Returns an axis's reads as rounds of (cells, readers, weights). No round has a cell twice, so `+=` is safe."""
    position, inside = _reads(np, op, axis, dtype)
    cells, weights = _taps(op, axis, position)
    taps, readers = np.nonzero(weights if inside is None else np.where(inside, weights, 0))
    cells, weights = np.clip(cells[taps, readers], 0, axis.length - 1).astype(INT64), weights[taps, readers]
    order = np.argsort(cells, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(cells[order], cells[order])
    parts = np.split(order[np.argsort(turns, kind="stable")], np.cumsum(np.bincount(turns)))[:-1]
    return [(cells[part], readers[part], weights[part].astype(dtype)) for part in parts]


def _turn(axis: _Axis) -> tuple[bool, int]:
    """Returns a sort key for the axes: shrink first, and handle the slow last axis while the tensor is smallest."""
    return axis.size > axis.length, -axis.number if axis.size > axis.length else axis.number


def _axes(
    op: Resizing,
    shape: tuple[int, ...],
    resized: tuple[int, ...],
    roi: HostArray | None,
    scales: HostArray | None,
    sizes: HostArray | None,
) -> list[_Axis]:
    numbers = [axis % len(shape) for axis in op.axes or range(len(shape))]
    count, lengths, results = len(numbers), [shape[i] for i in numbers], [resized[i] for i in numbers]
    if scales is not None and scales.size:
        factors = scales.tolist()
    elif sizes is not None and op.keep_aspect_ratio_policy != "stretch":
        factors = [float(op.common_scale(lengths, sizes.tolist()))] * count
    else:
        factors = [size / length for size, length in zip(results, lengths)]
    bounds = roi.ravel().tolist() if op.crops and roi is not None and roi.size else [0] * count + [1] * count
    return list(map(_Axis, numbers, lengths, results, factors, bounds, bounds[count:]))


def _reads(xp: ArrayModule, op: Resizing, axis: _Axis, dtype: DType) -> tuple[Array, Array | None]:
    """Returns the positions to read an axis at and, for a crop, which of them are inside the input."""
    # Float32 positions pick the same nearest cells as the runtimes that models are made with.
    wide = (op.mode != "nearest" and dtype == FLOAT64) or max(axis.size, axis.length) > _FLOAT32_POSITIONS
    position = _positions(xp, op, axis, FLOAT64 if wide else FLOAT32)
    if not op.crops:
        return position, None
    inside = (position >= 0) & (position <= axis.length - 1)
    return xp.where(inside, position, 0), inside


def _positions(xp: ArrayModule, op: Resizing, axis: _Axis, dtype: DType) -> Array:
    """Returns where in the input each cell of the output lies."""
    cell, last = xp.arange(axis.size, dtype=dtype), axis.length - 1
    match op.coordinate_transformation_mode:
        case "asymmetric":
            return cell / axis.scale
        case "align_corners":
            return cell * last / max(axis.size - 1, 1)
        case "tf_half_pixel_for_nn":
            return (cell + 0.5) / axis.scale
        case "tf_crop_and_resize" if axis.size == 1:
            return cell + (axis.start + axis.end) / 2 * last
        case "tf_crop_and_resize":  # in float64, so that rounding does not push the far end outside
            share = cell.astype(FLOAT64) / (axis.size - 1)
            return ((axis.start * (1 - share) + axis.end * share) * last).astype(dtype)
        case "pytorch_half_pixel" if axis.size == 1:
            return cell
        case "half_pixel_symmetric":
            return (axis.length / 2 - 0.5 + (cell.astype(FLOAT64) + 0.5 - axis.size / 2) / axis.scale).astype(dtype)
    return (cell + 0.5) / axis.scale - 0.5


def _nearest(xp: ArrayModule, op: Resizing, position: Array) -> Array:
    if op.nearest_mode == "round_prefer_floor":
        return xp.ceil(position - 0.5)
    if op.nearest_mode == "round_prefer_ceil":
        return xp.floor(position + 0.5)
    return getattr(xp, op.nearest_mode)(position)


def _filter(xp: ArrayModule, op: Resizing, axis: _Axis, position: Array) -> tuple[Array, Array]:
    """Returns the cells to blend and their weights, each as [taps, size]."""
    stretched = op.antialias and axis.scale < 1
    if stretched:
        reach = math.ceil((1 if op.mode == "linear" else 2) / axis.scale)
        cells = xp.floor(position) + xp.arange(1 - reach, reach + 1, dtype=position.dtype)[:, None]
        distance = xp.abs(cells - position) * axis.scale
        weights = xp.maximum(1 - distance, 0) if op.mode == "linear" else cubic_filter(xp, distance, op.cubic_coeff_a)
    else:
        if op.mode == "linear":
            taps = linear_taps(xp, xp.clip(position, 0, axis.length - 1))
        else:
            taps = cubic_taps(xp, position, op.cubic_coeff_a)
        cells, weights = map(xp.stack, zip(*taps))
    if op.exclude_outside:
        weights = xp.where((cells >= 0) & (cells < axis.length), weights, 0)
    if op.exclude_outside or stretched:
        weights = weights / weights.sum(axis=0)
    return cells, weights


def _blend(xp: ArrayModule, op: Resizing, x: Array, axis: _Axis, position: Array) -> Array:
    cells, weights = _filter(xp, op, axis, position)
    terms = _take(xp, x, axis, cells)  # the axis has become [taps, size]
    terms *= weights.astype(x.dtype, copy=False).reshape(*weights.shape, *[1] * (x.ndim - 1 - axis.number))
    if len(weights) == 2:  # much quicker than a reduction over so short an axis
        return terms[along(axis.number, 0)] + terms[along(axis.number, 1)]
    return terms.sum(axis=axis.number)


def _take(xp: ArrayModule, x: Array, axis: _Axis, cells: Array) -> Array:
    """Returns those cells of x along the axis. A cell outside it gives the nearest edge."""
    return xp.take(x, xp.clip(cells, 0, axis.length - 1).astype(INT64), axis=axis.number)


def _narrowed(xp: ArrayModule, y: Array, dtype: DType) -> Array:
    """Converts to the output's dtype. Floats become integers by rounding, and stop at the dtype's limits."""
    if y.dtype != dtype and dtype in dtypes.INTEGERS:
        return saturated(xp, xp.rint(y), dtype)
    return y.astype(dtype, copy=False)
