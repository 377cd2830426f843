"""After `warm_up`, no size compiles anything."""

import numpy as np
import pytest

import opgraph as og
from opgraph import ops
from opgraph.backends.gpu import CudaKernel, compiler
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
    g = og.Graph()
    g.output(index=ops.ArgMaxWithValue(axis=1)(g.input("x", "float32[A, B, C]"))[0])
    executable = og.compile(g, emulated.name)
    executable.warm_up()
    warmed = list(compiled)
    for shape in [(3, 5, 1), (1, 50_000, 1), (2, 5, 3), (2, 5, 8)]:
        x = np.random.default_rng(0).random(shape, "float32")
        assert np.array_equal(executable.run({"x": x})["index"], x.argmax(1))
    assert compiled == warmed and len(warmed) == 4


def test_a_function_kernels_cuda_source_is_found_by_name(emulated, compiled):
    @og.register_op("Seven")
    class Seven(og.Primitive):
        def infer_shape(self, ctx, x):
            return ()

    @og.register_kernel("Seven", device="gpu")
    def seven(xp, op, x, out):
        FILL[out.dtype](1, 1, out)

    g = og.Graph()
    g.output(y=Seven()(g.input("x", "int64[N]")))
    executable = og.compile(g, emulated.name)
    executable.warm_up()
    assert compiled == ["fill<og::f32>", "fill<og::i64>"]
    assert executable.run({"x": [1]})["y"] == 7 and len(compiled) == 2
