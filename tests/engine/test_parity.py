"""Every stage and transport, on 1 to 4 ranks, against one plain PyTorch process."""

import pytest
import torch

from support.gpus import BACKENDS, on_gpus
from support.models import CASES
from support.parity import STAGES, TRANSPORTS, adamw, check_parity, sgd
from support.ranks import run_ranks

ACCUMULATING = {"micro_batch_size": 2, "clip_grad_norm": 0.5}
RECOMPUTING = {**ACCUMULATING, "activation_checkpointing": True}


def every_stage(transport):
    """Accumulation has units of a whole block, since each of a layer's would cost Gloo a millisecond a round."""
    variants = {"unit": 1}, {"unit": 100, "config": RECOMPUTING}
    return [{"stage": stage, "transport": transport, **variant} for stage in STAGES for variant in variants]


def matrix():
    """`make test` runs each model on every transport and number of ranks; `make test-all` runs the product."""
    for row, model in enumerate(CASES):
        yield model, 1, "torch"
        for column, ranks in enumerate((2, 3, 4)):
            for index, transport in enumerate(TRANSPORTS):
                quick = model == "mlp" or index == (row + column) % len(TRANSPORTS)
                yield pytest.param(model, ranks, transport, marks=[] if quick else pytest.mark.full)


@pytest.mark.parametrize(("model", "ranks", "transport"), list(matrix()))
def test_every_stage_equals_one_process(model, ranks, transport):
    run_ranks(ranks, check_parity, CASES[model], every_stage(transport))


@pytest.mark.parametrize("model", CASES)
def test_fused_adamw_equals_one_process(model):
    layouts = [
        {"stage": stage, "transport": "shm", "unit": unit, "config": ACCUMULATING}
        for stage in STAGES
        for unit in (None, 3000)
    ]
    run_ranks(3, check_parity, CASES[model], layouts, make_optimizer=adamw)


def test_idle_ranks_run_the_same_script_and_get_the_same_results():
    layouts = [{"stage": stage, "config": {"data_size": size, **ACCUMULATING}} for stage in STAGES for size in (1, 2)]
    run_ranks(3, check_parity, CASES["gpt2"], layouts)


def test_plain_python_needs_no_process_group():
    check_parity(CASES["mlp"], [{"stage": stage} for stage in STAGES], make_optimizer=adamw)
    assert not torch.distributed.is_initialized()


def by_both_optimizers(case, layouts):
    for make_optimizer in (sgd, adamw):
        check_parity(case, layouts, device="cuda", make_optimizer=make_optimizer)


@pytest.mark.gpu
@pytest.mark.parametrize("link", BACKENDS)
@pytest.mark.parametrize("model", CASES)
def test_every_stage_equals_one_process_on_cuda(model, link):
    layouts = every_stage("torch")
    if link == "nccl":  # ranks that share a GPU take turns on it, at every operation
        layouts = layouts[1::2] if model in ("mlp", "llama") else layouts[-1:]
    on_gpus(link, by_both_optimizers, CASES[model], layouts)
