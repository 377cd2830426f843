"""Spells a node out in other operators, for a file whose readers may lack its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from onnx import AttributeProto, ModelProto, NodeProto

from opgraph import ops
from opgraph.builder.draft import Draft
from opgraph.builder.graph import build_expansion
from opgraph.dtypes import INT64, accumulator
from opgraph.errors import InferenceError, ModelError
from opgraph.infer.knowledge import Knowledge
from opgraph.infer.primitive import defines
from opgraph.ir import Body, Node, Tensor
from opgraph.onnx.call import Call, Operators
from opgraph.onnx.functions import standard_body
from opgraph.onnx.importer import Scope, Shared
from opgraph.onnx.naming import NEWEST_OPSET
from opgraph.onnx.steps import read_steps


def expansion_of(node: Node, newest: NodeProto, knowledge: Knowledge) -> Body | None:
    """Return the operator's own expansion, or else ONNX's definition of `newest`, the node at the newest opset."""
    draft = Draft(knowledge, prefix=f"{node.name}/")
    try:
        if rewrite := _REWRITES.get(node.op.op_name):
            result = rewrite(Call(draft, Operators(), node.name, node.op.op_name, list(node.inputs), {}, ()), node.op)
            return Body(tuple(draft.nodes), (result,)) if result and len(node.outputs) == 1 else None
        return own_expansion(node, knowledge) if defines(node.op, "expand") else _definition(node, newest, draft)
    except (InferenceError, ModelError):
        return None


def own_expansion(node: Node, knowledge: Knowledge) -> Body | None:
    """Return what the operator's `expand` gives for this node's types, if it has one."""
    if node.body or not defines(node.op, "expand"):
        return node.body
    with contextlib.suppress(Exception):  # an operator with a rule and a kernel works even where its expansion fails
        return build_expansion(knowledge, node.op, node.inputs, node.name)
    return None


def _sliced_shape(call: Call, op: Any) -> Tensor | None:
    if op == ops.Shape():
        return None
    bounds = [call.constant([bound]) for bound in (op.start, 2**63 - 1 if op.end is None else op.end)]
    return call.apply("Slice", call.apply("Shape", call.input(0)), *bounds)


def _wide_indices(call: Call, op: Any) -> Tensor | None:
    data, indices, *rest = map(call.input, range(len(call.inputs)))
    if indices.type.dtype == INT64:
        return None
    return call.apply(op.op_name, data, call.apply("Cast", indices, to=INT64), *rest, **attrs.asdict(op))


def _log1p(call: Call, op: Any) -> Tensor:
    """log(u) + (x - (u - 1))/u with u = 1 + x: the second term undoes the rounding of u, and has no slope."""
    x, apply = call.input(0), call.apply
    zero, one = (call.constant(number, x.type.dtype) for number in (0, 1))
    u = apply("Add", x, one)
    rounded = apply("Sub", u, one)
    is_exact = apply("Equal", rounded, x)  # as at -1 and at infinity, where the quotient would be NaN
    error = apply("Where", is_exact, zero, apply("Sub", x, rounded))
    return apply("Add", apply("Log", u), apply("Div", error, apply("Where", is_exact, one, u)))


def _expm1(call: Call, op: Any) -> Tensor:
    """(u - 1) + u*(x - log(u)) with u = exp(x): the second term undoes the rounding of u, which matters only near 0."""
    x, apply = call.input(0), call.apply
    zero, one = (call.constant(number, x.type.dtype) for number in (0, 1))
    small = apply("Where", apply("Less", apply("Abs", x), one), x, zero)
    u = apply("Exp", small)
    return apply("Add", apply("Sub", apply("Exp", x), one), apply("Mul", u, apply("Sub", small, apply("Log", u))))


def _layer_normalization(call: Call, op: Any) -> Tensor | None:
    """ONNX's definition takes the variance from the mean of the squares, which a large mean ruins."""
    x, apply = call.input(0), call.apply
    if x.type.shape is None:
        return None
    wide, rank = accumulator(x.type.dtype), len(x.type.shape)
    axes, y = call.constant(range(op.axis % rank, rank)), apply("Cast", x, to=wide)
    y = apply("Sub", y, apply("ReduceMean", y, axes))
    variance = apply("Add", apply("ReduceMean", apply("Mul", y, y), axes), call.constant(op.epsilon, wide))
    y = apply("Mul", apply("Cast", apply("Div", y, apply("Sqrt", variance)), to=x.type.dtype), call.input(1))
    return apply("Add", y, call.input(2)) if any(call.inputs[2:]) else y


# For operators that need no expansion to run, and that ONNX defines by others either badly or not at all.
_REWRITES: dict[str, Callable[[Call, Any], Tensor | None]] = {
    "Expm1": _expm1,
    "GatherND": _wide_indices,
    "LayerNormalization": _layer_normalization,
    "LinearAttention": lambda call, op: None,  # inferring its definition on symbolic sizes can take minutes
    "Log1p": _log1p,
    "Range": lambda call, op: None,  # its definition rounds the length in float32
    "ScatterND": _wide_indices,
    "Shape": _sliced_shape,
}


def _definition(node: Node, newest: NodeProto, draft: Draft) -> Body | None:
    [step], opsets = read_steps([newest]), {"": NEWEST_OPSET}
    attributes: Mapping[str, AttributeProto] = {attribute.name: attribute for attribute in newest.attribute}
    inputs = node.inputs[: len(step.inputs)]
    function = standard_body(step, opsets, attributes, inputs)
    if function is None:
        return None
    scope = Scope(Shared(ModelProto(), None), draft, opsets, function)
    results = scope.inline(function, node.name, inputs, attributes, step.outputs)
    return Body(tuple(draft.nodes), tuple(tensor for tensor in results if tensor is not None))
