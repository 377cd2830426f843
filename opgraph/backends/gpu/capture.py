"""Captures launches as CUDA graphs, and checks each graph against the launches themselves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from opgraph.backends.device import Array, ArrayModule, Device
from opgraph.backends.gpu.flags import Flags, collecting, current_flags
from opgraph.backends.gpu.trials import mismatch, trial_of
from opgraph.backends.recording import Call, Footprint, Unrecordable

_WITH_CUFFT = ("DFT", "STFT")
_ATOMIC_NOISE = 2e-2  # a sum of halves through atomics varies by this much from run to run


class GraphRecorder:
    """The `Recorder` of a GPU."""

    noun = "CUDA graph"

    def __init__(self, device: Device, queue: Any) -> None:
        """The graphs are launched on `queue`, but not captured there, or other threads' launches would be too."""
        self._xp, self._stream = device.xp, device.xp.cuda.Stream(non_blocking=True)
        self._trial = trial_of(device, "CUDA graph replay")
        self._pool = _lasting_pool(device.xp, queue)

    @property
    def nbytes(self) -> int:
        return int(self._pool.total_bytes())

    def refusal(self, op: Any) -> str | None:
        return "CuPy may free its cuFFT plan at any time" if op.op_name in _WITH_CUFFT else None

    def record(self, calls: Sequence[Call]) -> Call:
        if self._trial.fault:
            raise Unrecordable(self._trial.fault)
        flags = Flags(self._xp)  # their words are cleared by the graph itself
        with self._on_trial(), collecting(flags), self._stream, self._xp.cuda.using_allocator(self._pool.malloc):
            graph = self._capture(calls)

        def replay() -> None:
            graph.launch()
            with current_flags(self._xp) as current:  # through `self`, this also keeps the pool alive
                current.include(flags)

        return replay

    def verify(self, replay: Call, plain: Call, footprint: Footprint, has_users_kernels: bool) -> None:
        try:
            with self._on_trial():
                before = [x.copy() for x in footprint.inputs]
        finally:
            plain()
        xp, results = self._xp, footprint.results
        with self._on_trial(), _restoring(results) as expected:
            for output in footprint.outputs:
                output.fill(1)  # so that what `plain` left there cannot pass for the graph's work
            _copy(before, footprint.inputs)
            with collecting(Flags(xp)):  # `plain` has raised the same ones
                replay()
            wrong = mismatch(xp, results, expected, 0 if has_users_kernels else _ATOMIC_NOISE)
        if wrong:  # a user's kernel may draw random numbers, or count its calls, which is no fault of the card's
            raise Unrecordable(f"in a replay, {wrong}" if has_users_kernels else str(self._trial.fail(wrong)))

    def _capture(self, calls: Sequence[Call]) -> Any:
        self._stream.begin_capture()
        try:
            for index, call in enumerate(calls):
                try:
                    call()
                except MemoryError:
                    raise
                except Exception as error:
                    raise Unrecordable(f"it cannot be captured: {error}", index) from error
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the same error may have invalidated the capture
                self._stream.end_capture()
            raise
        return self._stream.end_capture()

    @contextlib.contextmanager
    def _on_trial(self) -> Iterator[None]:
        """Turn any error into Unrecordable. After one that nothing explains, the process makes no more graphs."""
        try:
            yield
        except Unrecordable:
            raise
        except MemoryError as error:
            raise Unrecordable(f"there is too little free memory: {error}") from error
        except Exception as error:
            raise Unrecordable(str(self._trial.fail(error))) from error


def _lasting_pool(xp: ArrayModule, queue: Any) -> Any:
    """Return a pool for captured temporaries. While it lives it frees nothing, even if memory is short."""
    blocks, take = [], xp.get_default_memory_pool().malloc

    def take_and_keep(size: int) -> Any:
        with queue:  # CuPy keeps free memory by stream, and this is the one that will use it
            blocks.append(take(size))
        return blocks[-1]

    return xp.cuda.MemoryPool(take_and_keep)


@contextlib.contextmanager
def _restoring(arrays: Sequence[Array]) -> Iterator[Sequence[Array]]:
    """Yield copies of the arrays, and put their values back afterwards."""
    copies = [x.copy() for x in arrays]
    try:
        yield copies
    finally:
        _copy(copies, arrays)


def _copy(sources: Sequence[Array], targets: Sequence[Array]) -> None:
    for source, target in zip(sources, targets):
        target[...] = source
