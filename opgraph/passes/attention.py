"""Recognises Softmax(Q @ K) @ V with its scales and mask, and the rotary embedding before it.

The two products become `_Attention`, which then takes in the factors, Transposes and repeated heads around it.
"""

from __future__ import annotations

from typing import Any

from opgraph import dims, ops
from opgraph.builder import Value
from opgraph.ops.attention import PackedAttention
from opgraph.ops.tuned import Rotary, ScaledAttention
from opgraph.passes.moves import permutation, permuted
from opgraph.passes.patterns import NUMBER, OPTIONAL, Matched, either
from opgraph.passes.rewriting import Rewriter, Rule, rule

_RANK = 4
_SCALE_RANGE = 1e6  # a larger factor, applied at another moment, could overflow where the graph as written does not


def recognise_attention(graph: Rewriter) -> None:
    graph.apply(_attention, *_OPERANDS, _shared_heads, _transposed_result, _rotary, _transposed_rotary)
    if ops.Split in graph.kinds:
        graph.apply(_packed)


def _scale(*factors: tuple[float | None, float | None]) -> float | None:
    """The product of some factors over their divisors, where None counts as 1. None if one is extreme."""
    scale = 1.0
    for pair in factors:
        factor, divisor = (1.0 if number is None else number for number in pair)
        if not all(1 / _SCALE_RANGE < abs(number) < _SCALE_RANGE for number in (factor, divisor)):
            return None
        scale *= factor / divisor
    return scale if 1 / _SCALE_RANGE < abs(scale) < _SCALE_RANGE else None


def _spelled_attention(
    q: Value, k: Value, v: Value, mask: Value,
    a: Any = NUMBER, b: Any = NUMBER, c: Any = NUMBER, d: Any = NUMBER,
    product: Any = ops.MatMul, softmax: Any = ops.Softmax, guard: Any = ops.Where,
) -> Any:  # fmt: skip
    scores = product(q, k)
    for factor, divisor in ((a, b), (c, d)):
        scores = either(scores, scores * factor, scores / divisor)
    weights = softmax(either(scores, scores + mask))
    return ops.MatMul()(either(weights, guard(ops.IsNaN()(weights), 0.0, weights)), v)


@rule(_spelled_attention)
def _attention(
    graph: Rewriter, q: Value, k: Value, v: Value, mask: Value | None,
    a: float | None, b: float | None, c: float | None, d: float | None,
    product: Matched, softmax: Matched, guard: Matched | None,
) -> Any:  # fmt: skip
    same_heads = all(len(x.shape) == _RANK and graph.same_shape(x.shape[:2], v.shape[:2]) for x in (q, k, v))
    if not same_heads or softmax.op.axis not in (-1, _RANK - 1) or (scale := _scale((a, b), (c, d))) is None:
        return None
    if not graph.same_shape(softmax.output.shape, product.output.shape):  # the mask must not widen the scores
        return None
    return ScaledAttention(scale=scale, nan_to_zero=guard is not None)(q, k, v, mask)


def _operand(index: int, attribute: str) -> Rule:
    """The rule that takes a Transpose off q, k or v, or a factor off q or k."""

    def pattern(
        x: Value, a: Any = NUMBER, b: Any = NUMBER, swap: Any = ops.Transpose, op: Any = ScaledAttention
    ) -> Any:
        return op(*[...] * index, swap(x) if attribute == "v_perm" else either(swap(x), x * a, x / b), ...)

    def replacement(x: Value, a: float | None, b: float | None, swap: Matched | None, op: Matched) -> Any:
        inputs = [*op.inputs[:index], x, *op.inputs[index + 1 :]]
        if swap:
            return op(*inputs, **{attribute: permuted(permutation(swap), getattr(op.op, attribute))})
        scale = _scale((op.op.scale, None), (a, b))
        return None if scale is None else op(*inputs, scale=scale)

    return rule(pattern, shared=True)(replacement)


_OPERANDS = [_operand(index, f"{name}_perm") for index, name in enumerate("qkv")]


@rule(lambda op=ScaledAttention, swap=ops.Transpose: swap(op(...)))
def _transposed_result(op: Matched, swap: Matched) -> Any:
    return op(*op.inputs, out_perm=permuted(op.op.out_perm, permutation(swap)))


def _repeated(x: Value, split: Any = ops.Unsqueeze, expand: Any = ops.Expand, join: Any = ops.Reshape) -> Any:
    return join(expand(split(x, ...), ...), ...)


