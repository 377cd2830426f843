"""`og.rewrite`: the passes' matcher, with a pattern and a replacement that a user wrote."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from opgraph.builder import Graph, Value
from opgraph.builder.draft import Draft
from opgraph.dtypes import FLOAT64, UNKNOWN
from opgraph.editing.rebuilding import program_of, rebuilt
from opgraph.errors import GraphError, OpGraphError
from opgraph.infer import Primitive
from opgraph.ir import Node, Program, Tensor, TensorType
from opgraph.passes.patterns import Bindings, Pattern, graph_over, nodes_of
from opgraph.passes.prune import prune
from opgraph.passes.rewriting import Change, Rewriter
from opgraph.passes.target import Target


def rewrite(graph: Graph, pattern: Callable[..., Any], replacement: Callable[..., Any]) -> Graph:
    """A new graph in which each match of `pattern` is computed by `replacement`.

    Both are functions of the same values, as in `lambda v: ops.Sigmoid()(v) * v` and `lambda v: ops.Swish()(v)`. A
    commutative operator matches in either order. Nodes whose values are also read outside a match stay as they are,
    and so does a match for which `replacement` returns None. A replacement that changes a type is refused.
    """
    rewriter = Rewriter(program_of(graph, "rewrite"), _AnyNode())
    sought = _traced(pattern, replacement)

    def visit(node: Node) -> Change:
        for y in node.outputs:
            for bound in sought.matches(rewriter, y):
                if change := _replaced(rewriter, sought, bound, replacement):
                    return change
        return None

    rewriter.walk(visit, sought.ends_in)
    return rebuilt(graph, rewriter.program())


class _AnyNode(Target):
    def may_touch(self, node: Node) -> bool:
        return True


class _PatternDraft(Draft):
    """Infers a pattern's nodes. A value that was given no type is float64 to NumPy's functions, and any dtype here."""

    def add_node(self, op: Any, inputs: Sequence[Tensor | None], *arguments: Any, **keywords: Any) -> Node:
        loose = [_as_dtype(x, FLOAT64, UNKNOWN) if x and x.data is None else x for x in inputs]
        node = super().add_node(op, loose, *arguments, **keywords)
        node.inputs = (*inputs, *node.inputs[len(inputs) :])
        for output in node.outputs:
            output.type = _as_dtype(output, UNKNOWN, FLOAT64).type
        return node


def _as_dtype(tensor: Tensor, old: Any, new: Any) -> Tensor:
    return attrs.evolve(tensor, type=TensorType(new, tensor.type.shape)) if tensor.type.dtype is old else tensor


def _traced(pattern: Callable[..., Any], replacement: Callable[..., Any]) -> Pattern:
    """The pattern, once it is clear that it can match and that the replacement takes its parameters."""
    example = "as in `lambda v: ops.Sigmoid()(v) * v`"
    for name, function in (("pattern", pattern), ("replacement", replacement)):
        if not callable(function):
            raise GraphError(f"rewrite: the {name} must be a function of values, {example}; got {function!r:.80}")
    parameters = inspect.signature(pattern).parameters.values()
    if not parameters or any(each.kind is not each.POSITIONAL_OR_KEYWORD for each in parameters):
        raise GraphError(f"rewrite: the pattern must have a plain parameter for each value that it reads, {example}")
    for each in parameters:
        kinds = each.default if isinstance(each.default, tuple) else [each.default]
        is_node = all(isinstance(kind, type) and issubclass(kind, Primitive) for kind in kinds)
        if not (each.default is each.empty or is_node or (isinstance(each.default, str) and "[" in each.default)):
            raise GraphError(
                f"rewrite: the default of the pattern's parameter {each.name!r} must be a type, such as "
                f"'float32[N, 3]', or a class of operator, such as ops.Conv; got {each.default!r:.80}"
            )
    try:
        sought = Pattern(pattern, draft=_PatternDraft())
    except OpGraphError as error:
        hint = 'A parameter has no known rank or dtype unless its default is a type, as in v="float32[N, D]"'
        raise type(error)(f"rewrite: in the pattern: {error}\n  {hint}") from error
    last = {sought.nodes.get(y) for y in sought.results}
    if len(last) != 1 or None in last:
        raise GraphError(f"rewrite: the pattern must return what one node computes from its parameters, {example}")
    needed = prune(Program((), tuple(sought.nodes.values()), {"": sought.results[0]})).nodes
    read = {each for node in needed for each in (node.op, *node.inputs) if not isinstance(each, Primitive)}
    if unused := [name for name, parameter in sought.parameters.items() if parameter not in read]:
        raise GraphError(f"rewrite: what the pattern returns does not depend on its parameter {unused[0]!r}")
    try:
        inspect.signature(replacement).bind(*sought.parameters)
    except TypeError:
        raise GraphError(f"rewrite: the replacement must take the pattern's ({', '.join(sought.parameters)})") from None
    return sought


def _replaced(rewriter: Rewriter, pattern: Pattern, bound: Bindings, replacement: Callable[..., Any]) -> Change:
    """Build the replacement for one match, with every type inferred."""
    last, knowledge = nodes_of(bound)[0], rewriter.knowledge
    g, mark = graph_over(Draft(knowledge, prefix=f"{last.name}/")), knowledge.mark()
    arguments = pattern.arguments(rewriter, bound, g).values()
    for tensor in (*rewriter.source.inputs, *(x.tensor for x in arguments if isinstance(x, Value))):
        g.draft.adopt(tensor)  # so that their sizes can be operands
    try:
        answer = replacement(*arguments)
    except OpGraphError as error:
        raise type(error)(f"rewrite: in the replacement of {last.label}: {error}") from error
    if answer is None:
        knowledge.rewind(mark)
        return None
    values, replaced = answer if isinstance(answer, tuple | list) else [answer], [bound[y] for y in pattern.results]
    if len(values) != len(replaced) or not all(isinstance(x, Value) and x.graph is g for x in values):
        wanted = "a value" if len(replaced) == 1 else f"{len(replaced)} values"
        raise GraphError(f"rewrite: the replacement must return {wanted}, made from its parameters; got {answer!r:.80}")
    results = {old: new.tensor for old, new in zip(replaced, values)}
    for old, new in results.items():
        if not _keeps_type(rewriter, old.type, new.type):
            raise GraphError(
                f"rewrite: the replacement of {last.label} changes {old.name!r} from {old.type} to {new.type}"
            )
        if any(new in node.outputs for node in g.draft.nodes):
            new.name = old.name
    made = prune(Program((), tuple(g.draft.nodes), {old.name: new for old, new in results.items()})).nodes
    return made, [results.get(y, y) for y in last.outputs]


def _keeps_type(rewriter: Rewriter, old: TensorType, new: TensorType) -> bool:
    if old.dtype != new.dtype or old.shape is None:
        return old.dtype == new.dtype
    return new.shape is not None and rewriter.same_shape(old.shape, new.shape)
