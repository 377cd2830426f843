"""Replaces operators by their expansions."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from opgraph.builder.graph import build_expansion
from opgraph.errors import InferenceError, UnsupportedError
from opgraph.infer.knowledge import Knowledge
from opgraph.infer.primitive import Primitive, defines
from opgraph.ir import Body, Node, Program, Tensor
from opgraph.passes.prune import prune


def inline_expansions(program: Program, keep: Callable[[type[Primitive]], bool]) -> Program:
    """Inline every expansion, except of operators to `keep` and those that must wait for concrete shapes."""
    if all(not defines(kind, "expand") or keep(kind) for kind in {type(node.op) for node in program.nodes}):
        return program
    knowledge = Knowledge.of(program)
    replaced: dict[Tensor, Tensor] = {}
    nodes: list[Node] = []
    pending = list(reversed(program.nodes))

    def current(tensor: Tensor) -> Tensor:
        while tensor in replaced:
            tensor = replaced[tensor]
        return tensor

    while pending:
        node = pending.pop()
        body = node.body or _expand(node, knowledge) if defines(node.op, "expand") and not keep(type(node.op)) else None
        if body is None:
            nodes.append(attrs.evolve(node, inputs=tuple(tensor and current(tensor) for tensor in node.inputs)))
        else:
            replaced.update(zip(node.outputs, body.outputs))
            pending.extend(reversed(body.nodes))
    inlined = attrs.evolve(
        program,
        nodes=tuple(nodes),
        outputs={name: current(tensor) for name, tensor in program.outputs.items()},
        requirements=tuple(knowledge.requirements),
        assumptions=tuple(knowledge.assumptions),
        unknowns=knowledge.unknowns,
    )
    return prune(inlined)


def _expand(node: Node, knowledge: Knowledge) -> Body | None:
    """The expansion of an operator that also has a shape rule, if the two provably give the same types."""
    if not node.is_settled:
        return None
    mark = knowledge.mark()
    try:
        body = build_expansion(knowledge, node.op, node.inputs, node.name)
    except (InferenceError, UnsupportedError):  # the run tries again, with concrete shapes, and reports it
        body = None
    if body and len(body.outputs) >= len(node.outputs):
        for said, made in zip(node.outputs, body.outputs):
            a, b = said.type.shape, made.type.shape
            if said.type.dtype != made.type.dtype or a is None or b is None or len(a) != len(b):
                break
            if not all(knowledge.facts.proves(x == y) for x, y in zip(a, b)):
                break
        else:
            return body
    knowledge.rewind(mark)
    return None
