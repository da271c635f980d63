"""Takes gradients from autograd, and reduces them over the data-parallel ranks while backward runs.

A gradient goes to its own place in its bucket's buffer, and a bucket is reduced only at its own op of the collective
schedule. So no order of arrival can add one parameter's gradient to another's. A missing gradient is sent as zeros, and
a late one waits for the next round. Large linear layers compute theirs in that place. `grad_sums.py` issues the
collectives.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.model import gradient_sinks
from phalanx.model.fusion.matmul import matmul_bf16, matmul_into
from phalanx.model.linear import joined_rows
from phalanx.parallel.zero.bucket import Bucket
from phalanx.parallel.zero.grad_sums import GradientSum, Reduction, accumulate
from phalanx.parallel.zero.schedule import REDUCE, TRAIN
from phalanx.parallel.zero.scheduler import CollectiveScheduler
from phalanx.record import recorder
from phalanx.runtime.device import call_on, current_stream
from phalanx.runtime.norm import sum_of_squares
from phalanx.runtime.storage import Stores
from phalanx.runtime.torch_private import DisableTorchFunctionSubclass


@dataclass(eq=False)
class _Gradients:
    """One bucket's gradients."""

    bucket: Bucket
    sum: GradientSum
    first_bit: int  # of its parameters, in the mask of used ones
    local: Tensor | None = None  # this rank's, not yet sent, in the full form
    arrived: set[int] = field(default_factory=set)  # which parts of `local` are written
    accumulated: bool = False  # whether `local` has outlived a backward pass


@dataclass(eq=False, slots=True)
class _Receiver:
    """Takes one parameter's gradients: from its autograd node, or as the `GradientSink` of a layer's backward."""

    reducer: "Reducer"
    unit: int
    gradients: _Gradients
    index: int
    awaits_node: bool = False  # whether a layer has added a gradient that counts as arrived once the node runs

    @property
    def is_open(self) -> bool:
        with DisableTorchFunctionSubclass():
            return self.reducer.is_collecting and not self.gradients.bucket.parameters[self.index]._backward_hooks

    def add_matmul(self, left: Tensor, right: Tensor, *, deferred: bool = False, others: Sequence[Any] = ()) -> None:
        self.reducer.receive_matmul([self, *others], left, right, counts=deferred, fuses=True)


