"""The vocabulary of the loops: Numba functions over pointers and explicit vectors of the host's width."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from opgraph.backends.cpu.native.host import host
from opgraph.backends.cpu.native.numba_types import (
    F32,
    I32,
    I64,
    Pointer,
    Vector,
    address,
    as_vector,
    comparison,
    decode,
    encode,
    llvm_scalar,
    llvm_stored,
    vector_among,
)
from opgraph.backends.cpu.native.numba_types import splat as _splat

LANES = host().lanes
WIDE = 2 * LANES  # a vector of two registers

_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
Ptr = Any  # in annotations: a Pointer
Vec = Any  # a Vector
Function = Callable[..., Any]


def loop(function: Function) -> Function:
    """Declares a loop, `(start, stop, worker, *arguments)`, which does those units and returns 0 or a fault."""
    compiled: Function = numba.njit(**_OPTIONS)(function)
    return compiled


def inline(function: Function) -> Function:
    """Declares a helper, which is inlined into the loops that call it."""
    compiled: Function = numba.njit(forceinline=True, **_OPTIONS)(function)
    return compiled


def builtin(define: Function) -> Function:
    """Declares an instruction. `define` takes the argument types, and returns (result type, emitter of LLVM code)."""

    def typer(context: Any, *arguments: Any) -> Any:
        result, emit = define(*arguments)
        return result(*arguments), emit

    own = list(inspect.signature(define).parameters.values())
    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    typer.__signature__ = inspect.Signature([context, *own])  # type: ignore[attr-defined]
    typer.__name__ = define.__name__
    made: Function = intrinsic(prefer_literal=True)(typer)
    return made


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    declared = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [a.type for a in args]), name)
    return builder.call(declared, args)


def _suffix(vector: Vector) -> str:
    return f"v{vector.lanes}{'f' if isinstance(vector.element, types.Float) else 'i'}{vector.element.bitwidth}"


def _lanes_at(builder: Any, pointer: Pointer, at: Any, lanes: int = LANES) -> Any:
    return builder.bitcast(at, ir.VectorType(llvm_stored(pointer), lanes).as_pointer())


def shuffle(builder: Any, a: Any, b: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(picks))(picks))


def _loader(lanes: int) -> Function:
    @builtin
    def load(pointer: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            at = _lanes_at(builder, pointer, address(context, builder, signature, args), lanes)
            return decode(builder, pointer, builder.load(at, align=1))

        return Vector(pointer.element, lanes), emit

    return load


def _first_lanes(context: Any, builder: Any, count: Any, given: Any, lanes: int) -> Any:
    limit = _splat(builder, context.cast(builder, count, given, types.int32), lanes)
    return builder.icmp_signed("<", limit.type(list(range(lanes))), limit)


def _partial_loader(lanes: int) -> Function:
    @builtin
    def load_first(pointer: Any, index: Any, count: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            at = _lanes_at(builder, pointer, address(context, builder, signature, args), lanes)
            zeros, mask = at.type.pointee(None), _first_lanes(context, builder, args[2], count, lanes)
            name = f"llvm.masked.load.v{lanes}{llvm_stored(pointer).intrinsic_name}.p0"
            return decode(builder, pointer, call_llvm(builder, name, zeros.type, at, I32(1), mask, zeros))

        return Vector(pointer.element, lanes), emit

    return load_first


load = _loader(LANES)  # (pointer, index): LANES elements from there on
load_first = _partial_loader(LANES)  # (pointer, index, count): only that many, and then zeros
load_wide, load_wide_first = _loader(WIDE), _partial_loader(WIDE)


@builtin
def store_first(pointer: Any, index: Any, count: Any, vector: Any) -> Any:
    """Writes only the first `count` lanes. It is slower than `store`, and far slower for elements of under 32 bits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        at = _lanes_at(builder, pointer, address(context, builder, signature, args), vector.lanes)
        mask = _first_lanes(context, builder, args[2], count, vector.lanes)
        stored = encode(builder, pointer, _convert(builder, args[3], vector.element, pointer.element))
        name = f"llvm.masked.store.v{vector.lanes}{llvm_stored(pointer).intrinsic_name}.p0"
        call_llvm(builder, name, ir.VoidType(), stored, at, I32(1), mask)
        return context.get_dummy_value()

    return types.none, emit


