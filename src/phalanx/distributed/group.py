"""A named set of ranks and its transport.

Invariant: every operation, on every transport, is checked and then passes through `Group._issue`, so it
is recorded, and a failure names the rank, the group and what was being done. No operation touches autograd's records.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from phalanx.distributed.journal import Journal, blocking, mark
from phalanx.distributed.transports.base import Transport, Work
from phalanx.distributed.transports.single_rank import DONE
from phalanx.errors import ClusterError, UsageError
from phalanx.record import recorder

_METHODS = {"exchange": "all_gather"}
_FRAME = 1024  # bytes a rank in the first round of `exchange`
_LENGTH = 8  # of which these hold the value's length
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_ALONE_IN: ContextVar[str] = ContextVar("alone in", default="")


@contextmanager
def forbid_collectives(place: str) -> Iterator[None]:
    """Surrounds code that other ranks do not run at the same time, where any collective would wait for ever."""
    token = _ALONE_IN.set(place)
    try:
        yield
    finally:
        _ALONE_IN.reset(token)


class Group:
    """Operations follow the rules in `transports/base.py`. `rank` and peers count within the group."""

    def __init__(
        self, transport: Transport, journal: Journal, device: torch.device, timeout: float, *, is_watched: bool = False
    ) -> None:
        """`timeout` is kept by the watchdog if the group `is_watched`, and else by the transport."""
        self.journal, self.timeout, self._is_watched = journal, timeout, is_watched
        self.name = journal.label.partition("#")[0]
        self.rank, self.size, self.transport_name = transport.rank, transport.size, transport.name
        self._transport = transport
        self._world_rank = journal.members[transport.rank]
        self._device = device
        self._closed = False
        self.in_lockstep = False  # whether its ranks run the same code at the same time, even where others do not

    def all_reduce(self, tensor: Tensor, *, what: str) -> Work:
        self._check(what, tensor)
        if tensor.dtype not in _FLOATS and tensor.dtype != torch.int64:
            raise ValueError(f"{what}: cannot sum {tensor.dtype}")
        return self._collective("all_reduce", what, tensor, tensor)

    def all_gather(self, full: Tensor, shard: Tensor, pieces: Sequence[int], *, what: str) -> Work:
        self._check_shards(what, full, shard, pieces)
        return self._collective("all_gather", what, shard, full, shard, pieces)

    def reduce_scatter(
        self, shard: Tensor, full: Tensor, pieces: Sequence[int], *, accumulate: bool, what: str
    ) -> Work:
        self._check_shards(what, full, shard, pieces)
        if full.dtype not in _FLOATS:
            raise ValueError(f"{what}: cannot sum {full.dtype}")
        return self._collective("reduce_scatter", what, shard, shard, full, pieces, accumulate)

    def all_to_all(
        self, output: Tensor, source: Tensor, output_rows: Sequence[int], source_rows: Sequence[int], *, what: str
    ) -> Work:
        """Sends `source_rows[r]` consecutive rows of `source` to rank r, and gets `output_rows[r]` rows from it."""
        for tensor, rows in ((output, output_rows), (source, source_rows)):
            self._check(what, tensor)
            if len(rows) != self.size or sum(rows) != len(tensor):
                raise ValueError(f"{what}: {list(rows)} does not share {len(tensor)} rows among {self.size} ranks")
        if (output.dtype, output.shape[1:]) != (source.dtype, source.shape[1:]):
            raise ValueError(f"{what}: the rows of the two tensors differ in type or shape")
        parts = output.data.split(list(output_rows)), source.data.split(list(source_rows))
        return self._collective("all_to_all", what, source[:0], *parts)  # the ranks' numbers of rows may differ

    def broadcast(self, tensor: Tensor, source: int, *, what: str) -> Work:
        self._check(what, tensor)
        if not 0 <= source < self.size:
            raise ValueError(f"{what}: a group of {self.size} has no rank {source}")
        return self._collective("broadcast", what, tensor, tensor, source, source=source)

    def transfer(
        self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]], *, what: str
    ) -> Work:
        for tensor, peer in (*sends, *receives):
            self._check(what, tensor)
            if peer == self.rank or not 0 <= peer < self.size:
                raise ValueError(f"{what}: rank {self.rank} of {self.size} has no peer {peer}")
        self._require_usable(what)
        events = self.journal.transfers("send", sends, what) + self.journal.transfers("receive", receives, what)
        return self._issue(what, events, self._transport.transfer, sends, receives)

    def exchange(self, value: Any, *, what: str) -> list[Any]:
        """All-gathers a JSON value, on a CPU group. It blocks, and is one collective unless a value is large."""
        text = json.dumps(value, separators=(",", ":")).encode()
        message = len(text).to_bytes(_LENGTH, "little") + text
        frames = self._gather_bytes(message[:_FRAME], _FRAME, what)
        ends = [_LENGTH + int.from_bytes(frame[:_LENGTH], "little") for frame in frames]
        if max(ends) > _FRAME:
            frames = self._gather_bytes(message, max(ends), what)
        return [json.loads(frame[_LENGTH:end]) for frame, end in zip(frames, ends, strict=True)]

    def shut_down(self) -> None:
        """Completes what peers still need, before all ranks `close` together. Collective."""
        if not self._closed:
            with recorder.timed(self.timeout):
                self._transport.shut_down()

    def close(self) -> None:
        """Releases the transport without waiting for peers. May be called again."""
        if not self._closed:
            self._closed = True
            self._transport.close()

    def _collective(self, kind: str, what: str, tensor: Tensor, *arguments: Any, source: int | None = None) -> Work:
        """Records and issues a collective. `tensor` is what this rank puts in or, of a reduce-scatter, gets out."""
        self._require_usable(what)
        events = self.journal.collective(kind, tensor, source, what) if self.size > 1 else []
        return self._issue(what, events, getattr(self._transport, _METHODS.get(kind, kind)), *arguments)

    def _require_usable(self, what: str) -> None:
        if self._closed:
            raise UsageError(f"{what}: group '{self.name}' is closed")
        if self.size > 1 and not self.in_lockstep and (place := _ALONE_IN.get()):
            raise UsageError(f"{what} needs all ranks, so it cannot be called in {place}; call it before the step")

    def _issue(self, what: str, events: list[int], operation: Callable[..., Work], *arguments: Any) -> Work:
        work = self._attempt(what, events, operation, *arguments)
        if work is DONE:
            mark("done", events)
            return work
        is_done = self._transport.completion(work)
        mark("queued" if is_done else "issued", events)
        for event in events if is_done else ():
            recorder.expect(event, is_done)  # type: ignore[arg-type]
        return _NamedWork(self, what, work, [] if is_done else events)

    def _attempt(self, what: str, events: list[int], call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return blocking(events, self.timeout if self._is_watched else None, call, *arguments)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            where = f"rank {self._world_rank}, group '{self.name}' ({self.transport_name})"
            raise ClusterError(f"{where}: {what} failed: {cause_of(error)}").blaming() from error

    def _gather_bytes(self, message: bytes, width: int, what: str) -> list[bytearray]:
        everyone = bytearray(width * self.size)
        mine = torch.frombuffer(bytearray(message.ljust(width)), dtype=torch.uint8)
        self._check(what, mine)
        self._collective("exchange", what, mine, torch.frombuffer(everyone, dtype=torch.uint8), mine, (width,)).wait()
        return [everyone[start : start + width] for start in range(0, len(everyone), width)]

    def _check(self, what: str, tensor: Tensor) -> None:
        if not tensor.is_contiguous():
            raise ValueError(f"{what}: the tensor is not contiguous")
        if self.size > 1 and tensor.device != self._device:
            raise ValueError(f"{what}: the tensor is on {tensor.device}, and group '{self.name}' on {self._device}")

    def _check_shards(self, what: str, full: Tensor, shard: Tensor, pieces: Sequence[int]) -> None:
        self._check(what, full)
        self._check(what, shard)
        length = sum(pieces)
        if full.dtype != shard.dtype or shard.shape != (length,) or full.shape != (length * self.size,):
            raise ValueError(
                f"{what}: {self.size} shards of {shard.dtype} {list(shard.shape)}, in pieces that add up to {length}, "
                f"do not make {full.dtype} {list(full.shape)}"
            )


class _NamedWork:
    def __init__(self, group: Group, what: str, work: Work, events: list[int]) -> None:
        """`events` are done when `wait` returns."""
        self._group, self._what, self._work, self._events = group, what, work, events

    def wait(self) -> None:
        events, self._events = self._events, []
        mark("wait", events)
        self._group._attempt(self._what, events, self._work.wait)
        mark("done", events)


def cause_of(error: BaseException) -> str:
    """Returns a backend's message without its source position and stack."""
    text = str(error).split("\nException raised from")[0]
    return " ".join(re.sub(r"\[\S+\.(cc|cpp|h):\d+\]", "", text).split()) or type(error).__name__
