"""Runs an engine call through the pipeline: traces what is new, runs the verified program, and reports failures.

A run that needs a value which tracing had not found is discarded, and repeated after that micro-batch is traced. The
pipelines of an expert group hold each other's gradients, so they run, stop and repeat together.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import asdict
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from phalanx.distributed import raise_on_all_ranks
from phalanx.distributed.mesh import Mesh
from phalanx.errors import ClusterError, ElsewhereError, Error, UsageError
from phalanx.model.batch import MicroBatch, map_leaves
from phalanx.model.fusion import use_sparse_gradients
from phalanx.model.losses import GlobalBatch, Term
from phalanx.model.objective import Objective
from phalanx.parallel.context import make_whole
from phalanx.parallel.expert import ExpertParallelModel, Progress
from phalanx.parallel.pipeline.replay.dataflow import Dataflow, StageTrace
from phalanx.parallel.pipeline.replay.pickling import tensors_in
from phalanx.parallel.pipeline.replay.split_backward import SplitBackward, splittable_layers
from phalanx.parallel.pipeline.replay.stage_forward import ReplayContext
from phalanx.parallel.pipeline.replay.stage_states import StageStates
from phalanx.parallel.pipeline.replay.staged_model import StagedModel
from phalanx.parallel.pipeline.replay.variables import Variables
from phalanx.parallel.pipeline.runtime.buffer_writes import BufferWrites, buffer_write_error
from phalanx.parallel.pipeline.runtime.p2p import P2P
from phalanx.parallel.pipeline.runtime.plan import PipelinePlan
from phalanx.parallel.pipeline.runtime.runner import MicroBatchWork, ScheduleRunner, StageContext, StageFailure
from phalanx.parallel.pipeline.runtime.tracing import check_split_points, trace_micro_batch
from phalanx.parallel.pipeline.runtime.transmitted_params import TransmittedParams
from phalanx.parallel.pipeline.schedule import (
    Program,
    StageGraph,
    fastest,
    in_group,
    pipeline_evaluation,
    pipeline_training,
    verify,
    verify_group,
)
from phalanx.parallel.zero import ShardedModel
from phalanx.record import recorder

_BatchWork = Callable[[MicroBatch, Callable[..., Any]], Any]  # takes a micro-batch, and what stands for the model
_RNG_RETRIES = 2  # of a call in which another thread may have drawn from the generators that the model uses


class _FailureReport(NamedTuple):
    """Tells the other ranks of a failure in a stage."""

    micro_batch: int
    needs_tracing: bool  # whether the stage lacked something that tracing may find
    uses_global_rng: bool


class PipelineRuntime:
    """Runs the micro-batches of training, evaluation and prediction through this rank's stages."""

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
        experts: ExpertParallelModel,
        fuses: bool = False,
    ) -> None:
        self.plan, self._mesh, self._zero, self._objective = plan, mesh, zero, objective
        model, partition, rank = zero.registry.model, plan.split, mesh.pipeline.rank
        names = {module: name for name, module in model.named_modules()}
        readers = [(p, number) for number, stage in enumerate(partition.stages) for p in stage.parameters]
        transmitted = [(zero.names[p][0], stage) for p, stage in readers if plan.ranks[stage] not in plan.holders[p]]
        self.dataflow = Dataflow((names[module] for module in partition.spanning), transmitted)

        modules = (module for stage in partition.stages for module in stage.modules)
        layers = splittable_layers(modules, {*recomputers, *compiled})
        own_layers = {layer: names[layer] for layer in layers if layer.weight not in zero.absent}
        split_backward = SplitBackward(own_layers, self.dataflow.inlined, undo, fuses=fuses)
        use_sparse_gradients(model, undo)

        variables = Variables(model, objective.loss_fn)
        replay_context = ReplayContext(
            model=model,
            partition=partition,
            names=names,
            variables=variables,
            inlined=self.dataflow.inlined,
            recomputers={module: each for module, each in recomputers.items() if module not in partition.spanning},
            device=mesh.device,
        )
        staged = StagedModel(replay_context, undo)
        self.needs_calls = staged.needs_calls
        self._context = StageContext(
            staged=staged,
            dataflow=self.dataflow,
            states=StageStates(variables, self.dataflow, StageGraph(plan.ranks).stages_of(rank)),
            split_backward=split_backward,
            zero=zero,
            experts=experts,
            p2p=P2P(mesh),
            rank=rank,
            in_tensor_group=mesh.same_inputs.size > 1 or mesh.expert.size > 1,
        )
        self._compile = lru_cache(maxsize=16)(partial(_compile, plan))
        self._traced: set[int] = set()  # signatures of calls
        self._warned: set[str] = set()
        self._evaluations = 0
        self.refuses_buffer_writes = False  # whether a training step's micro-batches must leave the buffers alone
        self.schedule = plan.schedules[0] if len(plan.schedules) == 1 else "auto"  # of the last training step

    def keep_state(self) -> Callable[[], None]:
        """Saves each stage's Python variables, and returns a function that restores them."""
        return self._context.states.save()

    def terms(
        self,
        call: str,
        whole: GlobalBatch,
        batches: Sequence[MicroBatch],
        seed: Any,
        factor: float | None = None,
        *,
        wrap: Callable[[_BatchWork], _BatchWork] = lambda work: work,
    ) -> list[Term]:
        """Returns each micro-batch's loss on the last stage's rank. With a `factor`, backpropagates the scaled loss."""
        return self._run(call, batches, seed, wrap(partial(self._objective.term, whole)), factor)

    def rehearse(self, call: str, batches: Sequence[MicroBatch], seed: Any, work: _BatchWork) -> list[Any]:
        """Runs only the forward passes of the `terms` that follow, with their random numbers and side effects undone.

        Returns the results of `work` on the last stage's rank.
        """
        evaluations, restore_state = self._evaluations, self.keep_state()
        try:
            return self._run(call, batches, seed, work, None, has_grad=torch.is_grad_enabled())
        finally:
            self._evaluations = evaluations
            restore_state()

    def outputs(self, call: str, batches: Sequence[MicroBatch], seed: Any) -> list[Any]:
        """Returns the model's output for each micro-batch, on all ranks of the pipeline."""

        def work(batch: MicroBatch, model: Callable[..., Any]) -> Any:
            output = make_whole(self._objective.output(batch.inputs, model))
            for tensor in tensors_in(output):
                tensor.detach()  # a use, so that what earlier stages computed is sent here
            return output

        outputs = self._run(call, batches, seed, work, None)
        return self._context.p2p.broadcast(outputs, self.plan.ranks[-1], call) if batches else []

    def _run(
        self,
        call: str,
        batches: Sequence[MicroBatch],
        seed: Any,
        work: _BatchWork,
        factor: float | None,
        *,
        has_grad: bool = False,
    ) -> list[Any]:
        context, trains = self._context, has_grad or factor is not None
        if not trains:
            self._evaluations += 1

        def on_batch(index: int, model: Callable[..., Any], copy_inputs: bool) -> Any:
            batch = batches[index]
            return work(batch._replace(inputs=map_leaves(_cloned, batch.inputs)) if copy_inputs else batch, model)

        task_seed = hash((seed, self._mesh.data.rank, 0 if trains else self._evaluations))
        task = MicroBatchWork(on_batch, task_seed, self._mesh.device, factor)
        results: list[Any] = []
        failure = None
        with torch.inference_mode(False), torch.set_grad_enabled(trains), ExitStack() as undo:
            undo.callback(self._zero.release_gathered)
            self._zero.gather_all()
            if batches or self._mesh.expert.size > 1:
                undo.callback(context.states.activate)
                undo.callback(setattr, context.split_backward, "active", False)
                context.split_backward.active = factor is not None
                transmitted = undo.enter_context(TransmittedParams(self._zero, context.p2p, context.rank))
                results, failure = self._trace_and_run(call, batches, task, transmitted)
        self._raise_on_all(call, failure)
        return results

    def _trace_and_run(
        self, call: str, batches: Sequence[MicroBatch], task: MicroBatchWork, transmitted: TransmittedParams
    ) -> tuple[list[Any], StageFailure | None]:
        """Runs the program until it succeeds, or until it fails in a way that tracing cannot fix."""
        self._context.staged.variables.refresh_if_hooks_changed()
        signatures = self._signatures(call, batches)
        untraced = [index for signature, index in signatures.items() if signature not in self._traced]
        to_trace = sorted({index for each in self._mesh.headers.exchange(untraced, what=call) for index in each})
        succeeded, failure = True, None
        for index in to_trace:
            if succeeded:
                succeeded, failure = self._trace(task, index, transmitted)
        if succeeded:
            self._traced |= signatures.keys()

        rng_retries = _RNG_RETRIES
        checks_buffers = self.refuses_buffer_writes and task.factor is not None and len(batches) > 1
        model, stages = self._zero.registry.model, StageGraph(self.plan.ranks).stages_of(self._context.rank)
        while True:
            self._context.experts.serve(Progress.END_OF_RUN)  # others may still be tracing
            own = [succeeded, len(batches), sorted(self.dataflow.skips)]
            are_ready, counts, skips = zip(*self._mesh.expert_host.exchange(own, what=call), strict=True)
            if not (all(are_ready) and any(counts)):
                return [], failure
            graph = StageGraph(
                self.plan.ranks, frozenset((source, target) for each in skips for source, target in each)
            )
            self._transmit(transmitted)
            restore_state, known = self._context.states.save(), self.dataflow.size
            writes = (
                BufferWrites(model, self.dataflow.writers, stages, is_new=bool(to_trace)) if checks_buffers else None
            )
            runner = self._run_schedule(graph, counts, task)
            reports, refusal = self._exchange_outcomes(call, runner)
            if writes and self.dataflow.writers and not (reports or refusal):
                changed = [name for each in self._mesh.headers.exchange(writes.changed(), what=call) for name in each]
                refusal = StageFailure(buffer_write_error(changed[0], len(batches)), 0, None) if changed else None
            own = [bool(reports or refusal), bool(refusal) or not all(report.needs_tracing for report in reports)]
            have_failed, are_final = zip(*self._mesh.expert_host.exchange(own, what=call), strict=True)
            if not any(have_failed):
                if task.factor is not None:
                    transmitted.return_gradients()
                return [result for _, result in sorted(runner.results.items())], None
            restore_state()
            if any(are_final):
                return [], runner.failure or refusal
            transmitted.discard_gradients()
            self._zero.reducer.clear()
            if not reports:
                continue
            succeeded, failure = self._trace(task, min(report.micro_batch for report in reports), transmitted)
            if succeeded and self.dataflow.size == known:  # another run would fail alike, unless a thread caused it
                if not (rng_retries and any(report.uses_global_rng for report in reports)):
                    succeeded, failure = False, runner.failure
                rng_retries -= 1

    def _signatures(self, call: str, batches: Sequence[MicroBatch]) -> dict[int, int]:
        """Groups the micro-batches by what may change their dataflow, and returns the first index of each group."""
        settings, firsts = self._context.staged.settings_digest(), dict[int, int]()
        for index, batch in enumerate(batches):
            firsts.setdefault(hash((call, settings, *_input_signature(batch.inputs))), index)
        return firsts

    def _trace(
        self, task: MicroBatchWork, index: int, transmitted: TransmittedParams
    ) -> tuple[bool, StageFailure | None]:
        """Traces a micro-batch into the dataflow. Returns whether all ranks succeeded, and this rank's failure."""
        traces, failure = trace_micro_batch(
            self._context,
            task,
            index,
            graph=StageGraph(self.plan.ranks),
            headers=self._mesh.headers,
            transmit=partial(self._transmit, transmitted),
        )
        if traces is None:
            return False, failure
        try:
            self.dataflow.update(traces)
            for warning in () if self._traced else check_split_points(self.plan, traces):
                if warning not in self._warned:
                    self._warned.add(warning)
                    self._mesh.warn(warning)
        except UsageError as error:
            return False, StageFailure(error, index, None)
        return True, None

    def _transmit(self, transmitted: TransmittedParams) -> set[nn.Parameter]:
        """Sends the parameters that stages read on other ranks, and returns those that this rank still lacks."""
        transmitted.send_values((name, self.plan.ranks[stage]) for name, stage in self.dataflow.transmitted)
        return self._zero.absent - transmitted.received

    def _run_schedule(self, graph: StageGraph, counts: Sequence[int], task: MicroBatchWork) -> ScheduleRunner:
        """`counts` are the micro-batches of each pipeline of the expert group."""
        mesh = self._mesh
        group = tuple(sorted(set(counts))) if mesh.expert_size * mesh.context_size > 1 else ()
        schedule, programs = self._compile(graph, counts[mesh.expert.rank], group, task.factor is not None)
        self.schedule = schedule or self.schedule
        recorder.note("schedule", self.schedule)
        runner = ScheduleRunner(self._context, graph, task)
        runner.run(programs[self._context.rank])
        return runner

    def _exchange_outcomes(self, call: str, runner: ScheduleRunner) -> tuple[list[_FailureReport], StageFailure | None]:
        """Returns all ranks' failures, and the refusal if what the run observed shows a conflict between stages."""
        own = None
        if failure := runner.failure:
            uses_global_rng = self._context.staged.variables.uses_global_rng
            own = list(_FailureReport(failure.micro_batch, isinstance(failure.error, ElsewhereError), uses_global_rng))
        observed = [asdict(trace) for trace in runner.traces.values() if trace.values or trace.written]
        outcomes = self._mesh.headers.exchange([own, observed], what=call)
        reports = [_FailureReport(*report) for report, _ in outcomes if report]
        try:
            if traces := [StageTrace(**trace) for _, each in outcomes for trace in each]:
                self.dataflow.update(traces)
        except UsageError as error:
            return reports, StageFailure(error, 0, None)
        return reports, None

    def _raise_on_all(self, call: str, failure: StageFailure | None) -> None:
        """Raises on all ranks if any failed: the user's own exception where it arose, and elsewhere one naming it."""
        exchange = partial(self._mesh.sync.synchronize, f"the stages of {call}")
        if failure is None:
            raise_on_all_ranks(exchange, None)
            return
        cause, is_ours = failure.error, isinstance(failure.error, Error)
        where = call if failure.stage is None else f"{call} in stage {failure.stage} on rank {self._mesh.rank}"
        kind = ClusterError if type(cause) in (ClusterError, torch.OutOfMemoryError, OSError) else UsageError
        error = kind(f"{where}: {cause}" if is_ours else f"{where}: {type(cause).__name__}: {cause}")
        error.__cause__ = cause
        with nullcontext() if is_ours else suppress(ClusterError, UsageError):
            raise_on_all_ranks(exchange, error)
        raise cause


