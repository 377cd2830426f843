"""The part of CuPy that the stand-in offers. To add a name, add a line; a test holds each against CuPy.

A line gives CuPy's parameters in CuPy's order. `=` ends an optional one, and a mark says what it takes:

    a!   a device array                   a^   anything; host data is uploaded
    a#   a sequence of device arrays      a    a host value
    a?   a device array or a scalar

NumPy's function of the same name does the work, unless `behaviour` has one.
"""

# ruff: noqa: SIM905  (a list literal would be formatted one name to a line)

from __future__ import annotations

from opgraph.testing.emulator.entries import entries

FUNCTIONS = {
    **entries("""
        arange(start, stop=, step=, dtype=)
        array(obj, dtype=, copy=, order=, *, ndmin=)
        asarray(a, dtype=, order=, *, copy=, blocking=)
        ascontiguousarray(a!, dtype=)
        copy(a!, order=)
        copyto(dst!, src?, casting=, where?=)
        empty(shape, dtype=)
        empty_like(prototype!, dtype=, *, order=, shape=)
        eye(N, M=, k=, dtype=)
        from_dlpack(array)
        full(shape, fill_value?, dtype=)
        full_like(a!, fill_value?, dtype=, *, order=, shape=)
        identity(n, dtype=)
        indices(dimensions, dtype=)
        linspace(start?, stop?, num=, endpoint=, *, dtype=)
        meshgrid(*xi!, indexing=, sparse=, copy=)
        ones(shape, dtype=)
        ones_like(a!, dtype=, *, order=, shape=)
        tri(N, M=, k=, dtype=)
        zeros(shape, dtype=)
        zeros_like(a!, dtype=, *, order=, shape=)

        append(arr^, values^, axis=)
        array_split(ary!, indices_or_sections, axis=)
        atleast_1d(*arys!)
        atleast_2d(*arys!)
        broadcast_arrays(*args!)
        broadcast_to(array!, shape)
        concatenate(tup#, axis=, out!=, *, dtype=, casting=)
        diag(v!, k=)
        diagonal(a!, offset=, axis1=, axis2=)
        expand_dims(a!, axis)
        flip(a!, axis=)
        hstack(tup#)
        lib.stride_tricks.as_strided(x!, shape=, strides=)
        lib.stride_tricks.sliding_window_view(x!, window_shape, axis=)
        matrix_transpose(x!)
        moveaxis(a!, source, destination)
        pad(array!, pad_width, mode=, *, constant_values=, reflect_type=)
        ravel(a!)
        repeat(a!, repeats, axis=)
        reshape(a!, newshape, *, copy=)
        roll(a!, shift, axis=)
        split(ary!, indices_or_sections, axis=)
        squeeze(a!, axis=)
        stack(tup#, axis=, out!=, *, dtype=)
        swapaxes(a!, axis1, axis2)
        tile(A^, reps)
        transpose(a!, axes=)
        tril(m^, k=)
        triu(m^, k=)
        vstack(tup#)

        ix_(*args^)
        put(a!, ind^, v^)
        put_along_axis(arr!, indices!, values^, axis)
        searchsorted(a!, v!, side=, sorter!=)
        take(a!, indices^, axis=, out!=)
        take_along_axis(a!, indices!, axis)
        where(condition!, x?=, y?=)

        around(a!, decimals=, out!=)
        clip(a!, a_min?, a_max?, out!=)
        diff(a!, n=, axis=, prepend^=, append^=)
        imag(val!)
        isclose(a^, b^, rtol=, atol=, equal_nan=)
        isin(element!, test_elements!, *, invert=)
        isneginf(x!, out!=)
        isposinf(x!, out!=)
        nan_to_num(x!, copy=, nan=, posinf=, neginf=)
        real(val!)
        round(a!, decimals=, out!=)
        sinc(x!)

        all(a!, axis=, out!=, keepdims=)
        amax(a!, axis=, out!=, keepdims=)
        amin(a!, axis=, out!=, keepdims=)
        any(a!, axis=, out!=, keepdims=)
        argmax(a!, axis=, *, out!=, keepdims=)
        argmin(a!, axis=, *, out!=, keepdims=)
        count_nonzero(a!, axis=)
        cumprod(a!, axis=, dtype=, out!=)
        cumsum(a!, axis=, dtype=, out!=)
        max(a!, axis=, out!=, keepdims=)
        mean(a!, axis=, dtype=, out!=, keepdims=)
        min(a!, axis=, out!=, keepdims=)
        prod(a!, axis=, dtype=, out!=, keepdims=)
        std(a!, axis=, dtype=, out!=, ddof=, keepdims=)
        sum(a!, axis=, dtype=, out!=, keepdims=)
        trace(a!, offset=, axis1=, axis2=, dtype=)
        var(a!, axis=, dtype=, out!=, ddof=, keepdims=)

        dot(a!, b!, out!=)
        matmul(x1!, x2!, out!=)
        outer(a!, b!, out!=)
        tensordot(a!, b!, axes=)

        may_share_memory(a!, b!)
        ndim(a?)
        shape(a?)
        shares_memory(a!, b!)
    """),
    **entries(
        """
        argsort(a!, axis=, kind=)
        einsum(subscripts, *operands^, dtype=, optimize=)
        fft.fft(a!, n=, axis=, norm=)
        fft.ifft(a!, n=, axis=, norm=)
        fft.irfft(a!, n=, axis=, norm=)
        fft.rfft(a!, n=, axis=, norm=)
        lexsort(keys!)
        linalg.det(a!)
        linalg.inv(a!)
        linalg.norm(x!, ord=, axis=, keepdims=)
        linalg.slogdet(a!)
        linalg.solve(a!, b!)
        sort(a!, axis=, kind=)
        """,
        takes_bfloat16=False,
    ),
    **entries(
        """
        argwhere(a!)
        compress(condition^, a!, axis=, out!=)
        flatnonzero(a!)
        nonzero(a!)
        """,
        downloads=1,
    ),
    **entries(
        """
        bincount(x!, weights!=, minlength=)
        unravel_index(indices!, dims)
        """,
        downloads=2,
    ),
    **entries(
        "unique(ar!, return_index=, return_inverse=, return_counts=, axis=, *, equal_nan=)",
        downloads=1,
        takes_bfloat16=False,
    ),
}

