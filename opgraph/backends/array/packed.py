"""Decoders for GGUF's blocks. Each takes uint8[blocks, bytes], and gives float32 with a leading axis of blocks."""

from __future__ import annotations

from collections.abc import Callable

from opgraph import ops
from opgraph.backends.array.common import array_kernel
from opgraph.backends.device import Array, ArrayModule
from opgraph.dtypes import FLOAT32, INT32, UINT8
from opgraph.ops.packed import BLOCKS

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _read(data: Array, dtype: str) -> Array:
    return data.copy().view(dtype).astype(FLOAT32)


def _half(blocks: Array, offset: int) -> Array:
    return _read(blocks[:, offset : offset + 2], "float16")


def _codes(xp: ArrayModule, data: Array, bits: int, run: int) -> Array:
    """Unpacks codes of `bits` bits. Each run of bytes gives the lowest code of every byte, then the next, and so on."""
    shifts = xp.arange(0, 8, bits, dtype=UINT8)[:, None]
    return ((data.reshape(len(data), -1, 1, run) >> shifts) & ((1 << bits) - 1)).reshape(len(data), -1)


def _four_bits(xp: ArrayModule, blocks: Array) -> Array:
    return _codes(xp, blocks[:, -16:], 4, 16)


def _five_bits(xp: ArrayModule, blocks: Array) -> Array:
    return _four_bits(xp, blocks) | _codes(xp, blocks[:, -20:-16], 1, 1) << 4


def _levels(xp: ArrayModule, blocks: Array, table: tuple[int, ...]) -> Array:
    return xp.take(xp.asarray(table, FLOAT32), _four_bits(xp, blocks).astype(INT32))


def _mxfp4(xp: ArrayModule, blocks: Array) -> Array:
    return xp.ldexp(_levels(xp, blocks, _TWICE_FP4), blocks[:, :1].astype(INT32) - 128)


def _with_sub_blocks(xp: ArrayModule, blocks: Array, top_bits: Array | int = 0) -> Array:
    """Decodes blocks of eight sub-blocks, with 6-bit scales and minima. The last four borrow bits of the first four."""
    rests = _codes(xp, blocks[:, 12:16], 4, 4)
    scales, minima = (
        xp.concatenate((first & 63, rest | first >> 6 << 4), axis=1)[:, :, None]
        for first, rest in ((blocks[:, 4:8], rests[:, :4]), (blocks[:, 8:12], rests[:, 4:]))
    )
    codes = (_codes(xp, blocks[:, -128:], 4, 32) | top_bits).reshape(-1, 8, 32)
    return _half(blocks, 0)[:, None] * scales * codes - _half(blocks, 2)[:, None] * minima


def _q2_k(xp: ArrayModule, blocks: Array) -> Array:
    scales, minima = _half(blocks, 80) * (blocks[:, :16] & 15), _half(blocks, 82) * (blocks[:, :16] >> 4)
    return scales[:, :, None] * _codes(xp, blocks[:, 16:80], 2, 32).reshape(-1, 16, 16) - minima[:, :, None]


def _q3_k(xp: ArrayModule, blocks: Array) -> Array:
    codes = _codes(xp, blocks[:, 32:96], 2, 32) | _codes(xp, blocks[:, :32], 1, 32) << 2
    scales = _codes(xp, blocks[:, 96:104], 4, 8) | _codes(xp, blocks[:, 104:108], 2, 4) << 4
    scales = _half(blocks, 108) * (scales.astype(FLOAT32) - 32)
    return scales[:, :, None] * (codes.astype(FLOAT32) - 4).reshape(-1, 16, 16)


def _q6_k(xp: ArrayModule, blocks: Array) -> Array:
    codes = _codes(xp, blocks[:, :128], 4, 64) | _codes(xp, blocks[:, 128:192], 2, 32) << 4
    scales = _half(blocks, 208) * _read(blocks[:, 192:208], "int8")
    return scales[:, :, None] * (codes.astype(FLOAT32) - 32).reshape(-1, 16, 16)


_DECODERS: dict[str, Callable[[ArrayModule, Array], Array]] = {
    "gguf:q4_0": lambda xp, b: _half(b, 0) * (_four_bits(xp, b).astype(FLOAT32) - 8),
    "gguf:q4_1": lambda xp, b: _half(b, 0) * _four_bits(xp, b) + _half(b, 2),
    "gguf:q5_0": lambda xp, b: _half(b, 0) * (_five_bits(xp, b).astype(FLOAT32) - 16),
    "gguf:q5_1": lambda xp, b: _half(b, 0) * _five_bits(xp, b) + _half(b, 2),
    "gguf:q8_0": lambda xp, b: _half(b, 0) * _read(b[:, 2:], "int8"),
    "gguf:q8_1": lambda xp, b: _half(b, 0) * _read(b[:, 4:], "int8"),
    "gguf:q2_k": _q2_k,
    "gguf:q3_k": _q3_k,
    "gguf:q4_k": _with_sub_blocks,
    "gguf:q5_k": lambda xp, b: _with_sub_blocks(xp, b, _codes(xp, b[:, 16:48], 1, 32) << 4),
    "gguf:q6_k": _q6_k,
    "gguf:q8_k": lambda xp, b: _read(b[:, :4], "float32") * _read(b[:, 4:260], "int8"),
    "gguf:iq4_nl": lambda xp, b: _half(b, 0) * _levels(xp, b, _IQ4_LEVELS),
    "gguf:mxfp4": _mxfp4,
}


@array_kernel("DequantizePacked")
def dequantize_packed(xp: ArrayModule, op: ops.DequantizePacked, x: Array) -> Array:
    _, size = BLOCKS[op.format]
    return _DECODERS[op.format](xp, x.reshape(-1, size)).reshape(op.shape).astype(op.output_dtype, copy=False)
