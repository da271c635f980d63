"""What SIGTERM, SIGUSR1, SIGHUP and Ctrl-C do to a job. It imports no torch, so that it can listen from the start.

Python runs a handler only between two instructions of the main thread, which may be waiting inside a library for a
rank that has already gone. So whatever must happen at once happens on a thread of its own.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from phalanx.errors import escaped_lines
from phalanx.runtime.mpi import current_mpi_task

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT)
UNFINISHED = os.EX_TEMPFAIL  # 75: the same command goes on
ECHO_SECONDS = 1.0  # a wrapper such as `timeout` delivers one Ctrl-C twice
INSISTED = "stopped at once by a second Ctrl-C"
FIRST_WORD = "PHALANX_FIRST_WORD"  # a launcher's path; the rank that creates it speaks for all


class SignalListener:
    """Only Ctrl-C can insist: a scheduler's SIGTERM reaches a rank both directly and through its launcher."""

    def __init__(self, on_stop: Callable[[signal.Signals], object], on_second_ctrl_c: Callable[[], object]) -> None:
        self.first: signal.Signals | None = None
        self._on_stop, self._on_second_ctrl_c = on_stop, on_second_ctrl_c
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        signal.set_wakeup_fd(self._writer)
        threading.Thread(target=self._listen, args=(reader,), daemon=True).start()
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # child processes then inherit that too
        for number in STOP_SIGNALS:
            if not (number == signal.SIGHUP and under_nohup):
                signal.signal(number, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # the launcher holds them back until now

    def close(self) -> None:
        """The outcome is settled, so a late signal must not replace the exit code."""
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.set_wakeup_fd(-1)
        os.close(self._writer)

    def _note(self, number: int, _: Any) -> None:
        self.first = self.first or signal.Signals(number)

    def _listen(self, reader: int) -> None:
        first_ctrl_c = None
        with open(reader, "rb", buffering=0) as pipe:
            while byte := pipe.read(1):
                if byte[0] == signal.SIGINT and first_ctrl_c is not None:
                    if time.monotonic() - first_ctrl_c > ECHO_SECONDS:
                        self._on_second_ctrl_c()
                elif byte[0] in STOP_SIGNALS:
                    first_ctrl_c = time.monotonic() if byte[0] == signal.SIGINT else first_ctrl_c
                    self._on_stop(signal.Signals(byte[0]))


def tell(line: str) -> None:
    """Safe on any thread, and when the same Ctrl-C has ended the reader of a pipe."""
    with suppress(OSError):
        os.write(2, f"phalanx: {escaped_lines(line)}\n".encode(errors="backslashreplace"))


class RankSignals(SignalListener):
    """A rank's. A signal ends the process while there is nothing to save; after `defer` it only sets `first`."""

    def __init__(self) -> None:
        self.before_exit: Callable[[], object] = lambda: None
        task, self._deferred = current_mpi_task(), False
        self._rank = os.environ.get("RANK") or (str(task.rank) if task else os.environ.get("SLURM_PROCID", "0"))
        is_launched = task or "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"
        self._has_other_launcher = bool(is_launched) and FIRST_WORD not in os.environ
        super().__init__(self._stop, lambda: self._exit(128 + signal.SIGINT, INSISTED))

    def defer(self) -> None:
        self._deferred = True

    def _stop(self, number: signal.Signals) -> None:
        if not self._deferred:
            where = "" if self._rank == "0" else f" on rank {self._rank}"
            if number == signal.SIGTERM and self._has_other_launcher:
                cause = "a launcher also sends it when another rank has failed, so read the launcher's report"
                self._exit(UNFINISHED, f"received SIGTERM{where} while starting; {cause}")
            self._exit(UNFINISHED, f"stopped by {number.name}{where} while starting; nothing is lost")
        if number == signal.SIGINT and self._rank == "0":
            tell("saving before the job stops; Ctrl-C again stops it without saving")

    def _exit(self, code: int, line: str) -> NoReturn:
        try:
            if _is_first_to_speak():
                tell(line)
            self.before_exit()
        finally:
            os._exit(code)


def _is_first_to_speak() -> bool:
    """A rank cannot tell whether the others have had its signal, so without the launcher's file each one speaks."""
    try:
        os.close(os.open(os.environ[FIRST_WORD], os.O_CREAT | os.O_EXCL, 0o600))
    except (KeyError, OSError) as error:
        return not isinstance(error, FileExistsError)
    return True
