"""Judges a job's steps: whether there is an anomaly, and since when the weights cannot be trusted.

A high loss may be the fault of the samples or of the weights. Batches from before the anomaly tell which, since sound
weights still do well on them. The loss at step n is the first to reflect the update of step n - 1, so an anomaly that
shows at step n leaves only the checkpoints up to n - 2 healthy.

Invariant: all ranks reach the same verdict, from the metrics and from state that the history holds.
"""

import math
from dataclasses import dataclass
from itertools import islice

from phalanx.finetune.data.batches import Batches
from phalanx.finetune.guard.state import Kind
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.output.history import History
from phalanx.finetune.preparation import PreparedJob
from phalanx.finetune.steps import Metrics
from phalanx.record.divergence import Rise

MAX_SKIPS = 5  # in a row, apart from those by which fp16's loss scale finds its level
PROBES = 4  # earlier batches; the weights have diverged if they fail on all


@dataclass(frozen=True)
class Anomaly:
    kind: Kind
    step: int
    finding: str
    healthy: int  # the last step whose weights can be trusted
    at_fault: tuple[int, int] | None  # the first and last step to leave out, if that could help


class Guard:
    def __init__(self, run: PreparedJob, history: History, batches: Batches, group: JobGroup) -> None:
        self._run, self._history, self._batches, self._group = run, history, batches, group
        self._state = history.guard
        self._state.watch.chance = run.task.chance_loss
        self._only_warns = run.job.guard.action == "warn"
        self._warned: set[Kind] = set()  # since the weights were last sound
        self._has_passed = self._has_voiced_concern = False

    @property
    def rollback_targets(self) -> list[int]:
        """For each of these steps, a verdict that is yet to come may need the newest checkpoint up to it."""
        if self._has_passed:
            return []
        return [step - 2 for step in (*self._state.watch.doubts, self._suspect_since())]

    def after_step(self, metrics: Metrics) -> Anomaly | None:
        """Returns an anomaly that the job must act on. A step comes twice if a stop has cut its validation short."""
        is_new, self._state.judged = metrics["step"] > self._state.judged, metrics["step"]
        anomaly = self._judge_step(metrics) if is_new else None
        if not self._has_voiced_concern and (concern := self._run.task.find_concern(metrics)):
            self._group.log(f"warning: {concern}")
            self._has_voiced_concern = True
        return self._unless_warned(anomaly) or self._unless_warned(self._judge_validation(metrics))

    def at_the_end(self) -> Anomaly | None:
        """Judges the final weights, since no later step will reflect the last update or tell whether a rise lasts."""
        state, step = self._state, self._history.step
        if not self._history.updates and state.rollbacks:
            return Anomaly(state.rollbacks[-1].kind, 1, "the rollbacks have left no step to learn from", 0, None)
        if not self._history.updates:
            return Anomaly(
                self._kind_of_skips(), 1, "every step was skipped for a gradient that is not finite", 0, None
            )
        if rise := state.watch.rising():
            anomaly = self._judge_rise(rise, self._threshold, self._suspect_since(), ", and the job ends in that rise")
        elif (loss := self._loss_if_diverged(self._suspect_since(), self._threshold)) is not None:
            level = f"{loss:.3g}{self._run.task.penalty_note}"
            finding = f"after step {step}, the last, the model has a loss of {level} on samples that it was trained on"
            anomaly = self._blame_weights("divergence" if math.isfinite(loss) else "nan_loss", step, finding)
        else:
            anomaly = None
        self._warned.clear()  # the last word on the model is worth repeating
        anomaly = self._unless_warned(anomaly)
        self._has_passed = not (anomaly or state.ailing)
        return anomaly

    def not_finite(self, weight: str) -> Anomaly:
        """Returns the anomaly for an exported weight that is not finite."""
        step = self._history.step
        return Anomaly("nan_loss", step, f"{weight} is not finite", max(self._suspect_since() - 2, 0), None)

    def _judge_step(self, metrics: Metrics) -> Anomaly | None:
        state, step, loss = self._state, metrics["step"], metrics["loss"]
        self._count_skips(metrics)
        if metrics.get("left_out"):
            return None
        if loss is None:
            finding = f"step {step} has a loss that is not finite"
            if metrics["skipped"] and self._loss_if_diverged(self._suspect_since(step), self._threshold) is None:
                return Anomaly("nan_loss", step, finding, step, (step, step))
            return self._blame_weights("nan_loss", step, finding, step)
        loss += self._run.task.penalty(metrics)
        threshold, since = self._threshold, self._suspect_since(step)
        if rise := state.watch.add(step, loss):
            return self._judge_rise(rise, threshold, since)
        if state.skips >= MAX_SKIPS:
            finding = f"steps {state.skipping_since} to {step} all have a gradient that is not finite"
            if self._kind_of_skips() == "loss_scale_collapse":
                finding += f", and the loss scale is at its minimum of {metrics['loss_scale']:g}"
            return self._blame_weights(self._kind_of_skips(), state.skipping_since or step, finding)
        if state.ailing and not metrics["skipped"] and max(loss, state.watch.level) <= state.ailing.level:
            state.ailing = None
            self._warned.clear()
        return None

    def _judge_validation(self, metrics: Metrics) -> Anomaly | None:
        if metrics.get("validation_loss", 0) is not None:
            return None
        step = metrics["step"]
        finding = f"step {step} has a validation loss that is not finite"
        if self._loss_if_diverged(self._suspect_since(), self._threshold) is not None:
            return self._blame_weights("nan_loss", step, finding)
        if not self._only_warns:  # the next run must not take the step for validated
            self._history.unvalidated = {key: metrics[key] for key in metrics if not key.startswith("validation_")}
        return Anomaly("nan_loss", step, finding, step, None)

    def _judge_rise(self, rise: Rise, threshold: float, since: int, remark: str = "") -> Anomaly | None:
        level = f"{rise.after:.3g}{self._run.task.penalty_note}"
        finding = f"the loss rose from {rise.before:.3g} to {level}, starting at step {rise.step}{remark}"
        line, since = min(threshold, (rise.before + rise.after) / 2), min(since, rise.step)
        if self._loss_if_diverged(since, line) is None:
            self._group.log(f"warning: {finding}; the model still does well on earlier samples, so these are harder")
            return None
        self._warned.discard("divergence")
        finding += "; the model now does badly on earlier samples too"
        return self._blame_weights("divergence", rise.step, finding, since, line)

    def _count_skips(self, metrics: Metrics) -> None:
        state = self._state
        if not metrics["skipped"] or metrics.get("left_out"):
            state.skips, state.skipping_since = 0, None
            return
        state.skipping_since = state.skipping_since or metrics["step"]
        if metrics.get("loss_scale", 0) <= self._run.job.engine.loss_scale.minimum:
            state.skips += 1

    def _kind_of_skips(self) -> Kind:
        return "loss_scale_collapse" if self._run.engine.precision == "fp16" else "nan_loss"

    @property
    def _threshold(self) -> float:
        """The loss under which the weights count as sound."""
        state = self._state
        return min(state.watch.bar, state.ailing.level if state.ailing else math.inf)

    def _suspect_since(self, *steps: int) -> int:
        """Returns the first step that is under suspicion, or the next step if none is."""
        state = self._state
        doubts = (*state.watch.steps[:1], state.skipping_since, state.ailing.since if state.ailing else None, *steps)
        return min(filter(None, doubts), default=state.judged + 1)

    def _blame_weights(
        self, kind: Kind, step: int, finding: str, since: int | None = None, line: float = math.inf
    ) -> Anomaly:
        state = self._state
        since = self._suspect_since(since) if since else self._suspect_since()
        if self._only_warns and not state.ailing:
            state.note_ailing(since, min(line, state.watch.bar))
        return Anomaly(kind, step, finding, max(since - 2, 0), (max(since - 1, 1), self._history.step))

    def _loss_if_diverged(self, before: int, line: float) -> float | None:
        """Evaluates several batches from before that step. Returns the last one's loss if none stays under `line`."""
        earlier, loss = (step for step in range(before - 1, 0, -1) if not self._state.leaves_out(step)), None
        for step in islice(earlier, PROBES):
            result = self._run.engine.eval_step(*self._batches.of(step))
            loss = result.loss + self._run.task.penalty(result.metrics)
            if math.isfinite(loss) and loss <= line:
                return None
        return loss

    def _unless_warned(self, anomaly: Anomaly | None) -> Anomaly | None:
        if not (anomaly and self._only_warns):
            return anomaly
        if anomaly.kind not in self._warned:
            self._group.log(f"warning: {anomaly.finding}; the job goes on, since guard.action is warn")
        if self._state.ailing:
            self._warned.add(anomaly.kind)
        return None
