"""Takes one micro-batch through a survey of all stages, until it finds nothing that it lacked itself."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from phalanx.distributed import Group
from phalanx.errors import UsageError
from phalanx.parallel.pipeline.replay.dataflow import Findings
from phalanx.parallel.pipeline.replay.tracing import TracingRun
from phalanx.parallel.pipeline.runtime.plan import PipelinePlan
from phalanx.parallel.pipeline.runtime.runner import MicroBatchWork, StageContext, StageFailure
from phalanx.parallel.pipeline.schedule import StageGraph


def survey(
    parts: StageContext,
    ranks: tuple[int, ...],
    task: MicroBatchWork,
    index: int,
    headers: Group,
    lend: Callable[[], Collection[Tensor]],
) -> tuple[list[Findings] | None, StageFailure | None]:
    """All stages' findings, or None after a fault on any rank; and this rank's fault. `lend` gives what it lacks."""
    parts.staged.setting.variables.look()
    while True:
        findings, fault = _run_stages(parts, StageGraph(ranks), task, index, lend())
        reports = headers.exchange([[asdict(found) for found in findings], bool(fault)], what="a survey's findings")
        findings = sorted((Findings(**found) for each, _ in reports for found in each), key=lambda found: found.stage)
        if not parts.dataflow.widen(findings):
            return None if any(failed for _, failed in reports) else findings, fault


def _run_stages(
    parts: StageContext, flow: StageGraph, task: MicroBatchWork, index: int, absent: Collection[Tensor]
) -> tuple[list[Findings], StageFailure | None]:
    """One stage after another, each relaying all that it has to the next: a chain cannot deadlock."""
    findings, fault, what = [], None, "values of a survey"
    payload: Any = None
    for stage in flow.stages_of(parts.rank):
        if stage and flow.ranks[stage - 1] != parts.rank:
            payload = parts.links.receive(flow.ranks[stage - 1], what)
        reader = flow.ranks[stage + 1] if stage + 1 < flow.stages else parts.rank
        packed = parts.links.pack(None)
        if payload is not None or not stage:
            parts.timelines.show(stage)
            run, payload = TracingRun(parts.staged.setting, stage, payload, absent), None
            findings.append(run.findings)
            try:
                with task.running(index, stage), parts.zero.scoped():
                    parts.staged.run(run, lambda model: task.work(index, model, True))
                if stage + 1 < flow.stages:
                    payload = run.payload()
                    packed = parts.links.pack(payload)
            except Exception as error:
                if not parts.can_outlast(error):
                    raise
                fault, payload = fault or StageFailure(error, index, stage), None
        if reader != parts.rank:
            parts.links.transfer(reader, packed, False, what)
    parts.links.finish()
    return findings, fault


def remarks(plan: PipelinePlan, findings: Sequence[Findings], *, first: bool) -> Iterator[str]:
    for found, stage in zip(findings, plan.split.stages, strict=True):
        if not found.began and first:
            cause = f"the model's forward never comes to {stage.begins}, where stage {found.stage} begins"
            if plan.explicit:
                raise UsageError(f"{cause}; name a module that it calls in pipeline.split")
            yield f"{cause}, so an earlier stage does that stage's work; choose the cuts with pipeline.split"
        for name in found.kept_state:
            yield (
                f"stage {found.stage} sets {name} in forward, and earlier stages never see it; if they read it in a "
                "later pass, results differ from one process"
            )
