"""Starts this rank's record and watchdog. Both belong to the process, and run while anything of Phalanx's is open."""

import atexit
import errno
import os
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from phalanx.distributed.module_probe import ModuleProbe
from phalanx.distributed.store_scope import StoreScope
from phalanx.distributed.user_collectives import UserCollectives
from phalanx.distributed.world import World
from phalanx.errors import ClusterError, ConfigError, warn
from phalanx.record import exits, recorder
from phalanx.record.attempt import Attempt, Identity, claim_launcher
from phalanx.record.folders import ATTEMPT, RUN_DIR, default_run_dir, new_attempt
from phalanx.record.watchdog import ALARMED, PROGRESS, SharedCounter, Watchdog


class Monitor:
    """One user's hold on the record and the watchdog. Opening one is collective."""

    _open: "list[Monitor]" = []  # noqa: RUF012
    _attempt: Attempt | None = None
    _watchdog: Watchdog | None = None

    def __init__(
        self,
        world: World,
        timeout: float,
        run_dir: str | None = None,
        *,
        will_move: bool = False,
        store: dist.Store | None = None,
        joining: float | None = None,
    ) -> None:
        """`run_dir` outranks the launcher's. Without either, the record stays with the other open monitors.

        A `store` is for a world that is not the default process group. `joining` limits the wait for the other ranks,
        if `timeout` should not.
        """
        self._world, self._timeout = world, timeout
        self._counter: SharedCounter | None = None
        if world.fake:
            return
        claim_launcher()
        name = self._join_store(store, joining or timeout) if world.size > 1 else _proposed_name()
        identity, earlier = Identity(world.rank, world.size, world.local_rank, world.local_size), Monitor._attempt
        if not (earlier and earlier.identity == identity and (self._open or earlier.is_temporary)):
            if earlier:
                earlier.close()
            Monitor._attempt = Attempt(identity, name)
            exits.after_failure[:] = [Monitor._attempt.explain_failure]
            exits.watch_exits()
        if run_dir or not self._open:
            self._place(run_dir or os.environ.get(RUN_DIR), shared=world.local_size < world.size and not will_move)
        recorder.begin_again()
        self._open.append(self)
        self._restart()
        atexit.register(self.close)

    def move(self, run_dir: Path) -> None:
        """Moves the record, unless somebody has chosen its place. The folder's owner reports what is wrong with it."""
        if self in self._open and Monitor._attempt and Monitor._attempt.is_temporary:
            with suppress(OSError):
                Monitor._attempt.record_in(run_dir, is_temporary=False)
            self._restart()

    def _place(self, run_dir: str | None, *, shared: bool) -> None:
        assert Monitor._attempt
        try:
            folder = Path(run_dir) if run_dir else default_run_dir(spans_hosts=shared)
            Monitor._attempt.record_in(folder, is_temporary=not run_dir)
        except OSError as error:
            if run_dir and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise ConfigError(f"run_dir: cannot write records in {run_dir}: {error.strerror or error}") from None
            if self._world.local_rank == 0 and not Monitor._attempt.folder:
                warn(f"no record of this job can be written, so a failure will not be explained: {error}")

    def close(self) -> None:
        if self in self._open:
            atexit.unregister(self.close)
            self._open.remove(self)
            self._restart()
            if not self._open:
                recorder.end(left=True)

    def detach(self) -> None:
        """Detaches from the store while other ranks go on, since rank 0 may then exit with it."""
        if self._world.rank == 0 and Monitor._watchdog:
            Monitor._watchdog.detach()

    def _join_store(self, store: dist.Store | None, timeout: float) -> str:
        """Takes the ranks' counter in the store, and returns rank 0's name for the attempt."""
        try:
            scope = StoreScope("watch", timeout, store, self._world.rank)
            self._counter = scope.apart().store.add
            return scope.next().share("attempt", _proposed_name(), range(self._world.size))[0]
        except (ClusterError, RuntimeError) as error:
            raise ClusterError(f"rank {self._world.rank} could not join the job: {error}").like(error) from error

    @classmethod
    def _restart(cls) -> None:
        if cls._watchdog:
            cls._watchdog.close()
        cls._watchdog = None
        if cls._open and cls._attempt:
            timeout = min(each._timeout for each in cls._open)
            cls._watchdog = Watchdog(cls._attempt, cls._open[-1]._counter, timeout, ModuleProbe(), UserCollectives())

    @classmethod
    def _forget(cls) -> None:
        """Resets the state in a forked child, which has none of the threads."""
        cls._open, cls._attempt, cls._watchdog, exits.after_failure[:] = [], None, None, []


def has_given_up(store: dist.Store) -> bool:
    """Whether a watchdog is ending the job that uses this store."""
    return StoreScope("watch", 0, store, 0).store.add(PROGRESS, 0) >= ALARMED


def _proposed_name() -> str:
    return os.environ.get(ATTEMPT) or new_attempt()


os.register_at_fork(after_in_child=Monitor._forget)
