"""Drops the nodes that nothing needs."""

from __future__ import annotations

import attrs

from opgraph.ir import Program, Tensor


def prune(program: Program) -> Program:
    """A node stays if an output needs it, or if a requirement or an assumption is about a size that it owns."""
    needed: set[Tensor | None] = set(program.outputs.values())
    checked = {name for check in (*program.requirements, *program.assumptions) for name in check.condition.symbols}
    kept = []
    for node in reversed(program.nodes):
        if not needed.isdisjoint(node.outputs) or not checked.isdisjoint(node.unknowns):
            kept.append(node)
            needed.update(node.inputs)
    return attrs.evolve(program, nodes=tuple(reversed(kept)))
