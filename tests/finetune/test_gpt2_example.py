"""examples/gpt2_offload.py, on a tiny GPT-2."""

import contextlib
import io
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file

from support.pretrained import assert_same_bits
from support.ranks import run_ranks

SCRIPT = Path(__file__).parents[2] / "examples" / "gpt2_offload.py"


def assert_trained_and_reloaded(printed, steps):
    assert re.findall(r"^step (\d+): loss \d", printed, re.MULTILINE) == [str(step) for step in steps]
    in_engine, reloaded = map(float, re.search(r"([\d.]+) in the engine, and ([\d.]+) after", printed).groups())
    assert in_engine == pytest.approx(reloaded, abs=0.01)  # fp16 against fp32


def run_script(model, *jobs):
    printed = []
    for folder, steps in jobs:
        sys.argv[1:] = [str(folder), "--model", model, "--steps", str(steps)]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(SCRIPT))
        printed.append(output.getvalue())
    return printed


def test_the_job_trains_resumes_and_exports(tmp_path):
    model = tiny.save(tmp_path / "base", "gpt2", resid_pdrop=0.1)
    jobs = [(tmp_path / "unbroken", 6), (tmp_path / "resumed", 5), (tmp_path / "resumed", 6)]
    (unbroken, _, resumed), _ = run_ranks(2, run_script, model, *jobs)
    assert_trained_and_reloaded(unbroken, range(1, 7))
    assert_trained_and_reloaded(resumed, [5, 6])
    base, *trained = (
        load_file(tmp_path / name / "model.safetensors") for name in ("base", "unbroken/model", "resumed/model")
    )
    assert_same_bits(*trained)
    assert not any(torch.equal(base[key], trained[0][key]) for key in base)


@pytest.mark.full
def test_the_job_runs_under_the_launcher(tmp_path):
    launch = [sys.executable, "-m", "phalanx", "run", "--nproc", "2", SCRIPT]
    ended = subprocess.run(
        [*launch, "out", "--model", tiny.save(tmp_path / "base", "gpt2")], cwd=tmp_path, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    assert_trained_and_reloaded(ended.stdout, range(1, 9))
