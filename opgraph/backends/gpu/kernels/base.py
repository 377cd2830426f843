"""What the built-in CUDA kernels share on the host: registration, launch sizes, and their base class."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opgraph.backends.device import Array, HostArray, Stream
from opgraph.backends.gpu.launcher import CudaKernel, Instance, TemplateArguments
from opgraph.backends.kernel import SMALL_TENSOR, Decline, KernelMod, TensorInfo
from opgraph.backends.registration import TUNED, register_kernel
from opgraph.dtypes import DType

Arrays: TypeAlias = Sequence[Array]
Infos: TypeAlias = Sequence[TensorInfo]
Launch: TypeAlias = Callable[[], object]
_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])

WARP = 32
BLOCK = 256
MAX_TEAM = 512
PACK_BYTES = 16
FULL_CARD = 2**16  # threads: with 64 bytes in flight each, enough to keep an H100's memory busy
MAX_AXES = 6  # as in common.cuh
MAX_ELEMENTS = 2**31 - 1  # of an array in one launch, since the kernels' offsets are 32 bits wide

BUILT_IN: list[CudaKernel] = []


def cuda_kernel(*ops: str, dtypes: Sequence[DType] | None = None) -> Callable[[_Kernel], _Kernel]:
    """Register the kernel named `cuda` of some operators."""
    return register_kernel(ops, device="gpu", dtypes=dtypes, name="cuda", priority=TUNED)


def from_file(file: str, name: str, instances: Iterable[TemplateArguments] = ((),)) -> CudaKernel:
    """Return a kernel of a `.cu` file in this folder, which is read at its first launch."""
    BUILT_IN.append(CudaKernel(Path(__file__).with_name(file), name, instances, grid_stride=True))
    return BUILT_IN[-1]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pack_size(dtype: DType) -> int:
    return PACK_BYTES // dtype.itemsize


def packing(dtype: DType, length: int) -> int:
    """Return how many elements a thread loads at once from rows of this length: 16 bytes if all rows align, else 1."""
    return 1 if length % pack_size(dtype) else pack_size(dtype)


def both_packings(dtypes: Iterable[DType]) -> list[TemplateArguments]:
    """Return the template arguments (dtype, packing) for each packing that `packing` may choose."""
    return [(dtype, size) for dtype in dtypes for size in (1, pack_size(dtype))]


def unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def divisor(value: int) -> tuple[int, int, int]:
    """Return the fields of common.cuh's Divisor, which divides by multiplying (Granlund and Montgomery's method)."""
    shift = (value - 1).bit_length()
    return value, (2**32 * (2**shift - value)) // value + 1, shift


def struct(*fields: int) -> HostArray:
    """Return a kernel's argument for a struct of 32-bit fields, none negative."""
    return np.array(fields, np.uint32)


def layout(axes: Sequence[Sequence[int]]) -> list[int]:
    """Return the fields of common.cuh's Layout, for axes as `merged_axes` gives them."""
    if len(axes) > MAX_AXES:
        raise Decline(f"it would walk more than {MAX_AXES} separate axes")
    fields = [field % 2**32 for size, *strides in axes for field in (*divisor(size), *strides)]
    return [len(axes), *fields, *[0] * (len(fields) // len(axes) * (MAX_AXES - len(axes)))]


def values_of(x: TensorInfo) -> list[Any]:
    """Return the elements of an input that the host holds."""
    if x.data is None:
        raise Decline("the values of an input that it needs come only with the launch")
    return list(x.data.ravel().tolist())


def per_item(count: int) -> tuple[int, int]:
    """Return the grid and the block that give each item a thread."""
    return ceil_div(count, BLOCK), BLOCK


def per_row(rows: int, team: int) -> tuple[int, int]:
    """Return the grid and the block that give each row a team of threads; see team.cuh."""
    return (rows, team) if team > WARP else per_item(rows * team)


def team_size(loads: int) -> int:
    """Return how many threads share a row that takes so many loads.

    Each does four loads within a warp, and eight beyond one, where merging their results costs barriers.
    """
    wanted = ceil_div(loads, 4) if loads <= 4 * WARP else max(ceil_div(loads, 8), WARP)
    return min(1 << (wanted - 1).bit_length(), MAX_TEAM)


class SlabKernel(KernelMod):
    """The base of the CUDA kernels, whose operators treat each row of a tensor by itself.

    Offsets in a launch are 32 bits wide, so a larger tensor is launched in *slabs*: runs of whole rows.
    """

    row_inputs: Container[int] = range(3)  # any other input is the same for all rows
    takes_small = False  # set if the array kernel multiplies matrices, which a CUDA graph cannot record

    def set_rows(self, rows: int, row_size: int) -> None:
        """Set `slab`, the rows of one launch. `row_size` is the most elements that any array has for one row."""
        self.rows = self.slab = rows
        if rows * row_size > MAX_ELEMENTS:
            self.slab = MAX_ELEMENTS // row_size // PACK_BYTES * PACK_BYTES  # so that each slab starts aligned
            if not self.slab:
                raise Decline(f"rows of {row_size} elements are too long for its 32-bit offsets")

    def set_whole(self, *tensors: TensorInfo | None) -> None:
        """`set_rows` for an operator that is not cut into slabs. Small tensors are left to its array kernel."""
        if any(x and x.shape is None for x in tensors):
            raise Decline("a shape depends on data")
        largest = max(x.size for x in tensors if x)
        if largest > MAX_ELEMENTS:
            raise Decline(f"a tensor of {largest} elements is too large for its 32-bit offsets")
        self.require_worth(largest)
        self.set_rows(1, largest)

    def require_worth(self, size: int) -> None:
        if size < SMALL_TENSOR and not (self.takes_small or self.forced or self.among_many):
            raise Decline("one node on small tensors is not worth compiling for")

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        """Return every instance that it may launch for these dtypes, at any size."""
        return ()

    def warm_up(self, inputs: Infos, outputs: Infos) -> None:
        for instance in self.instances(inputs, outputs):
            instance.warm_up(self.device)

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        """Yield the bound launches for one slab. The slabs take turns with the workspace."""
        raise NotImplementedError(f"{type(self).__name__} defines no launches")

    def bind(self, inputs: Arrays, workspace: Arrays, outputs: Arrays, stream: Stream) -> Launch:
        launches: list[Launch] = []
        for start in range(0, self.rows, self.slab):
            rows = min(self.slab, self.rows - start)
            read = [self._slab(x, start) if number in self.row_inputs else x for number, x in enumerate(inputs)]
            launches += self.launches(rows, read, workspace, [self._slab(y, start) for y in outputs], stream.node)

        def launch_all() -> None:
            for launch in launches:
                launch()

        return launch_all

    def launch(self, inputs: Arrays, workspace: Arrays, outputs: Arrays, stream: Stream) -> None:
        self.bind(inputs, workspace, outputs, stream)()

    def _slab(self, x: Array, start: int) -> Array:
        return x if x is None or self.slab == self.rows else x.reshape(self.rows, -1)[start : start + self.slab]


def padded(arrays: Arrays, count: int) -> Arrays:
    """Return `count` arrays, with None for each optional one that is not there."""
    return [*arrays, *[None] * (count - len(arrays))]
