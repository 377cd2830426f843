import os

import pytest

import opgraph as og

pytest_plugins = ["pytester"]
os.environ["OPGRAPH_NO_PLUGINS"] = "1"  # whatever else is installed, these test the built-ins


@pytest.fixture(autouse=True)
def _no_test_leaks_an_operator():
    with og.registry.scope():
        yield
