"""Reads a spec: one operator's cases, in TOML."""

from __future__ import annotations

import re
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from opgraph import dims
from opgraph.builder.literals import exactly
from opgraph.dims import Expr, Size, Truth
from opgraph.dtypes import BOOL, FLOATS, DType
from opgraph.errors import GraphError, OpGraphError, SpecError, suggest
from opgraph.files import decode_text
from opgraph.ir import Element
from opgraph.ir.types import MAX_RANK, format_shape, split_type
from opgraph.testing.controls import CONTROL_KEYS, Controls
from opgraph.testing.spec_values import Nesting, Span, nesting_fits, read_span, read_values

_AFTER_TYPE = re.compile(r"\s*(?:in\b(?P<span>[^=]*))?(?:=(?P<values>.*))?", re.DOTALL)
_NAMED_UNKNOWN = re.compile(r"\?\s*(\w+)")
_CASE_KEYS: dict[str, type] = {
    "name": str,
    "inputs": list,
    "attrs": dict,
    "given": list,
    "outputs": list,
    "requires": list,
    "assumes": list,
    "error": str,
    "sizes": list,
    "gradient": bool,
}
_KINDS: dict[type, str] = {str: "a string", list: "a list of strings", dict: "a table", bool: "true or false"}


@attrs.frozen(eq=False)
class TensorSpec:
    """A type such as `float32[N, 3]`, then perhaps a range for its values, `in 0..N`, and the values, `= [...]`."""

    text: str
    dtype: DType
    shape: tuple[Size | None, ...] | None
    values: tuple[Element, ...] | None = None
    span: Span | None = None
    nesting: Nesting = ()
    unknowns: Mapping[int, str] = attrs.Factory(dict)  # by axis, the K of each size that is written `?K`

    @property
    def has_formulas(self) -> bool:
        return any(isinstance(value, Expr) for value in self.values or ())

    @property
    def symbols(self) -> frozenset[str]:
        """The names of sizes in its shape, its range and its values."""
        parts: list[Any] = [*(self.shape or ()), *(self.span or ()), *(self.values or ())]
        return dims.symbols_of(*parts)

    def bounds(self, binding: dims.Binding) -> tuple[float, float] | None:
        """The ends of its range, if it has one. Floats may reach the upper end, and integers stay below it."""
        if self.span is None:
            return None
        low, high = (binding.size(end) if isinstance(end, Expr) else end for end in self.span)
        return low, high

    def array(self, binding: dims.Binding | None = None) -> np.ndarray[Any, Any]:
        """Its values, flat unless the shape is static."""
        values = [(binding or dims.Binding()).size(v) if isinstance(v, Expr) else v for v in self.values or ()]
        array = np.array(values, np.float64 if self.dtype in FLOATS else object)
        flat = self.shape is None or not all(isinstance(size, int) for size in self.shape)
        return exactly(array, self.dtype).reshape(-1 if flat else self.shape)


@attrs.frozen(eq=False)
class Case:
    path: Path | None
    op: str
    name: str
    inputs: tuple[TensorSpec | None, ...]
    attributes: Mapping[str, Any]
    given: tuple[Truth, ...] = ()
    outputs: tuple[TensorSpec, ...] | None = None
    requires: tuple[Truth, ...] | None = None
    assumes: tuple[Truth, ...] | None = None
    error: str | None = None
    sizes: tuple[Mapping[str, int], ...] = ()
    gradient: bool = False
    controls: Controls = attrs.Factory(Controls)

    def failure(self, what: object) -> SpecError:
        return SpecError(f"{self.path}, case {self.name!r}: {what}")


def read_spec(path: Path) -> list[Case]:
    """The cases of a spec file. `opgraph spec`, `check_op` and pytest all read through this."""
    try:
        document = tomllib.loads(decode_text(path.read_bytes(), str(path), SpecError))
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{path}: not valid TOML: {error}") from None
    return read_cases(path, document)


def read_cases(path: Path | None, document: Mapping[str, Any]) -> list[Case]:
    """The cases of a spec that has been parsed as TOML. `path` is for messages."""
    try:
        _check_keys(document, ["op", "case", *CONTROL_KEYS], "a spec")
        controls = Controls.read(document)
    except SpecError as error:
        raise SpecError(f"{path}: {error}") from None
    op, tables = document.get("op"), document.get("case")
    if not isinstance(op, str):
        raise SpecError(f'{path}: a spec must begin with op = "Name"')
    if not isinstance(tables, list) or not tables or not all(isinstance(table, dict) for table in tables):
        raise SpecError(f"{path}: a spec needs at least one [[case]], in double brackets")
    cases: dict[str, Case] = {}
    for number, table in enumerate(tables, 1):
        name = str(table.get("name", f"number {number}"))
        try:
            if name in cases:
                raise SpecError("another case has that name")
            cases[name] = _read_case(path, op.strip(), name, table, controls)
        except OpGraphError as error:
            raise SpecError(f"{path}, case {name!r}: {error}") from None
    return list(cases.values())


def _check_keys(table: Mapping[str, Any], known: Sequence[str], what: str) -> None:
    for key in table:
        if key not in known:
            raise SpecError(f"unknown key {key!r}{suggest(key, known) or f'; {what} has ' + ', '.join(known)}")


