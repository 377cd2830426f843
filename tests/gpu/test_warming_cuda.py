"""After `warm_up`, no size compiles anything."""

import numpy as np
import pytest

import opgraph as og
from opgraph import ops
from opgraph.backends.gpu import CudaKernel, compiler
from opgraph.backends.gpu.kernels import reduce
from opgraph.backends.gpu.launcher import warm_up_named_by
from opgraph.backends.kernel import TensorInfo
from opgraph.dtypes import FLOAT32, INT64
from opgraph.testing.emulator.host_compiler import compile_for_host

FILL = CudaKernel("template <class T> __global__ void fill(T* out) { *out = 7; }", "fill", ["float32", "int64"])


@pytest.fixture
def compiled(emulated, monkeypatch):
    """The instances that the emulator compiles, as in a new process."""
    names = []
    target = compiler.Target(emulated.xp, lambda program, name: names.append(name) or compile_for_host(program, name))
    monkeypatch.setitem(compiler._TARGETS, emulated.xp.ndarray, target)
    return names


def test_a_built_in_kernel_compiles_what_every_strategy_needs(emulated, compiled):
    kernel = reduce.Search()
    kernel.device = emulated
    kernel.warm_up([TensorInfo(FLOAT32)], [TensorInfo(INT64), TensorInfo(FLOAT32)])
    warmed = list(compiled)
    g = og.Graph()
    g.output(index=ops.ArgMaxWithValue(axis=1)(g.input("x", "float32[A, B, C]"))[0])
    executable = og.compile(g, emulated.name)
    for shape in [(3, 5, 1), (1, 50_000, 1), (2, 5, 3), (2, 5, 8)]:
        x = np.random.default_rng(0).random(shape, "float32")
        assert np.array_equal(executable.run({"x": x})["index"], x.argmax(1))
    assert compiled == warmed and len(warmed) == 4


def test_a_function_kernels_cuda_source_is_found_by_name(emulated, compiled):
    def seven(xp, op, out):
        FILL[out.dtype](1, 1, out)

    warm_up_named_by(seven, emulated)
    assert compiled == ["fill<og::f32>", "fill<og::i64>"]
    seven(emulated.xp, None, out := emulated.xp.zeros(()).astype("int64"))
    assert out == 7 and len(compiled) == 2
