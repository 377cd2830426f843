"""Rewrites Transposes and views, so that fewer elements are moved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph import dims, ops
from opgraph.builder import Value
from opgraph.ir import Shape
from opgraph.passes.patterns import Matched
from opgraph.passes.rewriting import Rewriter, rule

VIEWS = (ops.Flatten, ops.Reshape, ops.Squeeze, ops.Unsqueeze)


def uncover_transposes(graph: Rewriter) -> None:
    """Free Transposes of the Reshapes around them and the Shapes that read them, so that later passes absorb them."""
    graph.apply(transpose_of_flattened, _shape_of_transpose)


def simplify_moves(graph: Rewriter) -> None:
    """Merge Transposes in a row, and views. A Transpose that moves only axes of size 1 is a view."""
    graph.apply(_two_transposes)
    graph.apply(_idle_transpose, _two_views)


def permutation(transpose: Matched) -> tuple[int, ...]:
    perm = transpose.op.perm
    return tuple(reversed(range(len(transpose.output.shape))) if perm is None else perm)


def permuted(items: Sequence[Any], perm: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[axis] for axis in perm)


def reshaped(graph: Rewriter, x: Value, shape: Shape) -> Value | None:
    """x in another shape. None if the target would have to be computed by nodes."""
    if not graph.is_exact:
        return None
    if graph.same_shape(x.shape, shape):
        return x
    target = [size if isinstance(size, int) else -1 for size in shape]
    sizes = graph.sizes(target if target.count(-1) <= 1 and 0 not in target else shape)
    return None if sizes is None else ops.Reshape(allowzero=0 in target or target.count(-1) > 1)(x, sizes)


@rule(lambda x, flatten=VIEWS, transpose=ops.Transpose, view=VIEWS: view(transpose(flatten(x, ...)), ...), shared=True)
def transpose_of_flattened(graph: Rewriter, x: Value, flatten: Matched, transpose: Matched, y: Value) -> Any:
    """Exporters flatten the leading axes for a Transpose of the others, and restore them after it."""
    flat, perm = flatten.output.shape, permutation(transpose)
    leading = len(x.shape) - len(flat) + 1
    if not graph.is_exact or perm[:1] != (0,) or leading < 1 or not graph.same_shape(x.shape[leading:], flat[1:]):
        return None
    perm = (*range(leading), *(axis + leading - 1 for axis in perm[1:]))
    return transpose(x, perm=perm) if graph.same_shape(y.shape, permuted(x.shape, perm)) else None


@rule(lambda x, transpose=ops.Transpose, shape=ops.Shape: shape(transpose(x)), shared=True)
def _shape_of_transpose(x: Value, transpose: Matched, shape: Matched) -> Any:
    return ops.Gather()(ops.Shape()(x), np.array(permutation(transpose)[shape.op.start : shape.op.end], np.int64))


@rule(lambda x, first=ops.Transpose, second=ops.Transpose: second(first(x)), shared=True)
def _two_transposes(x: Value, first: Matched, second: Matched) -> Any:
    perm = permuted(permutation(first), permutation(second))
    return x if list(perm) == sorted(perm) else ops.Transpose(perm=perm)(x)


@rule(lambda x, transpose=ops.Transpose: transpose(x))
def _idle_transpose(graph: Rewriter, x: Value, transpose: Matched, y: Value) -> Value | None:
    perm = list(permutation(transpose))
    if perm == sorted(perm):
        return x
    moved = [axis for axis in perm if not dims.same(x.shape[axis], 1)]
    return reshaped(graph, x, y.shape) if moved == sorted(moved) else None


@rule(lambda x, first=VIEWS, second=VIEWS: second(first(x, ...), ...), shared=True)
def _two_views(graph: Rewriter, x: Value, y: Value) -> Value | None:
    return reshaped(graph, x, y.shape)
