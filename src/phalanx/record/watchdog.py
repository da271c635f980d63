"""Ends the job when a rank waits in the engine and no rank has moved for the timeout.

Each rank has a thread that times its own waits, and one that tells the others of its progress through a counter that
they share. The second may block on a dead network, which must not stop the first. Both need the GIL, so a thread of
the native extension stands in for them once an alarm has been raised.
"""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn, Protocol

from phalanx.record.attempt import Attempt
from phalanx.record.exits import install_crash_hooks, remove_crash_hooks
from phalanx.record.folders import ALARM
from phalanx.record.recorder import recorder

# Adds to a named number that all ranks share, and returns it. It may raise RuntimeError.
SharedCounter = Callable[[str, int], int]
PROGRESS, _WAITING = "progress", "waiting"  # the second counts the ranks that have long been still in the engine

BACKEND_SECONDS = 7 * 24 * 3600  # the timer of a backend that the watchdog watches
ALARMED = 1 << 44
_LEAVING = 1 << 43  # rank 0's process is ending; progress counts below it
_COMPILING_SECONDS = 3600
_COMPILERS = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py", "torch/utils/cpp_extension.py")
_DEBUGGERS = ("/bdb.py", "/pydevd.py")
_SILENT_SECONDS, _LAST_SECONDS = 1.5, 30.0  # from an alarm until the native thread saves the stack, and exits


class ProgressProbe(Protocol):
    """Finds progress that is too costly to look for all the time."""

    def arm(self) -> None: ...

    def disarm(self) -> None: ...


class UserWaits(Protocol):
    """Finds the script's waits for other ranks, which no record holds."""

    def limit(self) -> float | None: ...

    def close(self) -> None: ...


