"""Runs an engine call through the pipeline: surveys what is new, runs the verified program, and settles faults.

A run that needs a value which no survey had found is thrown away, and repeated after a survey of that micro-batch.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import asdict
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.distributed import raise_on_all_ranks
from phalanx.distributed.mesh import Mesh
from phalanx.errors import ClusterError, ElsewhereError, Error, UsageError
from phalanx.model.batch import MicroBatch, map_leaves
from phalanx.model.fusion import use_sparse_gradients
from phalanx.model.losses import GlobalBatch, Term
from phalanx.model.objective import Objective
from phalanx.parallel.pipeline.replay.dataflow import Dataflow, Findings
from phalanx.parallel.pipeline.replay.pickling import tensors_in
from phalanx.parallel.pipeline.replay.split_backward import SplitBackward, splittable_layers
from phalanx.parallel.pipeline.replay.stage_states import StageStates
from phalanx.parallel.pipeline.replay.staged_model import StagedModel
from phalanx.parallel.pipeline.replay.variables import Variables
from phalanx.parallel.pipeline.runtime.p2p import P2P
from phalanx.parallel.pipeline.runtime.plan import PipelinePlan
from phalanx.parallel.pipeline.runtime.runner import MicroBatchWork, ScheduleRunner, StageContext, StageFailure
from phalanx.parallel.pipeline.runtime.tracing import remarks, survey
from phalanx.parallel.pipeline.runtime.transmitted_params import TransmittedParams
from phalanx.parallel.pipeline.schedule import (
    Program,
    StageGraph,
    fastest,
    pipeline_evaluation,
    pipeline_training,
    verify,
)
from phalanx.parallel.zero import ShardedModel
from phalanx.record import recorder

Work = Callable[[MicroBatch, Callable[..., Any]], Any]  # of a micro-batch, and what stands for the model


class PipelineRuntime:
    def __init__(
        self,
        plan: PipelinePlan,
        mesh: Mesh,
        zero: ShardedModel,
        objective: Objective,
        undo: ExitStack,
        *,
        recomputers: Mapping[nn.Module, Callable[..., Any]],
        compiled: Collection[nn.Module],
    ) -> None:
        self.plan, self._mesh, self._zero, self._objective = plan, mesh, zero, objective
        self._model, split = zero.registry.model, plan.split
        names = {module: name for name, module in self._model.named_modules()}
        readers = [(p, number) for number, stage in enumerate(split.stages) for p in stage.parameters]
        borrowed = [(zero.names[p][0], stage) for p, stage in readers if plan.ranks[stage] not in plan.holders[p]]
        self.dataflow = dataflow = Dataflow((names[module] for module in split.spanning), borrowed)
        layers = splittable_layers(
            (module for stage in split.stages for module in stage.modules), {*recomputers, *compiled}
        )
        split_backward = SplitBackward(
            {layer: names[layer] for layer in layers if layer.weight not in zero.absent}, dataflow.opened, undo
        )
        use_sparse_gradients(self._model, undo)
        recomputers = {module: each for module, each in recomputers.items() if module not in split.spanning}
        variables, rank = Variables(self._model, objective.loss_fn), mesh.pipeline.rank
        staged = StagedModel(variables, split, dataflow.opened, recomputers, mesh.device, undo)
        self.needs_calls = staged.needs_calls
        self.links = P2P(mesh)
        timelines = StageStates(variables, dataflow, StageGraph(plan.ranks).stages_of(rank))
        self._parts = StageContext(
            staged, dataflow, timelines, split_backward, zero, self.links, rank, mesh.tensor.size > 1
        )
        self._compile = lru_cache(maxsize=16)(partial(_compile, plan))
        self._surveyed: set[int] = set()  # kinds of call
        self._warned: set[str] = set()
        self._evaluations = 0
        self.schedule = plan.schedules[0] if len(plan.schedules) == 1 else "auto"  # of the last training step

    def keep_state(self) -> Callable[[], None]:
        """Returns what sets each stage's Python variables back."""
        return self._parts.timelines.keep()

    def terms(
        self, call: str, whole: GlobalBatch, batches: Sequence[MicroBatch], seed: Any, factor: float | None = None
    ) -> list[Term]:
        """Each micro-batch's loss, on the last stage's rank. With a `factor`, it is multiplied and backpropagated."""
        return self._run(call, batches, seed, partial(self._objective.term, whole), factor)

    def outputs(self, call: str, batches: Sequence[MicroBatch], seed: Any) -> list[Any]:
        """The model's output for each micro-batch, on all ranks of the pipeline."""

        def work(batch: MicroBatch, model: Callable[..., Any]) -> Any:
            for tensor in tensors_in(output := self._objective.output(batch.inputs, model)):
                tensor.detach()  # a use, so that what earlier stages made is sent here
            return output

        outputs, last = self._run(call, batches, seed, work, None), self.plan.ranks[-1]
        if not batches:
            return []
        if self._parts.rank != last:
            return self.links.spread(None, last, call)
        self.links.spread(self.links.pack(outputs), last, call)
        return outputs

    def _run(self, call: str, batches: Sequence[MicroBatch], seed: Any, work: Work, factor: float | None) -> list[Any]:
        self._evaluations += factor is None
        key = seed, self._mesh.data.rank, self._evaluations if factor is None else 0

        def on_batch(index: int, model: Callable[..., Any], again: bool) -> Any:
            batch = batches[index]
            return work(batch._replace(inputs=map_leaves(_copied, batch.inputs)) if again else batch, model)

        task = MicroBatchWork(on_batch, hash(key), self._mesh.device, factor)
        results: list[Any] = []
        fault, split_backward = None, self._parts.split_backward
        with torch.inference_mode(False), torch.set_grad_enabled(factor is not None), ExitStack() as undo:
            undo.callback(self._zero.rest)
            self._zero.gather_all()
            if batches:
                undo.callback(self._parts.timelines.show)
                undo.callback(setattr, split_backward, "active", False)
                split_backward.active = factor is not None
                transmitted = undo.enter_context(TransmittedParams(self._zero, self.links, self._parts.rank))
                results, fault = self._run_until_whole(call, batches, task, transmitted)
        self._raise_on_all(call, fault)
        return results

    def _run_until_whole(
        self, call: str, batches: Sequence[MicroBatch], task: MicroBatchWork, transmitted: TransmittedParams
    ) -> tuple[list[Any], StageFailure | None]:
        self._parts.staged.setting.variables.look_if_hooks_changed()
        switches, headers = self._parts.staged.switches, self._mesh.headers
        kinds = {hash((call, switches, *_kind(batch.inputs))): index for index, batch in [*enumerate(batches)][::-1]}
        new = [index for kind, index in kinds.items() if kind not in self._surveyed]
        due = sorted({index for each in headers.exchange(new, what=call) for index in each})
        runner, size = None, 0
        while True:
            for index in due:
                findings, fault = survey(
                    self._parts, self.plan.ranks, task, index, headers, partial(self._lend, transmitted)
                )
                if findings is None or (fault := self._learn(findings, index)):
                    return [], fault
            if runner and self.dataflow.size == size:  # another run would fail in the same way
                return [], runner.fault
            self._surveyed |= kinds.keys()
            self._lend(transmitted)
            undo, size = self._parts.timelines.keep(), self.dataflow.size
            runner = self._run_schedule(len(batches), task)
            faults, refusal = self._settle(call, runner)
            if not (faults or refusal):
                if task.factor is not None:
                    transmitted.repay()
                return [result for _, result in sorted(runner.results.items())], None
            undo()
            if refusal or not all(missed for missed, _ in faults):
                return [], runner.fault or refusal
            due = [min(index for _, index in faults)]
            transmitted.forget_gradients()
            self._zero.reducer.clear()

    def _settle(self, call: str, runner: ScheduleRunner) -> tuple[list[tuple[bool, int]], StageFailure | None]:
        """For each rank's fault, whether a survey may mend it and the micro-batch; and a refusal on all ranks."""
        fault = runner.fault and [isinstance(runner.fault.error, ElsewhereError), runner.fault.micro_batch]
        news = [asdict(found) for found in runner.findings.values() if found.values or found.written]
        reports = self._mesh.headers.exchange([fault, news], what=call)
        faults = [fault for fault, _ in reports if fault]
        try:
            if findings := [Findings(**found) for _, news in reports for found in news]:
                self.dataflow.learn(findings)
        except UsageError as error:
            return faults, StageFailure(error, 0, None)
        return faults, None

    def _run_schedule(self, micro_batches: int, task: MicroBatchWork) -> ScheduleRunner:
        flow = StageGraph(self.plan.ranks, self.dataflow.skips)
        schedule, programs = self._compile(flow, micro_batches, task.factor is not None)
        self.schedule = schedule or self.schedule
        recorder.note("schedule", self.schedule)
        (runner := ScheduleRunner(self._parts, flow, task)).run(programs[self._parts.rank])
        return runner

    def _lend(self, transmitted: TransmittedParams) -> set[nn.Parameter]:
        """Returns the parameters that this rank still lacks."""
        transmitted.lend((name, self.plan.ranks[stage]) for name, stage in self.dataflow.borrowed)
        return self._zero.absent - transmitted.lent

    def _learn(self, findings: Sequence[Findings], index: int) -> StageFailure | None:
        try:
            self.dataflow.learn(findings)
            for remark in remarks(self.plan, findings, first=not self._surveyed):
                if remark not in self._warned:
                    self._warned.add(remark)
                    self._mesh.warn(remark)
        except UsageError as error:
            return StageFailure(error, index, None)
        return None

    def _raise_on_all(self, call: str, fault: StageFailure | None) -> None:
        """A rank whose own code failed raises that error, and the others one that names it."""
        exchange = partial(self._mesh.sync.synchronize, f"the stages of {call}")
        if fault is None:
            raise_on_all_ranks(exchange, None)
            return
        cause, is_ours = fault.error, isinstance(fault.error, Error)
        where = call if fault.stage is None else f"{call} in stage {fault.stage} on rank {self._mesh.rank}"
        kind = ClusterError if type(cause) in (ClusterError, torch.OutOfMemoryError, OSError) else UsageError
        error = kind(f"{where}: {cause}" if is_ours else f"{where}: {type(cause).__name__}: {cause}")
        error.__cause__ = cause
        with nullcontext() if is_ours else suppress(ClusterError, UsageError):
            raise_on_all_ranks(exchange, error)
        raise cause


def _compile(
    plan: PipelinePlan, flow: StageGraph, micro_batches: int, trains: bool
) -> tuple[str | None, Sequence[Program]]:
    schedule = None
    if trains:
        schedule = fastest(plan.schedules, flow, micro_batches, plan.costs) if plan.schedules[1:] else plan.schedules[0]
        programs = pipeline_training(schedule, flow, micro_batches, plan.costs)
    else:
        programs = pipeline_evaluation(flow, micro_batches)
    verify(programs, flow, micro_batches)
    return schedule, programs


def _kind(inputs: Any) -> list[Any]:
    """What of a micro-batch may switch a part of the model on: which inputs there are, and the flags among them."""
    found = list(inputs) if isinstance(inputs, Mapping) else []
    map_leaves(lambda leaf: found.append(leaf != 0 if isinstance(leaf, int | float) else type(leaf)) or leaf, inputs)  # type: ignore[func-returns-value]
    return found


def _copied(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
