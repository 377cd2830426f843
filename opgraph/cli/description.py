"""What the registry knows of an operator, in words: for a terminal, and as a page of Markdown."""

from __future__ import annotations

import inspect
import itertools
import re
import sys
import typing
from collections.abc import Iterable, Iterator

import attrs

from opgraph import dtypes
from opgraph.errors import printable
from opgraph.infer.attributes import format_value
from opgraph.infer.primitive import defines
from opgraph.infer.signature import Input
from opgraph.registry import KernelRecord, OpRecord

_PREAMBLE = """\
# Operator reference

`opgraph ops --markdown` writes this page from the registry. An entry shows the call, `Op(attributes)(inputs)`, with
its defaults. Inputs that are listed together share one dtype, and `floats` are float16, bfloat16, float32 and float64.
Kernels are in the order that they are tried. *Formula* means that the operator is written in others, and takes its
kernels or its gradient from those.
"""


def kernel_names(record: OpRecord) -> str:
    devices = [f"{device}: {', '.join(kernel.name for kernel in found)}" for device, found in record.kernels.items()]
    return "; ".join(devices + ["formula"] * defines(record.inferer, "expand"))


def gradient(record: OpRecord) -> str:
    return "yes" if defines(record.inferer, "grad") else "formula" if defines(record.inferer, "expand") else "no"


def as_text(record: OpRecord) -> str:
    lines = [_call(record)]
    if record.inferer.__doc__:
        lines += ["", inspect.cleandoc(record.inferer.__doc__)]
    lines += ["", "Inputs:"]
    for input in record.inferer.signature.inputs:
        allowed = _dtypes(input) if _leader(input) == input.name else f"the dtype of {input.group}"
        lines.append(f"  {input.name}: {allowed}" + " (optional)" * input.optional + " (any number)" * input.variadic)
    lines += ["", "Kernels, in the order that they are tried:"]
    for device, found in record.kernels.items():
        lines += [f"  {device}: {k.name}, priority {k.priority}" + _kernel_dtypes(k, ", for {}") for k in found]
    if defines(record.inferer, "expand"):
        lines.append("  any device: its expansion into other operators")
    words = {"yes": "its own rule", "formula": "that of its expansion", "no": "none"}
    return printable("\n".join([*lines, "", f"Gradient: {words[gradient(record)]}"]))


def as_markdown(records: Iterable[OpRecord]) -> str:
    """Grouped by the module that defines them. The built-in families come first."""

    def module_of(record: OpRecord) -> tuple[bool, str]:
        return not record.inferer.__module__.startswith("opgraph."), record.inferer.__module__

    index, sections = ["| Family | Operators |", "| --- | --- |"], list[str]()
    for (is_users, module), group in itertools.groupby(sorted(records, key=module_of), module_of):
        members = list(group)
        title = module if is_users else re.sub("[._]", " ", module.removeprefix("opgraph.ops.")).capitalize()
        anchor = re.sub(r"[^\w-]", "", title.lower().replace(" ", "-"))
        index.append(f"| [{_prose(title)}](#{anchor}) | {_prose(', '.join(record.name for record in members))} |")
        summary = inspect.cleandoc(getattr(sys.modules.get(module), "__doc__", None) or "")
        sections += filter(None, [f"## {_prose(title)}", _prose(summary), "\n".join(map(_entry, members))])
    return printable("\n\n".join([_PREAMBLE + "\n" + "\n".join(index), *sections]))


def _entry(record: OpRecord) -> str:
    rows = [f"**`{_call(record)}`**", _prose(record.inferer.__doc__ or ""), ". ".join(_facts(record))]
    return "- " + "\\\n  ".join(filter(None, rows))


def _facts(record: OpRecord) -> Iterator[str]:
    groups: dict[str, list[Input]] = {}
    for input in record.inferer.signature.inputs:
        groups.setdefault(_leader(input), []).append(input)
    if groups:
        typed = (f"`{', '.join(i.name for i in inputs)}` {_dtypes(inputs[0])}" for inputs in groups.values())
        yield f"*Inputs:* {'; '.join(typed)}"
    if choices := "; ".join(_choices(record)):
        yield f"*Choices:* {choices}"
    devices = [
        f"{device} {', '.join(kernel.name + _kernel_dtypes(kernel, ' ({})') for kernel in found)}"
        for device, found in record.kernels.items()
    ]
    yield f"*Kernels:* {_prose('; '.join(devices + ['formula'] * defines(record.inferer, 'expand'))) or 'none'}"
    yield f"*Gradient:* {gradient(record)}"


def _choices(record: OpRecord) -> Iterator[str]:
    """The values that each attribute with a `Literal` type may have."""
    try:
        hints = typing.get_type_hints(record.inferer)
    except NameError:  # a type that is imported only for the type checker
        return
    for name in attrs.fields_dict(record.inferer):
        if typing.get_origin(hints.get(name)) is typing.Literal:
            yield f"`{name}` {_prose(', '.join(map(str, typing.get_args(hints[name]))))}"


def _call(record: OpRecord) -> str:
    def with_default(field: attrs.Attribute[object]) -> str:
        is_made = hasattr(field.default, "factory")
        default = "..." if is_made else format_value(field.default)
        return field.name if field.default is attrs.NOTHING else f"{field.name}={default}"

    fields = sorted(attrs.fields(record.inferer), key=lambda field: field.default is not attrs.NOTHING)
    attributes = [with_default(field) for field in fields if field.init]
    return f"{record.name}({', '.join(attributes)})({record.inferer.signature})"


def _leader(input: Input) -> str:
    """The input whose dtype this one has: itself, unless it follows another."""
    return input.group or input.name


def _dtypes(input: Input) -> str:
    return dtypes.describe(input.allowed or dtypes.ALL)


def _kernel_dtypes(kernel: KernelRecord, form: str) -> str:
    if kernel.dtypes is None:
        return ""
    if all(len(signature) == 1 for signature in kernel.dtypes):
        return form.format(dtypes.describe(tuple(signature[0] for signature in kernel.dtypes)))
    return form.format(", ".join(f"({', '.join(map(str, signature))})" for signature in kernel.dtypes))


def _prose(text: str) -> str:
    """One line in which only `code` is markup: docstrings are full of stars and bars that are mathematics."""
    markup = r"(`[^`]+`)|([\\`*<|$~&]|\b_+|_+\b|(?<=\])\(|^[#>+=-]|(?<=^\d)[.)](?= ))"
    return re.sub(markup, lambda match: match[1] or "".join(f"\\{c}" for c in match[2]), " ".join(text.split()))
