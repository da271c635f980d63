"""A job's checkpoints: saving them, and keeping `checkpoint.keep` of them, with the best and those the guard may need.

Invariant: a checkpoint is removed only when no save is in flight, and no verdict that is yet to come could make it the
last healthy one, or the best up to that one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from phalanx.engine import EngineInternals
from phalanx.errors import ClusterError
from phalanx.finetune.guard.detector import Guard
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.output.disk_space import checkpoint_bytes, lacks_room_for_last
from phalanx.finetune.output.folder import OutputFolder
from phalanx.finetune.output.history import History
from phalanx.finetune.preparation import PreparedJob
from phalanx.runtime.host_memory import free_memory


class Checkpoints:
    """Its calls are collective."""

    def __init__(self, run: PreparedJob, history: History, guard: Guard, output: OutputFolder, group: JobGroup) -> None:
        self._run, self._history, self._guard, self._output, self._group = run, history, guard, output, group
        self._saved_step, self._saved_best = history.step, history.best_step()
        self._in_flight: int | None = None  # the step of a save that has not been waited for
        self._spared_by_it: list[int] = []  # the steps that were to be spared when it began
        self._held: list[int] | None = None  # their steps, as of the last pruning
        self._needed: set[int] = set()
        self._node_bytes = checkpoint_bytes(run, group.size) * group.local_size // group.size

    def save(self, *, wait: bool = True) -> None:
        """Saves the current step. Unless a rank asks to `wait`, the writing goes on beside the next steps.

        The next update copies what is unwritten by then, so a node without ample memory for that waits too.
        """
        self._finish()
        self.prune()
        self._group.run_on_main("preparing a checkpoint", self._output.sync_logs)
        wait = wait or free_memory() < 2 * self._node_bytes
        self._run.engine.save(self._output.checkpoints, self._history.model_dump(mode="json"), wait=wait)
        self._saved_best = self._history.best_step()
        self._in_flight, self._spared_by_it = self._history.step, self._spared(self._history.step)
        self.prune()

    def try_to_save(self) -> None:
        self.settle()
        with self._only_warning("the last checkpoint"):
            self.save()

    def save_last(self) -> None:
        """Saves the final step, so that a failed export can be repeated, unless that takes the model's space."""
        self.settle()
        self.prune()
        if self._history.step == self._saved_step and self._history.best_step() == self._saved_best:
            return
        lacks_room = partial(lacks_room_for_last, self._run, self._group.size, self._output.checkpoints)
        if self._group.broadcast_result("measuring output_dir", lacks_room):
            self._group.log("warning: the last checkpoint could not be saved: the disk has room only for the model")
        else:
            self.try_to_save()

    def settle(self) -> None:
        """Waits for the save in flight, and only warns if it fails."""
        with self._only_warning(f"the checkpoint of step {self._in_flight}"):
            self._finish()

    def prune(self) -> None:
        """Removes the checkpoints that are no longer needed. Any step may free one; most calls touch no disk."""
        is_saving = EngineInternals(self._run.engine).is_saving
        if self._in_flight is not None and any(self._group.exchange(is_saving, "a save's progress")):
            return
        self._finish()
        keep, spared = self._run.job.checkpoint.keep, self._spared(self._saved_step)
        if self._held is None or (len(self._held) > keep and self._newest_up_to(spared) != self._needed):
            self._keep_only(spared)

    def _finish(self) -> None:
        """Waits for the save in flight, and prunes as if it had been written at once, before any later verdict."""
        step, self._in_flight = self._in_flight, None
        if step is not None:
            EngineInternals(self._run.engine).finish_save()
            self._saved_step = step
            self._keep_only(self._spared_by_it)

    def _spared(self, newest: int) -> list[int]:
        """Returns the steps up to each of which the newest checkpoint must stay."""
        targets = self._guard.rollback_targets
        return [*targets, *filter(None, (self._history.best_step(up_to=step) for step in (*targets, newest)))]

    def _keep_only(self, spared: list[int]) -> None:
        internals = EngineInternals(self._run.engine)
        self._held = internals.prune(self._output.checkpoints, self._run.job.checkpoint.keep, spared)
        self._needed = self._newest_up_to(spared)

    def _newest_up_to(self, limits: list[int]) -> set[int]:
        return {max((step for step in self._held or () if step <= limit), default=-1) for limit in limits}

    @contextmanager
    def _only_warning(self, what: str) -> Iterator[None]:
        """Warns of a write that fails. A rank that died or stalled still ends the job."""
        try:
            yield
        except ClusterError as error:
            if not self._group.all_failed_with(error):
                raise
            self._group.log(f"warning: {what} could not be saved: {error}")
