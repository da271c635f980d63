"""The simulated NCCL blocks where the real one does, and nowhere else."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from simulated_cuda.reports import collecting_reports
from support.models import CASES
from support.parity import adamw, check_parity
from support.ranks import run_ranks

pytestmark = [pytest.mark.gpu_core, pytest.mark.simulated_gpu]
A_WHILE = 0.5  # seconds, in which something that is not blocked would end


def ones(size=4):
    return torch.ones(size, device="cuda")


def connected():
    """Returns an NCCL group with a GPU for each rank. `dist.barrier()` stays on Gloo, and waits for no GPU."""
    torch.cuda.set_device(dist.get_rank())
    group = dist.new_group(backend="nccl", timeout=timedelta(seconds=60))
    dist.barrier(group)
    return group


def transfer(group, *calls):
    [work] = dist.batch_isend_irecv([dist.P2POp(call, tensor, peer, group) for call, tensor, peer in calls])
    return work


def the_host_runs_ahead_of_a_late_peer():
    group, tensor = connected(), ones()
    torch.manual_seed(0)
    if dist.get_rank() == 1:
        dist.barrier()
    work = dist.all_reduce(tensor, group=group, async_op=True)
    work.wait()
    picked = functional.embedding(tensor.long(), torch.arange(6.0, device="cuda").view(3, 2))
    noise = torch.rand(4, device="cuda") + picked.sum(1)
    result, done = picked.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()
    if dist.get_rank() == 0:
        assert not work.is_completed() and not done.query()
        with torch.cuda.stream(torch.cuda.Stream()):
            assert ones().sum().item() == 4  # Another stream is not held up.
        dist.barrier()
    done.synchronize()
    assert work.is_completed() and result.tolist() == [[4, 5]] * 4
    dist.all_gather_object(both := [None, None], noise.tolist())
    assert both[0] == both[1]


def a_queued_kernel_fails_at_the_next_wait():
    group, tensor = connected(), ones()
    if dist.get_rank() == 1:
        dist.barrier()
    dist.all_reduce(tensor, group=group)
    if dist.get_rank() == 0:
        functional.embedding(tensor.long(), ones().view(2, 2))
        dist.barrier()
        with pytest.raises(RuntimeError, match="CUDA error: index out of range"):
            torch.cuda.synchronize()
    dist.barrier()


def a_send_waits_for_its_receive_and_holds_up_what_follows():
    group, tensor = connected(), ones() * dist.get_rank()
    if dist.get_rank() == 1:
        works = [transfer(group, (dist.isend, tensor, 0)), dist.broadcast(tensor, 1, group, async_op=True)]
        time.sleep(A_WHILE)
        assert not any(work.is_completed() for work in works)
    dist.barrier()
    if dist.get_rank() == 0:
        works = [transfer(group, (dist.irecv, tensor, 1)), dist.broadcast(ones(), 1, group, async_op=True)]
    works[1].wait()  # The first is then done too.
    assert tensor.tolist() == [1] * 4 and works[0].is_completed()


def a_batch_sends_and_receives_at_once():
    group, peer, inbox = connected(), 1 - dist.get_rank(), ones()
    transfer(group, (dist.isend, ones() * dist.get_rank(), peer), (dist.irecv, inbox, peer)).wait()
    assert inbox.tolist() == [peer] * 4


def abort_waits_for_nobody_and_frees_the_stream():
    group = connected()
    if dist.get_rank() == 0:
        dist.all_reduce(ones(), group=group)
        assert not torch.cuda.current_stream().query()
        dist.distributed_c10d._abort_process_group(group)
        assert ones().sum() == 4
    dist.barrier()


def two_ranks_may_not_share_a_gpu():
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(ones(), group=dist.new_group(backend="nccl"))


def training_is_the_same_when_kernels_are_queued():
    """With no patience, every kernel behind an unfinished collective takes the path that a late peer causes."""
    from simulated_cuda.extension import device

    device.set_patience(timedelta(0))
    zero = {"stage": 3, "offload_params": "cpu"}
    layout = {"transport": "torch", "unit": 3000, "config": {"zero": zero, "activation_checkpointing": True}}
    check_parity(CASES["llama"], [layout], rows=(4, 3), make_optimizer=adamw, device="cuda")
    dist.all_gather_object(counts := [None, None], device.queued_kernel_count())
    assert sum(counts) > 0


@pytest.mark.parametrize(
    "rule",
    [
        the_host_runs_ahead_of_a_late_peer,
        a_queued_kernel_fails_at_the_next_wait,
        a_send_waits_for_its_receive_and_holds_up_what_follows,
        a_batch_sends_and_receives_at_once,
        abort_waits_for_nobody_and_frees_the_stream,
        two_ranks_may_not_share_a_gpu,
        training_is_the_same_when_kernels_are_queued,
    ],
)
def test_rule(rule):
    run_ranks(2, rule)


def destroy_before_a_peer(shares_a_node, flag):
    """Returns whether rank 0's destroy ended before rank 1 began its own."""
    os.environ["NCCL_HOSTID"] = "node" if shares_a_node else f"node{dist.get_rank()}"
    group = connected()
    deadline = time.monotonic() + (A_WHILE if shares_a_node else 30)
    while dist.get_rank() == 1 and not flag.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    has_ended = flag.exists()
    dist.destroy_process_group(group)
    flag.touch()
    return has_ended


@pytest.mark.parametrize("shares_a_node", [True, False])
def test_destroy_waits_for_the_ranks_of_its_node_only(shares_a_node, tmp_path):
    assert run_ranks(2, destroy_before_a_peer, shares_a_node, tmp_path / "flag")[1] != shares_a_node


def issue_in_different_orders():
    group, tensors = connected(), [ones(3), ones(5)]
    with collecting_reports() as reports:
        dist.all_reduce(tensors[dist.get_rank()], group=group)
        with pytest.raises(RuntimeError, match="NCCL mismatch"):
            torch.cuda.synchronize()
        return reports.take()


def test_collectives_in_different_orders_are_reported():
    [first], [second] = run_ranks(2, issue_in_different_orders)
    assert "rank 0 issued all_reduce of 3 Float, and rank 1 issued all_reduce of 5 Float" in first
    assert "rank 1 issued all_reduce of 5 Float" in second
