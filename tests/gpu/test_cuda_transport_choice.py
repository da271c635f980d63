"""CUDA ranks use NCCL if each has a GPU of its own. If they cannot, one warning says why."""

import os
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from phalanx.errors import PhalanxWarning
from support.gpus import on_gpus
from support.models import CASES
from support.parity import engine_for

pytestmark = pytest.mark.gpu_core


def warnings_of_two_engines(rank_without_nccl=None):
    """Returns the warnings from starting two engines, each with several process groups on GPUs."""
    config = {"device": "cuda", "zero": {"stage": 3, "replicas": 2}}
    with (
        warnings.catch_warnings(record=True) as said,
        mock.patch.object(dist, "is_nccl_available", lambda: dist.get_rank() != rank_without_nccl),
    ):
        warnings.simplefilter("always")
        for _ in range(2):
            engine_for(CASES["mlp"], transport="torch", config=config).close()
    return [str(each.message) for each in said if each.category is PhalanxWarning]


def test_ranks_that_share_a_gpu_get_one_warning_with_the_way_forward():
    [message], *others = on_gpus("gloo", warnings_of_two_engines, ranks=4)
    assert all(words in message for words in ("fall back to Gloo", "ranks 0 and 1 share a GPU", "--nproc gpu"))
    assert others == [[]] * 3


def test_one_torch_without_nccl_moves_all_ranks_to_gloo_with_one_warning():
    [message], [] = on_gpus("gloo", warnings_of_two_engines, rank_without_nccl=1)
    assert "rank 1's torch was built without NCCL. Install" in message


def test_ranks_on_nccl_get_no_warning():
    assert on_gpus("nccl", warnings_of_two_engines) == [[], []]


SCRIPT = """
import sys, torch, phalanx
model = torch.nn.Linear(2, 2)
with phalanx.Engine(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn=torch.nn.functional.mse_loss) as engine:
    engine.train_step(torch.ones(1, 2), torch.ones(1, 2))
    used = [torch.cuda.max_memory_allocated(index) > 0 for index in range(2)]
    sys.stdout.write(f"rank {engine.rank} on {engine.device} used {used}\\n")
"""


def test_the_launcher_gives_each_rank_its_own_gpu_and_none_touches_another(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "phalanx", "run", "--nproc", "2", "script.py"]
    paths = os.pathsep.join(map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    env = os.environ | {"PYTHONPATH": paths}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "Gloo" not in done.stderr, done.stderr
    assert "rank 0 on cuda:0 used [True, False]" in done.stdout and "rank 1 on cuda:1 used [False, True]" in done.stdout
