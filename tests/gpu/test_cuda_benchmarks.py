"""The GPU benchmarks run at a tiny size, so that a crash does not first show in a rare run on a GPU."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from gpu_check.__main__ import BENCHMARKS, OPTIONAL

FOLDER = Path(__file__).resolve().parents[2] / "benchmarks"
ON_TWO_RANKS = {"accumulation", "lora", "zero0"}  # the engines take other paths on one GPU, so both are covered


@pytest.mark.simulated_gpu  # on a real one, the benchmarks themselves run instead
@pytest.mark.timeout(320)
@pytest.mark.parametrize("name", BENCHMARKS + OPTIONAL)
def test_a_benchmark_runs_and_its_contenders_agree(name):
    command = [sys.executable, FOLDER / "gpu.py", name, f"--ranks={2 if name in ON_TWO_RANKS else 1}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "times mean nothing" in done.stdout
    assert done.stdout.count("losses agree") == done.stdout.count(" against ") > 0


@pytest.mark.parametrize(
    ("losses", "norm"), [([5.0, 4.1], 1.0), ([5.0, float("nan")], 1.0), ([5.0, 4.0], 2.0)], ids=["loss", "nan", "norm"]
)
def test_contenders_that_disagree_fail_the_comparison(monkeypatch, losses, norm):
    monkeypatch.syspath_prepend(FOLDER)
    from gpu_measuring import require_agreement

    peer = SimpleNamespace(losses=[5.0, 4.0], norms=[1.0])
    assert "within 0.00%" in require_agreement(peer, peer)
    with pytest.raises(ValueError, match="disagree"):
        require_agreement(SimpleNamespace(losses=losses, norms=[norm]), peer)
