"""Removes the nodes that do nothing, that repeat another, or whose results inference has found already."""

from __future__ import annotations

from collections.abc import Hashable

from opgraph import ops
from opgraph.ir import Node, Program, Tensor
from opgraph.ir.elements import MAX_ELEMENTS
from opgraph.passes.rewriting import Answer, MayTouch, Rewriter, Same, either_way, inputs_of, rank_of, rewrite, shape_of


def simplify(program: Program, may_touch: MayTouch) -> Program:
    seen: dict[Hashable, Node] = {}

    def rule(graph: Rewriter, node: Node) -> Answer:
        if (source := _passed_through(graph, node)) is not None:
            return Same([source])
        if _needs_no_node(graph, node):
            return []
        if not node.op.foldable or isinstance(node.op, ops.If | ops.Loop | ops.Scan):  # a body may be random too
            return None
        key = (node.op.identity, len(node.outputs), *[_identity(graph, tensor) for tensor in node.inputs])
        first = seen.setdefault(key, node)
        return None if first is node else Same(first.outputs)

    return rewrite(program, may_touch, rule)


def _identity(graph: Rewriter, tensor: Tensor | None) -> Hashable:
    """Exporters write each small constant anew."""
    data = graph.constant(tensor)
    return tensor if data is None or data.size > MAX_ELEMENTS else (data.dtype, data.shape, data.tobytes())


def _needs_no_node(graph: Rewriter, node: Node) -> bool:
    """Resize evaluates formulas itself. With Shape gone, so is whatever ran only to be measured."""
    if all(tensor.data is not None for tensor in node.outputs):
        return graph.is_exact or all(graph.constant(tensor) is not None for tensor in inputs_of(node))
    return graph.is_exact and not graph.program.unknowns and all(tensor.is_known for tensor in node.outputs)


def _passed_through(graph: Rewriter, node: Node) -> Tensor | None:
    """The input that the node gives back unchanged."""
    if len(node.outputs) > 1 or not node.inputs or (x := node.inputs[0]) is None:
        return None
    kind, y = type(node.op), node.outputs[0]
    if kind in (ops.Mul, ops.Div):
        pairs = either_way(node) if kind is ops.Mul else [(x, inputs_of(node)[1])]
        return next((a for a, b in pairs if graph.scalar(b) == 1 and rank_of(b) <= rank_of(a)), None)
    unchanged = (
        kind is ops.Identity
        or (kind is ops.Cast and x.type.dtype == y.type.dtype)
        or (kind is ops.Concat and len(node.inputs) == 1)
        or (kind is ops.Dropout and (node.inputs[2] is None or graph.scalar(node.inputs[2]) == 0))
        or (kind in (ops.Reshape, ops.Expand) and graph.is_exact and graph.same_shape(shape_of(x), shape_of(y)))
    )
    return x if unchanged else None
