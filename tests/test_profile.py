"""`Executable.profile` and `opgraph bench`."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import onnxruntime
import pytest

import opgraph as og
from opgraph import ops
from opgraph.cli import main

X = np.arange(1024, dtype="float64")


def graph():
    g = og.Graph()
    g.output(y=g.apply("Cos", g.apply("Sin", g.input("x", "float64", ("N",)), name="inner"), name="outer"))
    return g


@pytest.fixture
def model(tmp_path):
    og.save(graph(), tmp_path / "model.onnx")
    return str(tmp_path / "model.onnx")


def test_time_goes_to_the_node_that_took_it_and_memory_is_counted():
    @og.register_kernel("Sin", name="sleepy")
    def sleepy(xp, op, x):
        time.sleep(0.02)
        return xp.sin(x)

    profile = og.compile(graph()).profile({"x": X}, runs=3)
    inner, outer = profile.launches
    assert (inner.node, inner.op, inner.kernel, inner.shapes) == ("Sin 'inner'", "Sin", "sleepy", "[1024] -> [1024]")
    assert inner.seconds >= 0.02
    assert 0 < inner.start + inner.seconds <= outer.start < outer.start + outer.seconds < profile.seconds
    assert (profile.arena_bytes, profile.result_bytes, profile.peak_bytes) == (X.nbytes, X.nbytes, 2 * X.nbytes)
    assert "Sin: sleepy on cpu" in str(profile)


def test_it_follows_a_run_past_a_size_that_depends_on_data():
    g = og.Graph()
    g.output(y=ops.Neg()(ops.NonZero()(g.input("x", "float64", ("N",)))))
    assert [launch.op for launch in og.compile(g).profile({"x": X}).launches] == ["NonZero", "Neg"]


def test_each_gpu_launch_is_waited_for():
    from opgraph.testing.emulator import count_transfers

    executable = og.compile(graph(), "gpu-emulated")
    with count_transfers() as transfers:
        assert {launch.device for launch in executable.profile({"x": X}, runs=1).launches} == {"gpu-emulated"}
    assert transfers.downloads == 2 * 2  # in each of two runs: the one fused launch and the result


def test_bad_arguments_are_refused(tmp_path):
    executable = og.compile(graph())
    with pytest.raises(og.GraphError, match="runs must be"):
        executable.profile({"x": X}, runs=0)
    with pytest.raises(og.FeedError, match="missing"):
        executable.profile({})
    with pytest.raises(og.OpGraphError, match="cannot write"):
        executable.profile({"x": X}).save_trace(tmp_path)


def test_bench_compares_times_and_traces(model, tmp_path, capsys):
    trace = tmp_path / "trace.json"
    assert main(["bench", model, "--random", "--dim", "N=9", "--vs", "onnxruntime", "--trace", str(trace)]) == 0
    out = capsys.readouterr().out
    assert all(text in out for text in ("float64[9]", "the results agree", "Cos: array on cpu", "peak memory"))
    whole, *launches = json.loads(trace.read_text())["traceEvents"]
    assert [(event["ph"], event["name"]) for event in launches] == [("X", "Sin"), ("X", "Cos")]
    assert all(0 < event["ts"] + event["dur"] <= whole["dur"] for event in launches)


def test_bench_writes_its_trace_although_nobody_reads_its_text(model, tmp_path):
    trace, (reader, writer) = tmp_path / "trace.json", os.pipe()
    os.close(reader)
    command = [sys.executable, "-u", "-m", "opgraph", "bench", model, "--random", "--trace", trace]
    with open(writer, "w") as closed:
        subprocess.run(command, stdout=closed, check=True)
    assert json.loads(trace.read_text())["traceEvents"]


@pytest.mark.parametrize("spoil", [lambda y: y * 1.001, lambda y: y * np.nan, lambda y: y[1:]])
def test_bench_times_nothing_that_disagrees(spoil, model, capsys, monkeypatch):
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *arguments: list(map(spoil, run(*arguments))))
    assert main(["bench", model, "--random", "--vs", "onnxruntime"]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert "'y' differs from onnxruntime's" in err


def test_bench_says_when_onnxruntime_is_missing(model, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(["bench", model, "--random", "--vs", "onnxruntime"]) == 1
    assert "pip install onnxruntime" in capsys.readouterr().err
