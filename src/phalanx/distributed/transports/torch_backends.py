"""The `torch` transport, on Gloo and on NCCL.

A backend lays whole shards end to end. So large pieces travel side by side as one batch, each straight to its place,
and small ones pass through a staging buffer and are rearranged by one call.
Invariant: nothing waits at issue, and a work holds no tensor once it was waited for.
"""

import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from phalanx.distributed.shutdown import Communicator
from phalanx.distributed.transports.base import Transport, Work
from phalanx.distributed.transports.single_rank import DONE
from phalanx.record import exits
from phalanx.runtime.buffers import BufferPool, as_bytes
from phalanx.runtime.device import current_stream

# How long `close` lets a thread finish: one that returns from Gloo while Python exits aborts the process.
CLOSING_SECONDS = 0.5
_DIRECT_BYTES = 1 << 17  # for a mean piece below this, a message each costs more than the staging copy
_PIECES_TAG = 7  # keeps Gloo's messages apart from those of `transfer`
_Finish = Callable[[], object] | None


def is_staged(pieces: Sequence[int], itemsize: int) -> bool:
    """Whether a collective on these pieces needs a second full buffer."""
    return len(pieces) > 1 and not _are_large(pieces, itemsize)


def _are_large(pieces: Sequence[int], itemsize: int) -> bool:
    return sum(pieces) * itemsize >= _DIRECT_BYTES * len(pieces)


class _Pending:
    """The backend's requests, and what remains to be done here when they end. Nothing reuses `held` until then."""

    def __init__(self, owner: "TorchTransport", requests: list[Any], finish: _Finish, held: object) -> None:
        self._owner, self._requests, self._finish, self._held = owner, requests, finish, held
        self._finished: torch.cuda.Event | None = None
        self._failure: str | None = None
        self._stream = current_stream(owner.device)  # which allocated the buffers
        owner.unwaited += 1

    def is_done(self) -> bool:
        """Whether the operation has ended on the GPU. Any thread may ask."""
        with torch.cuda.device(self._owner.device):  # or a new thread would take memory on the first GPU
            if requests := self._requests:
                return all(request.is_completed() for request in requests)
            return self._finished is None or self._finished.query()

    def wait(self) -> None:
        if self._failure is not None:
            raise RuntimeError(self._failure)
        if not self._requests:
            if self._finished is not None:
                self._finished.wait(torch.cuda.current_stream(self._owner.device))
            return
        try:
            for request in self._requests:
                request.wait()
        except RuntimeError as error:
            self._failure = str(error)  # a second wait on Gloo's send or receive would block
            raise
        if self._finish is not None:
            self._finish()
        self._owner.unwaited -= 1
        if self._stream is not None:
            stream = torch.cuda.current_stream(self._owner.device)
            self._finished = stream.record_event()
            if stream != self._stream:  # the allocator reuses a freed buffer at once, on the stream that allocated it
                self._stream.wait_event(self._finished)
        self._requests, self._finish, self._held = [], None, None


