"""Records what this process does. All of its engines share the one recorder, and so one ring.

Invariant: an event is on disk before what it announces begins, and no fault of the record's reaches the training.
"""

import itertools
import math
import os
import resource
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from phalanx.errors import Error
from phalanx.record.ring import ENDING, EVENTS, HEARTBEAT, STEPS, Ring

OUTSIDE = "its own code, outside the engine"
LOADING = "loading of a batch"
ANY_CALL = "a vote for a lap"  # the one exchange that may pair with any other; records hold this text
COMPARING = "comparing operations"  # the exchange that follows when the ranks' checksums differ
SERVED = "ps#"  # begins the group of an operation that parameter servers take part in
_ASLEEP_SECONDS = 2.0  # without a heartbeat
_LONGEST_CHAIN = 100  # of exceptions, which may form a cycle
_STATM = Path("/proc/self/statm")


class Recorder:
    def __init__(self) -> None:
        self.ring: Ring | None = None
        self.alarm: Path | None = None  # a file that any rank of the job makes as it gives up
        self.is_one_of_several = False
        self.step = 0  # the one under way, from 1
        self.moved_at = time.monotonic()
        self.limits: dict[object, float] = {}  # what the watchdog times now, and the seconds that each allows
        self.busy_tokens: set[object] = set()  # work under way that cannot show its progress
        self.waited = 0.0  # for other ranks or the device, since the last step
        self.device_memory: Callable[[], int | None] = lambda: None
        self.ending: dict[str, Any] = {}
        self.exit_code, self.exits_in_a_call = 0, False  # of a `SystemExit`, which no exit handler can see
        self._events, self._steps = itertools.count(1), itertools.count()
        self._stepped_at = self._heartbeat_at = time.monotonic()
        self._queued: dict[int, Callable[[], bool]] = {}

    def progress(self) -> None:
        """Tells the watchdog that long work has got further."""
        self.moved_at = time.monotonic()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Counts a library's long work, such as a download, as progress for as long as this process lives."""
        token = object()
        self.busy_tokens.add(token)
        try:
            yield
        finally:
            self.busy_tokens.remove(token)

    def note(self, kind: str, *details: Any) -> int:
        """Records an event, and returns its number."""
        self.moved_at, number = time.monotonic(), next(self._events)
        if ring := self._open_ring():
            ring.write(EVENTS, number, [number, round(time.time(), 6), self.step, kind, *details])
        return number

    @contextmanager
    def call(self, name: str, timeout: float) -> Iterator[None]:
        """Records an engine call and its failure, and has the watchdog time it."""
        with self.timed(timeout):
            self.forget_refusal()
            self.note("call", name)
            try:
                yield
            except Exception as error:  # the script may end it in ways that no hook sees
                self.fail(error)
                raise
            except SystemExit:
                self.exits_in_a_call = True
                raise
            finally:
                self.note("do", OUTSIDE)
            self.exit_code, self.exits_in_a_call = 0, False
            if self.ending.pop("failure", None):  # the script has recovered
                self.end()

    @contextmanager
    def timed(self, timeout: float) -> Iterator[None]:
        """Has the watchdog end the job if no rank makes progress for `timeout` seconds inside this block."""
        self.progress()
        token = object()
        self.limits[token] = timeout
        try:
            yield
        finally:
            del self.limits[token]

    @contextmanager
    def loading(self, timeout: float) -> Iterator[None]:
        """Times the wait for one batch. Only the main thread records it, since a prefetching thread is not the rank."""
        is_main = threading.current_thread() is threading.main_thread()
        with self.timed(timeout):
            if is_main:
                self.note("do", LOADING)
            try:
                yield
            finally:
                if is_main:
                    self.note("do", OUTSIDE)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Adds the time in this block to the step's waiting time."""
        start = time.monotonic()
        yield
        self.waited += time.monotonic() - start

    def expect(self, event: int, is_done: Callable[[], bool]) -> None:
        """Registers an operation that the GPU runs after the CPU has gone on, for `poll` to record its end."""
        self._queued[event] = is_done

    def poll(self) -> None:
        """Records the end of each expected operation that has finished or failed."""
        for event, is_done in list(self._queued.items()):
            try:
                outcome = "done" if is_done() else None
            except RuntimeError:
                outcome = "failed"
            if outcome and self._queued.pop(event, None):
                self.note(outcome, event)

    def end_step(self, steps: int, role: int | None, *result: float) -> None:
        """Records a finished step, whose `result` is the loss, the gradient norm and the learning rate.

        Ranks with the same `role` do the same work. An idle rank has none.
        """
        self.poll()
        now = time.monotonic()
        times = [round(time.time(), 3), round(now - self._stepped_at, 5), round(self.waited, 5)]
        if ring := self.ring:
            rounded = [float(f"{value:.5g}") if math.isfinite(value) else None for value in result]
            ring.write(STEPS, next(self._steps), [steps, role, *times, *self.memory(), *rounded])
        self.step, self._stepped_at, self.waited = steps + 1, now, 0.0

    def heartbeat(self, quiet: float) -> None:
        """Records a sign of life, with the seconds for which no rank has made progress."""
        if ring := self._open_ring():
            ring.write(HEARTBEAT, 0, [round(time.time(), 3), round(quiet, 3), *self.memory()])
        self._heartbeat_at = time.monotonic()

    def memory(self) -> tuple[int, int | None]:
        """Returns the bytes in use in host memory and on the GPU."""
        if sys.platform != "linux":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, self.device_memory()
        with suppress(OSError):  # out of descriptors
            return int(_STATM.read_bytes().split()[1]) * resource.getpagesize(), self.device_memory()
        return 0, None

    def end(self, **facts: Any) -> None:
        """Adds to what is known of how the process ends."""
        self.ending |= facts
        if ring := self._open_ring():
            ring.write(ENDING, 0, self.ending)
            if facts.keys() & {"failure", "alarm"}:
                ring.flush()

    def begin_again(self) -> None:
        self.ending = {}
        self.end()

    def forget_refusal(self) -> None:
        """Drops the recorded error when the script goes on, if that error leaves the ranks in step."""
        if _is_refusal(self.ending.get("failure", {})):
            self.ending.pop("failure", None)
            self.end()

    def has_recorded(self, error: BaseException) -> bool:
        failure = self.ending.get("failure")
        return bool(failure and failure["type"] == type(error).__name__ and _text(error).startswith(failure["message"]))

    def fail(self, error: BaseException, **facts: Any) -> None:
        """Records an error. Without `facts`, an earlier failure that may have caused it is kept instead."""
        if isinstance(error, SystemExit):
            self.exit_code = error.code if isinstance(error.code, int) else int(error.code is not None)
        if not isinstance(error, Exception) or (not facts and self._may_follow_from_the_last(error)):
            return
        frames = traceback.extract_tb(error.__traceback__)
        failure: dict[str, Any] = {
            "time": round(time.time(), 6),
            "step": self.step,
            "type": type(error).__name__,
            "message": _text(error)[:2000],
            "frames": [[frame.filename[-200:], frame.lineno, frame.name[:60]] for frame in frames][-40:],
        }
        if isinstance(error, Error):
            failure |= {"ours": True, "culprits": error.culprits[:64], "echo": error.is_secondary}
        while not ENDING.fits([failure, facts, " " * 256]):
            failure |= {"frames": failure["frames"][1:], "message": failure["message"][: len(failure["message"]) - 50]}
        self.end(failure=failure | facts)

    def _open_ring(self) -> Ring | None:
        """Returns the ring, unless the rank was frozen during an alarm: its record must then show where it stopped."""
        if time.monotonic() - self._heartbeat_at > _ASLEEP_SECONDS and self.alarm and os.path.exists(self.alarm):
            self.ring = None
        return self.ring

    def _may_follow_from_the_last(self, error: Exception) -> bool:
        if not (last := self.ending.get("failure")):
            return False
        if any(map(self.has_recorded, itertools.islice(_chain(error), _LONGEST_CHAIN))):
            return True
        return not _is_refusal(last) and (last.get("echo") or (isinstance(error, Error) and error.is_secondary))


def _is_refusal(failure: dict[str, Any]) -> bool:
    """Returns whether the engine raised an error on purpose, and not for the loss of a peer."""
    return bool(failure.get("ours") and (failure["culprits"] or not failure["echo"]))


def _text(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).partition(": ")[2].strip()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


recorder = Recorder()
os.register_at_fork(after_in_child=recorder.__init__)  # type: ignore[misc]
