"""The kernel contract: init, resize, launch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias, final

import attrs

from opgraph.backends.device import Array, Device, HostArray, Stream
from opgraph.dtypes import DType
from opgraph.ir import Program, TensorType

Join: TypeAlias = Callable[[Sequence[Any]], Callable[[], object]]

# Below this many elements, NumPy is done before a tuned kernel could be loaded, and a copy costs next to nothing.
SMALL_TENSOR = 4096


class Runnable(Protocol):
    """A compiled subgraph."""

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """Its outputs in order, for its inputs in order."""

    def warm_up(self) -> None: ...


class Decline(Exception):
    """Raised by a kernel, with its reason, to leave a problem to the next candidate."""


class WrongResult(Exception):
    """What a kernel gave is not what the operator's rule says. The executor names the kernel."""


@attrs.define(eq=False)
class PendingOutput:
    """Stands in `launch` for an output whose shape depends on data."""

    device: Device
    dtype: DType
    array: Array | None = None

    def allocate(self, shape: Sequence[int]) -> Array:
        """The array to fill, now that its shape is known."""
        self.array = self.device.empty(tuple(map(int, shape)), self.dtype)
        return self.array

    def allocated(self, index: int) -> Array:
        """The array that the kernel allocated for this, its output `index`."""
        if self.array is None:
            raise WrongResult(f"did not call outputs[{index}].allocate(shape), though that shape depends on data")
        return self.array


@final
@attrs.define(eq=False)
class TensorInfo:
    """What a kernel knows of an input or an output before it sees data."""

    dtype: DType
    shape: tuple[int, ...] = None  # type: ignore[assignment]  # None in `init`, and where it depends on data
    data: HostArray | None = None  # constants have it in `init`; values computed from sizes, in `resize`

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class KernelMod:
    """A kernel with state. An optional input that was left out is None in every phase."""

    is_view: ClassVar[bool] = False  # the only output is the first input, reshaped: nothing is launched
    __opgraph_keeps_constants__ = True  # if not, one resized copy serves nodes that differ only in their constants
    # Neighbours with the same one go in one call, which it makes of what their `bind`s returned. Plain names, private
    # ones too, belong to the subclasses that users write.
    __opgraph_join__: Join | None = None

    # Set before `init`.
    op: Any  # the operator, with its attributes
    device: Device
    threads: int
    forced: bool  # named in `compile(kernels=...)`: it should not decline merely because it would be slower
    among_many = False  # its graph has many nodes, so returning to Python between them is a cost of its own
    allows_tf32 = False  # `compile(tf32=True)`: a float32 product may round its operands to 10 bits of mantissa
    compile: Callable[[Program], Runnable]  # for a subgraph, with the settings of the graph around it

    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        """Called once, with dtypes and constant inputs: the place to pack weights."""

    def warm_up(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        """Compile all the code that any size can need. Here a `shape` holds formulas, or is None for any rank."""

    def resize(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> Sequence[TensorType] | None:
        """Called on a shallow copy for each set of shapes. Returns the types of the workspace arrays it needs."""
        return None

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        """Fill the outputs, and change nothing on `self`. All arrays are C-contiguous.

        An output whose shape depends on data is not an array yet: `outputs[i].allocate(shape)` gives one.
        """
        raise NotImplementedError(f"{type(self).__name__} defines no launch")

    def bind(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> Callable[[], object]:
        """`launch` for arrays that stay the same from run to run. Override it to do per-array work once."""
        return functools.partial(self.launch, inputs, workspace, outputs, stream)


@attrs.define(eq=False)
class Chosen:
    """A kernel that has taken a node, with the workspace that it asked for and the reasons of those that declined."""

    name: str
    kernel: KernelMod
    workspace: Sequence[TensorType] = ()
    refusals: tuple[str, ...] = ()  # one for each earlier candidate
    is_builtin: bool = True
    stands_in: bool = False  # for a kernel that declined at launch
