"""What one group has issued: written to the record, and kept so that its ranks can compare it.

A backend checks at most sizes and types, so two ranks may add one parameter's gradient to another's. The ranks
therefore compare a checksum of all that they issued at each synchronization, so before every update.
"""

import math
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from phalanx.record import recorder
from phalanx.record.recorder import SERVED
from phalanx.record.ring import EVENTS

_MOST_KEPT = 100_000  # operations between two synchronizations


class Journal:
    def __init__(self, label: str, members: Sequence[int]) -> None:
        """`label` is the group's alone in the job. `members` are its ranks in the world."""
        self.label, self.members = label, members
        self.issued: list[str] = []  # since the last comparison
        self._count = self._checksum = 0
        self._lanes = Counter[tuple[str, int]]()
        stride = members[1] - members[0] if members[1:] else 1
        is_even = list(members) == list(range(members[0], members[-1] + 1, stride))
        self._who: Any = f"{members[0]}:{members[-1] + 1}:{stride}" if is_even else list(members)

    @property
    def summary(self) -> str:
        return f"{self._count}:{self._checksum:x}"

    def compared(self) -> None:
        self.issued, self._checksum = [], 0

    def collective(self, kind: str, tensor: Tensor, source: int | None, what: str) -> list[int]:
        """Records a collective, and returns the events that stand for it."""
        self._count += 1
        peer, dtype = None if source is None else self.members[source], type_name(tensor.dtype)
        if kind != "exchange":  # whose ranks see each other's values, and may be in different calls
            text = f"{what} ({kind} of {tensor.numel()} {dtype}{'' if peer is None else f' from rank {peer}'})"
            self._checksum = zlib.crc32(text.encode(errors="replace"), self._checksum)
            if len(self.issued) < _MOST_KEPT:
                self.issued.append(text)
        return [recorder.note("op", self.label, self._who, self._count, kind, peer, tensor.shape, dtype, what)]

    def transfers(self, kind: str, pairs: Iterable[tuple[Tensor, int]], what: str) -> list[int]:
        """Records one event for each peer. Its sequence number counts the tensors that have gone that way."""
        by_peer: dict[int, list[Tensor]] = {}
        for tensor, peer in pairs:
            by_peer.setdefault(self.members[peer], []).append(tensor)
        events = []
        for peer, (first, *rest) in by_peer.items():
            self._lanes[kind, peer] += 1 + len(rest)
            shape = [sum(math.prod(tensor.shape) for tensor in (first, *rest))] if rest else first.shape
            details = self._lanes[kind, peer], kind, peer, shape, type_name(first.dtype), what
            events.append(recorder.note("op", self.label, self._who, *details))
        return events


class NamedOperation:
    """An operation that the first `workers` ranks match by name, in any order, so each name is a group of its own."""

    def __init__(self, line: str, round: int, workers: int, kind: str, tensor: Tensor, what: str) -> None:
        self._details = SERVED + line, f"0:{workers}:1", round, kind, None, tensor.shape, type_name(tensor.dtype), what
        self._events = [recorder.note("op", *self._details)]
        mark("issued", self._events)

    def wait(self, timeout: float, call: Callable[[], object]) -> None:
        if recorder.note("wait", *self._events) - self._events[0] > EVENTS.lines // 2:  # the ring may have lost it
            mark("done", self._events)
            self._events = [recorder.note("op", *self._details)]
        blocking(self._events, timeout, call)
        mark("done", self._events)


def blocking(events: Sequence[int], timeout: float | None, call: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a call that may wait for other ranks, under the watchdog if there is a `timeout`."""
    start, token = time.monotonic(), object()
    if timeout is not None:
        recorder.limits[token] = timeout
    try:
        return call(*arguments)
    except BaseException:
        mark("failed", events)
        raise
    finally:
        recorder.limits.pop(token, None)
        recorder.waited += time.monotonic() - start


def mark(state: str, events: Sequence[int]) -> None:
    for event in events:
        recorder.note(state, event)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
