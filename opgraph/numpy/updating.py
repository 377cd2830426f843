"""Writing with NumPy's indices: `x.at[index].set(y)` and its kin, `x[index] = y` and `x += y`."""

from __future__ import annotations

from typing import Any

from opgraph import dims
from opgraph.builder import Value
from opgraph.builder.value import NUMPY
from opgraph.dims import Expr
from opgraph.dtypes import BOOL, FLOATS
from opgraph.errors import GraphError, InferenceError
from opgraph.numpy.creation import arange, full
from opgraph.numpy.dispatch import implements
from opgraph.numpy.indexing import as_bound, as_items, axes_taken, getitem, is_mask, require_mask_fits, spell_out
from opgraph.numpy.operands import apply, as_value, known, require, result_type
from opgraph.numpy.shapes import broadcast_to, expand_dims, reshaped, squeeze

_REDUCTIONS = {"set": "none", "add": "add", "multiply": "mul", "minimum": "min", "maximum": "max"}


@implements("_update")
def update(x: Value, index: Any, how: str, operand: Any) -> Value:
    """A copy of x, of its dtype, in which `operand` is set at the index, or combined with what is there."""
    if how != "set" and x.dtype not in FLOATS and result_type(x, operand) in FLOATS:
        raise InferenceError(f"floats cannot be combined into {x.dtype}; convert one of the two with astype")
    items, new = as_items(index), as_value(operand, x.dtype)
    if len(items) == 1 and is_mask(mask := items[0]) and not new.ndim and mask.ndim <= x.ndim:
        require_mask_fits(mask, x.shape)
        return _where(expand_dims(mask, range(mask.ndim, x.ndim)), _combined(x, how, new), x)
    if all(item is ... or (isinstance(item, slice) and _is_plain(item)) for item in items):
        return _in_box(x, items, how, new)
    return _scattered(x, items, how, new)


def _is_plain(part: slice) -> bool:
    return not any(isinstance(bound, Value) for bound in (part.start, part.stop, part.step)) and (
        part.step is None or dims.same(part.step, 1)
    )


def _combined(old: Value, how: str, new: Value) -> Value:
    return new if how == "set" else as_value(NUMPY[how](old, new))


def _where(condition: Value, new: Value, x: Value) -> Value:
    return reshaped(apply("Where", condition, new, x), x.shape)


def _fitted(new: Value, part: Value) -> Value:
    """As in NumPy, what is assigned may have spare leading axes of size 1."""
    return broadcast_to(squeeze(new, range(new.ndim - part.ndim)), part.shape)


def _in_box(x: Value, items: list[Any], how: str, new: Value) -> Value:
    """Slices with a step of 1 select a box. Padding it back to the shape of x needs no index for each element."""
    slices, box = spell_out(x, items).slices, getitem(x, tuple(items))
    new = _combined(box, how, _fitted(new, box))
    if not slices:
        return new
    before = []
    for axis, part in slices.items():
        length, start = x.shape[axis], as_bound(part.start)
        start = 0 if start is None else start
        if isinstance(start, Expr) and not known(start >= 0) and not known(start < 0):
            return _scattered(x, items, "set", new)
        before.append(dims.minimum(start, length) if known(start >= 0) else dims.maximum(length + start, 0))
    after = [x.shape[axis] - box.shape[axis] - gap for axis, gap in zip(slices, before)]
    ones = full([size if axis in slices else 1 for axis, size in enumerate(box.shape)], True, BOOL)
    inside, padded = (apply("Pad", each, before + after, None, list(slices)) for each in (ones, new))
    return _where(inside, padded, x)


def _scattered(x: Value, items: list[Any], how: str, new: Value) -> Value:
    """Numbers the rows that the index can address, reads the numbers with the index, and writes to those rows."""
    depth = x.ndim if any(item is ... for item in items) else min(sum(map(axes_taken, items)), x.ndim)
    count, row = dims.product(x.shape[:depth]), x.shape[depth:]
    places = getitem(reshaped(arange(count), x.shape[:depth]), tuple(items))
    new = _fitted(new, full((*places.shape, *row), False))
    rows = apply("ScatterND", reshaped(x, (count, *row)), expand_dims(places, -1), new, reduction=_REDUCTIONS[how])
    return reshaped(rows, x.shape)


@implements("_augmented")
def augmented(x: Value, name: str, operand: Any) -> Value:
    """`x += operand`, in the dtype of x. NumPy would change its aliases too, so they can no longer be used."""
    result: Value = NUMPY[name](x, operand)
    if (x.dtype not in FLOATS and result.dtype in FLOATS) or (x.dtype == BOOL and result.dtype != BOOL):
        raise InferenceError(f"numpy.{name} gives {result.dtype}, which cannot be assigned to {x.dtype} in place")
    result = as_value(result, x.dtype)
    # A traced function may hold x under another name too. NumPy's scalars, like a rule's arguments, never change.
    is_changed = dims.oracle.get(None) is not None and x.type.shape != ()
    for alias in () if x.graph.is_in_rule else x.aliases or [x] * is_changed:
        alias.suspended = alias.tensor, result.tensor
        del alias.tensor
    return result


@implements("_setitem")
def setitem(x: Value, index: Any, operand: Any) -> None:
    """x stands for the updated copy from now on. Its aliases would have changed too, so they can no longer be used."""
    aliases = x.aliases or [x]
    if x.suspended and isinstance(operand, Value) and operand.tensor is x.suspended[1]:  # this ends `x[index] += y`
        for alias in aliases:
            if alias.suspended:
                alias.tensor, alias.suspended = alias.suspended[0], None
    for alias in aliases:
        if alias.tensor in x.graph.draft.inputs:
            raise GraphError(f"the input {alias.name} cannot be assigned to; write x = x.at[index].set(y)")
    tensor = update(x, index, "set", operand).tensor
    for alias in aliases:
        del alias.tensor
    x.tensor, x.aliases = tensor, None


@implements()
def diag(v: Value, k: int = 0) -> Value:
    require(v.ndim in (1, 2), f"takes a vector or a matrix, not {v.type}")
    if v.ndim == 2:
        return v.diagonal(k)
    steps, side = arange(v.shape[0]), v.shape[0] + abs(k)
    return update(full((side, side), 0, v.dtype), (steps + max(-k, 0), steps + max(k, 0)), "set", v)
