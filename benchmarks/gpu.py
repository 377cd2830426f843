"""Times the founding operators and whole models on a GPU, beside PyTorch. Each result is checked first.

    python benchmarks/gpu.py [--device gpu-emulated] [--no-torch] [NAME]

Times are in microseconds a call, with inputs on the card. For operators:

    kernel   the CUDA kernel's launches, bound once, as between two nodes of a graph
    exe.run  a whole run of a graph of that one node, with its Python
    PyTorch  the nearest eager call
    CuPy     exe.run with tuned=False, which is the array kernel
    copy     a device copy that moves as many bytes as the operator must read and write

For models, which have random weights:

    opgraph   a whole run, with the copies of its results
    eager     PyTorch, with channels last, cuDNN's fastest algorithms and no TF32
    graph     the same under a CUDA graph: only its replay
    compiled  torch.compile under a CUDA graph. It is left out of the last rows if time runs short

The emulated device runs tiny sizes, only to prove this script: its times mean nothing.
"""

import argparse
import functools
import statistics
import time

import attrs
import numpy as np

import opgraph as og
from opgraph import ops
from opgraph.backends.device import find_device
from opgraph.backends.kernel import TensorInfo

CYCLED_BYTES = 256 * 2**20  # calls go round copies of their inputs, so that none finds its own in the L2 cache
CALLS, ROUNDS = 40, 7


@attrs.frozen
class Problem:
    name: str
    op: og.Primitive
    inputs: list
    in_torch: object  # (torch, *inputs) -> the call to time, which gives the operator's float output
    unread: tuple = ()  # the inputs of which only the shape matters


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def label(shape):
    return "x".join(map(str, shape))


def search_problems(shape):
    def peak(torch, x):
        return lambda: torch.max(x, 1).values

    yield Problem(f"ArgMaxWithValue {label(shape)}", ops.ArgMaxWithValue(axis=1), [floats(*shape)], peak)


def pooling_problems(shape, kernel):
    x, window, name = floats(*shape), {"kernel_size": kernel, "strides": 2}, f"{label(shape)} k{kernel}"
    y, argmax = ops.MaxPoolWithArgmaxV2(**window)(x)
    dy = floats(*y.shape)

    def pool(torch, x):
        return torch.nn.functional.max_pool2d(x, kernel, 2, return_indices=True)

    def unpool(torch, x, dy, argmax):
        backward = torch.ops.aten.max_pool2d_with_indices_backward
        return backward(dy, x, [kernel] * 2, [2, 2], [0, 0], [1, 1], False, argmax)

    yield Problem(
        f"MaxPoolWithArgmaxV2 {name}", ops.MaxPoolWithArgmaxV2(**window), [x], lambda t, x: lambda: pool(t, x)[0]
    )
    yield Problem(
        f"MaxPoolGradWithArgmaxV2 {name}",
        ops.MaxPoolGradWithArgmaxV2(**window),
        [x, dy, argmax],
        lambda *arguments: functools.partial(unpool, *arguments),
        unread=(0,),
    )
    yield Problem(
        f"MaxPoolGrad {name}",
        ops.MaxPoolGrad(**window),
        [x, y, dy],
        lambda t, x, y, dy: lambda: unpool(t, x, dy, pool(t, x)[1]),
        unread=(1,),
    )


def global_problems(shape):
    x, dy, name, cells = floats(*shape), floats(*shape[:2], 1, 1), label(shape), shape[2] * shape[3]
    maximum, mode = ops.GlobalPool(mode="max", training=True), "avg_exclude_padding"

    def scatter(torch, x, dy, workspace):
        index, values = workspace.flatten(2).long(), dy.flatten(2)
        return lambda: torch.zeros_like(x).flatten(2).scatter_(2, index, values)

    yield Problem(f"GlobalPool avg {name}", ops.GlobalPool(mode=mode), [x], lambda t, x: lambda: x.mean((2, 3)))
    yield Problem(f"GlobalPool max {name}", maximum, [x], lambda t, x: lambda: x.flatten(2).max(2).values)
    yield Problem(
        f"GlobalPoolGrad avg {name}",
        ops.GlobalPoolGrad(mode=mode),
        [x, dy],
        lambda t, x, dy: lambda: dy.expand_as(x) / cells,
        unread=(0,),
    )
    yield Problem(f"GlobalPoolGrad max {name}", ops.GlobalPoolGrad(mode="max"), [x, dy, maximum(x)[1]], scatter, (0,))


