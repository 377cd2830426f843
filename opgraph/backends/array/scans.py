"""Running totals, and ranking, along an axis."""

from __future__ import annotations

from opgraph import ops
from opgraph.backends.array.common import along, array_kernel, in_float32, stable_order
from opgraph.backends.device import Array, ArrayModule, HostArray


@array_kernel("CumSum", "CumProd")
@in_float32
def cumulative(xp: ArrayModule, op: ops.CumSum | ops.CumProd, x: Array, which: HostArray) -> Array:
    axis = which.item() % x.ndim
    direction = along(axis, slice(None, None, -1 if op.reverse else 1))
    totals = (xp.cumsum if isinstance(op, ops.CumSum) else xp.cumprod)(x[direction], axis=axis, dtype=x.dtype)
    if op.exclusive:
        totals = xp.roll(totals, 1, axis)
        totals[along(axis, 0)] = op.neutral
    return totals[direction]


@array_kernel("TopK")
@in_float32
def top_k(xp: ArrayModule, op: ops.TopK, x: Array, k: HostArray) -> tuple[Array, Array]:
    axis = op.axis % x.ndim
    # Negating would misplace NaN and the lowest integer. Reversing before and after a stable sort keeps ties in order.
    direction = along(axis, slice(None, None, -1 if op.largest else 1))
    order = stable_order(xp, x[direction], axis)[direction][along(axis, slice(k.item()))]
    indices = x.shape[axis] - 1 - order if op.largest else order
    return xp.take_along_axis(x, indices, axis), indices.astype(xp.int64, copy=False)
