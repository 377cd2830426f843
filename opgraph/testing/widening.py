"""Runs a graph with all its floats in a wider dtype."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs
import numpy as np

from opgraph.backends.device import HostArray
from opgraph.builder import Graph
from opgraph.builder.copier import Copier
from opgraph.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from opgraph.errors import OpGraphError
from opgraph.executor import Executable, compile
from opgraph.infer import Primitive
from opgraph.ir import Tensor
from opgraph.ir.program import computed_by


class WidestRun:
    """Runs a graph on the CPU's plain kernels: in float64 if it can, or else in float32, or else as it is."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._executable: Executable | None = None
        self.dtype: DType | None = None  # of all its floats, once it has run

    def __call__(self, feeds: Mapping[str, HostArray]) -> list[HostArray]:
        """Floats may be fed in any dtype."""
        for dtype in () if self._executable else (FLOAT64, FLOAT32):
            with contextlib.suppress(OpGraphError):
                executable = compile(in_dtype(self._graph, dtype), tuned=False)
                results = self._run(executable, feeds, dtype)
                self._executable, self.dtype = executable, dtype
                return results
        self._executable = self._executable or compile(self._graph, tuned=False)
        return self._run(self._executable, feeds, self.dtype)

    def _run(self, executable: Executable, feeds: Mapping[str, HostArray], dtype: DType | None) -> list[HostArray]:
        inputs = self._graph.inputs
        fed = {name: converted(feeds[name], x.dtype if dtype is None else dtype) for name, x in inputs.items()}
        return list(executable.run(fed).values())


def converted(value: Any, dtype: DType) -> Any:
    """A float array, or a float dtype, in this dtype. Anything else as it is."""
    if isinstance(value, np.ndarray) and value.dtype in FLOATS:
        with np.errstate(over="ignore"):
            return value.astype(dtype)
    return dtype if isinstance(value, np.dtype) and value in FLOATS else value


def in_dtype(graph: Graph, dtype: DType | None, variables: Sequence[str] = ()) -> Graph:
    """A copy with all its floats in one dtype, if one is given, and with the constants among `variables` as inputs."""

    def changed(value: Any) -> Any:
        return value if dtype is None else converted(value, dtype)

    def with_changed_attributes(op: Primitive) -> Primitive:
        fields = [field.name for field in attrs.fields(cast(Any, type(op))) if field.init]
        return op if dtype is None else type(op)(**{name: changed(getattr(op, name)) for name in fields})

    copier, source = Copier(graph), graph.draft
    computed = computed_by(source.nodes)
    for name, tensor in source.tensors.items():
        data = changed(source.defaults.get(name, tensor.data))
        if tensor in source.inputs or (name in variables and tensor not in computed):
            copier.now[tensor] = copier.draft.add_input(name, changed(tensor.type.dtype), tensor.type.shape, data)
        elif tensor not in computed:
            copier.now[tensor] = copier.draft.adopt(Tensor.constant(name, data))
    for node in copier.nodes():
        copier.copy(node, with_changed_attributes(node.op))
    copier.copy_outputs()
    return copier.graph
