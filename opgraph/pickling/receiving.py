"""Registers the definitions that a pickle brings, unless that would change what other code runs."""

from __future__ import annotations

import gc
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from opgraph import registry
from opgraph.errors import RegistryError
from opgraph.infer.attributes import frozen_array
from opgraph.infer.primitive import Primitive, register_op, set_identity
from opgraph.pickling.parcels import Definition, Parcel, arrived, origin_of
from opgraph.registry import KernelRecord, Signatures


@attrs.frozen
class Consignment:
    """What the user has defined of one operator."""

    op: str
    inferer: Parcel | None  # None for a built-in
    kernels: Mapping[str, Sequence[tuple[str, Signatures, Parcel]]]  # per device and in order: name, dtypes, parcel


@attrs.define(eq=False)
class Receipt:
    """Each loaded operator holds one. While it lives, no pickle replaces the definitions that it lists."""

    inferers: dict[str, type[Primitive]] = attrs.Factory(dict)
    definitions: set[Definition] = attrs.Factory(set)


_receipts: weakref.WeakSet[Receipt] = weakref.WeakSet()
_lock = threading.RLock()


def receive(consignments: Sequence[Consignment]) -> Receipt | None:
    if not consignments:
        return None
    receipt = Receipt()
    with _lock:
        for consignment in consignments:  # all classes first: a module of kernels may serve several
            if consignment.inferer:
                receipt.inferers[consignment.op] = _receive_inferer(consignment.op, consignment.inferer)
        for consignment in consignments:
            receipt.definitions.update(_receive_kernels(consignment))
        receipt.definitions.update(receipt.inferers.values())
        _receipts.add(receipt)
    return receipt


def restore_op(receipt: Receipt | None, inferer: str | type[Primitive], state: dict[str, Any]) -> Primitive:
    if isinstance(inferer, str):
        assert receipt
        inferer = receipt.inferers[inferer]
    op = object.__new__(inferer)
    vars(op).update({name: frozen_array(x) if type(x) is np.ndarray else x for name, x in state.items()})
    set_identity(op)
    if receipt:
        vars(op)["_receipt"] = receipt
    return op


def _receive_inferer(op: str, parcel: Parcel) -> type[Primitive]:
    old = registry.find(op)
    if old and parcel.holds(old.inferer):
        return old.inferer
    if old:
        _check_replaceable(old.inferer, parcel)
    inferer: type[Primitive] = parcel.open()
    now = registry.find(op)
    if now and now is not old and parcel.holds(now.inferer):  # opening it imported the module that registers it
        return now.inferer
    if old:
        registry.drop(lambda name, definition: name == op)
    arrived[inferer] = parcel
    return register_op(op)(inferer)


def _receive_kernels(consignment: Consignment) -> list[KernelRecord]:
    op = consignment.op
    opened: dict[Parcel, KernelRecord] = {}  # one may serve both devices

    def present(device: str) -> Sequence[KernelRecord]:
        return registry.lookup(op).kernels.get(device, ())

    def settle(device: str, name: str, dtypes: Signatures, parcel: Parcel) -> KernelRecord:
        for kernel in present(device):
            if kernel.gives_way_to(name, dtypes):
                if parcel.holds(kernel):
                    return kernel
                _check_replaceable(kernel, parcel)
        if parcel not in opened:
            opened[parcel] = parcel.open()
            arrived[opened[parcel]] = parcel
            return settle(device, name, dtypes, parcel)  # opening it may have imported a module that registers it
        return opened[parcel]

    wanted = {device: [settle(device, *entry) for entry in entries] for device, entries in consignment.kernels.items()}
    for device, kernels in wanted.items():
        if [kernel for kernel in present(device) if not kernel.is_builtin] != kernels:
            for kernel in reversed(kernels):  # the newest of equals comes first
                registry.add_kernel(op, device, kernel)
    kept = [kernel for kernels in wanted.values() for kernel in kernels]
    earlier = {k for listed in registry.lookup(op).kernels.values() for k in listed if k in arrived and k not in kept}
    if unused := {kernel for kernel in earlier if not _is_in_use(kernel)}:  # one of them could outrank the new
        registry.drop(lambda name, definition: name == op and definition in unused)
    return kept


def _check_replaceable(old: Definition, new: Parcel) -> None:
    """What a pickle brought gives way to another version of itself, as when a notebook's cell has been edited."""
    origin = origin_of(old)
    # A spawned child runs the top of its parent's script again, which makes only a copy of what the parent has.
    is_copy = old in arrived or (origin.startswith("__main__.") and sys.modules["__main__"].__name__ == "__mp_main__")
    if origin != new.origin:
        why = f"this process has another of that name, from {origin}. Rename one"
    elif not is_copy:
        why = "this process has defined it differently, in its code or in the values that the code refers to"
    elif _is_in_use(old):
        why = "another version is in use here. Release the graphs and executables loaded with it, or restart"
    else:
        return
    raise RegistryError(f"cannot load {new.what}, from {new.origin}: {why}")


def _is_in_use(definition: Definition) -> bool:
    def is_listed() -> bool:
        return any(definition in receipt.definitions for receipt in _receipts)

    if is_listed():
        gc.collect()  # graphs and executables lie in cycles
    return is_listed()
