"""ZeRO-3: all-gathers a unit when one of its parameters is read, and frees it soon after, unless it is kept.

Autograd would keep every gathered weight alive until backward. It is handed a reference to the weight's place instead,
and backward all-gathers the unit again when it unpacks that reference. Whatever escapes this (a view kept by the model,
another saved-tensor hook) keeps its buffer alive, and stays correct.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.parallel.zero.activation_offload import SavedTensor
from phalanx.parallel.zero.bucket import Bucket
from phalanx.parallel.zero.resharding import GatheredUnit, KeptUnits
from phalanx.parallel.zero.schedule import GATHER, RESIDENT_UNITS
from phalanx.parallel.zero.scheduler import CollectiveScheduler
from phalanx.runtime.device import call_on, current_stream, keep_for_current_stream
from phalanx.runtime.storage import PendingFetch, Stores
from phalanx.runtime.torch_private import (
    are_functorch_transforms_active,
    storage_address,
    temporarily_clear_interpreter_stack,
)


class _Read(torch.autograd.Function):
    """The gathered value of a parameter; its gradient is the parameter's."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, value: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.is_identity = True  # for `find_sink`
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


@dataclass(slots=True)
class _WeightReference:
    unit: int
    bucket: int
    dtype: torch.dtype
    geometry: tuple[Any, ...]  # shape, strides, offset
    weights_version: int


