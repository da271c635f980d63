"""Notes the exception that ends a process, and keeps that end from hanging.

It spares the log a traceback from each rank that the process takes along.
"""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from phalanx.errors import ClusterError, Error
from phalanx.record.folders import LAUNCHER, REPEATS
from phalanx.record.recorder import recorder

SAVING_THREAD = "phalanx-save"
PARTING_SECONDS = 2.5  # a rank that has crashed may keep the others waiting this long

after_failure: list[Callable[[], object]] = []


@functools.cache
def watch_exits() -> None:
    usual, heard = sys.excepthook, []

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        heard.append(kind)
        recorder.fail(error)
        if isinstance(error, ClusterError) and error.is_secondary and recorder.ending["failure"].get("echo"):
            print(f"phalanx: {error}", file=sys.stderr)
        else:
            usual(kind, error, frames)
        report_failure(error)
        if "failure" in recorder.ending and recorder.is_one_of_several and not hasattr(sys, "ps1"):
            # Python now waits for the script's threads, and one that feeds a queue never ends.
            (limit := ExitStack()).enter_context(_parting())
            atexit.register(limit.close)

    def at_exit(pid: int) -> None:
        """For a script that has put a hook of its own in the place of ours, as rich and typer do."""
        error = getattr(sys, "last_value", None)
        if error is not None and os.getpid() == pid and not (heard or hasattr(sys, "ps1")):
            recorder.fail(error)
            report_failure(error)

    sys.excepthook = hook
    atexit.register(at_exit, os.getpid())


@functools.cache
def note_exit_codes() -> None:
    """Wraps `sys.exit`, since Python tells neither a hook nor an exit handler of it."""
    usual = sys.exit

    @functools.wraps(usual)
    def noting(code: Any = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            recorder.fail(SystemExit(code))
        usual(code)

    sys.exit = noting


def is_failing() -> bool:
    """Whether this process ends, or is about to end, while the other ranks may be anywhere in a step."""
    has_crashed = getattr(sys, "last_value", None) is not None or "failure" in recorder.ending
    return has_crashed or recorder.exit_code != 0 or recorder.exits_in_a_call


def is_exiting_cleanly() -> bool:
    """Whether a `SystemExit` that means success is being handled."""
    return isinstance(sys.exception(), SystemExit) and not is_failing()


@contextmanager
def closing_up() -> Iterator[None]:
    """Around the wait for other ranks in `engine.close()`, which a `finally` block may call as its rank fails."""
    error = sys.exception()
    # The others may then be anywhere in a step, and never come.
    broke_a_call = error is not None and recorder.has_recorded(error) and not isinstance(error, Error)
    if error is not None:
        recorder.fail(error)
    with _parting() if broke_a_call or (error and recorder.exits_in_a_call) else ExitStack():
        yield


@contextmanager
def _parting() -> Iterator[None]:
    for thread in threading.enumerate():  # a checkpoint is worth the wait
        if thread.name == SAVING_THREAD:
            thread.join()
    with recorder.timed(PARTING_SECONDS):
        yield


def report_failure(error: BaseException) -> None:
    if LAUNCHER in os.environ and _will_repeat(error):
        with suppress(OSError):
            (Path(os.environ[LAUNCHER]) / REPEATS).touch()
    if isinstance(error, Exception) and not hasattr(sys, "ps1"):
        for action in after_failure:
            action()


def _will_repeat(error: BaseException) -> bool:
    if isinstance(error, Error):
        return not (isinstance(error, ClusterError) or error.is_secondary)
    return isinstance(error, SyntaxError | ImportError)
