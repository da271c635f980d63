"""The transport of a dry run on torch's fake process group: one process, whose peers all seem to hold what it holds."""

from collections.abc import Sequence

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
        for rows, piece in self._pairs(full, shard, pieces):
            rows.copy_(piece)
        return DONE

    def reduce_scatter(self, shard: Tensor, full: Tensor, pieces: Sequence[int], accumulate: bool) -> Work:
        for rows, piece in self._pairs(full, shard, pieces):
            (piece.add_ if accumulate else piece.copy_)(rows[self.rank] * self.size)
        return DONE

    def _pairs(self, full: Tensor, shard: Tensor, pieces: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
        rows = (run.view(self.size, -1) for run in full.data.split([self.size * piece for piece in pieces]))
        return list(zip(rows, shard.data.split(list(pieces)), strict=True))
