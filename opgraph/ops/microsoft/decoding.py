"""The attention and the rotary embedding of the decoders that onnxruntime's model builder writes."""

from __future__ import annotations

import math
from typing import Any, Literal

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import FLOATS, INT32, INT64, DType
from opgraph.infer import Context, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import match, require_rank, require_shape, scalar_value, size_from_values
from opgraph.ir import Shape
from opgraph.ops.attention import by_head
from opgraph.ops.building_blocks.basics import apply, cast_to, reshape_like, reshaped, where
from opgraph.ops.building_blocks.heads import merged_heads, per_head_product, split_heads
from opgraph.ops.cache import Appended, CacheStarts
from opgraph.ops.microsoft.shared import refuse, require_score_bias, scaled_queries

__all__ = ["GroupQueryAttention", "RotaryEmbedding"]


def _turned_features(ctx: Context, cos: Operand, sin: Operand) -> Size:
    require_rank(ctx, cos, 2)
    require_shape(ctx, sin, cos.shape)
    ctx.require(cos.shape[1] >= 1, "cos must have an angle for each position")
    return 2 * cos.shape[1]


def _rotated(x: Value, positions: Value, cos: Value, sin: Value, heads: Any, interleaved: int) -> Value:
    """The rows of the tables are picked by nodes of their own, which all layers then share."""
    pairs, size = cos.shape[1], x.shape[3] if x.ndim == 4 else x.shape[2] // heads
    turned = 0 if dims.same(2 * pairs, size) else 2 * pairs
    angles = apply("Gather", cos, positions), apply("Gather", sin, positions)
    return apply("RotaryEmbedding", x, *angles, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=turned)


