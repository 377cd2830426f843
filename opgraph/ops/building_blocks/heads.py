"""Moves between the layouts of attention heads, as nodes. Gradient rules and expansions are written with them."""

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


def merged_heads(x: Value) -> Value:
    """[batch, heads, length, size] as [batch, length, heads * size]."""
    batch, heads, length, size = x.shape
    return reshaped(apply("Transpose", x, perm=(0, 2, 1, 3)), batch, length, heads * size)


def per_head_product(a: Value, b: Value, swapped: bool = False, repeats: bool = True) -> Value:
    """a @ b, where several heads of a may share each one of b, whose last two axes may have to be `swapped` first.

    With `repeats`, the heads of b are repeated as exporters do it, which the tuned attention takes in at no cost.
    """
    (batch, heads, rows, _), (_, shared, *matrix) = a.shape, b.shape
    if repeats and not known(a, heads == shared):
        copies = apply("Expand", apply("Unsqueeze", b, [2]), [1, 1, heads // shared, 1, 1])
        b = reshaped(copies, batch, heads, *matrix)
    stacked = stack_heads(a, b)
    y = stacked @ (apply("Transpose", b, perm=(0, 1, 3, 2)) if swapped else b)
    return y if stacked is a else reshaped(y, batch, heads, rows, y.shape[3])