def _read_case(path: Path | None, op: str, name: str, table: dict[str, Any], controls: Controls) -> Case:
    _check_keys(table, [*_CASE_KEYS, *CONTROL_KEYS], "a case")
    for key, kind in _CASE_KEYS.items():
        value = table.get(key, kind())
        if key == "sizes":
            _check_sizes(value)
        elif not isinstance(value, kind) or (isinstance(value, list) and not all(isinstance(v, str) for v in value)):
            raise SpecError(f"{key} must be {_KINDS[kind]}, not {value!r}")
    if "inputs" not in table:
        raise SpecError("inputs is missing")
    if ("outputs" in table) == ("error" in table) or not (table.get("outputs") or table.get("error")):
        raise SpecError("a case needs either outputs or error, and it cannot be empty")

    def each(key: str, read: Any) -> Any:
        return tuple(map(read, table[key])) if key in table else None

    case = Case(
        path,
        op,
        name,
        inputs=each("inputs", lambda text: read_tensor(text) if text.strip() else None),
        attributes={key: _read_attribute(key, value) for key, value in table.get("attrs", {}).items()},
        given=each("given", dims.parse_condition) or (),
        outputs=each("outputs", lambda text: read_tensor(text, is_output=True)),
        requires=each("requires", dims.parse_condition),
        assumes=each("assumes", dims.parse_condition),
        error=table.get("error"),
        sizes=tuple(table.get("sizes", ())),
        gradient=table.get("gradient", False),
        controls=Controls.read(table).over(controls),
    )
    _check_names(case)
    return case


def _check_names(case: Case) -> None:
    """Refuse a word among floats or bools that is more likely a value, as `pi` or `NA` is, than the name of a size."""
    tensors = [spec for spec in (*case.inputs, *(case.outputs or ())) if spec]
    conditions = (*case.given, *(case.requires or ()), *(case.assumes or ()))
    uses = Counter(name for spec in tensors for name in spec.symbols)
    uses.update(name for condition in conditions for name in getattr(condition, "symbols", ()))
    uses.update(name for sizes in case.sizes for name in sizes)
    for spec in tensors:
        for name in sorted(dims.symbols_of(*spec.values or ())):
            is_word = spec.dtype == BOOL or (spec.dtype in FLOATS and len(name.rstrip("0123456789")) > 1)
            if is_word and uses[name] == 1:
                raise SpecError(
                    f"{name!r} in {spec.text!r:.200} is neither a size that the case uses elsewhere nor a value; "
                    "the values are numbers, nan, inf, true and false"
                )


def _check_sizes(sizes: Any) -> None:
    if not isinstance(sizes, list) or not all(
        isinstance(table, dict) and all(type(size) is int and size >= 0 for size in table.values()) for table in sizes
    ):
        raise SpecError(f"sizes must be a list of tables, as in [{{ N = 3, C = 0 }}], not {sizes!r}")


def _read_attribute(name: str, value: Any) -> Any:
    match value:
        case {"tensor": str(text), **others} if not others:
            spec = read_tensor(text)
            is_empty = any(isinstance(size, int) and size == 0 for size in spec.shape or ())
            if spec.symbols or (spec.values is None and not is_empty):
                raise SpecError(
                    f"the attribute {name} needs numbers for values, as in 'float32[1] = [2]'; got {text!r}"
                )
            return spec.array()
    return value


def read_tensor(text: str, is_output: bool = False) -> TensorSpec:
    """Read a tensor such as "float32[N, 3] in 0..1" or "int64[2] = [N, -1]"."""
    head, bracket, tail = text.partition("]")
    dtype, sizes = split_type(head + bracket)
    try:
        if not (rest := _AFTER_TYPE.fullmatch(tail)):
            raise SpecError("a type may be followed by a range, as in 'in 0..N', and by values, as in '= [1, 2]'")
        if len(sizes or ()) > MAX_RANK:
            raise SpecError(f"a shape has at most {MAX_RANK} sizes")
        matches = {axis: _NAMED_UNKNOWN.fullmatch(size or "") for axis, size in enumerate(sizes or ())}
        unknowns = {axis: match[1] for axis, match in matches.items() if match}
        if unknowns and not is_output:
            raise SpecError("only an output has unknown sizes; in an input, write the name without the ?")
        read = [
            dims.parse_size(size) if size is not None and not matches[i] else None for i, size in enumerate(sizes or ())
        ]
        span = None if rest["span"] is None else read_span(rest["span"], dtype)
        values, nesting = (None, ()) if rest["values"] is None else read_values(rest["values"])
        spec = TensorSpec(text, dtype, None if sizes is None else tuple(read), values, span, nesting, unknowns)
        if values is not None:
            _check_values(spec, values)
    except OpGraphError as error:
        raise SpecError(f"cannot read {text!r:.200}: {error}") from None
    return spec


def _check_values(spec: TensorSpec, values: tuple[Element, ...]) -> None:
    try:
        spec.array(dims.Binding(dict.fromkeys(dims.symbols_of(*values), 1)))
    except (ValueError, OverflowError, ZeroDivisionError, GraphError):
        raise SpecError(f"its {len(values)} values do not fit its type") from None
    if len(spec.nesting) > 1 and spec.shape is not None and not nesting_fits(spec.nesting, spec.shape):
        raise SpecError(f"its values are nested as {format_shape(spec.nesting)}, which contradicts its shape")
