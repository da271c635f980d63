"""bf16 and fp16 on CUDA, at every stage and in every offload mode, against a plain loop with fp32 master weights."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist

from phalanx.model.precision import DTYPES
from support.gpus import CORE_ON_NCCL, on_gpus
from support.models import CASES
from support.parity import STAGES, History, adamw, assert_same_history, engine_for, history_of, plain_update, share

pytestmark = pytest.mark.gpu
SCALE = 256


def train_mixed(case, batches, precision, device):
    """Trains with fp32 master weights. Each rank's gradient is rounded as on that rank, and they are summed in fp32."""
    master, history = case.model().to(device), History()
    optimizer, scale = adamw(master.parameters()), SCALE if precision == "fp16" else 1
    for inputs, target in batches:
        model, total = copy.deepcopy(master).to(DTYPES[precision]), 0
        for x, y in zip(*(each.to(device).chunk(dist.get_world_size()) for each in (inputs, target)), strict=True):
            loss = case.loss_fn(model(x.to(DTYPES[precision])).float(), y) / dist.get_world_size()
            grads, total = torch.autograd.grad(loss * scale, list(model.parameters())), total + loss
            for parameter, grad in zip(master.parameters(), grads, strict=True):
                parameter.grad = grad.float() / scale + (0 if parameter.grad is None else parameter.grad)
        plain_update(master, optimizer, history, total)
    return history


def check_every_mode(precision, modes):
    case = CASES["mlp"]
    batches = case.batches([8, 8, 8])
    for zero in modes:
        config = {"zero": zero, "precision": precision, "grad_dtype": "fp32", "loss_scale": {"initial": SCALE}}
        with engine_for(case, adamw, transport="torch", unit=100, config={**config, "device": "cuda"}) as engine:
            history = history_of(engine, [engine.train_step(*share(batch, engine)) for batch in batches])
        assert_same_history(history, train_mixed(case, batches, precision, engine.device), str(zero))


@pytest.mark.parametrize("link", ["alone", "gloo", CORE_ON_NCCL])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_equals_a_plain_mixed_loop(precision, link, tmp_path):
    tiers = ("none", "cpu", "disk")
    modes = [
        {"stage": stage, "offload_optimizer": optimizer, "offload_params": parameters, "offload_dir": tmp_path}
        for stage, optimizer, parameters in itertools.product(STAGES, tiers, tiers)
        if stage == 3 or parameters == "none"
    ]
    take_turns = link == "nccl" and torch.cuda.device_count() == 1  # on one GPU, at every operation, which is slow
    on_gpus(link, check_every_mode, precision, modes[1::4] if take_turns else modes)
