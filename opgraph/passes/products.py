"""Turns products with constant weights into `_Linear`, and moves what follows a `_Linear` or a `_Conv` into it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opgraph import ops
from opgraph.builder import Value
from opgraph.dtypes import FLOAT64
from opgraph.ir import Shape
from opgraph.ops import narrow, tuned
from opgraph.passes.moves import VIEWS, permutation
from opgraph.passes.patterns import OPTIONAL, Matched, either
from opgraph.passes.rewriting import Rewriter, rule, shaped

_GEMMS, _PLAIN_GEMM = (ops.MatMul, ops.Gemm), ops.Gemm()
_LINEAR = {transposed: tuned.Linear(transposed=transposed) for transposed in (False, True)}
_PRODUCTS = (tuned.Linear, tuned.ChannelsLastConv, narrow.BlockLinear)
_FIXED: dict[Any, dict[str, Any]] = {ops.Relu(): {"activation": "clip", "low": 0.0}} | {
    op: {"activation": name, "spelled_out": spelled_out} for (name, spelled_out), op in tuned.GATED.items()
}
_ACTIVATIONS = (ops.Clip, *{type(op) for op in _FIXED})


def make_linear(graph: Rewriter) -> None:
    graph.apply(_product, _between_reshapes)


def absorb_epilogues(graph: Rewriter) -> None:
    """Move a bias, a residual and an activation into the product before them."""
    graph.apply(_addend, _activation)


def _is_bias(graph: Rewriter, addend: Value, y: Value) -> bool:
    """Whether a value is a constant that varies along the last axis of y alone."""
    data, width = graph.constant(addend), y.shape[-1]
    if data is None or data.ndim > len(y.shape) or not isinstance(width, int):
        return False
    return data.size == 1 or data.size == width == data.shape[-1]


def _precisely(x: Value, shape: Shape, factor: float = 1.0, addend: Value | None = None) -> Any:
    """The constant x*factor + addend in a shape. None if it overflows, or rounds more than single precision would."""
    if factor == 1 and addend is None and x.shape == shape:
        return x
    if (data := x.tensor.data) is None:
        return None
    exact = data.astype(FLOAT64) * factor + (0 if addend is None else np.asarray(addend.tensor.data, FLOAT64))
    rounded = exact.astype(x.dtype)
    is_precise = np.allclose(rounded.astype(FLOAT64), exact, rtol=2**-23, atol=0)
    return np.resize(rounded, shape) if is_precise else None


@rule(lambda x, w, c=OPTIONAL, swap=ops.Transpose, op=_GEMMS: op(x, either(w, swap(w)), c), shared=True)
def _product(graph: Rewriter, x: Value, w: Value, c: Value | None, swap: Matched | None, op: Matched, y: Value) -> Any:
    gemm = op.op if type(op.op) is ops.Gemm else _PLAIN_GEMM
    if not graph.is_weight(w) or len(w.shape) != 2 or 0 in w.shape or gemm.transA:
        return None
    if (w := _precisely(w, w.shape, gemm.alpha)) is None:
        return None
    linear = _LINEAR[bool(gemm.transB) != bool(swap and permutation(swap) == (1, 0))]
    if c is None or not gemm.beta:
        return linear(x, w)
    if _is_bias(graph, c, y):
        bias = _precisely(c, y.shape[-1:], gemm.beta)
        return None if bias is None else linear(x, w, bias)
    return linear(x, w, None, c) if gemm.beta == 1 and graph.is_exact and graph.same_shape(c.shape, y.shape) else None


@rule(lambda x, flatten=VIEWS, linear=tuned.Linear, view=VIEWS: view(linear(flatten(x, ...), ...), ...), shared=VIEWS)
def _between_reshapes(graph: Rewriter, x: Value, flatten: Matched, linear: Matched, y: Value) -> Any:
    """Exporters flatten the leading axes for a Gemm, and restore them after it."""
    before, after = (*y.shape[:-1], flatten.output.shape[-1]), (*x.shape[:-1], linear.output.shape[-1])
    restores = graph.is_exact and graph.same_shape(x.shape, before) and graph.same_shape(y.shape, after)
    return linear(x, *linear.inputs[1:]) if restores and linear.inputs[3] is None else None


@rule(lambda addend, op=_PRODUCTS, add=(ops.Add, ops.Sum): add(op(...), addend))
def _addend(graph: Rewriter, addend: Value, op: Matched) -> Any:
    *factors, bias, residual = op.inputs
    if op.op.activation != "none" or residual is not None:
        return None
    if _is_bias(graph, addend, op.output):
        total = _precisely(addend, op.output.shape[-1:], addend=bias)
        return None if total is None else op(*factors, total)
    return op(*factors, bias, addend) if graph.same_shape(addend.shape, op.output.shape) else None


@rule(lambda op=_PRODUCTS, view=ops.Reshape, act=_ACTIVATIONS: act(either(op(...), view(op(...), ...)), ...))
def _activation(graph: Rewriter, op: Matched, view: Matched | None, act: Matched) -> Any:
    attributes = _FIXED.get(act.op)
    if type(act.op) is ops.Clip:
        bounds = {name: graph.number(x) for name, x in zip(("low", "high"), act.inputs[1:]) if x is not None}
        if all(bound is not None and not math.isnan(bound) for bound in bounds.values()):
            attributes = {"activation": "clip", **bounds}
    if attributes is None or op.op.activation != "none":
        return None
    y = op(*op.inputs, **attributes)
    return view(shaped(y, op.output.shape), view.inputs[1]) if view else y
