"""Manages one rank's files in an attempt's folder, and reports failures where no launcher of ours does."""

import faulthandler
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO

import psutil

from phalanx.record.folders import (
    ALARM,
    ATTEMPT,
    DIAGNOSIS,
    LAUNCHER,
    LINK,
    attempt_folder,
    prune,
    ring_path,
    silence_path,
    stack_path,
)
from phalanx.record.recorder import recorder
from phalanx.record.ring import Ring

_REPORTER, _SILENCE = "speaker", "silence"  # the rank that creates one reports for all
_ANSWER_SECONDS = 3.0  # for every rank to save its stack
_SECONDARY_SECONDS = 0.3  # for the ranks that a crash takes with it
_DOCTOR_SECONDS = 15.0


def process_mark(pid: int) -> str | None:
    """Returns a running process's start time, which tells it from a later one with its pid. None without /proc."""
    with suppress(OSError):
        state, *rest = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if state in "ZX" else rest[18]
    return None


def host_mark() -> str | None:
    """Returns an id of this boot and pid namespace, within which pids are comparable. None without /proc."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return None


def claim_launcher() -> None:
    """Notes that this process keeps a rank's record, unless one of its ancestors does.

    A rank's children inherit its variables. With those, a child's engine would write over the rank's record, and the
    launcher would take the child's failures for the job's. So a child drops them, and records as a job of its own.
    """
    if launcher := os.environ.get(LAUNCHER):
        with suppress(OSError, psutil.Error):
            if any(Path(launcher, f"recording-{parent.pid}").exists() for parent in psutil.Process().parents()):
                os.environ.pop(LAUNCHER)
                os.environ.pop(ATTEMPT, None)
            else:
                Path(launcher, f"recording-{os.getpid()}").touch()


@dataclass(frozen=True)
class Identity:
    """Says which process wrote a record. The fields are stored."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    host: str = field(default_factory=lambda: socket.gethostname()[:64])
    pid: int = field(default_factory=os.getpid)
    host_mark: str | None = field(default_factory=host_mark)
    process_mark: str | None = field(default_factory=lambda: process_mark(os.getpid()))


class Attempt:
    """This rank's part in one start of a job."""

    def __init__(self, identity: Identity, name: str) -> None:
        self.identity, self.name, self.size = identity, name, identity.size
        self.folder: Path | None = None
        self.stack: IO[bytes] | None = None
        self.is_temporary = False  # whether nobody chose its folder
        self._has_warned = False
        recorder.is_one_of_several = self.size > 1

    def record_in(self, run_dir: Path, *, is_temporary: bool) -> None:
        """Starts the record in `run_dir`, or moves it there. Raises OSError, and then leaves it where it was."""
        folder, rank = attempt_folder(run_dir, self.name), self.identity.rank
        if folder == self.folder and ring_path(folder, rank).exists():
            return
        for path in (ring_path(folder, rank), stack_path(folder, rank)):
            path.unlink(missing_ok=True)  # a child that began to record first may still be writing to it
        ring = Ring(ring_path(folder, rank), asdict(self.identity))
        stack = stack_path(folder, rank).open("wb", buffering=0)
        if self.folder and self.folder != folder and self.is_temporary:
            with suppress(OSError):
                ring_path(self.folder, rank).unlink()
                stack_path(self.folder, rank).unlink()
                self.folder.rmdir()
        self.close()
        self.folder, self.stack, self.is_temporary, recorder.ring = folder, stack, is_temporary, ring
        recorder.alarm = folder / ALARM
        recorder.heartbeat(0)
        if self.identity.local_rank == 0:
            prune(folder.parent)
        if launcher := os.environ.get(LAUNCHER):
            with suppress(OSError):
                link = Path(launcher) / f"{LINK}-{rank}"
                link.symlink_to(folder)
                link.replace(link.with_name(LINK))

    def close(self) -> None:
        recorder.ring = None
        if self.stack:
            self.stack.close()

    def answer_alarm(self, quiet: float) -> None:
        """Saves the stack, and returns once some rank has explained the hang."""
        if not (self.stack and self.stack.tell()):  # the native thread has saved it where it was stuck
            faulthandler.dump_traceback(self.stack or 2)
        if not (folder := self.folder):
            _write_stderr(f"phalanx: rank {self.identity.rank} gives up: no rank has moved for {quiet:.0f} s\n")
            time.sleep(_ANSWER_SECONDS)
            return
        with suppress(OSError):
            os.fsync(self.stack.fileno() if self.stack else 2)
        with suppress(OSError):
            (folder / ALARM).touch()
        self._explain(lambda: all(_size(stack_path(folder, rank)) for rank in range(self.size)), _ANSWER_SECONDS)

    def report_silence(self, quiet: float) -> None:
        """Saves the stack, and warns once for the job. No rank is in the engine, so this may be expected."""
        if hasattr(sys, "ps1") or "ipykernel" in sys.modules:  # someone is at a prompt
            return
        should_warn, where = not self._has_warned and self.identity.local_rank == 0, ""
        if self.folder:
            with suppress(OSError), silence_path(self.folder, self.identity.rank).open("wb") as file:
                faulthandler.dump_traceback(file)
                where, should_warn = f" Their stacks are in {self.folder}.", False
                (self.folder / _SILENCE).touch(exist_ok=False)
                should_warn = True
        self._has_warned = True
        if should_warn:
            _write_stderr(
                f"phalanx: warning: no rank has made progress for {quiet:.0f} s. All are in the script's own code, so "
                f"the job is not ended.{where}\n"
            )

    def explain_failure(self) -> None:
        """Prints the doctor's verdict after an uncaught exception, unless our launcher will."""
        if self.size > 1 and self.folder and LAUNCHER not in os.environ:
            self._explain(lambda: False, _SECONDARY_SECONDS)

    def _explain(self, is_ready: Callable[[], bool], seconds: float) -> None:
        """Has the first rank here report for all. The others wait, since torchrun ends the job when any exits."""
        assert self.folder
        diagnosis = self.folder / DIAGNOSIS
        try:
            (self.folder / _REPORTER).touch(exist_ok=False)
        except FileExistsError:
            _await(diagnosis.exists, _ANSWER_SECONDS + _DOCTOR_SECONDS)
            return
        except OSError:  # a disk without room for a file; a rank of each node reports
            if self.identity.local_rank:
                time.sleep(seconds + 1)
                return
        _await(is_ready, seconds)
        text = f"phalanx: the job failed; `phalanx doctor {self.folder}` explains why\n"
        if LAUNCHER not in os.environ:  # which knows more, and reports itself
            with suppress(OSError, subprocess.TimeoutExpired):
                doctor = [sys.executable, "-P", "-m", "phalanx", "doctor", str(self.folder)]
                options = {"timeout": _DOCTOR_SECONDS, "errors": "replace", "start_new_session": True}
                text = subprocess.run(doctor, capture_output=True, **options).stdout or text  # type: ignore[call-overload]
            _write_stderr(text)
        with suppress(OSError):
            diagnosis.write_text(text)


def _await(is_ready: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_ready() and time.monotonic() < deadline:
        time.sleep(0.05)


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _write_stderr(text: str) -> None:
    with suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))
