"""NumPy's products, norms and determinants."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from opgraph import dims
from opgraph.builder import Value
from opgraph.builder.value import NUMPY
from opgraph.dtypes import BOOL, INT64
from opgraph.errors import InferenceError
from opgraph.numpy.creation import eye
from opgraph.numpy.dispatch import implements
from opgraph.numpy.joining import stack
from opgraph.numpy.operands import Axes, apply, as_float, as_value, axes_of, promoted, require
from opgraph.numpy.reductions import reduced
from opgraph.numpy.shapes import at_least, broadcast_to, expand_dims, moveaxis, ravel, reshaped, squeeze, transpose

implements("linalg.matmul")(lambda x1, x2: as_value(x1) @ x2)


@implements("tensordot", "linalg.tensordot")
def tensordot(a: Value, b: Value, axes: Any = 2) -> Value:
    left, right = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    left, right = axes_of(left, a.ndim), axes_of(right, b.ndim)
    for i, j in zip(left, right, strict=True):
        require(a.shape[i] == b.shape[j], f"the summed axes must match, but have {a.shape[i]} and {b.shape[j]}")
    rows, columns = ([axis for axis in range(x.ndim) if axis not in summed] for x, summed in ((a, left), (b, right)))
    kept = [a.shape[axis] for axis in rows], [b.shape[axis] for axis in columns]
    depth = dims.product(a.shape[axis] for axis in left)
    a = reshaped(transpose(a, rows + left), (dims.product(kept[0]), depth))
    return reshaped(a @ reshaped(transpose(b, right + columns), (depth, dims.product(kept[1]))), kept[0] + kept[1])


@implements()
def dot(a: Value, b: Value) -> Value:
    if not a.ndim or not b.ndim:
        return a * b
    return a @ b if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements()
def inner(a: Value, b: Value) -> Value:
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements()
def vdot(a: Value, b: Value) -> Value:
    return ravel(a) @ ravel(b)


@implements("outer", "linalg.outer")
def outer(a: Value, b: Value) -> Value:
    return expand_dims(ravel(a), 1) * ravel(b)


def _outer_of(name: str, a: Any, b: Any) -> Any:
    a, b = as_value(a), as_value(b)
    return NUMPY[name](expand_dims(a, range(a.ndim, a.ndim + b.ndim)), b)


for _name in ("add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "equal", "less", "greater"):
    implements(f"{_name}.outer")(functools.partial(_outer_of, _name))


@implements("vecdot", "linalg.vecdot")
def vecdot(x1: Value, x2: Value, *, axis: int = -1) -> Value:
    return squeeze(expand_dims(moveaxis(x1, axis, -1), -2) @ expand_dims(moveaxis(x2, axis, -1), -1), (-2, -1))


implements("matvec")(lambda x1, x2: squeeze(x1 @ expand_dims(as_value(x2), -1), -1))
implements("vecmat")(lambda x1, x2: squeeze(expand_dims(as_value(x1), -2) @ x2, -2))
implements("linalg.multi_dot")(lambda arrays: functools.reduce(operator.matmul, map(as_value, arrays)))


@implements()
def kron(a: Value, b: Value) -> Value:
    rank = max(a.ndim, b.ndim)
    a, b = at_least(a, rank), at_least(b, rank)
    blocks = expand_dims(a, range(1, 2 * rank, 2)) * expand_dims(b, range(0, 2 * rank, 2))
    return reshaped(blocks, list(map(operator.mul, a.shape, b.shape)))


@implements("cross", "linalg.cross")
def cross(a: Value, b: Value, *, axis: int = -1) -> Value:
    a, b = moveaxis(a, axis, -1), moveaxis(b, axis, -1)
    require((a.shape[-1] == 3) & (b.shape[-1] == 3), "takes vectors of three elements")
    return stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


@implements()
def einsum(subscripts: Any, *operands: Any, optimize: Any = None) -> Value:
    if not isinstance(subscripts, str):
        raise InferenceError("takes its subscripts as a string")
    factors = promoted(*map(as_value, operands))
    numbers = [as_value(x, INT64) if x.dtype == BOOL else x for x in factors]
    return as_value(apply("Einsum", *numbers, equation=subscripts), factors[0].dtype)


@implements()
def trace(a: Value, offset: Any = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Value:
    return a.diagonal(offset, axis1, axis2).sum(-1, dtype)


implements("linalg.trace")(lambda x, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))
implements("linalg.det")(lambda a: apply("Det", as_float(a)))


@implements("linalg.matrix_power")
def matrix_power(a: Value, n: int) -> Value:
    require(n >= 0, "a negative power is not supported")
    require(a.ndim >= 2 and a.shape[-1] == a.shape[-2], f"takes square matrices, not {a.type}")
    if n <= 1:
        return a if n else broadcast_to(eye(a.shape[-1], dtype=a.dtype), a.shape)
    half = matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@implements("linalg.vector_norm")
def vector_norm(x: Value, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Value:
    x = as_float(x)
    if ord in (1, 2):
        return reduced(f"ReduceL{int(ord)}", x, axis, keepdims)
    if math.isinf(ord):
        return abs(x).max(axis, keepdims=keepdims, initial=0) if ord > 0 else abs(x).min(axis, keepdims=keepdims)
    if ord == 0:
        return (x != 0).sum(axis, x.dtype, keepdims=keepdims)
    return (abs(x) ** float(ord)).sum(axis, keepdims=keepdims) ** (1 / float(ord))


@implements("linalg.norm")
def norm(x: Value, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Value:
    axes = axes_of(axis, x.ndim) if ord is not None else []
    if len(axes) <= 1 or (ord == "fro" and len(axes) == 2):
        return vector_norm(x, axis=axis, keepdims=keepdims, ord=ord if len(axes) == 1 else 2)
    if len(axes) > 2 or ord not in (1, -1, math.inf, -math.inf):
        raise InferenceError(f"ord={ord!r} over {len(axes)} axes is not supported")
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    sums = vector_norm(x, axis=summed, keepdims=True, ord=1)
    result = vector_norm(sums, axis=compared, keepdims=True, ord=math.copysign(math.inf, ord))
    return result if keepdims else squeeze(result, axes)


implements("linalg.matrix_norm")(lambda x, *, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims))
