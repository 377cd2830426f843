"""The types of a body that runs many times: what Loop and Scan share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from opgraph import dims
from opgraph.dims import Size, Truth
from opgraph.dims.expr import substitute
from opgraph.dtypes import UNKNOWN
from opgraph.infer.context import Context
from opgraph.infer.subgraphs import Scope
from opgraph.ir import Program, Shape, Tensor, TensorType

# How often one body may be inferred for one node of the outermost graph. Nested loops multiply their passes, so past
# this every carried value there is given an unknown rank, which takes one pass.
MAX_BODY_PASSES = 32

_Pattern: TypeAlias = tuple[Size | None, ...] | None  # a shape, with None for what changes between iterations
_Arguments: TypeAlias = Callable[[Scope, list[Tensor]], list[Tensor]]


class Iterations:
    """Finds types for the carried values that hold in every iteration, by widening the first one's.

    `arguments(scope, carried)` lists the body's inputs. Its results are `skip` others, then the carried values,
    then those to stack. `runs` says whether there is any iteration, and is None where that depends on data.
    `counts` says whether the body reads the iteration's number.
    """

    def __init__(
        self,
        ctx: Context,
        body: Program,
        initial: Sequence[Tensor],
        arguments: _Arguments,
        runs: Truth | None,
        skip: int = 0,
        counts: bool = False,
    ) -> None:
        self._ctx, self._initial, self._runs, self._counts = ctx, initial, runs, counts
        self._is_imagined = False
        self._surely = runs is not None and ctx.known(runs)
        self._never = runs is not None and ctx.known(dims.negate(runs))
        self._patterns: list[_Pattern] = [tensor.type.shape for tensor in initial]
        passes = ctx.knowledge.body_passes
        self._passes: Counter[Hashable] = Counter() if passes is None else passes
        while True:
            self.scope = self._new_scope(body)
            if self._is_exhausted:
                self._patterns, ctx.is_past_limit = [None] * len(initial), True
            self._entering = [self._instance(tensor, pattern) for tensor, pattern in zip(initial, self._patterns)]
            given = arguments(self.scope, self._entering)
            self.scope.run(body, given)
            self._leaving = self.scope.results[skip : skip + len(initial)]
            if self.scope.refusal or self._never or not self._widen():
                break
        self._is_static = all(tensor.type.is_static for tensor in given)
        if self.scope.refusal:
            ctx.require(runs is None or dims.negate(runs), f"its body cannot run: {self.scope.refusal}")
            self._never = True
        if self._never and (self.scope.refusal or counts):
            self._imagine_iteration(body, arguments)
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
        has_ranks = any(tensor.type.shape is not None for tensor in self._stacked)
        has_ranks = has_ranks and (self._surely or self._allow_for_no_iteration(count))
        tensors = []
        for tensor, axis in zip(self._stacked, axes):
            shape = tensor.type.shape if has_ranks else None
            if shape is not None:
                sizes = [self._stacked_size(size) for size in shape]
                sizes.insert(self._ctx.axis(axis, len(sizes) + 1), count)
                shape = tuple(sizes)
            tensors.append(Tensor("", TensorType(tensor.type.dtype, shape)))
        return tensors

    @property
    def _is_exhausted(self) -> bool:
        return max(self._passes.values()) > MAX_BODY_PASSES

    def _new_scope(self, body: Program) -> Scope:
        """Return the scope for one more pass over the body, and count that."""
        self._passes[self._ctx.node, body.inputs[0]] += 1
        scope = Scope(self._ctx)
        scope.inner.knowledge.body_passes = self._passes
        return scope

    def _allow_for_no_iteration(self, count: Size) -> bool:
        """List what the scan outputs' sizes rest on. False if only resize can tell them.

        With no iteration, the body need not be valid for the real sizes, and resize may then find other ones.
        """
        if self._never and self._is_static:
            return True
        if self._counts or self._is_imagined or self.scope.may_need_more():
            runs = count >= 1 if self._runs is None else self._runs
            return self._ctx.assume(runs, "the stacked values take their sizes from an iteration")
        self.scope.export_assumptions()
        return all(self._ctx.assume(condition, why) for condition, why in self.scope.requirements())

    def _imagine_iteration(self, body: Program, arguments: _Arguments) -> None:
        """A body that never runs may take a row of an empty input. Its results are as if that row were there."""
        scope = self._new_scope(body)
        given = arguments(scope, list(self._initial))
        length = scope.inner.fresh_size(low=sum(map(dims.symbol, scope.inner.unknowns)) + 1)  # past the iteration's

        def lengthened(tensor: Tensor) -> Tensor:
            if not any(dims.same(size, 0) for size in tensor.type.shape or ()):
                return tensor
            shape = tuple(length if dims.same(size, 0) else size for size in tensor.type.shape or ())
            return Tensor(tensor.name, TensorType(tensor.type.dtype, shape))

        def emptied(size: Size) -> Size:
            try:
                return dims.maximum(substitute(size, {str(length): 0}), 0)
            except ZeroDivisionError:
                return 0

        if not self._is_exhausted:
            scope.run(body, list(map(lengthened, given)))
        if scope.refusal and not self.scope.refusal:
            return
        types = [t.type for t in scope.results] or [TensorType(t.type.dtype, None) for t in body.outputs.values()]
        scope.results = [Tensor("", TensorType(t.dtype, t.shape and tuple(map(emptied, t.shape)))) for t in types]
        self.scope, self._is_imagined = scope, True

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
        for condition, why in self.scope.requirements() if self._surely else ():
            self._ctx.require(condition, why)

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
        return self.scope.export_size(size, may_be_zero=not self._surely)
