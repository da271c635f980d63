"""Acts on the guard's verdict: ends the job with advice, or has it go back and leave out the batches at fault.

Invariant: either way the newest checkpoint is then a healthy one, so whichever run comes next goes on from it.
"""

from functools import partial
from typing import NoReturn

from phalanx.finetune.data.batches import Batches
from phalanx.finetune.guard.detector import Anomaly, Guard
from phalanx.finetune.guard.state import Kind, Rollback
from phalanx.finetune.job_group import JobGroup, JobStopped
from phalanx.finetune.output.checkpoints import Checkpoints
from phalanx.finetune.output.folder import OutputFolder
from phalanx.finetune.output.history import History
from phalanx.finetune.preparation import PreparedJob
from phalanx.finetune.steps import Metrics


class Diverged(JobStopped):
    """The guard has ended the job, for an anomaly that showed at `step`."""

    def __init__(self, message: str, kind: Kind, step: int) -> None:
        super().__init__(message)
        self.kind, self.step = kind, step


class RollbackRequested(Exception):
    """The job must restart from what is on disk. `rollbacks` ends with this one."""

    def __init__(self, rollbacks: list[Rollback]) -> None:
        super().__init__()
        self.rollbacks = rollbacks


class Recovery:
    """Its calls return if the job goes on. Otherwise they raise `Diverged` or `RollbackRequested` on all ranks."""

    def __init__(
        self, run: PreparedJob, history: History, batches: Batches, output: OutputFolder, group: JobGroup
    ) -> None:
        self._run, self._history, self._output, self._group = run, history, output, group
        self._settings, self._rollbacks = run.job.guard, history.guard.rollbacks
        self._guard = Guard(run, history, batches, group)
        self.checkpoints = Checkpoints(run, history, self._guard, output, group)

    def after_step(self, metrics: Metrics) -> None:
        if anomaly := self._guard.after_step(metrics):
            self._act_on(anomaly)
        self.checkpoints.prune()

    def at_the_end(self) -> None:
        if anomaly := self._guard.at_the_end():
            self._act_on(anomaly)

    def refuse_export(self, weight: str) -> NoReturn:
        """Ends the job for an exported weight that is not finite, whatever `guard.action` says."""
        self._stop(self._guard.not_finite(weight))

    def _act_on(self, anomaly: Anomaly) -> None:
        settings, rollbacks, group = self._settings, self._rollbacks, self._group
        if not (settings.action == "rollback" and anomaly.at_fault and len(rollbacks) < settings.max_rollbacks):
            self._stop(anomaly)
        first, last = anomaly.at_fault
        rollback = Rollback(first=first, last=last, kind=anomaly.kind, finding=anomaly.finding)
        rollbacks.append(rollback)
        news = f"warning: {anomaly.finding}; rollback {len(rollbacks)} of at most {settings.max_rollbacks}"
        if anomaly.healthy == self._history.step:
            group.log(f"{news} leaves out {rollback}, and need not go back, since the weights are sound")
            self.checkpoints.save()
            return
        step, _, _ = self._set_aside(anomaly, keep=False)
        copy = group.broadcast_result("copying the metrics", self._output.copy_metrics)
        back = f"step {step}" if step else "the starting weights"
        group.log(f"{news} goes back to {back} and leaves out {rollback}; the metrics so far are copied to {copy}")
        raise RollbackRequested(rollbacks)

    def _stop(self, anomaly: Anomaly) -> NoReturn:
        history = self._history
        if anomaly.healthy == history.step and history.updates:
            self.checkpoints.try_to_save()
        step, path, moved = self._set_aside(anomaly, keep=True)
        next_run = "No checkpoint is from before the trouble, so the next run starts at step 1"
        if step:
            next_run = f"The next run goes on after step {step}, from {path}"
        if moved:
            next_run += f"; the later checkpoints are in {self._output.diverged} until you remove them"
        remedies = self._remedies(anomaly, goes_past=step == history.step)
        message = f"{anomaly.finding}, so no model is saved; {remedies}. {next_run}"
        raise Diverged(message, anomaly.kind, anomaly.step)

    def _set_aside(self, anomaly: Anomaly, *, keep: bool) -> tuple[int, str | None, bool]:
        self.checkpoints.settle()  # or a save in flight would appear afterwards
        set_aside = partial(self._output.set_aside, anomaly.healthy, keep=keep)
        return self._group.broadcast_result("setting checkpoints aside", set_aside)

    def _remedies(self, anomaly: Anomaly, *, goes_past: bool) -> str:
        history, settings = self._history, self._settings
        is_sound = anomaly.healthy == history.step
        if is_sound and not anomaly.at_fault:
            remedies = [
                "another data.validation in another output_dir",
                "guard.action=warn to go on with these samples",
            ]
        elif goes_past:
            remedies = ["the same command, which goes past that batch, since the weights are sound"]
        elif not is_sound and (history.updates or self._rollbacks):
            remedies = [f"a lower optimizer.lr than {self._run.job.optimizer.lr:g}"]
        else:
            remedies = ["more steps" if self._run.engine.precision == "fp16" else "other data, or another model"]
        if self._run.engine.precision == "fp16" and anomaly.kind != "divergence":
            remedies.insert(0, "engine.precision=bf16")
        if anomaly.at_fault and settings.action == "rollback":
            remedies.append(f"a higher guard.max_rollbacks, since all {settings.max_rollbacks} are used")
        elif anomaly.at_fault:
            remedies.append("guard.action=rollback to leave out the batches at fault")
        if anomaly.kind == "divergence":
            remedies.append("guard.action=warn if you expect such a rise")
        return f"try {', or '.join(remedies)}"
