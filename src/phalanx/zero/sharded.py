"""A model under ZeRO: composes the plan, the buckets, the gatherer and the reducer."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from phalanx.buffers import BufferPool
from phalanx.comm import Work
from phalanx.layout import Placement, Shard, parameter_names
from phalanx.mesh import Mesh
from phalanx.zero.bucket import Bucket
from phalanx.zero.custody import Custody
from phalanx.zero.gatherer import Gatherer
from phalanx.zero.plan import plan_units
from phalanx.zero.player import Player
from phalanx.zero.reducer import Reducer
from phalanx.zero.tape import EVAL, TRAIN, guess_trace


class ShardedModel:
    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        player: Player,
        stage: int,
        dtypes: Mapping[nn.Parameter, torch.dtype],
        norms: Mapping[nn.Module, int],
    ) -> None:
        self._mesh, self._player = mesh, player
        self.stage = stage = 0 if mesh.idle else stage
        self.custody = Custody(model, mesh.device)
        plan, names = plan_units(model, norms), parameter_names(model)
        units: list[list[Bucket]] = []
        for parameters in plan.units:
            kinds: dict[tuple[torch.dtype, bool], list[tuple[nn.Parameter, Placement]]] = {}
            for p in parameters:
                placement = Placement(names[p], tuple(p.shape), mesh.data.size if stage else 1)
                kinds.setdefault((dtypes[p], p.requires_grad), []).append((p, placement))
            units.append([Bucket(group, dtype, stage, mesh.data, mesh.device) for (dtype, _), group in kinds.items()])
            for bucket in units[-1]:
                self.custody.take(bucket)
        self._buckets = [bucket for unit in units for bucket in unit]
        self.shards = [shard for bucket in self._buckets for shard in bucket.shards]
        self._scratch = BufferPool(mesh.device)
        self.reducer = Reducer(units, mesh, player)
        self._gatherer = Gatherer(units, mesh, player) if stage == 3 else None
        self.custody.guard(self._gatherer)
        trainable = {u for u, unit in enumerate(units) if any(bucket.shards for bucket in unit)}
        player.load(TRAIN, guess_trace(plan.forward, trainable, gathers=stage == 3))
        player.load(EVAL, guess_trace(plan.forward, None, gathers=stage == 3))

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """The scope of the model and its loss. With gradients on, the pass goes on into backward."""
        training = torch.is_grad_enabled() and bool(self.shards)
        self._player.begin_pass(TRAIN if training else EVAL)
        with self._saving():
            yield
        if not training:
            self.rest()

    def rest(self) -> None:
        """Ends any pass, and lets go of what is gathered."""
        self._player.end_pass()
        self._release()

    def backward(self, loss: Tensor, *, reduce: bool) -> None:
        self._player.begin_pass(TRAIN)
        self.reducer.hook(self.custody.displaced())
        with self.reducer.collecting(send=reduce), self._saving():  # a recomputed forward saves tensors too
            if loss.requires_grad:
                loss.backward()
        self._player.finish_lap()
        self._player.end_pass(late=reduce and self.reducer.has_unsent)
        self._release()

    def gradients_to_measure(self) -> list[Tensor]:
        """This rank's share of the step's gradient: over all ranks, each element appears once."""
        shards = self.shards if self.stage else self.shards[self._mesh.data.rank :: self._mesh.data.size]
        return [shard.grad for shard in shards if shard.grad is not None]

    def prepare_update(self) -> None:
        self._release(weights_changed=True)
        if self._gatherer:
            self._gatherer.trim()
        self._reclaim()
        self.custody.adopt_edits(self._buckets)

    def update_rounds(self) -> Iterator[list[Shard]]:
        """Yields each bucket's shards, whose `copy` the caller fills, and spreads them while it fills the next."""
        in_flight: tuple[Bucket, Work] | None = None
        for bucket in (bucket for bucket in self._buckets if bucket.master is not None):
            assert bucket.master is not None
            packing, gathers = bucket.packing, self.stage in (1, 2)
            if bucket.dtype == torch.float32:
                source = bucket.master
            else:
                source = self._scratch.take(packing.shard_numel, bucket.dtype) if gathers else bucket.values
            for index, shard in enumerate(bucket.shards):
                shard.copy = None if source is bucket.master else packing.box(source, index)
            yield bucket.shards
            for shard in bucket.shards:
                shard.copy = None
            if gathers:
                _land(in_flight)
                what = f"gather of {bucket.name}"
                in_flight = bucket, self._mesh.data.all_gather(bucket.values, source, packing.pieces, what=what)
        _land(in_flight)
        self.custody.mark_changed()

    def collect(self, *, keep: bool = True, original_types: bool = False) -> dict[nn.Parameter, Tensor]:
        """Every parameter whole, on the CPU. Collective; a rank that does not `keep` them only helps."""
        self._release()
        self.custody.adopt_edits(self._buckets)
        values, displaced = {}, set(self.custody.displaced())
        for bucket in self._buckets:
            for parameter, value in zip(bucket.parameters, bucket.collect(), strict=True):
                if parameter in displaced:
                    value.copy_(parameter.detach())
                if self._mesh.has_idle_ranks:
                    self._mesh.host.broadcast(value, 0, what="broadcast of weights to idle ranks").wait()
                if keep:
                    values[parameter] = value.to(self.custody.origins[parameter][1]) if original_types else value
        return values

    def load(self, values: Mapping[nn.Parameter, Tensor]) -> None:
        """Sets every parameter to rank 0's value. Collective."""
        self._release(weights_changed=True)
        self._reclaim()
        for bucket in self._buckets:
            for index, parameter in enumerate(bucket.parameters):
                bucket.load(index, values[parameter].detach())
        self.custody.mark_changed()

    def close(self, values: Mapping[nn.Parameter, Tensor] | None) -> None:
        self.reducer.close()
        self.custody.give_back(values)

    def _reclaim(self) -> None:
        self.reducer.hook(self.custody.displaced())
        self.custody.reclaim()

    def _saving(self) -> AbstractContextManager[None]:
        return self._gatherer.saving_notes() if self._gatherer else nullcontext()

    def _release(self, *, weights_changed: bool = False) -> None:
        if self._gatherer:
            self._gatherer.release(weights_changed=weights_changed)


def _land(in_flight: tuple[Bucket, Work] | None) -> None:
    if in_flight:
        bucket, work = in_flight
        work.wait()
        bucket.packing.to_wholes(bucket.values)
