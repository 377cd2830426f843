"""Recognises Softmax, LayerNormalization and RMSNormalization where they are spelled out.

The division in a norm becomes the operator, with a scale of ones. That then takes in the Mul and the Add that follow.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from opgraph import ops
from opgraph.builder import Value
from opgraph.dims import Size
from opgraph.dtypes import FLOAT32
from opgraph.ir import Node, Tensor
from opgraph.ops.elementwise import Binary, Unary
from opgraph.ops.tuned import Linear, ResidualNorm
from opgraph.passes.patterns import NUMBER, Matched, either
from opgraph.passes.rewriting import Change, Rewriter, rule

_NORMS = (ops.LayerNormalization, ops.RMSNormalization)


def recognise_norms(graph: Rewriter) -> None:
    graph.apply(_softmax, _norm, _scale, _bias)


def absorb_residuals(graph: Rewriter) -> None:
    """Join an Add to the normalisation of its sum, where that has a tuned kernel. Others may read the sum too."""
    norms = {node.inputs[0]: node for node in graph.nodes if _takes_residual(graph, node)}
    joined: dict[Tensor, Tensor] = {}

    def visit(node: Node) -> Change:
        output = node.outputs[0]
        if type(node.op) is not ops.Add:
            return ((), [joined[output]]) if output in joined else None
        norm, (a, b) = norms.get(output), (x and x.type.shape for x in node.inputs)
        if norm is None or a is None or b is None or not graph.same_shape(a, b):
            return None
        op = ResidualNorm(axis=norm.op.axis, epsilon=norm.op.epsilon, centres=type(norm.op) is ops.LayerNormalization)
        y = joined[norm.outputs[0]] = Tensor(norm.outputs[0].name, norm.outputs[0].type)
        inputs = (*node.inputs, *norm.inputs[1:], None)[:4]
        return [Node(norm.name, op, inputs, (y, output), norm.origin)], [output]

    if norms:
        graph.walk(visit, (ops.Add, *_NORMS))


def _takes_residual(graph: Rewriter, norm: Node) -> bool:
    """The joined node stands in the place of the Add, so its weights must be there from the start."""
    if type(norm.op) not in _NORMS or len(norm.outputs) > 1 or norm.op.stash_type != FLOAT32:
        return False
    x, *weights = filter(None, norm.inputs)
    are_given = all(each not in graph.producers and each.type.dtype == x.type.dtype for each in weights)
    return are_given and graph.may_touch(norm) and graph.target.is_tuned(ResidualNorm.op_name, x.type.dtype)


def reduced_axes(graph: Rewriter, reduction: Matched) -> list[int] | None:
    """A reduction's axes, sorted and counted from the front. None if they are not constant."""
    x, axes = reduction.inputs
    given = np.empty(0, int) if axes is None else graph.constant(axes)
    if given is None:
        return None
    return sorted(axis % len(x.shape) for axis in reduction.op.chosen_axes(given.ravel().tolist(), len(x.shape)))


def _kept_axes(graph: Rewriter, *reductions: Matched) -> list[int] | None:
    """The axes that these reductions all reduce to size 1."""
    first, *others = (reduced_axes(graph, each) if each.op.keepdims else None for each in reductions)
    return first if all(axes == first for axes in others) else None


def _spelled_softmax(x: Value, peak: Any = ops.ReduceMax, total: Any = ops.ReduceSum) -> Any:
    powers = ops.Exp()(x - peak(x, ...))
    return powers / total(powers, ...)


@rule(_spelled_softmax)
def _softmax(graph: Rewriter, x: Value, peak: Matched, total: Matched) -> Any:
    axes = _kept_axes(graph, peak, total)
    return ops.Softmax(axis=axes[0])(x) if axes and len(axes) == 1 else None


def _spelled_norm(x: Value, epsilon: Any = NUMBER, centre: Any = ops.ReduceMean, mean: Any = ops.ReduceMean) -> Value:
    centred = either(x - centre(x, ...), x)
    radicand = mean(either(centred * centred, ops.Pow()(centred, 2.0)), ...) + epsilon
    root = either(ops.Sqrt()(radicand), ops.Pow()(radicand, 0.5))
    return either(centred / root, centred * either(ops.Reciprocal()(root), 1 / root, ops.Pow()(radicand, -0.5)))


@rule(_spelled_norm, shared=True)
def _norm(graph: Rewriter, x: Value, epsilon: float, centre: Matched | None, mean: Matched) -> Any:
    axes = _kept_axes(graph, mean, centre or mean)
    if not axes or axes != list(range(axes[0], len(x.shape))) or not 0 <= epsilon < np.inf:
        return None
    op = (ops.LayerNormalization if centre else ops.RMSNormalization)(axis=-len(axes), epsilon=epsilon)
    row = _last_sizes(graph, x)[-len(axes) :]  # the tuned kernels want a scale for each element of a row
    if all(isinstance(size, int) for size in row):
        return op(x, np.ones(row, x.dtype))
    sizes = graph.sizes(row)
    return op(x, np.ones((), x.dtype) if sizes is None else ops.ConstantOfShape(value=np.ones(1, x.dtype))(sizes))


@rule(lambda x, ones, scale, norm=_NORMS: norm(x, ones) * scale)
def _scale(graph: Rewriter, x: Value, ones: Value, scale: Value, norm: Matched) -> Any:
    data = graph.constant(ones)
    is_unscaled = ones.tensor.fill == 1 or (data is not None and (data == 1).all())
    return norm(x, scale) if is_unscaled and _is_weight_of(graph, scale, x, norm) else None


@rule(lambda x, scale, bias, norm=ops.LayerNormalization: norm(x, scale) + bias)
def _bias(graph: Rewriter, x: Value, scale: Value, bias: Value, norm: Matched) -> Any:
    return norm(x, scale, bias) if _is_weight_of(graph, bias, x, norm) else None


def _is_weight_of(graph: Rewriter, weight: Value, x: Value, norm: Matched) -> bool:
    """Whether a value has one element for each in a row that is normalised, as the tuned kernels need."""
    if not graph.is_exact and graph.constant(weight) is None:
        return False
    length = len(x.shape[norm.op.axis :])
    row, extra = _last_sizes(graph, x)[-length:], len(weight.shape) - length
    return len(weight.shape) <= len(x.shape) and graph.same_shape(weight.shape, (*[1] * extra, *row))


def _last_sizes(graph: Rewriter, x: Value) -> tuple[Size, ...]:
    """The last sizes of x that are the same in every run: all if the program is exact, or else at most one."""
    if graph.is_exact:
        return x.shape
    width = _fixed_width(graph, x.tensor)
    return (width,) if width else ()


def _fixed_width(graph: Rewriter, x: Tensor) -> int | None:
    """The size of the last axis, if an input or weights fix it. It survives broadcasting unless it is 1."""
    pending, seen = [x], {x}
    while pending:
        tensor = pending.pop()
        node, [*_, width] = graph.producers.get(tensor), (1, *(tensor.type.shape or ()))
        if not isinstance(width, int) or width <= 1:
            continue
        if node is None:
            return width
        op, [first, second, *_] = node.op, [*map(graph.constant, node.inputs), None, None]
        if type(op) is ops.Gather and first is not None and op.axis % first.ndim < first.ndim - 1:
            return width
        if isinstance(op, ops.MatMul | ops.Gemm | Linear) and second is not None and second.ndim == 2:
            return width
        if isinstance(op, (Unary, Binary, *_NORMS)):
            pending += (operands := {each for each in node.inputs if each is not None} - seen)
            seen |= operands
    return None
