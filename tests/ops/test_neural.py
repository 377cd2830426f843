"""Products, attention, recurrent layers and quantisation, on random problems, against other implementations."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from random_problems import Draw, named

import opgraph as og
from opgraph import ops
from opgraph.ops.packed import BLOCKS
from opgraph.testing.contenders import default_devices
from opgraph.testing.emulator import count_transfers

ROUNDS = 30


def codes(draw, dtype, *shape):
    return draw.rng.integers(0, 256, shape).astype(dtype)


def stretchy(draw, *shape):
    """A shape that broadcasts to this one."""
    return [draw.pick(size, size, 1) for size in shape][draw.int(0, len(shape)) :]


def matmul(draw):
    *batch, rows, inner, columns = draw.ints(1, 3, 5)
    a, b = (draw.pick([inner], [*stretchy(draw, *batch), *m]) for m in ((rows, inner), (inner, columns)))
    return "MatMul", [draw.floats(*a), draw.floats(*b)], {}, 1


def recurrent(draw):
    op, gates, functions, flag = draw.pick(
        ("RNN", 1, 1, None), ("GRU", 3, 2, "linear_before_reset"), ("LSTM", 4, 3, "input_forget")
    )
    direction, (steps, batch, width, size) = draw.pick("forward", "reverse", "bidirectional"), draw.ints(1, 4, 4)
    ways = 1 + (direction == "bidirectional")
    attributes = {"direction": direction, "hidden_size": size} | ({flag: draw.int(0, 1)} if flag else {})
    if draw.int(0, 1):
        names = "Relu Tanh Sigmoid Affine LeakyRelu ThresholdedRelu ScaledTanh HardSigmoid Elu Softsign Softplus"
        # In an RNN, onnxruntime gives each activation an alpha and a beta, whether it takes them or not.
        numbers = [0.5] * ways if op == "RNN" else draw.floats(6, low=0.1).tolist()
        attributes["activations"] = [draw.pick(*names.split()) for _ in range(functions * ways)]
        attributes |= {"activation_alpha": numbers, "activation_beta": numbers[::-1]}
    if op != "LSTM" and draw.int(0, 1):  # onnxruntime does not clip the cell of an LSTM
        attributes["clip"] = 0.5
    optional = [
        draw.floats(ways, 2 * gates * size),
        np.array(draw.ints(0, steps, batch), "int32"),
        draw.floats(ways, batch, size),
        *([draw.floats(ways, batch, size), draw.floats(ways, 3 * size)] if op == "LSTM" else []),
    ]
    inputs = [draw.floats(steps, batch, width), *(draw.floats(ways, gates * size, n) for n in (width, size))]
    return op, inputs + list(map(draw.maybe, optional)), attributes, 2 + (op == "LSTM")


def attention(draw):
    batch, shared, group, queries, keys, size, v_size, past = draw.ints(1, 3, 8)
    q, k = draw.floats(batch, shared * group, queries, size), draw.floats(batch, shared, keys, size)
    qkv, cache = [q, k, draw.floats(batch, shared, keys, v_size)], draw.pick(None, "inside", "outside")
    attributes = {
        "is_causal": draw.int(0, 1),
        "left_window_size": draw.int(-1, 2),
        "right_window_size": draw.int(-1, 2),
        "qk_matmul_output_mode": draw.int(0, 3),
    }
    if attributes["qk_matmul_output_mode"]:  # against the specification, ONNX's evaluator caps mode 0 too
        attributes["softcap"] = draw.pick(0.0, 0.5)
    if draw.int(0, 1):
        qkv = [x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for x in qkv]
        attributes |= {"q_num_heads": shared * group, "kv_num_heads": shared}
    total = keys + past * (cache == "inside")
    mask = draw.floats(*stretchy(draw, batch, shared * group), queries, draw.pick(total, draw.int(1, total)))
    inputs = [*qkv, draw.pick(None, mask, mask > -0.5)]
    if cache == "inside":
        inputs += [draw.floats(batch, shared, past, n) for n in (size, v_size)]
    if cache == "outside":
        inputs += [None, None, np.array(draw.ints(0, mask.shape[-1], batch))]
    return "Attention", inputs, attributes, 1 if cache == "outside" else 4


def quantized_conv(draw):
    kernel, lengths, attributes = draw.geometry(draw.int(1, 3))
    group, channels, filters = draw.ints(1, 3, 3)
    x, w = codes(draw, "uint8", 2, group * channels, *lengths), codes(draw, "uint8", group * filters, channels, *kernel)
    x_zero, w_zero, y_zero = (codes(draw, "uint8") for _ in range(3))
    if draw.int(0, 1):
        return "ConvInteger", [x, w, draw.maybe(x_zero), draw.maybe(w_zero)], {**attributes, "group": group}, 1
    x_scale, w_scale = draw.floats(low=0.1), draw.floats(*draw.pick((), w.shape[:1]), low=0.1)
    bias = draw.maybe(np.array(draw.ints(-9000, 9000, len(w)), "int32"))
    inputs = [x, x_scale, x_zero, w, w_scale, w_zero, draw.floats(low=100, high=200), y_zero, bias]
    return "QLinearConv", inputs, {**attributes, "group": group}, 1


def packed(draw):
    format = draw.pick(*BLOCKS)
    elements, size = BLOCKS[format]
    x = codes(draw, "uint8", 4 * size)
    x[1::2] &= draw.pick(0x3F, 0xBF)  # so that no float in it is infinite
    return "DequantizePacked", [x], {"format": format, "shape": [2, 2 * elements]}, 1


def model_of(op, inputs, attributes, outputs, opset):
    (names, feeds), results = named(inputs), [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph([helper.make_node(op, names, results, **attributes)], op, [], [])
    for name, x in feeds.items():
        graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape))
    graph.output.extend(map(helper.make_empty_tensor_value_info, results))
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]), feeds


def runtime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@pytest.mark.parametrize(
    ("problem", "oracle", "opset", "rounds"),
    [
        (matmul, runtime, 21, ROUNDS),
        (recurrent, runtime, 21, 3 * ROUNDS),
        (quantized_conv, runtime, 21, ROUNDS),
        (attention, ReferenceEvaluator, 25, 2 * ROUNDS),
        (packed, ReferenceEvaluator, 29, 2 * ROUNDS),
    ],
)
def test_agrees_with_another_implementation(problem, oracle, opset, rounds):
    for seed in range(rounds):
        case = problem(Draw(seed))
        model, feeds = model_of(*case, opset)
        with np.errstate(all="ignore"):
            expected = oracle(model).run(None, feeds)
        for device in default_devices():
            for got, wanted in zip(og.compile(og.load(model), device).run(feeds).values(), expected, strict=True):
                np.testing.assert_allclose(got, wanted, 1e-4, 1e-4, err_msg=f"seed {seed}, {case[2]}", strict=True)


@pytest.mark.parametrize("problem", [matmul, recurrent, attention, quantized_conv])
def test_a_gpu_downloads_only_results_and_one_flag(problem):
    if "gpu-emulated" not in default_devices():
        pytest.skip("needs the emulated GPU")
    for seed in range(6):
        model, feeds = model_of(*problem(Draw(seed)), 25)
        executable = og.compile(og.load(model), "gpu-emulated")
        with count_transfers() as transfers:
            results = executable.run(feeds)
        assert transfers.downloads <= len(results) + 1


def test_einsum_agrees_with_numpy():
    for draw in map(Draw, range(10 * ROUNDS)):
        sizes, batch, terms, inputs = dict(zip("abcAB", draw.ints(0, 3, 5))), draw.ints(1, 3, 2), [], []
        for _ in range(draw.int(1, 4)):
            letters, own = [draw.pick(*sizes) for _ in range(draw.int(0, 3))], sizes | {draw.pick(*sizes): 1}
            place, dots = draw.int(0, len(letters)), draw.pick("", "...")
            shape = [own[letter] for letter in letters]
            terms.append("".join([*letters[:place], dots, *letters[place:]]))
            inputs.append(draw.floats(*shape[:place], *(stretchy(draw, *batch) if dots else ()), *shape[place:]))
        kept = [letter for letter in draw.rng.permutation(list(sizes)) if letter in "".join(terms) and draw.int(0, 1)]
        equation = ",".join(terms) + draw.pick("", "->" + "".join(kept) + "...")
        actual, expected = ops.Einsum(equation=equation)(*inputs), np.einsum(equation, *inputs)
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, err_msg=equation, strict=True)


def test_the_batch_may_come_first_in_a_recurrent_layer():
    for seed in range(ROUNDS):
        op, inputs, attributes, outputs = recurrent(Draw(seed))
        y, *last = getattr(ops, op)(**attributes)(*inputs, outputs=outputs)
        swapped = [x.swapaxes(0, 1) if i in (0, 5, 6) and x is not None else x for i, x in enumerate(inputs)]
        actual = getattr(ops, op)(**attributes, layout=1)(*swapped, outputs=outputs)
        for got, wanted in zip(actual, [y.transpose(2, 0, 1, 3), *(x.swapaxes(0, 1) for x in last)], strict=True):
            np.testing.assert_allclose(got, wanted, 1e-5, 1e-5, strict=True)


def test_clip_bounds_the_input_of_every_activation_of_an_lstm():
    x, w, cell = np.ones((1, 1, 1)), np.full((1, 4, 1), 9.0), np.full((1, 1, 1), 4.0)
    y, _, c = ops.LSTM(clip=0.5, activations=["Relu"] * 3)(x, w, w, None, None, None, cell, outputs=3)
    assert (c.item(), y.item()) == (0.5 * 4 + 0.5 * 0.5, 0.5 * 0.5)


def test_integer_products_stay_exact_and_wrap_around():
    a = np.full(40_001, 255, "uint8")
    assert ops.MatMulInteger()(a, a) == 40_001 * 255 * 255 - 2**32
