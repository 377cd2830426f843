"""Run a model on arrays from files, or on random ones."""

from __future__ import annotations

import argparse
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from opgraph import dtypes
from opgraph.backends.device import Array, HostArray, find_device
from opgraph.builder.draft import Draft
from opgraph.cli.arrays import SUFFIXES, key_of, read_arrays, write_arrays
from opgraph.cli.model import add_model_arguments, add_repeated, open_model, split_assignments
from opgraph.cli.outputs import check_suffix, protect_model
from opgraph.cli.sampling import is_bad_data, random_feed, sizes_of, sizes_to_try
from opgraph.cli.text import format_sizes, print_sections
from opgraph.errors import FeedError, KernelError
from opgraph.executor import Executable, compile

_SIZES_NEAR = 2
_VALUES_SHOWN = 6


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_repeated(parser, "--fetch", metavar="NAME", help="return this tensor, whichever it is, in place of the outputs")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.npz", help="write the results; .npy takes one")


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_repeated(
        parser,
        "-i",
        "--input",
        metavar="[NAME=]FILE",
        help="feed x=x.npy, or the arrays of a .npz by their names; NAME=TYPE replaces an input's type",
    )
    parser.add_argument("--random", action="store_true", help="make up the inputs that no file gives")
    parser.add_argument("--seed", type=int, default=0, help="of --random (default: 0)")
    parser.add_argument("--device", default="cpu", help="cpu (the default), gpu or gpu-emulated")
    parser.add_argument("--fallback", action="store_true", help="let a GPU run use CPU kernels")
    parser.add_argument("--threads", type=int, help="default: all the cores that the process may use")


def first_run(
    arguments: argparse.Namespace, fetch: list[str] | None = None, output: Path | None = None
) -> tuple[Executable, dict[str, HostArray], dict[str, HostArray]]:
    """Return the executable and the feeds that `add_run_arguments` describe, and the results on the host.

    `output` is a file that the caller will write, and that must not be the model's.
    """
    model, imported = open_model(arguments, filter(_is_type, _input_flags(arguments)))
    protect_model(output, arguments, model)
    del model  # it holds a second copy of the weights
    graph = imported.graph
    feeds = _read_feeds(graph.draft, feed_files(arguments))
    missing = [name for name in _needed(graph.draft) if name not in feeds]
    if missing and not feeds and not arguments.random and not fetch:
        raise FeedError(f"the model needs {', '.join(map(repr, missing))}; give --input NAME=FILE.npy, or --random")

    executable = compile(graph, arguments.device, threads=arguments.threads, fallback=arguments.fallback, outputs=fetch)
    if missing and arguments.random:
        feeds, answers = _run_at_random(executable, graph.draft, feeds, arguments.seed)
    else:
        answers = executable.run(feeds)
    device = find_device(arguments.device)
    return executable, feeds, {name: device.download(device.adopt(result)) for name, result in answers.items()}


def run(arguments: argparse.Namespace) -> int:
    check_suffix(arguments.output, "the results", SUFFIXES)
    _, feeds, results = first_run(arguments, arguments.fetch or None, arguments.output)
    if arguments.output:
        write_arrays(arguments.output, results)
    print_sections({"Inputs": map(_row, feeds.items()), "Outputs": map(_row, results.items())})
    return 0


def feed_files(arguments: argparse.Namespace) -> list[tuple[str, str]]:
    """Return the name, which may be empty, and the path of each `--input` that gives a file."""
    files = []
    for text in itertools.filterfalse(_is_type, _input_flags(arguments)):
        name, path = ("", text) if "=" not in text or _is_file(text) else text.split("=", 1)
        files.append((name.strip(), os.path.expanduser(path.strip() if name else path)))
    return files


def _input_flags(arguments: argparse.Namespace) -> Iterator[str]:
    """Yield each `--input`, with a list of several split up."""
    for text in arguments.input:
        yield from [text] if _is_file(text) or _is_file(text.partition("=")[2]) else split_assignments(text)


def _is_file(text: str) -> bool:
    return text.endswith(SUFFIXES) and os.path.exists(text)


def _is_type(text: str) -> bool:
    return "=" in text and text.rstrip().endswith("]")


def _needed(draft: Draft) -> list[str]:
    return [tensor.name for tensor in draft.inputs if tensor.name not in draft.defaults]


def _read_feeds(draft: Draft, files: Iterable[tuple[str, str]]) -> dict[str, HostArray]:
    feeds: dict[str, HostArray] = {}
    inputs = {key_of(tensor.name): tensor.name for tensor in draft.inputs}
    for name, path in files:
        for key, array in _named(read_arrays(path), name, path, _needed(draft)).items():
            if feeds.setdefault(inputs.get(key, key), array) is not array:
                raise FeedError(f"the input {key!r} is given twice")
    for tensor in draft.inputs:  # NumPy's files cannot hold bfloat16
        if tensor.type.dtype == dtypes.BFLOAT16 and tensor.name in feeds and feeds[tensor.name].dtype == np.float32:
            feeds[tensor.name] = feeds[tensor.name].astype(dtypes.BFLOAT16)
    return feeds


def _named(found: HostArray | dict[str, HostArray], name: str, path: str, needed: list[str]) -> dict[str, HostArray]:
    if not isinstance(found, dict):
        if not name and len(needed) != 1:
            raise FeedError(f"say which input {path!r} is, as in --input NAME={path}; the model needs {needed}")
        return {name or needed[0]: found}
    if name and name not in found and len(found) != 1:
        raise FeedError(f"{path!r} has no array {name!r}; it has {list(found)}")
    return {name: found[name] if name in found else next(iter(found.values()))} if name else found


def _run_at_random(
    executable: Executable, draft: Draft, given: dict[str, HostArray], seed: int
) -> tuple[dict[str, HostArray], dict[str, Array]]:
    """Make up the inputs that have neither a feed nor a default, at sizes that agree with those that have."""
    if seed < 0:
        raise FeedError(f"--seed must be at least 0, not {seed}")
    arrays, rng = {**draft.defaults, **given}, np.random.default_rng(seed)
    missing = [tensor for tensor in draft.inputs if tensor.name not in arrays]
    refusals = []
    for sizes in sizes_to_try(draft, _SIZES_NEAR, sizes_of(draft, arrays)):
        feeds = given | {tensor.name: random_feed(tensor, sizes, rng) for tensor in missing}
        try:
            return feeds, executable.run(feeds)
        except KernelError as error:
            if not is_bad_data(error):
                raise
            refusals.append(f"{error} (on random inputs, at {format_sizes(sizes)}; try --dim, or a file)")
    raise KernelError(refusals[0])


def _row(item: tuple[str, HostArray]) -> tuple[str, ...]:
    name, array = item
    first = array.flat[:_VALUES_SHOWN].tolist()
    shown = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in first]
    return name, f"{array.dtype}{list(array.shape)}", " ".join(shown) + " ..." * (array.size > _VALUES_SHOWN)
