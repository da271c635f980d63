"""The `shm` transport: CPU ranks on one node copy through a small shared file, and an operation runs at issue.

Invariant: the file never has a name. The first rank makes it unlinked and its peers open it through /proc, so it
vanishes with the last of them however they end. Its pages are reserved first, so touching one cannot fail.
"""

import os
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from phalanx.distributed.store_scope import StoreScope
from phalanx.distributed.transports.base import Transport, Work
from phalanx.distributed.transports.single_rank import DONE
from phalanx.runtime import native

FOLDER = "/dev/shm"
_SLOT_BYTES = 1 << 19  # what a rank shows its peers at a time; it must stay in a core's cache
_HOST_SLOT_BYTES = 1 << 14
_ROOMY = 8  # a pipeline's mailboxes hold this many slots, so that a stage rarely waits for its reader


class UnavailableError(Exception):
    """Raised on all members alike."""


def shm_identity() -> str | None:
    """Returns a value that is equal for the processes of a node that can open each other's shared files."""
    try:
        return f"{os.stat(FOLDER).st_dev} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None


def _describe(tensor: Tensor) -> tuple[int, str, int, int]:
    return tensor.data_ptr(), str(tensor.dtype), tensor.element_size(), tensor.numel()


class ShmTransport(Transport):
    name = "shm"

    def __init__(
        self, scope: StoreScope, ranks: list[int], world_rank: int, timeout: float, *, small: bool, roomy: bool
    ) -> None:
        self.rank, self.size = ranks.index(world_rank), len(ranks)
        slot_bytes = max(_HOST_SLOT_BYTES if small else _SLOT_BYTES, 1024 * self.size)
        sizes = slot_bytes, slot_bytes * (_ROOMY if roomy else 1)
        nbytes = native.extension.Segment.bytes_needed(self.size, *sizes)
        self._segment: Any = None

        def attach(fd: int) -> None:
            self._segment = native.extension.Segment(fd, self.rank, ranks, *sizes, float(timeout))

        def settle(topic: str, path: str | None, fault: Exception | None) -> Any:
            reports = scope.share(topic, [path, fault and (getattr(fault, "strerror", None) or str(fault))], ranks)
            for rank, (_, cause) in zip(ranks, reports, strict=True):
                if cause:
                    self.close()
                    raise UnavailableError(f"rank {rank} could not get {nbytes / 2**20:.1f} MiB of {FOLDER} ({cause})")
            return reports[0][0]

        path = fault = None
        if self.rank == 0:
            try:
                attach(fd := _create(nbytes))
                path = f"/proc/{os.readlink('/proc/self')}/fd/{fd}"
            except (OSError, RuntimeError) as error:
                fault = error
        path = settle("created", path, fault)
        if self.rank != 0:
            try:
                attach(_open(path, nbytes))
            except (OSError, RuntimeError) as error:
                fault = error
        settle("attached", None, fault)

    def all_reduce(self, tensor: Tensor) -> Work:
        self._segment.all_reduce(_describe(tensor), native.TYPE_CODES[tensor.dtype])
        return DONE

    def all_gather(self, full: Tensor, shard: Tensor, pieces: Sequence[int]) -> Work:
        self._segment.all_gather(full.data_ptr(), _describe(shard), pieces)
        return DONE

    def reduce_scatter(self, shard: Tensor, full: Tensor, pieces: Sequence[int], accumulate: bool) -> Work:
        code = native.TYPE_CODES[shard.dtype]
        self._segment.reduce_scatter(_describe(shard), full.data_ptr(), code, pieces, bool(accumulate))
        return DONE

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        self._segment.broadcast(_describe(tensor), source)
        return DONE

    def transfer(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> Work:
        self._segment.transfer(*([(_describe(tensor), peer) for tensor, peer in side] for side in (sends, receives)))
        return DONE

    def all_to_all(self, incoming: Sequence[Tensor], outgoing: Sequence[Tensor]) -> Work:
        sends, receives = ([(_describe(part), peer) for peer, part in enumerate(side)] for side in (outgoing, incoming))
        self._segment.all_to_all(sends, receives)
        return DONE

    def close(self) -> None:
        if self._segment is not None:
            self._segment.close()


def _create(nbytes: int) -> int:
    fd = os.open(FOLDER, os.O_TMPFILE | os.O_EXCL | os.O_RDWR, 0o600)
    try:
        os.posix_fallocate(fd, 0, nbytes)
    except OSError:
        os.close(fd)
        raise
    return fd


def _open(path: str, nbytes: int) -> int:
    found = os.stat(path)  # had the first rank died, its pid could be another process's by now
    if (found.st_dev, found.st_nlink, found.st_size) != (os.stat(FOLDER).st_dev, 0, nbytes):
        raise OSError(f"{path} is not the group's file")
    return os.open(path, os.O_RDWR)
