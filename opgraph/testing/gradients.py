"""Holds a graph's gradients against finite differences."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import attrs
import numpy as np

from opgraph.autodiff import grad
from opgraph.backends.device import HostArray, find_device
from opgraph.builder import Graph
from opgraph.builder.copier import Copier
from opgraph.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from opgraph.errors import GradientError, OpGraphError
from opgraph.executor import compile
from opgraph.infer import Primitive
from opgraph.ir import Tensor
from opgraph.ir.program import computed_by
from opgraph.testing.comparing import rounding_noise

_STEP_AND_TOLERANCE = {FLOAT64: (1e-6, 1e-5), FLOAT32: (2e-3, 2e-2)}
_Feeds = Mapping[str, HostArray]
_Gradients = Mapping[str, _Feeds]  # by device


def gradient_fault(
    graph: Graph,
    feeds: _Feeds,
    devices: Sequence[str] = ("cpu",),
    wrt: Sequence[str] | None = None,
    probes: int = 24,
    called: Callable[[str], str] = str,
) -> str | None:
    """What is wrong with the gradients of the float outputs at these feeds, if anything.

    `wrt` names inputs and constants; by default, the float inputs. So many elements of each are probed, in float64
    if the graph runs in it, and otherwise in float32. The answer speaks of each as `called(name)`.
    """
    names = [name for name, x in graph.inputs.items() if x.dtype in FLOATS] if wrt is None else wrt
    if not names or not any(y.dtype in FLOATS for y in graph.outputs.values()):
        return None

    try:
        probe = _Probe(graph, feeds, names, FLOAT64)
        results = probe.gradients(devices) if probe.keeps_precision else None
    except GradientError:
        raise
    except OpGraphError:
        results = None
    if results is None:
        probe = _Probe(graph, feeds, names, FLOAT32)
        results = probe.gradients(devices)
    for name in names:
        shape = probe.feeds[name].shape
        for result in (result[name] for result in results.values() if result[name].shape != shape):
            return f"the gradient for {called(name)} has the shape {result.shape}, not {shape}"
        for index in probe.random.permutation(math.prod(shape))[:probes]:
            wrong = probe.fault(results, name, index)
            if wrong and not probe.is_right_off_ties(results, name, index):
                return f"the gradient for {called(name)}{wrong}"
    return None


class _Probe:
    """A random weighted sum of the outputs, as a graph and as a function that can be nudged."""

    def __init__(self, graph: Graph, feeds: _Feeds, wrt: Sequence[str], dtype: DType) -> None:
        self.random = np.random.default_rng(0)
        self._graph, self._wrt, self._dtype = graph, wrt, dtype
        self._step, self._tolerance = _STEP_AND_TOLERANCE[dtype]
        g = self.weighted = _in_dtype(graph, dtype, wrt)
        self.feeds = {**g.draft.defaults, **{name: _converted(np.asarray(x), dtype) for name, x in feeds.items()}}
        floats = [name for name, y in g.outputs.items() if y.dtype in FLOATS]
        self._forward: Callable[[_Feeds], _Feeds] = compile(g, tuned=False, outputs=floats).run
        self._outputs = self._forward(self.feeds)
        values = (*self._outputs.values(), *self.feeds.values())
        self.is_singular = not all(np.isfinite(y).all() for y in values) or rounding_noise(values) == math.inf
        self.keeps_precision = all(y.dtype == dtype for y in self._outputs.values())
        self.weights: dict[str, HostArray] = {}
        terms = []
        for name, y in self._outputs.items():
            drawn = self.random.uniform(0.5, 1.5, y.size) * self.random.choice([-1, 1], y.size)
            self.weights[f"weights of {name}"] = np.where(np.isfinite(y).ravel(), drawn, 0).astype(y.dtype)
            flat = g.input(f"weights of {name}", y.dtype, (None,))
            weighted = g[name] * g.apply("Reshape", flat, g.apply("Shape", g[name]), allowzero=True)
            terms.append(g.apply("Cast", g.apply("ReduceSum", weighted, keepdims=False), to=dtype))
        self.total = functools.reduce(operator.add, terms)

    def gradients(self, devices: Iterable[str]) -> _Gradients:
        derived = grad(self.weighted, of=self.total, wrt=self._wrt, prefix="d/")
        results = {device: _run(derived, self.feeds | self.weights, device) for device in devices}
        return {device: {name: result[f"d/{name}"] for name in self._wrt} for device, result in results.items()}

    def fault(self, results: _Gradients, name: str, index: int) -> str | None:
        """The end of a sentence that begins with the name."""
        low, high = self.slopes(name, index)
        for device, result in results.items():
            said = float(result[name].flat[index])
            if low <= said <= high or np.isnan(low) or (not np.isfinite(said) and self.is_singular):
                continue
            closer_low, closer_high = self.slopes(name, index, 0.25)
            is_jump = max(-closer_low, closer_high) > max(-2 * low, 2 * high, abs(said))  # steeper on a shorter step
            if not is_jump and closer_low <= high and low <= closer_high and not closer_low <= said <= closer_high:
                place = ", ".join(map(str, np.unravel_index(index, result[name].shape)))
                found = f"finite differences give {(low + high) / 2:.6g}"
                return f"[{place}] is {said:.6g} on {device}, but {found}"
        return None

    def is_right_off_ties(self, results: _Gradients, name: str, index: int) -> bool:
        """Where several elements tie, a right gradient need not lie between one element's two slopes."""
        equals = sum(np.count_nonzero(abs(self.feeds[x]) == abs(self.feeds[name].flat[index])) for x in self._wrt)
        if equals < 2 or not all(np.isfinite(result[name].flat[index]) for result in results.values()):
            return False
        reach = min(1e4 * self._step, 0.1)
        apart = {x: self.feeds[x] + self.random.uniform(0, reach, self.feeds[x].shape) for x in self._wrt}
        try:
            probe = _Probe(self._graph, self.feeds | apart, self._wrt, self._dtype)
            return probe.fault(probe.gradients(results), name, index) is None
        except OpGraphError:
            return False

    def slopes(self, name: str, index: int, reach: float = 1) -> tuple[float, float]:
        """Bounds for the derivative. At a kink, anything between the two sides is right. NaN if there is none."""
        sides, noise = zip(*(self._slope(name, index, direction) for direction in (-reach, reach)))
        if not np.isfinite(sides).all():
            return np.nan, np.nan
        slack = self._tolerance * max(min(map(abs, sides)), 1) + max(noise)
        return min(sides) - slack, max(sides) + slack

    def _slope(self, name: str, index: int, direction: float) -> tuple[float, float]:
        """A one-sided difference quotient, and how much of it may be rounding."""
        x = self.feeds[name].copy()
        before = float(x.flat[index])
        x.flat[index] = before + direction * self._step * max(abs(before), 1)
        step, change, size = float(x.flat[index]) - before, 0.0, 0.0
        try:
            moved = self._forward(self.feeds | {name: x})
        except OpGraphError:  # the edge of the operator's domain
            return np.nan, 0
        with np.errstate(all="ignore"):
            for output, y in self._outputs.items():
                if moved[output].shape != y.shape:
                    return np.nan, 0
                weights = self.weights[f"weights of {output}"].reshape(y.shape)
                counted = (weights != 0) & (moved[output] != y)
                change += float(((moved[output].astype(FLOAT64) - y) * weights)[counted].sum())
                size += float(np.abs(y[weights != 0]).max(initial=0)) * float(np.finfo(x.dtype).eps)
            return float(np.divide(change, step)), float(np.divide(4 * size, abs(step)))


