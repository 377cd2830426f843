"""Computes at compile time what depends on constants alone. Inference has done so for small tensors."""

from __future__ import annotations

import math

from opgraph.backends.evaluate import evaluate
from opgraph.ir import Node, Program
from opgraph.passes.rewriting import VIEWS, Answer, MayTouch, Rewriter, Same, inputs_of, new_constant, rewrite

_GROWTH = 4  # of a node's outputs over its inputs: enough to widen 8-bit weights
_FREE_BYTES = 1 << 20  # what a node may make beyond that
_FREE_BYTES_IN_ALL = 1 << 25


def fold_constants(program: Program, may_touch: MayTouch) -> Program:
    weights = {tensor: tensor.data.nbytes for n in program.nodes for tensor in inputs_of(n) if tensor.data is not None}
    budget = _GROWTH * sum(weights.values()) + _FREE_BYTES_IN_ALL

    def rule(graph: Rewriter, node: Node) -> Answer:
        nonlocal budget
        given = [data for data in map(graph.constant, node.inputs) if data is not None]
        types = [tensor.type for tensor in node.outputs]
        if len(given) < len(inputs_of(node)) or not node.op.foldable or not all(type.is_static for type in types):
            return None
        if type(node.op) in VIEWS:
            return Same([new_constant(node.outputs[0].name, given[0].reshape(types[0].static_shape))])
        size = sum(math.prod(type.static_shape) * type.dtype.itemsize for type in types)
        if size > min(budget, _GROWTH * sum(data.nbytes for data in given) + _FREE_BYTES):
            return None
        results = evaluate(node.op, [graph.constant(tensor) for tensor in node.inputs], types)
        if results is None:  # the run will say why
            return None
        budget -= size
        return Same([new_constant(tensor.name, data) for tensor, data in zip(node.outputs, results)])

    return rewrite(program, may_touch, rule)
