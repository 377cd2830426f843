"""Compile all the kernels that a model can need into the cache, as when building a container image."""

from __future__ import annotations

import argparse
import tempfile

from opgraph.backends.cache import cache_folder
from opgraph.cli.model import add_model_arguments, open_model
from opgraph.errors import OpGraphError, printable
from opgraph.executor import compile

_SEVERAL_THREADS = 2  # its code includes all that one thread needs, and serves any number


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--device", default="cpu", help="cpu (the default), gpu or gpu-emulated")
    parser.add_argument("--fallback", action="store_true", help="let a GPU run use CPU kernels")


def run(arguments: argparse.Namespace) -> int:
    try:  # a run would go on without the cache, but filling it is this command's whole job
        cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder()).close()
    except OSError as error:
        raise OpGraphError(f"cannot write to the cache, {cache_folder()}: {error.strerror}") from error
    graph = open_model(arguments, ())[1].graph
    compile(graph, arguments.device, threads=_SEVERAL_THREADS, fallback=arguments.fallback).warm_up()
    print(printable(f"The kernels for {arguments.model} are in {cache_folder()}"))
    return 0
