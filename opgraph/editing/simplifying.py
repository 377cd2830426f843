"""`og.simplify`: the passes that need only public operators, and that keep the results of every run."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import attrs

from opgraph import dims, ops
from opgraph.builder import Graph, Value
from opgraph.dtypes import HALVES
from opgraph.editing.rebuilding import program_of, rebuilt
from opgraph.errors import GraphError
from opgraph.infer.engine import infer_node
from opgraph.infer.foreign import Foreign
from opgraph.infer.knowledge import Knowledge
from opgraph.ir import Node, Program, Tensor
from opgraph.passes import batch_norm
from opgraph.passes.fold import fold_constants
from opgraph.passes.moves import simplify_moves, transpose_of_flattened
from opgraph.passes.patterns import Matched
from opgraph.passes.prune import prune
from opgraph.passes.redundant import remove_redundant
from opgraph.passes.rewriting import Change, Rewriter, rule
from opgraph.passes.target import Target

# Folding these would make quantised weights four times as large, and hide them from runtimes that look for them.
_KEPT = (Foreign, ops.DequantizeLinear, ops.DequantizePacked)


def simplify(graph: Graph) -> Graph:
    """A new graph with the same inputs, requirements and results, and fewer nodes.

    It folds constants and arithmetic on shapes, and drops no-ops, duplicates and dead nodes. It makes only public
    operators, so the result can be saved.
    """
    if not program_of(graph, "simplify").outputs:
        raise GraphError("the graph has no outputs, so nothing of it would be left; name some with g.output(y=value)")
    graph = rebuilt(graph, prune(graph.draft.program()))
    while (program := _simplified(graph.draft.program())).nodes != tuple(graph.draft.nodes):
        graph = rebuilt(graph, program)  # inference may now find more
    return graph


class _Only(Target):
    """Lets the passes touch the nodes whose results are not among some tensors."""

    def __init__(self, excluded: set[Tensor], unsettled_too: bool = False) -> None:
        self._excluded, self._unsettled_too = excluded, unsettled_too

    def may_touch(self, node: Node) -> bool:
        is_ours = not isinstance(node.op, _KEPT) and node.outputs[0] not in self._excluded
        return is_ours and (node.is_settled or self._unsettled_too)


def _simplified(program: Program) -> Program:
    """One round: first what holds whatever the sizes, and then what rests on formulas that no run can break."""
    graph = Rewriter(program, _Only(set(), unsettled_too=True))
    graph.is_exact = False
    graph.walk(lambda node: _taken_branch(graph, node), [ops.If])
    remove_redundant(graph)
    fold_constants(graph)
    if tuple(graph.nodes) != program.nodes:
        return prune(graph.program())

    doubtful, knowledge = _doubtful(program)
    graph = Rewriter(program, _Only(doubtful))
    graph.is_exact, graph.knowledge = True, knowledge
    remove_redundant(graph)
    _share_sizes(graph)
    graph.apply(transpose_of_flattened, _batch_norm_after_conv)
    simplify_moves(graph)
    graph.apply(_constant_target)
    return graph.program()


def _doubtful(program: Program) -> tuple[set[Tensor], Knowledge]:
    """The tensors whose formulas rest on an assumption, and what is known of the sizes without any."""
    if not program.assumptions:
        return set(), Knowledge.of(program)
    stated = tuple(entry for entry in program.requirements if entry.node is None)
    knowledge, doubtful = Knowledge.of(attrs.evolve(program, requirements=stated, assumptions=())), set[Tensor]()
    for node in program.nodes:
        if doubtful.isdisjoint(node.inputs):
            mark = knowledge.mark()
            infer_node(knowledge, node.op, node.inputs, node.name, len(node.outputs))
            if not knowledge.assumptions:
                continue
            knowledge.rewind(mark)
        doubtful.update(node.outputs)
    return doubtful, knowledge


def _taken_branch(graph: Rewriter, node: Node) -> Change:
    """The nodes of the branch that an If with a constant condition takes."""
    if (condition := graph.number(node.inputs[0])) is None:
        return None
    branch = prune((node.op.then_branch if condition else node.op.else_branch).draft.program())
    outer: dict[Any, Any] = dict(zip(branch.inputs, node.inputs[1:]))
    nodes = []
    for inner in branch.nodes:
        inputs, name = [outer.get(x, x) for x in inner.inputs], f"{node.name}/{inner.name}"
        nodes.append(infer_node(graph.knowledge, inner.op, inputs, name, len(inner.outputs), inner.origin))
        outer.update(zip(inner.outputs, nodes[-1].outputs))
    return nodes, [outer.get(y, y) for y in branch.outputs.values()][: len(node.outputs)]


def _share_sizes(graph: Rewriter) -> None:
    """Compute each vector of sizes once, however it is spelled."""
    first: dict[Hashable, Tensor] = {}

    def visit(node: Node) -> Change:
        [y, *others] = node.outputs
        if others or not y.is_known or y.elements is None:
            return None
        key = (y.type, repr(y.elements.tolist()))
        if first.get(key) in graph.producers:
            return (), [first[key]]
        first[key] = y
        return None

    graph.walk(visit)


@rule(lambda x, target, reshape=ops.Reshape: reshape(x, target))
def _constant_target(graph: Rewriter, x: Value, target: Value, reshape: Matched, y: Value) -> Any:
    """A computed target becomes a constant if its 0s can copy the symbolic sizes, and a -1 can stand for one more."""
    if graph.constant(target) is not None or any(dims.same(size, 0) for size in y.shape):
        return None
    copied = [axis < len(x.shape) and dims.same(size, x.shape[axis]) for axis, size in enumerate(y.shape)]
    sizes = [size if isinstance(size, int) else 0 if copies else -1 for size, copies in zip(y.shape, copied)]
    others = dims.product(size for size, entry in zip(y.shape, sizes) if entry != -1)
    is_clear = -1 not in sizes or (sizes.count(-1) == 1 and graph.proves(others >= 1))
    return ops.Reshape()(x, graph.sizes(sizes)) if is_clear else None


# For half floats, that rule computes in float32, which takes more nodes than it saves.
_batch_norm_after_conv = attrs.evolve(
    batch_norm.after_conv,
    replacement=lambda graph, x, w, bias, conv, norm: (
        None if x.dtype in HALVES else batch_norm.after_conv.replacement(graph, x, w, bias, conv, norm)
    ),
)
