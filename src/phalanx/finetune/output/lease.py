"""Keeps a second job out of `output_dir`, without keeping out the successor of a job that died.

The owner touches a file every second. A kernel lock would not do: shared file systems keep those of a dead node, or
keep them per node. No two clocks are compared, since a contender only watches whether the file changes.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

from phalanx.errors import ConfigError
from phalanx.record import recorder

LEASE_SECONDS = 60.0
HEARTBEAT_SECONDS = 1.0


class Lease:
    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / ".lock"
        self._lock = SoftFileLease(
            self._path, lease_duration=LEASE_SECONDS, heartbeat_interval=HEARTBEAT_SECONDS, thread_local=False
        )

    @property
    def token(self) -> str | None:
        """The token of whichever job the folder names as its owner."""
        return owner.token if (owner := self._lock.owner) else None

    def acquire(self, say: Callable[[str], object]) -> None:
        """Takes the lease: at once from an owner that died on this node, else after `LEASE_SECONDS` of silence."""
        first, started, said = None, time.monotonic(), False

        def owner_is_alive() -> bool:
            nonlocal first, said
            recorder.progress()  # the other ranks wait meanwhile
            beat, waited = self._heartbeat(), time.monotonic() - started
            if first and beat and beat != first:
                return True
            first = first or beat
            if not said and waited > 3 * HEARTBEAT_SECONDS:
                said = True
                say(f"{self._folder} is held by {self._owner()}; taking over after {LEASE_SECONDS:g} s of silence")
            if waited > LEASE_SECONDS and self.token is None:  # it died before its name was on the disk
                self._lock.force_break()
            return False

        try:
            self._lock.acquire(timeout=LEASE_SECONDS + 60, cancel_check=owner_is_alive)
        except Timeout:
            raise ConfigError(
                f"output_dir: {self._folder} is in use by {self._owner()}; stop that job, or choose another output_dir"
            ) from None

    def confirm(self, was_used_by_another: Callable[[], bool]) -> None:
        """Checks before a write that this job still owns the folder; one that was suspended may have been replaced.

        A lock that was merely deleted, as by a cleaner of scratch space, is taken again.
        """
        if (token := self.token) is not None and token == self._lock.token:
            return
        if token is None and not was_used_by_another():
            self.release()
            with suppress(Timeout):
                self._lock.acquire(timeout=5 * HEARTBEAT_SECONDS)  # it also makes the folder again
                return
        cause = f"{self._owner()} has taken it over" if self.token else "another job has used it meanwhile"
        raise ConfigError(f"output_dir: this job no longer holds {self._folder}: {cause}")

    def release(self) -> None:
        with suppress(OSError):
            self._lock.release()

    def _heartbeat(self) -> int | None:
        with suppress(FileNotFoundError), self._path.open("rb") as file:  # opening it gets past NFS's cache
            return os.fstat(file.fileno()).st_mtime_ns
        return None

    def _owner(self) -> str:
        owner = self._lock.owner
        return f"process {owner.pid} on {owner.hostname.partition('?')[0]}" if owner else "another job"
