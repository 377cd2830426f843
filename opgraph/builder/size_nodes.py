"""Turns sizes that are used as operands into the ordinary nodes that compute them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph import dims, registry
from opgraph.builder.draft import Draft
from opgraph.dims import Expr, Size
from opgraph.dims.expr import Atom, lone_atoms, of_atom
from opgraph.dtypes import INT64, DType
from opgraph.errors import GraphError
from opgraph.ir import Tensor


def size_tensor(draft: Draft, sizes: Size | Sequence[Size | Tensor], dtype: DType) -> Tensor:
    """A scalar for one size; a vector for a list of sizes and one-element tensors."""
    lowering = _Lowering(draft)
    if isinstance(sizes, Sequence):
        parts = [lowering.apply("Reshape", s, 1) if isinstance(s, Tensor) else lowering.size(s) for s in sizes]
        tensor = lowering.apply("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
    else:
        tensor = lowering.apply("Reshape", lowering.size(sizes), draft.add_constant(np.empty(0, INT64)))
    return tensor if dtype == INT64 else lowering.apply("Cast", tensor, to=dtype)


class _Lowering:
    """Adds the nodes that compute a formula. Each method gives a tensor of type int64[1]."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._solving: set[Atom] = set()

    def apply(self, op: str, *inputs: Tensor | Size, **attributes: Any) -> Tensor:
        tensors = [x if isinstance(x, Tensor) else self.size(x) for x in inputs]
        return self._draft.add_node(registry.lookup(op).inferer(**attributes), tensors).outputs[0]

    def size(self, size: Size) -> Tensor:
        if not isinstance(size, Expr):
            if not isinstance(size, int | np.integer):
                raise GraphError(f"a list that holds a size can hold only sizes, ints and values, not {size!r}")
            return self._draft.add_constant(np.array([size], INT64))
        if size in self._draft.sources:
            tensor, axis = self._draft.sources[size]
            return self.apply("Shape", tensor, start=axis, end=axis + 1)
        terms = [
            self._fold("Mul", [*map(self._atom, monomial), *([] if k == 1 else [self.size(k)])])
            for monomial, k in size.terms
        ]
        return self._fold("Add", terms + ([self.size(size.constant)] if size.constant else []))

    def _fold(self, op: str, tensors: list[Tensor]) -> Tensor:
        return functools.reduce(functools.partial(self.apply, op), tensors)

    def _atom(self, atom: Atom) -> Tensor:
        if of_atom(atom) in self._draft.sources:
            return self.size(of_atom(atom))
        if atom.kind == "symbol":
            return self._solve(atom)
        if atom.kind == "broadcast":
            return self.apply("Mul", dims.maximum(*atom.args), dims.minimum(*atom.args, 1))
        args = [self.size(arg) for arg in atom.args]
        if atom.kind != "floordiv":
            return self.apply(atom.kind.capitalize(), *args)
        if not self._draft.knowledge.facts.proves((atom.args[0] >= 0) & (atom.args[1] >= 0)):  # Div truncates
            args[0] = self.apply("Sub", args[0], self.apply("Mod", *args))
        return self.apply("Div", *args)

    def _solve(self, atom: Atom) -> Tensor:
        """Compute a symbol that appears only inside formulas, as W does in an input of size 2*W."""
        self._solving.add(atom)
        for source in self._draft.sources:
            for candidate, k in lone_atoms(source):
                rest = source - of_atom(atom) * k
                if candidate is atom and not any(other.key in dims.symbols_of(rest) for other in self._solving):
                    solved = self.apply("Div", self.apply("Sub", source, rest), k)
                    self._solving.remove(atom)
                    return solved
        raise GraphError(f"the size {atom.key} cannot be read from the shape of any value of this graph")
