"""The type of a tensor: a dtype and a shape."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, cast

import attrs
import numpy as np

from opgraph import dims, dtypes
from opgraph.dims import Expr, Size
from opgraph.dtypes import DType, DTypeLike
from opgraph.errors import GraphError

Shape: TypeAlias = tuple[Size, ...]
ShapeLike: TypeAlias = Sequence[Size | str | None] | None

MAX_RANK = 64  # NumPy's limit

_CANONICAL = frozenset(map(id, dtypes.STORED))
_TYPE = re.compile(r"\s*(\w+)\s*\[(.*)\]\s*", re.DOTALL)
_THOUSANDS = re.compile(r"\d\s*,\s*0\d")


def _as_dtype(like: DTypeLike) -> DType:
    return like if id(like) in _CANONICAL else dtypes.as_dtype(like)  # type: ignore[return-value]


@attrs.frozen(eq=False, repr=False)
class TensorType:
    """`shape` is None when the rank is unknown. Two types are equal when their formulas are the same."""

    dtype: DType = attrs.field(converter=_as_dtype)
    shape: Shape | None

    @property
    def is_static(self) -> bool:
        return self.shape is not None and Expr not in map(type, self.shape)

    @property
    def static_shape(self) -> tuple[int, ...]:
        """The shape, for a caller who knows that the type `is_static`."""
        return cast("tuple[int, ...]", self.shape)

    @property
    def symbols(self) -> frozenset[str]:
        return dims.symbols_of(*self.shape or ())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorType):
            return NotImplemented
        if self.shape is None or other.shape is None:
            return self.dtype == other.dtype and self.shape is other.shape
        return self.dtype == other.dtype and same_shape(self.shape, other.shape)

    def __reduce__(self) -> tuple[object, ...]:
        return TensorType, (self.dtype, self.shape)  # through the converter: dtypes are compared by identity

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape))

    def __repr__(self) -> str:
        return dtypes.name_of(self.dtype) + format_shape(self.shape)


def same_shape(a: Shape, b: Shape) -> bool:
    """Whether two shapes are the same formulas."""
    return len(a) == len(b) and all(map(dims.same, a, b))


def format_shape(shape: Iterable[object] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join(map(str, shape))}]"


def split_type(text: str) -> tuple[DType, list[str | None] | None]:
    """Take "float32[N, 3, ?]" apart. `?` or `None` is a size with no name, and `[...]` an unknown rank."""
    match = _TYPE.fullmatch(text)
    if not match:
        raise GraphError(f"cannot read the type {text!r}: write it as in 'float32[N, 3]', 'int64[]' or 'bool[...]'")
    dtype, inside = dtypes.as_dtype(match[1]), match[2].strip()
    if inside == "...":
        return dtype, None
    if _THOUSANDS.search(inside):
        raise GraphError(f"cannot read the type {text!r}: a comma separates sizes, so write 10000 and not 10,000")
    sizes, depth = [""], 0
    for character in inside:
        depth += (character == "(") - (character == ")")
        if character == "," and not depth:
            sizes.append("")
        else:
            sizes[-1] += character
    sizes = [size.strip() for size in sizes]
    if not sizes[-1]:  # a trailing comma, or no size at all
        sizes.pop()
    return dtype, [None if size in ("?", "None") else size for size in sizes]


def read_shape(like: ShapeLike, unnamed: Callable[[int], Size]) -> Shape | None:
    """The shape that a declaration means. `unnamed(axis)` gives a symbol for a size of None or -1."""
    if like is None:
        return None
    if isinstance(like, str) or not isinstance(like, Iterable):
        raise GraphError(f"a shape is a tuple of sizes, as in ('N', 3), or None for an unknown rank; got {like!r}")
    sizes = [dims.parse_size(size) if isinstance(size, str) else size for size in like]
    if len(sizes) == 1 and isinstance(sizes[0], int | np.integer) and sizes[0] == -2:
        return None
    if len(sizes) > MAX_RANK:
        raise GraphError(f"a shape has at most {MAX_RANK} sizes; got {len(sizes)}")

    def read(axis: int, size: object) -> Size:
        if isinstance(size, Expr):
            return size
        if size is None or (isinstance(size, int | np.integer) and not isinstance(size, bool) and size >= -1):
            return unnamed(axis) if size is None or size == -1 else int(size)
        raise GraphError(f"size {axis} must be an int of at least 0, a name, a formula, or None; got {size!r}")

    return tuple(read(axis, size) for axis, size in enumerate(sizes))
