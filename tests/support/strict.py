"""A test transport that keeps NCCL's rules on the CPU, so that code which breaks them fails without a GPU.

A rank has one queue for all its strict groups, which a thread runs in issue order as a CUDA stream would.
Operations work on private copies. The caller's outputs hold poison until `wait`, which checks that no buffer was
written meanwhile and only then delivers the results. Ranks compare what they issued before any data moves.
"""

import functools
import os
import queue
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from phalanx.distributed import connection
from phalanx.distributed.transports.base import Transport, Work
from phalanx.distributed.transports.torch_backends import CLOSING_SECONDS, GlooTransport
from phalanx.runtime.buffers import as_bytes

_LABEL_BYTES = 128
_OFFER, _ANSWER = 1, 2  # Gloo tags; the data itself travels under 0


@contextmanager
def strict_transport(enabled=True):
    """Groups of CPU ranks that are connected inside it get the strict transport. Host groups keep their own."""
    usual = connection._choose

    def choose(scope, world, ranks, device, wish, host, *rest):
        if device.type != "cpu" or host:
            return usual(scope, world, ranks, device, wish, host, *rest)
        wire = usual(scope, world, ranks, device, "torch", host, *rest)
        return StrictTransport(wire, ranks) if isinstance(wire, GlooTransport) else wire

    with mock.patch.object(connection, "_choose", choose if enabled else usual):
        yield


def _run_job(future: Future[None], job: Callable[[], object]) -> None:
    try:
        with torch.inference_mode():  # the private copies may have been made in it
            job()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # its requests would keep a closed group's sockets open
        future.set_exception(error)
    else:
        future.set_result(None)


@functools.cache
def _stream(pid: int) -> queue.SimpleQueue[tuple[Future[None], Callable[[], object]]]:
    """Returns this process's queue; a forked child has none of its parent's threads."""
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            _run_job(*jobs.get())

    threading.Thread(target=serve, name="phalanx-strict", daemon=True).start()
    return jobs


class _Buffers:
    """The caller's tensors in one operation, and the private copies that stand in for them."""

    def __init__(self) -> None:
        self._watched: list[tuple[str, Tensor, Tensor]] = []  # role, memory, what it must still hold at wait
        self._results: list[tuple[Tensor, Tensor]] = []

    def read(self, tensor: Tensor) -> Tensor:
        self._watched.append(("an input", as_bytes(tensor), as_bytes(tensor).clone()))
        return tensor.data.clone()

    def consumed(self, tensor: Tensor, role: str = "an input") -> Tensor:
        private = tensor.data.clone()
        memory = as_bytes(tensor).fill_(1 if tensor.dtype == torch.bool else 0xFF)  # NaN in every float, or -1
        self._watched.append((role, memory, memory.clone()))
        return private

    def written(self, tensor: Tensor) -> Tensor:
        private = self.consumed(tensor, "an output")
        self._results.append((tensor.data, private))
        return private

    def deliver(self) -> None:
        for role, memory, expected in self._watched:
            if not torch.equal(memory, expected):
                raise RuntimeError(f"{role} was written while the operation was in flight")
        for tensor, private in self._results:
            tensor.copy_(private)
        self._watched, self._results = [], []


class _Queued:
    def __init__(self, future: Future[None], buffers: _Buffers) -> None:
        self._future, self._buffers = future, buffers

    def wait(self) -> None:
        self._future.result()
        self._buffers.deliver()


