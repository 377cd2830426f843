"""The example that trains a network."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_digits_example_reads_held_out_images():
    example = Path(__file__).parents[2] / "examples" / "train_digits.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    assert float(re.search(r"([\d.]+)% of 450 held-out images", output)[1]) >= 97
