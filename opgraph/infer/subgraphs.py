"""Inference inside a subgraph, and what of it holds outside."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from opgraph import dims
from opgraph.dims import Condition, Expr, Size, Truth
from opgraph.dims.condition import map_sizes
from opgraph.dims.expr import substitute
from opgraph.errors import InferenceError, UndecidedError
from opgraph.infer.context import Context
from opgraph.infer.engine import infer_node
from opgraph.infer.knowledge import Knowledge
from opgraph.ir import Body, Element, Node, Program, Ratio, Requirement, Tensor, TensorType
from opgraph.ir.elements import as_elements


def replay(knowledge: Knowledge, program: Program, inputs: Sequence[Tensor]) -> Body:
    """The program's nodes, inferred again on other inputs than it declared."""
    real = _real_sizes(program.inputs, inputs)
    stated = [need for need in program.requirements if need.node is None and need.condition.symbols <= real.keys()]
    _restate(knowledge, stated, real)
    now = dict(zip(program.inputs, inputs))
    nodes = []
    for node in program.nodes:
        operands = [tensor and now.get(tensor, tensor) for tensor in node.inputs]
        nodes.append(infer_node(knowledge, node.op, operands, node.name, len(node.outputs), node.origin))
        now.update(zip(node.outputs, nodes[-1].outputs))
        if node.unknowns:
            real = _real_sizes(node.outputs, nodes[-1].outputs) | real
    if late := [need for need in program.requirements if not need.condition.symbols.isdisjoint(program.unknowns)]:
        # No rule gives what an importer required. Like all that nodes need, it goes only for the declared types.
        is_as_declared = not program.assumptions and _are_instances(knowledge, program.inputs, inputs, real)
        late = [need for need in late if need.condition.symbols <= real.keys()]
        _restate(knowledge, [need for need in late if need.node is None or is_as_declared], real)
    return Body(tuple(nodes), tuple(now.get(tensor, tensor) for tensor in program.outputs.values()))


def _real_sizes(declared: Sequence[Tensor], given: Sequence[Tensor]) -> dict[str, Size]:
    """What stands in the given tensors where the declared ones have a symbol alone."""
    return {
        formal.atom.key: size
        for x, y in zip(declared, given)
        if len(x.type.shape or ()) == len(y.type.shape or ())
        for formal, size in zip(x.type.shape or (), y.type.shape or ())
        if isinstance(formal, Expr) and formal.atom and formal.atom.kind == "symbol"
    }


def _are_instances(
    knowledge: Knowledge, declared: Sequence[Tensor], given: Sequence[Tensor], real: Mapping[str, Size]
) -> bool:
    """Whether the given tensors are proved to be of the declared types."""
    shapes = [(x.type.shape, y.type.shape) for x, y in zip(declared, given) if x.type.shape is not None]
    return all(
        sizes is not None
        and len(formals) == len(sizes)
        and dims.symbols_of(*formals) <= real.keys()
        and all(knowledge.facts.proves(substitute(formal, real) == size) for formal, size in zip(formals, sizes))
        for formals, sizes in shapes
    )


def _restate(knowledge: Knowledge, requirements: Iterable[Requirement], real: Mapping[str, Size]) -> None:
    """What was required of the declared sizes goes for the real ones."""
    for need in requirements:
        restated = map_sizes(need.condition, lambda size: substitute(size, real))
        if not knowledge.require(restated, need.why, need.node):
            raise InferenceError(f"its graph requires {need}, which cannot hold")


class Scope:
    """Code that runs only where `given` holds, if at all. What it learns stays inside, unless it is exported."""

    def __init__(self, ctx: Context, given: Truth = True) -> None:
        self._outer, self._given = ctx, given
        self.inner = Context(ctx.knowledge.branch(), ctx.node, None)
        self.inner.require(given)
        self._outer_unknowns = frozenset(ctx.knowledge.unknowns)
        self._inherited = frozenset(self.inner.knowledge.requirements)
        self._exported: dict[Size, Size] = {}
        self._is_trusted = True
        self._nodes: Sequence[Node] = ()
        self.results: Sequence[Tensor] = ()
        self.refusal = ""  # why the code cannot run on these types, if it cannot

    def run(self, program: Program, inputs: Sequence[Tensor]) -> None:
        try:
            body = replay(self.inner.knowledge, program, inputs)
            self._nodes, self.results = body.nodes, body.outputs
        except InferenceError as error:
            if error.__cause__:  # a rule could not answer, which does not show that a run would fail
                raise UndecidedError(str(error)) from error.__cause__
            self.refusal = str(error).split("\n  at ")[0]
        # The graph outside cannot check an assumption about a size that it never sees.
        self._is_trusted = not any(self._is_local(entry.condition) for entry in self.inner.knowledge.assumptions)

    def holds_outside(self, formula: Element) -> bool:
        """Whether a size or an element means the same in the graph outside."""
        return self._is_trusted and not self._is_local(formula)

    def export_assumptions(self) -> None:
        for entry in self.inner.knowledge.assumptions:
            if self._is_trusted and not self._outer.assume(dims.negate(self._given) | entry.condition, entry.why):
                self._is_trusted = False

    def requirements(self) -> list[tuple[Condition, str]]:
        """What the code needs of the sizes outside when it runs, and why."""
        return [(entry.condition, entry.why) for entry in self._needed() if self.holds_outside(entry.condition)]

    def may_need_more(self) -> bool:
        """Whether real sizes that meet `requirements` may still be refused. A subgraph keeps some to itself."""
        return any(not self.holds_outside(entry.condition) for entry in self._needed()) or any(
            not node.is_settled or hasattr(node.op, "captured") for node in self._nodes
        )

    def export_size(self, size: Size, may_be_zero: bool = False) -> Size:
        """The size itself, or else a fresh one of the graph outside."""
        why = "it depends on data in a subgraph"
        if self.holds_outside(size):
            return size
        if not self._is_trusted:
            return self._outer.fresh_size(why=why)
        if size not in self._exported:
            low, high = self.inner.knowledge.facts.bounds(size)
            low = 0 if may_be_zero else int(max(low, 0))
            self._exported[size] = self._outer.fresh_size(low, int(high) if high < 2**63 else None, why)
        return self._exported[size]

    def export(self, tensor: Tensor) -> Tensor:
        """A result of code that is sure to run, with its values."""
        shape = tensor.type.shape
        result = Tensor("", TensorType(tensor.type.dtype, shape and tuple(map(self.export_size, shape))))
        if not self._is_trusted:
            return result
        result.data, result.is_known = tensor.data, tensor.is_known
        if tensor.elements is not None:
            items = [item if self.holds_outside(item) else None for item in tensor.elements.flat]
            result.elements = as_elements(items, tensor.elements.shape)
            result.is_known = all(item is not None for item in items)
        return result

    def _needed(self) -> list[Requirement]:
        return [entry for entry in self.inner.knowledge.requirements if entry not in self._inherited]

    def _is_local(self, formula: Element) -> bool:
        formula = formula.numerator if isinstance(formula, Ratio) else formula
        return isinstance(formula, Expr | Condition) and any(
            name in self.inner.knowledge.unknowns and name not in self._outer_unknowns for name in formula.symbols
        )
