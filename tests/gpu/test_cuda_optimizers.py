"""Muon and int8 state on two GPUs. The tests in tests/engine have the other layouts."""

import pytest
from engine.test_optimizer_owners import MLP, check_muon, layouts, script_muon, zero
from engine.test_optimizer_state import check_layouts

from support.gpus import on_gpus

pytestmark = [pytest.mark.gpu, pytest.mark.gpu_core]


def muon_and_small_state(folder):
    check_muon(MLP, layouts(zero(3), transport="torch"), script_muon, device="cuda")
    check_layouts(MLP, [{"device": "cuda", **zero(3)}], folder)


def test_muon_equals_torchs_and_small_state_resumes(tmp_path):
    on_gpus("nccl", muon_and_small_state, tmp_path)
