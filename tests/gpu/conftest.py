import os
import sys

import pytest
from cuda_checks import checker

from opgraph.backends.device import find_device

collect_ignore_glob = [] if sys.platform == "linux" else ["*.py"]


@pytest.fixture(scope="session")
def emulated():
    return find_device("gpu-emulated")


@pytest.fixture(scope="session")
def gpu(emulated):
    """The device of tests that hold on any GPU: the real one when OPGRAPH_TEST_GPU=1."""
    return find_device("gpu") if os.environ.get("OPGRAPH_TEST_GPU") == "1" else emulated


@pytest.fixture
def check(gpu, monkeypatch):
    return checker(gpu, monkeypatch)
