"""One step of a matrix product, as the instructions that this processor has for the element type."""

from __future__ import annotations

import functools
from typing import Any

from llvmlite import ir
from numba import types

from opgraph.backends.cpu.native.host import host
from opgraph.backends.cpu.native.numba_types import I16, I32, Pointer, decode, splat
from opgraph.backends.cpu.native.simd import builtin, call_llvm, shuffle


@builtin
def multiply_add(a: Any, step: Any, b: Any, sums: Any) -> Any:
    """Returns sums + a[step] * b.

    If a points to integers, a step is 32 bits of them: two int16, or four uint8. Each lane of b then holds as many
    signed ones, and its sum gets all their products, exactly.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        index = context.cast(builder, args[1], step, types.int64)
        if a.stored not in _WORD_PRODUCTS:
            factor = splat(builder, decode(builder, a, builder.load(builder.gep(args[0], [index]))), b.lanes)
            return call_llvm(builder, f"llvm.fmuladd.v{b.lanes}f32", factor.type, factor, *args[2:])
        word = builder.load(builder.gep(builder.bitcast(args[0], I32.as_pointer()), [index]), align=1)
        lanes, add_products = _WORD_PRODUCTS[a.stored](builder)
        lanes, parts = min(lanes, b.lanes), []
        for first in range(0, b.lanes, lanes):  # a register at a time
            own = (shuffle(builder, vector, vector, [*range(first, first + lanes)]) for vector in args[2:])
            parts.append(add_products(splat(builder, word, lanes), *own))
        while len(parts) > 1:
            parts = [shuffle(builder, x, y, [*range(2 * x.type.count)]) for x, y in zip(parts[::2], parts[1::2])]
        return parts[0]

    return sums, emit


def _of_pairs(builder: Any) -> tuple[int, Any]:
    """The lanes of a register, and the emitter for one. LLVM joins the product and the sum where there is VNNI."""

    def add_products(a: Any, b: Any, sums: Any) -> Any:
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[a.type.count]
        halves = (builder.bitcast(x, ir.VectorType(I16, 2 * a.type.count)) for x in (a, b))
        return builder.add(sums, call_llvm(builder, f"llvm.x86.{name}", a.type, *halves))

    if not host().is_x86:
        return host().lanes, functools.partial(_lane_by_lane, builder, 16, builder.ashr)
    return 16 if host().has("avx512bw") else 8 if host().has("avx2") else 4, add_products


def _of_quads(builder: Any) -> tuple[int, Any]:
    """The same for bytes. The older pmaddubsw is of no use, since it saturates."""

    def add_products(a: Any, b: Any, sums: Any) -> Any:
        return call_llvm(builder, f"llvm.x86.avx512.vpdpbusd.{32 * a.type.count}", a.type, sums, a, b)

    if not host().has_vnni:
        return host().lanes, functools.partial(_lane_by_lane, builder, 8, builder.lshr)
    return 16 if host().has("avx512vnni") else 8, add_products


def _lane_by_lane(builder: Any, bits: int, extend_a: Any, a: Any, b: Any, sums: Any) -> Any:
    """For any processor: shifts each field to the top of its lane, and down again."""
    for shift in range(0, 32, bits):
        up, down = (a.type([number] * a.type.count) for number in (shift, 32 - bits))
        product = builder.mul(extend_a(builder.shl(a, up), down), builder.ashr(builder.shl(b, up), down))
        sums = builder.add(sums, product)
    return sums


_WORD_PRODUCTS = {"int16": _of_pairs, "uint8": _of_quads}


def _viewer(dtype: str) -> Any:
    @builtin
    def view(pointer: Any) -> Any:
        return Pointer(dtype), lambda c, b, s, args: b.bitcast(args[0], c.get_value_type(s.return_type))

    return view


as_floats, as_integers = _viewer("float32"), _viewer("int32")  # (pointer): the same address, read as another type
