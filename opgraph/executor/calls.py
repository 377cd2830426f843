"""Binds kernels to their arrays, as calls that take no arguments."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from opgraph.backends.device import Array, Stream
from opgraph.backends.kernel import Chosen, Join
from opgraph.passes.schedule import Buffer, Launch

Call = Callable[[], Any]
_Phase = Callable[[Any, Any, Any, Stream], Any]  # a kernel's `launch` or `bind`


def nothing() -> None:
    """The call for a node whose outputs are all empty."""


def bind_kernel(
    launch: Launch,
    chosen: Chosen,
    operands: Sequence[Array],
    workspace: Sequence[Array],
    stream: Stream,
    live: dict[Buffer, Array],
) -> tuple[Call, Join | None]:
    """The call that launches a kernel, and the function that can join it with its neighbours' calls.

    A late launch takes some operands from `live` in each run. If it can be joined, its call only returns the bound one.
    """
    kernel, arity, late = chosen.kernel, launch.arity, launch.late
    join = kernel.__opgraph_join__
    phase: _Phase = kernel.launch if late and not join else kernel.bind
    if not chosen.is_builtin:
        phase = functools.partial(_with_protected_inputs, phase, launch)
    if not late:
        try:
            return phase(operands[:arity], workspace, operands[arity:], stream), join
        except Exception as error:  # it is raised at launch, where a kernel's errors and declines are handled
            return functools.partial(_raise, error), None

    def call() -> Any:
        arrays = list(operands)
        for position, buffer in late:
            arrays[position] = live[buffer]
        return phase(arrays[:arity], workspace, arrays[arity:], stream)

    return call, join


def join_calls(join: Join, calls: Sequence[Call], launches: Sequence[Launch]) -> Call:
    """One call for neighbouring launches. The late ones are all bound first, while Python is in the caches."""
    parts: list[tuple[Call, bool]] = []
    for is_late, alike in itertools.groupby(zip(calls, launches), lambda pair: bool(pair[1].late)):
        own = [call for call, _ in alike]
        parts += [(call, True) for call in own] if is_late else [(join(own), False)]
    if len(parts) > 1:
        return lambda: join([part() if is_late else part for part, is_late in parts])()
    [(only, is_late)] = parts
    return (lambda: only()()) if is_late else only


def _with_protected_inputs(
    phase: _Phase, launch: Launch, inputs: Any, workspace: Any, outputs: Any, stream: Stream
) -> Any:
    """Gives a user's kernel inputs that it cannot write to, in lists of its own."""
    protected = [buffer and buffer.device.protect(x) for buffer, x in zip(launch.step.inputs, inputs)]
    return phase(protected, list(workspace), list(outputs), stream)


def _raise(error: Exception) -> NoReturn:
    raise error
