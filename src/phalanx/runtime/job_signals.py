"""What a stop signal does to a rank of `phalanx train`, and which rank reports it."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from phalanx.errors import escaped_lines
from phalanx.runtime.mpi import current_mpi_task
from phalanx.runtime.signals import SignalListener

UNFINISHED = os.EX_TEMPFAIL  # 75: the same command goes on
SECOND_CTRL_C = "stopped at once by a second Ctrl-C"
FIRST_REPORTER = "PHALANX_FIRST_WORD"  # a launcher's path; the rank that creates it speaks for all


def print_to_stderr(line: str) -> None:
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
        self._has_other_launcher = bool(is_launched) and FIRST_REPORTER not in os.environ
        super().__init__(self._stop, lambda: self._exit(128 + signal.SIGINT, SECOND_CTRL_C))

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
            print_to_stderr("saving before the job stops; Ctrl-C again stops it without saving")

    def _exit(self, code: int, line: str) -> NoReturn:
        try:
            if _is_first_to_speak():
                print_to_stderr(line)
            self.before_exit()
        finally:
            os._exit(code)


def _is_first_to_speak() -> bool:
    """A rank cannot tell whether the others have had its signal, so without the launcher's file each one speaks."""
    try:
        os.close(os.open(os.environ[FIRST_REPORTER], os.O_CREAT | os.O_EXCL, 0o600))
    except (KeyError, OSError) as error:
        return not isinstance(error, FileExistsError)
    return True
