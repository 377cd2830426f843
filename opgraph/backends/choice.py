"""Which kernel runs a node: candidates in priority order, each free to decline."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

import attrs

from opgraph import registry
from opgraph.backends.copying import OnHost
from opgraph.backends.device import Device, find_device
from opgraph.backends.formula import FORMULA
from opgraph.backends.function import FunctionKernel
from opgraph.backends.kernel import Chosen, Decline, KernelMod, Runnable, TensorInfo, WrongResult
from opgraph.dtypes import DType, name_of
from opgraph.errors import KernelError, NoKernelError, OpGraphError
from opgraph.infer.primitive import defines
from opgraph.ir import Node, Program, Tensor, TensorType
from opgraph.registry import KernelRecord


@attrs.frozen
class Settings:
    """The arguments of `compile`, and the registry as it was then: subgraphs and the like are compiled later."""

    device: str = "cpu"
    threads: int = 1
    tuned: bool = True
    fallback: bool = False
    kernels: Mapping[str, str] = attrs.Factory(dict)
    table: registry.Table = attrs.field(factory=dict, repr=False)
    among_many: bool = False  # see KernelMod
    replay: bool = True
    tf32: bool = False

    def lookup(self, op_name: str) -> registry.OpRecord:
        return self.table.get(op_name) or registry.lookup(op_name)


def kernels_for(op_name: str, kind: str, settings: Settings) -> Sequence[KernelRecord]:
    """The registered kernels that the settings allow, in the order that they are tried."""
    record = settings.lookup(op_name)
    kernels = record.kernels.get(kind, ())
    if op_name in settings.kernels:
        return [kernel for kernel in kernels if kernel.name == settings.kernels[op_name]]
    if settings.tuned:
        return kernels
    plain = [kernel for kernel in kernels if kernel.priority <= 0]
    return plain if plain or defines(record.inferer, "expand") else kernels


def failure(node: Node, kernel: str, error: Exception) -> OpGraphError:
    """What a kernel raised, as an error that names the node."""
    if isinstance(error, OpGraphError):
        return error if str(error).startswith(node.label) else type(error)(f"{node.label}: {error}")
    what = str(error) if isinstance(error, WrongResult) else f"raised {type(error).__name__}: {error}"
    return KernelError(f"{node.label}: the kernel {kernel!r} {what}" + (f"\n  at {node.origin}" * bool(node.origin)))


def _unless_declined(answer: Any) -> Any:
    """A Decline that is returned counts as raised: ignoring it would run a kernel that said no."""
    if isinstance(answer, Decline):
        raise answer
    return answer


def _resize(first: Chosen, inputs: Any, outputs: Sequence[TensorInfo]) -> tuple[KernelMod, Sequence[TensorType]]:
    """A resized copy of an initialised kernel, and its workspace."""
    kernel = object.__new__(type(first.kernel))  # a shallow copy, at a fifth of the cost of copy.copy
    kernel.__dict__ = first.kernel.__dict__.copy()
    if first.is_builtin or type(kernel) is FunctionKernel:
        return kernel, kernel.resize(inputs, outputs) or ()
    return kernel, _resize_users(kernel, first.kernel, inputs, outputs)


def _resize_users(kernel: KernelMod, original: KernelMod, inputs: Any, outputs: Any) -> Sequence[TensorType]:
    """A user's class may have slots. It may also keep or change what it gets and returns, so none of that is shared."""
    state = object.__getstate__(original)
    for name, value in state[1].items() if isinstance(state, tuple) else ():
        object.__setattr__(kernel, name, value)
    inputs, outputs = ([x and TensorInfo(x.dtype, x.shape, x.data) for x in infos] for infos in (inputs, outputs))
    workspace = _unless_declined(kernel.resize(inputs, outputs)) or ()
    if not isinstance(workspace, Collection) or not all(isinstance(t, TensorType) and t.is_static for t in workspace):
        raise WrongResult(f"must ask for workspace with a list of og.TensorType, not {workspace!r}")
    return tuple(workspace)


def _symbolic_info(tensor: Tensor | None) -> Any:
    return tensor and TensorInfo(tensor.type.dtype, cast(Any, tensor.type.shape), tensor.data)


