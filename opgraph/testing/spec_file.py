"""Reads a spec: one operator's cases, in TOML."""

from __future__ import annotations

import ast
import codecs
import math
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from opgraph import dims
from opgraph.builder.literals import exactly
from opgraph.dims import Expr, Size, Truth
from opgraph.dtypes import FLOATS, DType
from opgraph.errors import GraphError, OpGraphError, SpecError, suggest
from opgraph.ir import Element
from opgraph.ir.types import split_type

_TENSOR = re.compile(r"(?P<type>[^\]]*\])\s*(?:in\b(?P<low>[^=]*?)\.\.(?P<high>[^=]*))?(?:=(?P<values>.*))?", re.DOTALL)
_WORDS = {"nan": math.nan, "inf": math.inf, "true": True, "false": False, "True": True, "False": False}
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
    span: tuple[Size, Size] | None = None

    @property
    def has_formulas(self) -> bool:
        return any(isinstance(value, Expr) for value in self.values or ())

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

    def failure(self, what: object) -> SpecError:
        return SpecError(f"{self.path}, case {self.name!r}: {what}")


def spec_files(path: Path) -> list[Path]:
    """The file itself, or those in a folder and below it."""
    if not path.exists():
        raise SpecError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    files = sorted(
        file
        for file in path.rglob("*")
        if file.suffix.lower() == ".toml"
        and file.name != "pyproject.toml"
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    if not files:
        raise SpecError(f"{path}: the folder holds no .toml file")
    return files


def read_spec(path: Path) -> list[Case]:
    return read_cases(path, read_toml(path))


def read_cases(path: Path | None, document: Mapping[str, Any]) -> list[Case]:
    for key in document.keys() - {"op", "case"}:
        raise SpecError(f"{path}: unknown key {key!r}{suggest(key, ['op', 'case']) or '; a spec has op and [[case]]'}")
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
            cases[name] = _read_case(path, op.strip(), name, table)
        except OpGraphError as error:
            raise SpecError(f"{path}, case {name!r}: {error}") from None
    return list(cases.values())


def read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
        return tomllib.loads(re.sub(r"\r\n?", "\n", data.decode("utf-16" if wide else "utf-8-sig")))
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SpecError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SpecError(f"{path}: not valid TOML: {error}") from None


def _read_case(path: Path | None, op: str, name: str, table: dict[str, Any]) -> Case:
    for key, value in table.items():
        kind = _CASE_KEYS.get(key)
        if kind is None:
            raise SpecError(f"unknown key {key!r}{suggest(key, _CASE_KEYS) or '; a case has ' + ', '.join(_CASE_KEYS)}")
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

    return Case(
        path,
        op,
        name,
        inputs=each("inputs", lambda text: read_tensor(text) if text.strip() else None),
        attributes={key: _read_attribute(value) for key, value in table.get("attrs", {}).items()},
        given=each("given", dims.parse_condition) or (),
        outputs=each("outputs", read_tensor),
        requires=each("requires", dims.parse_condition),
        assumes=each("assumes", dims.parse_condition),
        error=table.get("error"),
        sizes=tuple(table.get("sizes", ())),
        gradient=table.get("gradient", False),
    )


def _check_sizes(sizes: Any) -> None:
    if not isinstance(sizes, list) or not all(
        isinstance(table, dict) and all(type(size) is int and size >= 0 for size in table.values()) for table in sizes
    ):
        raise SpecError(f"sizes must be a list of tables, as in [{{ N = 3, C = 0 }}], not {sizes!r}")


def _read_attribute(value: Any) -> Any:
    match value:
        case {"tensor": str(text)}:
            return read_tensor(text).array()
    return value


def read_tensor(text: str) -> TensorSpec:
    match = _TENSOR.fullmatch(text.strip())
    dtype, sizes = split_type(match["type"] if match else text)
    assert match is not None  # or split_type would have refused it
    shape = None if sizes is None else tuple(size if size is None else dims.parse_size(size) for size in sizes)
    span = None if match["low"] is None else (dims.parse_size(match["low"]), dims.parse_size(match["high"]))
    if match["values"] is None:
        return TensorSpec(text, dtype, shape, span=span)
    try:
        values = tuple(_read_values(ast.parse(match["values"].strip(), mode="eval").body))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise SpecError(f"cannot read the values of {text!r}: write them as in [1, 2.5, nan, N]") from None
    spec = TensorSpec(text, dtype, shape, values, span)
    try:
        spec.array(dims.Binding(dict.fromkeys(dims.symbols_of(*values), 1)))
    except (ValueError, OverflowError, ZeroDivisionError, GraphError):
        raise SpecError(f"the {len(values)} values of {text!r} do not fit its type") from None
    return spec


def _read_values(node: ast.expr) -> list[Element]:
    match node:
        case ast.List(items):
            return [value for item in items for value in _read_values(item)]
        case ast.Constant(int(value) | float(value)):
            return [value]
        case ast.Name(word) if word in _WORDS:
            return [_WORDS[word]]
        case ast.UnaryOp(ast.USub(), ast.Constant() | ast.Name() as operand):
            return [-value for value in _read_values(operand)]
    return [dims.parse_size(ast.unparse(node))]
