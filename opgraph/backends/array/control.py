"""If, Loop and Scan: each runs its graph as an executable of its own."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from opgraph.backends.array.common import array_kernel
from opgraph.backends.device import Array, ArrayModule, Stream
from opgraph.backends.function import store
from opgraph.backends.kernel import KernelMod, Runnable, TensorInfo
from opgraph.builder import Graph
from opgraph.builder.draft import Draft
from opgraph.dims import Binding
from opgraph.dtypes import INT64, DType
from opgraph.errors import InferenceError, KernelError, NoKernelError
from opgraph.infer.requirements import check_requirements
from opgraph.infer.subgraphs import replay
from opgraph.ir import Program, Tensor
from opgraph.ir.types import ShapeLike, format_shape


class _Subgraph:
    """Compiles a graph when it first runs, since one that never runs may be invalid.

    Most bodies see one set of shapes, and are compiled for just those. Any others share one compile for their ranks.
    `constants` has, for each input of the graph, its value if that never changes.
    """

    def __init__(self, graph: Graph, constants: Sequence[Array | None], compile: Callable[[Program], Runnable]) -> None:
        self._program, self._constants, self._compile = graph.draft.program(), constants, compile
        self._fed = [index for index, constant in enumerate(constants) if constant is None]
        self._compiled: dict[tuple[ShapeLike, ...], Runnable] = {}
        self._rests_on_shapes = graph.draft.shapes_were_read
        self._checked: tuple[ShapeLike, ...] | None = None  # the latest shapes to have met the requirements

    def __call__(self, *arrays: Array) -> list[Array]:
        feeds = [arrays[index] for index in self._fed]
        real = shapes = tuple([feed.shape for feed in feeds])
        if shapes not in self._compiled:
            if self._rests_on_shapes:
                _check_declared_shapes(self._program.inputs, arrays)
            if self._compiled:
                shapes = tuple([(None,) * feed.ndim for feed in feeds])
        if shapes not in self._compiled:
            self._compiled[shapes] = self._compile(self._for(zip([feed.dtype for feed in feeds], shapes)))
        if self._program.requirements and real != self._checked:  # a compile finds only those that rules give
            check_requirements(self._program, [None if x is None else x.shape for x in arrays])
            self._checked = real
        return self._compiled[shapes](feeds)

    def warm_up(self, inputs: Sequence[TensorInfo]) -> None:
        """Compiles now, for the ranks of these inputs, the version that every later call of those ranks then uses."""
        feeds = [inputs[index] for index in self._fed]
        if any(feed.shape is None for feed in feeds):
            return
        shapes = tuple([(None,) * len(feed.shape) for feed in feeds])
        with contextlib.suppress(InferenceError, NoKernelError):
            if shapes not in self._compiled:
                self._compiled[shapes] = self._compile(self._for(zip([feed.dtype for feed in feeds], shapes)))
            self._compiled[shapes].warm_up()

    def _for(self, feeds: Iterator[tuple[DType, ShapeLike]]) -> Program:
        draft = Draft()
        inputs = [
            draft.add_input(formal.name, *next(feeds)) if constant is None else draft.add_constant(constant)
            for formal, constant in zip(self._program.inputs, self._constants)
        ]
        body = replay(draft.knowledge, self._program, inputs)
        draft.nodes.extend(body.nodes)
        draft.outputs.update(zip(self._program.outputs, body.outputs))
        return draft.program()


def _check_declared_shapes(formals: Sequence[Tensor], arrays: Sequence[Array | None]) -> None:
    """A graph that was built from the shapes of its inputs would give a wrong result for any others."""
    given = [(f, f.type.shape, x.shape) for f, x in zip(formals, arrays) if x is not None and f.type.shape is not None]
    binding = Binding()
    binding.solve(pair for _, declared, real in given for pair in zip(declared, real))
    for formal, declared, real in given:
        wanted = [binding.size(size) if binding.covers(size) else size for size in declared]
        if len(real) != len(wanted) or any(isinstance(a, int) and a != b for a, b in zip(wanted, real)):
            raise KernelError(
                f"its graph was built from the shapes that it declares, so its input {formal!r} must have the shape "
                f"{format_shape(wanted)} here, not {format_shape(real)}"
            )


class _ControlFlow(KernelMod):
    def _subgraph(self, graph: Graph, formal: Sequence[Array | None], inputs: Sequence[TensorInfo]) -> _Subgraph:
        captured = inputs[len(inputs) - self.op.captured :]
        return _Subgraph(graph, [*formal, *(x.data for x in captured)], self.compile)


@array_kernel("If")
class If(_ControlFlow):
    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self._then = self._subgraph(self.op.then_branch, (), inputs)
        self._else = self._subgraph(self.op.else_branch, (), inputs)

    def warm_up(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self._then.warm_up(inputs[1:])
        self._else.warm_up(inputs[1:])

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        store((self._then if inputs[0].item() else self._else)(*inputs[1:]), outputs)


@array_kernel("Loop")
class Loop(_ControlFlow):
    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self._carried, self._counter_shape = len(inputs) - 2 - self.op.captured, self.op.declared_shapes[0]
        formal = [None, self.op.entering_condition().data, *[None] * self._carried]
        self._body = self._subgraph(self.op.body, formal, inputs)

    def warm_up(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self._body.warm_up([TensorInfo(INT64, self._counter_shape), *inputs[1:]])

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        trip_count, condition, *values = inputs
        carried, captured = values[: self._carried], values[self._carried :]
        heeds_body = condition is not None or trip_count is None
        goes_on, rows = condition is None or condition.item(), []
        for iteration in itertools.count() if trip_count is None else range(trip_count.item()):
            if not goes_on:
                break
            verdict, *results = self._body(np.full(self._counter_shape, iteration, INT64), None, *carried, *captured)
            carried = results[: self._carried]
            rows.append(results[self._carried :])
            goes_on = not heeds_body or self.device.download(verdict).item()
        _finish(stream.xp, carried, rows, outputs)


@array_kernel("Scan")
class Scan(_ControlFlow):
    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self._own = len(inputs) - self.op.captured
        self._body = self._subgraph(self.op.body, [None] * self._own, inputs)

    def warm_up(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        states = self._own - self.op.num_scan_inputs
        slices = [TensorInfo(x.dtype, x.shape and x.shape[1:]) for x in inputs[states : self._own]]  # only ranks count
        self._body.warm_up([*inputs[:states], *slices, *inputs[self._own :]])

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        op, xp, states = self.op, stream.xp, self._own - self.op.num_scan_inputs
        carried, captured, rows = inputs[:states], inputs[self._own :], []
        scanned = [
            xp.moveaxis(x, _entry(op.scan_input_axes, index), 0)[
                :: -1 if _entry(op.scan_input_directions, index) else 1
            ]
            for index, x in enumerate(inputs[states : self._own])
        ]
        for position in range(scanned[0].shape[0]):
            results = self._body(*carried, *(x[position, ...] for x in scanned), *captured)
            carried = results[:states]
            rows.append(results[states:])
        _finish(xp, carried, rows, outputs, op.scan_output_axes, op.scan_output_directions)


def _entry(entries: Sequence[int] | None, index: int) -> int:
    return entries[index] if entries else 0


def _finish(
    xp: ArrayModule,
    carried: Sequence[Array],
    rows: Sequence[Sequence[Array]],
    outputs: Sequence[Array],
    axes: Sequence[int] | None = None,
    directions: Sequence[int] | None = None,
) -> None:
    """Store the carried values, then each column of `rows`, stacked."""
    results = list(carried)
    for index, column in enumerate(zip(*rows)):
        if len(shapes := {part.shape for part in column}) > 1:
            raise KernelError(f"scan output {index} must have one shape in all iterations, not {sorted(shapes)[:2]}")
        results.append(xp.stack(column[:: -1 if _entry(directions, index) else 1], axis=_entry(axes, index)))
    # With no iteration, the rule gave the scan outputs their shapes, unless it could not tell their ranks.
    results += [xp.empty(getattr(output, "shape", (0,)), output.dtype) for output in outputs[len(results) :]]
    store(results, outputs)
