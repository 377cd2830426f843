"""The loops at the vector widths of other processors. LLVM splits or joins registers, so any host can run them."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

from opgraph.backends.cpu.native.host import host

TESTS = pathlib.Path(__file__).parent
FAMILIES = {
    "floats": [
        TESTS / "test_numba_kernels.py",
        TESTS / "test_numba_layers.py",
        "-k",
        "not (bfloat16 or int8 or int64)",
    ],
    "narrow": [TESTS / "test_narrow_products.py", "-m", "slow", "-k", "dynamic_quantisation or n_bits"],
}
RUN = """
import sys, pytest
from opgraph.backends.cpu.native.host import Host
Host.lanes = {lanes}
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("lanes", sorted({4, 8, 16} - {host().lanes}))
def test_another_width(lanes, family, tmp_path):
    command = [sys.executable, "-c", RUN.format(lanes=lanes), "-q", *FAMILIES[family]]
    subprocess.run(command, check=True, env={**os.environ, "OPGRAPH_CACHE_DIR": str(tmp_path)})


ASSEMBLE = """
from numba import int64
from opgraph.backends.cpu.loops.matrix import tile
from opgraph.backends.cpu.native.numba_types import Pointer

sums, table = Pointer("int32"), Pointer("int64")
for left in ("uint8", "int16"):
    tile.compile((sums, Pointer(left), table, table, int64, int64, sums, sums, int64, int64))
print(*tile.inspect_asm().values())
"""


@pytest.mark.slow
@pytest.mark.skipif(not host().is_x86, reason="it compiles for x86")
@pytest.mark.parametrize(("features", "register"), [("+avxvnni", "ymm"), ("+avx512f,+avx512bw,+avx512vnni", "zmm")])
def test_integer_products_compile_to_vnni(features, register):
    target = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": f"+avx2,{features}"}
    assembly = subprocess.check_output([sys.executable, "-c", ASSEMBLE], env=os.environ | target, text=True)
    assert re.search(f"vpdpbusd.*%{register}", assembly)
    assert re.search(f"vp(dpwssd|maddwd).*%{register}", assembly)
