"""Holds a tensor of any shape in two tensors of fixed shapes, so that a loop can carry and stack it."""

from __future__ import annotations

import attrs

from opgraph.builder import Value
from opgraph.ir.types import MAX_RANK
from opgraph.ops.building_blocks.basics import apply, flat


@attrs.frozen
class Padded:
    """A tensor's elements, followed by zeros; and its shape.

    If the rank may change, `shape` is padded too, and begins with the rank.
    """

    elements: Value
    shape: Value
    keeps_rank: bool

    @classmethod
    def of(cls, x: Value, length: Value, keeps_rank: bool) -> Padded:
        shape = apply("Shape", x)
        if not keeps_rank:
            shape = with_zeros(apply("Concat", apply("Shape", shape), shape, axis=0), x.graph.constant([1 + MAX_RANK]))
        return cls(with_zeros(x, length), shape, keeps_rank)

    def restored(self) -> Value:
        if self.keeps_rank:
            return without_zeros(self.elements, self.shape)
        return without_zeros(self.elements, apply("Slice", self.shape, [1], apply("Gather", self.shape, [0]) + 1))


def with_zeros(x: Value, length: Value) -> Value:
    """The elements of x and then zeros, as a vector whose length is the one element of `length`."""
    zeros = apply("Expand", x.graph.constant(0, x.dtype), length - apply("Size", x))
    return apply("Concat", flat(x), zeros, axis=0)


def without_zeros(elements: Value, shape: Value) -> Value:
    """The first elements of a vector, in this shape."""
    return apply("Reshape", apply("Slice", elements, [0], apply("ReduceProd", shape)), shape, allowzero=True)
