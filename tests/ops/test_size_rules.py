"""Symbolic rules against plain references, at every small size: no formula is false, and no valid run is refused."""

import itertools
import math
import random

import numpy as np
import pytest

import opgraph as og
from opgraph import dims

MAX, MIN = 2**63 - 1, -(2**63)
SEEDS = range(4)


class Invalid(Exception):
    """A reference raises this for what ONNX does not allow."""


def need(condition):
    if not condition:
        raise Invalid


def hold(op, shape, parameters, reference, dtype="int64", reach=4, **attributes):
    """Apply `op` to an input of that shape, if any, and to parameters that are formulas of the sizes A, B and N."""

    def read(texts, value=lambda size: size):
        if isinstance(texts, list):
            return [read(text, value) for text in texts]
        return value(dims.parse_size(texts)) if isinstance(texts, str) else texts

    names = sorted(set(str([shape, parameters])) & set("ABN"))
    g = og.Graph()
    for name in names:
        g.input(name, "bool", (name,))
    data = [] if shape is None else [g.input("x", "float32", shape)]
    try:
        results = g.apply(op, *data, *(g.constant(read(texts), dtype) for texts in parameters), **attributes)
    except og.OpGraphError:
        exe = None
    else:
        results = results if isinstance(results, tuple) else (results,)
        g.output(**{f"y{index}": value for index, value in enumerate(results)})
        exe = og.compile(g, tuned=False)

    for sizes in itertools.product(range(reach + 1), repeat=len(names)):
        binding = dims.Binding(dict(zip(names, sizes)))
        where = f"{op}{attributes} of {shape}, {parameters} at {binding.values}"
        feeds = {name: np.zeros(size, bool) for name, size in zip(names, sizes)}
        if shape is not None:
            concrete = read(shape, binding.size)
            feeds["x"] = np.arange(1, math.prod(concrete) + 1, dtype="float32").reshape(concrete)
        try:
            expected = reference(*([feeds["x"]] if data else []), *read(parameters, binding.size))
        except Invalid:
            if exe:
                with pytest.raises(og.OpGraphError):
                    pytest.fail(f"{where} gives {exe.run(feeds)}")
            continue
        if not exe:
            # A graph may be refused if it works only where a computed size turns into Reshape's 0 or -1.
            target = parameters[0] if op == "Reshape" else []
            computed = [read(text, binding.size) for text in target if isinstance(text, str)]
            assert min(computed, default=1) <= 0, f"{where} is valid, but the graph was refused"
            continue
        try:
            actual = exe.run(feeds)
        except og.OpGraphError as error:
            pytest.fail(f"{where} is valid, but: {error}")
        assumed = all(binding.holds(a.condition) for a in g.assumptions if binding.covers(a.condition))
        expected = expected if isinstance(expected, list) else [expected]
        for value, y, wanted in zip(results, actual.values(), expected, strict=True):
            np.testing.assert_array_equal(y, wanted, where, strict=True)
            for size, real in zip(value.shape, wanted.shape, strict=True):
                assert not (assumed and binding.covers(size)) or binding.size(size) == real, f"{where}: {value.type}"


def slice_reference(x, starts, ends, axes, steps):
    [start], [end], [step], length = starts, ends, steps, len(x)
    need(step)
    start, end = (index + length if index < 0 else index for index in (start, end))
    if step > 0:
        start, end = min(max(start, 0), length), min(max(end, 0), length)
    else:
        start, end = min(max(start, 0), length - 1), min(max(end, -1), length - 1)
    return x[list(range(start, end, step))]


@pytest.mark.parametrize("step", [1, 2, 3, -1, -2, MAX, MIN])
def test_slice_with_constant_bounds(step):
    for start, end in itertools.product([MIN, -(2**31), -3, -1, 0, 2, 2**31 - 1, MAX], repeat=2):
        hold("Slice", ["N"], [[start], [end], [0], [step]], slice_reference, reach=6)


@pytest.mark.parametrize("seed", SEEDS)
def test_slice_with_computed_bounds(seed):
    rng = random.Random(seed)
    bounds = ["A", "-A", "A - 2", "N - A", "N", "N - 1", "-N", "N//2", "2*A - N", "-N - 1", 0, 1, -1, -2, MAX, MIN]
    for _ in range(25):
        step = rng.choice([1, 1, 1, 2, -1, -1, -3, "A", "A + 1", "-A - 1", "A - 2"])
        hold("Slice", ["N"], [[rng.choice(bounds)], [rng.choice(bounds)], [0], [step]], slice_reference)


@pytest.mark.parametrize(
    ("start", "end", "step", "formula"),
    [
        (0, MAX, 1, "N"),
        (2, MAX, 1, "max(N - 2, 0)"),
        (0, 8, 1, "min(N, 8)"),
        (-3, MAX, 1, "min(N, 3)"),
        (0, -1, 1, "max(N - 1, 0)"),
        (1, -1, 1, "max(N - 2, 0)"),
        (0, MAX, 2, "(N + 1)//2"),
        (1, MAX, 2, "N//2"),
        (-1, MIN, -1, "N"),
        (-1, MIN, -2, "(N + 1)//2"),
        (0, "A", 1, "min(A, N)"),
        ("A", MAX, 1, "max(N - A, 0)"),
        ("N//2", MAX, 1, "N - N//2"),
    ],
)
def test_slice_formulas_are_short(start, end, step, formula):
    g = og.Graph()
    x, _ = g.input("x", "float32", ("N",)), g.input("a", "bool", ("A",))
    start, end = (dims.parse_size(bound) if isinstance(bound, str) else bound for bound in (start, end))
    assert str(g.apply("Slice", x, [start], [end], [0], [step]).shape[0]) == str(dims.parse_size(formula))
    assert not g.requirements
    assert not g.assumptions


