"""Turns SIGTERM, SIGUSR1 and SIGHUP into a request to stop, which the script reads in `engine.should_stop`.

A script that never reads it would become deaf to `kill`, so for such a script the signal is only put off.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
GRACE_SECONDS = 10.0
_ORPHAN_SECONDS = 0.5


class StopRequest:
    """One engine's view of the process's signals."""

    _open: ClassVar[list["StopRequest"]] = []
    _earlier: ClassVar[dict[int, Any]] = {}  # the handlers that ours replaced
    _owner = 0  # the process that installed them
    _overdue = False

    def __init__(self) -> None:
        self.made = self.watched = False
        if not self._earlier and threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            heard = [number for number in SIGNALS if not (number == signal.SIGHUP and under_nohup)]
            self._earlier.update({number: signal.signal(number, StopRequest._handle) for number in heard})
            StopRequest._owner = os.getpid()
        self._open.append(self)

    def close(self) -> None:
        self._open.remove(self)
        if not self._open and threading.current_thread() is threading.main_thread():
            while self._earlier:
                number, handler = self._earlier.popitem()
                if signal.getsignal(number) == StopRequest._handle:
                    signal.signal(number, handler or signal.SIG_DFL)

    @classmethod
    def _handle(cls, number: int, frame: Any) -> None:
        earlier = cls._earlier.get(number)
        for request in cls._open:
            request.made = True
        if callable(earlier):
            earlier(number, frame)
        elif earlier != signal.SIG_IGN and (cls._overdue or os.getpid() != cls._owner):  # or in a forked child
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif earlier != signal.SIG_IGN:
            timer = threading.Timer(GRACE_SECONDS, cls._insist, (number, list(cls._open)))
            timer.daemon = True
            timer.start()

    @classmethod
    def _insist(cls, number: int, requests: list["StopRequest"]) -> None:
        if not any(request.watched for request in requests):
            cls._overdue = True
            os.kill(os.getpid(), number)


@contextmanager
def defer_ctrl_c() -> Iterator[None]:
    """The first Ctrl-C waits for the end of the block, so that a script that catches it has whole weights to save."""
    usual, pressed = signal.default_int_handler, []
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is not usual:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: pressed.append(signal.signal(signal.SIGINT, usual)))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if pressed:
        raise KeyboardInterrupt


def shield_worker(own_init: Callable[[int], None] | None, worker: int) -> None:
    """In a loader's worker: a signal to the whole job must not kill it, and so the rank, before the rank has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        threading.Thread(target=_obey_only_the_rank, args=(os.getppid(),), daemon=True).start()
    if own_init:
        own_init(worker)


def _obey_only_the_rank(rank: int) -> None:
    """Torch looks for a lost parent only between batches, and a worker that is stuck in one would stay for ever."""
    while os.getppid() == rank:
        if (received := signal.sigtimedwait(SIGNALS, _ORPHAN_SECONDS)) and received.si_pid == rank:
            break
    os._exit(0)
