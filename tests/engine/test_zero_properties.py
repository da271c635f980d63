"""Properties of the pure parts: schedules, placements, packing, programs and the pool."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx.distributed.layout import Placement
from phalanx.parallel.pipeline.schedule import Backward, Forward, Reduce, Update, training
from phalanx.parallel.zero.bucket_layout import ALIGNMENT, BucketLayout
from phalanx.parallel.zero.schedule import GATHER, REDUCE, guess_trace, merge, with_prefetch
from phalanx.runtime.buffers import BufferPool

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)
traces = st.lists(st.tuples(st.sampled_from([GATHER, REDUCE]), st.integers(0, 5)), min_size=1, max_size=20)


def test_the_guess_gathers_ahead_of_each_reduction():
    schedule = with_prefetch(guess_trace([(GATHER, unit) for unit in range(4)], {0, 1, 2, 3}, gathers=True))
    assert " ".join(f"{kind[0]}{unit}" for kind, unit in schedule) == "g0 g1 g2 g3 g1 r3 r2 g0 r1 r0"


@seeded
@given(traces, traces, traces, st.booleans())
def test_a_merged_order_holds_both_traces_and_loses_no_slot(old, first, second, keep_old):
    schedule = merge(old, [first, second], keep_old=keep_old)
    for trace in (first, second):
        remaining = iter(schedule)
        assert all(slot in remaining for slot in merge([], [trace], keep_old=False))
    assert set(schedule) == {*old, *first, *second}
    assert len(schedule) <= 2 * max(len(first), len(second), len(set(old))) + len(set(old))


@seeded
@given(st.lists(st.lists(st.integers(0, 7), max_size=4).map(tuple), min_size=1, max_size=4), st.integers(1, 6))
def test_shards_of_any_shape_gather_to_the_whole_and_scatter_back(shapes, ranks):
    placements = [Placement(("p",), shape, ranks) for shape in shapes]
    wholes = [torch.rand(shape) for shape in shapes]
    packings = [BucketLayout(placements, rank) for rank in range(ranks)]
    first = packings[0]
    rows = [torch.full((first.shard_numel,), torch.nan) for _ in range(ranks)]
    for rank, packing in enumerate(packings):
        for index, whole in enumerate(wholes):
            rows[rank].narrow(0, *packing.spans[index]).copy_(placements[index].cut(whole, rank).flatten())
    shards = torch.stack(rows)
    assert shards.isfinite().sum() == sum(whole.numel() for whole in wholes)

    full = torch.cat([piece.flatten() for piece in shards.split(first.pieces, dim=1)])
    first.to_wholes(full)
    for index, whole in enumerate(wholes):
        assert torch.equal(first.whole(full, index), whole)
        assert first.whole(full, index).storage_offset() % ALIGNMENT == 0

    first.to_pieces(full)
    back = torch.cat([row.view(ranks, -1) for row in full.split([ranks * piece for piece in first.pieces])], dim=1)
    assert torch.equal(back[shards.isfinite()], shards[shards.isfinite()])


def test_the_cut_dimension_is_the_first_that_gives_every_rank_a_part():
    assert [Placement(("p",), (8, 14336, 4096), ranks).dim for ranks in (8, 9, 20000)] == [0, 1, 1]


def test_held_gradients_leave_with_the_last_micro_batch():
    expected = Forward(0), Backward(0, reduce=False), Forward(1), Backward(1, reduce=True), Reduce(), Update()
    assert training(2, reduce_each=False) == expected
    assert training(0, reduce_each=True) == (Reduce(), Update())


def test_the_pool_lends_a_buffer_again_only_when_no_view_is_left():
    pool = BufferPool(torch.device("cpu"))
    view = pool.take(64, torch.float32)[:1].detach()
    address = view.data_ptr()
    other = pool.take(64, torch.float32)
    assert other.data_ptr() != address
    del view
    assert pool.take(100, torch.bfloat16).data_ptr() == address
    assert pool.nbytes == 512


def test_a_larger_buffer_replaces_an_idle_one_that_it_can_stand_in_for():
    pool = BufferPool(torch.device("cpu"))
    busy, idle, small = (pool.take(size, torch.uint8) for size in (600, 600, 400))
    del idle, small
    address = pool.take(1000, torch.uint8).data_ptr()
    assert pool.nbytes == 400 + 600 + 1000
    assert pool.take(600, torch.uint8).data_ptr() == address != busy.data_ptr()
