"""The names of the built-in operators, and where their specs are."""

import pathlib

import opgraph as og

BUILTINS = [name for name in og.registry.names() if og.registry.lookup(name).inferer.__module__.startswith("opgraph.")]


def spec_of(name):
    return pathlib.Path(__file__).parents[1] / "specs" / f"{name.replace('com.microsoft::', 'microsoft/')}.toml"
