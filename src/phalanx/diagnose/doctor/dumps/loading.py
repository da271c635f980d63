"""Parses dumps in worker processes, each held to a limit of memory and time.

A pickle that may name no class runs no code, but a few bytes of one can still ask for any amount of memory, time or
stack. So a worker may die, and that costs only the file that it was reading.
"""

import codecs
import faulthandler
import gc
import io
import multiprocessing
import os
import pickle
import resource
import signal
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

from pydantic_core import from_json

from phalanx.diagnose.doctor.dumps.schema import Dump, summarize
from phalanx.diagnose.doctor.inputs import MIB, MOST_DUMP, UnreadableInputError, opened

DumpInput = tuple[str, bytes | None]  # a name, and the bytes of what cannot be opened again

_MOST_WORKERS = 8
_ENTRIES, _LEAST_WINDOW = 40_000, 48  # compared over all ranks, and on each
_MEMORY, _MEMORY_PER_BYTE = 256 * MIB, 40
_SECONDS, _BYTES_PER_SECOND = 2, 4 * MIB  # of processor time


class _PlainUnpickler(pickle.Unpickler):
    """Unpickles plain data, and refuses every class and function."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to run {module[:60]}.{name[:60]}, which no dump does")


def load_dumps(given: Sequence[DumpInput]) -> list[Dump]:
    """Returns a summary of each dump, in order. One that cannot be read has its `damage` set."""
    window = max(_LEAST_WINDOW, _ENTRIES // len(given))
    count = min(_MOST_WORKERS, os.cpu_count() or 1, len(given))
    workers: dict[Any, tuple[BaseProcess, deque[int]]] = {}
    dumps: dict[int, Dump] = {}

    def start(share: deque[int]) -> None:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        arguments = (sender, [given[index] for index in share], window)
        process = multiprocessing.get_context("fork").Process(target=_work, args=arguments, daemon=True)
        process.start()
        sender.close()
        workers[receiver] = process, share

    try:
        for first in range(count):
            start(deque(range(first, len(given), count)))
        while workers:
            for receiver in wait(list(workers)):
                process, share = workers[receiver]
                index = share.popleft()
                dump = _receive(receiver)
                dumps[index] = dump or Dump(given[index][0], "it needs more time or memory than any dump of its size")
                if not (dump and share):
                    del workers[receiver]
                    process.join()
                    if share:
                        start(share)
    finally:
        for process, _ in workers.values():
            process.kill()
            process.join()
    return [dumps[index] for index in range(len(given))]


def _receive(receiver: Any) -> Dump | None:
    try:
        dump: Dump = receiver.recv()
    except (EOFError, OSError):
        return None
    dump.members = {group: sys.intern(ranks) for group, ranks in dump.members.items()}
    return dump


def _work(sender: Connection, share: list[DumpInput], window: int) -> None:
    gc.disable()
    faulthandler.disable()  # it may write to a copy of standard error
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for name, data in share:
        sender.send(_load(name, data, window))


def _load(name: str, data: bytes | None, window: int) -> Dump:
    """Parses one dump under limits of CPU time and address space that grow with its size."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    try:
        if data is None:
            with opened(Path(name)) as source:
                data = b"".join(source.blocks(MOST_DUMP))
        signal.setitimer(signal.ITIMER_PROF, _SECONDS + len(data) / _BYTES_PER_SECOND)
        with suppress(OSError, ValueError):  # only Linux has both
            held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (held + _MEMORY + _MEMORY_PER_BYTE * len(data), limits[1]))
        return _summarize(name, _parse(data), window) if data.strip() else Dump(name, "it is empty")
    except UnreadableInputError as error:
        return Dump(name, str(error).replace(name, "it", 1))
    except (MemoryError, RecursionError):
        return Dump(name, "it needs more memory than any dump of its size")
    except Exception as error:  # damage to a pickle can raise nearly anything
        is_cut = isinstance(error, EOFError) or "truncated" in str(error) or "EOF while" in str(error)
        return Dump(
            name, "it is cut short" if is_cut else f"it is damaged, or no Flight Recorder dump ({error!s:.160})"
        )
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.setitimer(signal.ITIMER_PROF, 0)


def _summarize(name: str, raw: Any, window: int) -> Dump:
    try:
        return summarize(name, raw, window)
    except KeyError as error:
        return Dump(name, f"it is damaged, or no Flight Recorder dump (it lacks the field {error!s:.60})")
    except (AttributeError, OverflowError, TypeError, ValueError):
        return Dump(name, "it is damaged, or no Flight Recorder dump (a field is not of the type that torch writes)")


def _parse(data: bytes) -> Any:
    if data.startswith(b"\x80"):  # without a buffer to peek into, the unpickler makes a call for each byte
        return _PlainUnpickler(io.BufferedReader(io.BytesIO(data), len(data))).load()
    return from_json(data.removeprefix(codecs.BOM_UTF8))
