"""A step's forwards and backwards: the rehearsed sections, dealt out to the engine's stages and simulated."""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from phalanx.finetune.planner.candidate import Layout
from phalanx.finetune.planner.dry_run import Section, rehearse
from phalanx.finetune.planner.hardware import Device
from phalanx.finetune.planner.meta_model import MetaModel
from phalanx.parallel.pipeline.runtime import FILL
from phalanx.parallel.pipeline.schedule import (
    Costs,
    Program,
    StageGraph,
    fastest,
    peak_held,
    pipeline_training,
    simulate,
    training,
)


@dataclass(frozen=True)
class Passes:
    """Lists are bytes by rank of the pipeline, and other bytes are the most of any rank in a step."""

    seconds: float
    bubble: float
    kept: list[int]  # for backward, at the most
    peak: list[int]  # with what a section needs while it runs
    busiest: list[int]  # what one section needs alone
    moments: list[tuple[int, float]]  # of one micro-batch: bytes held, with the share of gradients that exist by then
    largest: int  # activation of a block
    saved: int
    to_tensor: int
    to_stages: int


class Stager:
    def __init__(self, meta_model: MetaModel, device: Device) -> None:
        self._meta_model, self._device = meta_model, device
        self._sections, self._shares = cache(self._rehearse), cache(self._deal)
        self._programs, self._passes = cache(self._compile), cache(self._simulate)

    def passes(self, layout: Layout, rows: int, count: int, length: int, rate: float) -> Passes:
        """Of `count` micro-batches, with `rate` between the stages."""
        cuts = layout.pipeline, layout.schedule, layout.recomputes
        return self._passes(
            (layout.tensor, layout.sequence_parallel, rows, length, layout.recomputes), cuts, count, rate
        )

    def _simulate(self, shape: tuple[int, ...], cuts: tuple[int, str, bool], count: int, rate: float) -> Passes:
        sections, plan = self._sections(*shape), self._meta_model.pipeline(*cuts)
        flow = StageGraph(plan.ranks if plan else (0,))
        stages = [_joined([(sections[index], share) for index, share in shares]) for shares in self._shares(*cuts)]
        # The weights' part of each backward is the one that the engine expects.
        later = [w / (w + b) for w, b in zip(plan.costs.weights, plan.costs.backward, strict=True)] if plan else [0]
        costs = Costs(
            tuple(stage.forward for stage in stages),
            tuple(stage.backward * (1 - part) for stage, part in zip(stages, later, strict=True)),
            tuple(stage.backward * part for stage, part in zip(stages, later, strict=True)),
            transfer=self._device.latency + max(stage.output for stage in stages) / rate,
        )
        # Beyond a full pipeline, each further micro-batch costs what the busiest rank spends on it.
        simulated = count if cuts[1] == "gpipe" else min(count, FILL * flow.size)
        programs = self._programs(*cuts, simulated)
        own = [[stages[stage] for stage in flow.stages_of(rank)] for rank in range(flow.size)]
        loads = [sum(stage.forward + stage.backward for stage in found) for found in own]
        seconds = simulate(programs, costs).time + (count - simulated) * max(loads)
        kept = [peak_held(program, [stage.kept for stage in stages]) for program in programs]
        busiest = [0] * flow.size
        for rank, shares in zip(flow.ranks, self._shares(*cuts), strict=True):
            busiest[rank] = max([busiest[rank], *(sections[index].peak for index, _ in shares)])
        return Passes(
            seconds,
            max(1 - count * sum(loads) / (flow.size * seconds), 0) if plan else 0,
            kept,
            [held + max(stage.peak - stage.kept for stage in found) for held, found in zip(kept, own, strict=True)],
            busiest,
            self._moments(sections),
            max((section.largest for section in sections[1:-1]), default=0),
            count * max(sum(stage.kept for stage in found) for found in own),
            int(count * max(sum(stage.sent for stage in found) for found in own)),
            count * stages[0].output * min(2 * len(own[0]), 2 * (len(stages) - 1) // flow.size + (flow.size > 2)),
        )

    def _moments(self, sections: list[Section]) -> list[tuple[int, float]]:
        before, made = accumulate((section.kept for section in sections), initial=0), self._meta_model.gradients_made
        entries = list(zip(before, sections, made, strict=False))
        return [(max(kept + s.peak for kept, s, _ in entries), 0), *((kept + s.returning, m) for kept, s, m in entries)]

    def _rehearse(self, width: int, splits_sequence: bool, rows: int, length: int, recomputes: bool) -> list[Section]:
        tensor = self._meta_model.tensor(width, splits_sequence)
        return rehearse(self._meta_model, tensor, self._device, rows=rows, length=length, recomputes=recomputes)

    def _deal(self, depth: int, schedule: str, recomputes: bool) -> list[list[tuple[int, float]]]:
        """For each stage its sections, and how much of each: a block that is cut goes by its weights."""
        plan, members = self._meta_model.pipeline(depth, schedule, recomputes), self._meta_model.members
        if plan is None:
            return [[(index, 1) for index in range(len(members) + 2)]]
        section_of = {p: index for index, found in enumerate(members.values(), 1) for p in found}
        sizes = [0, *(sum(p.numel() for p in found) for found in members.values())]
        dealt = []
        for stage in plan.split.stages:
            shares: dict[int, float] = {}
            for index, p in ((section_of[p], p) for p in stage.parameters if p in section_of):
                shares[index] = shares.get(index, 0) + p.numel() / sizes[index]
            dealt.append(sorted(shares.items()))
        dealt[0].insert(0, (0, 1))
        dealt[-1].append((len(members) + 1, 1))
        return dealt

    def _compile(self, depth: int, schedule: str, recomputes: bool, count: int) -> tuple[Program, ...]:
        if (plan := self._meta_model.pipeline(depth, schedule, recomputes)) is None:
            return (training(count, reduce_each=False),)
        flow, names = StageGraph(plan.ranks), plan.schedules
        name = fastest(names, flow, count, plan.costs) if names[1:] else names[0]
        return pipeline_training(name, flow, count, plan.costs)


def _joined(parts: list[tuple[Section, float]]) -> Section:
    whole = Section()
    for section, share in parts:
        whole.peak = max(whole.peak, whole.kept + section.peak - int(section.kept * (1 - share)))
        whole.kept += int(section.kept * share)
        whole.forward += section.forward * share
        whole.backward += section.backward * share
        whole.sent += section.sent * share
        whole.output = section.output
    return whole
