"""The founding operators through `exe.run`, beside PyTorch, onnxruntime, NumPy, pandas and a plain pass."""

import argparse

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from onnx.helper import make_node
from timing import geometric_mean, onnx_model, onnxruntime_session, processor, race

import opgraph as og
from opgraph import ops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("only", nargs="?", default="", help="run the rows whose name holds this")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
parser.add_argument("--neighbours", action="store_true", help="other shapes near the usual ones")
ARGS = parser.parse_args()
RNG = np.random.default_rng(0)
HALF = ARGS.dtype == "bfloat16"
aten = torch.ops.aten


def normal(shape):
    return RNG.standard_normal(shape, "float32").astype(ARGS.dtype)


def tensor(x):
    return torch.from_numpy(x.view("int16")).view(torch.bfloat16) if x.dtype == "bfloat16" else torch.from_numpy(x)


def runtime(nodes, feeds, outputs, initializers=()):
    """onnxruntime has no bfloat16 kernels for these."""
    if any(x.dtype == "bfloat16" for x in feeds.values()):
        return None
    session = onnxruntime_session(onnx_model(nodes, feeds, outputs, initializers), ARGS.threads)
    return lambda: session.run(None, feeds)


def numpy_search(x, axis):
    index = x.argmax(axis)
    return index, np.take_along_axis(x, np.expand_dims(index, axis), axis)


# Each row gives the operator, its inputs, and the peers, which return the same results in the same order.
def argmax(shape):
    x = normal(shape)
    t = tensor(x)
    nodes = [make_node("ArgMax", ["x"], ["i"], axis=1), make_node("GatherElements", ["x", "i"], ["v"], axis=1)]
    peers = {
        "torch": lambda: t.max(1)[::-1],
        "numpy": lambda: numpy_search(x, 1),
        "onnxruntime": runtime(nodes, {"x": x}, ["i", "v"]),
    }
    return ops.ArgMaxWithValue(axis=1), [x], peers


def max_pool(shape, kernel, stride):
    x = normal(shape)
    t = tensor(x)
    node = make_node("MaxPool", ["x"], ["y", "i"], kernel_shape=[kernel] * 2, strides=[stride] * 2)
    session = runtime([node], {"x": x}, ["y", "i"])
    peers = {
        "torch": lambda: F.max_pool2d(t, kernel, stride, return_indices=True),
        "onnxruntime": session and (lambda: session()[:1]),  # its indices count through the whole tensor
    }
    return ops.MaxPoolWithArgmaxV2(kernel_size=kernel, strides=stride), [x], peers


def pool_gradient(shape, kernel, stride, given_argmax):
    x = normal(shape)
    y, indices = ops.MaxPoolWithArgmaxV2(kernel_size=kernel, strides=stride)(x)
    dy = normal(y.shape)
    t, tdy, tindices = map(tensor, (x, dy, indices))

    def backward():
        found = tindices if given_argmax else F.max_pool2d(t, kernel, stride, return_indices=True)[1]
        return [aten.max_pool2d_with_indices_backward(tdy, t, [kernel] * 2, [stride] * 2, [0, 0], [1, 1], False, found)]

    if not given_argmax:
        return ops.MaxPoolGrad(kernel_size=kernel, strides=stride), [x, y, dy], {"torch": backward}
    peers = {
        "torch": backward,
        "torch scatter": lambda: [torch.zeros_like(t).flatten(2).scatter_add_(2, tindices.flatten(2), tdy.flatten(2))],
    }
    return ops.MaxPoolGradWithArgmaxV2(kernel_size=kernel, strides=stride), [x, dy, indices], peers


def global_average(shape):
    x = normal(shape)
    t = tensor(x)
    peers = {
        "torch": lambda: [t.mean((2, 3))],
        "numpy": None if HALF else lambda: [x.mean((2, 3))],
        "onnxruntime": runtime([make_node("GlobalAveragePool", ["x"], ["y"])], {"x": x}, ["y"]),
    }
    return ops.GlobalPool(mode="avg_exclude_padding"), [x], peers


def global_max(shape):
    x = normal(shape)
    t, planes = tensor(x), x.reshape(*shape[:2], -1)
    nodes = [make_node("ArgMax", ["x"], ["i"], axis=2), make_node("GatherElements", ["x", "i"], ["v"], axis=2)]
    peers = {
        "torch": lambda: F.adaptive_max_pool2d(t, 1, return_indices=True),
        "torch max": lambda: t.flatten(2).max(2),
        "numpy": lambda: numpy_search(planes, 2)[::-1],
        "onnxruntime": runtime(nodes, {"x": planes}, ["v", "i"]),
    }
    return ops.GlobalPool(mode="max", training=True), [x], peers


def global_average_gradient(shape):
    x, dy, cells = normal(shape), normal((*shape[:2], 1, 1)), shape[2] * shape[3]
    tdy = tensor(dy)
    nodes = [make_node("Div", ["dy", "n"], ["share"]), make_node("Expand", ["share", "shape"], ["dx"])]
    constants = [numpy_helper.from_array(np.float32(cells), "n"), numpy_helper.from_array(np.array(shape), "shape")]
    peers = {
        "torch": lambda: [(tdy / cells).expand(shape).contiguous()],
        "numpy": lambda: [np.broadcast_to((dy / cells).astype(dy.dtype), shape).copy()],
        "onnxruntime": runtime(nodes, {"dy": dy}, ["dx"], constants),
    }
    return ops.GlobalPoolGrad(mode="avg_exclude_padding"), [x, dy], peers


