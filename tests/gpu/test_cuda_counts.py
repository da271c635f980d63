"""The counts by which a step on the simulated device is compared with FSDP2's."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.simulated_gpu


def test_launches_copies_and_waits_are_counted_as_on_a_gpu():
    from simulated_cuda.counting import counting

    sources, targets = ([torch.full((8,), value, device="cuda") for _ in range(3)] for value in (1.0, 0.0))
    with counting() as counts:
        torch._foreach_copy_(targets, sources)
        total = (targets[0].bfloat16() + targets[2]).cpu()
    assert total.tolist() == [2.0] * 8 and counts.host_waits == 1
    assert counts.launches["aten::_foreach_copy_"] == 1
    assert counts.copied == {"aten::_foreach_copy_": 96, "copy_": 16, "a download": 32}


@pytest.mark.timeout(320)
def test_the_benchmark_runs_and_finds_one_host_wait():
    script = Path(__file__).resolve().parents[2] / "benchmarks" / "gpu_counts.py"
    done = subprocess.run([sys.executable, script, "--tiny"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("host waits: 1 against") == done.stdout.count("losses agree") == 2
