"""Operators that make a tensor from attributes, sizes and a few numbers."""

from __future__ import annotations

from opgraph import ops
from opgraph.backends.array.common import array_kernel, select
from opgraph.backends.device import Array, ArrayModule, HostArray
from opgraph.dtypes import FLOAT64, FLOATS, HALVES, INT64


@array_kernel("ConstantOfShape")
def constant_of_shape(xp: ArrayModule, op: ops.ConstantOfShape, shape: HostArray, *, out: Array) -> Array:
    return xp.broadcast_to(xp.full((), op.fill.item(), out.dtype), tuple(shape.tolist()))


@array_kernel("Range")
def range_(xp: ArrayModule, op: ops.Range, start: HostArray, limit: HostArray, delta: HostArray, *, out: Array) -> None:
    steps = xp.arange(out.size).astype(op.stash_type if out.dtype in HALVES else out.dtype, copy=False)
    out[...] = steps * delta.item() + start.item()


@array_kernel("EyeLike")
def eye_like(xp: ArrayModule, op: ops.EyeLike, x: Array, *, out: Array) -> Array:
    return (diagonal_numbers(xp, x) == op.k).astype(out.dtype)


def diagonal_numbers(xp: ArrayModule, x: Array) -> Array:
    """For each place in the last two axes, how far it is above the main diagonal."""
    return xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None]


@array_kernel("OneHot")
def one_hot(xp: ArrayModule, op: ops.OneHot, indices: Array, depth: HostArray, values: Array) -> Array:
    length, axis = int(depth.item()), op.axis % (indices.ndim + 1)
    beyond_int64 = indices.dtype in FLOATS or indices.dtype == "uint64"  # a cast could bring those into range
    chosen = xp.expand_dims(xp.trunc(indices.astype(FLOAT64)) if beyond_int64 else indices.astype(INT64), axis)
    places = xp.arange(length).reshape((length,) + (1,) * (indices.ndim - axis))
    off_and_on = values.reshape(2)
    return select(xp, xp.where(chosen < 0, chosen + length, chosen) == places, off_and_on[1:], off_and_on[:1])
