"""Simulates a step's forward and backward passes, with the dry run's sections assigned to the engine's stages."""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from phalanx.finetune.planner.candidate import Layout
from phalanx.finetune.planner.dry_run import SectionCost, dry_run
from phalanx.finetune.planner.hardware import DeviceSpec
from phalanx.finetune.planner.meta_model import MetaModel
from phalanx.parallel.pipeline.runtime import MICRO_BATCHES_PER_RANK
from phalanx.parallel.pipeline.schedule import (
    SCHEDULES,
    Costs,
    Program,
    StageGraph,
    fastest,
    peak_activations,
    pipeline_training,
    simulate,
    training,
)
from phalanx.parallel.zero.activation_offload import AHEAD, LARGE_BYTES

AXES = ("tensor", "expert", "context")  # those that a pass sends along
_WITHIN_A_PASS = (*AXES, "sequence_parallel", "recomputes")


@dataclass(frozen=True)
class SimulatedStep:
    """The time and memory of a step. Lists are bytes by rank of the pipeline; other bytes are the most of any rank."""

    seconds: float
    bubble: float
    forward_share: float  # of the time
    kept: list[int]  # for backward, at the most
    peak: list[int]  # with what a section needs while it runs
    busiest: list[int]  # with the activations offloaded
    snapshots: list[tuple[int, float]]  # through one micro-batch: bytes held, and the share of gradients made by then
    largest: int  # activation of a block
    saved: int  # for backward, over all micro-batches
    hidden: int  # what a block hands to the next
    sent: dict[str, int]  # along the tensor, expert and context axes
    to_stages: int


