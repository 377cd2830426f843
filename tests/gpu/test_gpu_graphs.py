"""Whole graphs and direct calls on a GPU."""

import pathlib
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from foreign_tensor import Foreign

import opgraph as og
from opgraph import ops
from opgraph.errors import KernelError, NoKernelError
from opgraph.testing.comparing import difference
from opgraph.testing.emulator import count_transfers

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 5, 7)).astype("float32")


@pytest.fixture
def top_gap():
    """An operator with no kernel yet, and the function that makes one."""
    with og.registry.scope():

        @og.register_op("TopGap")
        class TopGap(og.Primitive):
            """Distance between the two largest entries along an axis."""

            axis: int = -1

            def infer_shape(self, ctx, x):
                axis = ctx.axis(self.axis, x)
                ctx.require(x.shape[axis] >= 2, "needs two entries along the axis")
                return x.shape[:axis] + x.shape[axis + 1 :]

            def infer_type(self, ctx, x):
                return x.dtype

        def kernel(xp, op, x):
            ordered = xp.moveaxis(xp.sort(x, axis=op.axis), op.axis, 0)
            return ordered[-1] - ordered[-2]

        yield kernel


def gap_graph():
    g = og.Graph()
    gap = g.apply("TopGap", ops.Softmax()(g.input("x", "float32", ("N", 5, "W"))), axis=1)
    g.output(y=ops.ArgMaxWithValue(axis=1)(gap)[1])
    return g


def network():
    """Conv, pooling, Gather and a computed Reshape."""
    g = og.Graph()
    x, picks = g.input("x", "float32", ("N", 3, "H", "W")), g.input("picks", "int64", ("K",))
    weights = g.constant(np.random.default_rng(1).standard_normal((4, 3, 3, 3)).astype("float32"))
    features = ops.Relu()(ops.Conv(pads=[1] * 4)(x, weights))
    pooled, argmax = ops.MaxPoolWithArgmaxV2(kernel_size=3, strides=2, pads=1)(features)
    routed = ops.MaxPoolGradWithArgmaxV2(kernel_size=3, strides=2, pads=1)(features, pooled, argmax)
    chosen = ops.Gather(axis=1)(ops.AvgPool(kernel_size=2, strides=2)(routed), picks)
    target = ops.Concat(axis=0)(
        ops.Gather()(ops.Shape()(chosen), g.constant(np.array([0]))), g.constant(np.array([-1]))
    )
    g.output(scores=ops.Softmax()(ops.Reshape()(chosen, target)), means=ops.GlobalAveragePool()(pooled))
    return g


def network_feeds(side=9, picks=(3, 0, -2)):
    image = np.random.default_rng(side).standard_normal((2, 3, side, side + 1)).astype("float32")
    return {"x": image, "picks": np.array(picks)}


def assert_like_the_cpu(results, graph, feeds):
    expected = og.compile(graph, tuned=False).run(feeds)
    assert list(results) == list(expected)
    for name, result in results.items():
        assert type(result) is np.ndarray and result.shape == expected[name].shape
        assert difference(result, expected[name]) is None


def test_a_users_array_kernel_runs_on_the_gpu(gpu, top_gap):
    og.register_kernel("TopGap", device=("cpu", "gpu"))(top_gap)
    exe = og.compile(gap_graph(), gpu.name)
    assert_like_the_cpu(exe.run({"x": X}), gap_graph(), {"x": X})
    assert "cpu" not in exe.explain() and exe.explain().count(f"cuda on {gpu.name}") == 2


def test_a_node_with_no_gpu_kernel_is_named(gpu, top_gap):
    og.register_kernel("TopGap", device="cpu")(top_gap)
    with pytest.raises(NoKernelError, match=r"TopGap has no gpu kernel.*fallback=True"):
        og.compile(gap_graph(), gpu.name)


@pytest.mark.parametrize("on_device", [False, True])
def test_fallback_shows_its_copies(gpu, top_gap, on_device):
    og.register_kernel("TopGap", device="cpu")(top_gap)
    exe = og.compile(gap_graph(), gpu.name, fallback=True)
    y = exe.run({"x": gpu.upload(X) if on_device else X})["y"]
    assert_like_the_cpu({"y": y.get() if on_device else y}, gap_graph(), {"x": X})
    _, down, node, up, _ = exe.explain().splitlines()
    assert down.endswith(f"from {gpu.name} to cpu") and up.endswith(f"from cpu to {gpu.name}")
    assert "TopGap" in node and node.endswith("on cpu")


@pytest.mark.parametrize("wrap", [lambda x: x, Foreign, lambda x: x.T.copy().T], ids=["cupy", "dlpack", "strided"])
def test_device_tensors_stay_there(gpu, wrap):
    feeds, exe = network_feeds(), og.compile(network(), gpu.name)
    x = gpu.upload(feeds["x"])
    results = exe.run({**feeds, "x": wrap(x)})
    exe.run({**feeds, "x": -x})  # must leave the earlier results alone
    assert all(isinstance(result, gpu.xp.ndarray) for result in results.values())
    assert_like_the_cpu({name: result.get() for name, result in results.items()}, network(), feeds)
    assert np.array_equal(x.get(), feeds["x"])


@pytest.mark.parametrize(("on_device", "uploads", "downloads"), [(False, 2, 2 + 1), (True, 0, 1)])
def test_a_warm_run_copies_only_feeds_outputs_and_one_flag(emulated, on_device, uploads, downloads):
    exe = og.compile(network(), emulated.name)
    feeds = {name: emulated.upload(feed) if on_device else feed for name, feed in network_feeds().items()}
    exe.run(feeds)
    with count_transfers() as transfers:
        exe.run(feeds)
    assert (transfers.uploads, transfers.downloads, transfers.synchronizations) == (uploads, downloads, 0)