def _compile(
    plan: PipelinePlan, graph: StageGraph, own: int, group: Sequence[int], trains: bool
) -> tuple[str | None, Sequence[Program]]:
    """Returns the chosen schedule, if the call trains, and each rank's verified program.

    This pipeline has `own` micro-batches. `group` has the numbers in its expert or context group, if there is one.
    """
    schedule, micro_batches = None, max(group, default=own)
    if trains:
        has_choice = len(plan.schedules) > 1
        schedule = fastest(plan.schedules, graph, micro_batches, plan.costs) if has_choice else plan.schedules[0]
        programs = pipeline_training(schedule, graph, micro_batches, plan.costs)
    else:
        programs = pipeline_evaluation(graph, micro_batches)
    if not group:
        verify(programs, graph, own)
        return schedule, programs
    counts = [own, own] if len(group) == 1 else group  # pipelines with equal programs move alike
    pipelines = [[in_group(program, count) for program in programs] for count in counts]
    verify_group(pipelines, graph, counts)
    return schedule, pipelines[counts.index(own)]


def _input_signature(inputs: Any) -> list[Any]:
    """Returns what may switch a part of the model on: which inputs there are, and the flags among them."""
    signature = list(inputs) if isinstance(inputs, Mapping) else []

    def note(leaf: Any) -> Any:
        signature.append(leaf != 0 if isinstance(leaf, int | float) else type(leaf))
        return leaf

    map_leaves(note, inputs)
    return signature


def _cloned(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
