"""Patterns, and the one matcher that finds them in a program.

A pattern is a function of values, written as a graph is: `lambda x: ops.Sigmoid()(x) * x`. A parameter stands for any
tensor, and for the same one wherever it is used. A default narrows what the parameter stands for:

    w=CONSTANT         a constant
    factor=NUMBER      a constant of one element, which the match gives as a float
    bias=OPTIONAL      any tensor, or an input that was left out
    x="float32[N, 3]"  a tensor of that dtype and rank, with those constant sizes
    swap=ops.Transpose a node of that class (or of a tuple of classes) with any attributes; call it on its inputs

Among the inputs of such a node, `...` is any one input, or as the last of them, all that remain.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from opgraph import dims, ops
from opgraph.backends.device import HostArray
from opgraph.builder import Graph, Value
from opgraph.builder.draft import Draft
from opgraph.dtypes import FLOAT32, FLOAT64, FLOATS
from opgraph.infer import Primitive
from opgraph.ir import Node, Program, Tensor, TensorType
from opgraph.ops.elementwise import Elementwise

CONSTANT, NUMBER, OPTIONAL = "a constant", "a number", "a tensor or nothing"

_COMMUTATIVE = {ops.Add, ops.Mul, ops.Sum, ops.Mean, ops.Max, ops.Min, ops.Equal, ops.And, ops.Or, ops.Xor}
_COMMUTATIVE |= {ops.BitwiseAnd, ops.BitwiseOr, ops.BitwiseXor}
_ROUGH = {FLOAT32: 1e-5, FLOAT64: 1e-14}  # how far a number may be off; a half float must be the nearest one
_MOST_COMMUTED = 4  # inputs of one node; any more match only in the order written

# What each tensor, node and node parameter of a pattern has matched so far.
Bindings: TypeAlias = dict[Any, Any]
# What is left to match, as a linked list: a tensor of the pattern, one of the program, its reader, and the other goals.
_Goals: TypeAlias = tuple[Any, Any, Node | None, "_Goals"] | None


class Sketch(Draft):
    """A draft that records nodes without inferring them. Each has one output, whose dtype is a guess."""

    def add_node(self, op: Any, inputs: Sequence[Any], name: Any = None, outputs: Any = None, origin: str = "") -> Node:
        dtype = op.to if type(op) is ops.Cast else next((x.type.dtype for x in inputs if type(x) is Tensor), FLOAT64)
        self.nodes.append(Node("", op, tuple(inputs), (Tensor("", TensorType(dtype, None)),)))
        return self.nodes[-1]

    def add_constant(self, data: HostArray, name: str | None = None) -> Tensor:
        array = np.asarray(data, order="C").view()  # weights are not copied
        array.flags.writeable = False
        return Tensor.constant(name or "constant", array)


def graph_over(draft: Draft) -> Graph:
    """A graph that adds its nodes to a given draft."""
    g = Graph()
    g.draft = draft
    return g


@attrs.frozen(eq=False)
class _AnyOf:
    """A parameter that stands for a node."""

    graph: Graph
    kinds: frozenset[type]

    def __call__(self, *inputs: Any) -> Value:
        values = [x if x is None or x is ... or isinstance(x, Value) else self.graph.constant(x) for x in inputs]
        node = Sketch.add_node(self.graph.draft, self, [x.tensor if isinstance(x, Value) else x for x in values])  # type: ignore[arg-type]
        return Value(self.graph, node.outputs[0])


def either(*choices: Value) -> Value:
    """In a pattern: the first of these that matches."""
    g = choices[0].graph
    return Value(g, Sketch.add_node(g.draft, either, [x.tensor for x in choices]).outputs[0])  # type: ignore[arg-type]


class Wiring:
    """Which node makes each tensor of a program, and how often each is read."""

    def __init__(self, program: Program, may_touch: Callable[[Node], bool]) -> None:
        self.may_touch = may_touch
        self.producers: dict[Tensor | None, Node] = {y: node for node in program.nodes for y in node.outputs}
        self.readers = Counter([tensor for node in program.nodes for tensor in node.inputs])
        self.readers.update(program.outputs.values())

    def constant(self, x: Tensor | Value | None) -> HostArray | None:
        """The data of a tensor that no node makes. A node's output may hold other data if an assumption is broken."""
        tensor = x.tensor if isinstance(x, Value) else x
        return None if tensor is None or tensor in self.producers else tensor.data

    def number(self, x: Tensor | Value | None) -> float | None:
        """The only element of a constant."""
        data = self.constant(x)
        return float(data.item()) if data is not None and data.size == 1 else None


