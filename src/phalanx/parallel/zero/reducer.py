"""Takes gradients from autograd, and reduces them over the data-parallel ranks while backward runs.

A gradient goes to its own place in its bucket's buffer, and a bucket is reduced only at its own op of the collective
schedule. So no order of arrival can add one parameter's gradient to another's. A missing gradient is sent as zeros, and
a late one waits for the next round. `grad_sums.py` issues the collectives.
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
from phalanx.parallel.zero.bucket import Bucket
from phalanx.parallel.zero.grad_sums import Completion, GradientSum, accumulate
from phalanx.parallel.zero.schedule import REDUCE, TRAIN
from phalanx.parallel.zero.scheduler import CollectiveScheduler
from phalanx.record import recorder
from phalanx.runtime.device import call_on, current_stream
from phalanx.runtime.norm import sum_of_squares
from phalanx.runtime.storage import Stores


@dataclass(eq=False)
class _Gradients:
    """One bucket's gradients."""

    bucket: Bucket
    sum: GradientSum
    first_bit: int  # of its parameters, in the mask of used ones
    local: Tensor | None = None  # this rank's, not yet sent, in the full form
    arrived: set[int] = field(default_factory=set)  # which parts of `local` are written
    accumulated: bool = False  # whether `local` has outlived a backward pass


