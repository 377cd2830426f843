"""Makes up sizes that a model accepts, and inputs of those sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from opgraph import dtypes
from opgraph.backends.device import HostArray
from opgraph.builder.draft import Draft
from opgraph.dims import Binding, Size, Truth
from opgraph.dims.search import nearest_sizes
from opgraph.errors import FeedError, KernelError, OpGraphError
from opgraph.ir import Tensor

_LARGEST_SUMMED = 1024  # of the static sizes that are added to a length
_LARGEST_BATCH = 3
_MOST_RETRIED = 4
_LARGEST_SETTING = 4  # elements of an input that is taken for a setting, such as a speed or a count
_MOST_ELEMENTS = 2**31


def sizes_to_try(draft: Draft, near: int, given: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Values for the inputs' symbols that meet the requirements, and where possible are just above `near`.

    A model may also compute indices from one size and look them up in another, which no requirement states. So
    the later choices let each size in turn be the sum of the others, as a mask's length is, and then larger still.
    """
    shapes = [tensor.type.shape for tensor in draft.inputs if tensor.type.shape]
    names = list(dict.fromkeys(name for shape in shapes for size in shape for name in _symbols(size)))
    batches = {name for shape in shapes if len(shape) > 1 for name in _symbols(shape[0])}
    steps = itertools.count(near + 1, 3) if near > 1 else itertools.repeat(near)
    preferred = {name: min(near, _LARGEST_BATCH) if name in batches else next(steps) for name in names}
    first = _choose(draft, preferred, given)
    yield first
    lengths = [name for name in names if name not in batches]
    fixed = sum({size for shape in shapes for size in shape if isinstance(size, int) and size < _LARGEST_SUMMED})
    for extra, name in itertools.product((0, fixed), lengths[:_MOST_RETRIED]):
        if name not in given and (total := sum(first[other] for other in lengths if other != name) + extra):
            yield _choose(draft, first | {name: total}, given)


def is_bad_data(error: OpGraphError) -> bool:
    """Whether a kernel refused its data, such as an index out of range, and did not itself go wrong."""
    return isinstance(error, KernelError) and isinstance(error.__cause__, KernelError)


def _choose(draft: Draft, preferred: dict[str, int], given: Mapping[str, int]) -> dict[str, int]:
    knowledge, names = draft.knowledge, preferred.keys()
    formulas = [size for tensor in draft.inputs for size in tensor.type.shape or () if _symbols(size)]
    required = [entry.condition for entry in knowledge.requirements if entry.condition.symbols <= names]
    wished: list[Truth] = [entry.condition for entry in knowledge.assumptions]
    wished += [size >= 1 for size in formulas]
    possible = [size >= 0 for size in formulas]
    for conditions in ([*required, *wished], [*required, *possible]):
        if (sizes := nearest_sizes(conditions, preferred, given)) is not None:
            return sizes
    listed = "; ".join(map(str, required))
    raise FeedError(f"found no sizes that meet the model's requirements ({listed}); give some with --dim")


def sizes_of(draft: Draft, feeds: Mapping[str, HostArray]) -> dict[str, int]:
    """The symbols that some of the feeds settle."""
    binding, fed = Binding(), [tensor for tensor in draft.inputs if tensor.name in feeds]
    binding.solve(pair for tensor in fed for pair in zip(tensor.type.shape or (), feeds[tensor.name].shape))
    return binding.values


def random_feed(tensor: Tensor, sizes: Mapping[str, int], rng: np.random.Generator) -> HostArray:
    """Tame values, since real models use their inputs as indices, lengths and divisors."""
    dtype = tensor.type.dtype
    if tensor.type.shape is None:
        raise FeedError(f"the input {tensor.name!r} has no shape; give one, as in --input '{tensor.name}={dtype}[2,3]'")
    shape = Binding(sizes).shape(tensor.type.shape)
    if math.prod(max(size, 1) for size in shape) > _MOST_ELEMENTS:
        raise FeedError(f"the input {tensor.name!r} is too large to make up, at {list(shape)}")
    is_setting = len(shape) <= 1 and math.prod(shape) <= _LARGEST_SETTING
    if dtype in dtypes.FLOATS:
        return np.asarray(rng.uniform(0.5, 1, shape) if is_setting else rng.uniform(-1, 1, shape)).astype(dtype)
    if is_setting or "mask" in tensor.name.lower():
        return np.ones(shape, dtype)
    return np.asarray(rng.integers(0, 2, shape)).astype(dtype)


def _symbols(size: Size) -> list[str]:
    return [] if isinstance(size, int) else sorted(size.symbols)
