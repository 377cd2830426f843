"""What the passes share: one walk over the nodes, in which a rule may replace each.

A run that breaks an assumption has other sizes than the formulas say, and other values where those come from sizes.
So a rule may rest on dtypes, ranks and `constant`; on sizes only if the program `is_exact`, or through `width`.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from opgraph import dims, ops
from opgraph.backends.device import HostArray
from opgraph.dims import Facts, Size, Truth
from opgraph.infer import Primitive
from opgraph.infer.engine import infer_node
from opgraph.infer.knowledge import Knowledge
from opgraph.ir import Node, Program, Shape, Tensor, TensorType
from opgraph.ops.elementwise import Binary, Unary
from opgraph.ops.tuned import Linear
from opgraph.passes.prune import prune

MayTouch: TypeAlias = Callable[[Node], bool]

VIEWS = (ops.Flatten, ops.Reshape, ops.Squeeze, ops.Unsqueeze)


@attrs.frozen
class Same:
    """A rule's answer when these tensors hold what the node's outputs would."""

    tensors: Sequence[Tensor]


# Or a rule gives nodes that make the very same output tensors; or None, to leave the node as it is.
Answer: TypeAlias = Same | Sequence[Node] | None
Rule: TypeAlias = Callable[["Rewriter", Node], Answer]


def rewrite(program: Program, may_touch: MayTouch, rule: Rule) -> Program:
    """Offer each node to the rule, which sees the nodes before it as they have been rewritten."""
    with np.errstate(all="ignore"):  # arithmetic on weights is as silent as it is in a run
        return Rewriter(program, may_touch).run(rule)


class Rewriter:
    def __init__(self, program: Program, may_touch: MayTouch) -> None:
        self.program, self._may_touch = program, may_touch
        self._nodes: list[Node] = []
        self._producers: dict[Tensor | None, Node] = {}
        self._widths: dict[Tensor | None, int] = {}
        self._readers = Counter([tensor for node in program.nodes for tensor in node.inputs])
        self._readers.update(program.outputs.values())

    def run(self, rule: Rule) -> Program:
        aliases: dict[Any, Tensor] = {}
        changed = False
        for node in self.program.nodes:
            if aliases and not aliases.keys().isdisjoint(node.inputs):
                node = attrs.evolve(node, inputs=tuple(aliases.get(tensor, tensor) for tensor in node.inputs))
            answer = rule(self, node) if self._may_touch(node) else None
            if isinstance(answer, Same):
                for old, new in zip(node.outputs, answer.tensors, strict=True):
                    aliases[old] = new
                    self._readers[new] += self._readers.pop(old, 0)
            elif answer is None or not all(map(self._may_touch, answer)):
                self._add(node)
                continue
            else:
                for made in answer:
                    self._readers.update(made.inputs)
                    self._add(made)
            self._release(node)
            changed = True
        if not changed:
            return self.program
        outputs = {name: aliases.get(tensor, tensor) for name, tensor in self.program.outputs.items()}
        return prune(attrs.evolve(self.program, nodes=tuple(self._nodes), outputs=outputs))

    @functools.cached_property
    def is_exact(self) -> bool:
        """Whether the formulas hold in every run: nothing is assumed, and the feeds' shapes bind every symbol."""
        sizes = [size for tensor in self.program.inputs for size in tensor.type.shape or ()]
        return not self.program.assumptions and dims.symbols_of(*sizes) <= set(map(str, sizes))

    def producer(self, tensor: Tensor | None, *kinds: type[Primitive], readers: int | None = None) -> Node | None:
        """The node that makes a tensor, if it is of one of these kinds, and the tensor is read just so many times."""
        node = self._producers.get(tensor)
        if node is None or type(node.op) not in kinds or len(node.outputs) > 1 or not self._may_touch(node):
            return None
        return node if readers in (None, self._readers[tensor]) else None

    def constant(self, tensor: Tensor | None) -> HostArray | None:
        """The data of a tensor that no node makes."""
        return None if tensor is None or tensor in self._producers else tensor.data

    def scalar(self, tensor: Tensor | None) -> float | None:
        """The only element of a constant."""
        data = self.constant(tensor)
        return float(data.item()) if data is not None and data.size == 1 else None

    def width(self, tensor: Tensor) -> int | None:
        """The size of the last axis, if it is the same in every run."""
        last = shape_of(tensor)[-1] if tensor.type.shape else None
        if isinstance(last, int) and (self.is_exact or tensor not in self._producers):
            return last
        return self._widths.get(tensor)

    def proves(self, truth: Truth) -> bool:
        """Whether it holds in every run that keeps the assumptions."""
        return truth if isinstance(truth, bool) else self._facts.proves(truth)

    def same_shape(self, a: Sequence[Size], b: Sequence[Size]) -> bool:
        return len(a) == len(b) and all(dims.same(x, y) or self.proves(x == y) for x, y in zip(a, b))

    @functools.cached_property
    def _facts(self) -> Facts:
        return Knowledge.of(self.program).facts

    def _add(self, node: Node) -> None:
        self._nodes.append(node)
        for tensor in node.outputs:
            self._producers[tensor] = node
        if not self.is_exact and (width := self._width_made_by(node)):
            self._widths[node.outputs[0]] = width

    def _width_made_by(self, node: Node) -> int | None:
        """Weights fix a width, and it survives broadcasting unless it is 1."""
        inputs, op = inputs_of(node), node.op
        if isinstance(op, Unary | Binary | ops.LayerNormalization | ops.RMSNormalization):
            return next((width for width in map(self.width, inputs) if width and width > 1), None)
        if type(op) is ops.Gather and (table := self.constant(inputs[0])) is not None:
            return table.shape[-1] if op.axis % table.ndim < table.ndim - 1 else None
        if isinstance(op, ops.MatMul | ops.Gemm | Linear) and rank_of(inputs[1]) == 2:
            last = shape_of(node.outputs[0])[-1:]
            if last and isinstance(last[0], int) and last[0] > 1 and self.constant(inputs[1]) is not None:
                return last[0]
        return None

    def _release(self, node: Node) -> None:
        """A node that is gone reads nothing, nor do those that only it needed."""
        gone = [node]
        while gone:
            for tensor in gone.pop().inputs:
                self._readers[tensor] -= 1
                source = self._producers.get(tensor)
                if source and not any(self._readers[output] for output in source.outputs):
                    gone.append(source)


