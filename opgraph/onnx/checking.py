"""Keeps the types that opgraph writes from failing `onnx.checker`.

Its full check runs ONNX's own shape inference, and fails where that finds another number than the file states. That
inference is wrong in a few places, and it refuses a branch that is invalid for the stated sizes even if it never runs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from opgraph.ir.elements import MAX_ELEMENTS
from opgraph.onnx.steps import subgraphs
from opgraph.onnx.types import tensor_type_of

# Where the two inferences have been seen to differ. ONNX's is run only for a model that has one of these.
_DISPUTED_OPS = frozenset(("ConvTranspose", "If", "Loop", "Resize", "Scan", "SequenceMap", "Upsample"))
_POOLS = frozenset(("AveragePool", "LpPool", "MaxPool"))


def nested_graphs(nodes: Iterable[NodeProto]) -> Iterator[GraphProto]:
    """Yield the subgraphs of these nodes, at any depth."""
    for node in nodes:
        for attribute in node.attribute:
            for graph in subgraphs(attribute):
                yield graph
                yield from nested_graphs(graph.node)


def passes_inference(model: ModelProto) -> bool:
    """Return whether ONNX's shape inference accepts the types that the model states."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    if not any(map(_is_disputed, nodes)):
        return True
    try:
        onnx.shape_inference.infer_shapes(_without_weights(model), check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        return False
    return True


def write_numbers_as_text(model: ModelProto) -> None:
    """Turn each computed size that is a number into a `dim_param` of its digits, which ONNX does not compare.

    If the model fails inference even so, the sizes were not the cause, and they stay numbers.
    """
    graph = model.graph
    values = [*graph.value_info, *graph.output, *(y for body in nested_graphs(graph.node) for y in body.output)]
    dims = [dim for value in values for dim in tensor_type_of(value).shape.dim]
    numbers = [(dim, dim.dim_value) for dim in dims if dim.HasField("dim_value")]
    for dim, number in numbers:
        dim.dim_param = str(number)
    if not passes_inference(model):
        for dim, number in numbers:
            dim.dim_value = number


def _is_disputed(node: NodeProto) -> bool:
    if (op_type := node.op_type) in _POOLS:
        return any(attribute.name == "ceil_mode" and attribute.i for attribute in node.attribute)
    return op_type in _DISPUTED_OPS


def _without_weights(model: ModelProto) -> ModelProto:
    """Return a copy in which the large initializers are inputs, since inference serialises what it is given."""
    graph = model.graph
    copy = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    for field in ("node", "input", "output", "value_info", "sparse_initializer"):
        getattr(copy.graph, field).extend(getattr(graph, field))
    listed = {value.name for value in graph.input}
    for tensor in graph.initializer:
        if tensor.data_location != TensorProto.EXTERNAL and math.prod(tensor.dims) <= MAX_ELEMENTS:
            copy.graph.initializer.append(tensor)
        elif tensor.name not in listed:
            copy.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return copy
