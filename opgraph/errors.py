"""Every error that bad input causes."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

_LONGEST_COMPARED = 200  # characters of a name: comparing two takes time with the square of their length


class OpGraphError(Exception):
    """The base of all errors that opgraph raises for bad input."""


class RegistryError(OpGraphError):
    """An operator or kernel is unknown, is registered twice, or is declared wrongly."""


class UnknownNameError(RegistryError, AttributeError):
    """`og.ops` has no such operator."""


class GraphError(OpGraphError):
    """A graph is put together wrongly: a repeated name, a value of another graph, a malformed type."""


class InferenceError(OpGraphError):
    """An operator refuses its attributes, or the shapes or dtypes of its operands."""


class UndecidedError(InferenceError):
    """Python asked for the truth or the value of something that depends on a symbolic size."""


class TooLongError(UndecidedError):
    """Arithmetic on sizes would give a formula past the limits on length and nesting."""


class GradientError(OpGraphError):
    """A gradient cannot be built: an operator on the way has no rule, or its rule is at fault."""


class FaultyGradientError(GradientError):
    """A gradient rule is there, but it raises, or returns something that is no gradient."""


class FeedError(OpGraphError):
    """A feed is missing, unknown, or not of its input's type."""


class RequirementError(FeedError):
    """The sizes of a run break one of the graph's requirements."""


class KernelError(OpGraphError):
    """A kernel is lacking or failed, or the data is outside an operator's domain."""


class NoKernelError(KernelError):
    """A node has no kernel on the device, or every one declined."""


class DeviceError(OpGraphError):
    """A device is unknown or cannot be used."""


class ModelError(OpGraphError):
    """A model file cannot be read, or is malformed."""


class UnsupportedError(ModelError):
    """A model is valid ONNX, but needs an operator, a type or an opset that opgraph lacks."""


class SpecError(OpGraphError):
    """A spec file is malformed, or one of its cases fails."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return "; did you mean 'x'?" for the choice nearest to a misspelt word, or nothing."""
    by_lowercase = {choice.lower()[:_LONGEST_COMPARED]: choice for choice in choices if choice != word}
    nearest = difflib.get_close_matches(str(word).lower()[:_LONGEST_COMPARED], by_lowercase, n=1)
    return f"; did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
