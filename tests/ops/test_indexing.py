"""Gathers and scatters against loops over their elements, in every dtype and on both devices."""

import functools
import math
from fractions import Fraction

import numpy as np
import pytest

import opgraph as og
from opgraph import dtypes

pytestmark = pytest.mark.parametrize("device", ["cpu", "gpu-emulated"])
COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
REDUCTIONS = [(r, dtype) for r in [*COMBINE, "mean"] for dtype in dtypes.ALL if (r, dtype) != ("mean", dtypes.BOOL)]


def run(device, op, *arrays, **attributes):
    g, feeds = og.Graph(), {f"x{index}": array for index, array in enumerate(arrays)}
    g.output(y=g.apply(op, *(g.input(name, x.dtype, x.shape) for name, x in feeds.items()), **attributes))
    return og.compile(g, device).run(feeds)["y"]


def draw(rng, shape, dtype):
    """Integers that overflow when combined; floats that do not round."""
    if dtype in dtypes.INTEGERS:
        return rng.integers(*dtypes.limits(dtype), shape, dtype, endpoint=True)
    return rng.choice([-1, 0, 1, 1, 2], shape).astype(dtype)


def reduced(reduction, group, dtype):
    if reduction != "mean":
        return functools.reduce(COMBINE[reduction], group)
    mean = sum(Fraction(value.item()) for value in group) / len(group)
    return float(mean) if dtype in dtypes.FLOATS else math.floor(mean)


@pytest.mark.parametrize(("reduction", "dtype"), REDUCTIONS, ids=str)
def test_scatters_reduce_repeated_indices(device, reduction, dtype):
    rng = np.random.default_rng(0)
    x, updates, indices = draw(rng, (4, 3), dtype), draw(rng, (11, 3), dtype), rng.choice([0, -4, 1, -1], (11, 3))

    def expected(rows):
        groups = ([x[i, j], *updates[rows[:, j] % 4 == i, j]] for i, j in np.ndindex(x.shape))
        return np.array([reduced(reduction, group, dtype) for group in groups], dtype).reshape(x.shape).tolist()

    assert run(device, "ScatterElements", x, indices, updates, reduction=reduction).tolist() == expected(indices)
    rows = indices[:, :1].copy()
    assert run(device, "ScatterND", x, rows, updates, reduction=reduction).tolist() == expected(rows.repeat(3, 1))


@pytest.mark.parametrize("seed", range(12))
def test_gather_elements_reads_where_scatter_elements_writes(device, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 5, rng.integers(1, 5))
    x, axis = rng.random(shape), int(rng.integers(-len(shape), len(shape)))
    distinct = np.argsort(rng.random(shape), axis)[tuple(map(slice, rng.integers(1, shape + 1)))]
    indices = (distinct - shape[axis] * rng.integers(0, 2, distinct.shape)).astype("int32")
    gathered, scattered = np.empty(indices.shape), x.copy()
    for place in np.ndindex(indices.shape):
        source = list(place)
        source[axis] = indices[place]
        gathered[place] = x[tuple(source)]
        scattered[tuple(source)] *= -1
    np.testing.assert_array_equal(run(device, "GatherElements", x, indices, axis=axis), gathered, strict=True)
    np.testing.assert_array_equal(run(device, "ScatterElements", x, indices, -gathered, axis=axis), scattered)


@pytest.mark.parametrize("seed", range(20))
def test_gather_nd(device, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 4, rng.integers(1, 5))
    shared = int(rng.integers(len(shape)))
    limits = shape[shared : rng.integers(shared, len(shape)) + 1]
    x, rows = rng.random(shape), (*shape[:shared], *rng.integers(1, 4, rng.integers(3)))
    indices = rng.integers(-limits, limits, (*rows, len(limits)))
    slices = np.array([x[(*place[:shared], *indices[place])] for place in np.ndindex(rows)])
    expected = slices.reshape(rows + slices.shape[1:])
    np.testing.assert_array_equal(run(device, "GatherND", x, indices, batch_dims=shared), expected, strict=True)
