"""Training through `phalanx.ps` on GPUs equals one plain process on the workers' samples together."""

import pytest
import torch
from ps.cluster import on_workers
from torch.nn.functional import mse_loss

import phalanx.ps as bps
from phalanx.ps.parallel import DistributedDataParallel
from support.models import CASES
from support.parity import assert_close, sgd, train_plain

pytestmark = pytest.mark.gpu
MLP = CASES["mlp"]
BATCHES = MLP.batches([8, 8, 8])


def train(way):
    torch.cuda.set_device(bps.local_rank() % torch.cuda.device_count())
    net = MLP.model(seed=bps.rank()).cuda()
    model, optimizer = net, sgd(net.parameters())
    if way == "ddp":
        model = DistributedDataParallel(net, device_ids=[torch.cuda.current_device()])
    else:
        optimizer = bps.DistributedOptimizer(optimizer, net.named_parameters())
        bps.broadcast_parameters(net.state_dict(), root_rank=0)
        bps.broadcast_optimizer_state(optimizer, root_rank=0)
    for batch in BATCHES:
        inputs, target = (each[bps.rank() :: bps.size()].cuda() for each in batch)
        optimizer.zero_grad()
        mse_loss(model(inputs), target).backward()
        optimizer.step()
    return {name: value.cpu() for name, value in net.state_dict().items()}


def train_both_ways():
    return [train("optimizer"), train("ddp")]


@pytest.mark.parametrize("layout", [pytest.param((1, 2, 1), marks=pytest.mark.gpu_core), (2, 2, 0)], ids=str)
def test_workers_on_gpus_equal_one_process(layout):
    expected = train_plain(MLP, BATCHES, device="cuda").state
    for states in on_workers(*layout, train_both_ways, env={"BYTEPS_PARTITION_BYTES": "500"}):
        assert_close(states, [expected] * 2)
