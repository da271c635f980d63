"""A job's standard output and error. A log that cannot be written must not end a job that has yet to save."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from phalanx.runtime.job_signals import print_to_stderr


@contextmanager
def expendable_streams() -> Iterator[None]:
    """Wraps stdout and stderr, so that a failed write is reported once and the stream is discarded after it."""
    with ExitStack() as undo:
        for stream, name, redirect in ((sys.stdout, "output", redirect_stdout), (sys.stderr, "error", redirect_stderr)):
            if stream is not None:
                expendable: Any = _Expendable(stream, name)
                undo.enter_context(redirect(expendable))
                undo.callback(expendable.flush)
        yield


class _Expendable:
    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._giving_up():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._giving_up():
            self._stream.flush()

    @contextmanager
    def _giving_up(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with open(os.devnull, "wb") as nowhere:  # what is left in the buffer would fail Python's exit
                os.dup2(nowhere.fileno(), self._stream.fileno())
            print_to_stderr(
                f"cannot write to standard {self._name}: {error.strerror or error}; the job goes on without it"
            )
