"""A whole Lightning script under each launcher, and what the doctor and the report make of its run."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lit.modules import run

from support.parity import assert_close
from support.ranks import run_ranks

SCRIPT = str(Path(__file__).with_name("script.py"))
PHALANX = [sys.executable, "-m", "phalanx"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


def finish(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=170, check=False)


@pytest.mark.parametrize(
    ("launcher", "devices"),
    [
        pytest.param([sys.executable], 2, marks=pytest.mark.slow, id="python"),
        pytest.param([*PHALANX, "run", "--nproc", "2"], 1, marks=pytest.mark.full, id="phalanx run"),
        pytest.param([*TORCHRUN, "--nproc-per-node", "2"], 2, marks=pytest.mark.full, id="torchrun"),
    ],
)
def test_a_script_with_lightnings_defaults_equals_one_process(launcher, devices, tmp_path):
    done = finish(*launcher, SCRIPT, tmp_path, devices)
    assert done.returncode == 0, done.stderr
    (expected,) = run_ranks(1, run, None, tmp_path / "stock", shuffle=False)
    assert_close(dict(torch.load(tmp_path / "weights.pt")), expected["weights"])
    assert [path.name for path in tmp_path.glob("lightning_logs/*/checkpoints/*.ckpt")] == ["epoch=1-step=8.ckpt"]
    if launcher == [sys.executable]:
        lines = [json.loads(line) for line in (tmp_path / "_phalanx/metrics.jsonl").read_text().splitlines()]
        assert_close([line["loss"] for line in lines if "validation_loss" not in line], expected["losses"])
        assert_close(lines[-1]["validation_loss"], expected["epochs"][-1]["val_loss"])
        assert finish(*PHALANX, "report", tmp_path).returncode == 0


@pytest.mark.full
def test_the_watchdog_ends_a_hang_and_the_doctor_names_the_rank(tmp_path):
    assert finish(sys.executable, SCRIPT, tmp_path, 2, "hang").returncode != 0
    said = finish(*PHALANX, "doctor", tmp_path).stdout
    assert "rank 1" in said and "on_train_batch_start" in said, said
