"""What `check_op` raises, or returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from opgraph.errors import SpecError
from opgraph.testing.kernel_conduct import Kernel


class CheckError(SpecError, AssertionError):
    """An operator failed `check_op`. `check` names what failed, and `case` is the failure as a spec's case, if any."""

    def __init__(self, message: str, check: str = "", case: str = "") -> None:
        super().__init__(message)
        self.check, self.case = check, case
        self.specs = ""  # words for the specs that were used


@attrs.frozen(repr=False)
class Report:
    """What `check_op` checked. It prints as a few lines."""

    op: str
    source: str  # of the input types
    examples: int
    kernels: Mapping[Kernel, int]  # how many examples each (device, name) ran
    reference: bool
    gradient: str
    skipped: Mapping[str, str]  # devices, or kernels on them, and why
    specs: str  # words for those that were used
    varied: Sequence[str]  # the dtypes, optional inputs and attributes that were tried besides
    unchecked: Mapping[str, str]  # what was not checked, and why

    @property
    def kernel_summary(self) -> str:
        def counted(count: int) -> str:
            return "" if count == self.examples else f" ({count} examples)" if count else " (declined all)"

        return ", ".join(f"{name} on {device}{counted(count)}" for (device, name), count in self.kernels.items())

    def __repr__(self) -> str:
        rows = [
            ("inputs", self.source),
            *[("also", "; ".join(self.varied))] * bool(self.varied),
            ("kernels", self.kernel_summary),
            ("reference", "agrees" if self.reference else "none"),
            ("gradient", self.gradient),
            *(("not run", f"{what}: {why}") for what, why in self.skipped.items()),
            *(("unchecked", f"{what}: {why}") for what, why in self.unchecked.items()),
        ]
        return "\n".join([f"{self.op} passed on {self.examples} examples", *(f"  {k:<10} {v}" for k, v in rows)])
