"""BatchNormalization with constant statistics is a scale and a shift, which a Conv before it can take over."""

from __future__ import annotations

import numpy as np

from opgraph import ops
from opgraph.dtypes import FLOAT32, FLOAT64
from opgraph.ir import Node, Program
from opgraph.passes.rewriting import (
    Answer,
    MayTouch,
    Rewriter,
    inputs_of,
    like,
    new_constant,
    new_node,
    rank_of,
    rewrite,
    shape_of,
)


def fold_batch_norm(program: Program, may_touch: MayTouch) -> Program:
    return rewrite(program, may_touch, _fold)


def _fold(graph: Rewriter, node: Node) -> Answer:
    if type(node.op) is not ops.BatchNormalization or node.op.training_mode:
        return None
    (x, *parameters), (y,) = inputs_of(node), node.outputs
    arrays = [data.astype(FLOAT64) for data in map(graph.constant, parameters) if data is not None]
    if len(arrays) < len(parameters) or x.type.dtype != FLOAT32:
        return None
    scale, shift, mean, variance = arrays
    scale = scale / np.sqrt(variance + node.op.epsilon)
    if not np.isfinite(np.array([scale, mean * scale], FLOAT32)).all():
        return None

    conv = graph.producer(x, ops.Conv, readers=1)
    if conv and all(graph.constant(tensor) is not None for tensor in inputs_of(conv)[1:]):
        w, bias = map(graph.constant, conv.inputs[1:])
        assert w is not None
        weights = new_constant(f"{conv.name} weights", w * scale.astype(FLOAT32).reshape(-1, *[1] * (w.ndim - 1)))
        shift = shift + ((0 if bias is None else bias) - mean) * scale
        return [
            new_node(conv, conv.op, [conv.inputs[0], weights, new_constant(f"{conv.name} bias", shift, FLOAT32)], y)
        ]

    if not graph.is_exact:  # elementwise operators would broadcast where the number of channels is wrong
        return None
    # The mean goes first, as written: x*scale - mean*scale would cancel.
    nodes = []
    for op, operand in ((ops.Sub(), mean), (ops.Mul(), scale), (ops.Add(), shift)):
        by_channel = new_constant(node.name, operand.reshape(operand.size, *[1] * (rank_of(y) - 2)), FLOAT32)
        nodes.append(new_node(node, op, [x, by_channel], y if operand is shift else like(y, shape_of(y))))
        (x,) = nodes[-1].outputs
    return nodes
