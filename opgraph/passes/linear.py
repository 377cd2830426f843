"""Turns matrix products with constant weights into `_Linear`."""

from __future__ import annotations

from typing import Any

from opgraph import ops
from opgraph.builder import Value
from opgraph.ops.tuned import Linear
from opgraph.passes.epilogue import is_bias, precisely
from opgraph.passes.moves import VIEWS, permutation
from opgraph.passes.patterns import CONSTANT, OPTIONAL, Matched, either
from opgraph.passes.rewriting import Rewriter, rule

_PLAIN_GEMM = ops.Gemm()
_LINEAR = {transposed: Linear(transposed=transposed) for transposed in (False, True)}


def make_linear(graph: Rewriter) -> None:
    graph.apply(_product, _between_reshapes)


@rule(
    lambda x, w=CONSTANT, c=OPTIONAL, swap=ops.Transpose, op=(ops.MatMul, ops.Gemm): op(x, either(w, swap(w)), c),
    shared=True,
)
def _product(graph: Rewriter, x: Value, w: Value, c: Value | None, swap: Matched | None, op: Matched, y: Value) -> Any:
    gemm = op.op if type(op.op) is ops.Gemm else _PLAIN_GEMM
    if len(w.shape) != 2 or 0 in w.shape or gemm.transA or (w := precisely(w, w.shape, gemm.alpha)) is None:
        return None
    linear = _LINEAR[bool(gemm.transB) != bool(swap and permutation(swap) == (1, 0))]
    if c is None or not gemm.beta:
        return linear(x, w)
    if is_bias(graph, c, y):
        bias = precisely(c, y.shape[-1:], gemm.beta)
        return None if bias is None else linear(x, w, bias)
    return linear(x, w, None, c) if gemm.beta == 1 and graph.is_exact and graph.same_shape(c.shape, y.shape) else None


@rule(
    lambda x, w, bias=OPTIONAL, flatten=(ops.Reshape, ops.Flatten), linear=Linear, restore=ops.Reshape: restore(
        linear(flatten(x, ...), w, bias), ...
    ),
    shared=VIEWS,
)
def _between_reshapes(graph: Rewriter, x: Value, flatten: Matched, linear: Matched, y: Value) -> Any:
    """Exporters flatten the leading axes for a Gemm, and restore them after it."""
    before, after = (*y.shape[:-1], flatten.output.shape[-1]), (*x.shape[:-1], linear.output.shape[-1])
    restores = graph.is_exact and graph.same_shape(x.shape, before) and graph.same_shape(y.shape, after)
    return linear(x, *linear.inputs[1:]) if restores else None
