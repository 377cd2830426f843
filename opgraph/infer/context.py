"""What a rule may ask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from opgraph import dims
from opgraph.dims import Condition, Expr, Size, Truth
from opgraph.dims.expr import is_too_long, weight_of
from opgraph.errors import InferenceError, TooLongError
from opgraph.infer.knowledge import Knowledge
from opgraph.infer.operand import Operand
from opgraph.ir import Element, Shape, Tensor, Unknown
from opgraph.ir.elements import MAX_ELEMENTS
from opgraph.ir.types import format_shape, same_shape

_MOST_NAMED = 8  # operands in a message


class Context:
    """The first argument of a rule."""

    __slots__ = ("is_past_limit", "knowledge", "node", "outputs", "unknowns", "wanted")

    def __init__(self, knowledge: Knowledge, node: str, outputs: int | None) -> None:
        self.knowledge, self.node = knowledge, node
        self.outputs = outputs  # how many outputs the caller asked for, if it did
        self.is_past_limit = False  # see `Node`
        self.unknowns: list[str] = []
        self.wanted: list[Tensor] = []

    def require(self, condition: Truth, why: str = "") -> None:
        """Demand a condition. If it is refuted, that is an error now; if it is undecided, each run checks it."""
        if condition is True:
            return
        if not isinstance(condition, Condition):
            if not condition:
                self.fail(why or "a requirement does not hold")
        elif not self.knowledge.require(condition, why, self.node):
            against = [str(r) for r in self.knowledge.requirements if r.condition.symbols & condition.symbols]
            given = f", given {'; '.join(against[-3:])}" if against else ""
            self.fail(f"{why + ': ' if why else ''}{condition} cannot hold{given}")

    def known(self, condition: Truth) -> bool:
        """True only when the condition is proved."""
        return self.knowledge.facts.proves(condition)

    def assume(self, condition: Truth, why: str) -> bool:
        """Let a formula rest on a condition; a run that breaks it is planned again. False if it is refuted."""
        return condition is True or self.knowledge.assume(condition, why, self.node)

    def fail(self, why: str) -> NoReturn:
        """Refuse the node. The engine adds its name, its operands' types and the user's line."""
        raise InferenceError(why)

    def axis(self, axis: int, x: Operand | int) -> int:
        """An axis of an operand, or of a given rank, counted from the front."""
        rank = x if isinstance(x, int) else x.rank
        if not -rank <= axis < rank:
            of = f"rank {rank}" if isinstance(x, int) else f"{x.name}, of rank {rank}"
            self.fail(f"axis {axis} is out of range for {of}" + (f"; it must be in [{-rank}, {rank - 1}]" * (rank > 0)))
        return axis % rank

    def broadcast(self, *operands: Operand | Sequence[Size]) -> Shape:
        """The shape that operands, or shapes, broadcast to."""
        shapes = [x.shape if isinstance(x, Operand) else tuple(x) for x in operands]
        result = shapes[0]
        for shape in shapes[1:]:
            if shape and shape is not result and not same_shape(shape, result):
                names = [x.name if isinstance(x, Operand) else format_shape(x) for x in operands[:_MOST_NAMED]]
                names += ["the rest"] * (len(operands) > _MOST_NAMED)
                rank = max(len(result), len(shape))
                pairs = zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape)
                result = tuple(self._broadcast(a, b, names, axis - rank) for axis, (a, b) in enumerate(pairs))
        return result

    def values(self, x: Operand, partial: bool = False) -> tuple[Element, ...] | None:
        """A small tensor's elements, row-major, or None if some are unknown until the graph runs.

        With `partial`, unknown elements are None instead. A rule that meets an unknown should answer with fresh
        sizes or an unknown rank; it runs again at resize, with the values.
        """
        tensor = x.tensor
        if tensor.data is not None:
            return tuple(tensor.data.ravel().tolist())
        if tensor.elements is None and x.type.is_static and 0 in x.type.static_shape:
            return ()
        if not tensor.is_known:
            self.wanted.append(tensor)
        if tensor.elements is not None and (partial or tensor.is_known):
            return tuple(self.simplify(e) if isinstance(e, Expr) else e for e in tensor.elements.flat)
        if partial and x.type.is_static and isinstance(x.size, int) and x.size <= MAX_ELEMENTS:
            return (None,) * x.size
        return None

    def fresh_size(self, low: Size = 0, high: Size | None = None, why: str = "it depends on data") -> Expr:
        """A new symbol for a size that no formula gives, with bounds if it has any."""
        size = self.knowledge.new_symbol("u", numbered=True)
        bounds = (size >= low) & (True if high is None else size <= high)
        self.knowledge.add_unknown(Unknown(str(size), self.node, why, bounds))
        self.unknowns.append(str(size))
        return size

    def simplify(self, size: Size) -> Size:
        """The shortest formula for a size that the requirements so far allow."""
        return self.knowledge.facts.simplify(size)

    def _broadcast(self, a: Size, b: Size, names: list[str], axis: int) -> Size:
        a, b = self.simplify(a), self.simplify(b)
        if is_too_long(a):  # with many operands, the result so far
            raise TooLongError(f"the size that {' and '.join(names)} broadcast to has too long a formula")
        if dims.same(a, b) or dims.same(b, 1):
            return a
        if dims.same(a, 1):
            return b
        why = f"{' and '.join(names)} must broadcast, but have {a} and {b} on axis {axis}"
        a, b = sorted((a, b), key=weight_of)
        a_wins, b_wins = self.known((a != 1) | (b == 1)), self.known((b != 1) | (a == 1))
        if a_wins and b_wins:
            self.require(a == b, why)
        elif a_wins or b_wins:
            self.require((a == b) | ((b if a_wins else a) == 1), why)
        else:
            self.require((a == b) | (a == 1) | (b == 1), why)
        return a if a_wins else b if b_wins else dims.broadcast(a, b)
