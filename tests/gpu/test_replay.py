"""Shapes that repeat are replayed as CUDA graphs."""

import gc
import itertools
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from foreign_tensor import Foreign

import opgraph as og
from opgraph import ops
from opgraph.backends.gpu.trials import forget_trials
from opgraph.errors import KernelError
from opgraph.executor import replay
from opgraph.testing.emulator import count_transfers, streams
from opgraph.testing.emulator.addresses import RecordedView

WARM = 5  # runs, after which any shape is replayed


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    yield
    forget_trials()


def rows(seed, count=3):
    return np.random.default_rng(seed).standard_normal((count, 4)).astype("float32")


def chain(middle=lambda x: x):
    """Array kernels, which allocate temporaries, on both sides of `middle`. A feed and a result are views."""
    g = og.Graph()
    x = g.input("x", "float32", ("N", 4))
    sums = middle(np.cumsum(np.cumsum(x.reshape(-1, 2, 2), axis=0), axis=1))
    g.output(y=np.cumsum(np.cumsum(sums, axis=2), axis=0).reshape(-1, 4))
    return g


def chained(x, middle=lambda x: x):
    return middle(x.reshape(-1, 2, 2).cumsum(0).cumsum(1)).cumsum(2).cumsum(0).reshape(-1, 4)


def assert_close(result, expected):
    np.testing.assert_allclose(result if isinstance(result, np.ndarray) else result.get(), expected, 1e-5, 1e-5)


def warmed(graph, device, feeds, **options):
    exe = og.compile(graph, device.name, **options)
    for _ in range(WARM):
        exe.run(feeds)
    return exe


def users_op(kernel, device="gpu"):
    @og.register_op("Mine")
    class Mine(og.Primitive):
        def infer_shape(self, ctx, x):
            return x.shape

        def infer_type(self, ctx, x):
            return x.dtype

    og.register_kernel("Mine", device=device)(kernel)
    return Mine()


@pytest.mark.parametrize("on_device", [False, True])
def test_feeds_stay_unwritten_and_results_are_the_callers_own(gpu, on_device):
    exe, given = og.compile(chain(), gpu.name), [rows(seed) for seed in range(WARM + 2)]
    feeds = [gpu.upload(x) if on_device else x.copy() for x in given]
    results = [exe.run({"x": x})["y"] for x in feeds]
    assert "Replayed: 4 of 4 steps in 1 CUDA graph" in exe.explain()
    for x, feed, result in zip(given, feeds, results):
        assert_close(result, chained(x))
        assert_close(feed, x)


def test_a_feed_is_read_in_place_until_it_moves(gpu):
    first, second = gpu.upload(rows(0)), gpu.upload(rows(1))
    exe = warmed(chain(), gpu, {"x": first})
    first *= 2
    assert_close(exe.run({"x": Foreign(first)})["y"], chained(2 * rows(0)))
    assert exe.explain().endswith("with 1 copy of feeds and results")
    for feed in (second, first, second):
        assert_close(exe.run({"x": feed})["y"], chained(feed.get()))
        assert exe.explain().endswith("with 2 copies of feeds and results")


def test_a_host_feed_is_never_taken_to_be_steady(gpu, monkeypatch):
    uploaded = gpu.upload(rows(0))
    monkeypatch.setattr(gpu, "_adopt_from_host", lambda feed: uploaded)  # as a pool may give one block again and again
    assert warmed(chain(), gpu, {"x": rows(0)}).explain().endswith("with 2 copies of feeds and results")


def test_a_recording_keeps_no_feed_alive(gpu):
    x = gpu.upload(rows(0))
    exe, reference = warmed(chain(), gpu, {"x": x}), weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None
    assert_close(exe.run({"x": rows(1)})["y"], chained(rows(1)))


def gathering():
    g = og.Graph()
    x, picks = g.input("x", "float32", ("N", 4)), g.input("picks", "int64", (2,))
    chosen = ops.Gather()(np.cumsum(x, axis=0), picks)
    g.output(a=np.cumsum(chosen, axis=1), b=ops.ArgMaxWithValue(axis=1)(chosen)[1])
    return g


