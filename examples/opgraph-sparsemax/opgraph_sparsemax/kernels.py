"""The kernels. Every process that uses opgraph imports this module, so Numba waits until a kernel needs it."""

import math
from pathlib import Path

import opgraph as og
from opgraph.backends.gpu import CudaKernel
from opgraph_sparsemax.op import Sparsemax

SMALL = 4096  # elements, below which compiling does not pay
BLOCK, WARP = 128, 32

on_gpu = CudaKernel(Path(__file__).with_name("sparsemax.cu"), "sparsemax", og.dtypes.FLOATS, grid_stride=True)


@og.register_kernel(Sparsemax.op_name, device=("cpu", "gpu"), name="array")
def by_sorting(xp, op, x):
    """Each k gives a threshold at which the k best would sum to 1. The right one is the highest."""
    rows = xp.moveaxis(x, op.axis, -1).astype("float64")
    rows = rows - rows.max(axis=-1, keepdims=True)
    sums = xp.cumsum(-xp.sort(-rows, axis=-1), axis=-1)
    threshold = ((sums - 1) / xp.arange(1, rows.shape[-1] + 1)).max(axis=-1, keepdims=True)
    return xp.moveaxis(xp.maximum(rows - threshold, 0), -1, op.axis).astype(x.dtype)


def around_axis(shape, axis):
    """The number of elements before, along and after the axis."""
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


@og.register_kernel(Sparsemax.op_name, dtypes=["float32", "float64"], priority=10, name="numba")
class WithNumba(og.KernelMod):
    def resize(self, inputs, outputs):
        if inputs[0].size < SMALL and not self.forced:
            raise og.Decline("it is too small to be worth compiling for")
        from opgraph_sparsemax.loops import sparsemax

        self.loop, self.shape = sparsemax, around_axis(inputs[0].shape, self.op.axis)

    def launch(self, inputs, workspace, outputs, stream):
        self.loop(inputs[0].reshape(self.shape), outputs[0].reshape(self.shape))


@og.register_kernel(Sparsemax.op_name, device="gpu", priority=10, name="cuda")
def with_cuda(xp, op, x, out):
    outer, length, inner = around_axis(x.shape, op.axis)
    rows = outer * inner
    on_gpu[x.dtype](math.ceil(rows * WARP / BLOCK), BLOCK, x, out, rows, length, inner)