class Gatherer:
    def __init__(
        self,
        units: Sequence[Sequence[Bucket]],
        mesh: Mesh,
        stores: Stores,
        collectives: CollectiveScheduler,
        quantized: Collection[nn.Parameter],
        kept: KeptUnits,
    ) -> None:
        self._units, self._collectives, self._kept = units, collectives, kept
        kept.follow(units)
        self._device, self._stores = mesh.device, stores
        self._staged: tuple[int, list[PendingFetch]] | None = None  # the next unit's shards, on their way from offload
        self._all_places = {
            parameter: (u, b, index)
            for u, unit in enumerate(units)
            for b, bucket in enumerate(unit)
            for index, parameter in enumerate(bucket.parameters)
        }
        self._places = {p: place for p, place in self._all_places.items() if p not in quantized}
        # The unit and bucket last put in each storage, by its address. An activation may get that once it is freed.
        self._holders: dict[int, tuple[int, int, weakref.ref[UntypedStorage]]] = {}
        # Kept units pass through these two like the others, so that a pass has one trace whatever is kept.
        self._resident: dict[int, GatheredUnit] = {}  # oldest use first
        self._incoming: tuple[int, GatheredUnit] | None = None
        self._weights_version, self._in_pipeline = 0, mesh.pipeline_size > 1
        self._stream = current_stream(mesh.device)  # the last pass's
        collectives.issuers[GATHER] = self._issue

    def read(self, parameter: nn.Parameter) -> Tensor:
        # To a transform of torch.func, a parameter that the function captures is a constant from outside.
        with temporarily_clear_interpreter_stack() if are_functorch_transforms_active() else nullcontext():
            return _Read.apply(parameter, self.stored(parameter))

    def stored(self, parameter: nn.Parameter) -> Tensor:
        """Returns a parameter's gathered values, which for a quantized one are its packed bytes."""
        unit, bucket, index = self._all_places[parameter]
        return self._units[unit][bucket].layout.whole(self._buffer(unit, bucket), index)

    def unit_of(self, parameter: Any) -> int | None:
        """Returns None for whatever `read` does not serve."""
        return self._places[parameter][0] if parameter in self._places else None

    def stored_together(self, parameters: Sequence[nn.Parameter]) -> list[Tensor]:
        """Like `stored`, for parameters of one unit."""
        places = [self._places[parameter] for parameter in parameters]
        unit, buckets = places[0][0], self._units[places[0][0]]
        buffers = [self._buffer(unit, bucket) for bucket in range(len(buckets))]
        return [buckets[bucket].layout.whole(buffers[bucket], index) for _, bucket, index in places]

    def saving_references(self, save_other: Callable[[Tensor], SavedTensor]) -> saved_tensors_hooks:
        self._stream = current_stream(self._device)
        return saved_tensors_hooks(partial(self._pack, save_other), self._unpack)

    def gather_all(self) -> None:
        """All-gathers every unit until `release`, since the ranks cannot synchronize inside a pipeline's step."""
        with torch.inference_mode(False), torch.no_grad():
            for unit in range(len(self._units)):
                self._issue(unit)
                self._complete(unit, self._take_incoming())

    def after_read(self) -> None:
        if not self._in_pipeline:  # with all units resident, a check after every operation would be slow
            self.check_unchanged()

    def check_unchanged(self) -> None:
        for unit, gathered in self._resident.items():
            if bucket := gathered.changed_bucket():
                del self._resident[unit]
                raise UsageError(
                    f"a parameter among {bucket.name} was changed in place, which ZeRO-3 would lose; use "
                    "engine.load_state_dict()"
                )

    def release(self, *, weights_changed: bool = False) -> None:
        self._weights_version += weights_changed
        self._staged = None
        self._drop_incoming()
        if weights_changed:
            self._kept.drop()
        self.check_unchanged()
        self._resident.clear()

    def _buffer(self, unit: int, bucket: int) -> Tensor:
        call_on(self._stream, self._touch, unit)  # a model may read one unit on several streams
        gathered = self._resident[unit]
        keep_for_current_stream(full := gathered.buffers[bucket], gathered.stream)
        return full

    def _touch(self, unit: int) -> None:
        if unit in self._resident:
            self._resident[unit] = self._resident.pop(unit)
        else:
            with torch.inference_mode(False), torch.no_grad():
                self._all_gather(unit)

    def _all_gather(self, unit: int) -> None:
        if self._in_pipeline:
            raise UsageError(
                "under a pipeline with ZeRO-3, parameters have values only inside a step; use engine.full_state_dict()"
            )
        self.check_unchanged()
        if len(self._resident) == RESIDENT_UNITS:
            del self._resident[next(iter(self._resident))]
        self._collectives.note((GATHER, unit))
        if self._incoming is None or self._incoming[0] != unit:
            self._collectives.reach((GATHER, unit))
        gathered = self._take_incoming()
        if (upcoming := self._collectives.peek()) and upcoming[0] == GATHER:
            self._collectives.advance(upcoming)
        self._complete(unit, gathered)

    def _take_incoming(self) -> GatheredUnit:
        assert self._incoming is not None
        gathered, self._incoming = self._incoming[1], None
        return gathered

    def _complete(self, unit: int, gathered: GatheredUnit) -> None:
        gathered.complete()
        self._resident[unit] = gathered

    def _issue(self, unit: int) -> None:
        self._drop_incoming()
        self._incoming = unit, self._kept.units.get(unit) or self._start(unit)

    def _start(self, unit: int) -> GatheredUnit:
        shards = self._staged[1] if self._staged and self._staged[0] == unit else self._fetch(unit)
        following, keeps = self._collectives.upcoming(GATHER), unit >= self._kept.first
        self._staged = None
        if following is not None and following not in self._kept.units:
            self._staged = following, self._fetch(following)
        buckets, buffers, works = self._units[unit], [], []
        for b, bucket in enumerate(buckets):
            if keeps and not self._kept.keeps_all:  # the pool would hold it through a step that needs the memory
                with torch.inference_mode(False):
                    full = torch.empty(bucket.layout.full_numel, dtype=bucket.dtype, device=self._device)
            else:
                full = self._stores.buffer(bucket.layout.full_numel, bucket.dtype)
            forget = partial(self._holders.pop, address := storage_address(full))
            self._holders[address] = unit, b, weakref.ref(full.untyped_storage(), forget)
            buffers.append(full)
            works.append(bucket.all_gather(full, shards[b]()))
        gathered = GatheredUnit(buckets, buffers, works, self._device)
        if keeps:
            self._kept.units[unit] = gathered
        return gathered

    def _fetch(self, unit: int) -> list[PendingFetch]:
        return [bucket.values.fetch(self._device) for bucket in self._units[unit]]

    def _drop_incoming(self) -> None:
        if self._incoming:
            self._incoming[1].wait()
        self._incoming = None

    def _pack(self, save_other: Callable[[Tensor], SavedTensor], tensor: Tensor) -> Any:
        if type(tensor) is not Tensor:
            if tensor not in self._places:
                return save_other(tensor)
            with torch.no_grad():  # a custom autograd function saves the parameter itself
                tensor = self.read(tensor)  # type: ignore[arg-type]
        holder = self._holders.get(storage_address(tensor)) if tensor.layout is torch.strided else None
        if holder is None or tensor.is_nested:
            return save_other(tensor)
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        return _WeightReference(holder[0], holder[1], tensor.dtype, geometry, self._weights_version)

    def _unpack(self, saved: Any) -> Tensor:
        if type(saved) is not _WeightReference:
            return saved.open()
        if saved.weights_version != self._weights_version:
            raise UsageError("this loss was computed before the weights last changed; run the forward pass again")
        full = self._buffer(saved.unit, saved.bucket)
        if full.dtype is not saved.dtype:
            full = full.new_empty(0, dtype=saved.dtype).set_(full.untyped_storage())
        return full.as_strided(*saved.geometry)
