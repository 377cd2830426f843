"""What inference needs from later layers. `_wiring` hands these in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opgraph.ir import Body, Tensor, TensorType

if TYPE_CHECKING:
    from opgraph.infer.knowledge import Knowledge
    from opgraph.infer.primitive import Primitive

# op(*operands): adds a node if an operand belongs to a graph, and otherwise runs at once.
call: Callable[[Primitive, tuple[Any, ...], int | None], Any]

# Runs an operator's plain kernel on small host arrays; None if it cannot.
evaluate: Callable[
    [Primitive, Sequence[np.ndarray[Any, Any] | None], Sequence[TensorType]], list[np.ndarray[Any, Any]] | None
]

# Builds an operator's expansion over these inputs, for the node of this name.
expand: Callable[[Knowledge, Primitive, Sequence[Tensor | None], str], Body]

# An operator's recipe for pickle, with the user's definitions that it needs.
reduce: Callable[[Primitive], tuple[Any, ...]]

# `og.grad`, for the rules that differentiate a subgraph.
grad: Callable[..., Any]
