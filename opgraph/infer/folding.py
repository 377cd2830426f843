"""Gives small outputs their values: computed from constants, or followed as formulas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import attrs
import numpy as np

from opgraph import dtypes
from opgraph.dims import Condition, Expr
from opgraph.dims.expr import is_too_long
from opgraph.dims.limits import MAX_ELEMENTS_WEIGHT
from opgraph.errors import TooLongError
from opgraph.infer import hooks
from opgraph.infer.context import Context
from opgraph.infer.operand import Operand, RankUnknown
from opgraph.infer.primitive import Primitive, defines
from opgraph.ir import Element, Node, Ratio, Tensor, TensorType
from opgraph.ir.elements import MAX_ELEMENTS, Elements, as_elements, is_constant

_LARGEST_FOLDED_ATTRIBUTE = 2**13  # an int, or the product of a list of them


class Filled(Primitive):
    """An operator whose one output has `fill` for every element."""

    @property
    def fill(self) -> Any:
        raise NotImplementedError


def small_shape(type: TensorType) -> tuple[int, ...] | None:
    """The shape, if a tensor of this type is small enough for inference to follow its elements."""
    if not type.is_static or type.dtype is dtypes.UNKNOWN:
        return None
    shape = type.static_shape
    if 0 in shape:  # NumPy refuses even an empty array whose other sizes are huge
        return shape if math.prod(filter(None, shape)) < 2**48 else None
    return shape if math.prod(shape) <= MAX_ELEMENTS else None


def elements_of(tensor: Tensor) -> Elements | None:
    """A small tensor's elements in its own shape, with None for each unknown one."""
    if tensor.elements is not None:
        return tensor.elements
    if (shape := small_shape(tensor.type)) is None:
        return None
    return np.empty(shape, object) if tensor.data is None else as_elements(tensor.data.ravel().tolist(), shape)


def fill_in_values(ctx: Context, node: Node, operands: Sequence[Operand | None]) -> None:
    op, inputs = node.op, [tensor for tensor in node.inputs if tensor is not None]
    if isinstance(op, Filled):
        node.outputs[0].fill = op.fill.item()
    if not op.foldable or any(small_shape(output.type) is None for output in node.outputs):
        return
    is_cheap = _has_modest_attributes(op)
    if is_cheap and inputs and all(tensor.data is not None and tensor.data.size <= MAX_ELEMENTS for tensor in inputs):
        # If the kernel fails, the node stays as it is, and the run reports it.
        arrays = hooks.evaluate(op, [t and t.data for t in node.inputs], [output.type for output in node.outputs])
        for output, array in zip(node.outputs, arrays or ()):
            _set_data(output, array)
    elif defines(op, "infer_values"):
        if sum(map(_weight, inputs)) > MAX_ELEMENTS_WEIGHT:
            return
        try:
            answer = op.infer_values(ctx, *operands)
        except (RankUnknown, TooLongError):
            return
        if answer is not None:
            for output, items in zip(node.outputs, answer if len(node.outputs) > 1 else [answer]):
                _set_elements(output, list(items.flat if isinstance(items, np.ndarray) else items))
    elif op.moves and is_cheap:
        _move(node)


def _has_modest_attributes(op: Primitive) -> bool:
    """A kernel may loop over an attribute, such as a pool's window, however small its tensors are."""
    values = [value if isinstance(value, tuple) else (value,) for value in attrs.astuple(cast(Any, op), recurse=False)]
    return all(math.prod(abs(n) or 1 for n in value if type(n) is int) <= _LARGEST_FOLDED_ATTRIBUTE for value in values)


def _weight(tensor: Tensor) -> int:
    elements = [] if tensor.elements is None else tensor.elements.ravel().tolist()
    return sum(getattr(e.numerator if isinstance(e, Ratio) else e, "weight", 0) for e in elements)


def _move(node: Node) -> None:
    """Run the kernel on the elements' numbers, to see where each one goes."""
    op = node.op
    numbered: list[Element] = [np.zeros((), node.outputs[0].type.dtype).item()]
    arrays: list[np.ndarray[Any, Any] | None] = []
    for index, tensor in enumerate(node.inputs):
        if tensor is not None and op.signature.input_at(index).name in op.moves:
            if (elements := elements_of(tensor)) is None:
                return
            arrays.append(np.arange(len(numbered), len(numbered) + elements.size).reshape(elements.shape))
            numbered.extend(elements.flat)
        elif tensor is not None and tensor.data is None:
            return
        else:
            arrays.append(tensor and tensor.data)
    if any(element is not None for element in numbered[1:]):
        moved = hooks.evaluate(op, arrays, [TensorType(dtypes.INT64, output.type.shape) for output in node.outputs])
        for output, numbers in zip(node.outputs, moved or ()):
            _set_elements(output, [numbered[number] for number in numbers.ravel().tolist()])


def _set_elements(tensor: Tensor, items: list[Element]) -> None:
    shape, items = tensor.type.static_shape, [item if _can_be_kept(item) else None for item in items]
    if all(map(is_constant, items)):
        _set_data(tensor, np.array(items, tensor.type.dtype).reshape(shape))
    elif any(item is not None for item in items):
        tensor.elements = as_elements(items, shape)
        tensor.is_known = all(item is not None for item in items)


def _can_be_kept(element: Element) -> bool:
    if isinstance(element, Expr | Condition):
        return not is_too_long(element)
    return type(element) is not int or -(2**63) <= element < 2**64


def _set_data(tensor: Tensor, array: np.ndarray[Any, Any]) -> None:
    array.flags.writeable = False
    tensor.data, tensor.is_known = array, True
