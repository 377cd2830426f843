"""Nodes that do the same to the same values, and so share their fresh sizes.

Exporters write `NonZero(mask)` anew for each use of a mask. Apart, each would get a size of its own.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import attrs

from opgraph.builder.no_ops import passed_through
from opgraph.infer import Primitive
from opgraph.infer.attributes import identity_of
from opgraph.ir import Node, Tensor
from opgraph.ir.elements import MAX_ELEMENTS
from opgraph.ir.types import same_shape


class Twins:
    """What one draft has seen of them."""

    def __init__(self) -> None:
        self._owners: dict[str, dict[Hashable, Node]] = {}  # the nodes that made fresh sizes
        self._originals: dict[Tensor, Tensor] = {}

    def remember(self, node: Node, count: int | None) -> None:
        """`count` is the number of outputs that was asked for."""
        op = node.op
        # An expansion or a subgraph may hide a random operator.
        if node.unknowns and op.foldable and node.body is None and not op.infers_tensors:
            self._owners.setdefault(op.op_name, {}).setdefault(self._key(op, node.inputs, count), node)
        elif source := passed_through(node, lambda x: x and x.data, same_shape):
            self._originals[node.outputs[0]] = self._originals.get(source, source)

    def repeat(
        self, op: Primitive, inputs: Sequence[Tensor | None], name: str, count: int | None, origin: str
    ) -> Node | None:
        """A new node like an earlier twin, if there is one. Either binds the sizes, so either may be pruned."""
        owners = self._owners.get(op.op_name)
        twin = owners and owners.get(self._key(op, inputs, count))
        if not twin or len(inputs) > len(twin.inputs):
            return None
        outputs = tuple(
            attrs.evolve(tensor, name=name if len(twin.outputs) == 1 else f"{name}.{index}")
            for index, tensor in enumerate(twin.outputs)
        )
        padded = (*inputs, *twin.inputs[len(inputs) :])
        return attrs.evolve(twin, name=name, inputs=padded, outputs=outputs, origin=origin)

    def _key(self, op: Primitive, inputs: Sequence[Tensor | None], count: int | None) -> Hashable:
        return op, count, *((index, self._identity(tensor)) for index, tensor in enumerate(inputs) if tensor)

    def _identity(self, tensor: Tensor) -> Hashable:
        if tensor.data is not None and tensor.data.size <= MAX_ELEMENTS:
            return identity_of(tensor.data)
        if tensor.is_known and tensor.elements is not None:
            return tensor.type.dtype, repr(tensor.elements.tolist())
        return self._originals.get(tensor, tensor)
