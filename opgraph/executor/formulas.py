"""Evaluates the formulas of many tensors at once. A decoder has hundreds of tensors, and about ten formulas."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from opgraph.backends.kernel import TensorInfo
from opgraph.dims import Binding
from opgraph.dtypes import DType
from opgraph.ir import Element, Tensor
from opgraph.ir.elements import MAX_ELEMENTS, evaluate_element, is_constant
from opgraph.passes.schedule import picker


@functools.lru_cache(maxsize=512)
def shaped(dtype: DType, shape: tuple[int, ...]) -> TensorInfo:
    """The info of a tensor whose values are unknown. Equal ones are one object, so resize can compare by identity."""
    return TensorInfo(dtype, shape)


def info_of(tensor: Tensor) -> TensorInfo:
    """The info of a tensor with concrete sizes, and with its data if it has any. Other shapes become None."""
    type, data = tensor.type, tensor.data
    if data is None:
        return shaped(type.dtype, type.shape if type.is_static else None)
    if data.size > MAX_ELEMENTS:
        return TensorInfo(type.dtype, data.shape, data)
    return _from_bytes(type.dtype, data.shape, data.tobytes())


@functools.lru_cache(maxsize=512)
def _from_bytes(dtype: DType, shape: tuple[int, ...], data: bytes) -> TensorInfo:
    return TensorInfo(dtype, shape, np.ndarray(shape, dtype, data))


def _valued(dtype: DType, shape: tuple[int, ...], items: Sequence[Any]) -> TensorInfo:
    return _from_bytes(dtype, shape, np.array(items, dtype).tobytes())


class Formulas:
    """Gives the infos of some tensors for any values of the symbols, with each distinct formula evaluated once.

    The tensors to `leave` are not described by formulas: `evaluate` is given their infos, in that order.
    """

    def __init__(self, tensors: Sequence[Tensor | None], leave: Sequence[Tensor] = ()) -> None:
        left = set(leave)
        distinct = {_likeness(t): t for t in tensors if t and t not in left}
        varying = {key: t for key, t in distinct.items() if not all(map(is_constant, _items(t)))}
        fixed = {key: t for key, t in distinct.items() if key not in varying}
        items = {_identity(item): item for tensor in varying.values() for item in _items(tensor)}
        self._formulas = [item for item in items.values() if not is_constant(item)]
        self._numbers = [item for item in items.values() if is_constant(item)]
        place = {_identity(item): number for number, item in enumerate((*self._formulas, *self._numbers))}
        self._makers = [(_maker(t), picker([place[_identity(item)] for item in _items(t)])) for t in varying.values()]
        self._fixed = [*map(info_of, fixed.values()), None]
        order = {key: number for number, key in enumerate((*varying, *fixed, None, *leave))}
        self._spread = picker([order[t if t is None or t in left else _likeness(t)] for t in tensors])

    def evaluate(self, binding: Binding, left: Sequence[TensorInfo] = ()) -> tuple[Any, ...]:
        numbers = (*[evaluate_element(formula, binding) for formula in self._formulas], *self._numbers)
        infos: tuple[Any, ...] = self._spread(
            (*[make(pick(numbers)) for make, pick in self._makers], *self._fixed, *left)
        )
        return infos


def _items(tensor: Tensor) -> Sequence[Element]:
    """The formulas that a tensor's info is made from: of its elements if all are known, and otherwise of its shape."""
    if tensor.data is not None:
        return ()
    return list(tensor.elements.flat) if tensor.is_known and tensor.elements is not None else tensor.type.shape or ()


def _maker(tensor: Tensor) -> Callable[[Any], TensorInfo]:
    if not tensor.is_known:
        return functools.partial(shaped, tensor.type.dtype)
    return functools.lru_cache(maxsize=1)(functools.partial(_valued, tensor.type.dtype, tensor.type.static_shape))


def _likeness(tensor: Tensor) -> Hashable:
    """Equal for tensors whose infos are always equal."""
    if tensor.data is not None:
        return id(tensor.data), tensor.type
    return tensor.type, *map(_identity, _items(tensor) if tensor.is_known else ())


def _identity(item: Element) -> Hashable:
    """Formulas are interned, so their identity tells them apart. Numbers need their text: 0 == 0.0 == -0.0."""
    return repr(item) if is_constant(item) else id(item)
