"""Faults on NCCL, whose operations return at once and leave the waiting to the GPU."""

import pytest
import torch
from failures import faults
from failures.unwatched import unwatched

from phalanx.diagnose.doctor import examine
from support.gpus import on_backend

pytestmark = pytest.mark.gpu
KINDS = {"exception": "rank_exception", "sigkill": "rank_killed", "loop": "missing_rank", "oom": "cuda_oom"}


def train(layout, fault, folder):
    faults.FAULTS["oom"] = lambda: torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
    on_backend("nccl", faults.train, (layout, fault, 1, folder, 20 if fault == "loop" else 600, "cuda"), {})


@pytest.mark.parametrize(
    ("fault", "layout"),
    [*((fault, "pair") for fault in KINDS), pytest.param("exception", "pipeline", marks=pytest.mark.gpu_core)],
)
def test_a_fault_on_nccl_ends_the_job_and_names_its_rank(fault, layout, tmp_path):
    with unwatched(faults.LAYOUTS[layout][0], tmp_path, train, layout, fault, tmp_path) as job:
        assert 0 not in job.wait(), job.said
    [finding] = examine([str(tmp_path)]).findings
    assert (finding.kind, finding.ranks, finding.step) == (KINDS[fault], (1,), faults.FAULTY_STEP), job.said
