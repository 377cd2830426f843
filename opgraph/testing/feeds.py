"""Values for a case's inputs."""

from __future__ import annotations

import enum
import math

import attrs
import numpy as np

from opgraph import dtypes
from opgraph.backends.device import HostArray
from opgraph.builder import Graph
from opgraph.dims import Binding
from opgraph.dtypes import DType
from opgraph.testing.comparing import float_range
from opgraph.testing.harness import Feeds
from opgraph.testing.spec_file import Case, TensorSpec
from opgraph.testing.spec_types import input_specs


class Flavour(enum.IntEnum):
    """What the values of an example are like, from the simplest on."""

    TIES = 0
    PLAIN = 1
    POSITIVE = 2
    WIDE = 3  # past the kinks of clipped activations, which lie at 3 or 6
    NEGATIVE = 4
    NAN = 5
    INFINITE = 6
    SPECIAL = 7  # NaN, infinities and zeros together
    LARGE = 8
    EXTREME = 9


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
    elif flavour == Flavour.WIDE:
        values = values * 5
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