class Candidates:
    """The kernels that may run one node. Each is initialised once, when it is first tried."""

    def __init__(self, node: Node, settings: Settings, compile: Callable[[Program], Runnable]) -> None:
        self._node, self._settings, self._compile = node, settings, compile
        self._initialised: dict[int, Chosen | str] = {}
        name, device = node.op.op_name, find_device(settings.device)
        self._device = device
        self._options = [(kernel, device) for kernel in kernels_for(name, device.kind, settings)]
        if defines(node.op, "expand") and settings.kernels.get(name, FORMULA.name) == FORMULA.name:
            self._options.append((FORMULA, device))
        if settings.fallback and device.kind != "cpu":
            self._options += [(kernel, find_device("cpu")) for kernel in kernels_for(name, "cpu", settings)]

    def first(self) -> Chosen:
        """The first kernel to take the node's dtypes, not yet resized. Its device is where the node is placed."""
        return self.resized(None, ())

    def resized(
        self,
        inputs: Sequence[TensorInfo | None] | None,
        outputs: Sequence[TensorInfo],
        after: tuple[Any, Decline] | None = None,
    ) -> Chosen:
        """The first kernel to take these shapes. `after` is a `Chosen` that declined at launch, and its reason."""
        refusals = (*after[0].refusals, f"{after[0].name} declined: {after[1]}") if after else ()
        for record, device in self._options[len(refusals) :]:
            try:
                first = self._initialised.get(len(refusals)) or self._initialise(len(refusals))
                if isinstance(first, str):
                    refusals += (first,)
                    continue
                kernel, workspace = (first.kernel, ()) if inputs is None else _resize(first, inputs, outputs)
            except Decline as reason:
                refusals += (f"{record.name} declined: {reason}",)
                continue
            except Exception as error:
                raise failure(self._node, record.name, error) from error
            if inputs is not None and device is not self._device and self.first().kernel.device is not device:
                kernel, workspace = OnHost(kernel, workspace, self._device), ()
            return Chosen(first.name, kernel, workspace, refusals, first.is_builtin, stands_in=after is not None)
        raise NoKernelError(self._describe_lack(refusals))

    def warm_up(self) -> None:
        """Have each kernel that takes the node's dtypes compile all that it can need."""
        node = self._node
        inputs, outputs = list(map(_symbolic_info, node.inputs)), list(map(_symbolic_info, node.outputs))
        for index, (record, device) in enumerate(self._options):
            try:
                first = self._initialised.get(index) or self._initialise(index)
                with contextlib.suppress(Decline), device.in_order():
                    if not isinstance(first, str):
                        first.kernel.warm_up(inputs, outputs)
            except Exception as error:
                raise failure(node, record.name, error) from error
            if record.is_builtin and record.priority <= 0 and not isinstance(first, str):
                return  # a built-in plain kernel takes every size

    def _initialise(self, index: int) -> Chosen | str:
        """Initialise a candidate, and remember it, or the line that says why it declined."""
        try:
            answer: Chosen | str = self._new_kernel(*self._options[index])
        except Decline as reason:
            answer = f"{self._options[index][0].name} declined: {str(reason) or 'no reason given'}"
        return self._initialised.setdefault(index, answer)

    def _new_kernel(self, record: KernelRecord, device: Device) -> Chosen:
        node = self._node
        given: list[DType | None] = [tensor and tensor.type.dtype for tensor in node.inputs]
        if not record.takes(given):
            raise Decline(f"it does not take ({', '.join(name_of(dtype) for dtype in given if dtype is not None)})")
        kernel: KernelMod = record.factory()
        kernel.op, kernel.device, kernel.compile = node.op, device, self._compile
        kernel.threads, kernel.forced = self._settings.threads, node.op.op_name in self._settings.kernels
        kernel.among_many, kernel.allows_tf32 = self._settings.among_many, self._settings.tf32
        inputs: list[Any] = [tensor and TensorInfo(tensor.type.dtype, data=tensor.data) for tensor in node.inputs]
        with device.in_order():
            _unless_declined(cast(Any, kernel).init(inputs, [TensorInfo(tensor.type.dtype) for tensor in node.outputs]))
        return Chosen(record.name, kernel, is_builtin=record.is_builtin)

    def _describe_lack(self, refusals: Sequence[str]) -> str:
        name, device = self._node.op.op_name, find_device(self._settings.device).kind
        if refusals:
            message = f"no {device} kernel takes it: {'; '.join(refusals)}"
        else:
            message = f"{name} has no {device} kernel; add one with @og.register_kernel({name!r}, device={device!r})"
        if device != "cpu" and not self._settings.fallback and kernels_for(name, "cpu", self._settings):
            message += ". Or compile with fallback=True to run it on the CPU"
        return f"{self._node.label}: {message}"
