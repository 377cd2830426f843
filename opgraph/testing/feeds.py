"""Values for a case's inputs."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from opgraph import dtypes
from opgraph.backends.device import HostArray
from opgraph.builder import Graph
from opgraph.dims import Binding
from opgraph.dtypes import DType
from opgraph.infer.primitive import defines
from opgraph.testing.comparing import float_range
from opgraph.testing.spec_file import Case, TensorSpec
from opgraph.testing.spec_types import input_specs

Feeds: TypeAlias = dict[str, HostArray]


class Flavour(enum.IntEnum):
    """What the values of an example are like, from the simplest on."""

    TIES = 0
    PLAIN = 1
    POSITIVE = 2
    WIDE = 3  # past the kinks of clipped activations, which lie at 3 or 6
    LANDMARKS = 4  # exactly at the numbers that the operator mentions
    SPARSE = 5
    ZEROS = 6
    NEGATIVE = 7
    NAN = 8
    INFINITE = 9
    SPECIAL = 10  # NaN, infinities and zeros together
    SMALL = 11  # where an epsilon matters
    LARGE = 12  # where exp overflows float32
    HUGE = 13  # where it overflows float64
    EXTREME = 14


AT_KINKS = (Flavour.LANDMARKS, Flavour.TIES, Flavour.ZEROS, Flavour.SPARSE)
LARGE_VALUES = (Flavour.LARGE, Flavour.HUGE, Flavour.EXTREME)


def draw_feeds(
    case: Case,
    g: Graph,
    binding: Binding,
    rng: np.random.Generator,
    flavour: Flavour | None = None,
    landmarks: Sequence[float] = (),
) -> Feeds:
    """Values for each input of `g`. Without a flavour, floats are eighths: there are ties, and sums are exact."""
    specs, data = input_specs(case), data_inputs(g)
    blind = tuple(rng.integers(1, 6, rng.integers(0, 6)).tolist())
    feeds = {}
    for name, value in g.inputs.items():
        shape = blind if value.type.shape is None else binding.shape(value.type.shape)
        spec = specs.get(name) or TensorSpec("", value.dtype, None)
        if spec.values is not None:
            feeds[name] = spec.array(binding).reshape(shape)
        elif flavour is None or name not in data:
            feeds[name] = _in_type(_uniform(spec, shape, binding, rng), spec, binding)
        else:
            # A later input may be a box or a scale, with which a kernel's work grows.
            own = Flavour.LARGE if flavour == Flavour.HUGE and name != "input0" else flavour
            feeds[name] = _flavoured(spec, shape, binding, rng, own, landmarks)
    return feeds


def data_inputs(g: Graph) -> set[str]:
    """The inputs of a graph of one node that may hold anything: not sizes, axes, counts or indices."""
    node = g.draft.nodes[-1]
    op, names = node.op, set()
    decides_no_shape = not node.unknowns and all(y.type.shape is not None for y in node.outputs)
    deciding = () if decides_no_shape and defines(op, "infer_values") else node.wanted
    for index, tensor in enumerate(node.inputs):
        input = op.signature.input_at(index)
        if tensor is None or index in deciding or input.name in op.host_inputs:
            continue
        if tensor.type.dtype in dtypes.FLOATS:
            names.add(tensor.name)
        elif input.allowed:
            names.update([tensor.name] * (not set(input.allowed) <= set(dtypes.INDICES)))
        elif not node.unknowns and node.inputs[0] and node.inputs[0].type.dtype == tensor.type.dtype:
            names.add(tensor.name)
    return names


def free_inputs(case: Case, g: Graph) -> set[str]:
    """The data inputs for which the case gives neither values nor a range."""
    specs = input_specs(case)
    return {name for name in data_inputs(g) if name in specs and specs[name].values is None and not specs[name].span}


def _bounds(spec: TensorSpec, binding: Binding) -> tuple[Any, Any]:
    usual = (-2, 2) if spec.dtype in dtypes.FLOATS else (0, 2 if spec.dtype == dtypes.BOOL else 5)
    return spec.bounds(binding) or usual


def _uniform(
    spec: TensorSpec, shape: tuple[int, ...], binding: Binding, rng: np.random.Generator, parts: int = 8
) -> HostArray:
    """Values in the input's range. Floats are multiples of 1/parts where its ends are small whole numbers."""
    low, high = _bounds(spec, binding)
    if spec.dtype not in dtypes.FLOATS:
        drawn_as = np.uint64 if high > 2**63 else np.int64
        return np.asarray(rng.integers(low, max(high, low + 1), shape, drawn_as))
    if low % 1 == high % 1 == 0 and max(-low, high) < 2**40:
        return np.asarray(rng.integers(parts * int(low), max(parts * int(high), parts * int(low) + 1), shape) / parts)
    share = rng.integers(0, parts + 1, shape) / parts
    return np.asarray(low * (1 - share) + high * share)


