"""Takes one micro-batch through a survey of all stages, until it finds nothing that it lacked itself."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from phalanx.comm import Group
from phalanx.conveyor.course import Fault, Parts, Task
from phalanx.conveyor.plan import Plan
from phalanx.errors import UsageError
from phalanx.pipeline import Findings, Survey
from phalanx.program import Flow


def survey(
    parts: Parts, ranks: tuple[int, ...], task: Task, index: int, headers: Group, lend: Callable[[], Collection[Tensor]]
) -> tuple[list[Findings] | None, Fault | None]:
    """All stages' findings, or None after a fault on any rank; and this rank's fault. `lend` gives what it lacks."""
    parts.staged.setting.variables.look()
    while True:
        findings, fault = _run_stages(parts, Flow(ranks), task, index, lend())
        reports = headers.exchange([[asdict(found) for found in findings], bool(fault)], what="a survey's findings")
        findings = sorted((Findings(**found) for each, _ in reports for found in each), key=lambda found: found.stage)
        if not parts.dataflow.widen(findings):
            return None if any(failed for _, failed in reports) else findings, fault


def _run_stages(
    parts: Parts, flow: Flow, task: Task, index: int, absent: Collection[Tensor]
) -> tuple[list[Findings], Fault | None]:
    """One stage after another, each relaying all that it has to the next: a chain cannot deadlock."""
    findings, fault, what = [], None, "values of a survey"
    cargo: Any = None
    for stage in flow.stages_of(parts.rank):
        if stage and flow.ranks[stage - 1] != parts.rank:
            cargo = parts.links.receive(flow.ranks[stage - 1], what)
        reader = flow.ranks[stage + 1] if stage + 1 < flow.stages else parts.rank
        packed = parts.links.pack(None)
        if cargo is not None or not stage:
            parts.timelines.show(stage)
            run, cargo = Survey(parts.staged.setting, stage, cargo, absent), None
            findings.append(run.findings)
            try:
                with task.running(index, stage), parts.zero.scoped():
                    parts.staged.run(run, lambda model: task.work(index, model, True))
                if stage + 1 < flow.stages:
                    cargo = run.cargo()
                    packed = parts.links.pack(cargo)
            except Exception as error:
                if not parts.can_outlast(error):
                    raise
                fault, cargo = fault or Fault(error, index, stage), None
        if reader != parts.rank:
            parts.links.transfer(reader, packed, False, what)
    parts.links.finish()
    return findings, fault


def remarks(plan: Plan, findings: Sequence[Findings], *, first: bool) -> Iterator[str]:
    for found, stage in zip(findings, plan.split.stages, strict=True):
        if not found.began and first:
            cause = f"the model's forward never comes to {stage.begins}, where stage {found.stage} begins"
            if plan.named:
                raise UsageError(f"{cause}; name a module that it calls in pipeline.split")
            yield f"{cause}, so an earlier stage does that stage's work; choose the cuts with pipeline.split"
        for name in found.kept_state:
            yield (
                f"stage {found.stage} sets {name} in forward, and earlier stages never see it; if they read it in a "
                "later pass, results differ from one process"
            )
