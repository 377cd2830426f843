"""The passes that `compile` runs."""

from __future__ import annotations

from opgraph.backends.choice import Settings, kernels_for
from opgraph.backends.device import find_device
from opgraph.ir import Node, Program
from opgraph.passes.inline import inline_formulas
from opgraph.passes.prune import prune


def lower(program: Program, settings: Settings) -> Program:
    kind = find_device(settings.device).kind

    def has_kernel(node: Node) -> bool:
        return bool(kernels_for(node.op.op_name, kind, settings))

    return prune(inline_formulas(prune(program), keep=has_kernel))
