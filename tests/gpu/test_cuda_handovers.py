"""Work that is handed to another stream or thread is ordered, and costs the host no more waits than it needs."""

import pytest
import torch
import torch.distributed as dist
from gpu.test_cuda_streams import waits_for_the_gpu
from ps.cluster import on_workers
from torch import nn

import phalanx.ps as bps
from phalanx.distributed import connect, join_world
from phalanx.errors import UsageError
from support.gpus import on_gpus
from support.parity import adamw, sgd, start_engine

pytestmark = pytest.mark.gpu
DELAY = 20_000_000  # cycles of the GPU, about 10 ms


def wait_on_another_stream():
    device = torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)
    group = connect(join_world(60), range(2), name="data", device=device, transport="torch", timeout=60)
    full, shard = torch.empty(6, device=device), torch.arange(3.0, device=device) + 10 * group.rank
    work = group.all_gather(full, shard, (2, 1), what="an all-gather through a staging buffer")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        work.wait()
    torch.zeros(6, device=device)  # it takes the staging buffer's memory
    torch.cuda.synchronize()
    return full.tolist()


def test_a_collective_may_be_waited_for_on_another_stream_than_it_was_issued_on():
    assert on_gpus("nccl", wait_on_another_stream) == [[0, 1, 10, 11, 2, 12]] * 2


def save_swapped_weights_from_a_side_stream(folder):
    model = nn.Linear(8, 8)
    with start_engine(model, adamw(model.parameters()), config={"device": "cuda", "precision": "bf16"}) as engine:
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            model.weight.data = torch.full_like(model.weight, 3)  # as when averaged weights are swapped in
            engine.save(folder, wait=False)
            engine.load(folder)
            weight = engine.full_state_dict()["weight"]
        torch.cuda.current_stream().wait_stream(side)
    return weight


def test_a_background_save_reads_only_what_the_scripts_stream_has_finished(tmp_path):
    [weight] = on_gpus("alone", save_swapped_weights_from_a_side_stream, tmp_path)
    assert weight.eq(3).all()


def waits_of_an_average():
    torch.cuda.set_device(bps.local_rank() % torch.cuda.device_count())
    model, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8))).cuda(), torch.ones(2, 4, device="cuda")
    optimizer = bps.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
    model(x).sum().backward()
    for push in optimizer._ps_averager._pushes.values():
        push.pending.request.future.result()  # so that the thread that stages them waits no more
    with waits_for_the_gpu() as said:
        optimizer.synchronize()

    model(x).sum().backward()
    torch.cuda.synchronize()  # or the change would race with the gradient's download
    model[5].bias.grad.data.mul_(2)
    with pytest.raises(UsageError, match=r"gradient of 5\.bias was changed"):
        optimizer.synchronize()
    return len(said)


def test_the_parameter_server_checks_all_gradients_with_one_wait():
    assert on_workers(1, 2, 0, waits_of_an_average) == [1, 1]
