"""A fused chain, or a nest around one, as one generated Numba loop."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from opgraph.backends.broadcasting import collapsed_axes
from opgraph.backends.cpu.native.host import host
from opgraph.backends.cpu.native.kernel import NativeKernel, Task, numba_kernel, strides_of
from opgraph.backends.expressions import EXPRESSIONS, SCALINGS, Code, code_of, value_dtypes
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.dtypes import FLOAT16, FLOAT32, HALVES, DType
from opgraph.ops import ReduceMean
from opgraph.ops.fused import Fused
from opgraph.ops.narrow import BYTES
from opgraph.ops.nest import Nest

_UNIT = 64  # elements: whole vectors, and whole cache lines
_BLOCK = 1024  # elements that are summed in float32, before their sum joins a float64

_HEAD = """
import numpy as np
from opgraph.backends.cpu.loops.functions import (
    erf, exp, gated, gelu, gelu_tanh, maximum, minimum, nan_for_minus_inf, pow_half, quantized, sigmoid, tanh
)
from opgraph.backends.cpu.native.simd import (
    LANES, absolute, as_bfloat16, as_float16, inline, lane_numbers, load, load_first, loop, splat, sqrt, store,
    store_first, sum_lanes, to_floats, where
)

@inline
def expression({parameters}):
    zero, one = splat(np.float32(0)), splat(np.float32(1))
    {assignments}
    return {result}
"""

# A row is a stretch of the innermost axis. Rows along the second axis follow one another with no division.
_CHAIN = """
@loop
def chain(start, stop, worker, out, size, length, origins, axes, rank, {arguments}):
    {splat_constants}
    at, end = start * {unit}, min(stop * {unit}, size)
    row, column = at // length, at % length
    while at < end:
        {first_offsets}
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

_SUMS = """
@loop
def chain(start, stop, worker, out, divisor, length, origins, axes, rank, {arguments}):
    {splat_constants}
    row, column, whole, zero = start, 0, length - length % LANES, splat(np.float32(0))
    count, scale = length, 1.0 / divisor
    while row < stop:
        {first_offsets}
        rest = row
        for number in range(rank):
            axis = axes + number * {pitch}
            rest, index = rest // axis[0], rest % axis[0]
            {add_offsets}
        for _ in range(min(axes[0] - row % axes[0], stop - row)):
            {start_row}
            total, sums, i = 0.0, zero, 0
            while i < whole:
                sums, i = sums + expression({whole_operands}), i + LANES
                if i % {block} == 0:
                    total, sums = total + sum_lanes(sums), zero
            if whole < count:
                sums = sums + where(lane_numbers() < np.int32(count - whole), expression({last_operands}), zero)
            out[row] = (total + sum_lanes(sums)) * scale
            row += 1
            {next_row}
    return 0
"""


@numba_kernel("_Fused", "_Nest", dtypes=[FLOAT32, *HALVES, *BYTES])
class Chain(NativeKernel):
    """Every value is held as float32, which holds half floats and bytes exactly."""

    op: Fused

    forms = frozenset([*EXPRESSIONS, *SCALINGS, "Cast float"])  # what it offers to the pass that makes the chains

    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        super().init(inputs, outputs)
        self._dtypes = value_dtypes(self.op, (x.dtype for x in inputs))
        if FLOAT16 in self._dtypes and not host().converts_float16:
            raise Decline("this processor cannot convert float16")
        if outputs[0].dtype in BYTES and getattr(self.op, "total", None):
            raise Decline("a sum of bytes wraps around")

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        [y], (code, constants), op = outputs, code_of(self.op), self.op
        wholes = shapes = [x.shape for x in inputs]
        origins, total = [0] * len(inputs), None
        if isinstance(op, Nest):
            boxes, total = [op.ranges(number, whole) for number, whole in enumerate(wholes)], op.total
            shapes = [tuple(map(len, box)) for box in boxes]
            origins = [
                sum(kept.start * step for kept, step in zip(box, strides_of(w))) for box, w in zip(boxes, wholes)
            ]
        if total is None:
            walked = collapsed_axes(y.shape, shapes, wholes)
            is_strided = max(walked[0][1:]) > 1  # a box that is one element wide, so that is the length of a row
            (length, *moving), *outer = [[1] + [0] * len(inputs)] * is_strided + walked
            template, terms, units, first = _CHAIN, y.size, -(-y.size // _UNIT), y.size
        else:
            *rows, length = np.broadcast_shapes(*shapes)
            moving = [int(bool(shape) and shape[-1] != 1) for shape in shapes]
            outer = collapsed_axes((*rows, 1), shapes, wholes)
            template, terms, units, first = _SUMS, y.size * length, y.size, length if type(total) is ReduceMean else 1
        axes = np.array(outer or [[1] * (1 + len(inputs))], np.int64)
        arguments = (y, first, length, np.array(origins, np.int64), axes, len(axes), *inputs, *constants)
        cost = terms * (sum(moving) + len(op.links))
        source = _source(template, code, tuple(moving), self._dtypes)
        return [Task("fused:chain", units, cost, arguments, source=source)]


@functools.lru_cache(maxsize=256)
def _source(template: str, code: Code, moving: tuple[int, ...], dtypes: tuple[DType, ...]) -> str:
    """`moving` tells the inputs that advance along a row from those that have one value for all of it."""
    inputs, constants = range(code.inputs), [f"c{number}" for number in range(code.constants)]

    roundings = [f"as_{dtype}" if dtype in HALVES else "" for dtype in dtypes[code.inputs :]]
    links = zip(roundings, (assignment.split(" = ") for assignment in code.assignments))

    def operands(read: str) -> str:
        return ", ".join([*[read.format(k) if moving[k] else f"x{k}" for k in inputs], *constants])

    return (_HEAD + template).format(
        parameters=", ".join([*[f"v{k}" for k in inputs], *constants]),
        assignments="; ".join(f"{name} = {rounding}({value})" for rounding, (name, value) in links),
        result=code.result,
        arguments=", ".join([*[f"p{k}" for k in inputs], *[f"given_{name}" for name in constants]]),
        splat_constants="; ".join(f"{name} = splat(np.float32(given_{name}))" for name in constants),
        unit=_UNIT,
        pitch=1 + code.inputs,
        block=_BLOCK,
        first_offsets="; ".join(f"o{k} = origins[{k}]" for k in inputs),
        add_offsets="; ".join(f"o{k} += index * axis[{k + 1}]" for k in inputs),
        start_row="; ".join(
            f"x{k} = p{k} + (o{k} + column)" if moving[k] else f"x{k} = splat(np.float32(p{k}[o{k}]))" for k in inputs
        ),
        whole_operands=operands("to_floats(load(x{}, i))"),
        last_operands=operands("to_floats(load_first(x{}, whole, count - whole))"),
        next_row="; ".join(f"o{k} += axes[{k + 1}]" for k in inputs),
    )