class TorchTransport(Transport):
    """What the backends share: staging and the order of pieces."""

    name = "torch"

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.unwaited = 0  # operations
        self._pool = BufferPool(device)

    def all_gather(self, full: Tensor, shard: Tensor, pieces: Sequence[int]) -> Work:
        if not shard.numel():
            return DONE
        if self._moves_pieces(shard, pieces):
            return self._pending(self._gather_pieces(*self._split(full, shard, pieces)), held=(full, shard))
        if len(pieces) == 1:
            return self._pending([self._gather(as_bytes(full), as_bytes(shard))], held=(full, shard))
        staged = self._pool.take(full.numel(), full.dtype)
        return self._pending(
            [self._gather(as_bytes(staged), as_bytes(shard))],
            lambda: torch.split_with_sizes_copy(staged.view(self.size, -1), pieces, 1, out=self._blocks(full, pieces)),
            held=shard,
        )

    @abstractmethod
    def _gather(self, rows: Tensor, shard: Tensor) -> Any:
        """Starts to lay every rank's `shard` end to end in `rows`."""

    @abstractmethod
    def _gather_pieces(self, blocks: list[Tensor], parts: list[Tensor]) -> list[Any]:
        """Starts to fill each block's rows with every rank's part."""

    def _moves_pieces(self, shard: Tensor, pieces: Sequence[int]) -> bool:
        return len(pieces) > 1 and _are_large(pieces, shard.itemsize)

    def _split(self, full: Tensor, shard: Tensor, pieces: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the blocks of `full` and the parts of `shard`, without the empty ones."""
        lengths = [length for length in pieces if length]
        return self._blocks(full, lengths), list(shard.data.split(lengths))

    def _pending(self, requests: list[Any], finish: _Finish = None, held: object = None) -> Work:
        return _Pending(self, requests, finish, held) if requests else DONE

    def _blocks(self, full: Tensor, pieces: Sequence[int]) -> list[Tensor]:
        """Each piece of `full` as [rank, length]."""
        return [block.view(self.size, -1) for block in full.data.split([length * self.size for length in pieces])]

    def _by_rank(self, full: Tensor, pieces: Sequence[int]) -> Tensor:
        if len(pieces) == 1:
            return full.data
        staged = self._pool.take(full.numel(), full.dtype)
        torch.cat(self._blocks(full, pieces), 1, out=staged.view(self.size, -1))
        return staged


class GlooTransport(TorchTransport):
    """Owns a bare Gloo backend: `new_group` would make outsiders split an NCCL default group that members do not."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, timeout: float) -> None:
        super().__init__(rank, size, device)
        self.backend: Any = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))

    def all_reduce(self, tensor: Tensor) -> Work:
        return self._pending([self.backend.allreduce([tensor.data.view(-1)])] if tensor.numel() else [])

    def reduce_scatter(self, shard: Tensor, full: Tensor, pieces: Sequence[int], accumulate: bool) -> Work:
        """All-to-all and a local sum, since Gloo's own reduce-scatter is a whole all-reduce."""
        if not shard.numel():
            return DONE
        if self._moves_pieces(shard, pieces):
            return self._reduce_pieces(shard, full, pieces, accumulate)
        outgoing = self._by_rank(full, pieces)
        incoming = self._pool.take(full.numel(), full.dtype) if len(pieces) == 1 else full.data

        def add_up() -> None:
            rows, total = incoming.view(self.size, -1), outgoing[: shard.numel()] if accumulate else shard.data
            if self.size == 2:
                torch.add(rows[0], rows[1], out=total)
            else:
                torch.sum(rows, 0, out=total)
            if accumulate:
                shard.data.add_(total)

        return self._pending([self.backend.alltoall_base(as_bytes(incoming), as_bytes(outgoing), [], [])], add_up)

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        return self._pending([self.backend.broadcast(as_bytes(tensor), source)] if tensor.numel() else [])

    def transfer(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> Work:
        # Gloo sends only from CPU memory.
        targets = [(as_bytes(tensor), peer) for tensor, peer in receives if tensor.numel()]
        landings = [target if target.is_cpu else torch.empty_like(target, device="cpu") for target, _ in targets]
        requests = [self.backend.recv([landing], peer, 0) for landing, (_, peer) in zip(landings, targets, strict=True)]
        requests += [self.backend.send([as_bytes(tensor).cpu()], peer, 0) for tensor, peer in sends if tensor.numel()]

        def upload() -> None:
            for landing, (target, _) in zip(landings, targets, strict=True):
                if landing is not target:
                    target.copy_(landing)

        return self._pending(requests, upload)

    def close(self) -> None:
        self._pool.clear()
        last_reference, self.backend = [self.backend], None
        if self.unwaited:  # Gloo's destructor waits for the operations in flight, and nothing can cancel them
            closer = threading.Thread(target=last_reference.clear, daemon=True)
            closer.start()
            closer.join(CLOSING_SECONDS)

    def _gather(self, rows: Tensor, shard: Tensor) -> Any:
        return self.backend.allgather([list(rows.chunk(self.size))], [shard])

    def _moves_pieces(self, shard: Tensor, pieces: Sequence[int]) -> bool:
        """Even a single piece gains, since Gloo's own all-gather has a staging buffer."""
        return shard.is_cpu and _are_large(pieces, shard.itemsize)

    def _gather_pieces(self, blocks: list[Tensor], parts: list[Tensor]) -> list[Any]:
        requests = self._exchange(blocks, [part.expand(self.size, -1) for part in parts])
        for block, part in zip(blocks, parts, strict=True):
            block[self.rank].copy_(part)
        return requests

    def _reduce_pieces(self, shard: Tensor, full: Tensor, pieces: Sequence[int], accumulate: bool) -> Work:
        blocks, totals = self._split(full, shard, pieces)
        others = self.size - 1  # of two ranks, each adds its own part from where that lies
        rows = self._pool.take(shard.numel() * (1 if others == 1 else self.size), shard.dtype).view(-1, shard.numel())
        landings = list(rows.expand(self.size, -1).split([len(total) for total in totals], 1))

        def add_up() -> None:
            for block, landed, total in zip(blocks, landings, totals, strict=True):
                out = block[self.rank] if accumulate else total
                if others == 1:
                    torch.add(block[self.rank], landed[0], out=out)
                else:
                    landed[self.rank].copy_(block[self.rank])
                    torch.sum(landed, 0, out=out)
                if accumulate:
                    total.add_(out)

        return self._pending(self._exchange(landings, blocks), add_up)

    def _exchange(self, incoming: list[Tensor], outgoing: list[Tensor]) -> list[Any]:
        """Sends row r of each outgoing matrix to rank r, and fills row r of each incoming one from it."""
        peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        sides = (self.backend.recv, incoming), (self.backend.send, outgoing)
        return [
            call([as_bytes(rows[peer])], peer, _PIECES_TAG) for call, side in sides for peer in peers for rows in side
        ]


class NcclTransport(TorchTransport):
    """Owns a process group. Waiting orders the current stream after the operation, and never stops the host."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group.rank(), group.size(), device)
        self._group, self._communicator = group, Communicator(group, self._is_idle)
        self._last: _Pending | None = None
        # torch 2.13 deprecates the names that 2.11 has.
        self._all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        self._reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        self._all_gathers = getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced
        self._reduce_scatters = (
            getattr(group, "reduce_scatter_single_coalesced", None) or group.reduce_scatter_tensor_coalesced
        )

    def completion(self, work: Work) -> Callable[[], bool] | None:
        return work.is_done if isinstance(work, _Pending) else None

    def all_reduce(self, tensor: Tensor) -> Work:
        if not tensor.numel():
            return DONE
        return self._pending([dist.all_reduce(tensor.data, group=self._group, async_op=True)], held=tensor)

    def reduce_scatter(self, shard: Tensor, full: Tensor, pieces: Sequence[int], accumulate: bool) -> Work:
        if not shard.numel():
            return DONE
        if self._moves_pieces(shard, pieces):
            rows, total = full, self._pool.take(shard.numel(), shard.dtype) if accumulate else shard.data
            blocks, parts = self._split(full, total, pieces)
            request = self._reduce_scatters(parts, [block.view(-1) for block in blocks])
        else:
            rows = self._by_rank(full, pieces)
            total = rows.view(self.size, -1)[self.rank] if accumulate else shard.data  # NCCL's in-place form
            request = self._reduce_scatter(total, rows, group=self._group, async_op=True)
        return self._pending([request], (lambda: shard.data.add_(total)) if accumulate else None, held=(rows, shard))

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        if not tensor.numel():
            return DONE
        request = dist.broadcast(as_bytes(tensor), group=self._group, async_op=True, group_src=source)
        return self._pending([request], held=tensor)

    def transfer(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> Work:
        kinds: list[tuple[Any, Sequence[tuple[Tensor, int]]]] = [(dist.isend, sends), (dist.irecv, receives)]
        batch = [
            dist.P2POp(call, as_bytes(tensor), group=self._group, group_peer=peer)
            for call, pairs in kinds
            for tensor, peer in pairs
            if tensor.numel()
        ]
        return self._pending(dist.batch_isend_irecv(batch) if batch else [], held=batch)

    def shut_down(self) -> None:
        self._communicator.destroy()

    def close(self) -> None:
        if not exits.is_exiting_cleanly():  # the exit handler then destroys it
            self._communicator.start_abort()

    def _pending(self, requests: list[Any], finish: _Finish = None, held: object = None) -> Work:
        work = super()._pending(requests, finish, held)
        if isinstance(work, _Pending):
            self._last = work
        return work

    def _is_idle(self) -> bool:
        """Whether the GPU has finished the last operation, and so all of them.

        That the host has waited says nothing.
        """
        return self._last is None or self._last.is_done()

    def _gather(self, rows: Tensor, shard: Tensor) -> Any:
        return self._all_gather(rows, shard, group=self._group, async_op=True)

    def _gather_pieces(self, blocks: list[Tensor], parts: list[Tensor]) -> list[Any]:
        return [self._all_gathers(list(map(as_bytes, blocks)), list(map(as_bytes, parts)))]
