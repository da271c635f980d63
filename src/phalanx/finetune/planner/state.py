"""Counts what a rank holds besides activations, and what it sends, with the engine's own buckets and buffer pool."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from phalanx.distributed.layout import Placement, TensorSplit
from phalanx.distributed.transports.torch_backends import is_staged
from phalanx.finetune.config import JobConfig
from phalanx.finetune.planner.candidate import Layout
from phalanx.finetune.planner.meta_model import MetaModel
from phalanx.optim.owners import ROUND_ELEMENTS
from phalanx.parallel.zero.bucket import Bucket
from phalanx.parallel.zero.schedule import EXPERTS, GATHER, REDUCE, RESIDENT_UNITS, Op, guess_trace, with_prefetch
from phalanx.parallel.zero.units import UnitPlan
from phalanx.runtime.buffers import BufferPool
from phalanx.runtime.moments import BLOCK
from phalanx.runtime.storage import MemoryStore

META = torch.device("meta")
_MOMENT_BYTES = {"fp32": 4, "bf16": 2, "int8": 1 + 2 / BLOCK}
_WHOLE_UPDATE_BYTES = 16  # for each element that is whole: the weight, the gradient and two temporaries


class _BucketKind(NamedTuple):
    """The parameters of one bucket."""

    dtype: torch.dtype
    trains: bool
    shapes: tuple[tuple[int, ...], ...]
    copies: int  # ranks of the pipeline that hold them
    whole_share: float  # of their elements, that the optimizer brings whole to one rank
    of_experts: bool  # whether expert parallelism has split them


class _BucketSize(NamedTuple):
    """The size of a bucket: `full` and `shard` in elements, `values` and `master` in bytes."""

    full: int
    shard: int
    values: int
    master: int  # 0 where it is the values
    is_staged: bool  # whether NCCL needs a second whole buffer to all-gather or reduce-scatter it


class _UnitBuffers(NamedTuple):
    """The bytes that one unit borrows."""

    weights: tuple[int, ...]  # gathered weights, by bucket
    gradients: tuple[int, ...]  # this rank's gradients
    shards: tuple[int, ...]  # in the update
    # On a GPU, only while a collective is in flight:
    gathering: int
    reducing: int
    spreading: int


@dataclass(frozen=True)
class RankUnits:
    """The ZeRO units of the first rank of a tensor group, whose shards are the largest."""

    kinds: tuple[tuple[_BucketKind, ...], ...]
    forward: tuple[Op, ...]
    widened: int  # bytes of all quantized weights in the compute type
    widened_at_once: int
    updated_whole: tuple[tuple[int, ...], ...]  # shapes


@dataclass
class RankState:
    """A rank's model state and traffic, in bytes. The first four are on the device, and traffic is for one step."""

    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    buffers: int = 0
    host: int = 0
    disk: int = 0
    moments: int = 0  # Adam's: the part of `optimizer` that the first update allocates
    updating: int = 0  # on the device, while an update lasts
    to_shards: int = 0  # sent to the ranks that share the state
    to_replicas: int = 0
    to_ties: int = 0  # to other stages that hold the same parameter
    to_host: int = 0  # and back
    to_disk: int = 0
    collected: int = 0  # read and written to collect one micro-batch's gradients
    copied: int = 0  # and for the rank's own part of the collectives
    trained: int = 0  # elements that the rank updates
    widened: int = 0  # written to widen the quantized weights for one pass
    orthogonalising: int = 0  # the rank's FLOP in Muon's update
    collectives: int = 0

    @property
    def lasting(self) -> int:
        return self.parameters + self.gradients + self.optimizer