def _without_repeats(graph: Rewriter, repeated: Value) -> tuple[Any, int]:
    """x and n, for a value of [batch, heads, ...] that has each head of x n times in a row."""
    found = graph.find(_repeated, repeated)
    if found and len(found["x"].shape) == _RANK and len(expanded := found["expand"].output.shape) == _RANK + 1:
        (batch, heads, *rest), n = found["x"].shape, expanded[2]
        wanted = (batch, heads, 1, *rest, batch, heads, n, *rest, batch, heads * n, *rest)
        if isinstance(n, int) and graph.same_shape((*found["split"].output.shape, *expanded, *repeated.shape), wanted):
            return found["x"], n
    return repeated, 1


@rule(lambda q, k, v, op=(ScaledAttention, ops.Attention): op(q, k, v, ...))
def _shared_heads(graph: Rewriter, q: Value, k: Value, v: Value, op: Matched) -> Any:
    """Exporters repeat the keys and values for each head of q that shares them."""
    (keys, n), (values, m), rest = _without_repeats(graph, k), _without_repeats(graph, v), op.inputs[3:]
    if not graph.is_exact or n != m or n < 2:
        return None
    if type(op.op) is ops.Attention:
        return op(q, keys, values, *rest, kv_num_heads=None) if rest[1] is None else None  # no past keys
    heads_stay = op.op.k_perm[:2] == op.op.v_perm[:2] == (0, 1)
    return op(q, keys, values, *rest, share=op.op.share * n) if heads_stay else None


def _unpacked(
    q: Value, k: Value, v: Value, mask: Any = OPTIONAL, op: Any = ScaledAttention,
    a: Any = ops.Reshape, b: Any = ops.Reshape, c: Any = ops.Reshape, join: Any = ops.Reshape,
) -> Any:  # fmt: skip
    return join(op(a(q, ...), b(k, ...), c(v, ...), mask), ...)


@rule(_unpacked)
def _packed(graph: Rewriter, q: Value, k: Value, v: Value, mask: Value | None, op: Matched, y: Value) -> Any:
    """Queries, keys and values that a Split takes from one product are read where they lie."""
    split, parts = graph.producers.get(q.tensor), (q.tensor, k.tensor, v.tensor)
    if not split or type(split.op) is not ops.Split or split.outputs != parts or not graph.may_touch(split):
        return None
    by_token, shape = (0, 2, 1, 3), op.output.shape
    usual = ScaledAttention(scale=op.op.scale, q_perm=by_token, k_perm=(0, 2, 3, 1), v_perm=by_token, out_perm=by_token)
    if op.op != usual or split.op.axis not in (2, -1) or not graph.is_exact or not isinstance(heads := shape[2], int):
        return None
    joined = (*shape[:2], heads * shape[3])
    if not all(graph.same_shape(x.shape, shape) for x in op.inputs[:3]):
        return None
    if not all(graph.same_shape(x.shape, joined) for x in (q, k, v, y)):
        return None
    if not graph.target.is_tuned(PackedAttention.op_name, y.dtype):  # a tuned `_Attention` is worth the Split
        return None
    qkv = split.inputs[0]
    return qkv and PackedAttention(heads=heads, scale=op.op.scale)(Value(graph.sketch, qkv), mask)


def _spelled_rotary(
    x: Value, cos: Value, sin: Value, low: Any = ops.Slice, high: Any = ops.Slice, join: Any = ops.Concat
) -> Any:
    return x * cos + join(-high(x, ...), low(x, ...)) * sin


def _columns(graph: Rewriter, cut: Matched, width: int) -> range | None:
    """The columns that a Slice keeps, if it cuts the last axis alone."""
    x, *operands = cut.inputs
    start, end, axis, step = map(graph.number, operands)
    if start is None or end is None or axis not in (-1, len(x.shape) - 1) or not (operands[3] is None or step == 1):
        return None
    return range(width)[int(start) : int(end)]


@rule(_spelled_rotary)
def _rotary(
    graph: Rewriter, x: Value, cos: Value, sin: Value, low: Matched, high: Matched, join: Matched, y: Value
) -> Any:
    width = x.shape[-1]
    if not graph.is_exact or len(x.shape) != _RANK or not isinstance(width, int) or join.op.axis not in (-1, _RANK - 1):
        return None
    halves = _columns(graph, low, width), _columns(graph, high, width)
    if width % 2 or halves != (range(width // 2), range(width // 2, width)) or not graph.same_shape(x.shape, y.shape):
        return None
    return Rotary()(x, cos, sin) if all(t.shape and dims.same(t.shape[-1], width) for t in (cos, sin)) else None


@rule(lambda x, cos, sin, swap=ops.Transpose, op=Rotary: op(swap(x), cos, sin), shared=True)
def _transposed_rotary(x: Value, cos: Value, sin: Value, swap: Matched, op: Matched) -> Any:
    perm = permuted(permutation(swap), op.op.perm)
    return op(x, cos, sin, perm=perm) if perm[-1] == _RANK - 1 else None
