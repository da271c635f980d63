"""The interface that every transport implements, and the rules that every caller keeps.

The rules are NCCL's, the strictest of the backends:

- All ranks of a group issue the same operations in the same order, and they run in that order.
- An operation may block until its peers issue theirs, either when it is issued or in `wait`.
- Until `wait` returns, an output is neither read nor written, and an input is not written.

Tensors are contiguous. Sums are equal to the bit on all ranks, and the same from run to run.

`pieces` cuts a shard into consecutive runs of the given lengths. In the full tensor each run is followed
by the same run of the next rank: with pieces (2, 1), shards `aab` and `AAB` make `aaAAbB`. A bucket of
parameters is therefore gathered straight into whole parameters.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor


class Work(Protocol):
    def wait(self) -> None:
        """Makes the result visible: to the host on CPU, to the current stream on CUDA. May be called again."""


class Transport(ABC):
    """Moves tensors between the ranks of one group. Peers are numbered within the group."""

    name: str
    rank: int
    size: int

    def completion(self, work: Work) -> Callable[[], bool] | None:
        """Returns a non-blocking test of whether the operation has ended, where `wait` may return before it has."""
        return None

    @abstractmethod
    def all_reduce(self, tensor: Tensor) -> Work:
        """Replaces `tensor` with its sum over the ranks."""

    @abstractmethod
    def all_gather(self, full: Tensor, shard: Tensor, pieces: Sequence[int]) -> Work:
        """Fills `full` with every rank's `shard`. Both are flat, of any one type, and do not overlap."""

    @abstractmethod
    def reduce_scatter(self, shard: Tensor, full: Tensor, pieces: Sequence[int], accumulate: bool) -> Work:
        """Writes, or adds, this rank's part of the sum of `full` to `shard`. `full` holds garbage afterwards."""

    @abstractmethod
    def broadcast(self, tensor: Tensor, source: int) -> Work:
        """Replaces `tensor` with the source's."""

    @abstractmethod
    def transfer(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> Work:
        """Sends and receives (tensor, peer) pairs as one batch, whose members cannot block each other."""

    def all_to_all(self, incoming: Sequence[Tensor], outgoing: Sequence[Tensor]) -> Work:
        """Sends `outgoing[r]` to rank r, and fills `incoming[r]` from it. By default it is one batch of transfers."""
        incoming[self.rank].data.copy_(outgoing[self.rank].data)
        peers = [peer for peer in range(self.size) if peer != self.rank]
        return self.transfer([(outgoing[peer], peer) for peer in peers], [(incoming[peer], peer) for peer in peers])

    def shut_down(self) -> None:  # noqa: B027
        """Completes what peers still need, before all ranks `close` together. It may wait for them."""

    @abstractmethod
    def close(self) -> None:
        """Releases what the transport holds, without waiting for its peers."""
