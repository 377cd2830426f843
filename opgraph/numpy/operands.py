"""Arguments of NumPy's functions as values of the graph that is being built, and NumPy's promotion of their dtypes."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opgraph import dtypes
from opgraph.builder import Value
from opgraph.builder.literals import exactly, plain_array
from opgraph.builder.value import building
from opgraph.dims import Condition, Expr, Real, Size, Truth
from opgraph.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT64, DType
from opgraph.errors import GraphError, InferenceError

# What promotion sees of an operand. Python's `int` and `float` are weak: they adapt to the array beside them.
Kind: TypeAlias = DType | type[int] | type[float]
Axes: TypeAlias = int | Sequence[int] | None


def apply(op: str, *inputs: Any, **attributes: Any) -> Value:
    """Add a node of one output to the graph that is being built."""
    result: Value = building.get().apply(op, *inputs, **attributes)
    return result


def known(condition: Truth) -> bool:
    """True only when the graph proves the condition."""
    return building.get().draft.knowledge.facts.proves(condition)


def require(condition: Truth, why: str) -> None:
    """Refuse sizes that NumPy would refuse: now if the formulas show it, and otherwise in each run."""
    if condition is False:
        raise InferenceError(why)
    if not known(condition):
        building.get().require(condition, f"needed by NumPy: {why}")


def as_value(x: Any, dtype: Any = None) -> Value:
    """An array, a number, a size or nested lists of those as a value: of `dtype`, or of the one NumPy would choose."""
    g, wanted = building.get(), None if dtype is None else as_dtype(dtype)
    if isinstance(x, Value):
        if x.graph is not g:
            raise GraphError(f"{x.name!r} is a value of another graph")
        return x if wanted is None or x.dtype == wanted else apply("Cast", x, to=wanted)
    if isinstance(x, Expr | Real | Condition):
        is_direct = wanted is not None and (wanted in FLOATS or not isinstance(x, Real))
        return as_value(g.constant(x, wanted if is_direct else result_type(x)), wanted)
    if isinstance(x, list | tuple) and _is_symbolic(x):
        items = [as_value(item, wanted) for item in x]
        return apply("Concat", *(apply("Unsqueeze", item, [0]) for item in promoted(*items)), axis=0)
    if wanted is not None and type(x) is int and wanted != BOOL:
        x = float(x) if wanted in FLOATS else exactly(plain_array(x), wanted)
    array = plain_array(x)
    with np.errstate(all="ignore"):
        return g.constant(array if wanted is None else array.astype(wanted, copy=False))


def _is_symbolic(x: Any) -> bool:
    return any(map(_is_symbolic, x)) if isinstance(x, list | tuple) else isinstance(x, Value | Expr | Real | Condition)


def as_dtype(like: Any) -> DType:
    """A supported dtype, from anything that `np.dtype` takes."""
    return dtypes.as_dtype(np.dtype(like))


def kind_of(x: Any) -> Kind:
    if isinstance(x, Value):
        return x.dtype
    if isinstance(x, bool | Condition):
        return BOOL
    if isinstance(x, int | Expr):
        return int
    if isinstance(x, Real):
        return float if x.is_weak else FLOAT64
    if isinstance(x, float) and not isinstance(x, np.generic):
        return float
    if isinstance(x, list | tuple) and _is_symbolic(x):
        return result_type(*(result_type(item) for item in x))
    return as_dtype(x if isinstance(x, np.dtype | type | str) else plain_array(x).dtype.newbyteorder("="))


def result_type(*operands: Any) -> DType:
    """The dtype that NumPy promotes these operands, or dtypes, to."""
    kinds = tuple(map(kind_of, operands))
    common = np.result_type(*(kind() if isinstance(kind, type) else kind for kind in _without_bfloat16(kinds)))
    return _with_bfloat16(common, kinds)


def promoted(*operands: Any) -> list[Value]:
    """The operands as values of their common dtype."""
    dtype = result_type(*operands)
    return [as_value(x, dtype) for x in operands]


def loop_dtypes(ufunc: np.ufunc, kinds: Sequence[Kind]) -> list[DType]:
    """The dtypes that NumPy casts a ufunc's inputs to, and then those of its outputs."""
    try:
        loop = ufunc.resolve_dtypes((*_without_bfloat16(kinds), *[None] * ufunc.nout))
    except TypeError:
        names = " and ".join(kind.__name__ if isinstance(kind, type) else kind.name for kind in kinds)
        raise InferenceError(f"does not take {names}") from None
    return [_with_bfloat16(FLOAT64 if dtype.kind == "O" else as_dtype(dtype.name), kinds) for dtype in loop]


def _without_bfloat16(kinds: Sequence[Kind]) -> list[Kind]:
    """NumPy's tables lack bfloat16. It promotes as float16 does, and the two together give float32."""
    stand_in = FLOAT32 if any(kind is FLOAT16 for kind in kinds) else FLOAT16
    return [stand_in if kind is BFLOAT16 else kind for kind in kinds]


def _with_bfloat16(dtype: DType, kinds: Sequence[Kind]) -> DType:
    return BFLOAT16 if dtype == FLOAT16 and any(kind is BFLOAT16 for kind in kinds) else dtypes.as_dtype(dtype)


def as_float(x: Value) -> Value:
    """Integers and bools as float64, which is how NumPy averages them."""
    return x if x.dtype in FLOATS else as_value(x, FLOAT64)


def as_number(x: Value) -> Value:
    """Bools as uint8, for the operators that take no bool."""
    return as_value(x, dtypes.UINT8) if x.dtype == BOOL else x


def widened(x: Value) -> Value:
    """Halves as float32, so that a formula of several steps is rounded only once."""
    return as_value(x, dtypes.accumulator(x.dtype))


def as_size(x: Any) -> Size:
    """An int, or a formula if x is a size or a value computed from sizes."""
    if isinstance(x, Value) and x.type.shape == () and x.tensor.elements is not None:
        x = x.tensor.elements.item() if isinstance(x.tensor.elements.item(), Expr) else x
    return x if isinstance(x, Expr) else operator.index(x)


def as_sizes(shape: Any) -> list[Size]:
    """A shape argument, which may be a single size."""
    is_several = shape.ndim > 0 if isinstance(shape, Value | np.ndarray) else isinstance(shape, Iterable)
    return [as_size(size) for size in (shape if is_several else [shape])]


def as_indices(x: Any) -> Value:
    """Integers of any dtype as int64."""
    is_empty_list = isinstance(x, list | tuple) and not _is_symbolic(x) and not np.size(x)
    indices = as_value(x, INT64 if is_empty_list else None)
    if indices.dtype not in dtypes.INTEGERS:
        raise InferenceError(f"indices must be integers, not {indices.dtype}")
    return as_value(indices, INT64)


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    axis = operator.index(axis)
    if not -rank <= axis < rank:
        raise InferenceError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Axes, rank: int) -> list[int]:
    """One axis, several, or None for all, counted from the front."""
    given = range(rank) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    chosen = [axis_of(axis, rank) for axis in given]
    if len(set(chosen)) < len(chosen):
        raise InferenceError(f"an axis is repeated in {axes}")
    return chosen
