"""Estimates one layout's memory, traffic and step time on a cluster, from its model state and a simulated step."""

from dataclasses import dataclass
from functools import cache, partial
from heapq import nlargest
from typing import Any

import torch

from phalanx.finetune.planner.candidate import Layout
from phalanx.finetune.planner.hardware import DISK_BANDWIDTH, HOST_BANDWIDTH, Cluster, DeviceSpec
from phalanx.finetune.planner.meta_model import MetaModel
from phalanx.finetune.planner.meter import flop_rate
from phalanx.finetune.planner.simulation import SimulatedStep, StepSimulator
from phalanx.finetune.planner.state import RankState, RankUnits, find_state, find_units
from phalanx.finetune.tasks.sft.probes import is_read_in_slices
from phalanx.model.batch import split_batch
from phalanx.model.router_loss import RouterFunctions
from phalanx.model.tiles import require_tileable
from phalanx.parallel.pipeline.runtime import MICRO_BATCHES_PER_RANK
from phalanx.record import recorder

# Measured on CPU ranks, with other models than those of benchmarks/plans.py.
RUNTIME = 480 * 10**6  # what one holds when it trains a model of no size: Python, torch and transformers
_NARROW_KERNELS = 30 * 10**6  # more in bf16
_EXTRA_HOLES = 3  # that malloc leaves in a rank's heap, besides one for each block
# A launcher keeps all tensors on the heap. Without one, glibc maps those from this size, and they leave no holes.
_MMAP_THRESHOLD = 32 * 2**20
_EVEN = 0.9  # the least that a rank holds, as a share of the first, whose shards are the largest
_UPDATE_BYTES = 30  # read and written for an element: master weight, Adam's state, the gradient twice, the copy


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    data: int  # ranks
    micro_batch_size: int
    micro_batches: int
    memory: dict[str, int]  # by kind, on the fullest rank
    host: int  # bytes of host memory; this and the rest are the most of any rank
    disk: int
    traffic: dict[str, int]  # sent in a step, by group
    bubble: float
    seconds: float

    @property
    def total(self) -> int:
        return sum(self.memory.values())

    def fits(self, cluster: Cluster) -> bool:
        return cluster.holds(self.total, self.host)


