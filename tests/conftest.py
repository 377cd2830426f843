import pytest

import opgraph as og

pytest_plugins = ["pytester"]


@pytest.fixture(autouse=True)
def _no_test_leaks_an_operator():
    with og.registry.scope():
        yield
