"""Fast paths that have never run on a card are on trial: the first use of each in a process is checked."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence

import attrs

from opgraph.backends.device import Array, ArrayModule, Device
from opgraph.backends.kernel import Decline
from opgraph.dtypes import FLOATS, accumulator


@attrs.define(eq=False)
class Trial:
    """How one path has fared on one device. Two threads that come first together both make the check."""

    feature: str  # as the warning names it: "cuBLASLt"
    has_passed: bool = False
    fault: str = ""

    def require(self, check: Callable[[], str | None]) -> None:
        """Raise Decline unless the path is sound. Until that is known, call `check`, which returns what is wrong.

        An error that it raises is a fault too. A Decline or a lack of memory is not: then the next use is checked.
        """
        if self.fault:
            raise Decline(self.fault)
        if not self.has_passed:
            try:
                wrong = check()
            except Decline:
                raise
            except MemoryError as error:
                raise Decline(f"there is too little free memory to check its first use: {error}") from error
            except Exception as error:
                raise self.fail(error) from error
            if wrong:
                raise self.fail(wrong)
            self.has_passed = True

    def fail(self, why: str | Exception) -> Decline:
        """Give the path up for the rest of the process, and return the Decline to raise. A feature warns once."""
        is_first = not any(trial.fault for trial in list(_trials.values()) if trial.feature == self.feature)
        what = why if isinstance(why, str) else f"it raised {type(why).__name__}: {why}"
        self.has_passed, self.fault = False, f"{self.feature} failed on this GPU: {what}"
        if is_first:
            warnings.warn(f"{self.fault}. A slower path takes over; explain() says where", RuntimeWarning, stacklevel=1)
        return Decline(self.fault)


_trials: dict[tuple[str, str, Hashable], Trial] = {}


def trial_of(device: Device, feature: str, path: Hashable = ()) -> Trial:
    """Return the trial of one path through a feature. Each path passes or fails by itself."""
    key = device.name, feature, path
    return _trials.get(key) or _trials.setdefault(key, Trial(feature))


def faults_on(device: Device) -> list[str]:
    """Return why each path that failed on a device did so."""
    return [*{trial.fault: None for (name, *_), trial in list(_trials.items()) if name == device.name and trial.fault}]


def forget_trials() -> None:
    """Have each path checked again at its next use, as in a new process."""
    _trials.clear()


def mismatch(xp: ArrayModule, results: Sequence[Array], plain: Sequence[Array], tolerance: float = 0) -> str | None:
    """Say how results on the device differ from the plain path's, or return None. This waits for the device.

    A float may be off by `tolerance` times its own size plus the mean size. NaN matches NaN.
    """
    for got, wanted in zip(results, plain, strict=True):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return f"it gave {got.dtype}{list(got.shape)}, and the plain path {wanted.dtype}{list(wanted.shape)}"
        if not got.size:
            continue
        if got.dtype in FLOATS:
            got, wanted = (x.astype(accumulator(x.dtype), copy=False) for x in (got, wanted))
            sizes = xp.where(xp.isfinite(wanted), xp.abs(wanted), 0)
            is_near = xp.abs(got - wanted) <= tolerance * (sizes + sizes.mean())
            agrees = (got == wanted) | is_near | (xp.isnan(got) & xp.isnan(wanted))
        else:
            agrees = got == wanted
        if wrong := int((~agrees).sum()):
            return f"{wrong:,} of {got.size:,} values differ from the plain path's"
    return None
