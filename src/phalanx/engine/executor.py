"""Runs a rank's program, or the same instructions one by one for a manual loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from phalanx.config import Config
from phalanx.distributed.consistency import first_different
from phalanx.distributed.mesh import Mesh
from phalanx.engine.metrics import MetricAccumulator, StepTotals
from phalanx.engine.optimizer_step import OptimizerStep, StepState
from phalanx.engine.rewind import Rewind
from phalanx.engine.router_balance import RouterBalance, Sums
from phalanx.engine.running_stats import RunningStats
from phalanx.engine.tensor_check import require_whole_loss
from phalanx.errors import UsageError
from phalanx.model.batch import MicroBatch, checksum, concat_outputs, tensors_of, versions_of
from phalanx.model.losses import GlobalBatch, Term
from phalanx.model.objective import Objective
from phalanx.model.results import EvalResult, Loss, StepResult
from phalanx.parallel.context import make_whole
from phalanx.parallel.context.check import ContextCheck
from phalanx.parallel.lazy_head import LazyHead
from phalanx.parallel.pipeline.runtime import PipelineRuntime
from phalanx.parallel.pipeline.schedule import (
    Backward,
    Compute,
    Reduce,
    Transfer,
    Update,
    evaluation,
    interpret,
    training,
)
from phalanx.parallel.pipeline.schedule.formatting import describe
from phalanx.parallel.zero import EVAL, TRAIN, CollectiveScheduler, ShardedModel
from phalanx.record import recorder
from phalanx.runtime.device import seeded
from phalanx.runtime.rng import generator_states, keep_torch_generators
from phalanx.runtime.signals import defer_ctrl_c

SplitBatch = Callable[[], list[MicroBatch]]  # deferred, so that one rank's bad batch is an error on all
_OTHER_DATA = (
    "have different data; divide the samples by engine.data_rank, and draw random data from a seed that both have"
)


class _WholeModel:
    """The interpreter's worker for a model that is not split into stages."""

    has_stages = has_failed = False

    def __init__(self, compute: Callable[[Compute], None]) -> None:
        self._compute = compute

    def compute(self, instruction: Compute) -> None:
        self._compute(instruction)

    def transfer(self, instruction: Transfer) -> None:
        raise AssertionError("a single stage has no peer")


