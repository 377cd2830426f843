"""The back end gives the CPU's results, and keeps its promises, where CuPy is unlike NumPy."""

from types import SimpleNamespace

import cupy
import numpy as np
import pytest
from foreign_tensor import Foreign
from ml_dtypes import bfloat16

import opgraph as og
from opgraph import ops
from opgraph.backends.device import find_device
from opgraph.backends.gpu import CudaKernel, compiler, nvrtc
from opgraph.backends.gpu.device import GpuDevice
from opgraph.errors import DeviceError, FeedError, KernelError

X = np.array([[1, -2], [3, 0.5]], "float32")


def compiled(device, function, *arrays, **options):
    g = og.Graph()
    y = function(*(g.input(f"x{i}", x.dtype, x.shape) for i, x in enumerate(arrays)))
    g.output(**{f"y{i}": value for i, value in enumerate(y if isinstance(y, tuple) else [y])})
    return og.compile(g, device.name, **options)


def run(device, function, *arrays):
    return list(compiled(device, function, *arrays).run({f"x{i}": x for i, x in enumerate(arrays)}).values())


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.Where()(np.eye(2, dtype=bool), x, -x), [[1, 2], [-3, 0.5]]),
        (lambda x: ops.Trilu()(x), [[1, -2], [0, 0.5]]),
        (lambda x: ops.OneHot()(np.array([1]), 2, ops.Gather()(x, 1)), [[3, 0.5]]),
    ],
)
def test_selecting_keeps_bfloat16(gpu, function, expected):
    [y] = run(gpu, function, X.astype(bfloat16))
    assert y.dtype == bfloat16 and y.tolist() == expected


@pytest.mark.parametrize("dtype", og.dtypes.FLOATS, ids=str)
def test_a_scalar_keeps_the_sign_of_its_zero(gpu, dtype):
    zero = np.array(-0.0, dtype)
    assert run(gpu, lambda x: ops.Reciprocal()(x), zero) == [-np.inf]
    assert run(gpu, lambda x: x / zero, np.ones((), dtype)) == [-np.inf]
    assert np.signbit(run(gpu, lambda x: ops.Pad()(x, [1, 0], zero), -np.ones(1, dtype))[0]).all()


@pytest.mark.parametrize(("largest", "order"), [(True, [1, 2, 0, 3]), (False, [3, 0, 1, 2])])
def test_a_negative_nan_ranks_as_any_nan_does(gpu, largest, order):
    x = np.array([1, -np.nan, np.nan, -1], "float32")
    assert run(gpu, lambda x: ops.TopK(largest=largest)(x, [4]), x)[1].tolist() == order
    assert run(gpu, lambda x: ops.UniqueND()(x, outputs=2), x)[1].tolist() == [3, 0, 1, 2]


def test_the_stream_that_the_caller_uses_stays_current(gpu):
    cuda = gpu.xp.cuda
    before, mine = cuda.get_current_stream(), cuda.Stream(non_blocking=True)
    try:
        mine.use()
        executable = compiled(gpu, lambda x: x + X, X)
        assert cuda.get_current_stream() == mine
        executable.run({"x0": gpu.upload(X)})
        assert cuda.get_current_stream() == mine
        with cuda.Stream():
            pass
        assert cuda.get_current_stream() != mine  # which is why `with` alone will not do
    finally:
        before.use()


def test_a_pinned_feed_has_been_read_when_a_run_returns(emulated):
    xp = emulated.xp
    pinned = np.frombuffer(xp.cuda.alloc_pinned_memory(X.nbytes), X.dtype).reshape(X.shape)
    pinned[...] = X
    y = compiled(emulated, lambda a, b: a + b, X, X).run({"x0": pinned, "x1": emulated.upload(X)})["y0"]
    assert emulated.queue.unread == []
    with xp.cuda.Stream() as stream:
        xp.asarray(pinned)
    assert len(stream.unread) == 1 and y.tolist() == (2 * X).tolist()


def test_managed_memory_is_on_the_gpu(emulated):
    managed = Foreign(emulated.upload(X))
    managed.__dlpack_device__ = lambda: (13, 0)
    assert isinstance(ops.Relu()(managed), emulated.xp.ndarray)
    with pytest.raises(FeedError, match="on a GPU"):
        find_device("cpu").adopt(managed)
    assert compiled(emulated, ops.Relu(), X).run({"x0": managed})["y0"].get().tolist() == [[1, 0], [3, 0.5]]


