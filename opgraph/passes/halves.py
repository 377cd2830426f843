"""Computes half floats in float32, on a device whose tuned kernels take only that. Weights stay narrow.

Each widened node is followed by Casts back. The next one reads what those read, so that only the Casts at the borders
are still needed in the end. A Cast that the graph itself has to a half float still rounds.
"""

from __future__ import annotations

import math
from typing import Any

import attrs

from opgraph import ops
from opgraph.backends.expressions import EXPRESSIONS, form_of
from opgraph.backends.kernel import SMALL_TENSOR
from opgraph.dtypes import FLOAT32, HALVES, DType
from opgraph.ir import Node, Tensor, TensorType
from opgraph.ops.tuned import Epilogue
from opgraph.passes.moves import VIEWS
from opgraph.passes.rewriting import Change, Rewriter

_MOVES = (*VIEWS, ops.Transpose, ops.Concat, ops.Split, ops.Slice, ops.Expand, ops.Pad, ops.Where)


def widen_halves(graph: Rewriter) -> None:
    if any(node.outputs[0].type.dtype in HALVES for node in graph.nodes) and graph.target.can_run("Cast"):
        graph.walk(_Widener(graph).visit)


class _Widener:
    def __init__(self, graph: Rewriter) -> None:
        self._graph = graph
        self._twins: dict[Tensor, Tensor] = {}  # half floats -> the same in float32
        self._widened: set[Tensor] = set()  # those whose twin is what a widened node computes

    def visit(self, node: Node) -> Change:
        if type(node.op) is ops.Cast and node.op.to == FLOAT32 and node.inputs[0] in self._widened:
            return (), [self._twins[node.inputs[0]]]
        if not node.inputs or node.outputs[0].type.dtype not in HALVES or not self._gains(node):
            return None
        made: list[Node] = []
        inputs: list[Any] = list(node.inputs)
        for place in (0, -1) if isinstance(node.op, Epilogue) else range(len(inputs)):  # its weights lie in between
            if _is_half(inputs[place]):
                inputs[place] = self._twin(inputs[place], node, made)
        outputs = [_retyped(y, FLOAT32) if _is_half(y) else y for y in node.outputs]
        made.append(attrs.evolve(node, inputs=tuple(inputs), outputs=tuple(outputs), body=None))
        pairs = [(y, twin) for y, twin in zip(node.outputs, outputs) if y is not twin and self._graph.readers[y]]
        made += [_cast(twin, y, node) for y, twin in pairs]
        self._twins.update(pairs)
        self._widened.update(y for y, _ in pairs)
        return made, node.outputs

    def _gains(self, node: Node) -> bool:
        """Whether a node gets a tuned kernel in float32, or spares its neighbours a Cast."""
        graph, half = self._graph, node.outputs[0].type.dtype
        computed = [x for x in node.inputs if _is_half(x) and graph.constant(x) is None]
        if type(node.op) in _MOVES:
            return bool(computed) and self._widened.issuperset(computed)
        if form_of(node, graph.number) in EXPRESSIONS:
            return not self._widened.isdisjoint(computed)
        if not graph.target.is_tuned(node.op.op_name, FLOAT32) or graph.target.is_tuned(node.op.op_name, half):
            return False
        types = [x.type for x in (*node.inputs, *node.outputs) if x]
        return not all(type.is_static and math.prod(type.static_shape) < SMALL_TENSOR for type in types)

    def _twin(self, x: Tensor, reader: Node, made: list[Node]) -> Tensor:
        if (data := self._graph.constant(x)) is not None:
            if x not in self._twins:
                self._twins[x] = self._graph.sketch.draft.add_constant(data.astype(FLOAT32), x.name)
        elif x not in self._twins:
            made.append(_cast(x, self._twins.setdefault(x, _retyped(x, FLOAT32)), reader))
        return self._twins[x]


def _is_half(x: Tensor | None) -> bool:
    return x is not None and x.type.dtype in HALVES


def _retyped(x: Tensor, dtype: DType) -> Tensor:
    return Tensor(x.name, TensorType(dtype, x.type.shape))


def _cast(x: Tensor, y: Tensor, beside: Node) -> Node:
    return Node(beside.name, ops.Cast(to=y.type.dtype), (x,), (y,), beside.origin)
