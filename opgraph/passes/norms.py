"""Recognises LayerNormalization and RMSNormalization where an exporter has spelled them out.

The division becomes the operator, with a scale of ones. It then takes in the Mul and the Add that follow.
"""

from __future__ import annotations

import numpy as np

from opgraph import ops
from opgraph.dtypes import FLOAT32
from opgraph.ir import Node, Program, Tensor
from opgraph.passes.rewriting import (
    Answer,
    MayTouch,
    Rewriter,
    either_way,
    inputs_of,
    new_constant,
    new_node,
    rank_of,
    reduced_axes,
    rewrite,
    shape_of,
)


def recognise_norms(program: Program, may_touch: MayTouch) -> Program:
    return rewrite(program, may_touch, _recognise)


def _recognise(graph: Rewriter, node: Node) -> Answer:
    kind = type(node.op)
    if kind not in (ops.Add, ops.Div, ops.Mul) or node.outputs[0].type.dtype != FLOAT32:
        return None
    if kind is ops.Div:
        a, b = inputs_of(node)
        return _normalised(graph, node, a, _under_root(graph, b))
    for a, b in either_way(node):
        answer = _affine(graph, node, a, b)
        if answer or (kind is ops.Mul and (answer := _normalised(graph, node, a, _under_inverse_root(graph, b)))):
            return answer
    return None


def _base(graph: Rewriter, tensor: Tensor | None, exponent: float) -> Tensor | None:
    power = graph.producer(tensor, ops.Pow)
    return power.inputs[0] if power and graph.scalar(power.inputs[1]) == exponent else None


def _under_root(graph: Rewriter, tensor: Tensor | None) -> Tensor | None:
    root = graph.producer(tensor, ops.Sqrt)
    return root.inputs[0] if root else _base(graph, tensor, 0.5)


def _under_inverse_root(graph: Rewriter, tensor: Tensor) -> Tensor | None:
    inverse = graph.producer(tensor, ops.Reciprocal, ops.Div)
    if inverse and (type(inverse.op) is ops.Reciprocal or graph.scalar(inverse.inputs[0]) == 1):
        return _under_root(graph, inverse.inputs[-1])
    return _base(graph, tensor, -0.5)


def _is_square(graph: Rewriter, square: Tensor, x: Tensor) -> bool:
    product = graph.producer(square, ops.Mul)
    return product.inputs == (x, x) if product else _base(graph, square, 2) is x


def _mean(graph: Rewriter, tensor: Tensor | None) -> tuple[Tensor, int] | None:
    """What a tensor is the mean of, and over how many of the last axes."""
    mean = graph.producer(tensor, ops.ReduceMean)
    if mean is None or not mean.op.keepdims or not (axes := reduced_axes(graph, mean)):
        return None
    x = inputs_of(mean)[0]
    return (x, len(axes)) if axes == list(range(axes[0], rank_of(x))) else None


def _normalised(graph: Rewriter, node: Node, x: Tensor, radicand: Tensor | None) -> Answer:
    """For x / sqrt(radicand)."""
    total, y = graph.producer(radicand, ops.Add), node.outputs[0]
    for variance, small in either_way(total) if total else ():
        mean, epsilon = _mean(graph, variance), graph.scalar(small)
        if mean is None or epsilon is None or not _is_square(graph, mean[0], x) or rank_of(x) != rank_of(y):
            continue
        kind: type[ops.LayerNormalization | ops.RMSNormalization] = ops.RMSNormalization
        if centred := graph.producer(x, ops.Sub):
            source, centre = inputs_of(centred)
            if _mean(graph, centre) == (source, mean[1]):
                kind, x = ops.LayerNormalization, source
        ones = new_constant("ones", np.ones(graph.width(x) or ()), FLOAT32)
        return [new_node(node, kind(axis=-mean[1], epsilon=epsilon), [x, ones], y)]
    return None


def _affine(graph: Rewriter, node: Node, normalised: Tensor, operand: Tensor) -> Answer:
    norm = graph.producer(normalised, ops.LayerNormalization, ops.RMSNormalization, readers=1)
    if norm is None or len(inputs_of(norm)) > 2 or graph.constant(operand) is None:
        return None
    x, scale = inputs_of(norm)
    if rank_of(operand) > rank_of(x):
        return None
    sizes = (graph.width(x), *(shape_of(x)[-2::-1] if graph.is_exact else ()))
    for axis, size in enumerate(reversed(operand.type.static_shape)):
        if size != 1 and not (axis < len(sizes) and isinstance(sizes[axis], int) and sizes[axis] == size):
            return None
    if type(node.op) is ops.Add:
        has_bias = type(norm.op) is ops.LayerNormalization
        return [new_node(norm, norm.op, [x, scale, operand], node.outputs[0])] if has_bias else None
    old = graph.constant(scale)
    return [new_node(norm, norm.op, [x, operand], node.outputs[0])] if old is not None and (old == 1).all() else None