def test_a_feed_may_speak_only_the_cuda_array_interface(gpu):
    x = gpu.upload(X)
    assert gpu.adopt(SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)).data.ptr == x.data.ptr
    feed = SimpleNamespace(__cuda_array_interface__=x.T.__cuda_array_interface__)
    assert compiled(gpu, ops.Relu(), X).run({"x0": feed})["y0"].get().tolist() == [[1, 3], [0, 0.5]]


def test_a_feed_that_does_not_fit_is_our_error(emulated):
    large, pool = np.zeros(1024, "float32"), emulated.xp.get_default_memory_pool()
    executable = compiled(emulated, ops.Relu(), large)
    pool.set_limit(size=1024)
    try:
        with pytest.raises(FeedError, match=r"does not fit in the GPU's free memory.*4,096 bytes"):
            executable.run({"x0": large})
    finally:
        pool.set_limit(size=0)


def test_a_masked_feed_is_refused(gpu):
    with pytest.raises(FeedError, match="mask"):
        gpu.adopt(np.ma.masked_less(X, 0))


def test_an_old_cupy_is_refused(monkeypatch):
    monkeypatch.setattr(cupy, "__version__", "14.0.1")
    with pytest.raises(DeviceError, match=r"needs CuPy 14\.1\.0 or later, not 14\.0\.1"):
        GpuDevice()


@pytest.mark.parametrize(("card", "architecture"), [(80, 80), (90, 90), (107, 103)])
def test_a_card_runs_code_for_an_earlier_one_of_its_generation(card, architecture):
    assert nvrtc._architecture_for(card) == architecture


def test_a_card_that_is_newer_than_nvrtc_runs_the_array_kernel(emulated, monkeypatch):
    monkeypatch.setattr(cupy.cuda, "Device", lambda: SimpleNamespace(compute_capability="990"))
    monkeypatch.setitem(compiler._TARGETS, emulated.xp.ndarray, compiler.Target(emulated.xp, nvrtc.compile_for_gpu))
    executable = compiled(emulated, ops.ArgMaxWithValue(axis=1), X)
    executable.warm_up()
    assert executable.run({"x0": X})["y1"].tolist() == [1, 3]
    assert "cuda declined: NVRTC 13.0 cannot compile for this card, which is sm_990" in executable.explain()


SHARING = CudaKernel(
    """
    template <int N> __global__ void share(int* out) {
        __shared__ int kept[N];
        extern __shared__ int more[];
        kept[*out] = 1;
        __syncthreads();
        *out = kept[0];
    }""",
    "share",
    [10 * 1024, 256],
)


def test_static_shared_memory_counts_towards_the_limit(gpu):
    for words, dynamic in [(10 * 1024, 8 * 1024), (256, 47 * 1024)]:
        out = gpu.xp.zeros((), "int32")
        SHARING[words](1, 1, out, shared_bytes=dynamic)
        assert out == 1
        with pytest.raises(KernelError, match=f"declares {4 * words} and shared_bytes adds {dynamic + 1}"):
            SHARING[words](1, 1, out, shared_bytes=dynamic + 1)


def test_nvrtcs_count_of_static_shared_memory_is_checked_too(monkeypatch):
    monkeypatch.setattr(cupy, "RawModule", lambda path: SimpleNamespace(get_function=lambda name: pytest.fail))
    monkeypatch.setattr(cupy.cuda, "Device", lambda: SimpleNamespace(compute_capability="90"))
    with pytest.raises(KernelError, match="declares 1024"):
        nvrtc.compile_for_gpu(SHARING.program, "share<256>").launch((1, 1, 1), (1, 1, 1), 48 * 1024, [None])


def test_cuda_source_saved_on_windows(gpu, tmp_path):
    (tmp_path / "k.cu").write_bytes("// \xe9\r\n__global__ void k(int* out) { *out = 7; }\r\n".encode("utf-16"))
    out = gpu.xp.zeros((), "int32")
    CudaKernel(tmp_path / "k.cu", "k")(1, 1, out)
    assert out == 7
