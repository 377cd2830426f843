"""`og.cost`: the arithmetic and the memory that a graph needs as it is written, as formulas of its sizes."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence

import attrs

from opgraph import dims, ops
from opgraph.builder import Graph
from opgraph.dims import Expr, Facts, Size
from opgraph.editing.flops import Uncountable, elements, flops_of
from opgraph.editing.rebuilding import program_of
from opgraph.errors import UnsupportedError
from opgraph.ir import Node, Program, Tensor
from opgraph.ir.program import computed_by
from opgraph.passes.inline import inline_expansions
from opgraph.passes.moves import VIEWS
from opgraph.passes.prune import prune

_MOST_TERMS = 128  # of a sum or a maximum; every node adds to these, so longer ones would take quadratic time


@attrs.frozen
class NodeCost:
    """One node's share."""

    name: str
    op_name: str
    flops: Size
    weight_bytes: int  # of the constants that it is the first to read
    peak_bytes: Size  # of the inputs, results and values in between that are held while it runs


@attrs.frozen
class Cost:
    """What one run takes. Each figure is an int, or a formula of the graph's sizes."""

    flops: Size  # a multiply-add is 2
    weight_bytes: int
    peak_bytes: Size  # the most that is held at once, besides the weights
    nodes: tuple[NodeCost, ...] = attrs.field(repr=False)  # those that the outputs need, in order
    uncounted: tuple[str, ...] = ()  # the nodes whose work or size is not known. With any, the figures are lower bounds


def cost(graph: Graph) -> Cost:
    """The floating-point operations, the bytes of weights and the peak bytes of a run, in all and by node."""
    program, facts = program_of(graph, "cost"), graph.draft.knowledge.facts
    if program.outputs:
        program = prune(program)
    counted: set[Tensor] = set()
    read = {*program.outputs.values(), *(x for node in program.nodes for x in node.inputs)}
    made, rows, uncounted = computed_by(program.nodes).union(program.inputs), [], []

    def new_weights(tensors: Iterable[Tensor | None]) -> int:
        constants = {x for x in tensors if x is not None and x not in made} - counted
        counted.update(constants)
        return sum(x.data.nbytes for x in constants if x.data is not None)

    for node, held in zip(program.nodes, _held_bytes(program)):
        try:
            flops = sum(map(flops_of, _spelled_out(node, program, read)))
        except Uncountable:
            flops = 0
            uncounted.append(node.name)
        weights = new_weights(_operands(node, made))
        rows.append(NodeCost(node.name, node.op.op_name, facts.simplify(flops), weights, facts.simplify(held)))
    weight_bytes = sum(row.weight_bytes for row in rows) + new_weights(program.outputs.values())
    peak = _largest(facts, [_total(map(_bytes, program.inputs)), *(row.peak_bytes for row in rows)])
    return Cost(_total(row.flops for row in rows), weight_bytes, peak, tuple(rows), tuple(uncounted))


def _spelled_out(node: Node, program: Program, read: Container[Tensor | None]) -> Sequence[Node]:
    """One of onnxruntime's operators costs what its expansion does, for the outputs that are read."""
    if not _is_borrowed(type(node.op)):
        return [node]
    outputs = {y.name: y for y in node.outputs if y in read or y is node.outputs[0]}
    alone = attrs.evolve(program, nodes=(node,), outputs=outputs)
    return inline_expansions(alone, keep=lambda kind: not _is_borrowed(kind)).nodes


def _is_borrowed(kind: type) -> bool:
    return kind.__module__.startswith(ops.microsoft.__name__)


def _operands(node: Node, made: set[Tensor]) -> Iterator[Tensor | None]:
    """A node's inputs, and the constants of its subgraphs."""
    yield from node.inputs
    for body in (value for value in vars(node.op).values() if isinstance(value, Graph)):
        made.update(body.draft.inputs, computed_by(body.draft.nodes))
        for inner in body.draft.nodes:
            yield from _operands(inner, made)


def _bytes(tensor: Tensor) -> Size:
    return 0 if tensor.type.shape is None else elements(tensor) * tensor.type.dtype.itemsize


def _held_bytes(program: Program) -> Iterator[Size]:
    """For each node, the bytes held while it runs. A value lasts until its last reader, and a view takes nothing."""
    owners: dict[Tensor | None, Tensor | None] = {}  # of each value's memory
    last_reader: dict[Tensor | None, Node | None] = {}
    for node in program.nodes:
        last_reader.update((owners.get(x), node) for x in node.inputs)
        for y in node.outputs:
            owners[y] = owners.get(node.inputs[0]) if type(node.op) in VIEWS else y
            last_reader[owners[y]] = node
    last_reader.update((owners.get(y), None) for y in program.outputs.values())
    held = _total(map(_bytes, program.inputs))  # the caller holds these throughout
    for node in program.nodes:
        held = _total([held, *(_bytes(y) for y in node.outputs if owners[y] is y)])
        yield held
        used = {owners.get(x) for x in (*node.inputs, *node.outputs)}
        held -= sum(_bytes(x) for x in used if x is not None and last_reader[x] is node)


def _total(sizes: Iterable[Size]) -> Size:
    total: Size = 0
    for size in sizes:
        total += size
        _check_terms(len(total.terms) if isinstance(total, Expr) else 0)
    return total


def _largest(facts: Facts, sizes: Sequence[Size]) -> Size:
    """The maximum, without the formulas that another is plainly never below."""
    kept: list[Size] = []
    for size in sorted(dict.fromkeys(sizes), key=_magnitude, reverse=True):
        if not any(facts.bounds(other - size)[0] >= 0 for other in kept):
            kept.append(size)
            _check_terms(len(kept))
    return dims.maximum(*kept)


def _magnitude(size: Size) -> int:
    """About the value at large sizes, by which a formula sorts above those that it is never below."""
    return size.constant + sum(k << 10 * len(atoms) for atoms, k in size.terms) if isinstance(size, Expr) else size


def _check_terms(count: int) -> None:
    if count > _MOST_TERMS:
        raise UnsupportedError(f"the cost's formula would have more than {_MOST_TERMS} terms; fix some of the sizes")
