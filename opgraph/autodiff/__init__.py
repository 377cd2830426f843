"""Reverse-mode differentiation, of graphs and of functions. A gradient is made of ordinary nodes."""

from opgraph.autodiff.graphs import graph_gradient as grad

__all__ = ["grad"]
