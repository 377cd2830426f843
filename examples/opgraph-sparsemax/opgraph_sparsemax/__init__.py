"""Sparsemax for opgraph. Importing this package registers the operator and its kernels."""

from opgraph_sparsemax import kernels  # noqa: F401
from opgraph_sparsemax.op import Sparsemax

__all__ = ["Sparsemax"]
