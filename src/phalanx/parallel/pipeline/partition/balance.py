"""Chooses the split points that spread a sequence of costs most evenly."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise


def balanced_split_points(costs: Sequence[float], ranks: Sequence[int]) -> list[int]:
    """Returns the index at which each stage but the first begins. `ranks` has each stage's rank; no stage is empty."""
    sums, stages = [0.0, *accumulate(costs)], len(ranks)

    def imbalance(bounds: Sequence[int]) -> tuple[float, float]:
        """Scores first by the busiest rank, which sets the pace, and then by how uneven the stages are."""
        loads = [sums[end] - sums[start] for start, end in pairwise(bounds)]
        by_rank = dict.fromkeys(ranks, 0.0)
        for rank, load in zip(ranks, loads, strict=True):
            by_rank[rank] += load
        return max(by_rank.values()), sum(load * load for load in (*loads, *by_rank.values()))

    bounds = _minimax_bounds(sums, stages)
    while True:  # shifts runs of neighbouring split points, which moves a piece between any two stages
        runs = ((first, end) for first in range(1, stages) for end in range(first + 1, min(first + 16, stages) + 1))
        moves = (
            [*bounds[:first], *(bound + shift for bound in bounds[first:end]), *bounds[end:]]
            for first, end in runs
            for shift in (-1, 1)
            if bounds[first - 1] < bounds[first] + shift and bounds[end - 1] + shift < bounds[end]
        )
        best = min([bounds, *moves], key=imbalance)
        if best is bounds:
            return bounds[1:-1]
        bounds = best


def _minimax_bounds(sums: Sequence[float], stages: int) -> list[int]:
    """Returns the bounds of the stages that minimize the largest stage's cost."""
    pieces = len(sums) - 1

    def filled(limit: float) -> list[int]:
        bounds = [0]
        for later in reversed(range(stages)):
            end = bounds[-1] + 1
            while end < pieces - later and sums[end + 1] - sums[bounds[-1]] <= limit:
                end += 1
            bounds.append(end)
        return bounds

    least = max(end - start for start, end in pairwise(sums))
    limits = sorted({end - start for start in sums for end in sums if end - start >= least})
    return filled(limits[bisect_left(limits, True, key=lambda limit: filled(limit)[-1] == pieces)])
