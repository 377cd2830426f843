"""Infinities, NaN, zeros and huge numbers: every shortcut gives what C does, and tuned kernels what plain ones do."""

import itertools

import numpy as np
import pytest

import opgraph as og
from opgraph import ops


def direct_convolution(x, w, bias):
    """A 3x3 convolution padded by 1, summed in float64."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    with np.errstate(all="ignore"):
        sums = np.einsum("nchwij,fcij->nfhw", windows.astype("float64"), w.astype("float64"))
        return (sums + bias[:, None, None]).astype("float32")


@pytest.mark.parametrize(
    ("inside", "special"), [*itertools.product("xw", [np.inf, -np.inf, np.nan]), ("x", 3e38), ("x", -3e38)]
)
def test_winograd_is_finite_and_infinite_where_the_direct_sum_is(special, inside):
    rng = np.random.default_rng(0)
    x, w = rng.uniform(0.5, 1, (2, 32, 13, 11)).astype("float32"), rng.uniform(0.5, 1, (37, 32, 3, 3)).astype("float32")
    bias = rng.uniform(0, 9, 37).astype("float32")
    if inside == "x":
        x[0, 3, 4, 5] = x[1, 31, 12, 10] = x[1, 0, 0, 0] = special
    else:
        w[36, 1, 0, 2] = w[2, 5, 1, 1] = special
    g = og.Graph()
    g.output(y=ops.Relu()(ops.Conv(pads=[1] * 4)(g.input("x", "float32[N, 32, 13, 11]"), w, bias)))
    one, three = (og.compile(g, threads=n) for n in (1, 3))
    y = one.run({"x": x})["y"]
    assert "winograd" in one.explain()
    np.testing.assert_allclose(y, np.maximum(direct_convolution(x, w, bias), 0), rtol=1e-5)
    np.testing.assert_array_equal(three.run({"x": x})["y"], y)
