"""A chain of elementwise operators as one internal operator."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.engine import infer_node
from opgraph.ir import Tensor


@attrs.frozen
class Link:
    """One node of a chain. Values are numbered: first the chain's inputs, and then each link's result."""

    name: str
    op: Primitive
    operands: tuple[int | None, ...]
    form: str  # which of the back ends' expressions computes it


@register_op("_Fused")
class Fused(Primitive):
    """The result of the last link."""

    arity: int
    links: tuple[Link, ...]

    infers_tensors = True

    def infer_shape(self, ctx: Context, first: Operand, *others: Operand) -> Sequence[Tensor]:
        values = [x.tensor for x in (first, *others)]
        for link in self.links:
            operands = [None if number is None else values[number] for number in link.operands]
            values += infer_node(ctx.knowledge, link.op, operands, link.name).outputs
        return values[-1:]
