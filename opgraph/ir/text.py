"""A program as text for people."""

from __future__ import annotations

from opgraph.errors import printable
from opgraph.ir.program import Node, Program, Tensor, computed_by

_MAX_INLINE_ELEMENTS = 8


def format_program(program: Program) -> str:
    computed = computed_by(program.nodes).union(program.inputs)

    def operand(tensor: Tensor | None) -> str:
        if tensor is None:
            return "_"
        if tensor in computed or tensor.data is None:
            return tensor.name
        return str(tensor.data.tolist()) if tensor.data.size <= _MAX_INLINE_ELEMENTS else f"<{tensor}>"

    def line(node: Node) -> str:
        inputs = list(node.inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        call = ", ".join([*map(operand, inputs), *node.op.format_attributes()])
        return f"{', '.join(map(repr, node.outputs))} = {node.op.op_name}({call})"

    lines = [
        *map(line, program.nodes),
        *(f"unknown {u.symbol}, from node {u.node!r}: {u.why}" for u in program.unknowns.values()),
        *(f"require {requirement}" for requirement in program.requirements),
        *(f"assume {assumption}" for assumption in program.assumptions),
        "return " + ", ".join(f"{name}={operand(tensor)}" for name, tensor in program.outputs.items()),
    ]
    return printable("\n    ".join([f"graph({', '.join(map(repr, program.inputs))}):", *lines]).rstrip())
