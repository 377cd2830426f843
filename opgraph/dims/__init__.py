"""Symbolic sizes: formulas over named symbols, conditions on them, and proofs. Knows no tensor."""

from opgraph.dims.expr import Expr, Size, product, same, sum_of, symbol, symbols_of  # isort: skip
from opgraph.dims.binding import Binding
from opgraph.dims.condition import Condition, Truth, all_of, any_of, negate
from opgraph.dims.division import ceil_div
from opgraph.dims.extrema import broadcast, maximum, minimum
from opgraph.dims.facts import Facts
from opgraph.dims.parser import parse_condition, parse_size
from opgraph.dims.real import Real
from opgraph.dims.surroundings import oracle

__all__ = [
    "Binding",
    "Condition",
    "Expr",
    "Facts",
    "Real",
    "Size",
    "Truth",
    "all_of",
    "any_of",
    "broadcast",
    "ceil_div",
    "maximum",
    "minimum",
    "negate",
    "oracle",
    "parse_condition",
    "parse_size",
    "product",
    "same",
    "sum_of",
    "symbol",
    "symbols_of",
]
