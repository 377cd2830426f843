"""The CuPy device."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opgraph import dtypes
from opgraph.backends.device import Array, ArrayModule, Device, HostArray, Stream
from opgraph.backends.gpu.compiler import Compiler, register_target
from opgraph.backends.gpu.flags import ErrorFlag, current_flags, inside_run, new_flags
from opgraph.backends.gpu.nvrtc import compile_for_gpu
from opgraph.dtypes import DType
from opgraph.errors import DeviceError, FeedError

_ALIGNMENT = 16  # of the widest load
_DLPACK_ON_DEVICE = (2, 13)  # kDLCUDA, kDLCUDAManaged
_NO_DEVICE = 100  # cudaErrorNoDevice
_WITHOUT_GPU = "or use device='cpu' (device='gpu-emulated' checks GPU kernels without a GPU)"


class GpuDevice(Device):
    """The card that is current when the device is first used.

    All runs share one CUDA stream. Plans are shared between threads, so that orders a run after whatever another
    thread's `init` or `resize` put on the card, and keeps the memory of an evicted plan from being reused too soon.
    """

    name = "gpu"
    kind = "gpu"

    def __init__(self, xp: ArrayModule | None = None, compiler: Compiler = compile_for_gpu) -> None:
        self.xp = xp or _usable_cupy()
        self._card: int = self.xp.cuda.Device().id
        self.queue = self.xp.cuda.Stream(non_blocking=True)
        register_target(self.xp, compiler)

    def on_card(self) -> Any:
        """A context in which this is the current card, whichever the calling thread had chosen."""
        return self.xp.cuda.Device(self._card)

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        with self.on_card(), self.queue:
            yield

    def open_stream(self, threads: int) -> GpuStream:
        return GpuStream(self, threads)

    def adopt(self, feed: object) -> Array:
        try:
            with self.on_card():
                if _is_on_device(feed):
                    return self._adopt_in_place(feed)
                return self.xp.asarray(_as_host_array(feed), order="C")
        except (BufferError, TypeError, ValueError) as error:
            raise FeedError(f"cannot use a {type(feed).__name__} as a tensor: {error}") from error

    def _adopt_in_place(self, feed: object) -> Array:
        array = feed if isinstance(feed, self.xp.ndarray) else self.xp.from_dlpack(feed)
        if array.device.id != self._card:
            raise FeedError(f"the tensor is on GPU {array.device.id}, but opgraph runs on GPU {self._card}")
        return array if array.flags.c_contiguous and array.data.ptr % _ALIGNMENT == 0 else array.copy()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        with self.on_card():
            return self.xp.empty(shape, dtype)

    def carve(self, arena: Array, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        return arena[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)

    def upload(self, array: HostArray) -> Array:
        """Waits for the copy, so that the array is ready on any stream, and the host may reuse its own."""
        with self.on_card():
            return self.xp.asarray(array, order="C", blocking=True)

    def download(self, array: Array) -> HostArray:
        result: HostArray = self.xp.asnumpy(array)
        return result


class GpuStream(Stream):
    def __init__(self, device: GpuDevice, threads: int) -> None:
        super().__init__(device.xp, threads)
        self._device, self._cuda = device, device.queue

    def fail_if(self, wrong: Array, message: str, values: Array | None = None) -> None:
        flag = ErrorFlag(message, self.node)
        if not isinstance(wrong, self.xp.ndarray):
            if np.any(wrong):
                raise flag.error()
        elif wrong.size:
            with current_flags(self.xp) as flags:
                wrong.any(out=flags.word(flag).view(np.bool_)[0])

    def run(self, work: Callable[[Sequence[Any]], list[Array]], feeds: Sequence[Any]) -> list[Array]:
        """Results stay on the device if a feed was there, or if this run is a part of another."""
        device_feeds = [feed for feed in feeds if _is_on_device(feed)]
        stay = bool(device_feeds) or inside_run()
        with self._device.on_card():
            caller = self.xp.cuda.get_current_stream()
            self._cuda.wait_event(caller.record())
            try:
                with self._cuda:
                    with new_flags(self.xp):
                        results = work(feeds)
                    return results if stay else [self._device.download(result) for result in results]
            finally:
                caller.wait_event(self._cuda.record())
                # DLPack does not tell which stream another library will use next to overwrite or free its tensor.
                if not all(isinstance(feed, self.xp.ndarray) for feed in device_feeds):
                    self._cuda.synchronize()


def _is_on_device(feed: Any) -> bool:
    return hasattr(feed, "__dlpack_device__") and feed.__dlpack_device__()[0] in _DLPACK_ON_DEVICE


def _as_host_array(feed: Any) -> HostArray:
    only_dlpack = hasattr(feed, "__dlpack__") and not hasattr(feed, "__array__")
    array = np.from_dlpack(feed) if only_dlpack else np.asarray(feed)
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if native not in dtypes.ALL:
        raise ValueError(f"its dtype must be one of {dtypes.describe(dtypes.ALL)}, not {array.dtype}")
    return array.astype(native, copy=False)


def _usable_cupy() -> ArrayModule:
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(
            f"device 'gpu' needs CuPy, which cannot be imported ({error}); "
            f"pip install 'opgraph[cuda13]' or 'opgraph[cuda12]', whichever your driver supports, {_WITHOUT_GPU}"
        ) from error
    try:
        cards = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        if getattr(error, "status", None) != _NO_DEVICE:
            raise DeviceError(
                f"device 'gpu' needs an NVIDIA driver, and there is none, or it is too old for this CuPy ({error}); "
                f"install or update it until nvidia-smi works, {_WITHOUT_GPU}"
            ) from error
        cards = 0
    if not cards:
        raise DeviceError(
            "device 'gpu' needs an NVIDIA card, and the driver sees none; "
            f"check CUDA_VISIBLE_DEVICES and that a container was given the card, {_WITHOUT_GPU}"
        )
    return cupy
