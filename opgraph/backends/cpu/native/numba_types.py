"""Two Numba types for the loops: a typed pointer, and a SIMD vector.

Numba has no 16-bit floats, so a pointer to those reads and writes float32, and converts in registers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.imputils import lower_builtin
from numba.extending import models, register_model, type_callable

I16, I32, I64, F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_HALVES = {"float16": ir.HalfType(), "bfloat16": I16}


class Pointer(types.Type):  # type: ignore[misc]
    """The address of an array. `p[i]` reads and writes an element, unchecked, and `p + i` points at it."""

    def __init__(self, dtype: str) -> None:
        self.stored = dtype
        self.element = types.float32 if dtype in _HALVES else types.uint8 if dtype == "bool" else getattr(types, dtype)
        super().__init__(f"Pointer({dtype})")


class Vector(types.Type):  # type: ignore[misc]
    """A SIMD vector. Arithmetic and comparisons go lane by lane, with another vector or with a scalar."""

    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")


def llvm_scalar(element: Any) -> Any:
    if isinstance(element, types.Float):
        return F32 if element.bitwidth == 32 else ir.DoubleType()
    return ir.IntType(1 if element == types.boolean else element.bitwidth)


def llvm_stored(pointer: Pointer) -> Any:
    return _HALVES.get(pointer.stored) or llvm_scalar(pointer.element)


register_model(Pointer)(lambda manager, t: models.PrimitiveModel(manager, t, llvm_stored(t).as_pointer()))
register_model(Vector)(
    lambda manager, t: models.PrimitiveModel(manager, t, ir.VectorType(llvm_scalar(t.element), t.lanes))
)


def like(value: Any, scalar: Any) -> Any:
    """Returns the LLVM type with this scalar type, and as many lanes as the value."""
    return ir.VectorType(scalar, value.type.count) if isinstance(value.type, ir.VectorType) else scalar


def _constant(value: Any, number: int) -> Any:
    return value.type([number] * value.type.count if isinstance(value.type, ir.VectorType) else number)


def decode(builder: Any, pointer: Pointer, stored: Any) -> Any:
    if pointer.stored == "float16":
        return builder.fpext(stored, like(stored, F32))
    if pointer.stored == "bfloat16":
        bits = builder.zext(stored, like(stored, I32))
        return builder.bitcast(builder.shl(bits, _constant(bits, 16)), like(stored, F32))
    return stored


def encode(builder: Any, pointer: Pointer, value: Any) -> Any:
    if pointer.stored == "float16":
        return builder.fptrunc(value, like(value, ir.HalfType()))
    if pointer.stored == "bfloat16":  # to nearest, ties to even; a NaN must not carry into infinity
        bits = builder.bitcast(value, like(value, I32))
        odd = builder.and_(builder.lshr(bits, _constant(bits, 16)), _constant(bits, 1))
        rounded = builder.add(bits, builder.add(odd, _constant(bits, 0x7FFF)))
        quiet = builder.or_(bits, _constant(bits, 0x400000))
        bits = builder.select(builder.fcmp_unordered("uno", value, value), quiet, rounded)
        return builder.trunc(builder.lshr(bits, _constant(bits, 16)), like(value, I16))
    return value


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(I32, lanes)([0] * lanes))


def as_vector(context: Any, builder: Any, value: Any, given: Any, wanted: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    return splat(builder, context.cast(builder, value, given, wanted.element), wanted.lanes)


def vector_among(*operands: Any) -> Vector | None:
    """Returns the vector type of operands that are scalars and vectors of one type, or else None."""
    vectors = {operand for operand in operands if isinstance(operand, Vector)}
    fits = len(vectors) == 1 and all(isinstance(x, Vector | types.Number | types.Boolean) for x in operands)
    return vectors.pop() if fits else None


def address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.int64)], inbounds=True)


def _define(function: Any, typer: Callable[..., Any], lower: Callable[..., Any], *patterns: tuple[Any, ...]) -> None:
    type_callable(function)(lambda context: typer)
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def _indexes(pointer: Any, index: Any) -> bool:
    return isinstance(pointer, Pointer) and isinstance(index, types.Integer)


def _get(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return decode(builder, signature.args[0], builder.load(address(context, builder, signature, args)))


def _set(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    pointer, _, given = signature.args
    value = encode(builder, pointer, context.cast(builder, args[2], given, pointer.element))
    builder.store(value, address(context, builder, signature, args))
    return context.get_dummy_value()


_INDEXED = (Pointer, types.Integer)
_define(operator.getitem, lambda p, i: p.element if _indexes(p, i) else None, _get, _INDEXED)
_define(operator.setitem, lambda p, i, v: types.none if _indexes(p, i) else None, _set, (*_INDEXED, types.Any))
for _add in (operator.add, operator.iadd):
    _define(_add, lambda p, i: p if _indexes(p, i) else None, address, _INDEXED)


def _define_binary(functions: tuple[Any, ...], emit: Callable[..., Any], compares: bool = False) -> None:
    def typer(a: Any, b: Any) -> Any:
        vector = vector_among(a, b)
        return Vector(types.boolean, vector.lanes) if vector and compares else vector

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = vector_among(*signature.args)
        assert vector is not None
        a, b = (as_vector(context, builder, value, given, vector) for value, given in zip(args, signature.args))
        return emit(builder, vector.element, a, b)

    for function in functions:
        _define(function, typer, lower, (Vector, Vector), (Vector, types.Any), (types.Any, Vector))


def _arithmetic(on_floats: str, on_integers: str) -> Callable[..., Any]:
    return lambda builder, t, a, b: getattr(builder, on_floats if isinstance(t, types.Float) else on_integers)(a, b)


def comparison(relation: str) -> Callable[..., Any]:
    def emit(builder: Any, element: Any, a: Any, b: Any) -> Any:
        if isinstance(element, types.Float):
            return (builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered)(relation, a, b)
        return (builder.icmp_signed if getattr(element, "signed", False) else builder.icmp_unsigned)(relation, a, b)

    return emit


_define_binary((operator.add, operator.iadd), _arithmetic("fadd", "add"))
_define_binary((operator.sub, operator.isub), _arithmetic("fsub", "sub"))
_define_binary((operator.mul, operator.imul), _arithmetic("fmul", "mul"))
_define_binary((operator.truediv,), _arithmetic("fdiv", "sdiv"))
_define_binary((operator.and_, operator.iand), _arithmetic("and_", "and_"))
_define_binary((operator.or_, operator.ior), _arithmetic("or_", "or_"))
_define_binary((operator.xor,), _arithmetic("xor", "xor"))
_define_binary((operator.lshift,), _arithmetic("shl", "shl"))
for _name, _relation in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_binary((getattr(operator, _name),), comparison(_relation), compares=True)
_define(
    operator.neg,
    lambda v: v if isinstance(v, Vector) and isinstance(v.element, types.Float) else None,
    lambda context, builder, signature, args: builder.fneg(args[0]),
    (Vector,),
)
_define(
    operator.invert,
    lambda v: v if isinstance(v, Vector) else None,
    lambda context, builder, signature, args: builder.not_(args[0]),
    (Vector,),
)
