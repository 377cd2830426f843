"""Removes the nodes that do nothing, that repeat another, or whose results inference has found already."""

from __future__ import annotations

from collections.abc import Hashable

from opgraph import ops
from opgraph.builder.no_ops import passed_through
from opgraph.ir import Node, Shape, Tensor
from opgraph.ir.elements import MAX_ELEMENTS
from opgraph.passes.rewriting import Change, Rewriter

_CONTROL = (ops.If, ops.Loop, ops.Scan)  # never merged, since a body may be random


def remove_redundant(graph: Rewriter) -> None:
    seen: dict[Hashable, Node] = {}

    def same_shape(a: Shape, b: Shape) -> bool:
        return graph.is_exact and graph.same_shape(a, b)

    def identity(tensor: Tensor | None) -> Hashable:
        """Small constants count as equal by their contents, since exporters write each anew. So do formulas."""
        if tensor and tensor.data is None and tensor.elements is not None and tensor.is_known and graph.is_exact:
            return tensor.type, *(x if isinstance(x, int) else (id(x),) for x in tensor.elements.flat)  # interned
        data = graph.constant(tensor)
        return tensor if data is None or data.size > MAX_ELEMENTS else (data.dtype, data.shape, data.tobytes())

    def visit(node: Node) -> Change:
        if (source := passed_through(node, graph.constant, same_shape)) is not None:
            return (), [source]
        if type(node.op) is ops.StopGradient and graph.target.is_executor:
            return (), [x for x in node.inputs if x]
        if _needs_no_node(graph, node):
            return (), node.outputs
        if not node.op.foldable or type(node.op) in _CONTROL:
            return None
        key = (node.op.identity, len(node.outputs), *map(identity, node.inputs))
        if key in seen and seen[key].outputs[0] in graph.producers:
            return (), seen[key].outputs
        seen[key] = node
        return None

    graph.walk(visit)


def _needs_no_node(graph: Rewriter, node: Node) -> bool:
    """Whether the outputs are constants, or formulas that a run evaluates by itself."""
    if all(tensor.data is not None for tensor in node.outputs):
        return graph.is_exact or all(x is None or graph.constant(x) is not None for x in node.inputs)
    evaluated = graph.target.is_executor and graph.is_exact and not graph.source.unknowns
    return evaluated and all(tensor.is_known for tensor in node.outputs)