def pinned(device, array):
    memory = np.frombuffer(device.xp.cuda.alloc_pinned_memory(array.nbytes), array.dtype, array.size)
    memory[...] = array.ravel()
    return memory.reshape(array.shape)


@pytest.mark.parametrize("place", [lambda _, x: x, pinned, lambda device, x: Foreign(device.upload(x))])
def test_a_warm_run_is_one_graph_and_one_wait(emulated, place):
    feeds = {"x": place(emulated, rows(0)), "picks": place(emulated, np.array([2, 0]))}
    exe = warmed(gathering(), emulated, feeds)
    with count_transfers() as transfers:
        a, b = exe.run(feeds).values()
    assert (transfers.replays, transfers.launches, transfers.waits) == (1, 0, 1) and not emulated.queue.unread
    assert_close(a, rows(0).cumsum(0)[[2, 0]].cumsum(1))
    assert_close(b, rows(0).cumsum(0)[[2, 0]].max(1))
    assert not any(streams.is_memory_pinned(y.ctypes.data) for y in (a, b) if isinstance(y, np.ndarray))


@pytest.mark.parametrize("options", [{"replay": False}, {"tuned": False}])
def test_replay_can_be_turned_off(gpu, options):
    assert "eplayed" not in warmed(chain(), gpu, {"x": rows(0)}, **options).explain()


def test_a_flag_fails_the_run_that_raises_it_and_no_other(gpu):
    exe = og.compile(gathering(), gpu.name)
    for is_bad in [False, False, True, False, True, True, False]:  # the third run records
        feeds = {"x": rows(0), "picks": np.array([3 if is_bad else 1, 0])}
        if is_bad:
            with pytest.raises(KernelError, match=r"Gather.*must be in \[-3, 2\]"):
                exe.run(feeds)
        else:
            assert_close(exe.run(feeds)["b"], rows(0).cumsum(0)[[1, 0]].max(1))
    assert "in 1 CUDA graph" in exe.explain()


def test_a_users_kernel_is_recorded_too(gpu):
    exe = warmed(chain(users_op(lambda xp, op, x: xp.sin(x) + 1)), gpu, {"x": rows(0)})
    assert_close(exe.run({"x": rows(1)})["y"], chained(rows(1), lambda x: np.sin(x) + 1))
    assert "5 of 5 steps in 1 CUDA graph" in exe.explain()


def waiting(xp, op, x):
    xp.cuda.get_current_stream().synchronize()
    return x - x.max()


@pytest.mark.parametrize(
    ("kernel", "device", "reason"),
    [
        (lambda xp, op, x: x - float(x.max()), "gpu", "it cannot be captured"),
        (waiting, "gpu", "it cannot be captured"),
        (lambda xp, op, x: x - ops.ReduceMax()(x), "gpu", "cannot be run under stream capture"),
        (lambda xp, op, x: x - x.max(), "cpu", "it works on values that are on the host"),
    ],
)
def test_a_step_that_cannot_be_captured_runs_between_two_graphs(gpu, kernel, device, reason):
    exe = warmed(chain(users_op(kernel, device)), gpu, {"x": rows(0)}, fallback=True)
    assert_close(exe.run({"x": rows(1)})["y"], chained(rows(1), lambda x: x - x.max()))
    assert "in 2 CUDA graphs" in exe.explain()
    assert reason in exe.explain().partition("Mine")[2].partition("not recorded: ")[2].splitlines()[0]


def test_a_users_kernel_with_state_is_left_out(gpu):
    calls = itertools.count()
    exe = warmed(chain(users_op(lambda xp, op, x: x + next(calls))), gpu, {"x": rows(0)})
    offset = next(calls) + 1
    assert_close(exe.run({"x": rows(0)})["y"], chained(rows(0), lambda x: x + offset))
    assert "not recorded: in a replay" in exe.explain() and "in 2 CUDA graphs" in exe.explain()


def test_a_random_operator_draws_anew_in_each_run(gpu):
    exe = warmed(chain(ops.RandomUniformLike()), gpu, {"x": rows(0)})
    assert len({exe.run({"x": rows(0)})["y"].tobytes() for _ in range(3)}) == 3
    assert "not recorded: its operator may give other results" in exe.explain() and "Replayed" in exe.explain()


