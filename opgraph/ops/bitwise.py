"""Operators on the bits of each element."""

from __future__ import annotations

from typing import Any, Literal

from opgraph.builder import Graph, Value
from opgraph.dtypes import ALL, INTEGERS, DType
from opgraph.infer import Context, DTypeAttribute, Operand, Primitive, register_op
from opgraph.ops.elementwise import Binary, Unary

__all__ = ["BitCast", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"]


class _Bitwise(Binary):
    dtypes = {"a": INTEGERS, "b": "a"}


@register_op("BitwiseAnd")
class BitwiseAnd(_Bitwise):
    """a & b"""


@register_op("BitwiseOr")
class BitwiseOr(_Bitwise):
    """a | b"""


@register_op("BitwiseXor")
class BitwiseXor(_Bitwise):
    """a ^ b"""


@register_op("BitShift")
class BitShift(_Bitwise):
    """a << b, or a >> b with the sign kept. A negative b, like one too large, shifts every bit out."""

    direction: Literal["LEFT", "RIGHT"]


@register_op("BitwiseNot")
class BitwiseNot(Unary):
    """~x"""

    dtypes = {"x": INTEGERS}

    grad = Primitive.grad  # none, since it gives no float


@register_op("BitCast")
class BitCast(Unary):
    """The bits of x, read as another dtype of the same width."""

    to: DTypeAttribute

    dtypes = {"x": ALL}

    def infer_type(self, ctx: Context, x: Operand) -> DType:
        to: DType = self.to
        ctx.require(to in ALL and to.itemsize == x.dtype.itemsize, f"{to} and {x.dtype} must have the same width")
        return to

    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Any:
        return dy if y.dtype == x.dtype else NotImplemented
