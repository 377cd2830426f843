"""Writes a tensor's type in ONNX's form."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx import NodeProto, TypeProto, ValueInfoProto, helper

from opgraph import dtypes
from opgraph.dims import Size
from opgraph.dims.printer import format_size
from opgraph.ir import TensorType
from opgraph.onnx.naming import CODES


def arithmetic(size: Size) -> int | str:
    """Return a size as a dim: a number, or a formula that Python could evaluate."""
    return size if isinstance(size, int) else format_size(size, arithmetic=True)


def tensor_type_of(value: ValueInfoProto) -> TypeProto.Tensor:
    """Return the part of a declared type that describes a tensor, which may lie inside an optional."""
    type = value.type
    tensor: TypeProto.Tensor = (type.optional_type.elem_type if type.HasField("optional_type") else type).tensor_type
    return tensor


def write_type(value: ValueInfoProto, type: TensorType, spell: Callable[[Size], int | str] = arithmetic) -> None:
    """Replace what `value` says of the type. Its denotations stay, and so do a dtype or a rank that ours lacks."""
    tensor = tensor_type_of(value)
    if type.dtype is not dtypes.UNKNOWN:
        tensor.elem_type = CODES[type.dtype]
    elif not tensor.elem_type:
        return
    if type.shape is None:
        forget_sizes(value)
        return
    if len(type.shape) != len(tensor.shape.dim):
        tensor.ClearField("shape")
    tensor.shape.SetInParent()
    dims = tensor.shape.dim or [tensor.shape.dim.add() for _ in type.shape]
    for dim, spelled in zip(dims, map(spell, type.shape)):
        if isinstance(spelled, int):
            dim.dim_value = spelled
        else:
            dim.dim_param = spelled


def forget_sizes(value: ValueInfoProto) -> None:
    """Leave a declared type its rank, but no size."""
    for dim in tensor_type_of(value).shape.dim:
        dim.ClearField("value")


def declare_results(node: NodeProto, types: Sequence[TensorType | None]) -> None:
    """Give the results of a Loop's or a Scan's body the shapes that follow from the `types` of the node's outputs.

    onnxruntime takes the shape of a value that was stacked no times from there, and runs no Scan without the ranks.
    """
    attributes = {attribute.name: attribute for attribute in node.attribute}
    body, is_loop = attributes["body"].g, node.op_type == "Loop"
    carried = len(body.input) - (2 if is_loop else attributes["num_scan_inputs"].i)
    axes = dict(enumerate(attributes["scan_output_axes"].ints if "scan_output_axes" in attributes else (), carried))
    for index, (value, type) in enumerate(zip(body.output[is_loop:], types)):
        if type is None or type.shape is None or type.dtype is dtypes.UNKNOWN or (is_loop and index < carried):
            continue
        sizes = [size if isinstance(size, int) and index >= carried else None for size in type.shape]
        if index >= carried:
            del sizes[axes.get(index, 0)]
        value.type.CopyFrom(helper.make_tensor_type_proto(CODES[type.dtype], sizes))