def find_units(
    meta_model: MetaModel,
    splits: Mapping[nn.Parameter, TensorSplit],
    experts: Mapping[int, list[nn.Parameter]],
    plan: UnitPlan,
    copied: Mapping[nn.Parameter, int],
) -> RankUnits:
    """`experts` has the parameters of each layer of split experts that this rank of the pipeline holds."""
    units, codecs, whole = [], meta_model.codecs, meta_model.updated_whole
    held = [*plan.units, *([p] for p in copied)]
    # A layer's op all-gathers and reduces its unit, as the use of any other unit does.
    unit_of = {layer: len(held) + number for number, layer in enumerate(experts)}
    forward = [
        (GATHER, unit_of[i]) if op == EXPERTS else (op, i) for op, i in plan.forward if op != EXPERTS or i in unit_of
    ]
    held += experts.values()
    widened: dict[nn.Parameter, int] = {}
    for parameters in held:
        shapes: dict[tuple[torch.dtype, bool, bool], dict[nn.Parameter, tuple[int, ...]]] = {}
        for p in parameters:
            split, dtype = splits.get(p), meta_model.dtypes[p]
            shape = split.shape_of(0) if split else tuple(p.shape)
            if codec := codecs.get(p):
                widened[p] = math.prod(shape) * dtype.itemsize
                shape, dtype = ((codec.window(split.dim, split.runs(0)) if split else codec).nbytes,), torch.uint8
            shapes.setdefault((dtype, p.requires_grad, bool(split and split.of_experts)), {})[p] = shape
        buckets = []
        for (dtype, trains, of_experts), found in shapes.items():
            share = sum(p.numel() for p in found if p in whole) / max(sum(p.numel() for p in found), 1)
            buckets.append(
                _BucketKind(dtype, trains, tuple(found.values()), copied.get(parameters[0], 1), share, of_experts)
            )
        units.append(tuple(buckets))
    # One matrix is wide at a time, but all of a layer's experts are.
    stacks = (sum(widened.get(p, 0) for p in found if p.dim() == 3) for found in meta_model.members.values())
    at_once = max([0, *widened.values(), *stacks])
    updated = tuple(tuple(p.shape) for parameters in held for p in parameters if p in whole)
    return RankUnits(tuple(units), tuple(forward), sum(widened.values()), at_once, updated)


