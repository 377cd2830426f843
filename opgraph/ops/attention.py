"""The operators of a transformer's attention block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import FLOATS, INT64, DType
from opgraph.infer import Context, DTypeAttribute, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import match, require_broadcasts_to, require_rank, require_shape
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import (
    apply,
    at_full_precision,
    full_like,
    recast,
    reshape_like,
    size_as_float,
    sum_over,
    where,
)
from opgraph.ops.building_blocks.heads import join_heads, split_heads, stack_heads
from opgraph.ops.linalg import transposed

__all__ = ["Attention", "RotaryEmbedding"]


def by_head(ctx: Context, x: Operand, heads: int | None, attribute: str) -> Shape:
    """(batch, heads, length, head size), of that shape itself or of (batch, length, heads * head size)."""
    require_rank(ctx, x, 3, 4)
    if x.rank == 4:
        return x.shape
    if heads is None or heads < 1:
        ctx.fail(f"{x.name} has rank 3, so {attribute} must be given, and be at least 1")
    batch, length, hidden = x.shape
    ctx.require(hidden % heads == 0, f"the last size of {x.name}, {hidden}, must fill {heads} heads")
    return batch, heads, length, hidden // heads


@register_op("Attention")
class Attention(Primitive):
    """softmax(scale * q @ k.T + mask) @ v for each head. Several heads of q may share one of k and v.

    q, k and v are [batch, heads, length, size], or [batch, length, heads * size] with the heads as attributes.
    `past_key` and `past_value` go in front of k and v. Alternatively, `valid_keys` says how many keys of each sample
    are no padding, and the queries are then the last of those. A bool mask is true where a key is seen; keys past
    the end of any mask are not. A query that sees no key gives zeros.

    The optional outputs are all keys, all values, and the scores at the stage that `qk_matmul_output_mode` names:
    0 scaled, 1 capped, 2 masked, 3 after softmax.
    """

    is_causal: Flag = False
    q_num_heads: int | None = None
    kv_num_heads: int | None = None
    scale: float | None = None
    softcap: float = 0.0
    softmax_precision: DTypeAttribute | None = None  # never less than float32
    left_window_size: int = -1
    right_window_size: int = -1
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0

    dtypes = {"q": FLOATS, "k": "q", "v": FLOATS, "past_key": "q", "past_value": "v", "valid_keys": (INT64,)}
    optional_outputs = 3

    def infer_shape(
        self,
        ctx: Context,
        q: Operand,
        k: Operand,
        v: Operand,
        mask: Operand | None = None,
        past_key: Operand | None = None,
        past_value: Operand | None = None,
        valid_keys: Operand | None = None,
    ) -> tuple[Shape, ...]:
        ctx.require(min(self.left_window_size, self.right_window_size) >= -1, "a window size must be at least -1")
        ctx.require((past_key is None) == (past_value is None), "past_key and past_value must be given together")
        ctx.require(past_key is None or valid_keys is None, "valid_keys cannot be given with past_key")
        batch, heads, queries, size = by_head(ctx, q, self.q_num_heads, "q_num_heads")
        require_rank(ctx, k, q.rank)
        require_rank(ctx, v, q.rank)
        k_batch, shared, keys, k_size = by_head(ctx, k, self.kv_num_heads, "kv_num_heads")
        *v_front, v_size = by_head(ctx, v, self.kv_num_heads, "kv_num_heads")
        batch = match(ctx, batch, k_batch, "q and k must have the same batch size")
        size = match(ctx, size, k_size, "q and k must have the same head size")
        for given, wanted, what in zip(v_front, (batch, shared, keys), ("batch size", "number of heads", "length")):
            match(ctx, given, wanted, f"k and v must have the same {what}")
        ctx.require(shared >= 1, "k needs at least one head")
        ctx.require(heads % shared == 0, f"the {heads} heads of q must be a multiple of the {shared} of k")
        if past_key is not None:
            require_rank(ctx, past_key, 4)
            require_shape(ctx, past_key, (batch, shared, past_key.shape[2], size))
            require_shape(ctx, past_value, (batch, shared, past_key.shape[2], v_size))
            keys += past_key.shape[2]
        require_shape(ctx, valid_keys, (batch,))
        if mask is not None and mask.has_rank and mask.rank:
            ctx.require(mask.shape[-1] <= keys, f"mask cannot cover more than the {keys} keys")
            require_broadcasts_to(ctx, mask, (batch, heads, queries, mask.shape[-1]))
        y = (batch, heads, queries, v_size) if q.rank == 4 else (batch, queries, heads * v_size)
        return y, (batch, shared, keys, size), (batch, shared, keys, v_size), (batch, heads, queries, keys)

    def infer_type(self, ctx: Context, q: Operand, k: Operand, v: Operand, *_: Operand | None) -> tuple[DType, ...]:
        return q.dtype, q.dtype, v.dtype, q.dtype

    @at_full_precision
    def grad(self, g: Graph, dy: Sequence[Value], y: Sequence[Value], *inputs: Any) -> list[Value | None]:
        q, k, v, _, past_key, *_ = inputs
        _, keys, values, weights = self._at_stage(3, inputs)
        queries, dresult = split_heads(q, self.q_num_heads), stack_heads(split_heads(dy[0], self.q_num_heads), keys)
        dweights = reshape_like(dresult @ transposed(values), weights)
        dproducts, dmask = self._through_scores(dweights, weights, dy[3] if len(dy) > 3 else None, inputs)
        dproducts = stack_heads(dproducts, keys)
        size = size_as_float(apply("Max", apply("Shape", queries, start=3), 1), q)
        scale = size**-0.5 if self.scale is None else self.scale
        dq = join_heads(reshape_like(dproducts @ keys * scale, queries), q)
        dkeys = transposed(dproducts) @ stack_heads(queries, keys) * scale
        dvalues = transposed(stack_heads(weights, keys)) @ dresult
        dkeys, dvalues = (sum(dy[index : index + 1], part) for index, part in enumerate((dkeys, dvalues), 1))
        if past_key is None:
            return [dq, join_heads(dkeys, k), join_heads(dvalues, v), dmask]
        lengths = [past_key.shape[2], k.shape[-2]]
        (dpast_key, dk), (dpast_value, dv) = (g.apply("Split", part, lengths, axis=2) for part in (dkeys, dvalues))
        return [dq, join_heads(dk, k), join_heads(dv, v), dmask, dpast_key, dpast_value]

    def _at_stage(self, stage: int, inputs: Sequence[Value | None]) -> tuple[Value, ...]:
        """All four outputs, computed again, so that the forward node need not keep its scores."""
        return tuple(recast(self, Attention, qk_matmul_output_mode=stage)(*inputs, outputs=4))

    def _through_scores(
        self, dweights: Value, weights: Value, dshown: Value | None, inputs: Sequence[Value | None]
    ) -> tuple[Value, Value | None]:
        """The gradients for the scaled products and for the mask. That of the fourth output joins at its stage."""

        def joined(stage: int, dscores: Value) -> Value:
            if dshown is None or stage != self.qk_matmul_output_mode:
                return dscores
            return dscores + (where(self._at_stage(2, inputs)[3] > -math.inf, dshown) if stage == 2 else dshown)

        dweights, mask, dmask = joined(3, dweights), inputs[3], None
        dmasked = joined(2, weights * (dweights - sum_over(dweights * weights, [3])))
        if mask is not None and mask.dtype in FLOATS:
            widths = apply("Concat", apply("Shape", mask, start=-1), apply("Shape", weights, start=3), axis=0)
            dmask = apply("Slice", dmasked, [0], apply("Gather", widths, [0]), [3])  # a scalar covers all keys
        dcapped = joined(1, dmasked)
        if self.softcap:
            dcapped *= 1 - (self._at_stage(1, inputs)[3] / self.softcap) ** 2
        return joined(0, dcapped), dmask


@register_op("_PackedAttention")
class PackedAttention(Primitive):
    """`_Attention` of the three thirds of qkv[batch, length, 3 * heads * size], as [batch, length, heads * size]."""

    heads: int
    scale: float = 1.0

    dtypes = {"qkv": FLOATS, "mask": "qkv"}

    def infer_shape(self, ctx: Context, qkv: Operand, mask: Operand | None = None) -> Shape:
        require_rank(ctx, qkv, 3)
        batch, _, length, size = by_head(ctx, qkv, 3 * self.heads, "heads")
        require_broadcasts_to(ctx, mask, (batch, self.heads, length, length))
        return batch, length, self.heads * size


@register_op("RotaryEmbedding")
class RotaryEmbedding(Primitive):
    """Turns pairs of features in each head by angles that depend on the token's position.

    x is laid out as for Attention. Only the first `rotary_embedding_dim` features turn, or all if that is 0. A pair
    is two neighbours if `interleaved`, and else one feature of each half. cos and sin are [batch, length, pairs],
    or tables of [positions, pairs] if `positions`, of [batch, length], is given.
    """

    interleaved: Flag = False
    num_heads: int | None = None
    rotary_embedding_dim: int = 0

    dtypes = {"x": FLOATS, "cos": "x", "sin": "x", "positions": (INT64,)}

    def infer_shape(
        self, ctx: Context, x: Operand, cos: Operand, sin: Operand, positions: Operand | None = None
    ) -> Shape:
        batch, _, length, size = by_head(ctx, x, self.num_heads, "num_heads")
        turned: Size = self.rotary_embedding_dim or size
        ctx.require((turned >= 0) & (turned <= size), f"rotary_embedding_dim must be from 0 to the head size, {size}")
        ctx.require(turned % 2 == 0, f"the {turned} features that turn must be an even number")
        if positions is not None and positions.has_rank:
            require_rank(ctx, positions, 2)
            require_broadcasts_to(ctx, positions, (batch, length))
        for table in (cos, sin):
            if table.has_rank:
                require_rank(ctx, table, 3 if positions is None else 2)
                match(ctx, table.shape[-1], turned // 2, f"{table.name} must have {turned // 2} angles per position")
                if positions is None:
                    require_broadcasts_to(ctx, table, (batch, length, table.shape[-1]))
        return x.shape

    @at_full_precision
    def grad(
        self, g: Graph, dy: Value, y: Value, x: Value, cos: Value, sin: Value, positions: Value | None = None
    ) -> list[Value]:
        dx = self(dy, cos, -sin, positions)
        if x.type.shape is None:
            return [dx, NotImplemented, NotImplemented]
        (a, b), (da, db) = self._pairs(x), self._pairs(dy)
        dcos, dsin = (sum_over(each, [1], keepdims=False) for each in (da * a + db * b, db * a - da * b))
        if positions is None:
            return [dx, dcos, dsin]
        rows = apply("Unsqueeze", apply("Expand", positions, apply("Shape", dcos, end=2)), [2])
        tables = (cos, dcos), (sin, dsin)
        return [dx, *(apply("ScatterND", full_like(table, 0), rows, part, reduction="add") for table, part in tables)]

    def _pairs(self, x: Value) -> list[Value]:
        """The first and the second feature of each pair."""
        x = split_heads(x, self.num_heads)
        turned = self.rotary_embedding_dim or x.shape[3]
        bounds = [(0, turned), (1, turned)] if self.interleaved else [(0, turned // 2), (turned // 2, turned)]
        return [apply("Slice", x, [start], [end], [3], [1 + self.interleaved]) for start, end in bounds]
