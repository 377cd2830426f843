"""How a failed check is told, and how it differs from a refusal. Errors are sorted by their classes alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from opgraph.backends.device import HostArray
from opgraph.backends.kernel import WrongResult
from opgraph.errors import DeviceError, FeedError, InferenceError, KernelError, OpGraphError, SpecError


class Fault(SpecError):
    """An operator failed a check. `expected` are the right results, where those are known."""

    def __init__(self, check: str, what: str, expected: Sequence[HostArray | None] = ()) -> None:
        super().__init__(what)
        self.check, self.expected = check, [array for array in expected if array is not None]


def type_text(array: HostArray) -> str:
    return f"{array.dtype}{list(array.shape)}"


def describe(arrays: Sequence[HostArray]) -> str:
    return ", ".join(map(type_text, arrays)) or "no feeds"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def python_error(error: BaseException) -> BaseException | None:
    """The exception in an operator's own code that led to this one, whose traceback is worth showing."""
    return next((cause for cause in _causes(error) if not isinstance(cause, OpGraphError | WrongResult)), None)


def is_refusal(error: OpGraphError) -> bool:
    """Whether the rule or the kernel turned the data down on purpose."""
    return all(type(cause) is KernelError or isinstance(cause, InferenceError | FeedError) for cause in _causes(error))


def without_origin(error: OpGraphError) -> str:
    """The message less the line that built the node, which is the checker's and tells nothing."""
    return str(error).split("\n  at ")[0]


def without_node(error: OpGraphError) -> str:
    return without_origin(error).split("'node': ", 1)[-1]


def lacks_toolchain(device: str, error: OpGraphError) -> bool:
    """Whether CUDA source cannot be emulated on this machine, which is no fault of the operator."""
    return device == "gpu-emulated" and isinstance(error, DeviceError)


def crash(label: str, device: str, error: OpGraphError) -> Fault:
    """The fault for an error that is no refusal, in the kernel that `label` names."""
    if wrong := next((cause for cause in _causes(error) if isinstance(cause, WrongResult)), None):
        return Fault("types", f"{label} {wrong}")
    if raised := python_error(error):
        return Fault("runs", f"{label} raised {type(raised).__name__}: {raised}{_advice(device, raised)}")
    return Fault("runs", f"{label} fails: {without_node(error)}")


def _advice(device: str, raised: BaseException) -> str:
    if isinstance(raised, ValueError | LookupError | ArithmeticError | AssertionError):
        return "\n  If such inputs are not allowed, refuse sizes with ctx.require, and values with stream.fail_if."
    if isinstance(raised, TypeError) and device != "cpu":
        return "\n  On a GPU the inputs are CuPy arrays: make and convert arrays with xp, not np."
    return ""
