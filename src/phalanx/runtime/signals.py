"""Turns SIGTERM, SIGUSR1 and SIGHUP into a request to stop, which a script reads in `engine.should_stop`.

A script that never reads it would become deaf to `kill`, so for such a script the signal is only delayed.
This module imports no torch, so that a command can listen from its start.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
STOP_SIGNALS = (*SIGNALS, signal.SIGINT)  # of our own commands, which also stop cleanly on Ctrl-C
GRACE_SECONDS = 10.0
REPEAT_SECONDS = 1.0  # a wrapper such as `timeout` delivers one Ctrl-C twice
_ORPHAN_SECONDS = 0.5


class StopRequest:
    """One listener's view of the process's signals. All open ones share a handler, which calls the one it replaced."""

    _open: ClassVar[list["StopRequest"]] = []
    _earlier: ClassVar[dict[int, Any]] = {}  # the handlers that ours replaced
    _owner = 0  # the process that installed them
    _overdue = False

    def __init__(self, signals: Sequence[signal.Signals] = SIGNALS) -> None:
        self.first: signal.Signals | None = None
        self.watched = False  # whether anyone reads `first`
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # child processes then inherit that too
        self._signals = [number for number in signals if not (number == signal.SIGHUP and under_nohup)]
        self._open.append(self)
        if threading.current_thread() is threading.main_thread():
            for number in self._signals:
                if number not in self._earlier:
                    self._install(number)

    def close(self) -> None:
        self._open.remove(self)
        if not self._open and threading.current_thread() is threading.main_thread():
            while self._earlier:
                number, handler = self._earlier.popitem()
                if signal.getsignal(number) == StopRequest._handle:
                    signal.signal(number, handler or signal.SIG_DFL)

    def _install(self, number: int) -> None:
        StopRequest._owner = os.getpid()
        self._earlier[number] = signal.signal(number, StopRequest._handle)

    @classmethod
    def _handle(cls, number: int, frame: Any) -> None:
        earlier = cls._earlier.get(number, signal.SIG_IGN)
        for request in cls._open:
            if request.first is None and number in request._signals:
                request.first = signal.Signals(number)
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


class SignalListener(StopRequest):
    """For a process that is ours, such as a launcher: no earlier handler runs, and the callbacks run at once.

    Python runs a handler only on the main thread, which may be waiting inside a library for a rank that has already
    gone. So the callbacks have a thread of their own. Only Ctrl-C can insist by coming twice, since a scheduler's
    SIGTERM reaches a rank both directly and through its launcher.
    """

    def __init__(self, on_stop: Callable[[signal.Signals], object], on_second_ctrl_c: Callable[[], object]) -> None:
        self._on_stop, self._on_second_ctrl_c = on_stop, on_second_ctrl_c
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        signal.set_wakeup_fd(self._writer)
        threading.Thread(target=self._listen, args=(reader,), daemon=True).start()
        super().__init__(STOP_SIGNALS)
        self._earlier.update(dict.fromkeys(self._signals, signal.SIG_IGN))
        self.watched = True
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # the launcher holds them back until now

    def close(self) -> None:
        """The outcome is settled, so a late signal must not replace the exit code."""
        self._open.remove(self)
        self._earlier.clear()
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.set_wakeup_fd(-1)
        os.close(self._writer)

    def _listen(self, reader: int) -> None:
        first_ctrl_c = None
        with open(reader, "rb", buffering=0) as pipe:
            while byte := pipe.read(1):
                if byte[0] == signal.SIGINT and first_ctrl_c is not None:
                    if time.monotonic() - first_ctrl_c > REPEAT_SECONDS:
                        self._on_second_ctrl_c()
                elif byte[0] in STOP_SIGNALS:
                    first_ctrl_c = time.monotonic() if byte[0] == signal.SIGINT else first_ctrl_c
                    self._on_stop(signal.Signals(byte[0]))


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