def test_unique_reads_its_size_and_nothing_else(emulated):
    g = og.Graph()
    values, _ = ops.Unique()(g.input("x", "int64", ("N",)))
    g.output(y=values + values)
    exe, x = og.compile(g, emulated.name), emulated.upload(np.array([5, 1, 5, 2]))
    exe.run({"x": x})
    with count_transfers() as transfers:
        y = exe.run({"x": x})["y"]
    assert (transfers.uploads, transfers.downloads) == (0, 1) and y.tolist() == [10, 2, 4]
    assert [exe.run({"x": np.array(x, "int64")})["y"].tolist() for x in ([], [4], [3, 3])] == [[], [8], [6]]


def test_a_bad_index_is_reported_at_the_end_and_the_next_run_is_right(gpu):
    exe = og.compile(network(), gpu.name)
    with pytest.raises(KernelError, match=r"Gather.*must be in \[-4, 3\]"):
        exe.run(network_feeds(picks=(0, 4, 1)))
    assert_like_the_cpu(exe.run(network_feeds()), network(), network_feeds())


def test_threads_share_an_executable(gpu):
    exe = og.compile(network(), gpu.name)
    jobs = [network_feeds(4 + job % 3, picks=(1, 9 if job % 5 == 0 else 2)) for job in range(24)]
    with ThreadPoolExecutor(8) as pool:
        runs = [pool.submit(exe.run, feeds) for feeds in jobs]
    for job, (feeds, run) in enumerate(zip(jobs, runs)):
        if job % 5 == 0:
            assert isinstance(run.exception(), KernelError)
        else:
            assert_like_the_cpu(run.result(), network(), feeds)


def test_what_init_and_resize_put_on_the_card_is_on_the_stream_of_every_launch(gpu, top_gap):
    cuda, streams = gpu.xp.cuda, {}

    @og.register_kernel("TopGap", device="gpu")
    class Recording(og.KernelMod):
        def init(self, inputs, outputs):
            streams["init"] = cuda.get_current_stream()

        def resize(self, inputs, outputs):
            streams["resize"] = cuda.get_current_stream()

        def launch(self, inputs, workspace, outputs, stream):
            streams[f"launch {len(streams)}"] = cuda.get_current_stream()
            outputs[0].fill(0)
            if len(streams) == 3:  # while this run is under way, another thread takes the same plan
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(exe.run, {"x": X}).result()

    with cuda.Stream():
        exe = og.compile(gap_graph(), gpu.name)
    exe.run({"x": X})
    assert len(streams) == 4 and all(stream is streams["init"] for stream in streams.values())


@pytest.mark.parametrize("wrap", [lambda x: x, Foreign], ids=["cupy", "dlpack"])
def test_a_direct_call_on_device_arrays_runs_there(gpu, wrap):
    x = gpu.upload(X)
    index, value = ops.ArgMaxWithValue(axis=1)(wrap(x))
    assert np.array_equal(index.get(), X.argmax(1)) and np.array_equal(value.get(), X.max(1))
    assert np.array_equal(ops.Mul()(wrap(x), 2).get(), X * 2)
    assert np.array_equal(ops.Gather(axis=1)(wrap(x), np.array([4, 0])).get(), X[:, [4, 0]])
    with pytest.raises(KernelError, match=r"must be in \[-5, 4\]"):
        ops.Gather(axis=1)(wrap(x), [5])


def test_a_direct_call_ends_before_another_library_gets_its_tensor_back(emulated):
    x = Foreign(emulated.upload(X))
    with count_transfers() as transfers:
        ops.Softmax()(x)
    assert (transfers.downloads, transfers.synchronizations) == (0, 1)


def script(path):
    return runpy.run_path(str(pathlib.Path(__file__).parents[2] / path))


def test_the_demos_graph(gpu):
    graph, feeds = script("examples/demo.py")["build"](), {"image": RNG.random((1, 3, 37, 48), "float32")}
    exe = og.compile(graph, gpu.name)
    assert_like_the_cpu(exe.run(feeds), graph, feeds)
    assert exe.explain().count(f"cuda on {gpu.name}") == 6


@pytest.mark.slow
def test_the_benchmark_runs(emulated, capsys):
    benchmark = script("benchmarks/gpu.py")
    benchmark["main"](["--device", emulated.name, "--no-torch"])
    title, _, *rows = capsys.readouterr().out.splitlines()
    assert "emulated" in title and len(rows) == 18


@pytest.mark.slow
def test_the_benchmark_runs_whole_models(emulated, capsys, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[2] / "benchmarks")
    script("benchmarks/gpu.py")["main"](["--device", emulated.name, "float16"])
    _, times, launches = capsys.readouterr().out.split("\n\n")
    cells = {row[:48].strip(): row[48:].split() for row in times.splitlines()[1:]}
    assert [row.count("-") for row in cells.values()] == [0, 0, 0, 0, 4], times  # decoding has nothing to capture
    assert launches.count("Replayed") == 4


@pytest.mark.slow
def test_the_benchmarks_models_have_their_real_sizes():
    torch = pytest.importorskip("torch")
    zoo = script("benchmarks/gpu_zoo.py")
    with torch.device("meta"):
        counts = [sum(x.numel() for x in zoo[name]().parameters()) for name in ("MiniLM", "ResNet", "GPT2")]
    assert counts == [22_713_216 - 384 * 385, 25_557_032, 124_439_808]  # as published; MiniLM less its pooler
