"""A fake kernel from a shape rule: PyTorch's symbolic sizes go in as symbols, and formulas come out as its sizes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_true, statically_known_true

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dims import Condition, Expr, Size, Truth
from opgraph.dims.condition import Comparison, Junction
from opgraph.dims.expr import Atom
from opgraph.errors import InferenceError
from opgraph.ir import Requirement
from opgraph.ops.building_blocks.pullback import Function
from opgraph.torch.tensors import device_of, dtype_of, torch_dtype

_RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}


def fake_results(function: Function, tensors: Sequence[torch.Tensor], label: str) -> list[torch.Tensor]:
    """Empty tensors of the types that the function's nodes give for these. PyTorch learns their requirements."""
    inferred = _Inferred(function, tensors, [tuple(x.shape) for x in tensors])
    if not inferred.assumptions_hold():  # then only the rule on plain ints is right, for these sizes alone
        inferred = _Inferred(function, tensors, [tuple(map(int, x.shape)) for x in tensors])
    for index, y in enumerate(inferred.results):
        if y.type.shape is None:
            raise InferenceError(f"{label}: PyTorch needs the rank of output {index}, which only a run can tell")
    device = device_of(tensors)
    fakes = [torch.empty(inferred.shape(y), dtype=torch_dtype(y.dtype), device=device) for y in inferred.results]
    inferred.state_conditions(label)
    return fakes


class _Inferred:
    """A function's nodes, inferred on inputs of PyTorch's shapes."""

    def __init__(self, function: Function, tensors: Sequence[torch.Tensor], shapes: Sequence[Sequence[Any]]) -> None:
        self._g = g = Graph()
        self._sizes: dict[str, Any] = {}  # PyTorch's size for each symbol, and for each formula of unknowns
        symbols: dict[Any, str] = {}
        for size in (size for shape in shapes for size in shape if not isinstance(size, int)):
            self._sizes.setdefault(symbols.setdefault(size.node.expr, f"s{len(symbols)}"), size)
        inputs = [
            g.input(f"input{index}", dtype_of(x), [s if isinstance(s, int) else symbols[s.node.expr] for s in shape])
            for index, (x, shape) in enumerate(zip(tensors, shapes))
        ]
        for name, size in self._sizes.items():
            if statically_known_true(size >= 2):  # as most are, and then they cannot broadcast
                g.require(dims.symbol(name) >= 2)
        token = dims.oracle.set(self._guard)
        try:
            self.results = function(g, *inputs)
        finally:
            dims.oracle.reset(token)

    def assumptions_hold(self) -> bool:
        """PyTorch guards on the answer. What it cannot decide, `state_conditions` has it check in each run."""
        return all(guard_or_true(self._truth(entry.condition)) for entry in self._expressible(self._g.assumptions))

    def shape(self, y: Value) -> list[Any]:
        """A size that depends on data gets a new symbol of PyTorch's, which equal formulas share."""
        knowledge = self._g.draft.knowledge
        for size in y.shape:
            if dims.symbols_of(size) & knowledge.unknowns.keys() and str(size) not in self._sizes:
                low, high = knowledge.facts.bounds(size)
                most = int(high) if high < math.inf else None
                self._sizes[str(size)] = torch.library.get_ctx().new_dynamic_size(min=int(max(low, 0)), max=most)
        return [self._sizes[str(size)] if str(size) in self._sizes else self._size(size) for size in y.shape]

    def state_conditions(self, label: str) -> None:
        g = self._g
        bounds = [
            Requirement(unknown.bounds, unknown.why, unknown.node)
            for unknown in g.draft.knowledge.unknowns.values()
            if isinstance(unknown.bounds, Condition)
        ]
        for entry in self._expressible([*g.requirements, *g.assumptions, *bounds]):
            message = f"{label} needs {entry.condition}" + f": {entry.why}" * bool(entry.why)
            torch._check(self._truth(entry.condition), functools.partial(str, message))

    def _expressible(self, entries: Sequence[Requirement]) -> list[Requirement]:
        return [entry for entry in entries if entry.condition.symbols <= self._sizes.keys()]

    def _guard(self, asked: Condition | Expr) -> bool | int:
        """Answers a rule that branches on a size, or needs an int. PyTorch compiles again when the answer changes."""
        return bool(self._truth(asked)) if isinstance(asked, Condition) else int(self._size(asked))

    def _truth(self, truth: Truth) -> Any:
        if isinstance(truth, Junction):
            return functools.reduce(
                operator.and_ if truth.word == "and" else operator.or_, map(self._truth, truth.parts)
            )
        return _RELATIONS[truth.relation](self._size(truth.size), 0) if isinstance(truth, Comparison) else truth

    def _size(self, size: Size) -> Any:
        if not isinstance(size, Expr):
            return size
        return sum((math.prod(map(self._atom, monomial), start=k) for monomial, k in size.terms), size.constant)

    def _atom(self, atom: Atom) -> Any:
        if atom.kind == "symbol":
            return self._sizes[atom.key]
        args = [self._size(arg) for arg in atom.args]
        if atom.kind == "floordiv":
            return args[0] // args[1]
        least, greatest = (functools.reduce(pick, args) for pick in (torch.sym_min, torch.sym_max))
        return least if atom.kind == "min" else greatest if atom.kind == "max" else greatest * torch.sym_min(least, 1)