def _run(graph: Graph, feeds: _Feeds, device: str) -> dict[str, HostArray]:
    results = compile(graph, device, fallback=True).run(feeds)
    return {name: find_device(device).download(result) for name, result in results.items()}


def _converted(value: Any, dtype: DType) -> Any:
    """A float array, or a float dtype, in this dtype. Anything else as it is."""
    if isinstance(value, np.ndarray) and value.dtype in FLOATS:
        return value.astype(dtype)
    return dtype if isinstance(value, np.dtype) and value in FLOATS else value


def _in_dtype(graph: Graph, dtype: DType, variables: Sequence[str]) -> Graph:
    """The graph with all its floats in one dtype, and with the constants among `variables` as inputs."""
    copier, source = Copier(graph), graph.draft
    computed = computed_by(source.nodes)
    for name, tensor in source.tensors.items():
        data = _converted(source.defaults.get(name, tensor.data), dtype)
        if tensor in source.inputs or (name in variables and tensor not in computed):
            type = tensor.type
            copier.now[tensor] = copier.draft.add_input(name, _converted(type.dtype, dtype), type.shape, data)
        elif tensor not in computed:
            copier.now[tensor] = copier.draft.adopt(Tensor.constant(name, data))
    for node in copier.nodes():
        copier.copy(node, _with_attributes_in(node.op, dtype))
    copier.copy_outputs()
    return copier.graph


def _with_attributes_in(op: Primitive, dtype: DType) -> Primitive:
    fields = [field.name for field in attrs.fields(cast(Any, type(op))) if field.init]
    return type(op)(**{name: _converted(getattr(op, name), dtype) for name in fields})
