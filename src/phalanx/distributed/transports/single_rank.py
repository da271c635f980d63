"""The transport of a group of one: every operation is a copy or nothing, on any device."""

from collections.abc import Sequence

from torch import Tensor

from phalanx.distributed.transports.base import Transport, Work


class Done:
    """The work of an operation that ran when it was issued."""

    def wait(self) -> None:
        pass


DONE = Done()


class SingleRankTransport(Transport):
    name, rank, size = "solo", 0, 1

    def all_reduce(self, tensor: Tensor) -> Work:
        return DONE

    def all_gather(self, full: Tensor, shard: Tensor, pieces: Sequence[int]) -> Work:
        full.data.copy_(shard.data)
        return DONE

    def reduce_scatter(self, shard: Tensor, full: Tensor, pieces: Sequence[int], accumulate: bool) -> Work:
        (shard.data.add_ if accumulate else shard.data.copy_)(full.data)
        return DONE

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        return DONE

    def transfer(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> Work:
        return DONE  # the batch is empty, since a rank is never its own peer

    def close(self) -> None:
        pass
