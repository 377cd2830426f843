"""Sample sizes for a node's symbolic shapes, by which a kernel finds all the code that it can need."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from opgraph.backends.kernel import TensorInfo
from opgraph.dims import Binding, symbols_of

# Kernels choose their loops by whether a size is 1, odd, within a few vectors, or long enough to split among threads.
_LADDERS = ((0, 1, 2, 7, 64, 1 << 10, 1 << 18), (0, 1, 8, 64, 1 << 10), (0, 8, 1 << 10), (0, 8))
_MOST_SAMPLES = 4096
_MOST_ELEMENTS, _MOST_GROWTH = 1 << 22, 64  # a sample's tensors keep within either, the growth over the first sample
_LARGEST_LEAST = 1 << 10


def sample_operands(operands: Sequence[Any]) -> Iterator[list[Any]]:
    """Concrete versions of infos whose shapes are formulas, with no tensor empty. None if a rank is unknown.

    Each symbol climbs a ladder from the least value that it can have, in every combination with the others.
    """
    shapes = [x.shape for x in operands if x]
    if any(shape is None for shape in shapes):
        return
    names = sorted(symbols_of(*itertools.chain(*shapes)))
    ladder = next((steps for steps in _LADDERS if len(steps) ** len(names) <= _MOST_SAMPLES), _LADDERS[-1])
    rungs = [_rungs(name, names, shapes, ladder) for name in names]
    seen: set[tuple[tuple[int, ...], ...]] = set()
    limit = 0
    for values in itertools.islice(itertools.product(*rungs), _MOST_SAMPLES):
        sample = _evaluated(shapes, dict(zip(names, values)))
        if sample is None or sample in seen:
            continue
        seen.add(sample)
        largest = max(map(math.prod, sample))
        limit = limit or max(_MOST_ELEMENTS, _MOST_GROWTH * largest)
        if largest <= limit:
            concrete = iter(sample)
            yield [x and TensorInfo(x.dtype, next(concrete), x.data) for x in operands]


def _rungs(name: str, names: Sequence[str], shapes: Sequence[Any], ladder: Sequence[int]) -> list[int]:
    others = dict.fromkeys(names, _LARGEST_LEAST)
    least = next((n for n in range(_LARGEST_LEAST) if _evaluated(shapes, {**others, name: n})), 1)
    return sorted({least, *(max(least, 1) + step if step < 8 else max(least, step) for step in ladder)})


def _evaluated(shapes: Sequence[Any], values: dict[str, int]) -> tuple[tuple[int, ...], ...] | None:
    """The shapes at these values, unless one is then empty or makes no sense."""
    try:
        sample = tuple(map(Binding(values).shape, shapes))
    except ZeroDivisionError:
        return None
    return sample if all(size > 0 for shape in sample for size in shape) else None