class Pattern:
    """A traced pattern.

    A node inside a match must not be read from outside it, or it would be computed twice. `shared` allows that, for
    all nodes or for some classes that cost little. With `roughly`, a number also matches one that an exporter has
    written with too few digits.
    """

    def __init__(self, function: Any, shared: Any = (), roughly: bool = False, draft: Draft | None = None) -> None:
        self._shared, self._roughly, g = shared, roughly, graph_over(draft or Sketch())
        self.parameters: dict[str, Any] = {}  # each a tensor, or an `_AnyOf`
        self._wanted: dict[Any, object] = {}  # the default of each tensor
        for name, parameter in inspect.signature(function).parameters.items():
            default: Any = None if parameter.default is parameter.empty else parameter.default
            if isinstance(default, type | tuple):
                self.parameters[name] = _AnyOf(g, frozenset(default if isinstance(default, tuple) else [default]))
            else:
                is_typed = isinstance(default, str) and "[" in default
                self.parameters[name] = tensor = g.input(name, default if is_typed else FLOAT64).tensor
                self._wanted[tensor] = tensor.type if is_typed else default
        answer = function(*[Value(g, x) if isinstance(x, Tensor) else x for x in self.parameters.values()])
        answer = answer if isinstance(answer, tuple | list) else [answer]
        self.results: list[Any] = [getattr(y, "tensor", None) for y in answer] or [None]
        self.nodes: dict[Any, Node] = {y: node for node in g.draft.nodes for y in node.outputs if y.data is None}
        # For each tensor, the classes that its node can have, and some of which one must make an input of that node.
        self._kinds, follows = dict[Any, Any](), dict[Any, Any]()
        for y, node in self.nodes.items():
            if node.op is either:
                for table in (self._kinds, follows):
                    choices: list[Any] = [table.get(x) for x in node.inputs]
                    table[y] = frozenset().union(*choices) if all(choices) else None
            else:
                self._kinds[y] = node.op.kinds if type(node.op) is _AnyOf else frozenset([type(node.op)])
                follows[y] = min(filter(None, map(self._kinds.get, node.inputs)), key=len, default=None)
        self.ends_in, self.follows = self._kinds.get(self.results[0], ()), follows.get(self.results[0])

    def matches(self, wiring: Wiring, tensor: Tensor) -> Iterator[Bindings]:
        """Each way in which the pattern computes the tensor, as its first result."""
        for bound in self._match(wiring, (self.results[0], tensor, None, None), {}):
            if self._shared is True or self._is_closed(wiring, bound):
                yield bound

    def _is_closed(self, wiring: Wiring, bound: Bindings) -> bool:
        """Whether only the nodes of a match read what they compute on the way to its results."""
        nodes, results = nodes_of(bound), [bound[y] for y in self.results]
        inside = [tensor for node in nodes for tensor in node.inputs]
        private = (y for node in nodes if type(node.op) not in self._shared for y in node.outputs if y not in results)
        return all(wiring.readers[y] == inside.count(y) for y in private)

    def _match(self, wiring: Wiring, goals: _Goals, bound: Bindings) -> Iterator[Bindings]:
        """Each way to meet all goals. It extends `bound` in place until it comes to a choice."""
        while goals:
            want, tensor, reader, goals = goals
            if want in bound:
                if bound[want] is not tensor:
                    return
            elif (pattern := self.nodes.get(want)) is None:
                if not self._is_leaf(wiring, want, tensor, reader):
                    return
                if want in self._wanted:
                    bound[want] = tensor
            elif pattern.op is either:
                for choice in pattern.inputs:
                    if self._may_be(wiring, choice, tensor):
                        yield from self._match(wiring, (choice, tensor, reader, goals), {**bound, want: tensor})
                return
            else:
                node = wiring.producers.get(tensor)
                if node is None or type(node.op) not in self._kinds[want] or not wiring.may_touch(node):
                    return
                if not _is_alike(pattern, node, bound) or node.outputs[pattern.outputs.index(want)] is not tensor:
                    return
                bound.update(zip(pattern.outputs, node.outputs))
                bound[pattern] = node
                if type(pattern.op) is _AnyOf:
                    bound.setdefault(pattern.op, node)
                if type(node.op) in _COMMUTATIVE and len(node.inputs) <= _MOST_COMMUTED:
                    for inputs in itertools.permutations(node.inputs):
                        if all(map(self._may_be, [wiring] * len(inputs), pattern.inputs, inputs)):
                            yield from self._match(wiring, _with_inputs(pattern, inputs, node, goals), bound.copy())
                    return
                goals = _with_inputs(pattern, node.inputs, node, goals)
        yield bound

    def _may_be(self, wiring: Wiring, want: Any, tensor: Any) -> bool:
        """A quick look at the class of the tensor's node, which rules out most choices."""
        kinds = self._kinds.get(want)
        return kinds is None or ((node := wiring.producers.get(tensor)) is not None and type(node.op) in kinds)

    def _is_leaf(self, wiring: Wiring, want: Tensor | None, tensor: Tensor | None, reader: Node | None) -> bool:
        """Whether the tensor is what a parameter or a constant of the pattern asks for."""
        if want is None:
            return tensor is None
        wanted = self._wanted.get(want)
        if isinstance(wanted, TensorType):
            return tensor is not None and _is_of_type(tensor.type, wanted)
        if want.data is None and wanted is not CONSTANT and wanted is not NUMBER:
            return tensor is not None or wanted is OPTIONAL
        data = wiring.constant(tensor)
        if data is None or wanted is CONSTANT:
            return data is not None
        shape = () if want.data is None else want.data.shape
        if data.shape != shape and not (shape == () and data.size == 1 and _adds_no_axes(data.ndim, reader)):
            return False
        return want.data is None or self._is_equal(want.data, data.reshape(shape))

    def _is_equal(self, wanted: HostArray, data: HostArray) -> bool:
        if self._roughly and data.dtype in _ROUGH:
            return math.isclose(wanted.item(), data.item(), rel_tol=_ROUGH[data.dtype])
        if data.dtype in FLOATS:
            return wanted.astype(data.dtype).tobytes() == data.tobytes()
        return bool(np.array_equal(wanted, data))

    def arguments(self, wiring: Wiring, bound: Bindings, g: Graph) -> dict[str, Any]:
        """What each parameter matched, as values of `g`. One that was only in other choices of `either` is None."""
        found: dict[str, Any] = dict.fromkeys(self.parameters)
        for name, parameter in self.parameters.items():
            if isinstance(match := bound.get(parameter), Node):
                found[name] = Matched(g, match)
            elif match is not None:
                found[name] = wiring.number(match) if self._wanted[parameter] is NUMBER else Value(g, match)
        return found


