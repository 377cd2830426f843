"""Where CuPy differs from NumPy in ways that its signatures do not show. `behaviour` has the different answers.

The stand-in offers all that `api` lists. There, `=` ends an optional parameter, and a mark says what one takes:

    a!   a device array                   a^   anything; host data is uploaded
    a#   a sequence of device arrays      a    a host value
    a?   a device array or a scalar       a-   nothing: CuPy has the parameter, but refuses to be given it
    a~   whatever its function in `behaviour` takes
"""

# ruff: noqa: SIM905  (a list literal would be formatted one name to a line)

from __future__ import annotations

import re

from opgraph.dtypes import FLOAT32, FLOAT64
from opgraph.testing.emulator import api

# The marks in `api` come from the docstrings. These parameters take something else.
PARAMETERS = """
    array(obj~, subok-) asanyarray(a~) asarray(a~) from_dlpack(array~) repeat(repeats~)

    allclose(a^, b^) append(arr^, values^) around(a^) atleast_1d(arys^) atleast_2d(arys^) atleast_3d(arys^)
    average(a^) broadcast_arrays(args^) can_cast(from_^) common_type(arrays^) compress(condition^) cross(a^, b^)
    delete(indices^) diag(v^) diagflat(v^) diff(a^, prepend^, append^) extract(condition^) gradient(f^, varargs^)
    imag(val^) iscomplex(x^) iscomplexobj(x^) isclose(a^, b^) isreal(x^) isrealobj(x^) isscalar(element~) ix_(args^)
    min_scalar_type(a^) ndim(a^) percentile(q^) place(mask^, vals^) put(ind^, indices^, v^, values^)
    put_along_axis(indices^, values^) quantile(q^) real(val^) result_type(arrays_and_dtypes^) round(a^) shape(a^)
    require(a^) resize(a^) unwrap(p^) vander(x^) take(indices^) tile(A^) tril(m^) triu(m^) pad(constant_values^)
    roll(shift^) choose(a!, choices!)
    fft.fftshift(x^) fft.ifftshift(x^) lib.stride_tricks.sliding_window_view(x^, writeable-)
    histogram(bins^) histogram2d(bins^) histogramdd(bins^) einsum(operands^, out-, order-, casting-)

    angle(z?) array_equiv(a1?, a2?) copyto(src?, where?) fill_diagonal(val?) fix(x?) isneginf(x?) isposinf(x?)
    kron(a?, b?) logspace(start?, stop?) searchsorted(v?) sinc(x?) where(x?, y?) ndarray.clip(min?, max?)

    array_split(ary!) dsplit(ary!) hsplit(ary!) linalg.matrix_transpose(a!) vsplit(ary!)

    empty_like(prototype^, subok-) full_like(a^, subok-) ones_like(a^, subok-) zeros_like(a^, subok-)
    ndarray.astype(casting-, subok-) packbits(axis-) unpackbits(axis-)
"""

# These only call methods of their first argument, so on NumPy arrays alone they give NumPy's own result.
WORK_ON_THE_HOST = frozenset(
    """
    amax amin argpartition argsort choose clip copy diagonal dot flip fliplr flipud matrix_transpose max mean min
    partition permute_dims prod ravel reshape rot90 sort squeeze std sum swapaxes take trace transpose var
    """.split()
)

# How many times a function waits for a value from the device.
DOWNLOADS = {
    **dict.fromkeys(
        """
        argwhere array2string array_repr array_str asarray_chkfinite compress delete extract flatnonzero nanmax nanmin
        nonzero place shares_memory tobytes union1d unique
        """.split(),
        1,
    ),
    **dict.fromkeys(
        """
        argpartition bincount histogram intersect1d putmask setdiff1d setxor1d tril_indices tril_indices_from trim_zeros
        triu_indices triu_indices_from unique_all unique_counts unique_inverse unique_values unravel_index
        """.split(),
        2,
    ),
}

# The functions that call cuBLAS or cuSOLVER unless they get integers. CuPy refuses that under stream capture.
NOT_UNDER_CAPTURE = frozenset("corrcoef cov dot einsum inner matmul ndarray.dot tensordot vdot".split()) | {
    name for name in api.FUNCTIONS if re.fullmatch(r"linalg\.(?!cross|matrix_transpose|norm).*", name)
}

# The functions that raise for bfloat16.
NO_BFLOAT16 = frozenset(
    """
    argpartition argsort einsum intersect1d lexsort partition setdiff1d setxor1d sort sort_complex union1d unique
    unique_all unique_counts unique_inverse unique_values
    """.split()
) | {name for name in api.FUNCTIONS if re.fullmatch(r"fft\..*fft[2n]?|linalg\.(?!cross|mat.*|norm).*", name)}

# The functions that turn bfloat16 into something wider.
BFLOAT16_BECOMES = {
    **dict.fromkeys("around round tril triu where".split(), FLOAT32),
    **dict.fromkeys("linalg.norm std var".split(), FLOAT64),
}

UFUNC_KEYWORDS = ("out", "dtype", "casting")

# The ufuncs with an `at`, and the dtypes that a GPU has the atomic instruction for.
_WORDS = ("int32", "int64", "uint32", "uint64")
AT_DTYPES = {
    "add": (*_WORDS, "float16", "float32", "float64"),
    "subtract": ("int32", "uint32"),
    "maximum": (*_WORDS, "float32", "float64"),
    "minimum": (*_WORDS, "float32", "float64"),
    "bitwise_and": _WORDS,
    "bitwise_or": _WORDS,
    "bitwise_xor": _WORDS,
}

# The ufuncs with a `reduce` and an `accumulate`, and the functions that these are.
REDUCE = {"add": "sum", "multiply": "prod"}
ACCUMULATE = {"add": "cumsum", "multiply": "cumprod"}
