"""Turns assumptions into facts, so that the other passes may rest on the sizes."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from opgraph.ir import Program, Requirement


def trusted_assumptions(program: Program) -> Sequence[Requirement]:
    """The program's assumptions if the feeds' shapes alone can check them all, and otherwise none."""
    fed = {str(size) for tensor in program.inputs for size in tensor.type.shape or ()}
    return program.assumptions if all(entry.condition.symbols <= fed for entry in program.assumptions) else ()


def trusting(program: Program) -> Program:
    """The program with its assumptions as requirements. The executor gives it only feeds that meet them."""
    return attrs.evolve(program, requirements=(*program.requirements, *program.assumptions), assumptions=())
