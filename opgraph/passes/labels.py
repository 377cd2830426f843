"""What to run when feeds contradict a formula that a file only gave as the name of a dim.

Such a *label* often held only for the exporter's example. It shapes the graph's types, but no run is refused for it.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from opgraph.builder.draft import Draft
from opgraph.dims import Binding, Size
from opgraph.infer.subgraphs import replay
from opgraph.ir import Program, Tensor, TensorType


def breaks_a_label(program: Program, shapes: Sequence[Sequence[int]]) -> bool:
    """Whether feeds of these shapes have another size than a label says."""
    claims: dict[bool, list[tuple[Size, int]]] = {False: [], True: []}
    for x, shape in zip(program.inputs, shapes):
        if x.type.shape is not None and len(x.type.shape) != len(shape):
            return False  # no version takes it
        for axis, claim in enumerate(zip(x.type.shape or (), shape)):
            claims[(x.name, axis) in program.labels].append(claim)
    binding = Binding()
    try:
        binding.solve([*claims[False], *claims[True]])
        return any(binding.size(size) != real for size, real in claims[True])
    except (KeyError, ZeroDivisionError):
        return True


def without_labels(program: Program) -> Program:
    """The program inferred again, with a symbol of its own for each labelled axis."""
    draft = Draft()
    knowledge = draft.knowledge
    knowledge.symbols.update(*(x.type.symbols for x in program.inputs))
    inputs = []
    for x in program.inputs:
        sizes = [
            draft.symbol_for_axis(x.name, axis) if (x.name, axis) in program.labels else size
            for axis, size in enumerate(x.type.shape or ())
        ]
        inputs.append(Tensor(x.name, TensorType(x.type.dtype, x.type.shape and tuple(sizes))))
    body = replay(knowledge, program, inputs)
    for before, after in zip(program.nodes, body.nodes):
        for old, new in zip(before.outputs, after.outputs):
            new.name = old.name
    return attrs.evolve(
        program,
        inputs=tuple(inputs),
        nodes=body.nodes,
        outputs=dict(zip(program.outputs, body.outputs)),
        requirements=tuple(knowledge.requirements),
        assumptions=tuple(knowledge.assumptions),
        unknowns=dict(knowledge.unknowns),
        labels=frozenset(),
    )
