"""A kernel that is only a function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph.backends.device import Array, Stream
from opgraph.backends.gpu.launcher import warm_up_named_by
from opgraph.backends.kernel import KernelMod, PendingOutput, TensorInfo, WrongResult
from opgraph.errors import RegistryError
from opgraph.infer.signature import Signature

_EXTRAS = ("out", "outputs", "stream")


def function_factory(function: Callable[..., Any], inputs: Signature) -> Callable[[], KernelMod]:
    signature = inspect.signature(function)
    names = {input.name for input in inputs.inputs}
    extras = frozenset(name for name in _EXTRAS if name in signature.parameters and name not in names)
    try:
        signature.bind(None, None, *inputs.inputs, **dict.fromkeys(extras))
    except TypeError:
        raise RegistryError(
            f"the kernel {function.__name__} must take (xp, op, {inputs}), "
            f"and then any of {', '.join(_EXTRAS)}; it takes {signature}"
        ) from None
    return functools.partial(FunctionKernel, function, extras)


class FunctionKernel(KernelMod):
    """Calls `function(xp, op, *inputs)`, which returns its results or fills `out`."""

    __opgraph_keeps_constants__ = False

    def __init__(self, function: Callable[..., Any], extras: frozenset[str]) -> None:
        self._function, self._extras = function, extras

    def warm_up(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        warm_up_named_by(self._function, self.device)

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        if not self._extras:
            store(self._function(stream.xp, self.op, *inputs), outputs, self.op.optional_outputs)
            return
        keywords = self._keywords(outputs, stream)
        results = self._function(stream.xp, self.op, *inputs, **keywords)
        if "out" not in keywords or (results is not None and results is not keywords["out"]):
            store(results, outputs, self.op.optional_outputs)

    def bind(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> Callable[[], object]:
        if self._extras != {"out"}:
            return super().bind(inputs, workspace, outputs, stream)
        function, arguments, spare = self._function, (stream.xp, self.op, *inputs), self.op.optional_outputs
        out = self._keywords(outputs, stream)["out"]

        def call() -> None:
            results = function(*arguments, out=out)
            if results is not None and results is not out:
                store(results, outputs, spare)

        return call

    def _keywords(self, outputs: Sequence[Array], stream: Stream) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        if "out" in self._extras:
            several = len(outputs) > 1 or self.op.variadic_outputs or self.op.optional_outputs
            keywords["out"] = tuple(outputs) if several else outputs[0]
        if "outputs" in self._extras:
            keywords["outputs"] = len(outputs)
        if "stream" in self._extras:
            keywords["stream"] = stream
        return keywords


def store(results: Any, outputs: Sequence[Array], spare: int = 0) -> None:
    """Copy results into the outputs, which they must match. Up to `spare` more are allowed, and ignored."""
    if type(results) is np.ndarray and len(outputs) == 1:  # the usual case, which is most of a small kernel's time
        [output] = outputs
        if type(output) is np.ndarray and results.shape == output.shape and results.dtype == output.dtype:
            output[...] = results
            return
    if not isinstance(results, tuple | list):
        results = (results,)
    if not 0 <= len(results) - len(outputs) <= spare:
        raise WrongResult(f"returned {len(results)} results, but the operator has {len(outputs)} outputs")
    for index, output in enumerate(outputs):
        result = results[index]
        if not hasattr(result, "dtype") or not hasattr(result, "shape"):
            raise WrongResult(f"returned {result!r:.60} for output {index}, which is not an array")
        if type(output) is PendingOutput:
            output = output.allocate(result.shape)
        if result.shape != output.shape or result.dtype != output.dtype:
            raise WrongResult(
                f"returned {np.dtype(result.dtype)}{list(result.shape)} for output {index}, "
                f"but the operator's rule says {output.dtype}{list(output.shape)}"
            )
        output[...] = result
