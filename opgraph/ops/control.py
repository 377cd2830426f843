"""Operators that run graphs: If, Loop and Scan.

A graph attribute is an `og.Graph` that stands alone. What it needs from the graph around it, it takes as its last
inputs; the node passes those as its own last inputs, and `captured` counts them.
"""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dims import Size, Truth
from opgraph.dtypes import BOOL, INT64, UNKNOWN
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.attributes import Converter
from opgraph.infer.knowledge import Knowledge
from opgraph.infer.loops import Iterations
from opgraph.infer.rules import scalar_value
from opgraph.infer.subgraphs import Scope
from opgraph.ir import Program, Shape, Tensor, TensorType
from opgraph.ir.elements import as_elements
from opgraph.ops.building_blocks.control import through_if, through_loop, through_scan

__all__ = ["If", "Loop", "Scan"]


def _snapshot(graph: Any) -> Graph:
    """A copy that later changes to the graph do not reach."""
    if not isinstance(graph, Graph):
        raise ValueError
    twin = Graph()
    vars(twin.draft).update({name: copy.copy(part) for name, part in vars(graph.draft).items()})
    twin.draft.knowledge = Knowledge.of(graph.draft.program())
    twin.draft.shapes_were_read &= not graph.is_in_rule  # a gradient's body may declare only its first iteration's
    return twin


Subgraph: TypeAlias = Annotated[Graph, Converter("an og.Graph", _snapshot)]


class _ControlFlow(Primitive):
    captured: int = 0

    infers_tensors = True
    variadic_outputs = True

    def format_attributes(self) -> list[str]:
        graphs = {name: value for name, value in vars(self).items() if isinstance(value, Graph)}
        plain = [text for text in super().format_attributes() if text.partition("=")[0] not in graphs]
        return plain + [textwrap.indent(f"\n{name}={graph}", " " * 8) for name, graph in graphs.items()]

    def _split(self, ctx: Context, values: Sequence[Operand]) -> tuple[Sequence[Operand], list[Tensor]]:
        """The node's own values, and the captured ones."""
        own = len(values) - self.captured
        ctx.require(0 <= own <= len(values), f"captured is {self.captured}, but it has {len(values)} values to pass")
        return values[:own], [x.tensor for x in values[own:]]

    def _program(self, ctx: Context, name: str, inputs: int, fewest_outputs: int) -> Program:
        program: Program = getattr(self, name).draft.program()
        ctx.require(len(program.inputs) == inputs, f"{name} must take {inputs} inputs, not {len(program.inputs)}")
        count = len(program.outputs)
        ctx.require(count >= fewest_outputs, f"{name} must have at least {fewest_outputs} outputs, not {count}")
        return program


@register_op("If")
class If(_ControlFlow):
    """The outputs of `then_branch` if the condition holds, and otherwise of `else_branch`. Both take the values."""

    then_branch: Subgraph
    else_branch: Subgraph

    dtypes = {"condition": (BOOL,)}
    host_inputs = ("condition",)

    def infer_shape(self, ctx: Context, condition: Operand, *values: Operand) -> Sequence[Tensor]:
        own, captured = self._split(ctx, values)
        ctx.require(not own, f"it has {len(values)} values to pass, so captured must be {len(values)}")
        names = ("then_branch", "else_branch")
        programs = [self._program(ctx, name, len(captured), 1) for name in names]
        counts = [len(program.outputs) for program in programs]
        ctx.require(counts[0] == counts[1], f"then_branch has {counts[0]} outputs, but else_branch has {counts[1]}")

        truth = scalar_value(ctx, condition)
        guards: list[Truth] = [True, True] if truth is None else [truth, dims.negate(truth)]
        scopes, refusals = [], []
        for name, program, guard in zip(names, programs, guards):
            if ctx.known(dims.negate(guard)):
                continue
            scope = Scope(ctx, guard)
            scope.run(program, captured)
            if scope.refusal:
                refusals.append(f"{name} cannot run: {scope.refusal}")
                ctx.require(truth is None or dims.negate(guard), "; ".join(refusals))
            else:
                scope.export_assumptions()
                scopes.append(scope)
        ctx.require(bool(scopes), "; ".join(refusals))
        if len(scopes) == 2:
            return _Merge(ctx, *scopes).tensors()
        for needed, why in scopes[0].requirements():
            ctx.require(needed, why)
        return [scopes[0].export(tensor) for tensor in scopes[0].results]

    def grad(self, g: Graph, dy: Any, y: Any, condition: Value, *values: Value) -> list[Value | None]:
        return [None, *through_if(self, g, dy, condition, values)]