class StrictTransport(Transport):
    name = "strict"

    def __init__(self, wire: GlooTransport, ranks: Sequence[int]) -> None:
        self.rank, self.size = wire.rank, wire.size
        self._wire, self._ranks = wire, ranks
        self._failure: str | None = None

    def all_reduce(self, tensor: Tensor) -> Work:
        buffers = _Buffers()
        return self._collective(_label("all_reduce", tensor), buffers, self._wire.all_reduce, buffers.written(tensor))

    def all_gather(self, full: Tensor, shard: Tensor, pieces: Sequence[int]) -> Work:
        buffers = _Buffers()
        source = buffers.read(shard)  # first, so that poisoning an overlapping output shows as a write
        label = _label("all_gather", shard, pieces)
        return self._collective(label, buffers, self._wire.all_gather, buffers.written(full), source, pieces)

    def reduce_scatter(self, shard: Tensor, full: Tensor, pieces: Sequence[int], accumulate: bool) -> Work:
        buffers = _Buffers()
        arguments = (buffers.written(shard), buffers.consumed(full), pieces, accumulate)
        return self._collective(_label("reduce_scatter", shard, pieces), buffers, self._wire.reduce_scatter, *arguments)

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        buffers = _Buffers()
        private = buffers.read(tensor) if source == self.rank else buffers.written(tensor)
        label = f"{_label('broadcast', tensor)} from rank {self._ranks[source]}"
        return self._collective(label, buffers, self._wire.broadcast, private, source)

    def transfer(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> Work:
        buffers = _Buffers()
        lanes: dict[tuple[int, bool], list[Tensor]] = {}
        for tensor, peer in sends:
            lanes.setdefault((peer, True), []).append(buffers.read(tensor))
        for tensor, peer in receives:
            lanes.setdefault((peer, False), []).append(buffers.written(tensor))

        def run() -> None:
            # Gloo can only block on one request, so each lane needs a thread for the lanes not to block each other.
            futures: list[Future[None]] = [Future() for _ in lanes]
            for future, (lane, tensors) in zip(futures, lanes.items(), strict=True):
                job = functools.partial(self._run_lane, *lane, tensors)
                threading.Thread(target=_run_job, args=(future, job), daemon=True).start()
            for future in as_completed(futures):
                future.result()

        return self._enqueue(run, buffers)

    def close(self) -> None:
        closed: Future[None] = Future()
        _stream(os.getpid()).put((closed, self._wire.close))  # after what is queued, which peers may be waiting for
        wait([closed], CLOSING_SECONDS)

    def _collective(self, label: str, buffers: _Buffers, operation: Callable[..., Work], *arguments: Any) -> Work:
        def run() -> None:
            self._compare(label, [peer for peer in range(self.size) if peer != self.rank], _OFFER, _OFFER)
            operation(*arguments).wait()

        return self._enqueue(run, buffers)

    def _run_lane(self, peer: int, sending: bool, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._compare(_label("transfer", tensor), [peer], *((_OFFER, _ANSWER) if sending else (_ANSWER, _OFFER)))
            batch = [(tensor, peer)]
            (self._wire.transfer(batch, []) if sending else self._wire.transfer([], batch)).wait()

    def _compare(self, label: str, peers: list[int], send_tag: int, receive_tag: int) -> None:
        """Returns when each of `peers` has reached an operation with the same label."""
        gloo, me = self._wire.backend, self._ranks[self.rank]
        ours = torch.frombuffer(bytearray(label.encode().ljust(_LABEL_BYTES)), dtype=torch.uint8)
        inbox = {peer: bytearray(_LABEL_BYTES) for peer in peers}
        receives = {p: gloo.recv([torch.frombuffer(inbox[p], dtype=torch.uint8)], p, receive_tag) for p in peers}
        sends = {peer: gloo.send([ours], peer, send_tag) for peer in peers}
        for peer in peers:
            try:
                receives[peer].wait()
                # A peer in another kind of operation never takes this rank's label.
                if inbox[peer].startswith(b"transfer") == label.startswith("transfer"):
                    sends[peer].wait()
            except RuntimeError as error:
                raise RuntimeError(f"rank {self._ranks[peer]} did not come to rank {me}'s {label}: {error}") from None
        for peer in peers:
            if (theirs := inbox[peer].decode().rstrip()) != label:
                raise RuntimeError(f"mismatch: rank {me} issued {label}, and rank {self._ranks[peer]} {theirs}")

    def _enqueue(self, job: Callable[[], None], buffers: _Buffers) -> Work:
        def run_unless_broken() -> None:
            if self._failure is not None:
                raise RuntimeError(f"the group failed earlier: {self._failure}")
            try:
                job()
            except RuntimeError as error:
                self._failure = str(error)
                raise

        future: Future[None] = Future()
        _stream(os.getpid()).put((future, run_unless_broken))
        return _Queued(future, buffers)


def _label(kind: str, tensor: Tensor, pieces: Sequence[int] = ()) -> str:
    split = f" in {len(pieces)} pieces (digest {hash(tuple(pieces)) & 0xFFFFFFFF:08x})" if len(pieces) > 1 else ""
    return f"{kind} of {tensor.numel()} {tensor.dtype}{split}"