def find_state(units: RankUnits, layout: Layout, job: JobConfig, micro_batches: int, *, on_gpu: bool) -> RankState:
    """Adds up the memory and the traffic of each bucket of a rank's units."""
    state, in_pipeline = RankState(), layout.pipeline > 1
    places = {"none": "", "cpu": "host" if on_gpu else "", "disk": "disk"}
    for_optimizer, for_parameters = places[layout.offload_optimizer], places[layout.offload_params]
    wide = job.engine.sums_in_fp32(layout.data * layout.context, accumulating=micro_batches > 1)
    keeps_weights = in_pipeline or (layout.stage == 3 and job.engine.zero.reshard is False)
    trace = [] if in_pipeline else guess_trace(units.forward, _trainable(units), gathers=layout.stage == 3)
    op_counts, pooled = Counter(trace), []

    def keep(size: int, kind: str, place: str, *, pinned: bool = False) -> None:
        size = 1 << (size - 1).bit_length() if pinned and place == "host" else size  # as torch rounds them
        setattr(state, place or kind, getattr(state, place or kind) + size)

    def move(size: int, place: str) -> None:
        state.to_host += size * bool(place and on_gpu)
        state.to_disk += size * (place == "disk")

    for index, unit in enumerate(units.kinds):
        weights, gradients, shards = [], [], []
        gathering = reducing = spreading = 0
        is_served = any(bucket.of_experts for bucket in unit)
        is_kept = in_pipeline or (keeps_weights and not is_served)
        reduces_once = keeps_weights or (layout.stage < 2 and not is_served)
        holds = in_pipeline or (reduces_once and micro_batches > 1)  # whole gradients, through the step
        rounds = 1 if holds else micro_batches  # of collectives in a step
        for bucket in unit:
            data = layout.data * layout.context // (layout.expert if bucket.of_experts else 1)  # ranks with its weights
            stage = layout.stage if bucket.trains or layout.stage == 3 else 0
            shard_count, itemsize = data // layout.replicas if stage else 1, bucket.dtype.itemsize
            size = _size(bucket, stage, shard_count, for_optimizer == for_parameters, on_gpu and not for_parameters)
            keep(size.values, "parameters", for_parameters, pinned=True)
            gathers = micro_batches * op_counts[GATHER, index] if stage == 3 and not is_kept else int(stage > 0)
            state.to_shards += gathers * (size.full - size.shard) * itemsize
            state.copied += gathers * 2 * size.shard * itemsize
            state.collectives += gathers + rounds * bucket.trains
            move(gathers * size.values, for_parameters)
            if (
                stage == 3 and shard_count > 1 and size.values > size.shard * itemsize
            ):  # each all-gather casts master weights
                gathering += size.shard * itemsize
            if stage == 3 and not (is_served and shard_count == 1 and size.values == size.full * itemsize):
                weights.append(size.full * itemsize)
                gathering += size.full * itemsize * size.is_staged + size.values * bool(for_parameters)
            if not bucket.trains:
                continue
            grad = 4 if wide else itemsize
            whole, summed = size.full * grad, size.shard * grad
            moments = _moment_bytes(job, bucket, size, data)
            keep(size.master + moments, "optimizer", for_optimizer)
            state.moments += moments * (not for_optimizer)
            state.gradients += whole * holds
            if for_optimizer or not holds:
                keep(summed, "gradients", for_optimizer, pinned=True)
            is_sharded = stage > 0 and data > 1  # if not, a first micro-batch's gradients go straight to their sum
            if not holds and (is_sharded or for_optimizer or rounds > 1):
                gradients.append(whole)
            reducing += whole * size.is_staged
            if stage in (1, 2):
                spreading = max(spreading, size.full * itemsize * size.is_staged)
            if is_sharded and (holds or for_optimizer):
                shards.append(summed)
            elif stage in (1, 2) and itemsize < 4:
                shards.append(size.shard * itemsize)
            move((2 * rounds - 1) * summed + size.shard * itemsize, for_optimizer)
            state.to_disk += 2 * (4 * size.shard + moments) * (for_optimizer == "disk")
            state.to_shards += rounds * (whole - summed) if stage else _all_reduce(whole, data)
            state.to_replicas += _all_reduce(summed, layout.replicas) if stage else 0
            state.to_ties += _all_reduce(summed, bucket.copies)
            is_direct = grad == itemsize and not is_served  # a linear layer's backward then writes into the bucket
            state.collected += whole * holds + (0 if is_direct else size.full * itemsize + whole)
            state.copied += rounds * 2 * summed * is_sharded
            state.trained += size.shard
            if not for_optimizer and job.optimizer.name == "sgd":  # torch's own step takes fp32 gradients
                state.updating += 4 * size.shard * (grad < 4)
        if is_kept:
            state.buffers, weights = state.buffers + sum(weights), []
        pooled.append(_UnitBuffers(tuple(weights), tuple(gradients), tuple(shards), gathering, reducing, spreading))
    # On shared memory a reduction is over when it returns, unless it goes on to replicas or to offload.
    is_immediate = job.engine.transport != "torch" and layout.replicas == 1 and not for_optimizer
    schedule = tuple(with_prefetch(trace)), tuple(pooled)
    state.buffers += _most_in_use(*schedule) if on_gpu else _pool_size(*schedule, 1 if is_immediate else 2)
    state.buffers, state.widened = state.buffers + units.widened_at_once, units.widened
    _add_whole_updates(
        state, units.updated_whole, layout.data * layout.context * layout.tensor, is_muon=job.optimizer.name == "muon"
    )
    return state


def _moment_bytes(job: JobConfig, bucket: _BucketKind, size: _BucketSize, data: int) -> int:
    if job.optimizer.name == "muon":
        return int((8 - 4 * bucket.whole_share) * size.shard)
    elements = size.full // data if bucket.whole_share else size.shard  # only a tensor's owner has its state
    return int(job.optimizer.moments * _MOMENT_BYTES[job.engine.optimizer_state] * elements)


