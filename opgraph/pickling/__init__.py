"""Pickles an operator with a snapshot of the user's registrations, which loading registers."""

from opgraph.pickling.snapshots import as_of, reduce_op, roster_of, table_of

__all__ = ["as_of", "reduce_op", "roster_of", "table_of"]
