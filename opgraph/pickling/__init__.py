"""Operators in pickles: each brings the user's definitions that it needs, and loading registers them."""

from opgraph.pickling.sending import as_of, reduce_op
from opgraph.pickling.tables import roster_of, table_of

__all__ = ["as_of", "reduce_op", "roster_of", "table_of"]