class _Merge:
    """What holds of an If's outputs whichever branch runs."""

    def __init__(self, ctx: Context, then: Scope, otherwise: Scope) -> None:
        self._ctx, self._then, self._otherwise = ctx, then, otherwise
        self._fresh: dict[tuple[str, str], Size] = {}

    def tensors(self) -> list[Tensor]:
        tensors = []
        for index, (a, b) in enumerate(zip(self._then.results, self._otherwise.results)):
            dtypes = {a.type.dtype, b.type.dtype} - {UNKNOWN} or {UNKNOWN}
            if len(dtypes) > 1:
                self._ctx.fail(f"the branches give output {index} different dtypes: {a.type} and {b.type}")
            tensors.append(Tensor("", TensorType(dtypes.pop(), self._shape(a.type.shape, b.type.shape))))
        return tensors

    def _shape(self, a: Shape | None, b: Shape | None) -> Shape | None:
        return None if a is None or b is None or len(a) != len(b) else tuple(map(self._size, a, b))

    def _size(self, a: Size, b: Size) -> Size:
        ctx, then, otherwise = self._ctx, self._then, self._otherwise
        why = "it depends on the branch that runs"
        if not (then.holds_outside(a) and otherwise.holds_outside(b)):
            return ctx.fresh_size(why=why)
        low, high = dims.minimum(a, b), dims.maximum(a, b)
        for size in (a, b, low, high):
            if then.inner.known(size == a) and otherwise.inner.known(size == b):
                return ctx.simplify(size)
        key = str(a), str(b)
        if key not in self._fresh:
            self._fresh[key] = ctx.fresh_size(low, high, why)
        return self._fresh[key]


@register_op("Loop")
class Loop(_ControlFlow):
    """Runs `body` up to `trip_count` times, and while the condition holds. Either may be left out.

    The body takes (iteration, condition, *carried, *captured) and gives (condition, *carried, *to stack).
    The outputs are the last carried values, then the others, stacked along a new first axis.
    """

    body: Subgraph

    dtypes = {"trip_count": (INT64,), "condition": (BOOL,)}
    host_inputs = ("trip_count", "condition")

    def infer_shape(
        self, ctx: Context, trip_count: Operand | None = None, condition: Operand | None = None, *values: Operand
    ) -> Sequence[Tensor]:
        initial, captured = self._split(ctx, values)
        body = self._program(ctx, "body", 2 + len(values), max(1 + len(initial), 2))
        limit = None if trip_count is None else scalar_value(ctx, trip_count)
        starts = True if condition is None else scalar_value(ctx, condition)
        gates = [starts, True if trip_count is None else None if limit is None else limit >= 1]
        runs: Truth | None = dims.all_of(gate for gate in gates if gate is not None)
        if runs is not False and any(gate is None for gate in gates):
            runs = None

        counts = any(body.inputs[0] in node.inputs for node in body.nodes)

        def arguments(scope: Scope, carried: list[Tensor]) -> list[Tensor]:
            # A bound says that there is an iteration, so a body that has no use for one gets none.
            shape = self.declared_shapes[0]
            last = None if not counts or limit is None or ctx.known(limit <= 0) else limit - 1
            iteration = Tensor("iteration", TensorType(INT64, shape), is_known=True)
            iteration.elements = as_elements([scope.inner.fresh_size(0, last)], shape)
            return [iteration, self.entering_condition(), *carried, *captured]

        iterations = Iterations(ctx, body, [x.tensor for x in initial], arguments, runs, skip=1, counts=counts)
        goes_on = scalar_value(iterations.scope.inner, Operand("the body's condition", iterations.scope.results[0]))
        dtype = iterations.scope.results[0].type.dtype
        ctx.require(dtype in (BOOL, UNKNOWN), f"the body's first output is the condition: a bool, not {dtype}")
        never_stops = condition is None or (goes_on is not None and iterations.scope.inner.known(goes_on))
        most = None if limit is None else ctx.simplify(dims.maximum(limit, 0))
        count = most if never_stops and starts is not None and ctx.known(starts) else None

        def length() -> Size:
            fewest = int(runs is not None and ctx.known(runs))
            return ctx.fresh_size(fewest, most, "it is the number of iterations") if count is None else count

        return iterations.carried(count) + iterations.stacked(length, [0] * len(body.outputs))

    def grad(
        self, g: Graph, dy: Any, y: Any, trip_count: Value | None, condition: Value | None, *values: Value
    ) -> list[Value | None]:
        return [None, None, *through_loop(self, g, dy, y, trip_count, condition, values)]

    @property
    def declared_shapes(self) -> list[tuple[int, ...]]:
        """The iteration number and the condition are scalars, unless the body declares vectors."""
        return [(1,) * len(formal.type.shape or ()) for formal in self.body.draft.inputs[:2]]

    def entering_condition(self) -> Tensor:
        """The body's second input: it runs only while this is true."""
        return Tensor.constant("condition", np.ones(self.declared_shapes[1], BOOL))


