"""The passes that `compile` runs."""

from __future__ import annotations

from opgraph.backends.choice import Settings, kernels_for
from opgraph.backends.device import find_device
from opgraph.errors import UnsupportedError, printable
from opgraph.infer.foreign import Foreign
from opgraph.ir import Node, Program
from opgraph.passes.inline import inline_formulas
from opgraph.passes.prune import prune


def lower(program: Program, settings: Settings) -> Program:
    kind = find_device(settings.device).kind
    program = prune(program)
    for node in program.nodes:
        if isinstance(node.op, Foreign):
            raise UnsupportedError(printable(f"{node.label} cannot run: {node.op.why}"))

    def has_kernel(node: Node) -> bool:
        return bool(kernels_for(node.op.op_name, kind, settings))

    return prune(inline_formulas(program, keep=has_kernel))
