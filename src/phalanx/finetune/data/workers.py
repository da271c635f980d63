"""Spreads the encoding of samples over forked processes. A chat template runs as Python, so threads would not do."""

import gc
import multiprocessing
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

from phalanx.errors import DataError
from phalanx.record import recorder
from phalanx.runtime.cores import usable_cores
from phalanx.runtime.signals import shield_worker

Batch = TypeVar("Batch")
Result = TypeVar("Result")
MOST_WORKERS = 64  # by default, since the one process that reads the rows cannot feed more
_SERIAL_SIZE = 1 << 20  # characters; data that is no larger is done before workers would pay off
_QUEUED_SIZE = 1 << 26
_BEAT_SECONDS = 1.0
_work: Callable[[Any], Any]  # in a worker


def default_workers() -> int:
    return min(usable_cores(), MOST_WORKERS)


def map_in_order(
    work: Callable[[Batch], Result], batches: Iterator[tuple[Batch, int]], workers: int
) -> Iterator[tuple[Batch, Result]]:
    """Yields each batch with its result. `batches` gives their sizes too. The first fault in their order is raised."""
    done = 0
    for batch, size in batches:
        if workers > 1 and done >= _SERIAL_SIZE and not multiprocessing.current_process().daemon:
            yield from _in_workers(work, chain([(batch, size)], batches), workers)
            return
        yield batch, work(batch)
        done += size


def _in_workers(
    work: Callable[[Batch], Result], batches: Iterator[tuple[Batch, int]], workers: int
) -> Iterator[tuple[Batch, Result]]:
    context = multiprocessing.get_context("fork")
    moved_at = context.RawValue("d", 0.0)  # when a worker last made progress
    pool = ProcessPoolExecutor(workers, context, _start_worker, (work, moved_at))
    queue: deque[tuple[Batch, int, Future[Result]]] = deque()

    def oldest() -> tuple[Batch, Result]:
        batch, _, future = queue.popleft()
        while wait([future], _BEAT_SECONDS).not_done:
            if time.monotonic() - moved_at.value < 3 * _BEAT_SECONDS:
                recorder.progress()
        recorder.progress()
        return batch, future.result()

    try:
        with _without_tokenizer_threads():
            _start(pool)
        while True:
            try:
                batch, size = next(batches)
            except (StopIteration, DataError) as end:
                while queue:
                    yield oldest()
                if isinstance(end, DataError):
                    raise
                return
            queue.append((batch, size, pool.submit(_call, batch)))
            while len(queue) > 2 * workers or sum(size for _, size, _ in queue) > _QUEUED_SIZE:
                yield oldest()
    except BrokenProcessPool:
        raise DataError(
            "a process that tokenizes the data was killed, probably for lack of memory; lower data.num_proc"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(pool: ProcessPoolExecutor) -> None:
    """Forks all workers, which the first task does."""
    before = set(multiprocessing.active_children())
    try:
        pool.submit(int)
    except OSError as error:
        for worker in set(multiprocessing.active_children()) - before:
            worker.kill()
        raise DataError(
            f"the processes that tokenize the data cannot be started: {error.strerror}; lower data.num_proc"
        ) from None


@contextmanager
def _without_tokenizer_threads() -> Iterator[None]:
    """A fork has none of the threads of the tokenizers library, which warns of that unless it is told."""
    name = "TOKENIZERS_PARALLELISM"
    usual, os.environ[name] = os.environ.get(name), "false"
    try:
        yield
    finally:
        if usual is None:
            del os.environ[name]
        else:
            os.environ[name] = usual


def _start_worker(work: Callable[[Any], Any], moved_at: Any) -> None:
    global _work
    _work = work
    shield_worker(None, 0)  # which also ends it with the rank
    gc.freeze()  # a collection would copy every page that holds the rank's objects
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)

    def report_progress() -> None:
        while True:
            time.sleep(_BEAT_SECONDS)
            moved_at.value = max(moved_at.value, recorder.moved_at)

    threading.Thread(target=report_progress, daemon=True).start()


def _call(batch: Any) -> Any:
    return _work(batch)
