"""The operators of a transformer's attention block."""

from __future__ import annotations

import math
from collections.abc import Iterator

from opgraph import ops
from opgraph.backends.array.common import array_kernel, check_indices, in_float32, widened
from opgraph.backends.array.tuned import scaled_attention
from opgraph.backends.device import Array, ArrayModule, Stream
from opgraph.dtypes import BOOL, FLOAT64
from opgraph.errors import KernelError
from opgraph.ops.attention import PackedAttention
from opgraph.ops.tuned import ScaledAttention


def _split_heads(x: Array, heads: int | None) -> Array:
    """Returns a view of x as [batch, heads, length, head size]."""
    if x.ndim == 4:
        return x
    assert heads
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _join_heads(x: Array, rank: int) -> Array:
    batch, heads, length, size = x.shape
    return x if rank == 4 else x.swapaxes(1, 2).reshape(batch, length, heads * size)


def _grouped_product(xp: ArrayModule, a: Array, b: Array) -> Array:
    """Returns a @ b, where b has fewer heads. The heads of a that share one are stacked, so b is not repeated."""
    batch, heads, rows, inner = a.shape
    stacked = a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, inner)
    return xp.matmul(stacked, widened(b).astype(a.dtype, copy=False)).reshape(batch, heads, rows, b.shape[3])


def _out_of_sight(
    xp: ArrayModule, op: ops.Attention, queries: int, keys: int, past: int, valid_keys: Array | None
) -> Iterator[Array]:
    """Yields masks that are true where a key is hidden from a query by their positions alone."""
    key, first_query = xp.arange(keys), past
    if valid_keys is not None:
        valid_keys = valid_keys.reshape(valid_keys.size, 1, 1, 1)
        first_query = valid_keys - queries
        yield key >= valid_keys
    right = 0 if op.is_causal else op.right_window_size
    if max(op.left_window_size, right) >= 0:
        ahead = key - (xp.arange(queries)[:, None] + first_query)
        if right >= 0:
            yield ahead > right
        if op.left_window_size >= 0:
            yield ahead < -op.left_window_size


def _apply_mask(xp: ArrayModule, scores: Array, mask: Array) -> None:
    covered = mask.shape[-1] if mask.ndim else scores.shape[-1]
    scores[..., covered:] = -math.inf
    if mask.dtype == BOOL:
        xp.copyto(scores[..., :covered], -math.inf, where=~mask)
    else:
        bias = mask.astype(scores.dtype, copy=False)
        scores[..., :covered] += bias
        blind = xp.atleast_1d(bias == -math.inf).all(axis=-1, keepdims=True)
        xp.copyto(scores, -math.inf, where=blind)  # even where a score is NaN


def _weighted_values(xp: ArrayModule, scores: Array, v: Array) -> Array:
    """Returns softmax(scores) @ v, with the softmax left in `scores`. A row of -inf gives zeros, whatever v holds."""
    if not scores.size:
        return _grouped_product(xp, scores, v)
    peak = scores.max(axis=-1, keepdims=True)
    blind = peak == -math.inf
    scores -= xp.where(blind, 0, peak)
    xp.exp(scores, out=scores)
    scores /= scores.sum(axis=-1, keepdims=True) + blind
    return xp.where(blind, 0, _grouped_product(xp, scores, v))


@array_kernel("Attention")
def attention(
    xp: ArrayModule,
    op: ops.Attention,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    valid_keys: Array | None,
    *,
    outputs: int,
    stream: Stream,
) -> list[Array]:
    rank, shown = q.ndim, []
    q, k, v = _split_heads(q, op.q_num_heads), _split_heads(k, op.kv_num_heads), _split_heads(v, op.kv_num_heads)
    if past_key is not None:
        k, v = xp.concatenate((past_key, k), axis=2), xp.concatenate((past_value, v), axis=2)
    queries, keys, past = q.shape[2], k.shape[2], 0 if past_key is None else past_key.shape[2]
    if valid_keys is not None:
        stream.fail_if((valid_keys < 0) | (valid_keys > keys), f"valid_keys must be in [0, {keys}]", valid_keys)

    def show(stage: int) -> None:
        if outputs == 4 and stage == op.qk_matmul_output_mode:
            shown.append(scores.astype(q.dtype))

    scale = max(q.shape[3], 1) ** -0.5 if op.scale is None else op.scale
    scores = _grouped_product(xp, widened(q) * scale, k.swapaxes(2, 3))
    show(0)
    if op.softcap:
        scores = op.softcap * xp.tanh(scores / op.softcap)
    show(1)
    if mask is not None:
        _apply_mask(xp, scores, mask)
    for hidden in _out_of_sight(xp, op, queries, keys, past, valid_keys):
        xp.copyto(scores, -math.inf, where=hidden)
    show(2)
    scores = scores.astype(FLOAT64) if op.softmax_precision is FLOAT64 else scores
    y = _weighted_values(xp, scores, v)
    show(3)
    return [_join_heads(y, rank).astype(q.dtype, copy=False), k, v, *shown][:outputs]


@array_kernel("_PackedAttention")
@in_float32
def packed_attention(xp: ArrayModule, op: PackedAttention, qkv: Array, mask: Array | None) -> Array:
    heads, count = _split_heads(qkv, 3 * op.heads), op.heads
    q, k, v = (heads[:, start : start + count] for start in range(0, 3 * count, count))
    return _join_heads(scaled_attention(xp, ScaledAttention(scale=op.scale), q, k.swapaxes(2, 3), v, mask), 3)


def _rows(xp: ArrayModule, stream: Stream, table: Array, positions: Array) -> Array:
    if not len(table):
        raise KernelError("no position is in range: cos or sin has no rows")
    check_indices(stream, positions, len(table), "a position")
    return xp.take(table, positions, axis=0)


@array_kernel("RotaryEmbedding")
def rotary_embedding(
    xp: ArrayModule,
    op: ops.RotaryEmbedding,
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None,
    *,
    stream: Stream,
) -> Array:
    if positions is not None:
        cos, sin = _rows(xp, stream, cos, positions), _rows(xp, stream, sin, positions)
    cos, sin, pairs = widened(cos)[:, None], widened(sin)[:, None], cos.shape[-1]
    if op.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(pairs), slice(pairs, 2 * pairs)
    y = x.copy()
    heads = _split_heads(y, op.num_heads)
    a, b = widened(heads[..., first]), widened(heads[..., second])
    heads[..., first], heads[..., second] = a * cos - b * sin, a * sin + b * cos
    return y
