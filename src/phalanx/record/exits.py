"""Records the exception that ends a process, and keeps that end from hanging.

`sys.excepthook` and `faulthandler` are ours only while something of Phalanx's is open. Before and after that, an exit
handler records an uncaught exception.
"""

import atexit
import faulthandler
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import IO, Any, NoReturn

from phalanx.errors import ClusterError, Error
from phalanx.record.folders import LAUNCHER, REPEATS
from phalanx.record.recorder import recorder

SAVING_THREAD = "phalanx-save"
EXIT_DEADLINE_SECONDS = 2.5  # a rank that has crashed may keep the others waiting this long

after_failure: list[Callable[[], object]] = []


class _ExceptHook:
    """Records an uncaught exception, and prints a secondary error as one line instead of a traceback on every rank."""

    def __init__(self) -> None:
        self.previous = sys.excepthook

    def __call__(self, kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if self is not _hooks.excepthook:  # it was removed, but a script's own hook still chains to it
            self.previous(kind, error, frames)
            return
        _hooks.has_reported = True
        recorder.fail(error)
        if isinstance(error, ClusterError) and error.is_secondary and recorder.ending["failure"].get("echo"):
            print(f"phalanx: {error}", file=sys.stderr)
        else:
            self.previous(kind, error, frames)
        report_failure(error)
        if "failure" in recorder.ending and recorder.is_one_of_several and not hasattr(sys, "ps1"):
            # Python now waits for the script's threads, and one that feeds a queue never ends.
            deadline = ExitStack()
            deadline.enter_context(_exit_deadline())
            atexit.register(deadline.close)


@dataclass
class _InstalledHooks:
    excepthook: _ExceptHook | None = None
    exit: Callable[..., NoReturn] | None = None
    owns_faulthandler: bool = False
    has_reported: bool = False  # whether the hook has handled an exception


_hooks = _InstalledHooks()


def watch_exits() -> None:
    """Arranges for an uncaught exception to be recorded and reported, whether or not anything is open by then."""
    # Exit handlers run in reverse, and this one must precede the one that ends the process groups.
    atexit.unregister(_report_at_exit)
    atexit.register(_report_at_exit, os.getpid())
    if LAUNCHER in os.environ:  # where ranks may lose each other before anything is open
        _install_excepthook()


def install_crash_hooks(stack: IO[bytes] | None) -> None:
    """Sets `sys.excepthook`. Unless the script uses `faulthandler`, a segmentation fault writes to `stack`."""
    _install_excepthook()
    if stack and (_hooks.owns_faulthandler or not faulthandler.is_enabled()):
        faulthandler.enable(stack)
        _hooks.owns_faulthandler = True


def remove_crash_hooks() -> None:
    """Undoes `install_crash_hooks`. A hook that the script has set since stays."""
    if _hooks.owns_faulthandler:
        faulthandler.disable()
        _hooks.owns_faulthandler = False
    # A `with` block closes the engine before its exception reaches the hook, which must then shorten secondary errors.
    is_crashing = recorder.is_one_of_several and isinstance(sys.exception(), Exception)
    if _hooks.excepthook and not is_crashing:
        if sys.excepthook is _hooks.excepthook:
            sys.excepthook = _hooks.excepthook.previous
        _hooks.excepthook = None


def _install_excepthook() -> None:
    if sys.excepthook is not _hooks.excepthook:
        sys.excepthook = _hooks.excepthook = _ExceptHook()


def _report_at_exit(pid: int) -> None:
    """Reports an exception that our hook missed: it was removed, or the script replaced it, as rich and typer do."""
    error = getattr(sys, "last_value", None)
    if error is not None and os.getpid() == pid and not (_hooks.has_reported or hasattr(sys, "ps1")):
        recorder.fail(error)
        report_failure(error)


def note_exit_codes() -> None:
    """Wraps `sys.exit` to record the exit code, since Python tells neither a hook nor an exit handler of it."""
    if _hooks.exit:
        return
    previous = sys.exit

    @functools.wraps(previous)
    def noting(code: Any = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            recorder.fail(SystemExit(code))
        previous(code)

    sys.exit = _hooks.exit = noting


def stop_noting_exit_codes() -> None:
    """Undoes `note_exit_codes`, once no process group is left whose end depends on the exit code."""
    if _hooks.exit and sys.exit is _hooks.exit:
        sys.exit, _hooks.exit = _hooks.exit.__wrapped__, None  # type: ignore[attr-defined]


def is_failing() -> bool:
    """Returns whether this process ends, or is about to, while the other ranks may be anywhere in a step."""
    has_crashed = getattr(sys, "last_value", None) is not None or "failure" in recorder.ending
    return has_crashed or recorder.exit_code != 0 or recorder.exits_in_a_call


def is_exiting_cleanly() -> bool:
    """Returns whether a `SystemExit` that means success is being handled."""
    return isinstance(sys.exception(), SystemExit) and not is_failing()


@contextmanager
def limit_wait_if_failing() -> Iterator[None]:
    """Limits the wait for other ranks in `engine.close()`, which a failing rank may call in a `finally` block."""
    error = sys.exception()
    # The others may then be anywhere in a step, and never come.
    broke_a_call = error is not None and recorder.has_recorded(error) and not isinstance(error, Error)
    if error is not None:
        recorder.fail(error)
    with _exit_deadline() if broke_a_call or (error and recorder.exits_in_a_call) else ExitStack():
        yield


@contextmanager
def _exit_deadline() -> Iterator[None]:
    """Has the watchdog end a crashed rank soon, once any background save has finished."""
    for thread in threading.enumerate():  # a checkpoint is worth the wait
        if thread.name == SAVING_THREAD:
            thread.join()
    with recorder.timed(EXIT_DEADLINE_SECONDS):
        yield


def report_failure(error: BaseException) -> None:
    """Tells the launcher if a restart would not help, and runs the `after_failure` actions."""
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
