"""Moves between the layouts of attention heads, as nodes. Gradient rules are written with them."""

from __future__ import annotations

from opgraph.builder import Value
from opgraph.ops.building_blocks.basics import apply, known, reshape_like, reshaped


def split_heads(x: Value, heads: int | None) -> Value:
    """x as [batch, heads, length, size]."""
    if len(x.shape) == 4:
        return x
    assert heads
    batch, length, hidden = x.shape
    return apply("Transpose", reshaped(x, batch, length, heads, hidden // heads), perm=(0, 2, 1, 3))


def join_heads(x: Value, like: Value) -> Value:
    """Undoes `split_heads(like)`."""
    return x if len(like.shape) == 4 else reshape_like(apply("Transpose", x, perm=(0, 2, 1, 3)), like)


def stack_heads(x: Value, keys: Value) -> Value:
    """x with the heads that share one of the keys as a single, longer head."""
    (batch, heads, length, size), shared = x.shape, keys.shape[1]
    if known(x, heads == shared):
        return x
    return reshaped(x, batch, shared, heads // shared * length, size)
