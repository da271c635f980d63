"""Decides when a job saves a checkpoint, and when it stops early: on a signal, or ahead of Slurm's time limit."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from phalanx.distributed.slurm import seconds_left
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.output.checkpoints import Checkpoints
from phalanx.finetune.output.disk_space import checkpoint_bytes
from phalanx.finetune.output.history import History
from phalanx.finetune.preparation import PreparedJob
from phalanx.runtime.job_signals import RankSignals

SPARE_SECONDS = 30.0  # Slurm's own signal comes this long before the kill, by default
_MARGIN = 2  # a step or a save may take this many times as long as it did
_SLOW_DISK = 50e6  # bytes a second for the whole job, assumed until a save has been timed
_TIME_LIMIT = "Slurm's time limit"


class StopPolicy:
    """Its calls are collective, and give every rank the same answer. Rank 0's clock counts."""

    def __init__(
        self, run: PreparedJob, history: History, checkpoints: Checkpoints, group: JobGroup, signals: RankSignals
    ) -> None:
        self._run, self._history, self._checkpoints = run, history, checkpoints
        self._group, self._signals = group, signals
        seconds = group.broadcast_result("asking for the time limit", seconds_left)
        self._deadline = Deadline(seconds, checkpoint_bytes(run, group.size))
        self._saved_at = time.monotonic()

    def after_step(self, *, is_best: bool) -> str | None:
        """Saves a checkpoint if one is due, the step is the best or the job must stop. Returns why it must."""
        run, history = self._run, self._history
        self._deadline.note_step()
        is_due = run.job.checkpoint.is_due(history.step, time.monotonic() - self._saved_at)
        cause = self._stop_cause()
        is_due = (self._group.exchange(is_due, "the clock")[0] and history.updates > 0) or is_best
        if cause or (is_due and history.step < run.steps):
            self._save(wait=bool(cause) or not self._deadline.allows_background())
            self._saved_at = time.monotonic()
        if cause == _TIME_LIMIT and not history.unvalidated:  # the save may have been quicker than was feared
            cause = self._stop_cause()
        return cause

    def interrupts_validation(self) -> bool:
        """Returns whether to stop before the next batch of a validation."""
        self._deadline.note_step()
        cause = self._stop_cause()
        if cause == _TIME_LIMIT and self._deadline.is_guessing:  # time a save first, or every run would stop here
            self._save(wait=True)
            cause = self._stop_cause()
        return cause is not None

    def _stop_cause(self) -> str | None:
        first = self._signals.first
        names, is_near = zip(
            *self._group.exchange([first and first.name, self._deadline.is_near()], "signals"), strict=True
        )
        return next(filter(None, names), _TIME_LIMIT if is_near[0] else None)

    def _save(self, *, wait: bool) -> None:
        with self._deadline.saving():
            self._checkpoints.save(wait=wait)


class Deadline:
    """Times steps and saves, to tell when a job must stop if it is to be saved within its time limit."""

    def __init__(self, seconds_left: float | None, checkpoint_bytes: int) -> None:
        self._last_step_at = time.monotonic()
        self._end = None if seconds_left is None else self._last_step_at + seconds_left
        self._guess = checkpoint_bytes / _SLOW_DISK
        self._steps: deque[float] = deque(maxlen=10)  # so that a first step's compiling is forgotten
        self._saves: list[float] = []

    @property
    def is_guessing(self) -> bool:
        return not self._saves

    def note_step(self) -> None:
        """Times a step or a batch of a validation: the work between two points at which the job could stop."""
        earlier, self._last_step_at = self._last_step_at, time.monotonic()
        self._steps.append(self._last_step_at - earlier)

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._saves.append(time.monotonic() - started)
        self._last_step_at += self._saves[-1]

    def is_near(self) -> bool:
        """Returns whether one more step could leave too little time for a save. The first save replaces a guess."""
        return self._end is not None and time.monotonic() + self._needed() >= self._end

    def allows_background(self) -> bool:
        """Returns whether a save that begins now will have ended when the limit is near. The first is timed in full."""
        return self._end is None or (not self.is_guessing and time.monotonic() + 2 * self._needed() < self._end)

    def _needed(self) -> float:
        return _MARGIN * (max(self._steps, default=0) + max(self._saves, default=self._guess)) + SPARE_SECONDS