@register_op("com.microsoft::RotaryEmbedding")
class RotaryEmbedding(Primitive):
    """ONNX's RotaryEmbedding, with tables of [positions, pairs].

    `positions` is [batch, length], or one number, from which every sample counts. Without `num_heads`, the heads of
    an x of rank 3 are as wide as the tables' pairs.
    """

    interleaved: Flag = False
    num_heads: int = 0
    rotary_embedding_dim: int = 0
    is_packed_batching: Flag = False
    scale: float = 1.0

    dtypes = {"x": FLOATS, "positions": (INT64,), "cos": "x", "sin": "x"}

    def infer_shape(self, ctx: Context, x: Operand, positions: Operand, cos: Operand, sin: Operand) -> Shape:
        refuse({"is_packed_batching": self.is_packed_batching, "a scale other than 1": self.scale != 1})
        turned = _turned_features(ctx, cos, sin)
        require_rank(ctx, x, 3, 4)
        if x.rank == 3 and not self.num_heads:
            ctx.require(not self.rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
            ctx.require(x.shape[2] % turned == 0, f"the last size of x must be whole heads of {turned}")
            size = turned
        else:
            size = by_head(ctx, x, self.num_heads, "num_heads")[3]
        wanted = self.rotary_embedding_dim or size
        ctx.require(wanted <= size, f"rotary_embedding_dim must be at most the head size, {size}")
        match(ctx, turned, wanted, f"cos must have an angle for each pair of the {wanted} features that turn")
        require_rank(ctx, positions, 0, 2)
        require_shape(ctx, positions, (x.shape[0], x.shape[-2]) if positions.rank == 2 else (1,) * positions.rank)
        return x.shape

    def expand(self, g: Graph, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
        if positions.ndim < 2:
            positions = positions + apply("Unsqueeze", g.apply("Range", 0, x.shape[-2], 1), [0])
        heads = None if x.ndim == 4 else self.num_heads or x.shape[2] // (2 * cos.shape[1])
        return _rotated(x, positions, cos, sin, heads, self.interleaved)


@register_op("com.microsoft::GroupQueryAttention")
class GroupQueryAttention(Primitive):
    """Causal attention with a cache, in which several heads of q share each one of k and v.

    q, k and v are [batch, length, heads * size], or lie side by side in q. `last` is the position of each sample's
    last token, and `total` the most tokens that a sample has. The new keys end at `last`, or start at 0 in a prompt
    that is padded on the right. The optional outputs are the caches: [batch, kv_num_heads, max(total, past), size],
    with zeros after the new keys and values. `sink` is one more score for each head, which has no value.

    `q_norm` and `k_norm` are the scales of an RMSNormalization of each head. After that, `do_rotary` turns q and k by
    the rows of cos and sin at `positions`, or else at their places in the cache.
    """

    num_heads: int
    kv_num_heads: int
    scale: float = 0.0  # 0 stands for 1/sqrt(head size)
    softcap: float = 0.0
    causal: Flag = True
    local_window_size: int = -1  # how many keys a query sees, its own included
    do_rotary: Flag = False
    rotary_interleaved: Flag = False
    smooth_softmax: Literal[-1, 0, 1] = -1  # 1 is a sink of 0
    qk_norm_epsilon: float = 1e-6
    q_norm_epsilon: float | None = None
    k_norm_epsilon: float | None = None
    qk_output: int = 0
    sliding_window_cache: Flag = False
    k_quant_type: str = "NONE"
    v_quant_type: str = "NONE"
    kv_cache_bit_width: int = 0

    dtypes = {
        "q": FLOATS,
        **dict.fromkeys(("k", "v", "past_key", "past_value", "cos", "sin", "score_bias", "sink"), "q"),
        **dict.fromkeys(("q_norm", "k_norm"), "q"),
        **dict.fromkeys(("last", "total"), (INT32,)),
        "positions": (INT64,),
    }
    optional_outputs = 2
    host_inputs = ("total",)

    def __attrs_post_init__(self) -> None:
        refuse({f"{name} other than NONE": getattr(self, name) != "NONE" for name in ("k_quant_type", "v_quant_type")})
        refuse({name: getattr(self, name) for name in ("kv_cache_bit_width", "sliding_window_cache", "qk_output")})
        if min(self.num_heads, self.kv_num_heads) < 1 or self.num_heads % self.kv_num_heads:
            raise ValueError(f"num_heads must be a positive multiple of kv_num_heads, which is {self.kv_num_heads}")
        if self.local_window_size != -1 and (self.local_window_size < 1 or not self.causal):
            raise ValueError("local_window_size must be -1, or else positive and with causal")

    def infer_shape(
        self,
        ctx: Context,
        q: Operand,
        k: Operand | None = None,
        v: Operand | None = None,
        past_key: Operand | None = None,
        past_value: Operand | None = None,
        last: Operand | None = None,
        total: Operand | None = None,
        cos: Operand | None = None,
        sin: Operand | None = None,
        positions: Operand | None = None,
        score_bias: Operand | None = None,
        sink: Operand | None = None,
        k_scale: Operand | None = None,
        v_scale: Operand | None = None,
        q_norm: Operand | None = None,
        k_norm: Operand | None = None,
        query_seqlens: Operand | None = None,
    ) -> tuple[Shape, ...]:
        refuse({"a scale of the cache": k_scale or v_scale, "the input query_seqlens": query_seqlens})
        if last is None or total is None:
            ctx.fail("last and total must be given")
        pairs = {"k and v": (k, v), "past_key and past_value": (past_key, past_value), "the norms": (q_norm, k_norm)}
        for names, pair in pairs.items():
            ctx.require(all(pair) or not any(pair), f"{names} must be given together")
        heads, shared = self.num_heads, self.kv_num_heads
        require_rank(ctx, q, 3)
        batch, _, length, size = by_head(ctx, q, heads + 2 * shared * (k is None), "num_heads")
        ctx.require(size >= 1, "the heads of q cannot be empty")
        for x in (k, v):
            require_shape(ctx, x, (batch, length, shared * size))
        past: Size = 0
        if past_key is not None:
            require_rank(ctx, past_key, 4)
            past = past_key.shape[2]
        for x in (past_key, past_value):
            require_shape(ctx, x, (batch, shared, past, size))
        match(ctx, last.size, batch, f"last must have a position for each of the {batch} samples")
        tokens = scalar_value(ctx, total)
        tokens = size_from_values(ctx, total, low=length) if tokens is None else tokens
        ctx.require(tokens >= length, f"total must count the {length} new tokens")
        if self.do_rotary:
            if cos is None or sin is None:
                ctx.fail("do_rotary needs cos and sin")
            ctx.require(_turned_features(ctx, cos, sin) <= size, f"cos has more pairs than a head of {size}")
            require_shape(ctx, positions, (batch, length))
        require_score_bias(ctx, score_bias, (batch, heads, length, tokens))
        for vector, count in ((sink, heads), (q_norm, size), (k_norm, size)):
            require_shape(ctx, vector, (count,))
        cache = (batch, shared, dims.maximum(past, tokens), size)
        return (batch, length, heads * size), cache, cache

    def infer_type(self, ctx: Context, q: Operand, *_: Operand | None) -> tuple[DType, ...]:
        return (q.dtype,) * 3

    def expand(self, g: Graph, q: Value, k: Any, v: Any, *inputs: Any) -> tuple[Value, ...]:
        past_key, past_value, last, total, cos, sin, positions, score_bias, sink, _, _, q_norm, k_norm, _ = inputs
        heads, shared, (batch, length, width) = self.num_heads, self.kv_num_heads, q.shape
        size = width // (heads + 2 * shared * (k is None))
        if k is None:
            q, k, v = g.apply("Split", q, [heads * size, shared * size, shared * size], axis=2)
        if q_norm is not None:
            q, k = self._normed(q, q_norm, self.q_norm_epsilon), self._normed(k, k_norm, self.k_norm_epsilon)
        past = 0 if past_key is None else past_key.shape[2]
        slots = apply("Range", 0, apply("Max", cast_to(reshaped(total), INT64), past), 1)
        last = reshaped(cast_to(last, INT64), batch, 1)
        starts = CacheStarts()(last, [length, past, slots.size])
        places = starts + g.apply("Range", 0, length, 1)
        if self.do_rotary:
            turned_by = places
            if positions is not None:  # a prompt counts from the first of them
                first = apply("Slice", positions, [0, 0], [1, 1])
                turned_by = where(reshaped(total) == g.constant(length, INT32), first + places, positions)
            q, k = (_rotated(x, turned_by, cos, sin, n, self.rotary_interleaved) for x, n in ((q, heads), (k, shared)))
        k, v = (
            Appended()(reshaped(new, batch, length, shared, size), starts, slots, old)
            for new, old in ((k, past_key), (v, past_value))
        )
        added = where(self._seen(slots, places, last), 0, g.constant(-math.inf, q.dtype))
        if score_bias is not None:
            added += apply("Pad", score_bias, [0, slots.size - score_bias.shape[3]], None, [3])
        if sink is None and self.smooth_softmax == 1:
            sink = g.constant([0] * heads, q.dtype)
        y = self._attend(split_heads(q, heads), k, v, added, sink)
        if self.local_window_size > 0:  # padding whose window has no token in it gives zeros
            y *= cast_to(apply("Unsqueeze", places - self.local_window_size < last, [2]), y.dtype)
        return y, k, v

    def _normed(self, x: Value, scale: Value, epsilon: float | None) -> Value:
        heads = reshaped(x, *x.shape[:2], x.shape[2] // scale.size, scale.size)
        return reshape_like(apply("RMSNormalization", heads, scale, epsilon=epsilon or self.qk_norm_epsilon), x)

    def _seen(self, slots: Value, places: Value, last: Value) -> Value:
        """Which slots of the cache each query sees, as [batch, 1, queries or 1, slots]."""

        def up_to(ends: Value) -> Value:
            return apply("Unsqueeze", apply("Min", ends, last), [1, 3])

        seen, window = slots <= up_to(places if self.causal else last), self.local_window_size
        return seen if window < 0 else seen & (slots >= up_to(places - (window - 1)))

    def _attend(self, q: Value, k: Value, v: Value, added: Value, sink: Value | None) -> Value:
        is_plain = self.softcap <= 0 and sink is None
        scores = per_head_product(scaled_queries(q, self.scale), k, swapped=True, repeats=is_plain)
        if self.softcap > 0:
            scores = apply("Tanh", scores / self.softcap) * self.softcap
        scores += added
        if sink is None:
            weights = apply("Softmax", scores)
        else:
            sinks = apply("Expand", apply("Unsqueeze", sink, [1, 2]), [*scores.shape[:3], 1])
            weights = apply("Slice", apply("Softmax", apply("Concat", scores, sinks, axis=3)), [0], [-1], [3])
        return merged_heads(per_head_product(weights, v, repeats=is_plain))
