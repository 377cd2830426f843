"""Tools for testing operators."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["CheckError", "Report", "check_op"]

if TYPE_CHECKING:
    from opgraph.testing.checking import check_op
    from opgraph.testing.verdicts import CheckError, Report
else:

    def __getattr__(name):
        """Importing Hypothesis is slow, and the pytest plugin and the emulator do without it."""
        if name not in __all__:
            raise AttributeError(f"module 'opgraph.testing' has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{'checking' if name == 'check_op' else 'verdicts'}"), name)
