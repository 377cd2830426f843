"""Kernels written once against `xp`, which is NumPy or CuPy. The modules follow the families in `ops`."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
