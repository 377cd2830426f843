"""Einsum as a chain of batched matrix products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

import attrs

from opgraph import ops
from opgraph.backends.array.common import array_kernel, widened
from opgraph.backends.device import Array, ArrayModule
from opgraph.ops.einsum import Labels


@attrs.frozen(eq=False)
class _Factor:
    """An array with a distinct label on each axis. No axis has size 1, so nothing is left to broadcast."""

    array: Array
    labels: Labels

    @classmethod
    def of(cls, x: Array, labels: Labels) -> _Factor:
        labels = [label for label, size in zip(labels, x.shape) if size != 1]
        x = x.reshape(tuple(size for size in x.shape if size != 1))
        while twice := next((label for label in labels if labels.count(label) > 1), None):
            first, second, *_ = (axis for axis, label in enumerate(labels) if label == twice)
            x = x.diagonal(0, first, second)
            labels = [label for axis, label in enumerate(labels) if axis not in (first, second)] + [twice]
        return cls(x, labels)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, self.array.shape))

    def summed_to(self, kept: Collection[str]) -> _Factor:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        array = self.array.sum(axis=axes, dtype=self.array.dtype) if axes else self.array
        return _Factor(array, [label for label in self.labels if label in kept])

    def grouped(self, *groups: Labels) -> Array:
        """Returns the array transposed and reshaped to one axis for each group of labels."""
        array, sizes = self.array.transpose([self.labels.index(x) for group in groups for x in group]), self.sizes
        return array.reshape([math.prod(sizes[label] for label in group) for group in groups])


def _contract(xp: ArrayModule, a: _Factor, b: _Factor, kept: set[str]) -> _Factor:
    a, b = a.summed_to(kept.union(b.labels)), b.summed_to(kept.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    multiply = xp.matmul if inner else xp.multiply
    array = multiply(a.grouped(batch, rows, inner), b.grouped(batch, inner, columns))
    labels, sizes = batch + rows + columns, a.sizes | b.sizes
    return _Factor(array.reshape([sizes[label] for label in labels]), labels)


def _cheapest_pair(factors: Sequence[_Factor], result: Labels) -> tuple[_Factor, _Factor, set[str]]:
    """Returns the two factors with the smallest product, and the labels that are still needed after it."""
    pairs = (
        (a, b, set(result).union(*(other.labels for other in factors if other not in (a, b))))
        for a, b in itertools.combinations(factors, 2)
    )
    return min(pairs, key=lambda p: math.prod(n for label, n in (p[0].sizes | p[1].sizes).items() if label in p[2]))


@array_kernel("Einsum")
def einsum(xp: ArrayModule, op: ops.Einsum, *inputs: Array, out: Array) -> None:
    labels, result = op.labels([x.ndim for x in inputs])
    factors = list(map(_Factor.of, map(widened, inputs), labels))
    while len(factors) > 1:
        a, b, kept = _cheapest_pair(factors, result)
        factors = [other for other in factors if other not in (a, b)] + [_contract(xp, a, b, kept)]
    total = factors[0].summed_to(result)
    out[...] = total.grouped(*([label] if label in total.labels else [] for label in result))
