"""Time a model, and show where the time and the memory go."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opgraph.backends.device import HostArray
from opgraph.cli.outputs import check_suffix, protect
from opgraph.cli.run import add_run_arguments, feed_files, first_run
from opgraph.cli.text import print_sections
from opgraph.cli.timing import race
from opgraph.errors import OpGraphError
from opgraph.executor import usable_cores

_TOLERANCE = 1e-4  # the norm of the difference over the norm; halves get ten of their roundings


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument(
        "--vs", choices=["onnxruntime"], help="check the results against it, and time it too, on the CPU"
    )
    parser.add_argument("--trace", type=Path, metavar="OUT.json", help="write a trace that ui.perfetto.dev opens")


def run(arguments: argparse.Namespace) -> int:
    check_suffix(arguments.trace, "the trace", [".json"])
    protect(arguments.trace, {"an input's data": [path for _, path in feed_files(arguments)]})
    executable, feeds, results = first_run(arguments, output=arguments.trace)
    threads = arguments.threads or usable_cores()
    contenders: dict[str, Callable[[], Any]] = {"opgraph": lambda: executable.run(feeds)}
    if arguments.vs:
        contenders[arguments.vs], expected = _onnxruntime(arguments.model, threads, list(results), feeds)
        for (name, result), other in zip(results.items(), expected):
            _check(name, result, other)

    seconds, profile = race(contenders), executable.profile(feeds)
    if arguments.trace:  # before printing, which a closed pipe cuts short
        profile.save_trace(arguments.trace)
    rows = [(name, f"{median * 1e3:.3f} ms") for name, median in seconds.items()]
    if arguments.vs:
        rows.append(("speed", f"{seconds[arguments.vs] / seconds['opgraph']:.2f}x {arguments.vs}'s; the results agree"))
    inputs = [(name, f"{feed.dtype}{list(feed.shape)}") for name, feed in feeds.items()]
    print_sections({"Inputs": inputs, f"Median time of a run (threads: {threads})": rows})
    print(f"\nProfile: {profile}")
    return 0


def _onnxruntime(
    model: Path, threads: int, outputs: list[str], feeds: Mapping[str, HostArray]
) -> tuple[Callable[[], Any], list[HostArray]]:
    """A function that runs the model with all optimisations, and its results."""
    try:
        onnxruntime = importlib.import_module("onnxruntime")
    except ImportError:
        raise OpGraphError("--vs onnxruntime needs it installed: pip install onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    try:
        session = onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
        return lambda: session.run(outputs, feeds), session.run(outputs, feeds)
    except Exception as error:  # its errors share no other base
        raise OpGraphError(f"onnxruntime cannot run this model: {error}") from error


def _check(name: str, ours: HostArray, theirs: HostArray) -> None:
    """Integers, NaN and infinities must be the same, and the rest close."""
    if ours.shape != theirs.shape:
        why = f"its shape is {list(ours.shape)}, not {list(theirs.shape)}"
    else:
        inexact = np.isfinite(theirs) & (theirs.dtype.kind == "f")
        a, b = ours[inexact].astype(np.float64), theirs[inexact].astype(np.float64)
        error, norm = np.linalg.norm(a - b), np.linalg.norm(b)
        if not np.array_equal(ours[~inexact], theirs[~inexact], equal_nan=True):
            why = "its integers, NaN or infinities are not the same"
        elif not error <= norm * (_TOLERANCE if theirs.itemsize > 2 else 1e-2):
            why = f"the difference has norm {error:.3g}, and the output {norm:.3g}"
        else:
            return
    raise OpGraphError(f"nothing was timed, because the output {name!r} differs from onnxruntime's: {why}")