def _in_type(values: Any, spec: TensorSpec, binding: Binding) -> HostArray:
    """The values in the input's dtype. A float that this rounds out of the input's range is put back inside."""
    array = np.array(values).astype(spec.dtype)
    if spec.dtype in dtypes.FLOATS and (bounds := spec.bounds(binding)):
        low, high = np.array(bounds, float).astype(spec.dtype)
        low, high = (
            np.nextafter(low, high) if float(low) < bounds[0] else low,
            np.nextafter(high, low) if float(high) > bounds[1] else high,
        )
        array[array < low], array[array > high] = low, high
    return array


def _flavoured(
    spec: TensorSpec,
    shape: tuple[int, ...],
    binding: Binding,
    rng: np.random.Generator,
    flavour: Flavour,
    landmarks: Sequence[float],
) -> HostArray:
    """Values stay in the input's range, if it has one."""
    dtype = spec.dtype
    if flavour == Flavour.TIES or (flavour == Flavour.SPECIAL and rng.random() < 0.5):
        values = rng.choice(_uniform(spec, (2,), binding, rng), shape)
    elif flavour in (Flavour.LANDMARKS, Flavour.ZEROS) and (marks := _marks(spec, binding, landmarks, flavour)):
        values = rng.permutation(np.resize(rng.permutation(marks), math.prod(shape))).reshape(shape)
    else:
        values = _uniform(spec, shape, binding, rng, parts=1000)
    if spec.span or dtype == dtypes.BOOL:
        return _in_type(values, spec, binding)
    array = np.array(_moved_to(np.asarray(values), dtype, rng, flavour)).astype(dtype)
    if array.size and (awkward := _awkward(dtype, flavour)):
        count = 1 if rng.random() < 0.5 else rng.integers(1, array.size + 1)
        array.flat[rng.integers(0, array.size, count)] = rng.choice(np.array(awkward, dtype), count)
    return array


def _marks(spec: TensorSpec, binding: Binding, landmarks: Sequence[float], flavour: Flavour) -> list[float]:
    """The landmarks that the input can hold."""
    marks = [0.0] if flavour == Flavour.ZEROS else landmarks
    if spec.dtype in dtypes.FLOATS:
        limit = math.sqrt(float_range(spec.dtype)[1])
        low, high = spec.bounds(binding) or (-limit, limit)
        return [mark for mark in marks if low <= mark < high]
    low, high = spec.bounds(binding) or (dtypes.limits(spec.dtype)[0], dtypes.limits(spec.dtype)[1] + 1)
    return [int(mark) for mark in marks if low <= mark < high and mark % 1 == 0]


def _moved_to(values: HostArray, dtype: DType, rng: np.random.Generator, flavour: Flavour) -> Any:
    """Ordinary values, moved to the signs and the magnitudes of a flavour."""
    is_float = dtype in dtypes.FLOATS
    match flavour:
        case Flavour.POSITIVE:
            return np.abs(values) + (0.125 if is_float else 1)
        case Flavour.WIDE:
            return values * 5
        case Flavour.SPARSE:
            return np.where(rng.random(values.shape) < 0.5, 0, values)
        case Flavour.NEGATIVE if dtype not in dtypes.UNSIGNED:
            return -np.abs(values) - 1
        case Flavour.SMALL:
            return values / (64 if dtype == dtypes.FLOAT16 else 1000) if is_float else values - 2 * (dtype.kind == "i")
        case Flavour.LARGE:
            return np.round(values * 60) if is_float else rng.integers(0, 128, values.shape)
        case Flavour.HUGE if is_float:
            return np.round(values * (120 if dtype == dtypes.FLOAT16 else 1000))
        case Flavour.HUGE:
            return rng.integers(-128 * (dtype.kind == "i"), 128, values.shape)
    return values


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
