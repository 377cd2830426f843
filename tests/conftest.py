import os

import pytest

import opgraph as og
from opgraph.backends.device import DEVICES

pytest_plugins = ["pytester"]
os.environ["OPGRAPH_NO_PLUGINS"] = "1"  # whatever else is installed, these test the built-ins


@pytest.fixture(autouse=True)
def _no_test_leaks_an_operator_or_a_device():
    built_in = set(DEVICES)
    with og.registry.scope():
        yield
    for name in DEVICES.keys() - built_in:
        del DEVICES[name]