class Watchdog:
    """Runs while anything of Phalanx's is open in this process. So do the crash hooks, which it installs."""

    def __init__(
        self,
        attempt: Attempt,
        counter: SharedCounter | None,
        timeout: float,
        probe: ProgressProbe,
        user_waits: UserWaits,
    ) -> None:
        self.attempt, self.timeout, self._probe, self._user_waits = attempt, timeout, probe, user_waits
        self._quiet = 0.0  # the seconds for which no rank has moved
        self._limit: float | None = None  # of what this rank waits in
        self._will_be_ended = False  # whether some rank has a limit, and so will raise the alarm
        self._counter, self._closed = counter, threading.Event()
        self._peer_moves = self._alarm = 0  # how often another rank was heard to move; whether one has given up
        self._busy_at = 0.0
        install_crash_hooks(attempt.stack)
        self._backstop = _backstop(attempt)
        jobs = [self._watch, self._share_progress] if counter else [self._watch]
        self._threads = [threading.Thread(target=job, name="phalanx-watchdog", daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Stops the threads and removes the crash hooks. It never returns once an alarm was raised."""
        self._closed.set()
        self._threads[0].join()
        self._threads[-1].join(1)  # one that returns from torch while Python exits aborts the process
        self._probe.disarm()
        self._user_waits.close()
        if self._backstop:
            self._backstop = None
            faulthandler.unregister(_stack_signal())
        remove_crash_hooks()
        if self.attempt.identity.rank == 0 and not threading.main_thread().is_alive():
            self.detach()

    def detach(self) -> None:
        """Tells the other ranks to stop using the store, which ends with this process unless a launcher holds it.

        Torch would otherwise print a stack at their next call.
        """
        if not self._counter or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            return
        with suppress(RuntimeError):
            if not self._counter(PROGRESS, 0) & _LEAVING:
                self._counter(PROGRESS, _LEAVING)
                time.sleep(2 * self._tick)

    @property
    def _tick(self) -> float:
        return min(0.5, self.timeout / 8)

    def _watch(self) -> None:
        """Times this rank's waits, and gives up when no rank has made progress within the limit."""
        quiet, seen, looked_at = 0.0, None, time.monotonic()
        reported = None
        while not self._closed.wait(self._tick):
            recorder.poll()
            self._count_long_work_as_progress()
            now, moves = time.monotonic(), (recorder.moved_at, self._busy_at, self._peer_moves)
            # The time that a whole job spends suspended is no rank's fault.
            quiet = quiet + min(now - looked_at, 4 * self._tick) if moves == seen else 0.0
            seen, looked_at, self._quiet = moves, now, quiet
            recorder.heartbeat(quiet)
            limit = min(list(recorder.limits.values()), default=None)
            if limit is None and quiet > self.timeout / 4:
                limit = self._user_waits.limit()
            self._limit = limit
            if self._alarm or (limit is not None and quiet > limit + self._tick):
                self._give_up(quiet)
            if quiet > self.timeout / 4:
                self._probe.arm()
            else:
                self._probe.disarm()
            if limit is None and quiet > self.timeout + self._tick and not self._will_be_ended and moves != reported:
                reported = moves
                self.attempt.report_silence(quiet)

    def _share_progress(self) -> None:
        """Exchanges progress and alarms with the other ranks through their shared counter."""
        assert self._counter
        told, heard, was_waiting = None, 0, False
        with suppress(RuntimeError):  # the store has gone with the rank or the node that held it
            while not self._closed.wait(self._tick * max(1, self.attempt.size / 1000)):
                moves = recorder.moved_at, self._busy_at
                mine = ALARMED if self._alarm else int(moves != told)
                if heard & _LEAVING and not (mine or recorder.limits or self._limit):
                    continue
                total = self._counter(PROGRESS, mine)
                self._peer_moves += total > heard + mine
                told, heard = moves, total
                if total >= ALARMED:
                    self._alarm = True
                    return
                if (is_late := self._quiet > self.timeout / 3) or was_waiting:
                    is_waiting = is_late and self._limit is not None
                    self._will_be_ended = self._counter(_WAITING, is_waiting - was_waiting) > 0
                    was_waiting = is_waiting
            if was_waiting and not heard & _LEAVING:
                self._counter(_WAITING, -1)

    def _count_long_work_as_progress(self) -> None:
        """Counts busy blocks, compilation and a debugger's prompt as progress, since none gives a sign of it."""
        if recorder.busy_tokens:
            self._busy_at = time.monotonic()
        elif (still := time.monotonic() - recorder.moved_at) > self.timeout / 3:
            places = _DEBUGGERS + _COMPILERS if still < _COMPILING_SECONDS else _DEBUGGERS
            frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
            if any(frame.f_code.co_filename.endswith(places) for frame in frames):
                self._busy_at = time.monotonic()

    def _give_up(self, quiet: float) -> NoReturn:
        """Reports the hang and ends the process, since a backend's wait cannot be interrupted."""
        try:
            self._alarm = True
            if threading.main_thread().is_alive():
                recorder.forget_refusal()
            where = {"in_own_collective": True} if self._user_waits.limit() else {}
            recorder.end(alarm=round(quiet, 1), **where)
            recorder.ring = None  # what the ranks do from here on would only obscure the cause
            self.attempt.answer_alarm(quiet)
            sys.stdout.flush()
        finally:
            os._exit(1)


def _stack_signal() -> int:
    """Returns the signal on which a rank saves its stack. Only Linux has it."""
    return signal.SIGRTMIN + 9


def _backstop(attempt: Attempt) -> Any:
    """Starts the native thread, which runs until the result is dropped. Its signal's handler needs no GIL."""
    if sys.platform == "linux" and attempt.folder and attempt.stack:
        with suppress(ImportError):
            native, number = import_module("phalanx._native"), _stack_signal()
            faulthandler.register(number, attempt.stack)
            alarm = attempt.folder / ALARM
            return native.Backstop(alarm, attempt.stack.fileno(), number, _SILENT_SECONDS, _LAST_SECONDS)
    return None
