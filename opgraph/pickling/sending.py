"""Which definitions go with an operator."""

from __future__ import annotations

import functools
import pickle
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import attrs

from opgraph import registry
from opgraph.infer.primitive import Primitive, defines, resolve_annotations
from opgraph.pickling.by_value import dumps
from opgraph.pickling.contents import attributes, needs_cloudpickle, words_in
from opgraph.pickling.parcels import Definition, Parcel, origin_of
from opgraph.pickling.receiving import Consignment, receive, restore_op
from opgraph.registry import OpRecord, Table

_Recipe: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...]]


@attrs.frozen(eq=False)
class _Deferred:
    """Pickles as its recipe says. A pickler asks only once, however many nodes refer to it."""

    recipe: Callable[[], _Recipe]

    def __reduce__(self) -> _Recipe:
        return self.recipe()


_earlier: ContextVar[Table] = ContextVar("the table that stands in for the registry")
_in_use: weakref.WeakValueDictionary[Hashable, _Deferred] = weakref.WeakValueDictionary()


def _shared(recipe: Callable[..., _Recipe], *arguments: Any) -> Any:
    return _in_use.setdefault((recipe, *arguments), _Deferred(functools.partial(recipe, *arguments)))


def reduce_op(op: Primitive) -> _Recipe:
    """`Primitive.__reduce__`."""
    inferer, state = type(op), attributes(op)
    if _is_builtin(inferer):
        return restore_op, (_shared(_consign, inferer, ()), inferer, state)
    words = words_in(state, _package(inferer))
    named = tuple(record.name for record in _users_ops() if record.name in words)
    for name, value in state.items():
        if needs_cloudpickle(value):
            state[name] = _loaded_from(dumps(value, f"the attribute {name} of {op.op_name}"))
    is_registered = inferer in registry.last_kernels
    return restore_op, (_shared(_consign, inferer, named), op.op_name if is_registered else inferer, state)


def as_of(table: Table, value: object) -> object:
    """Pickles as the value does, but its operators bring the definitions in a snapshot of the registry."""
    if table == registry.snapshot():
        return value
    token = _earlier.set(table)
    try:
        return _loaded_from(pickle.dumps(value))
    finally:
        _earlier.reset(token)


def _table() -> Table:
    return _earlier.get(None) or registry.snapshot()


def _loaded_from(payload: bytes) -> _Deferred:
    return _Deferred(lambda: (pickle.loads, (payload,)))


def _consign(inferer: type[Primitive], named: Sequence[str]) -> _Recipe:
    needed: dict[str, OpRecord | None] = {}

    def need(record: OpRecord) -> None:
        if record.name not in needed:
            needed[record.name] = None
            for other in _used_by(record):
                need(other)
            del needed[record.name]
            needed[record.name] = record  # after those that it uses

    for record in filter(None, (_record_of(inferer), *map(_table().get, named))):
        need(record)
    return receive, ([_consignment(record) for record in needed.values() if record and _definitions(record)],)


def _record_of(inferer: type[Primitive]) -> OpRecord | None:
    """With the kernels that it had last, if it has been defined again since or its scope has ended."""
    if _is_builtin(inferer):
        record = _table().get(inferer.op_name)
        return record if record and record.inferer is inferer else None
    if inferer not in registry.last_kernels:
        return None
    then = _earlier.get({}).get(inferer.op_name)
    return OpRecord(inferer.op_name, inferer, then.kernels if then else registry.last_kernels[inferer])


def _used_by(record: OpRecord) -> Iterator[OpRecord]:
    """The operators that its formula, gradient or kernels may apply, as far as their code tells."""
    inferer = record.inferer
    words = {word for found in _definitions(record) for word in words_in(found, _package(found))}
    yield from (other for other in _users_ops() if words and _is_spelled(other.name, words))
    # `a + b` names no operator, so a formula takes along every kernel that the user gave a built-in.
    takes_all = defines(inferer, "expand") or (defines(inferer, "grad") and not _is_builtin(inferer))
    if takes_all or words:
        for other in _table().values():
            if _is_builtin(other.inferer) and (takes_all or other.name in words) and _definitions(other):
                yield other


def _is_spelled(name: str, words: set[str]) -> bool:
    """By one string or by two, as in `self.op_name + "Grad"`; or by one and a number."""
    halves = ((name[:cut], name[cut:]) for cut in range(1, len(name)))
    return name in words or any(head in words and (tail in words or tail.isdigit()) for head, tail in halves)


def _consignment(record: OpRecord) -> Consignment:
    def parcel(definition: Definition) -> Any:
        return _shared(_pack, definition, record.name)

    kernels = {
        device: [(kernel.name, kernel.dtypes, parcel(kernel)) for kernel in listed if not kernel.is_builtin]
        for device, listed in record.kernels.items()
    }
    return Consignment(record.name, None if _is_builtin(record.inferer) else parcel(record.inferer), kernels)


def _pack(definition: Definition, op: str) -> _Recipe:
    if isinstance(definition, type):
        resolve_annotations(definition)  # while the names in them can still be found
    return Parcel, attrs.astuple(Parcel.of(definition, op))


def _definitions(record: OpRecord) -> list[Definition]:
    """Those that are the user's."""
    return [*[record.inferer] * (not _is_builtin(record.inferer)), *record.users_kernels]


def _users_ops() -> list[OpRecord]:
    return [record for record in _table().values() if not _is_builtin(record.inferer)]


def _is_builtin(inferer: type[Primitive]) -> bool:
    return inferer.__module__.startswith("opgraph.")


def _package(definition: Definition) -> str:
    return origin_of(definition).partition(".")[0]
