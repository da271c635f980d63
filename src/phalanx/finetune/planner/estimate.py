"""One layout's memory, traffic and time on a cluster, from its state and its passes."""

from dataclasses import dataclass
from functools import cache
from heapq import nlargest

import torch

from phalanx.finetune.planner.candidate import Layout
from phalanx.finetune.planner.hardware import DISK_BANDWIDTH, HOST_BANDWIDTH, Cluster, Device
from phalanx.finetune.planner.meta_model import MetaModel
from phalanx.finetune.planner.passes import Stager
from phalanx.finetune.planner.state import State, Units, find_state, find_units
from phalanx.model.batch import split_batch
from phalanx.parallel.pipeline.runtime import FILL
from phalanx.record import recorder

# Measured on CPU ranks, with other models than those of benchmarks/plans.py.
RUNTIME = 480 * 10**6  # what one holds when it trains a model of no size: Python, torch and transformers
_NARROW_KERNELS = 30 * 10**6  # more in bf16
_HOLES = 10  # times a block's largest activation: freed memory in which malloc finds no aligned place for the next
_EVEN = 0.9  # the least that a rank holds, as a share of the first, whose parts are the largest
_UPDATE_BYTES = 30  # read and written for an element: the master and two moments, the gradient twice, and the copy


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    data: int  # ranks
    rows: int  # of a micro-batch
    micro_batches: int
    memory: dict[str, int]  # by kind, on the fullest rank
    host: int  # the most of any rank, as is the rest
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
    """Remembers what layouts have in common. It raises the engine's own refusal of one."""

    def __init__(self, meta_model: MetaModel, device: Device) -> None:
        self.meta_model, self._device, self._stager = meta_model, device, Stager(meta_model, device)
        self._units, self._states = cache(self._find_units), cache(self._find_states)
        self._widest = sum(nlargest(2, (4 * parameter.numel() for parameter in meta_model.dtypes)))

    def share(self, layout: Layout, ranks: int) -> int:
        """The most rows that a data rank has in a step."""
        return -(-self.meta_model.job.batch_size // layout.data_size(ranks))

    def states(self, layout: Layout, ranks: int, micro_batches: int) -> list[State]:
        """By rank of the pipeline."""
        common = layout._replace(data=layout.data_size(ranks), rows=None, sequence_parallel=False)
        common = common._replace(offloads_activations=False, recomputes=layout.recomputes and layout.pipeline > 1)
        return self._states(common, micro_batches if layout.pipeline == 1 else min(micro_batches, 2))

    def certain(self, layout: Layout, ranks: int) -> list[tuple[int, int]]:
        """By working rank, the bytes on its device and its host that no batch can do without. Nothing is rehearsed."""
        data = layout.data_size(ranks)
        if data * layout.tensor * layout.pipeline > ranks or data % layout.replicas:
            return []
        # The fullest stage holds an even share or more, and pinned memory is rounded up by less than half.
        uncut = layout._replace(data=data, pipeline=1, schedule="auto")
        [state] = self.states(uncut, ranks, 1)
        least = int(_EVEN * state.lasting), state.host // 2
        return [(least[0] // layout.pipeline, least[1] // layout.pipeline)] * (data * layout.tensor * layout.pipeline)

    def estimate(self, layout: Layout, cluster: Cluster, length: int) -> Estimate:
        recorder.progress()
        on_gpu, depth = self._device.is_gpu, layout.pipeline
        data, share = layout.data_size(cluster.ranks), self.share(layout, cluster.ranks)
        rows, count = _cut(share, layout.rows, FILL * depth if depth > 1 else 1)
        states = self.states(layout, cluster.ranks, count)
        passes = self._stager.passes(layout, rows, count, length, cluster.rate(depth, data * layout.tensor))
        offloads = layout.offloads_activations and (on_gpu or bool(self.meta_model.job.engine.zero.offload_dir))
        moved = passes.kept if offloads else [0] * depth
        activations = passes.busiest if offloads else passes.peak
        working = passes.seconds * (share / (rows * count) if depth == 1 else 1)  # the last one may be short
        saved = passes.saved * offloads
        memory = max(map(self._memory, states, activations), key=lambda kinds: sum(kinds.values()))
        if on_gpu and count == depth == 1 and not offloads:  # a card frees the last step's gradients
            held, made = max(passes.moments, key=lambda each: each[0] + each[1] * states[0].gradients)
            memory = self._memory(states[0], held, made)
        kernels = _NARROW_KERNELS * (self.meta_model.precision != "fp32")
        memory["runtime"] = 0 if on_gpu else RUNTIME + kernels + _HOLES * passes.largest
        return Estimate(
            layout,
            data,
            rows,
            count,
            memory,
            host=max(state.host + gone * on_gpu for state, gone in zip(states, moved, strict=True)),
            disk=max(state.disk + gone * (not on_gpu) for state, gone in zip(states, moved, strict=True)),
            traffic={
                "data": max(state.to_shards + state.to_replicas for state in states),
                "tensor": passes.to_tensor,
                "pipeline": passes.to_stages + max(state.to_ties for state in states),
            },
            bubble=passes.bubble,
            seconds=max(self._seconds(state, layout, cluster, working, count, saved) for state in states),
        )

    def _memory(self, state: State, activations: int, made: float = 1) -> dict[str, int]:
        """With the share of gradients that are `made`. An update may need more, and so may the start of a job, whose
        probes widen two whole parameters at a time to fp32."""
        gradients = int(state.gradients * made)
        elsewhere = max(state.gradients + state.updating, self._widest - state.moments) - gradients - activations
        return {
            "parameters": state.parameters,
            "gradients": gradients,
            "optimizer": state.optimizer,
            "activations": activations,
            "buffers": state.buffers + max(elsewhere, 0),
        }

    def _seconds(self, state: State, layout: Layout, cluster: Cluster, working: float, count: int, saved: int) -> float:
        device, width, data = self._device, layout.tensor, layout.data_size(cluster.ranks)
        parts = data // layout.replicas if layout.stage else data
        sending = state.to_shards / cluster.rate(parts, width)
        sending += state.collectives * device.latency * (parts - 1).bit_length()
        sending += (state.to_host + 2 * saved * device.is_gpu) / device.to_host
        sending += (state.to_disk + 2 * saved * (not device.is_gpu)) * cluster.per_host / DISK_BANDWIDTH
        # Stage 3 sends beside all the work, 2 beside each backward, 0 and 1 beside the last, and a pipeline after.
        beside = working * (2 / 3 / count, 2 / 3 / count, 2 / 3, 1)[layout.stage] * (layout.pipeline == 1)
        sending -= device.overlap * min(sending, beside)
        sending += state.to_replicas / cluster.rate(data // parts, parts * width)
        sending += state.to_ties / cluster.rate(layout.pipeline, data * width)
        on_host = device.is_gpu and layout.offload_optimizer != "none"
        updating = _UPDATE_BYTES * state.trained / (HOST_BANDWIDTH / cluster.per_host if on_host else device.bandwidth)
        return working + sending + updating + (count * state.collected + state.copied) / device.bandwidth

    def _find_states(self, layout: Layout, micro_batches: int) -> list[State]:
        by_rank = self._units(layout.tensor, layout.pipeline, layout.schedule, layout.recomputes)
        job, on_gpu = self.meta_model.job, self._device.is_gpu
        states = {units: find_state(units, layout, job, micro_batches, on_gpu=on_gpu) for units in set(by_rank)}
        return [states[units] for units in by_rank]

    def _find_units(self, width: int, depth: int, schedule: str, recomputes: bool) -> list[Units]:
        tensor = self.meta_model.tensor(width, False)
        return [
            find_units(self.meta_model, tensor, *each) for each in self.meta_model.units(depth, schedule, recomputes)
        ]


@cache
def _cut(share: int, size: int | None, pieces: int) -> tuple[int, int]:
    """The rows of the largest micro-batch, and how many there are."""
    batches = split_batch(torch.empty(share, 0), None, size, pieces)
    return batches[0].rows, len(batches)
