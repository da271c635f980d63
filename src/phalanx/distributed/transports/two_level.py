"""The transport of CPU ranks on several nodes: shared memory inside a node, and Gloo between nodes.

The ranks form a grid. A lane is the ranks at one place on every node, and carries its share of a collective, so a
node sends and receives each value once however many ranks it has. Invariant: whatever needs a peer's help happens
at issue, since peers may wait for their operations in different orders.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from phalanx.distributed.transports.base import Transport, Work
from phalanx.distributed.transports.single_rank import DONE
from phalanx.runtime.buffers import BufferPool

_SHARED_OUT = 1 << 12  # from this many elements, a sum is worth dividing among the lanes


@dataclass(frozen=True)
class NodeGrid:
    """Ranks fill one node after another, or are dealt to the nodes in turn."""

    nodes: int
    lanes: int
    is_dealt: bool

    @staticmethod
    def of(homes: Sequence[Hashable]) -> "NodeGrid | None":
        """From each rank's node. None unless there are several nodes, with several ranks each, in either order."""
        names = list(dict.fromkeys(homes))
        lanes, left_over = divmod(len(homes), len(names))
        if left_over or min(len(names), lanes) == 1:
            return None
        grids = (NodeGrid(len(names), lanes, is_dealt) for is_dealt in (False, True))
        return next((g for g in grids if all(names[g.place(r)[0]] == home for r, home in enumerate(homes))), None)

    def place(self, rank: int) -> tuple[int, int]:
        """Its node and its lane."""
        return (rank % self.nodes, rank // self.nodes) if self.is_dealt else divmod(rank, self.lanes)

    def runs(self, pieces: Sequence[int]) -> list[int]:
        """The pieces by which a node's lanes, each with its own gathered shards, interleave into rank order."""
        return [n * self.nodes for n in pieces] if self.is_dealt else [n for n in pieces for _ in range(self.nodes)]


class TwoLevelTransport(Transport):
    name = "shm+torch"

    def __init__(self, grid: NodeGrid, node: Transport, lane: Transport, everyone: Transport) -> None:
        """`everyone` carries only the sends between nodes, which may change lanes."""
        self.rank, self.size = everyone.rank, everyone.size
        self._grid, self._node, self._lane, self._everyone = grid, node, lane, everyone
        self._pool = BufferPool(torch.device("cpu"))

    def all_reduce(self, tensor: Tensor) -> Work:
        flat = tensor.data.view(-1)
        if flat.is_floating_point() and len(flat) >= _SHARED_OUT:
            length = len(flat) // self._node.size
            even, flat = flat.tensor_split([length * self._node.size])
            share = self._pool.take(length, even.dtype)
            self._node.reduce_scatter(share, even, (length,), False).wait()
            self._lane.all_reduce(share).wait()
            self._node.all_gather(even, share, (length,)).wait()
        if not len(flat):
            return DONE
        self._node.all_reduce(flat).wait()
        return self._lane.all_reduce(flat)  # every lane adds the same terms in the same order

    def all_gather(self, full: Tensor, shard: Tensor, pieces: Sequence[int]) -> Work:
        share = self._pool.take(shard.numel() * self._lane.size, shard.dtype)
        self._lane.all_gather(share, shard, pieces).wait()
        return self._node.all_gather(full, share, self._grid.runs(pieces))

    def reduce_scatter(self, shard: Tensor, full: Tensor, pieces: Sequence[int], accumulate: bool) -> Work:
        share = self._pool.take(shard.numel() * self._lane.size, shard.dtype)
        self._node.reduce_scatter(share, full, self._grid.runs(pieces), False).wait()
        return self._lane.reduce_scatter(shard, share, pieces, accumulate)

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        node, lane = self._grid.place(source)
        if lane == self._node.rank:
            self._lane.broadcast(tensor, node).wait()
        return self._node.broadcast(tensor, lane)

    def transfer(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> Work:
        place, home = self._grid.place, self._lane.rank
        far = [[(tensor, peer) for tensor, peer in side if place(peer)[0] != home] for side in (sends, receives)]
        near = [[(t, place(peer)[1]) for t, peer in side if place(peer)[0] == home] for side in (sends, receives)]
        work = self._everyone.transfer(*far)  # first, since it moves while shared memory blocks
        if any(near):
            self._node.transfer(*near).wait()
        return work

    def all_to_all(self, incoming: Sequence[Tensor], outgoing: Sequence[Tensor]) -> Work:
        near = [peer for peer in range(self.size) if self._grid.place(peer)[0] == self._lane.rank]
        far = [peer for peer in range(self.size) if peer not in near]
        work = self._everyone.transfer(*([(side[peer], peer) for peer in far] for side in (outgoing, incoming)))
        self._node.all_to_all([incoming[peer] for peer in near], [outgoing[peer] for peer in near]).wait()
        return work

    def close(self) -> None:
        for transport in (self._node, self._lane, self._everyone):
            transport.close()
        self._pool.clear()
