"""A node as other nodes, for an opset that lacks its operator."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import AttributeProto, ModelProto, NodeProto

from opgraph import ops
from opgraph.builder.draft import Draft
from opgraph.builder.graph import expand_formula
from opgraph.errors import InferenceError, ModelError
from opgraph.infer.knowledge import Knowledge
from opgraph.infer.primitive import defines
from opgraph.ir import Body, Node
from opgraph.onnx.call import Call, Operators
from opgraph.onnx.functions import standard_body
from opgraph.onnx.importer import Scope, Shared
from opgraph.onnx.naming import NEWEST_OPSET
from opgraph.onnx.steps import read_steps


def formula_of(node: Node, newest: NodeProto, knowledge: Knowledge) -> Body | None:
    """The operator's own formula, or else ONNX's definition of `newest`, which is the node at the newest opset."""
    draft = Draft(knowledge, prefix=f"{node.name}/")
    try:
        if isinstance(node.op, ops.Shape):
            return _sliced_shape(node, draft)
        if defines(node.op, "expand"):
            return node.body or expand_formula(knowledge, node.op, node.inputs, node.name)
        return _definition(node, newest, draft)
    except (InferenceError, ModelError):
        return None


def _sliced_shape(node: Node, draft: Draft) -> Body | None:
    if node.op == ops.Shape():
        return None
    call = Call(draft, Operators(), node.name, "Shape", [], {}, ())
    bounds = [call.constant([bound]) for bound in (node.op.start, 2**63 - 1 if node.op.end is None else node.op.end)]
    result = call.apply("Slice", call.apply("Shape", node.inputs[0]), *bounds)
    return Body(tuple(draft.nodes), (result,))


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
