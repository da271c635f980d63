"""One process's work in the exchange: as a worker, a carrier and a summer, whichever of them it is.

All state belongs to one thread, which takes events from a queue and never waits for anything else.

Invariant: terms are added in the order of their ranks, whenever they arrive, so a sum is the same from run to run.
"""

import json
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phalanx.distributed.messaging import MessageChannel
from phalanx.errors import ClusterError, Error, UsageError
from phalanx.ps.credit import PARTS_A_SUMMER, CreditQueue
from phalanx.ps.routes import Part, Routes
from phalanx.ps.values import add_up
from phalanx.record import recorder

# A message's leg of the journey, or its news.
TO_CARRIER, TO_SUMMER, FROM_SUMMER, FROM_CARRIER, ARRIVED, SPOILED, BROKEN = range(7)


class Ticket(NamedTuple):
    """What all parts of one use of a name have in common."""

    key: str
    label: str  # for people
    form: str  # the operation, type and shape, which must be equal on all workers
    dtype: str  # that travels
    is_average: bool
    priority: float


@dataclass
class PushRequest:
    """A worker's tensor. One without a `source` adds nothing, and `has_values` tells whether any worker did."""

    ticket: Ticket
    source: Tensor | None
    target: Tensor
    parts: dict[int, Part]  # that are still out
    done: threading.Event = field(default_factory=threading.Event)
    error: Error | None = None
    has_values: bool = False


@dataclass
class _Slot:
    ticket: Ticket
    sources: list[int]
    terms: dict[int, Tensor | None] = field(default_factory=dict)


