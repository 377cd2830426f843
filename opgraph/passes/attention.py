"""Recognises Softmax(Q @ K) @ V, with its scales, its mask and the Transposes around it."""

from __future__ import annotations

import attrs

from opgraph import ops
from opgraph.dtypes import FLOAT32
from opgraph.ir import Node, Program, Tensor
from opgraph.ops.tuned import ScaledAttention
from opgraph.passes.rewriting import (
    Answer,
    MayTouch,
    Rewriter,
    either_way,
    inputs_of,
    new_node,
    permutation,
    permuted,
    rank_of,
    rewrite,
    shape_of,
)

_RANK = 4
_MOST_STEPS = 4
_SCALE_RANGE = 1e6  # a larger factor, applied at another moment, could overflow where the graph as written does not


@attrs.frozen
class _Source:
    """Stands for scale * Transpose(tensor, perm)."""

    tensor: Tensor
    scale: float = 1.0
    perm: tuple[int, ...] = tuple(range(_RANK))


def recognise_attention(program: Program, may_touch: MayTouch) -> Program:
    return rewrite(program, may_touch, _recognise)


def _recognise(graph: Rewriter, node: Node) -> Answer:
    y = node.outputs[0]
    if type(node.op) is ops.Transpose and (attention := graph.producer(node.inputs[0], ScaledAttention, readers=1)):
        op = attrs.evolve(attention.op, out_perm=permuted(attention.op.out_perm, permutation(node)))
        return [new_node(attention, op, attention.inputs, y)]
    if type(node.op) is not ops.MatMul or y.type.dtype != FLOAT32:
        return None
    weights, values = inputs_of(node)
    guarded = _guarded_softmax(graph, weights)
    softmax = guarded or graph.producer(weights, ops.Softmax, readers=1)
    if softmax is None or softmax.op.axis not in (-1, _RANK - 1):
        return None
    (logits,) = inputs_of(softmax)
    masking = graph.producer(logits, ops.Add, readers=1)
    for scores, mask in either_way(masking) if masking else [(logits, None)]:
        scaled = _trace(graph, scores, ops.Mul, ops.Div, readers=1)
        product = graph.producer(scaled.tensor, ops.MatMul, readers=1)
        if product is None or not _needs_no_broadcast(graph, product, logits, values):
            continue
        q, k = (_trace(graph, x, ops.Mul, ops.Div, ops.Transpose) for x in inputs_of(product))
        v = _trace(graph, values, ops.Transpose)
        scale = scaled.scale * q.scale * k.scale
        op = ScaledAttention(scale=scale, nan_to_zero=bool(guarded), q_perm=q.perm, k_perm=k.perm, v_perm=v.perm)
        return [new_node(softmax, op, [q.tensor, k.tensor, v.tensor, mask], y)]
    return None


def _guarded_softmax(graph: Rewriter, weights: Tensor) -> Node | None:
    """The Softmax in Where(IsNaN(p), 0, p)."""
    where = graph.producer(weights, ops.Where, readers=1)
    if where is None:
        return None
    condition, zero, p = inputs_of(where)
    test = graph.producer(condition, ops.IsNaN, readers=1)
    fits = test and test.inputs[0] is p and graph.scalar(zero) == 0 and rank_of(zero) <= _RANK
    return graph.producer(p, ops.Softmax, readers=2) if fits else None


def _needs_no_broadcast(graph: Rewriter, product: Node, logits: Tensor, values: Tensor) -> bool:
    operands = [*inputs_of(product), values]
    return (
        all(rank_of(x) == _RANK and graph.same_shape(shape_of(x)[:2], shape_of(values)[:2]) for x in operands)
        and graph.same_shape(shape_of(logits), shape_of(product.outputs[0]))
    )  # fmt: skip


def _trace(graph: Rewriter, tensor: Tensor, *kinds: type, readers: int | None = None) -> _Source:
    """Look back through Transposes and constant factors."""
    source = _Source(tensor)
    for _ in range(_MOST_STEPS):
        node = graph.producer(source.tensor, *kinds, readers=readers)
        if node is None or rank_of(source.tensor) != _RANK:
            break
        if type(node.op) is ops.Transpose:
            source = _Source(inputs_of(node)[0], source.scale, permuted(permutation(node), source.perm))
            continue
        x, factor = inputs_of(node)
        if type(node.op) is ops.Mul and graph.scalar(factor) is None:
            x, factor = factor, x
        number = graph.scalar(factor)
        if number is None or not 1 / _SCALE_RANGE < abs(number) < _SCALE_RANGE or rank_of(x) != _RANK:
            break
        source = _Source(x, source.scale * (number if type(node.op) is ops.Mul else 1 / number), source.perm)
    return source
