"""A model under ZeRO: composes the plan, the buckets, the gatherer and the reducer."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from phalanx.distributed.layout import Holders, Placement, Shard, parameter_names
from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError, warn
from phalanx.parallel.zero.activation_offload import ActivationOffloader, SavedTensor
from phalanx.parallel.zero.arriving import ArrivingWeights
from phalanx.parallel.zero.bucket import Bucket
from phalanx.parallel.zero.frozen import FrozenMaster
from phalanx.parallel.zero.gatherer import Gatherer
from phalanx.parallel.zero.grad_hooks import GradientHooks
from phalanx.parallel.zero.native_reads import explaining_native_errors
from phalanx.parallel.zero.quantized import QuantizedWeights
from phalanx.parallel.zero.reducer import Reducer
from phalanx.parallel.zero.registry import ParamRegistry
from phalanx.parallel.zero.resharding import KeptUnits, Reshard
from phalanx.parallel.zero.schedule import EVAL, MASTER, TRAIN, guess_trace
from phalanx.parallel.zero.scheduler import CollectiveScheduler
from phalanx.parallel.zero.served import Links, ServedUnits
from phalanx.parallel.zero.units import plan_units
from phalanx.parallel.zero.widener import Widener
from phalanx.runtime.device import HOST
from phalanx.runtime.storage import FlatBuffer, MemoryBuffer, Stores

_TORN = "an error cut an update or a load short, so the weights are partly old and partly new"


class ShardedModel:
    """The constructor allocates the buckets. The caller then fills them with `put`, and calls `start`."""

    def __init__(
        self,
        registry: ParamRegistry,
        mesh: Mesh,
        collectives: CollectiveScheduler,
        stores: Stores,
        stage: int,
        norms: Mapping[nn.Module, int],
        holders: Holders | None = None,
        *,
        reshard: Reshard = True,
    ) -> None:
        self.registry, self._mesh, self._collectives, self._stores = registry, mesh, collectives, stores
        self.stage = 0 if mesh.idle else stage
        self._norms, self._stages = norms, holders
        self.quantized = QuantizedWeights(registry, mesh)
        self._build_buckets()
        self.kept = KeptUnits(mesh, reshard if stage == 3 else True)
        self.arriving = ArrivingWeights()
        self._gatherer: Gatherer | None = None
        self._widener: Widener | None = None
        self.offloader: ActivationOffloader | None = None
        self.scopes: list[Callable[[], AbstractContextManager[Any]]] = []  # around each forward and backward pass
        self.hooks = GradientHooks(registry.splits)
        self._writing = False
        mesh.sync.add_flag("torn", lambda: self._writing)

    def start(self) -> None:
        """Turns the model's parameters over to the filled buckets. Collective."""
        self._refresh()
        self.quantized.finish_write()
        self.registry.take([bucket for unit in self._units for bucket in unit], self.absent)
        parts = self._mesh, self._stores, self._collectives
        served = {layer: (u, self._units[u]) for u, layer in self._expert_layers.items()}
        # Before the reducer, whose hooks would take a gradient that these refuse.
        links = Links(self.arriving.wait, self._run_hooks, self._add_served)
        self.served = ServedUnits(served, self.registry, *parts, links, keeps=self.kept.keeps_all)
        # Experts need a round of the schedule for each micro-batch, but below stage 2 only the last has to reduce.
        reduces_once = self.kept.keeps_all or (self.stage < 2 and bool(self.registry.experts))
        self.reducer = Reducer(self._units, *parts, reduces_once=reduces_once)
        dense = [[] if u in self._expert_layers else unit for u, unit in enumerate(self._units)]
        self._gatherer = Gatherer(dense, *parts, self.registry.codecs, self.kept) if self.stage == 3 else None
        self._widener = self.quantized.open_widener(self._gatherer)
        self.registry.guard(self._gatherer, self._widener, self._master_copy)
        self.arriving.follow(self._buckets)
        self._numbers = {parameter: number for number, parameter in enumerate(self.names)}
        self._collectives.issuers[MASTER] = partial(self._serve_master, list(self.names))
        trainable = {u for u, unit in enumerate(self._units) if any(bucket.trains for bucket in unit)}
        forward = self._plan.forward if self._mesh.pipeline_size == 1 else []  # rounds could deadlock with sends
        self._collectives.load(TRAIN, guess_trace(forward, trainable, gathers=self.stage == 3))
        self._collectives.load(EVAL, guess_trace(forward, None, gathers=self.stage == 3))

    def regroup(self, dtypes: Mapping[nn.Parameter, torch.dtype]) -> None:
        """Moves to new buckets, which also hold the newly added or unfrozen parameters. Collective, between steps."""
        self.prepare_read()
        self.prepare_write()
        before, wide, packed = copy.copy(self), self.reducer.sums_in_fp32, self.quantized.places
        self._unhook()
        with self.registry.admitting(dtypes):
            self._build_buckets()
            for parameter in self.names:
                if parameter not in before.names:
                    self.put(parameter, parameter.detach())
                elif parameter in self._places:
                    self._take_over(parameter, before)
            self.quantized.take_over(packed)
            self.start()
        self.reducer.sums_in_fp32, self._writing = wide, False
        self._collectives.forget_schedules()
        if self.offloader:
            self.offloader.spare(self.resident_weights)

    def _take_over(self, parameter: nn.Parameter, before: "ShardedModel") -> None:
        """Moves a parameter's master weights from its old bucket, and reshards its optimizer state if need be."""
        old, new = (bucket.shards[index] for bucket, index in (before._places[parameter], self._places[parameter]))
        whole = before._local_whole(parameter, self.registry.master_dtype(parameter))
        new.master.put(new.placement.cut(whole, new.part).clone())
        new.state = dict(old.state)
        for key, buffer in old.state.items():
            if isinstance(buffer, FlatBuffer) and old.placement.parts != new.placement.parts:
                new.state[key] = self._stores.optimizer.allocate(new.master.numel, buffer.dtype)
                new.state[key].put(new.placement.cut(buffer.read(self._stores.update_device).view(old.shape), new.part))

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    def current_gatherer(self) -> Gatherer | None:
        return self._gatherer

    @property
    def resident_weights(self) -> list[Tensor]:
        return [bucket.full for bucket in self._buckets if bucket.stage < 3]

    # Passes

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Surrounds the model and its loss. With gradients on, the pass goes on into backward."""
        training = torch.is_grad_enabled() and bool(self.trainable_shards)
        self._collectives.begin_pass(TRAIN if training else EVAL)
        with self.saving_activations():
            yield
        if not training:
            self.release_gathered()

    @contextmanager
    def saving_activations(self) -> Iterator[None]:
        with self.scoped(), self._saving(self.offloader):
            yield
        if self.offloader:
            self.offloader.end_forward()

    @contextmanager
    def collecting(self, *, reduce: bool) -> Iterator[None]:
        self.reducer.hook(self.registry.displaced())
        hooks = self.hooks.wrapped({p: names for p, names in self.names.items() if p not in self.served}, self._joined)
        # A recomputed forward saves tensors too.
        with hooks, self.scoped(), self.reducer.collecting(send=reduce), self._saving(None), self.served.collecting():
            yield

    def _run_hooks(self, parameter: nn.Parameter, grad: Tensor) -> Tensor:
        return self.hooks.apply(parameter, self.names[parameter], self._joined, grad)

    def _add_served(self, parameter: nn.Parameter, grad: Tensor) -> None:
        """Takes a gradient of experts, which other ranks may cause while this one is in no backward pass."""
        with nullcontext() if self.served.takes_gradients else self.reducer.collecting(send=False):
            self.reducer.add(parameter, grad)

    def gather_all(self) -> None:
        """All-gathers every unit for a pipeline's step, until `release_gathered`. Collective."""
        if self._gatherer:
            self._gatherer.gather_all()
            self.served.gather_all()

    def release_gathered(self) -> None:
        """Ends any pass, and frees the gathered weights."""
        self._collectives.end_pass()
        self.served.release()
        self._release()

    def backward(self, loss: Tensor, *, reduce: bool) -> None:
        self._collectives.begin_pass(TRAIN)
        with self.collecting(reduce=reduce):
            if loss.requires_grad:
                loss.backward()
        self._collectives.finish_round()
        self._collectives.end_pass(late=reduce and self.reducer.has_unsent)
        self._release()

    # Writing the masters

    def prepare_write(self) -> None:
        self._release(weights_changed=True)
        self.served.release(weights_changed=True)
        self.reducer.hook(self.registry.displaced())
        self.registry.reclaim()
        self.registry.adopt_edits(self._buckets)
        self._writing = True

    def require_no_partial_write(self) -> None:
        """Raises if a rank had an unfinished write to its weights at the last synchronization."""
        if self._mesh.sync.is_raised("torn"):
            raise UsageError(f"{_TORN}; go back to a checkpoint with engine.load()")

    def update_buckets(self) -> Iterator[list[Shard]]:
        """Yields each bucket's shards for the caller to update, and all-gathers it during the next update."""
        yield from self._rounds(is_update=True)
        self.kept.end_update()
        self._writing = False
        self.registry.mark_changed()
        self._stores.trim()

    def put(self, parameter: nn.Parameter, value: Tensor | None) -> None:
        """Sets a master to rank 0's whole `value`. Collective."""
        mesh = self._mesh
        if parameter in self.registry.codecs and not mesh.idle:
            self._put_quantized(parameter, value)
            return
        if mesh.idle or (mesh.rank and parameter in self.absent):
            return
        whole = self._blank(parameter, None, mesh.device)
        if mesh.rank == 0 and value is not None:
            whole.copy_(value)
        if self._spread(parameter, whole):
            self.keep_part(parameter, whole)

    def _put_quantized(self, parameter: nn.Parameter, value: Tensor | None) -> None:
        mesh, quantized = self._mesh, self.quantized
        before = quantized.gather(parameter, self.holders[parameter][0]) if self._widener else None
        if mesh.rank == 0:
            assert value is not None
            packed = quantized.packed_from(parameter, value, before)
        else:
            packed = self.registry.codecs[parameter].blank(mesh.device)
        if not (mesh.rank and parameter in self.absent) and self._spread(parameter, packed):
            quantized.keep(parameter, packed)

    def _spread(self, parameter: nn.Parameter, whole: Tensor) -> bool:
        """Sends rank 0's `whole` to the ranks that hold the parameter. Returns whether this is one of them."""
        mesh, what = self._mesh, f"broadcast of {self.names[parameter][0]}"
        if mesh.rank == 0:
            mesh.pipeline.transfer([(whole, rank) for rank in self.holders[parameter] if rank], [], what=what).wait()
        elif mesh.copies.rank == mesh.tensor.rank == 0:
            mesh.pipeline.transfer([], [(whole, 0)], what=what).wait()
        if parameter not in self.absent:
            if mesh.copies.rank == 0:
                mesh.tensor.broadcast(whole, 0, what=what).wait()
            mesh.copies.broadcast(whole, 0, what=what).wait()
        return parameter not in self.absent

    def keep_part(self, parameter: nn.Parameter, whole: Tensor) -> None:
        if parameter in self.quantized.places:
            self.quantized.keep_values(parameter, whole)
        elif parameter not in self.absent:
            bucket, index = self._places[parameter]
            shard = bucket.shards[index]
            part = shard.placement.cut_whole(whole, shard.part)
            shard.master.put(part if part.numel() == whole.numel() else part.clone())  # a disk's queue would hold all

    def finish_write(self) -> None:
        """Brings the compute copies up to date, after the master weights were set. Collective."""
        self._refresh()
        self.quantized.finish_write()
        self.kept.drop()
        self._writing = False
        self.registry.mark_changed()

    # Reading the masters

    def exposed_shards(self) -> set[Shard]:
        """Returns the shards whose master weights are the very memory of the model's parameter."""
        return {shard for b in self._buckets if b.stage < 3 and b.master is b.values for shard in b.shards}

    def swapped_shards(self) -> dict[Shard, FlatBuffer]:
        """Returns what the master weights of displaced parameters will be, unless the script swaps them back."""
        places = [(parameter, *self._places[parameter]) for parameter in self.registry.displaced()]
        return {
            bucket.shards[index]: MemoryBuffer(bucket.edited(index, parameter.detach()).flatten(), self._stores.device)
            for parameter, bucket, index in places
        }

    def prepare_read(self) -> None:
        self._release()
        self.registry.adopt_edits(self._buckets)
        for shard in self.shards if self.stage < 3 else ():
            if isinstance(shard.master, FrozenMaster):
                shard.master.adopt_edits()

    def gather(self, parameter: nn.Parameter, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a new whole copy on the CPU, on all ranks but idle ones. Collective."""
        return self._gather_on_device(parameter, dtype).to(HOST)

    def _gather_on_device(self, parameter: nn.Parameter, dtype: torch.dtype | None = None) -> Tensor:
        mesh, owner = self._mesh, self.holders[parameter][0]
        if codec := self.registry.codecs.get(parameter):
            packed = self.quantized.gather(parameter, owner)
            return codec.decode(packed, dtype or self.registry.master_dtype(parameter)).contiguous()
        if mesh.pipeline.rank == owner:
            whole = self._local_whole(parameter, dtype or self.registry.master_dtype(parameter))
            if self.registry.displaced([parameter]):
                whole = _with_edits(whole, parameter)
            if parameter in self.registry.splits:
                whole = self._joined(parameter, whole)
        else:
            whole = self._blank(parameter, dtype, mesh.device)
        mesh.pipeline.broadcast(whole, owner, what=f"broadcast of {self.names[parameter][0]}").wait()
        return whole

    def whole(self, parameter: nn.Parameter, dtype: torch.dtype | None = None) -> Tensor:
        """Like `gather`, on idle ranks too. The default type is that of the master weights."""
        if not self._mesh.has_idle_ranks:
            return self.gather(parameter, dtype)
        whole = self._blank(parameter, dtype, HOST) if self._mesh.idle else self.gather(parameter, dtype)
        self._mesh.host.broadcast(whole, 0, what="broadcast of weights to idle ranks").wait()
        return whole

    def close(self, *, gather: bool, widens_all: bool = False) -> None:
        """Gives the parameters back. With `gather`, which is collective, they get the whole master weights."""
        values = None
        try:
            if gather:
                if self._mesh.sync.is_raised("torn"):
                    warn(_TORN)
                self.prepare_read()
                wide = ((p, dtype) for p, (_, dtype) in self.registry.origins.items() if p not in self.registry.codecs)
                values = {parameter: self.whole(parameter, dtype) for parameter, dtype in wide}
                values |= self.quantized.give_back(self.holders, widens_all=widens_all)
            else:
                self.quantized.give_back_own()
        finally:
            if self.arriving.abandon():
                warn(_TORN)
            self._unhook()
            self.registry.give_back(values)

    def discard(self) -> None:
        """Closes without giving the parameters values, for a model that nobody will use again."""
        self.arriving.abandon()
        self._unhook()
        self.registry.give_up()

    def _unhook(self) -> None:
        self.reducer.close()
        self.served.close()

    def _master_copy(self, parameter: nn.Parameter, *, for_new_module: bool) -> Tensor:
        """Returns the whole master weights, in at least fp32 if the engine trains. One rank alone may ask."""
        mesh, registry, name = self._mesh, self.registry, self.names[parameter][0]
        if mesh.pipeline_size > 1:
            raise UsageError("a model under a pipeline cannot be copied or averaged; use engine.full_state_dict()")
        if for_new_module and parameter in registry.splits:
            raise UsageError(
                f"{name} cannot be copied, since tensor or expert parallelism has split its layer; copy the model, or "
                "make its AveragedModel, before building the engine"
            )
        dtype = registry.master_dtype(parameter)
        with torch.inference_mode(False), torch.no_grad():
            is_here = self.stage < 3 and parameter not in registry.splits
            if is_here and parameter in self.quantized.places:
                whole = self._gather_on_device(parameter)  # which asks no other rank
            elif mesh.idle or (is_here and dtype == parameter.dtype):
                whole = Tensor.detach(parameter).clone()
            else:
                if not is_here or self._places[parameter][0].group.size > 1 or parameter in self._keepers:
                    self._collectives.request((MASTER, self._numbers[parameter]))
                whole = self._gather_on_device(parameter)
                if is_here:  # the script may have edited the parameter since the last update
                    whole = _with_edits(whole, parameter)
            return whole.float() if self.trainable_shards and whole.dtype in (torch.bfloat16, torch.float16) else whole

    def _serve_master(self, parameters: list[nn.Parameter], number: int) -> None:
        if not self._mesh.idle:
            with torch.inference_mode(False), torch.no_grad():
                self._gather_on_device(parameters[number])

    def _local_whole(self, parameter: nn.Parameter, dtype: torch.dtype) -> Tensor:
        """All-gathers the master weights on the device; of a split one, this rank's part. Collective."""
        bucket, index = self._places[parameter]
        whole = bucket.whole(index, dtype)
        if parameter in self._keepers and dtype != bucket.dtype:
            what = f"broadcast of {self.names[parameter][0]}"
            bucket.replicas.broadcast(whole, self._keepers[parameter], what=what).wait()
        return whole

    def _blank(self, parameter: nn.Parameter, dtype: torch.dtype | None, device: torch.device) -> Tensor:
        dtype = dtype or self.registry.master_dtype(parameter)
        return torch.empty(self.registry.shapes[parameter], dtype=dtype, device=device)

    def _joined(self, parameter: nn.Parameter, ours: Tensor) -> Tensor:
        """All-gathers a split parameter's values, or its gradient, from the ranks that hold its parts."""
        split, what = self.registry.splits[parameter], f"gather of {self.names[parameter][0]}"
        parts = [ours if part == split.part else ours.new_empty(split.shape_of(part)) for part in range(split.parts)]
        for source, part in enumerate(parts):
            split.group(self._mesh).broadcast(part, source, what=what).wait()
        return split.join(parts)

    def _build_buckets(self) -> None:
        registry, mesh = self.registry, self._mesh
        self.names = parameter_names(registry.model)
        self.holders = holders = self._stages or dict.fromkeys(self.names, (0,))
        place = -1 if mesh.idle and mesh.pipeline_size > 1 else mesh.pipeline.rank
        self.absent = {parameter for parameter in self.names if place not in holders[parameter]}
        copied = [p for p in self.names if len(holders[p]) > 1 and p not in self.absent]  # each is a unit of its own
        self._plan = plan_units(registry.model, self._norms, {*self.absent, *copied}, registry.experts)
        units = [] if mesh.idle else [*self._plan.units, *([parameter] for parameter in copied)]
        self._expert_layers: dict[int, int] = {}  # by unit
        for layer, module in enumerate(registry.experts):
            if own := [parameter for parameter in module.parameters() if not (mesh.idle or parameter in self.absent)]:
                self._expert_layers[len(units)] = layer
                units.append(own)
        self._units = [self._build_unit(parameters) for parameters in units]
        self._buckets = [bucket for unit in self._units for bucket in unit]  # of all but the quantized weights
        self.quantized.add_buckets(self._units, units, self._stores, self.stage)
        self._places = {p: (bucket, index) for bucket in self._buckets for index, p in enumerate(bucket.parameters)}
        self.shards = [shard for bucket in self._buckets for shard in bucket.shards]
        self.trainable_shards = [bucket.shards for bucket in self._buckets if bucket.trains]
        self._keepers: dict[nn.Parameter, int] = {}  # the one replica that has a frozen parameter's exact values
        turns = count()
        for bucket in self._buckets:
            copies = bucket.replicas
            for shard in bucket.shards:
                first = holders[shard.parameter][0] == place and bool(shard.placement.split or not mesh.tensor.rank)
                turn = next(turns) % copies.size
                shard.owned = turn == copies.rank and first
                if not bucket.trains and (widest := registry.master_dtype(shard.parameter)) != bucket.dtype:
                    if not bucket.stage:
                        self._keepers[shard.parameter] = turn
                    if bucket.stage or turn == copies.rank:
                        shard.master = FrozenMaster.beside(shard.master, self._stores.cold, widest)
            bucket.copies = mesh.ties.get(holders[bucket.parameters[0]])

    def _build_unit(self, parameters: list[nn.Parameter]) -> list[Bucket]:
        kinds: dict[tuple[torch.dtype, bool, bool], list[nn.Parameter]] = {}
        for parameter in (parameter for parameter in parameters if parameter not in self.registry.codecs):
            kind = self.registry.dtypes[parameter], parameter.requires_grad, self.registry.is_of_experts(parameter)
            kinds.setdefault(kind, []).append(parameter)
        buckets = []
        for (dtype, trains, experts), alike in kinds.items():
            # Below stage 3, frozen weights have nothing to shard.
            stage = self.stage if trains or self.stage == 3 else 0
            groups = self._mesh.bucket_groups(sharded=stage > 0, experts=experts)
            shape, splits = self.registry.local_shape, self.registry.splits
            members = [(p, Placement(self.names[p], shape(p), groups.shards.size, splits.get(p))) for p in alike]
            buckets.append(Bucket(members, dtype, groups, self._stores, stage=stage))
        return buckets

    def _rounds(self, *, is_update: bool = False) -> Iterator[list[Shard]]:
        for bucket in (bucket for bucket in self._buckets if bucket.trains):
            gathers, device = bucket.stage in (1, 2), self._stores.device
            if not gathers:
                source = bucket.values
            elif bucket.dtype == torch.float32 and self._stores.optimizer is device:
                source = bucket.master
            else:
                source = MemoryBuffer(device.buffer(bucket.layout.shard_numel, bucket.dtype, device.place), device)
            for index, shard in enumerate(bucket.shards):
                shard.copy = None if source is bucket.master else bucket.layout.region(source, index)
            yield bucket.shards
            for shard in bucket.shards:
                shard.copy = None
            if gathers:
                self.arriving.start(bucket, source, may_outlast=is_update)
        self.arriving.end_write()

    def _refresh(self) -> None:
        for shards in self._rounds():
            for shard in shards:
                shard.refresh_copy(self._stores.update_device)

    @contextmanager
    def scoped(self) -> Iterator[None]:
        with ExitStack() as entered:
            if self._gatherer or self._widener or self.absent:
                entered.enter_context(explaining_native_errors())
            for scope in self.scopes:
                entered.enter_context(scope())
            yield

    def _saving(self, offloader: ActivationOffloader | None) -> AbstractContextManager[Any]:
        save: Callable[[Tensor], SavedTensor] = offloader.save if offloader else SavedTensor
        if self._widener:
            save = partial(self._widener.save, save)
        if self._gatherer:
            return self._gatherer.saving_references(save)
        return saved_tensors_hooks(save, lambda saved: saved.open()) if offloader or self._widener else nullcontext()

    def _release(self, *, weights_changed: bool = False) -> None:
        self.arriving.wait()
        if self._gatherer:
            self._gatherer.release(weights_changed=weights_changed)
        if self._widener:
            self._widener.release()


def _with_edits(master: Tensor, parameter: nn.Parameter) -> Tensor:
    """The parameter's values, but with the master's bits in the elements that the script has left alone."""
    values = Tensor.detach(parameter)
    return torch.where(master.to(values.dtype) == values, master, values.to(master.dtype)).contiguous()
