"""Sums of products in Einstein's notation."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence
from typing import TypeAlias

from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import NUMBERS
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.rules import match, require_rank
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, expand_like, sum_to
from opgraph.ops.linalg import identity_matrix

__all__ = ["Einsum"]

Labels: TypeAlias = list[str]  # one for each axis: a letter, or for the axes of "...", their place from its end

_TERM = re.compile(r"[A-Za-z]*(\.\.\.[A-Za-z]*)?")


def _spell_out(term: str, extra: int) -> Labels:
    before, dots, after = term.partition("...")
    return [*before, *(map(str, range(-extra, 0)) if dots else ()), *after]


def _letters(term: str) -> str:
    return term.replace("...", "")


@register_op("Einsum")
class Einsum(Primitive):
    """The product of the inputs, whose axes `equation` labels, summed over the labels that the output lacks.

    Without "->", the output has the axes of "...", then the labels that occur once, sorted. A label twice in one
    input takes a diagonal. Between inputs, sizes broadcast.
    """

    equation: str

    dtypes = {"first": NUMBERS, "others": "first"}

    def __attrs_post_init__(self) -> None:
        terms, result = self._terms()
        for term in (*terms, result):
            if not _TERM.fullmatch(term):
                raise ValueError(f"{term!r} in the equation must be letters, with at most one '...'")
        for letter in _letters(result):
            if result.count(letter) > 1 or letter not in "".join(terms):
                raise ValueError(f"the label {letter!r} must be in the output only once, and in an input too")

    def _terms(self) -> tuple[list[str], str]:
        left, arrow, right = self.equation.replace(" ", "").partition("->")
        once = sorted(letter for letter in set(left) if letter.isalpha() and left.count(letter) == 1)
        return left.split(","), right if arrow else "..." + "".join(once)

    def labels(self, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
        """Those of each input, and of the output."""
        terms, result = self._terms()
        extras = [rank - len(_letters(term)) for term, rank in zip(terms, ranks)]
        return list(map(_spell_out, terms, extras)), _spell_out(result, max(extras))

    def infer_shape(self, ctx: Context, first: Operand, *others: Operand) -> Shape:
        inputs, (terms, _) = (first, *others), self._terms()
        ctx.require(len(terms) == len(inputs), f"the equation has {len(terms)} inputs, but {len(inputs)} were given")
        for x, term in zip(inputs, terms):
            require_rank(ctx, x, len(_letters(term)), None if "..." in term else len(term))
        input_labels, output_labels = self.labels([x.rank for x in inputs])
        sizes: dict[str, Size] = {}
        for x, labels in zip(inputs, input_labels):
            own: dict[str, Size] = {}
            for label, size in zip(labels, x.shape):
                own[label] = match(ctx, own.get(label, size), size, f"the axes {label!r} of {x.name} must be equal")
            for label, size in own.items():
                (sizes[label],) = ctx.broadcast((sizes.get(label, size),), (size,))
        return tuple(sizes[label] for label in output_labels)

    def grad(self, g: Graph, dy: Value, y: Value, *inputs: Value) -> list[Value]:
        terms, result = self._terms()
        factors = list(zip(terms, inputs))
        last = result if "..." in self.equation else _letters(result), dy
        return [_factor_grad(*factor, [*factors[:i], *factors[i + 1 :], last]) for i, factor in enumerate(factors)]


def _einsum(factors: Sequence[tuple[str, Value]], result: str) -> Value:
    terms, values = zip(*factors)
    return values[0] if terms == (result,) else apply("Einsum", *values, equation=f"{','.join(terms)}->{result}")


def _factor_grad(term: str, x: Value, others: Sequence[tuple[str, Value]]) -> Value:
    """The product of the other factors and dy, at first with "..." in front and each letter of the term once."""
    letters, elsewhere = "".join(dict.fromkeys(_letters(term))), "".join(other for other, _ in others)
    plain = "..." * ("..." in term) + letters
    shared = "..." * ("..." in elsewhere) + "".join(letter for letter in letters if letter in elsewhere)
    product, like = _einsum(others, shared), _einsum([(term, x)], plain)
    if lacking := [axis for axis, letter in enumerate(letters, -len(letters)) if letter not in elsewhere]:
        product = apply("Unsqueeze", product, lacking)
    factors, result = [(plain, sum_to(expand_like(product, like), like))], ""
    spare = (letter for letter in string.ascii_letters if letter not in term)
    for letter in term:
        repeated = letter.isalpha() and letter in result
        result += next(spare) if repeated else letter
        if repeated:
            factors.append((letter + result[-1], identity_matrix(like, letters.index(letter) - len(letters))))
    return _einsum(factors, result)
