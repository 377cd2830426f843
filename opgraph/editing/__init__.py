"""Reading and changing whole graphs: `og.rewrite`, `og.simplify` and `og.cost`. Each leaves its argument as it was."""

from opgraph.editing.costing import Cost, NodeCost, cost
from opgraph.editing.replacing import rewrite
from opgraph.editing.simplifying import simplify

__all__ = ["Cost", "NodeCost", "cost", "rewrite", "simplify"]
