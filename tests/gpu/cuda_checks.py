"""Awkward inputs, and the check of a CUDA kernel against the CPU's plain one."""

import numpy as np

import opgraph as og
from opgraph import dtypes
from opgraph.backends.gpu import cap_grid
from opgraph.backends.gpu.kernels import base
from opgraph.backends.gpu.launcher import Instance
from opgraph.backends.kernel import TensorInfo
from opgraph.testing.comparing import difference
from opgraph.testing.emulator import thread_order

# A thread order, and a cap on the grid that takes grid-stride loops round.
SCHEDULES = [("forward", 2**31 - 1), ("reverse", 2), (7, 3)]


def awkward(shape, dtype, seed=0, special=0.3):
    """Many ties; a share of the planes or rows also hold the type's ends, NaN and -0.0, or its lowest value alone."""
    rng, dtype = np.random.default_rng(seed), dtypes.as_dtype(dtype)
    x = rng.integers(0 if dtype in dtypes.UNSIGNED else -20, 20, shape).astype(dtype)
    rows = x.reshape(-1, shape[-1] * shape[-2] if len(shape) == 4 else shape[-1])
    ends = list(dtypes.limits(dtype)) + [np.nan, np.nan, -0.0] * (dtype in dtypes.FLOATS)
    for row in rows:
        if rng.random() < special:
            if rng.random() < 0.3:
                row[:] = ends[rng.integers(2)]
            for _ in range(rng.integers(5)):
                row[rng.integers(row.size)] = ends[rng.integers(len(ends))]
    return x


def noise(shape, dtype, seed=1):
    """Floats whose sums depend on their order, or integers whose sums wrap."""
    rng, dtype = np.random.default_rng(seed), dtypes.as_dtype(dtype)
    if dtype in dtypes.FLOATS:
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(*dtypes.limits(dtype), shape, dtype, endpoint=True)


def is_fed(operand):
    """An array is a feed. A list or a number is a constant, and None is left out."""
    return isinstance(operand, np.ndarray)


def compiled(op, arrays, device, outputs=None, **settings):
    g = og.Graph()
    operands = [g.input(f"x{i}", x.dtype, x.shape) if is_fed(x) else x for i, x in enumerate(arrays)]
    results = g.apply(op, *operands, outputs=outputs)
    g.output(*results if isinstance(results, tuple) else [results])
    return og.compile(g, device, **settings)


def checker(gpu, monkeypatch):
    """A function that holds the CUDA kernel to the CPU's answer, and to the same bits under each schedule.

    It returns the kernel. It also checks that warming up would have compiled all that was launched.
    """
    kernels, launched = [], set()
    set_rows, bind = base.SlabKernel.set_rows, Instance.bind
    monkeypatch.setattr(
        base.SlabKernel, "set_rows", lambda self, *sizes: kernels.append(self) or set_rows(self, *sizes)
    )
    monkeypatch.setattr(Instance, "bind", lambda self, *arguments: launched.add(self) or bind(self, *arguments))

    def check(op, *arrays, exact=True, outputs=None):
        launched.clear()
        feeds = list(filter(is_fed, arrays))
        expected = compiled(op, arrays, "cpu", outputs, tuned=False).call(feeds)
        exe = compiled(op, arrays, gpu.name, outputs, kernels={op.op_name: "cuda"})
        runs = []
        for order, blocks in SCHEDULES:
            with thread_order(order), cap_grid(blocks):
                runs.append(exe.call(feeds))
        for actual, wanted in zip(runs[0], expected, strict=True):
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            assert (wrong := difference(actual, wanted)) is None, wrong
            assert not exact or np.array_equal(actual, wanted, equal_nan=actual.dtype in dtypes.FLOATS)
        assert len({b"".join(result.tobytes() for result in run) for run in runs}) == 1
        infos = ([TensorInfo(array.dtype) for array in group] for group in (feeds, expected))
        assert launched <= set(kernels[-1].instances(*infos))
        return kernels[-1]

    return check
