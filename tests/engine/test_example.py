"""The README's script, as a user runs it."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "regression.py"


def losses(*launcher):
    printed = subprocess.run([sys.executable, *launcher, SCRIPT], check=True, capture_output=True, text=True).stdout
    return [float(line.split()[-1]) for line in printed.splitlines()]


def test_the_example_learns_the_same_alone_and_on_two_ranks():
    alone = losses()
    assert alone[-1] < alone[0] / 2
    assert losses("-m", "phalanx", "run", "--nproc", "2") == pytest.approx(alone, abs=1.5e-4)  # four printed decimals
