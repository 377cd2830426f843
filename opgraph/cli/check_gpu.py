"""`opgraph check --device gpu`: a short report on whether the built-in kernels are right on this machine's card."""

from __future__ import annotations

import argparse
import platform
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from opgraph.backends.device import find_device
from opgraph.errors import SpecError, printable

if TYPE_CHECKING:
    from opgraph.testing.device_check import DeviceCheck

_FOR_MODULES = ("input", "attr", "specs", "seed", "tolerance", "skip", "surrogate")


def run(arguments: argparse.Namespace) -> int:
    from importlib import metadata

    from opgraph.backends.gpu.device import GpuDevice
    from opgraph.backends.gpu.trials import faults_on
    from opgraph.testing.device_check import DeviceCheck

    device = find_device(arguments.device[0]) if len(arguments.device or ()) == 1 else None
    if not isinstance(device, GpuDevice):
        raise SpecError("check takes a MODULE; or, to check the built-in kernels of a GPU, only --device gpu")
    for flag in (flag for flag in _FOR_MODULES if getattr(arguments, flag)):
        raise SpecError(f"--{flag} applies to the operators of a MODULE, and none was given")
    check = DeviceCheck(device.name, arguments.op or ())
    print(f"opgraph {metadata.version('opgraph')}, Python {platform.python_version()}, NumPy {np.__version__}")
    print("\n".join(f"{name}: {version}" for name, version in device.versions().items()), end="\n\n", flush=True)
    if sys.stderr.isatty():
        print("The first check compiles every kernel, which takes some minutes", file=sys.stderr)

    def faults() -> Iterator[str]:
        yield from check.faults()
        yield from faults_on(device)  # a slower path hid these

    failed = 0
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        for fault in faults():
            failed += 1
            print(printable(f"FAIL {fault}"), flush=True)
    print(*map(printable, _summary(check)), sep="\n")
    print(f"{len(+check.agreed)} passed, {failed} failed, {sum(map(len, check.not_run().values()))} not run")
    return 1 if failed or not +check.agreed else 0


def _summary(check: DeviceCheck) -> Iterator[str]:
    for name, count in Counter(name for _, name in +check.agreed).most_common():
        examples = sum(n for (_, kernel), n in check.agreed.items() if kernel == name)
        yield f"ok   {name}: {count} kernel{'s' * (count > 1)}, on {examples} example{'s' * (examples > 1)}"
    if check.networks:
        yield f"ok   {check.networks.total()} small networks, {check.networks['replayed']} of them as CUDA graphs"
    for reason, kernels in check.not_run().items():
        yield f"not run: {', '.join(kernels)}: {reason}"