class Estimator:
    """Estimates layouts of one job, and caches what they share. For an invalid layout it raises the engine's error."""

    def __init__(self, meta_model: MetaModel, device: DeviceSpec) -> None:
        self.meta_model, self._device, self._simulator = meta_model, device, StepSimulator(meta_model, device)
        self._units, self._states = cache(self._find_units), cache(self._find_states)
        self._balances_routers = RouterFunctions(meta_model.model).are_switched_on
        sliced = {module.weight for module in meta_model.model.modules() if is_read_in_slices(module)}
        self._probed = {  # by whether the rank reads the weights where they are
            is_local: sum(nlargest(2, (4 * p.numel() for p in meta_model.dtypes if not (is_local and p in sliced))))
            for is_local in (False, True)
        }

    def local_batch_size(self, layout: Layout, ranks: int) -> int:
        """Returns the most sequences that a data rank has in a step."""
        return -(-self.meta_model.job.batch_size // layout.data_size(ranks))

    def states(self, layout: Layout, ranks: int, micro_batches: int) -> list[RankState]:
        """Returns the model state of each rank of the pipeline."""
        common = layout._replace(data=layout.data_size(ranks), micro_batch_size=None, sequence_parallel=False)
        common = common._replace(offloads_activations=False, recomputes=bool(layout.recomputes) and layout.pipeline > 1)
        return self._states(common, micro_batches if layout.pipeline == 1 else min(micro_batches, 2))

    def lower_bound(self, layout: Layout, ranks: int) -> list[tuple[int, int]]:
        """Returns the bytes of device and host memory that each working rank needs for any batch, without a dry run."""
        data = layout.data_size(ranks)
        if data * layout.sharing > ranks or data % (layout.replicas * layout.expert):
            return []
        # The fullest stage holds an even share or more, and pinned memory is rounded up by less than half.
        unsplit = layout._replace(data=data, pipeline=1, schedule="auto")
        [state] = self.states(unsplit, ranks, 1)
        least = int(_EVEN * state.lasting), state.host // 2
        return [(least[0] // layout.pipeline, least[1] // layout.pipeline)] * (data * layout.sharing)

    def estimate(self, layout: Layout, cluster: Cluster, length: int) -> Estimate:
        recorder.progress()
        if layout.pipeline > 1:
            require_tileable(layout.applied_to(self.meta_model.job.engine))
        on_gpu, pipeline_size = self._device.is_gpu, layout.pipeline
        data, share = layout.data_size(cluster.ranks), self.local_batch_size(layout, cluster.ranks)
        size, count = _micro_batches(
            share, layout.micro_batch_size, MICRO_BATCHES_PER_RANK * pipeline_size if pipeline_size > 1 else 1
        )
        states = self.states(layout, cluster.ranks, count)
        between_stages = cluster.rate(pipeline_size, data * layout.context * layout.tensor)
        step = self._simulator.simulate(layout, size, count, length, between_stages)
        offloads = layout.offloads_activations and (on_gpu or bool(self.meta_model.job.engine.zero.offload_dir))
        rounding = (1 << (step.hidden - 1).bit_length()) / step.hidden if on_gpu else 1  # as torch pins memory
        moved = [int(kept * rounding) * offloads for kept in step.kept]
        activations = step.busiest if offloads else step.peak
        working = step.seconds + _between_nodes(step, layout, cluster)
        working *= share / (size * count) if pipeline_size == 1 else 1  # the last one may be short
        if self._balances_routers and (count > 1 or pipeline_size > 1):  # a first pass counts the whole batch's routing
            working *= 1 + step.forward_share
        saved = step.saved if offloads else 0
        memory_of = partial(_memory, self._probed[layout.tensor == layout.expert == pipeline_size == 1])
        memory = max(map(memory_of, states, activations), key=lambda kinds: sum(kinds.values()))
        if on_gpu and count == pipeline_size == 1 and not offloads:  # a GPU frees the last step's gradients
            held, made = max(step.snapshots, key=lambda each: each[0] + each[1] * states[0].gradients)
            memory = memory_of(states[0], held, made)
        memory["runtime"] = 0 if on_gpu else self._cpu_overhead(step.largest, pipeline_size, cluster.ranks)
        return Estimate(
            layout,
            data,
            size,
            count,
            memory,
            host=max(state.host + gone * on_gpu for state, gone in zip(states, moved, strict=True)),
            disk=max(state.disk + gone * (not on_gpu) for state, gone in zip(states, moved, strict=True)),
            traffic={
                "data": max(state.to_shards + state.to_replicas for state in states),
                **step.sent,
                "pipeline": step.to_stages + max(state.to_ties for state in states),
            },
            bubble=step.bubble,
            seconds=max(self._seconds(state, layout, cluster, working, count, saved) for state in states),
        )

    def _cpu_overhead(self, largest: int, pipeline_size: int, ranks: int) -> int:
        """Returns what a CPU rank holds besides tensors: the libraries, and freed memory that malloc cannot reuse.

        Each hole in the heap is about as large as a block's `largest` activation.
        """
        kernels = 0 if self.meta_model.precision == "fp32" else _NARROW_KERNELS
        holes = -(-len(self.meta_model.blocks) // pipeline_size) + _EXTRA_HOLES
        return RUNTIME + kernels + holes * (largest if ranks > 1 else min(largest, _MMAP_THRESHOLD))

    def _seconds(
        self, state: RankState, layout: Layout, cluster: Cluster, working: float, count: int, saved: int
    ) -> float:
        """Returns a step's time: compute (`working`), the communication that it does not hide, and the update."""
        device, tensor_size, data = self._device, layout.tensor, layout.data_size(cluster.ranks) * layout.context
        parts = data // layout.replicas if layout.stage else data
        sending = state.to_shards / cluster.rate(parts, tensor_size)
        sending += state.collectives * device.latency * (parts - 1).bit_length()
        sending += (state.to_host + 2 * saved * device.is_gpu) / device.to_host
        sending += (state.to_disk + 2 * saved * (not device.is_gpu)) * cluster.per_node / DISK_BANDWIDTH
        # Stage 3 overlaps with all compute, 2 with each backward, and 0 and 1 with the last. A pipeline sends after.
        overlapping = working * (2 / 3 / count, 2 / 3 / count, 2 / 3, 1)[layout.stage] * (layout.pipeline == 1)
        sending -= device.overlap * min(sending, overlapping)
        joining = state.to_replicas / cluster.rate(data // parts, parts * tensor_size)  # during the last backward
        sending += joining - device.overlap * min(joining, working * 2 / 3 / count * (layout.pipeline == 1))
        sending += state.to_ties / cluster.rate(layout.pipeline, data * tensor_size)
        on_host = device.is_gpu and layout.offload_optimizer != "none"
        updating = _UPDATE_BYTES * state.trained / (HOST_BANDWIDTH / cluster.per_node if on_host else device.bandwidth)
        updating += state.orthogonalising / flop_rate(device, torch.bfloat16)
        moved = count * (state.collected + (2 + bool(layout.recomputes)) * state.widened) + state.copied
        return working + sending + updating + moved / device.bandwidth

    def _find_states(self, layout: Layout, micro_batches: int) -> list[RankState]:
        by_rank = self._units(layout.tensor, layout.expert, layout.pipeline, layout.schedule, layout.recomputes)
        job, on_gpu = self.meta_model.job, self._device.is_gpu
        states = {units: find_state(units, layout, job, micro_batches, on_gpu=on_gpu) for units in set(by_rank)}
        return [states[units] for units in by_rank]

    def _find_units(self, tensor_size: int, expert_size: int, *pipeline: Any) -> list[RankUnits]:
        model, found = self.meta_model, []
        splits, experts = (
            model.splits(Layout(tensor=tensor_size, expert=expert_size)),
            model.experts(expert_size, tensor_size),
        )
        if stages := model.pipeline(*pipeline):
            experts.require_whole_in_stages(stages.holders)
        for rank, (plan, copied) in enumerate(model.units(tuple(experts.modules), *pipeline)):
            layers = enumerate(experts.layers)
            own = {i: layer.parameters for i, layer in layers if not stages or rank in stages.holders[layer.first]}
            found.append(find_units(model, splits, own, plan, copied))
        return found


def _between_nodes(step: SimulatedStep, layout: Layout, cluster: Cluster) -> float:
    """Returns what all-to-alls take more than in the dry run, which has them on one node."""
    strides = {"context": layout.tensor, "expert": layout.tensor * layout.context}
    rates = {axis: cluster.rate(getattr(layout, axis), stride) for axis, stride in strides.items()}
    return sum(step.sent[axis] * (1 / rate - 1 / cluster.device.link) for axis, rate in rates.items())


def _memory(probed: int, state: RankState, activations: int, made: float = 1) -> dict[str, int]:
    """Returns a rank's peak by kind, when the share `made` of its gradients exists.

    An update may need more, and so may the start of a job, whose probes cast two whole parameters at a time to
    fp32 (`probed`). That excess counts as buffers.
    """
    gradients = int(state.gradients * made)
    elsewhere = max(state.gradients + state.updating, probed - state.moments) - gradients - activations
    return {
        "parameters": state.parameters,
        "gradients": gradients,
        "optimizer": state.optimizer,
        "activations": activations,
        "buffers": state.buffers + max(elsewhere, 0),
    }


@cache
def _micro_batches(share: int, size: int | None, pieces: int) -> tuple[int, int]:
    """Returns the size of the largest micro-batch, and how many there are."""
    batches = split_batch(torch.empty(share, 0), None, size, pieces)
    return batches[0].samples, len(batches)