class StepSimulator:
    """Simulates the steps of one model on one kind of device, and caches each part of the work."""

    def __init__(self, meta_model: MetaModel, device: DeviceSpec) -> None:
        self._meta_model, self._device = meta_model, device
        self._sections, self._shares = cache(self._dry_run), cache(self._assign_sections)
        self._programs, self._steps = cache(self._build_programs), cache(self._simulate)

    def simulate(self, layout: Layout, size: int, count: int, length: int, rate: float) -> SimulatedStep:
        """Simulates `count` micro-batches of `size` sequences, with `rate` bytes a second between the stages."""
        within = Layout(**{field: getattr(layout, field) for field in _WITHIN_A_PASS})
        pipeline = layout.pipeline, layout.schedule, bool(layout.recomputes)
        return self._steps((within, size, length), pipeline, count, rate)

    def _simulate(
        self, shape: tuple[Layout, int, int], pipeline: tuple[int, str, bool], count: int, rate: float
    ) -> SimulatedStep:
        sections, plan = self._sections(*shape), self._meta_model.pipeline(*pipeline)
        graph = StageGraph(plan.ranks if plan else (0,))
        stages = [_joined([(sections[index], share) for index, share in shares]) for shares in self._shares(*pipeline)]
        # The weights' part of each backward is the one that the engine expects.
        later = [w / (w + b) for w, b in zip(plan.costs.weights, plan.costs.backward, strict=True)] if plan else [0]
        costs = Costs(
            tuple(stage.forward for stage in stages),
            tuple(stage.backward * (1 - part) for stage, part in zip(stages, later, strict=True)),
            tuple(stage.backward * part for stage, part in zip(stages, later, strict=True)),
            transfer=self._device.latency + max(stage.output for stage in stages) / rate,
        )
        # Beyond a full pipeline, each further micro-batch costs what the busiest rank spends on it.
        keeps_all = pipeline[1] in SCHEDULES and SCHEDULES[pipeline[1]].keeps_all_activations
        simulated = count if keeps_all else min(count, MICRO_BATCHES_PER_RANK * graph.size)
        programs = self._programs(*pipeline, simulated)
        own = [[stages[stage] for stage in graph.stages_of(rank)] for rank in range(graph.size)]
        loads = [sum(stage.forward + stage.backward for stage in found) for found in own]
        seconds = simulate(programs, costs).time + (count - simulated) * max(loads)
        kept = [peak_activations(program, [stage.kept for stage in stages]) for program in programs]
        busiest = [0] * graph.size
        for rank, shares in zip(graph.ranks, self._shares(*pipeline), strict=True):
            busiest[rank] = max([busiest[rank], *(sections[index].peak for index, _ in shares)])
        hidden = max(section.output for section in sections)
        # Beside a section's own tensors there are its input, what all blocks share, and the next inputs to be fetched.
        beside = sections[0].kept + hidden * (1 if hidden >= LARGE_BYTES else AHEAD)
        transfers = min(2 * len(own[0]), 2 * (len(stages) - 1) // graph.size + (graph.size > 2))  # of a micro-batch
        return SimulatedStep(
            seconds=seconds,
            bubble=max(1 - count * sum(loads) / (graph.size * seconds), 0) if plan else 0,
            forward_share=sum(costs.forward) / sum(loads),
            kept=kept,
            peak=[held + max(s.peak - s.kept for s in found) for held, found in zip(kept, own, strict=True)],
            busiest=[most + beside for most in busiest],
            snapshots=self._snapshots(sections),
            largest=max((section.largest for section in sections[1:-1]), default=0),
            saved=count * max(sum(stage.kept for stage in found) for found in own),
            hidden=hidden,
            sent={axis: int(count * max(sum(s.sent[axis] for s in found) for found in own)) for axis in AXES},
            to_stages=count * stages[0].output * transfers,
        )

    def _snapshots(self, sections: list[SectionCost]) -> list[tuple[int, float]]:
        before, made = accumulate((section.kept for section in sections), initial=0), self._meta_model.gradients_made
        entries = list(zip(before, sections, made, strict=False))
        return [(max(kept + s.peak for kept, s, _ in entries), 0), *((kept + s.returning, m) for kept, s, m in entries)]

    def _dry_run(self, layout: Layout, size: int, length: int) -> list[SectionCost]:
        return dry_run(self._meta_model, layout, self._device, size, length)

    def _assign_sections(self, pipeline_size: int, schedule: str, recomputes: bool) -> list[list[tuple[int, float]]]:
        """Returns each stage's sections, with its share of each. A block that is split is shared by its weights."""
        plan, members = self._meta_model.pipeline(pipeline_size, schedule, recomputes), self._meta_model.members
        if plan is None:
            return [[(index, 1) for index in range(len(members) + 2)]]
        section_of = {p: index for index, found in enumerate(members.values(), 1) for p in found}
        sizes = [0, *(sum(p.numel() for p in found) for found in members.values())]
        assigned = []
        for stage in plan.split.stages:
            shares: dict[int, float] = {}
            for index, p in ((section_of[p], p) for p in stage.parameters if p in section_of):
                shares[index] = shares.get(index, 0) + p.numel() / sizes[index]
            assigned.append(sorted(shares.items()))
        assigned[0].insert(0, (0, 1))
        assigned[-1].append((len(members) + 1, 1))
        return assigned

    def _build_programs(self, pipeline_size: int, schedule: str, recomputes: bool, count: int) -> tuple[Program, ...]:
        if (plan := self._meta_model.pipeline(pipeline_size, schedule, recomputes)) is None:
            return (training(count, reduce_each=False),)
        graph, names = StageGraph(plan.ranks), plan.schedules
        name = fastest(names, graph, count, plan.costs) if len(names) > 1 else names[0]
        return pipeline_training(name, graph, count, plan.costs)


def _joined(parts: list[tuple[SectionCost, float]]) -> SectionCost:
    """Returns the cost of a stage that runs these shares of sections in a row."""
    whole = SectionCost()
    for section, share in parts:
        whole.peak = max(whole.peak, whole.kept + section.peak - int(section.kept * (1 - share)))
        whole.kept += int(section.kept * share)
        whole.forward += section.forward * share
        whole.backward += section.backward * share
        whole.sent.update({axis: int(sent * share) for axis, sent in section.sent.items()})
        whole.output = section.output
    return whole