@attrs.frozen
class Matched:
    """A node that a parameter matched. Calling it applies the same operator to other inputs."""

    graph: Graph
    node: Node

    @property
    def op(self) -> Any:
        return self.node.op

    @property
    def inputs(self) -> list[Any]:
        """Values, and None for an optional input that was left out."""
        return [tensor and Value(self.graph, tensor) for tensor in self.node.inputs]

    @property
    def output(self) -> Value:
        return Value(self.graph, self.node.outputs[0])

    def __call__(self, *inputs: Any, **changed: Any) -> Any:
        """Keywords replace some of the operator's attributes."""
        while inputs[-1] is None:
            inputs = inputs[:-1]
        return self.graph.apply(_changed(self.op, **changed) if changed else self.op, *inputs)


_changed = functools.lru_cache(maxsize=1024)(attrs.evolve)  # checking attributes is slow, and layers repeat


def nodes_of(bound: Bindings) -> list[Node]:
    """The nodes of a match, the last one first."""
    return list({match: None for want, match in bound.items() if type(want) is Node})


def _is_alike(pattern: Node, node: Node, bound: Bindings) -> bool:
    """Whether a node of the right class also has the right attributes and number of outputs."""
    op: Primitive = bound.get(pattern.op, node).op if type(pattern.op) is _AnyOf else pattern.op
    return len(node.outputs) == len(pattern.outputs) and (op is node.op or op == node.op)


def _with_inputs(pattern: Node, inputs: Sequence[Tensor | None], node: Node, goals: _Goals) -> _Goals:
    """The goals, after one for each input. An input that either side does not list counts as left out."""
    wants: Sequence[Any] = pattern.inputs
    count = len(wants) - 1 if wants and wants[-1] is ... else max(len(wants), len(inputs))
    for index in reversed(range(count)):
        want, tensor = wants[index] if index < len(wants) else None, inputs[index] if index < len(inputs) else None
        if want is not ... and (want or tensor):
            goals = (want, tensor, node, goals)
    return goals


def _is_of_type(given: TensorType, wanted: TensorType) -> bool:
    """Whether a type has the dtype, the rank and the constant sizes that a parameter states."""
    if given.dtype != wanted.dtype or wanted.shape is None or given.shape is None:
        return given.dtype == wanted.dtype and wanted.shape is None
    pairs = zip(wanted.shape, given.shape)
    return len(given.shape) == len(wanted.shape) and all(dims.same(a, b) for a, b in pairs if isinstance(a, int))


def _adds_no_axes(rank: int, reader: Node | None) -> bool:
    """Whether one element in a tensor of this rank does for the reader what a scalar would."""
    if reader is None or not isinstance(reader.op, Elementwise):
        return False
    ranks = [len(x.type.shape or ()) for x in reader.inputs if x is not None and (x.data is None or x.data.size != 1)]
    return rank <= max(ranks, default=0)


traced = functools.cache(Pattern)  # so that importing traces nothing, and each pattern is traced once
