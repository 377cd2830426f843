"""Sizes and values for a case's inputs."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping

import attrs
import numpy as np

from opgraph import dtypes
from opgraph.backends.device import HostArray
from opgraph.builder import Graph
from opgraph.dims import Binding, Condition, Truth, symbol
from opgraph.dtypes import DType
from opgraph.ir import Shape
from opgraph.testing.comparing import float_range
from opgraph.testing.harness import Feeds
from opgraph.testing.spec_file import Case, TensorSpec
from opgraph.testing.spec_types import input_specs

_MOST_ELEMENTS = 40_000
_MOST_SIZES = 6  # in an input that decides a shape, which may be their product
_NEARBY = [0, *(sign * step for step in range(1, 130) for sign in (1, -1))]


class Flavour(enum.IntEnum):
    """What the values of an example are like, from the simplest on."""

    TIES = 0
    PLAIN = 1
    POSITIVE = 2
    NEGATIVE = 3
    NAN = 4
    INFINITE = 5
    SPECIAL = 6  # NaN, infinities and zeros together
    LARGE = 7
    EXTREME = 8


class SizeSpace:
    """The values of a graph's symbols that meet its requirements and its assumptions."""

    def __init__(self, g: Graph) -> None:
        self.names = sorted({name for value in g.inputs.values() for name in value.type.symbols})
        self.lows = {name: int(g.draft.knowledge.facts.bounds(symbol(name))[0]) for name in self.names}
        node = g.draft.nodes[-1]
        self._limits = [(value.type.shape or (), _MOST_ELEMENTS) for value in (*g.inputs.values(), *g.outputs.values())]
        self._limits += [(x.type.shape or (), _MOST_SIZES) for index in node.wanted if (x := node.inputs[index])]
        self._conditions: list[Truth] = [entry.condition for entry in (*g.requirements, *g.assumptions)]
        self._conditions += [size >= 0 for value in g.inputs.values() for size in value.type.shape or ()]

    def above_lows(self, extras: Mapping[str, int]) -> Binding:
        return Binding({name: low + extras[name] for name, low in self.lows.items()})

    def broken(self, binding: Binding) -> list[Truth]:
        return [condition for condition in self._conditions if not _holds(binding, condition)]

    def nearest(self, binding: Binding) -> Binding | None:
        """Moves one symbol at a time to the closest value that breaks fewer conditions."""
        while broken := self.broken(binding):
            now, names = (
                binding.values,
                sorted({name for c in broken if isinstance(c, Condition) for name in c.symbols}),
            )
            moves = [(name, now[name] + step) for step in _NEARBY for name in names]
            moves += [(name, now[other]) for name in names for other in names]
            trials = (Binding(now | {name: size}) for name, size in moves if size >= self.lows[name])
            better = (
                trial
                for trial in trials
                if any(_holds(trial, condition) for condition in broken) and len(self.broken(trial)) < len(broken)
            )
            if (found := next(better, None)) is None:
                return None
            binding = found
        return binding

    def is_affordable(self, binding: Binding) -> bool:
        def count(shape: Shape) -> int:
            """As if no size were 0: a kernel may loop over the others."""
            return math.prod(max(binding.size(size), 1) for size in shape if binding.covers(size))

        return all(count(shape) <= most for shape, most in self._limits)


def _holds(binding: Binding, condition: Truth) -> bool:
    try:
        return not binding.covers(condition) or binding.holds(condition)
    except ZeroDivisionError:
        return False


def draw_feeds(
    case: Case, g: Graph, binding: Binding, rng: np.random.Generator, flavour: Flavour | None = None
) -> Feeds:
    """Without a flavour, floats are eighths, so that there are ties and sums are exact."""
    specs, data = input_specs(case), data_inputs(g)
    blind = tuple(rng.integers(1, 6, rng.integers(0, 6)).tolist())
    feeds = {}
    for name, value in g.inputs.items():
        shape = blind if value.type.shape is None else binding.shape(value.type.shape)
        spec = specs.get(name) or TensorSpec("", value.dtype, None)
        if spec.values is not None:
            feeds[name] = spec.array(binding).reshape(shape)
        elif flavour is None or name not in data:
            feeds[name] = _ordinary(spec, shape, binding, rng)
        else:
            feeds[name] = _flavoured(spec, shape, binding, rng, flavour)
    return feeds


def data_inputs(g: Graph) -> set[str]:
    """The inputs of a graph of one node that may hold anything: not sizes, axes, counts or indices."""
    node = g.draft.nodes[-1]
    op, names = node.op, set()
    for index, tensor in enumerate(node.inputs):
        input = op.signature.input_at(index)
        if tensor is None or index in node.wanted or input.name in op.host_inputs:
            continue
        if tensor.type.dtype in dtypes.FLOATS:
            names.add(tensor.name)
        elif input.allowed:
            names.update([tensor.name] * (not set(input.allowed) <= set(dtypes.INDICES)))
        elif not node.unknowns and node.inputs[0] and node.inputs[0].type.dtype == tensor.type.dtype:
            names.add(tensor.name)
    return names


