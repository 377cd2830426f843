"""The elements of a small tensor, as formulas of the sizes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import attrs
import numpy as np

from opgraph.dims import Binding, Condition, Expr, Size
from opgraph.dtypes import DType

MAX_ELEMENTS = 256  # of a tensor that inference follows element by element, or computes from constants


@attrs.frozen(eq=False)
class Ratio:
    """A float: numerator/denominator, exactly if `exact`, and otherwise rounded once to its dtype."""

    numerator: Size
    denominator: int = 1
    exact: bool = True

    def __repr__(self) -> str:
        return str(self.numerator) if self.denominator == 1 else f"({self.numerator})/{self.denominator}"


Element: TypeAlias = Any  # an int or Expr, a bool or Condition, a float or Ratio; None if unknown
Elements: TypeAlias = np.ndarray[Any, np.dtype[np.object_]]


def as_elements(items: Iterable[Element], shape: tuple[int, ...] = (-1,)) -> Elements:
    return np.fromiter(items, object).reshape(shape)


def is_constant(element: Element) -> bool:
    return isinstance(element, int | float)


def evaluate_element(element: Element, binding: Binding) -> Element:
    """The number that an element is at these sizes; None if it is unknown."""
    if isinstance(element, Expr):
        return binding.size(element)
    if isinstance(element, Ratio):
        return binding.size(element.numerator) / element.denominator
    return binding.holds(element) if isinstance(element, Condition) else element


def evaluate_elements(elements: Elements, dtype: DType, binding: Binding) -> np.ndarray[Any, Any]:
    return np.array([evaluate_element(element, binding) for element in elements.flat], dtype).reshape(elements.shape)
