"""Pieces of graph that gradient rules and formulas share. They name operators by their registered names."""
