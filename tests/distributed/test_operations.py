"""Every transport against plain PyTorch, on real processes."""

import math
import os
import random
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from phalanx import distributed
from phalanx.distributed.journal import Journal
from phalanx.distributed.transports.torch_backends import NcclTransport
from phalanx.errors import UsageError
from phalanx.runtime import native
from phalanx.runtime.buffers import BufferPool
from phalanx.runtime.device import pick_device
from support.gpus import on_gpus
from support.ranks import run_ranks
from support.strict import strict_transport

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
ANY_TYPE = [*FLOATS, torch.int64, torch.int16, torch.uint8, torch.bool, torch.complex64]
CPU = torch.device("cpu")


def open_group(kind, *, ranks=None, timeout=30.0, host=False, device=CPU):
    world = distributed.join_world(timeout)
    with strict_transport(kind == "strict"):
        transport = "auto" if kind == "strict" else kind
        members = range(world.size) if ranks is None else ranks
        return distributed.connect(
            world, members, name="data", device=device, transport=transport, timeout=timeout, host=host
        )


def whole_numbers(seed, shape, dtype, device):
    """Small enough that any order of summing is exact in any type; off the allocator's alignment."""
    values = torch.randint(-8, 9, (math.prod(shape) + 1,), generator=torch.Generator().manual_seed(seed))
    return (values > 0 if dtype == torch.bool else values.to(dtype)).to(device)[1:].view(shape)


def interleave(shards, pieces):
    return torch.cat([run for runs in zip(*(shard.split(pieces) for shard in shards), strict=True) for run in runs])


def random_case(group, draw, device):
    """Issues one random operation; returns its work, and the (result, expected) pairs to compare after it."""
    kind = draw.choice(["all_reduce", "all_gather", "reduce_scatter", "broadcast", "transfer", "all_to_all"])
    dtype = draw.choice({"all_reduce": [*FLOATS, torch.int64], "reduce_scatter": FLOATS}.get(kind, ANY_TYPE))
    pieces = tuple(draw.choice([1, 2, 7, 64, 1000, 4097, 150_001]) for _ in range(draw.choice([1, 1, 2, 5])))
    shape = draw.choice([(), (0,), (1,), (3, 5), (1031,), (400_003,)])
    seed, source, rank, size = draw.getrandbits(30), draw.randrange(group.size), group.rank, group.size

    def of(owner, shape=shape):
        return whole_numbers(seed + owner, shape, dtype, device)

    if kind == "all_reduce":
        mine = of(rank)
        return group.all_reduce(mine, what=kind), [(mine, sum(map(of, range(size))))]
    if kind == "broadcast":
        mine = of(rank)
        return group.broadcast(mine, source, what=kind), [(mine, of(source))]
    if kind == "transfer":
        routes = [(a, b) for a in range(size) for b in range(size) for _ in range(draw.randrange(3)) if a != b]
        sends = [(of(index), b) for index, (a, b) in enumerate(routes) if a == rank]
        inbox = [(of(-1), a, index) for index, (a, b) in enumerate(routes) if b == rank]
        work = group.transfer(sends, [(tensor, a) for tensor, a, _ in inbox], what=kind)
        return work, [(tensor, of(index)) for tensor, _, index in inbox]
    if kind == "all_to_all":
        rows = [[draw.choice([0, 1, 5, 50_001]) for _ in range(size)] for _ in range(size)]  # by source, then target
        sent = [of(owner, (sum(rows[owner]), 3)) for owner in range(size)]
        expected = torch.cat([sent[owner].split(rows[owner])[rank] for owner in range(size)])
        output, arriving = of(-1, expected.shape), [row[rank] for row in rows]
        return group.all_to_all(output, sent[rank], arriving, rows[rank], what=kind), [(output, expected)]
    length = (sum(pieces),)
    if kind == "all_gather":
        shard, full = of(rank, length), of(-1, (length[0] * size,))
        expected = interleave([of(owner, length) for owner in range(size)], pieces)
        return group.all_gather(full, shard, pieces, what=kind), [(full, expected), (shard, of(rank, length))]
    accumulate, shard = draw.random() < 0.5, of(-1, length)
    full = interleave([of(rank * size + target, length) for target in range(size)], pieces)
    expected = sum(of(owner * size + rank, length) for owner in range(size)) + shard * accumulate
    return group.reduce_scatter(shard, full, pieces, accumulate=accumulate, what=kind), [(shard, expected)]


def check_random_operations(group, rounds, device=CPU):
    draw = random.Random(group.size)
    for _ in range(rounds):
        in_flight = [random_case(group, draw, device) for _ in range(draw.randint(1, 3))]
        for work, pairs in reversed(in_flight):
            work.wait()
            work.wait()
            for result, expected in pairs:
                assert torch.equal(result, expected)


def random_operations(kind, rounds):
    group = open_group(kind)
    check_random_operations(group, rounds)
    group.close()
    return group.transport_name


@pytest.mark.parametrize("kind", ["torch", "shm", "strict"])
@pytest.mark.parametrize("size", [1, 2, 3, pytest.param(4, marks=pytest.mark.full)])
def test_random_operations_match_plain_pytorch(kind, size):
    assert run_ranks(size, random_operations, kind, 40) == [kind if size > 1 else "solo"] * size


