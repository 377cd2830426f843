"""Rewrites Transposes and views, so that fewer elements are moved."""

from __future__ import annotations

import numpy as np

from opgraph import ops
from opgraph.ir import Node, Program
from opgraph.passes.rewriting import (
    VIEWS,
    Answer,
    MayTouch,
    Rewriter,
    Same,
    Steps,
    inputs_of,
    like,
    new_constant,
    new_node,
    permutation,
    permuted,
    rank_of,
    rewrite,
    shape_of,
)


def uncover_transposes(program: Program, may_touch: MayTouch) -> Program:
    """Frees Transposes of the Reshapes around them and the Shapes that read them, for later passes to absorb."""
    return rewrite(program, may_touch, lambda graph, node: _unflattened(graph, node) or _measured_first(graph, node))


def simplify_moves(program: Program, may_touch: MayTouch) -> Program:
    """A Transpose that moves only axes of size 1 becomes a view; Transposes in a row become one, and so do views."""
    for rule in (_merged_transposes, _as_view, _merged_views):
        program = rewrite(program, may_touch, rule)
    return program


def _unflattened(graph: Rewriter, node: Node) -> Answer:
    """Exporters flatten the leading axes for a Transpose of the others, and restore them after it."""
    transpose = graph.producer(node.inputs[0], ops.Transpose) if type(node.op) is ops.Reshape else None
    flatten = transpose and graph.producer(transpose.inputs[0], ops.Reshape)
    if not transpose or not flatten or not graph.is_exact or permutation(transpose)[:1] != (0,):
        return None
    x, flat, y = inputs_of(flatten)[0], flatten.outputs[0], node.outputs[0]
    leading = rank_of(x) - rank_of(flat) + 1
    if leading < 1 or not graph.same_shape(shape_of(x)[leading:], shape_of(flat)[1:]):
        return None
    perm = (*range(leading), *(axis + leading - 1 for axis in permutation(transpose)[1:]))
    restores = graph.same_shape(shape_of(y), permuted(shape_of(x), perm))
    return [new_node(transpose, ops.Transpose(perm=perm), [x], y)] if restores else None


def _measured_first(graph: Rewriter, node: Node) -> Answer:
    """The Shape of a Transpose is its input's, in another order."""
    transpose = graph.producer(node.inputs[0], ops.Transpose) if type(node.op) is ops.Shape else None
    if transpose is None:
        return None
    steps, axes = Steps(node), new_constant("axes", permutation(transpose)[node.op.start : node.op.end], np.int64)
    return steps.finish(ops.Gather(), steps.add(ops.Shape(), transpose.inputs[0]), axes)


def _merged_transposes(graph: Rewriter, node: Node) -> Answer:
    if type(node.op) is not ops.Transpose:
        return None
    (x,), perm = inputs_of(node), permutation(node)
    if earlier := graph.producer(x, ops.Transpose):
        (x,), perm = inputs_of(earlier), permuted(permutation(earlier), perm)
    if list(perm) == sorted(perm):
        return Same([x])
    return [new_node(node, ops.Transpose(perm=perm), [x], node.outputs[0])] if earlier else None


def _as_view(graph: Rewriter, node: Node) -> Answer:
    if type(node.op) is not ops.Transpose or not graph.is_exact:
        return None
    (x,), (y,), perm = inputs_of(node), node.outputs, permutation(node)
    ones = [axis for axis, size in enumerate(shape_of(x)) if isinstance(size, int) and size == 1]
    others = [axis for axis in perm if axis not in ones]
    if not ones or others != sorted(others):
        return None
    # Unlike a Reshape, these two need no target, which could be symbolic.
    squeezed, places = like(x, permuted(shape_of(x), others)), [perm.index(axis) for axis in ones]
    return [
        new_node(node, ops.Squeeze(), [x, new_constant("axes", ones, np.int64)], squeezed),
        new_node(node, ops.Unsqueeze(), [squeezed, new_constant("axes", places, np.int64)], y),
    ]


def _merged_views(graph: Rewriter, node: Node) -> Answer:
    earlier = graph.producer(node.inputs[0], *VIEWS) if type(node.op) in VIEWS else None
    target = [size if isinstance(size, int) else -1 for size in shape_of(node.outputs[0])]
    if earlier is None or not graph.is_exact or target.count(-1) > 1 or 0 in target:
        return None
    return [
        new_node(node, ops.Reshape(), [earlier.inputs[0], new_constant("shape", target, np.int64)], node.outputs[0])
    ]
