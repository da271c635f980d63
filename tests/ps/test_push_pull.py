import random
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ps.cluster import on_workers, run_job

import phalanx
import phalanx.ps as bps
from support.parity import assert_close
from support.ranks import run_ranks

# Nodes, workers on each, and spare servers.
LAYOUTS = [(3, 1, 0), (2, 2, 1), (1, 3, 2)]
SMALL_PARTS = {"BYTEPS_PARTITION_BYTES": "1000"}
TYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.float8_e4m3fn]
TYPES += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
SHAPES = [(), (0,), (2, 0, 3), (1,), (7, 5), (1500,)]


def noise(seed, shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=generator, dtype=dtype if dtype.is_complex else torch.float64).to(dtype)
    return torch.randint(-20 * dtype.is_signed, 20, shape, generator=generator).to(dtype)


def _types_and_shapes():
    cases = [(dtype, shape, average) for dtype in TYPES for shape in SHAPES for average in (True, False)]
    random.Random(bps.rank()).shuffle(cases)
    handles = {case: bps.push_pull_async(noise(bps.rank(), *case[1::-1]), case[2], str(case)) for case in cases}
    return {case: bps.synchronize(handle) for case, handle in handles.items()}


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_hazard_18_tensors_of_any_type_and_shape_are_matched_by_name(layout):
    results = on_workers(*layout, _types_and_shapes, env=SMALL_PARTS)
    for (dtype, shape, average), found in results[0].items():
        wide = torch.complex128 if dtype.is_complex else torch.float64
        exact = sum(noise(rank, shape, dtype).to(wide) for rank in range(len(results))) / len(results) ** average
        assert (found.dtype, found.shape) == (dtype, shape)
        if dtype.is_floating_point or dtype.is_complex:
            rounding = 4 * torch.finfo(dtype).eps  # of a node's sum, and of the whole
            torch.testing.assert_close(found.to(wide), exact, rtol=rounding, atol=rounding)
        else:
            assert torch.equal(found.to(wide), exact.floor())
        assert all(torch.equal(result[dtype, shape, average].to(wide), found.to(wide)) for result in results)


def _forms():
    rank, found = bps.rank(), {}
    found["info"] = rank, bps.size(), bps.local_rank(), bps.local_size()
    bps.declare("kept")
    mine = noise(rank, (40, 30)).t()[::2]
    found["new"] = bps.push_pull(mine, name="kept")
    assert torch.equal(mine, noise(rank, (40, 30)).t()[::2])
    handle = bps.push_pull_async(mine, name="kept", priority=3)
    mine.zero_()
    while not bps.poll(handle):
        time.sleep(0.001)
    found["async"] = bps.synchronize(handle)
    assert bps.poll(handle) and bps.synchronize(handle) is None
    mine = noise(rank, (40, 30)).t()[::2]
    assert bps.synchronize(bps.ops.push_pull_async_inplace(mine)) is mine
    found["in place"] = mine
    found["sum"] = bps.push_pull_inplace(torch.nn.Parameter(torch.tensor(rank + 1.0)), average=False).item()
    found["fp16"] = bps.push_pull(torch.full((3,), 60000.0), name="large", compression=bps.Compression.fp16)
    found["narrow"] = bps.push_pull(torch.tensor([127, -128], dtype=torch.int8), name="narrow")
    with torch.inference_mode():
        found["inference"] = bps.push_pull_inplace(torch.tensor(float(rank))).item()
    weight = torch.ones(3, requires_grad=True)
    bps.push_pull(weight * (rank + 1), name="through").mul_(rank).sum().backward()
    return found | {"gradient": weight.grad}


def test_each_form_of_push_pull():
    average = sum(noise(rank, (40, 30)) for rank in range(4)).t()[::2] / 4
    for rank, found in enumerate(on_workers(2, 2, 1, _forms, env=SMALL_PARTS)):
        assert (found["info"], found["sum"], found["inference"]) == ((rank, 4, rank % 2, 2), 10, 1.5)
        assert_close([found["new"], found["async"], found["in place"]], [average] * 3)
        assert_close(found["fp16"], torch.full((3,), 60000.0))
        assert found["narrow"].tolist() == [127, -128]
        assert_close(found["gradient"], torch.full((3,), 1.5 * (rank + 1)))


def _jittered(seed):
    pauses, handles = random.Random(seed + bps.rank()), []
    for index in range(8):
        time.sleep(pauses.random() / 100)
        handles.append(bps.push_pull_async(noise(bps.rank() + 10 * index, (3000,)) * 10**index, name=str(index)))
    return torch.cat([bps.synchronize(handle) for handle in handles])


def test_sums_are_repeatable_whatever_the_timing_and_the_credit():
    envs = {0: SMALL_PARTS, 100: SMALL_PARTS | {"BYTEPS_SCHEDULING_CREDIT": "1"}}
    first, *rest = (result for seed, env in envs.items() for result in on_workers(4, 1, 1, _jittered, seed, env=env))
    assert all(torch.equal(first, other) for other in rest)


def _one_large():
    bps.push_pull(torch.ones(1 << 20), name="large")
    return bps.ops.current_session().connection.progress_thread.summed_bytes


def test_servers_and_workers_sum_the_papers_shares():
    n, k = 4, 2
    whole = n * n + k * n - 2 * k
    shares = [(n - k) / whole] * n + [2 * (n - 1) / whole] * k
    summed = run_job(n, 1, k, _one_large, env={"BYTEPS_PARTITION_BYTES": "50000"})[:-1]
    assert summed == pytest.approx([share * (4 << 20) for share in shares], abs=8)


def _attempt(*arguments, **options):
    with pytest.raises(phalanx.UsageError) as caught:
        bps.push_pull(*arguments, **options)
    return str(caught.value)


