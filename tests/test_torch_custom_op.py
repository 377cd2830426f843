"""Operators as PyTorch's custom ops, held to PyTorch's own checks."""

import pathlib
import re

import numpy as np
import pytest

import opgraph as og
from opgraph import ops

ROOT = pathlib.Path(__file__).parents[1]
pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    """Imported here, so that the quick suite does not pay for it."""
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch


@pytest.fixture
def custom_op(torch):
    from opgraph.torch import custom_op

    return custom_op


@pytest.fixture
def examples(registry_scope, monkeypatch):
    """Registers the operators of the manual, and that of the example package."""
    namespace = {"__name__": "manual"}
    for code in re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / "custom-ops.md").read_text(), re.S | re.M):
        exec(code, namespace)
    if not og.registry.find("Sparsemax"):
        package = ROOT / "examples" / "opgraph-sparsemax" / "opgraph_sparsemax"
        source = (package / "op.py").read_text() + (package / "kernels.py").read_text()
        exec(source.replace("from opgraph_sparsemax.op import Sparsemax", ""), namespace | {"__file__": package / "x"})


def floats(torch, *shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("name", "attributes", "shapes", "expected"),
    [
        ("Norm", {"axis": 0}, [(3, 4)], lambda x: x.norm(dim=0)),
        ("Lerp", {"weight": 0.25}, [(3, 4), (4,)], lambda a, b: a.lerp(b, 0.25)),
        ("Sparsemax", {}, [(3, 2)], lambda x: ((x - x.flip(1) + 1) / 2).clamp(0, 1)),
        ("MaxPoolWithArgmaxV2", {"kernel_size": 2}, [(2, 3, 2, 2)], lambda x: x.flatten(2)[..., None].max(2, True)),
        ("Gemm", {"transB": True}, [(3, 4), (2, 4)], lambda a, b: a @ b.T),
        (
            "Concat",
            {"axis": 0},
            [(3, 4), [(2, 4), (5, 4)]],
            lambda a, rest: a.new_tensor(np.concatenate([x.detach() for x in (a, *rest)])),
        ),
    ],
)
def test_pytorch_s_checks_pass(torch, custom_op, examples, name, attributes, shapes, expected):
    op = custom_op(name, **attributes)
    inputs = [floats(torch, *shape) if isinstance(shape, list) else floats(torch, shape)[0] for shape in shapes]
    flat, structure = torch.utils._pytree.tree_flatten(inputs)

    def on_flat(*tensors):
        return op(*torch.utils._pytree.tree_unflatten(tensors, structure))

    torch.testing.assert_close(op(*inputs), expected(*inputs))
    torch.library.opcheck(op, inputs)
    assert torch.autograd.gradcheck(on_flat, flat)
    assert torch.autograd.gradgradcheck(on_flat, flat, fast_mode=True)


def compiled(torch, function):
    """The function compiled with its backward pass, and the count of compilations."""
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, backend=counter, fullgraph=True, dynamic=True), counter


def test_one_compilation_serves_every_size(torch, custom_op):
    pool, add = custom_op(ops.MaxPoolWithArgmaxV2(kernel_size=3, strides=2, pads=1)), custom_op(ops.Add)

    def function(x, bias):
        y = add(pool(x)[0], bias)
        return y.reshape(-1, y.shape[-1]) * y.shape[-2]

    fast, counter = compiled(torch, function)
    for height, width in [(7, 10), (12, 13), (20, 6)]:
        x, bias = floats(torch, (2, 3, height, width), ((width + 1) // 2,))
        y = torch.nn.functional.max_pool2d(x, 3, 2, 1) + bias
        results = fast(x, bias), y.flatten(0, 2) * y.shape[-2]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (x, bias)) for y in results))
    assert counter.frame_count == 1


def test_sizes_that_depend_on_data(torch, custom_op, examples):
    positives = custom_op("Positives")
    torch.library.opcheck(positives, [torch.tensor([3.0, -1, 2])])
    fast, counter = compiled(torch, lambda x: torch.mul(*positives(x)))  # which needs one size for both
    assert [fast(torch.tensor(x)).tolist() for x in ([3.0, -1, 2], [-1.0, -2], [1.0, 2, 3, 4])] == [
        [0, 4],
        [],
        [0, 2, 6, 12],
    ]
    assert counter.frame_count == 1
    torch.library.opcheck(custom_op("Compress"), [*floats(torch, (4,)), torch.tensor([True, False, True, True])])


def test_a_rule_that_branches_on_a_size_and_one_that_assumes(torch, custom_op, registry_scope):
    @og.register_op("FirstFew")
    class FirstFew(og.Primitive):
        def expand(self, g, x):
            return ops.Slice()(x, [0], [4 if x.shape[0] > 5 else 2])

    @og.register_op("Rows")
    class Rows(og.Primitive):
        def expand(self, g, x, k):
            return ops.Reshape()(x, [k.shape[0] - 3, -1])  # a 0 copies a size

    first_few, rows = custom_op(FirstFew), custom_op(Rows)
    fast, _ = compiled(torch, lambda x, k: (torch.tensor(first_few(x).shape), torch.tensor(rows(x, k).shape)))
    assert [y.tolist() for y in fast(torch.ones(6, 2), torch.ones(7))] == [[4, 2], [4, 3]]
    assert [y.tolist() for y in fast(torch.ones(5, 2), torch.ones(3))] == [[2, 2], [5, 2]]


def test_dtypes_strides_and_empty_tensors(torch, custom_op):
    relu = custom_op("Relu")
    for x in (torch.randn(3, 2).bfloat16(), torch.arange(-3, 3).view(2, 3).T, torch.ones(0, 3), torch.tensor(-1.0)):
        torch.testing.assert_close(relu(x), x.relu())
        torch.library.opcheck(relu, [x], test_utils=["test_schema", "test_faketensor"])


def test_a_random_operator_s_gradient_uses_the_draw_that_was_made(torch, custom_op):
    x, ratio, training = torch.ones(64, requires_grad=True), torch.tensor(0.5), torch.tensor(True)
    y, _ = custom_op("Dropout", outputs=2)(x, ratio, training)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    with pytest.raises(og.GradientError, match="give it a seed"):
        custom_op("Dropout")(x, ratio, training).sum().backward()


def test_refusals_name_their_cause(torch, custom_op, examples):
    assert custom_op("Norm") is custom_op(og.registry.lookup("Norm").inferer()) is not custom_op("Norm", axis=0)
    with pytest.raises(og.OpGraphError, match="must match"):
        custom_op("MatMul")(torch.ones(2, 3), torch.ones(4, 5))
    with pytest.raises(og.GradientError, match="Positives has no gradient"):
        custom_op("Positives")(*floats(torch, (3,)))[0].sum().backward()
    with pytest.raises(og.OpGraphError, match="the rank of output 0"):
        custom_op("Reshape")(torch.ones(1, device="meta"), torch.ones(300, dtype=torch.int64, device="meta"))
    with pytest.raises(og.GraphError, match="takes an operator"):
        custom_op(np.sin)
