"""A job's checkpoints: saving them, and keeping `checkpoint.keep` of them, with those that the guard may need.

Invariant: a checkpoint is removed only when no verdict that is yet to come could make it the last healthy one.
"""

from functools import partial

from phalanx.engine import EngineInternals
from phalanx.errors import ClusterError
from phalanx.finetune.guard.detector import Guard
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.output.disk_space import lacks_room_for_last
from phalanx.finetune.output.folder import OutputFolder
from phalanx.finetune.output.history import History
from phalanx.finetune.preparation import PreparedJob


class Checkpoints:
    def __init__(self, run: PreparedJob, history: History, guard: Guard, output: OutputFolder, group: JobGroup) -> None:
        self._run, self._history, self._guard, self._output, self._group = run, history, guard, output, group
        self._saved_step = history.step
        self._held: list[int] | None = None  # their steps, as of the last pruning
        self._needed: set[int] = set()

    def save(self) -> None:
        self._group.run_on_main("preparing a checkpoint", self._output.sync_metrics)
        self._run.engine.save(self._output.checkpoints, self._history.model_dump(mode="json"))
        self._saved_step, self._held = self._history.step, None
        self.prune()

    def try_to_save(self) -> None:
        """Saves, and only warns if the write fails. A rank that died or stalled still ends the job."""
        try:
            self.save()
        except ClusterError as error:
            if not self._group.all_failed_with(error):
                raise
            self._group.log(f"warning: the last checkpoint could not be saved: {error}")

    def save_last(self) -> None:
        """Saves the final step, so that a failed export can be repeated, unless that takes the model's space."""
        self.prune()
        if self._history.step == self._saved_step:
            return
        lacks_room = partial(lacks_room_for_last, self._run, self._group.size, self._output.checkpoints)
        if self._group.broadcast_result("measuring output_dir", lacks_room):
            self._group.log("warning: the last checkpoint could not be saved: the disk has room only for the model")
        else:
            self.try_to_save()

    def prune(self) -> None:
        """Removes the checkpoints that are no longer needed. Any step may free one; most calls touch no disk."""
        keep, rollback_targets = self._run.job.checkpoint.keep, self._guard.rollback_targets
        if self._held is None or (len(self._held) > keep and self._newest_up_to(rollback_targets) != self._needed):
            self._held = EngineInternals(self._run.engine).prune(self._output.checkpoints, keep, rollback_targets)
            self._needed = self._newest_up_to(rollback_targets)

    def _newest_up_to(self, limits: list[int]) -> set[int]:
        return {max((step for step in self._held or () if step <= limit), default=-1) for limit in limits}