def unique_problems(rows, length, distinct):
    def unique(torch, x, pads):
        # PyTorch sorts, and has no batches, so the rows are moved apart. Its result is another, and goes unchecked.
        apart = x + distinct * torch.arange(rows, device=x.device)[:, None]
        return lambda: torch.unique(apart, return_inverse=True)

    ids = np.random.default_rng(0).integers(distinct, size=(rows, length))
    yield Problem(
        f"UniqueWithPad {label(ids.shape)}", ops.UniqueWithPad(batch_rank=1), [ids, np.full(rows, -1)], unique
    )


def problems(tiny):
    for shape in [(3, 200), (2, 5, 4, 4)] if tiny else [(256, 32000), (8, 21, 256, 256)]:
        yield from search_problems(shape)
    for shape, kernel in [((8, 64, 112, 112), 3), ((16, 128, 56, 56), 2)]:
        yield from pooling_problems((1, 2, 8, 8) if tiny else shape, kernel)
    for shape in [(32, 2048, 7, 7), (8, 256, 56, 56)]:
        yield from global_problems((1, 3, *shape[2:]) if tiny else shape)
    for sizes in [(1, 100, 10), (4, 16, 10)] if tiny else [(1, 1_000_000, 100_000), (256, 4096, 100_000)]:
        yield from unique_problems(*sizes)


def graph_of(problem):
    g = og.Graph()
    results = problem.op(*(g.input(f"x{i}", x.dtype, x.shape) for i, x in enumerate(problem.inputs)))
    g.output(*results if isinstance(results, tuple) else [results])
    return g


def require_equal(who, results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.reshape(wanted.shape), wanted, rtol=1e-5, atol=1e-5, err_msg=who)


