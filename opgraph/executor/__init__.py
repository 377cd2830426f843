"""Runs compiled graphs: infer, resize, launch. It knows no particular operator or device.

To follow a run, read `runner.py` (the loop), `shapes.py` (infer) and `planner.py` (resize and launch).
"""

from opgraph.executor.compiling import compile
from opgraph.executor.executable import Executable, usable_cores

__all__ = ["Executable", "compile", "usable_cores"]
