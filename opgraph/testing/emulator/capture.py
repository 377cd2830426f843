"""How a call on device arrays is captured: it has no effect now, and is made at each replay, on the same addresses."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from opgraph import dtypes
from opgraph.backends.device import HostArray
from opgraph.testing.emulator import differences, streams
from opgraph.testing.emulator.addresses import RecordedView, allocation_of
from opgraph.testing.emulator.array import DeviceArray, fill_with_junk

_is_rehearsal: ContextVar[bool] = ContextVar("is_rehearsal", default=False)


def capturable(function: Callable[..., Any], name: str = "") -> Callable[..., Any]:
    """Make a function of the stand-in heed a capture on the current stream. `name` is CuPy's for it."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not streams.get_current_stream().is_capturing() or _is_rehearsal.get():
            return function(*args, **kwargs)
        operands = _memories((args, kwargs))
        if name in differences.NOT_UNDER_CAPTURE and any(x.dtype not in dtypes.INTEGERS for x in operands):
            raise NotImplementedError(f"{name}: CuPy does not call cuBLAS or cuSOLVER during stream capture")
        result = _rehearse(lambda: function(*args, **kwargs), operands)
        given = {id(allocation_of(memory)) for memory in operands}
        new = {i: memory for i, memory in enumerate(_memories(result)) if id(allocation_of(memory)) not in given}
        # A generator's state is among the recorded scalars, so each replay draws the same numbers.
        drawn = [memory.copy() for memory in _memories(result)] if name.startswith("random.") else None
        arguments, targets = recorded((args, kwargs)), {i: RecordedView(memory) for i, memory in new.items()}
        for owner in map(allocation_of, new.values()):
            streams.allocate(owner)
            fill_with_junk(owner)

        def replay() -> None:
            args, kwargs = reopened(arguments)
            values = drawn or _memories(function(*args, **kwargs))
            for index, target in targets.items():
                target.open()[...] = values[index]

        streams.enqueue(replay)
        return result

    return call


def recorded(arguments: Any) -> Any:
    """Return arguments as a graph keeps them: device arrays by address, and host values as they are now."""
    by_address = _replace(arguments, DeviceArray, lambda array: RecordedView(array._memory))
    return _replace(by_address, np.ndarray, np.copy)


def reopened(arguments: Any) -> Any:
    """Return recorded arguments for a replay. Raises EmulationError if the memory of one has been freed."""
    return _replace(arguments, RecordedView, lambda view: DeviceArray(view.open()))


def _rehearse(call: Callable[[], Any], operands: list[HostArray]) -> Any:
    """Make a call for the types of its results, and undo what it writes."""
    saved = [(memory, memory.copy()) for memory in operands if memory.flags.writeable]
    token = _is_rehearsal.set(True)
    try:
        return call()
    finally:
        _is_rehearsal.reset(token)
        for memory, before in saved:
            memory[...] = before


def _memories(value: Any) -> list[HostArray]:
    found: list[HostArray] = []
    _replace(value, DeviceArray, lambda array: found.append(array._memory))
    return found


def _replace(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _replace(item, kind, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_replace(item, kind, change) for item in value)
    return change(value) if isinstance(value, kind) else value
