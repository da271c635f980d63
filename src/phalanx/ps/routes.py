"""Decides which process sums which part of a tensor.

The reduction has two levels. A part goes from each worker to a *leader* on that worker's node, which sums the node's
values, and from the leaders to one *reducer*. The result comes back the same way. Reducers are the servers, and the
workers of a node that has no server. A node has a different leader for different reducers, to spread the work.

Invariant: routes follow from a tensor's name and size alone, so workers need not agree on an order. The route of part 0
follows from the name alone, so a size mismatch is still noticed.
"""

import math
import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple


def paper_shares(n: int, k: int) -> tuple[Fraction, Fraction]:
    """Returns the share that each of `n` worker nodes, and each of `k` spare nodes, sums (Jiang et al., OSDI 2020)."""
    if k >= n:
        return Fraction(0), Fraction(1, k)
    whole = n * n + k * n - 2 * k
    return Fraction(n - k, whole), Fraction(2 * (n - 1), whole)


class Part(NamedTuple):
    reducer: int
    start: int
    stop: int


class Routes:
    def __init__(self, nodes: Sequence[Hashable], workers: int, part_bytes: int) -> None:
        """`nodes` has each rank's node. The first `workers` ranks are workers."""
        self.workers = workers
        workers_on: dict[Hashable, list[int]] = defaultdict(list)
        servers_on: dict[Hashable, list[int]] = defaultdict(list)
        for rank, node in enumerate(nodes):
            (workers_on if rank < workers else servers_on)[node].append(rank)
        self.workers_by_node = list(workers_on.values())
        self._node_workers = {rank: ranks for ranks in self.workers_by_node for rank in ranks}
        worker_share, spare_share = paper_shares(len(workers_on), len(servers_on.keys() - workers_on.keys()))
        self.shares = {  # of the bytes, by reducer
            rank: (worker_share if node in workers_on else spare_share) / len(ranks)
            for node, ranks in (workers_on | servers_on).items()
            for rank in ranks
            if worker_share or rank >= workers
        }
        self._indices = {reducer: index for index, reducer in enumerate(self.shares)}
        self._active = [reducer for reducer, share in self.shares.items() if share]
        self._edges = [Fraction(0), *accumulate(self.shares[reducer] for reducer in self._active)]
        self.resize(part_bytes)

    def resize(self, part_bytes: int) -> None:
        """Sets the largest part's size, which changes no sum. All workers must do it alike, with nothing in flight."""
        self.part_bytes = part_bytes
        self.split = lru_cache(1 << 14)(self._split)

    def node_workers(self, worker: int) -> list[int]:
        """Returns the workers on that worker's node."""
        return self._node_workers[worker]

    def leader(self, worker: int, reducer: int) -> int:
        """Returns the rank on that worker's node that talks to `reducer`."""
        local = self._node_workers[worker]
        return reducer if self._node_workers.get(reducer) is local else local[self._indices[reducer] % len(local)]

    def leaders(self, reducer: int) -> list[int]:
        return [self.leader(local[0], reducer) for local in self.workers_by_node]

    def peers(self, rank: int) -> set[int]:
        """Returns the ranks with which `rank` exchanges messages."""
        found = set(self.leaders(rank) if rank in self.shares else ())
        if rank < self.workers:
            found.update(self.node_workers(rank))
            found.update(reducer for reducer in self.shares if self.leader(rank, reducer) == rank)
        return found - {rank}

    def _split(self, name: str, numel: int, itemsize: int) -> list[Part]:
        """Returns at least one part, in round-robin order of the reducers."""
        by_reducer: list[list[Part]] = []
        for reducer, start, stop in self._ranges(name, numel, numel * itemsize):
            count = math.ceil((stop - start) / max(self.part_bytes // itemsize, 1))
            if not by_reducer:  # part 0 exists even if it is empty
                count = max(count, 1)
            ends = [start + (stop - start) * index // max(count, 1) for index in range(count + 1)]
            by_reducer.append([Part(reducer, *bounds) for bounds in pairwise(ends)])
        return [part for turn in zip_longest(*by_reducer) for part in turn if part]

    def _ranges(self, name: str, numel: int, nbytes: int) -> list[tuple[int, int, int]]:
        """Returns (reducer, start, stop) for each range of a tensor's elements.

        The shares lie on a hash ring. A large tensor covers all of it, and a small one an arc from its name's hash.
        """
        point = Fraction(zlib.crc32(name.encode(errors="replace")), 1 << 32)
        first, count = bisect_right(self._edges, point) - 1, len(self._active)
        arc = min(Fraction(max(nbytes, 1), self.part_bytes * count), Fraction(1))
        point = self._edges[first] if arc == 1 else point
        ranges, covered = [], Fraction(0)
        for index in range(first, first + count + 1):
            reach = min((index // count + self._edges[index % count + 1] - point) / arc, Fraction(1))
            ranges.append((self._active[index % count], int(covered * numel), int(reach * numel)))
            if (covered := reach) == 1:
                break
        return ranges
