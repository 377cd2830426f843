"""The stand-in offers what CuPy has, and nothing else. CuPy imports, and checks keywords, without a driver."""

import json
import operator
import re

import cupy
import numpy as np
import pytest
from describe_cupy import describe

from opgraph.testing.emulator import api, differences
from opgraph.testing.emulator.entries import entry
from opgraph.testing.emulator.standin import NotEmulated, xp


def test_the_list_of_names_and_signatures_is_cupys():
    def without_marks(description):
        """Some marks are read from NumPy's docstrings, which change with its version."""
        return {name: re.sub("[!#?^]", "", text) for name, text in description["functions"].items()}

    ours, theirs = json.loads(api.FILE.read_text()), describe()
    assert ours["ufuncs"] == theirs["ufuncs"]
    assert without_marks(theirs).items() <= without_marks(ours).items(), "run tests/gpu/describe_cupy.py"
    assert {*theirs["functions"], *theirs["ufuncs"], *theirs["from_numpy"], *theirs["others"]} == set(api.NAMES)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_function_that_numpy_shares_is_emulated():
    functions = [name for name in dir(cupy) if callable(member := getattr(cupy, name)) and type(member) is not type]
    shared = [name for name in functions if name in np.__all__]
    assert len(shared) > 300 and [name for name in shared if isinstance(getattr(xp, name), NotEmulated)] == []


def test_each_difference_is_about_something_that_cupy_has():
    for name in (
        *differences.DOWNLOADS,
        *differences.NO_BFLOAT16,
        *differences.BFLOAT16_BECOMES,
        *differences.WORK_ON_THE_HOST,
    ):
        assert name in api.FUNCTIONS or f"ndarray.{name}" in api.FUNCTIONS
    for name, corrected in re.findall(r"(\S+)\((.*?)\)", differences.PARAMETERS):
        known = {p for both in {name, f"ndarray.{name}"} & {*api.FUNCTIONS} for p in entry(both).signature.parameters}
        assert set(re.findall(r"\w+", corrected)) <= known or "kwargs" in known, name


def test_every_public_name_is_cupys():
    for name in api.NAMES:
        if not name.startswith(("random.Generator.", "random.RandomState.")):
            operator.attrgetter(name)(xp), operator.attrgetter(name)(cupy)
    for ours, theirs in [
        (xp, cupy),
        (xp.ndarray, cupy.ndarray),
        (xp.cuda, cupy.cuda),
        (xp.zeros(1).flags, cupy._core.flags.Flags),
    ]:
        assert [name for name in dir(ours) if not name.startswith("_") and not hasattr(theirs, name)] == []
    assert {name for name in dir(xp.cuda.Stream) if name[0] != "_"} <= set(dir(cupy.cuda.Stream))
    operators = {name for name, member in vars(xp.ndarray).items() if callable(member)}
    assert operators - set(dir(cupy.ndarray)) == set()


def test_ufuncs_and_their_methods_are_cupys():
    def has(ufunc, method):
        with pytest.raises((NotImplementedError, AttributeError)) as caught:  # AttributeError: None is no array
            getattr(ufunc, method)(None, 0)
        return caught.type is AttributeError

    for name in api.UFUNCS:
        ours, theirs = getattr(xp, name), getattr(cupy, name)
        assert (ours.nin, ours.nout) == (theirs.nin, theirs.nout), name
        assert (ours.__name__ in differences.AT_DTYPES) == has(theirs, "at"), name
        assert (ours.__name__ in differences.REDUCE) == has(theirs, "reduce"), name
        assert (ours.__name__ in differences.ACCUMULATE) == has(theirs, "accumulate"), name


@pytest.mark.parametrize(
    ("keyword", "value"), [("out", None), ("dtype", "f"), ("casting", "unsafe"), ("where", True), ("order", "C")]
)
def test_ufunc_keywords_are_cupys(keyword, value):
    def takes(module):
        try:
            module.add(np.float32(1), np.float32(2), **{keyword: value})
        except cupy.cuda.runtime.CUDARuntimeError:  # it got as far as the device
            return True
        except TypeError:
            return False
        return True

    assert takes(xp) == takes(cupy) == (keyword in differences.UFUNC_KEYWORDS)
