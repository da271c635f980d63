"""Lets a job's launchers tell each other how they ended, through the first node's store.

While ranks run, only the first node reads the reports. The store is its own, so a cut link cannot block it.
"""

import json
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

import torch.distributed as dist

from phalanx.distributed.store import probe
from phalanx.runtime.job_signals import print_to_stderr

_GRACE_SECONDS = 5  # after another node has failed, this node's ranks have this long to report their own errors
_EXIT_BARRIER_SECONDS = 300  # the first node keeps the store this long for ranks that still run, as torchrun does
_FINAL_FAILURE = "phalanx/nodes/final failure"  # one that no restart follows


class JobEnded(Exception):
    """The job is over for a reason that is not in this node's ranks."""

    def __init__(self, code: int, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class ExitReports:
    """One node's view of the reports of one attempt."""

    def __init__(self, store: dist.TCPStore, node_rank: int, restarts: int) -> None:
        self._store, self._node_rank = store, node_rank
        self._failure_key = f"phalanx/nodes/attempt {restarts}/failure"
        self._failure_seen_at: float | None = None

    def report_restart(self, code: int) -> None:
        """Reports a failure after which this node will start again. Raises OSError if the store is gone."""
        self._require_store()
        self._store.set(self._failure_key, self._describe(code))

    def report_exit(self, code: int, *, is_orderly: bool) -> None:
        """Reports that this launcher ends. Unless it `is_orderly`, that ends the whole job."""
        with suppress(OSError, RuntimeError):
            self._require_store()
            if not is_orderly:
                for key in (_FINAL_FAILURE, self._failure_key):
                    self._store.compare_set(key, "", self._describe(code))
            self._store.set(_exit_key(self._node_rank), "")

    def failure_elsewhere(self) -> JobEnded | None:
        """On the first node, returns another node's failure once the grace period has passed."""
        if self._node_rank == 0 and self._store.check([self._failure_key]):
            self._failure_seen_at = self._failure_seen_at or time.monotonic()
            if time.monotonic() - self._failure_seen_at > _GRACE_SECONDS:
                return self._read(self._failure_key)
        return None

    def raise_final_failure(self) -> None:
        if self._store.check([_FINAL_FAILURE]):
            raise self._read(_FINAL_FAILURE)

    def wait_for_exits(self, others: Sequence[int], received: list[signal.Signals], *, is_orderly: bool) -> None:
        """Keeps the store open until the `others` have ended, or a new signal comes.

        After an orderly exit their ranks may run on for long, and their failure is raised here.
        """
        keys, earlier_signals = list(map(_exit_key, others)), len(received)
        deadline = time.monotonic() + (_EXIT_BARRIER_SECONDS if is_orderly else _GRACE_SECONDS)
        while not self._store.check(keys) and len(received) == earlier_signals:
            if is_orderly and self._store.check([self._failure_key]):
                break
            if time.monotonic() > deadline:
                if is_orderly:
                    print_to_stderr(
                        f"other nodes have not ended {_EXIT_BARRIER_SECONDS} s after this one; leaving without them"
                    )
                break
            time.sleep(0.05)
        if is_orderly and self._store.check([self._failure_key]):
            raise self._read(self._failure_key)

    def _require_store(self) -> None:
        """Torch would print a C++ stack trace at the first call to a store that has gone."""
        if self._node_rank != 0:
            probe(self._store.host, self._store.port)

    def _describe(self, code: int) -> str:
        return json.dumps([self._node_rank, socket.gethostname(), code])

    def _read(self, key: str) -> JobEnded:
        node_rank, hostname, code = json.loads(self._store.get(key))
        return JobEnded(code, f"node {node_rank} ({hostname}) ended with exit code {code}; see its output")


def _exit_key(node_rank: int) -> str:
    return f"phalanx/nodes/ended/{node_rank}"
