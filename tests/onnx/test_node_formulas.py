"""ONNX's node cases with symbolic input sizes: every formula must hold in real runs."""

import contextlib
import random

import numpy as np
import onnx
import pytest
from node_cases import arrays, assert_agrees, sampled, why_different

import opgraph as og
from opgraph import dims


def with_symbols(case, feeds, rng):
    """Most sizes become symbols, one for each value. Small integer inputs become constants, to give formulas."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    symbolic = {size for x in feeds.values() for size in sorted(x.shape) if rng.random() < 0.8}
    if model.graph.node[0].op_type == "CausalConvWithState":  # ONNX's body for it needs the weights' sizes
        symbolic -= set(feeds[model.graph.node[0].input[1]].shape)
    del model.graph.input[:]
    for name, x in feeds.items():
        if x.dtype == np.int64 and x.ndim <= 1 and name != case.model.graph.input[0].name:
            model.graph.initializer.append(onnx.numpy_helper.from_array(x, name))
        else:
            shape = [f"n{size}" if size in symbolic else size for size in x.shape]
            code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
    return model, {f"n{size}": size for size in symbolic}


def assert_formulas_hold(g, sizes, results):
    ranked = {name: g[name].shape for name in results if g[name].shape is not None}
    binding = dims.Binding(sizes)
    binding.solve(pair for name, shape in ranked.items() for pair in zip(shape, results[name].shape))
    if all(binding.holds(entry.condition) for entry in g.assumptions if binding.covers(entry.condition)):
        for name, shape in ranked.items():
            for size, actual in zip(shape, results[name].shape, strict=True):
                assert not binding.covers(size) or binding.size(size) == actual, f"{g[name]} at {sizes}"


@pytest.mark.parametrize("case", sampled(every=16))
def test_formulas_hold(case):
    rng = random.Random(case.name)
    inputs, expected = map(arrays, case.data_sets[0])
    feeds = {value.name: x for value, x in zip(case.model.graph.input, inputs)}
    model, sizes = with_symbols(case, feeds, rng)
    g = og.load(model)
    computed = [tensor.name for node in g.draft.nodes for tensor in node.outputs]
    executable = og.compile(g, tuned=False, outputs=[*g.outputs, *computed])

    def run(sizes):
        resized = {name: np.resize(feeds[name], dims.Binding(sizes).shape(x.shape)) for name, x in g.inputs.items()}
        results = executable.run(resized)
        assert_formulas_hold(g, sizes, results)
        return results

    results = run(sizes)
    if not why_different(case):
        assert_agrees(case, [results[name] for name in g.outputs], expected)
    for _ in range(4):
        # Other sizes may break a requirement, or leave an index out of range. A kernel's fault is never excused.
        with contextlib.suppress(og.FeedError, og.InferenceError):
            try:
                run({name: rng.choice([0, 1, size, size, size + 1, 2 * size]) for name, size in sizes.items()})
            except og.KernelError as error:
                if "the kernel" in str(error):
                    raise
