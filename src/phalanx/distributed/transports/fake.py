"""The transport of a dry run on torch's fake process group: one process, whose peers all seem to hold what it holds."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.distributed.transports.base import Work
from phalanx.distributed.transports.single_rank import DONE, SingleRankTransport


class FakeTransport(SingleRankTransport):
    name = "fake"

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def all_reduce(self, tensor: Tensor) -> Work:
        tensor.data.mul_(self.size)
        return DONE

    def all_gather(self, full: Tensor, shard: Tensor, pieces: Sequence[int]) -> Work:
        parts = shard.data.split_with_sizes(pieces)
        torch.cat([part for part in parts for _ in range(self.size)], out=full.data)
        return DONE

    def reduce_scatter(self, shard: Tensor, full: Tensor, pieces: Sequence[int], accumulate: bool) -> Work:
        starts = itertools.accumulate(pieces, initial=0)
        ours = [full.data.narrow(0, self.size * at + self.rank * n, n) for at, n in zip(starts, pieces, strict=False)]
        if accumulate:
            shard.data.add_(torch.cat(ours), alpha=self.size)
        else:
            torch.cat(ours, out=shard.data).mul_(self.size)
        return DONE
