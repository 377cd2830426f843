"""Reverse-mode differentiation, of graphs and of functions. A gradient is made of ordinary nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, overload

from opgraph.autodiff.functions import function_gradient, value_and_grad
from opgraph.autodiff.graphs import Names, graph_gradient
from opgraph.builder import Graph
from opgraph.errors import GraphError

__all__ = ["grad", "value_and_grad"]


@overload
def grad(graph: Graph, of: Names, wrt: Names, *, prefix: str = "grad_", cotangent: Any = None) -> Graph: ...
@overload
def grad(
    function: Callable[..., Any], /, argnums: int | Sequence[int] = 0, *, has_aux: bool = False, cotangent: Any = None
) -> Callable[..., Any]: ...


def grad(graph: Any, *arguments: Any, **options: Any) -> Any:
    """The gradient of a graph, as a new graph; or of a function of arrays, as a new function.

    `grad(graph, of, wrt)` adds the output `grad_<name>` for each value in `wrt`. A constant in `wrt`, such as a weight
    of a loaded model, becomes an input with that constant as its default.

    `grad(function, argnums=0)` gives the gradient of those arguments, each in its own structure. With `has_aux`, the
    function returns `(value, aux)`, and the new one `(gradient, aux)`.

    It is the gradient of the value's sum, with each element weighted by `cotangent` if that is given.
    """
    if isinstance(graph, Graph):
        return graph_gradient(graph, *arguments, **options)
    if not callable(graph):
        raise GraphError(f"grad takes an og.Graph or a function, not {graph!r:.80}")
    for name in options.keys() & {"of", "wrt", "prefix"}:
        raise GraphError(f"{name} is for a graph; for a function, choose arguments by position with argnums")
    return function_gradient(graph, *arguments, **options)
