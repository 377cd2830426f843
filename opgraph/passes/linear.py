"""Turns products with constant weights into `_Linear`."""

from __future__ import annotations

from opgraph import ops
from opgraph.dtypes import FLOAT32
from opgraph.ir import Node, Program, Tensor
from opgraph.ops.tuned import Linear
from opgraph.passes.epilogue import as_bias
from opgraph.passes.rewriting import (
    Answer,
    MayTouch,
    Rewriter,
    inputs_of,
    new_constant,
    new_node,
    permutation,
    rank_of,
    rewrite,
    shape_of,
)


def make_linear(program: Program, may_touch: MayTouch) -> Program:
    return rewrite(program, may_touch, _convert)


def _convert(graph: Rewriter, node: Node) -> Answer:
    op, y = node.op, node.outputs[0]
    if type(op) is ops.Reshape:
        return _without_reshapes(graph, node)
    if type(op) not in (ops.MatMul, ops.Gemm) or y.type.dtype != FLOAT32:
        return None
    gemm = op if type(op) is ops.Gemm else ops.Gemm()
    (x, w, *addend), transposed = inputs_of(node), bool(gemm.transB)
    if (swap := graph.producer(w, ops.Transpose)) and permutation(swap) == (1, 0):
        (w,), transposed = inputs_of(swap), not transposed
    weights = graph.constant(w)
    if weights is None or weights.ndim != 2 or not weights.size or gemm.transA:
        return None
    bias: Tensor | None = None
    residual: Tensor | None = None
    if addend and (row := as_bias(graph, addend[0], y)) is not None:
        bias = new_constant(addend[0].name, row * gemm.beta, FLOAT32) if gemm.beta else None
    elif addend and gemm.beta == 1 and graph.is_exact and graph.same_shape(shape_of(addend[0]), shape_of(y)):
        (residual,) = addend
    elif addend:
        return None
    if gemm.alpha != 1:
        w = new_constant(w.name, weights * gemm.alpha, FLOAT32)
    return [new_node(node, Linear(transposed=transposed), [x, w, bias, residual], y)]


def _without_reshapes(graph: Rewriter, node: Node) -> Answer:
    """Exporters flatten the leading axes for a Gemm, and restore them after it."""
    linear = graph.producer(node.inputs[0], Linear, readers=1)
    flatten = linear and graph.producer(linear.inputs[0], ops.Reshape, ops.Flatten)
    if not linear or not flatten or linear.inputs[3] or not graph.is_exact:
        return None
    x, flat, y = inputs_of(flatten)[0], flatten.outputs[0], node.outputs[0]
    before = (*shape_of(y)[:-1], shape_of(flat)[-1])
    after = (*shape_of(x)[:-1], shape_of(linear.outputs[0])[-1])
    if not rank_of(x) or not graph.same_shape(shape_of(x), before) or not graph.same_shape(shape_of(y), after):
        return None
    return [new_node(linear, linear.op, [x, *linear.inputs[1:]], y)]
