"""Operators called on arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph import registry
from opgraph.backends.choice import Settings
from opgraph.backends.device import Array, Device, find_device
from opgraph.backends.gpu.feeds import home_of
from opgraph.builder.draft import Draft
from opgraph.builder.graph import graph_of
from opgraph.builder.literals import LITERALS, literal_array
from opgraph.dtypes import DType
from opgraph.executor.executable import Executable, usable_cores
from opgraph.infer import Primitive

_KEPT = 64
_executables: dict[Any, Executable] = {}
registry.on_change.append(_executables.clear)


def call(op: Primitive, inputs: tuple[Any, ...], outputs: int | None) -> Any:
    """Add a node if an input is a value of a graph, and otherwise run at once."""
    key: tuple[Any, ...] = (op.identity, outputs)
    for x in inputs:
        if type(x) is not np.ndarray:
            return _call_mixed(op, inputs, outputs)
        key += x.dtype, x.shape
    executable = _executables.get(key) or _compile(op, inputs, outputs, "cpu", key)
    results = executable.call(inputs)
    return tuple(results) if len(results) > 1 or op.variadic_outputs else results[0]


def _call_mixed(op: Primitive, inputs: tuple[Any, ...], outputs: int | None) -> Any:
    if (graph := graph_of(inputs)) is not None:
        return graph.apply(op, *inputs, outputs=outputs)
    homes = [home_of(x) for x in inputs]
    device = find_device(next(filter(None, homes), "cpu"))
    arrays: list[Array | None] = [None if x is None or isinstance(x, LITERALS) else _adopt(device, x) for x in inputs]
    given: list[DType | None] = [None if array is None else array.dtype for array in arrays]
    for index, x in enumerate(inputs):
        if isinstance(x, np.generic) and not any(dtype is not None for dtype in given):
            arrays[index], given[index] = np.asarray(x), x.dtype
        elif isinstance(x, LITERALS):
            arrays[index] = literal_array(op, index, given, x)
    key = (op.identity, outputs, device.name, *[None if x is None else (x.dtype, x.shape) for x in arrays])
    executable = _executables.get(key) or _compile(op, arrays, outputs, device.name, key)
    # A GPU tensor goes in as it came, so that the run knows whose stream it must be ordered against.
    results = executable.call([x if home else y for x, y, home in zip(inputs, arrays, homes) if y is not None])
    return tuple(results) if len(results) > 1 or op.variadic_outputs else results[0]


def _adopt(device: Device, x: Any) -> Array:
    """An array of a dtype that the device lacks stays on the host for now, where it has that dtype."""
    return x if isinstance(x, np.ndarray) and device.held_as(x.dtype) != x.dtype else device.adopt(x)


def _compile(op: Primitive, arrays: Sequence[Array | None], outputs: int | None, device: str, key: Any) -> Executable:
    draft = Draft()
    inputs = [None if x is None else draft.add_input(f"input {i}", _native(x), x.shape) for i, x in enumerate(arrays)]
    draft.outputs.update((tensor.name, tensor) for tensor in draft.add_node(op, inputs, "call", outputs).outputs)
    if len(_executables) >= _KEPT:
        _executables.clear()
    executable = _executables[key] = Executable(draft.program(), Settings(device, usable_cores()))
    return executable


def _native(array: Array) -> DType:
    dtype: DType = array.dtype
    return dtype if dtype.isnative else dtype.newbyteorder("=")
