"""Computes ahead of time what depends on constants alone. Inference has done so for small tensors."""

from __future__ import annotations

import math

from opgraph.backends.evaluate import evaluate
from opgraph.ir import Node
from opgraph.passes.moves import VIEWS
from opgraph.passes.rewriting import Change, Rewriter

_GROWTH = 4  # of a node's outputs over its inputs: enough to widen 8-bit weights
_FREE_BYTES = 1 << 20  # what a node may make beyond that
_FREE_BYTES_IN_ALL = 1 << 25


def fold_constants(graph: Rewriter) -> None:
    """Replace nodes by their results, unless those would take much more memory than their inputs."""
    weights = [x.data for x, count in graph.readers.items() if count and x is not None and x.data is not None]
    budget = _GROWTH * sum(data.nbytes for data in weights) + _FREE_BYTES_IN_ALL

    def visit(node: Node) -> Change:
        nonlocal budget
        if not node.op.foldable or any(x is not None and graph.constant(x) is None for x in node.inputs):
            return None
        if node.outputs[0] in graph.held_back:
            return None
        arrays, types = [x and x.data for x in node.inputs], [y.type for y in node.outputs]
        if not all(type.is_static for type in types):
            return None
        given = [data for data in arrays if data is not None]
        if type(node.op) in VIEWS and given[0].size:  # an empty one may have sizes that no array can
            results = [given[0].reshape(types[0].static_shape)]
        else:
            size = sum(math.prod(type.static_shape) * type.dtype.itemsize for type in types)
            fits = size <= min(budget, _GROWTH * sum(data.nbytes for data in given) + _FREE_BYTES)
            if not fits or not (results := evaluate(node.op, arrays, types) or []):  # a run will say why it failed
                return None
            budget -= size
        return (), [graph.sketch.draft.add_constant(data, y.name) for y, data in zip(node.outputs, results)]

    graph.walk(visit)