class Steps:
    """The nodes that replace one, where inference is to type the tensors between them. They must require nothing."""

    def __init__(self, replaced: Node) -> None:
        self._replaced = replaced
        self._nodes: list[Node] = []

    def add(self, op: Primitive, *inputs: Tensor | None) -> Tensor:
        self._nodes.append(infer_node(Knowledge(), op, inputs, self._replaced.name, origin=self._replaced.origin))
        return self._nodes[-1].outputs[0]

    def finish(self, op: Primitive, *inputs: Tensor | None) -> list[Node]:
        """All the nodes, of which this last one makes the replaced node's output."""
        return [*self._nodes, new_node(self._replaced, op, inputs, self._replaced.outputs[0])]


def inputs_of(node: Node) -> list[Tensor]:
    """The inputs that were not left out."""
    return [tensor for tensor in node.inputs if tensor is not None]


def either_way(node: Node) -> Iterator[tuple[Tensor, Tensor]]:
    """The two operands of a commutative operator, in both orders."""
    a, b = inputs_of(node)
    yield from ((a, b), (b, a))


def shape_of(tensor: Tensor) -> Shape:
    """Around a settled node, every rank is known."""
    return tensor.type.shape or ()


def rank_of(tensor: Tensor) -> int:
    return len(shape_of(tensor))


def new_constant(name: str, data: Any, dtype: Any = None) -> Tensor:
    array = np.asarray(data, dtype, order="C").view()
    array.flags.writeable = False
    return Tensor.constant(name, array)


def new_node(beside: Node, op: Primitive, inputs: Sequence[Tensor | None], output: Tensor) -> Node:
    """A node that takes its name and origin from one that it helps to replace."""
    left_out = [None] * (len(op.signature.inputs) - len(inputs)) if not op.signature.inputs[-1].variadic else []
    return Node(beside.name, op, (*inputs, *left_out), (output,), beside.origin)


def like(tensor: Tensor, shape: Sequence[Size]) -> Tensor:
    """A new tensor of the same name and dtype."""
    return Tensor(tensor.name, TensorType(tensor.type.dtype, tuple(shape)))


def permutation(transpose: Node) -> tuple[int, ...]:
    perm = transpose.op.perm
    return tuple(reversed(range(rank_of(transpose.outputs[0]))) if perm is None else perm)


def permuted(items: Sequence[Any], perm: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[axis] for axis in perm)


def reduced_axes(graph: Rewriter, reduction: Node) -> list[int] | None:
    """Sorted, and counted from the front. None if they are not constant."""
    x, *rest = inputs_of(reduction)
    given = graph.constant(rest[0]) if rest else np.empty(0, int)
    if given is None:
        return None
    return sorted(axis % rank_of(x) for axis in reduction.op.chosen_axes(given.ravel().tolist(), rank_of(x)))
