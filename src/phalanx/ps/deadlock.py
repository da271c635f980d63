"""Finds workers that wait for each other's tensors, long before the timeout would.

A worker that has waited a while posts the tensor that it waits for, and those that others wait for and that it has not
pushed. If each of some workers waits for a tensor that one of them has not pushed, none can go on. Stale posts cannot
make this true by mistake.
"""

import json
import threading
from collections.abc import Callable
from typing import NamedTuple

from phalanx.distributed.store_scope import StoreScope
from phalanx.ps.progress_thread import TensorMeta

CHECK_SECONDS = 2.0  # how long a worker waits between checks


class _Wait(NamedTuple):
    key: str
    label: str
    not_pushed: list[str]  # the keys that other workers wait for, and that this one has not pushed


class DeadlockDetector:
    def __init__(self, scope: StoreScope, rank: int, workers: int) -> None:
        self._store, self._rank, self._keys = scope.store, rank, [str(worker) for worker in range(workers)]
        self._store.set(str(rank), "null")

    def check(self, meta: TensorMeta, has_pushed: Callable[[str], bool]) -> str | None:
        """Posts this worker's wait for a tensor. Returns why the wait will never end, if that is certain."""
        threads = (thread for thread in threading.enumerate() if not thread.name.startswith("phalanx"))
        if any(not thread.daemon and thread is not threading.current_thread() for thread in threads):
            return None  # another of the script's threads may still push
        try:
            posts = map(json.loads, self._store.multi_get(self._keys))
            waits = {rank: _Wait(*post) for rank, post in enumerate(posts) if post}
            not_pushed = sorted({wait.key for wait in waits.values() if not has_pushed(wait.key)})
            waits[self._rank] = _Wait(meta.key, meta.label, not_pushed)
            self._store.set(str(self._rank), json.dumps(waits[self._rank]))
        except RuntimeError:  # the store's node is lost, which the message channel will report
            return None
        while self._rank in waits:
            blockers = {key: rank for rank, wait in waits.items() for key in wait.not_pushed}
            blocked = {rank: wait for rank, wait in waits.items() if wait.key in blockers}
            if blocked == waits:
                blocker = blockers[meta.key]
                return (
                    f"rank {self._rank} waits for {meta.label}, which rank {blocker} has not pushed: "
                    f"it waits for {waits[blocker].label}"
                )
            waits = blocked
        return None
