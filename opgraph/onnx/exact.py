"""Writes attributes so that they come back exactly.

Each has the nearest form that ONNX offers. Where that loses something, as float32 does of a Python float, the
attribute's doc_string holds the value as JSON.
"""

from __future__ import annotations

import base64
import json
from typing import Any

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

from opgraph import dtypes
from opgraph.errors import GraphError, ModelError
from opgraph.onnx.naming import CODES, OWN_DOMAIN

MARK = f"{OWN_DOMAIN}:"


def write_attribute(name: str, value: Any) -> AttributeProto:
    """Raises TypeError for a value that cannot be stored."""
    attribute = _nearest(name, value)
    if attribute.type != AttributeProto.TENSOR:
        kept = helper.get_attribute_value(attribute)
        encoded = _encode(value)
        if json.dumps(_encode(_as_read(kept))) != json.dumps(encoded):
            attribute.doc_string = MARK + json.dumps(encoded)
    return attribute


def exact_value(attribute: AttributeProto, nearest: Any) -> Any:
    """The value in a doc_string that starts with MARK; but `nearest` if another tool has changed the attribute."""
    try:
        value = _decode(json.loads(attribute.doc_string.removeprefix(MARK)))
        written = _nearest(attribute.name, value)
    except (ValueError, TypeError, RecursionError, OverflowError, GraphError) as error:
        raise ModelError(f"the stored value of the attribute {attribute.name!r} is malformed: {error}") from None
    written.doc_string = attribute.doc_string
    return value if written.SerializeToString() == attribute.SerializeToString() else nearest


def _nearest(name: str, value: Any) -> AttributeProto:
    if isinstance(value, np.ndarray) and value.dtype in CODES:
        return helper.make_attribute(name, numpy_helper.from_array(value))
    if isinstance(value, np.dtype) and value in CODES:
        return helper.make_attribute(name, CODES[value])
    items = value if type(value) is tuple else (value,)
    if all(type(item) in (int, bool) and -(2**63) <= item < 2**63 for item in items):
        kinds, plain = (AttributeProto.INT, AttributeProto.INTS), [int(item) for item in items]
    elif all(type(item) is float for item in items):
        with np.errstate(over="ignore"):
            kinds, plain = (AttributeProto.FLOAT, AttributeProto.FLOATS), np.array(items, np.float32).tolist()
    elif all(type(item) is str for item in items):
        kinds, plain = (AttributeProto.STRING, AttributeProto.STRINGS), [s.encode(errors="replace") for s in items]
    else:
        return helper.make_attribute(name, b"")
    several = items is value
    return helper.make_attribute(name, plain if several else plain[0], attr_type=kinds[several])


def _as_read(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_as_read, value))
    return value.decode() if isinstance(value, bytes) else value


def _encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return {"float": repr(value)}
    if kind is tuple:
        return list(map(_encode, value))
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind is dict:
        return {"dict": _encode(tuple(value.items()))}
    if kind is list:
        return {"list": _encode(tuple(value))}
    if isinstance(value, np.dtype) and value in CODES:
        return {"dtype": value.name}
    if isinstance(value, np.ndarray) and value.dtype in CODES:
        return {"array": _encode((value.dtype, value.shape, value.tobytes()))}
    if isinstance(value, np.generic) and value.dtype in CODES:
        return {"scalar": _encode(np.asarray(value))}
    raise TypeError(f"a {kind.__name__} cannot be stored")


def _decode(item: Any) -> Any:
    match item:
        case None | int() | str():
            return item
        case list():
            return tuple(map(_decode, item))
        case {"float": str(text)}:
            return float(text)
        case {"bytes": str(text)}:
            return base64.b64decode(text)
        case {"dict": list(pairs)}:
            return dict(_decode(pairs))
        case {"list": list(items)}:
            return list(_decode(items))
        case {"dtype": name}:
            return dtypes.as_dtype(name)
        case {"array": [{"dtype": name}, list(shape), data]}:
            return np.frombuffer(_decode(data), dtypes.as_dtype(name)).reshape(shape)
        case {"scalar": {"array": _} as array}:
            return _decode(array)[()]
    raise ValueError(f"{item!r:.60} is no value")
