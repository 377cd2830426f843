"""Chooses the registrations that go into a pickle with an operator."""

from __future__ import annotations

import contextlib
import pickle
import pickletools
import re
import string
import weakref
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

import attrs
import numpy as np

from opgraph import registry
from opgraph.errors import RegistryError
from opgraph.infer.attributes import frozen_array
from opgraph.infer.primitive import Primitive, defines, set_identity
from opgraph.pickling.parcels import Parcel, Parcels, Receipt, receive
from opgraph.registry import KernelRecord, OpRecord, Table

_compiled_with: ContextVar[Table] = ContextVar("the registry as the executable that is being pickled saw it")
# A pickler keeps alive all that it has written, so within one pickle each of these is made and written once.
_in_pickles: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


@attrs.frozen(eq=False)
class _Call:
    """Loads as `function(*arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def reduce_op(op: Primitive) -> tuple[Any, ...]:
    """Implements `Primitive.__reduce__`."""
    inferer = type(op)
    state = {name: value for name, value in vars(op).items() if name not in ("identity", "_receipt")}
    if _is_builtin(inferer):
        return _restore_op, (_once(_snapshot, inferer, ()), inferer, state)
    words = set(re.findall(r"[\w:.]+", " ".join(op.format_attributes())))
    named = tuple(name for name, record in _table().items() if not _is_builtin(record.inferer) and _names(words, name))
    state = {name: _portable(value, f"the attribute {name} of {op.op_name}") for name, value in state.items()}
    is_registered = inferer in registry.last_kernels
    return _restore_op, (_once(_snapshot, inferer, named), op.op_name if is_registered else inferer, state)


def as_of(table: Table, value: object) -> object:
    """Returns what pickles as the value does, but with the definitions in `table` in place of the registry's."""
    if table == registry.snapshot():
        return value
    token = _compiled_with.set(table)
    try:
        return _Call(pickle.loads, (pickle.dumps(value),))
    finally:
        _compiled_with.reset(token)


def roster_of(table: Table) -> frozenset[tuple[str, str, str]]:
    """Returns the operator, the name and the origin of each of the user's kernels."""
    return frozenset((op, kernel.name, kernel.origin) for op in table for kernel in table[op].users_kernels)


def table_of(roster: frozenset[tuple[str, str, str]]) -> Table:
    """Returns a snapshot of this process's registry, less the user's kernels that are not on the roster."""

    def is_stranger(op: str, kernel: KernelRecord) -> bool:
        return not kernel.is_builtin and (op, kernel.name, kernel.origin) not in roster

    table = registry.snapshot()
    return {**table, **{op: table[op].without(is_stranger) for op, *_ in roster_of(table) - roster}}


def _snapshot(inferer: type[Primitive], named: tuple[str, ...]) -> _Call:
    """Returns a call of `receive` with all the user's operators.

    This one is needed, and so is each whose name stands in a needed one's pickle: a fault in those is an error. The
    others go along if they can, in case a name is computed.
    """
    table = dict(_table())
    if not _is_builtin(inferer) and inferer in registry.last_kernels:  # it may have left the registry, or been replaced
        then = _compiled_with.get({}).get(inferer.op_name)
        table[inferer.op_name] = OpRecord(
            inferer.op_name, inferer, then.kernels if then else registry.last_kernels[inferer]
        )
    users = {op: record for op, record in table.items() if record.users_kernels or not _is_builtin(record.inferer)}
    # `a + b` names no operator, so an expansion or a gradient needs all the user's kernels for built-ins.
    for_built_ins = [op for op, record in users.items() if _is_builtin(record.inferer)]
    waiting = [inferer.op_name, *named, *(for_built_ins if _applies_operators(inferer) else ())]
    needed: dict[str, Parcels] = {}
    while waiting:
        if (op := waiting.pop()) in users:
            record = users.pop(op)
            own, kernels = needed[op] = _parcels(record)
            parcels = filter(None, [own, *(parcel for entries in kernels.values() for *_, parcel in entries)])
            words = {x for parcel in parcels for _, x, _ in pickletools.genops(parcel.payload) if isinstance(x, str)}
            waiting += [other for other in users if _names(words, other) or other.removeprefix(op) in words]
            waiting += for_built_ins if _applies_operators(record.inferer) else ()
    others: dict[str, Parcels] = {}
    for op, record in users.items():
        if needed and not _is_builtin(record.inferer):
            with contextlib.suppress(RegistryError):
                others[op] = _parcels(record)
    return _Call(receive, (needed, others))


def _parcels(record: OpRecord) -> Parcels:
    own = None if _is_builtin(record.inferer) else _once(Parcel.of, record.inferer, record.name)
    return own, {
        device: [(k.name, k.dtypes, _once(Parcel.of, k, record.name)) for k in kernels if not k.is_builtin]
        for device, kernels in record.kernels.items()
    }


def _portable(value: Any, what: str) -> object:
    """Returns an attribute in a form that plain pickle can send, also if it is a lambda or of a local class."""
    from opgraph.pickling.by_value import dumps

    is_ours = isinstance(value, Primitive) or type(value).__module__.partition(".")[0] in ("numpy", "opgraph")
    if is_ours or type(value) in (type(None), bool, int, float, str):
        return value
    if type(value) in (tuple, list):
        return type(value)(_portable(item, what) for item in value)
    return _Call(pickle.loads, (dumps(value, what),))


def _restore_op(receipt: Receipt, inferer: str | type[Primitive], state: dict[str, Any]) -> Primitive:
    op = object.__new__(receipt.inferers[inferer] if isinstance(inferer, str) else inferer)
    vars(op).update({name: frozen_array(x) if type(x) is np.ndarray else x for name, x in state.items()})
    set_identity(op)
    if receipt.inferers or receipt.kernels:
        vars(op)["_receipt"] = receipt
    return op


def _once(make: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `make(*arguments)`, the same object for as long as a pickler holds it."""
    key = make, id(_compiled_with.get(None)), *arguments
    return _in_pickles.get(key) or _in_pickles.setdefault(key, make(*arguments))


def _table() -> Table:
    return _compiled_with.get(None) or registry.snapshot()


def _names(words: set[str], op: str) -> bool:
    """Whether the words have the operator's name, or all of it but a number, as in `f"Level{n}"`."""
    return op in words or op.rstrip(string.digits) in words


def _applies_operators(inferer: type[Primitive]) -> bool:
    return defines(inferer, "expand") or (defines(inferer, "grad") and not _is_builtin(inferer))


def _is_builtin(inferer: type[Primitive]) -> bool:
    return inferer.__module__.startswith("opgraph.")