def _span(spec: TensorSpec, binding: Binding) -> tuple[int, ...]:
    usual = (-2, 2) if spec.dtype in dtypes.FLOATS else (0, 2 if spec.dtype == dtypes.BOOL else 5)
    return binding.shape(spec.span or usual)


def _ordinary(spec: TensorSpec, shape: tuple[int, ...], binding: Binding, rng: np.random.Generator) -> HostArray:
    low, high = _span(spec, binding)
    if spec.dtype in dtypes.FLOATS:
        return np.asarray(rng.integers(8 * low, max(8 * high, 8 * low + 1), shape) / 8).astype(spec.dtype)
    return np.asarray(rng.integers(low, max(high, low + 1), shape)).astype(spec.dtype)


def _flavoured(
    spec: TensorSpec, shape: tuple[int, ...], binding: Binding, rng: np.random.Generator, flavour: Flavour
) -> HostArray:
    """Values stay in the input's range, if it has one."""
    dtype, (low, high) = spec.dtype, _span(spec, binding)
    if flavour == Flavour.TIES or (flavour == Flavour.SPECIAL and rng.random() < 0.5):
        values = rng.choice(_ordinary(spec, (2,), binding, rng), shape)
    elif dtype in dtypes.FLOATS:
        values = rng.integers(1000 * low, max(1000 * high, 1000 * low + 1), shape) / 1000
    else:
        values = _ordinary(spec, shape, binding, rng)
    if spec.span or dtype == dtypes.BOOL:
        return np.asarray(values).astype(dtype)
    if flavour == Flavour.POSITIVE:
        values = np.abs(values) + (0.125 if dtype in dtypes.FLOATS else 1)
    elif flavour == Flavour.NEGATIVE and dtype not in dtypes.UNSIGNED:
        values = -np.abs(values) - 1
    elif flavour == Flavour.LARGE:
        values = np.round(values * 60) if dtype in dtypes.FLOATS else rng.integers(0, 128, shape)
    array = np.array(values).astype(dtype)
    if array.size and (awkward := _awkward(dtype, flavour)):
        count = 1 if rng.random() < 0.5 else rng.integers(1, array.size + 1)
        array.flat[rng.integers(0, array.size, count)] = rng.choice(np.array(awkward, dtype), count)
    return array


def _awkward(dtype: DType, flavour: Flavour) -> list[float]:
    if dtype not in dtypes.FLOATS:
        lowest, highest = dtypes.limits(dtype)
        ends = [lowest, highest, lowest + 1, highest - 1, 0, *[-1] * (lowest < 0)]
        return ends if flavour in (Flavour.INFINITE, Flavour.SPECIAL, Flavour.EXTREME) else []
    tiny, huge = float_range(dtype)
    return {
        Flavour.NAN: [math.nan],
        Flavour.INFINITE: [math.inf, -math.inf],
        Flavour.SPECIAL: [math.nan, math.inf, -math.inf, 0.0, -0.0, -0.0],
        Flavour.EXTREME: [huge, -huge, tiny, -tiny],
    }.get(flavour, [])


def disturbed(case: Case, g: Graph, feeds: Feeds) -> list[Feeds]:
    """Feeds of the same shapes with higher values, and with lower ones, to run first."""
    specs, data = input_specs(case), data_inputs(g)
    wanted = {tensor.name for index in g.draft.nodes[-1].wanted if (tensor := g.draft.nodes[-1].inputs[index])}

    def moved(name: str, array: HostArray, step: int) -> HostArray:
        if name in wanted or name not in specs or not array.size:
            return array
        if array.dtype == dtypes.BOOL:
            return np.full_like(array, step > 0)
        if name not in data or specs[name].span:  # keep to values that are known to be valid
            return np.full_like(array, array.max() if step > 0 else array.min())
        with np.errstate(all="ignore"):
            return np.asarray(np.flip(array) + np.array(step).astype(array.dtype), order="C")

    return [{name: moved(name, array, step) for name, array in feeds.items()} for step in (3, -3)]


def with_free_data(case: Case, fed: Graph) -> Case:
    """The case with its first input left to be drawn, if that is plain floats."""
    first = case.inputs[0] if case.inputs else None
    if not first or first.values is None or first.has_formulas or first.dtype not in dtypes.FLOATS:
        return case
    if "input0" not in data_inputs(fed):
        return case
    free = attrs.evolve(first, text=first.text.split("=")[0].strip(), values=None)
    return attrs.evolve(case, inputs=(free, *case.inputs[1:]))
