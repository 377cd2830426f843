"""The loops at the vector widths of other processors. LLVM splits or joins registers, so any host can run them."""

import os
import pathlib
import subprocess
import sys

import pytest

from opgraph.backends.cpu.native.host import host

TESTS = pathlib.Path(__file__).parent
RUN = """
import sys, pytest
from opgraph.backends.cpu.native.host import Host
Host.lanes = {lanes}
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("lanes", sorted({4, 8, 16} - {host().lanes}))
def test_another_width(lanes, tmp_path):
    files = [TESTS / "test_numba_kernels.py", TESTS / "test_numba_layers.py"]
    command = [sys.executable, "-c", RUN.format(lanes=lanes), "-q", *files, "-k", "not (bfloat16 or int8 or int64)"]
    subprocess.run(command, check=True, env={**os.environ, "OPGRAPH_CACHE_DIR": str(tmp_path)})
