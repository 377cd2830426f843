"""The base of every operator that works element by element on broadcast inputs."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from opgraph.builder import Graph, Value
from opgraph.dtypes import BOOL, FLOATS, NUMBERS
from opgraph.errors import GradientError
from opgraph.infer import Context, Operand, Primitive
from opgraph.infer.arithmetic import settle
from opgraph.infer.folding import elements_of
from opgraph.infer.signature import DTypeTable
from opgraph.ir import Element, Shape
from opgraph.ops.building_blocks.basics import at_full_precision, where


class Elementwise(Primitive):
    """A subclass that defines `element` carries sizes through small tensors."""

    takes_unknown_elements: ClassVar[bool] = False

    def element(self, ctx: Context, *elements: Any, **_: Any) -> Element:
        """One element of the output as a formula, or None."""
        return None

    def infer_values(self, ctx: Context, *inputs: Operand | None) -> list[Element] | None:
        given = [x.tensor for x in inputs if x is not None]
        if type(self).element is Elementwise.element or not any(t.is_known or t.elements is not None for t in given):
            return None
        dtype, results = self.infer_type(ctx, *inputs), []
        arrays: list[Any] = [np.empty((), object) if x is None else elements_of(x.tensor) for x in inputs]
        if any(array is None for array in arrays):
            return None
        for elements in zip(*(array.flat for array in np.broadcast_arrays(*arrays))):
            known = self.takes_unknown_elements or sum(element is not None for element in elements) == len(given)
            results.append(settle(ctx, self.element(ctx, *elements), dtype) if known else None)
        return results


class Unary(Elementwise):
    dtypes: ClassVar[DTypeTable] = {"x": FLOATS}

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        return x.shape

    def derivative(self, x: Value, y: Value) -> Value:
        """dy/dx, element by element. A bool is 1 or 0, and its 0 holds back even an infinite gradient."""
        raise GradientError(f"{self.op_name} has no gradient; give its class a derivative method")

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, x: Value, /) -> Value | None:
        slope = self.derivative(x, y)
        return where(slope, dy) if slope.dtype == BOOL else dy * slope


class Binary(Elementwise):
    dtypes: ClassVar[DTypeTable] = {"a": NUMBERS, "b": "a"}

    def infer_shape(self, ctx: Context, a: Operand, b: Operand) -> Shape:
        return ctx.broadcast(a, b)


class Variadic(Elementwise):
    dtypes: ClassVar[DTypeTable] = {"first": NUMBERS, "others": "first"}

    def infer_shape(self, ctx: Context, first: Operand, *others: Operand) -> Shape:
        return ctx.broadcast(first, *others)
