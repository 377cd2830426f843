"""Calls a Python function on the values of a new graph."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.builder.value import building_in
from opgraph.dims import Condition, Expr
from opgraph.errors import GraphError, UndecidedError
from opgraph.ir import TensorType
from opgraph.ir.program import computed_by
from opgraph.numpy.operands import as_value
from opgraph.tracing.trees import Structure, flatten

Question = Condition | Expr  # what Python asks for: the truth of the one, or the value of the other


def trace(function: Callable[..., Any], /, **types: str | TensorType) -> Graph:
    """The graph of a function of arrays, which is called once, on an input of the given type for each parameter.

    It returns a value, a tuple or a dict. The outputs are named "output"; "output_0", "output_1"...; or by the keys.
    """
    signature = _signature_for(function, types)
    g = Graph()
    inputs = {name: _declared(g, name, types[name]) for name in sorted(types, key=_order_in(signature))}
    by_position = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_ONLY and p.name in inputs]
    with tracing(g, _undecided):
        set_outputs(g, function(*[inputs.pop(name) for name in by_position], **inputs))
    if not g.outputs:
        raise GraphError("the traced function must return a value, or a tuple or a dict of values")
    return g


def _signature_for(function: Callable[..., Any], types: dict[str, Any]) -> inspect.Signature:
    """The function's signature, once the types are known to suit it."""
    if not callable(function):
        raise GraphError(f"trace takes a function, not {function!r:.80}")
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in that does not tell
        return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in types])
    parameters = signature.parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for name in types.keys() - {p.name for p in named}:
            raise GraphError(f"the function has no parameter {name!r}; it takes {signature}")
    for p in named:
        if p.default is p.empty and p.name not in types:
            raise GraphError(f"the parameter {p.name!r} needs a type, as in {p.name}='float32[N, 3]'")
    return signature


def _order_in(signature: inspect.Signature) -> Callable[[str], int]:
    places = {name: place for place, name in enumerate(signature.parameters)}
    return lambda name: places.get(name, len(places))


def _declared(g: Graph, name: str, type: str | TensorType) -> Value:
    if isinstance(type, TensorType):
        return g.input(name, type.dtype, type.shape)
    if not isinstance(type, str):
        raise GraphError(
            f"the type of {name} must be text such as 'float32[N, 3]', not {type!r:.80}; "
            "fix any other argument with functools.partial"
        )
    return g.input(name, type)


def _undecided(question: Question) -> NoReturn:
    asks = f"whether {question}" if isinstance(question, Condition) else f"for the size {question} as a plain number"
    raise UndecidedError(
        f"Python asks {asks}, but one trace serves every size. Compute with the size, as in "
        "og.numpy.zeros(x.shape), np.where or og.cond; or give it as a number in the type; "
        "or use og.jit, which traces again for each answer"
    )


@contextlib.contextmanager
def tracing(g: Graph, answer: Callable[[Question], int]) -> Iterator[None]:
    """New arrays go into g. Where Python needs a truth or a number that g cannot prove, `answer` gives it."""

    def oracle(question: Question) -> int:
        facts = g.draft.knowledge.facts
        proved = facts.decide(question) if isinstance(question, Condition) else facts.simplify(question)
        return proved if isinstance(proved, int) else answer(question)

    token = dims.oracle.set(oracle)
    try:
        with building_in(g):
            yield
    finally:
        dims.oracle.reset(token)


def set_outputs(g: Graph, result: Any) -> Structure:
    """Make each leaf of a function's result an output, and return the result's structure."""
    leaves, structure = flatten(result)
    for path, leaf in zip(structure.paths(), leaves):
        named = path if path and isinstance(path[0], str) else ("output", *path)
        try:
            g.output(**{"_".join(map(str, named)): as_value(leaf)})
        except GraphError as error:
            raise GraphError(f"the function's result: {error}") from None
    available = computed_by(g.draft.nodes).union(g.draft.inputs)
    for tensor in (*(x for node in g.draft.nodes for x in node.inputs), *g.draft.outputs.values()):
        if tensor is not None and tensor.data is None and tensor not in available:
            raise GraphError(f"{tensor.name} was made inside a branch or a loop's body, and must be returned from it")
    return structure
