"""`threads=` holds for NumPy's BLAS while a kernel runs, and no longer."""

import numpy as np
import pytest
import threadpoolctl

import opgraph as og
from opgraph.backends.cpu import blas, device


def blas_threads():
    return {library.num_threads for library in blas.BLAS_LIMITS._libraries}


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(device, "_PROCESSORS", 8)
    with threadpoolctl.threadpool_limits(3, user_api="blas"):
        if blas_threads() != {3}:
            pytest.skip("this BLAS has no limit to set")
        yield
        assert blas_threads() == {3}


@pytest.mark.parametrize(("threads", "size", "expected"), [(1, 64, 1), (2, 64, 2), (5, 64, 3), (1, 8, 3)])
def test_a_large_product_keeps_to_the_threads(threads, size, expected, monkeypatch):
    seen, matmul = [], np.matmul
    monkeypatch.setattr(np, "matmul", lambda *args, **out: seen.append(blas_threads()) or matmul(*args, **out))
    g = og.trace(lambda x: x @ x, x="float64[N, N]")
    [y] = og.compile(g, threads=threads).call([np.eye(size)])
    np.testing.assert_array_equal(y, np.eye(size))
    assert seen == [{expected}]


def test_a_users_kernel_is_limited_at_any_size_and_may_fail():
    @og.register_op("test::CountsThreads")
    class CountsThreads(og.Primitive):
        def infer_shape(self, ctx, x):
            return x.shape

    @og.register_kernel("test::CountsThreads")
    def count(xp, op, x):
        raise ValueError(f"saw {blas_threads()}")

    with pytest.raises(og.KernelError, match=r"saw \{1\}"):
        og.compile(og.trace(lambda x: CountsThreads()(x), x="float32[1]"), threads=1).call([np.ones(1, "float32")])


def test_limits_that_overlap_end_in_any_order():
    limits = blas.BLAS_LIMITS
    for step, threads, expected in [
        (limits.add, 2, 2),
        (limits.add, 1, 1),
        (limits.remove, 2, 1),
        (limits.remove, 1, 3),
    ]:
        step(threads)
        assert blas_threads() == {expected}
