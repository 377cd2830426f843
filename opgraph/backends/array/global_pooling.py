"""Pooling with one window over all the spatial axes."""

from __future__ import annotations

from typing import Any

from opgraph import ops
from opgraph.backends.array.argmax import first_winner, take_winner
from opgraph.backends.array.common import array_kernel, in_float32
from opgraph.backends.array.pooling import add_at_winners, check_positions
from opgraph.backends.device import Array, ArrayModule, Stream
from opgraph.dtypes import INT32


def _planes(x: Array) -> tuple[Array, tuple[int, ...]]:
    """Returns x with its spatial axes joined into one, and the pooled shape."""
    return x.reshape(*x.shape[:2], -1), x.shape[:2] + (1,) * (x.ndim - 2)


@array_kernel("GlobalPool", "GlobalAveragePool", "GlobalMaxPool")
@in_float32
def global_pool(xp: ArrayModule, op: Any, x: Array) -> Any:
    planes, shape = _planes(x)
    if not (isinstance(op, ops.GlobalMaxPool) or getattr(op, "mode", None) == "max"):
        return (planes.sum(axis=2) / op.divisor(x.shape[2:])).reshape(shape)
    last_nan = xp.where(planes != planes, xp.arange(planes.shape[2]), -1).max(axis=2)
    winner = xp.where(last_nan >= 0, last_nan, first_winner(xp, planes, 2, largest=True))
    y = take_winner(xp, planes, winner, 2).reshape(shape)
    return (y, winner.astype(INT32).reshape(shape)) if getattr(op, "has_workspace", False) else y


@array_kernel("GlobalPoolGrad")
@in_float32
def global_pool_grad(
    xp: ArrayModule, op: ops.GlobalPoolGrad, x: Array, dy: Array, workspace: Array | None, *, stream: Stream
) -> Array:
    if workspace is None:
        return xp.broadcast_to(dy / op.divisor(x.shape[2:]), x.shape)
    check_positions(stream, x, workspace, "workspace")
    return add_at_winners(xp, x, dy, workspace)


@array_kernel("GlobalLpPool")
@in_float32
def global_lp_pool(xp: ArrayModule, op: ops.GlobalLpPool, x: Array) -> Array:
    planes, shape = _planes(x)
    return ((xp.abs(planes) ** op.p).sum(axis=2) ** (1 / op.p)).reshape(shape)
