"""Infer, resize, launch. Knows no particular operator or device."""

from opgraph.executor.executable import Executable, compile

__all__ = ["Executable", "compile"]
