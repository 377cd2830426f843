"""Operators that read or write elements at places that another tensor lists."""

from __future__ import annotations

import math

import numpy as np

from opgraph import ops
from opgraph.backends.array.common import array_kernel, check_indices
from opgraph.backends.device import Array, ArrayModule, Stream
from opgraph.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, INT64
from opgraph.errors import KernelError

_UFUNCS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@array_kernel("GatherElements")
def gather_elements(xp: ArrayModule, op: ops.GatherElements, x: Array, indices: Array, *, stream: Stream) -> Array:
    return xp.take(x, _element_numbers(stream, indices, x.shape, op.axis % x.ndim))


@array_kernel("GatherND")
def gather_nd(xp: ArrayModule, op: ops.GatherND, x: Array, indices: Array, *, stream: Stream) -> Array:
    end = op.batch_dims + indices.shape[-1]
    numbers = _slice_numbers(stream, indices, x.shape, op.batch_dims)
    return xp.take(x.reshape(-1, *x.shape[end:]), numbers, axis=0)


@array_kernel("ScatterElements")
def scatter_elements(
    xp: ArrayModule, op: ops.ScatterElements, x: Array, indices: Array, updates: Array, *, out: Array, stream: Stream
) -> None:
    out[...] = x
    if updates.size:
        numbers = _element_numbers(stream, indices, x.shape, op.axis % x.ndim)
        scatter(xp, op.reduction, out.reshape(-1), numbers.ravel(), updates.ravel())


@array_kernel("ScatterND")
def scatter_nd(
    xp: ArrayModule, op: ops.ScatterND, x: Array, indices: Array, updates: Array, *, out: Array, stream: Stream
) -> None:
    out[...] = x
    if updates.size:
        rows = (-1, *x.shape[indices.shape[-1] :])
        numbers = _slice_numbers(stream, indices, x.shape, 0)
        scatter(xp, op.reduction, out.reshape(rows), numbers.ravel(), updates.reshape(rows))


@array_kernel("TensorScatter")
def tensor_scatter(
    xp: ArrayModule, op: ops.TensorScatter, x: Array, update: Array, starts: Array | None, *, out: Array, stream: Stream
) -> None:
    out[...] = x
    if not update.size:
        return
    axis = op.axis % x.ndim
    batch, room, length = x.shape[0], x.shape[axis], update.shape[axis]
    starts = xp.zeros(batch, INT64) if starts is None else starts
    if op.mode == "linear":
        stream.fail_if(
            (starts < 0) | (starts > room - length), f"a write index must be in [0, {room - length}]", starts
        )
    places = (starts[:, None] % room + xp.arange(length)) % room
    xp.moveaxis(out, axis, 1)[xp.arange(batch)[:, None], places] = xp.moveaxis(update, axis, 1)


def _from_front(stream: Stream, indices: Array, length: int) -> Array:
    """Checks indices, and returns them counted from the front. They are in range even if the check fails late."""
    if not length:
        raise KernelError("no index is in range for an axis that is empty")
    check_indices(stream, indices, length)
    return indices.astype(INT64, copy=False) % length


def _element_numbers(stream: Stream, indices: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Returns the place, in a flattened array of this shape, of each element that `indices` addresses."""
    numbers = _from_front(stream, indices, shape[axis]) * math.prod(shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        if other != axis and size > 1:
            offsets = stream.xp.arange(size) * math.prod(shape[other + 1 :])
            numbers += offsets.reshape((size,) + (1,) * (len(shape) - other - 1))
    return numbers


def _slice_numbers(stream: Stream, indices: Array, shape: tuple[int, ...], shared: int) -> Array:
    """Returns the place of each slice that a row of `indices` addresses, with the axes before it flattened."""
    xp, batch = stream.xp, shape[:shared]
    numbers = xp.arange(math.prod(batch)).reshape(batch + (1,) * (indices.ndim - 1 - shared))
    for column, length in enumerate(shape[shared : shared + indices.shape[-1]]):
        numbers = numbers * length + _from_front(stream, indices[..., column], length)
    return xp.broadcast_to(numbers, indices.shape[:-1])


def scatter(xp: ArrayModule, reduction: str, target: Array, rows: Array, updates: Array) -> None:
    """Reduces each `updates[i]` into `target[rows[i]]`. Rows may repeat."""
    if reduction == "none":
        target[rows] = updates
    elif reduction == "mean":
        target[...] = _scattered_mean(xp, target, rows, updates)
    elif target.dtype in HALVES:
        wide = target.astype(FLOAT32)
        scatter(xp, reduction, wide, rows, updates.astype(FLOAT32))
        target[...] = wide
    elif xp is np or (reduction == "add" and target.dtype.itemsize >= 4):
        getattr(xp, _UFUNCS[reduction]).at(target, rows, updates)
    else:
        _scatter_by_sorting(xp, getattr(xp, _UFUNCS[reduction]), target, rows, updates)


def _scatter_by_sorting(xp: ArrayModule, combine: np.ufunc, target: Array, rows: Array, updates: Array) -> None:
    """Scatters without atomic instructions: sorts by row, and scans so that a row's last update has the total."""
    order = xp.argsort(rows)
    rows, totals, stride = rows[order], updates[order], 1
    while stride < rows.size:
        same_row = (rows[stride:] == rows[:-stride]).reshape((-1,) + (1,) * (totals.ndim - 1))
        totals[stride:] = xp.where(same_row, combine(totals[:-stride], totals[stride:]), totals[stride:])
        stride *= 2
    target[rows] = combine(target[rows], totals[xp.searchsorted(rows, rows, side="right") - 1])


def _scattered_mean(xp: ArrayModule, x: Array, rows: Array, updates: Array) -> Array:
    counts = xp.ones(len(x), INT64)
    scatter(xp, "add", counts, rows, xp.ones_like(rows))
    wide = FLOAT64 if x.dtype in FLOATS else x.dtype if x.dtype.itemsize == 8 else INT64
    x, updates = x.astype(wide), updates.astype(wide, copy=False)
    counts = counts.astype(wide).reshape((-1,) + (1,) * (x.ndim - 1))
    if wide == FLOAT64:
        scatter(xp, "add", x, rows, updates)
        return x / counts
    # Quotients and remainders are summed apart, since the integers themselves may overflow.
    quotients, remainders = x // counts, x % counts
    scatter(xp, "add", quotients, rows, updates // counts[rows])
    scatter(xp, "add", remainders, rows, updates % counts[rows])
    return quotients + remainders // counts
