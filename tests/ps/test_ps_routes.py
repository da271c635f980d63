from collections import Counter
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx.ps.credit import CreditQueue
from phalanx.ps.routes import Routes, paper_shares
from phalanx.ps.values import sum_terms
from phalanx.runtime import native

SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)
NODES = st.lists(st.integers(0, 7), min_size=1, max_size=10)


@SEEDED
@given(st.integers(1, 40), st.integers(0, 50))
def test_the_shares_load_every_link_equally(n, k):
    of_worker, of_spare = paper_shares(n, k)
    assert n * of_worker + k * of_spare == 1
    if 0 < k <= n:  # a worker node sends what others sum, and its sums to the others; a spare one its sums to all
        assert 1 - of_worker + (n - 1) * of_worker == n * of_spare or n == 1


@SEEDED
@given(NODES, NODES.map(lambda nodes: nodes[1:]), st.text(max_size=5), st.integers(0, 1 << 22), st.integers(14, 23))
def test_parts_cover_a_tensor_once_and_travel_over_links_that_both_ends_know(workers, servers, name, numel, power):
    routes = Routes(workers + servers, len(workers), 1 << power)
    parts = routes.split(name, numel, 4)
    ends = sorted((part.start, part.stop) for part in parts)
    assert [start for start, _ in ends] == [0, *(stop for _, stop in ends[:-1])] and ends[-1][1] == numel
    assert max(stop - start for start, stop in ends) * 4 <= 1 << power
    assert parts[0].reducer == routes.split(name, 1, 2)[0].reducer
    for reducer in {part.reducer for part in parts}:
        for worker, node in enumerate(workers):
            leader = routes.leader(worker, reducer)
            assert workers[leader] == node and leader in routes.leaders(reducer)
            for one, other in {(worker, leader), (leader, reducer)} - {(leader, leader)}:
                assert one in routes.peers(other) and other in routes.peers(one)


def test_many_small_tensors_spread_by_the_shares_too():
    routes = Routes(range(6), 4, 4_096_000)
    counts = Counter(routes.split(f"layer {index}", 10, 4)[0].reducer for index in range(4000))
    assert routes.shares == {rank: Fraction(1 if rank < 4 else 3, 10) for rank in range(6)}
    assert {rank: count / 4000 for rank, count in counts.items()} == pytest.approx(routes.shares, abs=0.02)


def test_the_most_urgent_part_goes_next_within_the_credit():
    queue, sent = CreditQueue(lambda: 20), []
    for priority, nbytes in [(0, 10), (1, 10), (2, 10), (5, 10), (3, 50)]:
        queue.add(priority, nbytes, lambda priority=priority: sent.append(priority))
    for refund, expected in [(0, [0, 1]), (10, [0, 1, 5]), (10, [0, 1, 5]), (10, [0, 1, 5, 3]), (50, [0, 1, 5, 3, 2])]:
        queue.refund(refund)
        assert sent == expected


@SEEDED
@given(st.sampled_from(list(native.TYPE_CODES)), st.integers(1, 5), st.integers(0, 70), st.sampled_from([1, 3]))
def test_the_kernel_adds_in_order_and_rounds_once(dtype, count, numel, divisor):
    terms = (100 * torch.randn(count, numel, generator=torch.Generator().manual_seed(numel))).to(dtype)
    total = sum(terms.float() if dtype.itemsize == 2 else terms)
    expected = total / torch.full_like(total, divisor) if dtype.is_floating_point else total
    assert torch.equal(sum_terms(list(terms), divisor), expected.to(dtype))
