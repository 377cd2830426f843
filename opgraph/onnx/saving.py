"""`save`: a graph as an ONNX file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto

from opgraph.builder import Graph
from opgraph.errors import GraphError, ModelError
from opgraph.onnx.checking import passes_inference, write_numbers_as_text
from opgraph.onnx.exporter import Export, Fallback, OpsetLacks
from opgraph.onnx.external import write_data_file
from opgraph.onnx.files import MAX_BYTES, check_model_suffix, write_model
from opgraph.onnx.naming import NEWEST_OPSET, OLDEST_OPSET
from opgraph.onnx.tensors import HostArray, as_stored

_PREFERRED = range(18, 29)  # onnxruntime 1.32 runs these; older ones would turn the axes of reductions into attributes
_SMALL = 4096  # bytes of a tensor that stays in the model even with external data, since it may decide shapes
_FRAMING = 32  # bytes that a tensor's data adds to the model, at most
_PAGE = 4096


def save(graph: Graph, path: str | os.PathLike[str], *, opset: int | None = None) -> None:
    """Write a graph as an ONNX model, from which `load` gives it back whole. The file is replaced atomically.

    The suffix chooses the form: .json, .textproto, or else binary.

    By default, the opset is the lowest from 18 on that holds every node. At a chosen one, nodes are converted
    where the meaning stays the same, and otherwise refused. Above 2 GB, the weights go in a second file beside it.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"save takes an og.Graph and then a path, not {graph!r:.80}")
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"save needs a path to write to, not {path!r:.80}")
    check_model_suffix(Path(path))
    if opset is not None and (not isinstance(opset, int | np.integer) or not OLDEST_OPSET <= opset <= NEWEST_OPSET):
        raise ModelError(f"opset must be an int from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset!r}")
    export = _at_default_opset(graph) if opset is None else Export(graph, int(opset), "inline")
    target, weights = Path(path), [(proto, as_stored(array)) for proto, array in export.weights]

    if export.model.ByteSize() + sum(array.nbytes + _FRAMING for _, array in weights) >= MAX_BYTES:
        _write_external(target, [(proto, array) for proto, array in weights if array.nbytes > _SMALL])
    for proto, array in weights:
        if not proto.external_data:
            proto.raw_data = array.tobytes()
    if not passes_inference(export.model):
        write_numbers_as_text(export.model)
    write_model(export.model, target)


def _at_default_opset(graph: Graph) -> Export:
    attempts: list[tuple[int, Fallback]] = [(opset, "refuse") for opset in _PREFERRED]
    attempts += [(opset, "call") for opset in (*_PREFERRED, NEWEST_OPSET)]
    # An operator that opgraph does not know may tie the model to the old opset that it came from.
    attempts += [(opset, "inline") for opset in (*reversed(range(OLDEST_OPSET, _PREFERRED.start)), *_PREFERRED)]
    for opset, fallback in attempts:
        with contextlib.suppress(OpsetLacks):
            return Export(graph, opset, fallback)
    return Export(graph, NEWEST_OPSET, "refuse")  # for its error


def _write_external(model: Path, weights: Sequence[tuple[TensorProto, HostArray]]) -> None:
    """Write these weights to a data file, and point their protos at it."""

    def chunks() -> Iterator[bytes | memoryview]:
        for _, array in weights:
            yield array.reshape(-1).view(np.uint8).data
            yield bytes(-array.nbytes % _PAGE)

    location, offset = write_data_file(model, chunks), 0
    for proto, array in weights:
        proto.data_location = TensorProto.EXTERNAL
        for key, value in {"location": location, "offset": offset, "length": array.nbytes}.items():
            proto.external_data.add(key=key, value=str(value))
        offset += array.nbytes + -array.nbytes % _PAGE
