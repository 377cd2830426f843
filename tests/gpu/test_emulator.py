"""CUDA source on the host: right answers from right kernels, and an error from each planted bug."""

import platform
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from opgraph.backends.gpu import CudaKernel
from opgraph.errors import DeviceError, KernelError
from opgraph.testing.emulator import EmulationError, thread_order, toolchain

HERE = Path(__file__).parent
ORDERS = ["forward", "reverse", 1]

X, T = np.random.default_rng(0).integers(1, 1000, 256, "int32"), np.arange(64)
# In the order of the enum in the source: grid, block, and the start of the output.
FEATURES = {
    "shuffles": (1, 64, X[np.r_[T // 8 * 8 + 3, T - 2 * (T % 16 >= 2), T + 5 * (T % 32 < 27), T ^ 2]]),
    "votes": (
        1,
        64,
        np.r_[(X[:64] % 3 == 0).reshape(2, 32).sum(1).repeat(32), 2 - T // 32, T % 32 // 4 * 4 + 1, [150] * 64],
    ),
    "barriers": (1, 64, X.reshape(4, 64)[:, ::-1].ravel()),
    "warp_barrier": (1, 64, X[T ^ 3]),
    "atomics": (3, 64, [3 * X[:64].sum(), X[:64].max(), 9, 1, np.float32(96).view("int32")]),
    "dynamic_shared": (1, 64, X[63 - T]),
    "vectors": (1, 64, np.c_[X[3::4], X[2::4], X[1::4], X[::4] * np.tile([2, 3, 5, 7], 16)].ravel()),
    "indices": ((1, 2, 3), (5, 4, 2), np.arange(240)),
    "padded_struct": (1, 64, X[63 - T] + 63 - T),
}
FEATURE = CudaKernel(HERE / "emulator_features.cu", "feature", range(len(FEATURES)))

BUGS = [
    (number, *match.groups())
    for number, line in enumerate((HERE / "emulator_bugs.cu").read_text().splitlines(), 1)
    if (match := re.search(r";  // (anywhere: )?(.*)", line))
]
BUG = CudaKernel(HERE / "emulator_bugs.cu", "bug", range(len(BUGS)))

SMALL = """
__global__ void arrive(int* count, int* order) { order[atomicAdd(count, 1)] = og::global_thread(); }
template <class T> __global__ void shift(const T* x, T* out) { out[threadIdx.x] = x[threadIdx.x + 1] * x[0]; }
"""
SHIFT = CudaKernel(SMALL, "shift", ["float32", "float64"])


def run_feature(device, name):
    grid, block, expected = FEATURES[name]
    out = device.xp.zeros(256, "int32")
    FEATURE[list(FEATURES).index(name)](grid, block, device.upload(X), out, shared_bytes=256)
    np.testing.assert_array_equal(out.get()[: len(expected)], expected)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", FEATURES)
def test_feature(gpu, name, order):
    with thread_order(order):
        run_feature(gpu, name)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("bug", range(len(BUGS)))
def test_planted_bug(emulated, bug, order):
    line, anywhere, message = BUGS[bug]
    parent = emulated.xp.ones(1024, "float32")  # an overrun stays inside this, where no guard page would see it
    with thread_order(order), pytest.raises(EmulationError, match=message) as caught:
        BUG[bug](2, 64, parent[128:256], parent[512:640], 0, shared_bytes=256)
    assert anywhere or f"at emulator_bugs.cu:{line}:" in str(caught.value)
    run_feature(emulated, "barriers")


@pytest.mark.parametrize("kernel", [FEATURE, BUG], ids=["features", "bugs"])
def test_the_sources_are_cuda(kernel):
    assert len(kernel.check([80])) == len(kernel.program.instances)


def test_orders(emulated):
    def arrivals(order):
        count, out = emulated.xp.zeros(1, "int32"), emulated.xp.zeros(300, "int32")
        with thread_order(order):
            CudaKernel(SMALL, "arrive")(3, 100, count, out)
        return out.tolist()

    forward = list(range(300))
    assert arrivals("forward") == forward and arrivals("reverse") == forward[::-1]
    assert sorted(arrivals(1)) == forward != arrivals(1) == arrivals(1) != arrivals(2)
    with pytest.raises(KernelError, match="thread order"):
        arrivals("backward")


def test_a_race_between_overlapping_arguments(emulated):
    x = emulated.xp.ones(9, "float32")
    with pytest.raises(EmulationError, match="race"):
        SHIFT["float32"](1, 4, x, x[2:])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 flushes")
@pytest.mark.parametrize(("dtype", "flushed"), [("float32", True), ("float64", False)])
def test_only_float32_subnormals_are_flushed(gpu, dtype, flushed):
    tiny = np.finfo(dtype).smallest_subnormal
    out = gpu.xp.ones(1, dtype)
    SHIFT[dtype](1, 1, gpu.upload(np.array([1, tiny], dtype)), out)
    assert (out.item() == 0) == flushed
    assert tiny * 2 > 0  # the host's mode is back


def test_threads_launch_at_once(emulated):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: run_feature(emulated, name), list(FEATURES) * 5))


def test_says_that_gxx_is_missing(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("OPGRAPH_CACHE_DIR", str(tmp_path))
    with pytest.raises(DeviceError, match=r"install g\+\+"):
        toolchain.build_runtime()


def test_says_that_the_headers_are_missing(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setenv("CUDA_PATH", str(tmp_path))
    with pytest.raises(DeviceError, match=r"opgraph\[emulator\]"):
        toolchain.build_kernels(SHIFT.program)
