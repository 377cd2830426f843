"""Drops the nodes that nothing needs."""

from __future__ import annotations

import attrs

from opgraph.ir import Program, Tensor


def prune(program: Program) -> Program:
    """Keep a node if an output needs it, or if it finds a size that a requirement or an assumption is about."""
    needed: set[Tensor | None] = set(program.outputs.values())
    checked, kept = checked_symbols(program), []
    for node in reversed(program.nodes):
        if not needed.isdisjoint(node.outputs) or not checked.isdisjoint(node.unknowns):
            kept.append(node)
            needed.update(node.inputs)
    return attrs.evolve(program, nodes=tuple(reversed(kept)))


def checked_symbols(program: Program) -> set[str]:
    """The sizes that the requirements and assumptions are about."""
    return {name for check in (*program.requirements, *program.assumptions) for name in check.condition.symbols}
