"""The types of a body that runs many times: what Loop and Scan share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from opgraph import dims
from opgraph.dims import Size, Truth
from opgraph.dtypes import UNKNOWN
from opgraph.infer.context import Context
from opgraph.infer.subgraphs import Scope
from opgraph.ir import Program, Shape, Tensor, TensorType

_Pattern: TypeAlias = tuple[Size | None, ...] | None  # a shape, with None for what changes between iterations
_Arguments: TypeAlias = Callable[[Scope, list[Tensor]], list[Tensor]]


class Iterations:
    """Finds types for the carried values that hold in every iteration, by widening the first one's.

    `arguments(scope, carried)` lists the body's inputs. Its results are `skip` others, then the carried values,
    then those to stack. `runs` says whether there is any iteration, and is None where that depends on data.
    """

    def __init__(
        self,
        ctx: Context,
        body: Program,
        initial: Sequence[Tensor],
        arguments: _Arguments,
        runs: Truth | None,
        skip: int = 0,
    ) -> None:
        self._ctx, self._initial = ctx, initial
        self._surely = runs is not None and ctx.known(runs)
        self._never = runs is not None and ctx.known(dims.negate(runs))
        self._patterns: list[_Pattern] = [tensor.type.shape for tensor in initial]
        while True:
            self.scope = Scope(ctx)
            self._entering = [self._instance(tensor, pattern) for tensor, pattern in zip(initial, self._patterns)]
            self.scope.run(body, arguments(self.scope, self._entering))
            self._leaving = self.scope.results[skip : skip + len(initial)]
            if self.scope.refusal or self._never or not self._widen():
                break
        if self.scope.refusal:
            ctx.require(runs is None or dims.negate(runs), f"its body cannot run: {self.scope.refusal}")
            self._never = True
            self._guess_empty_results(body, arguments)
        self._stacked = self.scope.results[skip + len(initial) :]
        if not self._never:
            self._export_conditions()

    def carried(self, count: Size | None) -> list[Tensor]:
        """The carried values after `count` iterations; None if no formula gives that number."""
        if self._never:
            return list(self._initial)
        return [
            Tensor("", TensorType(tensor.type.dtype, self._final_shape(index, count)))
            for index, tensor in enumerate(self._initial)
        ]

    def stacked(self, length: Callable[[], Size], axes: Sequence[int]) -> list[Tensor]:
        """The scan outputs, each with a new axis of this length."""
        count = 0 if self._never or not self._stacked else length()
        tensors = []
        for tensor, axis in zip(self._stacked, axes):
            shape = tensor.type.shape
            if shape is not None:
                sizes = [self._stacked_size(size) for size in shape]
                sizes.insert(self._ctx.axis(axis, len(sizes) + 1), count)
                shape = tuple(sizes)
            tensors.append(Tensor("", TensorType(tensor.type.dtype, shape)))
        return tensors

    def _guess_empty_results(self, body: Program, arguments: _Arguments) -> None:
        """A body that never runs may refuse an empty input, as when it takes a row. Its results still need ranks."""

        def with_any_length(tensor: Tensor) -> Tensor:
            pattern = tuple(None if dims.same(size, 0) else size for size in tensor.type.shape or ())
            return self._instance(tensor, pattern) if any(size is None for size in pattern) else tensor

        self.scope = Scope(self._ctx)
        self.scope.run(body, list(map(with_any_length, arguments(self.scope, list(self._initial)))))
        if self.scope.refusal:
            self.scope.results = [Tensor("", TensorType(tensor.type.dtype, None)) for tensor in body.outputs.values()]

    def _instance(self, initial: Tensor, pattern: _Pattern) -> Tensor:
        shape: Any = pattern and tuple(self.scope.inner.fresh_size() if size is None else size for size in pattern)
        return Tensor(initial.name, TensorType(initial.type.dtype, shape))

    def _widen(self) -> bool:
        """Give up each size and rank that the body may change. False once there is none."""
        changed = False
        for index, (pattern, entering, leaving) in enumerate(zip(self._patterns, self._entering, self._leaving)):
            if len({entering.type.dtype, leaving.type.dtype} - {UNKNOWN}) > 1:
                self._ctx.fail(f"carried value {index} enters the body as {entering.type} and leaves as {leaving.type}")
            shape = leaving.type.shape
            if pattern is None:
                continue
            if shape is None or len(shape) != len(pattern):
                self._patterns[index], changed = None, True
                continue
            kept = tuple(a if a is not None and self._stays(a, b) else None for a, b in zip(pattern, shape))
            changed |= any(a is not b for a, b in zip(pattern, kept))
            self._patterns[index] = kept
        return changed

    def _stays(self, before: Size, after: Size) -> bool:
        return self.scope.holds_outside(before) and self.scope.inner.known(before == after)

    def _export_conditions(self) -> None:
        self.scope.export_assumptions()
        for condition, why in self.scope.requirements():
            if self._surely:
                self._ctx.require(condition, why)
            elif self._stacked:  # with no iteration it need not hold, but the scan outputs' sizes rest on it
                self._ctx.assume(condition, why)

    def _final_shape(self, index: int, count: Size | None) -> Shape | None:
        first, entering, leaving = (each[index].type.shape for each in (self._initial, self._entering, self._leaving))
        if first is None or entering is None or leaving is None:
            return leaving and tuple(map(self.scope.export_size, leaving)) if self._surely else None
        return tuple(self._final_size(*sizes, count) for sizes in zip(first, entering, leaving))

    def _final_size(self, first: Size, entering: Size, leaving: Size, count: Size | None) -> Size:
        scope, step = self.scope, leaving - entering
        if dims.same(first, entering) and scope.holds_outside(first):
            return first
        if self._surely and scope.holds_outside(leaving):
            return leaving
        if count is not None and scope.holds_outside(step):
            return self._ctx.simplify(first + step * count)
        grows = scope.holds_outside(first) and scope.inner.known(step >= 0)
        return self._ctx.fresh_size(first if grows else 0, why="it changes from one iteration to the next")

    def _stacked_size(self, size: Size) -> Size:
        if self._never and not self.scope.holds_outside(size):
            return 0
        return self.scope.export_size(size)