# Methods that are the function of the same name, with the array first.
FUNCTION_METHODS = """
    all any argmax argmin argsort cumprod cumsum diagonal dot max mean min nonzero prod ravel repeat round
    searchsorted squeeze std sum swapaxes take trace var
""".split()

# Methods that have no such function, or other parameters than it.
METHODS = {
    **entries("""
        ndarray.astype(self!, dtype, order=, *, copy=)
        ndarray.clip(self!, min?=, max?=, out!=)
        ndarray.conj(self!)
        ndarray.copy(self!, order=)
        ndarray.fill(self!, value?)
        ndarray.flatten(self!)
        ndarray.reshape(self!, *shape, copy=)
        ndarray.transpose(self!, *axes)
        ndarray.view(self!, dtype=)
    """),
    **entries("ndarray.sort(self!, axis=, kind=)", takes_bfloat16=False),
}

UFUNCS = """
    abs absolute acos acosh add arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh atan atan2 atanh
    bitwise_and bitwise_count bitwise_invert bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor
    cbrt ceil conj conjugate copysign cos cosh divide divmod equal exp exp2 expm1 fabs float_power floor floor_divide
    fmax fmin fmod frexp gcd greater greater_equal heaviside hypot invert isfinite isinf isnan lcm ldexp left_shift
    less less_equal log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor maximum
    minimum mod modf multiply negative nextafter not_equal positive pow power reciprocal remainder right_shift rint
    sign signbit sin sinh sqrt square subtract tan tanh true_divide trunc
""".split()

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

# What CuPy takes over from NumPy.
SHARED = """
    bool bool_ broadcast_shapes can_cast complex64 complex128 dtype e finfo float16 float32 float64 floating generic
    iinfo inf int8 int16 int32 int64 integer intp isscalar issubdtype nan ndindex newaxis number pi promote_types
    result_type s_ signedinteger uint8 uint16 uint32 uint64 unsignedinteger
""".split()
