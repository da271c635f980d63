"""Each of NCCL's rules, broken on purpose under the strict transport."""

import pytest
import torch
import torch.distributed as dist
from test_operations import open_group

from phalanx.errors import ClusterError
from support.ranks import run_ranks


def results_appear_at_wait():
    group = open_group("strict")
    total, shard, full, part, grads = torch.ones(3), torch.ones(2), torch.ones(4), torch.ones(2), torch.ones(4)
    shared, inbox, counts = torch.full((2,), float(group.rank)), torch.ones(2), torch.ones(2, dtype=torch.int64)
    works = [
        group.all_reduce(total, what="x"),
        group.all_reduce(counts, what="x"),
        group.all_gather(full, shard, (1, 1), what="x"),
        group.reduce_scatter(part, grads, (2,), accumulate=True, what="x"),
        group.broadcast(shared, 0, what="x"),
        group.transfer([(shard, 1 - group.rank)], [(inbox, 1 - group.rank)], what="x"),
    ]
    group.all_reduce(torch.ones(1), what="x").wait()  # all that was issued before it has now run
    assert all(tensor.isnan().all() for tensor in (total, full, part, grads, inbox)) and counts.eq(-1).all()
    assert shard.eq(1).all() and (shared.isnan() if group.rank else shared.eq(0)).all()
    for work in works:
        work.wait()
    assert total.eq(2).all() and counts.eq(2).all() and full.eq(1).all() and part.eq(3).all()
    assert shared.eq(0).all() and inbox.eq(1).all() and grads.isnan().all()


def writes_in_flight_raise():
    group = open_group("strict")
    for culprit, role in [(0, "an output"), (1, "an input")]:
        for issue in (
            lambda out, source: group.all_gather(out, source[:2], (2,), what="x"),
            lambda out, source: group.reduce_scatter(out[:2], source, (2,), accumulate=False, what="x"),
            lambda out, source: group.transfer([(source, 1 - group.rank)], [(out, 1 - group.rank)], what="x"),
        ):
            tensors = torch.ones(4), torch.ones(4)
            work = issue(*tensors)
            tensors[culprit][1] = 5
            with pytest.raises(ClusterError, match=f"{role} was written while"):
                work.wait()


def work_progresses_without_its_rank_waiting():
    group = open_group("strict")
    tensor = torch.ones(1)
    work = group.all_reduce(tensor, what="x")
    if group.rank == 1:
        work.wait()
    dist.barrier()
    work.wait()
    assert tensor == 2


def a_batch_meets_separate_operations():
    group = open_group("strict")
    mine, inbox = torch.tensor([float(group.rank)]), torch.empty(1)
    for order in (1, -1):
        halves = [([(mine, 0)], []), ([], [(inbox, 0)])][::order]
        for sends, receives in halves if group.rank else [([(mine, 1)], [(inbox, 1)])]:
            group.transfer(sends, receives, what="x").wait()
        assert inbox == 1 - group.rank


def a_send_waits_for_its_receive():
    group = open_group("strict", timeout=1.0)
    group.transfer([(torch.ones(1), 1 - group.rank)], [], what="x")
    with pytest.raises(ClusterError, match="did not come"):
        group.transfer([], [(torch.ones(1), 1 - group.rank)], what="x").wait()


def all_groups_share_one_queue():
    groups = [open_group("strict", timeout=1.0) for _ in range(2)]
    works = [group.all_reduce(torch.ones(1), what="x") for group in groups[:: 1 if dist.get_rank() else -1]]
    with pytest.raises(ClusterError):
        for work in works:
            work.wait()


@pytest.mark.parametrize(
    "rule",
    [
        results_appear_at_wait,
        writes_in_flight_raise,
        work_progresses_without_its_rank_waiting,
        a_batch_meets_separate_operations,
        a_send_waits_for_its_receive,
        all_groups_share_one_queue,
    ],
)
def test_rule(rule):
    run_ranks(2, rule, limit=40)
