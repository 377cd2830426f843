"""The values of ONNX's attributes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import AttributeProto

from opgraph.errors import ModelError, UnsupportedError
from opgraph.onnx.exact import MARK, exact_value
from opgraph.onnx.tensors import HostArray, TensorReader

_PLAIN: dict[int, Callable[[AttributeProto], Any]] = {
    AttributeProto.INT: lambda a: a.i,
    AttributeProto.INTS: lambda a: tuple(a.ints[:]),
    AttributeProto.FLOAT: lambda a: a.f,
    AttributeProto.FLOATS: lambda a: tuple(a.floats[:]),
    AttributeProto.STRING: lambda a: a.s.decode(errors="replace"),
    AttributeProto.STRINGS: lambda a: tuple(s.decode(errors="replace") for s in a.strings),
    AttributeProto.GRAPH: lambda a: a.g,
}
_KINDS = {
    "i": AttributeProto.INT,
    "ints": AttributeProto.INTS,
    "f": AttributeProto.FLOAT,
    "floats": AttributeProto.FLOATS,
    "s": AttributeProto.STRING,
    "strings": AttributeProto.STRINGS,
    "t": AttributeProto.TENSOR,
}
_CONSTANT_DTYPES = {"value_int": "int64", "value_ints": "int64", "value_float": "float32", "value_floats": "float32"}


def attribute_value(attribute: AttributeProto, tensors: TensorReader, owner: str) -> Any:
    """Lists are tuples, strings are str, and tensors are arrays. A graph stays a GraphProto."""
    kind = attribute.type
    if kind in _PLAIN:
        value = _PLAIN[kind](attribute)
        if not value:  # which is also how a field that is not set reads
            _check_kind(attribute, owner)
        return exact_value(attribute, value) if attribute.doc_string.startswith(MARK) else value
    if kind == AttributeProto.TENSOR:
        return tensors.read(attribute.t, owner)
    if kind == AttributeProto.SPARSE_TENSOR:
        return tensors.read(attribute.sparse_tensor, owner)
    if kind == AttributeProto.TENSORS:
        return tuple(tensors.read(tensor, owner) for tensor in attribute.tensors)
    what = AttributeProto.AttributeType.Name(kind).lower()
    raise UnsupportedError(f"its attribute {attribute.name!r} is of the kind {what}, which is not supported")


def _check_kind(attribute: AttributeProto, owner: str) -> None:
    """Refuse an attribute whose value is in the field of another kind than it declares."""
    for field, _ in attribute.ListFields():
        if _KINDS.get(field.name, attribute.type) != attribute.type:
            declared, held = (
                AttributeProto.AttributeType.Name(k).lower() for k in (attribute.type, _KINDS[field.name])
            )
            raise ModelError(f"the attribute {attribute.name!r} of {owner!r} is declared {declared}, but holds {held}")


def constant_value(attributes: Mapping[str, AttributeProto], tensors: TensorReader, name: str) -> HostArray:
    """The output of a Constant node."""
    if len(attributes) != 1:
        raise ModelError(f"Constant {name!r} must have one attribute, not {len(attributes)}")
    [(key, attribute)] = attributes.items()
    if key in ("value_string", "value_strings"):
        raise UnsupportedError("the dtype string is not supported")
    value = attribute_value(attribute, tensors, name)
    if isinstance(value, np.ndarray):
        return value
    if key not in _CONSTANT_DTYPES or np.asarray(value).dtype.kind not in "if":
        raise ModelError(f"Constant {name!r}: its attribute {key!r} holds no tensor")
    is_float = attribute.type in (AttributeProto.FLOAT, AttributeProto.FLOATS)
    if isinstance(value, tuple) != key.endswith("s") or (is_float and "int" in key):
        raise ModelError(f"Constant {name!r}: its attribute {key!r} cannot hold {value!r:.60}")
    return np.array(value, _CONSTANT_DTYPES[key])