def _wrong_sizes():
    is_odd = bps.rank() == 1
    bps.push_pull(torch.ones(3), name="changed")
    messages = [
        _attempt(torch.ones(4), name="changed"),
        _attempt(torch.ones(5000 if is_odd else 3), name="size"),
        _attempt(torch.ones((2, 3) if is_odd else (3, 2)), name="shape"),
        _attempt(torch.ones(3, dtype=torch.int32 if is_odd else torch.float32), name="type"),
        _attempt(torch.ones(3), average=is_odd, name="operation"),
    ]
    return messages, bps.push_pull(torch.tensor(bps.rank()), average=False, name="afterwards").item()


@pytest.mark.parametrize("layout", [(3, 1, 1), (1, 3, 0)], ids=str)
def test_hazard_18_a_wrong_size_is_an_error_that_names_the_tensor(layout):
    for (changed, size, shape, dtype, operation), afterwards in on_workers(*layout, _wrong_sizes, env=SMALL_PARTS):
        assert "'changed' was float32 [3] before" in changed and "now has float32 [4]" in changed
        assert size.startswith("'size' differs: rank ") and "float32 [5000]" in size and "float32 [3]" in size
        assert "'shape' differs" in shape and "'type' differs" in dtype and "a sum of float32 [3]" in operation
        assert afterwards == 3


def _broadcasts():
    rank = bps.rank()
    state = {str(dtype): noise(rank, (900,), dtype) for dtype in TYPES}
    state |= {"flag": torch.tensor(rank == 1), "none": torch.ones(0), "strided": noise(rank, (4, 6)).t()}
    state["odd"] = torch.tensor([-0.0, float("inf"), rank])
    bps.broadcast_parameters(dict(reversed(state.items())) if rank else state, root_rank=1)
    bps.broadcast_parameters(listed := [noise(rank, (2,))], root_rank=2)
    function = bps.broadcast_object((lambda: f"from {rank}") if rank == 2 else None, root_rank=2, name="f")
    return state, listed, function(), bps.broadcast_object({"epoch": rank})


def test_broadcasts_are_exact():
    for state, listed, called, obj in on_workers(3, 1, 1, _broadcasts, env=SMALL_PARTS):
        for dtype in TYPES:
            assert torch.equal(state[str(dtype)].view(torch.uint8), noise(1, (900,), dtype).view(torch.uint8))
        assert state["flag"] and str(state["odd"].tolist()) == "[-0.0, inf, 1.0]"
        assert torch.equal(state["strided"], noise(1, (4, 6)).t()) and torch.equal(listed[0], noise(2, (2,)))
        assert (called, obj) == ("from 2", {"epoch": 0})


def _in_a_group():
    totals = []
    for _ in range(2):
        bps.init()
        totals.append(bps.push_pull(torch.tensor(bps.rank() + 1), average=False, name="x").item())
        bps.shutdown()
    dist.all_reduce(total := torch.tensor(1))
    return totals, total.item(), bps.size()


def test_an_existing_process_group_is_used_and_left_as_it_was():
    assert run_ranks(3, _in_a_group) == [([6, 6], 3, 3)] * 3


def _from_a_thread():
    first, second = ("a", "b") if bps.rank() else ("b", "a")
    bps.session.CHECK_SECONDS = 0.1
    late = threading.Timer(10 * bps.session.CHECK_SECONDS, bps.push_pull, [torch.ones(1)], {"name": second})
    late.start()
    found = bps.push_pull(torch.ones(1), name=first).item()
    late.join()
    return found


def test_workers_that_wait_for_their_own_threads_are_left_alone():
    assert on_workers(2, 1, 0, _from_a_thread) == [1, 1]


def _mixed_devices():
    tensors = [noise(bps.rank(), (3000,)).cuda(), torch.tensor(bps.rank()), noise(bps.rank(), (5,)).half().cuda()]
    handles = [bps.push_pull_async(tensor, name=str(index)) for index, tensor in enumerate(tensors)]
    found = [bps.synchronize(handle) for handle in handles]
    assert [each.device for each in found] == [each.device for each in tensors]
    return [each.cpu() for each in found]


@pytest.mark.gpu
def test_cpu_scalars_among_gpu_tensors():
    small = ((noise(0, (5,)).half().float() + noise(1, (5,)).half().float()) / 2).half()
    for found in on_workers(2, 1, 1, _mixed_devices):
        assert_close(found, [(noise(0, (3000,)) + noise(1, (3000,))) / 2, torch.tensor(0), small])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bps.push_pull(torch.ones(1)), "push_pull needs a name"),
        (lambda: bps.push_pull(0.5, name="x"), "needs a tensor, not float"),
        (lambda: bps.push_pull(torch.ones(1).to_sparse(), name="x"), "needs a dense tensor"),
        (lambda: bps.synchronize(torch.ones(1)), "needs the handle"),
        (lambda: bps.broadcast_parameters({}, root_rank=1), "from 0 to 0, not 1"),
        (lambda: bps.broadcast_parameters(torch.nn.Linear(1, 1), 0), "not Linear"),
        (bps.suspend, "suspend"),
        (lambda: bps.resume(1, 1), "resume"),
        (lambda: bps.CrossBarrier(None, None), "CrossBarrier"),
        (bps.cross_barrier.init, "CrossBarrier"),
    ],
)
def test_refusals(call, message):
    bps.init()
    try:
        assert bps.push_pull(torch.tensor(3), name="alone").item() == 3
        with pytest.raises(phalanx.UsageError, match=message):
            call()
    finally:
        bps.shutdown()
    with pytest.raises(phalanx.UsageError, match=r"call phalanx.ps.init\(\) first"):
        bps.push_pull(torch.ones(1), name="x")