def crowd_two_cores():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    group = open_group("shm")
    check_random_operations(group, 4)
    for step in range(500):
        assert group.exchange(step * group.rank, what="vote") == [step * rank for rank in range(8)]


def test_shm_works_with_eight_ranks_on_two_cores():
    run_ranks(8, crowd_two_cores)


def nccl_calls_on_gloo():
    """The calls that the NCCL transport makes are torch's general ones, so another backend can check them."""
    transport = NcclTransport(dist.new_group(timeout=timedelta(seconds=30), backend="gloo"), CPU)
    group = distributed.Group(transport, Journal("data", range(transport.size)), CPU, 30)
    check_random_operations(group, 25)
    dist.barrier()
    group.close()


def test_the_nccl_transport_arranges_its_buffers_rightly():
    run_ranks(2, nccl_calls_on_gloo)


def operations_on_cuda():
    group = open_group("auto", device=(device := pick_device("cuda", int(os.environ["LOCAL_RANK"]))))
    check_random_operations(group, 20, device)
    with torch.cuda.stream(torch.cuda.Stream()):
        check_random_operations(group, 20, device)
    torch.cuda.synchronize()
    dist.barrier()
    group.close()


@pytest.mark.gpu
@pytest.mark.parametrize("link", ["gloo", "nccl"])
def test_random_operations_on_cuda(link):
    on_gpus(link, operations_on_cuda)


def rounded_sums():
    group = open_group("shm")
    for variant in native.extension.variants():
        native.extension.use_variant(variant)
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            for length in (11, 30_001):
                terms = torch.randn(4, 3 * length, generator=torch.Generator().manual_seed(length)).to(dtype)
                exact = terms[0].float() + terms[1] + terms[2]
                group.all_reduce(total := terms[group.rank].clone(), what="x").wait()
                assert torch.equal(total, exact.to(dtype))
                shard = terms[3].chunk(3)[group.rank].clone()
                group.reduce_scatter(shard, terms[group.rank].clone(), (length,), accumulate=True, what="x").wait()
                assert torch.equal(shard, (exact + terms[3]).to(dtype).chunk(3)[group.rank])


def test_shm_adds_in_fp32_in_rank_order_and_rounds_once():
    run_ranks(3, rounded_sums)


def buffers_after_steps(kind):
    group, pool, works = open_group(kind), BufferPool(CPU), []
    shard = torch.ones(1000, requires_grad=True)
    for _ in range(30):
        full = pool.take(2000, torch.float32)
        works.append(group.all_gather(full, shard, (400, 600), what="x"))
        works[-1].wait()
        works.append(group.reduce_scatter(shard, full, (400, 600), accumulate=True, what="x"))
        works[-1].wait()
        del full
    assert shard._version == 0
    return (pool.nbytes + (group._transport._pool.nbytes if kind == "torch" else 0)) // 8000


@pytest.mark.parametrize("kind", ["torch", "shm", "strict"])
def test_finished_work_lets_buffers_be_reused(kind):
    # Gloo's threads let go of a buffer a moment after the wait, so a few may be in use at once.
    assert max(run_ranks(2, buffers_after_steps, kind)) <= (8 if kind == "torch" else 1)


def exchanges(kind):
    group = open_group(kind, host=True)
    gather, calls = group._transport.all_gather, []
    group._transport.all_gather = lambda *args, **kwargs: calls.append(1) or gather(*args, **kwargs)
    assert group.exchange({"rank": group.rank, "é": None}, what="vote") == [{"rank": r, "é": None} for r in range(3)]
    assert len(calls) == 1
    for length in (1013, 1014, 1015, 300_000):
        assert group.exchange("x" * length * (group.rank == 1), what="vote") == ["", "x" * length, ""]
    return group.transport_name


@pytest.mark.parametrize(("kind", "chosen"), [("torch", "torch"), ("auto", "shm"), ("strict", "shm")])
def test_a_host_group_exchanges_values_of_any_size(kind, chosen):
    assert run_ranks(3, exchanges, kind) == [chosen] * 3


def test_bad_arguments_are_refused_before_any_transport_sees_them():
    group = open_group("auto")
    with pytest.raises(ValueError, match="norm: the tensor is not contiguous"):
        group.all_reduce(torch.ones(4)[::2], what="norm")
    with pytest.raises(ValueError, match=r"cannot sum torch\.bool"):
        group.all_reduce(torch.ones(4).bool(), what="norm")
    with pytest.raises(ValueError, match="add up to 3"):
        group.all_gather(torch.ones(4), torch.ones(4), (1, 2), what="gather")
    with pytest.raises(ValueError, match="no rank 1"):
        group.broadcast(torch.ones(4), 1, what="weights")
    with pytest.raises(ValueError, match="no peer 0"):
        group.transfer([(torch.ones(4), 0)], [], what="send")
    group.close()
    group.close()
    with pytest.raises(UsageError, match="closed"):
        group.all_reduce(torch.ones(4), what="norm")