class Reducer:
    def __init__(
        self,
        units: Sequence[Sequence[Bucket]],
        mesh: Mesh,
        stores: Stores,
        collectives: CollectiveScheduler,
        *,
        reduces_once: bool = False,
    ) -> None:
        """If it `reduces_once`, it skips the reductions of all rounds of a step but the last."""
        self._mesh, self._collectives, self._reduces_once = mesh, collectives, reduces_once
        self._units: list[list[_Gradients]] = [[] for _ in units]
        self._receivers: dict[nn.Parameter, _Receiver] = {}
        self._hooks: dict[nn.Parameter, tuple[Any, Any]] = {}
        for u, unit in enumerate(units):
            for bucket in (bucket for bucket in unit if bucket.trains):
                total = GradientSum(bucket, stores)
                self._units[u].append(gradients := _Gradients(bucket, total, len(self._receivers)))
                for index, parameter in enumerate(bucket.parameters):
                    self._receivers[parameter] = _Receiver(self, u, gradients, index)
        self.hook(self._receivers)
        self._all = [gradients for unit in self._units for gradients in unit]
        self._in_flight: dict[_Gradients, Reduction] = {}
        self._sizes = [sum(len(gradients.bucket.parameters) for gradients in unit) for unit in self._units]
        self.expected = [0] * len(units)  # the most gradients that a unit has had in one pass
        self._arrivals: list[int] | None = None  # in this pass; None outside backward
        self._sending, self._stream = False, current_stream(mesh.device)
        self._used = 0
        # These two change only between steps, and on all ranks alike.
        self.sums_in_fp32 = False  # whether low-precision gradients are summed in fp32
        self.rounds = 0  # how many the step will probably have; 0 if that is unknown
        self._rounds_done = [0] * len(units)
        self._postponed: set[int] = set()  # the units whose latest reduction was skipped
        collectives.issuers[REDUCE] = self._issue

    def hook(self, parameters: Iterable[nn.Parameter]) -> None:
        """Hooks these parameters' gradients. A parameter that is pointed at other memory must be hooked again."""
        for parameter in parameters:
            if (receiver := self._receivers.get(parameter)) and parameter.requires_grad:
                node = get_gradient_edge(parameter).node  # it lives only while someone holds it
                if parameter not in self._hooks or self._hooks[parameter][0] is not node:
                    self._hooks[parameter] = node, node.register_prehook(partial(self._receive, receiver))
                    node.metadata[gradient_sinks.KEY] = receiver  # type: ignore[index]

    @contextmanager
    def collecting(self, *, send: bool) -> Iterator[None]:
        """Collects the gradients of one backward pass. With `send`, each unit is reduced as soon as it is complete."""
        self._arrivals, self._sending = [0] * len(self._units), send
        self._stream = current_stream(self._mesh.device)
        try:
            if send:
                self._collectives.open_round()
            yield
            self.expected = list(map(max, self.expected, self._arrivals))
        finally:
            self._arrivals = None

    @property
    def is_collecting(self) -> bool:
        return self._arrivals is not None

    @property
    def has_unsent(self) -> bool:
        """Whether a gradient needs another round. One whose reduction was skipped does not, since `finish` sends it."""
        units = (unit for u, unit in enumerate(self._units) if u not in self._postponed)
        return any(gradients.local is not None for unit in units for gradients in unit)

    def add(self, parameter: nn.Parameter, grad: Tensor) -> None:
        """Adds a gradient that did not come through autograd."""
        self._receive(self._receivers[parameter], (grad,))

    def add_matmul(self, parameter: nn.Parameter, left: Tensor, right: Tensor, *, fuses: bool = False) -> None:
        """Adds `left @ right`, without a temporary where the types allow. If it `fuses`, it may use our matmul."""
        self.receive_matmul([self._receivers[parameter]], left, right, counts=True, fuses=fuses)

    def receive_matmul(
        self, receivers: list[_Receiver], left: Tensor, right: Tensor, *, counts: bool, fuses: bool
    ) -> None:
        """Unless the product `counts` as an arrival itself, the parameter's node will, however many there were."""
        with torch.no_grad():
            call_on(self._stream, self._take_matmul, receivers, left, right, fuses)
        for receiver in receivers:
            if counts:
                call_on(self._stream, self._note_arrival, receiver.unit)
            else:
                receiver.awaits_node = True

    def send_remaining(self) -> None:
        if self._mesh.pipeline_size > 1:  # there is no collective schedule, so every unit is reduced now
            for unit in range(len(self._units)):
                self._reduce(unit, is_last=True)
        elif self.has_unsent:
            self._collectives.begin_pass(TRAIN)
            self._collectives.open_round()
            self._collectives.end_pass()

    @property
    def unused_mask(self) -> str | None:
        """A hexadecimal mask of the parameters that had no gradient on this rank, or None if none had one."""
        return f"{self._used ^ ((1 << len(self._receivers)) - 1):x}" if self._used else None

    @property
    def used_tied_buckets(self) -> list[str]:
        """The names of buckets that other ranks of the pipeline hold too, and that had a gradient on this rank."""
        return [g.bucket.name for g in self._all if g.bucket.copies and self._used >> g.first_bit & 1]

    def finish(self, unused_by_rank: Sequence[str | None], used_tied_buckets: Collection[str]) -> Tensor:
        """Completes the reductions, and sets the used shards' `grad`. Returns this rank's share of the squared norm."""
        for unit in sorted(self._postponed):  # the step had fewer rounds than expected
            self._reduce(unit, is_last=True)
        self._complete()
        unused = -1
        for mask in filter(None, unused_by_rank):
            unused &= int(mask, 16)
        started = [gradients for gradients in self._all if gradients.sum.started]
        for gradients in started:
            if gradients.sum.lacks_replicas:
                self._advance()
                self._start(gradients, gradients.sum.join(gradients.bucket.replicas))
            if gradients.bucket.copies:  # last, so that the copies get the same bits
                self._complete()
                self._start(gradients, gradients.sum.join(gradients.bucket.copies))
                self._complete()
                unused &= ~((gradients.bucket.name in used_tied_buckets) << gradients.first_bit)
            for index, shard in enumerate(gradients.bucket.shards):
                shard.grad = None if unused >> (gradients.first_bit + index) & 1 else gradients.sum.regions[index]
        self._complete()
        return sum_of_squares([tensor for g in started for tensor in g.sum.norm_terms()], self._mesh.device)

    def clear(self) -> None:
        self._complete()
        self._used, self._rounds_done = 0, [0] * len(self._units)
        self._postponed.clear()
        for gradients in self._all:
            gradients.local, gradients.accumulated = None, False
            gradients.arrived.clear()
            gradients.sum.clear()
            for shard in gradients.bucket.shards:
                shard.grad = None

    def close(self) -> None:
        for node, handle in self._hooks.values():
            handle.remove()
            node.metadata.pop(gradient_sinks.KEY, None)
        self._hooks.clear()  # a node remembers the shape that its parameter had here
        self._receivers.clear()

    def _receive(self, receiver: _Receiver, grads: tuple[Tensor | None]) -> tuple[None]:
        """Runs in place of autograd's accumulation into `.grad`."""
        if self._arrivals is None:
            name = receiver.gradients.bucket.layout.placements[receiver.index].names[0]
            raise UsageError(
                f"{name} got a gradient outside its engine's backward; "
                "call engine.backward(loss) in place of loss.backward(), or under Trainer "
                "self.accelerator.backward(loss), and if this is another engine's loss, freeze the model for that pass"
            )
        if grads[0] is not None or receiver.awaits_node:
            receiver.awaits_node = False
            call_on(self._stream, self._take, receiver, grads[0])  # autograd is on the stream of the hook's making
        return (None,)

    def _take(self, receiver: _Receiver, grad: Tensor | None) -> None:
        if grad is not None:
            _write(*self._place(receiver), grad)
        self._note_arrival(receiver.unit)

    def _take_matmul(self, receivers: list[_Receiver], left: Tensor, right: Tensor, fuses: bool) -> None:
        """Each receiver gets its rows of the product, which is one matmul if their places lie end to end."""
        places, adding = zip(*map(self._place, receivers), strict=True)
        if places[1:] and len(set(adding)) == 1 and (joined := joined_rows(places)) is not None:
            places = (joined,)
        lefts = left.split([len(place) for place in places]) if places[1:] else (left,)
        for place, adds, rows in zip(places, adding, lefts, strict=False):
            if not matmul_into(place, rows, right, adds=adds, fuses=fuses):
                _write(place, adds, matmul_bf16(rows, right, fuses=fuses))

    def _place(self, receiver: _Receiver) -> tuple[Tensor, bool]:
        """Returns where the caller must now put a gradient, and whether there is one already."""
        gradients, index = receiver.gradients, receiver.index
        place, adds = gradients.bucket.layout.whole(self._local(gradients), index), index in gradients.arrived
        gradients.arrived.add(index)
        gradients.accumulated |= not self._sending
        self._used |= 1 << (gradients.first_bit + index)
        return place, adds

    def _note_arrival(self, unit: int) -> None:
        assert self._arrivals is not None
        recorder.progress()  # no module is called in a long backward pass
        self._arrivals[unit] += 1
        if self._sending:
            self._collectives.note((REDUCE, unit))
            if self._arrivals[unit] == (self.expected[unit] or self._sizes[unit]):
                self._collectives.advance((REDUCE, unit))

    def _local(self, gradients: _Gradients) -> Tensor:
        if gradients.local is None:
            gradients.local = gradients.sum.new_local(torch.float32 if self.sums_in_fp32 else gradients.bucket.dtype)
        return gradients.local

    def _issue(self, unit: int) -> None:
        """Serves a unit's op in the schedule. Every rank counts the same rounds, so all find the same one last."""
        self._rounds_done[unit] += not self._collectives.is_to_come((REDUCE, unit))
        is_last = 0 < self.rounds <= self._rounds_done[unit]
        if self._reduces_once and not is_last:
            self._postponed.add(unit)
        else:
            self._reduce(unit, is_last=is_last)

    def _reduce(self, unit: int, *, is_last: bool) -> None:
        self._advance()  # each collective had a unit's backward to travel in; this bounds the buffers in flight
        for gradients in self._units[unit]:
            if gradients in self._in_flight:
                self._complete()
            with torch.inference_mode(False), torch.no_grad():
                local, layout = self._local(gradients), gradients.bucket.layout
                for index in range(len(layout.placements)):
                    if index not in gradients.arrived:
                        layout.whole(local, index).zero_()
            accumulated = gradients.accumulated or unit in self._postponed
            gradients.local, gradients.accumulated = None, False
            gradients.arrived.clear()
            self._start(gradients, gradients.sum.add(local, accumulated=accumulated, is_last=is_last))
        self._postponed.discard(unit)

    def _start(self, gradients: _Gradients, reduction: Reduction) -> None:
        """Runs a reduction until it has a collective in flight, or to its end."""
        with torch.inference_mode(False), torch.no_grad():
            if next(reduction, False):
                self._in_flight[gradients] = reduction

    def _advance(self) -> None:
        for gradients in list(self._in_flight):
            self._start(gradients, self._in_flight.pop(gradients))

    def _complete(self) -> None:
        while self._in_flight:
            self._advance()


def _write(place: Tensor, adds: bool, grad: Tensor) -> None:
    if adds:
        accumulate(place, grad)
    elif grad.is_sparse:
        place.zero_().add_(grad)
    else:
        place.copy_(grad)