@register_op("Scan")
class Scan(_ControlFlow):
    """Runs `body` on each slice of the last `num_scan_inputs` of its own values, carrying the others along.

    The body takes (*carried, *slices, *captured) and gives (*carried, *to stack). A direction of 1 is backwards.
    """

    body: Subgraph
    num_scan_inputs: int
    scan_input_axes: Sequence[int] | None = None
    scan_input_directions: Sequence[int] | None = None
    scan_output_axes: Sequence[int] | None = None
    scan_output_directions: Sequence[int] | None = None

    def infer_shape(self, ctx: Context, *values: Operand) -> Sequence[Tensor]:
        own, captured = self._split(ctx, values)
        carried = len(own) - self.num_scan_inputs
        ctx.require(0 <= carried < len(own), f"num_scan_inputs must be in [1, {len(own)}], not {self.num_scan_inputs}")
        body = self._program(ctx, "body", len(values), max(carried, 1))
        input_axes = self._axes(ctx, "input", self.num_scan_inputs)
        output_axes = self._axes(ctx, "output", len(body.outputs) - carried)

        length: Size | None = None
        slices = []
        for x, axis in zip(own[carried:], input_axes):
            shape = None
            if x.has_rank:
                axis = ctx.axis(axis, x)
                shape, length = x.shape[:axis] + x.shape[axis + 1 :], x.shape[axis] if length is None else length
                ctx.require(x.shape[axis] == length, f"{x.name} must be as long as the other scan inputs, {length}")
            slices.append(Tensor(x.tensor.name, TensorType(x.dtype, shape)))

        initial, runs = [x.tensor for x in own[:carried]], None if length is None else length >= 1
        iterations = Iterations(ctx, body, initial, lambda scope, states: [*states, *slices, *captured], runs)
        return iterations.carried(length) + iterations.stacked(
            lambda: ctx.fresh_size(why="a scan input's rank is unknown") if length is None else length, output_axes
        )

    def grad(self, g: Graph, dy: Any, y: Any, *values: Value) -> Sequence[Value | None]:
        return through_scan(self, g, dy, y, values)

    def _axes(self, ctx: Context, side: str, count: int) -> Sequence[int]:
        """The axis of each scan input, or of each scan output, with their directions checked."""
        axes, directions = (getattr(self, f"scan_{side}_{what}") or [0] * count for what in ("axes", "directions"))
        ctx.require(len(axes) == count, f"scan_{side}_axes must have {count} entries, not {len(axes)}")
        ctx.require(
            len(directions) == count and set(directions) <= {0, 1},
            f"scan_{side}_directions must have {count} entries, each 0 or 1, not {list(directions)}",
        )
        return list(axes)