def _add_whole_updates(state: RankState, shapes: Sequence[tuple[int, ...]], ranks: int, *, is_muon: bool) -> None:
    """Adds the cost of bringing each of these weights whole to one of the stage's ranks, and back."""
    sizes = [math.prod(shape) for shape in shapes]
    state.updating += _WHOLE_UPDATE_BYTES * max([*sizes, min(sum(sizes), ROUND_ELEMENTS)])
    state.to_shards += (4 if is_muon else 12) * sum(sizes) * (ranks - 1) // ranks**2
    if is_muon:  # five iterations of three matmuls
        sides = ((size, *sorted(shape[-2:])) for size, shape in zip(sizes, shapes, strict=True))
        state.orthogonalising = (
            sum(size * short * (20 * long + 10 * short) // long for size, short, long in sides) // ranks
        )


def _all_reduce(size: int, ranks: int) -> int:
    return 2 * size * (ranks - 1) // ranks


def _trainable(units: RankUnits) -> set[int]:
    return {index for index, unit in enumerate(units.kinds) if any(bucket.trains for bucket in unit)}


@cache
def _size(kind: _BucketKind, stage: int, shard_count: int, in_one_store: bool, recasts_weights: bool) -> _BucketSize:
    store = MemoryStore(META)
    store.recasts_weights = recasts_weights
    stores: Any = SimpleNamespace(
        device=store, parameters=store, optimizer=store if in_one_store else MemoryStore(META)
    )
    groups: Any = SimpleNamespace(rank=0), None
    parameter = nn.Parameter(torch.empty(0), kind.trains)
    members = [(parameter, Placement(("",), shape, shard_count)) for shape in kind.shapes]
    bucket = Bucket(members, kind.dtype, groups, stores, stage=stage)
    master = 0 if bucket.master is bucket.values else 4 * bucket.master.numel
    return _BucketSize(
        bucket.layout.full_numel,
        bucket.layout.shard_numel,
        bucket.values.numel * bucket.values.dtype.itemsize,
        master,
        shard_count > 1 and is_staged(bucket.layout.pieces, kind.dtype.itemsize),
    )


@lru_cache(maxsize=256)
def _most_in_use(trace: Sequence[Op], units: Sequence[_UnitBuffers]) -> int:
    """Returns the peak of a GPU's buffers, each of which goes back to torch's allocator as soon as it is idle."""
    gathered: deque[_UnitBuffers] = deque(maxlen=RESIDENT_UNITS + 1)
    most = in_flight = sending = 0  # the last two are those of the latest all-gather and of the latest reduction
    for kind, index in trace or [(REDUCE, index) for index in range(len(units))]:
        unit = units[index]
        if kind == GATHER:  # the one before is waited for only once this one is issued
            gathered.append(unit)
            busy, in_flight = in_flight + unit.gathering + sending, unit.gathering
        else:  # the one before is waited for once this one's gradients are there
            busy = in_flight + sum(unit.gradients) + max(sending, unit.reducing)
            sending = sum(unit.gradients) + unit.reducing
        most = max(most, busy + sum(sum(each.weights) for each in gathered))
    spread = 0
    for unit in (unit for unit in units if unit.shards or unit.spreading):
        most = max(most, sum(unit.shards) + max(spread, unit.spreading))
        spread = sum(unit.shards) + unit.spreading
    return most


@lru_cache(maxsize=256)
def _pool_size(trace: Sequence[Op], units: Sequence[_UnitBuffers], reductions: int) -> int:
    """Returns the size of a CPU rank's pool, which keeps what a step's collectives and update have needed."""
    pool = BufferPool(META)
    gathered: deque[list[Tensor]] = deque()
    sending: deque[list[Tensor]] = deque()

    def take(held: deque[list[Tensor]], most: int, sizes: Sequence[int]) -> None:
        if len(held) == most:
            held.popleft()
        held.append([pool.take(size, torch.uint8) for size in sizes])

    for kind, index in trace:
        if kind == GATHER:
            take(gathered, RESIDENT_UNITS + 1, units[index].weights)
        else:
            take(sending, reductions, units[index].gradients)
    gathered.clear()
    sending.clear()
    for unit in units:
        take(sending, 2, unit.shards)
    return pool.nbytes
