"""What holds for every built-in operator."""

import operator

import attrs
import pytest
from built_in import BUILTINS, spec_of

import opgraph as og
from opgraph import dtypes
from opgraph.infer.primitive import defines
from opgraph.testing.spec_file import read_spec
from opgraph.testing.spec_runner import run_case

# A graph is no TOML value, so these have their cases in tests/test_control_flow.py, and only refusals in a spec.
TAKE_GRAPHS = {"If", "Loop", "Scan"}


def cases_of(name):
    cases = read_spec(spec_of(name))
    assert {case.op for case in cases} == {name}
    return cases


@pytest.mark.parametrize("name", BUILTINS)
def test_is_exported_documented_and_runs_on_both_devices(name):
    record = og.registry.lookup(name)
    assert operator.attrgetter(name.removeprefix("com.").replace("::", "."))(og.ops) is record.inferer
    assert record.inferer.__doc__
    assert defines(record.inferer, "expand") or {"cpu", "gpu"} <= record.kernels.keys()


@pytest.mark.parametrize("name", BUILTINS)
def test_has_a_spec_with_every_kind_of_case(name):
    cases = cases_of(name)
    assert any(case.error for case in cases), "no failing case"
    if name in TAKE_GRAPHS or not og.registry.lookup(name).inferer.signature.inputs:
        return
    passing = [case for case in cases if case.outputs]
    tensors = [[spec for spec in (*case.inputs, *case.outputs) if spec] for case in passing]
    sizes = [[size for spec in specs for size in spec.shape or ()] for specs in tensors]
    assert any(all(isinstance(size, int) for size in found) or not found for found in sizes) or any(
        case.outputs[0].values is not None for case in passing
    ), "no static case"
    assert any(isinstance(size, og.dims.Expr) for found in sizes for size in found), "no symbolic case"
    assert any(og.dims.same(size, 0) for found in sizes for size in found if size is not None), "no empty case"
    assert any(spec.shape is None for specs in tensors for spec in specs), "no case of unknown rank"


def slow_if_compiled(name):
    is_tuned = any(kernel.priority > 0 for listed in og.registry.lookup(name).kernels.values() for kernel in listed)
    return pytest.param(name, marks=[pytest.mark.slow] * is_tuned)


@pytest.mark.parametrize("name", list(map(slow_if_compiled, BUILTINS)))
@pytest.mark.parametrize("dtype", [dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT64], ids=str)
def test_takes_every_float(name, dtype):
    """Its first float32 case, in another float: the kernels must keep that dtype, and agree."""
    signature = og.registry.lookup(name).inferer.signature

    def retyped(spec):
        return attrs.evolve(spec, dtype=dtype) if spec and spec.dtype == dtypes.FLOAT32 else spec

    for case in cases_of(name):
        if case.outputs and case.inputs and case.inputs[0] and case.inputs[0].dtype == dtypes.FLOAT32:
            fixed = [signature.input_at(i).allowed == (dtypes.FLOAT32,) and i > 0 for i in range(len(case.inputs))]
            inputs = tuple(spec if keep else retyped(spec) for spec, keep in zip(case.inputs, fixed))
            g = og.testing.spec_types.build(attrs.evolve(case, inputs=inputs))
            outputs = tuple(
                attrs.evolve(spec, dtype=value.dtype if spec.dtype == dtypes.FLOAT32 else spec.dtype, values=None)
                for spec, value in zip(case.outputs, g.outputs.values())
            )
            run_case(attrs.evolve(case, inputs=inputs, outputs=outputs))
            return
    pytest.skip("its first input is not a float")
