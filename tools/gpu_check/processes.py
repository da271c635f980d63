"""Runs a command under a time limit, and copies its output to files as it comes."""

import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from gpu_check import ROOT

_GRACE_SECONDS = 5


def run_limited(
    command: Sequence[str], environment: Mapping[str, str], seconds: float, *, output: Path, errors: Path
) -> int | None:
    """Returns the exit status, or None if the time ran out. Either way, the command's process group has ended."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0, **pipes)
    streams = ((process.stdout, output), (process.stderr, errors))
    copiers = [threading.Thread(target=_copy, args=pair, daemon=True) for pair in streams]
    try:
        for copier in copiers:
            copier.start()
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        # An interrupt comes first, so that pytest names the test that it was in and launchers stop their ranks.
        for number in (signal.SIGINT, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_GRACE_SECONDS)
        for copier in copiers:
            copier.join(_GRACE_SECONDS)


def _copy(pipe: IO[bytes], path: Path) -> None:
    with pipe, path.open("ab", buffering=0) as file:
        while data := os.read(pipe.fileno(), 2**16):
            file.write(data)
            print(data.decode(errors="replace"), end="", flush=True)
