"""Writes an example that failed as a spec's case."""

from __future__ import annotations

import contextlib
import json
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from opgraph import dims, dtypes
from opgraph.backends.device import HostArray
from opgraph.dims import Binding
from opgraph.errors import InferenceError, SpecError
from opgraph.ir.types import format_shape
from opgraph.testing.examples import Example
from opgraph.testing.faults import type_text
from opgraph.testing.spec_file import Case, TensorSpec, read_cases, read_tensor
from opgraph.testing.spec_runner import run_case
from opgraph.testing.spec_types import at_sizes, build, unnamed_symbols

_MANY = 64  # values: more are left out, if the case fails without them


class _Unwritable(Exception):
    """An attribute, such as a graph, is no TOML value."""


def failing_case(example: Example, check: str, expected: Sequence[HostArray], devices: Sequence[str] | None) -> str:
    """The shortest case that fails again when it is read back and run. `expected` are the right results, if known."""
    texts = []
    try:
        for case, outputs in _candidates(example, expected):
            name = f"{check}, at {', '.join(format_shape(feed.shape) for feed in example.feeds.values()) or 'no input'}"
            texts.append(text := _written(case, name, outputs, gradient=check == "gradient"))
            try:
                [again] = read_cases(None, {"op": case.op, **tomllib.loads(text)})
            except SpecError:
                continue
            try:
                run_case(again, devices)
            except SpecError:
                return text
    except _Unwritable as error:
        inputs = "\n".join(f"#   {tensor_text(feed)}" for feed in example.feeds.values())
        return f"# No spec can hold the attribute {error}. The inputs were:\n{inputs}"
    return f"# This passes when it is run alone: the failure depends on earlier runs, or on chance.\n{texts[0]}"


def _candidates(example: Example, expected: Sequence[HostArray]) -> Iterator[tuple[Case, list[str]]]:
    symbolic, feeds = example.template.case, example.feeds
    static = at_sizes(symbolic, example.binding, feeds)

    def written(keep_values: bool) -> Case:
        def text(spec: TensorSpec, feed: HostArray) -> str:
            if feed.size and (keep_values or spec.values is not None):
                return tensor_text(feed)
            return type_text(feed) + (f" in {spec.span[0]}..{spec.span[1]}" if spec.span else "")

        texts = [spec and text(spec, feeds[f"input{index}"]) for index, spec in enumerate(static.inputs)]
        return attrs.evolve(static, inputs=tuple(read_tensor(text) if text else None for text in texts))

    runs: list[Binding] = [*(example.before or ())[:1], example.binding]
    at_both = attrs.evolve(symbolic, sizes=tuple(binding.values for binding in runs if binding.values))
    valued = written(keep_values=True)
    is_short = sum(feed.size for feed in feeds.values()) <= _MANY
    for case in (valued, at_both) if is_short else (written(keep_values=False), at_both, valued):
        if expected and case is valued:
            yield case, [tensor_text(array) for array in expected]
        else:
            with contextlib.suppress(InferenceError):
                yield case, _output_types(case)
    yield valued, [type_text(np.empty(0, value.dtype)) for value in example.graph.outputs.values()]


def _output_types(case: Case) -> list[str]:
    g = build(case)
    unnamed = unnamed_symbols(case, g)
    return [
        f"{y.dtype}{format_shape(y.type.shape and ['?' if dims.symbols_of(s) & unnamed else s for s in y.type.shape])}"
        for y in g.outputs.values()
    ]


def _written(case: Case, name: str, outputs: Sequence[str], gradient: bool) -> str:
    table = {
        "name": name,
        "inputs": [spec.text if spec else "" for spec in case.inputs],
        "attrs": {key: value for key, value in case.attributes.items() if value is not None},
        "given": [str(condition) for condition in case.given],
        "sizes": list(case.sizes),
        "outputs": outputs,
        "gradient": gradient,
    }
    written = {key: value for key, value in table.items() if value or key == "inputs"} | case.controls.as_table()
    return "\n".join(["[[case]]", *(f"{key} = {_toml(value, key)}" for key, value in written.items())])


def _toml(value: Any, key: str) -> str:
    if isinstance(value, np.ndarray):
        return _toml({"tensor": tensor_text(value)}, key)
    if isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        value = np.dtype(value).name
    if isinstance(value, bool | str):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(_toml(item, key) for item in value)}]"
    if isinstance(value, Mapping):
        pairs = (f"{k if re.fullmatch('[A-Za-z0-9_]+', k) else _toml(k, k)} = {_toml(v, k)}" for k, v in value.items())
        return f"{{ {', '.join(pairs)} }}"
    raise _Unwritable(key)


def tensor_text(array: HostArray) -> str:
    """With the fewest digits that read back as the same values."""

    def nested(part: Any) -> str:
        if part.ndim:
            return f"[{', '.join(map(nested, part))}]"
        element = part[()]
        return (repr(float(element)) if array.dtype == dtypes.BFLOAT16 else str(element)).lower().removesuffix(".0")

    text = re.sub(r"-0(?![.\d])", "-0.0", nested(array))
    return f"{type_text(array)} = {text}" if array.size else type_text(array)
