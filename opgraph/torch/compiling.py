"""The backend that `torch.compile(model, backend="opgraph")` finds."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import GraphModule

from opgraph.backends.cpu.dlpack import from_dlpack
from opgraph.builder import Graph
from opgraph.errors import GradientError, GraphError, suggest
from opgraph.executor import Executable, compile
from opgraph.ops.building_blocks.pullback import inline
from opgraph.torch.captured import Captured
from opgraph.torch.encoder_layer import unfuse
from opgraph.torch.tensors import device_name, device_of, run

if TYPE_CHECKING:
    from opgraph.torch.exporting import Exported

_OPTIONS = ("freeze", "fallback", "kernels", "replay", "tf32", "threads", "tuned")
_MOST_EXPORTS = 8  # of one graph. Each takes seconds, so as with Dynamo's own limit, PyTorch runs any further cases
_MOST_FROZEN = 4  # Dynamo hands one graph the weights of every model of a class


def backend(module: GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None) -> Any:
    """Runs a graph that Dynamo captured with opgraph, for inference.

    With the option `freeze`, parameters and buffers are constants. The other options are those of `og.compile`.
    """
    settings = dict(options or {})
    for name in settings.keys() - set(_OPTIONS):
        raise GraphError(f"the opgraph backend has no option {name!r}{suggest(name, _OPTIONS)}")
    unfuse(module)
    captured = Captured(module)
    if not captured.tensors:  # it only makes constants, and has no tensor to say where opgraph should run
        return module.forward
    if captured.shares_memory:
        return _left_to_pytorch(module, "it returns a view of an input or of another result")
    freeze = settings.pop("freeze", False)
    weights = [position for position, i in enumerate(captured.tensors) if freeze and _is_weight(example_inputs[i])]
    return _Compiled(captured, weights, settings)


def _is_weight(x: torch.Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")  # which marks a buffer


def _left_to_pytorch(module: GraphModule, why: str) -> Any:
    warnings.warn(f"opgraph leaves a graph to PyTorch, because {why}", stacklevel=2)
    return module.forward


class _Compiled:
    """Exports the graph at its first call, and again for a call that no earlier export fits."""

    def __init__(self, captured: Captured, weights: Sequence[int], settings: Mapping[str, Any]) -> None:
        self._captured, self._weights, self._settings = captured, weights, settings
        self._versions: list[tuple[Hashable, _Version]] = []
        self._refusal = ""  # why no more is exported
        self._have_gradients = captured.have_gradients()

    def __call__(self, *arguments: Any) -> Any:
        captured = self._captured
        feeds, fixed = captured.feeds(arguments), captured.fixed(arguments)
        version = next((each for key, each in self._versions if key == fixed and each.fits(feeds)), None)
        version = version or self._export(arguments, feeds)
        if version is None:
            return _left_to_pytorch(captured.module, self._refusal)(*arguments)
        if any(self._have_gradients):
            return captured.results(_WithoutGradient.apply(version, self._have_gradients, *feeds))
        return captured.results(version(feeds))

    def _export(self, arguments: Sequence[Any], feeds: Sequence[torch.Tensor]) -> _Version | None:
        from opgraph.torch.exporting import export  # custom_op alone needs neither ONNX nor onnxscript

        if len(self._versions) >= _MOST_EXPORTS:
            self._refusal = f"its floats or sizes have needed {_MOST_EXPORTS} exports already"
        if self._refusal:
            return None
        exported = export(self._captured.on_feeds(arguments), feeds, self._captured.dynamic_axes())
        if exported is None:
            self._refusal = "it writes to an input or a buffer"
            return None
        settings = {"device": device_name(device_of(feeds)), "threads": torch.get_num_threads(), **self._settings}
        version = _Version(exported, self._weights, settings)
        self._versions.append((self._captured.fixed(arguments), version))
        return version


class _Version:
    """One export, compiled. The feeds at `weights` are constants, so it is compiled again when they change."""

    def __init__(self, exported: Exported, weights: Sequence[int], settings: Mapping[str, Any]) -> None:
        self.fits, self._graph, self._weights, self._settings = exported.fits, exported.graph, weights, settings
        self._fed = [position for position in range(len(self._graph.inputs)) if position not in weights]
        self._compiled: dict[Hashable, tuple[Executable, list[torch.Tensor]]] = {}

    def __call__(self, feeds: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        weights = [feeds[position] for position in self._weights]
        key = tuple([(x.data_ptr(), x.shape, x.stride(), x.is_inference() or x._version) for x in weights])
        if (found := self._compiled.get(key)) is None:
            if len(self._compiled) >= _MOST_FROZEN:
                self._compiled.clear()
            # The weights' memory is held, so that no other tensor can come to have its address.
            found = self._compiled[key] = compile(self._frozen(feeds), **self._settings), [x.detach() for x in weights]
        return run(found[0], [feeds[position] for position in self._fed])

    def _frozen(self, feeds: Sequence[torch.Tensor]) -> Graph:
        if not self._weights:
            return self._graph
        g = Graph()
        inputs = [
            g.constant(from_dlpack(feeds[position].detach().cpu()))
            if position in self._weights
            else g.input(name, x.dtype, x.type.shape)
            for position, (name, x) in enumerate(self._graph.inputs.items())
        ]
        g.output(**dict(zip(self._graph.outputs, inline(self._graph, g, *inputs))))
        return g


class _WithoutGradient(torch.autograd.Function):  # type: ignore[misc]
    """Makes a backward pass through the results an error, where it would otherwise miss this graph in silence."""

    @staticmethod
    def forward(ctx: Any, version: _Version, have_gradients: Sequence[bool], *feeds: torch.Tensor) -> Any:
        results = version(feeds)
        ctx.mark_non_differentiable(*(y for y, has in zip(results, have_gradients) if not has))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *dy: torch.Tensor) -> Any:
        raise GradientError(
            'torch.compile(backend="opgraph") is for inference, and has no backward pass; '
            "train with another backend, in which opgraph.torch.custom_op has one"
        )