def reshape_reference(x, target, allowzero):
    need(min(target) >= -1 and target.count(-1) <= 1)
    sizes = list(target)
    if not allowzero:
        need(0 not in target[x.ndim :])
        sizes = [size or x.shape[axis] for axis, size in enumerate(target)]
    if -1 in sizes:
        # Sizes that stay in place cancel, so a -1 beside an empty batch has a meaning.
        same = [axis for axis, size in enumerate(sizes[: x.ndim]) if size == x.shape[axis]]
        total, rest = (math.prod(s for i, s in enumerate(shape) if i not in same) for shape in (x.shape, sizes))
        need(rest and total % rest == 0)
        sizes[sizes.index(-1)] = total // -rest
    need(math.prod(sizes) == x.size)
    return x.reshape(sizes)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("allowzero", [0, 1])
def test_reshape(seed, allowzero):
    rng = random.Random(seed)
    entries = [0, 0, -1, -1, -1, 1, 2, "A", "A", "N", "N", "A*N", "2*N", "N//2", "A - 1"]
    for _ in range(30):
        shape = rng.choices(["N", "A", "N", "A", 2, 1], k=rng.randint(1, 3))
        target = rng.choices(entries, k=rng.randint(1, 3))
        hold("Reshape", shape, [target], lambda x, t: reshape_reference(x, t, allowzero), reach=3, allowzero=allowzero)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
def test_split_into_a_number_of_parts(count):
    def reference(x):
        part = math.ceil(len(x) / count)
        need(part * (count - 1) <= len(x))
        return np.split(x, [part * index for index in range(1, count)])

    hold("Split", ["N"], [], reference, reach=17, num_outputs=count)


def test_split_into_sizes():
    def reference(x, sizes):
        need(min(sizes) >= 0 and sum(sizes) == len(x))
        return np.split(x, np.cumsum(sizes[:-1]))

    for sizes in itertools.product([0, 2, "A", "N - A", "N//2", "N - 2", "(N + 1)//2"], repeat=2):
        hold("Split", ["N"], [list(sizes)], reference)


@pytest.mark.parametrize("seed", SEEDS)
def test_expand(seed):
    def reference(x, shape):
        try:
            return x * np.ones(shape, x.dtype)
        except ValueError:
            raise Invalid from None

    rng = random.Random(seed)
    for _ in range(25):
        shape = rng.choices(["N", "A", 0, 1, 1, 2], k=rng.randint(0, 2))
        target = rng.choices(["N", "A", "A - 1", "min(N, 2)", "A + N", 0, 1, 2], k=rng.randint(1, 3))
        hold("Expand", shape, [target], reference, reach=3)


@pytest.mark.parametrize("dtype", ["int64", "int32", "float32", "float64"])
def test_range(dtype):
    def reference(*numbers):
        start, limit, delta = np.array(numbers, dtype)
        need(delta)
        count = math.ceil((float(limit) - float(start)) / float(delta))
        return start + np.arange(count).astype(dtype) * delta

    rng = random.Random(dtype)
    fractions = [0.5, -0.25, 0.1, 0.7] if "float" in dtype else []
    ends = [0, 0, 1, -1, 3, "N", "N", "A", "N - A", "-N", "N + 2", *fractions]
    for _ in range(50):
        delta = rng.choice([1, 1, 2, 3, -1, -2, "A", "-A", "A - 2", *fractions])
        hold("Range", None, [rng.choice(ends), rng.choice(ends), delta], reference, dtype)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode):
    def reference(x, pads):
        (before, after), length = pads, len(x)
        need(length + before + after >= 0)
        if mode == "constant" or length + before + after == 0:
            return np.array([x[i] if 0 <= i < length else 0 for i in range(-before, length + after)], x.dtype)
        kept = x[max(-before, 0) : max(length + min(after, 0), 0)]
        need(kept.size)
        return np.pad(kept, (max(before, 0), max(after, 0)), mode)

    for pads in itertools.product([0, 1, 5, -2, "A", "A - 2", "-N"], repeat=2):
        hold("Pad", ["N"], [list(pads)], reference, mode=mode)


def test_large_constants_keep_their_data():
    g, weights = og.Graph(), np.arange(1000.0)
    y = g.apply("Identity", g.apply("Constant", value=weights))
    np.testing.assert_array_equal(y.tensor.data, weights, strict=True)
    g.output(y=y)
    np.testing.assert_array_equal(og.compile(g).run({})["y"], weights, strict=True)


def test_known_elements_travel_beside_unknown_ones():
    g = og.Graph()
    x, fed = g.input("x", "float32", ("N",)), g.input("fed", "int64", ())
    sizes = g.apply("Concat", g.apply("Shape", x), g.apply("Unsqueeze", fed, [0]), axis=0)
    sizes = g.apply("Flatten", g.apply("Expand", g.apply("Identity", sizes), [1, 2]))
    sizes = g.apply("Pad", g.apply("Tile", g.apply("Squeeze", sizes), [2]), [1, -1], 3)
    sizes = g.apply("ScatterND", g.apply("GatherElements", sizes, [1, 2, 0, 2]), [[3]], [1])
    y = g.apply("ConstantOfShape", sizes)
    assert str(y.type) == "float32[N, u0, 3, 1]"
    g.output(y=y)
    assert og.compile(g).run({"x": np.ones(2, "float32"), "fed": np.array(5)})["y"].shape == (2, 5, 3, 1)
