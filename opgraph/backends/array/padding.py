"""Operators that enlarge a tensor by repeating it, or by adding a border."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from opgraph import ops
from opgraph.backends.array.common import along, array_kernel
from opgraph.backends.device import Array, ArrayModule, HostArray


@array_kernel("Expand")
def expand(xp: ArrayModule, op: ops.Expand, x: Array, shape: HostArray) -> Array:
    return xp.broadcast_to(x, xp.broadcast_shapes(x.shape, tuple(shape.tolist())))


@array_kernel("Tile")
def tile(xp: ArrayModule, op: ops.Tile, x: Array, repeats: HostArray) -> Array:
    return xp.tile(x, tuple(repeats.tolist()))


@array_kernel("Pad")
def pad(
    xp: ArrayModule, op: ops.Pad, x: Array, pads: HostArray, value: Array | None, axes: HostArray | None, *, out: Array
) -> None:
    offsets = _offsets(x.ndim, pads, axes)
    if op.mode == "constant":
        _place(x, offsets, 0 if value is None else value.reshape(()), out)
        return
    for axis, offset in offsets:
        length = out.shape[axis]
        x = x[along(axis, slice(max(-offset, 0), length - offset))]
        if x.shape[axis] < length:
            x = xp.take(x, _folded(xp, xp.arange(length) - max(offset, 0), x.shape[axis], op.mode), axis=axis)
    out[...] = x


def _offsets(rank: int, pads: HostArray, axes: HostArray | None) -> Iterable[tuple[int, int]]:
    """Returns each padded axis, with the width before it."""
    return zip(range(rank) if axes is None else [axis % rank for axis in axes.ravel().tolist()], pads.tolist())


def padding_cells(
    op: ops.Pad, shape: tuple[int, ...], padded: tuple[int, ...], pads: HostArray, axes: HostArray | None
) -> dict[int, HostArray]:
    """Returns, for each axis that changes, the cell that each place copies, or -1 for the constant."""
    cells = {}
    for axis, offset in _offsets(len(shape), pads, axes):
        if offset or shape[axis] != padded[axis]:
            places, start = np.arange(padded[axis]) - offset, max(-offset, 0)
            if op.mode == "constant":
                cells[axis] = np.where((places >= 0) & (places < shape[axis]), places, -1)
            else:
                kept = min(shape[axis], padded[axis] - offset) - start
                cells[axis] = start + _folded(np, places - start, kept, op.mode)
    return cells


def _folded(xp: ArrayModule, places: Array, length: int, mode: str) -> Array:
    """Returns, for places that may lie outside an axis, the places inside it that they repeat."""
    if mode == "wrap":
        return places % length
    if mode == "edge" or length == 1:
        return xp.clip(places, 0, length - 1)
    last = length - 1
    return last - xp.abs(places % (2 * last) - last)


@array_kernel("CenterCropPad")
def center_crop_pad(xp: ArrayModule, op: ops.CenterCropPad, x: Array, shape: HostArray, *, out: Array) -> None:
    _place(x, enumerate(int((new - old) / 2) for old, new in zip(x.shape, out.shape)), 0, out)


def _place(x: Array, offsets: Iterable[tuple[int, int]], fill: Array | int, out: Array) -> None:
    """Copies x into `out`, moved by an offset on some axes, and fills what it does not cover."""
    for axis, offset in offsets:
        start, stop = max(offset, 0), max(offset + x.shape[axis], 0)
        if start:
            out[along(axis, slice(start))] = fill
        if stop < out.shape[axis]:
            out[along(axis, slice(stop, None))] = fill
        out = out[along(axis, slice(start, stop))]
        x = x[along(axis, slice(start - offset, start - offset + out.shape[axis]))]
    out[...] = x