class ProgressThread:
    def __init__(self, rank: int, routes: Routes, names: list[str], wire: MessageChannel, credit: float | None) -> None:
        """`names` are what messages call each process."""
        self._rank, self._routes, self._names, self._wire = rank, routes, names, wire
        self._neighbours = routes.neighbours(rank)
        parts = PARTS_A_SUMMER * len(self._neighbours & routes.shares.keys())
        self._queue = CreditQueue(lambda: credit or parts * routes.part_bytes)
        self._under_way = Counter[int]()  # bytes, by summer
        self._events: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._jobs: dict[str, PushRequest] = {}
        self._slots: dict[tuple[str, int, int], _Slot] = {}
        self._spoiled: dict[str, str] = {}  # why, by key
        self._departed: set[int] = set()
        self._is_leaving = False
        self.broken: str | None = None  # why nothing more can be exchanged
        self.deserted = threading.Event()  # by all neighbours, or broken
        self.summed_bytes = 0
        self._thread = threading.Thread(target=self._run, name="phalanx-station", daemon=True)
        self._thread.start()
        wire.listen(self)

    def push(self, job: PushRequest) -> None:
        self._post(self._start, job)

    def spoil(self, key: str, reason: str) -> None:
        """Fails that tensor on every worker."""
        self._post(self._spoil, key, reason)

    def close(self, seconds: float, failure: str | None) -> None:
        """Sends what it owes, for up to `seconds`."""
        if failure:
            self._post(self._break, failure)
        self._post(self._leave)
        self._events.put(None)
        self._thread.join()
        self._wire.close(seconds)

    def on_message(self, peer: int, header: Any, payload: Tensor | None) -> None:
        self._post(self._receive, peer, header, payload)

    def on_goodbye(self, peer: int) -> None:
        self._post(self._part_with, peer)

    def on_loss(self, peer: int, cause: str) -> None:
        self._post(self._break, f"{self._names[peer]} is lost ({cause[:120]})")

    def _post(self, action: Callable[..., object], *arguments: Any) -> None:
        self._events.put(partial(action, *arguments))

    def _run(self) -> None:
        with torch.inference_mode():  # in which a tensor of either mode can be written
            while event := self._events.get():
                try:
                    event()
                except Exception as error:  # most likely for lack of memory
                    recorder.fail(error)
                    self._break(f"{self._names[self._rank]} failed with {error!r:.200}")
                recorder.progress()
                del event  # with its tensors

    def _start(self, job: PushRequest) -> None:
        key = job.ticket.key
        self._jobs[key] = job
        self._look_for_departed([job], [])
        if self.broken or key in self._spoiled:
            self._fail(key)
        for index, part in list(job.parts.items()) if key in self._jobs else ():
            values = None if job.source is None else job.source[part.start : part.stop]
            carrier = self._routes.carrier(self._rank, part.summer)
            self._send(carrier, [TO_CARRIER, job.ticket, index, part.summer], values)

    def _send(self, peer: int, header: list[Any], values: Tensor | None) -> None:
        if peer == self._rank:
            self._receive(peer, header, values)
        elif header[0] == TO_SUMMER:
            self._queue.add(header[1].priority, _bytes_of(values), partial(self._spend, peer, header, values))
        else:
            self._wire.send(peer, header, values)

    def _spend(self, summer: int, header: list[Any], values: Tensor | None) -> None:
        self._under_way[summer] += _bytes_of(values)
        self._wire.send(summer, header, values)
        if summer in self._departed:
            self._post(self._refund, summer)

    def _refund(self, summer: int, nbytes: int | None = None) -> None:
        nbytes = self._under_way[summer] if nbytes is None else nbytes
        self._under_way[summer] -= nbytes
        self._queue.refund(nbytes)

    def _receive(self, peer: int, header: list[Any], payload: Tensor | None) -> None:
        leg, *details = header
        if leg == TO_SUMMER and peer != self._rank and _bytes_of(payload):
            self._wire.send(peer, [ARRIVED, _bytes_of(payload)], None)
        if leg == ARRIVED:
            self._refund(peer, *details)
        elif leg in (SPOILED, BROKEN):
            assert payload is not None
            (self._spoil if leg == SPOILED else self._break)(*json.loads(payload.numpy().tobytes()))
        elif leg == FROM_SUMMER:
            for worker in self._routes.crew_of(self._rank):
                self._send(worker, [FROM_CARRIER, *details], payload)
        elif leg == FROM_CARRIER:
            self._deliver(*details, payload)  # type: ignore[call-arg]
        elif not (self.broken or details[0][0] in self._spoiled):
            self._collect(peer, leg, Ticket(*details[0]), details[1], details[2], payload)

    def _collect(self, peer: int, leg: int, ticket: Ticket, index: int, summer: int, term: Tensor | None) -> None:
        place, routes = (ticket.key, index, leg), self._routes
        if not (slot := self._slots.get(place)):
            sources = routes.crew_of(self._rank) if leg == TO_CARRIER else routes.carriers(summer)
            slot = self._slots[place] = _Slot(ticket, sources)
            self._look_for_departed([], [slot])
            if self._rank >= routes.workers and index < len(routes.shares):
                recorder.note("do", f"the sum of {ticket.label}, as a parameter server")
        elif ticket.form != slot.ticket.form:
            (a, first), (b, second) = sorted([(next(iter(slot.terms)), slot.ticket.form), (peer, ticket.form)])
            self._spoil(ticket.key, f"{ticket.label} differs: rank {a} has {first}, and rank {b} {second}")
        slot.terms[peer] = None if term is None else _typed(term, getattr(torch, ticket.dtype))
        if len(slot.terms) == len(slot.sources) and place in self._slots:
            del self._slots[place]
            total = self._total(slot, leg)
            if leg == TO_CARRIER:
                self._send(summer, [TO_SUMMER, ticket, index, summer], total)
            else:
                self.summed_bytes += _bytes_of(total)
                for carrier in slot.sources:
                    self._send(carrier, [FROM_SUMMER, ticket.key, index], total)

    def _total(self, slot: _Slot, leg: int) -> Tensor | None:
        if not (terms := [term for source in slot.sources if (term := slot.terms[source]) is not None]):
            return None
        # A host's sum of 16-bit terms could overflow where their average does not.
        early = max(map(len, self._routes.crews)) if terms[0].itemsize == 2 else 1
        divisor = (early if leg == TO_CARRIER else self._routes.workers / early) if slot.ticket.is_average else 1
        # A worker may reuse its tensor once it has the result, so that is never a view of it.
        return terms[0] if leg == TO_CARRIER and len(terms) == divisor == 1 else add_up(terms, divisor)

    def _deliver(self, key: str, index: int, values: Tensor | None) -> None:
        if job := self._jobs.get(key):
            part = job.parts.pop(index)
            if values is not None:
                job.target[part.start : part.stop].copy_(_typed(values, job.target.dtype))
                job.has_values = True
            if not job.parts:
                self._jobs.pop(key).done.set()

    def _part_with(self, peer: int) -> None:
        self._wire.say_goodbye(peer)
        self._departed.add(peer)
        self._refund(peer)
        self._look_for_departed(list(self._jobs.values()), list(self._slots.values()))
        if self._departed == self._neighbours:
            self.deserted.set()

    def _look_for_departed(self, jobs: list[PushRequest], slots: list[_Slot]) -> None:
        """A worker leaves only when it has all its results and has passed them on, so it never pushed these."""
        if not self._departed:
            return
        needs = [(slot.ticket, set(slot.sources) - slot.terms.keys()) for slot in slots]
        for job in jobs:
            summers = {part.summer for part in job.parts.values()}
            carriers = {summer: self._routes.carrier(self._rank, summer) for summer in summers}
            needs.append((job.ticket, {end if near == self._rank else near for end, near in carriers.items()}))
        for ticket, ranks in needs:
            if gone := ranks & self._departed:
                self._spoil(ticket.key, f"{self._names[min(gone)]} has left without pushing {ticket.label}")

    def _spoil(self, key: str, reason: str) -> None:
        if key not in self._spoiled:
            self._spoiled[key] = reason
            self._slots = {place: slot for place, slot in self._slots.items() if place[0] != key}
            self._spread(SPOILED, key, reason)
            self._fail(key)

    def _break(self, reason: str) -> None:
        if not (self.broken or self._is_leaving):
            self.broken = reason
            self._spread(BROKEN, reason)
            for key in list(self._jobs):
                self._fail(key)
            self.deserted.set()

    def _spread(self, news: int, *details: str) -> None:
        self._wire.tell_all([news], torch.frombuffer(bytearray(json.dumps(details).encode()), dtype=torch.uint8))

    def _fail(self, key: str) -> None:
        if job := self._jobs.pop(key, None):
            failure = ClusterError(f"{job.ticket.label} cannot be exchanged: {self.broken}")
            job.error = (UsageError(self._spoiled[key]) if key in self._spoiled else failure).blaming()
            job.done.set()

    def _leave(self) -> None:
        if self._jobs:  # another thread's
            self._break(f"{self._names[self._rank]} left while it was exchanging")
        self._is_leaving = True
        self._wire.say_goodbye()


def _bytes_of(values: Tensor | None) -> int:
    return 0 if values is None else values.nbytes


def _typed(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.view(dtype) if values.numel() else values.to(dtype)
