"""The emulator imitates CUDA graphs, with the ways in which one goes wrong."""

import contextlib

import numpy as np
import pytest

from opgraph.backends.gpu import CudaKernel
from opgraph.testing.emulator import EmulationError, count_transfers
from opgraph.testing.emulator.addresses import memory_at
from opgraph.testing.emulator.standin import xp

SCALE = CudaKernel("__global__ void scale(float* x, float by) { x[threadIdx.x] *= by; }", "scale")
pytestmark = pytest.mark.usefixtures("emulated")


def capture(work, pool=None):
    with xp.cuda.Stream() as stream, xp.cuda.using_allocator(pool.malloc) if pool else contextlib.nullcontext():
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
    return graph


def test_nothing_runs_until_the_replay_which_uses_the_recorded_addresses_and_scalars():
    first, y, pool = xp.arange(4, dtype="float32"), xp.zeros(4, "float32"), xp.cuda.MemoryPool()
    x, factor = first, 2.0

    def work():
        y[::-1] = (x + 1)[xp.arange(4)].reshape(2, 2).T.ravel()
        SCALE(1, 4, y, factor)

    graph = capture(work, pool)
    assert y.tolist() == [0] * 4 and pool.total_bytes() > 0
    x, factor = xp.zeros(4, "float32"), 5.0
    first += 10
    with count_transfers() as transfers:
        graph.launch()
    assert y.tolist() == [28, 24, 26, 22] and (transfers.replays, transfers.launches) == (1, 0)


@pytest.mark.parametrize("use", [lambda x: SCALE(1, 4, x, 2.0), lambda x: x.fill(1)], ids=["cuda", "array"])
def test_a_replay_on_freed_memory_is_an_error(use):
    arrays = [xp.ones(4, "float32")]
    graph = capture(lambda: use(arrays[0]))
    graph.launch()
    arrays.clear()
    with pytest.raises(EmulationError, match="freed"):
        graph.launch()


def test_temporaries_need_a_pool_that_lives_as_long_as_the_graph():
    x = xp.ones(4, "float32")
    with pytest.raises(EmulationError, match="freed"):
        capture(lambda: xp.add(x * 2, 1, out=x)).launch()


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: xp.unique(x),
        lambda x: xp.asarray([1, 2]),
        lambda x: x[[0, 1]],
        lambda x: x.set(np.ones((2, 2))),
        lambda x: xp.cuda.get_current_stream().synchronize(),
        lambda x: x @ x,
        lambda x: xp.linalg.det(x),
    ],
)
def test_a_wait_a_host_copy_and_cublas_are_errors_under_capture(work):
    x = xp.ones((2, 2))
    work(x)
    with pytest.raises(RuntimeError, match="captur"):
        capture(lambda: work(x))


def test_each_replay_draws_the_same_numbers():
    y, pool = xp.zeros(4), xp.cuda.MemoryPool()
    graph = capture(lambda: xp.copyto(y, xp.random.rand(4)), pool)
    first, second = ((graph.launch(), y.tolist()) for _ in range(2))
    assert first == second and len(set(first[1])) == 4


def test_a_raw_address_reaches_one_allocation_and_no_further():
    x = xp.arange(4, dtype="uint8")
    assert memory_at(x[1:].data.ptr, 3).tolist() == [1, 2, 3]
    with pytest.raises(EmulationError, match="one allocation"):
        memory_at(x.data.ptr, 5)