def global_max_gradient(shape):
    x, dy = normal(shape), normal((*shape[:2], 1, 1))
    _, workspace = ops.GlobalPool(mode="max", training=True)(x)
    t, tdy, indices = tensor(x), tensor(dy), tensor(workspace).long()

    def by_numpy():
        dx = np.zeros((dy.size, x.size // dy.size), x.dtype)
        dx[np.arange(dy.size), workspace.ravel()] = dy.ravel()
        return [dx]

    peers = {"torch": lambda: [aten.adaptive_max_pool2d_backward(tdy, t, indices)], "numpy": by_numpy}
    return ops.GlobalPoolGrad(mode="max"), [x, dy, workspace], peers


def unique(shape, distinct, scattered=False):
    ids = RNG.integers(0, 2**62, distinct) if scattered else np.arange(distinct)
    x = RNG.choice(ids, shape)
    rows = x.reshape(-1, shape[-1])

    def by_pandas():
        y, idx = np.full_like(rows, -1), []
        for row, target in zip(rows, y):
            codes, values = pd.factorize(row)
            target[: values.size] = values
            idx.append(codes)
        return y, idx

    # PyTorch's and NumPy's unique sort, and are slower than pandas even before the order is restored.
    return ops.UniqueWithPad(batch_rank=x.ndim - 1), [x, np.full(len(rows), -1)], {"pandas": by_pandas}


def rows():
    if ARGS.neighbours:
        searches, planes = [(251, 31999), (7, 19, 250, 255), (1, 8_000_000)], [(31, 2047, 8, 8), (9, 250, 57, 55)]
        pools = [
            ((7, 65, 113, 111), 3, 2),
            ((15, 127, 57, 55), 2, 2),
            ((8, 64, 56, 56), 3, 1),
            ((32, 256, 14, 14), 2, 2),
        ]
        uniques = [((1_000_000,), 100_000, True), ((255, 4001), 1000, True)]
    else:
        searches, planes = [(256, 32000), (8, 21, 256, 256)], [(32, 2048, 7, 7), (8, 256, 56, 56)]
        pools = [((8, 64, 112, 112), 3, 2), ((16, 128, 56, 56), 2, 2)]
        uniques = [((1_000_000,), 100_000), ((256, 4096), 100_000)]
    yield from (("ArgMaxWithValue", argmax, [shape]) for shape in searches)
    yield from (("MaxPoolWithArgmaxV2", max_pool, pool) for pool in pools)
    yield from (("MaxPoolGradWithArgmaxV2", lambda *a: pool_gradient(*a, True), pool) for pool in pools)
    yield from (("MaxPoolGrad", lambda *a: pool_gradient(*a, False), pool) for pool in pools)
    yield from (("GlobalPool average", global_average, [shape]) for shape in planes)
    yield from (("GlobalPool max", global_max, [shape]) for shape in planes)
    yield from (("GlobalPoolGrad average", global_average_gradient, [shape]) for shape in planes)
    yield from (("GlobalPoolGrad max", global_max_gradient, [shape]) for shape in planes)
    yield from (("UniqueWithPad", unique, case) for case in uniques if not HALF)


def check(name, ours, theirs):
    for mine, other in zip(ours, theirs):
        other = (
            other.double().numpy()
            if isinstance(other, torch.Tensor) and other.is_floating_point()
            else np.asarray(other)
        )
        if mine.dtype.kind == "i":
            np.testing.assert_array_equal(mine.ravel(), other.ravel(), name)
        else:
            tolerance = 4e-2 if HALF else 1e-5  # peers sum bfloat16 in bfloat16
            np.testing.assert_allclose(
                mine.astype(float).ravel(), other.astype(float).ravel(), tolerance, tolerance, err_msg=name
            )


def plain_passes(size):
    data = torch.ones(size // 4)
    return {"read": data.sum, "write": lambda: data.fill_(1)}


def main():
    torch.set_num_threads(ARGS.threads)
    print(f"{processor()}, {ARGS.threads} threads, {ARGS.dtype}; milliseconds\n")
    print("| Operator | Input | opgraph | Fastest peer | Ratio | Plain read | Plain write |\n" + "| --- " * 7 + "|")
    ratios = []
    for name, make, arguments in rows():
        if ARGS.only not in name:
            continue
        op, inputs, peers = make(*arguments)
        g, feeds = og.Graph(), {f"x{i}": x for i, x in enumerate(inputs)}
        results = op(*(g.input(key, x.dtype, [None] * x.ndim) for key, x in feeds.items()))
        g.output(*results if isinstance(results, tuple) else [results])
        exe = og.compile(g, threads=ARGS.threads)
        ours, peers = list(exe.run(feeds).values()), {key: call for key, call in peers.items() if call}
        for key, call in peers.items():
            check(f"{name} against {key}", ours, call())
        # Only MaxPoolGrad among the gradients reads x, and none reads y.
        read = [inputs[0], inputs[2]] if name == "MaxPoolGrad" else inputs["Grad" in name :]
        moved = plain_passes(sum(x.nbytes for x in (*read, *ours)))
        del ours
        times = race({"ours": lambda exe=exe, feeds=feeds: exe.run(feeds), **moved, **peers}, rounds=5)
        best = min(peers, key=times.get)
        ratios.append(times[best] / times["ours"])
        shape = "x".join(map(str, arguments[0])) + "".join(f", {more}" for more in arguments[1:])
        ms = {key: f"{seconds * 1e3:.2f}" for key, seconds in times.items()}
        cells = name, shape, ms["ours"], f"{ms[best]} {best}", f"{ratios[-1]:.2f}x", ms["read"], ms["write"]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}x; lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
