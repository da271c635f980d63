"""Groups that span hosts. Here the hosts are only names; tests/cli/test_two_nodes.py keeps them apart."""

import os
import signal
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from test_failures import KEPT, failure_of
from test_operations import check_random_operations, open_group

from phalanx.distributed import connection, consistency
from phalanx.distributed.transports import shm
from phalanx.errors import ConfigError
from phalanx.runtime.buffers import BufferPool
from support.ranks import run_ranks

FULL = pytest.mark.full


def open_across(homes, kind="auto", **options):
    connection.node_identity = lambda: homes[dist.get_rank()]
    return open_group(kind, **options)


def random_operations(homes, rounds):
    group, host = open_across(homes), open_across(homes, host=True)
    check_random_operations(group, rounds)
    assert host.exchange("x" * 3000 * host.rank, what="x") == ["x" * 3000 * rank for rank in range(len(homes))]
    sums = [torch.randn(length, generator=torch.Generator().manual_seed(group.rank)) for length in (99, 30_001)]
    for total in sums:
        group.all_reduce(total, what="x").wait()
    dist.barrier()
    group.close()
    return group.transport_name, torch.cat(sums)


@pytest.mark.parametrize(
    ("homes", "chosen", "rounds"),
    [
        ("aabb", "shm+torch", 20),
        ("abab", "shm+torch", 10),
        ("aab", "torch", 1),
        pytest.param("abba", "torch", 1, marks=FULL),
        pytest.param("aaabbb", "shm+torch", 40, marks=FULL),
        pytest.param("aabbcc", "shm+torch", 40, marks=FULL),
        pytest.param("abcabc", "shm+torch", 40, marks=FULL),
    ],
)
def test_operations_match_plain_pytorch_and_sums_are_equal_to_the_bit(homes, chosen, rounds):
    results = run_ranks(len(homes), random_operations, homes, rounds)
    assert all(name == chosen and torch.equal(sums, results[0][1]) for name, sums in results)


def choices():
    names = [open_across("aabbb", ranks=ranks).transport_name for ranks in ([0, 1, 3, 4], [2, 3], [0, 2])]
    names.append(open_across("aabbb", "torch", ranks=range(4)).transport_name)
    if dist.get_rank() >= 2:
        shm.FOLDER = "/proc"  # which takes no files
    with warnings.catch_warnings(record=True, action="always") as caught:
        check_random_operations(group := open_across("aabbb", ranks=range(4)), 1)
    return [*names, group.transport_name], [str(warning.message) for warning in caught]


def test_each_group_gets_its_own_transport_and_all_give_way_for_one_host():
    (first, [warning]), _, (third, silence), *_ = run_ranks(5, choices)
    assert (first, third) == (["shm+torch", "solo", "torch", "torch", "torch"], ["solo", "shm", *["torch"] * 3])
    assert "rank 2 could not get" in warning and not silence


def buffers_after_steps():
    group, pool, shard = open_across("aabb"), BufferPool(torch.device("cpu")), torch.ones(1000, requires_grad=True)
    for _ in range(30):
        full = pool.take(4000, torch.float32)
        group.all_gather(full, shard, (400, 600), what="x").wait()
        group.reduce_scatter(shard, full, (400, 600), accumulate=True, what="x").wait()
        del full
    return shard._version, pool.nbytes // 16_000, group._transport._pool.nbytes // 8000


@FULL
def test_finished_work_lets_buffers_be_reused():
    assert all(
        version == 0 and ours == 1 and staged <= 8 for version, ours, staged in run_ranks(4, buffers_after_steps)
    )


def lose_the_last_rank(how):
    group = open_across("aabb", timeout=60.0 if how == "dies" else 3.0)
    dist.barrier()
    if group.rank < 3:
        message = failure_of(lambda: group.all_reduce(torch.ones(9), what="the norm"))
        group.close()
        return message
    return os.kill(os.getpid(), signal.SIGKILL) if how == "dies" else KEPT.append(group)


@pytest.mark.parametrize(("how", "cause"), [("dies", "rank 3 died"), pytest.param("stalls", "rank 3 did", marks=FULL)])
def test_a_lost_rank_is_an_error_on_every_host(how, cause):
    *messages, _ = run_ranks(4, lose_the_last_rank, how, may_die=True, limit=40)
    assert all("(shm+torch): the norm failed" in message for message in messages) and cause in messages[2]


def start_with_other_versions():
    if dist.get_rank() == 0:
        del sys.modules["transformers"]
    open_group("auto", host=True)
    if dist.get_rank() == 2:
        consistency._own_version = lambda: {"phalanx": "9.9"}
        torch.__version__ = sys.modules["transformers"].__version__ = "0.1"
    with pytest.raises(ConfigError) as caught:
        open_group("auto", host=True)
    return str(caught.value)


def test_ranks_with_other_versions_are_all_told_which():
    [message] = set(run_ranks(3, start_with_other_versions))
    ours, of_torch, of_transformers = message.split("; ")
    assert "phalanx is" in ours and "9.9 on rank 2" in ours
    assert of_torch.startswith(f"torch is {torch.__version__} on rank 0") and "0.1 on rank 2" in of_torch
    assert "on rank 1" in of_transformers and "on rank 0" not in of_transformers
