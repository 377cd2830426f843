"""Rules, and the rewriter that applies them to a program.

A run that breaks an assumption has other sizes than the formulas say, and other values where those come from sizes.
So a rule may rest on dtypes, ranks and constants, but on sizes only if the program `is_exact`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from opgraph import dims
from opgraph.builder import Value
from opgraph.dims import Size, Truth
from opgraph.dtypes import INT64
from opgraph.infer.engine import infer_node
from opgraph.infer.knowledge import Knowledge
from opgraph.ir import Node, Program, Tensor, TensorType
from opgraph.ir.elements import as_elements
from opgraph.passes.patterns import Pattern, Sketch, Wiring, graph_over, nodes_of, traced
from opgraph.passes.prune import checked_symbols
from opgraph.passes.target import Target

# New nodes, and the tensors that stand for a node's outputs from now on. None leaves the node as it is.
Change: TypeAlias = tuple[Sequence[Node], Sequence[Tensor]] | None


@attrs.frozen
class Rule:
    """A pattern, and a function that builds its replacement or returns None to decline the match.

    That function takes any of the pattern's parameters by name, and also `graph`, the rewriter, and `y`, the value
    to replace. Its result must have the type of `y`, and its nodes must require nothing new of the sizes.
    """

    pattern: Callable[[], Pattern]
    replacement: Callable[..., Value | None]

    @functools.cached_property
    def takes(self) -> list[str]:
        return list(inspect.signature(self.replacement).parameters)


def rule(pattern: Callable[..., Any], **options: Any) -> Callable[[Callable[..., Any]], Rule]:
    """Decorate the function that replaces a pattern. The options are those of `Pattern`."""
    return functools.partial(Rule, functools.partial(traced, pattern, **options))


def shaped(value: Value, shape: Sequence[Size]) -> Value:
    """State the shape of a new value inside a replacement, which saves inferring it."""
    value.tensor.type = TensorType(value.dtype, tuple(shape))
    return value


class Rewriter(Wiring):
    """A program that passes change one after another. A node goes as soon as nothing reads it."""

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target.may_touch)
        self.target, self.source = target, program
        self.nodes, self.outputs = list(program.nodes), dict(program.outputs)
        self.kinds = {type(node.op) for node in self.nodes}  # of all nodes that it has had, to skip rules quickly
        self.held_back: set[Tensor] = set()  # dequantised weights that are not to be folded yet
        self.sketch = graph_over(Sketch())  # where rules build their replacements
        self.sketch.is_in_rule = True
        checked = checked_symbols(program)
        self.readers.update(node.outputs[0] for node in self.nodes if not checked.isdisjoint(node.unknowns))
        sizes = [size for tensor in program.inputs for size in tensor.type.shape or ()]
        # The formulas hold in every run if nothing is assumed, and the feeds' shapes give every symbol.
        self.is_exact = not program.assumptions and dims.symbols_of(*sizes) <= set(map(str, sizes))

    def program(self) -> Program:
        return attrs.evolve(self.source, nodes=tuple(self.nodes), outputs=dict(self.outputs))

    @functools.cached_property
    def knowledge(self) -> Knowledge:
        return Knowledge.of(self.source)

    def is_weight(self, x: Value) -> bool:
        """Whether a value is a constant, or would be if it were not held back from folding."""
        node = self.producers.get(x.tensor) if x.tensor in self.held_back else None
        sources = node.inputs if node else [x.tensor]
        return all(source is None or self.constant(source) is not None for source in sources)

    def proves(self, truth: Truth) -> bool:
        """Whether a condition holds in every run that keeps the assumptions."""
        return truth if isinstance(truth, bool) else self.knowledge.facts.proves(truth)

    def same_shape(self, a: Sequence[Size], b: Sequence[Size]) -> bool:
        return len(a) == len(b) and all(dims.same(x, y) or self.proves(x == y) for x, y in zip(a, b))

    def sizes(self, shape: Sequence[Size]) -> Value | None:
        """A shape as an operand that needs no node. None if it is symbolic, and the target cannot evaluate it."""
        if not (symbols := dims.symbols_of(*shape)):
            return self.sketch.constant(np.array(shape, INT64))
        if not self.target.is_executor or not self.is_exact or not symbols.isdisjoint(self.source.unknowns):
            return None
        type = TensorType(INT64, (len(shape),))
        return Value(self.sketch, Tensor("shape", type, elements=as_elements(shape), is_known=True))

    def find(self, pattern: Callable[..., Any], value: Value) -> dict[str, Any] | None:
        """What the parameters of a pattern stand for, if it computes the value. Others may read its nodes too."""
        sought = traced(pattern, shared=True)
        bound = next(sought.matches(self, value.tensor), None)
        return bound and sought.arguments(self, bound, self.sketch)

    def apply(self, *rules: Rule) -> None:
        """At each node, apply the first rule that matches and makes only nodes that the target can run."""
        by_kind: dict[type, list[tuple[Pattern, Rule]]] = {}
        for each in rules:
            pattern = each.pattern()
            for kind in pattern.ends_in:
                by_kind.setdefault(kind, []).append((pattern, each))

        def first_change(node: Node) -> Change:
            before = [type(source.op) for source in map(self.producers.get, node.inputs) if source]
            for pattern, each in by_kind[type(node.op)]:
                may_match = pattern.follows is None or not pattern.follows.isdisjoint(before)
                if may_match and (change := self._try(pattern, each, node)):
                    return change
            return None

        if not self.kinds.isdisjoint(by_kind):
            self.walk(first_change, by_kind, again=True)

    def walk(self, visit: Callable[[Node], Change], kinds: Container[type] | None = None, again: bool = False) -> None:
        """Offer `visit` each node of these classes that may be touched, in order; with `again`, the new ones too."""
        aliases: dict[Any, Tensor] = {}
        pending, kept = self.nodes[::-1], []
        with np.errstate(all="ignore"):  # arithmetic on weights is as silent as it is in a run
            while pending:
                node = pending.pop()
                if aliases and not aliases.keys().isdisjoint(node.inputs):
                    node = attrs.evolve(node, inputs=tuple([aliases.get(x, x) for x in node.inputs]))
                    self.producers.update(dict.fromkeys(node.outputs, node))
                is_offered = (kinds is None or type(node.op) in kinds) and self.may_touch(node)
                if not is_offered or (change := visit(node)) is None:
                    kept.append(node)
                    continue
                made, results = change
                self._replace(node, made, results)
                aliases.update([(old, new) for old, new in zip(node.outputs, results) if old is not new])
                if again:
                    pending += reversed(made)
                else:
                    kept += made
        self.nodes = [node for node in kept if node.outputs[0] in self.producers]
        self.outputs = {name: aliases.get(tensor, tensor) for name, tensor in self.outputs.items()}

    def _try(self, pattern: Pattern, applied: Rule, node: Node) -> Change:
        for bound in pattern.matches(self, y := node.outputs[0]):
            self.sketch.draft.nodes.clear()
            given = pattern.arguments(self, bound, self.sketch)
            given["graph"], given["y"] = self, Value(self.sketch, y)
            result = applied.replacement(*[given[name] for name in applied.takes])
            if result is not None and (made := self._finished(result.tensor, y, nodes_of(bound))) is not None:
                return made, [y if made else result.tensor]
        return None

    def _finished(self, result: Tensor, y: Tensor, matched: Sequence[Node]) -> list[Node] | None:
        """The sketch's nodes, named and typed, with `y` for the result. None if the target cannot run them."""
        made = []
        for sketched in self.sketch.draft.nodes:
            op, [output] = sketched.op, sketched.outputs
            model = next((node for node in matched if type(node.op) is type(op)), matched[0])
            left_out = [None] * (len(op.signature.inputs) - len(sketched.inputs) - op.signature.inputs[-1].variadic)
            inputs = (*sketched.inputs, *left_out)
            if output is not result:
                if output.type.shape is None:
                    [inferred] = infer_node(self.knowledge, op, inputs, model.name).outputs
                    for field in attrs.fields(Tensor):
                        setattr(output, field.name, getattr(inferred, field.name))
                output.name = y.name
            made.append(Node(model.name, op, inputs, (y if output is result else output,), model.origin))
        return made if all(map(self.target.may_make, made)) else None

    def _replace(self, node: Node, made: Sequence[Node], results: Sequence[Tensor]) -> None:
        """Update the wiring, and drop the nodes that only the replaced one needed."""
        for old, new in zip(node.outputs, results, strict=True):
            del self.producers[old]
            self.readers[new] += self.readers.pop(old, 0) if new is not old else 0
        for each in made:
            self.kinds.add(type(each.op))
            for tensor in each.inputs:
                self.readers[tensor] += 1
            for tensor in each.outputs:
                self.producers[tensor] = each
        gone = [node]
        while gone:
            for tensor in gone.pop().inputs:
                self.readers[tensor] -= 1
                source = None if self.readers[tensor] else self.producers.get(tensor)
                if source and not any(self.readers[output] for output in source.outputs):
                    gone.append(source)
                    for output in source.outputs:
                        del self.producers[output]
