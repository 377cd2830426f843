"""From Python functions to graphs: `trace`, `jit`, and the function forms of If, Loop and Scan."""

from opgraph.tracing.control import cond, fori_loop, scan, while_loop
from opgraph.tracing.jitting import jit
from opgraph.tracing.tracer import trace

__all__ = ["cond", "fori_loop", "jit", "scan", "trace", "while_loop"]
