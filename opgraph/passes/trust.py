"""Turns assumptions into requirements, so that the other passes may rest on the sizes."""

from __future__ import annotations

import attrs

from opgraph.ir import Program


def trusting(program: Program) -> Program | None:
    """A program that refuses the feeds that break an assumption. None if the feeds alone cannot tell."""
    fed = {str(size) for tensor in program.inputs for size in tensor.type.shape or ()}
    if not program.assumptions or not all(entry.condition.symbols <= fed for entry in program.assumptions):
        return None
    demands = [attrs.evolve(entry, node=None) for entry in program.assumptions]  # as the user's, always checked
    return attrs.evolve(program, requirements=(*program.requirements, *demands), assumptions=())
