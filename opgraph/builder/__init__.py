"""`Graph`, and the values that take + and @."""

from opgraph.builder.graph import Graph
from opgraph.builder.value import Value

__all__ = ["Graph", "Value"]
