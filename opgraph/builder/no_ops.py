"""The nodes that give back one of their inputs unchanged."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opgraph.dtypes import FLOATS
from opgraph.ir import Node, Shape, Tensor

_IF_ONE_INPUT = {"Identity", "Concat", "Split", "Sum", "Max", "Min", "Mean"}
_IF_SAME_SHAPE = {"Reshape", "Flatten", "Squeeze", "Expand", "Tile", "Slice", "SumTo"}
# The second operand that leaves the first as it is, and whether it also does so as the first.
_NEUTRAL = {"Add": (0, True), "Sub": (0, False), "Mul": (1, True), "Div": (1, False), "Pow": (1, False)}
_NEUTRAL |= {"And": (1, True), "Or": (0, True)}
MAY_BE_NO_OPS = frozenset({*_IF_ONE_INPUT, *_IF_SAME_SHAPE, *_NEUTRAL, "Cast", "Dropout", "Pad"})


def passed_through(
    node: Node,
    constant: Callable[[Tensor | None], np.ndarray[Any, Any] | None],
    same_shape: Callable[[Shape, Shape], bool],
) -> Tensor | None:
    """The input that a node's only output equals, if any. The caller says which data and sizes it relies on."""
    name, y = node.op.op_name, node.outputs[0]
    if name not in MAY_BE_NO_OPS or len(node.outputs) > 1 or (x := node.inputs[0]) is None:
        return None
    if name in _NEUTRAL:
        neutral, commutes = _NEUTRAL[name]
        if name == "Add" and y.type.dtype in FLOATS:  # -0.0 + 0.0 is 0.0
            return None
        for kept, other in (node.inputs, node.inputs[::-1])[: 1 + commutes]:
            data = constant(other)
            if kept and data is not None and data.size == 1 and data.ndim <= len(kept.type.shape or ()):  # noqa: SIM102
                if data.item() == neutral and not np.signbit(float(data.item())):
                    return kept
        return None

    def holds(index: int, test: Callable[[Any], Any]) -> bool:
        """Whether an input is left out, or is a constant whose elements all pass."""
        return node.inputs[index] is None or ((data := constant(node.inputs[index])) is not None and test(data).all())

    if name in _IF_SAME_SHAPE:
        unchanged = x.type.shape is not None and y.type.shape is not None and same_shape(x.type.shape, y.type.shape)
        unchanged = unchanged and (name != "Slice" or holds(4, lambda steps: steps > 0))
    elif name in _IF_ONE_INPUT:
        unchanged = not any(node.inputs[1:])
    elif name == "Cast":
        unchanged = x.type.dtype == y.type.dtype
    else:
        unchanged = holds(2 if name == "Dropout" else 1, lambda training_or_pads: training_or_pads == 0)
    return x if unchanged else None
