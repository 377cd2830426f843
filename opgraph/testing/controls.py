"""What a user may set about the checks: in `check_op`, in a spec, or on the command line."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from opgraph.errors import SpecError, suggest

# The checks that `skip` can name. `types` and `runs` are not among them, since the others need what they establish.
OPTIONAL_CHECKS = (
    "fully written",
    "inputs untouched",
    "kernel unchanged",
    "repeatable",
    "grid stride",
    "agreement",
    "precision",
    "reference",
    "inferred values",
    "other dtypes",
    "optional inputs",
    "attributes",
    "gradient",
    "kinks",
    "large inputs",
)


def _tolerance(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise SpecError(f"tolerance must be a relative error of at least 0, such as 1e-3, not {value!r:.80}")
    return float(value)


def _check_names(value: Any) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in names):
        raise SpecError(f"skip must be a check's name, or a list of them, not {value!r:.80}")
    wanted = {" ".join(name.lower().replace("_", " ").replace("-", " ").split()) for name in names}
    for name in sorted(wanted.difference(OPTIONAL_CHECKS)):
        hint = suggest(name, OPTIONAL_CHECKS) or f"; those are {', '.join(OPTIONAL_CHECKS)}"
        raise SpecError(f"skip names {name!r}, which is no check that can be left out{hint}")
    return tuple(name for name in OPTIONAL_CHECKS if name in wanted)


def _surrogate(value: Any) -> str | Callable[..., Any] | None:
    if value is None or isinstance(value, str) or callable(value):
        surrogate: str | Callable[..., Any] | None = value
        return surrogate
    raise SpecError(f"surrogate must be an operator's name, or a function of the inputs, not {value!r:.80}")


@attrs.frozen
class Controls:
    """A value that makes no sense is a SpecError."""

    tolerance: float | None = attrs.field(default=None, converter=_tolerance)  # in place of each float dtype's own
    skip: tuple[str, ...] = attrs.field(default=(), converter=_check_names)
    # The gradient is held against the slopes of this operator or NumPy function, not those of the kernels.
    surrogate: str | Callable[..., Any] | None = attrs.field(default=None, converter=_surrogate)

    @classmethod
    def read(cls, table: Mapping[str, Any]) -> Controls:
        """The controls among the keys of a spec's table."""
        return cls(**{key: table[key] for key in CONTROL_KEYS if key in table})

    def over(self, others: Controls) -> Controls:
        """These controls, with `others` for what they leave unset. Both lists of checks are skipped."""
        tolerance = others.tolerance if self.tolerance is None else self.tolerance
        return Controls(tolerance, self.skip + others.skip, self.surrogate or others.surrogate)

    def as_table(self) -> dict[str, Any]:
        """Those that are set, as a spec writes them. A function cannot be written."""
        table = attrs.asdict(self)
        return {key: value for key, value in table.items() if value not in (None, ()) and not callable(value)}


CONTROL_KEYS = tuple(attrs.fields_dict(Controls))
