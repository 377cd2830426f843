"""Checks the gradient of a case's node: against finite differences in a wide dtype, and then in its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph import registry
from opgraph.backends.device import HostArray
from opgraph.builder import Graph
from opgraph.dtypes import FLOATS
from opgraph.errors import FaultyGradientError, GradientError, NoKernelError, OpGraphError
from opgraph.ops.building_blocks.basics import recast
from opgraph.testing.comparing import may_overflow, peak, tolerance_of, typical
from opgraph.testing.derivative import Arrays, Derivative
from opgraph.testing.faults import Fault, describe, lacks_toolchain, without_origin
from opgraph.testing.feeds import Feeds, data_inputs, free_inputs
from opgraph.testing.gradients import FiniteDifferences, NoWideKernel, Point
from opgraph.testing.reference import call_with_inputs
from opgraph.testing.spec_file import Case
from opgraph.testing.spec_types import input_specs
from opgraph.testing.widening import converted
from opgraph.testing.yardstick import Yardstick

_SLACK = 4  # times the tolerance, since a rule rounds at each of its steps
_EPSILON = float(np.finfo(np.float32).eps)
_NOTHING = 1e-9  # a gradient this much smaller than the outputs is what rounding left of terms that cancel


class NodeGradient:
    """`graphs` are as for a harness. The first is differentiated, since a rule may need its axes to be constants."""

    def __init__(self, case: Case, graphs: Sequence[Graph], tuned: bool = True) -> None:
        self._controls, self._graph, self._tuned = case.controls, graphs[0], tuned
        self._node, self._free = self._graph.draft.nodes[-1], free_inputs(case, graphs[-1])
        data = data_inputs(graphs[-1]) - {name for name, spec in input_specs(case).items() if spec.has_formulas}
        self._names = {
            x.name: self._node.op.signature.input_at(index).name
            for index, x in enumerate(self._node.inputs)
            if x and x.type.dtype in FLOATS and f"input{index}" in data and x.elements is None
        }
        self._differences: dict[tuple[str, ...], FiniteDifferences] = {}
        self._as_declared: dict[tuple[str, ...], Derivative] = {}

    @property
    def exists(self) -> bool:
        """Whether the node has float inputs and float outputs."""
        return bool(self._names) and any(y.dtype in FLOATS for y in self._graph.outputs.values())

    def check(self, feeds: Feeds, devices: Sequence[str]) -> dict[str, str | None]:
        """For each float input, None if its gradient is right, or why it is lacking. A wrong one is a Fault."""
        if not self._node.op.foldable and getattr(self._node.op, "seed", None) is None:
            return dict.fromkeys(self._names.values(), "it is random, and has no seed")
        fed = {name: feeds[name] for name in self._graph.inputs}
        return self._check(tuple(self._names), fed, devices) if self.exists else {}

    def _check(self, wrt: tuple[str, ...], feeds: Feeds, devices: Sequence[str]) -> dict[str, str | None]:
        names = self._names
        try:
            point = self._finite_differences(wrt).at(feeds, devices)
            wrong = point.fault() or self._fault_as_declared(wrt, point)
        except Fault:
            raise
        except OpGraphError as error:
            if any(lacks_toolchain(device, error) for device in devices):
                return self._check(wrt, feeds, ["cpu"])
            if isinstance(error, NoWideKernel):
                return {names[name]: "finite differences need a CPU kernel for float64 or float32" for name in wrt}
            if not isinstance(error, GradientError) or isinstance(error, FaultyGradientError):
                raise Fault("gradient", without_origin(error)) from error
            if len(wrt) > 1:
                return {input: why for name in wrt for input, why in self._check((name,), feeds, devices).items()}
            return {names[wrt[0]]: without_origin(error)}
        if wrong:
            raise Fault("gradient", wrong)
        return {names[name]: None for name in wrt}

    def _finite_differences(self, wrt: tuple[str, ...]) -> FiniteDifferences:
        if wrt not in self._differences:
            controls = self._controls
            self._differences[wrt] = FiniteDifferences(
                self._graph,
                wrt,
                tuned=self._tuned,
                tolerance=_SLACK * (controls.tolerance or 0),
                at_kinks="kinks" not in controls.skip,
                surrogate=self._surrogate_outputs if controls.surrogate else None,
                called=self._names.__getitem__,
            )
        return self._differences[wrt]

    def _fault_as_declared(self, wrt: tuple[str, ...], wide: Point) -> str | None:
        """Holds the gradient in the node's own dtypes against the wide one, if the outputs themselves are right."""
        tensors = [x for x in (*self._node.inputs, *self._node.outputs) if x and x.type.dtype in FLOATS]
        if all(x.type.dtype == wide.derivative.dtype for x in tensors):
            return None
        try:
            own = self._as_declared[wrt] = self._as_declared.get(wrt) or Derivative(self._graph, wrt, None, tuned=False)
            outputs = own.outputs(feeds := own.fed(wide.feeds))
        except NoKernelError:  # only a GPU takes these dtypes
            return None
        gradients, tolerance = own.gradients(feeds, wide.weights), self._controls.tolerance
        expected = wide.derivative.gradients(feeds, wide.weights)
        expected = {name: converted(x, gradients[name].dtype) for name, x in expected.items()}
        values = (*outputs.values(), *expected.values())
        if wide.is_singular or may_overflow(values) or not all(np.isfinite(x).all() for x in values):
            return None

        forward = Yardstick(lambda fed: list(wide.derivative.outputs(fed).values()), feeds, wrt, self._free, tolerance)
        for index, (y, wide_y) in enumerate(zip(outputs.values(), wide.outputs.values())):
            if y.shape != wide_y.shape or forward.difference(index, y, converted(wide_y, y.dtype)):
                return None

        def wide_gradients(fed: Arrays) -> list[HostArray]:
            weights = {name: fed[f"weights of {name}"] for name in outputs}
            return list(wide.derivative.gradients(fed, weights).values())

        weights = {f"weights of {name}": wide.weights[name].astype(y.dtype) for name, y in outputs.items()}
        moved = [*wrt, *weights]
        backward = Yardstick(wide_gradients, feeds | weights, moved, self._free, tolerance, _SLACK, allow_jumps=True)
        size = min(max(map(typical, outputs.values())), 1)  # of the terms, where a gradient cancels at every input
        last_digits = _SLACK * _EPSILON * max(map(peak, outputs.values()))  # of the largest terms, where they cancel
        for index, name in enumerate(wrt):
            share = _SLACK * tolerance_of(gradients[name].dtype, tolerance)
            rounding = size * np.where(np.abs(expected[name].astype(float)) <= _NOTHING * size, math.sqrt(share), share)
            if wrong := backward.difference(index, gradients[name], expected[name], rounding + last_digits):
                where = f"in {gradients[name].dtype}, the gradient for {self._names[name]}"
                return f"{where} is {wrong}, which is what {wide.derivative.dtype} gives"
        return None

    def _surrogate_outputs(self, feeds: Arrays) -> Arrays:
        inputs = [x and feeds.get(x.name, x.data) for x in self._node.inputs]
        names = list(self._graph.outputs)
        try:
            arrays = call_with_inputs(self._surrogate(), self._node.op, inputs, several=len(names) > 1)
        except Exception as error:
            raise Fault("gradient", f"the surrogate raised {type(error).__name__}: {error}") from error
        floats = [name for name, y in self._graph.outputs.items() if y.dtype in FLOATS]
        if len(arrays) < len(floats):
            raise Fault("gradient", f"the surrogate returned {describe(arrays)}, for {len(floats)} float outputs")
        given = dict(zip(names if len(arrays) >= len(names) else floats, arrays))
        return {name: given[name].astype(float) for name in floats}

    def _surrogate(self) -> Callable[..., Any]:
        """An operator gets the attributes that it shares with this one, and as many of the inputs as it takes."""
        surrogate = self._controls.surrogate
        if callable(surrogate):
            return surrogate
        op = recast(self._node.op, registry.lookup(str(surrogate)).inferer)
        count = None if any(input.variadic for input in op.signature.inputs) else len(op.signature.inputs)
        return lambda *inputs: op(*(converted(x, np.dtype(float)) for x in inputs[:count]))