@builtin
def transpose_square(target: Any, target_pitch: Any, source: Any, source_pitch: Any) -> Any:
    """Transposes LANES rows of LANES elements, in registers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def row(which: int, number: int) -> Any:
            pitch = context.cast(builder, args[which + 1], signature.args[which + 1], types.int64)
            return _lanes_at(
                builder, signature.args[which], builder.gep(args[which], [builder.mul(pitch, I64(number))])
            )

        rows, step = [builder.load(row(2, number), align=1) for number in range(LANES)], LANES
        while step := step // 2:  # swap the off-diagonal blocks, from the largest to single elements
            for upper in (number for number in range(LANES) if not number & step):
                a, b = rows[upper], rows[upper + step]
                rows[upper] = shuffle(builder, a, b, [LANES + i - step if i & step else i for i in range(LANES)])
                rows[upper + step] = shuffle(builder, a, b, [LANES + i if i & step else i + step for i in range(LANES)])
        for number, value in enumerate(rows):
            builder.store(value, row(0, number), align=1)
        return context.get_dummy_value()

    return types.none, emit


@builtin
def local_floats(count: Any) -> Any:
    """Returns a pointer to room on the stack for a constant number of float32."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        room = cgutils.alloca_once(builder, F32, size=count.literal_value)
        room.align = 64
        return room

    return Pointer("float32"), emit


@builtin
def fma(a: Any, b: Any, c: Any) -> Any:
    """Returns a*b + c, in one instruction where the processor has it."""
    vector = vector_among(a, b, c)
    assert vector is not None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = [as_vector(context, builder, value, given, vector) for value, given in zip(args, (a, b, c))]
        return call_llvm(builder, f"llvm.fmuladd.{_suffix(vector)}", lanes[0].type, *lanes)

    return vector, emit


def _lanewise(name: str) -> Function:
    @builtin
    def lanewise(vector: Any) -> Any:
        return vector, lambda c, b, s, args: call_llvm(b, f"llvm.{name}.{_suffix(vector)}", args[0].type, args[0])

    return lanewise


sqrt, absolute = _lanewise("sqrt"), _lanewise("fabs")


@builtin
def reinterpret(vector: Any) -> Any:
    """Returns the bits of float32 lanes as int32, or the other way."""
    other = Vector(types.int32 if vector.element == types.float32 else types.float32, vector.lanes)
    return other, lambda c, b, s, args: b.bitcast(args[0], c.get_value_type(other))


@builtin
def load_alternate(pointer: Any, index: Any) -> Any:
    """Returns every other element from `pointer[index]` on. It reads nothing past the last of them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = address(context, builder, signature, args)
        second = builder.gep(first, [I64(LANES - 1)])
        a, b = (builder.load(_lanes_at(builder, pointer, at), align=1) for at in (first, second))
        return decode(builder, pointer, shuffle(builder, a, b, [i + (i >= LANES) for i in range(0, 2 * LANES, 2)]))

    return Vector(pointer.element, LANES), emit


@builtin
def store(pointer: Any, index: Any, value: Any) -> Any:
    """Writes a vector. A scalar fills LANES elements, and lanes take the pointer's type."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wanted = Vector(pointer.element, getattr(value, "lanes", LANES))
        lanes = as_vector(context, builder, args[2], value, wanted)
        if isinstance(value, Vector):
            lanes = _convert(builder, lanes, value.element, wanted.element)
        at = _lanes_at(builder, pointer, address(context, builder, signature, args), wanted.lanes)
        builder.store(encode(builder, pointer, lanes), at, align=1)
        return context.get_dummy_value()

    return types.none, emit


def _convert(builder: Any, lanes: Any, given: Any, wanted: Any) -> Any:
    """A float that becomes an integer must be within its range."""
    target = ir.VectorType(llvm_scalar(wanted), lanes.type.count)
    if given == wanted:
        return lanes
    if isinstance(given, types.Float) and isinstance(wanted, types.Float):
        return (builder.fpext if wanted.bitwidth > given.bitwidth else builder.fptrunc)(lanes, target)
    if isinstance(given, types.Float):
        return (builder.fptosi if wanted.signed else builder.fptoui)(lanes, target)
    if isinstance(wanted, types.Float):
        return (builder.sitofp if given.signed else builder.uitofp)(lanes, target)
    extend = builder.sext if given.signed else builder.zext
    return (extend if wanted.bitwidth > given.bitwidth else builder.trunc)(lanes, target)


