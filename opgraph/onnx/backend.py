"""ONNX's standard backend interface."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from opgraph.backends.device import find_device
from opgraph.errors import DeviceError, FeedError, OpGraphError
from opgraph.executor import compile
from opgraph.onnx.files import Source, read_model
from opgraph.onnx.loading import import_model
from opgraph.onnx.naming import NEWEST_OPSET, plain_domain


def _device_name(device: str) -> str:
    """ONNX's names for devices, and opgraph's own."""
    return {"CPU": "cpu", "CPU:0": "cpu", "CUDA": "gpu", "CUDA:0": "gpu"}.get(device, device)


class Prepared(base.BackendRep):
    """A compiled model."""

    def __init__(self, source: Source, device: str, options: Mapping[str, Any]) -> None:
        model, path = read_model(source)
        graph = import_model(model, path).graph
        self._executable = compile(graph, device, **options)
        self._device = find_device(device)
        self._inputs = list(graph.inputs)
        self._required = [name for name in self._inputs if name not in graph.draft.defaults]
        self._outputs = [value.name for value in model.graph.output]
        self._tuple = base.namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """From a dict, a list or one array, to NumPy arrays that can be indexed by position or by name."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = self._inputs if len(arrays) == len(self._inputs) else self._required
            if len(arrays) != len(names):
                raise FeedError(f"the model takes the inputs {names}, but got {len(arrays)}")
            inputs = dict(zip(names, arrays))
        results = self._executable.run({name: _as_array(feed) for name, feed in inputs.items()})
        return self._tuple(*[self._device.download(results[name]) for name in self._outputs])


class Backend(base.Backend):
    """Runs models for programs written against `onnx.backend`. Devices are "CPU", "CUDA", or opgraph's names."""

    @classmethod
    def prepare(cls, model: Source, device: str = "CPU", **kwargs: Any) -> Prepared:
        """The options of `compile` go to it. ONNX's test runner passes other keywords."""
        names = kwargs.keys() & {"threads", "tuned", "fallback", "replay", "tf32", "kernels"}
        options = {name: kwargs[name] for name in names}
        return Prepared(model, _device_name(device), options)

    @classmethod
    def is_compatible(cls, model: Source, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except OpGraphError:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, at the opset `opset_version` or else the newest."""
        given = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs))
        feeds = {name: np.asarray(_as_array(feed)) for name, feed in given.items()}
        helper = onnx.helper
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for n, x in feeds.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        opsets = {plain_domain(node.domain): 1, "": kwargs.pop("opset_version", NEWEST_OPSET)}
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()])
        return cls.prepare(model, device, **kwargs).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            find_device(_device_name(device))
        except DeviceError:
            return False
        return True


def _as_array(feed: Any) -> Any:
    if isinstance(feed, onnx.TensorProto):
        return onnx.numpy_helper.to_array(feed)
    return np.asarray(feed) if isinstance(feed, np.generic) else feed
