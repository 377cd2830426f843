"""The launcher, the common header, and the compile check."""

import re
import struct
from types import SimpleNamespace

import cupy
import numpy as np
import pytest

from opgraph import dtypes
from opgraph.backends.cache import cached_build
from opgraph.backends.gpu import CudaKernel, cap_grid, nvrtc
from opgraph.errors import KernelError
from opgraph.testing.emulator.host_compiler import compile_for_host

SOURCE = """
using namespace og;

template <class T> __global__ void scale(const T* __restrict__ x, Accumulator<T> factor, T* out, i64 n) {
    for (i64 i = global_thread(); i < n; i += grid_threads()) out[i] = convert<T>(widen(x[i]) * factor);
}

template <class T> __global__ void facts(T* out, const f64* x) {
    out[0] = lowest<T>(), out[1] = highest<T>(), out[2] = convert<T>(*x);
    out[3] = convert<T>(is_nan(convert<f16>(x[1])));
}

struct Window { i32 size, stride; };

__global__ void mixed(f64* out, i32 a, u8 b, bool c, bf16 d, Window w, const Pack<f32>* packs, const void* raw) {
    out[0] = a, out[1] = b, out[2] = c, out[3] = widen(d), out[4] = w.stride, out[5] = packs ? (*packs)[3] : -1;
}

template <int Add, bool Negate> __global__ void width(i32* out) {
    if (global_thread() == 0) *out = (Negate ? -1 : 1) * i32(gridDim.x + Add);
}
"""
SCALE = CudaKernel(SOURCE, "scale", dtypes.FLOATS, grid_stride=True)
FACTS = CudaKernel(SOURCE, "facts", dtypes.ALL)
MIXED = CudaKernel(SOURCE, "mixed")
WIDTH = CudaKernel(SOURCE, "width", [(0, False), (10, True)], grid_stride=True)


def mixed_arguments(xp, **changes):
    window = np.array([3, 2], "int32")
    given = {"out": xp.zeros(6), "a": -5, "b": np.uint8(200), "c": True, "d": 1.5, "w": window, "packs": None}
    return list((given | {"raw": xp.zeros(1, bool)} | changes).values())


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
def test_a_template_over_dtypes(gpu, dtype):
    x, out = gpu.upload(np.arange(100).astype(dtype)), gpu.empty((100,), dtype)
    SCALE[dtype](2, 32, x, 0.5, out, x.size)
    assert out.tolist() == [i / 2 for i in range(100)]


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_limits_and_conversions_of_the_header(gpu, dtype):
    out = gpu.empty((4,), dtype)
    FACTS[dtype](1, 1, out, gpu.upload(np.array([100.5, np.nan])))
    assert out.tolist() == [*dtypes.limits(dtype), np.array(100.5).astype(dtype).item(), 1]


def test_each_kind_of_argument_arrives(gpu):
    for packs, last in ((None, -1), (gpu.upload(np.arange(4, dtype="float32")), 3)):
        arguments = mixed_arguments(gpu.xp, packs=packs)
        MIXED(1, 1, *arguments)
        assert arguments[0].tolist() == [-5, 200, 1, 1.5, 2, last]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("out", lambda xp: xp.zeros(6, "float32"), "1 must be an array of float64; got a device array float32[6]"),
        ("out", lambda xp: np.zeros(6), "1 must be a device array or None; got a NumPy array"),
        ("out", lambda xp: xp.zeros(12)[::2], "1 must be a C-contiguous array"),
        ("a", lambda xp: np.int64(1), "2 must be a Python int or a NumPy int32; got np.int64(1)"),
        ("a", lambda xp: 1.0, "2 must be a Python int"),
        ("a", lambda xp: xp.zeros((), "int32"), "2 must be a Python int"),
        ("a", lambda xp: 2**31, "2 must be a value in the range of int32"),
        ("b", lambda xp: -1, "3 must be a value in the range of uint8"),
        ("c", lambda xp: 1, "4 must be a Python bool"),
        ("d", lambda xp: np.float64(1), "5 must be a Python float or a NumPy bfloat16"),
        ("w", lambda xp: np.zeros(2, "int64"), "6 must be a NumPy record or array of 8 bytes"),
        ("packs", lambda xp: xp.zeros(8, "float32")[1:], "7 must be an array aligned to 16 bytes"),
        ("extra", lambda xp: 0, "bool, bfloat16, struct, const void*, const void*) takes 8 arguments, not 9"),
    ],
)
def test_wrong_arguments(gpu, name, value, message):
    with pytest.raises(KernelError, match=re.escape(message)):
        MIXED(1, 1, *mixed_arguments(gpu.xp, **{name: value(gpu.xp)}))


@pytest.mark.parametrize(
    ("grid", "block", "shared_bytes", "message"),
    [
        ((1, 65536), 1, 0, "grid.y must be from 0 to 65535"),
        (2**31, 1, 0, "grid.x"),
        (-1, 1, 0, "grid.x"),
        (1.0, 1, 0, "must be an int"),
        ((1, 1, 1, 1), 1, 0, "up to three"),
        (1, 0, 0, "block.x must be from 1"),
        (1, (1, 1, 65), 0, "block.z"),
        (1, (64, 32), 0, "at most 1024 threads"),
        (1, 1, 48 * 1024 + 1, "shared_bytes"),
    ],
)
def test_launch_limits(gpu, grid, block, shared_bytes, message):
    with pytest.raises(KernelError, match=message):
        MIXED(grid, block, *mixed_arguments(gpu.xp), shared_bytes=shared_bytes)


