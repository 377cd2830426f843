"""A graph's outputs and gradients, compiled once for many feeds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from opgraph.autodiff import grad
from opgraph.backends.device import HostArray, find_device
from opgraph.builder import Graph
from opgraph.dtypes import FLOAT64, FLOATS, DType
from opgraph.executor import Executable, compile
from opgraph.testing.widening import converted, in_dtype

Arrays: TypeAlias = Mapping[str, HostArray]


def weights_for(outputs: Arrays) -> dict[str, HostArray]:
    """Random weights for the outputs' elements, which every float dtype holds exactly. They are 0 on NaN and inf."""
    random = np.random.default_rng(0)
    drawn = {name: random.integers(32, 97, y.shape) * random.choice([-1, 1], y.shape) for name, y in outputs.items()}
    return {name: np.where(np.isfinite(y), drawn[name] / 64, 0) for name, y in outputs.items()}


class Derivative:
    """The graph with all its floats in `dtype`, or as it is. `wrt` names inputs and constants."""

    def __init__(self, graph: Graph, wrt: Sequence[str], dtype: DType | None, tuned: bool) -> None:
        self.wrt, self.dtype, self._tuned = wrt, dtype, tuned
        self._graph = in_dtype(graph, dtype, wrt)
        self._inputs = {name: x.dtype for name, x in self._graph.inputs.items()}
        self._outputs = {name: y.dtype for name, y in self._graph.outputs.items() if y.dtype in FLOATS}
        self._forward = compile(self._graph, tuned=False, outputs=list(self._outputs))
        self._backward: dict[str, Executable] = {}  # by device

    @property
    def keeps_dtype(self) -> bool:
        return all(dtype == self.dtype for dtype in self._outputs.values())

    def fed(self, feeds: Arrays) -> dict[str, HostArray]:
        """Each input's array in its dtype, the constants in `wrt` among them."""
        given = {**self._graph.draft.defaults, **feeds}
        return {name: converted(np.asarray(given[name]), dtype) for name, dtype in self._inputs.items()}

    def outputs(self, feeds: Arrays) -> dict[str, HostArray]:
        """The float outputs."""
        return self._forward.run(self.fed(feeds))

    def gradients(self, feeds: Arrays, weights: Arrays, device: str = "cpu") -> dict[str, HostArray]:
        """For each of `wrt`, the gradient of the weighted sum of the outputs."""
        if device not in self._backward:
            wanted = [f"d/{name}" for name in self.wrt]
            self._backward[device] = compile(self._derived, device, fallback=True, tuned=self._tuned, outputs=wanted)
        flat = {f"weights of {name}": weights[name].ravel().astype(dtype) for name, dtype in self._outputs.items()}
        results = self._backward[device].run(self.fed(feeds) | flat)
        return {name: find_device(device).download(results[f"d/{name}"]) for name in self.wrt}

    @functools.cached_property
    def _derived(self) -> Graph:
        g, terms = in_dtype(self._graph, None), []
        for name, dtype in self._outputs.items():
            flat = g.input(f"weights of {name}", dtype, (None,))
            weighted = g[name] * g.apply("Reshape", flat, g.apply("Shape", g[name]), allowzero=True)
            terms.append(g.apply("Cast", g.apply("ReduceSum", weighted, keepdims=False), to=self.dtype or FLOAT64))
        return grad(g, of=functools.reduce(operator.add, terms), wrt=self.wrt, prefix="d/")
