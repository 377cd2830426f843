"""onnxruntime's attention with a mask of padding, as its transformer optimiser writes it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import FLOATS, INT32, INT64, DType
from opgraph.infer import Context, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import match, match_axes, require_rank, require_shape
from opgraph.ir import Shape
from opgraph.ops.attention import by_head
from opgraph.ops.building_blocks.basics import apply, cast_to, known, plus, reshaped, where
from opgraph.ops.building_blocks.heads import merged_heads, per_head_product, split_heads
from opgraph.ops.microsoft.shared import lowest, refuse, require_score_bias, scaled_queries

__all__ = ["Attention", "MultiHeadAttention"]


class _Padded(Primitive):
    num_heads: int
    scale: float = 0.0  # 0 stands for 1/sqrt(head size)
    mask_filter_value: float = -10000.0
    unidirectional: Flag = False

    def __attrs_post_init__(self) -> None:
        if self.num_heads < 1:
            raise ValueError(f"num_heads must be at least 1, not {self.num_heads}")

    def check_masks(self, ctx: Context, mask: Operand | None, score_bias: Operand | None, scores: Shape) -> None:
        batch, _, queries, keys = scores
        require_score_bias(ctx, score_bias, scores)
        if mask is None:
            return
        refuse({"a mask of rank 4": mask.rank == 4})
        require_rank(ctx, mask, 1, 3)
        if mask.rank == 1:
            refuse({"a mask of 3*batch + 2 offsets": ctx.known(mask.size == 3 * batch + 2)})
            why = f"mask must have an end, or an end and a start, for each of the {batch} samples"
            ctx.require((mask.size == batch) | (mask.size == 2 * batch), why)
        else:
            require_shape(ctx, mask, (batch, keys) if mask.rank == 2 else (batch, queries, keys))

    def attend(
        self, q: Value, k: Value, v: Value, mask: Value | None, score_bias: Value | None, past: Size
    ) -> tuple[Value, Value]:
        """The result and the masked scores, from [batch, heads, length, size]. `past` keys precede the queries."""
        g, (batch, _, queries, _), keys = q.graph, q.shape, k.shape[2]
        added = None
        if mask is not None:
            filtered = g.constant(max(self.mask_filter_value, lowest(q.dtype)), q.dtype)
            added = where(_unpadded(mask, batch, keys), 0, filtered)
        if self.unidirectional:
            places = reshaped(g.apply("Range", past, past + queries, 1), queries, 1)
            ahead = g.apply("Range", 0, keys, 1) > places
            if not known(q, keys == past + queries):  # the last query sees all keys
                ahead &= places < past + queries - 1
            added = where(ahead, g.constant(lowest(q.dtype), q.dtype), 0 if added is None else added)
        scores = per_head_product(scaled_queries(q, self.scale), k, swapped=True)
        scores = plus(scores, score_bias if added is None else plus(added, score_bias))
        return merged_heads(per_head_product(apply("Softmax", scores), v)), scores


def _unpadded(mask: Value, batch: Size, keys: Size) -> Value:
    """True where a key is no padding, as [batch, 1, queries or 1, keys]."""
    if mask.ndim > 1:
        return apply("Unsqueeze", mask > 0, [1] if mask.ndim == 3 else [1, 2])
    key, bounds = mask.graph.apply("Range", 0, keys, 1), cast_to(mask, INT64)
    if known(mask, mask.size == batch):
        return apply("Less", key, reshaped(bounds, batch, 1, 1, 1))
    bounds = reshaped(apply("Pad", bounds, [0, 2 * batch - mask.size]), 2, batch, 1, 1, 1)
    return apply("And", key < apply("Gather", bounds, 0), key >= apply("Gather", bounds, 1))


@register_op("com.microsoft::Attention")
class Attention(_Padded):
    """Self-attention over x[batch, length, features], whose queries, keys and values lie side by side in x @ w + bias.

    `mask` is [batch, keys] or [batch, queries, keys], and positive where a key is seen. Or it is a vector of where
    each sample's keys end, and perhaps then of where they start. The score of padding gets `mask_filter_value` added.
    `past` is [2, batch, heads, length, size], with keys and values. The optional output is that with the new ones.
    """

    qkv_hidden_sizes: Sequence[int] = ()  # by default, the three are equal
    do_rotary: Flag = False
    rotary_embedding_dim: int = 0
    past_present_share_buffer: Flag = False

    dtypes = {"x": FLOATS, "w": "x", "bias": "x", "mask": (INT32,), "past": "x", "score_bias": "x"}
    optional_outputs = 1

    def infer_shape(
        self,
        ctx: Context,
        x: Operand,
        w: Operand,
        bias: Operand | None = None,
        mask: Operand | None = None,
        past: Operand | None = None,
        score_bias: Operand | None = None,
        past_sequence_length: Operand | None = None,
    ) -> tuple[Shape, ...]:
        refuse({"do_rotary": self.do_rotary, "past_present_share_buffer": self.past_present_share_buffer})
        refuse({"the input past_sequence_length": past_sequence_length})
        require_rank(ctx, x, 3)
        require_rank(ctx, w, 2)
        match_axes(ctx, x, 2, w, 0)
        require_shape(ctx, bias, w.shape[1:])
        (batch, length, _), heads, widths = x.shape, self.num_heads, self._widths(w.shape[1])
        ctx.require(len(widths) == 3 and widths[0] == widths[1], "qkv_hidden_sizes must be 3 sizes, the first 2 equal")
        match(ctx, w.shape[1], sum(widths), f"the {w.shape[1]} columns of w must split into {list(widths)}")
        for width in widths:
            ctx.require((width >= 1) & (width % heads == 0), f"{width} columns of w must fill {heads} heads")
        keys, size = length, widths[0] // heads
        if past is not None or ctx.outputs == 2:
            match(ctx, widths[1], widths[2], "a cache needs keys and values of one size")
        if past is not None:
            require_rank(ctx, past, 5)
            require_shape(ctx, past, (2, batch, heads, past.shape[3], size))
            keys += past.shape[3]
        self.check_masks(ctx, mask, score_bias, (batch, heads, length, keys))
        return (batch, length, widths[2]), (2, batch, heads, keys, size)

    def infer_type(self, ctx: Context, x: Operand, *_: Operand | None) -> tuple[DType, ...]:
        return x.dtype, x.dtype

    def expand(self, g: Graph, x: Value, w: Value, *inputs: Any) -> tuple[Value, ...]:
        bias, mask, past, score_bias, _ = inputs
        parts = g.apply("Split", plus(x @ w, bias), list(self._widths(w.shape[1])), axis=2)
        q, k, v = (split_heads(part, self.num_heads) for part in parts)
        if past is not None:
            k, v = (apply("Concat", apply("Gather", past, index), new, axis=2) for index, new in enumerate((k, v)))
        y, _ = self.attend(q, k, v, mask, score_bias, 0 if past is None else past.shape[3])
        if not known(k, k.shape[3] == v.shape[3]):
            return (y,)
        return y, apply("Concat", apply("Unsqueeze", k, [0]), apply("Unsqueeze", v, [0]), axis=0)

    def _widths(self, columns: Size) -> Sequence[Size]:
        return self.qkv_hidden_sizes or (columns // 3,) * 3


@register_op("com.microsoft::MultiHeadAttention")
class MultiHeadAttention(_Padded):
    """Attention of q, k and v, each [batch, length, heads * size], to which the parts of `bias` are added.

    k and v may instead be [batch, heads, length, size], and then get no bias. Or they are packed, into a q of
    [batch, length, heads, 3, size] or a k of [batch, length, heads, 2, size]. `mask` is as for Attention here.
    `past_key` and `past_value` go in front of k and v. The optional outputs are all keys, all values, and the scores.
    """

    dtypes = {
        "q": FLOATS,
        **dict.fromkeys(("k", "v", "bias", "score_bias", "past_key", "past_value"), "q"),
        "mask": (INT32,),
    }
    optional_outputs = 3

    def infer_shape(
        self,
        ctx: Context,
        q: Operand,
        k: Operand | None = None,
        v: Operand | None = None,
        bias: Operand | None = None,
        mask: Operand | None = None,
        score_bias: Operand | None = None,
        past_key: Operand | None = None,
        past_value: Operand | None = None,
        past_sequence_length: Operand | None = None,
        cache_indirection: Operand | None = None,
    ) -> tuple[Shape, ...]:
        refuse({"the input past_sequence_length": past_sequence_length, "cache_indirection": cache_indirection})
        ctx.require((past_key is None) == (past_value is None), "past_key and past_value must be given together")
        heads = self.num_heads
        if k is None:
            ctx.require(v is None, "v cannot be given without k")
            query = key = value = self._packed_shape(ctx, q, 3)
        else:
            require_rank(ctx, q, 3)
            query = by_head(ctx, q, heads, "num_heads")
            if v is None:
                key = value = self._packed_shape(ctx, k, 2)
            else:
                require_rank(ctx, v, k.rank)
                key, value = (by_head(ctx, x, heads, "num_heads") for x in (k, v))
                ctx.require(k.rank == 3 or past_key is None, "a k of rank 4 cannot be given with past_key")
        (batch, _, queries, size), (*_, keys, v_size) = query, value
        ctx.require(size >= 1, "the heads of q cannot be empty")
        for given, wanted in zip((*key, *value[:2]), (batch, heads, keys, size, batch, heads)):
            match(ctx, given, wanted, f"k and v must have {batch} samples of {heads} heads, one length, and q's size")
        require_shape(ctx, bias, (heads * (2 * size + v_size),))
        if past_key is not None:
            require_rank(ctx, past_key, 4)
            require_shape(ctx, past_key, (batch, heads, past_key.shape[2], size))
            require_shape(ctx, past_value, (batch, heads, past_key.shape[2], v_size))
            keys += past_key.shape[2]
        scores = (batch, heads, queries, keys)
        self.check_masks(ctx, mask, score_bias, scores)
        return (batch, queries, heads * v_size), (batch, heads, keys, size), (batch, heads, keys, v_size), scores

    def infer_type(self, ctx: Context, q: Operand, *_: Operand | None) -> tuple[DType, ...]:
        return (q.dtype,) * 4

    def expand(self, g: Graph, q: Value, k: Any, v: Any, *inputs: Any) -> tuple[Value, ...]:
        bias, mask, score_bias, past_key, past_value, *_ = inputs
        if v is None:
            q, k, v = _unpacked(q, 3) if k is None else (q, *_unpacked(k, 2))
        if bias is not None:
            width = q.shape[2]
            parts = g.apply("Split", bias, [width, width, bias.size - 2 * width])
            q, k, v = (x + part if x.ndim == 3 else x for x, part in zip((q, k, v), parts))
        q, k, v = (split_heads(x, self.num_heads) for x in (q, k, v))
        if past_key is not None:
            k, v = apply("Concat", past_key, k, axis=2), apply("Concat", past_value, v, axis=2)
        y, scores = self.attend(q, k, v, mask, score_bias, 0 if past_key is None else past_key.shape[2])
        return y, k, v, scores

    def _packed_shape(self, ctx: Context, x: Operand, parts: int) -> Shape:
        require_rank(ctx, x, 5)
        batch, length, *_, size = x.shape
        require_shape(ctx, x, (batch, length, self.num_heads, parts, size), "packed shape")
        return batch, self.num_heads, length, size


def _unpacked(x: Value, parts: int) -> list[Value]:
    batch, length, heads, _, size = x.shape
    return [reshaped(apply("Gather", x, part, axis=3), batch, length, heads * size) for part in range(parts)]