@attrs.frozen
class Bench:
    device: object
    torch: object
    tiny: bool

    def microseconds(self, calls, count=CALLS):
        """The median over rounds. The calls are queued back to back, and share one read of the error flags."""
        count, rounds = (1, 1) if self.tiny else (count, ROUNDS)
        synchronize, times = self.device.xp.cuda.Device().synchronize, []
        for _ in range(1 + rounds):
            synchronize()
            start = time.perf_counter()
            calls(count)
            synchronize()
            times.append((time.perf_counter() - start) / count)
        return statistics.median(times[1:]) * 1e6

    def in_turn(self, calls):
        def repeat(count):
            for index in range(count):
                calls[index % len(calls)]()
            return []

        return repeat

    def bound_kernel(self, op, copies, expected):
        """The CUDA kernel taken through init, resize and bind by hand."""
        device, stream = self.device, self.device.open_stream(1)
        kernel = next(k for k in og.registry.lookup(op.op_name).kernels["gpu"] if k.name == "cuda").factory()
        kernel.op, kernel.device = op, device
        infos = [[TensorInfo(x.dtype, x.shape) for x in arrays] for arrays in (copies[0], expected)]
        kernel.init(*infos)
        workspace = [device.empty(type.shape, type.dtype) for type in kernel.resize(*infos) or ()]
        outputs = [[device.empty(y.shape, y.dtype) for y in expected] for _ in copies]
        absent = [None] * (len(op.signature.inputs) - len(copies[0]))
        repeat = self.in_turn([kernel.bind([*x, *absent], workspace, y, stream) for x, y in zip(copies, outputs)])
        time = self.microseconds(lambda count: stream.run(lambda feeds: repeat(count), []))
        require_equal("the bound kernel", [y.get() for y in outputs[0]], expected)
        return time

    def executable(self, graph, copies, expected, tuned):
        exe = og.compile(graph, self.device.name, tuned=tuned)
        feeds = [dict(zip(graph.inputs, arrays)) for arrays in copies]
        require_equal(f"tuned={tuned}", [y.get() for y in exe.run(feeds[0]).values()], expected)
        return self.microseconds(self.in_turn([functools.partial(exe.run, each) for each in feeds]))

    def pytorch(self, problem, copies, expected):
        if self.torch is None:
            return float("nan")
        place = "cpu" if self.tiny else "cuda"
        calls = [
            problem.in_torch(self.torch, *(self.torch.from_numpy(x).to(place) for x in problem.inputs)) for _ in copies
        ]
        for wanted in (y for y in expected if y.dtype == np.float32):
            require_equal("PyTorch", [calls[0]().cpu().numpy()], [wanted])
        return self.microseconds(self.in_turn(calls))

    def copy(self, moved, copies):
        xp = self.device.xp
        pairs = [[xp.zeros(moved // 8, np.float32) for _ in range(2)] for _ in copies]
        return self.microseconds(self.in_turn([functools.partial(xp.copyto, *pair) for pair in pairs]))

    def row(self, problem):
        graph = graph_of(problem)
        expected = list(og.compile(graph, tuned=False).run(dict(zip(graph.inputs, problem.inputs))).values())
        read = [x for index, x in enumerate(problem.inputs) if index not in problem.unread]
        moved = sum(x.nbytes for x in (*read, *expected))
        copies = [
            list(map(self.device.upload, problem.inputs)) for _ in range(1 if self.tiny else CYCLED_BYTES // moved + 1)
        ]
        run, plain = (self.executable(graph, copies, expected, tuned) for tuned in (True, False))
        kernel = self.bound_kernel(problem.op, copies, expected)
        peer, copy = self.pytorch(problem, copies, expected), self.copy(moved, copies)
        times = "".join(f"{time:10.1f}" for time in (kernel, run, peer, plain, copy))
        return f"{problem.name:44}{times}{copy / kernel:14.0%}{peer / kernel:16.2f}"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", nargs="?", default="", help="run only the rows whose name holds this")
    parser.add_argument("--device", choices=["gpu", "gpu-emulated"], default="gpu")
    parser.add_argument("--no-torch", action="store_true", help="leave out PyTorch, and so the models")
    options = parser.parse_args(arguments)
    tiny, torch, started = options.device != "gpu", None, time.time()
    try:
        device = find_device(options.device)
    except og.OpGraphError as error:
        parser.exit(1, f"{error}\n")
    if not options.no_torch:
        try:
            import torch
        except ImportError:
            parser.exit(1, "PyTorch is not installed; install opgraph[bench], or pass --no-torch\n")
        if not tiny and not torch.cuda.is_available():
            parser.exit(1, "this PyTorch cannot use the GPU; install a CUDA build, or pass --no-torch\n")

    if tiny:
        print("An emulated GPU at tiny sizes: these times mean nothing")
    else:
        versions = device.versions() | {"PyTorch": torch and torch.__version__}
        print(*(f"{name}: {version}" for name, version in versions.items()), sep="\n", end="\n\n")
    columns = "".join(f"{name:>10}" for name in ("kernel", "exe.run", "PyTorch", "CuPy", "copy"))
    print(f"{'Microseconds a call':44}{columns}{'copy/kernel':>14}{'PyTorch/kernel':>16}")
    bench = Bench(device, torch, tiny)
    for problem in problems(tiny):
        if options.name in problem.name:
            print(bench.row(problem), flush=True)
    if torch:
        from gpu_models import WORKS, ModelBench

        if works := [work for work in WORKS if options.name in work.name]:
            ModelBench(bench, started).report(works)


if __name__ == "__main__":
    main()
