"""The example's job: marks, a skip, shared weights, samples that do not divide, and idle ranks."""

import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from support.models import Case
from support.parity import assert_close, assert_same_history, engine_for, history_of, train_plain
from support.ranks import run_ranks

SCRIPT = Path(__file__).parents[2] / "examples" / "three_stages.py"


def incident():
    build = runpy.run_path(SCRIPT)["ThreeStages"]
    case = Case(build, lambda samples, generator: tuple(torch.randn(2, samples, 50, generator=generator)), F.mse_loss)
    batches = case.batches([503] * 2)
    reference, printed = train_plain(case, batches), {}
    for policy, transport in (("transmit", "strict"), ("replicate", "shm")):
        for micro_batches in (1, 4, 7):
            config = {"pipeline": {"size": 3, "shared_params": policy}, "data_size": 1}
            config["micro_batch_size"] = -(-503 // micro_batches)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                engine = engine_for(case, transport=transport, config=config)
            with engine:
                assert [str(w.message) for w in caught] == [
                    "data_size is 1 and pipeline.size 3, so 7 of the 10 ranks are idle"
                ] * engine.is_main
                history = history_of(engine, [engine.train_step(*batch) for batch in batches])
                assert_same_history(history, reference, str(config))
                kept = [name for name, p in engine.model.named_parameters() if "another" not in repr(p)]
                printed[policy] = repr(engine), kept, engine.idle
            assert_close(engine.model.state_dict(), reference.state)
    return printed


def test_the_incidents_job_equals_plain_pytorch():
    ranks = run_ranks(10, incident)
    assert [rank["transmit"][2] for rank in ranks] == [False] * 3 + [True] * 7
    layer = ["layer.weight", "layer.bias"]
    assert [rank["transmit"][1] for rank in ranks] == [["mixing"], layer, ["closing"], *[[]] * 7]
    assert [rank["replicate"][1] for rank in ranks[:3]] == [["mixing"], ["mixing", *layer], ["closing", *layer]]
    assert ranks[0]["transmit"][0].splitlines()[2:] == [
        "  stage 0 on rank 0, from the start: 2,500 parameters",
        "    to stage 1: relu float32[72, 50]",
        "    to stage 2: matmul float32[72, 50]",
        "  stage 1 on rank 1, from mark 1 (layer): 5,050 parameters",
        "    to stage 2: layer float32[72, 50]",
        "  stage 2 on rank 2, from mark 2 (layer): 5,050 parameters",
        "  layer.bias is transmitted to stage 2",
        "  layer.weight is transmitted to stage 2",
        "  mixing is transmitted to stage 1",
    ]
    assert "mixing is replicated in stages 0, 1" in ranks[0]["replicate"][0]


@pytest.mark.full
def test_the_example_learns_the_same_alone_and_on_ten_ranks():
    def losses(*launcher):
        printed = subprocess.run([sys.executable, *launcher, SCRIPT], check=True, capture_output=True, text=True).stdout
        return [float(word) for word in printed.rpartition("losses:")[2].split()]

    alone = losses()
    assert alone[-1] < alone[0] / 2
    assert losses("-m", "phalanx", "run", "--nproc", "10") == pytest.approx(alone, abs=1.5e-4)  # four printed decimals