class Reducer:
    def __init__(
        self, units: Sequence[Sequence[Bucket]], mesh: Mesh, stores: Stores, collectives: CollectiveScheduler
    ) -> None:
        self._mesh, self._collectives = mesh, collectives
        self._units: list[list[_Gradients]] = [[] for _ in units]
        self._receivers: dict[nn.Parameter, partial[Any]] = {}
        self._hooks: dict[nn.Parameter, tuple[Any, Any]] = {}
        for u, unit in enumerate(units):
            for bucket in (bucket for bucket in unit if bucket.trains):
                total = GradientSum(bucket, stores)
                self._units[u].append(gradients := _Gradients(bucket, total, len(self._receivers)))
                for index, parameter in enumerate(bucket.parameters):
                    self._receivers[parameter] = partial(self._receive, u, gradients, index)
        self.hook(self._receivers)
        self._all = [gradients for unit in self._units for gradients in unit]
        self._completions: list[Completion] = []
        self.expected = [0] * len(units)  # the most gradients that a unit has had in one pass
        self._arrivals: list[int] | None = None  # in this pass; None outside backward
        self._sending, self._stream = False, current_stream(mesh.device)
        self._used = 0
        self.sums_in_fp32 = False  # whether low-precision gradients are summed in fp32; changes only between steps
        collectives.issuers[REDUCE] = self._issue

    def hook(self, parameters: Iterable[nn.Parameter]) -> None:
        """Hooks these parameters' gradients. A parameter that is pointed at other memory must be hooked again."""
        for parameter in parameters:
            if parameter in self._receivers and parameter.requires_grad:
                node = get_gradient_edge(parameter).node  # it lives only while someone holds it
                if parameter not in self._hooks or self._hooks[parameter][0] is not node:
                    self._hooks[parameter] = node, node.register_prehook(self._receivers[parameter])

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
    def has_unsent(self) -> bool:
        return any(gradients.local is not None for gradients in self._all)

    def add(self, parameter: nn.Parameter, grad: Tensor) -> None:
        """Adds a gradient that did not come through autograd."""
        self._receivers[parameter]((grad,))

    @torch.no_grad()
    def add_matmul(self, parameter: nn.Parameter, left: Tensor, right: Tensor) -> None:
        """Adds `left @ right`, without a temporary where the types allow."""
        unit, gradients, index = self._receivers[parameter].args
        place = gradients.bucket.layout.whole(self._local(gradients), index)
        if place.dtype != left.dtype:
            return self.add(parameter, left @ right)
        place.addmm_(left, right, beta=int(index in gradients.arrived))
        return self._note_arrival(unit, gradients, index)

    def send_remaining(self) -> None:
        if self._mesh.pipeline_size > 1:  # there is no collective schedule, so every unit is reduced now
            for unit in range(len(self._units)):
                self._issue(unit)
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
        self._complete()
        unused = -1
        for mask in filter(None, unused_by_rank):
            unused &= int(mask, 16)
        started = [gradients for gradients in self._all if gradients.sum.started]
        for gradients in started:
            if gradients.bucket.stage and gradients.bucket.replicas.size > 1:
                completion = gradients.sum.join_replicas(gradients.bucket.replicas)
                self._complete()
                self._completions.append(completion)
            if gradients.bucket.copies:  # last, so that the copies get the same bits
                self._complete()
                gradients.sum.join_replicas(gradients.bucket.copies)()
                unused &= ~((gradients.bucket.name in used_tied_buckets) << gradients.first_bit)
            for index, shard in enumerate(gradients.bucket.shards):
                shard.grad = None if unused >> (gradients.first_bit + index) & 1 else gradients.sum.regions[index]
        self._complete()
        return sum_of_squares([tensor for g in started for tensor in g.sum.norm_terms()], self._mesh.device)

    def clear(self) -> None:
        self._complete()
        self._used = 0
        for gradients in self._all:
            gradients.local, gradients.accumulated = None, False
            gradients.arrived.clear()
            gradients.sum.clear()
            for shard in gradients.bucket.shards:
                shard.grad = None

    def close(self) -> None:
        for _, handle in self._hooks.values():
            handle.remove()
        self._hooks.clear()  # a node remembers the shape that its parameter had here
        self._receivers.clear()

    def _receive(self, unit: int, gradients: _Gradients, index: int, grads: tuple[Tensor | None]) -> tuple[None]:
        """Runs in place of autograd's accumulation into `.grad`."""
        if self._arrivals is None:
            raise UsageError(
                f"{gradients.bucket.layout.placements[index].names[0]} got a gradient outside its engine's backward; "
                "call engine.backward(loss) in place of loss.backward(), and if this is another engine's loss, freeze "
                "the model for that pass"
            )
        if grads[0] is not None:  # autograd calls this on the stream on which the parameter was hooked
            call_on(self._stream, self._take, unit, gradients, index, grads[0])
        return (None,)

    def _take(self, unit: int, gradients: _Gradients, index: int, grad: Tensor) -> None:
        place = gradients.bucket.layout.whole(self._local(gradients), index)
        if index in gradients.arrived:
            accumulate(place, grad)
        elif grad.is_sparse:
            place.zero_().add_(grad)
        else:
            place.copy_(grad)
        self._note_arrival(unit, gradients, index)

    def _note_arrival(self, unit: int, gradients: _Gradients, index: int) -> None:
        assert self._arrivals is not None
        recorder.progress()  # no module is called in a long backward pass
        gradients.arrived.add(index)
        gradients.accumulated |= not self._sending
        self._used |= 1 << (gradients.first_bit + index)
        self._arrivals[unit] += 1
        if self._sending:
            self._collectives.note((REDUCE, unit))
            expected = self.expected[unit] or sum(len(g.bucket.parameters) for g in self._units[unit])
            if self._arrivals[unit] == expected:
                self._collectives.advance((REDUCE, unit))

    def _local(self, gradients: _Gradients) -> Tensor:
        if gradients.local is None:
            gradients.local = gradients.sum.new_local(torch.float32 if self.sums_in_fp32 else gradients.bucket.dtype)
        return gradients.local

    def _issue(self, unit: int) -> None:
        self._complete()  # the previous unit had a unit's backward to travel in; this bounds the buffers in flight
        for gradients in self._units[unit]:
            with torch.inference_mode(False), torch.no_grad():
                local, layout = self._local(gradients), gradients.bucket.layout
                for index in range(len(layout.placements)):
                    if index not in gradients.arrived:
                        layout.whole(local, index).zero_()
                self._completions.append(gradients.sum.add(local, accumulated=gradients.accumulated))
            gradients.local, gradients.accumulated = None, False
            gradients.arrived.clear()

    def _complete(self) -> None:
        while self._completions:
            self._completions.pop(0)()
