"""The check of a fast path's first use."""

import numpy as np
import pytest

from opgraph.backends.device import find_device
from opgraph.backends.gpu import trials
from opgraph.backends.kernel import Decline


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(trials, "_trials", {})
    return find_device("gpu-emulated")


def test_a_sound_path_is_checked_once(device):
    checks = []
    for path in "aaba":
        trials.trial_of(device, "feature", path).require(lambda path=path: checks.append(path))
    assert checks == ["a", "b"]


def test_faults_decline_for_good_with_one_warning(device):
    with pytest.warns(RuntimeWarning, match="feature failed on this GPU: it is off") as warned:
        for path, check, reason in [(1, lambda: "it is off", "off"), (2, lambda: 1 / 0, "Zero"), (1, None, "off")]:
            with pytest.raises(Decline, match=reason):
                trials.trial_of(device, "feature", path).require(check)
    assert len(warned) == 1


def test_a_lack_of_memory_is_no_fault(device):
    trial = trials.trial_of(device, "feature")
    with pytest.raises(Decline, match="memory"):
        trial.require(lambda: np.empty(2**60, "uint8"))
    trial.require(lambda: None)
    assert trial.has_passed


@pytest.mark.parametrize(
    ("got", "tolerance", "differ"),
    [
        ([1, np.inf, np.nan], 0, 0),
        ([1.01, np.inf, np.nan], 0.01, 0),
        ([1.01, np.inf, np.nan], 0, 1),
        ([np.nan, 9, 0], 1, 3),
    ],
)
def test_mismatch_counts_values(device, got, tolerance, differ):
    got, plain = ([device.upload(np.array(x, "float16"))] for x in (got, [1, np.inf, np.nan]))
    wrong = trials.mismatch(device.xp, got, plain, tolerance)
    assert wrong == (f"{differ} of 3 values differ from the plain path's" if differ else None)
