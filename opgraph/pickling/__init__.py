"""Operators in pickles: each brings the user's definitions that it needs, and loading registers them."""

from opgraph.pickling.sending import reduce_op

__all__ = ["reduce_op"]
