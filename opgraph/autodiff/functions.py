"""The gradient of a Python function of arrays, as another such function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph.autodiff.graphs import graph_gradient
from opgraph.builder import Graph, Value
from opgraph.builder.value import building_in
from opgraph.dtypes import FLOATS
from opgraph.errors import GradientError
from opgraph.numpy.dispatch import graph_of
from opgraph.numpy.operands import as_value
from opgraph.ops.building_blocks.basics import cast_like
from opgraph.tracing import jit
from opgraph.tracing.subgraphs import enclose, inline
from opgraph.tracing.trees import LEAF, flatten, unflatten


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False, cotangent: Any = None
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives the result of `function`, and its gradient. The options are those of `og.grad`."""
    if not callable(function):
        raise GradientError(f"value_and_grad takes a function, not {function!r:.80}")
    numbers = list(argnums) if isinstance(argnums, list | tuple) else [argnums]
    if not numbers or not all(isinstance(number, int) for number in numbers):
        raise GradientError(f"argnums is the position of an argument, or a tuple of them, not {argnums!r:.80}")

    @functools.wraps(function, updated=())
    def both(*arguments: Any, **keywords: Any) -> Any:
        arguments, keywords = _by_position(function, arguments, keywords)
        places = _places(numbers, len(arguments))
        leaves, structure = flatten([arguments[place] for place in places])
        leaves = [np.asarray(x) if isinstance(x, int | float | np.generic) else x for x in leaves]

        def with_leaves(values: Sequence[Any]) -> list[Any]:
            replaced = dict(zip(places, unflatten(structure, values)))
            return [replaced.get(place, argument) for place, argument in enumerate(arguments)]

        g = graph_of([arguments, keywords, cotangent])
        if g is None:  # traced anew each time, since only og.jit says that what the function closes over is fixed
            return jit(both)(*with_leaves(leaves), **keywords)
        with building_in(g):
            variables = [as_value(x) for x in leaves]
        for (index, *_), x in zip(structure.paths(), variables):
            if x.dtype not in FLOATS:
                raise GradientError(f"argument {places[index]} holds {x.type}; gradients need floats")
        result, parts = _differentiated(
            g, lambda values: function(*with_leaves(values), **keywords), variables, has_aux, cotangent
        )
        gradients = unflatten(structure, parts)
        return result, tuple(gradients) if isinstance(argnums, list | tuple) else gradients[0]

    return both


def function_gradient(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False, cotangent: Any = None
) -> Callable[..., Any]:
    """A function that gives the gradient of `function`. See `og.grad`."""
    both = value_and_grad(function, argnums, has_aux=has_aux, cotangent=cotangent)

    @functools.wraps(function, updated=())
    def gradient(*arguments: Any, **keywords: Any) -> Any:
        result, gradients = both(*arguments, **keywords)
        return (gradients, result[1]) if has_aux else gradients

    return gradient


def _by_position(
    function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same call, with as few keywords as can be. og.trace passes every argument by its name."""
    try:
        bound = inspect.signature(function).bind_partial(*arguments, **keywords)
    except ValueError:  # a built-in that does not tell
        return arguments, keywords
    return bound.args, bound.kwargs


def _places(numbers: Sequence[Any], count: int) -> list[int]:
    for number in numbers:
        if not -count <= number < count:
            raise GradientError(f"argnums names argument {number}, but the call has {count} positional arguments")
    places = [number % count for number in numbers]
    if len(set(places)) < len(places):
        raise GradientError(f"argnums {tuple(numbers)} names one argument twice")
    return places


def _differentiated(
    g: Graph, function: Callable[[Sequence[Value]], Any], variables: Sequence[Value], has_aux: bool, cotangent: Any
) -> tuple[Any, list[Value]]:
    """Adds the function's nodes to g, and those of its gradient. Gives its result, and a gradient for each variable."""
    if not variables:
        raise GradientError("the arguments that argnums names hold no array")
    structure = LEAF

    def with_cotangent(*values: Value) -> list[Value]:
        nonlocal structure
        leaves, structure = flatten(function(values))
        if has_aux and not (structure.kind in (tuple, list) and len(structure.parts) == 2):
            raise GradientError(f"with has_aux, the function must return a pair (value, aux), not {structure}")
        if (value := structure.parts[0] if has_aux else structure).kind is not None:
            raise GradientError(f"the function must return one array, not {value}; return others with has_aux=True")
        y, *others = map(as_value, leaves)
        if y.dtype not in FLOATS:
            raise GradientError(f"the function returns {y.type}; gradients need floats")
        return [y, *others, *([] if cotangent is None else [cast_like(as_value(cotangent), y)])]

    graph, captured = enclose(g, with_cotangent, variables)
    inputs = [*variables, *captured]
    if g.assumptions:
        graph = _with_doubted_sizes(graph, [x.tensor not in g.draft.inputs for x in inputs])
    names, wrt = list(graph.outputs), list(graph.inputs)[: len(variables)]
    results = inline(graph_gradient(graph, names[0], wrt, cotangent=None if cotangent is None else names[-1]), inputs)
    return unflatten(structure, results), results[len(names) :]


def _with_doubted_sizes(graph: Graph, doubted: Sequence[bool]) -> Graph:
    """A copy that says only the ranks of some inputs, whose formulas may rest on an assumption of the graph outside."""
    copy = Graph()
    inputs = [
        copy.input(name, x.dtype, x.type.shape and [None] * len(x.shape) if is_doubted else x.type.shape)
        for (name, x), is_doubted in zip(graph.inputs.items(), doubted)
    ]
    copy.output(**dict(zip(graph.outputs, inline(graph, inputs))))
    return copy
