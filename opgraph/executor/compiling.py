"""`og.compile`: checks its arguments, and makes an executable."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import attrs
import numpy as np

from opgraph import registry
from opgraph.backends.choice import Settings
from opgraph.backends.device import find_device
from opgraph.backends.formula import FORMULA
from opgraph.builder import Graph
from opgraph.builder.extraction import needed_inputs
from opgraph.errors import GraphError, KernelError, suggest
from opgraph.executor.executable import Executable, usable_cores
from opgraph.infer.primitive import defines
from opgraph.ir import Program, Tensor, TensorType


def compile(
    graph: Graph,
    device: str = "cpu",
    *,
    threads: int | None = None,
    tuned: bool = True,
    fallback: bool = False,
    replay: bool = True,
    tf32: bool = False,
    kernels: Mapping[str, str] | None = None,
    outputs: Sequence[str] | None = None,
) -> Executable:
    """Make a graph ready to run. Later changes to the graph or the registry do not reach the executable.

    `threads` defaults to the cores that the process may use. `tuned=False` runs the graph as written, on plain
    array kernels. `fallback` lets a GPU graph use CPU kernels. `kernels` maps an operator's name to the kernel
    that must run it. `outputs` names the values to return, intermediate ones too, in place of the graph's outputs;
    an input that they do not depend on need not be fed. `replay=False` keeps a GPU from using CUDA graphs.
    `tf32` lets its float32 products and convolutions round their operands to 10 bits of mantissa.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"compile takes an og.Graph, not {graph!r:.80}")
    if not isinstance(outputs, Iterable | None):
        raise GraphError(f"outputs is a list of the names of values, not {outputs!r:.80}")
    names = [outputs] if isinstance(outputs, str) else outputs
    program = graph.draft.program() if names is None else _part(graph, names)
    if not program.outputs:
        raise GraphError("the graph has no outputs; name some with g.output(y=value)")
    if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
        raise GraphError(f"threads must be an int of at least 1, not {threads!r}")
    for name, flag in (("tuned", tuned), ("fallback", fallback), ("replay", replay), ("tf32", tf32)):
        if flag not in (True, False):
            raise GraphError(f"{name} must be True or False, not {flag!r}")
    if not isinstance(kernels, Mapping | None):
        raise GraphError(f"kernels maps operators to kernels, as in {{'MaxPool': 'array'}}; got {kernels!r}")
    threads, kernels = int(threads or usable_cores()), dict(kernels or {})
    settings = Settings(device, threads, tuned, fallback, kernels, registry.snapshot(), replay=replay, tf32=tf32)
    _check_forced(settings)
    return Executable(program, settings)


def _part(graph: Graph, outputs: Sequence[str]) -> Program:
    """The program that computes these values. The inputs that it does not read are optional, and may have any shape."""
    whole = attrs.evolve(graph.draft.program(), outputs={name: graph.draft.tensor(name) for name in outputs})
    needed = needed_inputs(graph.draft, whole.outputs)
    unread = {x.name: np.empty(0, x.type.dtype) for x in whole.inputs if x.name not in needed}
    if unread.keys() <= whole.defaults.keys():
        return whole
    part = graph.extract(outputs=whole.outputs).draft.program()  # inferred again, so nothing rests on the others' sizes
    kept = {tensor.name: tensor for tensor in part.inputs}
    inputs = tuple(kept.get(x.name) or Tensor(x.name, TensorType(x.type.dtype, None)) for x in whole.inputs)
    return attrs.evolve(part, inputs=inputs, defaults={**part.defaults, **unread})


def _check_forced(settings: Settings) -> None:
    kinds = {find_device(settings.device).kind, *["cpu"] * settings.fallback}
    for op, name in settings.kernels.items():
        record = registry.lookup(op)
        names = [kernel.name for kind in sorted(kinds) for kernel in record.kernels.get(kind, ())]
        names += [FORMULA.name] * defines(record.inferer, "expand")
        if name not in names:
            hint = suggest(name, names) or f"; it has {', '.join(names) or 'none'}"
            raise KernelError(f"{op} has no kernel {name!r} on {settings.device}{hint}")
