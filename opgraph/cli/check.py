"""Check the operators of a module: rules, kernels and gradients. Or check a GPU."""

from __future__ import annotations

import argparse
import sys
import tomllib
from collections.abc import Container
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import attrs

from opgraph import registry
from opgraph.cli import check_gpu
from opgraph.cli.importing import import_user_module
from opgraph.errors import InferenceError, OpGraphError, SpecError, printable

if TYPE_CHECKING:
    from opgraph.testing.verdicts import Report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "module",
        nargs="?",
        metavar="MODULE",
        help="a module or .py file that registers operators or kernels. With none, --device gpu checks a GPU",
    )
    parser.add_argument("--op", action="append", metavar="NAME", help="check only this operator; may be repeated")
    parser.add_argument(
        "--input", action="append", default=[], metavar="TYPE", help="such as 'float32[N, C]'; one for each input"
    )
    parser.add_argument("--attr", action="append", default=[], metavar="NAME=VALUE", help="such as axis=0")
    parser.add_argument("--specs", action="append", type=Path, metavar="PATH", help="a spec, or a folder of them")
    parser.add_argument("--device", action="append", help="run only this device's kernels; may be repeated")
    parser.add_argument("--examples", type=int, default=200, metavar="N", help="for each operator (default: 200)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="draw other examples")
    parser.add_argument("--tolerance", type=float, metavar="X", help="the relative error allowed, such as 1e-3")
    parser.add_argument("--skip", action="append", default=[], metavar="CHECK", help="leave it out; may be repeated")
    parser.add_argument("--surrogate", metavar="OP", help="the gradient must be this operator's, such as Identity's")
    parser.add_argument("-v", "--verbose", action="store_true", help="print each operator's whole report")


def run(arguments: argparse.Namespace) -> int:
    return check_gpu.run(arguments) if arguments.module is None else _check_module(arguments)


def _check_module(arguments: argparse.Namespace) -> int:
    from opgraph.testing.checking import check_op
    from opgraph.testing.controls import Controls
    from opgraph.testing.spec_finding import cases_in

    controls = Controls(arguments.tolerance, arguments.skip, arguments.surrogate)
    attributes = dict(map(_attribute, arguments.attr))
    names = _operators_of(arguments.module)
    names = [registry.lookup(name).name for name in arguments.op] if arguments.op else names
    if not names:
        raise SpecError(f"{arguments.module} registers no operator and no kernel")
    if len(names) > 1 and (arguments.input or attributes or controls.surrogate):
        flags = "--input, --attr and --surrogate"
        raise SpecError(f"{flags} describe one operator; pick one of {', '.join(names)} with --op")
    with_specs = [name for name in names if arguments.specs and cases_in(arguments.specs, name)]
    if arguments.specs and not with_specs:
        raise SpecError(f"{', '.join(map(str, arguments.specs))}: no spec there is for {' or '.join(names)}")
    failed = 0
    for name in names:
        try:
            report = check_op(
                name,
                inputs=arguments.input,
                attrs=attributes,
                specs=arguments.specs if name in with_specs else None,
                devices=arguments.device,
                examples=arguments.examples,
                seed=arguments.seed,
                **attrs.asdict(controls),
            )
        except OpGraphError as error:
            failed += 1
            hint = _attribute_hint(name, attributes) if isinstance(error, InferenceError) else ""
            specs = getattr(error, "specs", "")
            print(printable(f"FAIL {name}{f' ({specs})' * bool(specs)}: {error}{hint}"), flush=True)
        else:
            print(printable(f"ok   {report if arguments.verbose else _brief(report)}"), flush=True)
    print(f"{len(names) - failed} passed, {failed} failed")
    return 1 if failed else 0


def _brief(report: Report) -> str:
    parts = [f"{report.examples} examples", report.kernel_summary, f"gradient {report.gradient}"]
    lines = [f"{report.op}: {'; '.join(parts)}; {report.specs or 'no spec'}"]
    lines += [f"not run: {what}: {why}" for what, why in report.skipped.items()]
    return "\n     ".join(lines + [f"unchecked: {what}: {why}" for what, why in report.unchecked.items()])


def _operators_of(module: str) -> list[str]:
    """Those that importing it registers or adds a kernel to; or, if it was loaded already, those that it defines."""
    before = {name: registry.lookup(name) for name in registry.names()}
    module = _loaded_name(module) or module  # an installed package's operators have loaded by now
    import_user_module(module)

    def is_its(record: registry.OpRecord) -> bool:
        kernels = [kernel.origin for listed in record.kernels.values() for kernel in listed]
        origins = [registry.origin_of(record.inferer), *kernels]
        is_new = record is not before.get(record.name) and not all(o.startswith("opgraph.") for o in origins)
        return is_new or any(origin.startswith(f"{module}.") for origin in origins)

    return [name for name in registry.names() if is_its(registry.lookup(name))]


def _attribute_hint(op: str, given: Container[str]) -> str:
    fields = attrs.fields(cast(Any, registry.lookup(op).inferer))
    flags = [f"--attr {f.name}=VALUE" for f in fields if f.default is attrs.NOTHING and f.name not in given]
    return f"; write a spec for it, or add --op {op} {' '.join(flags)}" if flags else ""


def _loaded_name(file: str) -> str | None:
    path = Path(file).resolve()
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return next((name for name, own in files.items() if isinstance(own, str) and Path(own) == path), None)


def _attribute(text: str) -> tuple[str, Any]:
    """The value is TOML, or else a bare word."""
    name, equals, value = text.partition("=")
    if not equals:
        raise SpecError(f"--attr takes NAME=VALUE, not {text!r}")
    try:
        return name.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name.strip(), {"True": True, "False": False}.get(value, value)
