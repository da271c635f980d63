"""Passes a job's metrics to the loggers of `log.to`. Each runs in a process of its own, which is `relay.py`.

Invariant: until the job ends, nothing here waits for a logger, a logger's failure is one warning, and none is left.
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

Say = Callable[[str], object]

CALL_SECONDS = 120  # a logger that takes longer over one call is ended; wandb itself gives up connecting after 90
END_SECONDS = 20.0
STOP_SECONDS = 5.0  # after a signal, an error or a kill; a scheduler's SIGKILL may be near
_ANSWER = re.compile(r"relay (news|failure|done): (.*)")  # a site's start-up hook may have printed before it


class Loggers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._relays: list[_LoggerProcess] = []

    @contextmanager
    def started(self, names: Iterable[str], say: Say) -> Iterator[None]:
        for name in dict.fromkeys(names):
            try:
                self._relays.append(_LoggerProcess(name, self._folder, say))
            except OSError as error:
                say(_warning(name, f"its process could not start: {error}"))
        try:
            yield
        finally:
            self._close(STOP_SECONDS, has_failed=True)

    def begin(self, recorded: int, settings: Mapping[str, Any], *, is_new: bool) -> None:
        """Announces a start or a rollback. The steps after `recorded` will be taken again."""
        self._send("begin", recorded, settings, is_new)

    def record(self, metrics: Mapping[str, Any]) -> None:
        self._send("record", metrics)

    def end(self, *, is_finished: bool) -> None:
        self._close(END_SECONDS if is_finished else STOP_SECONDS, has_failed=False)

    def _close(self, seconds: float, *, has_failed: bool) -> None:
        self._send("end", has_failed)
        deadline = time.monotonic() + seconds
        while self._relays and time.monotonic() < deadline:
            time.sleep(0.02)
            self._poll()
        while self._relays:
            self._relays.pop().give_up(f"it had not finished {seconds:g} s after the job, and was ended")

    def _send(self, *message: Any) -> None:
        for relay in self._relays:
            relay.unsent += f"{json.dumps(message)}\n".encode()
        self._poll()

    def _poll(self) -> None:
        self._relays = [relay for relay in self._relays if relay.poll()]


class _LoggerProcess:
    def __init__(self, name: str, folder: Path, say: Say) -> None:
        """Starts the process in a session of its own, so that it has no terminal to prompt at and gets no Ctrl-C."""
        command = [sys.executable, "-P", "-m", "phalanx.finetune.logs.relay", name, str(folder)]
        command += [str(CALL_SECONDS), str(STOP_SECONDS)]
        self._process = subprocess.Popen(command, 0, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, start_new_session=True)
        assert self._process.stdin and self._process.stdout
        self._name, self._say, self._input, self._output = name, say, self._process.stdin, self._process.stdout
        os.set_blocking(self._input.fileno(), False)
        os.set_blocking(self._output.fileno(), False)
        self.unsent = bytearray()

    def poll(self) -> bool:
        """Sends what the pipe takes and reads the answers, without blocking. Returns whether the process still runs."""
        with suppress(BrokenPipeError):
            del self.unsent[: self._input.write(self.unsent) or 0]
        code = self._process.poll()
        for kind, text in _ANSWER.findall((self._output.read() or b"").decode(errors="replace")):
            if kind == "news":
                self._say(f"{self._name}: {text}")
            elif kind == "failure":
                self.give_up(text)
                return False
            else:
                self._end()
                return False
        if code == -signal.SIGALRM:
            self.give_up(f"it did not answer for {CALL_SECONDS} s")
        elif code is not None:
            status = f"signal {-code}" if code < 0 else f"exit code {code}"
            self.give_up(f"its process ended with {status}")
        return code is None

    def give_up(self, cause: str) -> None:
        self._end()
        self._say(_warning(self._name, cause))

    def _end(self) -> None:
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with whatever the library has started
        self._input.close()
        self._output.close()


def _warning(name: str, cause: str) -> str:
    return f"warning: log.to {name} failed: {cause}; the job is not affected, and metrics.jsonl has every step"
