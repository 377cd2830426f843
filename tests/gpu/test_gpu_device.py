import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest
from foreign_tensor import Foreign

from opgraph import dtypes
from opgraph.backends.gpu import CudaKernel, ErrorFlag
from opgraph.backends.gpu.device import GpuDevice
from opgraph.errors import DeviceError, FeedError, KernelError
from opgraph.testing.emulator import count_transfers, streams

REFUSE_NEGATIVES = CudaKernel(
    "__global__ void refuse(const float* x, og::ErrorFlag* negative) { if (x[threadIdx.x] < 0) negative->raise(); }",
    "refuse",
)
GOOD, BAD = np.ones(4, "float32"), np.array([1, -1, -1, 1], "float32")


def run(device, compute, *feeds, stream=None):
    stream = stream or device.open_stream(1)
    return stream.run(lambda given: [compute(stream, *map(device.adopt, given))], feeds)[0]


def checked_double(stream, x):
    stream.at("Double 'd'").fail_if(x < 0, "must not be negative", x)
    return x * 2


def checked_in_cuda(stream, x):
    REFUSE_NEGATIVES(1, x.size, x, ErrorFlag("must not be negative", stream.at("Double 'd'").node))
    return x * 2


@pytest.mark.parametrize("wrap", [np.asarray, list, Foreign, lambda x: x.astype(">f4")])
def test_host_feeds_give_numpy(gpu, wrap):
    result = run(gpu, checked_double, wrap(GOOD))
    assert type(result) is np.ndarray and result.tolist() == [2] * 4


@pytest.mark.parametrize("wrap", [lambda x: x, Foreign])
def test_device_feeds_stay_and_are_not_copied(gpu, wrap):
    x = gpu.upload(GOOD)
    assert run(gpu, lambda stream, a, b: b, GOOD, wrap(x)).data.ptr == x.data.ptr


def test_adopt_makes_contiguous_and_aligned(gpu):
    x = gpu.upload(np.arange(12, dtype="float32"))
    for view in (x[::2], x[1:], x.reshape(3, 4).T, x[3]):
        for feed in (view, view.get()):
            adopted = gpu.adopt(feed)
            assert adopted.flags.c_contiguous and adopted.data.ptr % 16 == 0
            assert adopted.tolist() == view.tolist()


@pytest.mark.parametrize("feed", ["text", None, [[1], [2, 3]], np.ones(2, "complex64")])
def test_adopt_refuses_what_is_no_tensor(gpu, feed):
    with pytest.raises(FeedError, match=r"cannot (use|read) this"):
        gpu.adopt(feed)


def test_adopt_refuses_another_card(emulated, monkeypatch):
    monkeypatch.setattr(emulated.xp.ndarray.device, "id", 1)
    with pytest.raises(FeedError, match="on GPU 1"):
        emulated.adopt(emulated.xp.ones(2))


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
@pytest.mark.parametrize("dtype", [dtypes.BOOL, dtypes.BFLOAT16, dtypes.INT64])
def test_carve_is_a_view(gpu, shape, dtype):
    arena = gpu.upload(np.zeros(256, "uint8"))
    gpu.carve(arena, 64, shape, dtype).fill(1)
    ones = np.ones(shape, dtype).tobytes()
    assert gpu.download(arena).tobytes() == bytes(64) + ones + bytes(192 - len(ones))


@pytest.mark.parametrize("compute", [checked_double, checked_in_cuda])
def test_a_flag_names_its_node_and_the_stream_goes_on(gpu, compute):
    stream = gpu.open_stream(1)
    with pytest.raises(KernelError, match=r"^Double 'd': must not be negative$"):
        run(gpu, compute, BAD, stream=stream)
    assert run(gpu, compute, GOOD, stream=stream).tolist() == [2] * 4


@pytest.mark.parametrize("first", [0, 255, 256, 599])
def test_the_earliest_of_many_failures_is_reported_with_one_read(emulated, first):
    def compute(stream, x):
        for i in range(600):
            stream.at(f"node {i}").fail_if(x * i >= first, "bad")
        return x

    with count_transfers() as transfers, pytest.raises(KernelError, match=f"^node {first}: bad"):
        run(emulated, compute, GOOD)
    assert (transfers.downloads, transfers.waits) == (2, 1)  # the flags and the result


