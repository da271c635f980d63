"""Traces one micro-batch through all stages, to find what they must send each other."""

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import asdict
from typing import Any

from torch import Tensor

from phalanx.distributed import Group
from phalanx.errors import UsageError
from phalanx.parallel.expert import Progress
from phalanx.parallel.pipeline.replay.dataflow import StageTrace
from phalanx.parallel.pipeline.replay.tracing import TracingRun
from phalanx.parallel.pipeline.runtime.plan import PipelinePlan
from phalanx.parallel.pipeline.runtime.runner import MicroBatchWork, StageContext, StageFailure
from phalanx.parallel.pipeline.schedule import StageGraph

is_tracing: ContextVar[bool] = ContextVar("is tracing", default=False)


def trace_micro_batch(
    context: StageContext,
    task: MicroBatchWork,
    index: int,
    *,
    graph: StageGraph,
    headers: Group,
    transmit: Callable[[], Collection[Tensor]],
) -> tuple[list[StageTrace] | None, StageFailure | None]:
    """Repeats the tracing run until it needs no further module inlined and no further parameter transmitted.

    Returns all stages' traces, or None after a failure on any rank; and this rank's failure. `transmit` sends the
    parameters found so far, and returns those that this rank still lacks.
    """
    context.staged.variables.refresh()
    while True:
        token = is_tracing.set(True)
        try:
            own, failure = _run_stages(context, graph, task, index, transmit())
        finally:
            is_tracing.reset(token)
        reports = headers.exchange([[asdict(trace) for trace in own], bool(failure)], what="a survey's findings")
        traces = sorted((StageTrace(**trace) for each, _ in reports for trace in each), key=lambda trace: trace.stage)
        if not context.dataflow.add_requirements(traces):
            any_failed = any(failed for _, failed in reports)
            return (None if any_failed else traces), failure


def _run_stages(
    context: StageContext, graph: StageGraph, task: MicroBatchWork, index: int, absent: Collection[Tensor]
) -> tuple[list[StageTrace], StageFailure | None]:
    """Runs the stages one after another. Each relays all that it has to the next, and a chain cannot deadlock."""
    p2p, what = context.p2p, "values of a survey"
    traces, failure = [], None
    message: Any = None  # after a failure it stays None, and the later stages do not run
    for stage in graph.stages_of(context.rank):
        is_last = stage + 1 == graph.stages
        if stage and graph.ranks[stage - 1] != context.rank:
            message = p2p.receive(graph.ranks[stage - 1], what)
        packed = p2p.pack(None)
        if message is not None or not stage:
            context.states.activate(stage)
            run, message = TracingRun(context.staged.context, stage, message, absent), None
            traces.append(run.trace)
            try:
                with context.running(task, index, stage), context.zero.scoped():
                    context.staged.run(run, lambda model: task.work(index, model, True))
                if not is_last:
                    message = run.message()
                    packed = p2p.pack(message)
            except Exception as error:
                if not context.can_continue_after(error):
                    raise
                failure, message = failure or StageFailure(error, index, stage), None
        context.experts.serve(Progress.END_OF_OP)
        if not is_last and graph.ranks[stage + 1] != context.rank:
            p2p.transfer(graph.ranks[stage + 1], packed, what, receives=False)
    p2p.wait_all()
    return traces, failure


def check_split_points(plan: PipelinePlan, traces: Sequence[StageTrace]) -> list[str]:
    """Returns a warning for each split point that `forward` never came to, or raises if the config names it."""
    warnings = []
    for trace, stage in zip(traces, plan.split.stages, strict=True):
        if not trace.began:
            cause = f"the model's forward never comes to {stage.begins}, where stage {trace.stage} begins"
            if plan.explicit:
                raise UsageError(f"{cause}; name a module that it calls in pipeline.split")
            warnings.append(
                f"{cause}, so an earlier stage does that stage's work; choose the split points with pipeline.split"
            )
    return warnings
