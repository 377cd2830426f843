"""A chain of elementwise operators, with the Slices before it and the sum after it, as one internal operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from opgraph.dtypes import INT64
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.engine import infer_node
from opgraph.ir import Tensor
from opgraph.ops.fused import Fused
from opgraph.ops.slicing import Slice

Box: TypeAlias = tuple[tuple[int, int, int], ...]  # the start, the stop and the axis of each cut, as Slice takes them


@register_op("_Nest")
class Nest(Fused):
    """The chain on a box of each input. `total`, a ReduceSum or a ReduceMean, then reduces the last axis."""

    boxes: tuple[Box, ...]
    total: Primitive | None = None

    def infer_shape(self, ctx: Context, first: Operand, *others: Operand) -> Sequence[Tensor]:
        def result(op: Primitive, x: Tensor, *lists: Sequence[int]) -> Tensor:
            constants = [Tensor.constant("list", np.array(items, INT64)) for items in lists]
            return infer_node(ctx.knowledge, op, [x, *constants], ctx.node).outputs[0]

        parts = [
            Operand(x.name, result(Slice(), x.tensor, *zip(*box))) if box else x
            for x, box in zip((first, *others), self.boxes)
        ]
        [terms] = super().infer_shape(ctx, *parts)
        return [terms if self.total is None else result(self.total, terms, [-1])]

    def ranges(self, number: int, shape: Sequence[int]) -> list[range]:
        """For each axis of an input of this shape, the indices that are in its box."""
        kept = [range(size) for size in shape]
        for start, stop, axis in self.boxes[number]:
            kept[axis] = kept[axis][start:stop]
        return kept