def test_an_empty_grid_does_nothing(gpu):
    arguments = mixed_arguments(gpu.xp)
    MIXED((1, 0), 1, *arguments)
    assert not arguments[0].any()


def test_the_cap_holds_for_grid_stride_kernels_only(gpu):
    out = gpu.empty((), dtypes.INT32)
    launch = WIDTH[10, True].bind(7, 1, out)
    with cap_grid(2):
        launch()
        assert int(out) == -12
        CudaKernel(SOURCE, "width", [(0, False), (10, True)])[0, False](7, 1, out)
        assert int(out) == 7
    launch()
    assert int(out) == -17


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: SCALE["int32"], r"scale<og::i32> is not among the kernel's instances: scale<og::f16>"),
        (lambda: SCALE(1, 1), "not among"),
        (lambda: WIDTH[0, False](1, 1, np.zeros(1, "int32")), "needs a device array"),
        (lambda: CudaKernel(None, "k"), "CUDA text or a path"),
        (lambda: CudaKernel(SOURCE, "scale<float>"), "name"),
        (lambda: CudaKernel(SOURCE, "scale", "float32"), "must be a list"),
        (lambda: CudaKernel("absent.cu", "k").check(), "cannot read CUDA source"),
        (lambda: CudaKernel(SOURCE, "absent").check(), "absent"),
        (lambda: cap_grid(0).__enter__(), "cap"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(KernelError, match=message):
        misuse()


def test_a_changed_header_is_compiled_again(gpu, tmp_path):
    (tmp_path / "k.cu").write_text('#include "n.cuh"\n#include "n.cuh"\n__global__ void k(int* out) { *out = n; }')
    out = gpu.empty((), dtypes.INT32)
    for n in (1, 2):
        (tmp_path / "n.cuh").write_text(f'#pragma once\n#include "opgraph.cuh"\nconstexpr og::i32 n = {n};')
        CudaKernel(tmp_path / "k.cu", "k")(1, 1, out)
        assert int(out) == n


def test_a_compile_error_gives_the_line(gpu):
    broken = CudaKernel('#include "opgraph.cuh"\n\n__global__ void k(int* out) { *out = nope; }', "k")
    for attempt in (broken.check, lambda: broken(1, 1, gpu.xp.zeros(1, "int32"))):
        with pytest.raises(KernelError, match=r"k\.cu[:(]3.*nope"):
            attempt()


@pytest.mark.parametrize("kernel", [SCALE, FACTS, MIXED, WIDTH], ids=lambda kernel: kernel.name)
def test_nvrtc_compiles_each_instance_and_finds_the_parameters_that_gxx_does(kernel):
    reports = kernel.check()
    assert [(r.architecture, r.instance) for r in reports] == [
        (a, i) for a in (80, 90) for i in kernel.program.instances
    ]
    for report in reports:
        elf = report.cubin.read_bytes()
        assert report.registers > 0 and elf.startswith(b"\x7fELF")
        table, entry_size, entries = struct.unpack_from("<Q14xHH", elf, 32)  # of the program headers, which come last
        assert entries and table + entry_size * entries <= len(elf)
        assert report.parameters == compile_for_host(kernel.program, report.instance).parameters


def test_a_planted_spill_fails_the_check():
    source = """
    template <int N> __global__ void __launch_bounds__(1024, 2) hoard(volatile float* x) {
        float kept[N];
        #pragma unroll
        for (int i = 0; i < N; ++i) kept[i] = x[i];
        #pragma unroll
        for (int i = 0; i < N; ++i) x[i] = kept[N - 1 - i];
    }"""
    with pytest.raises(
        KernelError, match=r"^hoard<64> spills \d+ bytes on sm_80; hoard<64> spills \d+ bytes on sm_90$"
    ):
        CudaKernel(source, "hoard", [2, 64]).check()


def test_a_gpu_would_load_the_checked_cubin(monkeypatch):
    calls = []

    def module(path):
        return SimpleNamespace(get_function=lambda name: lambda *a, **kw: calls.append((path, name, a, kw)))

    monkeypatch.setattr(cupy, "RawModule", module)
    monkeypatch.setattr(cupy.cuda, "Device", lambda: SimpleNamespace(compute_capability="90"))
    nvrtc.compile_for_gpu(MIXED.program, "mixed").launch((1, 2, 3), (4, 5, 6), 7, [None])
    (report,) = MIXED.check([90])
    assert calls == [(str(report.cubin), report.symbol, ((1, 2, 3), (4, 5, 6), (None,)), {"shared_mem": 7})]


def test_the_cache_keeps_the_first_whole_build(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGRAPH_CACHE_DIR", str(tmp_path))

    def overtaken(folder):
        (folder / "built").write_text("slow")
        cached_build(["key"], lambda other: (other / "built").write_text("fast"))

    with pytest.raises(ZeroDivisionError):
        cached_build(["key"], lambda folder: 1 / 0)
    assert (cached_build(["key"], overtaken) / "built").read_text() == "fast"
    assert list(tmp_path.iterdir()) == [cached_build(["key"], pytest.fail)]


def test_an_unusable_cache_folder_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPGRAPH_CACHE_DIR", str(tmp_path / "file"))
    assert (cached_build(["key"], lambda folder: (folder / "built").touch()) / "built").exists()
