"""The decorator that registers a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from opgraph import registry
from opgraph.backends.device import device_kinds
from opgraph.backends.function import function_factory
from opgraph.backends.kernel import KernelMod
from opgraph.dtypes import DTypeLike, as_dtype
from opgraph.errors import RegistryError, suggest

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])

TUNED = 10  # the priority of the built-in Numba and CUDA kernels


def register_kernel(
    op: str | Sequence[str],
    *,
    device: str | Sequence[str] = "cpu",
    dtypes: DTypeLike | Sequence[DTypeLike | Sequence[DTypeLike]] | None = None,
    priority: int = 0,
    name: str | None = None,
) -> Callable[[_Kernel], _Kernel]:
    """Register a function `(xp, op, *inputs)`, or a `KernelMod` subclass, for one operator or several.

    `dtypes` lists what it takes: each entry is the first input's dtype, or a tuple with one for each input.
    Higher priorities are tried first, and the newest among equals. A priority above 0 marks a kernel as
    tuned, which `compile(tuned=False)` leaves out. The built-in array kernels have 0, and the tuned ones 10.
    """
    if not isinstance(op, str | list | tuple):
        raise RegistryError('register_kernel takes the name of the operator: @register_kernel("MyOp")')
    if not isinstance(priority, int):
        raise RegistryError(f"a kernel's priority must be an int, not {priority!r}")
    records = [registry.lookup(op_name) for op_name in _several(op)]
    for kind in _several(device):
        if kind not in (kinds := device_kinds()):
            listed = " or ".join(map(repr, kinds))
            raise RegistryError(f"a kernel's device is {listed}, not {kind!r}{suggest(kind, kinds)}")
    signatures: registry.Signatures = None
    if dtypes is not None:
        signatures = tuple(tuple(map(as_dtype, _several(entry))) for entry in _several(dtypes))

    def register(kernel: _Kernel) -> _Kernel:
        if not callable(kernel) or (isinstance(kernel, type) and not issubclass(kernel, KernelMod)):
            raise RegistryError(f"a kernel is a function or a subclass of og.KernelMod, not {kernel!r}")
        label = name or getattr(kernel, "__name__", type(kernel).__name__)
        origin = registry.origin_of(kernel)
        for record in records:
            factory = kernel if isinstance(kernel, type) else function_factory(kernel, record.inferer.signature)
            entry = registry.KernelRecord(label, factory, signatures, priority, origin, kernel.__module__)
            for kind in _several(device):
                registry.add_kernel(record.name, kind, entry)
        return kernel

    return register


def _several(one_or_more: Any) -> Sequence[Any]:
    return one_or_more if isinstance(one_or_more, list | tuple) else [one_or_more]
