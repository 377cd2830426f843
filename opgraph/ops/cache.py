"""Internal operators for a cache of keys or values in which each sample has a length of its own."""

from __future__ import annotations

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS, INT64
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.rules import require_rank, require_shape
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, where


@register_op("_CacheStarts")
class CacheStarts(Primitive):
    """The slot of each sample's first new token, given that of its last token.

    `sizes` has how many tokens are new, and how many slots the old cache and the new one have. A run fails unless
    the old cache holds all earlier tokens, and the new one has room for all.
    """

    dtypes = {"last": (INT64,), "sizes": (INT64,)}
    host_inputs = ("sizes",)

    def infer_shape(self, ctx: Context, last: Operand, sizes: Operand) -> Shape:
        require_shape(ctx, sizes, (3,))
        return last.shape


@register_op("_Appended")
class Appended(Primitive):
    """A cache of [batch, heads, slots, size]: the old one up to each sample's start, then the new rows, then zeros.

    `new` is [batch, length, heads, size], `starts` is [batch, 1], from `_CacheStarts`, and `slots` counts from 0.
    """

    dtypes = {"new": FLOATS, "starts": (INT64,), "slots": (INT64,), "old": "new"}

    def infer_shape(
        self, ctx: Context, new: Operand, starts: Operand, slots: Operand, old: Operand | None = None
    ) -> Shape:
        require_rank(ctx, new, 4)
        batch, length, heads, size = new.shape
        require_shape(ctx, starts, (batch, 1))
        ctx.require(length <= slots.size, f"the cache must have room for the {length} new tokens")
        if old is not None:
            require_rank(ctx, old, 4)
            require_shape(ctx, old, (batch, heads, old.shape[2], size))
        return batch, heads, slots.size, size

    def expand(self, g: Graph, new: Value, starts: Value, slots: Value, old: Value | None = None) -> Value:
        batch, length, heads, size = new.shape
        rows = apply("Pad", apply("Transpose", new, perm=(0, 2, 1, 3)), [0, 1], None, [2])  # the last is of zeros
        taken = apply("Min", slots - starts, length)
        if old is not None:
            rows, taken = apply("Concat", rows, old, axis=2), where(slots < starts, slots + (length + 1), taken)
        taken = apply("Expand", apply("Unsqueeze", taken, [1, 3]), [batch, heads, slots.size, size])
        return apply("GatherElements", rows, taken, axis=2)
