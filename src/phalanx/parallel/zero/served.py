"""The units of experts, which a rank runs for other ranks' tokens, also while it has no pass of its own.

So neither their all-gathers nor their reductions can follow from what this rank's model does. Both belong to the
layer's own op of the collective schedule: at stage 3 a unit is all-gathered for each run of consecutive ops, and at
any stage it is reduced at its last op in a round of training.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from phalanx.distributed import Work
from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.parallel.zero.bucket import Bucket
from phalanx.parallel.zero.registry import ParamRegistry
from phalanx.parallel.zero.schedule import EXPERTS, REDUCE
from phalanx.parallel.zero.scheduler import CollectiveScheduler
from phalanx.runtime.storage import Stores


class Links(NamedTuple):
    """What the rest of ZeRO does for the units."""

    await_weights: Callable[[], None]  # the all-gathers of an update, at stages 1 and 2
    run_hooks: Callable[[nn.Parameter, Tensor], Tensor]
    add_gradient: Callable[[nn.Parameter, Tensor], None]


class ServedUnits:
    def __init__(
        self,
        units: Mapping[int, tuple[int, Sequence[Bucket]]],
        registry: ParamRegistry,
        mesh: Mesh,
        stores: Stores,
        collectives: CollectiveScheduler,
        links: Links,
        *,
        keeps: bool,
    ) -> None:
        """`units` has each layer's unit: its number, and its buckets. If it `keeps`, they stay gathered."""
        self._units, self._device, self._stores, self._collectives = units, mesh.device, stores, collectives
        self._links, self._keeps = links, keeps
        self._places = {
            parameter: (layer, bucket, index)
            for layer, (_, buckets) in units.items()
            for bucket in buckets
            for index, parameter in enumerate(bucket.parameters)
        }
        self._codecs = {p: registry.local_codec(p) for p in self._places if p in registry.codecs}
        self._gathered: dict[Bucket, Tensor] = {}
        self._incoming: dict[Bucket, Work] = {}
        self._sums: dict[nn.Parameter, Tensor] = {}  # one layer's gradients, which the reducer does not have yet
        self.takes_gradients = False  # true during the engine's own backward pass
        nodes = {p: get_gradient_edge(p).node for p in self._places if p.requires_grad}
        self._guards = [(node, node.register_prehook(partial(_refuse, self._name(p)))) for p, node in nodes.items()]

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._places

    def read(self, parameter: nn.Parameter) -> Tensor:
        """Returns this rank's experts of a parameter, in the compute type. They must not be kept."""
        _, bucket, index = self._places[parameter]
        if work := self._incoming.pop(bucket, None):
            work.wait()
            bucket.layout.to_wholes(self._gathered[bucket])
        if bucket.stage < 3 and parameter not in self._codecs:
            self._links.await_weights()
            return Tensor.detach(parameter)  # which the script may have pointed at an average
        stored = bucket.layout.whole(self._gathered[bucket] if bucket.stage == 3 else bucket.full, index)
        return self._codecs[parameter].decode(stored, parameter.dtype) if parameter in self._codecs else stored

    def add_gradient(self, parameter: nn.Parameter, grad: Tensor) -> None:
        """Sums a layer's gradients in fp32 until `flush`, since a long sequence has one for each tile. Collective."""
        grad = self._links.run_hooks(parameter, grad)
        if self._sums and self._places[parameter][0] != self._places[next(iter(self._sums))][0]:
            self.flush()
        self._sums[parameter] = self._sums[parameter].float().add_(grad) if parameter in self._sums else grad

    @contextmanager
    def collecting(self) -> Iterator[None]:
        self.takes_gradients = True
        try:
            yield
        finally:
            self.takes_gradients = False

    def flush(self) -> None:
        while self._sums:
            self._links.add_gradient(*self._sums.popitem())

    @contextmanager
    def during_op(self, layer: int) -> Iterator[None]:
        """Surrounds a layer's op. What it issues depends only on the schedule, and so is the same on all ranks."""
        self._gather(layer)
        yield
        self.flush()
        if (following := self._collectives.upcoming(EXPERTS)) != layer:
            self.release()
            if following is not None:
                self._gather(following)
        if self._collectives.is_last_in_training((EXPERTS, layer)):
            self._collectives.issuers[REDUCE](self._units[layer][0])

    def gather_all(self) -> None:
        """All-gathers every layer for a pipeline's step, until `release`. Collective."""
        for layer in self._units:
            self._gather(layer)

    def release(self, *, weights_changed: bool = False) -> None:
        if self._keeps and not weights_changed:
            return
        while self._incoming:
            self._incoming.popitem()[1].wait()
        self._gathered.clear()

    def close(self) -> None:
        for _, handle in self._guards:
            handle.remove()
        self._guards.clear()
        del self._links  # which hold the model that holds this

    def _gather(self, layer: int) -> None:
        for bucket in (each for each in self._units[layer][1] if each.stage == 3 and each not in self._gathered):
            stored = bucket.values.read(self._device)
            if bucket.group.size == 1 and stored.dtype == bucket.dtype and not stored.storage_offset():
                self._gathered[bucket] = stored
            else:
                self._gathered[bucket] = full = self._stores.buffer(bucket.layout.full_numel, bucket.dtype)
                self._incoming[bucket] = bucket.all_gather(full, stored)

    def _name(self, parameter: nn.Parameter) -> str:
        _, bucket, index = self._places[parameter]
        return bucket.layout.placements[index].names[0]


def _refuse(name: str, grads: tuple[Tensor | None]) -> None:
    if grads[0] is not None:
        raise UsageError(
            f"the loss reads {name} outside its layer, but under expert.size each rank has only its own experts; "
            "leave them out of that term, or decay them with the optimizer's weight_decay"
        )