@pytest.mark.parametrize(
    ("compute", "reads"), [(lambda stream, x: x + 1, 0), (checked_double, 1), (checked_in_cuda, 1)]
)
def test_a_run_waits_only_for_its_flag_and_host_outputs(emulated, compute, reads):
    for feed, copies in ((GOOD, 1), (emulated.upload(GOOD), 0)):
        with count_transfers() as transfers:
            run(emulated, compute, feed)
        assert (transfers.uploads, transfers.downloads, transfers.synchronizations) == (copies, copies + reads, 0)


@pytest.mark.parametrize(("feed", "error"), [(GOOD, ZeroDivisionError), (BAD, KernelError)])
def test_a_flag_outranks_a_later_exception(gpu, feed, error):
    stream, before = gpu.open_stream(1), gpu.xp.cuda.get_current_stream()
    with pytest.raises(error):
        run(gpu, lambda stream, x: (checked_double(stream, x), 1 / 0), feed, stream=stream)
    assert gpu.xp.cuda.get_current_stream() == before
    assert type(run(gpu, checked_double, GOOD, stream=stream)) is np.ndarray


@pytest.mark.parametrize("compute", [checked_double, checked_in_cuda])
def test_outside_a_run_a_flag_fails_at_once(gpu, compute):
    with pytest.raises(KernelError, match="negative"):
        compute(gpu.open_stream(1), gpu.upload(BAD))


def test_a_host_condition_fails_at_once(gpu):
    with pytest.raises(KernelError, match="negative"):
        checked_double(gpu.open_stream(1), BAD)


def test_a_bound_launch_uses_the_flags_of_each_run(gpu):
    x = gpu.upload(BAD)
    launch = REFUSE_NEGATIVES[()].bind(1, 4, x, ErrorFlag("negative"))
    stream = gpu.open_stream(1)
    with pytest.raises(KernelError, match="negative"):
        stream.run(lambda feeds: launch() or [], [])
    x.fill(1)
    assert stream.run(lambda feeds: launch() or [], []) == []


def test_a_nested_run_stays_on_the_device_and_keeps_the_outer_flag(gpu):
    def outer(stream, x):
        checked_double(stream, x)
        inner = run(gpu, lambda stream: checked_double(stream, gpu.xp.ones(4, "float32")))
        assert isinstance(inner, gpu.xp.ndarray)
        return inner + x

    assert run(gpu, outer, GOOD).tolist() == [3] * 4
    with pytest.raises(KernelError, match="negative"):
        run(gpu, outer, BAD)


def test_threads_have_their_own_flags(gpu):
    both_inside = threading.Barrier(2, timeout=60)

    def compute(stream, x):
        both_inside.wait()
        result = checked_in_cuda(stream, x)
        both_inside.wait()
        return result

    with ThreadPoolExecutor(2) as pool:
        good, bad = (pool.submit(run, gpu, compute, feed) for feed in (GOOD, BAD))
    assert good.result().tolist() == [2] * 4
    assert isinstance(bad.exception(), KernelError)


def test_a_run_is_ordered_between_the_callers_work(emulated, monkeypatch):
    cuda, log = emulated.xp.cuda, []
    monkeypatch.setattr(streams.Stream, "wait_event", lambda self, event: log.append((self, "after", event.stream)))
    with cuda.Stream() as caller:
        run(emulated, lambda stream, x: log.append(cuda.get_current_stream()), emulated.upload(GOOD))
    ours = log[1]
    assert ours is not caller and log == [(ours, "after", caller), ours, (caller, "after", ours)]


def test_a_run_ends_before_another_library_gets_its_tensor_back(emulated):
    feed = Foreign(emulated.upload(GOOD))
    with count_transfers() as transfers:
        run(emulated, lambda stream, x: x + 1, feed)
    assert (transfers.downloads, transfers.synchronizations) == (0, 1)


@pytest.mark.parametrize(("status", "advice"), [(35, "needs an NVIDIA driver"), (100, "needs an NVIDIA card")])
def test_says_whether_the_driver_or_the_card_is_missing(monkeypatch, status, advice):
    def count():
        raise cupy.cuda.runtime.CUDARuntimeError(status)

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", count)
    with pytest.raises(DeviceError, match=advice):
        GpuDevice()


def test_says_that_cupy_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=r"needs CuPy.*opgraph\[cuda13\]"):
        GpuDevice()


def test_importing_the_backend_and_the_emulator_leaves_cupy_alone():
    code = "import sys, opgraph.backends.gpu, opgraph.testing.emulator; sys.exit('cupy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
