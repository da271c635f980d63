"""Writes a checkpoint, at once or in the background. Each rank writes the shards that it owns to one file.

A background save reads the engine's own buffers while the next step runs forward and backward. Only what it has
not written by the next update is copied.
"""

import atexit
import json
import os
import shutil
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from phalanx.checkpoint.catalog import prune, publish, rank_file
from phalanx.checkpoint.safetensors_writer import RUN_BYTES, file_bytes, header, write_file
from phalanx.distributed import Group, LocalWork, run_or_raise
from phalanx.errors import ClusterError
from phalanx.record.exits import SAVING_THREAD
from phalanx.runtime.storage import FlatBuffer

CALL = "engine.save()"


@dataclass(frozen=True)
class SavedShard:
    """This rank's part of a sharded tensor."""

    key: str
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    buffer: FlatBuffer
    exposed: bool  # whether the script can write to it at any time
    runs: tuple[int, list[tuple[int, int]]] | None = None  # a dimension, and the runs of it that stand side by side

    @property
    def place(self) -> list[Any]:
        return [self.offsets, self.shape, *([self.runs] if self.runs else ())]


class RankFile:
    def __init__(self, regions: Sequence[SavedShard], tensors: Mapping[str, Tensor], own: Any) -> None:
        """`own` is a JSON value for this rank alone."""
        parts: list[tuple[str, Any, tuple[int, ...], SavedShard | Tensor]]
        parts = [(region.key, region.buffer.dtype, region.shape, region) for region in regions]
        parts += [(key, tensor.dtype, tuple(tensor.shape), tensor) for key, tensor in tensors.items()]
        parts.sort(key=lambda part: -part[1].itemsize)  # so that each starts at a multiple of its element's size
        metadata = {"boxes": json.dumps({region.key: region.place for region in regions}), "own": json.dumps(own)}
        self._header = header({key: (dtype, shape) for key, dtype, shape, _ in parts}, metadata)
        self._rest: deque[tuple[FlatBuffer | Tensor, bool]] = deque()
        for *_, part in parts:
            if isinstance(part, SavedShard):
                self._rest += [(run, part.exposed) for _, run in part.buffer.runs(RUN_BYTES)]
            else:
                self._rest.append((part, False))
        self._change = threading.Condition()

    def pieces(self) -> Iterator[bytes | memoryview]:
        yield self._header
        while self._rest:
            with self._change:
                values = _copied(self._rest.popleft()[0])
                self._change.notify()
            yield file_bytes(values)

    def await_disk(self) -> LocalWork:
        """Waits until the state on disk is written. It may not fit in memory, so it is never copied."""
        while True:
            with self._change:
                if not any(isinstance(run, FlatBuffer) and run.on_disk for run, _ in self._rest):
                    return
                self._change.wait()
            yield

    def detach(self, *, only_exposed: bool = False) -> None:
        """Copies what is still to be written."""
        with self._change:
            self._rest = deque((_copied(run) if e or not only_exposed else run, e) for run, e in self._rest)

    def abandon(self) -> None:
        with self._change:
            self._rest.clear()
            self._change.notify()


class Saver:
    """An engine's one save in flight."""

    def __init__(self, group: Group, host: Group) -> None:
        """`group` is for the writers' threads, and `host` for the threads that train."""
        self._group, self._host = group, host
        self._thread: threading.Thread | None = None
        self._file: RankFile | None = None
        self._failure: BaseException | None = None
        self.damaged: set[Path] = set()  # found so by a load; they do not count as kept

    def save(self, draft: Path, file: RankFile, index: dict[str, Any], keep: int | None, *, wait: bool) -> None:
        if wait:
            self._write(draft, file, index, keep)
            return
        file.detach(only_exposed=True)
        self._file = file
        # Not a daemon, so a script that ends first still finishes its save.
        self._thread = threading.Thread(None, self._run, SAVING_THREAD, (draft, file, index, keep), daemon=False)
        self._thread.start()
        atexit.register(self._fail_the_process)

    def detach(self) -> None:
        """Copies what is unwritten before the buffers change. Collective, since one rank's writer may be far behind."""
        file, self._file = self._file, None
        if file:
            run_or_raise(self._host, CALL, file.await_disk())
            file.detach()

    def is_writing(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def has_failed(self) -> bool:
        return self._failure is not None

    def finish(self) -> None:
        """Waits for the save in flight, and raises its error. That error is the same on all ranks."""
        if self._thread:
            self._thread.join()
            atexit.unregister(self._fail_the_process)
        failure, self._failure, self._thread, self._file = self._failure, None, None, None
        if failure:
            raise ClusterError(f"a background save failed: {failure}") from failure

    def _run(self, draft: Path, file: RankFile, index: dict[str, Any], keep: int | None) -> None:
        try:
            self._write(draft, file, index, keep)
        except BaseException as error:
            self._failure = error
        finally:
            file.abandon()

    def _write(self, draft: Path, file: RankFile, index: dict[str, Any], keep: int | None) -> None:
        group = self._group
        try:
            seals = run_or_raise(group, CALL, _write_rank(draft, group.rank, file))
            index = {**index, "files": {rank_file(rank): seal for rank, seal in enumerate(seals)}}
            run_or_raise(group, CALL, self._publish(draft, index, keep) if group.rank == 0 else None)
        except BaseException:
            if group.rank == 0:  # a full disk gets its space back
                shutil.rmtree(draft, ignore_errors=True)
            raise

    def _publish(self, draft: Path, index: dict[str, Any], keep: int | None) -> LocalWork:
        yield from publish(draft, index)
        if keep:
            yield from prune(draft.parent, keep, self.damaged)

    def _fail_the_process(self) -> None:
        """Exits with an error code, since an exception at exit would leave the code at 0."""
        if self._failure:
            sys.stdout.flush()
            print(f"phalanx: a background save failed: {self._failure}", file=sys.stderr, flush=True)
            os._exit(1)


def _write_rank(draft: Path, rank: int, file: RankFile) -> LocalWork:
    if not draft.is_dir():
        raise ClusterError(f"it does not see what rank 0 made in {draft.parent}; all ranks must share that folder")
    return (yield from write_file(draft / rank_file(rank), file.pieces()))


def _copied(run: FlatBuffer | Tensor) -> Tensor:
    return run.snapshot() if isinstance(run, FlatBuffer) else run
