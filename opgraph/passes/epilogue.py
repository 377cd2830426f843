"""Moves a bias, a residual and an activation into the `_Linear` or `_Conv` that they follow."""

from __future__ import annotations

import math
from typing import Any

import attrs
import numpy as np

from opgraph import ops
from opgraph.backends.device import HostArray
from opgraph.ir import Node, Program, Tensor
from opgraph.ops.tuned import ChannelsLastConv, Linear
from opgraph.passes.rewriting import (
    Answer,
    MayTouch,
    Rewriter,
    either_way,
    like,
    new_constant,
    new_node,
    rank_of,
    rewrite,
    shape_of,
)

_FIXED: dict[Any, dict[str, Any]] = {
    ops.Relu(): {"activation": "clip", "low": 0.0},
    ops.Gelu(): {"activation": "gelu"},
    ops.Gelu(approximate="tanh"): {"activation": "gelu_tanh"},
    ops.Swish(): {"activation": "silu"},
    ops.HardSwish(): {"activation": "hardswish"},
}


def absorb_epilogues(program: Program, may_touch: MayTouch) -> Program:
    return rewrite(program, may_touch, _absorb)


def as_bias(graph: Rewriter, addend: Tensor, y: Tensor) -> HostArray | None:
    """A constant that varies along the last axis of y alone, as a vector."""
    data, width = graph.constant(addend), shape_of(y)[-1]
    if data is None or data.ndim > rank_of(y) or not isinstance(width, int):
        return None
    fits = data.size == 1 or (data.size == width and data.shape[-1] == width)
    return np.broadcast_to(data.ravel(), width) if fits else None


def _absorb(graph: Rewriter, node: Node) -> Answer:
    y = node.outputs[0]
    if type(node.op) in (ops.Add, ops.Sum) and len(node.inputs) == 2:
        return next(filter(None, (_add(graph, a, b, y) for a, b in either_way(node))), None)
    activation = _activation(graph, node)
    if activation is None:
        return None
    reshape = graph.producer(node.inputs[0], ops.Reshape, readers=1)  # any activation commutes with it
    product = _unfinished(graph, (reshape or node).inputs[0])
    if product is None:
        return None
    op = attrs.evolve(product.op, **activation)
    if reshape is None:
        return [new_node(product, op, product.inputs, y)]
    flat = like(y, shape_of(product.outputs[0]))
    return [new_node(product, op, product.inputs, flat), new_node(reshape, reshape.op, [flat, reshape.inputs[1]], y)]


def _unfinished(graph: Rewriter, tensor: Tensor | None) -> Node | None:
    node = graph.producer(tensor, Linear, ChannelsLastConv, readers=1)
    return node if node and node.op.activation == "none" else None


def _add(graph: Rewriter, a: Tensor, addend: Tensor, y: Tensor) -> list[Node] | None:
    product = _unfinished(graph, a)
    if product is None or product.inputs[3] is not None:
        return None
    x, w, bias, _ = product.inputs
    if (row := as_bias(graph, addend, a)) is not None:
        total = row if bias is None else row + graph.constant(bias)
        return [new_node(product, product.op, [x, w, new_constant(addend.name, total)], y)]
    if graph.same_shape(shape_of(addend), shape_of(a)):
        return [new_node(product, product.op, [x, w, bias, addend], y)]
    return None


def _activation(graph: Rewriter, node: Node) -> dict[str, Any] | None:
    if type(node.op) is not ops.Clip:
        return _FIXED.get(node.op)
    bounds = {name: graph.scalar(bound) for name, bound in zip(("low", "high"), node.inputs[1:]) if bound is not None}
    return None if any(b is None or math.isnan(b) for b in bounds.values()) else {"activation": "clip", **bounds}
