"""The CuPy device."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from opgraph import dtypes
from opgraph.backends.cpu.dlpack import exportable
from opgraph.backends.device import Array, ArrayModule, Device, HostArray, Stream, find_device
from opgraph.backends.gpu.capture import GraphRecorder
from opgraph.backends.gpu.compiler import Compiler, register_target
from opgraph.backends.gpu.feeds import home_of
from opgraph.backends.gpu.flags import ErrorFlag, Flags, collecting, current_flags
from opgraph.backends.gpu.loans import Loan, Loans
from opgraph.backends.gpu.nvrtc import compile_for_gpu, nvrtc_version
from opgraph.backends.gpu.vendor import libraries
from opgraph.dtypes import DType
from opgraph.errors import DeviceError, FeedError

_ALIGNMENT = 16  # of the widest load
_OLDEST_CUPY = "14.1.0"
_NO_DEVICE = 100  # cudaErrorNoDevice
_WITHOUT_GPU = "or use device='cpu' (device='gpu-emulated' checks GPU kernels without a GPU)"

_Work: TypeAlias = Callable[[Sequence[Any]], list[Array]]
_borrowed: ContextVar[list[Loan] | None] = ContextVar("borrowed", default=None)  # by this thread's run, if it is in one


class GpuDevice(Device):
    """The card that is current when the device is first used.

    All runs share one CUDA stream. Plans are shared between threads, so that orders a run after whatever another
    thread's `init` or `resize` put on the card, and keeps the memory of an evicted plan from being reused too soon.
    """

    name = "gpu"
    kind = "gpu"
    __opgraph_records__ = True

    def __init__(self, xp: ArrayModule | None = None, compiler: Compiler = compile_for_gpu) -> None:
        self.xp = xp or _usable_cupy()
        self._card: int = self.xp.cuda.Device().id
        self.queue = self.xp.cuda.Stream(non_blocking=True)
        self.loans = Loans(self.queue)
        register_target(self.xp, compiler)

    def on_card(self) -> Any:
        """Return a context in which this is the current card, whichever the calling thread had chosen."""
        return self.xp.cuda.Device(self._card)

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        with self.on_card():
            caller = self.xp.cuda.get_current_stream()
            try:
                with self.queue:
                    yield
            finally:
                caller.use()  # leaving `with` goes back to the enclosing `with`, and forgets a `stream.use()`

    def versions(self) -> dict[str, str]:
        """Return the card's name, and the versions of the software that runs it."""
        cuda = self.xp.cuda
        card, driver = cuda.runtime.getDeviceProperties(self._card), cuda.runtime.driverGetVersion()
        return {
            "Card": f"{card['name'].decode()}, sm_{card['major']}{card['minor']}",
            "Driver": f"for CUDA {driver // 1000}.{driver % 1000 // 10}",
            "CuPy": self.xp.__version__,
            "NVRTC": nvrtc_version(),
            **libraries.versions(self),
        }

    def held_as(self, dtype: DType) -> DType:
        return dtypes.as_byte(dtype)

    def open_stream(self, threads: int) -> GpuStream:
        return GpuStream(self, threads)

    def adopt(self, feed: object) -> Array:
        try:
            with self.on_card():
                return self._adopt_in_place(feed) if home_of(feed) else self._adopt_from_host(feed)
        except MemoryError as error:
            raise FeedError(f"this {type(feed).__name__} does not fit in the GPU's free memory: {error}") from error
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise FeedError(f"cannot use this {type(feed).__name__} as a tensor: {error}") from error

    def _adopt_in_place(self, feed: Any) -> Array:
        if isinstance(feed, self.xp.ndarray):
            array = feed
        else:
            array = self.xp.from_dlpack(exportable(feed)) if hasattr(feed, "__dlpack__") else self.xp.asarray(feed)
            _borrow(feed, array)
        _check_dtype(array)
        if array.device.id != self._card:
            raise FeedError(f"the tensor is on GPU {array.device.id}, but opgraph runs on GPU {self._card}")
        return array if array.flags.c_contiguous and array.data.ptr % _ALIGNMENT == 0 else array.copy()

    def _adopt_from_host(self, feed: object) -> Array:
        array = find_device("cpu").adopt(feed)
        array = array.astype(self.held_as(array.dtype), copy=False)
        _check_dtype(array)
        # CuPy copies other memory into a pinned buffer of its own before it returns, but reads pinned memory later.
        is_pinned = self.xp.cuda.pinned_memory.is_memory_pinned(array.ctypes.data)
        return self._copy_in(array, wait=is_pinned and not _borrow(array, array))

    def _copy_in(self, array: HostArray, wait: bool) -> Array:
        if array.ndim == 0:  # CuPy would fill it in, and so turn -0.0 into 0.0
            return self._copy_in(array.reshape(1), wait).reshape(())
        return self.xp.asarray(array, order="C", blocking=wait)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        with self.on_card():
            return self.xp.empty(shape, self.held_as(dtype))

    def carve(self, arena: Array, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        return arena[offset : offset + math.prod(shape) * dtype.itemsize].view(self.held_as(dtype)).reshape(shape)

    def upload(self, array: HostArray) -> Array:
        """Copy an array to the card and wait, so that it is ready on any stream and the host may reuse its own."""
        with self.on_card():
            return self._copy_in(np.asarray(array, self.held_as(array.dtype)), wait=True)

    def download(self, array: Array) -> HostArray:
        result: HostArray = self.xp.asnumpy(array)
        return result


class GpuStream(Stream):
    """Orders a run against the caller's work, and reports the errors that its kernels flag."""

    def __init__(self, device: GpuDevice, threads: int) -> None:
        super().__init__(device.xp, threads)
        self._device, self._is_fed_on_card = device, False  # in the current run
        with device.on_card():
            self._event = self.xp.cuda.Event(disable_timing=True)  # a wait is for the latest record, so one will do

    def recorder(self) -> GraphRecorder:
        return GraphRecorder(self._device, self._device.queue)

    def address(self, array: Array) -> int | None:
        return array.data.ptr if self._is_fed_on_card else None

    def fail_if(self, wrong: Array, message: str, values: Array | None = None) -> None:
        flag = ErrorFlag(message, self.node)
        if not isinstance(wrong, self.xp.ndarray):
            if np.any(wrong):
                raise flag.error()
        elif wrong.size:
            with current_flags(self.xp) as flags:
                wrong.any(out=flags.word(flag).view(np.bool_)[0])

    def run(self, work: _Work, feeds: Sequence[Any]) -> list[Array]:
        """Do one run. Its results stay on the device if a feed was there, or if it is a part of another run."""
        device, event = self._device, self._event
        stay = self._is_fed_on_card = _borrowed.get() is not None or any(map(home_of, feeds))
        with device.on_card():
            caller = self.xp.cuda.get_current_stream()
            if caller.is_capturing():
                raise DeviceError("a compiled graph cannot be run under stream capture")
            device.queue.wait_event(caller.record(event))
            try:
                with device.queue:
                    return self._run_on_queue(work, feeds, stay)
            finally:
                caller.use()  # see `in_order`
                caller.wait_event(device.queue.record(event))

    def _run_on_queue(self, work: _Work, feeds: Sequence[Any], stay: bool) -> list[Array]:
        flags, loans = Flags(self.xp), list[Loan]()
        token = _borrowed.set(loans)
        try:
            try:
                with collecting(flags):
                    results = work(feeds)
            except Exception:
                flags.check()  # a flag's error comes first, since bad data may have caused the exception
                raise
            fetched = flags.check(() if stay else results)
            if flags or any(result.size for result in fetched):
                loans.clear()  # the host has waited for all the work
            return results if stay else fetched
        finally:
            _borrowed.reset(token)
            self._device.loans.settle(loans)


def _borrow(feed: Any, array: Array) -> bool:
    """Have this thread's run settle for memory that the card reads in place. Returns False outside a run."""
    if (loans := _borrowed.get()) is not None:
        loans.append(Loan(feed, array))
    return loans is not None


def _check_dtype(array: Array) -> None:
    if array.dtype not in dtypes.ALL:
        raise ValueError(f"its dtype must be one of {dtypes.describe(dtypes.ALL)}, not {array.dtype}")


def _usable_cupy() -> ArrayModule:
    """Return CuPy, or raise a DeviceError that says whether it, the driver or the card is lacking."""
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(
            f"device 'gpu' needs CuPy, which cannot be imported ({error}); "
            f"pip install 'opgraph[cuda13]' or 'opgraph[cuda12]', whichever your driver supports, {_WITHOUT_GPU}"
        ) from error
    if np.lib.NumpyVersion(cupy.__version__) < _OLDEST_CUPY:
        raise DeviceError(
            f"device 'gpu' needs CuPy {_OLDEST_CUPY} or later, not {cupy.__version__}; upgrade it, {_WITHOUT_GPU}"
        )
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
