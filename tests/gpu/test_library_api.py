"""Holds each call that the stand-ins get against the real packages, which import without a GPU or the libraries."""

import ast
import enum
import inspect
import re

import numpy as np
import pytest
from library_cases import BLOCK, LAYER, MASKED, Case

from opgraph import ops
from opgraph.backends.gpu.vendor import cublaslt, libraries
from opgraph.testing.emulator import cublaslt as emulated_cublaslt
from opgraph.testing.emulator import cudnn as emulated_cudnn

lt = pytest.importorskip("nvmath.bindings.cublasLt")
cudnn = pytest.importorskip("cudnn")
nvmath = pytest.importorskip("nvmath")


def signatures(function):
    """Return a function's overloads. pybind11 gives them only as text, with the types as annotations."""
    try:
        return [inspect.signature(function)]
    except ValueError:
        return [parse(line) for line in re.findall(r"^(?:\d\. )?\w+\((?!\*args)(.*)\) -> ", function.__doc__, re.M)]


def parse(parameters):
    given = ast.parse(f"def f({re.sub(r'<[^<>]*>', '...', parameters)}): ...").body[0].args
    defaults = [inspect.Parameter.empty] * (len(given.args) - len(given.defaults)) + given.defaults
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature(
        inspect.Parameter(x.arg, kind, default=default, annotation=ast.unparse(x.annotation))
        for x, default in zip(given.args, defaults)
    )


def fits(value, annotation):
    """Whether pybind11 would take a value for a parameter of this type. `object` takes any."""
    if not isinstance(annotation, str) or annotation == "object":
        return True
    if isinstance(value, list):
        inner = re.fullmatch(r"collections\.abc\.Sequence\[(.*)\]", annotation)
        return bool(inner) and all(fits(item, inner[1]) for item in value)
    words = {bool: "bool", int: "SupportsInt", float: "SupportsFloat", emulated_cudnn.Handle: "SupportsInt"}
    return words.get(type(value), type(value).__name__.lower()) in annotation


def accepts(function, args, kwargs):
    for signature in signatures(function):
        try:
            bound = signature.bind(*args, **kwargs).arguments
        except TypeError:
            continue
        if all(fits(value, signature.parameters[name].annotation) for name, value in bound.items()):
            return True
    return False


def public_functions(owner):
    home = getattr(owner, "__module__", owner.__name__)
    found = inspect.getmembers(owner, lambda member: inspect.isfunction(member) and member.__module__ == home)
    return {name: x for name, x in found if not name.startswith("_") or x is emulated_cudnn.pygraph.__init__}


@pytest.fixture(scope="module")
def calls(emulated):
    """Every call that some graphs make, as the real function, the arguments and the keywords; and those never made."""
    made, unused = [], set()

    def spy(name, function, real):
        def call(*args, **kwargs):
            made.append((real, args, kwargs))
            unused.discard(name)
            return function(*args, **kwargs)

        unused.add(name)
        return call

    twins = [(emulated_cublaslt, lt), (emulated_cudnn, cudnn), (emulated_cudnn.pygraph, cudnn.pygraph)]
    with pytest.MonkeyPatch.context() as patch:
        for standin, real in [*twins, (emulated_cudnn.Tensor, getattr(cudnn, "Tensor", cudnn.tensor))]:
            for name, function in public_functions(standin).items():
                patch.setattr(standin, name, spy(name, function, getattr(real, name)))
        libraries.unload()
        for case in (
            LAYER,
            BLOCK,
            MASKED,
            Case(ops.MatMul(), [(2, 4, 5), (2, 5, 6)]),
            Case(lambda x, w: ops.Clip()(ops.Conv()(x, w), 0.0, 6.0), [(2, 8, 17, 16)], [(8, 8, 2, 2)]),
            *[Case(op(), [(1, 1, 3, 3), (1, 1, 2, 2), (1, 1, 2, 2)]) for op in (ops.ConvGradInput, ops.ConvGradFilter)],
        ):
            case.run(emulated, "float16")
        libraries.unload()
    return made, {name for name in unused if not name.endswith("_destroy")}  # those wait for the collector


def test_every_call_fits_the_real_signature(calls):
    made, unused = calls
    assert not unused
    assert [(real, args, kwargs) for real, args, kwargs in made if not accepts(real, args, kwargs)] == []


def test_cublaslt_gets_only_plain_integers(calls):
    given = [x for real, args, _ in calls[0] if getattr(real, "__module__", "") == lt.__name__ for x in args]
    assert given and all(isinstance(x, int) for x in given)


def test_a_wrong_call_does_not_fit():
    assert not accepts(lt.matrix_layout_create, (0, 1, 1), {})
    assert not accepts(cudnn.pygraph.relu, (None,), {"input": None, "high": 6.0})
    assert not accepts(cudnn.set_stream, (), {"handle": 0, "queue": 0})


@pytest.mark.parametrize(("standin", "real"), [(emulated_cublaslt, lt), (emulated_cudnn, cudnn)])
def test_classes_and_enums_are_the_real_ones(standin, real):
    for name, kind in inspect.getmembers(standin, inspect.isclass):
        if kind.__module__ != standin.__name__ or name in ("Handle", "Tensor") or name.startswith("_"):
            continue
        twin = getattr(real, name)
        if issubclass(kind, enum.IntEnum):
            assert {x.name: x.value for x in kind} == {x.name: twin[x.name].value for x in kind}
        else:
            members = kind.__members__ if issubclass(kind, enum.Enum) else vars(kind)
            assert [x for x in members if not x.startswith("_") and not hasattr(twin, x)] == []


@pytest.mark.parametrize("kind", ["matmul_desc", "matrix_layout", "matmul_preference"])
def test_attributes_have_the_real_dtypes(kind):
    standin, real = (getattr(x, f"get_{kind}_attribute_dtype") for x in (emulated_cublaslt, lt))
    for attribute in getattr(emulated_cublaslt, f"{kind.title().replace('_', '')}Attribute"):
        assert standin(attribute) == real(attribute)


def test_a_heuristic_result_starts_with_its_algorithm():
    results = lt.MatmulHeuristicResult(3)
    assert lt.matmul_heuristic_result_dtype.fields["algo"][1] == 0
    assert results[2].ptr - results.ptr == 2 * lt.matmul_heuristic_result_dtype.itemsize
    assert int(results[1].workspace_size) == 0
    assert lt.get_matmul_algo_cap_attribute_dtype(lt.MatmulAlgoCapAttribute.OUT_OF_PLACE_RESULT_SUPPORT) is np.int32


def test_numbered_constants_are_the_real_ones():
    from nvmath.bindings import cublas

    names = {"float32": "32F", "float64": "64F", "float16": "16F", "bfloat16": "16BF"}
    assert {dtype.name: number for dtype, number in cublaslt.DATA_TYPES.items()} == {
        dtype: nvmath.CudaDataType[f"CUDA_R_{name}"] for dtype, name in names.items()
    }
    for name in ("COMPUTE_32F", "COMPUTE_64F", "COMPUTE_32F_FAST_TF32"):
        assert getattr(cublaslt, name) == cublas.ComputeType[name]
    assert cublaslt.NOT_SUPPORTED == cublas.Status.NOT_SUPPORTED
