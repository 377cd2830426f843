"""Writes a tensor's type in ONNX's form."""

from __future__ import annotations

from collections.abc import Callable

from onnx import ValueInfoProto

from opgraph import dtypes
from opgraph.dims import Size
from opgraph.dims.printer import format_size
from opgraph.ir import TensorType
from opgraph.onnx.naming import CODES


def arithmetic(size: Size) -> int | str:
    """A size as a dim: a number, or a formula that Python could evaluate."""
    return size if isinstance(size, int) else format_size(size, arithmetic=True)


def write_type(value: ValueInfoProto, type: TensorType, spell: Callable[[Size], int | str] = arithmetic) -> None:
    """Replace what `value` says of the type. Its denotations stay, and its dtype if ours is unknown."""
    if type.dtype is not dtypes.UNKNOWN:
        value.type.tensor_type.elem_type = CODES[type.dtype]
    elif not value.type.HasField("tensor_type"):
        return
    tensor = value.type.tensor_type
    if type.shape is None or len(type.shape) != len(tensor.shape.dim):
        tensor.ClearField("shape")
    if type.shape is not None:
        tensor.shape.SetInParent()
        dims = tensor.shape.dim or [tensor.shape.dim.add() for _ in type.shape]
        for dim, spelled in zip(dims, map(spell, type.shape)):
            if isinstance(spelled, int):
                dim.dim_value = spelled
            else:
                dim.dim_param = spelled
