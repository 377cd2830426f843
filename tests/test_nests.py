"""Fused chains that read Slices in place, and sum their last axis."""

import numpy as np
import pytest

import opgraph as og
from opgraph.backends.choice import Settings
from opgraph.executor import Executable
from opgraph.passes.pipeline import lower

RNG = np.random.default_rng(0)


def stencil(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def distances(u):
    return ((u[:, None] - u[:3][None]) ** 2).sum(-1)


def columns(u):
    return u[:, :1] * u[-1:, -1:] - u[:, -1:]


def mean_ratio(u):
    return (u[:, 1:] / (abs(u[:, :-1]) + u[:, :1] ** 2)).mean(1, keepdims=True)  # 0 / 0 in the lanes past a row's end


@pytest.mark.parametrize("kernel", ["array", pytest.param("numba", marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", [stencil, distances, columns, mean_ratio])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nest_matches_numpy(function, kernel):
    g = og.trace(function, u="float32[H, W]")
    lowered = lower(g.draft.program(), Settings("cpu", 2))
    assert lowered.nodes[-1].op.op_name == "_Nest"
    executable = Executable(lowered, Settings("cpu", 2, tuned=False, kernels={"_Nest": kernel}))
    for shape in [(70, 131), (5, 2500), (40, 3), (3, 16), (1, 9), (4, 1), (0, 5), (3, 0)]:
        u = RNG.normal(size=shape).astype("float32")
        [got], expected = executable.call([u]), function(u)
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected, 2e-5, 2e-5, err_msg=str(shape))


def test_a_stencil_is_one_tuned_loop():
    u = RNG.normal(size=(70, 131)).astype("float32")
    fast = og.jit(stencil)
    np.testing.assert_allclose(fast(u), stencil(u), 1e-5, 1e-5)
    assert [line.split(": ")[-1] for line in fast.explain(u).splitlines()] == ["numba on cpu"]


def test_what_others_read_is_still_computed():
    def shared(u):
        part = u[1:]
        terms = part * part
        return part, terms, terms.sum(-1), (u[::2] + 1).sum(0)

    u = RNG.normal(size=(5, 4)).astype("float32")
    for got, expected in zip(og.jit(shared)(u), shared(u)):
        np.testing.assert_allclose(got, expected, 1e-5, 1e-5)