def _converter(wanted: Any) -> Function:
    @builtin
    def convert(vector: Any) -> Any:
        return Vector(wanted, vector.lanes), lambda c, b, s, args: _convert(b, args[0], vector.element, wanted)

    return convert


to_floats, widen = _converter(types.float32), _converter(types.int32)  # (vector): the same numbers, in 32 bits


def _rounder(half: Pointer) -> Function:
    @builtin
    def rounded(vector: Any) -> Any:
        return vector, lambda c, b, s, args: decode(b, half, encode(b, half, args[0]))

    return rounded


as_float16, as_bfloat16 = _rounder(Pointer("float16")), _rounder(Pointer("bfloat16"))  # (vector): rounded to that


def _splatter(lanes: int) -> Function:
    @builtin
    def splat(scalar: Any) -> Any:
        element = types.unliteral(scalar)
        return Vector(element, lanes), lambda c, b, s, args: _splat(b, c.cast(b, args[0], scalar, element), lanes)

    return splat


splat, splat_wide = _splatter(LANES), _splatter(WIDE)  # a vector of one value


@builtin
def lane_numbers() -> Any:
    """Returns the vector 0, 1, 2, ... as int32."""
    return Vector(types.int32, LANES), lambda *_: ir.VectorType(I32, LANES)(list(range(LANES)))


@builtin
def lane(vector: Any, index: Any) -> Any:
    return vector.element, lambda c, b, s, args: b.extract_element(args[0], c.cast(b, args[1], index, types.int32))


@builtin
def where(mask: Any, a: Any, b: Any) -> Any:
    vector = vector_among(a, b)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        assert vector is not None
        return builder.select(args[0], *(as_vector(context, builder, v, t, vector) for v, t in zip(args[1:], (a, b))))

    return vector, emit


@builtin
def any_lane(mask: Any) -> Any:
    bits = ir.IntType(mask.lanes)
    return types.boolean, lambda c, b, s, args: b.icmp_unsigned("!=", b.bitcast(args[0], bits), bits(0))


def _reduction(combine: Function) -> Function:
    @builtin
    def reduce(vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value, lanes = args[0], vector.lanes
            while lanes := lanes // 2:
                halves = (shuffle(builder, value, value, list(range(i, i + lanes))) for i in (0, lanes))
                value = combine(builder, vector.element, *halves)
            return builder.extract_element(value, I32(0))

        return vector.element, emit

    return reduce


sum_lanes = _reduction(lambda builder, element, a, b: builder.fadd(a, b))
max_lane = _reduction(lambda builder, element, a, b: builder.select(comparison(">")(builder, element, a, b), a, b))
min_lane = _reduction(lambda builder, element, a, b: builder.select(comparison("<")(builder, element, a, b), a, b))


@builtin
def element(pointer: Any, value: Any) -> Any:
    """Converts a value to the type that the pointer reads."""
    return pointer.element, lambda c, b, s, args: c.cast(b, args[1], value, pointer.element)


@builtin
def lowest(pointer: Any) -> Any:
    """Returns the lowest value of the type that the pointer reads."""
    value = -float("inf") if isinstance(pointer.element, types.Float) else pointer.element.minval
    return pointer.element, lambda context, *_: context.get_constant(pointer.element, value)


@builtin
def holds_floats(pointer: Any) -> Any:
    return types.boolean, lambda *_: ir.IntType(1)(isinstance(pointer.element, types.Float))


@builtin
def bits_of(value: Any) -> Any:
    """Returns a scalar's bits as a uint64; for a signed integer, its value modulo 2**64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.IntType(value.bitwidth))
        return (builder.sext if getattr(value, "signed", False) else builder.zext)(bits, I64)

    return types.uint64, emit


def _prefetcher(writes: bool) -> Function:
    @builtin
    def prefetch(pointer: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            at = builder.gep(args[0], [context.cast(builder, args[1], index, types.int64)])
            at = builder.bitcast(at, ir.IntType(8).as_pointer())
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), at, I32(int(writes)), I32(3), I32(1))
            return context.get_dummy_value()

        return types.none, emit

    return prefetch


# (pointer, index): start to fetch an element, which need not exist.
prefetch, prefetch_to_write = _prefetcher(writes=False), _prefetcher(writes=True)
