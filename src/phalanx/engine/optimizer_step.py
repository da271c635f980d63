"""Ends a training step: all-reduces its totals, then updates the weights or skips the step, on all ranks alike.

The step's gradient is that of total sum / total count, but the total is known only at the end. So the ranks
agree on a divisor near it, backpropagate `sum * scale / divisor`, and correct by
`divisor / (total * scale)` in the update. The scale is 1 except in fp16. A loss that is a sum has 1 for its total.

On a GPU the host does not wait for the totals before the update, unless it has something to check first. The device
computes the factor, or finds that no update is due, and the host reads the totals while Adam runs.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from phalanx.config import Config
from phalanx.data.loader import Loaders, require_same_epochs
from phalanx.distributed.consistency import first_different
from phalanx.distributed.mesh import Mesh
from phalanx.engine.metrics import MetricAccumulator, PendingTotals, StepTotals
from phalanx.engine.replica_check import ReplicaCheck
from phalanx.engine.tensor_check import require_replicated_equal
from phalanx.errors import UsageError
from phalanx.model.losses import GlobalBatch, Term
from phalanx.model.results import StepResult
from phalanx.optim.loss_scale import LossScale
from phalanx.optim.updater import Updater
from phalanx.parallel.zero import ShardedModel
from phalanx.record import recorder
from phalanx.runtime.device import start_download


@dataclass
class StepState:
    """What a step has accumulated so far."""

    call: str
    accumulator: MetricAccumulator
    manual: bool = False
    global_batch: GlobalBatch = field(default_factory=GlobalBatch)
    divisor: float = 1.0
    micro_batches: int = 0  # this rank's, unless it is a manual loop
    backwards: int = 0
    counted: bool | None = None  # whether a manual loop passes counts
    is_updated: bool = False  # whether the device has made the update, ahead of the host's bookkeeping
    terms: dict[int, Term] = field(default_factory=dict)  # micro-batches between forward and backward


class OptimizerStep:
    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        zero: ShardedModel,
        updater: Updater,
        loaders: Loaders,
        before_update: Callable[[], None],
    ) -> None:
        self._mesh, self._zero, self._updater = mesh, zero, updater
        self._loaders, self._before_update, self.max_norm = loaders, before_update, config.clip_grad_norm
        self.optimizers = updater.optimizers
        self._drift = ReplicaCheck(zero, mesh, per_rank_buffers=config.per_rank_buffers)
        self.loss_scale = LossScale(config.loss_scale if mesh.precision == "fp16" else None)
        self.steps, recorder.step = 0, 1
        self.last_total = 0.0  # the newest count that was not zero
        self.most_micro_batches = 0  # of any rank, in the last step
        self._updates = 0  # of this engine

    def manual_divisor(self, *, counted: bool) -> float:
        return (self.last_total or 1) if counted else self._mesh.data_size

    def reduce(self, step: StepState) -> StepTotals | PendingTotals:
        """Returns the totals once they are checked, or pending ones that need no check and are for `settle` to read."""
        reducer = self._zero.reducer
        reducer.send_remaining()
        report: list[Any] = [step.accumulator.report, reducer.unused_mask, step.counted, step.backwards]
        report += [self.optimizers.settings, self._loaders.note_step(), reducer.used_tied_buckets]
        report.append(self._drift.report(self.steps + 1, step.micro_batches or step.backwards))
        report.append(self._zero.hooks.nonlinear)
        self._zero.hooks.nonlinear = None
        report.append(self._updater.can_decide_on_device())
        reports = self._mesh.sync.synchronize(f"the end of {step.call}", report)
        metric_reports, unused, counted, backwards, settings, epochs, copies, writes, hooks, on_device = zip(
            *reports, strict=True
        )
        self._zero.require_no_partial_write()
        require_same_epochs(epochs)
        if odd := first_different(settings[: self._mesh.working]):
            raise UsageError(
                f"the optimizer has {settings[0]} on rank 0, but {settings[odd]} on rank {odd}; set learning rates "
                "from values that all ranks share, such as a step's result"
            )
        if True in counted and False in counted:
            raise UsageError("some ranks passed `count` to engine.backward() and others did not")
        if step.manual:  # a rank without samples learns the kind of step only now
            step.divisor, self.most_micro_batches = self.manual_divisor(counted=True in counted), max(backwards)
        pending = step.accumulator.all_reduce(
            metric_reports, reducer.finish(self._mesh.of_copies(unused), set().union(*copies))
        )
        is_replicated = self._mesh.tensor_size > 1 or self._mesh.context_size > 1
        compares_replicated = is_replicated and (self._updates + 1).bit_count() == 1
        compares_ranks = any(each["written"] or each["due"] for each in writes)
        has_checks = compares_replicated or compares_ranks or any(hooks) or not any(unused) or not pending.has_one_form
        if all(on_device) and not (has_checks or self._mesh.has_idle_ranks):
            return pending
        totals = pending.read()
        if totals.true_counts is not None:
            return totals
        self._drift.check(writes)
        if hooked := next(filter(None, hooks), None):
            self._require_whole_gradient(step, totals, hooked)
        if totals.count and not any(unused):
            raise UsageError("the loss depends on no trainable parameter; is it detached, or is everything frozen?")
        if compares_replicated and totals.count and math.isfinite(totals.squared_norm):  # a gradient may begin as zero
            require_replicated_equal(self._mesh, self._zero.shards, step.accumulator.own_loss)
        return totals

    def settle(self, step: StepState, totals: StepTotals | PendingTotals) -> StepTotals:
        """Launches Adam behind pending totals, and then reads them. If no update was due, Adam has changed nothing."""
        if isinstance(totals, StepTotals):
            return totals
        scale = totals.gradient_scale(step.divisor, self.loss_scale.value, self.max_norm)
        arrival = start_download(torch.cat([totals.vector, scale[None]]))
        self._prepare_update()
        undo_counts = self._updater.launch(self._zero.update_buckets(), scale.float())
        try:
            with recorder.waiting():
                vector = arrival()
        except BaseException:
            self._zero.prepare_write()  # the weights may be a step ahead of all else, so they count as torn
            raise
        step.is_updated = not math.isnan(vector[-1])
        if not step.is_updated:
            undo_counts()
        return totals.parse(vector[:-1])

    def update(self, step: StepState, totals: StepTotals) -> StepResult:
        scale = step.divisor / (totals.denominator * self.loss_scale.value) if totals.count else 0.0
        norm = math.sqrt(totals.squared_norm) * scale if totals.count else 0.0
        skipped, lr = not (totals.count and math.isfinite(norm)), self.optimizers.lr
        if not (skipped or step.is_updated):  # before `steps` rises, so that an interrupted update is detected
            self._prepare_update()
        self.steps += 1
        self.last_total = totals.count or self.last_total
        if skipped:
            cause = "its batch held nothing to learn from"
            if totals.count:
                cause = f"its gradient is not finite{self.loss_scale.note_overflow()}"
            self._mesh.warn(f"step {self.steps} was skipped: {cause}")
        else:
            if self.max_norm is not None:
                scale *= min(1.0, self.max_norm / (norm + 1e-6))
            if step.is_updated:
                self._updater.conclude()
            else:
                self._updater.update(self._zero.update_buckets(), scale)
            self._updates += 1
            self.loss_scale.note_update()
        return StepResult(
            loss=totals.loss, count=totals.count, grad_norm=norm, lr=lr, skipped=skipped, metrics=totals.metrics
        )

    def _prepare_update(self) -> None:
        self._before_update()
        self._zero.prepare_write()

    def _require_whole_gradient(self, step: StepState, totals: StepTotals, hooked: str) -> None:
        """A nonlinear hook is right only if it saw what it would see in one process."""
        is_split = self._mesh.copies.size > 1 or (self.most_micro_batches > 1 and not step.manual)
        if totals.count and (is_split or step.divisor != totals.denominator * self.loss_scale.value):
            raise UsageError(
                f"the gradient hook on {hooked} is not linear, and it sees only a scaled part of the step's gradient; "
                "clip with clip_grad_norm, decay with the optimizer's weight_decay, or add a penalty to the loss"
            )

    def state(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "last_total": self.last_total,
            "micro_batches": self.most_micro_batches,
            "loss_scale": self.loss_scale.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.steps, recorder.step = state["steps"], state["steps"] + 1
        self.last_total, self.most_micro_batches = state["last_total"], state["micro_batches"]
        self.loss_scale.restore(state["loss_scale"])
