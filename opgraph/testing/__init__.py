"""Tools for testing operators."""
