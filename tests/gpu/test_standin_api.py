"""The stand-in offers nothing that CuPy lacks. CuPy imports, and checks keywords, without a driver."""

import inspect
import operator
import re
from inspect import Parameter

import cupy
import numpy as np
import pytest

from opgraph.testing.emulator import table
from opgraph.testing.emulator.entries import entries
from opgraph.testing.emulator.standin import xp

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def cupy_signature(name):
    function = operator.attrgetter(name)(cupy)
    if isinstance(function, cupy.ufunc):
        return inspect.signature(lambda x, /, out=None: None)
    if inspect.isfunction(function) or not re.match(r"[\w.]+\(", function.__doc__ or ""):
        return inspect.signature(function)
    # A compiled function's docstring starts with its signature, C types included.
    text = re.match(r"[\w.]+\((.*)\)", function.__doc__)[1].replace("\\", "")
    return inspect.signature(eval(f"lambda {re.sub(r'[A-Za-z_]+ (?=[a-z])', '', text)}: None"))


def objection(ours, name):
    """Why CuPy would not understand every call that `ours` takes in the same way, or None."""
    theirs = cupy_signature(name)
    by_position = [p.name for p in ours.parameters.values() if p.kind in POSITIONAL]
    for mine, other in zip(by_position, theirs.parameters.values()):
        if other.kind not in POSITIONAL:
            break
        if other.name not in (mine, "self"):
            return f"{mine} stands where CuPy has {other.name}"
    required = [p for p in ours.parameters.values() if p.default is Parameter.empty and p.kind in POSITIONAL]
    optional = {p.name: None for p in ours.parameters.values() if p.default is not Parameter.empty}
    try:
        theirs.bind(*required)
        theirs.bind(*required, **optional)
    except TypeError as error:
        return str(error)
    for keyword in optional.keys() - theirs.parameters.keys():  # swallowed by **kwargs
        if not re.search(f"""['"]{keyword}['"]""", inspect.getsource(operator.attrgetter(name)(cupy)).split('"""')[-1]):
            return f"{keyword} is never read"
    return None


def test_functions_and_methods_have_cupys_parameters():
    signatures = {name: entry.signature for name, entry in (table.FUNCTIONS | table.METHODS).items()}
    signatures |= {f"ndarray.{name}": table.FUNCTIONS[name].signature for name in table.FUNCTION_METHODS}
    signatures |= {f"ndarray.{name}": inspect.signature(getattr(xp.ndarray, name)) for name in ("get", "set", "item")}
    for name in ("at", "outer", "reduce", "accumulate"):
        ours = inspect.signature(getattr(type(xp.add), name))
        assert list(ours.parameters)[:3] == list(cupy_signature(f"ufunc.{name}").parameters)[:3]
    objections = {name: objection(signature, name) for name, signature in signatures.items()}
    assert {name: why for name, why in objections.items() if why} == {}


@pytest.mark.parametrize(
    "line",
    [
        "take(a!, indices!, *, mode=)",
        "sum(a!, *, initial=)",
        "argmax(a!, axis=, out!=)",
        "einsum(subscripts, *operands!, out!=)",
        "take_along_axis(a!, indices!, axis=)",
        "ndarray.sort(self!, *, stable=)",
    ],
)
def test_a_wrong_line_would_be_noticed(line):
    ((name, entry),) = entries(line).items()
    assert objection(entry.signature, name)


def test_every_public_name_is_cupys():
    def missing(ours, theirs):
        return [name for name in dir(ours) if not name.startswith("_") and not hasattr(theirs, name)]

    assert missing(xp, cupy) == []
    assert missing(xp.ndarray, cupy.ndarray) == []
    assert missing(xp.cuda, cupy.cuda) == []
    assert missing(xp.cuda.Stream(), cupy.cuda.Stream) == []
    assert missing(xp.zeros(1).flags, cupy._core.flags.Flags) == []
    operators = {name for name, member in vars(xp.ndarray).items() if callable(member)}
    assert operators - set(dir(cupy.ndarray)) == set()


def test_ufuncs_and_their_methods_are_cupys():
    def has(ufunc, method):
        with pytest.raises((NotImplementedError, AttributeError)) as caught:  # AttributeError: None is no array
            getattr(ufunc, method)(None, 0)
        return caught.type is AttributeError

    for name in table.UFUNCS:
        ours, theirs = getattr(xp, name), getattr(cupy, name)
        assert (ours.nin, ours.nout) == (theirs.nin, theirs.nout), name
        assert (ours.__name__ in table.AT_DTYPES) == has(theirs, "at"), name
        assert (ours.__name__ in table.REDUCE) == has(theirs, "reduce"), name
        assert (ours.__name__ in table.ACCUMULATE) == has(theirs, "accumulate"), name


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

    assert takes(xp) == takes(cupy) == (keyword in table.UFUNC_KEYWORDS)