def test_segments_around_a_size_that_depends_on_data(gpu):
    g = og.Graph()
    x = g.input("x", "int64", (4,))
    values, _ = ops.Unique()(np.cumsum(np.cumsum(x)))
    g.output(y=np.cumsum(np.cumsum(values)))
    exe = og.compile(g, gpu.name)
    for scale in range(1, WARM + 2):
        assert exe.run({"x": scale * np.array([1, -1, 0, 2])})["y"].tolist() == [scale, 5 * scale]
        assert exe.run({"x": scale * np.array([1, 0, 0, 0])})["y"].tolist() == [scale * n for n in (1, 4, 10, 20)]
    assert exe.explain().count("Replayed") == 2


def test_shapes_take_turns_while_the_arena_grows_and_threads_share_the_executable(gpu):
    exe = og.compile(chain(), gpu.name)
    jobs = [rows(seed, count) for large in (50, 400) for seed in range(3 * WARM) for count in (3, large)]
    with ThreadPoolExecutor(3) as pool:
        for x, results in zip(jobs, pool.map(lambda x: exe.run({"x": x}), jobs)):
            np.testing.assert_allclose(results["y"], chained(x), 1e-4, 1e-2)


def test_recordings_are_bounded_in_number_and_in_memory(emulated, monkeypatch):
    graphs, end_capture = weakref.WeakSet(), streams.Stream.end_capture
    monkeypatch.setattr(streams.Stream, "end_capture", lambda self: graphs.add(graph := end_capture(self)) or graph)
    exe = og.compile(chain(), emulated.name)
    for count in np.repeat(range(40, 0, -1), 4):
        exe.run({"x": rows(0, count)})
    assert len(graphs) == 32
    monkeypatch.setattr(replay, "_MOST_BYTES", 1000)
    exe = warmed(chain(), emulated, {"x": rows(0, 40)})
    assert_close(exe.run({"x": rows(1, 40)})["y"], chained(rows(1, 40)))
    assert "Not replayed: it needs" in exe.explain()


def stale_address(monkeypatch):
    """Each replay writes to where an array used to be."""
    elsewhere, open = {}, RecordedView.open
    monkeypatch.setattr(RecordedView, "open", lambda self: elsewhere.setdefault(self, open(self).copy()))


def freed_temporaries(monkeypatch):
    monkeypatch.setattr(streams, "allocate", lambda memory: None)


def broken_driver(monkeypatch):
    monkeypatch.setattr(streams.Graph, "launch", lambda self: 1 / 0)


@pytest.mark.parametrize(
    ("plant", "symptom"), [(stale_address, "differ"), (freed_temporaries, "freed"), (broken_driver, "ZeroDivision")]
)
def test_a_faulty_replay_is_caught_with_one_warning(emulated, monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.warns(RuntimeWarning, match=f"CUDA graph replay failed.*{symptom}") as caught:
        for exe in (og.compile(chain(), emulated.name) for _ in range(2)):
            for seed in range(WARM):
                assert_close(exe.run({"x": rows(seed)})["y"], chained(rows(seed)))
            assert "Not replayed: CUDA graph replay failed" in exe.explain()
    assert len(caught) == 1


def test_pytorchs_stream_waits_and_the_host_does_not(emulated, monkeypatch):
    class Tensor(Foreign):
        is_cuda, device = True, "cuda:0"

    waited_for = []
    cuda = SimpleNamespace(
        current_stream=lambda device: SimpleNamespace(wait_stream=waited_for.append),
        ExternalStream=lambda handle, device: handle,
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, cuda=cuda))
    exe, x = og.compile(chain(), emulated.name), Tensor(emulated.upload(rows(0)))
    with count_transfers() as transfers:
        exe.run({"x": x})
    assert transfers.waits == 0 and waited_for == [emulated.queue.ptr]


def test_a_jax_array_is_held_until_the_card_has_read_it(emulated):
    exe, x = og.compile(chain(), emulated.name), emulated.upload(rows(0))
    memory = weakref.ref(x._memory)
    with count_transfers() as transfers:
        exe.run({"x": type("ArrayImpl", (Foreign,), {"__module__": "jaxlib._jax"})(x)})
    del x
    assert transfers.waits == 0 and memory() is not None
    exe.run({"x": rows(1)})
    assert memory() is None
