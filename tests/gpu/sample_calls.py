"""A call of each of CuPy's functions that NumPy accepts, made up from the names of its parameters."""

import inspect
import itertools
import operator
import warnings

import numpy as np

from opgraph.testing.emulator import api
from opgraph.testing.emulator.entries import entry

VECTOR, MATRIX = np.array([1, 2, 2.5], "float32"), np.array([[4, 1, 0], [1, 3, 1], [0, 1, 2]], "float32")
ARRAYS = [VECTOR, MATRIX, np.array([2, 0, 1]), np.array([2, 0, 1], "uint8"), np.ones((2, 3, 3), "float32")]
BY_NAME = {
    **dict.fromkeys(["axis", "axis1", "destination", "source"], 0),
    **dict.fromkeys(["axis2", "deg", "indices_or_sections", "ind", "kth", "pad_width", "shift", "start"], 1),
    **dict.fromkeys(["M", "N", "n", "num", "number", "repeats", "reps", "stop", "window_shape"], 2),
    **dict.fromkeys(["a_max", "a_min", "beta", "fill_value", "q", "val", "value"], 0.5),
    **dict.fromkeys(["dimensions", "dims", "new_shape", "newshape", "shape"], (3, 3)),
    **dict.fromkeys(["dtype", "to"], "float64"),
    **dict.fromkeys(["condition", "mask"], VECTOR > 1),
    **dict.fromkeys(["ind", "indices"], ARRAYS[2]),
}
SPECIAL = {
    "einsum": ["ij,j", MATRIX, VECTOR],
    "where": [VECTOR > 1, VECTOR, VECTOR],
    "select": [[VECTOR > 1], [VECTOR]],
    "piecewise": [VECTOR, [VECTOR > 1], [1, 2]],
    "choose": [ARRAYS[2], MATRIX],
    "ndarray.choose": [ARRAYS[2], MATRIX],
    "ndarray.item": [VECTOR[:1]],
    "imag": [VECTOR],
    "real": [VECTOR],
    "ix_": [ARRAYS[2], ARRAYS[2]],
    "gradient": [VECTOR],
    "ravel_multi_index": [(ARRAYS[2], ARRAYS[2]), (3, 3)],
    "linalg.matrix_power": [MATRIX, 2],
    "linalg.matrix_rank": [MATRIX],
    "linalg.tensorinv": [np.eye(4, dtype="float32").reshape(2, 2, 4)],
    "ndarray.reshape": [MATRIX, 9],
    "ndarray.transpose": [MATRIX, 1, 0],
    "apply_along_axis": [lambda row: row * 2, 0, MATRIX],
    "apply_over_axes": [lambda a, axis: a.sum(axis), MATRIX, [0]],
}
# These draw at random, or go through files or text.
LEFT_OUT = ("random.", "format", "from", "load", "save", "genfromtxt", "show_config", "ndarray.dump", "ndarray.tofile")
NAMES = [name for name in api.FUNCTIONS if not name.startswith(LEFT_OUT) and name not in ("mask_indices", "row_stack")]


def numpys(name):
    return operator.attrgetter(name if name != "ndarray.ptp" else "ptp")(np)


def moved(value, move):
    """The value with `move` applied to each array in it."""
    if isinstance(value, list | tuple):
        return [moved(item, move) for item in value] if isinstance(value, list) else tuple(moved(list(value), move))
    return move(value) if isinstance(value, np.ndarray) else value


def sample_arguments(name):
    if name in SPECIAL:
        return SPECIAL[name]
    marks, choices = entry(name).marks, []
    for p in entry(name).signature.parameters.values():
        if (
            p.default is inspect.Parameter.empty
            and p.kind is not p.VAR_KEYWORD
            and (p.name, marks[p.name]) != ("args", "")
        ):
            options = [BY_NAME[p.name]] if p.name in BY_NAME else ARRAYS
            choices.append([[x, x] for x in options] if marks[p.name] == "#" else options)
    for arguments in itertools.product(*choices):
        try:
            with warnings.catch_warnings(action="error"):
                numpys(name)(*moved(arguments, np.copy))
        except (TypeError, ValueError, IndexError, Warning):
            continue
        return list(arguments)
    raise AssertionError(f"NumPy accepts none of the arguments tried for {name}")
