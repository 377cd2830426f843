"""A fused chain as one generated Numba loop."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from opgraph.backends.broadcasting import collapsed_axes
from opgraph.backends.cpu.native.kernel import NativeKernel, Task, numba_kernel
from opgraph.backends.expressions import Code, code_of
from opgraph.backends.kernel import TensorInfo
from opgraph.dtypes import FLOAT32
from opgraph.ops.fused import Fused

_UNIT = 64  # elements: whole vectors, and whole cache lines

# A row is a stretch of the innermost axis. Rows along the second axis follow one another with no division.
_SOURCE = """
import numpy as np
from opgraph.backends.cpu.loops.functions import (
    erf, exp, gated, gelu, gelu_tanh, maximum, minimum, nan_for_minus_inf, pow_half, sigmoid, tanh
)
from opgraph.backends.cpu.native.simd import (
    LANES, absolute, inline, load, load_first, loop, splat, sqrt, store, store_first, where
)

@inline
def expression({parameters}):
    zero, one = splat(np.float32(0)), splat(np.float32(1))
    {assignments}
    return {result}

@loop
def chain(start, stop, worker, out, size, length, axes, rank, {arguments}):
    {splat_constants}
    at, end = start * {unit}, min(stop * {unit}, size)
    row, column = at // length, at % length
    while at < end:
        {clear_offsets}
        rest = row
        for number in range(rank):
            axis = axes + number * {pitch}
            rest, index = rest // axis[0], rest % axis[0]
            {add_offsets}
        for _ in range(axes[0] - row % axes[0]):
            count = min(length - column, end - at)
            whole = count - count % LANES
            {start_row}
            for i in range(0, whole, LANES):
                store(out, at + i, expression({whole_operands}))
            if whole < count:
                store_first(out, at + whole, count - whole, expression({last_operands}))
            at, row, column = at + count, row + 1, 0
            if at == end:
                break
            {next_row}
    return 0
"""


@numba_kernel("_Fused", dtypes=[FLOAT32])
class Chain(NativeKernel):
    op: Fused

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        [y], (code, constants) = outputs, code_of(self.op)
        (length, *moving), *outer = collapsed_axes(y.shape, [x.shape for x in inputs])
        axes = np.array(outer or [[1] * (1 + len(inputs))], np.int64)
        arguments = (y, y.size, length, axes, len(axes), *inputs, *constants)
        cost = y.size * (sum(moving) + len(self.op.links))
        return [Task("fused:chain", -(-y.size // _UNIT), cost, arguments, source=_source(code, tuple(moving)))]


@functools.lru_cache(maxsize=256)
def _source(code: Code, moving: tuple[int, ...]) -> str:
    """`moving` tells the inputs that advance along a row from those that have one value for all of it."""
    inputs, constants = range(code.inputs), [f"c{number}" for number in range(code.constants)]

    def operands(read: str) -> str:
        return ", ".join([*[read.format(k) if moving[k] else f"x{k}" for k in inputs], *constants])

    return _SOURCE.format(
        parameters=", ".join([*[f"v{k}" for k in inputs], *constants]),
        assignments="; ".join(code.assignments),
        result=code.result,
        arguments=", ".join([*[f"p{k}" for k in inputs], *[f"given_{name}" for name in constants]]),
        splat_constants="; ".join(f"{name} = splat(np.float32(given_{name}))" for name in constants),
        unit=_UNIT,
        pitch=1 + code.inputs,
        clear_offsets="; ".join(f"o{k} = 0" for k in inputs),
        add_offsets="; ".join(f"o{k} += index * axis[{k + 1}]" for k in inputs),
        start_row="; ".join(
            f"x{k} = p{k} + (o{k} + column)" if moving[k] else f"x{k} = splat(p{k}[o{k}])" for k in inputs
        ),
        whole_operands=operands("load(x{}, i)"),
        last_operands=operands("load_first(x{}, whole, count - whole)"),
        next_row="; ".join(f"o{k} += axes[{k + 1}]" for k in inputs),
    )
