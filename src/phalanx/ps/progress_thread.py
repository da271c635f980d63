"""The thread that does a process's share of every exchange: as a worker, a node's leader and a reducer.

All state belongs to this one thread, which takes events from a queue and never waits for anything else.

Invariant: terms are added in the order of their ranks, whenever they arrive, so a sum is the same from run to run.
"""

import json
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor

from phalanx.distributed.messaging import MessageChannel
from phalanx.errors import ClusterError, UsageError
from phalanx.ps.credit import PARTS_PER_REDUCER, CreditQueue
from phalanx.ps.routes import Part, Routes
from phalanx.ps.values import sum_terms
from phalanx.record import recorder

# The kinds of message: a part's four hops, a reducer's acknowledgement, and two failures.
TO_LEADER, TO_REDUCER, FROM_REDUCER, FROM_LEADER, ARRIVED, TENSOR_FAILED, JOB_FAILED = range(7)


class TensorMeta(NamedTuple):
    """Describes one exchange of a named tensor. Each of its parts carries it."""

    key: str
    label: str  # for messages
    signature: str  # the operation, dtype and shape, which must be equal on all workers
    dtype: str  # on the wire
    is_average: bool
    priority: float


@dataclass
class PushRequest:
    """A worker's tensor in flight. One without a `source` adds nothing; `has_values` tells whether any worker did."""

    meta: TensorMeta
    source: Tensor | None
    target: Tensor
    parts: dict[int, Part]  # whose results have not come back
    future: Future[None] = field(default_factory=Future)
    has_values: bool = False


@dataclass
class _PartialSum:
    meta: TensorMeta
    sources: list[int]
    terms: dict[int, Tensor | None] = field(default_factory=dict)