class Executor:
    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        collectives: CollectiveScheduler,
        zero: ShardedModel,
        objective: Objective,
        optimizer_step: OptimizerStep,
        pipeline_runtime: PipelineRuntime | None,
        *,
        head: LazyHead,
        reduce_each: bool,
    ) -> None:
        self._config, self._mesh, self._collectives = config, mesh, collectives
        self._zero, self._objective, self._optimizer_step = zero, objective, optimizer_step
        self._pipeline_runtime, self._head, self._reduce_each = pipeline_runtime, head, reduce_each
        self._seed, self._evaluations = mesh.seed, 0
        self._rewind = Rewind(zero.registry.model, objective.loss_fn, mesh.device)
        self._routers = RouterBalance(zero.registry.model, mesh, collectives)
        self._may_repeat, self._has_repeated = True, False  # whether the next step is likely to run twice; and any has
        self.statistics = RunningStats(zero.registry.model)
        self.context_check: ContextCheck | None = None
        self._manual: StepState
        self._forwards = self._discarded = 0  # since the last update; and those of them before `zero_grad`
        self.has_drawn = pipeline_runtime is not None  # whether a forward pass may have drawn from the engine's seed
        self._unfinished: bool  # whether a train_step raised and left gradients behind
        self._discard_gradients()

    @property
    def steps(self) -> int:
        return self._optimizer_step.steps

    def train(self, cut: SplitBatch) -> StepResult:
        if self._manual.backwards:
            raise UsageError("engine.backward() left gradients; call engine.step() or engine.zero_grad() first")
        batches, reports = self._begin("engine.train_step()", cut)
        return self._weighted("engine.train_step()", batches, reports, partial(self._train, batches, reports))

    @torch.no_grad()
    def evaluate(self, cut: SplitBatch) -> EvalResult:
        batches, reports = self._begin("engine.eval_step()", cut)
        totals = self._weighted("engine.eval_step()", batches, reports, partial(self._evaluate, batches, reports))
        self._may_repeat = totals.may_repeat or (self._may_repeat and self._optimizer_step.steps > 0)
        return EvalResult(loss=totals.loss, count=totals.count, metrics=totals.metrics)

    @torch.no_grad()
    def predict(self, cut: SplitBatch) -> Any:
        batches, reports = self._begin("engine.predict()", cut)
        self._agree_on_evaluation(max(report["batches"] for report in reports))
        outputs = []
        if self._pipeline_runtime:
            with self._routers.as_written():
                outputs = self._pipeline_runtime.outputs("engine.predict()", batches, (self._seed, self.steps))
        for batch in batches[len(outputs) :]:
            with self.forward_pass():
                outputs.append(make_whole(self._objective.output(batch.inputs)))
        self._mesh.sync.synchronize("the end of engine.predict()")
        return concat_outputs(outputs, [batch.samples for batch in batches]) if batches else None

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Surrounds a forward pass with its own seed, so that dropout differs by rank and leaves the script's RNG
        alone.
        """
        mesh, trains = self._mesh, torch.is_grad_enabled()
        reseed = (trains and mesh.host.size > 1) or mesh.same_inputs.size > 1  # which must always drop the same
        self._forwards, self._evaluations = self._forwards + trains, self._evaluations + (not trains)
        seed = hash(
            (self._seed, mesh.leader_of(mesh.rank), self.steps, self._forwards if trains else -self._evaluations)
        )
        with seeded(self._mesh.device, seed) if reseed else nullcontext(), self._zero.forward_pass():
            before = generator_states(mesh.device) if reseed and not self.has_drawn else None
            with self._routers.forward_pass():
                yield
            self.has_drawn |= before is not None and before != generator_states(mesh.device)

    @contextmanager
    def separate_forward_pass(self) -> Iterator[None]:
        """A `forward_pass` whose collectives end with it, so that the ranks may synchronize before its backward."""
        with self.forward_pass():
            self._collectives.begin_pass(EVAL)
            yield
            self._collectives.end_pass()

    def require_same_inputs(self, inputs: Any) -> None:
        """Checks that the ranks of a tensor or context group pass the same inputs in a manual loop."""
        group = self._mesh.same_inputs
        if group.size > 1 and first_different(
            group.exchange(checksum([MicroBatch(inputs, None, 0)]), what="engine(...)")
        ):
            kind = "context" if self._mesh.context_size > 1 else "tensor"
            raise UsageError(f"engine(...): the ranks of a {kind} group {_OTHER_DATA}")

    def backward(self, loss: Tensor, count: Tensor | float | None) -> None:
        step = self._manual
        self._require_no_leftovers()
        if step.counted == (count is None):
            raise UsageError("within one step, pass `count` to every engine.backward() or to none")
        self._zero.registry.inspect(holds_gradients=step.backwards > 0)
        if self._mesh.idle:
            return
        step.counted = count is not None
        step.divisor = self._optimizer_step.manual_divisor(counted=step.counted)
        term = self._objective.summed(Loss(loss, 1 if count is None else count))
        # Without counts, a rank counts once however often it calls.
        step.accumulator.add(
            term if step.counted or not step.backwards else Term(term.sum, torch.zeros_like(term.count))
        )
        # The last call is not known in advance, so the previous step stands in for it.
        is_last = step.backwards + 1 >= self._optimizer_step.most_micro_batches > 0
        self._backward(step, term, reduce=self._reduce_each or is_last)

    def step(self) -> StepResult:
        self._require_no_leftovers()
        self._zero.registry.inspect(holds_gradients=self._manual.backwards > 0)
        self._optimizer_step.optimizers.check_groups()
        return self._finish_training(self._manual)

    def zero_grad(self) -> None:
        self._mesh.sync.synchronize("engine.zero_grad()")
        self._discarded = self._forwards
        self._discard_gradients()

    def state(self) -> dict[str, Any]:
        if self._manual.backwards:
            raise UsageError("a checkpoint holds no gradients; call engine.step() or engine.zero_grad() first")
        discarded = {"discarded_forwards": self._discarded} if self._discarded else {}
        whole_logits = {"whole_logits": True} if self._head.is_wasteful else {}  # which decides the last bits
        return {"seed": self._seed, **discarded, **whole_logits, **self._optimizer_step.state()}

    @contextmanager
    def gradients_aside(self) -> Iterator[None]:
        """Lets `state` give that of the last update, while a manual loop's gradients since then stay for the next."""
        step = self._manual
        backwards, step.backwards = step.backwards, 0
        try:
            yield
        finally:
            step.backwards = backwards

    def restore(self, state: Mapping[str, Any]) -> None:
        self._seed, self._head.is_wasteful = state["seed"], state.get("whole_logits", False)
        self._forwards = self._discarded = state.get("discarded_forwards", 0)
        self._optimizer_step.restore(state)
        self._discard_gradients()

    def _weighted(
        self, call: str, batches: list[MicroBatch], reports: Sequence[Any], run: Callable[[StepState], Any]
    ) -> Any:
        """Runs a step, and once more if the terms of its loss turn out to need weights of their own."""
        rows, parts = (sum(report[key] for report in reports) for key in ("rows", "batches"))
        step = replace(self._new_step(call), global_batch=GlobalBatch(rows or 1, parts > 1, self.steps))
        undo = [keep_torch_generators(self._mesh.device)] if parts > 1 else []
        if parts > 1 and (self._may_repeat or self._has_repeated):
            undo = [self._rewind.keep_all(), *([self._pipeline_runtime.keep_state()] if self._pipeline_runtime else [])]
        elif call == "engine.train_step()":
            undo.append(self.statistics.restore)
        versions, forwards = versions_of(batches), (self._forwards, self._evaluations)
        run = partial(self._with_router_loss, run, batches, reports)
        result = run(step)
        if not isinstance(result, StepTotals) or result.true_counts is None:
            return result

        def rewind() -> None:
            if versions != versions_of(batches):
                raise UsageError(
                    "the terms of the loss have different counts, so the step must run twice, but the model or the "
                    "loss changed the batch in place; change a copy, or return a pair (sum, count) from loss_fn"
                )
            for restore in undo:
                restore()

        self._mesh.sync.synchronize_after(f"the second run of {call}", rewind)
        self._has_repeated, (self._forwards, self._evaluations) = True, forwards
        whole = replace(step.global_batch, counts=result.true_counts, weight=result.count)
        return run(replace(self._new_step(call), global_batch=whole))

    def _with_router_loss(
        self, run: Callable[[StepState], Any], batches: list[MicroBatch], reports: Sequence[Any], step: StepState
    ) -> Any:
        def count_all() -> list[Sums]:
            count = partial(self._routers.count, partial(self._objective.term, step.global_batch))
            restore, forwards, found = self._rewind.keep_all(), (self._forwards, self._evaluations), []
            self._agree_on_evaluation(max(report["batches"] for report in reports))
            if self._pipeline_runtime:
                call = f"the count of routed tokens in {step.call}"
                found = self._pipeline_runtime.rehearse(call, batches, (self._seed, self.steps), count)
            for batch in () if self._pipeline_runtime else batches:
                with self.forward_pass(), self._head.deferring():
                    found.append(count(batch))
            self._forwards, self._evaluations = forwards
            restore()
            return found

        with self._routers.step(reports, count_all, trains=step.call == "engine.train_step()"):
            return run(step)

    def _train(self, batches: list[MicroBatch], reports: Sequence[Any], step: StepState) -> StepResult | StepTotals:
        self._zero.reducer.clear()
        self._optimizer_step.most_micro_batches = most = max(report["batches"] for report in reports)
        self._zero.reducer.rounds = most if self._reduce_each else min(most, 1)
        self._collectives.expect_rounds(TRAIN, self._zero.reducer.rounds)
        if self._routers.joins:  # the forward pass is then a round of its own, and the backward pass asks for one
            self._agree_on_evaluation(most)
        self._zero.reducer.sums_in_fp32 = self._config.sums_in_fp32(self._mesh.copies.size, accumulating=most > 1)
        counts = [report["count"] for report in reports]
        exact = step.global_batch.weight or (0 if None in counts else sum(counts))
        step.divisor = exact or self._optimizer_step.last_total or step.global_batch.samples
        step.micro_batches, self._unfinished = len(batches), True
        if self._pipeline_runtime:
            self._run_pipeline(step, batches, trains=True)
            return self._finish_training(step)
        with torch.enable_grad():
            program = training(len(batches), reduce_each=self._reduce_each)
            interpret(program, _WholeModel(partial(self._compute, step, batches)))
            return self._finish_training(step)

    def _evaluate(self, batches: list[MicroBatch], reports: Sequence[Any], step: StepState) -> StepTotals:
        self._agree_on_evaluation(max(report["batches"] for report in reports))
        if self._pipeline_runtime:
            self._run_pipeline(step, batches, trains=False)
        else:
            interpret(evaluation(len(batches)), _WholeModel(partial(self._compute, step, batches)))
        recorder.note("do", describe(Reduce()))
        return self._total_evaluation(step)

    def _compute(self, step: StepState, batches: Sequence[MicroBatch], instruction: Compute) -> None:
        index = instruction.micro_batch
        if isinstance(instruction, Backward):
            self._backward(step, step.terms.pop(index), reduce=instruction.reduce)
        else:
            with self.forward_pass(), self._head.deferring():
                step.terms[index] = self._objective.term(step.global_batch, batches[index])
            step.accumulator.add(step.terms[index])

    def _finish_training(self, step: StepState) -> Any:
        """Reduces and updates. A step whose terms were weighted wrongly makes no update, and returns its totals."""
        recorder.note("do", describe(Reduce()))
        pending = self._optimizer_step.reduce(step)
        recorder.note("do", describe(Update()))
        with defer_ctrl_c():
            totals = self._optimizer_step.settle(step, pending)
            if totals.true_counts is not None:
                return totals
            self._may_repeat = totals.may_repeat
            return self._update(step, totals)

    def _run_pipeline(self, step: StepState, batches: list[MicroBatch], *, trains: bool) -> None:
        """Runs a pipeline's program up to its `Reduce`."""
        assert self._pipeline_runtime
        factor = self._optimizer_step.loss_scale.value / (step.divisor * self._mesh.context_size) if trains else None
        for term in self._pipeline_runtime.terms(
            step.call, step.global_batch, batches, (self._seed, self.steps), factor, wrap=self._routers.in_stages
        ):
            step.accumulator.add(term)

    def _begin(self, call: str, cut: SplitBatch) -> tuple[list[MicroBatch], Sequence[Any]]:
        batches: list[MicroBatch] = []
        mesh, check = self._mesh, self.context_check

        def report() -> dict[str, Any]:
            self._zero.registry.inspect(holds_gradients=self._manual.backwards > 0)
            self._optimizer_step.optimizers.check_groups()
            batches.extend([] if self._mesh.idle else cut())
            for batch in batches:
                self._objective.check(batch)
            if call == "engine.train_step()":
                self._zero.kept.announce_step([tensors_of((batch.inputs, batch.target)) for batch in batches])
            counts = [self._objective.known_count(batch) for batch in batches]
            count = None if None in counts else sum(filter(None, counts))
            rows, data = (
                sum(batch.samples for batch in batches),
                checksum(batches) if mesh.working > mesh.data_size else 0,
            )
            unchecked = check is not None and check.is_due(batches)
            routes = self._routers.expects(batches, trains=call == "engine.train_step()")
            sizes = {"batches": len(batches), "rows": rows, "count": count}
            return {**sizes, "data": data, "unchecked": unchecked, "routes": routes}

        reports = self._mesh.sync.synchronize_after(call, report)
        self._zero.require_no_partial_write()
        for rank in range(mesh.working):
            if reports[rank] != reports[leader := mesh.leader_of(rank)]:
                role = "run stages of one pipeline"
                if rank - leader < mesh.tensor_size:
                    role = "hold parts of the same layers"
                elif rank - leader < mesh.tensor_size * mesh.context_size:
                    role = "share each sequence"
                raise UsageError(f"{call}: ranks {leader} and {rank} {role}, but {_OTHER_DATA}")
        if any(each["unchecked"] for each in reports):  # an idle rank has no check, and waits for the verdict
            mesh.sync.synchronize_after(call, partial(check.require_exact, batches) if check else lambda: None)
        return batches, self._mesh.of_data_ranks(reports, 0)

    def _agree_on_evaluation(self, micro_batches: int) -> None:
        self._collectives.expect_rounds(EVAL, micro_batches if self._config.shares_forward else 0)

    def _backward(self, step: StepState, term: Term, *, reduce: bool) -> None:
        step.backwards += 1
        divisor = step.divisor * self._mesh.context_size  # each rank of a context group has the whole loss
        loss = self._routers.with_gradient(term.sum)
        self._zero.backward(loss / (divisor / self._optimizer_step.loss_scale.value), reduce=reduce)

    def _total_evaluation(self, step: StepState) -> StepTotals:
        if self._mesh.context_size > 1:
            require_whole_loss(self._mesh, step.accumulator.own_loss)
        return step.accumulator.total(
            self._mesh.sync.synchronize(f"the end of {step.call}", step.accumulator.report), None
        )

    def _update(self, step: StepState, totals: StepTotals) -> StepResult:
        result = self._optimizer_step.update(step, totals)
        self._forwards = self._discarded = 0
        self._discard_gradients()  # before the record reads the memory in use
        role = None if self._mesh.idle else self._mesh.pipeline.rank
        recorder.end_step(self.steps, role, result.loss, result.grad_norm, result.lr)
        return result

    def _discard_gradients(self) -> None:
        self._zero.reducer.clear()
        self._zero.hooks.nonlinear = None
        # A manual loop may follow.
        self._zero.reducer.rounds = self._optimizer_step.most_micro_batches if self._reduce_each else 1
        self._zero.reducer.sums_in_fp32 = self._config.sums_in_fp32(self._mesh.copies.size, accumulating=True)
        self._manual, self._unfinished = self._new_step("engine.step()", manual=True), False

    def _require_no_leftovers(self) -> None:
        if self._unfinished:
            raise UsageError("a train_step that failed left gradients; call engine.zero_grad() on every rank first")

    def _new_step(self, call: str, *, manual: bool = False) -> StepState:
        return StepState(call, MetricAccumulator(self._mesh), manual)