class ProgressThread:
    def __init__(
        self, rank: int, routes: Routes, names: list[str], channel: MessageChannel, credit: float | None
    ) -> None:
        """`names` has each rank's name for error messages."""
        self._rank, self._routes, self._names, self._channel = rank, routes, names, channel
        self._peers = routes.peers(rank)
        parts = PARTS_PER_REDUCER * len(self._peers & routes.shares.keys())
        self._queue = CreditQueue(lambda: credit or parts * routes.part_bytes)
        self._in_flight = Counter[int]()  # bytes, by reducer
        self._events: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._requests: dict[str, PushRequest] = {}
        self._partial_sums: dict[tuple[str, int, int], _PartialSum] = {}
        self._failed_tensors: dict[str, str] = {}  # the reason, by key
        self._departed: set[int] = set()
        self._is_leaving = False
        self.failure: str | None = None  # why nothing more can be exchanged
        self.finished = threading.Event()  # set when all peers have left, or the job has failed
        self.summed_bytes = 0
        self._thread = threading.Thread(target=self._run, name="phalanx-progress", daemon=True)
        self._thread.start()
        channel.listen(self)

    def push(self, request: PushRequest) -> None:
        self._post(self._start, request)

    def fail_tensor(self, key: str, reason: str) -> None:
        """Fails that tensor on every worker."""
        self._post(self._fail_tensor, key, reason)

    def close(self, seconds: float, failure: str | None) -> None:
        """Stops the thread, and waits up to `seconds` for its last messages to be delivered."""
        if failure:
            self._post(self._fail_job, failure)
        self._post(self._leave)
        self._events.put(None)
        self._thread.join()
        self._channel.close(seconds)

    def on_message(self, peer: int, header: Any, payload: Tensor | None) -> None:
        self._post(self._receive, peer, header, payload)

    def on_goodbye(self, peer: int) -> None:
        self._post(self._on_departure, peer)

    def on_disconnect(self, peer: int, cause: str) -> None:
        self._post(self._fail_job, f"{self._names[peer]} is lost ({cause[:120]})")

    def _post(self, action: Callable[..., object], *arguments: Any) -> None:
        self._events.put(partial(action, *arguments))

    def _run(self) -> None:
        with torch.inference_mode():  # in which a tensor of either mode can be written
            while event := self._events.get():
                try:
                    event()
                except Exception as error:  # most likely for lack of memory
                    recorder.fail(error)
                    self._fail_job(f"{self._names[self._rank]} failed with {error!r:.200}")
                recorder.progress()
                del event  # with its tensors

    def _start(self, request: PushRequest) -> None:
        key = request.meta.key
        self._requests[key] = request
        self._fail_if_departed([request], [])
        if self.failure or key in self._failed_tensors:
            self._fail_request(key)
        if key not in self._requests:
            return
        for index, part in list(request.parts.items()):
            values = None if request.source is None else request.source[part.start : part.stop]
            leader = self._routes.leader(self._rank, part.reducer)
            self._send(leader, [TO_LEADER, request.meta, index, part.reducer], values)

    def _send(self, peer: int, header: list[Any], values: Tensor | None) -> None:
        if peer == self._rank:
            self._receive(peer, header, values)
        elif header[0] == TO_REDUCER:
            self._queue.add(header[1].priority, _bytes_of(values), partial(self._send_on_credit, peer, header, values))
        else:
            self._channel.send(peer, header, values)

    def _send_on_credit(self, reducer: int, header: list[Any], values: Tensor | None) -> None:
        self._in_flight[reducer] += _bytes_of(values)
        self._channel.send(reducer, header, values)
        if reducer in self._departed:
            self._post(self._refund, reducer)

    def _refund(self, reducer: int, nbytes: int | None = None) -> None:
        nbytes = self._in_flight[reducer] if nbytes is None else nbytes
        self._in_flight[reducer] -= nbytes
        self._queue.refund(nbytes)

    def _receive(self, peer: int, header: list[Any], payload: Tensor | None) -> None:
        kind, *details = header
        if kind == TO_REDUCER and peer != self._rank and _bytes_of(payload):
            self._channel.send(peer, [ARRIVED, _bytes_of(payload)], None)
        if kind == ARRIVED:
            self._refund(peer, *details)
        elif kind in (TENSOR_FAILED, JOB_FAILED):
            assert payload is not None
            fail = self._fail_tensor if kind == TENSOR_FAILED else self._fail_job
            fail(*json.loads(payload.numpy().tobytes()))
        elif kind == FROM_REDUCER:
            for worker in self._routes.node_workers(self._rank):
                self._send(worker, [FROM_LEADER, *details], payload)
        elif kind == FROM_LEADER:
            self._deliver(*details, payload)  # type: ignore[call-arg]
        else:
            fields, index, reducer = details
            meta = TensorMeta(*fields)
            if not (self.failure or meta.key in self._failed_tensors):
                self._add_term(peer, kind, meta, index, reducer, payload)

    def _add_term(self, peer: int, kind: int, meta: TensorMeta, index: int, reducer: int, term: Tensor | None) -> None:
        """Stores one rank's term of a part, and sends the sum on once all terms have come."""
        sum_key, routes = (meta.key, index, kind), self._routes
        if not (partial_sum := self._partial_sums.get(sum_key)):
            sources = routes.node_workers(self._rank) if kind == TO_LEADER else routes.leaders(reducer)
            partial_sum = self._partial_sums[sum_key] = _PartialSum(meta, sources)
            self._fail_if_departed([], [partial_sum])
            if self._rank >= routes.workers and index < len(routes.shares):
                recorder.note("do", f"the sum of {meta.label}, as a parameter server")
        elif meta.signature != partial_sum.meta.signature:
            earlier = next(iter(partial_sum.terms)), partial_sum.meta.signature
            (a, first), (b, second) = sorted([earlier, (peer, meta.signature)])
            self._fail_tensor(meta.key, f"{meta.label} differs: rank {a} has {first}, and rank {b} {second}")
        partial_sum.terms[peer] = None if term is None else _as_dtype(term, getattr(torch, meta.dtype))
        if len(partial_sum.terms) == len(partial_sum.sources) and sum_key in self._partial_sums:
            del self._partial_sums[sum_key]
            total = self._total(partial_sum, kind)
            if kind == TO_LEADER:
                self._send(reducer, [TO_REDUCER, meta, index, reducer], total)
            else:
                self.summed_bytes += _bytes_of(total)
                for leader in partial_sum.sources:
                    self._send(leader, [FROM_REDUCER, meta.key, index], total)

    def _total(self, partial_sum: _PartialSum, kind: int) -> Tensor | None:
        if not (terms := [term for source in partial_sum.sources if (term := partial_sum.terms[source]) is not None]):
            return None
        # A node's sum of 16-bit terms could overflow where their average does not.
        predivisor = max(map(len, self._routes.workers_by_node)) if terms[0].itemsize == 2 else 1
        divisor: float = 1
        if partial_sum.meta.is_average:
            divisor = predivisor if kind == TO_LEADER else self._routes.workers / predivisor
        # A worker may reuse its tensor once it has the result, so that is never a view of it.
        return terms[0] if kind == TO_LEADER and len(terms) == divisor == 1 else sum_terms(terms, divisor)

    def _deliver(self, key: str, index: int, values: Tensor | None) -> None:
        if request := self._requests.get(key):
            part = request.parts.pop(index)
            if values is not None:
                request.target[part.start : part.stop].copy_(_as_dtype(values, request.target.dtype))
                request.has_values = True
            if not request.parts:
                self._requests.pop(key).future.set_result(None)

    def _on_departure(self, peer: int) -> None:
        self._channel.say_goodbye(peer)
        self._departed.add(peer)
        self._refund(peer)
        self._fail_if_departed(list(self._requests.values()), list(self._partial_sums.values()))
        if self._departed == self._peers:
            self.finished.set()

    def _fail_if_departed(self, requests: list[PushRequest], partial_sums: list[_PartialSum]) -> None:
        """Fails the tensors that need a worker which has left. It leaves only when done, so it never pushed them."""
        if not self._departed:
            return
        needs = [(each.meta, set(each.sources) - each.terms.keys()) for each in partial_sums]
        for request in requests:
            reducers = {part.reducer for part in request.parts.values()}
            leaders = {reducer: self._routes.leader(self._rank, reducer) for reducer in reducers}
            next_hops = {reducer if leader == self._rank else leader for reducer, leader in leaders.items()}
            needs.append((request.meta, next_hops))
        for meta, ranks in needs:
            if gone := ranks & self._departed:
                self._fail_tensor(meta.key, f"{self._names[min(gone)]} has left without pushing {meta.label}")

    def _fail_tensor(self, key: str, reason: str) -> None:
        if key not in self._failed_tensors:
            self._failed_tensors[key] = reason
            self._partial_sums = {sum_key: each for sum_key, each in self._partial_sums.items() if sum_key[0] != key}
            self._announce(TENSOR_FAILED, key, reason)
            self._fail_request(key)

    def _fail_job(self, reason: str) -> None:
        if not (self.failure or self._is_leaving):
            self.failure = reason
            self._announce(JOB_FAILED, reason)
            for key in list(self._requests):
                self._fail_request(key)
            self.finished.set()

    def _announce(self, kind: int, *details: str) -> None:
        self._channel.send_to_all([kind], torch.frombuffer(bytearray(json.dumps(details).encode()), dtype=torch.uint8))

    def _fail_request(self, key: str) -> None:
        if request := self._requests.pop(key, None):
            if key in self._failed_tensors:
                request.future.set_exception(UsageError(self._failed_tensors[key]).blaming())
            else:
                message = f"{request.meta.label} cannot be exchanged: {self.failure}"
                request.future.set_exception(ClusterError(message).blaming())

    def _leave(self) -> None:
        if self._requests:  # another thread's
            self._fail_job(f"{self._names[self._rank]} left while it was exchanging")
        self._is_leaving = True
        self._channel.say_goodbye()


def _bytes_of(values: Tensor | None) -> int:
    return 0 if values is None else values.nbytes


def _as_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.view(dtype) if values.numel() else values.to(dtype)
